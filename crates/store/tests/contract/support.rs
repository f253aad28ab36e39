//! A temporary store, and builders for test data.

use std::{ops::Deref, sync::Arc, time::Duration};

use hookrelay_model::{
    Attempt, Description, EventId, Payload, QueueId, Secret, ShardId, SinkId, SourceId, Status,
    Time, policy::RetryUsage,
};
use hookrelay_store::{
    CommitBatch, CommitResult, CompressedPayload, DedupeKey, DedupeKind, DeliveryFlags,
    DeliveryOutcome, DeliveryRecord, DeliveryTransition, EventRecord, HistoryFilter, NewDelivery,
    NewEvent, NodeUpdate, PageRequest, Receipt, RoutingDecision, Store, StoreError,
};
use tempfile::TempDir;

pub use crate::database::{connect_to_postgres, create_database};

pub const NOW: Time = Time(1_800_000_000_000);
pub const DEFAULT_QUEUE_ID: QueueId = QueueId(1);
pub const OTHER_QUEUE_ID: QueueId = QueueId(2);
pub const FULL_PAGE: PageRequest = PageRequest { before_row_id: None, limit: 1000 };
pub const NO_EVENTS: [i64; 0] = [];

pub struct TestStore {
    store: Store,
    /// The lease epochs for `DEFAULT_QUEUE_ID` and `OTHER_QUEUE_ID`.
    epochs: [i64; 2],
    pub postgres_url: Option<String>,
    pub data_directory: Option<TempDir>,
}

impl Deref for TestStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        &self.store
    }
}

impl TestStore {
    pub fn create_sqlite() -> Self {
        let data_directory = TempDir::new().unwrap();
        let store = Store::open_sqlite(data_directory.path()).unwrap();
        Self { store, epochs: [0; 2], postgres_url: None, data_directory: Some(data_directory) }
    }

    pub async fn create_postgres() -> Self {
        let url = create_database("").await;
        let store = Store::open_postgres(&Secret::new(&url)).await.unwrap();
        let cluster = store.cluster().unwrap();
        let (node_id, _) = cluster.join().await.unwrap();
        let shard_ids = [DEFAULT_QUEUE_ID.shard_id(), OTHER_QUEUE_ID.shard_id()];
        let update = NodeUpdate { shard_ids: Some(shard_ids.into()), ..NodeUpdate::default() };
        cluster.publish_update(node_id, &update).await.unwrap();
        let leases = cluster.send_heartbeat(node_id, 0, 0).await.unwrap().unwrap().leases.unwrap();
        let find_epoch = |shard_id: ShardId| {
            leases.iter().find(|lease| lease.shard_id == shard_id).unwrap().epoch
        };
        Self {
            store,
            epochs: shard_ids.map(find_epoch),
            postgres_url: Some(url),
            data_directory: None,
        }
    }

    /// Reopens the same database with new connections, as after a restart.
    pub async fn reopen(self) -> Self {
        drop(self.store);
        let store = match &self.postgres_url {
            Some(url) => Store::open_postgres(&Secret::new(url)).await,
            None => Store::open_sqlite(self.data_directory.as_ref().unwrap().path()),
        };
        Self { store: store.unwrap(), ..self }
    }

    pub async fn execute_sql(&self, sql: &str) {
        match (&self.postgres_url, &self.data_directory) {
            (Some(url), _) => connect_to_postgres(url).await.batch_execute(sql).await.unwrap(),
            (None, data_directory) => {
                let database_path = data_directory.as_ref().unwrap().path().join("hookrelay.db");
                rusqlite::Connection::open(database_path).unwrap().execute_batch(sql).unwrap();
            }
        }
    }

    pub async fn write_batch(
        &self,
        events: impl IntoIterator<Item = TestEvent>,
        outcomes: impl IntoIterator<Item = DeliveryOutcome>,
    ) -> Result<CommitResult, StoreError> {
        let events = events.into_iter().map(TestEvent::into_new_event).collect();
        self.commit(Arc::new(CommitBatch { events, outcomes: outcomes.into_iter().collect() }))
            .await
    }

    pub async fn commit_events(&self, events: impl IntoIterator<Item = TestEvent>) -> CommitResult {
        self.write_batch(events, []).await.unwrap()
    }

