//! Outcomes whose write reached a damaged page. Each is retried in a transaction of its own, so
//! that it fails no other write. Its queue keeps the delivery reserved meanwhile.

use std::{collections::VecDeque, time::Duration};

use hookrelay_store::{DeliveryOutcome, DeliveryTransition};
use tokio::time::Instant;

use super::group::{CommitGroup, WriteRequest};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRIES_PER_INTERVAL: usize = 256;

#[derive(Default)]
pub struct DeferredOutcomes {
    outcomes: VecDeque<DeliveryOutcome>,
    last_retry_at: Option<Instant>,
}

impl DeferredOutcomes {
    pub fn is_empty(&self) -> bool {
        self.outcomes.is_empty()
    }

    pub fn add_group(&mut self, group: CommitGroup) {
        for mut outcome in group.batch.outcomes {
            // A failed attempt has a row of its own, which may belong on the damaged page.
            outcome.attempt.take_if(|_| outcome.transition != DeliveryTransition::Delivered);
            self.outcomes.push_back(outcome);
        }
    }

    /// Removes the outcomes to retry now, and returns one group for each.
    pub fn take_due_groups(&mut self) -> Vec<CommitGroup> {
        if self.is_empty() || self.last_retry_at.is_some_and(|time| time.elapsed() < RETRY_INTERVAL)
        {
            return Vec::new();
        }
        self.last_retry_at = Some(Instant::now());
        let mut group = CommitGroup::default();
        for outcome in self.outcomes.drain(..self.outcomes.len().min(MAX_RETRIES_PER_INTERVAL)) {
            group.add_write(WriteRequest::Outcome(outcome.into()));
        }
        group.split_into_single_writes()
    }
}
