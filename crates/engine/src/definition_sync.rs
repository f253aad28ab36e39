//! Keeps the registry's snapshot in sync with the config file and with the definitions in the
//! store, whichever node wrote them.

use std::sync::Arc;

use hookrelay_config::Config;
use hookrelay_model::SignalCode;
use hookrelay_registry::{ConfigureError, Keyring, Registry, Snapshot, SourceSelector};
use hookrelay_store::{ClusterNotification, Store, StoreError};
use tokio::{sync::Mutex, time::Instant};

use crate::{
    cluster::Membership,
    cpu_bound::run_cpu_bound,
    delivery::{Command, DispatcherHandle},
    maintenance::OrphanDetector,
    telemetry::Signals,
};

pub struct DefinitionSync {
    store: Store,
    keyring: Arc<Keyring>,
    registry: Registry,
    signals: Arc<Signals>,
    membership: Option<Arc<Membership>>,
    dispatcher: DispatcherHandle,
    orphan_detector: Arc<OrphanDetector>,
    /// Held while the snapshot is replaced. Contains the time of the last store query.
    update_lock: Mutex<Option<Instant>>,
}

impl DefinitionSync {
    pub(crate) fn new(
        store: Store,
        keyring: Arc<Keyring>,
        registry: Registry,
        signals: Arc<Signals>,
        membership: Option<Arc<Membership>>,
        dispatcher: DispatcherHandle,
        orphan_detector: Arc<OrphanDetector>,
    ) -> Self {
        Self {
            store,
            keyring,
            registry,
            signals,
            membership,
            dispatcher,
            orphan_detector,
            update_lock: Mutex::default(),
        }
    }

    /// Returns this node's snapshot, which may lack another node's most recent changes.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.registry.snapshot()
    }

    /// Returns a snapshot that includes every change committed by any node before the call.
    pub async fn load_latest_snapshot(&self) -> Result<Arc<Snapshot>, StoreError> {
        match self.membership {
            Some(_) => self.store.with_intake_timeout(self.sync_definitions()).await,
            None => Ok(self.snapshot()),
        }
    }

    /// Call this after a revision was, or may have been, written to the store.
    pub async fn notify_revision_written(&self) -> Result<Arc<Snapshot>, StoreError> {
        if let Some(membership) = &self.membership {
            membership.notify_cluster(ClusterNotification::DefinitionsChanged);
        }
        self.sync_definitions().await
    }

    /// Applies `config`. On error, the running configuration is unchanged.
    pub async fn reconfigure(&self, config: Config) -> Result<(), ConfigureError> {
        self.load_latest_snapshot().await?;
        let update_guard = self.update_lock.lock().await;
        let previous_snapshot = self.snapshot();
        let snapshot = Snapshot::build(
            config,
            previous_snapshot.managed_records.clone(),
            &self.store,
            Some(&previous_snapshot),
        )
        .await?;
        if let Some(membership) = &self.membership {
            membership.publish_snapshot(&snapshot).await?;
        }
        self.registry.replace_snapshot(snapshot);
        drop(update_guard);
        self.dispatcher.send(Command::Reconfigured);
        self.orphan_detector.route_check_trigger.notify_one();
        self.orphan_detector.report_orphaned_deliveries().await.ok();
        Ok(())
    }

    /// Returns whether another node serves the source that `source_selector` selects.
    pub async fn is_served_by_other_node(
        &self,
        source_selector: SourceSelector<'_>,
    ) -> Result<bool, StoreError> {
        match &self.membership {
            Some(membership) => {
                membership
                    .serves_any_address(self.snapshot().list_address_candidates(source_selector))
                    .await
            }
            None => Ok(false),
        }
    }

    /// Applies newer revisions from the store. Concurrent calls share one query.
    pub(crate) async fn sync_definitions(&self) -> Result<Arc<Snapshot>, StoreError> {
        let requested_at = Instant::now();
        let mut last_synced_at = self.update_lock.lock().await;
        if last_synced_at.is_some_and(|synced_at| synced_at > requested_at) {
            return Ok(self.snapshot());
        }
        let (query_started_at, previous_snapshot) = (Instant::now(), self.snapshot());
        let records = self
            .store
            .records()
            .list_records_after(previous_snapshot.managed_records.revision)
            .await?;
        if !records.is_empty() {
            let updated_snapshot = run_cpu_bound(records.len() * 4096, || {
                let mut updated_snapshot = Snapshot::clone(&previous_snapshot);
                let changed_definitions = updated_snapshot
                    .managed_records
                    .apply_records(records, &self.keyring)
                    .inspect_err(|error| {
                        self.signals.raise(SignalCode::SecretsUnavailable.into(), error);
                    })?;
                updated_snapshot.apply_changes(&changed_definitions, Some(&previous_snapshot));
                Ok::<_, StoreError>(updated_snapshot)
            })?;
            self.registry.replace_snapshot(updated_snapshot);
            self.dispatcher.send(Command::Reconfigured);
            self.orphan_detector.route_check_trigger.notify_one();
        }
        *last_synced_at = Some(query_started_at);
        Ok(self.snapshot())
    }

    /// Returns whether this node or another one has a source for `source_selector`. If the database
    /// hangs, fails within the intake timeout, so that the sender gets a 503.
    pub async fn has_source_on_any_node(
        &self,
        source_selector: SourceSelector<'_>,
    ) -> Result<bool, StoreError> {
        let lookup = async {
            // Another node may have just created the source through the API.
            let is_local =
                self.load_latest_snapshot().await?.resolve_source(source_selector).is_some();
            Ok(is_local || self.is_served_by_other_node(source_selector).await?)
        };
        self.store.with_intake_timeout(lookup).await
    }
}
