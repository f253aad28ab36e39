//! An installation's paths and settings. Flags override environment variables, which override the
//! config file.

use std::path::{Path, PathBuf};

use hookrelay_config::{Config, ConfigError, Environment};
use hookrelay_model::Secret;

pub const DEFAULT_LISTEN_ADDRESS: &str = "127.0.0.1:8080";
const DEFAULT_CONFIG_FILE: &str = "hookrelay.toml";
const DEFAULT_DATA_DIRECTORY: &str = "hookrelay-data";

#[derive(Clone, clap::Args)]
pub struct PathOptions {
    /// The config file [default: hookrelay.toml, if it exists] [env: HOOKRELAY_CONFIG]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The directory for the database, key and admin token [default: hookrelay-data] [env:
    /// HOOKRELAY_DATA]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
}

pub struct Installation {
    /// The path of the config file, which may not exist.
    pub config_file: PathBuf,
    /// `None` if no file was specified and the default file does not exist.
    pub config: Option<Config>,
    pub data_directory: PathBuf,
    pub env: Environment,
}

impl Installation {
    pub fn load(paths: &PathOptions) -> Result<Self, ConfigError> {
        Self::load_with(paths, Config::load)
    }

    /// Reads only `data` from the config file, so that a command can find the relay while the file
    /// is being edited, or without the variables that hold the relay's secrets.
    pub fn locate(paths: &PathOptions) -> Result<Self, ConfigError> {
        Self::load_with(paths, |file, env| {
            Ok(Config {
                data_directory: Config::read_data_directory(file, env)?,
                ..Config::default()
            })
        })
    }

    fn load_with(
        paths: &PathOptions,
        load_config: fn(&Path, &Environment) -> Result<Config, ConfigError>,
    ) -> Result<Self, ConfigError> {
        let explicit_file = match &paths.config {
            Some(file) => Some(file.clone()),
            None => get_non_blank_variable(&Environment::load(None)?, "HOOKRELAY_CONFIG")
                .map(PathBuf::from),
        };
        let config_file = explicit_file.clone().unwrap_or(DEFAULT_CONFIG_FILE.into());
        let env = Environment::load(Some(&config_file))?;
        let config = (explicit_file.is_some() || config_file.exists())
            .then(|| load_config(&config_file, &env))
            .transpose()?;
        let data_directory = (paths.data.as_deref())
            .or(get_non_blank_variable(&env, "HOOKRELAY_DATA").map(Path::new))
            .or(config.as_ref().and_then(|config| config.data_directory.as_deref()))
            .unwrap_or(Path::new(DEFAULT_DATA_DIRECTORY))
            .into();
        Ok(Self { config_file, config, data_directory, env })
    }

    /// Returns `None` if the variable is unset or blank.
    pub fn get_variable(&self, name: &str) -> Option<&str> {
        get_non_blank_variable(&self.env, name)
    }

    pub fn resolve_database_url(&self, database_flag: Option<&str>) -> Option<Secret> {
        let override_url =
            database_flag.or(self.get_variable("HOOKRELAY_DATABASE")).map(Secret::new);
        override_url.or_else(|| self.config.as_ref()?.database_url.clone())
    }

    /// Returns the files that trigger a reload when they change.
    pub fn list_watched_files(&self) -> Vec<PathBuf> {
        self.config
            .as_ref()
            .map_or(vec![self.config_file.clone()], |config| config.watched_files.clone())
    }
}

fn get_non_blank_variable<'a>(env: &'a Environment, name: &str) -> Option<&'a str> {
    env.get(name).map(str::trim).filter(|value| !value.is_empty())
}
