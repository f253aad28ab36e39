//! What flow control needs to know about a finished attempt.

use std::time::Duration;

use super::RetryUsage;
use crate::ResponseClass;

/// Why an attempt was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptRole {
    /// The delivery was due.
    Regular,
    /// It tests whether the sink has recovered, and does not count towards the retry limits.
    Probe,
    /// A probe with the only candidate. It counts, so that an invalid delivery becomes dead.
    SoleProbe,
    /// It sends the oldest failed delivery early, so that a newer one cannot overtake it if the
    /// sink has recovered. It does not count towards the retry limits.
    OrderProbe,
}

#[derive(Clone, Copy, Debug)]
pub struct AttemptObservation {
    /// The delivery's row id. Later deliveries have larger ids.
    pub row_id: i64,
    pub response_class: ResponseClass,
    /// The delay that the receiver requested.
    pub retry_after: Option<Duration>,
    /// The queue's count of finished attempts when this attempt started.
    pub finished_count_at_start: u64,
    pub duration: Duration,
    /// The usage before this attempt.
    pub retry_usage: RetryUsage,
    /// Whether the delivery was attempted since it was accepted or last replayed.
    pub is_retry: bool,
    pub role: AttemptRole,
}
