//! Setting up a source's hook: add, adopt and handoff.

use std::sync::Arc;

use hookrelay_api_types::{CredentialKind, GithubAuth, HookReport, HookTarget, Receipt};
use hookrelay_control::{
    Changes, DefinitionKind, Edit, Error, Principal, SettingsTable, WriteMode, find_id_in_snapshot,
    run_detached,
};
use hookrelay_engine::DefinitionSync;
use hookrelay_model::{Grant, ValidationError};
use serde_json::{Map, json};

use crate::{
    accounts::Accounts,
    client::hooks::{Hook, find_managed_hook},
    desired_state::{DesiredHook, get_public_base_url, parse_profiles},
    edits::{GithubEdit, SourceAction, build_source_ref},
    error::{GithubError, build_conflict_error},
    hook_sync::{HookContext, HookSync},
    ping::Pinger,
    records::{HookBinding, find_binding, iter_bindings},
    source_locks::SourceLocks,
};

/// A new source with its hook.
pub struct NewHook {
    pub name: String,
    pub target: HookTarget,
    pub settings: SettingsTable,
}

/// Validates and completes the settings of a GitHub source whose secret and private URL are
/// generated.
pub(crate) fn build_source_settings(
    mut settings: SettingsTable,
) -> Result<SettingsTable, ValidationError> {
    let is_github = |provider: &str| provider.trim().eq_ignore_ascii_case("github");
    if settings.get("provider").is_some_and(|provider| !provider.as_str().is_some_and(is_github)) {
        return Err(ValidationError::new("must be `github`").prepend_path("provider"));
    }
    let reserved_keys = ["secret", "slug_hash", "unauthenticated", "generate", "renamed_from"];
    if let Some(key) = reserved_keys.into_iter().find(|key| settings.contains_key(*key)) {
        let error = ValidationError::new("the relay generates the secret and URL of this source");
        return Err(error.with_hint("remove this key").prepend_path(key));
    }
    let events = json!(parse_profiles(&settings)?.names());
    settings.extend([("provider".into(), json!("github")), ("events".into(), events)]);
    Ok(settings)
}

fn reject_manual_profile(table: &SettingsTable) -> Result<(), ValidationError> {
    if parse_profiles(table)?.events().is_empty() {
        let error = ValidationError::new("`manual` means that the relay does not manage the hook");
        return Err(error
            .with_hint("choose other profiles, or make a handoff")
            .prepend_path("events"));
    }
    Ok(())
}

/// Returns the edit that stores a source and its binding before the hook is installed.
pub(crate) fn build_binding_edit(
    source_name: &str,
    mut table: SettingsTable,
    binding: &HookBinding,
) -> Result<GithubEdit, ValidationError> {
    reject_manual_profile(&table)?;
    table.insert("generate".into(), json!(CredentialKind::ALL));
    Ok(GithubEdit::Bind {
        source: source_name.into(),
        settings: Some(table.into()),
        binding: binding.clone().into(),
    })
}

pub struct HookSetup {
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) source_locks: Arc<SourceLocks>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) pinger: Arc<Pinger>,
    pub(crate) hook_sync: Arc<HookSync>,
}

impl HookSetup {
    /// Creates a source and installs its hook. Removes the source again if no hook was created.
    pub async fn add_hook(
        self: &Arc<Self>,
        principal: &Principal,
        new_hook: NewHook,
        auth: GithubAuth,
    ) -> Result<HookReport, GithubError> {
        principal.require_grant(Grant::Provision)?;
        let (setup, principal) = (self.clone(), principal.clone());
        run_detached(async move { setup.create_source_and_hook(&principal, new_hook, &auth).await })
            .await
    }

    /// Creates a source whose hook a third party installs. Returns its URL and secret only with the
    /// `custody` grant.
    pub async fn hand_off_hook(
        &self,
        principal: &Principal,
        name: &str,
        settings: SettingsTable,
    ) -> Result<Receipt, Error> {
        principal.require_any_grant(Grant::Handoff, &[Grant::Provision])?;
        let settings =
            build_source_settings(settings).map_err(|error| error.prepend_path("settings"))?.into();
        let (source_ref, generate) = (build_source_ref(name), CredentialKind::ALL.into());
        let mut elevated_principal = principal.clone();
        elevated_principal.grants.push(Grant::Provision);
        let edit = Edit::Upsert { target: source_ref, mode: WriteMode::Create, settings, generate };
        let mut receipt = self.changes.apply_change(&elevated_principal, edit.into()).await?;
        receipt.credentials.retain(|_| principal.has_grant(Grant::Custody));
        Ok(receipt)
    }

