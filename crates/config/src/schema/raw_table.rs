//! Settings tables before validation.

use serde_json::{Map, Value};

/// A table as the user wrote it. It contains secrets, so it does not implement `Debug`.
#[derive(Clone)]
pub struct RawTable(pub Map<String, Value>);

impl RawTable {
    pub(super) fn from_value(table: &Value) -> Self {
        Self(table.as_object().cloned().unwrap_or_default())
    }
}

/// Returns the entries of `sinks` in a source's `table`.
pub fn iter_sink_names(table: &Map<String, Value>) -> impl Iterator<Item = &str> {
    let entries = table.get("sinks").and_then(Value::as_array).into_iter().flatten();
    entries.filter_map(Value::as_str).map(str::trim)
}
