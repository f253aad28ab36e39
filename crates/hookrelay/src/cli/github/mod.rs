//! `hookrelay github …`. These commands call the relay's API, and the relay calls GitHub.

mod accounts;
mod auth;
mod batch;
mod checkouts;
mod fleet;
mod install;
mod reports;

use anyhow::{anyhow, ensure};
use hookrelay_api_types::{
    AdoptHookRequest, AuthOnlyRequest, DeleteHookRequest, GithubAuth, HookView, RotateHookRequest,
    SetHookEventsRequest, SyncHookRequest,
};
use hookrelay_model::Interval;
use serde::Serialize;

use self::batch::Session;
pub use self::install::{InstallOptions, add_source};
use super::{
    client::{ConnectionOptions, ReadOptions},
    enum_argument::parse_enum_argument,
    output::{OutputFormat, format_table, format_value},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Store a token on the relay, which also enables automatic recovery of missed events
    Login(accounts::LoginOptions),
    /// Use a GitHub App instead of a personal token
    #[command(subcommand)]
    App(accounts::AppCommand),
    /// List the stored tokens and Apps
    Accounts(ReadOptions),
    /// Remove a stored token or App
    Logout(accounts::LogoutOptions),
    /// List the managed hooks
    List(ReadOptions),
    /// Create a source whose hook someone else installs
    Handoff(install::HandoffOptions),
    /// Manage the hook of an existing source, installing it if there is none
    Adopt {
        source: String,
        #[command(flatten)]
        hook_target: install::HookTargetOptions,
        /// Take over the hook with this id, regardless of its current URL
        #[arg(long, value_name = "ID")]
        hook: Option<i64>,
        #[command(flatten)]
        common: CommonOptions,
    },
    /// Change the event profiles of a source and its hook
    Events {
        source: String,
        /// Event profiles, such as activity,alerts
        profiles: String,
        #[command(flatten)]
        common: CommonOptions,
    },
    /// Update hooks to match their sources
    #[command(visible_alias = "update")]
    Sync {
        #[command(flatten)]
        selection: SourceSelection,
        /// Send the secret even if it appears unchanged
        #[arg(long)]
        force: bool,
        /// Only show the differences
        #[arg(long, conflicts_with = "force")]
        dry_run: bool,
    },
    /// Report drift, and have GitHub ping each hook
    Verify(SourceSelection),
    /// Request redelivery of missed events from GitHub
    Recover(SourceSelection),
    /// Rotate the secret or private URL of a source and its hook
    Rotate {
        source: String,
        #[command(flatten)]
        rotation: RotationOptions,
        #[command(flatten)]
        common: CommonOptions,
    },
    /// Delete a source's hook
    Delete {
        source: String,
        /// Leave the hook on GitHub, and only stop managing it
        #[arg(long)]
        forget: bool,
        /// Retire the source too
        #[arg(long)]
        retire: bool,
        #[command(flatten)]
        common: CommonOptions,
    },
    /// Manage the hooks of many repositories
    #[command(subcommand)]
    Fleet(fleet::Command),
}

#[derive(clap::Args)]
pub struct CommonOptions {
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    auth: auth::GithubAuthOptions,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

#[derive(clap::Args)]
pub struct SourceSelection {
    /// Source names [default: every source with a managed hook]
    sources: Vec<String>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
pub struct RotationOptions {
    /// The credentials to rotate: one or both
    #[arg(long, value_delimiter = ',', value_parser = ["secret", "slug"], default_value = "secret")]
    what: Vec<String>,
    /// How long the old credential must be unused before it is removed [default: 15m]
    #[arg(long, value_name = "DURATION")]
    overlap: Option<String>,
}

impl RotationOptions {
    fn to_request(&self, auth: GithubAuth) -> anyhow::Result<RotateHookRequest> {
        let credential_kinds =
            self.what.iter().map(|name| parse_enum_argument(name)).collect::<Result<_, _>>()?;
        let overlap = self.overlap.as_deref().map(str::parse::<Interval>).transpose();
        Ok(RotateHookRequest {
            what: credential_kinds,
            overlap: overlap.map_err(|error| anyhow!("overlap: {error}"))?,
            auth,
        })
    }
}

impl SourceSelection {
    fn for_source(source: String, common: CommonOptions) -> Self {
        Self { sources: vec![source], common }
    }

