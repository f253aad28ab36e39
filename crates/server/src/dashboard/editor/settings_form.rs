//! Converts between a settings table and a form. Settings without a dedicated field are edited as
//! TOML.

use hookrelay_api_types::DefinitionView;
use hookrelay_model::{SettingDescriptor, SettingInput, SettingsGroup, ValidationError};
use serde_json::{Map, Value, json};

use crate::dashboard::form::{Control, Field, split_list};

pub type SettingsTable = Map<String, Value>;

/// The field of a source form that selects how senders authenticate.
pub const AUTH_METHOD_FIELD: &str = "access";
const TOML_FIELD: &str = "toml";
const NON_SETTING_FIELDS: [&str; 3] = ["name", AUTH_METHOD_FIELD, TOML_FIELD];

pub struct SettingsForm {
    pub groups: Vec<FieldGroup>,
    /// Settings that have no form field and are saved unchanged.
    pub preserved_settings: SettingsTable,
}

pub struct FieldGroup {
    pub title: String,
    pub fields: Vec<Field>,
    pub is_collapsed_when_empty: bool,
}

impl FieldGroup {
    pub fn is_expanded(&self) -> bool {
        let has_value_or_error =
            |field: &Field| !field.value().is_empty() || field.error_message.is_some();
        !self.is_collapsed_when_empty || self.fields.iter().any(has_value_or_error)
    }

    pub fn new_collapsible(title: impl Into<String>, fields: Vec<Field>) -> Self {
        Self { title: title.into(), fields, is_collapsed_when_empty: true }
    }

    pub fn for_other_settings(hint: &'static str) -> Self {
        Self::new_collapsible(
            "Other settings",
            vec![Field::new(TOML_FIELD, "As TOML", hint).with_control(Control::TextArea)],
        )
    }
}

impl SettingsForm {
    pub fn fields_mut(&mut self) -> impl Iterator<Item = &mut Field> {
        self.groups.iter_mut().flat_map(|group| &mut group.fields)
    }

    pub fn load_definition(&mut self, definition: &DefinitionView) {
        let mut other_settings = definition.settings.clone();
        other_settings.retain(|key, _| !self.preserved_settings.contains_key(key));
        for field in self.fields_mut() {
            field.has_stored_secret = definition.secrets.contains(&field.name());
            field.values =
                take_setting(&mut other_settings, &field.path, &field.control).unwrap_or_default();
        }
        if let Some(field) = self.fields_mut().find(|field| field.path == [TOML_FIELD]) {
            field.values = vec![toml::to_string(&other_settings).unwrap_or_default()];
        }
    }

    /// Builds the settings table. Omits empty fields, so that `WriteMode::Replace` keeps stored
    /// secrets.
    pub fn to_table(&self) -> Result<SettingsTable, ValidationError> {
        let iter_fields = || self.groups.iter().flat_map(|group| &group.fields);
        let toml_text =
            iter_fields().find(|field| field.path == [TOML_FIELD]).map_or("", Field::value);
        let mut table: SettingsTable = toml::from_str(toml_text).map_err(|error| {
            let preceding_bytes = toml_text.bytes().take(error.span().map_or(0, |span| span.start));
            let line_number = 1 + preceding_bytes.filter(|byte| *byte == b'\n').count();
            ValidationError::new(format!("line {line_number}: {}", error.message()))
                .prepend_path(TOML_FIELD)
        })?;
        table.extend(self.preserved_settings.clone());
        for field in
            iter_fields().filter(|field| !NON_SETTING_FIELDS.contains(&field.name().as_str()))
        {
            let value = match field.control {
                _ if field.value().trim().is_empty() => continue,
                Control::Checkboxes(_) => json!(field.values),
                Control::CommaSeparated => split_list(field.value()).collect(),
                Control::TextArea => json!(field.value()),
                Control::Text | Control::Select(_) => json!(field.value().trim()),
            };
            insert_setting(&mut table, &field.path, value).ok_or_else(|| {
                let error = ValidationError::new(format!(
                    "`{}` is set both in this TOML and in the field “{}”",
                    field.name(),
                    field.label
                ));
                error
                    .with_hint("remove it from the TOML, or clear that field")
                    .prepend_path(TOML_FIELD)
            })?;
        }
        // Deselecting a sink also removes its route.
        let selected_sinks =
            table.get("sinks").and_then(Value::as_array).cloned().unwrap_or_default();
        let route_sink_names = iter_fields()
            .filter_map(|field| field.path.get(1).filter(|_| field.path[0] == "routes"));
        if let Some(Value::Object(routes)) = table.get_mut("routes") {
            route_sink_names
                .filter(|sink_name| !selected_sinks.contains(&json!(sink_name)))
                .for_each(|sink_name| _ = routes.remove(sink_name));
        }
        Ok(table)
    }
}

/// Builds a field for each setting of `groups` that has a label. `parent_keys` is the path of the
/// table that contains the settings.
pub fn build_fields(parent_keys: &[&str], groups: &[SettingsGroup]) -> Vec<Field> {
    let settings = SettingsGroup::list_labeled_settings(groups).into_iter();
    settings.map(|setting| build_field(parent_keys, setting)).collect()
}

pub fn build_field(parent_keys: &[&str], setting: SettingDescriptor) -> Field {
    let control = match setting.input {
        SettingInput::SingleLine => Control::Text,
        SettingInput::MultiLine => Control::TextArea,
        SettingInput::List => Control::CommaSeparated,
    };
    let path = parent_keys.iter().chain([&setting.key]).map(|key| key.to_string()).collect();
    Field { path, label: setting.label, hint: setting.hint, control, ..Field::default() }
}

/// Removes and returns the value at `path` if `control` can represent it exactly. Also removes
/// parent tables that become empty.
fn take_setting(
    table: &mut SettingsTable,
    path: &[String],
    control: &Control,
) -> Option<Vec<String>> {
    let (key, remaining_path) = path.split_first()?;
    let is_valid_list_item = |text: &&str| split_list(text).eq([*text]);
    let values = match (table.get_mut(key)?, control) {
        (Value::Object(nested_table), _) => {
            let values = take_setting(nested_table, remaining_path, control)?;
            if !nested_table.is_empty() {
                return Some(values);
            }
            values
        }
        _ if !remaining_path.is_empty() => return None,
        (Value::Array(items), Control::Checkboxes(_)) => {
            items.iter().filter_map(Value::as_str).map(|item| item.trim().into()).collect()
        }
        (Value::Array(items), Control::CommaSeparated) if !items.is_empty() => {
            let items = items.iter().map(|item| item.as_str().filter(is_valid_list_item));
            vec![items.collect::<Option<Vec<_>>>()?.join(", ")]
        }
        (Value::String(text), Control::Select(_)) => vec![text.trim().to_lowercase()],
        (Value::String(text), Control::TextArea) if !text.trim().is_empty() => vec![text.clone()],
        (Value::String(text), Control::Text) if !text.is_empty() && !text.contains('\n') => {
            vec![text.clone()]
        }
        _ => return None,
    };
    table.shift_remove(key);
    Some(values)
}

/// Sets `path` to `value`, creating parent tables. Returns `None` if `path` is empty, if a parent
/// is not a table, or if `path` already had a value, which is overwritten.
fn insert_setting(table: &mut SettingsTable, path: &[String], value: Value) -> Option<()> {
    match path.split_first()? {
        (key, []) => table.insert(key.clone(), value).is_none().then_some(()),
        (key, remaining_path) => insert_setting(
            table.entry(key).or_insert(json!({})).as_object_mut()?,
            remaining_path,
            value,
        ),
    }
}
