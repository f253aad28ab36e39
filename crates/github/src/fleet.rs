//! Fleets: sets of repositories, each with one source and one hook per profile.

use std::{collections::BTreeSet, sync::Arc};

use hookrelay_api_types::{Action, Fleet, GithubAuth, HookReport, HookState, HookTarget};
use hookrelay_config::validate_name;
use hookrelay_control::{
    Changes, DefinitionKind, Error, Principal, SettingsTable, find_id_in_snapshot, run_detached,
};
use hookrelay_engine::DefinitionSync;
use hookrelay_model::{Grant, ValidationError};
use hookrelay_registry::{Registry, Snapshot};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    accounts::Accounts,
    client::PageCursor,
    desired_state::{DesiredHook, get_public_base_url},
    edits::SourceAction,
    error::{GithubError, build_conflict_error},
    hook_sync::{HookContext, HookSync},
    records::{BINDING_RECORD_KIND, FleetMember, HookBinding, find_binding, iter_bindings},
    setup::{build_binding_edit, build_source_settings},
    source_locks::SourceLocks,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FleetMode {
    Plan,
    Apply,
    /// Like `Plan`, but also pings each hook that needs no change.
    Verify,
}

#[derive(Deserialize)]
struct Repository {
    id: i64,
    full_name: HookTarget,
    private: bool,
    #[serde(default)]
    archived: bool,
    #[serde(default)]
    permissions: Value,
}

/// The parameters of one plan, apply or verify run.
#[derive(Clone, Copy)]
struct FleetRun<'a> {
    principal: &'a Principal,
    fleet: &'a Fleet,
    mode: FleetMode,
}

/// Returns the canonical name and source settings of each profile.
fn parse_profile_tables(
    profiles: &SettingsTable,
) -> Result<Vec<(String, SettingsTable)>, ValidationError> {
    let mut profile_tables = Vec::<(String, SettingsTable)>::new();
    for (profile, table) in profiles {
        let add_profile_path =
            |error: ValidationError| error.prepend_path(profile).prepend_path("profiles");
        let mut table = table
            .as_object()
            .cloned()
            .ok_or_else(|| add_profile_path(ValidationError::new("expected a table")))?;
        if table.insert("events".into(), json!(profile)).is_some() {
            return Err(add_profile_path(
                ValidationError::new("the table's name already sets the profile")
                    .prepend_path("events"),
            ));
        }
        let table = build_source_settings(table).map_err(add_profile_path)?;
        let names = table["events"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let name = names.collect::<Vec<_>>().join(".");
        if profile_tables.iter().any(|(other_name, _)| *other_name == name) {
            return Err(add_profile_path(ValidationError::new("this profile is listed twice")));
        }
        profile_tables.push((name, table));
    }
    let build_empty_error = || {
        ValidationError::new("must contain at least one profile, such as `activity`")
            .prepend_path("profiles")
    };
    (!profile_tables.is_empty()).then_some(profile_tables).ok_or_else(build_empty_error)
}

fn format_default_source_name(target: &HookTarget, profile: &str) -> String {
    format!("{target}:{profile}")
}

/// Returns the name of the existing source of `member`, or the name for a new one.
fn resolve_source_name(snapshot: &Snapshot, target: &HookTarget, member: &FleetMember) -> String {
    let default_name = format_default_source_name(target, &member.profile);
    let binding = find_binding(snapshot, &default_name);
    let is_same_member = |binding: &HookBinding| binding.member.as_ref() == Some(member);
    if binding.as_ref().is_some_and(is_same_member) {
        return default_name;
    }
    // The repository or the source may have been renamed.
    let is_same_repository =
        |record: &Value| record["member"]["repository_id"] == member.repository_id;
    let is_known_repository = snapshot
        .managed_records
        .iter_records(BINDING_RECORD_KIND)
        .any(|(_, record)| is_same_repository(record));
    let renamed_binding = is_known_repository
        .then(|| iter_bindings(snapshot).find(|(_, binding)| is_same_member(binding)))
        .flatten();
    let is_name_taken_in_fleet = binding
        .and_then(|other_member| other_member.member)
        .is_some_and(|other_member| other_member.fleet == member.fleet);
    match renamed_binding {
        Some((name, _)) => name.into(),
        None if !is_name_taken_in_fleet && validate_name(&default_name).is_ok() => default_name,
        None => format!("{}/{}:{}", target.owner(), member.repository_id, member.profile),
    }
}

pub struct Fleets {
    pub(crate) registry: Registry,
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) source_locks: Arc<SourceLocks>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) hook_sync: Arc<HookSync>,
}

