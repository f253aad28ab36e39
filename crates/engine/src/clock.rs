//! The wall clock, for times that are stored or shown, and the monotonic clock, for waits.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use hookrelay_model::{CLOCK_STEP_THRESHOLD, Time};
use parking_lot::Mutex;
use tokio::time::Instant;

const MAX_RECORDED_STEPS: usize = 1000;

/// Clones share their state.
#[derive(Clone, Debug)]
pub struct Clock(Arc<ClockState>);

#[derive(Debug)]
struct ClockState {
    started_at: Instant,
    /// Both clocks have this value at `started_at`.
    start_micros: i64,
    is_simulated: bool,
    /// If set, the wall clock is the monotonic clock plus `offset_micros`, and a step of this
    /// machine's clock has no effect.
    ignores_system_clock: AtomicBool,
    offset_micros: AtomicI64,
    step_log: Mutex<StepLog>,
}

#[derive(Debug, Default)]
struct StepLog {
    /// The wall clock minus the monotonic clock, when they were last compared.
    skew_ms: i64,
    backward_count: u64,
    /// The monotonic time and the length of each forward step, oldest first.
    forward_steps: VecDeque<(Time, Duration)>,
}

fn read_system_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}

impl Default for Clock {
    fn default() -> Self {
        Self::new(read_system_micros(), false)
    }
}

impl Clock {
    fn new(start_micros: i64, is_simulated: bool) -> Self {
        Self(Arc::new(ClockState {
            started_at: Instant::now(),
            start_micros,
            is_simulated,
            ignores_system_clock: is_simulated.into(),
            offset_micros: AtomicI64::new(0),
            step_log: Mutex::default(),
        }))
    }

    /// Returns a clock that starts at `time` and advances with Tokio's clock, which tests can
    /// fast-forward.
    pub fn simulated(time: Time) -> Self {
        Self::new(time.0 * 1000, true)
    }

    /// Steps the wall clock of a simulated clock. The monotonic clock is unaffected.
    pub fn step_wall_clock(&self, millis: i64) {
        self.0.offset_micros.fetch_add(millis * 1000, Relaxed);
    }

    /// Returns the wall time. On PostgreSQL it is the database's, so that all nodes agree.
    pub fn now(&self) -> Time {
        Time(self.now_micros() / 1000)
    }

    pub fn now_micros(&self) -> i64 {
        match self.0.ignores_system_clock.load(Relaxed) {
            true => self.get_monotonic_micros() + self.0.offset_micros.load(Relaxed),
            false => read_system_micros(),
        }
    }

    /// Returns a time that never steps. It must not be stored, or compared with a wall time.
    pub(crate) fn monotonic_now(&self) -> Time {
        Time(self.get_monotonic_micros() / 1000)
    }

    /// Returns a wall time before which everything is really older than `age`. Use it to delete
    /// old data, because a forward step makes recent data look old.
    pub(crate) fn compute_cutoff(&self, age: Duration) -> Time {
        let now = self.now();
        let (step_log, monotonic_now) = (self.detect_step(), self.monotonic_now());
        let recent_steps = (step_log.forward_steps.iter())
            .filter(|(stepped_at, _)| monotonic_now.duration_since(*stepped_at) <= age);
        recent_steps.fold(now.saturating_sub(age), |time, (_, step)| time.saturating_sub(*step))
    }

    pub(crate) fn count_backward_steps(&self) -> u64 {
        self.detect_step().backward_count
    }

    /// Adjusts the wall clock by the minimum that puts `remote_micros` between
    /// `requested_at_micros` and now, so that a slow response adds no error.
    pub(crate) fn synchronize(&self, requested_at_micros: i64, remote_micros: i64) {
        if self.0.is_simulated {
            return;
        }
        let mut step_log = self.0.step_log.lock();
        let now_micros = self.now_micros();
        let nearest_micros = remote_micros.max(requested_at_micros.min(now_micros));
        let error_micros = remote_micros - nearest_micros.min(now_micros);
        if self.0.ignores_system_clock.load(Relaxed) {
            self.0.offset_micros.fetch_add(error_micros, Relaxed);
        } else {
            let offset_micros = now_micros + error_micros - self.get_monotonic_micros();
            self.0.offset_micros.store(offset_micros, Relaxed);
            self.0.ignores_system_clock.store(true, Relaxed);
            // No stored time came from this machine's clock, so this is not a step.
            step_log.skew_ms = offset_micros / 1000;
        }
    }

    fn get_monotonic_micros(&self) -> i64 {
        self.0.start_micros + self.0.started_at.elapsed().as_micros() as i64
    }

    /// Records a step that happened since the last call.
    fn detect_step(&self) -> parking_lot::MutexGuard<'_, StepLog> {
        let mut step_log = self.0.step_log.lock();
        let monotonic_now = self.monotonic_now();
        let skew_ms = self.now().0 - monotonic_now.0;
        let step_ms = skew_ms - std::mem::replace(&mut step_log.skew_ms, skew_ms);
        let mut step = Duration::from_millis(step_ms.unsigned_abs());
        if step <= CLOCK_STEP_THRESHOLD {
            return step_log;
        }
        tracing::warn!(step_seconds = step_ms / 1000, "the clock stepped");
        if step_ms < 0 {
            step_log.backward_count += 1;
            return step_log;
        }
        // Counting the oldest step as part of this one can only delay a deletion.
        if step_log.forward_steps.len() == MAX_RECORDED_STEPS {
            step += step_log.forward_steps.pop_front().unwrap_or_default().1;
        }
        step_log.forward_steps.push_back((monotonic_now, step));
        step_log
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    #[tokio::test(start_paused = true)]
    async fn cutoff_ignores_a_forward_step_until_the_age_has_elapsed() {
        let start_time = Time(1_800_000_000_000);
        let clock = Clock::simulated(start_time);
        clock.step_wall_clock(100 * 3_600_000);
        assert_eq!(clock.compute_cutoff(HOUR), start_time.saturating_sub(HOUR));
        tokio::time::sleep(2 * HOUR).await;
        assert_eq!(clock.compute_cutoff(HOUR), start_time + 101 * HOUR);
        assert_eq!(
            (clock.monotonic_now(), clock.count_backward_steps()),
            (start_time + 2 * HOUR, 0)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn synchronized_clock_follows_the_database() {
        let (clock, remote_time) = (Clock::default(), Time(4_000_000_000_000));
        clock.synchronize(clock.now_micros(), remote_time.0 * 1000);
        tokio::time::sleep(HOUR).await;
        assert_eq!(clock.compute_cutoff(2 * HOUR), remote_time.saturating_sub(HOUR));
        clock.synchronize(clock.now_micros(), remote_time.0 * 1000);
        assert_eq!((clock.now(), clock.count_backward_steps()), (remote_time, 1));
    }
}