    pub async fn commit_outcome(&self, outcome: DeliveryOutcome) -> CommitResult {
        self.write_batch([], [outcome]).await.unwrap()
    }

    /// Builds the outcome of the next attempt at the first delivery of event `event_number`, from
    /// its stored state.
    pub async fn build_outcome(
        &self,
        event_number: i64,
        transition: DeliveryTransition,
    ) -> DeliveryOutcome {
        let pending_delivery = self
            .pending()
            .load_due_deliveries(&[to_row_id(event_number)], Time::NEVER)
            .await
            .unwrap()
            .pop()
            .unwrap();
        let queue_id = self.get_delivery(event_number).await.queue_id;
        DeliveryOutcome {
            delivery_row_id: to_row_id(event_number),
            queue_id,
            epoch: self.epochs[usize::from(queue_id == OTHER_QUEUE_ID)],
            generation: pending_delivery.progress.generation,
            order_key: pending_delivery.order_key,
            is_digest_leader: pending_delivery.progress.is_digest_leader,
            attempt_count: pending_delivery.progress.attempt_count + 1,
            attempt: Some(Attempt { started_at: NOW, ..Attempt::default() }),
            error: None,
            finished_at: NOW,
            transition,
        }
    }

    pub async fn finish_attempt(
        &self,
        event_number: i64,
        transition: DeliveryTransition,
    ) -> CommitResult {
        self.commit_outcome(self.build_outcome(event_number, transition).await).await
    }

    pub async fn get_delivery(&self, event_number: i64) -> DeliveryRecord {
        let filter = HistoryFilter {
            row_ids: Some(vec![to_row_id(event_number)]),
            ..HistoryFilter::default()
        };
        self.history().list_deliveries(&filter, FULL_PAGE).await.unwrap().pop().unwrap()
    }

    /// Returns the numbers of the events with a delivery due in [`DEFAULT_QUEUE_ID`]: unattempted
    /// first, then scheduled.
    pub async fn list_due_event_numbers(&self) -> Vec<i64> {
        let due_deliveries =
            self.pending().list_due_deliveries(DEFAULT_QUEUE_ID, NOW, 1000, false).await.unwrap();
        due_deliveries
            .unattempted
            .iter()
            .chain(&due_deliveries.scheduled)
            .map(|due_delivery| to_event_number(due_delivery.row_id))
            .collect()
    }

    /// Returns `[pending, delivered, dead, filtered]`, and asserts that the totals match the row
    /// counts.
    pub async fn get_verified_totals(&self) -> [i64; 4] {
        let totals = self.history().get_totals().await.unwrap();
        let totals = [totals.pending, totals.delivered, totals.dead, totals.filtered];
        for (status, total) in (0..).zip(totals) {
            let filter =
                HistoryFilter { status: Status::from_repr(status), ..HistoryFilter::default() };
            assert_eq!(
                self.history().count_deliveries(&filter).await.unwrap() as i64,
                total,
                "{filter:?}"
            );
        }
        totals
    }
}

/// Returns the row id of the event that is received `event_number` milliseconds after [`NOW`].
pub fn to_row_id(event_number: i64) -> i64 {
    EventId::min_row_id_at(Time(NOW.0 + event_number))
}

pub fn to_event_number(row_id: i64) -> i64 {
    (row_id - to_row_id(0)) / (to_row_id(1) - to_row_id(0))
}

pub fn to_event_id(event_number: i64) -> EventId {
    EventId { row_id: to_row_id(event_number), nonce: event_number + 7 }
}

pub fn to_delivery_refs(numbers: &[i64]) -> Vec<(i64, QueueId)> {
    numbers.iter().map(|event_number| (to_row_id(*event_number), DEFAULT_QUEUE_ID)).collect()
}

pub fn hash_dedupe_key(name: &str) -> [u8; 16] {
    DedupeKey::compute_hash(&[name.as_bytes()])
}

pub fn build_retry_transition(due_at: Time) -> DeliveryTransition {
    DeliveryTransition::Retry {
        due_at,
        retry_usage: RetryUsage { attempt_count: 1, elapsed: Duration::from_secs(5) },
    }
}

