//! This node's view of the signals: the state last read from the store, plus local changes since
//! then.

use std::{collections::HashMap, num::NonZeroU32, time::Duration};

use hookrelay_model::{Rate, Severity, Signal, SignalCode, SignalState, Time, policy::TokenBucket};
use hookrelay_store::{SignalDelta, Store, StoreError};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::clock::Clock;

/// A recurring signal is logged and saved at most once per interval.
const REPORT_INTERVAL: Duration = Duration::from_mins(1);
/// Opening and resolving a signal are saved immediately, up to this rate.
const TRANSITION_RATE_LIMIT: Rate =
    Rate { count: NonZeroU32::MIN.saturating_add(3), period: Duration::from_mins(4) };
const RESOLVED_SIGNAL_RETENTION: Duration = Duration::from_hours(30 * 24);

pub struct Signals {
    store: Store,
    clock: Clock,
    cache: Mutex<SignalCache>,
    /// Notified when there is a change to save.
    pub(crate) change_trigger: Notify,
    sync_lock: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct SignalCache {
    stored_states: HashMap<Signal, SignalState>,
    local_signals: HashMap<Signal, LocalSignal>,
}

/// Its times, other than those in `unsaved_delta`, are from the monotonic clock.
#[derive(Default)]
struct LocalSignal {
    unsaved_delta: SignalDelta,
    logged_at: Time,
    saved_at: Time,
    transition_limiter: TokenBucket,
}

impl SignalCache {
    fn get_state(&self, signal: &Signal) -> Option<SignalState> {
        let delta =
            self.local_signals.get(signal).map(|local| local.unsaved_delta).unwrap_or_default();
        let build_new_state =
            || (delta.count > 0).then(|| SignalState::new(signal.clone(), delta.first_seen));
        let mut state = self.stored_states.get(signal).cloned().or_else(build_new_state)?;
        delta.apply_to(&mut state);
        Some(state)
    }

    fn is_open(&self, signal: &Signal) -> bool {
        self.get_state(signal).is_some_and(|state| state.is_open())
    }

    fn list_due_deltas(
        &self,
        now: Time,
        is_urgent: impl Fn(&Signal) -> bool,
    ) -> Vec<(Signal, SignalDelta)> {
        let is_due = |(signal, local): &(&Signal, &LocalSignal)| {
            let has_changes =
                local.unsaved_delta.count > 0 || local.unsaved_delta.ended_at.is_some();
            let has_transitioned = || {
                self.stored_states.get(signal).map(SignalState::is_open)
                    != Some(self.is_open(signal))
                    && local.transition_limiter.next_token_at(TRANSITION_RATE_LIMIT, now) <= now
            };
            has_changes
                && (now.duration_since(local.saved_at) >= REPORT_INTERVAL
                    || has_transitioned()
                    || is_urgent(signal))
        };
        self.local_signals
            .iter()
            .filter(is_due)
            .map(|(signal, local)| (signal.clone(), local.unsaved_delta))
            .collect()
    }

    fn record_saved(&mut self, signal: Signal, saved_delta: SignalDelta, now: Time) {
        let local = self.local_signals.entry(signal.clone()).or_default();
        local.unsaved_delta.count -= saved_delta.count;
        local.unsaved_delta.ended_at.take_if(|ended_at| Some(*ended_at) == saved_delta.ended_at);
        local.transition_limiter.acquire(TRANSITION_RATE_LIMIT, now);
        local.saved_at = now;
        let new_state = SignalState::new(signal.clone(), saved_delta.first_seen);
        saved_delta.apply_to(self.stored_states.entry(signal).or_insert(new_state));
    }
}

impl Signals {
    pub(crate) fn new(store: Store, clock: Clock) -> Self {
        let (cache, change_trigger, sync_lock) = Default::default();
        Self { store, clock, cache, change_trigger, sync_lock }
    }

    /// Records an occurrence of `signal`. `detail` is only logged, and must not contain secrets.
    pub fn raise(&self, signal: Signal, detail: &dyn std::fmt::Display) {
        let now = self.clock.now();
        let mut cache = self.cache.lock();
        let local = match cache.local_signals.get_mut(&signal) {
            Some(local) => local,
            None => cache.local_signals.entry(signal.clone()).or_default(),
        };
        let delta = &mut local.unsaved_delta;
        if delta.ended_at.take().is_some() || delta.count == 0 {
            self.change_trigger.notify_one();
        }
        if delta.count == 0 {
            delta.first_seen = now;
        }
        (delta.last_seen, delta.count) = (now, delta.count + 1);
        let monotonic_now = self.clock.monotonic_now();
        if monotonic_now.duration_since(local.logged_at) < REPORT_INTERVAL {
            return;
        }
        local.logged_at = monotonic_now;
        let count = cache.get_state(&signal).map_or(1, |state| state.occurrence_count);
        drop(cache);
        let Signal { code, source, sink } = signal;
        let (signal, summary) = (<&str>::from(code), code.summary());
        if code.severity() >= Severity::Error {
            tracing::error!(signal, source, sink, count, %detail, "{summary}");
        } else {
            tracing::warn!(signal, source, sink, count, %detail, "{summary}");
        }
    }

    /// Marks `signal` as resolved. Does nothing unless it is open.
    pub fn resolve(&self, signal: &Signal) {
        self.resolve_as_of(signal, self.clock.now());
    }