impl Fleets {
    /// Returns every repository of `owner` that is visible with the credentials.
    pub async fn list_repositories(
        &self,
        principal: &Principal,
        owner: &str,
        auth: &GithubAuth,
    ) -> Result<BTreeSet<HookTarget>, GithubError> {
        #[derive(Deserialize)]
        struct InstallationRepositories {
            repositories: Vec<Repository>,
        }
        principal.require_grant(Grant::Provision).and(principal.require_unscoped())?;
        let owner =
            HookTarget::parse_organisation(owner).map_err(|error| error.prepend_path("owner"))?;
        let client = self.accounts.create_client(principal, auth, &owner, None).await?;
        let mut visible_repositories = Vec::new();
        if client.is_app() {
            let mut cursor = PageCursor::new("/installation/repositories");
            while let Some(InstallationRepositories { repositories }) =
                client.get_next_page(&mut cursor).await?
            {
                visible_repositories.extend(repositories);
            }
        } else {
            visible_repositories = match client
                .list_all_pages(&format!("{}/repos", owner.to_api_path()))
                .await
            {
                // The owner is a user, not an organisation.
                Err(error) if error.is_not_found() => client.list_all_pages("/user/repos").await?,
                result => result?,
            };
        }
        let targets = visible_repositories.into_iter().map(|repository| repository.full_name);
        let targets: BTreeSet<_> =
            targets.filter(|target| target.owner() == owner.owner()).collect();
        if targets.is_empty() {
            return Err(GithubError::rejected(format!(
                "no repository of {owner} is visible with these credentials: check the \
                     name and their permissions"
            )));
        }
        Ok(targets)
    }

    /// Returns one report per repository and profile. Returns an error only for failures that would
    /// affect every repository.
    pub async fn run_fleet(
        self: &Arc<Self>,
        principal: &Principal,
        fleet: Fleet,
        mode: FleetMode,
    ) -> Result<Vec<HookReport>, GithubError> {
        principal.require_grant(Grant::Provision)?;
        validate_name(&fleet.name).map_err(|error| error.prepend_path("name"))?;
        get_public_base_url(&self.registry.snapshot())?;
        let profile_tables = parse_profile_tables(&fleet.profiles)?;
        let targets = fleet.repositories.iter().map(|name| HookTarget::parse_repository(name));
        let targets = targets
            .collect::<Result<BTreeSet<_>, _>>()
            .map_err(|error| error.prepend_path("repositories"))?;
        let (fleets, principal) = (self.clone(), principal.clone());
        run_detached(async move {
            let (run, mut reports) =
                (FleetRun { principal: &principal, fleet: &fleet, mode }, Vec::new());
            for target in &targets {
                reports.extend(fleets.process_repository(&run, target, &profile_tables).await?);
            }
            Ok(reports)
        })
        .await
    }

    async fn process_repository(
        &self,
        run: &FleetRun<'_>,
        target: &HookTarget,
        profile_tables: &[(String, SettingsTable)],
    ) -> Result<Vec<HookReport>, GithubError> {
        let client =
            self.accounts.create_client(run.principal, &run.fleet.auth, target, None).await?;
        let report_all_profiles = |state, reason: &str| {
            let build_report = |profile: &str| {
                HookReport::new(&format_default_source_name(target, profile), target)
            };
            Ok(profile_tables
                .iter()
                .map(|(profile, _)| build_report(profile).with_problem(state, reason))
                .collect())
        };
        let repository: Repository = match client.get_json(&target.to_api_path()).await {
            Ok(repository) => repository,
            Err(error) => {
                return report_all_profiles(HookState::Failed, &to_repository_failure(error)?);
            }
        };
        // `permissions` does not reflect an App's permissions.
        if !client.is_app() && repository.permissions["admin"] == false {
            return report_all_profiles(
                HookState::Skipped,
                "the token's user is not an admin of the repository",
            );
        } else if repository.archived {
            return report_all_profiles(HookState::Skipped, "the repository is archived");
        } else if repository.private && !run.fleet.private {
            return report_all_profiles(
                HookState::Skipped,
                "the repository is private; `private = true` includes it",
            );
        }
        let mut reports = Vec::new();
        for (profile, table) in profile_tables {
            let (fleet, profile) = (run.fleet.name.clone(), profile.clone());
            let member = FleetMember { fleet, profile, repository_id: repository.id };
            let source_name = resolve_source_name(
                &*self.definition_sync.load_latest_snapshot().await?,
                target,
                &member,
            );
            reports.push(
                match self.process_member(run, (&source_name, target), member, table).await {
                    Ok(report) => report,
                    Err(error) => HookReport::new(&source_name, target)
                        .with_problem(HookState::Failed, to_repository_failure(error)?),
                },
            );
        }
        Ok(reports)
    }

