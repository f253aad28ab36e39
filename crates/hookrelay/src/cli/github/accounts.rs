//! Commands that store a GitHub token or App on the relay.

use std::path::{Path, PathBuf};

use anyhow::Context;
use hookrelay_api_types::{AccountView, ChangeResponse, HookTarget, NewAccount};
use hookrelay_config::{read_text, read_text_from};
use hookrelay_model::Secret;
use reqwest::{Method, Url};

use super::auth::{self, GithubServerOptions};
use crate::cli::{
    api_response::ApiResponse,
    client::{ConnectionOptions, ReadOptions},
    output::{OutputFormat, format_table, format_value, print_line},
};

#[derive(clap::Args)]
pub struct AccountOptions {
    /// The name under which the relay stores the account
    #[arg(long, value_name = "NAME", default_value = "default")]
    account: String,
    #[command(flatten)]
    github_server: GithubServerOptions,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

#[derive(clap::Args)]
pub struct LoginOptions {
    /// Store the token of the `gh` command [default: GITHUB_TOKEN, else a prompt or standard input]
    #[arg(long)]
    gh: bool,
    #[command(flatten)]
    account_options: AccountOptions,
}

#[derive(clap::Args)]
pub struct LogoutOptions {
    #[arg(default_value = "default")]
    account: String,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

#[derive(clap::Subcommand)]
pub enum AppCommand {
    /// Print the link that registers an App with the required permissions
    Register {
        /// The organisation that will own the App [default: your account]
        #[arg(long)]
        org: Option<String>,
        #[command(flatten)]
        github_server: GithubServerOptions,
        #[command(flatten)]
        connection_options: ConnectionOptions,
    },
    /// Validate a registered App, and store its key on the relay
    Activate {
        /// The App ID or Client ID
        #[arg(long)]
        id: String,
        /// The App's private key; - reads standard input
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        #[command(flatten)]
        account_options: AccountOptions,
    },
    /// Validate a new key, and replace the stored key with it
    ReplaceKey {
        /// The new private key; - reads standard input
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        #[command(flatten)]
        account_options: AccountOptions,
    },
}

pub async fn log_in(LoginOptions { gh, account_options }: LoginOptions) -> anyhow::Result<()> {
    // Always send the server explicitly, so that a github.com token is never sent to the account's
    // previous server.
    let server = account_options
        .github_server
        .resolve_server(&account_options.connection_options)?
        .unwrap_or_default();
    let token = auth::read_token(gh, Some(&server), &account_options.connection_options)?;
    let body =
        NewAccount { server: Some(server), token: Some(token), app_id: None, private_key: None };
    store_account(&account_options, body, |_| String::new()).await
}

pub async fn run_app_command(command: AppCommand) -> anyhow::Result<()> {
    match command {
        AppCommand::Register { org, github_server, connection_options } => {
            print_registration_link(org, &github_server, &connection_options)
        }
        AppCommand::Activate { id, key, account_options } => {
            let server = account_options
                .github_server
                .resolve_server(&account_options.connection_options)?;
            let body = NewAccount {
                server,
                token: None,
                app_id: Some(id),
                private_key: Some(read_private_key(&key)?),
            };
            let format_next_step =
                |app: &AccountView| format!("\nInstall it at {}", format_value(&app.install));
            store_account(&account_options, body, format_next_step).await
        }
        AppCommand::ReplaceKey { key, account_options } => {
            let server = account_options
                .github_server
                .resolve_server(&account_options.connection_options)?;
            let body = NewAccount {
                server,
                token: None,
                app_id: None,
                private_key: Some(read_private_key(&key)?),
            };
            store_account(&account_options, body, |_| {
                "\nNow delete the old key in the App's settings.".into()
            })
            .await
        }
    }
}

fn print_registration_link(
    org: Option<String>,
    github_server: &GithubServerOptions,
    connection_options: &ConnectionOptions,
) -> anyhow::Result<()> {
    let web_url =
        github_server.resolve_server(connection_options)?.unwrap_or_default().to_web_url();
    let org = org.as_deref().map(HookTarget::parse_organisation).transpose().context("--org")?;
    let owner_path = org.as_ref().map(|org| format!("/organizations/{org}")).unwrap_or_default();
    let name = org.as_ref().map_or("hookrelay".into(), |org| format!("hookrelay-{org}"));
    let query_parameters = [
        ("name", &*name),
        ("url", &web_url),
        ("public", "false"),
        ("webhook_active", "false"),
        ("metadata", "read"),
        ("repository_hooks", "write"),
        ("organization_hooks", "write"),
    ];
    let link = Url::parse_with_params(
        &format!("{web_url}{owner_path}/settings/apps/new"),
        query_parameters,
    )?;
    print_line(format_args!(
        "1. Open this link, choose a free name, and create the App:\n   {link}\n\
         2. On its page, note the App ID and generate a private key.\n\
         3. Run: hookrelay github app activate --id ID --key FILE.pem"
    ))
}

fn read_private_key(path: &Path) -> anyhow::Result<Secret> {
    let key = match path == Path::new("-") {
        true => read_text_from(std::io::stdin()),
        false => read_text(path),
    };
    // The error omits the argument, which may be the key itself.
    Ok(Secret::new(&key.context("--key")?))
}

async fn store_account(
    account_options: &AccountOptions,
    body: NewAccount,
    format_next_step: impl Fn(&AccountView) -> String,
) -> anyhow::Result<()> {
    let client = account_options.connection_options.connect()?;
    let request =
        client.build_request(Method::PUT, &["github", "accounts", &account_options.account]);
    client.send_and_parse_json::<ChangeResponse>(request.json(&body)).await?;
    let accounts =
        client.get_json::<Vec<ApiResponse<AccountView>>>(&["github", "accounts"]).await?;
    let stored_account = accounts.iter().find(|account| account.name == account_options.account);
    let stored_account =
        stored_account.context("the account was stored, but a concurrent request removed it")?;
    account_options.format.print_response(stored_account, |account| {
        let [name, identity, server] =
            [&account.name, &account.identity, &account.server].map(format_value);
        format!("Stored {identity} on {server} as account `{name}`.{}", format_next_step(account))
    })
}

pub async fn list_accounts(
    ReadOptions { format, connection_options }: ReadOptions,
) -> anyhow::Result<()> {
    let accounts =
        connection_options.connect()?.get_json::<Vec<AccountView>>(&["github", "accounts"]).await?;
    format.print_response(&accounts, |accounts| {
        let format_row = |AccountView { name, kind, identity, server, .. }: &AccountView| {
            [name, kind, identity, server].map(format_value)
        };
        format_table(&["ACCOUNT", "KIND", "IDENTITY", "SERVER"], accounts.iter().map(format_row))
    })
}

pub async fn log_out(
    LogoutOptions { account, connection_options }: LogoutOptions,
) -> anyhow::Result<()> {
    let client = connection_options.connect()?;
    client
        .send_and_parse_json::<ChangeResponse>(
            client.build_request(Method::DELETE, &["github", "accounts", &account]),
        )
        .await?;
    print_line(
        "Removed the account. Its hooks are unchanged, and its credential remains valid on \
         GitHub until you revoke it there.",
    )
}
