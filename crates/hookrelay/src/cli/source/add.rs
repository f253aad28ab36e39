//! `hookrelay source add`

use anyhow::{Context, ensure};
use clap::builder::PossibleValuesParser;
use hookrelay_api_types::{CredentialKind, DefinitionView};
use hookrelay_config::WILDCARD_SOURCE;
use hookrelay_providers::{AuthMethod, Provider, SetupInstructions};
use hookrelay_store::DefinitionKind;

use crate::cli::{
    definitions::add::{self, DefinitionStore, NewDefinition, SettingsTable},
    github,
    output::format_value,
    prompt::{self, SecretReader},
};

#[derive(clap::Args)]
#[group(id = "source")]
#[command(after_help = r#"Examples:
  hookrelay source add
  hookrelay source add repo --provider github --events activity,alerts --sink chat -y
  hookrelay source add shop github --repo acme/shop --events activity --sink chat --gh
  hookrelay source add payments --provider stripe --sink chat --secret-stdin -y < secret.txt
  hookrelay source add shop --provider generic --set scheme=bearer --sink erp
  hookrelay source add status --provider statuspage --sink chat --print >> hookrelay.toml"#)]
pub struct Options {
    /// The provider that sends the events
    #[arg(long, ignore_case = true,
        value_parser = PossibleValuesParser::new(list_provider_names()))]
    provider: Option<String>,
    /// A sink for the source's events. Can be repeated or comma-separated
    #[arg(long = "sink", alias = "sinks", value_name = "NAME", value_delimiter = ',')]
    sinks: Vec<String>,
    /// Store events without delivering them
    #[arg(long, conflicts_with = "sinks")]
    no_sinks: bool,
    /// GitHub's event profiles, such as activity,alerts
    #[arg(long, value_name = "PROFILES", value_delimiter = ',')]
    events: Vec<String>,
    /// Generate an unguessable URL, so that no secret from the provider is needed
    #[arg(long)]
    private_url: bool,
    #[command(flatten)]
    add_options: add::Options,
    /// The same as --provider
    #[arg(value_name = "PROVIDER", conflicts_with = "provider", hide_possible_values = true,
        help_heading = None::<&str>,
        ignore_case = true,
        value_parser = PossibleValuesParser::new(list_provider_names()))]
    sender: Option<String>,
    #[command(flatten)]
    github: github::InstallOptions,
}

/// Returns the provider names, with the most common first.
fn list_provider_names() -> Vec<&'static str> {
    const COMMON_PROVIDERS: [&str; 4] = ["github", "generic", "stripe", "email"];
    let other_providers =
        Provider::all().map(Provider::name).filter(|name| !COMMON_PROVIDERS.contains(name));
    COMMON_PROVIDERS.into_iter().chain(other_providers).collect()
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let add_options = &options.add_options;
    let (definition_store, argument_settings) = (
        add_options.open_definition_store()?,
        add_options.settings.parse_arguments(DefinitionKind::Source)?,
    );
    ensure!(!argument_settings.contains_key("provider"), "specify the provider with --provider");
    let provider = match options.provider.as_ref().or(options.sender.as_ref()) {
        Some(provider) => provider,
        None if options.github.is_specified() => "github",
        None => prompt::select_one("Who sends the events?", "--provider", &list_provider_names())?,
    };
    let provider = Provider::find(provider).context("there is no such provider")?;
    let instructions = &provider.instructions;
    let name = add_options
        .resolve_name(&definition_store, DefinitionKind::Source, provider.name())
        .await?;

    let mut table = SettingsTable::from_iter([("provider".into(), provider.name().into())]);
    if !options.events.is_empty() {
        table.insert("events".into(), options.events.clone().into());
    }
    table.extend(argument_settings);
    if !options.sinks.is_empty() {
        table.insert("sinks".into(), options.sinks.iter().map(|sink| sink.trim()).collect());
    } else if !options.no_sinks && !table.contains_key("sinks") {
        table.insert("sinks".into(), prompt_for_sinks(&definition_store).await?.into());
    }
    if options.github.is_specified() {
        return github::add_source(&options.github, add_options, &name, table).await;
    }
    let mut secret_reader = add_options.open_secret_reader()?;
    let credentials_to_generate =
        options.resolve_credentials(instructions, &name, &mut table, &mut secret_reader)?;
    add_options.settings.read_secrets(&mut table, secret_reader)?;

    let has_secret =
        table.contains_key("secret") || credentials_to_generate.contains(&CredentialKind::Secret);
    let setup_instructions = match instructions.auth_method {
        AuthMethod::GeneratedSecret if !has_secret => {
            "Give the sender the URL. It needs no secret.".into()
        }
        AuthMethod::ProviderSecret(secret_label)
            if credentials_to_generate.contains(&CredentialKind::Slug) && !has_secret =>
        {
            let secret_instructions = match add_options.print {
                true => "put it in the table as `secret`".into(),
                false => format!("run: hookrelay source edit {name} --ask secret"),
            };
            format!(
                "{}\n{secret_label} lets the relay check signatures too. Once you have it, {secret_instructions}",
                instructions.steps
            )
        }
        _ => instructions.steps.to_owned(),
    };
    let (shell_argument, hint) = match name.as_str() {
        WILDCARD_SOURCE => ("'*'", "\nIn place of *, each sender puts a name of its choice."),
        name => (name, ""),
    };
    let next_steps =
        format!("{setup_instructions}{hint}\n\nTry it:  hookrelay send {shell_argument}");
    add_options
        .save_definition(
            definition_store,
            NewDefinition {
                kind: DefinitionKind::Source,
                name,
                settings_table: table,
                credentials_to_generate,
                next_steps,
            },
        )
        .await
}

