//! The steps that `source add` and `sink add` share.

use anyhow::{Context, bail};
use hookrelay_api_types::{CreateDefinitionRequest, CredentialKind, DefinitionView};
use hookrelay_config::{
    Config, SinkConfig, Source, ValidationContext, iter_sink_names, validate_name,
    validate_source_name,
};
use hookrelay_control::{DefinitionKind, generate_credentials_for_file};
use hookrelay_model::ValidationError;
use reqwest::{Method, StatusCode};
use serde_json::{Map, Value, json};

pub use super::settings::SettingsTable;
use super::{get_collection_name, settings};
use crate::{
    cli::{
        change,
        client::{ApiClient, ApiError, RelayNotRunning},
        credential_output::CredentialOutputOptions,
        output::{escape_control_characters, print_line, print_toml},
        prompt::{self, SecretReader},
    },
    installation::{DEFAULT_LISTEN_ADDRESS, Installation},
};

#[derive(clap::Args)]
#[group(id = "addition")]
pub struct Options {
    /// The name of the new source or sink
    name: Option<String>,
    /// Read the required secrets from standard input, one per line
    #[arg(long)]
    pub secret_stdin: bool,
    #[command(flatten)]
    pub settings: settings::Options,
    /// Print a table for the config file; does not need a running relay
    #[arg(long, conflicts_with_all = ["dry_run", "json", "server"])]
    pub print: bool,
    #[command(flatten)]
    credential_output: CredentialOutputOptions,
    #[command(flatten)]
    pub change: change::Options,
}

/// Where the new source or sink is saved.
pub enum DefinitionStore {
    Relay(ApiClient),
    File(Box<Installation>),
}

pub struct NewDefinition {
    pub kind: DefinitionKind,
    pub name: String,
    pub settings_table: SettingsTable,
    /// The credentials to generate. If empty, those that are required and missing are generated.
    pub credentials_to_generate: Vec<CredentialKind>,
    /// Instructions to print after saving.
    pub next_steps: String,
}

impl DefinitionStore {
    async fn contains(&self, kind: DefinitionKind, name: &str) -> anyhow::Result<bool> {
        let is_not_found = |error: &anyhow::Error| {
            error
                .downcast_ref::<ApiError>()
                .is_some_and(|api_error| api_error.status == StatusCode::NOT_FOUND)
        };
        match self {
            Self::Relay(client) => {
                match client.get_json::<DefinitionView>(&[get_collection_name(kind), name]).await {
                    Err(error) if is_not_found(&error) => Ok(false),
                    result => result.map(|_| true),
                }
            }
            Self::File(installation) => {
                Ok(installation.config.as_ref().is_some_and(|config| match kind {
                    DefinitionKind::Source => config.sources.contains_key(name),
                    DefinitionKind::Sink => config.sinks.contains_key(name),
                }))
            }
        }
    }
}

impl Options {
    /// Connects to the relay or, with `--print`, loads the config file. Call this before prompting,
    /// so that a missing relay is reported before the user enters anything.
    pub fn open_definition_store(&self) -> anyhow::Result<DefinitionStore> {
        let target = &self.change.connection_options;
        if self.print {
            // The config file may not exist yet, or may refer to variables that are set only for
            // the relay.
            let installation = Installation::load(&target.paths).or_else(|_| {
                Installation::locate(&target.paths)
                    .map(|installation| Installation { config: None, ..installation })
            });
            return Ok(DefinitionStore::File(installation?.into()));
        }
        match target.connect() {
            Err(error) if error.is::<RelayNotRunning>() => {
                bail!("{error}\n  Or add --print, for a table to put in the config file.")
            }
            client => client.map(DefinitionStore::Relay),
        }
    }

    pub fn open_secret_reader(&self) -> anyhow::Result<SecretReader> {
        SecretReader::new(self.secret_stdin || self.settings.has_secret_prompts())
    }

