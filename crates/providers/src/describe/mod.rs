//! Human-readable event descriptions. Providers define them with format strings (see
//! `format_string`). [`DescriptionBuilder`] enforces one-line titles, escaped values, http(s) links
//! and size limits.

mod builder;
mod code_block;
mod format_string;
pub(crate) mod generic;

use std::borrow::Cow;

pub(crate) use builder::{DescriptionBuilder, Layout};
use hookrelay_model::{Description, Json, JsonKind, Payload, text};
use url::Url;

const MAX_BODY_BYTES: usize = 64 * 1024;
const MAX_URL_BYTES: usize = 2000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DescribedEvent {
    pub description: Description,
    /// The event is too noisy for notifications, so only raw webhook sinks receive it.
    pub record_only: bool,
    /// The payload did not match the provider's format, so the generic description was used.
    pub parse_failed: bool,
}

/// The input of a provider's callbacks: an event and the variables for its format strings.
#[derive(Clone, Copy)]
pub(crate) struct EventContext<'a> {
    pub payload: &'a Payload,
    /// The root from which paths are resolved.
    pub json: &'a Json,
    /// The value of `{$source}` in a format string.
    pub source_name: &'a str,
    /// The value of `{$type}` in a format string. Set only while the event is being described.
    pub event_type: &'a str,
    /// The values of other `{$name}` placeholders.
    pub variables: &'a [(&'a str, &'a str)],
    /// If `false`, the description's body is left empty.
    pub include_body: bool,
}

impl<'a> EventContext<'a> {
    pub fn new(payload: &'a Payload, json: &'a Json) -> Self {
        Self { payload, json, source_name: "", event_type: "", variables: &[], include_body: false }
    }

    /// Returns a context whose root is the value at `path`.
    pub fn at_path(self, path: &str) -> Self {
        Self { json: self.json.get_path(path), ..self }
    }

    /// Returns `self` if the root is a JSON object.
    pub fn require_object(self) -> Option<Self> {
        (self.json.kind() == JsonKind::Object).then_some(self)
    }

    pub fn with_variables(self, variables: &'a [(&'a str, &'a str)]) -> Self {
        Self { variables, ..self }
    }

    /// Returns the text at `path`, or `None` if it is missing, null, blank, an array or an object.
    pub fn get_field(self, path: &str) -> Option<Cow<'a, str>> {
        self.json.get_path(path).as_text().filter(|text| !text.trim().is_empty())
    }

    /// Returns the text at `path`, or an empty string.
    pub fn get_field_or_empty(self, path: &str) -> Cow<'a, str> {
        self.get_field(path).unwrap_or_default()
    }

    pub fn is_true(self, path: &str) -> bool {
        self.json.get_path(path).raw() == "true"
    }

    pub fn get_header(self, name: &str) -> Option<&'a str> {
        self.payload.headers.get(name).map(str::trim).filter(|value| !value.is_empty())
    }

    /// Renders `format` as plain text.
    pub fn render(self, format: &str) -> Option<String> {
        format_string::render_format(self, format, format_string::OutputMode::Plain)
    }

    /// Starts a description whose title is the rendered `format`. Returns `None` if it renders to
    /// nothing.
    pub fn start_description(self, format: &str) -> Option<DescriptionBuilder<'a>> {
        self.render(format).map(|title| DescriptionBuilder::new(self, title))
    }
}

/// Parses an http(s) URL that has no credentials and at most `MAX_URL_BYTES` bytes, which every
/// sink accepts.
pub(crate) fn parse_web_url(text: &str) -> Option<Url> {
    text::parse_http_url(text).filter(|url| url.as_str().len() <= MAX_URL_BYTES)
}
