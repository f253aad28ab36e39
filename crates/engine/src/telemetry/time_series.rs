//! Time series for charts. Counter deltas are added to the store every few seconds, so an event
//! causes no extra write. A crash loses the unflushed counts.

use std::collections::HashMap;

use hookrelay_model::Time;
use hookrelay_registry::{
    Registry,
    metrics::{Histogram, IntakeResult},
};
use hookrelay_store::{DefinitionKind, Store, StoreError, get_bucket_index};

use crate::clock::Clock;

// The stored index of each series. The latency histogram's buckets start at `FIRST_LATENCY_INDEX`.
const RECEIVED_INDEX: usize = 0;
const DELIVERED_INDEX: usize = 1;
const FAILED_INDEX: usize = 2;
const DEAD_INDEX: usize = 3;
const FIRST_LATENCY_INDEX: usize = 4;
const SERIES_COUNT: usize = 32;

type CounterValues = HashMap<(DefinitionKind, i64), [u64; SERIES_COUNT]>;

pub struct TimeSeries {
    store: Store,
    clock: Clock,
    registry: Registry,
    /// The counter values at the last flush.
    persisted_counters: tokio::sync::Mutex<CounterValues>,
}

/// The counts for one time interval, summed over all nodes.
#[derive(Clone, Debug, Default)]
pub struct TimeBucket {
    pub start: Time,
    counts: [u64; SERIES_COUNT],
}

impl TimeBucket {
    pub fn sum(time_buckets: &[Self]) -> Self {
        let mut sum = Self::default();
        time_buckets.iter().for_each(|time_bucket| sum.add_counts(time_bucket.counts));
        sum
    }

    fn add_counts(&mut self, counts: impl IntoIterator<Item = u64>) {
        self.counts.iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
    }

    pub fn received_count(&self) -> u64 {
        self.counts[RECEIVED_INDEX]
    }

    pub fn delivered_count(&self) -> u64 {
        self.counts[DELIVERED_INDEX]
    }

    /// The number of failed attempts, not deliveries.
    pub fn failed_count(&self) -> u64 {
        self.counts[FAILED_INDEX]
    }

    pub fn dead_count(&self) -> u64 {
        self.counts[DEAD_INDEX]
    }

    /// Returns the `quantile` (0 to 1) of delivery latency in milliseconds, interpolated within a
    /// histogram bucket.
    pub fn latency_quantile_ms(&self, quantile: f64) -> Option<f64> {
        let histogram = Histogram::default();
        let bounds = histogram.buckets().map(|(bound, _)| bound);
        let buckets: Vec<_> = bounds.zip(&self.counts[FIRST_LATENCY_INDEX..]).collect();
        let rank =
            *buckets.last().filter(|(_, total_count)| **total_count > 0)?.1 as f64 * quantile;
        let (mut lower_bound, mut previous_count) = (0.0, 0.0);
        for (bound, count) in buckets {
            let (upper_bound, count) =
                (bound.map_or(lower_bound, |seconds| seconds * 1e3), *count as f64);
            if count >= rank {
                return Some(
                    lower_bound
                        + (upper_bound - lower_bound) * (rank - previous_count)
                            / (count - previous_count),
                );
            }
            (lower_bound, previous_count) = (upper_bound, count);
        }
        None
    }
}

impl TimeSeries {
    pub(crate) fn new(store: Store, clock: Clock, registry: Registry) -> Self {
        Self { store, clock, registry, persisted_counters: Default::default() }
    }

    /// Returns the latest `bucket_count` buckets of `bucket_minutes` each, oldest first.
    pub async fn list_buckets(
        &self,
        bucket_minutes: i64,
        bucket_count: i64,
    ) -> Result<Vec<TimeBucket>, StoreError> {
        let persisted_values = self.persisted_counters.lock().await;
        let first_bucket_index =
            get_bucket_index(self.clock.now(), bucket_minutes) + 1 - bucket_count;
        let build_empty_bucket = |bucket_index| TimeBucket {
            start: Time(bucket_index * bucket_minutes * 60_000),
            ..TimeBucket::default()
        };
        let mut time_buckets: Vec<_> = (first_bucket_index..first_bucket_index + bucket_count)
            .map(build_empty_bucket)
            .collect();
        for (bucket_index, series_index, count) in
            self.store.time_series().get_time_series(bucket_minutes).await?
        {
            let time_bucket = usize::try_from(bucket_index - first_bucket_index)
                .ok()
                .and_then(|index| time_buckets.get_mut(index));
            if let Some(sum) =
                time_bucket.and_then(|time_bucket| time_bucket.counts.get_mut(series_index))
            {
                *sum = count;
            }
        }
        if let Some(latest_bucket) = time_buckets.last_mut() {
            latest_bucket.add_counts(sum_deltas(&persisted_values, &self.read_counters()));
        }
        Ok(time_buckets)
    }

    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        let mut persisted_values = self.persisted_counters.lock().await;
        let values = self.read_counters();
        self.store
            .time_series()
            .add_time_series_counts(&sum_deltas(&persisted_values, &values), self.clock.now())
            .await?;
        *persisted_values = values;
        Ok(())
    }

    fn read_counters(&self) -> CounterValues {
        let (snapshot, mut values) = (self.registry.snapshot(), CounterValues::new());
        for (id, _, metrics) in snapshot.iter_source_metrics() {
            let accepted_entry = metrics
                .result_counts()
                .find(|(result, _)| matches!(result, IntakeResult::Accepted));
            values.entry((DefinitionKind::Source, id.0)).or_default()[RECEIVED_INDEX] =
                accepted_entry.map_or(0, |(_, count)| count);
        }
        for (id, _, metrics) in snapshot.iter_sink_metrics() {
            let counts = values.entry((DefinitionKind::Sink, id.0)).or_default();
            counts[DELIVERED_INDEX] = metrics.delivered.get();
            counts[FAILED_INDEX] = metrics.failed.get();
            counts[DEAD_INDEX] = metrics.dead.get();
            let latency_buckets =
                counts[FIRST_LATENCY_INDEX..].iter_mut().zip(metrics.delivery_latency.buckets());
            latency_buckets.for_each(|(value, (_, count))| *value = count);
        }
        values
    }
}

fn sum_deltas(previous: &CounterValues, current: &CounterValues) -> [u64; SERIES_COUNT] {
    let mut sum = TimeBucket::default();
    for (definition_key, counts) in current {
        let previous = previous.get(definition_key).copied().unwrap_or_default();
        sum.add_counts(
            counts.iter().zip(previous).map(|(current, previous)| current.saturating_sub(previous)),
        );
    }
    sum.counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_quantile_is_interpolated_within_its_bucket() {
        assert_eq!(TimeBucket::default().latency_quantile_ms(0.5), None);
        // 90 deliveries took 3 to 10 ms, and 10 took 100 to 300 ms.
        let mut time_bucket = TimeBucket::default();
        time_bucket.add_counts(
            [0; FIRST_LATENCY_INDEX].into_iter().chain([0, 0, 90, 90, 90]).chain([100; 8]),
        );
        assert!((3.0..10.0).contains(&time_bucket.latency_quantile_ms(0.5).unwrap()));
        assert_eq!(time_bucket.latency_quantile_ms(0.95), Some(200.0));
    }
}
