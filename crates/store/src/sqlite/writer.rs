//! The write connection and the batch commit.

use std::sync::LazyLock;

use hookrelay_model::{CLOCK_STEP_THRESHOLD, EventId, QueueId, Status, Time};
use rusqlite::{
    CachedStatement, Connection, OptionalExtension, Result, Row, TransactionBehavior::Immediate,
    params, params_from_iter,
};

use super::dedupe_index::{DedupeIndex, Entry, Hash};
use crate::{
    CommitBatch, CommitResult, DedupeKey, DedupeKind, DeliveryOutcome, DeliveryTransition,
    InsertResult, NewEvent, RoutingDecision,
    rows::{
        AttemptRow, DeliveryRow, EventRow, MAX_STORED_ATTEMPTS, NamedRow, PayloadRow, QueueColumns,
        QueueRow, SettledRow, get_held_queue_id,
    },
    sql::{Sql, Value, repeat_placeholder},
};

static INSERT_EVENT_SQL: LazyLock<String> =
    LazyLock::new(|| build_insert_sql::<EventRow>("FAIL", "events"));
static INSERT_PAYLOAD_SQL: LazyLock<String> =
    LazyLock::new(|| build_insert_sql::<PayloadRow>("FAIL", "payloads"));
static INSERT_QUEUE_SQL: LazyLock<String> =
    LazyLock::new(|| build_insert_sql::<QueueRow>("FAIL", "queue"));
static INSERT_SETTLED_SQL: LazyLock<String> =
    LazyLock::new(|| build_insert_sql::<SettledRow>("FAIL", "settled"));
static INSERT_ATTEMPT_SQL: LazyLock<String> =
    LazyLock::new(|| build_insert_sql::<AttemptRow>("IGNORE", "attempts"));

fn build_insert_sql<'a, R: NamedRow<'a>>(conflict_resolution: &str, table: &str) -> String {
    let columns = R::list_columns();
    let (placeholders, columns) = (repeat_placeholder("?", columns.len()), columns.join(", "));
    format!("INSERT OR {conflict_resolution} INTO {table} ({columns}) VALUES ({placeholders})")
}

fn insert_row<'a>(statement: &mut CachedStatement<'_>, row: impl NamedRow<'a>) -> Result<()> {
    statement.execute(params_from_iter(row.into_values().as_ref())).map(drop)
}

/// An index entry has no field for a content hash, so a `LatestContent` key has a second entry,
/// under the returned hash. The key matches if both entries have the same event.
fn compute_content_entry_hash(key: &DedupeKey) -> Option<Hash> {
    let DedupeKind::LatestContent(content_hash) = key.kind else { return None };
    Some(std::array::from_fn(|index| key.hash[index] ^ content_hash[index]))
}

/// Reads a delivery's `queue` row. Column names are resolved once per batch, because SQLite's
/// lookup by name costs more than reading the value.
struct QueueReader<'a> {
    statement: CachedStatement<'a>,
    column_indexes: [usize; 7],
}

impl<'a> QueueReader<'a> {
    fn prepare(connection: &'a Connection) -> Result<Self> {
        let statement = connection.prepare_cached(
            "SELECT event_id, sink_id, lane, order_key, position, flags, folded_into
             FROM queue WHERE id = ? AND generation = ?",
        )?;
        let columns =
            ["event_id", "sink_id", "lane", "order_key", "position", "flags", "folded_into"];
        let mut column_indexes = [0; 7];
        for (index, column) in column_indexes.iter_mut().zip(columns) {
            *index = statement.column_index(column)?;
        }
        Ok(Self { statement, column_indexes })
    }

    fn read_row(&mut self, row_id: i64, generation: u32) -> Result<Option<QueueColumns>> {
        let [event_id, sink_id, lane, order_key, position, flags, folded_into] =
            self.column_indexes;
        let decode_row = |row: &Row| {
            Ok(QueueColumns {
                event_id: row.get(event_id)?,
                sink_id: row.get(sink_id)?,
                lane: row.get(lane)?,
                order_key: row.get(order_key)?,
                position: row.get(position)?,
                flags: row.get(flags)?,
                folded_into: row.get(folded_into)?,
            })
        };
        self.statement.query_row(params![row_id, generation], decode_row).optional()
    }
}

pub struct Writer {
    pub(super) connection: Connection,
    dedupe_index: DedupeIndex,
}

impl Writer {
    pub fn new(connection: Connection) -> Result<Self> {
        Ok(Self { dedupe_index: DedupeIndex::load(&connection)?, connection })
    }

