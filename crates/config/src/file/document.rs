//! Converts a TOML file to one JSON value, and resolves its `{ env = }` and `{ file = }`
//! references.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    path::{Path, PathBuf},
};

use hookrelay_model::{
    ValidationError, ValidationErrorDetail, ValidationErrorKind, text::find_confusable_hint,
};
use serde_json::Value;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    Environment,
    dotenv::looks_like_variable_name,
    error::Diagnostic,
    get_parent_directory, read_text,
    snippet::{MASK, TokenizedSource},
};
use crate::schema::is_displayable_key;

/// The keys of these tables are user-defined, so no declaration applies to them.
const FREE_FORM_TABLES: [&str; 2] = ["headers", "params"];

type KeyPath = Vec<String>;

pub struct Document<'a> {
    file: &'a Path,
    text: &'a str,
    env: &'a Environment,
    pub value: Value,
    /// The path of every `{ file = }` reference, readable or not.
    pub referenced_files: BTreeSet<PathBuf>,
    /// Errors for the references that could not be resolved. They are null in `value`.
    pub reference_errors: Vec<ValidationError>,
    entries: BTreeMap<KeyPath, SourceEntry>,
    /// The spans of `text` that may be displayed, as a map from start offset to end offset.
    visible_spans: BTreeMap<usize, usize>,
}

/// The location of one key and its value in the file.
struct SourceEntry {
    key_span: Range<usize>,
    /// The span of the value, or of the key if the value is a table.
    value_span: Range<usize>,
    /// The value, if it must be redacted.
    secret_text: Option<String>,
}

impl<'a> Document<'a> {
    pub fn parse(
        file: &'a Path,
        text: &'a str,
        env: &'a Environment,
    ) -> Result<Self, Box<Diagnostic>> {
        let root =
            DeTable::parse(text).map_err(|error| build_syntax_diagnostic(file, text, &error))?;
        let mut document = Self {
            file,
            text,
            env,
            value: Value::Null,
            referenced_files: BTreeSet::new(),
            reference_errors: Vec::new(),
            entries: BTreeMap::new(),
            visible_spans: BTreeMap::new(),
        };
        document.value = document.convert_table(&[], root.get_ref());
        Ok(document)
    }

    fn convert_table(&mut self, path: &[String], table: &DeTable) -> Value {
        let members = table.iter().map(|(key, value)| {
            let name = key.get_ref().to_string();
            if !contains_url(&name) {
                self.mark_visible(key.span());
            }
            (name.clone(), self.convert_value([path, &[name]].concat(), key.span(), value))
        });
        Value::Object(members.collect())
    }

    fn convert_value(
        &mut self,
        path: KeyPath,
        key_span: Range<usize>,
        spanned_value: &Spanned<DeValue>,
    ) -> Value {
        let mut entry = SourceEntry {
            key_span: key_span.clone(),
            value_span: spanned_value.span(),
            secret_text: None,
        };
        let value = match spanned_value.get_ref() {
            DeValue::Table(table) => match self.resolve_reference(table) {
                Some(Ok(text)) => {
                    entry.secret_text = Some(text.clone());
                    text.into()
                }
                Some(Err(error)) => {
                    self.reference_errors.push(ValidationError { path: path.clone(), ..error });
                    Value::Null
                }
                None => {
                    entry.value_span = key_span;
                    self.convert_table(&path, table)
                }
            },
            DeValue::Array(items) => {
                Value::from_iter(items.iter().enumerate().map(|(index, item)| {
                    self.convert_value(
                        [&path[..], &[index.to_string()]].concat(),
                        item.span(),
                        item,
                    )
                }))
            }
            other => {
                let value =
                    convert_scalar(other, self.text.get(spanned_value.span()).unwrap_or_default());
                if value.is_boolean()
                    || is_displayable_path(&path) && !value.as_str().is_some_and(contains_url)
                {
                    self.mark_visible(spanned_value.span());
                } else {
                    entry.secret_text =
                        Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned));
                }
                value
            }
        };
        self.entries.insert(path, entry);
        value
    }

    /// Returns `None` if `table` is not a reference.
    fn resolve_reference(&mut self, table: &DeTable) -> Option<Result<String, ValidationError>> {
        let (key, target) = table.iter().next().filter(|_| table.len() == 1)?;
        let target_name = target.get_ref().as_str()?.trim();
        // Users sometimes write the secret itself instead of a variable name or path.
        let (is_displayable, text) = match key.get_ref().as_ref() {
            "env" => (looks_like_variable_name(target_name), self.env.get_required(target_name)),
            "file" => {
                let path = get_parent_directory(self.file).join(target_name);
                let text = read_text(&path).map(|text| text.trim_end_matches(['\r', '\n']).into());
                self.referenced_files.insert(path);
                (looks_like_path(target_name), text)
            }
            _ => return None,
        };
        self.mark_visible(key.span());
        if is_displayable {
            self.mark_visible(target.span());
        }
        Some(text)
    }

    fn mark_visible(&mut self, span: Range<usize>) {
        self.visible_spans.insert(span.start, span.end);
    }

    /// Returns diagnostics for the unresolved references, and for each of `errors` that no
    /// unresolved reference caused.
    pub fn build_diagnostics(&self, mut errors: Vec<ValidationError>) -> Vec<Diagnostic> {
        let unresolved_paths: BTreeSet<_> =
            self.reference_errors.iter().map(|error| &error.path).collect();
        errors.retain(|error| {
            let first_descendant = unresolved_paths.range::<&KeyPath, _>(&error.path..).next();
            !first_descendant.is_some_and(|path| path.starts_with(&error.path))
        });
        let tokenized_source = TokenizedSource::new(self.text);
        let all_errors = self.reference_errors.iter().cloned().chain(errors);
        all_errors.map(|error| self.build_diagnostic(error, &tokenized_source)).collect()
    }

    fn build_diagnostic(
        &self,
        mut error: ValidationError,
        tokenized_source: &TokenizedSource,
    ) -> Diagnostic {
        let mut ancestors =
            (1..=error.path.len()).rev().filter_map(|depth| error.path.get(..depth));
        let nearest_entry = ancestors.find_map(|path| self.entries.get_key_value(path));
        let snippet = nearest_entry.map(|(path, entry)| {
            let is_key_error = error.kind == ValidationErrorKind::UnknownKey;
            let descendants =
                self.entries.range(path.clone()..).take_while(|(key, _)| key.starts_with(path));
            for secret_text in descendants.filter_map(|(_, entry)| entry.secret_text.as_deref()) {
                error.message = redact_secret(&error.message, secret_text);
            }
            let highlight =
                if is_key_error { entry.key_span.clone() } else { entry.value_span.clone() };
            tokenized_source.build_snippet(highlight, |offset| {
                self.visible_spans
                    .range(..=offset)
                    .next_back()
                    .is_some_and(|(_, end)| offset < *end)
            })
        });
        for key in error.path.iter_mut().filter(|key| contains_url(key)) {
            error.message = redact_secret(&error.message, key);
            *key = MASK.into();
        }
        Diagnostic::new(self.file, translate_serde_error(error)).with_snippet(snippet)
    }
}