    pub async fn resolve_name(
        &self,
        definition_store: &DefinitionStore,
        kind: DefinitionKind,
        default_name: &str,
    ) -> anyhow::Result<String> {
        let validate_name =
            if kind == DefinitionKind::Source { validate_source_name } else { validate_name };
        let validate_name = |name: &str| validate_name(name).map_err(|error| error.to_string());
        loop {
            let name = match &self.name {
                Some(name) => name.trim().to_owned(),
                None => prompt::read_line(
                    "Name",
                    "the argument NAME",
                    Some(default_name),
                    validate_name,
                )?,
            };
            validate_name(&name).map_err(anyhow::Error::msg)?;
            if !definition_store.contains(kind, &name).await? {
                return Ok(name);
            }
            let conflict_message =
                format!("there is already a {kind} `{name}`; choose another name");
            if self.name.is_some() {
                bail!(conflict_message);
            }
            eprintln!("{conflict_message}");
        }
    }

    pub async fn save_definition(
        &self,
        definition_store: DefinitionStore,
        definition: NewDefinition,
    ) -> anyhow::Result<()> {
        let NewDefinition { kind, name, settings_table, credentials_to_generate, next_steps } =
            &definition;
        let client = match definition_store {
            DefinitionStore::Relay(client) => client,
            DefinitionStore::File(installation) => {
                return self.print_table(*installation, definition);
            }
        };
        let body = CreateDefinitionRequest {
            name: name.clone(),
            settings: settings_table.clone(),
            generate: credentials_to_generate.clone(),
        };
        let request = client.build_request(Method::POST, &[get_collection_name(*kind)]).json(&body);
        let may_issue_credentials =
            *kind == DefinitionKind::Source || settings_table["type"] == "webhook";
        let result = self.change.submit_request(
            &client,
            request,
            may_issue_credentials.then_some(&self.credential_output),
        );
        if result.await?.is_some() && !self.change.format.json {
            print_line(format!("\n{}", escape_control_characters(next_steps)))?;
        }
        Ok(())
    }

    /// Prints the definition as TOML. Only the table is written to standard output, so that it can
    /// be appended to the config file.
    fn print_table(
        &self,
        installation: Installation,
        definition: NewDefinition,
    ) -> anyhow::Result<()> {
        let NewDefinition { kind, name, mut settings_table, credentials_to_generate, next_steps } =
            definition;
        let config = installation.config.clone().unwrap_or_default();
        let listen_address =
            installation.get_variable("HOOKRELAY_LISTEN").or(config.listen.as_deref());
        let scheme = if config.tls.is_some() { "https" } else { "http" };
        let base_url = format!(
            "{scheme}://{}",
            listen_address.unwrap_or(DEFAULT_LISTEN_ADDRESS).replace("0.0.0.0", "localhost")
        );
        let credentials = generate_credentials_for_file(
            &config,
            kind,
            &name,
            &mut settings_table,
            &credentials_to_generate,
        )?;
        validate_definition(&config, kind, &name, &settings_table)
            .with_context(|| format!("{kind} `{name}`"))?;
        let credential_writer = self.credential_output.clone().default_to_stdout().open_writer()?;
        let report = credential_writer
            .write_credentials(&mut json!(Vec::from_iter(credentials)), Some(&base_url))?;
        let document =
            Map::from_iter([(get_collection_name(kind).into(), json!({ name: settings_table }))]);
        print_toml(&document, true)?;
        let config_path = installation.config_file.display();
        eprintln!(
            "{}",
            escape_control_characters(&format!(
                "\nAdd that table to {config_path}.{report}\n\n{next_steps}"
            ))
        );
        Ok(())
    }
}

/// Validates like `hookrelay check`, but allows sinks that are missing from `config`, since they
/// may be added next.
fn validate_definition(
    config: &Config,
    kind: DefinitionKind,
    name: &str,
    settings_table: &SettingsTable,
) -> Result<(), ValidationError> {
    let settings_value = Value::Object(settings_table.clone());
    if kind == DefinitionKind::Sink {
        return SinkConfig::new(name, settings_value).map(drop);
    }
    let get_capabilities =
        |name| (name, config.sinks.get(name).map(|config| config.sink.capabilities()));
    let sinks = iter_sink_names(settings_table).map(get_capabilities).collect();
    let context =
        ValidationContext { sink_capabilities: sinks, has_public_url: config.public_url.is_some() };
    Source::new(name, settings_value, &context).map(drop)
}