impl Options {
    /// Reads the provider's secret into `table` if there is one, and returns the credentials to
    /// generate.
    fn resolve_credentials(
        &self,
        instructions: &SetupInstructions,
        name: &str,
        table: &mut SettingsTable,
        secret_reader: &mut SecretReader,
    ) -> anyhow::Result<Vec<CredentialKind>> {
        let is_specified =
            |key: &&str| table.contains_key(*key) || self.add_options.settings.prompts_for_key(key);
        let has_secret = ["secret", "public_key"].iter().any(is_specified);
        let is_unauthenticated = table.get("unauthenticated").is_some_and(|flag| *flag != false);
        let slug_credentials = Vec::from_iter(self.private_url.then_some(CredentialKind::Slug));
        let secret = match instructions.auth_method {
            _ if has_secret || is_unauthenticated => return Ok(slug_credentials),
            _ if self.add_options.secret_stdin => {
                Some(secret_reader.read_secret("The sender's secret")?)
            }
            AuthMethod::GeneratedSecret => {
                return Ok([vec![CredentialKind::Secret], slug_credentials].concat());
            }
            AuthMethod::ProviderSecret(_) if self.private_url => None,
            AuthMethod::ProviderSecret(secret_label) => {
                if prompt::is_interactive() {
                    eprintln!(
                        "{}\nThe URL will be /hooks/{name} on the relay's public address. If you \
                         have no secret yet, leave it blank for a private URL instead.",
                        instructions.steps
                    );
                }
                secret_reader.read_optional_secret(
                    secret_label,
                    "--secret-stdin, or do without it with --private-url",
                )?
            }
            AuthMethod::PrivateUrl => None,
        };
        let Some(secret) = secret else { return Ok(vec![CredentialKind::Slug]) };
        table.insert("secret".into(), secret.into());
        Ok(slug_credentials)
    }
}

async fn prompt_for_sinks(definition_store: &DefinitionStore) -> anyhow::Result<Vec<String>> {
    let (question, flag) = ("Where should its events go?", "--sink NAME, or --no-sinks");
    let sink_names: Vec<_> = match definition_store {
        DefinitionStore::Relay(client) => {
            let sinks = client.list_items::<DefinitionView>(&["sinks"], &(), usize::MAX).await?;
            sinks.iter().filter(|sink| !sink.retired).map(|sink| format_value(&sink.name)).collect()
        }
        DefinitionStore::File(installation) => {
            installation.config.iter().flat_map(|config| config.sinks.keys().cloned()).collect()
        }
    };
    ensure!(
        !sink_names.is_empty(),
        "there is no sink for the source's events yet\n  Add one with `hookrelay sink \
             add`, or pass {flag}."
    );
    // Preselect the first sink: the relay lists the newest first, which is the most likely choice.
    let choices: Vec<_> =
        sink_names.into_iter().enumerate().map(|(index, name)| (name, index == 0)).collect();
    prompt::select_many(question, flag, &choices)
}