fn convert_scalar(value: &DeValue, source_text: &str) -> Value {
    let number = match value {
        DeValue::String(text) => return text.as_ref().into(),
        DeValue::Boolean(flag) => return (*flag).into(),
        DeValue::Integer(integer) => {
            i64::from_str_radix(integer.as_str(), integer.radix()).ok().map(Into::into)
        }
        DeValue::Float(float) => float.as_str().parse().ok().and_then(serde_json::Number::from_f64),
        _ => None,
    };
    number.map_or_else(|| source_text.into(), Value::Number)
}

fn is_displayable_path(path: &[String]) -> bool {
    let mut keys = path.iter().rev().filter(|key| key.parse::<usize>().is_err());
    keys.next().is_some_and(|key| is_displayable_key(key))
        && !keys.any(|key| FREE_FORM_TABLES.contains(&key.as_str()))
}

fn looks_like_path(text: &str) -> bool {
    let is_word = |word: &str| word.len() < 16 && word.chars().all(char::is_alphanumeric);
    text.contains(['.', '/']) && text.split(['.', '/', '_', '-', '~', ' ']).all(is_word)
}

fn contains_url(text: &str) -> bool {
    text.contains("://")
}

/// Masks `secret_text` in `message`. A value under 12 bytes is masked only where it is quoted,
/// because it may also be an ordinary word.
fn redact_secret(message: &str, secret_text: &str) -> String {
    let variants = [
        secret_text.to_owned(),
        secret_text.trim().to_owned(),
        secret_text.trim().to_ascii_lowercase(),
    ];
    variants.iter().fold(message.to_owned(), |message, variant| match variant.len() {
        0 => message,
        1..12 => {
            message.replace(&format!("`{variant}`"), MASK).replace(&format!("{variant:?}"), MASK)
        }
        _ => message.replace(variant, MASK),
    })
}

/// Rewrites serde's error messages in TOML terminology.
fn translate_serde_error(error: ValidationError) -> ValidationError {
    use ValidationErrorDetail::{ExpectedMap, ExpectedSequence, ExpectedString, MissingField};
    let (message, hint) = match &error.detail {
        Some(ExpectedString) => ("expected text".into(), "put it in quotes".into()),
        Some(ExpectedSequence) => ("expected a list".into(), "put the value in […]".into()),
        Some(ExpectedMap) => ("expected a table".into(), "write { key = … }".into()),
        Some(MissingField(key)) => {
            (format!("`{key}` is missing"), format!("add `{key}` to this table"))
        }
        _ => return error,
    };
    ValidationError { message, hint: error.hint.or(Some(hint)), ..error }
}

fn build_syntax_diagnostic(file: &Path, text: &str, error: &toml::de::Error) -> Diagnostic {
    let message = error.message();
    let text_before_error =
        error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
    let line = text.split('\n').nth(text_before_error.matches('\n').count()).unwrap_or_default();
    let hint = if let Some(hint) = find_confusable_hint(line) {
        hint
    } else if line.starts_with("```") {
        "remove the ``` lines, which belong to Markdown"
    } else if message.contains("duplicate") {
        "define each key and table once"
    } else if message.contains("escape") || message.contains("unicode") {
        "put text that contains a backslash in 'single quotes'"
    } else {
        r#"write `key = "text"` in straight quotes, and close every quote and bracket"#
    };
    let snippet =
        error.span().map(|span| TokenizedSource::new(text).build_syntax_error_snippet(span));
    Diagnostic::new(file, ValidationError::new(format!("invalid TOML: {message}")).with_hint(hint))
        .with_snippet(snippet)
}
