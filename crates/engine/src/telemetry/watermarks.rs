//! Persists the time of each source's last event and each sink's last success, across nodes and
//! restarts.

use std::sync::Arc;

use hookrelay_model::Time;
use hookrelay_registry::Registry;
use hookrelay_store::{Store, StoreError, Watermark, Watermarks};
use parking_lot::Mutex;

use super::{metrics::Metrics, signals::Signals};

pub struct WatermarkTracker {
    store: Store,
    registry: Registry,
    metrics: Arc<Metrics>,
    signals: Arc<Signals>,
    /// The watermarks that this node has written to the store.
    saved_watermarks: Mutex<Watermarks>,
}

impl WatermarkTracker {
    pub(crate) fn new(
        store: Store,
        registry: Registry,
        metrics: Arc<Metrics>,
        signals: Arc<Signals>,
    ) -> Self {
        Self { store, registry, metrics, signals, saved_watermarks: Mutex::default() }
    }

    /// Returns the stored watermarks, advanced by those that this node has not saved yet.
    pub async fn get_watermarks(&self) -> Result<Watermarks, StoreError> {
        let mut watermarks = self.store.watermarks().get_watermarks().await?;
        self.list_local_watermarks()
            .into_iter()
            .for_each(|(watermark, time)| _ = watermarks.advance(watermark, time));
        Ok(watermarks)
    }

    /// Saves the watermarks that advanced since the last successful call.
    pub(crate) async fn save_changed_watermarks(&self) -> Result<(), StoreError> {
        let mut updates = self.list_local_watermarks();
        // On a single node nothing else reads the retention watermark, and saving it would keep an
        // idle disk active.
        let is_cluster = self.store.cluster().is_some();
        updates.retain(|(watermark, _)| is_cluster || *watermark != Watermark::LastRetentionRun);
        if self.signals.is_store_down() {
            *self.saved_watermarks.lock() = Watermarks::default();
            return Ok(());
        }
        updates.retain(|(watermark, time)| self.saved_watermarks.lock().advance(*watermark, *time));
        let result = self.store.watermarks().advance_watermarks(&updates).await;
        result.inspect_err(|_| *self.saved_watermarks.lock() = Watermarks::default())
    }

    pub(crate) async fn save_all_watermarks(&self) -> Result<(), StoreError> {
        self.store.watermarks().advance_watermarks(&self.list_local_watermarks()).await
    }

    fn list_local_watermarks(&self) -> Vec<(Watermark, Time)> {
        let snapshot = self.registry.snapshot();
        let source_timestamps = snapshot
            .iter_source_metrics()
            .map(|(id, _, metrics)| (Watermark::LastEvent(id), &metrics.last_event_at));
        let sink_timestamps = snapshot
            .iter_sink_metrics()
            .map(|(id, _, metrics)| (Watermark::LastSuccess(id), &metrics.last_success_at));
        let timestamps = source_timestamps
            .chain(sink_timestamps)
            .chain([(Watermark::LastRetentionRun, &self.metrics.last_retention_run_at)]);
        timestamps
            .map(|(watermark, timestamp)| (watermark, timestamp.get()))
            .filter(|(_, time)| time.0 > 0)
            .collect()
    }
}
