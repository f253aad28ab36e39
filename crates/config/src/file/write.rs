//! Serializes settings as the TOML of a config file or manifest.

use serde_json::{Map, Value};

/// Each source, route and sink gets its own table. All other values are inline.
pub fn to_toml(document: &Map<String, Value>) -> String {
    const DEFINITION_KEYS: [&str; 2] = ["sources", "sinks"];
    let mut blocks = vec![format_assignments(document, &DEFINITION_KEYS)];
    for kind in DEFINITION_KEYS {
        for (name, table) in iter_subtables(document.get(kind)) {
            let path = format!("{kind}.{}", format_key(name));
            blocks.push(format!("[{path}]\n{}", format_assignments(table, &["routes"])));
            for (sink_name, route) in iter_subtables(table.get("routes")) {
                blocks.push(format!(
                    "[{path}.routes.{}]\n{}",
                    format_key(sink_name),
                    format_assignments(route, &[])
                ));
            }
        }
    }
    blocks.retain(|block| !block.is_empty());
    blocks.join("\n")
}

/// Returns an empty string for null, which TOML cannot represent.
pub fn to_inline_toml(value: &Value) -> String {
    toml::Value::try_from(value).map(|value| value.to_string()).unwrap_or_default()
}

fn iter_subtables(parent: Option<&Value>) -> impl Iterator<Item = (&String, &Map<String, Value>)> {
    let entries = parent.and_then(Value::as_object).into_iter().flatten();
    entries.filter_map(|(name, table)| Some((name, table.as_object()?)))
}

fn format_assignments(table: &Map<String, Value>, excluded_keys: &[&str]) -> String {
    let entries = table
        .iter()
        .filter(|(name, value)| !value.is_null() && !excluded_keys.contains(&name.as_str()));
    entries
        .map(|(name, value)| format!("{} = {}\n", format_key(name), to_inline_toml(value)))
        .collect()
}

fn format_key(name: &str) -> String {
    let is_bare = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    if is_bare { name.into() } else { Value::from(name).to_string() }
}
