//! This node's membership in a PostgreSQL cluster: heartbeats, leases and notifications.

use std::{collections::HashSet, sync::Arc, time::Duration};

use hookrelay_model::{IdGenerator, QueueId, ShardId, SinkId};
use hookrelay_registry::Snapshot;
use hookrelay_store::{
    Cluster, ClusterNotification, LEASE_TTL, Lease, NodeUpdate, Store, StoreError,
};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until, timeout},
};

use crate::clock::Clock;

/// A node stops sending this long before its leases expire.
const LEASE_SAFETY_MARGIN: Duration = Duration::from_secs(2);
const ACK_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A change in the cluster that affects this node's queues.
pub enum ClusterEvent {
    /// All leases that this node now holds.
    LeasesChanged(Vec<Lease>),
    /// Another node replayed or cancelled deliveries of these queues.
    DeliveriesChanged(Vec<QueueId>),
    /// Another node stored a delivery for this queue.
    DeliveriesDue(QueueId),
    /// Another node asked the queues of these sinks to end their waits.
    WaitsEnded(Vec<SinkId>),
}

pub struct Membership {
    cluster: Cluster,
    store: Store,
    clock: Clock,
    id_generator: Arc<IdGenerator>,
    on_event: Box<dyn Fn(ClusterEvent) + Send + Sync>,
    state: tokio::sync::Mutex<NodeState>,
    leased_until: Mutex<Instant>,
    /// Leases that the dispatcher has released, not yet reported to the database.
    released_leases: Mutex<Vec<Lease>>,
    /// Queues changed through this node, not yet reported to their owners.
    changed_queue_ids: Mutex<Vec<QueueId>>,
    /// Sinks whose waits were ended through this node, not yet reported to their owners.
    retried_sink_ids: Mutex<Vec<SinkId>>,
    /// Notified when the next heartbeat has something to report.
    pub heartbeat_trigger: Notify,
    /// Notified when the cluster version has changed.
    pub version_trigger: Notify,
    /// Notified when another node has written a revision of the definitions.
    pub definitions_trigger: Notify,
    pending_notifications: Mutex<HashSet<ClusterNotification>>,
    notification_trigger: Notify,
    /// The published addresses (source names and slug hashes) of all nodes, with the time that they
    /// were queried.
    address_cache: tokio::sync::Mutex<Option<(Instant, HashSet<String>)>>,
}

#[derive(Default)]
struct NodeState {
    /// `None` before joining, and after an eviction.
    node_id: Option<i64>,
    seen_version: i64,
    /// The queues have applied every pause and change up to this version.
    applied_version: i64,
    update: NodeUpdate,
    is_update_published: bool,
    is_withdrawn: bool,
}

impl Membership {
    /// Returns `None` on SQLite, where this process owns every queue.
    pub fn new(
        store: Store,
        clock: Clock,
        id_generator: Arc<IdGenerator>,
        on_event: impl Fn(ClusterEvent) + Send + Sync + 'static,
    ) -> Option<Self> {
        Some(Self {
            cluster: store.cluster()?,
            store,
            clock,
            id_generator,
            on_event: Box::new(on_event),
            state: Default::default(),
            leased_until: Instant::now().into(),
            released_leases: Default::default(),
            changed_queue_ids: Default::default(),
            retried_sink_ids: Default::default(),
            heartbeat_trigger: Notify::new(),
            version_trigger: Notify::new(),
            definitions_trigger: Notify::new(),
            pending_notifications: Default::default(),
            notification_trigger: Notify::new(),
            address_cache: Default::default(),
        })
    }

    /// Renews this node's leases, and reports the changes that it has queued.
    pub async fn renew_leases(&self) -> Result<(), StoreError> {
        self.send_heartbeat(&mut *self.state.lock().await).await
    }

    /// Handles notifications from other nodes until the connection fails.
    pub async fn listen_for_notifications(&self) -> Result<(), StoreError> {
        self.cluster.listen(|notification| self.handle_notification(notification)).await
    }

    /// Waits until [`Membership::notify_cluster`] has queued a notification, then sends all queued
    /// ones.
    pub async fn send_notifications(&self) -> Result<(), StoreError> {
        self.notification_trigger.notified().await;
        let notifications = std::mem::take(&mut *self.pending_notifications.lock());
        self.cluster.send_notifications(notifications).await
    }

