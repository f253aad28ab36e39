//! Saves signals, and decides which node sends each alert.
//!
//! A node sends an alert only after its compare-and-swap on the topic's `alerts` row succeeds, so a
//! cluster sends it once. While the store is down, only the leader sends alerts.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use hookrelay_model::{
    SignalCode, SignalState, Time,
    policy::{AlertState, Notice},
};
use hookrelay_registry::Registry;
use hookrelay_store::{Store, StoreError};
use tokio::time::{Instant, sleep, timeout};

use super::sender::AlertSender;
use crate::{
    clock::Clock,
    cluster::Leadership,
    maintenance::compute_check_interval,
    task::{LastRun, Task},
    telemetry::{Signals, StoreHealth},
};

/// Signals raised within this delay are combined into one alert.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(100);
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
const STORE_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// During a store outage, other nodes also send alerts after this delay, because the leader may be
/// down or unaffected.
const LEADER_FAILOVER_DELAY: Duration = Duration::from_mins(15);

pub struct AlertScheduler {
    store: Store,
    clock: Clock,
    registry: Registry,
    signals: Arc<Signals>,
    store_health: Arc<StoreHealth>,
    leadership: Arc<Leadership>,
    alert_sender: Arc<AlertSender>,
    /// The alert state of each topic.
    alert_states: HashMap<String, AlertState>,
    /// For each topic alerted during a store outage, the outdated state that the store still holds.
    stored_states_to_update: HashMap<String, AlertState>,
    store_down_since: Option<Instant>,
}

impl Task for AlertScheduler {
    async fn run(&mut self) -> Result<(), StoreError> {
        let result = match self.signals.is_store_down() {
            true => self.send_due_alerts_without_store(),
            false => self.send_due_alerts().await,
        };
        if let Err(error) = &result {
            let outage_signal = SignalCode::StoreUnavailable.into();
            match self.store_health.is_writable().await {
                true => self.signals.resolve(&outage_signal),
                false if self.signals.is_store_down() => {}
                false => self.signals.raise(outage_signal, error),
            }
        }
        result
    }

    async fn wait_for_next_run(&mut self, interval: Duration, last_run: LastRun) {
        let max_interval = if last_run.has_failed { STORE_PROBE_INTERVAL } else { interval };
        let interval = compute_check_interval(&self.registry.snapshot(), max_interval);
        timeout(interval, self.signals.change_trigger.notified()).await.ok();
        sleep(DEBOUNCE_DELAY).await;
    }
}

impl AlertScheduler {
    pub fn new(
        store: Store,
        clock: Clock,
        registry: Registry,
        signals: Arc<Signals>,
        store_health: Arc<StoreHealth>,
        leadership: Arc<Leadership>,
        alert_sender: Arc<AlertSender>,
    ) -> Self {
        let (alert_states, stored_states_to_update, store_down_since) = Default::default();
        Self {
            store,
            clock,
            registry,
            signals,
            store_health,
            leadership,
            alert_sender,
            alert_states,
            stored_states_to_update,
            store_down_since,
        }
    }

    async fn send_due_alerts(&mut self) -> Result<(), StoreError> {
        self.store_down_since = None;
        for (topic, old_state) in self.stored_states_to_update.clone() {
            self.claim_alert(&topic, old_state, self.get_alert_state(&topic)).await?;
            self.stored_states_to_update.remove(&topic);
        }
        let (store, signals) = (self.store.clone(), self.signals.clone());
        let records_future = with_store_timeout(async move {
            // Read the alert states first, so that the signals are at least as recent.
            let records = store.alerts().list_alerts().await?;
            signals.sync(|_| false).await.map(|()| records)
        });
        self.alert_states = records_future
            .await?
            .into_iter()
            .map(|(topic, record)| (topic, record.state))
            .collect();

        let now = self.clock.now();
        for (topic, notice, signals) in self.list_due_notices(now) {
            let (old_state, new_state) = (
                self.get_alert_state(&topic),
                self.get_alert_state(&topic).record_notice(notice, now),
            );
            if self.claim_alert(&topic, old_state, new_state).await? {
                self.alert_sender.send_alert(&topic, notice, &signals);
                self.alert_states.insert(topic, new_state);
            }
        }
        Ok(())
    }

    fn send_due_alerts_without_store(&mut self) -> Result<(), StoreError> {
        let downtime = self.store_down_since.get_or_insert_with(Instant::now).elapsed();
        let now = self.clock.now();
        if self.leadership.is_leader() || downtime > LEADER_FAILOVER_DELAY {
            for (topic, notice, signals) in self.list_due_notices(now) {
                let old_state = self.get_alert_state(&topic);
                self.alert_sender.send_alert(&topic, notice, &signals);
                self.stored_states_to_update.entry(topic.clone()).or_insert(old_state);
                self.alert_states.insert(topic, old_state.record_notice(notice, now));
            }
        }
        Err(StoreError::Unavailable("the database is not writable".into()))
    }

    /// Saves the signals of `topic`, so that other nodes see what was alerted, then swaps
    /// `old_state` for `new_state`. Returns whether the swap succeeded.
    async fn claim_alert(
        &self,
        topic: &str,
        old_state: AlertState,
        new_state: AlertState,
    ) -> Result<bool, StoreError> {
        let (store, signals, topic) = (self.store.clone(), self.signals.clone(), topic.to_owned());
        with_store_timeout(async move {
            signals.sync(|signal| signal.topic() == topic).await?;
            store.alerts().claim_alert(&topic, old_state, new_state).await
        })
        .await
    }

    fn get_alert_state(&self, topic: &str) -> AlertState {
        self.alert_states.get(topic).copied().unwrap_or_default()
    }

    fn list_due_notices(&self, now: Time) -> Vec<(String, Notice, Vec<SignalState>)> {
        let snapshot = self.registry.snapshot();
        let alert_settings = &snapshot.config.alerts;
        let mut signals_by_topic: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for state in
            self.signals.list_states().into_iter().filter(|_| !alert_settings.sink_names.is_empty())
        {
            signals_by_topic.entry(state.signal.topic()).or_default().push(state);
        }
        let due_notices = signals_by_topic.into_iter().filter_map(|(topic, signals)| {
            let notice = self.get_alert_state(&topic).get_due_notice(
                &signals,
                alert_settings.cooldown,
                now,
            )?;
            Some((topic, notice, signals))
        });
        due_notices.collect()
    }
}

/// Runs `operation` with `STORE_TIMEOUT`, so that a hanging store cannot delay the alert about it.
async fn with_store_timeout<T: Send + 'static>(
    operation: impl Future<Output = Result<T, StoreError>> + Send + 'static,
) -> Result<T, StoreError> {
    match timeout(STORE_TIMEOUT, tokio::spawn(operation)).await {
        Ok(Ok(result)) => result,
        _ => Err(StoreError::Unavailable("the database did not respond within 5 s".into())),
    }
}
