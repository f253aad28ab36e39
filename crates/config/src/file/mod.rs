//! Loads the config file into a [`Config`], or into diagnostics that show each offending line with
//! secrets masked.

mod document;
mod dotenv;
mod environment;
mod error;
mod manifest;
mod snippet;
mod write;

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use hookrelay_model::ValidationError;

pub use self::{
    environment::Environment,
    error::ConfigError,
    manifest::load_manifest,
    write::{to_inline_toml, to_toml},
};
use crate::Config;
use document::Document;

const MAX_FILE_BYTES: u64 = 16 << 20;

impl Config {
    pub fn load(file: &Path, env: &Environment) -> Result<Self, ConfigError> {
        let mut watched_files = [&[file.to_owned()], env.dotenv_files()].concat();
        let build_error = |diagnostics, watched_files| {
            ConfigError::new(diagnostics).with_watched_files(watched_files)
        };
        let text = read_toml_text(file)
            .map_err(|error| error.with_watched_files(watched_files.clone()))?;
        let env_file = find_env_file(file, &text, env);
        watched_files.extend(env_file.clone());
        let env = &add_env_file(env, env_file)
            .map_err(|error| error.with_watched_files(watched_files.clone()))?;
        let document = match Document::parse(file, &text, env) {
            Ok(document) => document,
            Err(syntax_error) => return Err(build_error(vec![*syntax_error], watched_files)),
        };
        watched_files.extend(document.referenced_files.iter().cloned());
        match Self::new(document.value.clone()) {
            Ok(config) if document.reference_errors.is_empty() => {
                let data_directory = config
                    .data_directory
                    .map(|data_directory| get_parent_directory(file).join(data_directory));
                Ok(Self { data_directory, watched_files, ..config })
            }
            result => Err(build_error(
                document.build_diagnostics(result.err().unwrap_or_default()),
                watched_files,
            )),
        }
    }

    /// Returns the `data` setting of `file`, even if other settings are invalid.
    pub fn read_data_directory(
        file: &Path,
        env: &Environment,
    ) -> Result<Option<PathBuf>, ConfigError> {
        let text = read_toml_text(file)?;
        // Commands must find the relay even if they cannot read its `env_file`.
        let extended_env = add_env_file(env, find_env_file(file, &text, env));
        Ok(read_path_setting(file, &text, extended_env.as_ref().unwrap_or(env), "data"))
    }
}

/// Returns the top-level setting `key` in `text` as a path relative to `file`, even if other
/// settings are invalid.
fn read_path_setting(file: &Path, text: &str, env: &Environment, key: &str) -> Option<PathBuf> {
    // If the file has a syntax error, parse only the keys above the first table.
    let top_level_text = text.split("\n[").next().unwrap_or_default();
    let document =
        Document::parse(file, text, env).or_else(|_| Document::parse(file, top_level_text, env));
    Some(get_parent_directory(file).join(document.ok()?.value.get(key)?.as_str()?.trim()))
}

fn find_env_file(file: &Path, text: &str, env: &Environment) -> Option<PathBuf> {
    // The substring check avoids parsing a large file twice.
    text.contains("env_file").then(|| read_path_setting(file, text, env, "env_file"))?
}

fn add_env_file(env: &Environment, env_file: Option<PathBuf>) -> Result<Environment, ConfigError> {
    env_file.iter().try_fold(env.clone(), |env, path| env.with_file(path))
}

/// Loads a TOML file other than the config file, such as a fleet file, and resolves its `{ env = }`
/// and `{ file = }` references.
pub fn load_toml_table(file: &Path, env: &Environment) -> Result<serde_json::Value, ConfigError> {
    let text = read_toml_text(file)?;
    let document = Document::parse(file, &text, env)
        .map_err(|diagnostic| ConfigError::new(vec![*diagnostic]))?;
    match document.reference_errors.is_empty() {
        true => Ok(document.value),
        false => Err(ConfigError::new(document.build_diagnostics(Vec::new()))),
    }
}

fn read_toml_text(file: &Path) -> Result<String, ConfigError> {
    let text = read_text(file).map_err(|error| ConfigError::from_errors(file, [error]))?;
    Ok(normalize_line_endings(&text))
}

fn get_parent_directory(file: &Path) -> &Path {
    file.parent().unwrap_or(Path::new(""))
}

fn normalize_line_endings(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Reads a UTF-8 file, and strips its byte order mark.
pub fn read_text(path: &Path) -> Result<String, ValidationError> {
    read_text_from(File::open(path).map_err(to_read_error)?)
}

fn to_read_error(error: io::Error) -> ValidationError {
    ValidationError::new(format!("cannot read the file: {error}"))
        .with_hint("check its path and its permissions")
}

/// Like [`read_text`], for an open reader such as standard input.
pub fn read_text_from(reader: impl Read) -> Result<String, ValidationError> {
    let mut bytes = Vec::new();
    reader.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(to_read_error)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(ValidationError::new("the file is larger than 16 MiB")
            .with_hint("check that the path is correct"));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(ValidationError::new("the file is not UTF-8 text").with_hint("save it as UTF-8")),
    }
}
