//! Pure decisions on when to send, wait and give up. Time and randomness are arguments, so tests
//! are deterministic.

mod address_filter;
mod alert_state;
mod attempt_observation;
mod catch_up;
mod circuit_breaker;
mod fair_buffer;
mod fair_quota;
mod flow_control;
mod priority_quota;
mod refusals;
mod retry;
#[cfg(test)]
mod tests;
mod token_bucket;

pub use address_filter::{AddressFilter, BlockedAddress, is_loopback};
pub use alert_state::{AlertState, Notice};
pub use attempt_observation::{AttemptObservation, AttemptRole};
pub use catch_up::{CATCH_UP_THRESHOLD, MAX_BACKLOG_COUNT, compute_window_end, needs_catch_up};
pub use fair_buffer::FairBuffer;
pub use fair_quota::FairQuota;
pub use flow_control::{FlowControl, FlowControlSettings, RetryDecision, SendPermission};
pub use priority_quota::{Priority, PriorityQuota};
pub use retry::{RetryPolicy, RetryUsage, parse_retry_after};
pub use token_bucket::TokenBucket;
