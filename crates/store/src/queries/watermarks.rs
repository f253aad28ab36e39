//! Watermarks, such as the time of a source's last event or a sink's last success.

use std::collections::HashMap;

use hookrelay_model::{SinkId, SourceId, Time};

use super::fragments::HISTORY_LOCK;
use crate::{StoreError, sql::Sql};

/// A monotonically increasing value that persists after the history is pruned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Watermark {
    LastEvent(SourceId),
    /// When monitoring started for a source that has not received an event yet.
    ExpectedSince(SourceId),
    LastSuccess(SinkId),
    LastRetentionRun,
    /// The row id up to which retention has pruned payloads.
    PayloadsPruned,
}

impl Watermark {
    fn to_key(self) -> (i64, i64) {
        match self {
            Self::LastEvent(source_id) => (1, source_id.0),
            Self::ExpectedSince(source_id) => (2, source_id.0),
            Self::LastSuccess(sink_id) => (3, sink_id.0),
            Self::LastRetentionRun => (4, 0),
            Self::PayloadsPruned => (5, 0),
        }
    }

    pub(super) fn build_advance_sql(self, value: i64) -> Sql {
        let sql = "INSERT INTO marks (kind, id, value) VALUES (?, ?, ?) ON CONFLICT (kind, id)
                   DO UPDATE SET value = excluded.value WHERE marks.value < excluded.value";
        Sql::new(sql).bind(self.to_key().0).bind(self.to_key().1).bind(value)
    }

    pub(super) fn build_value_sql(self) -> String {
        let (kind, id) = self.to_key();
        format!("(SELECT value FROM marks WHERE kind = {kind} AND id = {id})")
    }
}

#[derive(Debug, Default)]
pub struct Watermarks(HashMap<(i64, i64), i64>);

impl Watermarks {
    pub fn get_time(&self, watermark: Watermark) -> Option<Time> {
        self.0.get(&watermark.to_key()).copied().map(Time)
    }

    /// Sets `watermark` to `time` if that is later. Returns whether it changed.
    pub fn advance(&mut self, watermark: Watermark, time: Time) -> bool {
        let is_later = time > self.get_time(watermark).unwrap_or_default();
        self.0.extend(is_later.then_some((watermark.to_key(), time.0)));
        is_later
    }
}

impl super::WatermarksQueries<'_> {
    /// Returns all watermarks. They are saved periodically, so this also reads each source's newest
    /// event.
    pub async fn get_watermarks(self) -> Result<Watermarks, StoreError> {
        // `BETWEEN` instead of `=` prevents PostgreSQL from scanning the primary key for an idle
        // source.
        let sql = "SELECT kind, id, value FROM marks UNION ALL
                   SELECT 1, i.id, (SELECT received_at FROM events
                       WHERE source_id BETWEEN i.id AND i.id ORDER BY source_id DESC, id DESC LIMIT 1)
                   FROM identities i WHERE i.kind = 'source' AND i.latest = 1";
        let rows = self.store.query_with_forced_index(Sql::new(sql)).await?;
        let mut watermarks = HashMap::new();
        for mut row in rows {
            if let Some(value) = row.take::<Option<i64>>("value")? {
                let key = (row.take("kind")?, row.take("id")?);
                let max_value = watermarks.entry(key).or_insert(value);
                *max_value = value.max(*max_value);
            }
        }
        Ok(Watermarks(watermarks))
    }

    pub async fn advance_watermarks(
        self,
        watermarks: &[(Watermark, Time)],
    ) -> Result<(), StoreError> {
        if watermarks.is_empty() {
            return Ok(());
        }
        let statements =
            watermarks.iter().map(|(watermark, time)| watermark.build_advance_sql(time.0));
        self.store.execute_transaction(&[HISTORY_LOCK], statements.collect()).await.map(drop)
    }
}
