//! Reads pending deliveries for queues that have just started or have a backlog.

mod damaged_pages;

use std::{ops::RangeInclusive, time::Duration};

use hookrelay_model::{
    DeliveryId, DestinationKind, QueueId, Reason, SinkId, Time, policy::RetryUsage,
};

use super::{
    fragments::{
        UNFILTERED_REASONS,
        events::{build_event_columns_sql, read_event},
        nonempty_queues::{MAX_SINK_QUEUES, build_nonempty_queues_sql},
    },
    index_scan::IndexRange,
};
use crate::{
    CHUNKED_BODY_THRESHOLD_BYTES, CompressedPayload, DeliveryFlags, EventRecord, StoreError,
    StoredPayload,
    result_set::Row,
    sql::{Sql, format_int_list},
};

/// The columns of `queue q` that `read_delivery_progress` decodes.
const PROGRESS_COLUMNS_SQL: &str = "q.flags, q.attempts, q.generation, q.spent_attempts,
    q.spent_ms, q.tried_at, q.died_of, q.folded_into, q.digest_of";

/// A delivery that is ready to send.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DueDelivery {
    pub row_id: i64,
    pub order_key: Option<i64>,
    /// The uncompressed payload size in bytes.
    pub size_bytes: usize,
}

#[derive(Debug, Default)]
pub struct DueDeliveries {
    /// The urgent ones, then the others, each oldest first.
    pub unattempted: Vec<DueDelivery>,
    /// Retries and digests, longest overdue first.
    pub scheduled: Vec<DueDelivery>,
    /// The earliest future due time.
    pub next_due_at: Option<Time>,
}

/// The retry and digest state of a pending delivery.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeliveryProgress {
    pub flags: DeliveryFlags,
    pub attempt_count: u32,
    pub generation: u32,
    pub retry_usage: RetryUsage,
    /// The end time of the last attempt. A replay clears it.
    pub last_attempt_at: Option<Time>,
    /// The reason that the delivery had before it was replayed.
    pub previous_dead_reason: Option<Reason>,
    pub is_digest_leader: bool,
    pub is_awaiting_digest: bool,
}

impl DeliveryProgress {
    /// Returns whether the filters must be evaluated before the delivery is sent.
    pub fn needs_filtering(&self) -> bool {
        self.previous_dead_reason.is_some_and(|reason| UNFILTERED_REASONS.contains(&reason))
    }
}

pub struct PendingDelivery {
    pub id: DeliveryId,
    pub order_key: Option<i64>,
    pub progress: DeliveryProgress,
    pub event: EventRecord,
    pub payload: Option<StoredPayload>,
}

