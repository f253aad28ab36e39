//! Delivery state changes made on request: requeue, abandon and digest grouping.

use hookrelay_model::{QueueId, Reason, ShardId, Status, Time};

use super::fragments::{
    ATTEMPT_COLUMNS_SQL, HISTORY_LOCK, SUCCESSFUL_ATTEMPT_COLUMNS_SQL, UNFILTERED_REASONS,
    held_queues::{ORIGINAL_QUEUE_ID_SQL, build_requeue_queue_id_sql},
};
use crate::{
    CiphertextLocation, DeliveryFlags, Receipt, StoreError,
    sql::{Sql, build_in_subquery_sql, format_int_list},
};

/// The columns that keep their value when a delivery moves between `queue` and `settled`.
const SHARED_COLUMNS_SQL: &str = "id, event_id, sink_id, order_key, position, attempts, detail";

/// Selects the deliveries that join a digest leader.
#[derive(Clone, Copy, Debug)]
pub enum DigestScope {
    /// The deliveries in the leader's digest window.
    Window,
    /// Like `Window`, but if that window ended before `stale_before`, includes all windows that
    /// ended by `now`.
    WindowOrOverdue { stale_before: Time, now: Time },
    /// Up to this many deliveries with the leader's order key, stopping at the first one that is
    /// not eligible for a digest.
    CatchUp(usize),
    /// Up to this many later eligible deliveries that have no order key.
    Unordered(usize),
}

