//! Decides when several notifications are combined into one digest.

use std::time::Duration;

use crate::{Rate, Time};

/// A backlog becomes a digest if its last message would be delayed by more than this.
pub const CATCH_UP_THRESHOLD: Duration = Duration::from_mins(10);
/// A backlog that can be sent within this time never becomes a digest, regardless of its age.
const MIN_DRAIN_TIME: Duration = Duration::from_mins(1);
/// The limit for counting a backlog, and the maximum number of members of a catch-up digest.
pub const MAX_BACKLOG_COUNT: usize = 10_000;

/// Whether `oldest_age` plus the time to send `backlog_count` messages at `rate` exceeds
/// `CATCH_UP_THRESHOLD`, and that time exceeds `MIN_DRAIN_TIME`. Without a `rate`, `oldest_age`
/// alone must exceed the threshold, and each message counts as 1 s.
pub fn needs_catch_up(backlog_count: usize, oldest_age: Duration, rate: Option<Rate>) -> bool {
    let backlog_count = backlog_count.min(MAX_BACKLOG_COUNT) as u32;
    match rate {
        Some(rate) => {
            let drain_time = rate.period.saturating_mul(backlog_count) / rate.count.get();
            backlog_count > 1
                && drain_time > MIN_DRAIN_TIME
                && oldest_age.saturating_add(drain_time) > CATCH_UP_THRESHOLD
        }
        None => {
            oldest_age > CATCH_UP_THRESHOLD
                && Duration::from_secs(backlog_count.into()) > MIN_DRAIN_TIME
        }
    }
}

/// Returns the end of the digest window that contains `received_at`. Windows are aligned to the
/// Unix epoch, so they are the same on every node and after a restart.
pub fn compute_window_end(received_at: Time, window: Duration) -> Time {
    let window_ms = i64::try_from(window.as_millis()).unwrap_or(i64::MAX).max(1);
    Time(received_at.0 - received_at.0.rem_euclid(window_ms)) + window
}
