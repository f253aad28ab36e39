use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::harness::{HOUR, MINUTE, SECOND, Simulation};

#[tokio::test(start_paused = true)]
async fn large_backlog_on_one_order_key_does_not_block_other_keys() {
    const BLOCKED_COUNT: u32 = 10_000;
    let (simulation, get_order_key) =
        (Simulation::with_order_keys(json!({})).await, |event_number: u32| {
            event_number.max(BLOCKED_COUNT - 1)
        });
    simulation.set_responder(|event_number| if event_number == 0 { 500 } else { 200 });
    for first_number in (0..BLOCKED_COUNT).step_by(5000) {
        simulation.send_keyed_events(first_number..first_number + 5000, get_order_key).await;
    }
    simulation.send_keyed_events(BLOCKED_COUNT..BLOCKED_COUNT + 100, get_order_key).await;
    sleep(SECOND).await;
    assert_eq!(
        simulation.list_delivered_numbers(),
        Vec::from_iter(BLOCKED_COUNT..BLOCKED_COUNT + 100)
    );

    simulation.set_responder(|_| 200);
    simulation.wait_until_drained(HOUR).await;
    simulation.assert_delivered_in_order(BLOCKED_COUNT + 100, get_order_key);
}

#[tokio::test(start_paused = true)]
async fn permanently_failing_events_do_not_block_valid_events() {
    let simulation = Simulation::new(json!({})).await;
    simulation.set_responder(|event_number| if event_number < 200 { 500 } else { 200 });
    simulation.send_events(0..200).await;
    for event_number in 200..320 {
        simulation.send_events([event_number]).await;
        sleep(2 * SECOND).await;
        assert_eq!(simulation.list_delivered_numbers().last(), Some(&event_number));
        sleep(MINUTE).await;
    }
    assert_eq!(simulation.get_totals().await.pending, 200);
}

#[tokio::test(start_paused = true)]
async fn valid_events_among_failing_events_are_delivered_within_seconds() {
    let simulation = Simulation::new(json!({})).await;
    // The valid events are in the middle, where probing the oldest or newest delivery does not find
    // them.
    simulation
        .set_responder(|event_number| if (100..150).contains(&event_number) { 200 } else { 500 });
    simulation.send_events(0..250).await;
    sleep(15 * SECOND).await;
    assert_eq!(simulation.list_delivered_numbers().len(), 50);
}

#[tokio::test(start_paused = true)]
async fn first_attempts_alternate_with_retries() {
    let sink_settings = json!({ "concurrency": 2, "breaker": false, "retry": { "first": "1m" } });
    let simulation = Simulation::new(sink_settings).await;
    simulation.set_responder(|_| 408);
    simulation.send_events(0..1000).await;
    sleep(10 * SECOND).await;
    simulation.set_sink_paused(true).await;
    simulation.send_events(1000..2000).await;
    sleep(2 * MINUTE).await;

    simulation.set_responder(|_| 200);
    simulation.set_sink_paused(false).await;
    simulation.wait_until_drained(MINUTE).await;
    let delivered_numbers = simulation.list_delivered_numbers();
    assert_eq!(delivered_numbers.len(), 2000);
    for chunk in delivered_numbers.chunks(100) {
        let retry_count = chunk.iter().filter(|event_number| **event_number < 1000).count();
        assert!((40..=60).contains(&retry_count), "{retry_count} retries in a hundred");
    }
}

#[tokio::test(start_paused = true)]
async fn rate_limit_allows_one_burst_then_spaces_attempts_evenly() {
    let (simulation, started_at) =
        (Simulation::new(json!({ "rate": "10/min" })).await, Instant::now());
    simulation.send_events(0..110).await;
    simulation.wait_until_drained(HOUR).await;
    let attempt_offset_seconds: Vec<_> = simulation
        .list_attempts()
        .iter()
        .map(|attempt| (attempt.received_at - started_at).as_secs())
        .collect();
    let expected_offset_seconds: Vec<_> =
        (0..110u64).map(|index| index.saturating_sub(9) * 6).collect();
    assert_eq!(attempt_offset_seconds, expected_offset_seconds);
}