impl super::TransitionsQueries<'_> {
    /// Requeues those of `deliveries` that still have `status`, at their original position within
    /// their order key, and returns the count. Unless `is_forced`, one that is superseded becomes
    /// dead again instead of being sent.
    pub async fn requeue_deliveries(
        self,
        deliveries: &[(i64, QueueId)],
        status: Status,
        is_forced: bool,
        receipt: &Receipt,
    ) -> Result<u64, StoreError> {
        let (row_ids_sql, totals_column) = (format_row_ids(deliveries), <&str>::from(status));
        let from_clause = format!(
            "FROM settled WHERE id IN {row_ids_sql} AND status + 0 = {}
             AND EXISTS (SELECT 1 FROM payloads WHERE event_id = settled.event_id)",
            status as i64
        );
        let count_query = format!("SELECT count(*) {from_clause}");
        let mut statements = vec![receipt.build_upsert_sql(&count_query)];
        statements.extend(
            [
                format!(
                    "UPDATE totals SET pending = pending + ({count_query}),
                         {totals_column} = {totals_column} - ({count_query}) WHERE node = 0"
                ),
                // A digest with earlier and later members would overtake the delivery.
                build_ungroup_digests_sql(&format!(
                    "(SELECT (SELECT nullif(folded_into, id) FROM queue
                              WHERE lane = k.lane AND order_key = k.order_key AND position > k.position
                              ORDER BY position LIMIT 1)
                      FROM (SELECT {ORIGINAL_QUEUE_ID_SQL} AS lane, order_key, position
                            {from_clause} AND order_key IS NOT NULL) k)"
                )),
                build_block_order_key_heads_sql(&from_clause),
                format!(
                    "INSERT INTO queue ({SHARED_COLUMNS_SQL}, lane, flags, generation, due_at,
                         spent_attempts, spent_ms, digest_of, died_of)
                     SELECT {SHARED_COLUMNS_SQL}, {}, (flags & ~{}) | {}, generation + 1,
                         CASE WHEN order_key IS NULL THEN {first_due_time_sql} END, 0, 0,
                         (SELECT source_id FROM events WHERE id = event_id AND flags & {} != 0),
                         reason
                     {from_clause}",
                    build_requeue_queue_id_sql(),
                    DeliveryFlags::ACKNOWLEDGED | DeliveryFlags::FORCED,
                    i64::from(is_forced) * DeliveryFlags::FORCED,
                    DeliveryFlags::DIGEST,
                    first_due_time_sql = build_first_due_time_sql()
                ),
                build_unblock_order_key_heads_sql(&from_clause),
                format!(
                    "INSERT INTO attempts ({ATTEMPT_COLUMNS_SQL})
                     SELECT {SUCCESSFUL_ATTEMPT_COLUMNS_SQL} {from_clause}
                     AND started_at IS NOT NULL ON CONFLICT DO NOTHING"
                ),
                format!(
                    "DELETE FROM acknowledgements WHERE delivery_id IN (SELECT id {from_clause})"
                ),
                format!("DELETE {from_clause}"),
            ]
            .map(Sql::new),
        );
        self.execute_for_deliveries(deliveries, statements).await
    }

    /// Marks those of `deliveries` that are still pending as dead, and returns the count.
    pub async fn abandon_deliveries(
        self,
        deliveries: &[(i64, QueueId)],
        reason: Reason,
        now: Time,
        receipt: Option<&Receipt>,
    ) -> Result<u64, StoreError> {
        let row_ids_sql = format_row_ids(deliveries);
        let from_clause = format!("FROM queue WHERE id IN {row_ids_sql}");
        let count_query = format!("SELECT count(*) {from_clause}");
        let mut statements: Vec<_> =
            receipt.iter().map(|receipt| receipt.build_upsert_sql(&count_query)).collect();
        let insert_settled = format!(
            "INSERT INTO settled ({SHARED_COLUMNS_SQL}, lane, flags, generation, status, settled_at, reason)
             SELECT {SHARED_COLUMNS_SQL}, {ORIGINAL_QUEUE_ID_SQL}, flags & ~{}, generation, 2, ?, ?
             {from_clause}", DeliveryFlags::ACKNOWLEDGED
        );
        let delete_index = statements.len() + 3;
        statements.extend([
            Sql::new(format!(
                "UPDATE totals SET pending = pending - ({count_query}), dead = dead + ({count_query})
                 WHERE node = 0"
            )),
            Sql::new(build_ungroup_digests_sql(&row_ids_sql)),
            Sql::new(insert_settled).bind(now).bind(<&str>::from(reason)),
            Sql::new(format!("DELETE {from_clause}")),
            Sql::new(build_unblock_order_key_heads_sql(&format!("FROM settled WHERE id IN {row_ids_sql}"))),
        ]);
        let row_counts =
            self.store.execute_transaction(&list_lock_ids(deliveries), statements).await?;
        Ok(row_counts.get(delete_index).copied().unwrap_or(0))
    }

    /// Replaces the signing secret of these `/ingest` deliveries, and returns the updated count.
    /// `encrypt_secret` is called once per delivery.
    pub async fn replace_ingest_secret(
        self,
        deliveries: &[(i64, QueueId)],
        encrypt_secret: impl Fn(&CiphertextLocation) -> Option<Vec<u8>>,
    ) -> Result<u64, StoreError> {
        const ROWS_PER_STATEMENT: usize = 200;
        let mut statements = Vec::new();
        // An `/ingest` event has one delivery, with the same row id.
        for batch in deliveries.chunks(ROWS_PER_STATEMENT) {
            let mut sql = Sql::new("UPDATE events SET sealed_secret = CASE id");
            for (row_id, _) in batch {
                let ciphertext = encrypt_secret(&CiphertextLocation::for_ingest_secret(*row_id))
                    .ok_or(StoreError::Corrupt("a signing secret failed to encrypt"))?;
                sql = sql.push(" WHEN ? THEN ?").bind(*row_id).bind(ciphertext.as_slice());
            }
            let row_ids_sql = format_row_ids(batch);
            statements.push(sql.push(&format!(" END WHERE id IN {row_ids_sql} AND sent_by != ''")));
        }
        let lock_ids = list_lock_ids(deliveries);
        Ok(self.store.execute_transaction(&lock_ids, statements).await?.into_iter().sum())
    }

    /// Groups the deliveries in `scope`, including the leader, under `leader_row_id`. Membership is
    /// stored before sending, so that a retry sends the same message. An existing digest is not
    /// changed.
    pub async fn create_digest(
        self,
        queue_id: QueueId,
        leader_row_id: i64,
        scope: DigestScope,
    ) -> Result<(), StoreError> {
        // The leader may have joined a digest or been held since its queue read it.
        let build_leader_column_sql = |column: &str| {
            format!(
                "(SELECT {column} FROM queue
                  WHERE id = {leader_row_id} AND folded_into IS NULL AND lane + 0 >= 0)"
            )
        };
        let raw_queue_id = queue_id.0;
        // Excludes deliveries that have not passed their filters, which may not be intended for
        // this sink.
        let eligibility_condition = format!(
            "folded_into IS NULL AND flags & {} = 0
             AND coalesce(died_of, '') NOT IN ('{}')",
            DeliveryFlags::CRITICAL
                | DeliveryFlags::DIGEST
                | DeliveryFlags::NO_DIGEST
                | DeliveryFlags::SUPERSEDED,
            UNFILTERED_REASONS.map(<&str>::from).join("', '")
        );
        // `coalesce` forces the digest index, which avoids scanning the rest of the queue's
        // backlog.
        let build_window_members_sql = |max_due_at_sql: &str| {
            format!(
                "SELECT id FROM queue WHERE lane = {raw_queue_id} AND coalesce(due_at <= {}, false)
                     AND digest_of = {} AND folded_into IS NULL",
                build_leader_column_sql(max_due_at_sql),
                build_leader_column_sql("digest_of")
            )
        };
        let members_query = match scope {
            DigestScope::Window => build_window_members_sql("due_at"),
            DigestScope::WindowOrOverdue { stale_before: Time(stale_before), now: Time(now) } => {
                build_window_members_sql(&format!(
                    "CASE WHEN due_at < {stale_before} THEN {now} ELSE due_at END"
                ))
            }
            DigestScope::CatchUp(limit) => format!(
                "SELECT id FROM (
                     SELECT id, max(is_ineligible) OVER (ORDER BY position) AS is_blocked FROM (
                         SELECT id, position,
                             CASE WHEN {eligibility_condition} THEN 0 ELSE 1 END AS is_ineligible
                         FROM queue WHERE lane = {raw_queue_id} AND order_key = {} AND position >= {}
                         ORDER BY position LIMIT {limit}
                     ) backlog
                 ) marked WHERE is_blocked = 0",
                build_leader_column_sql("order_key"),
                build_leader_column_sql("position")
            ),
            // The leader is selected separately, because it may be a retry with a later due time.
            DigestScope::Unordered(limit) => format!(
                "SELECT id FROM queue WHERE id = {leader_id_sql} UNION ALL SELECT id FROM (
                     SELECT id FROM queue WHERE lane = {raw_queue_id} AND due_at <= 1
                         AND id > {leader_id_sql} AND order_key IS NULL AND {eligibility_condition}
                     ORDER BY id LIMIT {}
                 ) members",
                limit.saturating_sub(1),
                leader_id_sql = build_leader_column_sql("id")
            ),
        };
        let sql = format!(
            "UPDATE queue SET folded_into = {leader_row_id},
                 due_at = CASE WHEN id = {leader_row_id} THEN due_at END WHERE id {}",
            build_in_subquery_sql(&members_query)
        );
        self.execute_for_deliveries(&[(leader_row_id, queue_id)], vec![Sql::new(sql)])
            .await
            .map(drop)
    }

    /// Ungroups the digest of `leader_row_id`, so that its members are due individually. The
    /// deliveries of `excluded_event_row_ids` join no other digest.
    pub async fn dissolve_digest(
        self,
        queue_id: QueueId,
        leader_row_id: i64,
        excluded_event_row_ids: &[i64],
    ) -> Result<(), StoreError> {
        let exclude_members = format!(
            "UPDATE queue SET digest_of = NULL, flags = flags | {}
             WHERE folded_into = {leader_row_id} AND event_id IN {}",
            DeliveryFlags::NO_DIGEST,
            format_int_list(excluded_event_row_ids.iter().copied())
        );
        let statements = vec![
            Sql::new(exclude_members),
            Sql::new(build_ungroup_digests_sql(&format_int_list([leader_row_id]))),
            Sql::new(build_unblock_order_key_heads_sql(&format!(
                "FROM queue WHERE id = {leader_row_id}"
            ))),
        ];
        self.execute_for_deliveries(&[(leader_row_id, queue_id)], statements).await.map(drop)
    }

    /// Runs `statements` with the shards of `deliveries` locked. Returns the row count of the last
    /// statement.
    pub(super) async fn execute_for_deliveries(
        self,
        deliveries: &[(i64, QueueId)],
        statements: Vec<Sql>,
    ) -> Result<u64, StoreError> {
        Ok(self
            .store
            .execute_transaction(&list_lock_ids(deliveries), statements)
            .await?
            .pop()
            .unwrap_or(0))
    }
}

