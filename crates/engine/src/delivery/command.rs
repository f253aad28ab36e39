//! The messages that the dispatcher handles, and the handle that sends them.

use std::{collections::HashSet, sync::Arc};

use hookrelay_model::{DestinationKind, QueueId, SinkId, Time};
use hookrelay_store::{DueDeliveries, Lease, StoreError};
use tokio::sync::{Notify, mpsc, oneshot};

use super::{
    attempt_result::FinishedAttempt,
    job::Job,
    prefetch_buffer::{FetchLimits, ReservedDeliveries},
};
use crate::cluster::ClusterEvent;

pub enum Command {
    Committed(CommitNotification),
    AttemptFinished(Box<FinishedAttempt>),
    DueDeliveriesFound(QueueId, Result<DueDeliveries, StoreError>, FetchLimits),
    JobsLoaded(QueueId, ReservedDeliveries, Result<Vec<Job>, StoreError>),
    StoreTaskDone(QueueId),
    /// The store has deliveries for these queues, due at these times. Responds on the channel once
    /// the queues that are due have been loaded.
    QueuesPolled(DestinationKind, Vec<(QueueId, Time)>, oneshot::Sender<()>),
    /// Another node stored a delivery for this queue.
    DeliveriesDue(QueueId),
    /// The queues of these sinks must end their 429, circuit breaker and retry delays.
    EndWaits(Vec<SinkId>),
    DeliveriesChanged(Vec<QueueId>),
    SetPausedSinks(HashSet<SinkId>),
    Reconfigured,
    /// All leases that this node holds.
    SetLeases(Vec<Lease>),
    /// Responds on the channel once every earlier command has taken effect.
    Barrier(oneshot::Sender<()>),
    /// Responds on the channel once no attempt is in flight or awaiting its outcome commit.
    Stop(oneshot::Sender<()>),
}

impl From<ClusterEvent> for Command {
    fn from(event: ClusterEvent) -> Self {
        match event {
            ClusterEvent::LeasesChanged(leases) => Self::SetLeases(leases),
            ClusterEvent::DeliveriesChanged(queue_ids) => Self::DeliveriesChanged(queue_ids),
            ClusterEvent::DeliveriesDue(queue_id) => Self::DeliveriesDue(queue_id),
            ClusterEvent::WaitsEnded(sink_ids) => Self::EndWaits(sink_ids),
        }
    }
}

/// The effects of one commit on the destination queues.
#[derive(Default)]
pub struct CommitNotification {
    /// The queue id and delivery row id of each committed outcome.
    pub recorded_outcomes: Vec<(QueueId, i64)>,
    /// Queues in which the next delivery of an order key became due.
    pub unblocked_queue_ids: Vec<QueueId>,
    /// The queue id and due time of each committed retry or digest.
    pub scheduled_reads: Vec<(QueueId, Time)>,
    pub new_jobs: Vec<(QueueId, Job)>,
}

/// Sends commands to the dispatcher, which handles them in the order sent.
#[derive(Clone)]
pub struct DispatcherHandle {
    sender: mpsc::UnboundedSender<Command>,
    /// Indexed by `DestinationKind`.
    poll_triggers: Arc<[Notify; 2]>,
}

impl DispatcherHandle {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Command>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self { sender, poll_triggers: Arc::default() }, receiver)
    }

    pub fn send(&self, command: Command) {
        // Sending fails only after the dispatcher has stopped.
        self.sender.send(command).ok();
    }

    /// Makes the store be polled immediately for the queues of `kind`.
    pub fn request_poll(&self, kind: DestinationKind) {
        self.poll_triggers[kind as usize].notify_one();
    }

    pub fn request_full_poll(&self) {
        DestinationKind::ALL.into_iter().for_each(|kind| self.request_poll(kind));
    }

    pub async fn wait_for_poll_request(&self, kind: DestinationKind) {
        self.poll_triggers[kind as usize].notified().await;
    }

    /// Waits until the dispatcher has handled every command sent so far.
    pub async fn flush(&self) {
        let (done_sender, done_receiver) = oneshot::channel();
        self.send(Command::Barrier(done_sender));
        done_receiver.await.ok();
    }
}
