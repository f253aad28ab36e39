//! Creates a source whose hook is installed by the relay, or manually after a handoff.

use anyhow::ensure;
use hookrelay_api_types::{
    ChangeResponse, CreateDefinitionRequest, CreateHookRequest, CredentialKind, HandoffRequest,
    HookReport,
};
use hookrelay_providers::GithubProfiles;
use indicatif::ProgressBar;
use serde_json::{Map, Value};

use super::{auth::GithubAuthOptions, batch::Session};
use crate::cli::{
    client::ConnectionOptions,
    credential_output::CredentialOutputOptions,
    definitions::add,
    output::{OutputFormat, format_value, print_line},
};

#[derive(Clone, Default, clap::Args)]
#[group(id = "github-place")]
pub struct HookTargetOptions {
    /// The repository that has the hook
    #[arg(long, value_name = "OWNER/REPO", conflicts_with = "org")]
    pub repo: Option<String>,
    /// The organisation that has the hook
    #[arg(long)]
    pub org: Option<String>,
}

/// The options of `source add` for GitHub.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "Installing a GitHub hook")]
pub struct InstallOptions {
    #[command(flatten)]
    hook_target: HookTargetOptions,
    #[command(flatten)]
    auth: GithubAuthOptions,
}

#[derive(clap::Args)]
pub struct HandoffOptions {
    name: String,
    /// Event profiles, such as activity,alerts
    #[arg(long, value_name = "PROFILES", default_value = "push")]
    events: String,
    /// A sink for the source's events; can be repeated
    #[arg(long = "sink", value_name = "NAME", value_delimiter = ',')]
    sinks: Vec<String>,
    #[command(flatten)]
    credential_output: CredentialOutputOptions,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

impl HookTargetOptions {
    pub fn is_specified(&self) -> bool {
        self.repo.is_some() || self.org.is_some()
    }
}

impl InstallOptions {
    pub fn is_specified(&self) -> bool {
        self.hook_target.is_specified() || self.auth.is_specified()
    }
}

/// Creates the source with `settings`, and installs its hook.
pub async fn add_source(
    InstallOptions { hook_target, auth }: &InstallOptions,
    add_options: &add::Options,
    name: &str,
    settings: Map<String, Value>,
) -> anyhow::Result<()> {
    ensure!(hook_target.is_specified(), "specify where to install the hook, with --repo or --org");
    ensure!(
        !add_options.print,
        "only a running relay installs hooks; for a source of the config file, see `hookrelay github adopt`"
    );
    ensure!(
        !add_options.secret_stdin && !add_options.settings.has_secret_prompts(),
        "the relay generates the secret of a hook that it installs"
    );
    let (connection_options, format) =
        (&add_options.change.connection_options, add_options.change.format);
    if add_options.change.dry_run {
        let body = CreateDefinitionRequest {
            name: name.into(),
            settings,
            generate: CredentialKind::ALL.into(),
        };
        add_options.change.submit_post(&["sources"], body).await?;
        return if format.json {
            Ok(())
        } else {
            print_line("and install its hook; no request was sent to GitHub")
        };
    }
    let session = Session {
        client: connection_options.connect()?,
        auth: auth.build_auth(connection_options)?,
    };
    let body = CreateHookRequest {
        name: name.into(),
        repo: hook_target.repo.clone(),
        org: hook_target.org.clone(),
        settings,
        auth: session.auth.clone(),
    };
    let report = session
        .post_with_retry::<HookReport>(&["github", "hooks"], &body, &ProgressBar::hidden())
        .await?;
    let hooks = session.list_hooks().await?;
    let recovers_events = hooks.iter().any(|hook| hook.source == report.source && hook.recovers);
    format.print_response(&report, |report| {
        let [source_name, hook_target, hook_id] =
            [format_value(&report.source), format_value(&report.place), format_value(&report.hook)];
        let mut lines = vec![format!(
            "Added source `{source_name}`, and installed hook {hook_id} on {hook_target}."
        )];
        lines.push(match report.problem.is_none() {
            true => "GitHub's ping arrived.".into(),
            false => format!(
                "But {}. Then check it with `hookrelay github verify {source_name}`.",
                format_value(&report.problem)
            ),
        });
        if !recovers_events {
            lines.push(
                "To have the relay recover missed events automatically: hookrelay github login"
                    .into(),
            );
        }
        lines.join("\n")
    })
}

pub async fn create_handoff(options: HandoffOptions) -> anyhow::Result<()> {
    let HandoffOptions { name, events, sinks, credential_output, format, connection_options } =
        options;
    let event_description = match &*events.parse::<GithubProfiles>()?.events() {
        [] => "the events that you want".into(),
        ["*"] => "everything".into(),
        events => events.join(", "),
    };
    let (client, credential_writer) =
        (connection_options.connect()?, credential_output.open_writer()?);
    let settings =
        Map::from_iter([("events".into(), events.into()), ("sinks".into(), sinks.into())]);
    let body = HandoffRequest { name: name.clone(), settings };
    let mut result = client.post_json::<ChangeResponse>(&["github", "handoffs"], &body).await?;
    let hooks_base_url = client.get_hooks_base_url().await;
    let mut credentials_report =
        credential_writer.write_credentials(&mut result.json["credentials"], hooks_base_url)?;
    if credentials_report.is_empty() {
        credentials_report = format!(
            "\n\nA token with `custody` gets its URL and secret: hookrelay source reveal {name}"
        );
    }
    format.print_value(&result, |_| {
        format!(
            "Added source `{name}`.{credentials_report}\n\nFor its administrator: under Settings > \
             Webhooks > Add webhook, paste the URL and secret, choose application/json, and send \
             {event_description}."
        )
    })
}