impl super::PendingQueries<'_> {
    /// Returns up to `limit` unattempted and `limit` scheduled deliveries. With `newest_first`,
    /// selects the newest unattempted ones.
    pub async fn list_due_deliveries(
        self,
        queue_id: QueueId,
        now: Time,
        limit: usize,
        newest_first: bool,
    ) -> Result<DueDeliveries, StoreError> {
        let build_subquery = |condition: &str, order: &str, limit: &str| {
            format!(
                "SELECT q.due_at, q.id, q.order_key,
                     (SELECT size FROM events WHERE id = q.event_id) AS size
                 FROM (SELECT id, event_id, order_key, due_at FROM queue
                       WHERE lane = ? AND {condition}
                       ORDER BY {order} LIMIT {limit}) q"
            )
        };
        let subqueries = [
            build_subquery("due_at < 0", "due_at, id", "?"),
            // With `= 0`, the planner might choose the primary key, which has the same order.
            build_subquery(
                "due_at > -1 AND due_at < 1",
                if newest_first { "due_at DESC, id DESC" } else { "due_at, id" },
                "?",
            ),
            build_subquery("due_at > 0 AND due_at <= ?", "due_at, id", "?"),
            build_subquery("due_at > ?", "due_at, id", "1"),
        ];
        let sql = Sql::new(subqueries.join(" UNION ALL "));
        let sql = sql.bind(queue_id.0).bind(limit).bind(queue_id.0).bind(limit);
        let sql = sql.bind(queue_id.0).bind(now).bind(limit).bind(queue_id.0).bind(now);
        let rows = match self.store.query(sql).await {
            Err(StoreError::Damaged(_)) => {
                return self.list_readable_due_deliveries(queue_id, now, limit).await;
            }
            result => result?,
        };
        let mut due_deliveries = DueDeliveries::default();
        for mut row in rows {
            let due_at = row.take("due_at")?;
            let delivery = DueDelivery {
                row_id: row.take("id")?,
                order_key: row.take("order_key")?,
                // Without its event, the delivery is loaded as unreadable.
                size_bytes: row.take::<Option<usize>>("size")?.unwrap_or(0),
            };
            match due_at {
                Time(..=0) => due_deliveries.unattempted.push(delivery),
                _ if due_at <= now => due_deliveries.scheduled.push(delivery),
                _ => due_deliveries.next_due_at = Some(due_at),
            }
        }
        Ok(due_deliveries)
    }

    /// Returns the deliveries in `row_ids` that are still pending and due, oldest first.
    pub async fn load_due_deliveries(
        self,
        row_ids: &[i64],
        now: Time,
    ) -> Result<Vec<PendingDelivery>, StoreError> {
        // `coalesce` and the left join force primary key lookups regardless of planner statistics.
        let sql = format!(
            "SELECT q.id, q.order_key, {PROGRESS_COLUMNS_SQL}, {},
                 (SELECT packed FROM payloads WHERE event_id = q.event_id) AS packed
             FROM queue q LEFT JOIN events e ON e.id = q.event_id
             WHERE q.id IN {} AND coalesce(q.due_at <= ? AND q.lane >= 0, false) ORDER BY q.id",
            build_event_columns_sql(),
            format_int_list(row_ids.iter().copied())
        );
        let rows = self.store.query(Sql::new(sql).bind(now)).await?;
        let mut deliveries: Vec<_> = rows.decode_rows(read_pending_delivery)?;
        for PendingDelivery { event, payload, .. } in &mut deliveries {
            if let Some(payload_without_body) =
                payload.take_if(|_| event.size_bytes > CHUNKED_BODY_THRESHOLD_BYTES)
            {
                *payload = self
                    .store
                    .chunked_bodies()
                    .attach_chunked_body(event.id.row_id, payload_without_body)
                    .await?;
            }
        }
        Ok(deliveries)
    }

    /// Returns the first `limit` queues in `queue_ids` that have pending deliveries, each with its
    /// earliest due time. Uses a skip scan, so the cost is independent of the backlog size.
    pub async fn list_nonempty_queues(
        self,
        queue_ids: RangeInclusive<QueueId>,
        limit: usize,
    ) -> Result<Vec<(QueueId, Time)>, StoreError> {
        let sql = build_nonempty_queues_sql(queue_ids, limit).push(
            "SELECT lane, (SELECT due_at FROM queue WHERE lane = queues.lane AND due_at IS NOT NULL
                           ORDER BY due_at LIMIT 1) AS due_at
             FROM queues",
        );
        let rows = self.store.query(sql).await?;
        rows.decode_rows(|row| Ok((row.take("lane")?, row.take("due_at")?)))
    }

    /// Returns the sinks that have pending deliveries, whether or not they are still configured.
    pub async fn list_sinks_with_pending_deliveries(
        self,
    ) -> Result<Vec<(SinkId, String)>, StoreError> {
        let sql = build_nonempty_queues_sql(DestinationKind::Sink.queue_ids(), MAX_SINK_QUEUES)
            .push(
                "SELECT i.id, i.name FROM queues
             JOIN identities i ON i.kind = 'sink' AND i.id = queues.lane AND i.latest = 1",
            );
        let rows = self.store.query(sql).await?;
        rows.decode_rows(|row| Ok((row.take("id")?, row.take("name")?)))
    }

    /// Counts the pending deliveries with `order_key`, up to `limit`.
    pub async fn count_ordered_backlog(
        self,
        queue_id: QueueId,
        order_key: i64,
        limit: usize,
    ) -> Result<usize, StoreError> {
        let sql = "SELECT count(*) AS count FROM
                   (SELECT 1 FROM queue WHERE lane = ? AND order_key = ?
                    ORDER BY position LIMIT ?) backlog";
        self.query_count(Sql::new(sql).bind(queue_id.0).bind(order_key).bind(limit)).await
    }

    /// Counts the unattempted deliveries without an order key from `first_row_id` on, up to
    /// `limit`.
    pub async fn count_unordered_backlog(
        self,
        queue_id: QueueId,
        first_row_id: i64,
        limit: usize,
    ) -> Result<usize, StoreError> {
        let sql = "SELECT count(*) AS count FROM
                   (SELECT 1 FROM queue WHERE lane = ? AND due_at <= 1 AND order_key IS NULL
                    AND id >= ? LIMIT ?) backlog";
        self.query_count(Sql::new(sql).bind(queue_id.0).bind(first_row_id).bind(limit)).await
    }

    /// Returns up to `limit` deliveries of `queue_id` whose row id is at most `max_row_id`, in no
    /// particular order. An unordered member of a digest is listed only after its leader is gone.
    pub async fn list_queue_batch(
        self,
        queue_id: QueueId,
        max_row_id: i64,
        limit: usize,
    ) -> Result<Vec<(i64, QueueId)>, StoreError> {
        let queries = ["due_at", "order_key"].map(|indexed_column| {
            format!(
                "SELECT id FROM (SELECT id FROM queue WHERE lane = {} AND {indexed_column} IS NOT NULL
                                 AND id + 0 <= {max_row_id} LIMIT {}) batch",
                queue_id.0,
                limit.div_ceil(2)
            )
        });
        let rows = self.store.query(Sql::new(queries.join(" UNION "))).await?;
        rows.decode_rows(|row| Ok((row.take("id")?, queue_id)))
    }

    pub async fn is_pending_outside_digest(self, row_id: i64) -> Result<bool, StoreError> {
        let sql = "SELECT count(*) AS count FROM queue WHERE id = ? AND folded_into IS NULL";
        Ok(self.query_count(Sql::new(sql).bind(row_id)).await? > 0)
    }

    /// Returns when `sink_id` last sent a catch-up digest, if that is among its latest 2000
    /// deliveries.
    pub async fn get_last_catch_up_time(self, sink_id: SinkId) -> Result<Option<Time>, StoreError> {
        let sql = Sql::new(
            "SELECT max(settled_at) AS sent_at FROM (SELECT settled_at, folded_into, flags",
        );
        let sql = sql.append(IndexRange::for_sink(sink_id).build_newest_clause_sql(2000));
        let sql = sql.push(") latest WHERE folded_into IS NOT NULL AND flags & ? = 0");
        self.store
            .query_with_forced_index(sql.bind(DeliveryFlags::DIGEST))
            .await?
            .take_scalar("sent_at")
    }

    /// Returns the first `limit` events of a digest in order, and its total member count.
    pub async fn list_digest_members(
        self,
        leader_row_id: i64,
        limit: usize,
    ) -> Result<(Vec<EventRecord>, usize), StoreError> {
        let members_query = Sql::new(format!(
            "SELECT {} FROM events e WHERE e.id IN
             (SELECT event_id FROM queue WHERE folded_into = ? ORDER BY 1 LIMIT ?) ORDER BY e.id",
            build_event_columns_sql()
        ));
        let rows = self.store.query(members_query.bind(leader_row_id).bind(limit)).await?;
        let count_query = Sql::new("SELECT count(*) AS count FROM queue WHERE folded_into = ?")
            .bind(leader_row_id);
        let events: Vec<_> = rows.decode_rows(read_event)?;
        let total_count = self.query_count(count_query).await?;
        if events.len() < total_count.min(limit) {
            return Err(StoreError::Damaged("the event of a digest member is missing".into()));
        }
        Ok((events, total_count))
    }

    /// Returns the flags of the delivery of `event_row_id` in the digest of `leader_row_id`.
    pub async fn get_digest_member_flags(
        self,
        leader_row_id: i64,
        event_row_id: i64,
    ) -> Result<Option<DeliveryFlags>, StoreError> {
        let sql = Sql::new("SELECT flags FROM queue WHERE folded_into = ? AND event_id = ?");
        let mut rows = self.store.query(sql.bind(leader_row_id).bind(event_row_id)).await?;
        Ok(rows.take_first("flags")?.map(DeliveryFlags::from_bits))
    }

    async fn query_count(self, sql: Sql) -> Result<usize, StoreError> {
        self.store.query(sql).await?.take_scalar("count")
    }
}

fn read_delivery_progress(row: &mut Row) -> Result<DeliveryProgress, StoreError> {
    Ok(DeliveryProgress {
        flags: DeliveryFlags::from_bits(row.take("flags")?),
        attempt_count: row.take("attempts")?,
        generation: row.take("generation")?,
        retry_usage: RetryUsage {
            attempt_count: row.take("spent_attempts")?,
            elapsed: Duration::from_millis(row.take("spent_ms")?),
        },
        last_attempt_at: row.take("tried_at")?,
        previous_dead_reason: row.take("died_of")?,
        is_digest_leader: row.take::<Option<i64>>("folded_into")?.is_some(),
        is_awaiting_digest: row.take::<Option<i64>>("digest_of")?.is_some(),
    })
}

fn read_pending_delivery(row: &mut Row) -> Result<PendingDelivery, StoreError> {
    let (progress, event) = (read_delivery_progress(row)?, read_event(row)?);
    Ok(PendingDelivery {
        id: DeliveryId { row_id: row.take("id")?, nonce: event.id.nonce },
        order_key: row.take("order_key")?,
        progress,
        event,
        payload: row.take::<Option<Vec<u8>>>("packed")?.map(|blob| CompressedPayload(blob).into()),
    })
}
