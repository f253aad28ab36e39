//! Deletes expired history, oldest first, and sleeps between batches so that intake is not starved.

use std::{sync::Arc, time::Duration};

use hookrelay_model::{EventId, SignalCode};
use hookrelay_registry::{Registry, metrics::Counter};
use hookrelay_store::{PruneTarget, Store, StoreError};
use tokio::time::{Instant, sleep};

use crate::{
    clock::Clock,
    task::{LastRun, Task},
    telemetry::{Metrics, Signals, StoreHealth},
};

const MAX_RUN_INTERVAL: Duration = Duration::from_mins(1);
/// Limits one run, so that payload pruning is not starved by a large backlog of expired events.
const MAX_BATCHES_PER_RUN: usize = 50;

pub struct RetentionTask {
    store: Store,
    clock: Clock,
    registry: Registry,
    signals: Arc<Signals>,
    metrics: Arc<Metrics>,
    store_health: Arc<StoreHealth>,
    event_cursor: PruneCursor,
    payload_cursor: PruneCursor,
    /// When a run last finished with nothing left to prune.
    last_run_at: Option<Instant>,
    /// Whether the last run stopped at `MAX_BATCHES_PER_RUN`.
    is_behind: bool,
}

impl RetentionTask {
    pub fn new(
        store: Store,
        clock: Clock,
        registry: Registry,
        signals: Arc<Signals>,
        metrics: Arc<Metrics>,
        store_health: Arc<StoreHealth>,
    ) -> Self {
        Self {
            store,
            clock,
            registry,
            signals,
            metrics,
            store_health,
            event_cursor: PruneCursor::new(PruneTarget::Events),
            payload_cursor: PruneCursor::new(PruneTarget::Payloads),
            last_run_at: None,
            is_behind: false,
        }
    }
}

impl Task for RetentionTask {
    async fn run(&mut self) -> Result<(), StoreError> {
        let failure_signal = SignalCode::RetentionFailed.into();
        let retention = self.registry.snapshot().config.retention;
        let Some(min_age) = retention.payload_retention.or(retention.event_retention) else {
            self.signals.resolve(&failure_signal);
            return Ok(());
        };
        let interval = (min_age / 100).min(MAX_RUN_INTERVAL);
        if self.last_run_at.is_some_and(|last_run_at| last_run_at.elapsed() < interval) {
            return Ok(());
        }
        let mut result = Ok(());
        for (cursor, max_age, counter) in [
            (&mut self.event_cursor, retention.event_retention, &self.metrics.pruned_events),
            (&mut self.payload_cursor, retention.payload_retention, &self.metrics.pruned_payloads),
        ] {
            let Some(max_age) = max_age else { continue };
            let end_row_id = EventId::min_row_id_at(self.clock.compute_cutoff(max_age));
            let has_more = cursor.prune_batches(&self.store, end_row_id, interval, counter).await;
            result = result.and(has_more.map(|has_more| self.is_behind |= has_more));
        }
        self.last_run_at = (!self.is_behind).then(Instant::now);
        match &result {
            Ok(()) => {
                self.metrics.last_retention_run_at.advance_to(self.clock.now());
                self.signals.resolve(&failure_signal);
            }
            // A store outage has its own signal.
            Err(error) if self.store_health.is_writable().await => {
                self.signals.raise(failure_signal, error)
            }
            Err(_) => {}
        }
        result
    }

    async fn wait_for_next_run(&mut self, interval: Duration, _last_run: LastRun) {
        if !std::mem::take(&mut self.is_behind) {
            sleep(interval).await;
        }
    }
}

/// The progress of pruning either events or payloads.
struct PruneCursor {
    target: PruneTarget,
    /// The remaining rows below this row id were skipped because they could not be pruned yet.
    next_row_id: i64,
    /// The earliest time to scan the skipped rows again.
    rescan_at: Instant,
    /// The time spent on batches that deleted nothing, since the last rescan.
    skipped_scan_time: Duration,
}

impl PruneCursor {
    fn new(target: PruneTarget) -> Self {
        Self {
            target,
            next_row_id: 0,
            rescan_at: Instant::now(),
            skipped_scan_time: Duration::ZERO,
        }
    }

    /// Prunes rows below `end_row_id`, adds their number to `counter`, and returns whether more
    /// remain.
    async fn prune_batches(
        &mut self,
        store: &Store,
        end_row_id: i64,
        interval: Duration,
        counter: &Counter,
    ) -> Result<bool, StoreError> {
        for _ in 0..MAX_BATCHES_PER_RUN {
            let started_at = Instant::now();
            let Some(pruned_batch) = store
                .retention()
                .prune_batch(self.target, self.next_row_id..=end_row_id - 1)
                .await?
            else {
                if self.rescan_at + self.skipped_scan_time * 50 <= started_at {
                    (self.next_row_id, self.rescan_at, self.skipped_scan_time) =
                        (0, started_at + interval, Duration::ZERO);
                }
                return Ok(false);
            };
            self.next_row_id = pruned_batch.last_row_id + 1;
            counter.add(pruned_batch.removed_count);
            if pruned_batch.removed_count == 0 {
                self.skipped_scan_time += started_at.elapsed();
            }
            sleep(started_at.elapsed() / 2).await;
        }
        Ok(true)
    }
}
