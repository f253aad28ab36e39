//! Operations that check, change or delete the hook of a source.

use std::{sync::Arc, time::Duration};

use hookrelay_api_types::{
    CredentialKind, GithubAuth, HookReport, HookState, HookTarget, HookView,
};
use hookrelay_control::{Changes, DefinitionKind, Edit, Error, Principal, WriteMode, run_detached};
use hookrelay_engine::{DefinitionSync, Signals};
use hookrelay_model::{Grant, Signal, SignalCode};
use hookrelay_registry::Registry;
use serde_json::{Map, Value, json};

use crate::{
    accounts::Accounts,
    desired_state::{DesiredHook, HookUrlMatcher, parse_profiles},
    edits::{GithubEdit, SourceAction, build_source_ref},
    error::{GithubError, build_conflict_error},
    hook_sync::{HookContext, HookSync},
    records::{
        HookBinding, ORPHAN_RECORD_KIND, OrphanedHook, find_binding, has_stored_account,
        iter_bindings, iter_records,
    },
    recovery::EventRecovery,
    rotation::Rotations,
    setup::HookSetup,
    source_locks::SourceLocks,
};

/// An operation on the hook of an existing source.
#[derive(Clone)]
pub enum HookOperation {
    /// Starts managing the hook `hook_id`, or else the hook with the source's URL, or else a new
    /// hook.
    Adopt {
        target: HookTarget,
        hook_id: Option<i64>,
    },
    /// With `force`, sends the secret even if GitHub should already have it.
    Sync {
        force: bool,
    },
    /// Reports the changes that a sync would make.
    Compare,
    /// Like `Compare`, and also pings the hook.
    Verify,
    SetEvents(Value),
    Rotate {
        credentials: Vec<CredentialKind>,
        overlap: Option<Duration>,
    },
    Recover,
    /// With `forget`, removes only the binding and leaves the hook on GitHub.
    Delete {
        forget: bool,
        retire: bool,
    },
}

pub struct HookOperations {
    pub(crate) registry: Registry,
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) signals: Arc<Signals>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) source_locks: Arc<SourceLocks>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) hook_sync: Arc<HookSync>,
    pub(crate) setup: Arc<HookSetup>,
    pub(crate) recovery: Arc<EventRecovery>,
    pub(crate) rotations: Arc<Rotations>,
}

impl HookOperations {
    /// Returns the hooks sorted by source name. Makes no request to GitHub.
    pub async fn list_hooks(&self, principal: &Principal) -> Result<Vec<HookView>, Error> {
        principal.require_any_grant(Grant::Read, &[Grant::Provision])?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let build_view = |source_name: &str, binding: HookBinding, is_orphaned: bool| {
            let active_source = snapshot.get_source_by_name(source_name).filter(|_| !is_orphaned);
            let profiles =
                active_source.and_then(|source| parse_profiles(&source.config.table.0).ok());
            HookView {
                source: source_name.into(),
                place: binding.target.to_string(),
                server: binding.server.as_str().into(),
                hook: binding.hook_id,
                events: profiles
                    .map(|profiles| profiles.names().iter().map(|name| name.to_string()).collect())
                    .unwrap_or_default(),
                recovers: !is_orphaned && has_stored_account(&snapshot, &binding),
                fleet: binding.member.map(|member| member.fleet),
                leftover: is_orphaned,
            }
        };
        let orphaned_views = iter_records(&snapshot, ORPHAN_RECORD_KIND)
            .map(|(_, orphan): (_, OrphanedHook)| build_view(&orphan.source, orphan.binding, true));
        let bound_views = iter_bindings(&snapshot)
            .map(|(source_name, binding)| build_view(source_name, binding, false));
        let mut views: Vec<_> = bound_views.chain(orphaned_views).collect();
        views.retain(|view| principal.can_access(DefinitionKind::Source, &view.source));
        views.sort_by(|a, b| a.source.cmp(&b.source));
        Ok(views)
    }

