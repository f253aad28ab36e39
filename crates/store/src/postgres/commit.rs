//! Commits a batch with one call to the SQL function `commit_batch_v2`.

use std::{
    collections::{BTreeSet, HashMap},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use hookrelay_model::{EventId, QueueId, Time};
use tokio_postgres::{Client, types::Type};

use super::{
    COMMIT_TIMEOUT, Postgres,
    binary_encoding::{RowArray, load_array_type, read_rows},
    with_connection,
};
use crate::{
    CommitBatch, CommitResult, DeliveryOutcome, FORMAT_VERSION, InsertResult, NewEvent, StoreError,
    result_set::ResultSet,
    rows::{
        AttemptRow, DedupeKeyRow, DeliveryRow, EventRow, MAX_STORED_ATTEMPTS, OutcomeRow,
        PayloadRow, QueueRow, SettledRow,
    },
};

/// The commit timeout grows by one second per this many payload bytes.
const MIN_BYTES_PER_SECOND: f64 = 2e6;

/// The arguments of `commit_batch_v2`.
#[derive(Default)]
struct CommitParams {
    now: Time,
    lock_ids: BTreeSet<i64>,
    dedupe_keys: RowArray,
    renewed_keys: RowArray,
    /// The row ids of the events of `dedupe_keys` that are stored even if they are duplicates.
    retained_row_ids: Vec<i64>,
    events: RowArray,
    payloads: RowArray,
    queue: RowArray,
    settled: RowArray,
    attempts: RowArray,
    outcomes: RowArray,
}

/// The array types of the arguments of `commit_batch_v2`.
pub struct InputTypes {
    dedupe_keys: Type,
    events: Type,
    payloads: Type,
    queue: Type,
    settled: Type,
    attempts: Type,
    outcomes: Type,
}

impl InputTypes {
    async fn load(client: &Client) -> Result<Self, StoreError> {
        // The queries are pipelined, so they share one round trip.
        let (dedupe_keys, events, payloads, queue, settled, attempts, outcomes) = tokio::try_join!(
            load_array_type::<DedupeKeyRow>(client, "dedupe_key_input_v2"),
            load_array_type::<EventRow>(client, "event_input_v2"),
            load_array_type::<PayloadRow>(client, "payload_input_v2"),
            load_array_type::<QueueRow>(client, "queue_input_v2"),
            load_array_type::<SettledRow>(client, "settled_input_v2"),
            load_array_type::<AttemptRow>(client, "attempt_input_v2"),
            load_array_type::<OutcomeRow>(client, "outcome_input_v2"),
        )?;
        Ok(Self { dedupe_keys, events, payloads, queue, settled, attempts, outcomes })
    }
}

impl Postgres {
    pub async fn commit(&self, batch: &CommitBatch) -> Result<CommitResult, StoreError> {
        let mut commit_params = CommitParams::default();
        let canonical_ids = commit_params.add_events(&batch.events);
        batch.outcomes.iter().for_each(|outcome| commit_params.add_outcome(outcome));

        let (mut commit_result, mut original_ids) = (CommitResult::default(), HashMap::new());
        for mut row in self.execute_commit(&commit_params).await? {
            if let Some(duplicate_id) = row.take::<Option<i64>>("duplicate_id")? {
                let original_id = EventId {
                    row_id: row.take("original_id")?,
                    nonce: row.take("original_nonce")?,
                };
                original_ids.insert(duplicate_id, original_id);
            }
            commit_result.blocked_row_ids.extend(row.take::<Option<i64>>("blocked_id")?);
            commit_result
                .unblocked_queue_ids
                .extend(row.take::<Option<QueueId>>("promoted_queue_id")?);
        }
        commit_result.blocked_row_ids.sort_unstable();
        for (event, canonical_id) in batch.events.iter().zip(canonical_ids) {
            let original_id =
                original_ids.get(&canonical_id.row_id).copied().unwrap_or(canonical_id);
            let is_new = original_id == event.record.id;
            commit_result.events.push(if is_new {
                InsertResult::New
            } else {
                InsertResult::DuplicateOf(original_id)
            });
        }
        self.outcomes_since_vacuum.fetch_add(batch.outcomes.len(), Relaxed);
        Ok(commit_result)
    }

    async fn execute_commit(&self, commit_params: &CommitParams) -> Result<ResultSet, StoreError> {
        let timeout = COMMIT_TIMEOUT
            + Duration::from_secs_f64(commit_params.payloads.size() as f64 / MIN_BYTES_PER_SECOND);
        // A node commits events and outcomes concurrently, so each uses a separate `totals` row.
        let totals_node =
            self.node_number.load(Relaxed) * if commit_params.events.size() > 0 { 1 } else { -1 };
        let max_stored_attempts = i64::from(MAX_STORED_ATTEMPTS);
        let lock_ids: Vec<i64> = commit_params.lock_ids.iter().copied().collect();
        with_connection(&self.commit_pool, timeout, async |client| {
            let cached_types = self.input_types.lock().clone();
            let types = match cached_types {
                Some(types) => types,
                None => Arc::new(InputTypes::load(client).await?),
            };
            let params = [
                (&FORMAT_VERSION as _, Type::INT8),
                (&totals_node as _, Type::INT8),
                (&commit_params.now.0 as _, Type::INT8),
                (&max_stored_attempts as _, Type::INT8),
                (&lock_ids as _, Type::INT8_ARRAY),
                (&commit_params.dedupe_keys as _, types.dedupe_keys.clone()),
                (&commit_params.renewed_keys as _, types.dedupe_keys.clone()),
                (&commit_params.retained_row_ids as _, Type::INT8_ARRAY),
                (&commit_params.events as _, types.events.clone()),
                (&commit_params.payloads as _, types.payloads.clone()),
                (&commit_params.queue as _, types.queue.clone()),
                (&commit_params.settled as _, types.settled.clone()),
                (&commit_params.attempts as _, types.attempts.clone()),
                (&commit_params.outcomes as _, types.outcomes.clone()),
            ];
            let sql = "
                SELECT duplicate_id, original_id, original_nonce, blocked_id, promoted_queue_id
                FROM commit_batch_v2($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)";
            let rows = client.query_typed(sql, &params).await;
            // Cached only after a success, because a restored database assigns new type OIDs.
            *self.input_types.lock() = rows.is_ok().then(|| types.clone());
            read_rows(&rows?)
        })
        .await
    }
}

impl CommitParams {
    /// Adds `events`, and detects duplicates of earlier events in the batch. Returns the canonical
    /// id of each event: its own, or that of the event that it duplicates.
    fn add_events(&mut self, events: &[NewEvent]) -> Vec<EventId> {
        let mut latest_by_hash = HashMap::new();
        let mut canonical_ids = Vec::with_capacity(events.len());
        for event in events {
            let event_id = event.record.id;
            if let Some(key) = &event.dedupe_key {
                match latest_by_hash.get(&key.hash) {
                    Some(&(original_id, kind)) if kind == key.kind => {
                        if event.is_stored_if_duplicate() {
                            self.add_event(event, true);
                        }
                        canonical_ids.push(original_id);
                        continue;
                    }
                    Some(_) => self.renewed_keys.push(key.build_row(event_id)),
                    None => {
                        self.dedupe_keys.push(key.build_row(event_id));
                        self.retained_row_ids
                            .extend(event.is_stored_if_duplicate().then_some(event_id.row_id));
                    }
                }
                latest_by_hash.insert(key.hash, (event_id, key.kind));
            }
            self.add_event(event, false);
            canonical_ids.push(event_id);
        }
        canonical_ids
    }

    fn add_event(&mut self, event: &NewEvent, is_duplicate: bool) {
        self.now = self.now.max(event.record.received_at);
        self.events.push(event.to_event_row());
        self.payloads.push(event.to_payload_row());
        for (index, delivery) in event.deliveries.iter().enumerate() {
            self.lock_ids.extend(delivery.order_key.map(|_| delivery.queue_id.shard_id().0));
            let delivery_row = match is_duplicate {
                true => event.to_duplicate_delivery_row(index),
                false => event.to_delivery_row(index, false),
            };
            match delivery_row {
                DeliveryRow::Queue(row) => self.queue.push(row),
                DeliveryRow::Settled(_, row) => self.settled.push(row),
            }
        }
    }

    fn add_outcome(&mut self, outcome: &DeliveryOutcome) {
        self.lock_ids.insert(outcome.queue_id.shard_id().0);
        if let Some(row) = outcome.to_attempt_row().filter(|_| !outcome.is_success()) {
            self.attempts.push(row);
        }
        self.outcomes.push(outcome.to_outcome_row());
    }
}
