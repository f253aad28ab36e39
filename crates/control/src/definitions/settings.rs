//! Merging, comparing and redacting settings tables.

use std::collections::BTreeSet;

use hookrelay_config::{get_sink_setting_descriptor, get_source_setting_descriptor};
use hookrelay_model::{Flag, SettingDescriptor, ValidationError};
use hookrelay_store::DefinitionKind;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub type SettingsTable = Map<String, Value>;

/// Replaces a secret's value in the `Effect` list of a preview or receipt.
pub const SECRET_PLACEHOLDER: &str = "[secret]";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WriteMode {
    Create,
    /// Replaces the whole table, but keeps stored secrets that the request omits.
    Replace,
    /// A JSON merge patch.
    Patch,
}

pub fn get_setting_descriptor(kind: DefinitionKind, key: &str) -> SettingDescriptor {
    match kind {
        DefinitionKind::Source => get_source_setting_descriptor(key),
        DefinitionKind::Sink => get_sink_setting_descriptor(key),
    }
}

pub fn is_non_secret_key(kind: DefinitionKind, key: &str) -> bool {
    get_setting_descriptor(kind, key).is_readable()
}

pub fn omit_secrets(kind: DefinitionKind, table: &SettingsTable) -> SettingsTable {
    let entries = table.iter().filter(|(key, _)| is_non_secret_key(kind, key));
    entries.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// Returns the entries of `table` listed in `keys`, with secrets replaced by a placeholder.
pub fn select_and_redact_settings(
    kind: DefinitionKind,
    table: &SettingsTable,
    keys: &BTreeSet<&str>,
) -> SettingsTable {
    let redact_entry = |(key, value): (&String, &Value)| {
        (
            key.clone(),
            if is_non_secret_key(kind, key) { value.clone() } else { json!(SECRET_PLACEHOLDER) },
        )
    };
    table.iter().filter(|(key, _)| keys.contains(key.as_str())).map(redact_entry).collect()
}

pub fn find_changed_keys<'a>(
    old_settings: &'a SettingsTable,
    new_settings: &'a SettingsTable,
) -> BTreeSet<&'a str> {
    let keys = old_settings.keys().chain(new_settings.keys()).map(String::as_str);
    keys.filter(|key| old_settings.get(*key) != new_settings.get(*key)).collect()
}

/// Returns the settings that result from writing `submitted_settings` over `stored_settings`.
/// `Patch` keeps every omitted key; `Create` and `Replace` keep only omitted secrets. `null`
/// removes a key. A secret is replaced rather than merged, because the client cannot see its stored
/// value.
pub fn merge_settings(
    kind: DefinitionKind,
    stored_settings: &SettingsTable,
    submitted_settings: &SettingsTable,
    mode: WriteMode,
) -> Result<SettingsTable, ValidationError> {
    submitted_settings.iter().try_for_each(|(key, value)| {
        reject_references_and_placeholders(value).map_err(|error| error.prepend_path(key))
    })?;
    if submitted_settings.contains_key("renamed_from") {
        let error = ValidationError::new("this key is allowed only in config files and manifests");
        return Err(error
            .with_hint(format!("rename the {kind} instead"))
            .prepend_path("renamed_from"));
    }
    let mut merged_settings = stored_settings.clone();
    merged_settings.retain(|key, _| match is_non_secret_key(kind, key) {
        true => mode == WriteMode::Patch,
        false => !submitted_settings.contains_key(key),
    });
    apply_merge_patch(&mut merged_settings, submitted_settings);
    Ok(merged_settings)
}

fn apply_merge_patch(table: &mut SettingsTable, patch: &SettingsTable) {
    for (key, value) in patch {
        match value {
            Value::Null => _ = table.shift_remove(key),
            Value::Object(child) => {
                let mut nested_table = table.get(key).and_then(Value::as_object).cloned();
                apply_merge_patch(nested_table.get_or_insert_default(), child);
                table.insert(key.clone(), nested_table.into());
            }
            _ => _ = table.insert(key.clone(), value.clone()),
        }
    }
}

fn reject_references_and_placeholders(value: &Value) -> Result<(), ValidationError> {
    let is_reference = |table: &SettingsTable| {
        table.len() == 1 && table.keys().all(|key| matches!(key.as_str(), "env" | "file"))
    };
    match value {
        Value::Object(table) if is_reference(table) => {
            let error = ValidationError::new("only the config file can refer to `env` or `file`");
            Err(error.with_hint("send the value itself"))
        }
        Value::Object(table) => table.iter().try_for_each(|(key, child)| {
            reject_references_and_placeholders(child).map_err(|error| error.prepend_path(key))
        }),
        Value::Array(items) => items.iter().try_for_each(reject_references_and_placeholders),
        Value::String(text) if text == SECRET_PLACEHOLDER => {
            let error = ValidationError::new("`[secret]` is a placeholder, not a value");
            Err(error.with_hint("omit the key to keep the stored secret"))
        }
        _ => Ok(()),
    }
}

/// Returns an enum-valued setting such as `provider` or `type`, trimmed and lowercased as in the
/// config parser.
pub fn get_normalized_enum_value(table: &SettingsTable, key: &str) -> Option<String> {
    Some(table.get(key)?.as_str()?.trim().to_ascii_lowercase())
}

pub fn is_enabled(table: &SettingsTable) -> bool {
    table.get("enabled").and_then(Flag::parse_bool) != Some(false)
}
