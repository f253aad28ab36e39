//! Pausing sinks and sources.
//!
//! A sink pause is a row in `pauses`, which the sink's queue checks before sending. A source shares
//! queues with other sources, so the deliveries of a paused source are held: they move to a
//! negative queue id, which is never read, and keep their position within their order key. The
//! transaction that inserts a delivery checks `source_pauses` and assigns the held queue id, so
//! other nodes need no notification.
//!
//! The deliveries of a removed route are held in the same queues, without a row in `source_pauses`.

use std::collections::{BTreeSet, HashSet};

use hookrelay_model::{QueueId, SinkId, SourceId, Status};

use super::{
    fragments::{
        HISTORY_LOCK, build_current_name_sql,
        held_queues::{
            build_delete_source_pause_sql, build_held_batch_sql, list_held_queues,
            list_paused_sources,
        },
    },
    index_scan::IndexScan,
    transitions::{
        build_block_order_key_heads_sql, build_unblock_order_key_heads_sql, format_row_ids,
    },
};
use crate::{
    HistoryFilter, Receipt, StoreError,
    rows::get_held_queue_id,
    sql::{Sql, build_in_subquery_sql, format_int_list},
};

const BATCH_SIZE: usize = 1000;

/// A source and a sink between which deliveries are held, because their route was removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HeldRoute {
    pub source_id: SourceId,
    pub source_name: String,
    pub sink_id: SinkId,
    pub sink_name: String,
}

