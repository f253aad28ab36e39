//! Replaces the order keys of deliveries after a route's `order_by` has changed.

use std::{
    collections::{HashMap, HashSet},
    ops::RangeInclusive,
};

use hookrelay_model::{QueueId, SinkId, SourceId, Status};

use super::{
    fragments::{
        HISTORY_LOCK,
        events::{build_event_columns_sql, read_event},
        held_queues::list_held_queues,
    },
    transitions::{
        build_block_order_key_heads_sql, build_unblock_order_key_heads_sql, format_row_ids,
    },
};
use crate::{
    DeliveryFlags, EventRecord, StoreError,
    result_set::Row,
    rows::get_held_queue_id,
    sql::{Sql, format_int_list},
};

const BATCH_SIZE: usize = 200;

/// A delivery with the data that its order key depends on.
pub struct KeyedDelivery {
    pub row_id: i64,
    pub sink_id: SinkId,
    pub order_key: Option<i64>,
    pub order_rule_hash: u32,
    pub event: EventRecord,
}

pub struct OrderKeyUpdate {
    pub row_id: i64,
    pub old_order_key: Option<i64>,
    pub new_order_key: Option<i64>,
    /// Identifies the `order_by` that computed `new_order_key`.
    pub order_rule_hash: u32,
}

impl super::OrderKeysQueries<'_> {
    /// Returns each distinct `order_rule_hash` among the pending deliveries of `sink_id`.
    pub async fn list_order_rule_hashes(self, sink_id: SinkId) -> Result<Vec<u32>, StoreError> {
        let held_queues = list_held_queues(self.store).await?.into_iter();
        let held_queue_ids = held_queues
            .filter(|(_, held_sink_id)| *held_sink_id == sink_id)
            .map(|(source_id, _)| get_held_queue_id(source_id, sink_id));
        let queue_ids_sql = format_int_list(held_queue_ids.chain([sink_id.0]));
        // Every row is in one of these three indexes, and `sink_id` has none.
        let queries = [
            format!("lane IN {queue_ids_sql} AND due_at IS NOT NULL"),
            format!("lane IN {queue_ids_sql} AND order_key IS NOT NULL"),
            format!("folded_into IS NOT NULL AND lane + 0 IN {queue_ids_sql}"),
        ]
        .map(|condition| {
            let unit = DeliveryFlags::ORDER_RULE_UNIT;
            format!("SELECT flags / {unit} AS rule_hash FROM queue WHERE {condition}")
        });
        self.store.query(Sql::new(queries.join(" UNION "))).await?.take_column("rule_hash")
    }

    /// Returns the leaders of the catch-up digests of `sink_id` that have a member from `source_id`
    /// whose order key was not computed by `order_rule_hash`.
    pub async fn list_outdated_digest_leaders(
        self,
        (SourceId(source_id), SinkId(sink_id)): (SourceId, SinkId),
        order_rule_hash: u32,
    ) -> Result<Vec<i64>, StoreError> {
        let sql = format!(
            "SELECT DISTINCT folded_into FROM queue
             WHERE folded_into IS NOT NULL AND digest_of IS NULL AND sink_id + 0 = {sink_id}
                 AND flags / {} != {order_rule_hash}
                 AND (SELECT source_id FROM events WHERE id = event_id) = {source_id}",
            DeliveryFlags::ORDER_RULE_UNIT
        );
        self.store.query(Sql::new(sql)).await?.take_column("folded_into")
    }

    /// Returns the next pending deliveries after `after_row_id` from `source_id` to `sink_id` whose
    /// order key was not computed by `order_rule_hash`. Deliveries in a digest are omitted.
    pub async fn list_outdated_deliveries(
        self,
        (source_id, sink_id): (SourceId, SinkId),
        order_rule_hash: u32,
        after_row_id: i64,
    ) -> Result<Vec<KeyedDelivery>, StoreError> {
        let sql = Sql::new(format!(
            "SELECT q.id, q.sink_id, q.order_key, q.flags, {} FROM (
                 SELECT id, event_id, sink_id, order_key, flags FROM queue
                 WHERE id > ? AND sink_id = ? AND flags / {} != ?
                     AND folded_into IS NULL AND digest_of IS NULL
                     AND (SELECT source_id FROM events WHERE id = event_id) = ?
                 ORDER BY id LIMIT {BATCH_SIZE}) q
             LEFT JOIN events e ON e.id = q.event_id ORDER BY q.id",
            build_event_columns_sql(),
            DeliveryFlags::ORDER_RULE_UNIT
        ));
        let sql = sql.bind(after_row_id).bind(sink_id.0).bind(i64::from(order_rule_hash));
        let rows = self.store.query(sql.bind(source_id.0)).await?;
        rows.decode_rows(read_keyed_delivery)
    }

    /// Returns, for each order key of `sink_id`, the largest row id in `row_ids` of a delivery that
    /// is pending or delivered. The deliveries of `excluded_event_row_ids` are ignored.
    pub async fn list_latest_deliveries(
        self,
        sink_id: SinkId,
        row_ids: RangeInclusive<i64>,
        excluded_event_row_ids: &HashSet<i64>,
    ) -> Result<HashMap<i64, i64>, StoreError> {
        const PAGE_SIZE: usize = 10_000;
        let mut latest_row_ids = HashMap::new();
        // `queue` first, so that a delivery that settles meanwhile is not missed.
        for (table, condition) in [("queue", ""), ("settled", "AND status + 0 = 1")] {
            let mut next_row_id = Some(*row_ids.start());
            while let Some(first_row_id) = next_row_id {
                let sql = Sql::new(format!(
                    "SELECT id, order_key, event_id FROM {table}
                     WHERE sink_id = ? AND id BETWEEN ? AND ? AND order_key + 0 IS NOT NULL {condition}
                     ORDER BY id LIMIT {PAGE_SIZE}"
                ));
                let sql = sql.bind(sink_id.0).bind(first_row_id).bind(*row_ids.end());
                let mut page: Vec<(i64, i64, i64)> =
                    (self.store.query(sql).await?).decode_rows(|row| {
                        Ok((row.take("id")?, row.take("order_key")?, row.take("event_id")?))
                    })?;
                next_row_id = page.get(PAGE_SIZE - 1).map(|(row_id, ..)| row_id + 1);
                page.retain(|(.., event_row_id)| !excluded_event_row_ids.contains(event_row_id));
                for (row_id, order_key, _) in page {
                    let latest_row_id = latest_row_ids.entry(order_key).or_insert(row_id);
                    *latest_row_id = row_id.max(*latest_row_id);
                }
            }
        }
        Ok(latest_row_ids)
    }

    /// Like [`Self::list_outdated_deliveries`], but returns the row id and queue id of settled ones
    /// that have `status`.
    pub async fn list_outdated_settled_deliveries(
        self,
        (SourceId(source_id), SinkId(sink_id)): (SourceId, SinkId),
        status: Status,
        order_rule_hash: u32,
        after_row_id: i64,
    ) -> Result<Vec<(i64, QueueId)>, StoreError> {
        // Only undelivered rows have an index on `status`.
        let (index_condition, index_column) = match status as i64 {
            1 => (format!("sink_id = {sink_id} AND status + 0 = 1"), "sink_id"),
            code => {
                (format!("status > 1 AND status = {code} AND sink_id + 0 = {sink_id}"), "status")
            }
        };
        let sql = format!(
            "SELECT id, lane FROM settled
             WHERE {index_condition} AND id > {after_row_id} AND flags / {} != {order_rule_hash}
                 AND (SELECT source_id FROM events WHERE id = event_id) = {source_id}
             ORDER BY {index_column}, id LIMIT {BATCH_SIZE}",
            DeliveryFlags::ORDER_RULE_UNIT
        );
        let rows = self.store.query_with_forced_index(Sql::new(sql)).await?;
        rows.decode_rows(|row| Ok((row.take("id")?, row.take("lane")?)))
    }

    /// Returns those of `deliveries` that are settled, except members of a digest window.
    pub async fn list_settled_deliveries(
        self,
        deliveries: &[(i64, QueueId)],
    ) -> Result<Vec<KeyedDelivery>, StoreError> {
        let sql = Sql::new(format!(
            "SELECT d.id, d.sink_id, d.order_key, d.flags, {}
             FROM settled d LEFT JOIN events e ON e.id = d.event_id
             WHERE d.id IN {} AND d.flags & {} = 0",
            build_event_columns_sql(),
            format_row_ids(deliveries),
            DeliveryFlags::DIGEST
        ));
        self.store.query_with_forced_index(sql).await?.decode_rows(read_keyed_delivery)
    }

    /// Applies `updates` to settled deliveries.
    pub async fn replace_settled_order_keys(
        self,
        updates: &[OrderKeyUpdate],
    ) -> Result<(), StoreError> {
        let build_statement = |update: &OrderKeyUpdate| {
            let (assignments, row_id) = (build_assignments_sql(update), update.row_id);
            Sql::new(format!("UPDATE settled SET {assignments} WHERE id = {row_id}"))
        };
        let statements = updates.iter().map(build_statement).collect();
        self.store.execute_transaction(&[HISTORY_LOCK], statements).await.map(drop)
    }

    /// Marks each undelivered settled delivery of `sink_id` as superseded if one of
    /// `delivered_updates` is later and has its order key.
    pub async fn mark_superseded_deliveries(
        self,
        SinkId(sink_id): SinkId,
        delivered_updates: &[OrderKeyUpdate],
    ) -> Result<(), StoreError> {
        let build_statement = |OrderKeyUpdate { row_id, new_order_key, .. }: &OrderKeyUpdate| {
            Some(Sql::new(format!(
                "UPDATE settled SET flags = flags | {flag}
                 WHERE sink_id = {sink_id} AND order_key = {} AND id + 0 < {row_id}
                     AND status > 1 AND flags & {flag} = 0",
                (*new_order_key)?,
                flag = DeliveryFlags::SUPERSEDED
            )))
        };
        let statements = delivered_updates.iter().filter_map(build_statement).collect();
        self.store.execute_transaction(&[HISTORY_LOCK], statements).await.map(drop)
    }

    /// Applies `updates` to pending deliveries of `sink_id`. No attempt of that sink may
    /// be in flight, because its outcome would unblock the old order key.
    pub async fn replace_order_keys(
        self,
        sink_id: SinkId,
        updates: &[OrderKeyUpdate],
    ) -> Result<(), StoreError> {
        let (mut statements, mut changed_key_rows) = (Vec::new(), Vec::new());
        for update @ OrderKeyUpdate { row_id, old_order_key, new_order_key, .. } in updates {
            let mut assignments = build_assignments_sql(update);
            if old_order_key != new_order_key {
                let order_keys = old_order_key.iter().chain(new_order_key);
                changed_key_rows.extend(order_keys.map(|order_key| format!("({order_key})")));
                assignments += match new_order_key {
                    Some(_) => ", due_at = NULL",
                    None => ", due_at = coalesce(due_at, 0)",
                };
            }
            statements
                .push(Sql::new(format!("UPDATE queue SET {assignments} WHERE id = {row_id}")));
        }
        if !changed_key_rows.is_empty() {
            let from_clause = format!(
                "FROM (SELECT {0} AS lane, {0} AS sink_id, column1 AS order_key
                       FROM (VALUES {1}) order_keys) changed WHERE true",
                sink_id.0,
                changed_key_rows.join(", ")
            );
            statements.insert(0, Sql::new(build_block_order_key_heads_sql(&from_clause)));
            statements.push(Sql::new(build_unblock_order_key_heads_sql(&from_clause)));
        }
        let lock_ids = [QueueId::from(sink_id).shard_id(), HISTORY_LOCK];
        self.store.execute_transaction(&lock_ids, statements).await.map(drop)
    }
}

fn build_assignments_sql(update: &OrderKeyUpdate) -> String {
    let unit = DeliveryFlags::ORDER_RULE_UNIT;
    let set_hash = format!("flags = flags % {unit} + {}", i64::from(update.order_rule_hash) * unit);
    match update.new_order_key {
        Some(order_key) => {
            format!("{set_hash}, order_key = {order_key}, position = coalesce(position, id)")
        }
        None => format!("{set_hash}, order_key = NULL, position = NULL"),
    }
}

fn read_keyed_delivery(row: &mut Row) -> Result<KeyedDelivery, StoreError> {
    Ok(KeyedDelivery {
        row_id: row.take("id")?,
        sink_id: row.take("sink_id")?,
        order_key: row.take("order_key")?,
        order_rule_hash: DeliveryFlags::from_bits(row.take("flags")?).order_rule_hash,
        event: read_event(row)?,
    })
}
