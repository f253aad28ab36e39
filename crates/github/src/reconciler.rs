//! Background maintenance of GitHub hooks. In a cluster, only the leader runs it.

use std::{collections::HashSet, sync::Arc, time::Duration};

use hookrelay_api_types::{GithubAuth, HookState};
use hookrelay_control::Principal;
use hookrelay_engine::{Clock, DefinitionSync, Signals};
use hookrelay_model::{Signal, SignalCode};
use hookrelay_registry::Registry;
use hookrelay_store::Store;
use tokio::time::sleep;

use crate::{
    accounts::Accounts,
    desired_state::DesiredHook,
    error::GithubError,
    hook_sync::HookContext,
    operations::{HookOperation, HookOperations},
    records::{
        ORPHAN_RECORD_KIND, OrphanedHook, find_binding, has_stored_account, iter_bindings,
        iter_records,
    },
    recovery::EventRecovery,
    rotation::Rotations,
    source_locks::SourceLocks,
};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);
/// The first rounds run sooner, because the relay may become publicly reachable some time after it
/// starts.
const INITIAL_RECOVERY_INTERVAL: Duration = Duration::from_secs(15);
const RECOVERY_INTERVAL: Duration = Duration::from_mins(10);
/// Limits recovery for a large fleet to a fifth of a token's 5,000 requests per hour.
const MIN_INTERVAL_PER_HOOK: Duration = Duration::from_millis(3600);

pub struct Reconciler {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) registry: Registry,
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) signals: Arc<Signals>,
    pub(crate) source_locks: Arc<SourceLocks>,
    pub(crate) accounts: Arc<Accounts>,
    pub(crate) recovery: Arc<EventRecovery>,
    pub(crate) rotations: Arc<Rotations>,
    pub(crate) operations: Arc<HookOperations>,
}

impl Reconciler {
    /// Runs the recovery and cleanup loops, and never returns. Call it once the relay is listening.
    pub async fn run(self: Arc<Self>) {
        let principal = Principal::system();
        tokio::join!(self.run_recovery_loop(&principal), self.run_cleanup_loop(&principal));
    }

    async fn is_leader(&self) -> bool {
        self.store.is_leader().await.unwrap_or(false)
    }

    async fn run_recovery_loop(&self, principal: &Principal) {
        let mut interval = INITIAL_RECOVERY_INTERVAL;
        loop {
            let snapshot = self.registry.snapshot();
            let recoverable_bindings =
                iter_bindings(&snapshot).filter(|entry| has_stored_account(&snapshot, &entry.1));
            let source_names: Vec<_> =
                recoverable_bindings.map(|(source_name, _)| source_name.to_owned()).collect();
            if source_names.is_empty() || !self.is_leader().await {
                sleep(INITIAL_RECOVERY_INTERVAL).await;
                continue;
            }
            for source_name in &source_names {
                self.recover_source_and_update_signal(principal, source_name).await;
            }
            sleep(interval.max(MIN_INTERVAL_PER_HOOK * source_names.len() as u32)).await;
            interval = (interval * 4).min(RECOVERY_INTERVAL);
        }
    }

    async fn recover_source_and_update_signal(&self, principal: &Principal, source_name: &str) {
        let failure_message = loop {
            match self.try_recover_source(principal, source_name).await {
                Err(GithubError::RateLimited(reset_at)) => {
                    sleep(reset_at.duration_since(self.clock.now())).await
                }
                Err(error) => break Some(error.to_string()),
                Ok(failure_message) => break failure_message,
            }
        };
        let signal = Signal::for_source(SignalCode::GithubRecoveryFailed, source_name);
        match failure_message {
            Some(failure_message) => self.signals.raise(signal, &failure_message),
            None => self.signals.resolve(&signal),
        }
    }

    /// Returns a failure message if some events were not recovered.
    async fn try_recover_source(
        &self,
        principal: &Principal,
        source_name: &str,
    ) -> Result<Option<String>, GithubError> {
        let _source_guard = self.source_locks.lock_source(source_name).await;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let binding = find_binding(&snapshot, source_name);
        let Some(binding) = binding.filter(|binding| binding.hook_id.is_some()) else {
            return Ok(None);
        };
        let desired_hook = DesiredHook::from_snapshot(&snapshot, source_name)?;
        if desired_hook.profiles.events().is_empty() {
            return Ok(None);
        }
        let client = self
            .accounts
            .create_client(principal, &GithubAuth::default(), &binding.target, Some(&binding))
            .await?;
        let report = self
            .recovery
            .recover_missed_events(&HookContext { principal, client, desired_hook, binding }, false)
            .await?;
        if report.recovered > 0 {
            tracing::info!(
                source = source_name,
                count = report.recovered,
                "recovered events from GitHub"
            );
        }
        Ok(report.problem.filter(|_| report.state == HookState::Failed))
    }

    /// Ends rotations, and deletes the hooks of finalised sources.
    async fn run_cleanup_loop(&self, principal: &Principal) {
        let mut attempted_keys = HashSet::new();
        for tick in (1..=RECOVERY_INTERVAL.as_secs()).cycle() {
            sleep(CLEANUP_INTERVAL).await;
            if let Err(error) = self.rotations.finish_due_rotations(principal).await {
                tracing::debug!(%error, "cannot finish a rotation");
            }
            if tick == RECOVERY_INTERVAL.as_secs() {
                attempted_keys.clear();
            }
            let snapshot = self.registry.snapshot();
            let orphans: Vec<(_, OrphanedHook)> =
                iter_records(&snapshot, ORPHAN_RECORD_KIND).collect();
            for (key, orphan) in
                orphans.iter().filter(|entry| has_stored_account(&snapshot, &entry.1.binding))
            {
                if !attempted_keys.insert(key.to_string()) || !self.is_leader().await {
                    continue;
                }
                let operation = HookOperation::Sync { force: false };
                if let Err(error) = self
                    .operations
                    .delete_orphaned_hook(
                        principal,
                        (key, orphan),
                        &operation,
                        &GithubAuth::default(),
                    )
                    .await
                {
                    tracing::warn!(source = orphan.source, fault = %error, "cannot delete the GitHub hook of a finalised source");
                }
            }
        }
    }
}
