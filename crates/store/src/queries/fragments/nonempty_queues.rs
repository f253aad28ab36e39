//! Enumerates the queues that have pending deliveries.

use std::ops::RangeInclusive;

use hookrelay_model::QueueId;

use crate::sql::Sql;

/// The limit for a query that reads the queues of all sinks at once.
pub const MAX_SINK_QUEUES: usize = 1_000_000;

/// Returns a `WITH` clause for `queues (lane)`: the first `limit` queues in `queue_ids` that have
/// pending deliveries. It is a skip scan, so its cost depends neither on the size of a backlog nor
/// on the number of idle destinations.
pub fn build_nonempty_queues_sql(queue_ids: RangeInclusive<QueueId>, limit: usize) -> Sql {
    let sql = Sql::new(
        "WITH RECURSIVE scan (lane, number) AS (
             SELECT (SELECT lane FROM queue WHERE lane >= ? AND due_at IS NOT NULL
                     ORDER BY lane LIMIT 1), 1
             UNION ALL
             SELECT (SELECT lane FROM queue WHERE lane > scan.lane AND due_at IS NOT NULL
                     ORDER BY lane LIMIT 1), number + 1
             FROM scan WHERE lane < ? AND number < ?
         ), queues AS (SELECT lane FROM scan WHERE lane <= ?) ",
    );
    let (QueueId(first_id), QueueId(last_id)) = queue_ids.into_inner();
    sql.bind(first_id).bind(last_id).bind(limit).bind(last_id)
}
