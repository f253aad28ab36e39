//! Delays caused by retry backoff, rate limits, 429 responses, the circuit breaker and pauses.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use super::support::*;
use crate::harness::{MockReceiver, MockResponse, TestServer};

/// Just under one second, because the relay's clock has millisecond resolution.
const MIN_EXPECTED_DELAY: Duration = Duration::from_millis(990);

/// Makes `receiver` respond to the first request with `status` and `Retry-After: 1`, and to later
/// requests with 200.
fn respond_with_retry_after_once(receiver: &MockReceiver, status: u16) {
    let mut first_response =
        Some(MockResponse { headers: vec![("retry-after", "1".into())], ..status.into() });
    receiver.respond_with(move |_| first_response.take().unwrap_or(200.into()));
}

#[tokio::test]
async fn retries_back_off_keep_their_id_and_do_not_affect_other_sinks() {
    let (failing_receiver, healthy_receiver) =
        (MockReceiver::start().await, MockReceiver::start().await);
    let mut statuses = [500, 0, 503].into_iter();
    failing_receiver.respond_with(move |_| MockResponse {
        headers: vec![("connection", "close".into())],
        ..statuses.next().unwrap_or(200).into()
    });
    let config = [
        build_unauthenticated_source_config(&["failing", "healthy"]),
        build_sink_config("failing", &failing_receiver.url("/"), "retry.first = '100ms'"),
        build_sink_config("healthy", &healthy_receiver.url("/"), ""),
    ];
    let server = TestServer::start(&config.concat()).await;
    let delivery = wait_for_delivery(
        &server,
        &post_webhook_event(&server, "{}").await,
        "failing",
        "delivered",
    )
    .await;

    let (requests, attempts) =
        (failing_receiver.requests(), delivery["recentAttempts"].as_array().unwrap());
    let statuses = Vec::from_iter(attempts.iter().map(|attempt| attempt["statusCode"].as_u64()));
    assert_eq!(statuses, [Some(500), None, Some(503), Some(200)]);
    for (index, pair) in requests.windows(2).enumerate() {
        assert!(pair[1].received_at - pair[0].received_at >= Duration::from_millis(70 << index));
        assert_eq!(pair[1].header("webhook-id"), delivery["id"]);
        assert_eq!(pair[1].header("x-delivery-attempt"), (index + 2).to_string());
    }
    let healthy_requests = healthy_receiver.wait_for_requests(1).await;
    assert!(
        healthy_requests.len() == 1 && healthy_requests[0].header("webhook-id") != delivery["id"]
    );
}

#[tokio::test]
async fn retry_after_delays_the_retry_up_to_the_maximum() {
    let (server, receiver) =
        start_server_and_receiver("retry = { first = '10ms', max = '1s' }").await;
    respond_with_retry_after_once(&receiver, 503);
    post_webhook_event(&server, "{}").await;
    let requests = receiver.wait_for_requests(2).await;
    assert!(requests[1].received_at - requests[0].received_at >= MIN_EXPECTED_DELAY);

    receiver.respond_with(|_| MockResponse {
        headers: vec![("retry-after", "86400".into())],
        ..503.into()
    });
    post_webhook_event(&server, "{}").await;
    assert_eq!(receiver.wait_for_requests(4).await[3].header("x-delivery-attempt"), "2");
}

#[tokio::test]
async fn status_429_delays_the_whole_sink_without_consuming_an_attempt() {
    let (server, receiver) = start_server_and_receiver("concurrency = 1\nretry.attempts = 1").await;
    respond_with_retry_after_once(&receiver, 429);
    for number in 0..3 {
        post_webhook_event(&server, number).await;
    }
    server.wait_for_stats(json!({ "delivered": 3 })).await;
    let requests = receiver.requests();
    assert!(requests[1].received_at - requests[0].received_at >= MIN_EXPECTED_DELAY);
    assert_eq!(collect_bodies(&requests), ["0", "0", "1", "2"]);
}

#[tokio::test]
async fn rate_limit_spreads_a_burst() {
    let (server, receiver) = start_server_and_receiver("rate = '5/500ms'").await;
    let started_at = Instant::now();
    for number in 0..15 {
        post_webhook_event(&server, number).await;
    }
    assert!(
        receiver.wait_for_requests(15).await[14].received_at - started_at >= MIN_EXPECTED_DELAY
    );
}

#[tokio::test]
async fn expired_token_opens_circuit_and_corrected_sink_receives_all_in_order() {
    let build_settings =
        |token| format!("concurrency = 1\nretry.first = '5m'\nauth.bearer = '{token}'");
    let (server, receiver) = start_server_and_receiver(&build_settings("expired")).await;
    receiver.respond_with(|request| {
        if request.header("authorization") == "Bearer renewed" { 200 } else { 401 }
    });
    for number in 0..20 {
        post_webhook_event(&server, number).await;
    }
    server.wait_for_log_entry(json!({ "signal": "sink-unhealthy" })).await;
    server.wait_for_stats(json!({ "pending": 20, "dead": 0 })).await;
    assert_eq!(receiver.requests().len(), 5);

    server
        .reload_config(&build_single_route_config(&receiver.url("/"), &build_settings("renewed")))
        .await;
    server.wait_for_stats(json!({ "delivered": 20 })).await;
    assert_eq!(
        collect_bodies(&receiver.requests()[5..]),
        Vec::from_iter((0..20).map(|number| number.to_string()))
    );
}

#[tokio::test]
async fn paused_sink_keeps_deliveries_pending_across_restart() {
    let (paused_receiver, other_receiver) =
        (MockReceiver::start().await, MockReceiver::start().await);
    let sink_configs = build_sink_config("out", &paused_receiver.url("/"), "")
        + &build_sink_config("other", &other_receiver.url("/"), "");
    let server = TestServer::start(
        &(build_unauthenticated_source_config(&["out", "other"]) + &sink_configs),
    )
    .await;
    assert_eq!(server.post("/sinks/out/pause", json!({})).await.expect_status(200)["paused"], true);
    server.post("/sinks/unknown/pause", json!({})).await.expect_error(404, "not_found");
    post_webhook_event(&server, "before").await;
    let server = server.restart(Signal::TERM).await;
    post_webhook_event(&server, "after").await;
    server.wait_for_stats(json!({ "pending": 2, "delivered": 2 })).await;
    assert!(paused_receiver.requests().is_empty());

    server.post("/sinks/out/resume", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 4 })).await;
}

#[tokio::test]
async fn failing_delivery_blocks_only_its_order_key_until_it_is_dead() {
    let route_config = "[sources.in.routes.out]\norder_by = 'payload.key'";
    let (server, receiver) =
        start_server_and_receiver(&format!("{FAST_RETRY_SETTING}\n{route_config}")).await;
    receiver.respond_with(|request| if request.json()["fail"] == true { 500 } else { 200 });
    post_webhook_event(&server, json!({ "key": "a", "fail": true })).await;
    let blocked_event_id = post_webhook_event(&server, json!({ "key": "a" })).await;
    post_webhook_event(&server, json!({ "key": "b" })).await;
    post_webhook_event(&server, "{}").await;
    server.wait_for_log_entry(json!({ "signal": "order-key-missing" })).await;
    server.wait_for_stats(json!({ "pending": 2, "delivered": 2 })).await;
    assert_eq!(
        wait_for_delivery(&server, &blocked_event_id, "out", "pending").await["attempts"],
        0
    );

    receiver.respond_with(|request| if request.json()["fail"] == true { 400 } else { 200 });
    server.wait_for_stats(json!({ "dead": 1, "delivered": 3 })).await;
}
