//! Deletes history: by age, in row id ranges, and on request.

use std::ops::RangeInclusive;

use hookrelay_model::{Acknowledgement, EventId};

use super::{
    dead_letters::build_acknowledge_statements,
    fragments::{HISTORY_LOCK, filter::NEEDS_ATTENTION_SQL},
    watermarks::Watermark,
};
use crate::{
    Receipt, StoreError,
    error::ignore_unreadable_data,
    sql::{Sql, format_int_list},
};

const BATCH_SIZE: usize = 2000;
const MAX_BATCH_BYTES: usize = 32 << 20;
const MAX_STEPS_AROUND_DAMAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PruneTarget {
    Payloads,
    /// Events with their payloads, deliveries and attempts.
    Events,
}

/// The result of pruning one batch.
#[derive(Clone, Copy, Debug)]
pub struct PruneResult {
    pub last_row_id: i64,
    pub removed_count: u64,
}

/// Returns a condition on alias `d` for the deliveries of the events from `first_row_id` to
/// `last_row_id`.
fn build_deliveries_condition_sql(first_row_id: i64, last_row_id: i64) -> String {
    let last_delivery_id = EventId::max_delivery_row_id(last_row_id);
    format!(
        "d.id BETWEEN {first_row_id} AND {last_delivery_id} AND d.event_id BETWEEN {first_row_id} AND {last_row_id}"
    )
}

