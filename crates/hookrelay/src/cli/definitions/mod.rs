//! The subcommands that `hookrelay source` and `hookrelay sink` share.

pub mod add;
mod settings;
mod views;

use anyhow::{bail, ensure};
use hookrelay_api_types::{
    CredentialKind, DefinitionView, FinishRotationRequest, RenameRequest, RotateRequest,
    UpdateSettingsRequest,
};
use hookrelay_model::Secret;
use hookrelay_providers::{AuthMethod, Provider};
use hookrelay_store::DefinitionKind;
use reqwest::Method;
use serde_json::{Value, json};

use super::{
    change,
    client::{ConnectionOptions, ReadOptions},
    credential_output::CredentialOutputOptions,
    output::{OutputFormat, escape_to_single_line, print_line},
    prompt::SecretReader,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List all, including those in the config file
    List(ReadOptions),
    /// Show the settings, without secrets
    Show {
        name: String,
        #[command(flatten)]
        format: OutputFormat,
        #[command(flatten)]
        connection_options: ConnectionOptions,
    },
    /// Change settings
    Edit(EditOptions),
    /// Rename, keeping the queue, history and routes
    Rename {
        name: String,
        new_name: String,
        #[command(flatten)]
        change: change::Options,
    },
    /// Add a new secret or private URL alongside the old one; --finish removes the old one
    Rotate(RotateOptions),
    /// Show the private URL and secret that the relay generated
    Reveal {
        name: String,
        #[command(flatten)]
        credential_output: CredentialOutputOptions,
        #[command(flatten)]
        change: change::Options,
    },
    /// Stop accepting new events, and let the queue drain
    Retire(NamedChangeOptions),
    /// Undo `retire`
    Restore(NamedChangeOptions),
    /// Permanently remove a retired source or sink
    #[command(alias = "finalize")]
    Finalise(NamedChangeOptions),
}

#[derive(clap::Args)]
pub struct NamedChangeOptions {
    pub name: String,
    #[command(flatten)]
    pub change: change::Options,
}

#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  hookrelay source edit shop --set 'sinks=["erp", "chat"]' --set routes.chat.digest=5m
  hookrelay sink edit erp --set retry.attempts=10 --unset rate
  hookrelay sink edit chat --ask url"#)]
pub struct EditOptions {
    name: String,
    #[command(flatten)]
    settings: settings::Options,
    /// Remove a key, so that its default applies
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
    #[command(flatten)]
    change: change::Options,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hookrelay source rotate repo             # then give the sender the new secret, and:
  hookrelay source rotate repo --finish
  hookrelay source rotate status --slug
  hookrelay source rotate payments --secret-stdin < new-secret.txt")]
pub struct RotateOptions {
    name: String,
    /// Rotate a source's private URL instead of its secret
    #[arg(long)]
    slug: bool,
    /// Remove the old secret or URL
    #[arg(long)]
    finish: bool,
    /// Read the new secret from standard input or a hidden prompt instead of generating it
    #[arg(long, conflicts_with_all = ["slug", "finish"])]
    secret_stdin: bool,
    #[command(flatten)]
    credential_output: CredentialOutputOptions,
    #[command(flatten)]
    change: change::Options,
}

/// Returns the first segment of the API routes for `kind`, which is also its key in a config file.
fn get_collection_name(kind: DefinitionKind) -> &'static str {
    if kind == DefinitionKind::Source { "sources" } else { "sinks" }
}