    pub fn commit(&mut self, batch: &CommitBatch) -> Result<CommitResult> {
        self.dedupe_index.flush_if_full(&mut self.connection)?;
        let result = self.connection.transaction_with_behavior(Immediate).and_then(|transaction| {
            let commit_result =
                BatchTransaction::new(&transaction, &mut self.dedupe_index)?.write_batch(batch)?;
            transaction.commit().map(|()| commit_result)
        });
        self.dedupe_index.end_transaction(result.is_ok());
        result
    }

    pub fn execute_transaction(&mut self, statements: &[Sql]) -> Result<Vec<u64>> {
        let transaction = self.connection.transaction_with_behavior(Immediate)?;
        let execute = |sql: &Sql| transaction.execute(&sql.text, params_from_iter(&sql.values));
        let row_counts =
            statements.iter().map(|sql| Ok(execute(sql)? as u64)).collect::<Result<_>>()?;
        transaction.commit()?;
        Ok(row_counts)
    }

    pub fn find_dedupe_keys(&self, hashes: &[Hash], now: Time) -> Result<Vec<Option<EventId>>> {
        hashes
            .iter()
            .map(|hash| self.dedupe_index.find_event_id(&self.connection, hash, now))
            .collect()
    }

    pub fn expire_dedupe_keys(&mut self, now: Time) -> Result<()> {
        self.dedupe_index.delete_expired_run(&mut self.connection, now)
    }
}

/// The transaction for one batch. Hot-path statements are prepared once.
///
/// `OR FAIL` avoids a statement journal; any error rolls back the whole transaction. `INSERT …
/// SELECT` always uses a statement journal, which copies every page that it changes.
struct BatchTransaction<'a> {
    connection: &'a Connection,
    dedupe_index: &'a mut DedupeIndex,
    insert_event: CachedStatement<'a>,
    insert_payload: CachedStatement<'a>,
    insert_pending: CachedStatement<'a>,
    queue_reader: QueueReader<'a>,
    insert_settled: CachedStatement<'a>,
    delete_pending: CachedStatement<'a>,
    paused_source_ids: Vec<i64>,
    /// Indexed by `Status`.
    total_deltas: [i64; 4],
    result: CommitResult,
}

impl<'a> BatchTransaction<'a> {
    fn new(connection: &'a Connection, dedupe_index: &'a mut DedupeIndex) -> Result<Self> {
        Ok(Self {
            connection,
            dedupe_index,
            insert_event: connection.prepare_cached(&INSERT_EVENT_SQL)?,
            insert_payload: connection.prepare_cached(&INSERT_PAYLOAD_SQL)?,
            insert_pending: connection.prepare_cached(&INSERT_QUEUE_SQL)?,
            queue_reader: QueueReader::prepare(connection)?,
            insert_settled: connection.prepare_cached(&INSERT_SETTLED_SQL)?,
            delete_pending: connection.prepare_cached("DELETE FROM queue WHERE id = ?")?,
            paused_source_ids: (connection
                .prepare_cached("SELECT source_id FROM source_pauses")?)
            .query_map([], |row| row.get("source_id"))?
            .collect::<Result<_>>()?,
            total_deltas: [0; 4],
            result: CommitResult::default(),
        })
    }

    fn write_batch(mut self, batch: &CommitBatch) -> Result<CommitResult> {
        // Outcomes first, so that new events in this batch are not blocked by an order key that an
        // outcome releases.
        for outcome in &batch.outcomes {
            self.write_outcome(outcome)?;
        }
        for event in &batch.events {
            let insert_result = self.write_event(event)?;
            self.result.events.push(insert_result);
        }
        self.dedupe_index.write_staged_entries(self.connection)?;
        let update_totals = "
            UPDATE totals SET pending = pending + ?, delivered = delivered + ?, dead = dead + ?,
                filtered = filtered + ?";
        self.connection.prepare_cached(update_totals)?.execute(self.total_deltas)?;
        self.result.blocked_row_ids.sort_unstable();
        Ok(self.result)
    }

