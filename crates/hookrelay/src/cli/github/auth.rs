//! Selects the credentials that the relay uses for GitHub. There is no implicit fallback to other
//! credentials.

use std::{io::IsTerminal, process::Stdio};

use anyhow::{Context, anyhow, ensure};
use hookrelay_api_types::{GithubAuth, ServerUrl};
use hookrelay_config::read_text_from;
use hookrelay_model::Secret;

use crate::{cli::client::ConnectionOptions, installation::Installation};

#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "GitHub authentication")]
pub struct GithubAuthOptions {
    /// A token or App stored on the relay [default: the one that installed the hook, else `default`]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["gh", "token"])]
    account: Option<String>,
    /// Use the token of the `gh` command, without storing it
    #[arg(long, conflicts_with = "token")]
    gh: bool,
    /// Use the token from GITHUB_TOKEN, a prompt or standard input, without storing it
    #[arg(long)]
    token: bool,
    #[command(flatten)]
    pub github_server: GithubServerOptions,
}

#[derive(Clone, Default, clap::Args)]
pub struct GithubServerOptions {
    /// The URL of GitHub Enterprise [env: HOOKRELAY_GITHUB_URL]
    #[arg(long, value_name = "URL")]
    github_url: Option<String>,
}

impl GithubServerOptions {
    pub fn resolve_server(
        &self,
        connection_options: &ConnectionOptions,
    ) -> anyhow::Result<Option<ServerUrl>> {
        let installation = Installation::locate(&connection_options.paths)?;
        let url = self.github_url.as_deref().or(installation.get_variable("HOOKRELAY_GITHUB_URL"));
        url.map(|url| ServerUrl::try_from(url.to_owned()).context("--github-url")).transpose()
    }
}

impl GithubAuthOptions {
    pub fn is_specified(&self) -> bool {
        self.account.is_some()
            || self.uses_one_time_token()
            || self.github_server.github_url.is_some()
    }

    pub fn uses_one_time_token(&self) -> bool {
        self.gh || self.token
    }

    /// Returns the `auth` field of an API request.
    pub fn build_auth(&self, connection_options: &ConnectionOptions) -> anyhow::Result<GithubAuth> {
        let server = self.github_server.resolve_server(connection_options)?;
        let token = self
            .uses_one_time_token()
            .then(|| read_token(self.gh, server.as_ref(), connection_options));
        Ok(GithubAuth { account: self.account.clone(), token: token.transpose()?, server })
    }
}

pub fn read_token(
    from_gh: bool,
    server: Option<&ServerUrl>,
    connection_options: &ConnectionOptions,
) -> anyhow::Result<Secret> {
    let token = if from_gh {
        read_gh_token(&server.cloned().unwrap_or_default().host())?
    } else if let Some(token) =
        Installation::locate(&connection_options.paths)?.get_variable("GITHUB_TOKEN")
    {
        token.into()
    } else if std::io::stdin().is_terminal() {
        dialoguer::Password::new().with_prompt("GitHub token").interact()?
    } else {
        read_text_from(std::io::stdin()).context("standard input")?
    };
    let token = token.trim();
    ensure!(!token.is_empty(), "no token: set GITHUB_TOKEN, or send it on standard input");
    Ok(Secret::new(token))
}

fn read_gh_token(host: &str) -> anyhow::Result<String> {
    let mut gh_command = std::process::Command::new("gh");
    let output =
        gh_command.args(["auth", "token", "--hostname", host]).stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| anyhow!("cannot run `gh` ({error}); install it, or use a token"))?;
    ensure!(output.status.success(), "`gh` has no token; run `gh auth login --hostname {host}`");
    Ok(String::from_utf8_lossy_owned(output.stdout))
}
