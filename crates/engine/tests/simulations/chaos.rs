//! Seeded random sequences of restarts, pauses, failures and bursts.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::harness::{CONNECTION_FAILURE, MINUTE, SECOND, Simulation};

#[tokio::test(start_paused = true)]
async fn delivers_exactly_once_and_in_key_order_under_random_faults() {
    for seed in 0..12 {
        println!("seed {seed}");
        let (mut rng, is_ordered) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let sink_settings = json!({
            "concurrency": rng.choice([1, 1, 3, 16]),
            "rate": rng.choice([json!(false), json!(false), json!("20/s")]),
            "retry": { "first": "1s", "max": "4s" },
        });
        let mut simulation = if is_ordered {
            Simulation::with_order_keys(sink_settings).await
        } else {
            Simulation::new(sink_settings).await
        };
        let (mut sent_count, get_order_key) = (0, |event_number| event_number % 5);
        for _ in 0..50 {
            match rng.u8(..12) {
                0 => simulation.restart(SECOND).await,
                1 => simulation.set_sink_paused(rng.u8(..3) == 0).await,
                2..6 => {
                    let (mut response_rng, failures_in_ten) =
                        (rng.fork(), rng.choice([0, 3, 10]).unwrap());
                    let failure_status =
                        rng.choice([CONNECTION_FAILURE, 408, 429, 500, 503]).unwrap();
                    simulation.set_responder(move |_| {
                        if response_rng.u8(..10) < failures_in_ten { failure_status } else { 200 }
                    });
                }
                _ => {
                    let burst_size = rng.choice([1, 1, 2, 5, 80]).unwrap();
                    simulation
                        .send_keyed_events(sent_count..sent_count + burst_size, get_order_key)
                        .await;
                    sent_count += burst_size;
                }
            }
            sleep(Duration::from_millis(rng.choice([0, 5, 10, 300, 5000]).unwrap())).await;
        }
        simulation.set_responder(|_| 200);
        simulation.set_sink_paused(false).await;
        // Polling would hide a queue that failed to wake, so the gaps between attempts are checked
        // too.
        let (previous_attempt_count, resumed_at) =
            (simulation.list_attempts().len(), tokio::time::Instant::now());
        simulation.wait_until_drained(2 * MINUTE).await;
        let attempts = simulation.list_attempts();
        attempts[previous_attempt_count..].iter().fold(
            resumed_at,
            |previous_attempt_at, attempt| {
                assert!(
                    attempt.received_at - previous_attempt_at <= 5 * SECOND,
                    "the queue stalled"
                );
                attempt.received_at
            },
        );
        simulation.assert_delivered_in_order(
            sent_count,
            if is_ordered { get_order_key } else { |event_number| event_number },
        );
        simulation.engine.stop().await;
    }
}
