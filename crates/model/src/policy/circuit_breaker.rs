//! A circuit breaker that distinguishes a sink outage from invalid payloads.

use std::time::Duration;

use super::{AttemptObservation, AttemptRole, RetryPolicy};
use crate::{ResponseClass, Time};

/// The number of different deliveries that must fail consecutively to open the circuit breaker.
const FAILURE_THRESHOLD: usize = 5;
const MAX_PROBE_DELAY: Duration = Duration::from_mins(5);
/// A 500 may be caused by the payload, so a delivery that has not been attempted may probe after
/// this delay.
const FAST_PROBE_DELAY: Duration = Duration::from_millis(100);
/// After this many failed probes, 500s are attributed to the sink and probes use the normal
/// backoff.
const MAX_FAST_PROBES: u32 = 250;

#[derive(Clone, Debug, Default)]
pub struct CircuitBreaker {
    /// The deliveries that failed since the last healthy response.
    failed_row_ids: Vec<i64>,
    open_state: Option<OpenState>,
}

#[derive(Clone, Copy, Debug)]
struct OpenState {
    opened_at: Time,
    failed_probe_count: u32,
    probe_at: Time,
    /// When a delivery that has not been attempted may probe. Never after `probe_at`.
    unattempted_probe_at: Time,
}

impl CircuitBreaker {
    /// Records a sink failure. `is_overtaken` is whether the sink has accepted a later delivery.
    pub fn record_failure(
        &mut self,
        observation: &AttemptObservation,
        is_overtaken: bool,
        retry_policy: &RetryPolicy,
        now: Time,
        jitter: f64,
    ) {
        let is_probe = matches!(observation.role, AttemptRole::Probe | AttemptRole::SoleProbe);
        let should_open = self.open_state.is_none()
            && self.count_failure(observation, is_overtaken) >= FAILURE_THRESHOLD;
        let (opened_at, failed_probe_count) = match self.open_state {
            Some(open_state) if is_probe => {
                (open_state.opened_at, open_state.failed_probe_count.saturating_add(1))
            }
            None if should_open => (now, 0),
            _ => return,
        };
        self.failed_row_ids.clear();
        let retry_after = observation.retry_after.unwrap_or_default().min(retry_policy.max_delay);
        let probe_delay = retry_policy
            .compute_backoff(failed_probe_count, jitter)
            .max(retry_after)
            .min(MAX_PROBE_DELAY);
        let unattempted_probe_delay = match observation.response_class {
            ResponseClass::InternalError if failed_probe_count < MAX_FAST_PROBES => {
                probe_delay.min(retry_policy.initial_delay.min(FAST_PROBE_DELAY).max(retry_after))
            }
            _ => probe_delay,
        };
        let (probe_at, unattempted_probe_at) = (now + probe_delay, now + unattempted_probe_delay);
        self.open_state =
            Some(OpenState { opened_at, failed_probe_count, probe_at, unattempted_probe_at });
    }

    /// Returns the number of consecutive failures. An overtaken delivery that keeps failing is
    /// probably invalid, and would otherwise reopen the breaker on every round of retries.
    fn count_failure(&mut self, observation: &AttemptObservation, is_overtaken: bool) -> usize {
        let is_payload_suspect = is_overtaken
            && (observation.is_retry || observation.response_class == ResponseClass::InternalError);
        if !is_payload_suspect && !self.failed_row_ids.contains(&observation.row_id) {
            self.failed_row_ids.push(observation.row_id);
        }
        self.failed_row_ids.len()
    }

    pub fn open_since(&self) -> Option<Time> {
        self.open_state.map(|open_state| open_state.opened_at)
    }

    /// Returns when the next probe is allowed, or `None` while the circuit breaker is closed.
    pub fn next_probe_at(&self, has_unattempted: bool) -> Option<Time> {
        self.open_state.map(|open_state| {
            if has_unattempted { open_state.unattempted_probe_at } else { open_state.probe_at }
        })
    }

    /// If the breaker is open, allows a probe at `now`.
    pub fn allow_probe(&mut self, now: Time) {
        if let Some(open_state) = &mut self.open_state {
            (open_state.probe_at, open_state.unattempted_probe_at) = (now, now);
        }
    }

    /// Like `allow_probe`, and also restarts the outage timer and the backoff.
    pub fn restart_probes(&mut self, now: Time) {
        if let Some(open_state) = &mut self.open_state {
            (open_state.opened_at, open_state.failed_probe_count) = (now, 0);
        }
        self.allow_probe(now);
    }

    pub fn close(&mut self) {
        self.failed_row_ids.clear();
        self.open_state = None;
    }
}
