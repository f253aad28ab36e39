//! Polls for conditions that no event reports: silent sources, stale deliveries, low disk space,
//! and signals that can be resolved.

use std::{sync::Arc, time::Duration};

use hookrelay_model::{CLOCK_STEP_THRESHOLD, Signal, SignalCode, SignalState, SinkId, Time};
use hookrelay_registry::{INGEST_NAME, Registry, Snapshot};
use hookrelay_store::{DefinitionKind, Store, StoreError, Watermark, Watermarks};
use tokio::time::sleep;

use super::wait_tracker::{CheckTime, WaitTracker};
use crate::{
    clock::Clock,
    task::{LastRun, Task},
    telemetry::{Signals, WatermarkTracker},
};

const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(15);
/// A persistent condition counts as one occurrence per interval.
const RERAISE_INTERVAL: Duration = Duration::from_mins(1);
/// `delivery-dead` is raised before the outcome commits, so wait this long before checking the
/// store.
const OUTCOME_COMMIT_DELAY: Duration = Duration::from_secs(2);
/// A per-request signal resolves once a later request has succeeded and it has not recurred for
/// this long.
const RECOVERY_PERIOD: Duration = Duration::from_mins(5);
const SIGNAL_EXPIRY: Duration = Duration::from_hours(7 * 24);
/// An open circuit breaker probes at least every 5 minutes, so after this long without a failure
/// none is open.
const INGEST_RECOVERY_PERIOD: Duration = Duration::from_mins(11);

/// Returns a quarter of the shortest configured alert duration, but at most `max_interval`.
pub fn compute_check_interval(snapshot: &Snapshot, max_interval: Duration) -> Duration {
    let config = &snapshot.config;
    let expected_intervals = snapshot.sources().filter_map(|source| source.config.expect_every);
    let min_interval = expected_intervals
        .fold(config.alerts.stale_after.min(config.alerts.cooldown), Duration::min);
    (min_interval / 4).max(MIN_CHECK_INTERVAL).min(max_interval)
}

pub struct HealthMonitor {
    store: Store,
    clock: Clock,
    registry: Registry,
    signals: Arc<Signals>,
    watermark_tracker: Arc<WatermarkTracker>,
    wait_tracker: WaitTracker,
}

impl Task for HealthMonitor {
    async fn run(&mut self) -> Result<(), StoreError> {
        if self.signals.is_store_down() {
            return Ok(());
        }
        self.run_checks(&self.registry.snapshot()).await
    }

    async fn wait_for_next_run(&mut self, interval: Duration, last_run: LastRun) {
        let interval = compute_check_interval(&self.registry.snapshot(), interval);
        sleep(interval.max(last_run.duration * 20).min(MAX_CHECK_INTERVAL)).await;
    }

    fn skip_run(&mut self) {
        self.wait_tracker = WaitTracker::default();
    }
}

impl HealthMonitor {
    pub fn new(
        store: Store,
        clock: Clock,
        registry: Registry,
        signals: Arc<Signals>,
        watermark_tracker: Arc<WatermarkTracker>,
    ) -> Self {
        Self {
            store,
            clock,
            registry,
            signals,
            watermark_tracker,
            wait_tracker: WaitTracker::default(),
        }
    }

