//! Which time counts towards `retry.give_up_after`.

use hookrelay_model::Reason;
use serde_json::json;
use tokio::time::sleep;

use crate::harness::{CONNECTION_FAILURE, HOUR, MINUTE, Simulation};

/// Starts a simulation whose only event has used 30 minutes of a one-hour `give_up_after`.
async fn start_with_half_budget_used() -> Simulation {
    let simulation =
        Simulation::new(json!({ "retry": { "max": "1m", "give_up_after": "1h" } })).await;
    simulation.set_responder(|_| 500);
    simulation.send_events([0]).await;
    sleep(30 * MINUTE).await;
    simulation
}

async fn assert_half_budget_remains(simulation: &Simulation) {
    sleep(25 * MINUTE).await;
    assert_eq!(simulation.list_dead_reasons().await, []);
    sleep(10 * MINUTE).await;
    assert_eq!(simulation.list_dead_reasons().await, [Reason::RetriesExhausted]);
}

#[tokio::test(start_paused = true)]
async fn failing_delivery_is_dead_after_give_up_after() {
    assert_half_budget_remains(&start_with_half_budget_used().await).await;
}

#[tokio::test(start_paused = true)]
async fn pause_does_not_consume_retry_budget() {
    let simulation = start_with_half_budget_used().await;
    simulation.set_sink_paused(true).await;
    sleep(5 * HOUR).await;
    simulation.set_sink_paused(false).await;
    assert_half_budget_remains(&simulation).await;
}

#[tokio::test(start_paused = true)]
async fn downtime_does_not_consume_retry_budget() {
    let mut simulation = start_with_half_budget_used().await;
    simulation.restart(5 * HOUR).await;
    assert_half_budget_remains(&simulation).await;
}

#[tokio::test(start_paused = true)]
async fn open_circuit_does_not_consume_retry_budget() {
    let simulation = start_with_half_budget_used().await;
    simulation.set_responder(|_| CONNECTION_FAILURE);
    simulation.send_events(1..10).await;
    sleep(5 * HOUR).await;
    simulation.set_responder(|number| if number == 0 { 500 } else { 200 });
    assert_half_budget_remains(&simulation).await;
    assert_eq!(simulation.list_delivered_numbers().len(), 9);
}
