//! The operations of a history, and their random generation.

use std::{iter::repeat_n, time::Duration};

use fastrand::Rng;
use hookrelay_api_types::ReplayOptions;
use hookrelay_model::{ErrorKind, Status};

use super::{
    oracle::{DeliveryKey, Oracle, Selector},
    receiver::{Behavior, Response, Scope},
    topology::{
        ConfigChange, OrderField, Route, SINK_COUNT, SOURCE_COUNT, SinkSettings, Timing, Topology,
    },
};

/// Keeps every member of a digest within its list of 200 events.
const MAX_EVENTS: usize = 120;
const HOUR_MILLIS: i64 = 3_600_000;

#[derive(Clone, Copy, Debug)]
pub enum PauseTarget {
    Source(usize),
    Sink(usize),
}

#[derive(Clone, Debug)]
pub enum Operation {
    SendEvents {
        source_index: usize,
        count: usize,
    },
    SetBehavior {
        sink_index: usize,
        behavior: Behavior,
    },
    Wait(Duration),
    /// Makes every receiver healthy, and waits until all deliveries that can be sent are settled.
    Recover,
    Cancel(Selector),
    Acknowledge(Selector),
    Replay {
        selector: Selector,
        options: ReplayOptions,
    },
    SetPaused(PauseTarget, bool),
    Reconfigure(ConfigChange),
    StepClock {
        millis: i64,
    },
    /// A crash loses the outcomes of the attempts in flight. `change` is made during the downtime.
    Restart {
        is_crash: bool,
        downtime: Duration,
        change: Option<ConfigChange>,
    },
}

#[derive(Clone, Copy)]
enum OperationKind {
    SendEvents,
    SetBehavior,
    Wait,
    Recover,
    Cancel,
    Acknowledge,
    ReplayDead,
    ReplayDelivered,
    Pause,
    Resume,
    Reconfigure,
    StepClock,
    Restart,
}

#[derive(Clone, Copy)]
enum ChangeKind {
    SinkType,
    SinkUrl,
    SinkSettings,
    RemoveRoute,
    Template,
    OrderKey,
    Digest,
    RenameSink,
    RenameSource,
    RemoveSink,
    AddSink,
    Retention,
}

pub struct Generator {
    rng: Rng,
    /// Each kind occurs as many times as its weight.
    operation_kinds: Vec<OperationKind>,
    change_kinds: Vec<ChangeKind>,
    /// The largest number of events that one operation sends.
    max_burst: usize,
    /// Whether sinks keep the relay's default settings.
    uses_default_settings: bool,
    /// Makes names, URLs and templates unique.
    last_version: u32,
}

impl Generator {
    pub fn new(mut rng: Rng) -> Self {
        let max_burst = rng.choice([1, 3, 3, 8, 30]).unwrap();
        let uses_default_settings = rng.bool();
        let mut operation_kinds = {
            use OperationKind::*;
            let weights = [
                (Recover, 2),
                (Cancel, 4),
                (Acknowledge, 3),
                (ReplayDead, 8),
                (ReplayDelivered, 1),
                (Pause, 3),
                (Reconfigure, 12),
                (StepClock, 2),
                (Restart, 3),
            ];
            repeat_by_random_weight(&mut rng, weights)
        };
        for (kind, weight) in [
            (OperationKind::SendEvents, 20),
            (OperationKind::SetBehavior, 12),
            (OperationKind::Wait, 14),
            (OperationKind::Resume, 8),
            (OperationKind::Reconfigure, 6),
        ] {
            operation_kinds.extend(repeat_n(kind, weight));
        }
        let change_kinds = {
            use ChangeKind::*;
            let weights = [
                (SinkType, 2),
                (SinkUrl, 1),
                (SinkSettings, 1),
                (RemoveRoute, 4),
                (Template, 3),
                (OrderKey, 3),
                (Digest, 1),
                (RenameSink, 2),
                (RenameSource, 1),
                (RemoveSink, 1),
                (AddSink, 3),
                (Retention, 1),
            ];
            repeat_by_random_weight(&mut rng, weights)
        };
        Self {
            rng,
            operation_kinds,
            change_kinds,
            max_burst,
            uses_default_settings,
            last_version: 0,
        }
    }