    async fn run_checks(&mut self, snapshot: &Snapshot) -> Result<(), StoreError> {
        let now = self.clock.now();
        let is_disk_low = self.store.get_disk_space().is_some_and(|disk| disk.is_low());
        self.update_signal(
            SignalCode::DiskLow.into(),
            is_disk_low,
            RERAISE_INTERVAL,
            "free disk space, or set `retention`",
        );
        for name in &snapshot.config.alerts.sink_names {
            let signal = Signal::for_sink(SignalCode::AlertSinkMissing, name);
            let hint = "add the sink, or correct `alerts.sinks`";
            self.update_signal(
                signal,
                snapshot.get_sink_by_name(name).is_none(),
                SIGNAL_EXPIRY,
                hint,
            );
        }
        self.check_stale_deliveries(snapshot, now).await?;

        let mut open_signals = self.signals.list_states();
        open_signals.retain(SignalState::is_open);
        if open_signals.is_empty()
            && snapshot.sources().all(|source| source.config.expect_every.is_none())
        {
            return Ok(());
        }
        let watermarks = self.watermark_tracker.get_watermarks().await?;
        self.check_silent_sources(snapshot, &watermarks, now).await?;
        for state in open_signals {
            let has_ended = self.has_condition_ended(snapshot, &watermarks, &state, now).await?;
            // The signal may have been raised again during the store query.
            if has_ended
                && self
                    .signals
                    .get_state(&state.signal)
                    .is_some_and(|latest_state| latest_state == state)
            {
                self.signals.resolve_as_of(&state.signal, now);
            }
        }
        Ok(())
    }

    async fn check_stale_deliveries(
        &mut self,
        snapshot: &Snapshot,
        now: Time,
    ) -> Result<(), StoreError> {
        let check_time = CheckTime { wall: now, monotonic: self.clock.monotonic_now() };
        let mut start_times = self.store.queue_stats().get_wait_start_times(now).await?;
        let paused_sink_ids = self.store.pauses().list_paused_sinks().await?;
        start_times.retain(|sink_id, _| {
            !paused_sink_ids.contains(sink_id) && snapshot.resolve_destination(*sink_id).is_some()
        });
        let build_signal =
            |sink_id| Signal::for_sink(SignalCode::DeliveryStale, snapshot.get_sink_name(sink_id));
        let is_stale = |sink_id| self.signals.is_open(&build_signal(sink_id));
        let waits = self.wait_tracker.measure_waits(start_times, is_stale, check_time);
        for (sink_id, wait) in &waits {
            self.update_signal(
                build_signal(*sink_id),
                *wait > snapshot.config.alerts.stale_after,
                RERAISE_INTERVAL,
                "the sink is failing, throttled, or slower than the incoming event rate",
            );
        }
        for SignalState { signal, .. } in self.signals.list_states() {
            if signal.code == SignalCode::DeliveryStale
                && !find_signal_sink(snapshot, &signal).is_some_and(|id| waits.contains_key(&id))
            {
                self.signals.resolve_as_of(&signal, now);
            }
        }
        Ok(())
    }

    /// Keeps `signal` open while `is_active`, and counts one occurrence per `period`.
    fn update_signal(&self, signal: Signal, is_active: bool, period: Duration, detail: &str) {
        let now = self.clock.now();
        let is_recently_raised =
            |state: SignalState| state.is_open() && now.duration_since(state.last_seen) < period;
        if !is_active {
            self.signals.resolve(&signal);
        } else if !self.signals.get_state(&signal).is_some_and(is_recently_raised) {
            self.signals.raise(signal, &detail);
        }
    }

    async fn check_silent_sources(
        &self,
        snapshot: &Snapshot,
        watermarks: &Watermarks,
        now: Time,
    ) -> Result<(), StoreError> {
        let mut new_watermarks = Vec::new();
        for source in snapshot.sources().filter(|source| source.config.is_enabled) {
            let Some(expected_interval) = source.config.expect_every else { continue };
            let expected_watermark = Watermark::ExpectedSince(source.id);
            let Some(last_activity_at) = watermarks
                .get_time(Watermark::LastEvent(source.id))
                .or(watermarks.get_time(expected_watermark))
            else {
                new_watermarks.push((expected_watermark, now));
                continue;
            };
            let signal = Signal::for_source(SignalCode::SourceSilent, &source.config.name);
            self.update_signal(
                signal,
                now.duration_since(last_activity_at) > expected_interval,
                expected_interval,
                "check the webhook settings at the provider",
            );
        }
        self.store.watermarks().advance_watermarks(&new_watermarks).await
    }

