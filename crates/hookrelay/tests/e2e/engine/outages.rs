//! Outages of sinks that get few events, and what ends their waits.

use rustix::process::Signal;
use serde_json::{Value, json};

use super::support::*;
use crate::harness::{MockReceiver, MockResponse, TestServer, wait_for_signal, wait_until};

const STALE_AFTER_CONFIG: &str = "[alerts]\nstale_after = '1s'\n";

/// Starts a server that routes `in` to a Discord sink. The body's `severity` is the event's.
async fn start_chat_server(settings: &str) -> (TestServer, MockReceiver) {
    let receiver = MockReceiver::start().await;
    let config = format!(
        "{}[sinks.out]\ntype = 'discord'\nurl = '{}'\nrate = false\n{settings}\n{STALE_AFTER_CONFIG}",
        build_unauthenticated_source_config(&["out"]) + "severity = '{{ payload.severity }}'\n",
        receiver.url("/api/webhooks/1/token"),
    );
    (TestServer::start(&config).await, receiver)
}

async fn post_message(server: &TestServer, title: &str, severity: &str) {
    post_webhook_event(server, json!({ "title": title, "severity": severity })).await;
}

/// Returns the title of each message that `receiver` accepted.
fn list_accepted_titles(receiver: &MockReceiver) -> Vec<String> {
    let requests = receiver.requests().into_iter().filter(|request| request.response_status == 200);
    requests.map(|request| expect_string(&request.json()["embeds"][0]["title"])).collect()
}

async fn wait_for_attempt_count(server: &TestServer, expected_count: u64) {
    wait_until(&format!("{expected_count} recorded attempts"), async || {
        let deliveries = server.get("/deliveries").await.json();
        let counts =
            deliveries.as_array()?.iter().filter_map(|delivery| delivery["attempts"].as_u64());
        (counts.sum::<u64>() >= expected_count).then_some(())
    })
    .await;
}

#[tokio::test]
async fn four_events_refused_for_an_expired_token_are_sent_when_it_is_corrected() {
    let build_settings = |token| format!("retry.first = '1h'\nauth.bearer = '{token}'");
    let (server, receiver) = start_server_and_receiver(&build_settings("expired")).await;
    receiver.respond_with(|request| {
        if request.header("authorization") == "Bearer renewed" { 200 } else { 401 }
    });
    for number in 0..4 {
        post_webhook_event(&server, number).await;
    }
    wait_for_attempt_count(&server, 4).await;
    let config = build_single_route_config(&receiver.url("/"), &build_settings("renewed"));
    server.reload_config(&config).await;
    server.wait_for_stats(json!({ "delivered": 4, "dead": 0 })).await;
}

#[tokio::test]
async fn token_corrected_while_the_relay_is_stopped_ends_the_retry_delay() {
    let build_settings = |token| format!("retry.first = '1h'\nauth.bearer = '{token}'");
    let (server, receiver) = start_server_and_receiver(&build_settings("expired")).await;
    receiver.respond_with(|request| {
        if request.header("authorization") == "Bearer renewed" { 200 } else { 401 }
    });
    post_webhook_event(&server, "order").await;
    wait_for_attempt_count(&server, 1).await;
    let config = build_single_route_config(&receiver.url("/"), &build_settings("renewed"));
    server.installation.write_file("hookrelay.toml", &config);
    let server = server.restart(Signal::TERM).await;
    server.wait_for_stats(json!({ "delivered": 1, "dead": 0 })).await;
}

#[tokio::test]
async fn delivery_refused_again_after_a_later_success_is_dead() {
    let (server, receiver) = start_server_and_receiver(FAST_RETRY_SETTING).await;
    receiver.respond_with(|request| if request.body == "unknown" { 404 } else { 200 });
    let event_id = post_webhook_event(&server, "unknown").await;
    wait_for_attempt_count(&server, 3).await;
    post_webhook_event(&server, "known").await;
    assert_eq!(wait_for_delivery(&server, &event_id, "out", "dead").await["reason"], "rejected");
}

#[tokio::test]
async fn opening_the_breaker_does_not_send_dead_deliveries() {
    let (server, receiver) =
        start_server_and_receiver("retry = { first = '20ms', attempts = 1 }").await;
    receiver.respond_with(|_| 404);
    for _ in 0..3 {
        post_webhook_event(&server, "acknowledged").await;
    }
    server.wait_for_stats(json!({ "dead": 3 })).await;
    server
        .post("/deliveries/acknowledge", json!({ "reason": "obsolete" }))
        .await
        .expect_status(200);
    receiver.respond_with(|request| if request.body == "last" { 200 } else { 503 });
    for _ in 0..5 {
        post_webhook_event(&server, "outage").await;
    }
    server.wait_for_log_entry(json!({ "signal": "sink-unhealthy" })).await;
    post_webhook_event(&server, "last").await;
    server.wait_for_stats(json!({ "delivered": 1, "dead": 8, "pending": 0 })).await;
    assert!(receiver.requests()[3..].iter().all(|request| request.body != "acknowledged"));
}

