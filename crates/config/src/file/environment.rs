use std::{
    collections::{BTreeSet, HashMap},
    fmt,
    path::{Path, PathBuf},
};

use hookrelay_model::ValidationError;

use super::{ConfigError, dotenv, error::Diagnostic, get_parent_directory, read_text};

/// Environment variables, in order of precedence: the process's, the config file's `env_file`,
/// `.env` in the working directory, and `.env` next to the config file. The process environment is
/// never modified.
#[derive(Clone, Default)]
pub struct Environment {
    variables: HashMap<String, Result<String, ValidationError>>,
    process_variables: HashMap<String, Result<String, ValidationError>>,
    dotenv_files: Vec<PathBuf>,
}

impl Environment {
    pub fn load(config_file: Option<&Path>) -> Result<Self, ConfigError> {
        let mut dotenv_files = vec![PathBuf::from(".env")];
        dotenv_files.extend(config_file.map(|file| get_parent_directory(file).join(".env")));
        dotenv_files.dedup();
        let process_variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self::from_parts(process_variables, dotenv_files)
    }

    /// `variables` override `dotenv_files`, and earlier files override later ones. Missing files
    /// are skipped.
    pub fn from_parts(
        variables: impl IntoIterator<Item = (String, String)>,
        dotenv_files: Vec<PathBuf>,
    ) -> Result<Self, ConfigError> {
        let mut env = Self { dotenv_files: dotenv_files.clone(), ..Self::default() };
        // `.env` is also a common name for a Python virtual environment directory.
        for file in dotenv_files.iter().rev().filter(|file| file.is_file()) {
            env.load_file(file).map_err(|error| {
                ConfigError::new(vec![*error]).with_watched_files(dotenv_files.clone())
            })?;
        }
        env.process_variables =
            variables.into_iter().map(|(name, value)| (name, Ok(value))).collect();
        env.variables.extend(env.process_variables.clone());
        Ok(env)
    }

    /// Adds the variables of `file`, which must exist. They override those of other files.
    pub(crate) fn with_file(mut self, file: &Path) -> Result<Self, ConfigError> {
        self.load_file(file).map_err(|error| ConfigError::new(vec![*error]))?;
        self.variables.extend(self.process_variables.clone());
        Ok(self)
    }

    /// Parses only the variables in `text`. `file` is used in error messages.
    pub(crate) fn from_text(file: &Path, text: &str) -> Result<Self, ConfigError> {
        let mut env = Self::default();
        env.load_text(file, text).map_err(|error| ConfigError::new(vec![*error]))?;
        Ok(env)
    }

    fn load_file(&mut self, file: &Path) -> Result<(), Box<Diagnostic>> {
        self.load_text(file, &read_text(file).map_err(|error| Diagnostic::new(file, error))?)
    }

    fn load_text(&mut self, file: &Path, text: &str) -> Result<(), Box<Diagnostic>> {
        let to_diagnostic =
            |(error, snippet)| Diagnostic::new(file, error).with_snippet(Some(snippet));
        for dotenv::Assignment { line_number, name, value } in
            dotenv::parse_dotenv(text).map_err(|error| to_diagnostic(*error))?
        {
            let value = match value {
                Err(error) if name.starts_with("HOOKRELAY_") => {
                    return Err(
                        to_diagnostic((error, dotenv::build_snippet(line_number, &name))).into()
                    );
                }
                other => other.map_err(|error| ValidationError {
                    message: format!("in {}:{line_number}, {}", file.display(), error.message),
                    ..error
                }),
            };
            self.variables.insert(name, value);
        }
        Ok(())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name)?.as_deref().ok()
    }

    /// Like [`Self::get`], but an ambiguous value is an error.
    pub(crate) fn try_get(&self, name: &str) -> Result<Option<&str>, ValidationError> {
        self.variables.get(name).map(|value| value.as_deref().map_err(Clone::clone)).transpose()
    }

    /// The variable names, sorted.
    pub(crate) fn variable_names(&self) -> impl Iterator<Item = &str> {
        self.variables.keys().map(String::as_str).collect::<BTreeSet<_>>().into_iter()
    }

    pub(super) fn dotenv_files(&self) -> &[PathBuf] {
        &self.dotenv_files
    }

    /// Resolves `{ env = name }`. Fails if the variable is unset, empty or ambiguous.
    pub(super) fn get_required(&self, name: &str) -> Result<String, ValidationError> {
        let is_displayable = dotenv::looks_like_variable_name(name);
        let label =
            if is_displayable { format!("the variable {name}") } else { "this variable".into() };
        let error = match self.variables.get(name) {
            Some(Ok(value)) if value.trim().is_empty() => {
                ValidationError::new(format!("{label} is empty"))
            }
            Some(value) => return value.clone(),
            None => ValidationError::new(format!("{label} is not set")),
        };
        let similar_name = self
            .variables
            .keys()
            .find(|candidate| *candidate != name && candidate.eq_ignore_ascii_case(name));
        Err(error.with_hint(match similar_name {
            Some(similar_name) => format!("names are case-sensitive, and `{similar_name}` is set"),
            None if is_displayable => format!("export it, or add {name}=… to .env"),
            None => "`env` takes the name of a variable that is exported or in .env".into(),
        }))
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Environment").field("files", &self.dotenv_files).finish_non_exhaustive()
    }
}
