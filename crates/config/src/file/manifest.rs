//! Loads a manifest: a config file that has only sources and sinks. The relay validates them.

use std::path::Path;

use hookrelay_model::{ValidationError, ValidationErrorKind};
use serde_json::Value;

use super::{ConfigError, Environment, document::Document, read_toml_text};

/// Reads `file`, and resolves its `{ env = }` and `{ file = }` references.
pub fn load_manifest(file: &Path, env: &Environment) -> Result<Value, ConfigError> {
    let text = read_toml_text(file)?;
    let document = Document::parse(file, &text, env)
        .map_err(|diagnostic| ConfigError::new(vec![*diagnostic]))?;
    let iter_entries = || document.value.as_object().into_iter().flatten();
    let key_errors = iter_entries().filter_map(|(key, value)| {
        let error = match key.as_str() {
            "sources" | "sinks" if value.is_object() => return None,
            "sources" | "sinks" => ValidationError::new("expected a table for each name")
                .with_kind(ValidationErrorKind::WrongType),
            _ => ValidationError::new(format!("unknown key `{key}`"))
                .with_kind(ValidationErrorKind::UnknownKey),
        };
        Some(
            error
                .with_hint("a manifest has only `[sources.NAME]` and `[sinks.NAME]`")
                .prepend_path(key),
        )
    });
    let mut errors: Vec<_> = key_errors.collect();
    // A failed export can leave an empty file, and applying that with pruning would remove
    // everything.
    if iter_entries().next().is_none() {
        errors.push(
            ValidationError::new("the file is empty")
                .with_hint("to define no sources, write `[sources]`"),
        );
    }
    match document.build_diagnostics(errors) {
        diagnostics if diagnostics.is_empty() => Ok(document.value),
        diagnostics => Err(ConfigError::new(diagnostics)),
    }
}