/// Returns the SQL equivalent of [`DeliveryFlags::get_first_due_time`].
pub(super) fn build_first_due_time_sql() -> String {
    format!("CASE WHEN flags & {} = 0 THEN 0 ELSE -1 END", DeliveryFlags::URGENT)
}

pub(super) fn format_row_ids(deliveries: &[(i64, QueueId)]) -> String {
    format_int_list(deliveries.iter().map(|(row_id, _)| *row_id))
}

/// Returns a statement that removes all members from the digests led by `leader_row_ids_sql`. They
/// are sent individually, or held if their source is paused.
pub(super) fn build_ungroup_digests_sql(leader_row_ids_sql: &str) -> String {
    format!(
        "UPDATE queue SET folded_into = NULL, lane = {},
             due_at = CASE WHEN order_key IS NULL THEN 0 END
         WHERE folded_into IN {leader_row_ids_sql}",
        build_requeue_queue_id_sql()
    )
}

fn list_lock_ids(deliveries: &[(i64, QueueId)]) -> Vec<ShardId> {
    deliveries.iter().map(|(_, queue_id)| queue_id.shard_id()).chain([HISTORY_LOCK]).collect()
}

/// Returns `IN (…)` for the head of each order key in `from_clause`: its first pending delivery.
fn build_order_key_heads_sql(from_clause: &str) -> String {
    build_in_subquery_sql(&format!(
        "SELECT (SELECT id FROM queue WHERE lane = k.lane AND order_key = k.order_key
                 ORDER BY position LIMIT 1)
         FROM (SELECT DISTINCT {ORIGINAL_QUEUE_ID_SQL} AS lane, order_key
               {from_clause} AND order_key IS NOT NULL) k"
    ))
}

/// Returns a statement that blocks the first pending delivery of each order key in `from_clause`.
pub(super) fn build_block_order_key_heads_sql(from_clause: &str) -> String {
    format!("UPDATE queue SET due_at = NULL WHERE id {}", build_order_key_heads_sql(from_clause))
}

/// Returns a statement that makes the first pending delivery of each order key in `from_clause`
/// due.
pub(super) fn build_unblock_order_key_heads_sql(from_clause: &str) -> String {
    format!(
        "UPDATE queue SET due_at = CASE WHEN tried_at IS NULL THEN 0 ELSE 1 END
         WHERE due_at IS NULL AND id {}",
        build_order_key_heads_sql(from_clause)
    )
}
