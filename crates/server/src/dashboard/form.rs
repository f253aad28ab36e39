//! Request parameters and form controls.

use askama::Template;
use hookrelay_control::Error;
use hookrelay_model::ValidationError;
use http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::formatting::{RenderInlineCode, format_sentence};
use crate::response::ApiError;

/// Name-value pairs, as submitted.
#[derive(Clone, Default)]
pub struct RequestParams(pub Vec<(String, String)>);

impl RequestParams {
    pub fn extend_from_encoded(&mut self, encoded: &[u8]) {
        let pairs = form_urlencoded::parse(encoded);
        self.0.extend(pairs.map(|(name, value)| (name.into(), value.replace("\r\n", "\n"))));
    }

    pub fn get_all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Returns the trimmed value of `name`, or an empty string if it is absent.
    pub fn get_text(&self, name: &str) -> &str {
        self.0.iter().find(|(key, _)| key == name).map_or("", |(_, value)| value.trim())
    }

    pub fn get(&self, name: &str) -> Option<String> {
        Some(self.get_text(name)).filter(|text| !text.is_empty()).map(Into::into)
    }

    /// Parses the value of `name` as the API would parse a JSON string, ignoring case.
    pub fn parse_value<T: DeserializeOwned>(
        &self,
        name: &str,
    ) -> Result<Option<T>, ValidationError> {
        let parse_result = self.get(name).map(|text| T::deserialize(json!(text.to_lowercase())));
        parse_result
            .transpose()
            .map_err(|error| ValidationError::new(error.to_string()).prepend_path(name))
    }
}

/// Encodes `pairs` as a query string, omitting empty values.
pub fn encode_query<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let non_empty_pairs = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    form_urlencoded::Serializer::new(String::new()).extend_pairs(non_empty_pairs).finish()
}

pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Pairs of value and label.
pub type SelectOptions = Vec<(String, String)>;

pub fn build_options<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> SelectOptions {
    pairs.into_iter().map(|(value, label)| (value.into(), label.into())).collect()
}

#[derive(Clone, Default)]
pub enum Control {
    #[default]
    Text,
    /// A text input that holds a list.
    CommaSeparated,
    TextArea,
    Select(SelectOptions),
    Checkboxes(SelectOptions),
}

#[derive(Clone, Default, Template)]
#[template(path = "field.html")]
pub struct Field {
    /// The setting's key path, as in a [`ValidationError`].
    pub path: Vec<String>,
    pub label: &'static str,
    pub hint: &'static str,
    pub control: Control,
    pub values: Vec<String>,
    pub has_stored_secret: bool,
    pub error_message: Option<String>,
}

impl Field {
    /// `path` is dot-separated.
    pub fn new(path: &str, label: &'static str, hint: &'static str) -> Self {
        Self { path: path.split('.').map(Into::into).collect(), label, hint, ..Self::default() }
    }

    pub fn with_control(self, control: Control) -> Self {
        Self { control, ..self }
    }

    pub fn name(&self) -> String {
        self.path.join(".")
    }

    pub fn value(&self) -> &str {
        self.values.first().map_or("", String::as_str)
    }

    pub fn fill_from(&mut self, params: &RequestParams) {
        self.values = params.get_all(&self.name()).map(Into::into).collect();
    }

    fn is_selected(&self, option: &str) -> bool {
        self.values.iter().any(|value| value == option)
    }
}

/// Attaches `error` to the field that caused it. Returns the HTTP status and the form-level
/// message.
pub fn assign_form_error<'a>(
    error: Error,
    fields: impl IntoIterator<Item = &'a mut Field>,
) -> (StatusCode, String) {
    let Error::Invalid(mut validation_error) = error else {
        let api_error = ApiError::from(error);
        return (api_error.status, format_sentence(&api_error.message));
    };
    if validation_error.path.first().is_some_and(|key| key == "settings" || key == "draft") {
        validation_error.path.remove(0);
    }
    let field = fields.into_iter().find(|field| validation_error.path.starts_with(&field.path));
    let message_without_path = format_sentence(
        &ValidationError { path: Vec::new(), ..validation_error.clone() }.to_string(),
    );
    let message = match field {
        Some(field) => {
            format!("{}: {}", field.label, field.error_message.insert(message_without_path))
        }
        None if validation_error.path.is_empty() => message_without_path,
        None => validation_error.to_string(),
    };
    (StatusCode::BAD_REQUEST, message)
}
