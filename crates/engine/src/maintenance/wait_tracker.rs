//! Measures how long each sink's oldest delivery has waited, for the signal `delivery-stale`.

use std::{collections::HashMap, ops::Range, time::Duration};

use hookrelay_model::{SinkId, Time};

/// The wall clock and the monotonic clock at one check.
#[derive(Clone, Copy)]
pub struct CheckTime {
    pub wall: Time,
    pub monotonic: Time,
}

#[derive(Default)]
pub struct WaitTracker {
    waits: HashMap<SinkId, Wait>,
    last_check: Option<CheckTime>,
    /// The wall times that the last backward step of the clock repeats. Row ids do not decrease, so
    /// one in this range does not give its delivery's age.
    repeated_times: Range<Time>,
}

#[derive(Clone, Copy)]
struct Wait {
    /// The stored wall time from which the oldest delivery has waited.
    stored_start: Time,
    /// The monotonic time before which no wait counts. An old delivery that was replayed, resumed
    /// or found after a restart has not waited since `stored_start`.
    counted_from: Time,
    /// The monotonic time at which the wait began, as of the last check. It measures the wait after a
    /// backward step of the clock.
    latest_start: Time,
}

impl Wait {
    fn compute_duration(&self, now: CheckTime) -> Duration {
        (now.wall.duration_since(self.stored_start))
            .min(now.monotonic.duration_since(self.counted_from))
            .max(now.monotonic.duration_since(self.latest_start))
    }
}

impl WaitTracker {
    /// Returns the wait of each sink in `stored_starts`. For a sink that `is_stale` already, the
    /// time before a restart counts too.
    pub fn measure_waits(
        &mut self,
        stored_starts: HashMap<SinkId, Time>,
        is_stale: impl Fn(SinkId) -> bool,
        now: CheckTime,
    ) -> HashMap<SinkId, Duration> {
        if let Some(last_check) = self.last_check.filter(|check| now.wall < check.wall) {
            let unstepped_time =
                last_check.wall + now.monotonic.duration_since(last_check.monotonic);
            self.repeated_times = now.wall..unstepped_time.max(self.repeated_times.end);
        }
        let build_wait = |(sink_id, stored_start): (SinkId, Time)| {
            let counted_from = match self.waits.get(&sink_id) {
                Some(wait) if stored_start == wait.stored_start => return (sink_id, *wait),
                Some(wait) if stored_start > wait.stored_start => wait.counted_from,
                Some(wait) => now.monotonic.saturating_sub(wait.compute_duration(now)),
                None if is_stale(sink_id) => Time(0),
                None => self.last_check.unwrap_or(now).monotonic,
            };
            let is_age_unknown =
                stored_start > now.wall || self.repeated_times.contains(&stored_start);
            let latest_start = match self.waits.get(&sink_id) {
                Some(wait) if is_age_unknown => wait.latest_start,
                _ => now.monotonic,
            };
            (sink_id, Wait { stored_start, counted_from, latest_start })
        };
        self.waits = stored_starts.into_iter().map(build_wait).collect();
        self.last_check = Some(now);
        let measure_wait = |(sink_id, wait): (&SinkId, &mut Wait)| {
            let duration = wait.compute_duration(now);
            wait.latest_start = now.monotonic.saturating_sub(duration);
            (*sink_id, duration)
        };
        self.waits.iter_mut().map(measure_wait).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wait_continues_after_the_clock_has_caught_up_with_a_backward_step() {
        let (mut tracker, sink_id) = (WaitTracker::default(), SinkId(1));
        let mut measure_seconds = |seconds: [i64; 3]| {
            let [stored_start, wall, monotonic] = seconds.map(|seconds| Time(seconds * 1000));
            let stored_starts = HashMap::from([(sink_id, stored_start)]);
            let now = CheckTime { wall, monotonic };
            tracker.measure_waits(stored_starts, |_| false, now)[&sink_id].as_secs()
        };
        assert_eq!(measure_seconds([5000, 5000, 0]), 0);
        assert_eq!(measure_seconds([5000, 1410, 10]), 10);
        // Accepted just before the step.
        assert_eq!(measure_seconds([5005, 5100, 3700]), 3700);
        // Accepted after the clock had caught up.
        assert_eq!(measure_seconds([5090, 5110, 3710]), 20);
    }
}
