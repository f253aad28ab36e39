//! Many failing `/ingest` URLs must not starve a destination that works.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket};

use crate::{
    engine::support::*,
    harness::{Installation, MockReceiver, TestServer},
};

const INGEST_CONFIG: &str = "[ingest]\nallow_networks = ['127.0.0.0/8']\nsignature = 'none'\n";

async fn post_to_urls(server: &TestServer, urls: impl Iterator<Item = String>) {
    let requests = urls.map(|url| json!({ "url": url, "payload": {} }));
    server.post("/ingest", Value::from_iter(requests)).await.expect_status(202);
}

#[tokio::test]
async fn hanging_urls_delay_neither_a_sink_nor_a_healthy_url() {
    let receiver = MockReceiver::start().await;
    let config = build_single_route_config(&receiver.url("/"), INGEST_CONFIG) + "timeout = '5m'";
    let installation = Installation::new().await.with_config(&config);
    let server = installation.with_open_file_limit(1024).start_server().await;
    post_to_urls(&server, [receiver.url("/url")].into_iter()).await;
    server.wait_for_stats(json!({ "delivered": 1 })).await;

    // These never accept, so every request hangs. Each is an origin with its own limit.
    let mut listeners = Vec::new();
    for _ in 0..20 {
        listeners.push(TcpListener::bind("127.0.0.1:0").await.unwrap());
    }
    let addresses = listeners.iter().map(|listener| listener.local_addr().unwrap());
    let urls =
        addresses.cycle().zip(0..600).map(|(address, index)| format!("http://{address}/{index}"));
    post_to_urls(&server, urls).await;

    post_webhook_event(&server, "{}").await;
    post_to_urls(&server, [receiver.url("/url")].into_iter()).await;
    server.wait_for_stats(json!({ "delivered": 3, "pending": 600 })).await;
}

#[tokio::test]
async fn every_url_is_attempted_after_a_restart_with_more_queues_than_fit_in_memory() {
    const DEAD_URL_COUNT: usize = 54_000;
    // Bound but not listening, so that connections are refused.
    let closed_socket = TcpSocket::new_v4().unwrap();
    closed_socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed_address = closed_socket.local_addr().unwrap();
    let config = format!("{INGEST_CONFIG}retry.first = '1h'");
    let server = Installation::new_sqlite().with_config(&config).start_server().await;
    server.post("/sinks/ingest/pause", json!({})).await.expect_status(200);
    for first_index in (0..DEAD_URL_COUNT).step_by(9000) {
        let indexes = first_index..first_index + 9000;
        post_to_urls(&server, indexes.map(|index| format!("http://{closed_address}/{index}")))
            .await;
    }
    // A queue's position depends on its origin, so each healthy URL has its own.
    let mut receivers = Vec::new();
    for _ in 0..50 {
        receivers.push(MockReceiver::start().await);
    }
    post_to_urls(&server, receivers.iter().map(|receiver| receiver.url("/"))).await;

    let server = server.restart(Signal::TERM).await;
    server.post("/sinks/ingest/resume", json!({})).await.expect_status(200);
    let started_at = Instant::now();
    while receivers.iter().any(|receiver| receiver.requests().is_empty()) {
        assert!(
            started_at.elapsed() < Duration::from_mins(5),
            "{}",
            server.get("/stats").await.json()
        );
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(server.read_peak_memory_bytes() < 256_000_000);
}