    /// Returns a topology in which all sinks except the last are present.
    pub fn generate_topology(&mut self) -> Topology {
        let timing = self.choose([Timing::DEFAULT, Timing::SHORT]);
        let mut topology = Topology::new(timing, self.is_one_in(3));
        topology.has_retention = self.is_one_in(3);
        for sink_index in 0..SINK_COUNT {
            topology.sink_settings[sink_index] = self.generate_sink_settings();
            let order_by = self.generate_order_field();
            for routes in &mut topology.routes {
                routes[sink_index] = Some(Route {
                    template_version: self.is_one_in(3).then(|| self.allocate_version()),
                    order_by,
                    has_digest: self.is_one_in(3),
                });
            }
            if sink_index < SINK_COUNT - 1 {
                let name = format!("sink{}", self.allocate_version());
                topology.apply_change(ConfigChange::AddSink { sink_index, name });
            }
        }
        topology
    }

    pub fn generate_operation(&mut self, oracle: &Oracle) -> Operation {
        loop {
            if let Some(operation) = self.try_generate_operation(oracle) {
                return operation;
            }
        }
    }

    /// Returns `None` if the chosen kind of operation does not apply to the current state.
    fn try_generate_operation(&mut self, oracle: &Oracle) -> Option<Operation> {
        let topology = &oracle.topology;
        let Timing { first_retry_delay, stale_after, .. } = topology.timing;
        let (source_index, sink_index) = (self.choose_source(), self.choose_sink(topology));
        // A failed digest is too rare for an independent change of its sink's type to meet one.
        if let Some(sink_index) = self.rng.choice(oracle.list_sinks_with_failed_digests())
            && topology.sink_settings[sink_index].is_push
            && self.is_one_in(4)
        {
            let settings = SinkSettings { is_push: false, ..topology.sink_settings[sink_index] };
            return Some(Operation::Reconfigure(ConfigChange::SetSink { sink_index, settings }));
        }
        Some(match self.rng.choice(&self.operation_kinds)? {
            OperationKind::SendEvents => {
                let count = self.rng.usize(1..=self.max_burst);
                (oracle.event_count + count <= MAX_EVENTS)
                    .then_some(Operation::SendEvents { source_index, count })?
            }
            OperationKind::SetBehavior => {
                Operation::SetBehavior { sink_index, behavior: self.generate_behavior() }
            }
            OperationKind::Wait => Operation::Wait(self.choose([
                Duration::from_millis(100),
                first_retry_delay,
                4 * first_retry_delay,
                stale_after / 2,
                2 * stale_after,
            ])),
            OperationKind::Recover => Operation::Recover,
            OperationKind::Cancel => {
                Operation::Cancel(self.generate_selector(oracle, Status::Pending)?)
            }
            OperationKind::Acknowledge => {
                Operation::Acknowledge(self.generate_selector(oracle, Status::Dead)?)
            }
            OperationKind::ReplayDead => {
                let selector = self.generate_selector(oracle, Status::Dead)?;
                let options =
                    ReplayOptions { force: self.is_one_in(5), include_resolved: self.is_one_in(3) };
                Operation::Replay { selector, options }
            }
            OperationKind::ReplayDelivered => {
                let key = self.rng.choice(oracle.list_deliveries(Status::Delivered))?;
                let options = ReplayOptions { force: true, include_resolved: false };
                Operation::Replay { selector: Selector::One(key), options }
            }
            OperationKind::Pause => {
                let targets = [PauseTarget::Source(source_index), PauseTarget::Sink(sink_index)];
                Operation::SetPaused(self.choose(targets), true)
            }
            OperationKind::Resume => {
                let targets: Vec<_> = list_paused_targets(topology).collect();
                Operation::SetPaused(self.rng.choice(targets)?, false)
            }
            OperationKind::Reconfigure => {
                Operation::Reconfigure(self.generate_config_change(topology)?)
            }
            OperationKind::StepClock => Operation::StepClock {
                millis: self.choose([-2 * HOUR_MILLIS, -5000, HOUR_MILLIS, 96 * HOUR_MILLIS]),
            },
            OperationKind::Restart => Operation::Restart {
                is_crash: self.rng.bool(),
                downtime: self.choose([Duration::from_secs(1), 2 * stale_after]),
                change: (!topology.is_managed && self.rng.bool())
                    .then(|| self.generate_config_change(topology))
                    .flatten(),
            },
        })
    }

