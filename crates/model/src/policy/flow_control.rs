//! Decides whether a destination queue may send, from its rate limit, 429 responses and circuit
//! breaker. Every `Time` is from the monotonic clock.

use std::time::Duration;

use super::{
    AttemptObservation, AttemptRole, RetryPolicy, RetryUsage, circuit_breaker::CircuitBreaker,
    refusals::RefusalTracker, token_bucket::TokenBucket,
};
use crate::{Rate, Reason, ResponseClass, Time};

/// The limits of a queue. They are passed to each call, because a config reload can change them at
/// any time.
#[derive(Clone, Copy, Debug)]
pub struct FlowControlSettings {
    pub rate: Option<Rate>,
    pub retry_policy: RetryPolicy,
    /// How long the circuit breaker may stay open before pending deliveries become dead. `None`
    /// disables the breaker.
    pub outage_limit: Option<Duration>,
    pub is_paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendPermission {
    Allowed,
    /// One delivery may be sent, to test whether the sink has recovered.
    Probe,
    /// The rate limit allows the next attempt at this time.
    RateLimited(Time),
    /// Nothing may be sent before this time, because of a pause, a 429 or the circuit breaker.
    Blocked(Time),
    /// The circuit breaker has been open for longer than `outage_limit`.
    GiveUp,
}

/// The next state of a delivery after an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RetryDecision {
    Delivered,
    Retry { delay: Duration, retry_usage: RetryUsage },
    Dead(Reason),
}

#[derive(Clone, Debug, Default)]
pub struct FlowControl {
    token_bucket: TokenBucket,
    throttled_until: Time,
    waits_ended_at: Time,
    consecutive_throttle_count: u32,
    circuit_breaker: CircuitBreaker,
    refusal_tracker: RefusalTracker,
    finished_count: u64,
}

impl FlowControl {
    /// Creates the state of a queue taken over from another node, which may just have sent. It
    /// starts with one token: no burst, but no delay for the first delivery.
    pub fn after_takeover(rate: Option<Rate>, now: Time) -> Self {
        let bucket = rate.map(|rate| TokenBucket::with_one_token(rate, now)).unwrap_or_default();
        Self { token_bucket: bucket, ..Self::default() }
    }

    pub fn get_send_permission(
        &self,
        settings: &FlowControlSettings,
        has_unattempted: bool,
        now: Time,
    ) -> SendPermission {
        if settings.is_paused {
            return SendPermission::Blocked(Time::NEVER);
        }
        let outage = self.circuit_breaker.open_since().zip(settings.outage_limit);
        let give_up_at =
            outage.map_or(Time::NEVER, |(opened_at, outage_limit)| opened_at + outage_limit);
        if give_up_at <= now {
            return SendPermission::GiveUp;
        }
        let probe_at = outage.and(self.circuit_breaker.next_probe_at(has_unattempted));
        let blocked_until = self.throttled_until.max(probe_at.unwrap_or_default());
        let next_token_at =
            settings.rate.map_or(now, |rate| self.token_bucket.next_token_at(rate, now));
        match probe_at {
            _ if blocked_until > now => SendPermission::Blocked(blocked_until.min(give_up_at)),
            Some(_) if next_token_at > now => SendPermission::Blocked(next_token_at),
            Some(_) => SendPermission::Probe,
            None if next_token_at > now => SendPermission::RateLimited(next_token_at),
            None => SendPermission::Allowed,
        }
    }

    /// Acquires a token, and returns the value for [`AttemptObservation::finished_count_at_start`].
    pub fn start_attempt(&mut self, settings: &FlowControlSettings, now: Time) -> u64 {
        if let Some(rate) = settings.rate {
            self.token_bucket.acquire(rate, now);
        }
        self.finished_count
    }

