use hookrelay_model::Reason;
use serde_json::json;
use tokio::time::sleep;

use crate::harness::{
    CONNECTION_FAILURE, DAY, HOUR, MINUTE, RECEIVER_LATENCY, SECOND, Simulation, advance_time,
};

#[tokio::test(start_paused = true)]
async fn delivers_in_order_after_four_days_of_401_at_low_load() {
    let (simulation, get_order_key) =
        (Simulation::with_order_keys(json!({})).await, |event_number| event_number % 7);
    let event_count = 4 * 24 * 60;
    simulation.set_responder(|_| 401);
    for event_number in 0..event_count {
        simulation.send_keyed_events([event_number], get_order_key).await;
        advance_time(MINUTE).await;
    }
    let probe_count = simulation.list_attempts().len();
    assert!(
        (900..1700).contains(&probe_count),
        "expected about one probe every five minutes, got {probe_count}"
    );

    simulation.set_responder(|_| 200);
    simulation.wait_until_drained(6 * MINUTE).await;
    simulation.assert_delivered_in_order(event_count, get_order_key);
}

#[tokio::test(start_paused = true)]
async fn delivers_in_order_after_four_days_of_401_at_full_load() {
    let (simulation, get_order_key) =
        (Simulation::with_order_keys(json!({})).await, |event_number| event_number % 50);
    let mut response_count = 0;
    simulation.set_responder(move |_| {
        response_count += 1;
        if response_count <= 500 { 200 } else { 401 }
    });
    for burst_index in 0..4 {
        simulation
            .send_keyed_events(burst_index * 2000..(burst_index + 1) * 2000, get_order_key)
            .await;
        sleep(MINUTE).await;
        advance_time(DAY).await;
    }
    let totals = simulation.get_totals().await;
    assert_eq!((totals.delivered, totals.dead), (500, 0));

    simulation.set_responder(|_| 200);
    simulation.wait_until_drained(6 * MINUTE).await;
    simulation.assert_delivered_in_order(8000, get_order_key);
}

#[tokio::test(start_paused = true)]
async fn concurrency_one_preserves_order_through_outages() {
    for status in [401, 500, 503, CONNECTION_FAILURE] {
        for (batch_size, interval) in [(1, MINUTE), (20, 7 * SECOND)] {
            let simulation = Simulation::new(json!({ "concurrency": 1 })).await;
            simulation.set_responder(move |_| status);
            for batch_index in 0..40 {
                if batch_index == 30 {
                    simulation.set_responder(|_| 200);
                }
                simulation
                    .send_events(batch_index * batch_size..(batch_index + 1) * batch_size)
                    .await;
                sleep(interval).await;
            }
            simulation.wait_until_drained(6 * MINUTE).await;
            println!("status {status}, batch size {batch_size}");
            simulation.assert_delivered_in_order(40 * batch_size, |_| 0);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn failing_oldest_payloads_do_not_block_a_queue_with_concurrency_one() {
    for status in [404, 500, CONNECTION_FAILURE] {
        let simulation = Simulation::new(json!({ "concurrency": 1 })).await;
        simulation.set_responder(move |event_number| if event_number < 6 { status } else { 200 });
        simulation.send_events(0..50).await;
        sleep(MINUTE).await;
        assert_eq!(simulation.list_delivered_numbers().len(), 44, "{status}");
        assert!(
            simulation.list_attempts().len() < 120,
            "{status} made {} attempts",
            simulation.list_attempts().len()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn refused_deliveries_survive_a_restart_before_the_circuit_opens() {
    let mut simulation = Simulation::with_order_keys(json!({})).await;
    simulation.set_responder(|event_number| if event_number == 0 { 400 } else { 401 });
    for event_number in 0..12 {
        simulation.send_events([event_number]).await;
        sleep(MINUTE).await;
        if event_number == 3 {
            simulation.restart(SECOND).await;
        }
    }
    simulation.set_responder(|_| 200);
    simulation.wait_until_drained(HOUR).await;
    assert_eq!(simulation.list_delivered_numbers(), Vec::from_iter(1..12));
    assert_eq!(
        simulation.list_dead_reasons().await,
        [Reason::Rejected],
        "only the delivery that got 400 should be dead"
    );
}

#[tokio::test(start_paused = true)]
async fn thirty_day_outage_abandons_deliveries_and_resets_the_circuit_breaker() {
    let simulation = Simulation::new(json!({})).await;
    simulation.set_responder(|_| CONNECTION_FAILURE);
    simulation.send_events(0..20).await;
    sleep(MINUTE).await;
    advance_time(30 * DAY - HOUR).await;
    assert_eq!(simulation.get_totals().await.pending, 20);
    advance_time(2 * HOUR).await;
    assert_eq!(simulation.list_dead_reasons().await, [Reason::SinkUnreachable; 20]);

    simulation.set_responder(|_| 200);
    simulation.send_events([20]).await;
    sleep(2 * RECEIVER_LATENCY).await;
    assert_eq!(simulation.list_delivered_numbers(), [20]);
}

#[tokio::test(start_paused = true)]
async fn cancelling_all_deliveries_resets_the_outage() {
    let simulation = Simulation::new(json!({})).await;
    simulation.set_responder(|_| CONNECTION_FAILURE);
    simulation.send_events(0..20).await;
    sleep(MINUTE).await;
    simulation.cancel_pending_deliveries().await;
    advance_time(31 * DAY).await;

    simulation.set_responder(|_| 200);
    simulation.send_events([20]).await;
    simulation.wait_until_drained(MINUTE).await;
    assert_eq!(simulation.list_delivered_numbers(), [20]);
}

#[tokio::test(start_paused = true)]
async fn four_deliveries_outlast_two_days_of_401() {
    let simulation = Simulation::new(json!({})).await;
    simulation.set_responder(|_| 401);
    simulation.send_events(0..4).await;
    advance_time(2 * DAY).await;
    simulation.set_responder(|_| 200);
    advance_time(HOUR).await;
    simulation.wait_until_drained(MINUTE).await;
    assert_eq!(simulation.get_totals().await.delivered, 4);
}

#[tokio::test(start_paused = true)]
async fn forward_clock_step_neither_ends_an_outage_nor_a_rate_limit() {
    let simulation = Simulation::new(json!({ "rate": "10/h" })).await;
    simulation.set_responder(|_| CONNECTION_FAILURE);
    simulation.send_events(0..20).await;
    sleep(MINUTE).await;
    let attempt_count = simulation.list_attempts().len();
    simulation.engine.clock.step_wall_clock(40 * DAY.as_millis() as i64);
    sleep(MINUTE).await;
    assert_eq!(simulation.get_totals().await.pending, 20);
    assert_eq!(simulation.list_attempts().len(), attempt_count);
}

#[tokio::test(start_paused = true)]
async fn backward_clock_step_during_downtime_does_not_delay_a_retry() {
    let mut simulation = Simulation::new(json!({})).await;
    simulation.set_responder(|_| 500);
    simulation.send_events([0]).await;
    sleep(SECOND).await;
    simulation.engine.finish_attempts().await;
    simulation.engine.stop().await;
    simulation.engine.clock.step_wall_clock(-(DAY.as_millis() as i64));
    simulation.set_responder(|_| 200);
    simulation.start_again().await;
    simulation.wait_until_drained(10 * SECOND).await;
    assert_eq!(simulation.list_delivered_numbers(), [0]);
}
