//! Counts in time buckets, so that charts never scan the history.

use hookrelay_model::Time;

use crate::{
    StoreError,
    sql::{Sql, repeat_placeholder},
};

/// Every count is stored once for each bucket width.
const BUCKET_WIDTHS_MINUTES: [i64; 4] = [1, 30, 180, 720];
const RETAINED_BUCKET_COUNT: i64 = 60;

/// Returns the index of the bucket of width `bucket_minutes` that contains `time`, counted from the
/// Unix epoch.
pub fn get_bucket_index(time: Time, bucket_minutes: i64) -> i64 {
    time.unix_seconds() / 60 / bucket_minutes
}

impl super::TimeSeriesQueries<'_> {
    /// Adds `counts[series_index]` to the buckets that contain `now`. Keeps the last
    /// `RETAINED_BUCKET_COUNT` buckets of each width.
    pub async fn add_time_series_counts(self, counts: &[u64], now: Time) -> Result<(), StoreError> {
        let (mut rows, mut statements) = (Vec::new(), Vec::new());
        for bucket_minutes in BUCKET_WIDTHS_MINUTES {
            let bucket_index = get_bucket_index(now, bucket_minutes);
            let nonzero_counts = counts.iter().enumerate().filter(|(_, count)| **count > 0);
            rows.extend(nonzero_counts.map(|(series_index, count)| {
                [bucket_minutes, bucket_index, series_index as i64, *count as i64]
            }));
            let delete_expired = Sql::new("DELETE FROM traffic WHERE minutes = ? AND slot <= ?");
            statements.push(
                delete_expired.bind(bucket_minutes).bind(bucket_index - RETAINED_BUCKET_COUNT),
            );
        }
        if rows.is_empty() {
            return Ok(());
        }
        let upsert = Sql::new(format!(
            "INSERT INTO traffic (minutes, slot, measure, count) VALUES {}
             ON CONFLICT (minutes, slot, measure) DO UPDATE SET count = traffic.count + excluded.count",
            repeat_placeholder("(?, ?, ?, ?)", rows.len())
        ));
        statements.push(rows.into_iter().flatten().fold(upsert, Sql::bind));
        self.store.execute_transaction(&[], statements).await.map(drop)
    }

    /// Returns `(bucket_index, series_index, count)` for the buckets of width `bucket_minutes`.
    pub async fn get_time_series(
        self,
        bucket_minutes: i64,
    ) -> Result<Vec<(i64, usize, u64)>, StoreError> {
        let sql = Sql::new("SELECT slot, measure, count FROM traffic WHERE minutes = ?");
        let rows = self.store.query(sql.bind(bucket_minutes)).await?;
        rows.decode_rows(|row| Ok((row.take("slot")?, row.take("measure")?, row.take("count")?)))
    }
}