    async fn has_condition_ended(
        &self,
        snapshot: &Snapshot,
        watermarks: &Watermarks,
        SignalState { signal, last_seen, .. }: &SignalState,
        now: Time,
    ) -> Result<bool, StoreError> {
        use SignalCode::*;
        let (elapsed, sink_id) =
            (now.duration_since(*last_seen), find_signal_sink(snapshot, signal));
        let source = signal.source.as_deref().and_then(|name| snapshot.get_source_by_name(name));
        // A watermark in the future predates a backward step of the clock.
        let has_happened_since = |watermark| {
            let latest_time = now + CLOCK_STEP_THRESHOLD;
            watermarks
                .get_time(watermark)
                .is_some_and(|time| time > *last_seen && time <= latest_time)
        };
        Ok(match signal.code {
            DeliveryDead => {
                let name = signal.sink.as_deref().unwrap_or_default();
                match self.store.names().find_id_by_name(DefinitionKind::Sink, name).await? {
                    Some(id) => {
                        elapsed > OUTCOME_COMMIT_DELAY
                            && !self
                                .store
                                .dead_letters()
                                .has_unacknowledged_dead_letters(SinkId(id))
                                .await?
                    }
                    None => true,
                }
            }
            // A queue that was restarted or handed over has lost its circuit breaker state, and cannot
            // resolve this itself.
            SinkUnhealthy => sink_id.is_none_or(|sink_id| match snapshot.get_sink(sink_id) {
                Some(_) => has_happened_since(Watermark::LastSuccess(sink_id)),
                // The success of one URL does not show that the others have recovered.
                None => elapsed > INGEST_RECOVERY_PERIOD,
            }),
            SinkMissing => {
                let mut pending_sinks =
                    self.store.pending().list_sinks_with_pending_deliveries().await?.into_iter();
                sink_id.is_some() || !pending_sinks.any(|(_, name)| Some(name) == signal.sink)
            }
            SourceMissing => {
                let mut paused_sources =
                    self.store.pauses().list_sources_with_held_deliveries().await?.into_iter();
                source.is_some() || !paused_sources.any(|(_, name)| Some(name) == signal.source)
            }
            RouteMissing => {
                !self.store.pauses().list_held_routes().await?.into_iter().any(|route| {
                    Some(route.source_name) == signal.source && Some(route.sink_name) == signal.sink
                })
            }
            AlertSinkMissing => signal
                .sink
                .as_ref()
                .is_none_or(|name| !snapshot.config.alerts.sink_names.contains(name)),
            SourceSilent => source.is_none_or(|source| {
                !source.config.is_enabled || source.config.expect_every.is_none()
            }),
            IngressRateLimited
            | IngressPayloadTooLarge
            | IngressAuthenticationRejected
            | IngressParseFailed
            | TemplateFailed
            | ExpressionFailed
            | OrderKeyMissing => {
                let has_later_success =
                    source.is_none_or(|source| has_happened_since(Watermark::LastEvent(source.id)));
                elapsed > SIGNAL_EXPIRY
                    || has_later_success
                        && elapsed > RECOVERY_PERIOD.min(snapshot.config.alerts.cooldown)
            }
            RecipientRefused => {
                let has_later_success = sink_id
                    .is_none_or(|sink_id| has_happened_since(Watermark::LastSuccess(sink_id)));
                elapsed > SIGNAL_EXPIRY || has_later_success && elapsed > RECOVERY_PERIOD
            }
            SecretsUnavailable => elapsed > SIGNAL_EXPIRY,
            GithubRecoveryFailed => source.is_none() || elapsed > SIGNAL_EXPIRY,
            // The code that raises these signals also resolves them.
            DeliveryStale | DiskLow | ConfigRejected | RetentionFailed | StoreUnavailable
            | StoreDamaged => false,
        })
    }
}

fn find_signal_sink(snapshot: &Snapshot, signal: &Signal) -> Option<SinkId> {
    match signal.sink.as_deref()? {
        INGEST_NAME => Some(SinkId::INGEST),
        name => snapshot.get_sink_by_name(name).map(|sink_id| sink_id.id),
    }
}