pub async fn run(kind: DefinitionKind, command: Command) -> anyhow::Result<()> {
    let collection = get_collection_name(kind);
    match command {
        Command::List(ReadOptions { format, connection_options }) => views::print_definitions(
            kind,
            connection_options.connect()?.list_items(&[collection], &(), usize::MAX).await?,
            format,
        ),
        Command::Show { name, format, connection_options } => format.print_response(
            &connection_options.connect()?.get_json(&[collection, &name]).await?,
            |definition| views::format_definition(kind, definition),
        ),
        Command::Edit(options) => edit_definition(kind, options).await,
        Command::Rename { name, new_name, change } => {
            change
                .submit_post(
                    &[collection, &name, "rename"],
                    RenameRequest { to: new_name, revision: None },
                )
                .await
        }
        Command::Rotate(options) => rotate_credential(kind, options).await,
        Command::Reveal { name, credential_output, change } => {
            let client = change.connection_options.connect()?;
            let request = client.build_request(Method::POST, &[collection, &name, "reveal"]);
            change.submit_request(&client, request, Some(&credential_output)).await.map(drop)
        }
        Command::Retire(options) => {
            options.change.submit_post(&[collection, &options.name, "retire"], json!({})).await
        }
        Command::Restore(options) => {
            options.change.submit_post(&[collection, &options.name, "restore"], json!({})).await
        }
        Command::Finalise(options) => {
            options
                .change
                .submit_json(Method::DELETE, &[collection, &options.name], json!({}))
                .await
        }
    }
}

async fn edit_definition(
    kind: DefinitionKind,
    EditOptions { name, settings, unset, change }: EditOptions,
) -> anyhow::Result<()> {
    let mut table = settings.parse_arguments(kind)?;
    for key in &unset {
        settings::insert_setting(&mut table, key, Value::Null)?;
    }
    settings.read_secrets(&mut table, SecretReader::new(settings.has_secret_prompts())?)?;
    ensure!(!table.is_empty(), "specify what to change, with --set, --set-file, --ask or --unset");
    change
        .submit_json(
            Method::PATCH,
            &[get_collection_name(kind), &name],
            UpdateSettingsRequest { settings: table, generate: Vec::new(), revision: None },
        )
        .await
}

async fn rotate_credential(kind: DefinitionKind, options: RotateOptions) -> anyhow::Result<()> {
    let RotateOptions { name, slug, finish, secret_stdin, credential_output, change } = options;
    let (client, collection) = (change.connection_options.connect()?, get_collection_name(kind));
    let definition = client.get_json::<DefinitionView>(&[collection, &name]).await?;
    let has_secret = |key: &str| definition.secrets.iter().any(|secret_key| secret_key == key);
    let is_slug_rotation =
        slug || has_secret("slug_hash") && !has_secret("secret") && !secret_stdin;
    let credential_kind =
        Some(if is_slug_rotation { CredentialKind::Slug } else { CredentialKind::Secret });
    if finish {
        let body = FinishRotationRequest { what: credential_kind, revision: None };
        return change.submit_post(&[collection, &name, "finish-rotation"], body).await;
    }
    if kind == DefinitionKind::Sink && definition.type_name != "webhook" {
        bail!(
            "only a webhook sink's signing secret can be rotated\n  Replace other \
                 credentials with `hookrelay sink edit {name} --ask KEY`."
        );
    }
    // A generated secret is useless if the provider issues its own.
    let provider = Provider::find(&definition.type_name).filter(|_| kind == DefinitionKind::Source);
    let is_issued_by_provider = provider.is_some_and(|provider| {
        matches!(provider.instructions.auth_method, AuthMethod::ProviderSecret(_))
    });
    let secret = (secret_stdin || is_issued_by_provider && !is_slug_rotation)
        .then(|| SecretReader::read_single_secret(secret_stdin, "The new secret"));
    let secret = secret.transpose()?.as_deref().map(Secret::new);
    let body = RotateRequest { what: credential_kind, secret, revision: None };
    let request = client.build_request(Method::POST, &[collection, &name, "rotate"]).json(&body);
    if change.submit_request(&client, request, Some(&credential_output)).await?.is_some()
        && !change.format.json
    {
        let (peer_label, flag) = match kind {
            DefinitionKind::Source => ("sender", if is_slug_rotation { " --slug" } else { "" }),
            DefinitionKind::Sink => ("receiver", ""),
        };
        let finish_command = format!("hookrelay {kind} rotate {name}{flag} --finish");
        print_line(format!(
            "\nBoth credentials are valid for now. Once the {peer_label} has the new one, run: {}",
            escape_to_single_line(&finish_command)
        ))?;
    }
    Ok(())
}