    fn generate_behavior(&mut self) -> Behavior {
        use Response::{Error, RetryAfter, Status};
        let response = match self.rng.u8(..10) {
            0..2 => self.choose([200, 204].map(Status)),
            2 => {
                self.choose([ErrorKind::Connect, ErrorKind::Network, ErrorKind::Timeout].map(Error))
            }
            3..5 => self.choose([408, 425, 500, 502, 503].map(Status)),
            5 => self.choose([Status(429), RetryAfter(2), RetryAfter(86_400)]),
            6..8 => self.choose([302, 401, 403, 404, 410].map(Status)),
            _ => self.choose([400, 413, 422].map(Status)),
        };
        let scope = self.choose([
            Scope::AllRequests,
            Scope::AllRequests,
            Scope::RandomHalf,
            Scope::EveryNthEvent(4),
        ]);
        Behavior { response, scope, latency: Duration::from_millis(self.choose([0, 0, 700])) }
    }

    /// Returns `None` if no delivery has `status`.
    fn generate_selector(&mut self, oracle: &Oracle, status: Status) -> Option<Selector> {
        let mut keys = oracle.list_deliveries(status);
        let key @ DeliveryKey { sink_index, .. } = *self.rng.choice(&keys)?;
        Some(match self.rng.u8(..5) {
            0..2 => Selector::One(key),
            2 => {
                keys.retain(|other_key| *other_key == key || self.rng.bool());
                Selector::Listed(keys)
            }
            _ => Selector::Matching {
                sink_index: self.rng.bool().then_some(sink_index),
                source_index: self.is_one_in(3).then(|| self.rng.usize(..SOURCE_COUNT)),
            },
        })
    }

    fn generate_config_change(&mut self, topology: &Topology) -> Option<ConfigChange> {
        let (source_index, sink_index) = (self.choose_source(), self.choose_sink(topology));
        let settings = topology.sink_settings[sink_index];
        let set_sink = |settings| ConfigChange::SetSink { sink_index, settings };
        let set_route = |route| ConfigChange::SetRoute { source_index, sink_index, route };
        let version = self.allocate_version();
        let Some(route) = topology.routes[source_index][sink_index] else {
            let template_version = self.rng.bool().then_some(version);
            let order_by = self.generate_order_field();
            return Some(set_route(Some(Route { template_version, order_by, has_digest: false })));
        };
        Some(match self.rng.choice(&self.change_kinds)? {
            ChangeKind::SinkType => {
                set_sink(SinkSettings { is_push: !settings.is_push, ..settings })
            }
            ChangeKind::SinkUrl => set_sink(SinkSettings { url_version: version, ..settings }),
            ChangeKind::SinkSettings => set_sink(self.generate_sink_settings()),
            ChangeKind::RemoveRoute => set_route(None),
            ChangeKind::Template => {
                let template_version = (!self.is_one_in(3)).then_some(version);
                set_route(Some(Route { template_version, ..route }))
            }
            ChangeKind::OrderKey => {
                set_route(Some(Route { order_by: self.generate_order_field(), ..route }))
            }
            ChangeKind::Digest => set_route(Some(Route { has_digest: !route.has_digest, ..route })),
            ChangeKind::RenameSink => {
                ConfigChange::RenameSink { sink_index, name: format!("sink{version}") }
            }
            ChangeKind::RenameSource => {
                ConfigChange::RenameSource { source_index, name: format!("source{version}") }
            }
            // The API refuses to remove a sink that has pending deliveries.
            ChangeKind::RemoveSink => (!topology.is_managed
                && topology.is_sink_present.iter().filter(|is| **is).count() > 1)
                .then_some(ConfigChange::RemoveSink { sink_index })?,
            ChangeKind::AddSink => {
                let sink_index =
                    topology.is_sink_present.iter().position(|is_present| !is_present)?;
                let name = match topology.sinks[sink_index].name.as_str() {
                    // A new sink must not inherit deliveries through a name that another one had.
                    "" => topology.former_sink_names.last()?.clone(),
                    name => name.into(),
                };
                ConfigChange::AddSink { sink_index, name }
            }
            ChangeKind::Retention => ConfigChange::SetRetention(!topology.has_retention),
        })
    }