    pub async fn run_operation(
        self: &Arc<Self>,
        principal: &Principal,
        source_name: &str,
        operation: HookOperation,
        auth: GithubAuth,
    ) -> Result<HookReport, GithubError> {
        principal
            .require_grant(Grant::Provision)
            .and(principal.require_access(DefinitionKind::Source, source_name))?;
        let (operations, principal, source_name) =
            (self.clone(), principal.clone(), source_name.to_owned());
        run_detached(async move {
            let _source_guard = operations.source_locks.lock_source(&source_name).await;
            operations.run_locked_operation(&principal, &source_name, operation, &auth).await
        })
        .await
    }

    async fn run_locked_operation(
        &self,
        principal: &Principal,
        source_name: &str,
        operation: HookOperation,
        auth: &GithubAuth,
    ) -> Result<HookReport, GithubError> {
        if let HookOperation::Adopt { target, hook_id } = &operation {
            return self.setup.adopt_hook(principal, source_name, (target, *hook_id), auth).await;
        }
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let binding = find_binding(&snapshot, source_name);
        let orphan = iter_records::<OrphanedHook>(&snapshot, ORPHAN_RECORD_KIND)
            .find(|entry| entry.1.source == source_name);
        let binding = match (binding, orphan) {
            (Some(binding), _) => binding,
            (None, Some((key, orphan))) => {
                return self
                    .delete_orphaned_hook(principal, (key, &orphan), &operation, auth)
                    .await;
            }
            (None, None) => {
                snapshot.get_source_by_name(source_name).ok_or(Error::NotFound("source"))?;
                return Err(build_conflict_error(format!(
                    "the relay manages no hook for source `{source_name}`; see `hookrelay github adopt`"
                )));
            }
        };
        let report =
            HookReport { hook: binding.hook_id, ..HookReport::new(source_name, &binding.target) };
        if let HookOperation::Delete { forget, retire } = operation {
            return self.delete_hook(principal, report, &binding, (forget, retire), auth).await;
        }
        let desired_hook = DesiredHook::from_snapshot(&snapshot, source_name)?;
        if desired_hook.profiles.events().is_empty()
            && !matches!(operation, HookOperation::SetEvents(_))
        {
            return Ok(report.with_problem(HookState::Skipped, "the source's profile is `manual`"));
        }
        let client =
            self.accounts.create_client(principal, auth, &binding.target, Some(&binding)).await?;
        let mut context = HookContext { principal, client, desired_hook, binding };
        match operation {
            HookOperation::Compare | HookOperation::Verify => {
                self.hook_sync
                    .compare_hook(&context, matches!(operation, HookOperation::Verify))
                    .await
            }
            HookOperation::SetEvents(events) => self.set_hook_events(&mut context, events).await,
            HookOperation::Rotate { credentials, overlap } => {
                self.rotations.rotate_hook(&mut context, &credentials, overlap).await
            }
            HookOperation::Recover => self.recovery.recover_missed_events(&context, true).await,
            _ => {
                context
                    .binding
                    .installed_fingerprint
                    .take_if(|_| matches!(operation, HookOperation::Sync { force: true }));
                let hooks = context.client.list_hooks().await?;
                self.hook_sync.sync_hook(&mut context, hooks).await
            }
        }
    }

    /// Sets the event profiles of the source and its hook. Updates the source first, so that its
    /// old filter does not drop the new event types.
    async fn set_hook_events(
        &self,
        context: &mut HookContext<'_>,
        events: Value,
    ) -> Result<HookReport, GithubError> {
        let profiles = parse_profiles(&Map::from_iter([("events".into(), events)]))?;
        let (source_name, previous_profiles) =
            (context.desired_hook.source_name.clone(), context.desired_hook.profiles.clone());
        let build_patch = |profile_names: &[&str]| {
            let settings = Map::from_iter([("events".into(), json!(profile_names))]).into();
            Edit::Upsert {
                target: build_source_ref(&source_name),
                mode: WriteMode::Patch,
                settings,
                generate: Vec::new(),
            }
        };
        let hooks = context.client.list_hooks().await?;
        self.changes.apply_change(context.principal, build_patch(profiles.names()).into()).await?;
        let source_change = (profiles != previous_profiles).then(|| "update the source".to_owned());
        if profiles.events().is_empty() {
            return Ok(context.build_report().with_changes(HookState::Changed, source_change));
        }
        context.desired_hook.profiles = profiles;
        let result = self.hook_sync.sync_hook(context, hooks).await;
        if matches!(result, Err(GithubError::Rejected { .. })) {
            self.changes
                .apply_change(context.principal, build_patch(previous_profiles.names()).into())
                .await?;
        }
        Ok(result?.with_changes(HookState::Changed, source_change))
    }