    async fn create_source_and_hook(
        &self,
        principal: &Principal,
        new_hook: NewHook,
        auth: &GithubAuth,
    ) -> Result<HookReport, GithubError> {
        let (name, table) = (new_hook.name.trim(), build_source_settings(new_hook.settings)?);
        principal.require_access(DefinitionKind::Source, name)?;
        let _source_guard = self.source_locks.lock_source(name).await;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        get_public_base_url(&snapshot)?;
        // A binding without a hook id was left by an interrupted call, which this one resumes.
        let unfinished_binding = find_binding(&snapshot, name);
        let unfinished_binding = unfinished_binding
            .filter(|binding| binding.hook_id.is_none() && binding.target == new_hook.target);
        if unfinished_binding.is_none()
            && find_id_in_snapshot(&snapshot, DefinitionKind::Source, name).is_some()
        {
            return Err(build_conflict_error(format!(
                "there is already a source `{name}`; choose another name, or give it a hook with \
                 `hookrelay github adopt`"
            )));
        }
        let client = self
            .accounts
            .create_client(principal, auth, &new_hook.target, unfinished_binding.as_ref())
            .await?;
        let binding =
            unfinished_binding.unwrap_or_else(|| self.hook_sync.build_binding(&client, auth));
        let edit = build_binding_edit(name, table, &binding)?;
        self.changes.preview_change(principal, edit.clone().into()).await?;
        let hooks = client.list_hooks().await?;
        self.changes.apply_change(principal, edit.into()).await?;
        let desired_hook =
            DesiredHook::from_snapshot(&*self.definition_sync.load_latest_snapshot().await?, name)?;
        let mut context = HookContext { principal, client, desired_hook, binding };
        let report = self.hook_sync.install_hook(&mut context, hooks, SourceAction::Discard).await.map_err(|error| match error {
            GithubError::Indeterminate(reason) => GithubError::Indeterminate(format!(
                "{reason}. The hook may exist, so the source stays, and `hookrelay github sync {name}` finishes it"
            )),
            other => other,
        })?;
        Ok(self.add_ping_result(&context, report).await)
    }

    /// Pings the hook and adds any failure to `report`. The hook is kept, because the relay may not
    /// be publicly reachable yet.
    async fn add_ping_result(&self, context: &HookContext<'_>, report: HookReport) -> HookReport {
        let Some(hook_id) = context.binding.hook_id else { return report };
        let ping_result =
            self.pinger.verify_with_ping(&context.client, &context.desired_hook, hook_id).await;
        HookReport { problem: ping_result.err().map(|error| error.to_string()), ..report }
    }

    pub(crate) async fn adopt_hook(
        &self,
        principal: &Principal,
        source_name: &str,
        (target, requested_hook_id): (&HookTarget, Option<i64>),
        auth: &GithubAuth,
    ) -> Result<HookReport, GithubError> {
        // Requires `custody` because the principal chooses where an existing secret is sent.
        principal.require_grant(Grant::Custody)?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let desired_hook = DesiredHook::from_snapshot(&snapshot, source_name)?;
        reject_manual_profile(&Map::from_iter([(
            "events".into(),
            json!(desired_hook.profiles.names()),
        )]))?;
        let previous_binding = find_binding(&snapshot, source_name);
        let client =
            self.accounts.create_client(principal, auth, target, previous_binding.as_ref()).await?;
        let (hooks, mut binding) =
            (client.list_hooks().await?, self.hook_sync.build_binding(&client, auth));
        binding.hook_id = requested_hook_id
            .or(previous_binding.as_ref().and_then(|previous_binding| previous_binding.hook_id));
        let existing_hook = find_managed_hook(&hooks, &binding, Some(&desired_hook.url_matcher));
        let existing_hook_id = existing_hook.map(|hook| hook.id);
        if let Some(requested_hook_id) =
            requested_hook_id.filter(|_| requested_hook_id != existing_hook_id)
        {
            return Err(build_conflict_error(format!(
                "{target} has no hook {requested_hook_id}; the hook id is the last segment of \
                     its settings page URL"
            )));
        }
        let is_same_hook = |other_binding: &HookBinding| {
            other_binding.server == binding.server
                && existing_hook_id.is_some()
                && other_binding.hook_id == existing_hook_id
        };
        if let Some((other_source_name, _)) =
            iter_bindings(&snapshot).find(|entry| entry.0 != source_name && is_same_hook(&entry.1))
        {
            return Err(build_conflict_error(format!(
                "that hook belongs to source `{other_source_name}`"
            )));
        }
        // The same hook id on a different target means that the repository was renamed or
        // transferred.
        let is_different_hook = |other_binding: &&HookBinding| {
            !is_same_hook(other_binding)
                && (other_binding.target != *target || requested_hook_id.is_some())
        };
        if let Some(previous_binding) = previous_binding.as_ref().filter(is_different_hook) {
            return Err(build_conflict_error(format!(
                "source `{source_name}` already has a hook on {}; run `hookrelay github delete {source_name}` first",
                previous_binding.target
            )));
        }
        desired_hook.build_url(existing_hook.map(Hook::url))?;
        binding.hook_id = existing_hook_id;
        if let Some(previous_binding) = previous_binding {
            (binding.managed_since, binding.member) =
                (previous_binding.managed_since, previous_binding.member);
        }
        self.hook_sync.save_binding(principal, source_name, &binding).await?;
        let mut context = HookContext { principal, client, desired_hook, binding };
        let report = self.hook_sync.install_hook(&mut context, hooks, SourceAction::Keep).await?;
        Ok(self.add_ping_result(&context, report).await)
    }
}
