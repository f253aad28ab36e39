//! The queues that hold the deliveries of paused sources and removed routes. Their ids are negative.

use std::collections::HashSet;

use hookrelay_model::{SinkId, SourceId};

use crate::{
    Store, StoreError,
    rows::{HELD_QUEUE_ID_RANGE_SIZE, get_held_queue_id},
    sql::Sql,
};

/// A SQL expression for a delivery's queue id, even if it is held or was settled while held.
pub const ORIGINAL_QUEUE_ID_SQL: &str = "CASE WHEN lane < 0 THEN sink_id ELSE lane END";

pub async fn list_paused_sources(store: &Store) -> Result<HashSet<SourceId>, StoreError> {
    let rows = store.query(Sql::new("SELECT source_id FROM source_pauses")).await?;
    rows.decode_rows(|row| row.take("source_id"))
}

/// Returns the source and the sink of each held queue that is not empty.
pub async fn list_held_queues(store: &Store) -> Result<Vec<(SourceId, SinkId)>, StoreError> {
    let [due_queue_sql, ordered_queue_sql] = ["due_at", "order_key"].map(|column| {
        format!(
            "SELECT (SELECT lane FROM queue WHERE lane < ? AND {column} IS NOT NULL
                         ORDER BY lane DESC LIMIT 1) AS lane"
        )
    });
    let next_queue_sql = format!(
        "SELECT max(lane) AS lane FROM ({due_queue_sql} UNION ALL {ordered_queue_sql}) queues"
    );
    let (mut held_queues, mut queue_id) = (Vec::new(), 0_i64);
    loop {
        let sql = Sql::new(&next_queue_sql).bind(queue_id).bind(queue_id);
        match store.query(sql).await?.take_scalar::<Option<i64>>("lane")? {
            Some(next_queue_id) => queue_id = next_queue_id,
            None => return Ok(held_queues),
        }
        let source_id = SourceId(-queue_id.div_euclid(HELD_QUEUE_ID_RANGE_SIZE));
        held_queues.push((source_id, SinkId(queue_id.rem_euclid(HELD_QUEUE_ID_RANGE_SIZE))));
    }
}

/// Returns a SQL expression for the queue id of a delivery that is requeued or removed from a
/// digest: the held queue if its source is paused.
pub fn build_requeue_queue_id_sql() -> String {
    format!(
        "coalesce((SELECT sink_id - source_id * {HELD_QUEUE_ID_RANGE_SIZE} FROM source_pauses
                   WHERE source_id = (SELECT source_id FROM events WHERE id = event_id)),
                  {ORIGINAL_QUEUE_ID_SQL})"
    )
}

/// Returns a query for the `id` and `sink_id` of held deliveries of `source_id`, ordered by queue
/// id: up to `limit` that have a due time, and up to `limit` that have an order key.
pub fn build_held_batch_sql(source_id: SourceId, limit: usize) -> String {
    let [min_queue_id, max_queue_id] = [0, HELD_QUEUE_ID_RANGE_SIZE - 1]
        .map(|sink_id| get_held_queue_id(source_id, SinkId(sink_id)));
    let build_subquery = |column, tiebreaker| {
        format!(
            "SELECT id, sink_id FROM (
                 SELECT id, sink_id FROM queue
                 WHERE lane BETWEEN {min_queue_id} AND {max_queue_id} AND {column} IS NOT NULL
                 ORDER BY lane, {column}, {tiebreaker} LIMIT {limit}) part"
        )
    };
    format!(
        "{} UNION ALL {}",
        build_subquery("due_at", "id"),
        build_subquery("order_key", "position")
    )
}

/// Returns a statement that deletes the pause of `source_id` unless it has held deliveries, which
/// only a resume releases.
pub fn build_delete_source_pause_sql(source_id: SourceId) -> String {
    let held_batch_sql = build_held_batch_sql(source_id, 1);
    format!(
        "DELETE FROM source_pauses WHERE source_id = {} AND NOT EXISTS ({held_batch_sql})",
        source_id.0
    )
}