    /// Deletes the hook before retiring the source, so that in-flight events are still accepted.
    async fn delete_hook(
        &self,
        principal: &Principal,
        report: HookReport,
        binding: &HookBinding,
        (forget, retire): (bool, bool),
        auth: &GithubAuth,
    ) -> Result<HookReport, GithubError> {
        let source_action = if retire { SourceAction::Retire } else { SourceAction::Keep };
        let edit = GithubEdit::Unbind { source: report.source.clone(), source_action };
        self.changes.preview_change(principal, edit.clone().into()).await?;
        if !forget {
            let snapshot = self.registry.snapshot();
            let source = snapshot.get_source_by_name(&report.source);
            let url_matcher =
                source.and_then(|source| HookUrlMatcher::from_snapshot(&snapshot, source.id));
            let client = self
                .accounts
                .create_client(principal, auth, &binding.target, Some(binding))
                .await?;
            client
                .delete_managed_hook(binding, url_matcher.as_ref())
                .await
                .map_err(add_forget_hint)?;
        }
        self.changes.apply_change(principal, edit.into()).await?;
        let signal = Signal::for_source(SignalCode::GithubRecoveryFailed, &report.source);
        self.signals.resolve(&signal);
        let hook_change = if forget { "forget the hook" } else { "delete the hook" };
        let changes = [hook_change].into_iter().chain(retire.then_some("retire the source"));
        Ok(report.with_changes(HookState::Changed, changes.map(Into::into)))
    }

    /// Deletes the hook of a finalised source.
    pub(crate) async fn delete_orphaned_hook(
        &self,
        principal: &Principal,
        (key, orphan): (&str, &OrphanedHook),
        operation: &HookOperation,
        auth: &GithubAuth,
    ) -> Result<HookReport, GithubError> {
        let OrphanedHook { source: source_name, binding, url_matcher } = orphan;
        let report =
            HookReport { hook: binding.hook_id, ..HookReport::new(source_name, &binding.target) };
        let change = ["delete the hook of a finalised source".into()];
        match operation {
            HookOperation::Compare | HookOperation::Verify => {
                return Ok(report.with_changes(HookState::Drifted, change));
            }
            HookOperation::Delete { forget: true, .. } => {}
            HookOperation::Delete { .. } | HookOperation::Sync { .. } => {
                let client = self
                    .accounts
                    .create_client(principal, auth, &binding.target, Some(binding))
                    .await?;
                client
                    .delete_managed_hook(binding, url_matcher.as_ref())
                    .await
                    .map_err(add_forget_hint)?;
            }
            _ => {
                return Ok(
                    report.with_problem(HookState::Skipped, "the hook's source has been finalised")
                );
            }
        }
        self.changes
            .apply_change(principal, GithubEdit::ForgetOrphan { key: key.into() }.into())
            .await?;
        Ok(report.with_changes(HookState::Changed, change))
    }
}

/// Adds a `--forget` hint to a 404 error, which GitHub returns both for a deleted resource and for
/// a forbidden one.
fn add_forget_hint(error: GithubError) -> GithubError {
    match error.is_not_found() {
        true => {
            GithubError::rejected(format!("{error}. If it no longer exists, delete with --forget"))
        }
        false => error,
    }
}
