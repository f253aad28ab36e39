//! How an attempt ended, as reported to its destination queue.

use hookrelay_model::{
    Attempt, QueueId, Reason,
    policy::{AttemptRole, FlowControlSettings, Priority},
};
use hookrelay_sinks::Classification;
use hookrelay_store::{DeliveryProgress, DeliveryTransition, RoutingDecision};

/// State that is returned to the destination queue with the attempt's result.
#[derive(Clone, Copy)]
pub struct AttemptStart {
    pub queue_id: QueueId,
    /// The lease epoch under which the attempt started.
    pub lease_epoch: i64,
    /// How many of the queue's attempts had finished when this one started.
    pub finished_count_at_start: u64,
    pub role: AttemptRole,
    /// The priority with which the socket was acquired.
    pub priority: Priority,
    /// For `/ingest`, a hash of the URL's origin.
    pub origin_hash: Option<u64>,
}

pub struct FinishedAttempt {
    pub start: AttemptStart,
    pub delivery_row_id: i64,
    pub order_key: Option<i64>,
    pub progress: DeliveryProgress,
    pub size_bytes: usize,
    pub result: AttemptResult,
}

pub enum AttemptResult {
    /// A request was made. The queue's flow control decides the next state.
    Attempted {
        attempt: Attempt,
        classification: Classification,
        flow_settings: FlowControlSettings,
    },
    /// The address filter blocked the connection. This does not affect the sink's circuit breaker.
    Blocked(Attempt),
    NotSent(NotSent),
}

/// Why an attempt ended without a request.
pub enum NotSent {
    /// The next state is already known. The string is a human-readable reason.
    Decided(DeliveryTransition, Option<String>),
    /// The store or the lease is unavailable. The delivery's state is unchanged.
    Postponed,
}

impl NotSent {
    pub fn dead(reason: Reason, detail: impl ToString) -> Self {
        Self::Decided(DeliveryTransition::Dead(reason), Some(detail.to_string()))
    }
}

impl From<RoutingDecision> for NotSent {
    fn from(decision: RoutingDecision) -> Self {
        match decision {
            RoutingDecision::Dead(reason, detail) => Self::dead(reason, detail),
            RoutingDecision::Filtered(reason, rule) => {
                Self::Decided(DeliveryTransition::Filtered(reason), rule)
            }
            RoutingDecision::Send | RoutingDecision::DigestAt(_) => Self::Postponed,
        }
    }
}
