//! Converts the config files of other relays to an equivalent hookrelay configuration. Each format
//! has its own module.

mod retries;
mod routes;
mod server;
mod sources;
mod variables;

use std::{collections::BTreeSet, path::Path};

use hookrelay_model::{ValidationError, ValidationErrorDetail, text::find_confusable_hint};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::{Config, ConfigError, Environment, file::read_text};

type JsonTable = Map<String, Value>;

/// Substitutes for an unset variable. It is valid for every key, so that the other settings can
/// still be validated.
const PLACEHOLDER_VALUE: &str = "https://unset.invalid/api/webhooks/1/unset";

pub struct Import {
    /// The converted config. It references a variable wherever the original file did.
    pub document: JsonTable,
    /// Messages about omitted settings and changed behaviour.
    pub warnings: Vec<String>,
    /// Whether `document` contains a literal secret.
    pub contains_secrets: bool,
    env: Environment,
}

impl Import {
    /// Detects the format from the file's extension and content. `env` has the original relay's
    /// variables.
    pub fn read(file: &Path, env: Environment) -> Result<Self, ConfigError> {
        let to_config_error = |error| ConfigError::from_errors(file, [error]);
        let text = read_text(file).map_err(to_config_error)?;
        let mut import =
            Self { document: Map::new(), warnings: vec![], contains_secrets: false, env };
        let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
        if extension == "json" || extension == "jsonc" || text.trim().starts_with(['{', '/']) {
            let root = parse_json(&text).map_err(to_config_error)?;
            let variables_files = [".dev.vars", ".env"].map(|name| file.with_file_name(name));
            if let Some(variables_file) = variables_files.iter().find(|path| path.is_file()) {
                import.env = import.env.with_file(variables_file)?;
                server::set_env_file(variables_file, &mut import);
            }
            // In a sources.json, these keys would be source names, with objects as values.
            let is_routes_file = ["subs", "sinks"].iter().any(|key| root[*key].is_array());
            let convert_file = if is_routes_file {
                routes::convert_routes_file
            } else {
                sources::convert_sources_file
            };
            convert_file(root, &mut import).map_err(to_config_error)?;
        } else {
            import.env = Environment::from_text(file, &text)?;
            server::set_env_file(file, &mut import);
            variables::convert_env_file(&mut import).map_err(to_config_error)?;
        }
        let (document, _) = import.resolve_variables();
        let config =
            Config::new(document).map_err(|errors| ConfigError::from_errors(file, errors))?;
        import.warnings.extend(config.warnings);
        Ok(import)
    }

    /// Returns the document with its variables substituted, and the names of the unset variables.
    pub fn resolve_variables(&self) -> (Value, BTreeSet<String>) {
        fn substitute_variables(
            value: &mut Value,
            env: &Environment,
            unset_names: &mut BTreeSet<String>,
        ) {
            if let Some(name) = value["env"].as_str() {
                let text = env.get(name).filter(|text| !text.trim().is_empty());
                unset_names.extend(text.is_none().then(|| name.to_owned()));
                *value = text.unwrap_or(PLACEHOLDER_VALUE).into();
            }
            match value {
                Value::Object(table) => table
                    .values_mut()
                    .for_each(|child| substitute_variables(child, env, unset_names)),
                Value::Array(items) => {
                    items.iter_mut().for_each(|child| substitute_variables(child, env, unset_names))
                }
                _ => {}
            }
        }
        let (mut document, mut unset_names) =
            (Value::Object(self.document.clone()), BTreeSet::new());
        substitute_variables(&mut document, &self.env, &mut unset_names);
        (document, unset_names)
    }

    fn add_warning(&mut self, warning: impl Into<String>) {
        self.warnings.push(warning.into());
    }

    /// Adds a warning for each of `unknown_keys`, which are in the table at `path_prefix`.
    fn warn_unsupported_keys(&mut self, path_prefix: &str, unknown_keys: &JsonTable) {
        for key in unknown_keys.keys().filter(|key| *key != "$schema") {
            self.add_warning(format!(
                "`{path_prefix}{key}` is omitted: hookrelay has no such setting"
            ));
        }
    }

    /// Sets the top-level `key`, omitting null values and empty tables.
    fn set_key(&mut self, key: &str, value: Value) {
        self.document.extend(remove_empty_values(value).map(|value| (key.into(), value)));
    }

    /// Adds `table` as `kind.name`, where `kind` is `sources`, `sinks` or `tokens`. Fails if
    /// `name` is already defined.
    fn add_definition(
        &mut self,
        kind: &str,
        name: &str,
        table: Value,
    ) -> Result<(), ValidationError> {
        let entries = self.document.entry(kind).or_insert(json!({}));
        if entries.get(name).is_some() {
            let error = ValidationError::new("duplicate name").with_hint("rename one of them");
            return Err(error.prepend_path(name).prepend_path(kind));
        }
        entries[name] = remove_empty_values(table).unwrap_or(json!({}));
        Ok(())
    }

    /// Returns the trimmed value of the variable `name`, or `None` if it is unset or blank.
    fn get_variable(&self, name: &str) -> Result<Option<&str>, ValidationError> {
        let value = self.env.try_get(name).map_err(|error| error.prepend_path(name))?;
        Ok(value.map(str::trim).filter(|value| !value.is_empty()))
    }
}

fn build_env_reference(variable_name: &str) -> Value {
    json!({ "env": variable_name.trim() })
}

fn remove_empty_values(value: Value) -> Option<Value> {
    let Value::Object(table) = value else { return (!value.is_null()).then_some(value) };
    let table: JsonTable = table
        .into_iter()
        .filter_map(|(key, child)| Some((key, remove_empty_values(child)?)))
        .collect();
    (!table.is_empty()).then_some(table.into())
}

fn parse_json(text: &str) -> Result<Value, ValidationError> {
    let root = jsonc_parser::parse_to_serde_value::<Value>(text, &Default::default());
    let to_validation_error = |error: jsonc_parser::errors::ParseError| {
        let line = text.lines().nth(error.line_display().saturating_sub(1)).unwrap_or_default();
        let fence_hint =
            line.starts_with("```").then_some("remove the ``` lines, which belong to Markdown");
        let hint = find_confusable_hint(line).or(fence_hint).map(String::from);
        ValidationError { hint, ..ValidationError::new(format!("invalid JSON: {error}")) }
    };
    match root.map_err(to_validation_error)? {
        Value::Object(table) if !table.is_empty() => Ok(table.into()),
        _ => Err(ValidationError::new("there is nothing to import")
            .with_hint("specify a routes.jsonc, a sources.json or a .env")),
    }
}

fn deserialize_value<T: DeserializeOwned>(value: Value) -> Result<T, ValidationError> {
    serde_path_to_error::deserialize(value).map_err(|error| match ValidationError::from(error) {
        error if error.detail == Some(ValidationErrorDetail::ExpectedFloat) => ValidationError {
            message: "wrong type, expected a number without quotes".into(),
            ..error
        },
        error => error,
    })
}
