//! Steps of the system clock, as after an NTP correction or the resume of a virtual machine.

use serde_json::{Value, json};

use crate::{
    engine::support::*,
    harness::{Installation, MockReceiver, TestServer, uses_postgres, wait_until},
};

const HOUR_SECONDS: i64 = 3600;

async fn start_server(receiver: &MockReceiver, settings: &str) -> TestServer {
    let config = build_single_route_config(&receiver.url("/"), settings);
    let installation = Installation::new().await.with_config(&config.replace("dedupe = false", ""));
    installation.with_preloaded_library("stepping_clock").start_server().await
}

fn set_clock_offset(server: &TestServer, seconds: i64) {
    server.installation.write_file("next-offset", seconds.to_string());
    let [old_path, new_path] =
        ["next-offset", "clock-offset"].map(|name| server.installation.path(name));
    std::fs::rename(old_path, new_path).unwrap();
}

async fn get_last_retention_run(server: &TestServer) -> Value {
    server.get("/status").await.expect_status(200)["retention"]["lastRunAt"].take()
}

#[tokio::test]
async fn backward_step_delays_neither_a_retry_nor_a_rate_limit() {
    let receiver = MockReceiver::start().await;
    let mut statuses = [503].into_iter();
    receiver.respond_with(move |_| statuses.next().unwrap_or(200));
    let server = start_server(&receiver, "retry.first = '1s'\nrate = '4/s'").await;
    for number in 0..10 {
        post_webhook_event(&server, number).await;
    }
    receiver.wait_for_requests(2).await;
    set_clock_offset(&server, -2 * HOUR_SECONDS);
    server.wait_for_stats(json!({ "delivered": 10 })).await;
}

#[tokio::test]
async fn forward_step_prunes_no_recent_event_and_causes_no_false_duplicate() {
    let receiver = MockReceiver::start().await;
    let server = start_server(&receiver, "[retention]\nevents = '100s'").await;
    let event_id = post_webhook_event(&server, "recent").await;
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    set_clock_offset(&server, HOUR_SECONDS);
    for _ in 0..2 {
        let last_run = get_last_retention_run(&server).await;
        wait_until("a run of retention", async || {
            (get_last_retention_run(&server).await != last_run).then_some(())
        })
        .await;
    }
    server.get(&format!("/events/{event_id}")).await.expect_status(200);

    // On PostgreSQL no stored time depends on this node's clock, so the repetition is a duplicate.
    let stock_event = json!({ "id": "sku-1", "stock": 5 }).to_string();
    post_webhook_event(&server, &stock_event).await;
    set_clock_offset(&server, HOUR_SECONDS / 2);
    let response = server.post_webhook("/hooks/in", &[], stock_event).await.expect_status(200);
    assert_eq!(response["duplicate"], uses_postgres());
}

#[tokio::test]
async fn forward_step_does_not_end_an_outage_of_an_ingest_url() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| 503);
    let settings = format!("[ingest]\nallow_networks = ['127.0.0.1']\n{FAST_RETRY_SETTING}");
    let server = start_server(&receiver, &settings).await;
    let request = json!({ "url": receiver.url("/"), "secret": SECRET, "payload": {} });
    server.post("/ingest", vec![request; 10].into()).await.expect_status(202);
    server.wait_for_log_entry(json!({ "signal": "sink-unhealthy" })).await;
    set_clock_offset(&server, 4 * 24 * HOUR_SECONDS);
    receiver.clear_requests();
    receiver.wait_for_requests(3).await;
    receiver.respond_with(|_| 200);
    server.wait_for_stats(json!({ "delivered": 10 })).await;
}
