//! History queries for the API: events, deliveries, attempts and totals.

pub mod search;

use std::{
    cmp::Reverse,
    collections::HashMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use hookrelay_model::{
    Acknowledgement, Attempt, DeliveryId, EventId, QueueId, Reason, Status, Time,
};
use serde::Serialize;

use super::{
    dead_letters::build_unacknowledged_clause_sql,
    fragments::{
        ATTEMPT_COLUMNS_SQL, SUCCESSFUL_ATTEMPT_COLUMNS_SQL,
        acknowledgements::read_acknowledgement,
        build_current_name_sql,
        events::{build_event_columns_sql, read_event},
        filter::{HistoryFilter, HistoryTable, PageRequest, build_event_subquery_sql},
        held_queues::ORIGINAL_QUEUE_ID_SQL,
    },
    index_scan::{IndexScan, ScanPage},
};
use crate::{
    CompressedPayload, EventRecord, StoreError, StoredPayload,
    error::ignore_unreadable_data,
    result_set::Row,
    sql::{Sql, format_int_list},
};

#[derive(Clone, Debug)]
pub struct DeliveryRecord {
    pub id: DeliveryId,
    pub queue_id: QueueId,
    pub sink_name: String,
    pub status: Status,
    pub reason: Option<Reason>,
    /// The last error, or the filter rule that excluded the event.
    pub detail: Option<String>,
    pub attempt_count: u32,
    pub generation: u32,
    /// `None` if the delivery is blocked by its order key, held by a source pause, or settled.
    pub due_at: Option<Time>,
    /// The row id of the digest leader, if the delivery is in a digest.
    pub digest_leader_row_id: Option<i64>,
    pub event: EventRecord,
    pub acknowledgement: Option<Acknowledgement>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct DeliveryTotals {
    pub pending: i64,
    pub delivered: i64,
    pub dead: i64,
    pub filtered: i64,
}

impl super::HistoryQueries<'_> {
    /// Returns a full page, with no deadline and without assuming that row ids follow the clock.
    pub async fn list_events(
        self,
        filter: &HistoryFilter,
        page_request: PageRequest,
    ) -> Result<Vec<EventRecord>, StoreError> {
        let row_id_page = IndexScan::for_events(self.store, filter, Sql::default())
            .await?
            .read_page(self.store, page_request, None)
            .await?;
        self.get_events_by_row_ids(row_id_page.items).await
    }

    pub async fn get_event(self, id: EventId) -> Result<Option<EventRecord>, StoreError> {
        Ok(self.get_events_by_row_ids(vec![id.row_id]).await?.pop().filter(|event| event.id == id))
    }

    /// Returns the events with `row_ids`, newest first.
    pub(super) async fn get_events_by_row_ids(
        self,
        row_ids: Vec<i64>,
    ) -> Result<Vec<EventRecord>, StoreError> {
        let row_ids_sql = format_int_list(row_ids);
        let columns = build_event_columns_sql();
        let sql = format!(
            "SELECT {columns} FROM events e WHERE e.id IN {row_ids_sql} ORDER BY e.id DESC"
        );
        self.store.query_with_forced_index(Sql::new(sql)).await?.decode_rows(read_event)
    }

    /// Returns the payloads by event row id.
    pub async fn get_payloads(
        self,
        event_row_ids: &[i64],
    ) -> Result<HashMap<i64, StoredPayload>, StoreError> {
        let row_ids_sql = format_int_list(event_row_ids.iter().copied());
        let chunked_length_sql = super::chunked_bodies::build_body_length_sql("event_id");
        let sql = format!(
            "SELECT event_id, {chunked_length_sql} AS chunked_length, packed FROM payloads
             WHERE event_id IN {row_ids_sql}"
        );
        let mut payloads = HashMap::new();
        for mut row in self.store.query(Sql::new(sql)).await? {
            let (row_id, payload) =
                (row.take("event_id")?, CompressedPayload(row.take("packed")?).into());
            let payload = match row.take::<Option<i64>>("chunked_length")? {
                Some(_) => self.store.chunked_bodies().attach_chunked_body(row_id, payload).await?,
                None => Some(payload),
            };
            payloads.extend(payload.map(|payload| (row_id, payload)));
        }
        Ok(payloads)
    }

    /// Like [`Self::get_payloads`], but omits the payloads that are on a damaged page.
    pub async fn get_readable_payloads(
        self,
        event_row_ids: &[i64],
    ) -> Result<HashMap<i64, StoredPayload>, StoreError> {
        if let Some(payloads) = ignore_unreadable_data(self.get_payloads(event_row_ids).await)? {
            return Ok(payloads);
        }
        let mut payloads = HashMap::new();
        for row_id in event_row_ids {
            let payload = ignore_unreadable_data(self.get_payloads(&[*row_id]).await)?;
            payloads.extend(payload.into_iter().flatten());
        }
        Ok(payloads)
    }

    /// Returns a full page, with no deadline.
    pub async fn list_deliveries(
        self,
        filter: &HistoryFilter,
        page_request: PageRequest,
    ) -> Result<Vec<DeliveryRecord>, StoreError> {
        let Some(row_ids) = &filter.row_ids else {
            return Ok(self.scan_deliveries(filter, page_request, None).await?.items);
        };
        let row_ids = row_ids.iter().copied().filter(|row_id| {
            page_request.before_row_id.is_none_or(|before_row_id| *row_id < before_row_id)
        });
        let mut deliveries = self.get_deliveries_by_row_ids(filter, row_ids.collect()).await?;
        deliveries.truncate(page_request.limit);
        Ok(deliveries)
    }

    /// Returns the part of `page_request` that is found before `deadline`.
    pub async fn scan_deliveries(
        self,
        filter: &HistoryFilter,
        page_request: PageRequest,
        deadline: Option<Instant>,
    ) -> Result<ScanPage<DeliveryRecord>, StoreError> {
        let row_id_page = IndexScan::for_deliveries(self.store, filter)
            .await?
            .read_page(self.store, page_request, deadline)
            .await?;
        Ok(ScanPage {
            items: self.get_deliveries_by_row_ids(filter, row_id_page.items).await?,
            next_cursor: row_id_page.next_cursor,
        })
    }

    /// Returns the deliveries in `row_ids` that currently match `filter`, newest first.
    async fn get_deliveries_by_row_ids(
        self,
        filter: &HistoryFilter,
        row_ids: Vec<i64>,
    ) -> Result<Vec<DeliveryRecord>, StoreError> {
        let row_ids_sql = format_int_list(row_ids);
        let (sink_name_sql, event_columns) =
            (build_current_name_sql("sink", "d.sink_id"), build_event_columns_sql());
        let subqueries = filter.list_delivery_tables().into_iter().map(|table| {
            let state_columns = match table {
                HistoryTable::PendingDeliveries => {
                    "0 AS status, NULL AS reason, CASE WHEN d.lane >= 0 THEN d.due_at END AS due_at"
                }
                _ => "d.status, d.reason, CAST(NULL AS BIGINT) AS due_at",
            };
            let sql = Sql::new(format!(
                "SELECT d.id, {ORIGINAL_QUEUE_ID_SQL} AS queue_id, {sink_name_sql} AS sink_name,
                     {state_columns}, d.detail, d.attempts, d.generation, d.folded_into,
                     {event_columns}, a.ack_at, a.ack_by, a.ack_reason, a.ack_note
                 FROM {} d LEFT JOIN events e ON e.id = d.event_id
                 LEFT JOIN acknowledgements a ON a.delivery_id = d.id AND a.delivery_id IN {row_ids_sql}
                 WHERE d.id IN {row_ids_sql}",
                table.name()
            ));
            sql.append(filter.build_delivery_condition_sql(table))
                .append(build_event_subquery_sql(filter.build_event_condition_sql()))
        });
        let rows = self.store.query_with_forced_index(Sql::union(subqueries)).await?;
        let mut deliveries: Vec<_> = rows.decode_rows(read_delivery)?;
        deliveries.sort_unstable_by_key(|delivery| Reverse(delivery.id.row_id));
        Ok(deliveries)
    }

    pub async fn count_deliveries(self, filter: &HistoryFilter) -> Result<usize, StoreError> {
        let Some(until) = filter.until else {
            return self.count_deliveries_below(filter, i64::MAX).await;
        };
        // A row id generated before `until` implies that its event is older, so the event need not
        // be read.
        let min_new_row_id = EventId::min_row_id_at(until);
        let older_count = self
            .count_deliveries_below(
                &HistoryFilter { until: None, ..filter.clone() },
                min_new_row_id,
            )
            .await?;
        let newer_scan = IndexScan::for_deliveries(self.store, filter)
            .await?
            .within_row_ids(min_new_row_id..=i64::MAX);
        Ok(older_count + newer_scan.count_matches(self.store).await?)
    }

    async fn count_deliveries_below(
        self,
        filter: &HistoryFilter,
        before_row_id: i64,
    ) -> Result<usize, StoreError> {
        let is_index_only = filter.needs_attention
            && matches!(
                (&filter.row_ids, filter.queue_id, filter.is_superseded, filter.status),
                (None, None, None, None | Some(Status::Dead))
            )
            && filter.build_event_condition_sql().text.is_empty();
        if !is_index_only {
            return IndexScan::for_deliveries(self.store, filter)
                .await?
                .within_row_ids(0..=before_row_id - 1)
                .count_matches(self.store)
                .await;
        }
        let sql = format!(
            "SELECT count(*) AS count FROM (SELECT d.id {}) found",
            build_unacknowledged_clause_sql(filter)
        );
        let sql = Sql::new(sql).push(" WHERE id + 0 < ?").bind(before_row_id);
        self.store.query_with_forced_index(sql).await?.take_scalar("count")
    }

    /// Returns the row id and queue id of up to `limit` matches within `row_ids`, oldest first.
    pub async fn list_delivery_refs(
        self,
        filter: &HistoryFilter,
        row_ids: RangeInclusive<i64>,
        limit: usize,
    ) -> Result<Vec<(i64, QueueId)>, StoreError> {
        let scan = IndexScan::for_deliveries(self.store, filter).await?;
        scan.within_row_ids(row_ids).oldest_first().read_matches(self.store, limit, None).await
    }

    /// Returns the stored attempts and their numbers by delivery row id, oldest first.
    pub async fn list_attempts(
        self,
        delivery_row_ids: impl IntoIterator<Item = i64>,
    ) -> Result<HashMap<i64, Vec<(u32, Attempt)>>, StoreError> {
        let row_ids_sql = format_int_list(delivery_row_ids);
        let sql = format!(
            "SELECT {ATTEMPT_COLUMNS_SQL} FROM attempts WHERE delivery_id IN {row_ids_sql}
             UNION
             SELECT {SUCCESSFUL_ATTEMPT_COLUMNS_SQL} FROM settled WHERE id IN {row_ids_sql} AND started_at IS NOT NULL
             ORDER BY delivery_id, number"
        );
        let mut attempts: HashMap<_, Vec<_>> = HashMap::new();
        for mut row in self.store.query(Sql::new(sql)).await? {
            let (row_id, attempt_number) = (row.take("delivery_id")?, row.take("number")?);
            let attempt = Attempt {
                started_at: row.take("started_at")?,
                duration: Duration::from_micros(row.take("duration_us")?),
                status_code: row.take("status_code")?,
                error_kind: row.take("error_kind")?,
                error: row.take("error")?,
                response_body: row.take("reply")?,
            };
            attempts.entry(row_id).or_default().push((attempt_number, attempt));
        }
        Ok(attempts)
    }

    /// Returns the largest row id in use. New ids must be greater.
    pub async fn get_max_row_id(self) -> Result<i64, StoreError> {
        let build_max_id_sql = |(id_column, table)| {
            format!("SELECT (SELECT {id_column} FROM {table} ORDER BY 1 DESC LIMIT 1) AS max_id")
        };
        let tables =
            ["events", "queue", "settled", "receipts", "rejected"].map(|name| ("id", name));
        // A crash can leave an orphaned chunked body, whose owner id must not be reused.
        let id_columns = tables.into_iter().chain([("owner", "large_bodies")]);
        let sql = id_columns.map(build_max_id_sql).collect::<Vec<_>>().join(" UNION ALL ");
        let max_ids =
            self.store.query(Sql::new(sql)).await?.take_column::<Option<i64>>("max_id")?;
        Ok(max_ids.into_iter().flatten().max().unwrap_or(0))
    }

    pub async fn get_totals(self) -> Result<DeliveryTotals, StoreError> {
        let sql = Sql::new("SELECT pending, delivered, dead, filtered FROM totals");
        let mut totals = DeliveryTotals::default();
        for mut row in self.store.query(sql).await? {
            totals.pending += row.take::<i64>("pending")?;
            totals.delivered += row.take::<i64>("delivered")?;
            totals.dead += row.take::<i64>("dead")?;
            totals.filtered += row.take::<i64>("filtered")?;
        }
        Ok(totals)
    }
}

fn read_delivery(row: &mut Row) -> Result<DeliveryRecord, StoreError> {
    let event = read_event(row)?;
    Ok(DeliveryRecord {
        id: DeliveryId { row_id: row.take("id")?, nonce: event.id.nonce },
        queue_id: row.take("queue_id")?,
        sink_name: row.take("sink_name")?,
        status: row.take("status")?,
        reason: row.take("reason")?,
        due_at: row.take("due_at")?,
        detail: row.take("detail")?,
        attempt_count: row.take("attempts")?,
        generation: row.take("generation")?,
        digest_leader_row_id: row.take("folded_into")?,
        event,
        acknowledgement: read_acknowledgement(row)?,
    })
}
