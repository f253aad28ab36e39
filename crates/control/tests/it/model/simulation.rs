//! Applies the operations of one history to a relay, through the components that the API calls.

use std::{pin::pin, sync::Arc, time::Duration};

use fastrand::Rng;
use hookrelay_api_types::{DeliveryView, Filter, Pagination, SignalStatus};
use hookrelay_config::Config;
use hookrelay_control::Error;
use hookrelay_engine::{Clock, EngineDependencies};
use hookrelay_model::{Status, Time};
use hookrelay_store::Store;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, advance};

use super::{
    operations::{Operation, PauseTarget, list_unblocking_operations},
    oracle::{Invariant, Oracle, Selector},
    receiver::{Behavior, MAX_NEW_REQUESTS, MockReceivers},
    simulated_time::SimulatedRuntime,
    storage::Backend,
    topology::{ConfigChange, SINK_COUNT, Topology, build_payload},
};
use crate::harness::{START_TIME, TestRelay, build_dependencies, build_manifest_change};

/// Bounds the real time of a wait during which slow responses keep the ticks short.
const MAX_TICKS_PER_WAIT: usize = 30;
const FIRST_TICK: Duration = Duration::from_secs(1);
/// A longer tick can expire the node's lease on PostgreSQL, as if its process were suspended.
const MAX_LEASED_TICK: Duration = Duration::from_millis(6500);
/// The tick while an API call or a shutdown is waiting for a timer.
const CALL_TICK: Duration = Duration::from_millis(25);
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// Everything that outlives a restart of the relay.
struct Environment {
    runtime: Arc<SimulatedRuntime>,
    store: Store,
    receivers: Arc<MockReceivers>,
    started_at: Instant,
    /// The sum of the steps of the node's system clock.
    clock_offset_millis: i64,
    _data_directory: Option<TempDir>,
}

impl Environment {
    async fn start_relay(&self, topology: &Topology) -> TestRelay {
        let dependencies = EngineDependencies {
            clock: Clock::simulated(
                Time(START_TIME.0 + self.clock_offset_millis) + self.started_at.elapsed(),
            ),
            transport: self.receivers.clone(),
            max_sockets: 1024,
            ..build_dependencies(topology.build_config_file(), self.store.clone())
        };
        self.drive(TestRelay::start_with_dependencies(dependencies, Vec::new())).await
    }

    /// Advances time by `duration`, and runs the tasks that become due.
    async fn advance_time(&self, duration: Duration) {
        advance(duration).await;
        self.runtime.wait_until_idle().await;
    }

    /// Advances time by at most `max_duration`, and not beyond the next response.
    async fn run_tick(&self, max_duration: Duration) {
        let time_until_response = self.receivers.get_time_until_next_response();
        let duration = time_until_response.map_or(max_duration, |time| time.min(max_duration));
        if duration > MAX_LEASED_TICK && self.store.cluster().is_some() {
            // An attempt that starts before the lease is renewed is postponed, and uses up a token of
            // the sink's rate. The second part is long enough for another token.
            self.advance_time(duration - MAX_LEASED_TICK).await;
            let time_until_response = self.receivers.get_time_until_next_response();
            self.advance_time(time_until_response.unwrap_or(MAX_LEASED_TICK)).await;
        } else {
            self.advance_time(duration).await;
        }
    }

    /// Awaits `future`, and advances time whenever it is waiting for a timer.
    async fn drive<T>(&self, future: impl Future<Output = T>) -> T {
        let (mut future, deadline) = (pin!(future), Instant::now() + CALL_TIMEOUT);
        loop {
            tokio::select! {
                biased;
                output = &mut future => return output,
                () = self.runtime.wait_until_idle() => {}
            }
            assert!(Instant::now() < deadline, "a call did not return within {CALL_TIMEOUT:?}");
            advance(CALL_TICK).await;
        }
    }
}

pub struct Simulation<'a> {
    environment: Environment,
    relay: TestRelay,
    pub oracle: Oracle,
    /// The operations and requests so far, which a failure prints.
    log: &'a mut Vec<String>,
}

impl<'a> Simulation<'a> {
    pub async fn start(
        runtime: Arc<SimulatedRuntime>,
        backend: &Backend,
        topology: Topology,
        mut rng: Rng,
        log: &'a mut Vec<String>,
    ) -> Self {
        // The relay draws its retry jitter from this thread's generator.
        fastrand::seed(rng.u64(..));
        let (receivers, oracle) = (Arc::new(MockReceivers::new(rng)), Oracle::new(topology));
        log.push(format!("{:?}", oracle.topology));

        let (store, data_directory) = backend.create_store().await;
        runtime.set_store(&store);
        let environment = Environment {
            runtime,
            store,
            receivers,
            started_at: Instant::now(),
            clock_offset_millis: 0,
            _data_directory: data_directory,
        };
        let relay = environment.start_relay(&oracle.topology).await;
        let simulation = Self { environment, relay, oracle, log };
        simulation.apply_topology(false).await;
        simulation
    }