    /// Records a finished attempt and decides the delivery's next state. `jitter` is from 0 to 1.
    pub fn finish_attempt(
        &mut self,
        observation: &AttemptObservation,
        settings: &FlowControlSettings,
        now: Time,
        jitter: f64,
    ) -> RetryDecision {
        self.finished_count += 1;
        let AttemptObservation { row_id, response_class, retry_after, .. } = *observation;
        let retry_policy = &settings.retry_policy;
        let is_refused_again =
            self.refusal_tracker.record_attempt(observation, self.finished_count);
        // A 429 shows neither an outage nor a recovery, so it leaves the breaker as it is.
        if response_class == ResponseClass::Throttled {
            // An earlier attempt may have used the sink's previous settings.
            if now.saturating_sub(observation.duration) >= self.waits_ended_at {
                self.apply_throttle(retry_after, retry_policy, now, jitter);
            }
            let retry_usage = observation.retry_usage;
            return RetryDecision::Retry { delay: Duration::ZERO, retry_usage };
        }
        self.consecutive_throttle_count = 0;
        if response_class.is_sink_failure() && settings.outage_limit.is_some() {
            let is_overtaken = self.refusal_tracker.is_overtaken(row_id);
            let breaker = &mut self.circuit_breaker;
            breaker.record_failure(observation, is_overtaken, retry_policy, now, jitter);
        } else {
            self.circuit_breaker.close();
        }
        let decision = match response_class {
            ResponseClass::Delivered => {
                // A delay means that the receiver's quota is exhausted, so the next request would
                // get a 429.
                let delay = retry_after.unwrap_or_default().min(retry_policy.max_delay);
                self.throttled_until = self.throttled_until.max(now + delay);
                return RetryDecision::Delivered;
            }
            ResponseClass::PayloadRejected => RetryDecision::Dead(Reason::Rejected),
            _ if is_refused_again && !self.is_circuit_breaker_open() => {
                RetryDecision::Dead(Reason::Rejected)
            }
            _ => self.plan_retry(observation, retry_policy, jitter),
        };
        if matches!(decision, RetryDecision::Dead(_)) {
            self.refusal_tracker.remove_delivery(row_id);
        }
        decision
    }

    fn plan_retry(
        &self,
        observation: &AttemptObservation,
        retry_policy: &RetryPolicy,
        jitter: f64,
    ) -> RetryDecision {
        let AttemptObservation { retry_usage, retry_after, duration, role, .. } = *observation;
        match role {
            AttemptRole::Probe | AttemptRole::OrderProbe if self.is_circuit_breaker_open() => {
                RetryDecision::Retry { delay: Duration::ZERO, retry_usage }
            }
            AttemptRole::OrderProbe => {
                let failure_count = retry_usage.attempt_count.saturating_sub(1);
                let delay = retry_policy.compute_backoff(failure_count, jitter);
                RetryDecision::Retry { delay, retry_usage }
            }
            _ => match retry_policy.plan_retry(retry_usage, duration, retry_after, jitter) {
                Some((delay, retry_usage)) => RetryDecision::Retry { delay, retry_usage },
                None => RetryDecision::Dead(Reason::RetriesExhausted),
            },
        }
    }

    fn apply_throttle(
        &mut self,
        retry_after: Option<Duration>,
        retry_policy: &RetryPolicy,
        now: Time,
        jitter: f64,
    ) {
        let is_already_throttled = self.throttled_until > now;
        let delay = match retry_after.filter(|retry_after| retry_after.as_millis() > 0) {
            Some(retry_after) => retry_after.min(retry_policy.max_delay),
            // 429s of concurrent attempts count once towards the backoff.
            None if is_already_throttled => return,
            None => retry_policy.compute_backoff(self.consecutive_throttle_count, jitter),
        };
        self.consecutive_throttle_count += u32::from(!is_already_throttled);
        self.throttled_until = self.throttled_until.max(now + delay);
    }

    /// Returns the remaining wait after a 429.
    pub fn get_throttle_delay(&self, now: Time) -> Duration {
        self.throttled_until.duration_since(now)
    }

    pub fn is_circuit_breaker_open(&self) -> bool {
        self.circuit_breaker.open_since().is_some()
    }

    /// Closes the circuit breaker on [`SendPermission::GiveUp`], so that later deliveries get a new
    /// `outage_limit`.
    pub fn give_up(&mut self) {
        self.circuit_breaker.close();
    }

    /// Allows a probe at `now` if the circuit breaker is open.
    pub fn allow_probe(&mut self, now: Time) {
        self.circuit_breaker.allow_probe(now);
    }

    /// Call this after deliveries were replayed or cancelled.
    pub fn handle_changed_deliveries(&mut self, now: Time) {
        self.circuit_breaker.restart_probes(now);
        self.refusal_tracker.clear_refusals();
    }

    /// Ends any wait for a 429 or for the next probe. The rate limit still applies.
    pub fn end_waits(&mut self, now: Time) {
        (self.throttled_until, self.consecutive_throttle_count) = (now, 0);
        self.waits_ended_at = now;
        self.circuit_breaker.restart_probes(now);
    }

    /// Returns whether a queue with the default state would send earlier than this one.
    pub fn is_limiting(&self, settings: &FlowControlSettings, now: Time) -> bool {
        let full_at = settings.rate.map_or(now, |rate| self.token_bucket.full_at(rate, now));
        self.is_circuit_breaker_open() || full_at.max(self.throttled_until) > now
    }
}
