//! `hookrelay token …`

use std::collections::BTreeSet;

use clap::builder::PossibleValuesParser;
use hookrelay_api_types::{NewToken, RotateTokenRequest, TokenView};
use hookrelay_model::{Grant, Time};
use reqwest::Method;
use serde::Serialize;
use serde_json::json;

use super::{
    change, client::ReadOptions, credential_output::CredentialOutputOptions,
    definitions::NamedChangeOptions, output::format_value, time_argument::parse_future_time,
};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  hookrelay token add shop --grant send
  hookrelay token revoke shop -y")]
pub enum Command {
    /// Create a token, which is shown once
    #[command(alias = "create")]
    Add(AddOptions),
    /// List the tokens created with the CLI or the API
    List(ReadOptions),
    /// Replace a token's value, keeping its name and grants
    #[command(after_help = "Example:\n  hookrelay token rotate shop --overlap 1h")]
    Rotate {
        /// The token's name
        name: String,
        /// How long the old token remains valid [default: revoked immediately]
        #[arg(long, value_name = "DURATION")]
        overlap: Option<String>,
        #[command(flatten)]
        credential_output: CredentialOutputOptions,
        #[command(flatten)]
        change: change::Options,
    },
    /// Revoke a token
    Revoke(NamedChangeOptions),
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  hookrelay token add shop --grant send
  hookrelay token add support --grant read,retry --sink erp --expires 90d
  hookrelay token add ci --grant read -y --json --secrets-file - | jq -r '.credentials[0].token'")]
pub struct AddOptions {
    /// A name for the token, shown in receipts
    name: String,
    /// A grant for the token. Can be repeated or comma-separated
    #[arg(long = "grant", alias = "grants", value_name = "GRANT", required = true,
        value_delimiter = ',', ignore_case = true, value_parser = PossibleValuesParser::new(Grant::NAMES))]
    grants: Vec<String>,
    /// Restrict the token to these sources [default: all]
    #[arg(long = "source", value_name = "NAME", value_delimiter = ',')]
    sources: Option<Vec<String>>,
    /// Restrict the token to these sinks [default: all]
    #[arg(long = "sink", value_name = "NAME", value_delimiter = ',')]
    sinks: Option<Vec<String>>,
    /// A duration such as 90d, or an RFC 3339 time [default: never]
    #[arg(long, value_name = "WHEN", value_parser = parse_future_time)]
    expires: Option<Time>,
    #[command(flatten)]
    credential_output: CredentialOutputOptions,
    #[command(flatten)]
    change: change::Options,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Add(AddOptions {
            name,
            grants,
            sources,
            sinks,
            expires,
            credential_output,
            change,
        }) => {
            let body = NewToken {
                name,
                grants: grants.iter().map(|grant| grant.parse()).collect::<Result<_, _>>()?,
                sources: sources.map(BTreeSet::from_iter),
                sinks: sinks.map(BTreeSet::from_iter),
                expires_at: expires,
            };
            issue_token(&["tokens"], body, credential_output, change).await
        }
        Command::List(ReadOptions { format, connection_options }) => {
            let tokens =
                connection_options.connect()?.list_items(&["tokens"], &(), usize::MAX).await?;
            let empty_message =
                "There is only the admin token. Create another with `hookrelay token add`.";
            let headings = ["NAME", "GRANTS", "SOURCES", "SINKS", "EXPIRES", "CREATED BY"];
            format.print_list(tokens, empty_message, headings, format_row)
        }
        Command::Rotate { name, overlap, credential_output, change } => {
            let body = RotateTokenRequest { overlap };
            issue_token(&["tokens", &name, "rotate"], body, credential_output, change).await
        }
        Command::Revoke(options) => {
            options.change.submit_json(Method::DELETE, &["tokens", &options.name], json!({})).await
        }
    }
}

async fn issue_token(
    path: &[&str],
    body: impl Serialize,
    credential_output: CredentialOutputOptions,
    change: change::Options,
) -> anyhow::Result<()> {
    let client = change.connection_options.connect()?;
    let request = client.build_request(Method::POST, path).json(&body);
    change.submit_request(&client, request, Some(&credential_output)).await.map(drop)
}

fn format_row(token: &TokenView) -> [String; 6] {
    let format_allowlist =
        |names: &Option<BTreeSet<String>>| names.as_ref().map_or("all".into(), format_value);
    [
        token.name.clone() + if token.replaced { " (old)" } else { "" },
        format_value(&token.grants),
        format_allowlist(&token.sources),
        format_allowlist(&token.sinks),
        token.expires_at.map_or("never".into(), |time| time.to_string()),
        token.created_by.clone(),
    ]
}
