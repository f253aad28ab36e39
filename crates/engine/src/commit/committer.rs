//! The queue of writes that wait for a commit.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use hookrelay_store::{DeliveryOutcome, InsertResult, StoreError};
use tokio::sync::{mpsc, oneshot};

use super::group::{IncomingEvent, WriteRequest, estimate_queued_bytes};

/// Limit on bytes queued for commit. A client disconnect releases its body buffer, but its event
/// stays in this channel.
const MAX_QUEUED_BYTES: usize = 64 << 20;

/// Clones share the queue.
#[derive(Clone)]
pub struct Committer {
    event_sender: mpsc::UnboundedSender<WriteRequest>,
    /// The same channel as `event_sender`, unless the store supports parallel writers.
    outcome_sender: mpsc::UnboundedSender<WriteRequest>,
    queued_bytes: Arc<AtomicUsize>,
}

/// The receiving end of a [`Committer`].
pub struct WriteQueue {
    pub receiver: mpsc::UnboundedReceiver<WriteRequest>,
    /// The reader subtracts the size of the events that it takes from `receiver`.
    pub queued_bytes: Arc<AtomicUsize>,
}

impl Committer {
    /// Each returned queue needs its own writer task.
    pub fn new(has_parallel_writers: bool) -> (Self, Vec<WriteQueue>) {
        let (event_sender, event_receiver) = mpsc::unbounded_channel();
        let (outcome_sender, outcome_receiver) =
            has_parallel_writers.then(mpsc::unbounded_channel).unzip();
        let outcome_sender = outcome_sender.unwrap_or_else(|| event_sender.clone());
        let queued_bytes = Arc::<AtomicUsize>::default();
        let receivers = [event_receiver].into_iter().chain(outcome_receiver);
        let write_queues = receivers
            .map(|receiver| WriteQueue { receiver, queued_bytes: queued_bytes.clone() })
            .collect();
        (Self { event_sender, outcome_sender, queued_bytes }, write_queues)
    }

    pub async fn commit_events(
        &self,
        events: Vec<IncomingEvent>,
    ) -> Result<Vec<InsertResult>, StoreError> {
        if self.queued_bytes.load(Relaxed) > MAX_QUEUED_BYTES {
            return Err(StoreError::Unavailable(
                "the commit queue is over its limit of 64 MiB".into(),
            ));
        }
        self.queued_bytes.fetch_add(estimate_queued_bytes(&events), Relaxed);
        let (result_sender, result_receiver) = oneshot::channel();
        self.event_sender.send(WriteRequest::Events(events, result_sender)).ok();
        result_receiver
            .await
            .unwrap_or_else(|_| Err(StoreError::Unavailable("the relay has stopped".into())))
    }

    /// Queues `outcome`. Its write is retried until it commits.
    pub fn record_outcome(&self, outcome: DeliveryOutcome) {
        self.outcome_sender.send(WriteRequest::Outcome(outcome.into())).ok();
    }
}