    /// Returns the cluster version in the latest heartbeat response.
    pub async fn get_seen_version(&self) -> i64 {
        self.state.lock().await.seen_version
    }

    /// Reports that this node's queues have applied every pause and change up to `version`.
    pub async fn confirm_version(&self, version: i64) {
        if std::mem::replace(&mut self.state.lock().await.applied_version, version) != version {
            self.heartbeat_trigger.notify_one();
        }
    }

    /// Publishes the sinks and source addresses of `snapshot` to the cluster. Call this before
    /// applying it locally.
    pub async fn publish_snapshot(&self, snapshot: &Snapshot) -> Result<(), StoreError> {
        let mut state = self.state.lock().await;
        let shards = if state.is_withdrawn { Vec::new() } else { ShardId::list_all() };
        let update = NodeUpdate {
            shard_ids: Some(shards),
            file_sink_ids: Some(snapshot.list_file_sink_ids()),
            source_selectors: Some(snapshot.list_published_addresses()),
            ..NodeUpdate::default()
        };
        let previous_update = std::mem::replace(&mut state.update, update);
        state.is_update_published = false;
        self.send_heartbeat(&mut state).await.inspect_err(|_| {
            (state.update, state.is_update_published) = (previous_update, false);
        })
    }

    /// Stops requesting shards, so that each moves to another node as soon as it is released.
    pub async fn withdraw_from_shards(&self) {
        let mut state = self.state.lock().await;
        (state.is_withdrawn, state.update.shard_ids, state.is_update_published) =
            (true, Some(Vec::new()), false);
        self.heartbeat_trigger.notify_one();
    }

    pub async fn leave_cluster(&self) {
        if let Some(node_id) = self.state.lock().await.node_id.take() {
            let changed_queue_ids = std::mem::take(&mut *self.changed_queue_ids.lock());
            if !changed_queue_ids.is_empty() {
                self.cluster
                    .publish_update(
                        node_id,
                        &NodeUpdate { changed_queue_ids, ..NodeUpdate::default() },
                    )
                    .await
                    .ok();
            }
            self.cluster.leave(node_id).await.ok();
        }
    }

    pub fn release_leases(&self, leases: impl Iterator<Item = Lease>) {
        let mut released_leases = self.released_leases.lock();
        let previous_count = released_leases.len();
        released_leases.extend(leases);
        if released_leases.len() > previous_count {
            self.heartbeat_trigger.notify_one();
        }
    }

    /// Reports changed queues with the next heartbeat. Unlike a notification this is reliable, so
    /// that the owner does not send cancelled deliveries.
    pub fn report_changed_queues(&self, queue_ids: &[QueueId]) {
        self.changed_queue_ids.lock().extend(queue_ids);
        self.heartbeat_trigger.notify_one();
    }

    pub fn report_retried_sink(&self, sink_id: SinkId) {
        self.retried_sink_ids.lock().push(sink_id);
        self.heartbeat_trigger.notify_one();
    }

    /// Waits until every node has applied all pauses and changes so far. An unresponsive node loses
    /// its leases before the wait times out.
    pub async fn wait_for_cluster_ack(&self) {
        let wait_for_acks = async {
            let mut state = self.state.lock().await;
            // Publishing an update increments the cluster version, which makes every node reload.
            state.is_update_published = false;
            self.send_heartbeat(&mut state).await?;
            let version = state.seen_version;
            drop(state);
            while !self.cluster.have_all_nodes_applied(version).await? {
                sleep(ACK_POLL_INTERVAL).await;
            }
            Ok::<_, StoreError>(())
        };
        if !matches!(timeout(LEASE_TTL, wait_for_acks).await, Ok(Ok(()))) {
            tracing::warn!("a change is stored, but not every node has confirmed it");
        }
    }

    pub fn notify_cluster(&self, notification: ClusterNotification) {
        if self.pending_notifications.lock().insert(notification) {
            self.notification_trigger.notify_one();
        }
    }