    /// Posts the body from `build_body` to the route `operation` of each source's hook.
    async fn run_operation<T: Serialize>(
        self,
        operation: &str,
        build_body: impl FnOnce(GithubAuth) -> anyhow::Result<T>,
    ) -> anyhow::Result<()> {
        let (session, mut sources) = (Session::open(&self.common)?, self.sources);
        let body = build_body(session.auth.clone())?;
        if sources.is_empty() {
            sources = session.list_hooks().await?.into_iter().map(|hook| hook.source).collect();
        }
        let reports = session.run_for_sources(&sources, operation, &body).await?;
        reports::print_reports(self.common.format, reports, operation == "verify")
    }
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Login(options) => accounts::log_in(options).await,
        Command::App(command) => accounts::run_app_command(command).await,
        Command::Accounts(options) => accounts::list_accounts(options).await,
        Command::Logout(options) => accounts::log_out(options).await,
        Command::List(options) => list_hooks(options).await,
        Command::Handoff(options) => install::create_handoff(options).await,
        Command::Fleet(command) => fleet::run(command).await,
        Command::Adopt { source, hook_target, hook, common } => {
            ensure!(hook_target.is_specified(), "specify where the hook is, with --repo or --org");
            let install::HookTargetOptions { repo, org } = hook_target;
            let build_body = |auth| Ok(AdoptHookRequest { repo, org, hook, auth });
            SourceSelection::for_source(source, common).run_operation("adopt", build_body).await
        }
        Command::Events { source, profiles, common } => {
            let build_body = |auth| Ok(SetHookEventsRequest { events: profiles.into(), auth });
            SourceSelection::for_source(source, common).run_operation("events", build_body).await
        }
        Command::Sync { selection, force, dry_run } => {
            selection
                .run_operation("sync", |auth| Ok(SyncHookRequest { force, dry_run, auth }))
                .await
        }
        Command::Verify(selection) => {
            selection.run_operation("verify", |auth| Ok(AuthOnlyRequest { auth })).await
        }
        Command::Recover(selection) => {
            selection.run_operation("recover", |auth| Ok(AuthOnlyRequest { auth })).await
        }
        Command::Rotate { source, rotation, common } => {
            let build_body = |auth| rotation.to_request(auth);
            SourceSelection::for_source(source, common).run_operation("rotate", build_body).await
        }
        Command::Delete { source, forget, retire, common } => {
            let build_body = |auth| Ok(DeleteHookRequest { forget, retire, auth });
            SourceSelection::for_source(source, common).run_operation("delete", build_body).await
        }
    }
}

async fn list_hooks(ReadOptions { format, connection_options }: ReadOptions) -> anyhow::Result<()> {
    let format_row = |hook: &HookView| {
        let recovery_mode = match (hook.leftover, hook.recovers) {
            (true, _) => "no: finalised, to be deleted",
            (_, true) => "by itself",
            _ => "on `github recover`",
        };
        [
            hook.source.clone(),
            hook.place.clone(),
            format_value(&hook.hook),
            format_value(&hook.events),
            format_value(&hook.fleet),
            recovery_mode.into(),
        ]
    };
    let headings = ["SOURCE", "TARGET", "HOOK", "EVENTS", "FLEET", "RECOVERY"];
    let hooks =
        connection_options.connect()?.get_json::<Vec<HookView>>(&["github", "hooks"]).await?;
    format.print_response(&hooks, |hooks| format_table(&headings, hooks.iter().map(format_row)))
}
