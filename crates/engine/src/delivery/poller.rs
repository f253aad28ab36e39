//! Polls the store for queues with pending deliveries that the dispatcher does not know about.

use std::time::Duration;

use hookrelay_model::{DestinationKind, QueueId};
use hookrelay_store::{Store, StoreError};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout},
};

use super::command::{Command, DispatcherHandle};
use crate::task::{LastRun, Task};

const QUEUES_PER_QUERY: usize = 2000;
/// The dispatcher loads this many queues in the order of their due times, before more are read.
const QUEUES_PER_COMMAND: usize = 100_000;
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub struct QueuePoller {
    store: Store,
    dispatcher: DispatcherHandle,
    kind: DestinationKind,
    /// The time that the last run spent in queries.
    query_duration: Duration,
}

impl QueuePoller {
    pub fn new(store: Store, dispatcher: DispatcherHandle, kind: DestinationKind) -> Self {
        Self { store, dispatcher, kind, query_duration: Duration::ZERO }
    }
}

impl Task for QueuePoller {
    /// Notifies the dispatcher of every queue of `kind` that has pending deliveries in the store.
    async fn run(&mut self) -> Result<(), StoreError> {
        let (first_queue_id, last_queue_id) = self.kind.queue_ids().into_inner();
        let (mut next_queue_id, mut queues) = (Some(first_queue_id), Vec::new());
        self.query_duration = Duration::ZERO;
        while let Some(queue_id) = next_queue_id {
            let started_at = Instant::now();
            let pending = self.store.pending();
            let page =
                pending.list_nonempty_queues(queue_id..=last_queue_id, QUEUES_PER_QUERY).await?;
            self.query_duration += started_at.elapsed();
            next_queue_id = (page.get(QUEUES_PER_QUERY - 1))
                .and_then(|(queue_id, _)| queue_id.0.checked_add(1).map(QueueId));
            queues.extend(page);
            if queues.len() >= QUEUES_PER_COMMAND || next_queue_id.is_none() && !queues.is_empty() {
                let (done_sender, done_receiver) = oneshot::channel();
                let queues = std::mem::take(&mut queues);
                self.dispatcher.send(Command::QueuesPolled(self.kind, queues, done_sender));
                done_receiver.await.ok();
            }
        }
        Ok(())
    }

    async fn wait_for_next_run(&mut self, interval: Duration, last_run: LastRun) {
        let delay = match last_run.has_failed {
            true => RETRY_DELAY,
            // Limit polling to a tenth of one connection's time, regardless of the queue count.
            false => interval.max(self.query_duration * 10),
        };
        timeout(delay, self.dispatcher.wait_for_poll_request(self.kind)).await.ok();
    }
}
