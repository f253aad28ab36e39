//! The queues that have pending deliveries but are not running, by due time.

use std::collections::BTreeSet;

use hookrelay_model::{QueueId, Time};
use tokio::sync::oneshot;

/// The entries that are due last are dropped. Polling finds them again.
const MAX_ENTRIES: usize = 250_000;

/// Times are from the wall clock. An entry is a hint: an outdated one costs one read of the store.
#[derive(Default)]
pub struct QueueSchedule {
    entries: BTreeSet<(Time, QueueId)>,
    /// The time of the last poll, and the poller that waits until no entry is due by then.
    waiting_poller: Option<(Time, oneshot::Sender<()>)>,
}

impl QueueSchedule {
    pub fn insert(&mut self, due_at: Time, queue_id: QueueId) {
        self.entries.insert((due_at, queue_id));
        if self.entries.len() > MAX_ENTRIES {
            self.entries.pop_last();
        }
    }

    pub fn next_due_at(&self) -> Option<Time> {
        self.entries.first().map(|(due_at, _)| *due_at)
    }

    /// Removes and returns the queue that is due first, if it is due by `now`.
    pub fn pop_due(&mut self, now: Time) -> Option<QueueId> {
        self.next_due_at().filter(|due_at| *due_at <= now)?;
        self.entries.pop_first().map(|(_, queue_id)| queue_id)
    }

    /// Holds `done_sender` until the entries that are due by `now` have been removed. Otherwise the
    /// first queues of each poll could starve the last ones.
    pub fn hold_poller(&mut self, now: Time, done_sender: oneshot::Sender<()>) {
        self.waiting_poller = Some((now, done_sender));
    }

    /// Lets the poller continue if its entries have been removed.
    pub fn release_poller(&mut self, now: Time) {
        let next_due_at = self.next_due_at().unwrap_or(Time::NEVER);
        // Dropping the sender wakes the poller.
        self.waiting_poller.take_if(|(polled_at, _)| next_due_at > now.min(*polled_at));
    }
}
