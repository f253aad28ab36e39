//! Moves due times forward: when an outage ends, and after a backward step of the clock.

use hookrelay_model::{CLOCK_STEP_THRESHOLD, QueueId, Time};

use super::{
    fragments::HISTORY_LOCK,
    transitions::{build_first_due_time_sql, format_row_ids},
};
use crate::{StoreError, sql::Sql};

const BATCH_SIZE: usize = 1000;

impl super::DueTimesQueries<'_> {
    /// Makes the retries of `queue_id` due. With `restores_order`, they are sent oldest first
    /// together with the unattempted deliveries.
    pub async fn expedite_retries(
        self,
        queue_id: QueueId,
        restores_order: bool,
        now: Time,
    ) -> Result<(), StoreError> {
        let first_due_time_sql = build_first_due_time_sql();
        let (min_due_at, due_time_sql) =
            if restores_order { (Time(0), &*first_due_time_sql) } else { (now, "1") };
        let batch_query = Sql::new(
            "SELECT id, lane FROM queue WHERE lane = ? AND due_at > ? AND tried_at IS NOT NULL
             ORDER BY due_at LIMIT ?",
        );
        let batch_query = batch_query.bind(queue_id.0).bind(min_due_at).bind(BATCH_SIZE);
        loop {
            if self.update_batch(batch_query.clone(), due_time_sql, now).await?.len() < BATCH_SIZE {
                return Ok(());
            }
        }
    }

    /// Corrects the stored times that are in the future because the clock stepped backwards. The
    /// affected retries and digests become due. Returns whether there were any.
    pub async fn clamp_future_times(self, now: Time) -> Result<bool, StoreError> {
        let (Time(limit), Time(now_ms)) = (now + CLOCK_STEP_THRESHOLD, now);
        let mut last_row_id = 0;
        loop {
            let batch_query = Sql::new(format!(
                "SELECT id, lane FROM queue q WHERE id > {last_row_id} AND due_at + 0 > {limit}
                     AND coalesce(tried_at, (SELECT received_at FROM events WHERE id = q.event_id))
                         > {limit}
                 ORDER BY id LIMIT {BATCH_SIZE}"
            ));
            match self.update_batch(batch_query, "1", Time::NEVER).await?.last() {
                Some((row_id, _)) => last_row_id = *row_id,
                None => break,
            }
        }
        let columns = [
            ("signals", "first_seen"),
            ("signals", "last_seen"),
            ("signals", "resolved_at"),
            ("signals", "ack_at"),
            ("alerts", "told_at"),
        ];
        let statements = columns.map(|(table, column)| {
            Sql::new(format!("UPDATE {table} SET {column} = {now_ms} WHERE {column} > {limit}"))
        });
        self.store.execute_transaction(&[HISTORY_LOCK], statements.into()).await?;
        Ok(last_row_id > 0)
    }

    /// Sets the due time of the deliveries that `batch_query` selects, and returns them. The part
    /// of a delay that lies after `now` does not count towards `retry.give_up_after`.
    async fn update_batch(
        self,
        batch_query: Sql,
        due_time_sql: &str,
        Time(now): Time,
    ) -> Result<Vec<(i64, QueueId)>, StoreError> {
        let rows = self.store.query(batch_query).await?;
        let batch: Vec<_> = rows.decode_rows(|row| Ok((row.take("id")?, row.take("lane")?)))?;
        if !batch.is_empty() {
            let sql = format!(
                "UPDATE queue SET due_at = {due_time_sql},
                     spent_ms = CASE WHEN due_at <= {now} THEN spent_ms
                         WHEN due_at - {now} < spent_ms THEN spent_ms - (due_at - {now}) ELSE 0 END
                 WHERE id IN {} AND due_at + 0 > 0",
                format_row_ids(&batch)
            );
            self.store.transitions().execute_for_deliveries(&batch, vec![Sql::new(sql)]).await?;
        }
        Ok(batch)
    }
}
