use std::time::Duration;

use crate::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RetryPolicy {
    pub initial_delay: Duration,
    pub max_delay: Duration,
    pub give_up_after: Duration,
    pub max_attempts: Option<u32>,
}

impl Default for RetryPolicy {
    fn default() -> Self {
        Self {
            initial_delay: Duration::from_secs(5),
            max_delay: Duration::from_hours(1),
            give_up_after: Duration::from_hours(72),
            max_attempts: None,
        }
    }
}

/// The attempts and time that count towards `retry.attempts` and `retry.give_up_after`.
///
/// `elapsed` is the sum of attempt durations and scheduled delays, not wall-clock time. It excludes
/// pauses, an open circuit breaker and relay downtime.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryUsage {
    pub attempt_count: u32,
    pub elapsed: Duration,
}

impl RetryPolicy {
    /// Returns the exponential delay after `failure_count` earlier failures. `jitter` (0 to 1)
    /// reduces it by up to 25%, so that deliveries that failed together are not retried together.
    pub fn compute_backoff(&self, failure_count: u32, jitter: f64) -> Duration {
        let base_delay = self
            .initial_delay
            .saturating_mul(2u32.saturating_pow(failure_count))
            .min(self.max_delay);
        base_delay - (base_delay / 4).mul_f64(jitter)
    }

    /// Returns the delay before the next attempt and the usage after that delay, or `None` to give
    /// up. The last attempt is scheduled at `give_up_after`.
    pub fn plan_retry(
        &self,
        usage: RetryUsage,
        attempt_duration: Duration,
        retry_after: Option<Duration>,
        jitter: f64,
    ) -> Option<(Duration, RetryUsage)> {
        let attempt_count = usage.attempt_count.saturating_add(1);
        let elapsed = usage.elapsed.saturating_add(attempt_duration);
        if elapsed >= self.give_up_after
            || self.max_attempts.is_some_and(|max_attempts| attempt_count >= max_attempts)
        {
            return None;
        }
        let backoff =
            self.compute_backoff(usage.attempt_count, jitter).min(self.give_up_after - elapsed);
        // `retry_after` is capped at `max_delay`, so that a receiver cannot delay a delivery
        // indefinitely.
        let delay = backoff.max(retry_after.unwrap_or_default().min(self.max_delay));
        Some((delay, RetryUsage { attempt_count, elapsed: elapsed.saturating_add(delay) }))
    }
}

/// Parses a `Retry-After` value: seconds, with or without a fraction, or an HTTP date.
pub fn parse_retry_after(value: &str, now: Time) -> Option<Duration> {
    let value = value.trim();
    if value.starts_with(|first_character: char| first_character.is_ascii_digit()) {
        return Some(Duration::try_from_secs_f64(value.parse().ok()?).unwrap_or(Duration::MAX));
    }
    Some(Time::from_http_date(value)?.duration_since(now))
}
