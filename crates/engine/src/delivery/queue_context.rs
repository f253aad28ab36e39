//! The dispatcher state that a destination queue borrows for one step.

use std::sync::Arc;

use hookrelay_model::{Time, policy::FlowControlSettings};
use hookrelay_registry::{Destination, Snapshot};
use hookrelay_store::DeliveryOutcome;

use super::{
    attempt::AttemptRunner, queue_schedule::QueueSchedule, resource_limiter::ResourceLimiter,
    store_tasks::StoreTasks,
};
use crate::telemetry::Signals;

/// The components that do a queue's I/O. None of their calls blocks the dispatcher.
pub struct QueueWorkers {
    pub attempt_runner: Arc<AttemptRunner>,
    pub store_tasks: Arc<StoreTasks>,
    pub signals: Arc<Signals>,
    /// Queues an outcome for the next commit.
    pub record_outcome: Box<dyn Fn(DeliveryOutcome) + Send + Sync>,
}

/// The shared state that a queue can use during one step.
pub struct QueueContext<'a> {
    pub workers: &'a QueueWorkers,
    pub snapshot: &'a Arc<Snapshot>,
    pub limiter: &'a mut ResourceLimiter,
    pub schedule: &'a mut QueueSchedule,
    /// The monotonic time, for waits and rates.
    pub now: Time,
    /// The wall time, for due times in the store.
    pub wall_now: Time,
    /// `None` if the sink is not configured.
    pub settings: Option<(Destination<'a>, FlowControlSettings)>,
    /// The lease epoch, or `None` if the queue must not start attempts.
    pub lease_epoch: Option<i64>,
}
