//! Queue depth and age per sink.

use std::collections::HashMap;

use hookrelay_model::{DestinationKind, EventId, SinkId, Time};

use super::fragments::nonempty_queues::{MAX_SINK_QUEUES, build_nonempty_queues_sql};
use crate::{StoreError, sql::Sql};

const SAMPLE_SIZE: usize = 500;
const URL_SAMPLE_SIZE: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BacklogStats {
    pub pending_count: u64,
    pub oldest_stored_at: Time,
}

impl super::QueueStatsQueries<'_> {
    /// Scans the whole `queue` table.
    pub async fn get_backlog_stats(self) -> Result<HashMap<SinkId, BacklogStats>, StoreError> {
        let sql = "SELECT sink_id, count(*) AS count, min(id) AS oldest_id FROM queue
                   GROUP BY sink_id";
        self.store.query(Sql::new(sql)).await?.decode_rows(|row| {
            let oldest_stored_at = EventId::time_from_row_id(row.take("oldest_id")?);
            Ok((
                row.take("sink_id")?,
                BacklogStats { pending_count: row.take("count")?, oldest_stored_at },
            ))
        })
    }

    /// Returns, for each sink with deliveries that are due or wait for a retry, since when the
    /// oldest has been waiting. An unattempted digest waits from the end of its window. The first
    /// `SAMPLE_SIZE` retries of a sink are read, and the first `URL_SAMPLE_SIZE` deliveries of
    /// `/ingest`.
    pub async fn get_wait_start_times(
        self,
        now: Time,
    ) -> Result<HashMap<SinkId, Time>, StoreError> {
        let Time(now) = now;
        // The time in a row id is the start of the wait, except for an unattempted digest.
        let row_id_sql = format!(
            "min(CASE WHEN tried_at IS NOT NULL OR due_at <= 1 OR digest_of IS NULL AND due_at <= {now}
                 THEN id END)"
        );
        let digest_time_sql = format!(
            "min(CASE WHEN digest_of IS NOT NULL AND tried_at IS NULL AND due_at <= {now} THEN due_at END)"
        );
        let build_sample_sql = |aggregate_sql: &str, due_condition: &str, limit: usize| {
            format!(
                "(SELECT {aggregate_sql} FROM (
                     SELECT id, due_at, tried_at, digest_of FROM queue
                     WHERE lane = queues.lane AND {due_condition}
                     ORDER BY due_at, id LIMIT {limit}) sample)"
            )
        };
        let sql = build_nonempty_queues_sql(DestinationKind::Sink.queue_ids(), MAX_SINK_QUEUES);
        let sql = sql.push(&format!(
            "SELECT lane AS sink_id, {} AS unattempted_id, {} AS other_id, {} AS digest_time
             FROM queues
             UNION ALL
             SELECT {}, NULL, {row_id_sql}, NULL
             FROM (SELECT id, due_at, tried_at, digest_of FROM queue
                   WHERE lane >= {} AND due_at IS NOT NULL
                   ORDER BY lane LIMIT {URL_SAMPLE_SIZE}) sample",
            build_sample_sql(&row_id_sql, "due_at > -1 AND due_at < 1", 1),
            build_sample_sql(&row_id_sql, "due_at IS NOT NULL", SAMPLE_SIZE),
            build_sample_sql(&digest_time_sql, "due_at > 1", SAMPLE_SIZE),
            SinkId::INGEST.0,
            DestinationKind::Url.queue_ids().start().0,
        ));
        let mut start_times = HashMap::new();
        for mut row in self.store.query(sql).await? {
            let row_ids: [Option<i64>; 2] = [row.take("unattempted_id")?, row.take("other_id")?];
            let stored_times = row_ids.into_iter().flatten().map(EventId::time_from_row_id);
            if let Some(time) = stored_times.chain(row.take::<Option<Time>>("digest_time")?).min() {
                start_times.insert(row.take("sink_id")?, time);
            }
        }
        Ok(start_times)
    }
}