    async fn process_member(
        &self,
        run: &FleetRun<'_>,
        (source_name, target): (&str, &HookTarget),
        member: FleetMember,
        table: &SettingsTable,
    ) -> Result<HookReport, GithubError> {
        let (FleetRun { principal, fleet, mode }, _source_guard) =
            (*run, self.source_locks.lock_source(source_name).await);
        principal.require_access(DefinitionKind::Source, source_name)?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let existing_binding = find_binding(&snapshot, source_name);
        let is_new = find_id_in_snapshot(&snapshot, DefinitionKind::Source, source_name).is_none();
        let is_member = match &existing_binding {
            Some(binding) => binding
                .member
                .as_ref()
                .is_some_and(|existing_member| existing_member.fleet == member.fleet),
            None => is_new || can_restore_source(principal, &snapshot, source_name),
        };
        if !is_member {
            return Err(build_conflict_error(format!(
                "there is already a source `{source_name}` that does not belong to this \
                     fleet; rename or finalise it"
            )));
        }
        let client = self
            .accounts
            .create_client(principal, &fleet.auth, target, existing_binding.as_ref())
            .await?;
        let mut binding =
            existing_binding.unwrap_or_else(|| self.hook_sync.build_binding(&client, &fleet.auth));
        (binding.target, binding.member) = (target.clone(), Some(member));
        binding.account = fleet.auth.account.clone().or(binding.account);
        let edit = build_binding_edit(source_name, table.clone(), &binding)?;
        let effects = self.changes.preview_change(principal, edit.clone().into()).await?.effects;
        let verb = match effects.first().map(|effect| effect.action) {
            Some(Action::Restore) => "restore",
            _ if is_new => "create",
            _ => "update",
        };
        let source_change = (!effects.is_empty()).then(|| format!("{verb} the source"));
        let (mut report, state) = if mode == FleetMode::Apply {
            let hooks = client.list_hooks().await?;
            if source_change.is_some() {
                self.changes.apply_change(principal, edit.into()).await?;
            }
            let desired_hook = DesiredHook::from_snapshot(
                &*self.definition_sync.load_latest_snapshot().await?,
                source_name,
            )?;
            let action_on_failure =
                if is_new { SourceAction::Discard } else { SourceAction::Retire };
            let mut context = HookContext { principal, client, desired_hook, binding };
            (
                self.hook_sync.install_hook(&mut context, hooks, action_on_failure).await?,
                HookState::Changed,
            )
        } else if is_new {
            client.list_hooks().await?;
            (
                HookReport::new(source_name, target)
                    .with_changes(HookState::Drifted, ["install the hook".into()]),
                HookState::Drifted,
            )
        } else {
            let context = HookContext {
                principal,
                client,
                desired_hook: DesiredHook::from_snapshot(&snapshot, source_name)?,
                binding,
            };
            let should_ping = mode == FleetMode::Verify && source_change.is_none();
            (self.hook_sync.compare_hook(&context, should_ping).await?, HookState::Drifted)
        };
        let hook_changes = std::mem::take(&mut report.changes);
        Ok(report.with_changes(state, source_change.into_iter().chain(hook_changes)))
    }
}

/// Whether `source_name` is retired and `principal` may restore it, as when a retired fleet is
/// applied again. Like adoption, this sends existing secrets to GitHub, so it requires `custody`.
fn can_restore_source(principal: &Principal, snapshot: &Snapshot, source_name: &str) -> bool {
    let sources = snapshot.managed_records.definitions(DefinitionKind::Source);
    let source = sources.find_id(source_name).and_then(|id| sources.get(id));
    principal.has_grant(Grant::Custody) && source.is_some_and(|source| source.is_retired)
}

/// Returns the message of an error that affects one repository. Returns `Err` for one that would
/// affect all, to abort the run.
fn to_repository_failure(error: GithubError) -> Result<String, GithubError> {
    match error {
        GithubError::RateLimited(_)
        | GithubError::Rejected { status: 401, .. }
        | GithubError::Control(Error::Forbidden(_) | Error::Invalid(_) | Error::Store(_)) => {
            Err(error)
        }
        error => Ok(error.to_string()),
    }
}