pub fn build_receipt(row_id: i64) -> Receipt {
    let (principal, change_json, effects_json) = ("admin".into(), "{}".into(), "[]".into());
    Receipt { row_id, applied_at: NOW, principal, change_json, effects_json, plan_id: None }
}

pub fn build_delivery(queue_id: QueueId, decision: RoutingDecision) -> NewDelivery {
    NewDelivery { queue_id, order_key: None, flags: DeliveryFlags::default(), decision }
}

#[derive(Clone)]
pub struct TestEvent {
    pub record: EventRecord,
    pub payload: Payload,
    pub dedupe_key: Option<DedupeKey>,
    pub deliveries: Vec<NewDelivery>,
}

/// Builds an event from source 1 with one delivery to [`DEFAULT_QUEUE_ID`].
pub fn build_test_event(event_number: i64) -> TestEvent {
    let payload = Payload { body: format!("body {event_number}").into(), ..Payload::default() };
    let record = EventRecord {
        id: to_event_id(event_number),
        source_id: SourceId(1),
        source_name: String::new(),
        is_from_wildcard_source: false,
        provider: "generic".into(),
        description: Description::default(),
        provider_event_id: None,
        received_at: Time(NOW.0 + event_number),
        size_bytes: payload.estimate_size_bytes(),
        delivery_count: 1,
        destination: None,
    };
    TestEvent {
        record,
        payload,
        dedupe_key: None,
        deliveries: vec![build_delivery(DEFAULT_QUEUE_ID, RoutingDecision::Send)],
    }
}

impl TestEvent {
    pub fn modify_with(mut self, modify: impl FnOnce(&mut Self)) -> Self {
        modify(&mut self);
        self
    }

    pub fn with_order_key(self, order_key: i64) -> Self {
        self.modify_with(|event| event.deliveries[0].order_key = Some(order_key))
    }

    pub fn with_decision(self, decision: RoutingDecision) -> Self {
        self.modify_with(|event| event.deliveries[0].decision = decision)
    }

    pub fn with_queue(self, queue_id: QueueId) -> Self {
        self.modify_with(|event| event.deliveries[0].queue_id = queue_id)
    }

    pub fn with_source(self, source_id: i64) -> Self {
        self.modify_with(|event| event.record.source_id = SourceId(source_id))
    }

    pub fn with_wildcard_name(self, name: &str) -> Self {
        self.modify_with(|event| {
            (event.record.is_from_wildcard_source, event.record.source_name) = (true, name.into())
        })
    }

    /// The dedupe key expires after one second.
    pub fn with_dedupe_key(self, name: &str) -> Self {
        let expires_at = self.record.received_at + Duration::from_secs(1);
        let key = DedupeKey { hash: hash_dedupe_key(name), expires_at, kind: DedupeKind::EventId };
        Self { dedupe_key: Some(key), ..self }
    }

    pub fn with_dedupe_kind(self, name: &str, kind: DedupeKind) -> Self {
        self.with_dedupe_key(name)
            .modify_with(|event| event.dedupe_key.as_mut().unwrap().kind = kind)
    }

    /// Sets a dedupe key that matches only if the latest event with `resource_id` has `content`.
    pub fn with_resource_content(self, resource_id: &str, content: &str) -> Self {
        self.with_dedupe_kind(resource_id, DedupeKind::LatestContent(hash_dedupe_key(content)))
    }

    /// Makes this an `/ingest` event with `tag`.
    pub fn with_ingest_tag(mut self, tag: &str) -> Self {
        self.record.destination = Some(Box::new(hookrelay_store::IngestDestination {
            sent_by: "app".into(),
            tag: Some(tag.into()),
            encrypted_url: vec![0, 1, 255],
            encrypted_secret: vec![2, 0],
        }));
        self.with_source(SinkId::INGEST.0)
    }

    fn into_new_event(self) -> NewEvent {
        let Self { record, payload, dedupe_key, deliveries } = self;
        let record = EventRecord { delivery_count: deliveries.len(), ..record }.into();
        NewEvent { record, payload: CompressedPayload::new(&payload), dedupe_key, deliveries }
    }
}

pub const ALL_QUEUE_IDS: std::ops::RangeInclusive<QueueId> = QueueId(0)..=QueueId(i64::MAX);