impl super::PausesQueries<'_> {
    pub async fn list_paused_sinks(self) -> Result<HashSet<SinkId>, StoreError> {
        let rows = self.store.query(Sql::new("SELECT sink_id FROM pauses")).await?;
        rows.decode_rows(|row| row.take("sink_id"))
    }

    pub async fn list_paused_sources(self) -> Result<HashSet<SourceId>, StoreError> {
        list_paused_sources(self.store).await
    }

    /// Returns the id and current name of each paused source that has held deliveries.
    pub async fn list_sources_with_held_deliveries(
        self,
    ) -> Result<Vec<(SourceId, String)>, StoreError> {
        let paused_sources_sql =
            "SELECT id, name FROM identities JOIN source_pauses ON source_id = id
                            WHERE kind = 'source' AND latest = 1";
        let mut sources = Vec::new();
        for mut row in self.store.query(Sql::new(paused_sources_sql)).await? {
            let source_id = row.take("id")?;
            let held_batch_sql = Sql::new(build_held_batch_sql(source_id, 1));
            if !self.store.query_with_forced_index(held_batch_sql).await?.is_empty() {
                sources.push((source_id, row.take("name")?));
            }
        }
        Ok(sources)
    }

    pub async fn set_sink_paused(
        self,
        sink_id: SinkId,
        is_paused: bool,
        receipt: &Receipt,
    ) -> Result<(), StoreError> {
        let sql = Sql::new(match is_paused {
            true => "INSERT INTO pauses (sink_id) VALUES (?) ON CONFLICT DO NOTHING",
            false => "DELETE FROM pauses WHERE sink_id = ?",
        });
        self.store
            .execute_transaction(
                &[],
                vec![receipt.build_upsert_sql(Receipt::ONE_AFFECTED_SQL), sql.bind(sink_id.0)],
            )
            .await
            .map(drop)
    }

    /// Holds the pending and future deliveries of `source_id`, except those already in a digest.
    /// `route_queue_ids` are the queues that it routes to. Returns the changed queues.
    pub async fn pause_source(
        self,
        source_id: SourceId,
        route_queue_ids: &[QueueId],
        receipt: &Receipt,
    ) -> Result<Vec<QueueId>, StoreError> {
        // The shard locks wait for commits that started before the pause, so the scan sees their
        // deliveries.
        let lock_ids: Vec<_> = route_queue_ids.iter().map(|queue_id| queue_id.shard_id()).collect();
        let insert_pause =
            Sql::new("INSERT INTO source_pauses (source_id) VALUES (?) ON CONFLICT DO NOTHING");
        self.store
            .execute_transaction(
                &lock_ids,
                vec![
                    receipt.build_upsert_sql(Receipt::ONE_AFFECTED_SQL),
                    insert_pause.bind(source_id.0),
                ],
            )
            .await?;

        self.hold_deliveries(source_id, None, "EXISTS").await
    }

    /// Holds the pending deliveries from `source_id` to `sink_id`, except those in a digest. Does
    /// nothing while the source is paused, so that it cannot undo a resume in progress.
    pub async fn hold_route(self, source_id: SourceId, sink_id: SinkId) -> Result<(), StoreError> {
        self.hold_deliveries(source_id, Some(sink_id), "NOT EXISTS").await.map(drop)
    }

    /// Returns the routes that have held deliveries and whose source is not paused.
    pub async fn list_held_routes(self) -> Result<Vec<HeldRoute>, StoreError> {
        let (paused_source_ids, mut held_routes) = (self.list_paused_sources().await?, Vec::new());
        for (source_id, sink_id) in list_held_queues(self.store).await? {
            if paused_source_ids.contains(&source_id) {
                continue;
            }
            let names_sql = format!(
                "SELECT {} AS source_name, {} AS sink_name",
                build_current_name_sql("source", &source_id.0.to_string()),
                build_current_name_sql("sink", &sink_id.0.to_string())
            );
            for mut row in self.store.query(Sql::new(names_sql)).await? {
                let (source_name, sink_name) = (row.take("source_name")?, row.take("sink_name")?);
                held_routes.push(HeldRoute { source_id, source_name, sink_id, sink_name });
            }
        }
        Ok(held_routes)
    }

    /// Releases the held deliveries from `source_id` to `sink_id`, unless the source is paused.
    pub async fn release_route(
        self,
        source_id: SourceId,
        sink_id: SinkId,
    ) -> Result<(), StoreError> {
        let held_queue_id = get_held_queue_id(source_id, sink_id);
        let is_unpaused_sql =
            format!("NOT EXISTS (SELECT 1 FROM source_pauses WHERE source_id = {})", source_id.0);
        let [due_batch_sql, ordered_batch_sql] =
            [("due_at", "id"), ("order_key", "position")].map(|(column, tiebreaker)| {
                format!(
                    "SELECT id FROM (
                         SELECT id FROM queue WHERE lane = {held_queue_id} AND {column} IS NOT NULL
                         ORDER BY {column}, {tiebreaker} LIMIT {BATCH_SIZE}) part
                     WHERE {is_unpaused_sql}"
                )
            });
        loop {
            let batch_sql = Sql::new(format!("{due_batch_sql} UNION ALL {ordered_batch_sql}"));
            let row_ids = self.store.query(batch_sql).await?.take_column::<i64>("id")?;
            if row_ids.is_empty() {
                return Ok(());
            }
            let batch_condition = format!("WHERE id IN {}", format_int_list(row_ids));
            let from_clause = format!("FROM queue {batch_condition}");
            let statements = [
                build_block_order_key_heads_sql(&from_clause),
                format!("UPDATE queue SET lane = sink_id {batch_condition} AND {is_unpaused_sql}"),
                build_unblock_order_key_heads_sql(&from_clause),
            ];
            let lock_ids = [QueueId::from(sink_id).shard_id(), HISTORY_LOCK];
            self.store.execute_transaction(&lock_ids, statements.map(Sql::new).into()).await?;
        }
    }

    /// Moves pending deliveries to their held queues, and returns the changed queues.
    /// `pause_predicate` is `EXISTS` or `NOT EXISTS`, and is applied to the source's pause.
    async fn hold_deliveries(
        self,
        source_id: SourceId,
        sink_id: Option<SinkId>,
        pause_predicate: &str,
    ) -> Result<Vec<QueueId>, StoreError> {
        let filter = HistoryFilter {
            source_id: Some(source_id),
            sink_id,
            status: Some(Status::Pending),
            ..HistoryFilter::default()
        };
        let (mut changed_queue_ids, mut max_row_id) = (BTreeSet::new(), i64::MAX);
        // Newest first, so that no delivery is sent while an earlier one with its order key is
        // held.
        loop {
            let mut scan = IndexScan::for_deliveries(self.store, &filter)
                .await?
                .within_row_ids(0..=max_row_id);
            let batch = scan.read_matches(self.store, BATCH_SIZE, None).await?;
            let Some((oldest_row_id, _)) = batch.last() else {
                return Ok(changed_queue_ids.into_iter().collect());
            };
            max_row_id = oldest_row_id - 1;
            changed_queue_ids.extend(batch.iter().map(|(_, queue_id)| *queue_id));
            let row_ids_sql = format_row_ids(&batch);
            let hold_sql = format!(
                "UPDATE queue SET lane = sink_id + {},
                     due_at = CASE WHEN order_key IS NULL THEN due_at END
                 WHERE id IN {row_ids_sql} AND folded_into IS NULL
                     AND {pause_predicate} (SELECT 1 FROM source_pauses WHERE source_id = {})",
                get_held_queue_id(source_id, SinkId(0)),
                source_id.0
            );
            let statements = [
                hold_sql,
                build_unblock_order_key_heads_sql(&format!("FROM queue WHERE id IN {row_ids_sql}")),
            ];
            self.store
                .transitions()
                .execute_for_deliveries(&batch, statements.map(Sql::new).into())
                .await?;
        }
    }

    /// Releases the held deliveries of `source_id` and returns their queues. The pause ends with
    /// the last batch, so that new events are not delivered before held deliveries.
    pub async fn resume_source(
        self,
        source_id: SourceId,
        receipt: &Receipt,
    ) -> Result<Vec<QueueId>, StoreError> {
        self.store.receipts().upsert_receipt(receipt, 1).await?;
        let (held_batch_sql, mut queue_ids) =
            (build_held_batch_sql(source_id, BATCH_SIZE), BTreeSet::new());
        let pause_condition = format!("WHERE source_id = {}", source_id.0);
        let batch_condition =
            format!("WHERE id {}", build_in_subquery_sql("SELECT event_id FROM picked"));
        let from_clause = format!("FROM queue {batch_condition}");
        loop {
            let mut rows = self.store.query_with_forced_index(Sql::new(&held_batch_sql)).await?;
            queue_ids.extend(rows.take_column::<QueueId>("sink_id")?);
            let sink_ids_sql = format_int_list(queue_ids.iter().map(|queue_id| queue_id.0));
            let statements = [
                // On PostgreSQL, this row lock waits for commits that are adding held deliveries.
                format!("UPDATE source_pauses SET source_id = source_id {pause_condition}"),
                format!(
                    "INSERT INTO picked (event_id)
                     SELECT id FROM ({held_batch_sql}) held WHERE sink_id IN {sink_ids_sql}"
                ),
                build_block_order_key_heads_sql(&from_clause),
                format!("UPDATE queue SET lane = sink_id {batch_condition}"),
                build_unblock_order_key_heads_sql(&from_clause),
                "DELETE FROM picked".into(),
                build_delete_source_pause_sql(source_id),
            ];
            let lock_ids: Vec<_> = queue_ids
                .iter()
                .map(|queue_id| queue_id.shard_id())
                .chain([HISTORY_LOCK])
                .collect();
            let row_counts =
                self.store.execute_transaction(&lock_ids, statements.map(Sql::new).into()).await?;
            let is_already_resumed = matches!(row_counts[..], [0, ..]);
            let is_pause_deleted = matches!(row_counts[..], [.., 1]);
            if is_already_resumed || is_pause_deleted {
                return Ok(queue_ids.into_iter().collect());
            }
        }
    }
}