    fn generate_sink_settings(&mut self) -> SinkSettings {
        let (is_push, url_version) = (self.is_one_in(3), self.allocate_version());
        if self.uses_default_settings {
            return SinkSettings { is_push, url_version, ..SinkSettings::default() };
        }
        SinkSettings {
            is_push,
            url_version,
            concurrency: self.choose([None, Some(1), Some(3)]),
            is_breaker_disabled: self.is_one_in(4),
            has_rate: self.is_one_in(3),
            has_max_attempts: self.is_one_in(3),
            has_final_statuses: self.is_one_in(4),
        }
    }

    fn generate_order_field(&mut self) -> Option<OrderField> {
        self.choose([None, Some(OrderField::Customer), Some(OrderField::Region)])
    }

    /// Prefers the first source, so that several operations meet the same route.
    fn choose_source(&mut self) -> usize {
        if self.rng.bool() { 0 } else { self.rng.usize(..SOURCE_COUNT) }
    }

    /// Returns the index of a sink that is present. Prefers the first one.
    fn choose_sink(&mut self, topology: &Topology) -> usize {
        let indexes = (0..SINK_COUNT).filter(|index| topology.is_sink_present[*index]);
        let indexes = Vec::from_iter(indexes);
        if self.rng.bool() { indexes[0] } else { self.rng.choice(indexes).unwrap() }
    }

    fn choose<T, const N: usize>(&mut self, options: [T; N]) -> T {
        self.rng.choice(options).unwrap()
    }

    fn is_one_in(&mut self, count: u8) -> bool {
        self.rng.u8(..count) == 0
    }

    fn allocate_version(&mut self) -> u32 {
        self.last_version += 1;
        self.last_version
    }
}

/// Returns the operations that end every pause, and add every removed sink and route again.
pub fn list_unblocking_operations(topology: &Topology) -> Vec<Operation> {
    let mut operations: Vec<_> =
        list_paused_targets(topology).map(|target| Operation::SetPaused(target, false)).collect();
    for (sink_index, sink) in topology.sinks.iter().enumerate() {
        if !topology.is_sink_present[sink_index] && !sink.name.is_empty() {
            let name = sink.name.clone();
            operations.push(Operation::Reconfigure(ConfigChange::AddSink { sink_index, name }));
        }
        for (source_index, routes) in topology.routes.iter().enumerate() {
            if routes[sink_index].is_none() {
                let route = Some(Route::default());
                let change = ConfigChange::SetRoute { source_index, sink_index, route };
                operations.push(Operation::Reconfigure(change));
            }
        }
    }
    operations
}

fn list_paused_targets(topology: &Topology) -> impl Iterator<Item = PauseTarget> {
    let sources = (0..SOURCE_COUNT).filter(|index| topology.sources[*index].is_paused);
    let sinks = (0..SINK_COUNT).filter(|index| topology.sinks[*index].is_paused);
    sources.map(PauseTarget::Source).chain(sinks.map(PauseTarget::Sink))
}

/// Scales each weight by a random factor, which may be 0. A history then concentrates on a few
/// kinds, and so reaches combinations that fixed weights would make rare.
fn repeat_by_random_weight<T: Copy, const N: usize>(
    rng: &mut Rng,
    weights: [(T, usize); N],
) -> Vec<T> {
    let repeat_kind = |(kind, weight)| repeat_n(kind, weight * rng.choice([0, 1, 1, 4]).unwrap());
    weights.into_iter().flat_map(repeat_kind).collect()
}