    /// Removes every obstacle, checks that nothing stays pending, and stops the relay.
    pub async fn finish(&mut self) {
        self.run_operation(Operation::Recover).await;
        for operation in list_unblocking_operations(&self.oracle.topology) {
            self.run_operation(operation).await;
        }
        self.run_operation(Operation::Recover).await;
        assert_eq!(self.oracle.list_deliveries(Status::Pending), []);
        self.environment.drive(self.relay.engine.stop()).await;
    }

    /// Applies `operation`, and checks the invariants.
    pub async fn run_operation(&mut self, operation: Operation) {
        self.log.push(format!("{:>12.3?} {operation:?}", self.environment.started_at.elapsed()));
        match operation {
            Operation::SendEvents { source_index, count } => {
                let source_name = self.oracle.topology.sources[source_index].name.clone();
                for _ in 0..count {
                    let payload = build_payload(self.oracle.event_count);
                    let send_future = self.relay.send_event(&source_name, &payload);
                    let event_id = self.environment.drive(send_future).await;
                    self.oracle.record_event(source_index, event_id.parse().unwrap());
                }
            }
            Operation::SetBehavior { sink_index, behavior } => {
                self.environment.receivers.lock().behaviors[sink_index] = behavior;
                return;
            }
            Operation::Wait(duration) => self.wait_for_duration(duration).await,
            Operation::Recover => self.wait_until_drained().await,
            Operation::Cancel(selector) => {
                self.change_deliveries(json!({ "kind": "cancel" }), &selector).await;
                // The requests until the call returned precede the cancellation.
                self.check_new_requests();
                self.oracle.record_dismissal(&selector, Status::Pending);
            }
            Operation::Acknowledge(selector) => {
                let change = json!({ "kind": "acknowledge", "reason": "obsolete" });
                self.change_deliveries(change, &selector).await;
                self.oracle.record_dismissal(&selector, Status::Dead);
            }
            Operation::Replay { selector, options } => {
                let mut change = json!(options);
                change["kind"] = "replay".into();
                self.change_deliveries(change, &selector).await;
                self.oracle.record_replay(&selector, options, &self.list_deliveries().await);
            }
            Operation::SetPaused(target, is_paused) => {
                let topology = &mut self.oracle.topology;
                let (target_key, definition) = match target {
                    PauseTarget::Source(index) => ("source", &mut topology.sources[index]),
                    PauseTarget::Sink(index) => ("sink", &mut topology.sinks[index]),
                };
                definition.is_paused = is_paused;
                let kind = if is_paused { "pause" } else { "resume" };
                let change = json!({ "kind": kind, target_key: definition.name });
                self.environment.drive(self.relay.apply_change(change)).await;
            }
            Operation::Reconfigure(change) => {
                let is_file_change = matches!(change, ConfigChange::SetRetention(_));
                self.oracle.record_config_change(change);
                self.apply_topology(is_file_change).await;
            }
            Operation::StepClock { millis } => {
                self.relay.engine.clock.step_wall_clock(millis);
                self.environment.clock_offset_millis += millis;
                // The relay compares its clocks once a second.
                self.environment.advance_time(Duration::from_secs(1)).await;
            }
            Operation::Restart { is_crash, downtime, change } => {
                self.restart_relay(is_crash, downtime, change).await;
            }
        }
        self.check_invariants().await;
    }

    /// Loads the topology through the API if it is managed, and otherwise reloads the config file.
    async fn apply_topology(&self, is_file_change: bool) {
        let (Self { environment, relay, .. }, topology) = (self, &self.oracle.topology);
        if topology.is_managed && !is_file_change {
            let change = build_manifest_change(topology.build_manifest(), false);
            environment.drive(relay.apply_change(change)).await;
        } else {
            let config = Config::new(topology.build_config_file()).unwrap();
            environment.drive(relay.engine.definition_sync.reconfigure(config)).await.unwrap();
        }
        environment.runtime.wait_until_idle().await;
    }