    fn write_event(&mut self, event: &NewEvent) -> Result<InsertResult> {
        let original_id = self.find_original_event_id(event)?;
        if let Some(original_id) = original_id.filter(|_| !event.is_stored_if_duplicate()) {
            return Ok(InsertResult::DuplicateOf(original_id));
        }
        if let (Some(key), None) = (&event.dedupe_key, original_id) {
            let entry = Entry { event_id: event.record.id, expires_at: key.expires_at };
            for hash in [Some(key.hash), compute_content_entry_hash(key)].into_iter().flatten() {
                self.dedupe_index.stage_entry(hash, entry);
            }
        }
        insert_row(&mut self.insert_event, event.to_event_row())?;
        insert_row(&mut self.insert_payload, event.to_payload_row())?;
        let source_id = event.record.source_id;
        let is_paused = self.paused_source_ids.contains(&source_id.0);
        for (index, delivery) in event.deliveries.iter().enumerate() {
            let row_id = event.record.id.delivery_id(index).row_id;
            let queue_id = if is_paused {
                get_held_queue_id(source_id, delivery.queue_id.sink_id())
            } else {
                delivery.queue_id.0
            };
            let last_position = match (delivery.order_key, &delivery.decision) {
                (Some(order_key), RoutingDecision::Send) => {
                    self.get_last_position(queue_id, order_key)?
                }
                _ => None,
            };
            let is_blocked = last_position.is_some() || is_paused && delivery.order_key.is_some();
            let delivery_row = match original_id {
                Some(_) => event.to_duplicate_delivery_row(index),
                None => event.to_delivery_row(index, is_blocked),
            };
            match delivery_row {
                DeliveryRow::Queue(mut row) => {
                    row.lane = queue_id.into();
                    if let Some(last_position) = last_position {
                        // Ids are generated before the commit, so a larger id may be stored first.
                        row.position = row_id.max(last_position + 1).into();
                    }
                    self.result.blocked_row_ids.extend((is_blocked || is_paused).then_some(row_id));
                    insert_row(&mut self.insert_pending, row)?;
                    self.total_deltas[Status::Pending as usize] += 1;
                }
                DeliveryRow::Settled(status, row) => {
                    insert_row(&mut self.insert_settled, row)?;
                    self.total_deltas[status as usize] += 1;
                }
            }
        }
        Ok(original_id.map_or(InsertResult::New, InsertResult::DuplicateOf))
    }

    fn find_original_event_id(&self, event: &NewEvent) -> Result<Option<EventId>> {
        let Some(key) = &event.dedupe_key else { return Ok(None) };
        let find_event_id = |hash: &Hash| {
            self.dedupe_index.find_event_id(self.connection, hash, event.record.received_at)
        };
        let latest_id = find_event_id(&key.hash)?;
        match &compute_content_entry_hash(key) {
            Some(hash) if latest_id.is_some() && find_event_id(hash)? != latest_id => Ok(None),
            // After a backward step of the clock, the entry's age is unknown.
            Some(_) => Ok(latest_id.filter(|id| {
                EventId::time_from_row_id(id.row_id)
                    <= event.record.received_at + CLOCK_STEP_THRESHOLD
            })),
            _ => Ok(latest_id),
        }
    }

    fn get_last_position(&self, queue_id: i64, order_key: i64) -> Result<Option<i64>> {
        let sql = "SELECT max(position) AS position FROM queue WHERE lane = ? AND order_key = ?";
        self.connection
            .prepare_cached(sql)?
            .query_row([queue_id, order_key], |row| row.get("position"))
    }

    fn write_outcome(&mut self, outcome: &DeliveryOutcome) -> Result<()> {
        let (row_id, generation) = (outcome.delivery_row_id, outcome.generation);
        if !outcome.is_success() {
            self.add_attempt(outcome)?;
        }
        if let Some(last_expired_number) = outcome.attempt_count.checked_sub(MAX_STORED_ATTEMPTS) {
            let delete_old_attempts = "DELETE FROM attempts WHERE delivery_id = ? AND number <= ?";
            self.connection
                .prepare_cached(delete_old_attempts)?
                .execute(params![row_id, last_expired_number])?;
        }
        let DeliveryTransition::Retry { due_at, retry_usage } = outcome.transition else {
            return self.settle_delivery(outcome);
        };
        // A concurrent replay may have put an earlier delivery with the same order key ahead of
        // this one.
        let update_retry = "
            UPDATE queue SET attempts = ?3, tried_at = ?4, spent_attempts = ?5, spent_ms = ?6,
                detail = ?7, due_at = iif(due_at IS NULL, NULL, ?8)
            WHERE id = ?1 AND generation = ?2 AND attempts <= ?3";
        self.connection.prepare_cached(update_retry)?.execute(params![
            row_id,
            generation,
            outcome.attempt_count,
            outcome.finished_at.0,
            retry_usage.attempt_count,
            retry_usage.elapsed.as_millis() as i64,
            Value::from(outcome.error.as_deref()),
            due_at.0,
        ])?;
        Ok(())
    }

