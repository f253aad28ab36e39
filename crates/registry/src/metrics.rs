//! The counters of each source and sink since this node started. Recording costs a few atomic
//! additions.

use std::{
    sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use hookrelay_model::{Attempt, ResponseClass, Time};

use strum::{EnumCount, IntoStaticStr, VariantArray};

/// The result of an incoming request, or of each event in it.
#[derive(Clone, Copy, Debug, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum IntakeResult {
    Accepted,
    Duplicate,
    Rejected,
    TooLarge,
    RateLimited,
    Invalid,
    Unavailable,
}

#[derive(Default)]
pub struct SourceMetrics {
    intake_results: [Counter; IntakeResult::COUNT],
    pub last_event_at: AtomicTimestamp,
}

#[derive(Default)]
pub struct SinkMetrics {
    pub delivered: Counter,
    pub failed: Counter,
    pub throttled: Counter,
    pub dead: Counter,
    pub attempt_duration: Histogram,
    /// The latency from receiving an event to delivering it.
    pub delivery_latency: Histogram,
    pub last_success_at: AtomicTimestamp,
}

impl SourceMetrics {
    pub fn record_result(&self, result: IntakeResult) {
        self.intake_results[result as usize].add(1);
    }

    pub fn result_counts(&self) -> impl Iterator<Item = (IntakeResult, u64)> {
        IntakeResult::VARIANTS.iter().copied().zip(self.intake_results.iter().map(Counter::get))
    }

    pub fn record_stored_event(&self, is_duplicate: bool, now: Time) {
        self.record_result(if is_duplicate {
            IntakeResult::Duplicate
        } else {
            IntakeResult::Accepted
        });
        self.last_event_at.advance_to(now);
    }
}

impl SinkMetrics {
    pub fn record_attempt(
        &self,
        attempt: &Attempt,
        response_class: ResponseClass,
        received_at: Time,
    ) {
        self.attempt_duration.observe(attempt.duration);
        match response_class {
            ResponseClass::Delivered => {
                self.delivered.add(1);
                self.delivery_latency
                    .observe(attempt.started_at.duration_since(received_at) + attempt.duration);
                self.last_success_at.advance_to(attempt.started_at);
            }
            ResponseClass::Throttled => self.throttled.add(1),
            _ => self.failed.add(1),
        }
    }
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The time of the latest occurrence of something.
#[derive(Default)]
pub struct AtomicTimestamp(AtomicI64);

impl AtomicTimestamp {
    pub fn advance_to(&self, time: Time) {
        if self.get() < time {
            self.0.store(time.0, Relaxed);
        }
    }

    pub fn get(&self) -> Time {
        Time(self.0.load(Relaxed))
    }
}

const BUCKET_BOUNDS_MS: [u64; 12] =
    [1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 60_000, 600_000, 3_600_000];

#[derive(Default)]
pub struct Histogram {
    counts: [Counter; BUCKET_BOUNDS_MS.len() + 1],
    sum_micros: Counter,
}

impl Histogram {
    pub fn observe(&self, duration: Duration) {
        let micros = duration.as_micros() as u64;
        self.counts[BUCKET_BOUNDS_MS.partition_point(|bound| bound * 1000 < micros)].add(1);
        self.sum_micros.add(micros);
    }

    /// Yields each bucket's upper bound in seconds and its cumulative count. The last bucket has no
    /// bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<f64>, u64)> {
        let bounds = BUCKET_BOUNDS_MS.iter().map(|bound| Some(*bound as f64 / 1e3)).chain([None]);
        bounds.zip(self.counts.iter().scan(0, |sum, count| {
            *sum += count.get();
            Some(*sum)
        }))
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_micros.get() as f64 / 1e6
    }
}
