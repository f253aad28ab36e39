//! This node's metrics that belong to no single source or sink.

use hookrelay_registry::metrics::{AtomicTimestamp, Counter, Histogram};

#[derive(Default)]
pub struct Metrics {
    pub commit_duration: Histogram,
    pub pruned_payloads: Counter,
    pub pruned_events: Counter,
    pub(crate) last_retention_run_at: AtomicTimestamp,
    pub alerts_sent: Counter,
    pub alerts_failed: Counter,
}
