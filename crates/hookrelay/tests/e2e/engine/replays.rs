//! Dead letters, replay, cancellation and pagination.

use std::time::Duration;

use serde_json::{Value, json};

use super::support::*;
use crate::harness::{MockReceiver, TestServer};

/// Gives two events different `receivedAt` values, which have millisecond resolution.
const TIMESTAMP_GAP: Duration = Duration::from_millis(5);

async fn post_delivery_action(
    server: &TestServer,
    delivery: &Value,
    action: &str,
    body: Value,
) -> u16 {
    server
        .post(&format!("/deliveries/{}/{action}", expect_string(&delivery["id"])), body)
        .await
        .status
}

#[tokio::test]
async fn replays_dead_letter_by_either_route_with_same_id_and_current_settings() {
    let (server, receiver) = start_server_and_receiver("").await;
    receiver.respond_with(|request| if request.path == "/fixed" { 200 } else { 400 });
    let event_ids =
        [post_webhook_event(&server, "a").await, post_webhook_event(&server, "b").await];
    server.wait_for_stats(json!({ "dead": 2 })).await;
    let dead_letters = server.get("/dead-letter").await.expect_status(200);
    assert_eq!(
        (&dead_letters["count"], &dead_letters["items"][0]["lastError"]),
        (&json!(2), &json!("HTTP 400"))
    );
    assert_eq!(dead_letters["items"][0]["error"], "HTTP 400");

    server.reload_config(&build_single_route_config(&receiver.url("/fixed"), "")).await;
    for (event_id, route) in event_ids.iter().zip(["deliveries", "dead-letter"]) {
        let delivery_id =
            expect_string(&wait_for_delivery(&server, event_id, "out", "dead").await["id"]);
        let path = format!("/{route}/{delivery_id}/replay");
        assert_eq!(server.post(&path, json!({})).await.expect_status(200)["replayed"], true);
        assert_eq!(wait_for_delivery(&server, event_id, "out", "delivered").await["attempts"], 2);
        assert_eq!(receiver.requests().last().unwrap().header("webhook-id"), delivery_id);
        server.post(&path, json!({})).await.expect_error(409, "conflict");
    }
    server.post("/deliveries/dlv_unknown/replay", json!({})).await.expect_error(404, "not_found");
    assert_eq!(server.get("/dead-letter").await.expect_status(200)["count"], 0);
}

#[tokio::test]
async fn replaying_a_delivered_event_requires_force() {
    let (server, receiver) = start_server_and_receiver("").await;
    let delivery =
        wait_for_delivery(&server, &post_webhook_event(&server, "a").await, "out", "delivered")
            .await;
    assert_eq!(post_delivery_action(&server, &delivery, "replay", json!({})).await, 409);
    assert_eq!(
        post_delivery_action(&server, &delivery, "replay", json!({ "force": true })).await,
        200
    );
    assert_eq!(collect_bodies(&receiver.wait_for_requests(2).await), ["a", "a"]);
    server.wait_for_stats(json!({ "delivered": 1, "pending": 0 })).await;
}

#[tokio::test]
async fn bulk_replay_previews_count_and_filters_by_sink_source_and_time() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| 400);
    let config = [
        build_unauthenticated_source_config(&["a", "b"]),
        "[sources.other]\nunauthenticated = true\nsinks = ['a']\n".into(),
        build_sink_config("a", &receiver.url("/a"), ""),
        build_sink_config("b", &receiver.url("/b"), ""),
    ];
    let server = TestServer::start(&config.concat()).await;
    post_webhook_event(&server, "early").await;
    server.wait_for_stats(json!({ "dead": 2 })).await;
    tokio::time::sleep(TIMESTAMP_GAP).await;
    let late_event_id = post_webhook_event(&server, "late").await;
    server.post_webhook("/hooks/other", &[], "other").await.expect_status(200);
    server.wait_for_stats(json!({ "dead": 5 })).await;
    let late_received_at = server.get(&format!("/events/{late_event_id}")).await.expect_status(200)
        ["receivedAt"]
        .take();

    receiver.respond_with(|_| 200);
    let narrow_filter = json!({ "sink": "a", "source": "in", "since": late_received_at });
    let cases = [
        (json!({}), 5),
        (json!({ "sink": "a" }), 3),
        (json!({ "source": "other" }), 1),
        (json!({ "until": late_received_at }), 2),
        (narrow_filter.clone(), 1),
    ];
    for (filter, expected_count) in cases {
        let preview =
            server.post("/deliveries/replay?preview=true", filter).await.expect_status(200);
        assert_eq!(
            (&preview["count"], &preview["replayed"]),
            (&json!(expected_count), &json!(false))
        );
    }
    server.post("/deliveries/replay", json!({ "snik": "a" })).await.expect_error(400, "invalid");
    assert_eq!(
        server.post("/deliveries/replay", narrow_filter).await.expect_status(200)["count"],
        1
    );
    server.wait_for_stats(json!({ "dead": 4, "delivered": 1 })).await;
    assert_eq!(collect_bodies(&receiver.requests()[5..]), ["late"]);
}

#[tokio::test]
async fn cancelled_deliveries_are_not_sent_and_can_be_replayed() {
    let (server, receiver) = start_server_and_receiver("rate = '1/h'").await;
    for body in ["sent", "b", "c"] {
        post_webhook_event(&server, body).await;
    }
    let pending_delivery =
        wait_for_delivery(&server, &post_webhook_event(&server, "d").await, "out", "pending").await;
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    assert_eq!(post_delivery_action(&server, &pending_delivery, "cancel", json!({})).await, 200);
    assert_eq!(post_delivery_action(&server, &pending_delivery, "cancel", json!({})).await, 409);
    let bulk_result =
        server.post("/deliveries/cancel", json!({ "sink": "out" })).await.expect_status(200);
    assert_eq!(bulk_result["count"], 2);
    assert_eq!(
        server.get("/dead-letter").await.expect_status(200)["items"][0]["reason"],
        "cancelled"
    );

    server.reload_config(&build_single_route_config(&receiver.url("/"), "")).await;
    assert_eq!(post_delivery_action(&server, &pending_delivery, "replay", json!({})).await, 200);
    server.wait_for_stats(json!({ "delivered": 2, "dead": 2 })).await;
    assert_eq!(collect_bodies(&receiver.requests()), ["sent", "d"]);
}

#[tokio::test]
async fn lists_are_paginated_newest_first_with_link_headers() {
    let (server, _receiver) = start_server_and_receiver("").await;
    let mut event_ids = Vec::new();
    for number in 0..7 {
        event_ids.insert(0, post_webhook_event(&server, number).await);
    }
    for (first_path, field) in
        [("/events?limit=3", "id"), ("/deliveries?sink=out&limit=3", "eventId")]
    {
        let (mut next_path, mut pages) = (Some(first_path.to_owned()), Vec::new());
        while let Some(path) = next_path {
            let page = server.get(&path).await;
            let items = page.expect_status(200);
            pages.push(Vec::from_iter(
                items.as_array().unwrap().iter().map(|item| expect_string(&item[field])),
            ));
            let link = page.headers.get("link").map(|link| link.to_str().unwrap());
            next_path = link.and_then(|link| link.split(['<', '>']).nth(1)).map(String::from);
        }
        assert_eq!(pages, Vec::from_iter(event_ids.chunks(3)));
    }
}
