//! Keeps a queue with a concurrency of 1 in order through an outage, without letting one invalid
//! delivery block it.
//!
//! After a failure, the oldest failed delivery is tried again before any newer one. If it succeeds,
//! the sink has recovered, and all deliveries are sent oldest first. If it fails, the newer one is
//! sent.

use std::{collections::BTreeMap, time::Duration};

use hookrelay_model::Time;
use hookrelay_store::DueDelivery;

use super::job::Job;

const MAX_TRACKED_FAILURES: usize = 64;
/// A first attempt this soon after a failure needs no probe, because little can have changed.
const MIN_PROBE_GAP: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct OrderProbe {
    /// The oldest unordered deliveries that have failed since the sink was last healthy.
    failures: BTreeMap<i64, DueDelivery>,
    last_failure_at: Time,
    state: ProbeState,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum ProbeState {
    #[default]
    Idle,
    Requested,
    Loading(i64),
    /// The oldest failure was attempted, so the next delivery may be sent.
    Attempted,
}

impl OrderProbe {
    pub fn record_failure(&mut self, delivery: DueDelivery, now: Time) {
        self.last_failure_at = now;
        self.failures.insert(delivery.row_id, delivery);
        if self.failures.len() > MAX_TRACKED_FAILURES {
            self.failures.pop_last();
        }
    }

    /// Records a healthy response to the delivery `row_id`. Returns whether it shows that other
    /// deliveries failed because of an outage.
    pub fn record_healthy(&mut self, row_id: i64, is_urgent: bool) -> bool {
        let has_failed_before = self.failures.remove(&row_id).is_some();
        let has_other_failures = !std::mem::take(self).failures.is_empty();
        has_other_failures && (has_failed_before || is_urgent)
    }

    /// Returns the delivery to send before `next_job`, if any.
    pub fn request_probe(
        &mut self,
        next_job: Option<&Job>,
        is_breaker_open: bool,
        now: Time,
    ) -> Option<DueDelivery> {
        let oldest = *self.failures.first_key_value()?.1;
        let needs_probe = |job: &Job| {
            let is_burst = !is_breaker_open
                && job.progress.last_attempt_at.is_none()
                && now.duration_since(self.last_failure_at) < MIN_PROBE_GAP;
            job.id.row_id > oldest.row_id
                && job.order_key.is_none()
                && !job.progress.flags.is_urgent
                && !is_burst
        };
        if self.state == ProbeState::Idle && next_job.is_some_and(needs_probe) {
            self.state = ProbeState::Requested;
        }
        (self.state == ProbeState::Requested).then_some(oldest)
    }

    pub fn start_loading(&mut self, row_id: i64) {
        self.state = ProbeState::Loading(row_id);
    }

    /// Call this when a load found no delivery. The one that was requested is no longer pending.
    pub fn handle_empty_load(&mut self) {
        if let ProbeState::Loading(row_id) = self.state {
            self.failures.remove(&row_id);
        }
        self.cancel_loading();
    }

    /// Call this when the loaded delivery was discarded.
    pub fn cancel_loading(&mut self) {
        if matches!(self.state, ProbeState::Loading(_)) {
            self.state = ProbeState::Idle;
        }
    }

    /// Makes the oldest failure be attempted again, because its last attempt is outdated.
    pub fn restart(&mut self) {
        self.state = ProbeState::Idle;
    }

    /// Records the start of an attempt of `row_id`, and returns whether it is the probe.
    pub fn start_attempt(&mut self, row_id: i64) -> bool {
        let is_probe = self.state == ProbeState::Loading(row_id);
        self.state = if is_probe { ProbeState::Attempted } else { ProbeState::Idle };
        is_probe
    }
}
