//! Distinguishes a 401 or 404 for one delivery from one for the whole sink.

use std::collections::HashMap;

use super::AttemptObservation;
use crate::ResponseClass;

/// A refusal that is not tracked is retried up to the retry limit.
const MAX_TRACKED_REFUSALS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub struct RefusalTracker {
    /// Row id to the queue's count of finished attempts at that delivery's latest refusal.
    refusals: HashMap<i64, u64>,
    max_accepted_row_id: i64,
    /// The largest `finished_count_at_start` of an accepted attempt.
    last_accepted_start: u64,
}

impl RefusalTracker {
    /// Records attempt number `finished_count`. Returns whether it is the delivery's second
    /// consecutive refusal, and the sink accepted a later delivery between the two.
    pub fn record_attempt(
        &mut self,
        observation: &AttemptObservation,
        finished_count: u64,
    ) -> bool {
        let AttemptObservation { row_id, response_class, .. } = *observation;
        let previous_refusal = match response_class {
            ResponseClass::Throttled => return false,
            _ if self.refusals.is_empty() => None,
            _ => self.refusals.remove(&row_id).filter(|_| observation.is_retry),
        };
        if response_class == ResponseClass::Delivered {
            self.max_accepted_row_id = self.max_accepted_row_id.max(row_id);
            self.last_accepted_start =
                self.last_accepted_start.max(observation.finished_count_at_start);
        }
        if response_class != ResponseClass::EndpointRejected {
            return false;
        }
        if self.refusals.len() < MAX_TRACKED_REFUSALS {
            self.refusals.insert(row_id, finished_count);
        }
        // An attempt that was in flight during the refusal may predate the token's expiry.
        self.is_overtaken(row_id)
            && previous_refusal.is_some_and(|refusal| refusal <= self.last_accepted_start)
    }

    /// Returns whether the sink has accepted a delivery after `row_id`.
    pub fn is_overtaken(&self, row_id: i64) -> bool {
        row_id < self.max_accepted_row_id
    }

    pub fn remove_delivery(&mut self, row_id: i64) {
        self.refusals.remove(&row_id);
    }

    pub fn clear_refusals(&mut self) {
        self.refusals = HashMap::new();
    }
}