    fn add_attempt(&self, outcome: &DeliveryOutcome) -> Result<()> {
        if let Some(row) = outcome.to_attempt_row() {
            insert_row(&mut self.connection.prepare_cached(&INSERT_ATTEMPT_SQL)?, row)?;
        }
        Ok(())
    }

    fn settle_delivery(&mut self, outcome: &DeliveryOutcome) -> Result<()> {
        let row_id = outcome.delivery_row_id;
        let (status, _) = outcome.transition.to_status_and_reason();
        let queue_columns = self.queue_reader.read_row(row_id, outcome.generation)?;
        if let (Some(order_key), Status::Delivered) = (outcome.order_key, status) {
            let mut position = queue_columns.as_ref().and_then(|columns| columns.position);
            if outcome.is_digest_leader {
                let sql = "SELECT max(position) FROM queue WHERE folded_into = ?";
                position =
                    position.max(self.connection.query_row(sql, [row_id], |row| row.get(0))?);
            }
            self.mark_superseded(outcome.queue_id, order_key, position.unwrap_or(row_id))?;
        }
        let Some(queue_columns) = queue_columns else {
            self.add_attempt(outcome)?;
            return self.mark_cancelled_as_delivered(outcome);
        };
        insert_row(&mut self.insert_settled, outcome.to_settled_row(queue_columns))?;
        let mut moved_count = self.delete_pending.execute([row_id])?;
        if outcome.is_digest_leader {
            let settle_members = "
                INSERT INTO settled (id, event_id, sink_id, lane, order_key, position, flags,
                    attempts, generation, folded_into, status, settled_at, reason, detail)
                SELECT q.id, q.event_id, q.sink_id, q.lane, q.order_key, q.position, q.flags,
                    s.attempts, q.generation, s.id, s.status, s.settled_at, s.reason, s.detail
                FROM settled s JOIN queue q ON q.folded_into = s.id WHERE s.id = ?";
            self.connection.prepare_cached(settle_members)?.execute([row_id])?;
            moved_count +=
                self.connection.execute("DELETE FROM queue WHERE folded_into = ?", [row_id])?;
        }
        self.total_deltas[Status::Pending as usize] -= moved_count as i64;
        self.total_deltas[status as usize] += moved_count as i64;

        let unblock_next_sql = "
            UPDATE queue SET due_at = (tried_at IS NOT NULL)
            WHERE due_at IS NULL AND id = (
                SELECT id FROM queue WHERE lane = ? AND order_key = ? ORDER BY position LIMIT 1)";
        if let Some(order_key) = outcome.order_key
            && self
                .connection
                .prepare_cached(unblock_next_sql)?
                .execute([outcome.queue_id.0, order_key])?
                > 0
        {
            self.result.unblocked_queue_ids.push(outcome.queue_id);
        }
        Ok(())
    }

    /// Marks the undelivered deliveries before `position`, so that a replay does not send them out
    /// of order. The mark outlives the pruning of the delivery at `position`.
    fn mark_superseded(&self, queue_id: QueueId, order_key: i64, position: i64) -> Result<()> {
        let update_settled = "
            UPDATE OR FAIL settled SET flags = flags | 8192
            WHERE sink_id = ? AND order_key = ? AND position < ?
                AND status > 1 AND flags & 8192 = 0";
        // These were replayed while the attempt was in flight.
        let update_replayed = "
            UPDATE OR FAIL queue SET flags = flags | 8192
            WHERE lane = ? AND order_key = ? AND position < ? AND generation > 0";
        for (sql, id) in [(update_settled, queue_id.sink_id().0), (update_replayed, queue_id.0)] {
            self.connection.prepare_cached(sql)?.execute([id, order_key, position])?;
        }
        Ok(())
    }

    /// An attempt that was in flight when its delivery was cancelled may still have succeeded.
    fn mark_cancelled_as_delivered(&mut self, outcome: &DeliveryOutcome) -> Result<()> {
        if outcome.transition == DeliveryTransition::Delivered {
            let update = "UPDATE settled SET status = 1, reason = NULL, detail = NULL, attempts = ?
                          WHERE id = ? AND generation = ? AND status = 2";
            let row = params![outcome.attempt_count, outcome.delivery_row_id, outcome.generation];
            let updated_count = self.connection.prepare_cached(update)?.execute(row)? as i64;
            self.total_deltas[Status::Dead as usize] -= updated_count;
            self.total_deltas[Status::Delivered as usize] += updated_count;
        }
        Ok(())
    }
}