#[tokio::test]
async fn attempt_limit_ends_invalid_deliveries_that_block_their_order_key() {
    let settings = "retry = { first = '20ms', max = '40ms', attempts = 3 }
        [sources.in.routes.out]\norder_by = 'event.source'";
    let (server, receiver) = start_server_and_receiver(settings).await;
    receiver.respond_with(|request| if request.json().as_u64() < Some(7) { 404 } else { 200 });
    for number in 0..17 {
        post_webhook_event(&server, number).await;
    }
    server.wait_for_stats(json!({ "dead": 7, "delivered": 10 })).await;
    let expected = (0..7).flat_map(|number| [number; 3]).chain(7..17);
    assert_eq!(
        collect_bodies(&receiver.requests()),
        Vec::from_iter(expected.map(|number| number.to_string()))
    );
}

#[tokio::test]
async fn failing_chat_message_steps_aside_and_raises_a_signal() {
    let (server, receiver) = start_chat_server("retry.first = '1h'").await;
    receiver.respond_with(|request| {
        if request.json()["embeds"][0]["title"] == "invalid" { 500 } else { 200 }
    });
    post_message(&server, "invalid", "info").await;
    post_message(&server, "first", "info").await;
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    post_message(&server, "second", "critical").await;
    server.wait_for_stats(json!({ "delivered": 2, "pending": 1 })).await;
    assert_eq!(list_accepted_titles(&receiver), ["first", "second"]);
    wait_for_signal(&server, "delivery-stale", "open").await;
}

#[tokio::test]
async fn chat_messages_are_sent_oldest_first_after_an_outage() {
    // The circuit breaker stays closed for 3 messages, and opens for 8.
    for message_count in [3, 8] {
        let (server, receiver) = start_chat_server("retry = { first = '1s', max = '2s' }").await;
        receiver.respond_with(|_| 503);
        let titles = Vec::from_iter((0..message_count).map(|number| format!("message {number}")));
        for title in &titles {
            post_message(&server, title, "info").await;
        }
        wait_for_attempt_count(&server, message_count.min(5)).await;
        receiver.respond_with(|_| 200);
        server.wait_for_stats(json!({ "delivered": message_count })).await;
        assert_eq!(list_accepted_titles(&receiver), titles);
    }
}

#[tokio::test]
async fn critical_message_is_sent_before_waiting_ones() {
    let (server, receiver) = start_chat_server("").await;
    server.post("/sinks/out/pause", json!({})).await.expect_status(200);
    for (title, severity) in [("a", "info"), ("b", "error"), ("down", "critical"), ("c", "info")] {
        post_message(&server, title, severity).await;
    }
    server.post("/sinks/out/resume", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 4 })).await;
    assert_eq!(list_accepted_titles(&receiver), ["down", "a", "b", "c"]);
}

#[tokio::test]
async fn sink_that_only_throttles_is_stale_and_has_not_recovered() {
    let settings = format!("{FAST_RETRY_SETTING}\n{STALE_AFTER_CONFIG}");
    let (server, receiver) = start_server_and_receiver(&settings).await;
    receiver.respond_with(|_| 503);
    for number in 0..5 {
        post_webhook_event(&server, number).await;
    }
    wait_for_signal(&server, "sink-unhealthy", "open").await;
    receiver.respond_with(|_| 429);
    receiver.clear_requests();
    receiver.wait_for_requests(3).await;
    wait_for_signal(&server, "delivery-stale", "open").await;
    let resolved_signals = server.get("/signals?status=resolved").await.expect_status(200);
    assert_eq!(resolved_signals, json!([]));
    assert_eq!(server.find_log_entries(&json!({ "message": "resolved" })), Vec::<Value>::new());
}

#[tokio::test]
async fn resume_sink_test_and_new_url_each_end_a_429_wait_and_a_breaker_delay() {
    for (status, event_count) in [(429, 1), (503, 5)] {
        for action in ["resume", "test", "edit"] {
            let settings = "retry.first = '1h'\nconcurrency = 1";
            let (server, receiver) = start_server_and_receiver(settings).await;
            receiver.respond_with(move |_| MockResponse {
                headers: vec![("retry-after", "3600".into())],
                ..status.into()
            });
            for number in 0..event_count {
                post_webhook_event(&server, number).await;
            }
            wait_for_attempt_count(&server, event_count).await;
            receiver.respond_with(|_| 200);
            if action == "edit" {
                server
                    .reload_config(&build_single_route_config(&receiver.url("/new"), settings))
                    .await;
            } else {
                server.post(&format!("/sinks/out/{action}"), json!({})).await.expect_status(200);
            }
            server.wait_for_stats(json!({ "delivered": event_count })).await;
        }
    }
}

#[tokio::test]
async fn ingest_treats_a_refusal_as_final_even_with_other_retry_settings() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| 404);
    let config = "[ingest]\nallow_networks = ['127.0.0.1']\nretry.give_up_after = '1d'";
    let server = TestServer::start(config).await;
    let request = json!({ "url": receiver.url("/"), "secret": SECRET, "payload": {} });
    server.post("/ingest", vec![request; 100].into()).await.expect_status(202);
    server.wait_for_stats(json!({ "dead": 100 })).await;
    assert_eq!(receiver.requests().len(), 100);
}