    async fn change_deliveries(&self, mut change: Value, selector: &Selector) {
        let (oracle, topology) = (&self.oracle, &self.oracle.topology);
        match selector {
            Selector::One(key) => change["delivery"] = json!(oracle.get_delivery_id(*key)),
            Selector::Listed(keys) => {
                let ids = keys.iter().map(|key| json!(oracle.get_delivery_id(*key)));
                change["deliveries"] = ids.collect();
            }
            Selector::Matching { sink_index, source_index } => {
                change["sink"] = json!(sink_index.map(|index| &topology.sinks[index].name));
                change["source"] = json!(source_index.map(|index| &topology.sources[index].name));
            }
        }
        let may_be_refused = matches!(selector, Selector::One(_)) && change["kind"] != "cancel";
        let apply_future = self.relay.apply_change_as(&self.relay.admin, change);
        match self.environment.drive(apply_future).await {
            Ok(_) => {}
            // The delivery is already dismissed, would arrive out of order, or has no payload.
            Err(Error::Conflict(_) | Error::PayloadRemoved) if may_be_refused => {}
            Err(error) => panic!("the change failed: {error:?}"),
        }
    }

    async fn restart_relay(
        &mut self,
        is_crash: bool,
        downtime: Duration,
        change: Option<ConfigChange>,
    ) {
        if is_crash {
            self.oracle.record_crash();
        } else {
            self.environment.drive(self.relay.engine.finish_attempts()).await;
        }
        self.environment.drive(self.relay.engine.stop()).await;
        self.environment.advance_time(downtime).await;
        self.check_new_requests();
        if let Some(change) = change {
            self.oracle.record_config_change(change);
        }
        self.oracle.record_start();
        self.relay = self.environment.start_relay(&self.oracle.topology).await;
    }

    async fn wait_for_duration(&mut self, duration: Duration) {
        let deadline = Instant::now() + duration;
        for tick in self.iter_ticks().take(MAX_TICKS_PER_WAIT) {
            if Instant::now() >= deadline {
                break;
            }
            self.environment.run_tick(tick.min(deadline - Instant::now())).await;
        }
    }

    /// Makes every receiver healthy, and checks that deliveries settle until none can be sent. It
    /// calls no API that would wake a queue.
    async fn wait_until_drained(&mut self) {
        self.environment.receivers.lock().behaviors = [Behavior::HEALTHY; SINK_COUNT];
        let timing = self.oracle.topology.timing;
        // One delay of the sink, for a 429 or its circuit breaker, and one of the delivery.
        let max_stall = 2 * timing.max_retry_delay + timing.digest_window + 2 * timing.max_tick;
        let (mut remaining_keys, mut progressed_at) =
            (self.oracle.list_sendable_deliveries(), Instant::now());
        for tick in self.iter_ticks() {
            if remaining_keys.is_empty() {
                break;
            }
            assert!(
                progressed_at.elapsed() <= max_stall,
                "{:?} is violated: no progress within {max_stall:?} for {remaining_keys:?}",
                Invariant::PendingIsDelivered
            );
            self.environment.run_tick(tick).await;
            self.check_invariants().await;
            let previous_count = remaining_keys.len();
            remaining_keys = self.oracle.list_sendable_deliveries();
            if remaining_keys.len() < previous_count {
                progressed_at = Instant::now();
            }
        }
    }

    /// Returns durations that triple up to the longest tick.
    fn iter_ticks(&self) -> impl Iterator<Item = Duration> + use<> {
        let max_tick = self.oracle.topology.timing.max_tick;
        std::iter::successors(Some(FIRST_TICK), move |tick| Some(max_tick.min(3 * *tick)))
    }

    async fn check_invariants(&mut self) {
        let views = self.list_deliveries().await;
        let (control, admin) = (&self.relay.control, &self.relay.admin);
        let signals = control.signal_reader.list_signals(admin, Some(SignalStatus::Open)).await;
        self.check_new_requests();
        self.oracle.check_statuses(&views);
        self.oracle.check_signals(&signals.unwrap());
    }

    fn check_new_requests(&mut self) {
        let requests = std::mem::take(&mut self.environment.receivers.lock().new_requests);
        for request in &requests {
            self.log.push(format!(
                "{:>12.3?}     sink {} got {:?}: {:?}",
                request.received_at - self.environment.started_at,
                request.sink_index,
                request.event_numbers,
                request.response
            ));
            self.oracle.check_request(request);
        }
        assert!(requests.len() < MAX_NEW_REQUESTS, "the relay retries without a delay");
    }

    /// Returns all deliveries, once the relay is idle.
    async fn list_deliveries(&self) -> Vec<DeliveryView> {
        self.environment.runtime.wait_until_idle().await;
        let (control, admin, filter) = (&self.relay.control, &self.relay.admin, Filter::default());
        let mut pagination = Pagination { limit: Some("1000".into()), ..Pagination::default() };
        let mut views = Vec::new();
        loop {
            let page = control.history.list_deliveries(admin, &filter, &pagination).await.unwrap();
            views.extend(page.items);
            match page.next_cursor {
                Some(cursor) => pagination.cursor = Some(cursor),
                None => return views,
            }
        }
    }
}