    /// Runs `future`, and cancels it and returns `None` if this node's lease expires.
    pub async fn run_while_leased<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let wait_for_lease_expiry = async {
            let get_lease_expiry = || *self.leased_until.lock();
            while get_lease_expiry() > Instant::now() {
                sleep_until(get_lease_expiry()).await;
            }
        };
        tokio::select! {
            biased;
            () = wait_for_lease_expiry => None,
            output = future => Some(output),
        }
    }

    /// Returns whether any node serves one of `addresses`. The result is never older than the call,
    /// and concurrent calls share one query.
    pub async fn serves_any_address(&self, addresses: Vec<String>) -> Result<bool, StoreError> {
        let requested_at = Instant::now();
        let mut cache = self.address_cache.lock().await;
        let (_, served_addresses) = match &mut *cache {
            Some(cache) if cache.0 >= requested_at => cache,
            stale_cache => {
                stale_cache.insert((Instant::now(), self.cluster.list_source_selectors().await?))
            }
        };
        Ok(addresses.iter().any(|address| served_addresses.contains(address)))
    }

    fn handle_notification(&self, notification: ClusterNotification) {
        match notification {
            ClusterNotification::ClusterChanged => self.heartbeat_trigger.notify_one(),
            ClusterNotification::DefinitionsChanged => self.definitions_trigger.notify_one(),
            ClusterNotification::DeliveriesDue(queue_id) => {
                (self.on_event)(ClusterEvent::DeliveriesDue(queue_id))
            }
        }
    }

    async fn send_heartbeat(&self, state: &mut NodeState) -> Result<(), StoreError> {
        let node_id = match state.node_id {
            Some(node_id) => node_id,
            None => self.join_cluster(state).await?,
        };
        let (released_leases, changed_queue_ids) =
            (self.released_leases.lock().clone(), self.changed_queue_ids.lock().clone());
        let retried_sink_ids = self.retried_sink_ids.lock().clone();
        if !state.is_update_published
            || !retried_sink_ids.is_empty()
            || !released_leases.is_empty()
            || !changed_queue_ids.is_empty()
        {
            let update = if state.is_update_published {
                NodeUpdate::default()
            } else {
                state.update.clone()
            };
            let update =
                NodeUpdate { released_leases, changed_queue_ids, retried_sink_ids, ..update };
            self.cluster.publish_update(node_id, &update).await?;
            self.released_leases.lock().drain(..update.released_leases.len());
            self.changed_queue_ids.lock().drain(..update.changed_queue_ids.len());
            self.retried_sink_ids.lock().drain(..update.retried_sink_ids.len());
            state.is_update_published = true;
        }

        let (sent_at, requested_at_micros) = (Instant::now(), self.clock.now_micros());
        let heartbeat =
            self.cluster.send_heartbeat(node_id, state.seen_version, state.applied_version);
        let Some(heartbeat) = heartbeat.await? else {
            tracing::warn!(
                "this node missed heartbeats until its lease expired, and is rejoining the cluster"
            );
            (state.node_id, *self.leased_until.lock()) = (None, sent_at);
            (self.on_event)(ClusterEvent::LeasesChanged(Vec::new()));
            self.heartbeat_trigger.notify_one();
            return Err(StoreError::Unavailable("this node has lost its lease".into()));
        };
        self.clock.synchronize(requested_at_micros, heartbeat.now_micros);
        *self.leased_until.lock() = sent_at + (LEASE_TTL - LEASE_SAFETY_MARGIN);
        if std::mem::replace(&mut state.seen_version, heartbeat.version) != heartbeat.version {
            self.version_trigger.notify_one();
        }
        heartbeat
            .leases
            .into_iter()
            .for_each(|leases| (self.on_event)(ClusterEvent::LeasesChanged(leases)));
        if !heartbeat.changed_queue_ids.is_empty() {
            (self.on_event)(ClusterEvent::DeliveriesChanged(heartbeat.changed_queue_ids));
        }
        if !heartbeat.retried_sink_ids.is_empty() {
            (self.on_event)(ClusterEvent::WaitsEnded(heartbeat.retried_sink_ids));
        }
        Ok(())
    }

    async fn join_cluster(&self, state: &mut NodeState) -> Result<i64, StoreError> {
        let newest_row_id = self.store.history().get_max_row_id().await?;
        let (node_id, node_number) = self.cluster.join().await?;
        self.id_generator.resume(node_number, newest_row_id);
        (state.node_id, state.seen_version, state.is_update_published) = (Some(node_id), 0, false);
        tracing::info!(node = node_number, "joined the cluster");
        Ok(node_id)
    }
}
