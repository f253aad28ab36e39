//! `hookrelay github fleet …`

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use hookrelay_api_types::{
    AccountView, DeleteHookRequest, Fleet, HookReport, HookState, HookTarget, HookView,
    ListRepositoriesRequest, ServerUrl,
};
use hookrelay_config::{Environment, load_toml_table};
use hookrelay_model::{SettingsReader, ValidationError};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    CommonOptions, RotationOptions,
    batch::Session,
    checkouts,
    reports::{Report, print_reports},
};
use crate::cli::{api_response::ApiResponse, prompt};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show what apply would do
    Plan(Options),
    /// Create a source and a hook for each repository and profile
    Apply(Options),
    /// Report drift, and have GitHub ping each hook
    Verify(Options),
    /// Rotate the secret or private URL of each source and hook
    Rotate {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        rotation: RotationOptions,
    },
    /// Delete the hooks, verify the deletion, and retire their sources
    Retire {
        #[command(flatten)]
        options: Options,
        /// Only the hooks that the fleet file no longer specifies
        #[arg(long)]
        surplus: bool,
        /// Do not ask for confirmation
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct Options {
    #[arg(default_value = "fleet.toml")]
    file: PathBuf,
    /// Only this repository; can be repeated
    #[arg(long, value_name = "OWNER/REPO", value_parser = HookTarget::parse_repository)]
    repo: Vec<HookTarget>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FleetFile {
    name: Option<String>,
    owner: Option<String>,
    checkouts: Vec<PathBuf>,
    repositories: Vec<String>,
    exclude: Vec<String>,
    private: bool,
    profiles: Map<String, Value>,
}

struct FleetSession {
    name: String,
    file: FleetFile,
    options: Options,
    session: Session,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let (options, operation) = match command {
        Command::Plan(options) => (options, "plan"),
        Command::Apply(options) => (options, "apply"),
        Command::Verify(options) => (options, "verify"),
        Command::Rotate { options, rotation } => {
            let fleet = FleetSession::open(options)?;
            let body = rotation.to_request(fleet.session.auth.clone())?;
            return fleet.run_for_hooks(&fleet.list_hooks().await?, "rotate", &body).await;
        }
        Command::Retire { options, surplus, yes } => {
            return FleetSession::open(options)?.retire_hooks(surplus, yes).await;
        }
    };
    let fleet = FleetSession::open(options)?;
    let mut reports = fleet.run_for_repositories(operation).await?;
    let surplus_hooks = fleet.find_surplus_hooks(&reports).await?;
    reports.retain(|report| surplus_hooks.iter().all(|hook| hook.source != report.source));
    let problem =
        "the fleet file no longer specifies this hook; `fleet retire --surplus` removes it";
    let surplus_reports = surplus_hooks.into_iter().map(
        |HookView { source, place: hook_target, hook: hook_id, .. }| Report::Surplus {
            source,
            hook_target,
            hook_id,
            problem,
        },
    );
    let reports = reports.into_iter().map(Report::Relay).chain(surplus_reports).collect();
    print_reports(fleet.options.common.format, reports, operation == "verify")
}

impl FleetFile {
    fn load(path: &Path) -> anyhow::Result<Self> {
        let table = load_toml_table(path, &Environment::default())?;
        SettingsReader::new(table)
            .and_then(SettingsReader::take_all)
            .with_context(|| path.display().to_string())
    }

    /// Parses `names`, the value of `key` in the fleet file. A name without `/` is a repository of
    /// `owner`.
    fn parse_repositories(
        &self,
        key: &str,
        names: &[String],
    ) -> Result<Vec<HookTarget>, ValidationError> {
        let parse_repository = |(index, name): (usize, &String)| {
            let owner = self.owner.as_deref().filter(|_| !name.contains('/'));
            let name =
                owner.map_or(name.clone(), |owner| format!("{}/{}", owner.trim(), name.trim()));
            HookTarget::parse_repository(&name)
                .map_err(|error| error.prepend_path(index.to_string()).prepend_path(key))
        };
        names.iter().enumerate().map(parse_repository).collect()
    }
}

impl FleetSession {
    fn open(options: Options) -> anyhow::Result<Self> {
        let file = FleetFile::load(&options.file)?;
        let owner = file
            .owner
            .as_deref()
            .map(HookTarget::parse_organisation)
            .transpose()
            .context("owner")?;
        let name =
            file.name.as_deref().map(|name| name.trim().to_owned()).or(owner.map(Into::into));
        let name = name.context("the fleet's file needs an `owner` or a `name`")?;
        Ok(Self { name, file, session: Session::open(&options.common)?, options })
    }

    /// Returns the fleet's repositories. If `repositories` or `checkouts` is set, `owner` only
    /// filters the checkouts and qualifies names. Otherwise all repositories of `owner` are used.
    async fn resolve_repositories(&self) -> anyhow::Result<Vec<String>> {
        let Self { file, session, options, .. } = self;
        let excluded_repositories = file.parse_repositories("exclude", &file.exclude)?;
        let mut repositories =
            BTreeSet::from_iter(file.parse_repositories("repositories", &file.repositories)?);
        let owner = file.owner.as_deref().map(HookTarget::parse_organisation).transpose()?;
        for directory in &file.checkouts {
            let home_and_relative_path = std::env::home_dir().zip(directory.strip_prefix("~").ok());
            let resolve_relative_to_file =
                || options.file.parent().unwrap_or(Path::new("")).join(directory);
            let directory = home_and_relative_path
                .map_or_else(resolve_relative_to_file, |(home_directory, relative_path)| {
                    home_directory.join(relative_path)
                });
            let origins =
                checkouts::find_origin_repositories(&directory, &self.get_server().await?.host())?
                    .into_iter();
            repositories.extend(origins.filter(|origin| {
                owner.as_ref().is_none_or(|owner| owner.owner() == origin.owner())
            }));
        }
        if file.repositories.is_empty() && file.checkouts.is_empty() {
            let owner =
                owner.context("the fleet's file needs `owner`, `checkouts` or `repositories`")?;
            let body = ListRepositoriesRequest { owner: owner.into(), auth: session.auth.clone() };
            let path = ["github", "repositories"];
            repositories =
                session.post_with_retry(&path, &body, &ProgressBar::hidden()).await?.body;
        }
        repositories.retain(|repository| !excluded_repositories.contains(repository));
        if let Some(unknown_repository) =
            options.repo.iter().find(|repository| !repositories.contains(repository))
        {
            bail!("{unknown_repository} is not in this fleet");
        }
        repositories
            .retain(|repository| options.repo.is_empty() || options.repo.contains(repository));
        Ok(repositories.into_iter().map(Into::into).collect())
    }

    /// Returns the GitHub server that the credentials belong to.
    async fn get_server(&self) -> anyhow::Result<ServerUrl> {
        let Session { client, auth } = &self.session;
        let (account_name, accounts) = (
            auth.account.as_deref().unwrap_or("default"),
            client.get_json::<Vec<AccountView>>(&["github", "accounts"]).await?,
        );
        let stored_account =
            accounts.iter().find(|account| auth.token.is_none() && account.name == account_name);
        Ok(match stored_account {
            Some(account) => account.server.clone().try_into()?,
            None => auth.server.clone().unwrap_or_default(),
        })
    }

    async fn run_for_repositories(
        &self,
        operation: &str,
    ) -> anyhow::Result<Vec<ApiResponse<HookReport>>> {
        let FleetFile { private, profiles, .. } = &self.file;
        ensure!(!profiles.is_empty(), "the fleet's file needs a table such as [profiles.activity]");
        let run_for_repository = async |repository: &str, progress_bar: &ProgressBar| {
            let body = Fleet {
                name: self.name.clone(),
                repositories: vec![repository.into()],
                private: *private,
                profiles: profiles.clone(),
                auth: self.session.auth.clone(),
            };
            let path = ["github", "fleet", operation];
            Ok(self.session.post_with_retry::<Vec<_>>(&path, &body, progress_bar).await?.body)
        };
        let reports = self
            .session
            .run_for_each_name(&self.resolve_repositories().await?, run_for_repository)
            .await?;
        Ok(reports.into_iter().flatten().collect())
    }

    /// Returns the hooks that the relay manages for this fleet.
    async fn list_hooks(&self) -> anyhow::Result<Vec<HookView>> {
        let (mut hooks, selected_repositories) =
            (self.session.list_hooks().await?, &self.options.repo);
        let is_selected = |hook: &HookView| {
            selected_repositories.is_empty()
                || selected_repositories
                    .iter()
                    .any(|repository| hook.place == repository.to_string())
        };
        hooks.retain(|hook| hook.fleet.as_ref() == Some(&self.name) && is_selected(hook));
        Ok(hooks)
    }

    /// Returns the fleet's hooks that `reports` does not include. Hooks of a repository that could
    /// not be read are not surplus.
    async fn find_surplus_hooks(
        &self,
        reports: &[ApiResponse<HookReport>],
    ) -> anyhow::Result<Vec<HookView>> {
        let desired_reports = reports.iter().filter(|report| report.state != HookState::Skipped);
        let desired_sources: HashSet<_> = desired_reports.map(|report| &report.source).collect();
        let failed_reports = reports.iter().filter(|report| report.state == HookState::Failed);
        let failed_repositories: HashSet<_> = failed_reports.map(|report| &report.place).collect();
        let mut hooks = self.list_hooks().await?;
        hooks.retain(|hook| {
            !desired_sources.contains(&hook.source) && !failed_repositories.contains(&hook.place)
        });
        Ok(hooks)
    }

    async fn run_for_hooks(
        &self,
        hooks: &[HookView],
        operation: &str,
        body: &impl Serialize,
    ) -> anyhow::Result<()> {
        let source_names: Vec<_> = hooks.iter().map(|hook| hook.source.clone()).collect();
        let reports = self.session.run_for_sources(&source_names, operation, body).await?;
        print_reports(self.options.common.format, reports, false)
    }

    async fn retire_hooks(
        &self,
        only_surplus: bool,
        skip_confirmation: bool,
    ) -> anyhow::Result<()> {
        let hooks = match only_surplus {
            true => self.find_surplus_hooks(&self.run_for_repositories("plan").await?).await?,
            false => self.list_hooks().await?,
        };
        let question = format!("Delete {} hook(s) of fleet `{}`?", hooks.len(), self.name);
        let is_confirmed = skip_confirmation
            || hooks.is_empty()
            || prompt::is_interactive() && prompt::confirm(&question)?;
        ensure!(is_confirmed, "{question} Nothing was done; pass --yes to confirm");
        let body =
            DeleteHookRequest { forget: false, retire: true, auth: self.session.auth.clone() };
        self.run_for_hooks(&hooks, "delete", &body).await
    }
}
