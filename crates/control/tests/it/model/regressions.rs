//! Minimal histories for the faults that random histories have found.

use std::time::Duration;

use fastrand::Rng;
use hookrelay_api_types::ReplayOptions;

use super::{
    operations::{
        Operation::{self, *},
        PauseTarget,
    },
    oracle::{DeliveryKey, Selector},
    receiver::{Behavior, Response},
    simulated_time::SimulatedRuntime,
    simulation::Simulation,
    storage::Backend,
    topology::{ConfigChange, OrderField, Route, SinkSettings, Timing, Topology},
};

const TIMING: Timing = Timing::SHORT;
const PLAIN_ROUTE: Route = Route { template_version: None, order_by: None, has_digest: false };
const DIGEST_ROUTE: Route = Route { has_digest: true, ..PLAIN_ROUTE };

/// Runs `operations` on one sink. The first source has `route`, and the second one a plain route.
fn run_operations(
    sink: SinkSettings,
    route: Route,
    operations: impl IntoIterator<Item = Operation>,
) {
    run_operations_on(&Backend::Sqlite, TIMING, (sink, route), operations);
}

fn run_operations_on(
    backend: &Backend,
    timing: Timing,
    (sink, route): (SinkSettings, Route),
    operations: impl IntoIterator<Item = Operation>,
) {
    let mut topology = Topology::new(timing, false);
    topology.apply_change(ConfigChange::AddSink { sink_index: 0, name: "sink".into() });
    topology.sink_settings[0] = sink;
    (topology.routes[0][0], topology.routes[1][0]) = (Some(route), Some(PLAIN_ROUTE));
    SimulatedRuntime::run(async |runtime| {
        let (rng, mut log) = (Rng::with_seed(0), Vec::new());
        let mut simulation = Simulation::start(runtime, backend, topology, rng, &mut log).await;
        for operation in operations {
            simulation.run_operation(operation).await;
        }
        simulation.finish().await;
    });
}

fn respond_with(status: u16) -> Operation {
    let behavior = Behavior { response: Response::Status(status), ..Behavior::HEALTHY };
    SetBehavior { sink_index: 0, behavior }
}

fn send_events(source_index: usize, count: usize) -> Operation {
    SendEvents { source_index, count }
}

fn build_push_sink() -> SinkSettings {
    SinkSettings { is_push: true, ..SinkSettings::default() }
}

#[test]
fn cancelling_by_sink_includes_the_deliveries_of_a_removed_route() {
    let operations = [
        respond_with(503),
        send_events(0, 1),
        Reconfigure(ConfigChange::SetRoute { source_index: 0, sink_index: 0, route: None }),
        Wait(TIMING.max_retry_delay),
        Cancel(Selector::Matching { sink_index: Some(0), source_index: None }),
    ];
    let route = Route { template_version: Some(1), ..PLAIN_ROUTE };
    run_operations(SinkSettings::default(), route, operations);
}

#[test]
fn failing_digest_is_not_retried_without_a_delay_while_a_later_message_waits() {
    let operations = [
        respond_with(500),
        send_events(0, 2),
        Wait(TIMING.digest_window + TIMING.first_retry_delay),
        send_events(1, 1),
        Wait(TIMING.max_retry_delay),
    ];
    run_operations(build_push_sink(), DIGEST_ROUTE, operations);
}

#[test]
fn throttled_digest_raises_a_signal() {
    let sink = SinkSettings { concurrency: Some(2), ..build_push_sink() };
    let operations = [respond_with(429), send_events(0, 2), Wait(3 * TIMING.stale_after)];
    run_operations(sink, DIGEST_ROUTE, operations);
}

#[test]
fn slowly_draining_backlog_raises_a_signal_after_a_backward_clock_step() {
    let behavior = Behavior { latency: Duration::from_millis(2900), ..Behavior::HEALTHY };
    let mut operations = vec![SetBehavior { sink_index: 0, behavior }];
    for _ in 0..18 {
        operations.extend([send_events(0, 1), Wait(Duration::from_millis(100))]);
    }
    operations.extend([StepClock { millis: -3_600_000 }, Wait(2 * TIMING.stale_after)]);
    let sink = SinkSettings { concurrency: Some(1), ..SinkSettings::default() };
    run_operations(sink, PLAIN_ROUTE, operations);
}

/// Runs `first_operations`, and then `last_operations` once an ordered push sink has a backlog that
/// is old enough to become digests. The events 0, 3, 6 and so on share an order key.
fn run_with_ordered_backlog(
    backend: &Backend,
    first_operations: &[Operation],
    last_operations: &[Operation],
) {
    let backlog_operations =
        [SetPaused(PauseTarget::Sink(0), true), send_events(0, 40), Wait(Duration::from_mins(11))];
    let operations = [first_operations, &backlog_operations, last_operations].concat();
    let sink = SinkSettings { has_rate: true, ..build_push_sink() };
    let route = Route { order_by: Some(OrderField::Customer), ..PLAIN_ROUTE };
    run_operations_on(backend, Timing::DEFAULT, (sink, route), operations);
}

fn select_event(event_number: usize) -> Selector {
    Selector::One(DeliveryKey { sink_index: 0, event_number })
}

fn replay_event(event_number: usize, force: bool) -> Operation {
    let options = ReplayOptions { force, ..ReplayOptions::default() };
    Replay { selector: select_event(event_number), options }
}

#[test]
fn forced_replay_does_not_block_a_sink_that_is_catching_up() {
    let first_operations =
        [respond_with(400), send_events(0, 1), respond_with(200), send_events(0, 3)];
    run_with_ordered_backlog(&Backend::Sqlite, &first_operations, &[replay_event(0, true)]);
}

#[test]
fn replay_keeps_its_order_between_the_members_of_a_digest() {
    for backend in [Backend::Sqlite, Backend::create_postgres()] {
        for digest_status in [200, 503] {
            let last_operations = [
                Cancel(select_event(6)),
                respond_with(digest_status),
                SetPaused(PauseTarget::Sink(0), false),
                Wait(Duration::from_secs(20)),
                replay_event(6, false),
            ];
            run_with_ordered_backlog(&backend, &[], &last_operations);
        }
    }
}

#[test]
fn members_of_a_catch_up_digest_get_new_order_keys() {
    let route = Some(Route { order_by: Some(OrderField::Region), ..PLAIN_ROUTE });
    let last_operations = [
        respond_with(503),
        SetPaused(PauseTarget::Sink(0), false),
        Wait(Duration::from_secs(20)),
        Reconfigure(ConfigChange::SetRoute { source_index: 0, sink_index: 0, route }),
    ];
    run_with_ordered_backlog(&Backend::Sqlite, &[], &last_operations);
}
