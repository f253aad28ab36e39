//! Counts the pending deliveries of each sink.

use std::{collections::HashMap, sync::Arc, time::Duration};

use hookrelay_model::SinkId;
use hookrelay_store::{BacklogStats, Store};
use tokio::time::Instant;

use crate::error::Error;

/// A count is cached only if it takes longer than this, and a sink has more than
/// `MIN_CACHED_PENDING_COUNT` pending deliveries. The cache entry expires after `CACHE_TTL_FACTOR`
/// times the duration of the count.
const SLOW_COUNT_THRESHOLD: Duration = Duration::from_millis(20);
const MIN_CACHED_PENDING_COUNT: u64 = 1000;
const CACHE_TTL_FACTOR: u32 = 20;

pub(crate) type BacklogsBySink = Arc<HashMap<SinkId, BacklogStats>>;

pub(crate) struct BacklogCounter {
    pub store: Store,
    /// The expiry time and value of the most recent slow count.
    pub backlog_cache: tokio::sync::Mutex<Option<(Instant, BacklogsBySink)>>,
}

impl BacklogCounter {
    pub(crate) async fn get_backlogs(&self) -> Result<BacklogsBySink, Error> {
        let mut cache = self.backlog_cache.lock().await;
        let start_time = Instant::now();
        if let Some((_, backlogs)) =
            cache.as_ref().filter(|(expires_at, _)| start_time < *expires_at)
        {
            return Ok(backlogs.clone());
        }
        let backlogs = Arc::new(self.store.queue_stats().get_backlog_stats().await?);
        let should_cache = start_time.elapsed() > SLOW_COUNT_THRESHOLD
            && backlogs.values().any(|backlog| backlog.pending_count > MIN_CACHED_PENDING_COUNT);
        *cache = should_cache
            .then(|| (start_time + start_time.elapsed() * CACHE_TTL_FACTOR, backlogs.clone()));
        Ok(backlogs)
    }
}