impl super::RetentionQueries<'_> {
    /// Deletes the first batch of `target` within `row_ids`, except for events with a pending or
    /// unacknowledged dead delivery, and those on or next to a damaged page. Returns `None` if the
    /// range is empty.
    pub async fn prune_batch(
        self,
        target: PruneTarget,
        row_ids: RangeInclusive<i64>,
    ) -> Result<Option<PruneResult>, StoreError> {
        if row_ids.is_empty() {
            return Ok(None);
        }
        let prune_full_batch = async {
            match self.find_next_prune_range(target, row_ids.clone(), BATCH_SIZE).await? {
                Some(range) => self.prune_range(target, range).await.map(Some),
                None => Ok(None),
            }
        };
        match prune_full_batch.await {
            Err(StoreError::Damaged(_)) => self.prune_around_damage(target, row_ids).await,
            result => result,
        }
    }

    /// Prunes in batches that double in size until one fails, and skips each event that cannot be
    /// deleted by itself.
    async fn prune_around_damage(
        self,
        target: PruneTarget,
        row_ids: RangeInclusive<i64>,
    ) -> Result<Option<PruneResult>, StoreError> {
        let mut total = PruneResult { last_row_id: row_ids.start() - 1, removed_count: 0 };
        let mut limit = 1;
        for _ in 0..MAX_STEPS_AROUND_DAMAGE {
            let remaining_row_ids = total.last_row_id + 1..=*row_ids.end();
            let range = self.find_next_prune_range(target, remaining_row_ids.clone(), limit).await;
            let (last_row_id, removed_count) = match ignore_unreadable_data(range)? {
                Some(None) => {
                    return Ok(Some(PruneResult { last_row_id: *row_ids.end(), ..total }));
                }
                Some(Some(range @ (_, last_row_id, _))) => {
                    let result = ignore_unreadable_data(self.prune_range(target, range).await)?;
                    (last_row_id, result.map(|result| result.removed_count))
                }
                None if limit == 1 => {
                    (self.find_last_unreadable_id(target, remaining_row_ids).await?, None)
                }
                None => (total.last_row_id, None),
            };
            if removed_count.is_some() || limit == 1 {
                total.last_row_id = last_row_id;
            }
            total.removed_count += removed_count.unwrap_or(0);
            limit = removed_count.map_or(1, |_| BATCH_SIZE.min(limit * 2));
        }
        Ok(Some(total))
    }

    /// Returns the end of the unreadable range at the start of `row_ids`. The damaged page cannot
    /// tell its row ids, so this is an exponential search followed by a binary one.
    async fn find_last_unreadable_id(
        self,
        target: PruneTarget,
        row_ids: RangeInclusive<i64>,
    ) -> Result<i64, StoreError> {
        let (mut unreadable_id, max_row_id) = row_ids.into_inner();
        let (mut readable_id, mut step) = (max_row_id.saturating_add(1), 1_i64);
        while readable_id - unreadable_id > 1 {
            let row_id = unreadable_id + step.min((readable_id - unreadable_id) / 2);
            let range = self.find_next_prune_range(target, row_id..=max_row_id, 1).await;
            match ignore_unreadable_data(range)? {
                Some(_) => readable_id = row_id,
                None => (unreadable_id, step) = (row_id, step.saturating_mul(2)),
            }
        }
        Ok(unreadable_id)
    }

    async fn prune_range(
        self,
        target: PruneTarget,
        (first_row_id, last_row_id, row_count): (i64, i64, usize),
    ) -> Result<PruneResult, StoreError> {
        let deliveries_condition = build_deliveries_condition_sql(first_row_id, last_row_id);
        let retained_query = format!(
            "SELECT d.event_id FROM queue d WHERE {deliveries_condition}
             UNION SELECT d.event_id FROM settled d WHERE {deliveries_condition} AND {NEEDS_ATTENTION_SQL}"
        );
        let count_query =
            Sql::new(format!("SELECT count(*) AS count FROM ({retained_query}) retained"));
        if self.store.query(count_query).await?.take_scalar::<usize>("count")? >= row_count {
            return Ok(PruneResult { last_row_id, removed_count: 0 });
        }

        // `picked` snapshots the retained events, because on PostgreSQL deliveries can settle
        // between statements.
        let build_prunable_sql = |column: &str| {
            format!(
                "{column} BETWEEN {first_row_id} AND {last_row_id}
                 AND {column} NOT IN (SELECT event_id FROM picked)"
            )
        };
        let mut statements = vec![format!("INSERT INTO picked (event_id) {retained_query}")];
        // A chunked body is written before its event, which may be about to commit.
        statements.push(format!(
            "DELETE FROM large_bodies WHERE {} AND EXISTS (SELECT 1 FROM events WHERE id = owner)",
            build_prunable_sql("owner")
        ));
        statements.push(format!("DELETE FROM payloads WHERE {}", build_prunable_sql("event_id")));
        if target == PruneTarget::Events {
            let id_range =
                format!("BETWEEN {first_row_id} AND {}", EventId::max_delivery_row_id(last_row_id));
            let settled_clause =
                format!("FROM settled WHERE id {id_range} AND {}", build_prunable_sql("event_id"));
            let orphan_condition = format!(
                "delivery_id {id_range} AND delivery_id NOT IN (
                     SELECT id FROM queue WHERE id {id_range}
                     UNION ALL SELECT id FROM settled WHERE id {id_range})"
            );
            statements.extend([
                format!(
                    "UPDATE totals SET (delivered, dead, filtered) = (SELECT
                         totals.delivered - count(*) FILTER (WHERE status = 1),
                         totals.dead - count(*) FILTER (WHERE status = 2),
                         totals.filtered - count(*) FILTER (WHERE status = 3) {settled_clause})
                     WHERE node = 0"
                ),
                format!("DELETE {settled_clause}"),
                format!("DELETE FROM attempts WHERE {orphan_condition}"),
                format!("DELETE FROM acknowledgements WHERE {orphan_condition}"),
                format!("DELETE FROM erasures WHERE {}", build_prunable_sql("event_id")),
                format!("DELETE FROM events WHERE {}", build_prunable_sql("id")),
            ]);
        }
        let last_delete_index = statements.len() - 1;
        let mut statements: Vec<_> = statements.into_iter().map(Sql::new).collect();
        statements.extend([
            Sql::new("DELETE FROM picked"),
            Watermark::PayloadsPruned.build_advance_sql(last_row_id),
        ]);
        let row_counts = self.store.execute_transaction(&[HISTORY_LOCK], statements).await?;
        Ok(PruneResult {
            last_row_id,
            removed_count: row_counts.get(last_delete_index).copied().unwrap_or(0),
        })
    }

    /// Returns the first row id, last row id and row count of a batch that fits in one short
    /// transaction.
    async fn find_next_prune_range(
        self,
        target: PruneTarget,
        row_ids: RangeInclusive<i64>,
        mut limit: usize,
    ) -> Result<Option<(i64, i64, usize)>, StoreError> {
        let stored_size_sql = format!(
            "coalesce({}, length(packed))",
            super::chunked_bodies::build_body_length_sql("event_id")
        );
        let (table, id_column, size_expression) = match target {
            PruneTarget::Payloads => ("payloads", "event_id", &*stored_size_sql),
            PruneTarget::Events => ("events", "id", "size"),
        };
        let sql = Sql::new(format!(
            "SELECT min(id) AS first_id, max(id) AS last_id, count(*) AS count,
                 CAST(sum(size) AS BIGINT) AS total_size
             FROM (SELECT {id_column} AS id, {size_expression} AS size FROM {table}
                   WHERE {id_column} BETWEEN ? AND ? ORDER BY {id_column} LIMIT ?) oldest"
        ));
        let sql = sql.bind(*row_ids.start()).bind(*row_ids.end());
        loop {
            let mut rows = self.store.query(sql.clone().bind(limit)).await?;
            let row_count: usize = rows.take_scalar("count")?;
            if row_count == 0 {
                return Ok(None);
            }
            if row_count == 1 || rows.take_scalar::<usize>("total_size")? <= MAX_BATCH_BYTES {
                return Ok(Some((
                    rows.take_scalar("first_id")?,
                    rows.take_scalar("last_id")?,
                    row_count,
                )));
            }
            limit = row_count / 2;
        }
    }

    /// Returns whether the missing payload of `event_id` was pruned or erased.
    pub async fn was_payload_removed(self, event_id: EventId) -> Result<bool, StoreError> {
        let sql = format!(
            "SELECT 1 WHERE ? <= {} OR EXISTS (SELECT 1 FROM erasures WHERE event_id = ?)",
            Watermark::PayloadsPruned.build_value_sql()
        );
        Ok(!self
            .store
            .query(Sql::new(sql).bind(event_id.row_id).bind(event_id.row_id))
            .await?
            .is_empty())
    }

    /// Returns how many of `event_row_ids` are not yet erased, and how many of those have a pending
    /// delivery.
    pub async fn count_erasable_events(
        self,
        event_row_ids: &[i64],
    ) -> Result<(usize, usize), StoreError> {
        let (from_clause, deliveries_condition) = build_erasable_clauses(event_row_ids);
        let pending_clause = format!(
            "{from_clause} AND id IN (SELECT d.event_id FROM queue d WHERE {deliveries_condition})"
        );
        let count_rows = async |clause: &str| {
            let sql = Sql::new(format!("SELECT count(*) AS count {clause}"));
            self.store.query(sql).await?.take_scalar("count")
        };
        Ok((count_rows(&from_clause).await?, count_rows(&pending_clause).await?))
    }

    /// Deletes the payloads, and all text derived from them, of those of `event_row_ids` that have
    /// no pending delivery. Applies `acknowledgement` to their dead deliveries. Call
    /// [`crate::Store::purge_erased_data`] afterwards.
    pub async fn erase_events(
        self,
        event_row_ids: &[i64],
        acknowledgement: &Acknowledgement,
        receipt: &Receipt,
    ) -> Result<u64, StoreError> {
        let (from_clause, deliveries_condition) = build_erasable_clauses(event_row_ids);
        let in_batch_sql = "IN (SELECT event_id FROM picked)";
        let settled_condition = format!("{deliveries_condition} AND d.event_id {in_batch_sql}");
        let response_owners_query = format!(
            "SELECT coalesce(d.folded_into, d.id) FROM settled d WHERE {settled_condition}"
        );
        let mut statements = [
            format!(
                "INSERT INTO picked (event_id) SELECT id {from_clause}
                 AND id NOT IN (SELECT d.event_id FROM queue d WHERE {deliveries_condition})"
            ),
            "INSERT INTO erasures (event_id) SELECT event_id FROM picked".into(),
            format!("DELETE FROM payloads WHERE event_id {in_batch_sql}"),
            format!("DELETE FROM large_bodies WHERE owner {in_batch_sql}"),
            format!("UPDATE events SET title = '', url = NULL WHERE id {in_batch_sql}"),
            // A receiver's response or a rule's error message may quote the payload.
            format!("UPDATE attempts SET reply = NULL WHERE delivery_id IN ({response_owners_query})"),
            format!("UPDATE settled SET reply = NULL WHERE id IN ({response_owners_query})"),
            format!(
                "UPDATE settled SET detail = NULL WHERE id IN (SELECT d.id FROM settled d
                 WHERE {settled_condition} AND d.reason IN ('template-failed', 'expression-failed'))"
            ),
        ]
        .map(Sql::new)
        .to_vec();
        statements.extend(build_acknowledge_statements(&settled_condition, acknowledgement));
        statements.push(receipt.build_upsert_sql("SELECT count(*) FROM picked"));
        statements.push(Sql::new("DELETE FROM picked"));
        Ok(self
            .store
            .execute_with_secure_delete(&[HISTORY_LOCK], statements)
            .await?
            .pop()
            .unwrap_or(0))
    }
}

/// Returns `FROM … WHERE …` for the unerased events in `event_row_ids`, and a condition on alias
/// `d` that covers all their deliveries.
fn build_erasable_clauses(event_row_ids: &[i64]) -> (String, String) {
    let row_ids_sql = format_int_list(event_row_ids.iter().copied());
    let from_clause = format!(
        "FROM events WHERE id IN {row_ids_sql}
         AND NOT EXISTS (SELECT 1 FROM erasures WHERE event_id = events.id)"
    );
    let [first_row_id, last_row_id] = [event_row_ids.iter().min(), event_row_ids.iter().max()]
        .map(|row_id| *row_id.unwrap_or(&0));
    (from_clause, build_deliveries_condition_sql(first_row_id, last_row_id))
}