    /// Like [`Signals::resolve`], for a condition that was seen to be over at `ended_at`. The signal
    /// stays open if another node has raised it since then.
    pub(crate) fn resolve_as_of(&self, signal: &Signal, ended_at: Time) {
        let mut cache = self.cache.lock();
        let Some(state) = cache.get_state(signal).filter(SignalState::is_open) else { return };
        let local = cache.local_signals.entry(signal.clone()).or_default();
        (local.unsaved_delta.ended_at, local.logged_at) =
            (Some(ended_at.max(state.last_seen)), Time(0));
        drop(cache);
        self.change_trigger.notify_one();
        let Signal { code, source, sink } = signal;
        tracing::info!(signal = <&str>::from(code), source, sink, "resolved");
    }

    pub fn get_state(&self, signal: &Signal) -> Option<SignalState> {
        self.cache.lock().get_state(signal)
    }

    pub fn is_open(&self, signal: &Signal) -> bool {
        self.cache.lock().is_open(signal)
    }

    pub fn is_store_down(&self) -> bool {
        self.is_open(&SignalCode::StoreUnavailable.into())
    }

    /// Returns all open and resolved signals, in arbitrary order.
    pub fn list_states(&self) -> Vec<SignalState> {
        let cache = self.cache.lock();
        let unsaved_signals =
            cache.local_signals.keys().filter(|signal| !cache.stored_states.contains_key(signal));
        cache
            .stored_states
            .keys()
            .chain(unsaved_signals)
            .filter_map(|signal| cache.get_state(signal))
            .collect()
    }

    /// Saves the changes that are due or satisfy `is_urgent`, then reloads all signals from the
    /// store.
    pub async fn sync(&self, is_urgent: impl Fn(&Signal) -> bool) -> Result<(), StoreError> {
        let (store, now) = (&self.store, self.clock.monotonic_now());
        let _guard = self.sync_lock.lock().await;
        let due_deltas = self.cache.lock().list_due_deltas(now, is_urgent);
        if !due_deltas.is_empty() {
            store.signals().save_signals(&due_deltas).await?;
            let mut cache = self.cache.lock();
            due_deltas
                .into_iter()
                .for_each(|(signal, saved_delta)| cache.record_saved(signal, saved_delta, now));
        }
        let stored_states = store
            .signals()
            .list_signals()
            .await?
            .into_iter()
            .map(|state| (state.signal.clone(), state));
        let SignalCache { stored_states: cached_states, local_signals } = &mut *self.cache.lock();
        *cached_states = stored_states.collect();
        local_signals.retain(|signal, local| {
            local.unsaved_delta.count > 0 || cached_states.contains_key(signal)
        });
        Ok(())
    }

    /// Deletes long-resolved signals. An alert's record is kept for at least `alert_cooldown`.
    pub(crate) async fn prune_resolved(&self, alert_cooldown: Duration) -> Result<(), StoreError> {
        let cutoff = self.clock.compute_cutoff(RESOLVED_SIGNAL_RETENTION.max(alert_cooldown));
        self.store.signals().delete_resolved_signals(cutoff).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn saves_recurrences_once_a_minute_and_transitions_immediately() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open_sqlite(directory.path()).unwrap();
        let start_time = Time::from_unix_seconds(1000);
        let signals = Signals::new(store.clone(), Clock::simulated(start_time));
        let signal = Signal::for_sink(SignalCode::SinkUnhealthy, "erp");
        let start = tokio::time::Instant::now();
        let advance_to = |seconds| tokio::time::sleep_until(start + Duration::from_secs(seconds));
        let sync_and_read_state = async || {
            signals.sync(|_| false).await.unwrap();
            let saved_state = store.signals().list_signals().await.unwrap().remove(0);
            (saved_state.occurrence_count, saved_state.is_open())
        };

        signals.raise(signal.clone(), &"");
        assert_eq!(sync_and_read_state().await, (1, true));
        for second in 1..=5 {
            advance_to(second).await;
            signals.raise(signal.clone(), &"");
        }
        advance_to(59).await;
        assert_eq!(sync_and_read_state().await, (1, true));
        assert_eq!(signals.get_state(&signal).unwrap().occurrence_count, 6);
        advance_to(60).await;
        assert_eq!(sync_and_read_state().await, (6, true));
        advance_to(61).await;
        signals.resolve(&signal);
        assert_eq!(sync_and_read_state().await, (6, false));
        advance_to(62).await;
        signals.raise(signal.clone(), &"");
        assert_eq!(sync_and_read_state().await, (7, true));
        assert_eq!(signals.get_state(&signal).unwrap().first_seen, start_time);
    }

    #[tokio::test(start_paused = true)]
    async fn keeps_signal_open_that_another_node_raised_after_the_check() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open_sqlite(directory.path()).unwrap();
        let clock = Clock::simulated(Time::from_unix_seconds(1000));
        let [leader, follower] = [(); 2].map(|()| Signals::new(store.clone(), clock.clone()));
        let signal = Signal::for_sink(SignalCode::DeliveryDead, "erp");
        leader.raise(signal.clone(), &"");
        leader.sync(|_| true).await.unwrap();

        let checked_at = clock.now();
        tokio::time::sleep(Duration::from_secs(1)).await;
        follower.raise(signal.clone(), &"");
        follower.sync(|_| true).await.unwrap();
        leader.resolve_as_of(&signal, checked_at);
        leader.sync(|_| true).await.unwrap();

        assert!(leader.is_open(&signal));
    }
}
