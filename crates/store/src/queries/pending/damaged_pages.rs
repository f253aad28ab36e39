//! Reads pending deliveries one row at a time, so that a damaged page affects only its own rows.

use hookrelay_model::{QueueId, Time};

use super::{
    DeliveryProgress, DueDeliveries, DueDelivery, PROGRESS_COLUMNS_SQL, read_delivery_progress,
};
use crate::{
    DeliveryFlags, StoreError,
    error::ignore_unreadable_data,
    queries::{
        PendingQueries,
        transitions::{build_unblock_order_key_heads_sql, build_ungroup_digests_sql},
    },
    result_set::ResultSet,
    sql::{Sql, format_int_list},
};

const INDEX_BATCH_SIZE: usize = 256;

impl PendingQueries<'_> {
    /// Reads only the `queue` row. Returns `None` if the delivery is not pending and due.
    pub async fn load_delivery_progress(
        self,
        row_id: i64,
        now: Time,
    ) -> Result<Option<DeliveryProgress>, StoreError> {
        let sql = Sql::new(format!(
            "SELECT {PROGRESS_COLUMNS_SQL} FROM queue q
             WHERE q.id = ? AND coalesce(q.due_at <= ? AND q.lane >= 0, false)"
        ));
        let mut rows = self.query_unless_damaged(sql.bind(row_id).bind(now)).await?.into_iter();
        rows.next().map(|mut row| read_delivery_progress(&mut row)).transpose()
    }

    /// Returns the row ids of the members of a digest whose event is missing or unreadable.
    pub async fn list_unreadable_digest_members(
        self,
        leader_row_id: i64,
    ) -> Result<Vec<i64>, StoreError> {
        let sql = Sql::new("SELECT id, event_id FROM queue WHERE folded_into = ?");
        let mut row_ids = Vec::new();
        for mut row in self.store.query(sql.bind(leader_row_id)).await? {
            let events =
                self.store.history().get_events_by_row_ids(vec![row.take("event_id")?]).await;
            if ignore_unreadable_data(events)?.is_none_or(|events| events.is_empty()) {
                row_ids.push(row.take("id")?);
            }
        }
        Ok(row_ids)
    }

    /// Like `dissolve_digest`, but does not read the events of the deliveries `unreadable_row_ids`.
    pub async fn dissolve_damaged_digest(
        self,
        queue_id: QueueId,
        leader_row_id: i64,
        unreadable_row_ids: &[i64],
    ) -> Result<(), StoreError> {
        let detach_members = format!(
            "UPDATE queue SET folded_into = NULL, digest_of = NULL, flags = flags | {},
                 due_at = CASE WHEN order_key IS NULL THEN 1 END
             WHERE folded_into = {leader_row_id} AND id IN {}",
            DeliveryFlags::NO_DIGEST,
            format_int_list(unreadable_row_ids.iter().copied())
        );
        let statements = [
            detach_members,
            build_ungroup_digests_sql(&format_int_list([leader_row_id])),
            build_unblock_order_key_heads_sql(&format!("FROM queue WHERE id = {leader_row_id}")),
        ];
        let (transitions, leader) = (self.store.transitions(), [(leader_row_id, queue_id)]);
        transitions.execute_for_deliveries(&leader, statements.map(Sql::new).into()).await.map(drop)
    }

    /// Like `list_due_deliveries`, but skips the deliveries whose `queue` row is damaged.
    pub(super) async fn list_readable_due_deliveries(
        self,
        queue_id: QueueId,
        now: Time,
        limit: usize,
    ) -> Result<DueDeliveries, StoreError> {
        let next_due_query =
            "SELECT due_at FROM queue WHERE lane = ? AND due_at > ? ORDER BY due_at LIMIT 1";
        let next_due_query = Sql::new(next_due_query).bind(queue_id.0).bind(now);
        Ok(DueDeliveries {
            unattempted: self.list_readable_range(queue_id, [Time(-1), Time(0)], limit).await?,
            scheduled: self.list_readable_range(queue_id, [Time(1), now], limit).await?,
            next_due_at: self.store.query(next_due_query).await?.take_first("due_at")?,
        })
    }

    async fn list_readable_range(
        self,
        queue_id: QueueId,
        [min_due_at, max_due_at]: [Time; 2],
        limit: usize,
    ) -> Result<Vec<DueDelivery>, StoreError> {
        // The index `queue_due` covers this query, so it reads no page of the table.
        let index_query = Sql::new(
            "SELECT due_at, id FROM queue WHERE lane = ? AND due_at BETWEEN ? AND ?
             AND (due_at, id) > (?, ?) ORDER BY due_at, id LIMIT ?",
        );
        let index_query = index_query.bind(queue_id.0).bind(min_due_at).bind(max_due_at);
        let (mut deliveries, mut due_at, mut row_id) = (Vec::new(), min_due_at, -1_i64);
        loop {
            let sql = index_query.clone().bind(due_at).bind(row_id).bind(INDEX_BATCH_SIZE);
            let rows = self.store.query(sql).await?;
            if rows.is_empty() {
                return Ok(deliveries);
            }
            for mut row in rows {
                if deliveries.len() == limit {
                    return Ok(deliveries);
                }
                (due_at, row_id) = (row.take("due_at")?, row.take("id")?);
                deliveries.extend(self.read_due_delivery(row_id).await?);
            }
        }
    }

    async fn read_due_delivery(self, row_id: i64) -> Result<Option<DueDelivery>, StoreError> {
        let queue_query = Sql::new("SELECT event_id, order_key FROM queue WHERE id = ?");
        let rows = self.query_unless_damaged(queue_query.bind(row_id)).await?;
        let Some(mut row) = rows.into_iter().next() else { return Ok(None) };
        let size_query =
            Sql::new("SELECT size FROM events WHERE id = ?").bind(row.take::<i64>("event_id")?);
        let size_bytes =
            self.query_unless_damaged(size_query).await?.take_first("size")?.unwrap_or(0);
        Ok(Some(DueDelivery { row_id, order_key: row.take("order_key")?, size_bytes }))
    }

    /// Returns no rows if the query reads a damaged page.
    async fn query_unless_damaged(self, sql: Sql) -> Result<ResultSet, StoreError> {
        match self.store.query(sql).await {
            Err(StoreError::Damaged(_)) => Ok(ResultSet::default()),
            result => result,
        }
    }
}
