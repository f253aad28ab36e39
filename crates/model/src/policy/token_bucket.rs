use std::time::Duration;

use crate::{CLOCK_STEP_THRESHOLD, Rate, Time};

/// A token bucket. It stores the used tokens, so that the default is a full bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TokenBucket {
    used_tokens: f64,
    updated_at: Time,
}

impl TokenBucket {
    pub fn with_one_token(rate: Rate, now: Time) -> Self {
        Self { used_tokens: (rate.count.get() - 1).into(), updated_at: now }
    }

    pub fn acquire(&mut self, rate: Rate, now: Time) {
        *self = Self { used_tokens: self.used_tokens_at(rate, now) + 1.0, updated_at: now };
    }

    /// Acquires a token, or returns the delay until one is available.
    pub fn try_acquire(&mut self, rate: Rate, now: Time) -> Result<(), Duration> {
        match self.next_token_at(rate, now).duration_since(now) {
            Duration::ZERO => {
                self.acquire(rate, now);
                Ok(())
            }
            delay => Err(delay),
        }
    }

    /// When the next token is available; `now` if one already is.
    pub fn next_token_at(&self, rate: Rate, now: Time) -> Time {
        now + compute_refill_time(
            rate,
            self.used_tokens_at(rate, now) + 1.0 - f64::from(rate.count.get()),
        )
    }

    pub fn full_at(&self, rate: Rate, now: Time) -> Time {
        now + compute_refill_time(rate, self.used_tokens_at(rate, now))
    }

    fn used_tokens_at(&self, rate: Rate, now: Time) -> f64 {
        // Otherwise a backward step of the wall clock would stop refills for its whole length.
        if self.updated_at.duration_since(now) > CLOCK_STEP_THRESHOLD {
            return 0.0;
        }
        let capacity = f64::from(rate.count.get());
        // A config reload may have lowered `capacity` below `used_tokens`.
        (self.used_tokens.min(capacity)
            - now.duration_since(self.updated_at).div_duration_f64(rate.period) * capacity)
            .max(0.0)
    }
}

fn compute_refill_time(rate: Rate, token_count: f64) -> Duration {
    let refill_ms = token_count * rate.period.as_secs_f64() * 1000.0 / f64::from(rate.count.get());
    // Subtract an epsilon, so that floating-point error does not add a millisecond.
    Duration::from_millis((refill_ms - 1e-6).ceil() as u64)
}
