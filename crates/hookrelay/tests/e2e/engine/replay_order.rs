//! A replay or a re-verified request is not sent after a later event with its order key.

use serde_json::{Value, json};

use super::support::*;
use crate::harness::{MockReceiver, TestServer, wait_until};

const ORDER_CONFIG: &str = "[sources.in.routes.out]\norder_by = 'payload.order'\n";

fn build_order_event(order_id: u32, state: &str) -> Value {
    json!({ "order": order_id, "state": state })
}

fn list_accepted_states(receiver: &MockReceiver) -> Vec<String> {
    let requests = receiver.requests().into_iter().filter(|request| request.response_status == 200);
    requests.map(|request| expect_string(&request.json()["state"])).collect()
}

/// Previews and applies the change at `path`, and asserts both counts of each response.
async fn assert_counts(server: &TestServer, path: &str, body: Value, expected_counts: [u32; 2]) {
    for query in ["?preview=true", ""] {
        let response =
            server.post(&format!("{path}{query}"), body.clone()).await.expect_status(200);
        assert_eq!(json!([response["count"], response["outOfOrder"]]), json!(expected_counts));
    }
}

#[tokio::test]
async fn one_401_does_not_reorder_an_order_key() {
    let (server, receiver) =
        start_server_and_receiver(&format!("retry.first = '300ms'\n{ORDER_CONFIG}")).await;
    let mut statuses = [401].into_iter();
    receiver.respond_with(move |_| statuses.next().unwrap_or(200));
    for state in ["created", "cancelled"] {
        post_webhook_event(&server, build_order_event(1, state)).await;
    }
    server.wait_for_stats(json!({ "delivered": 2 })).await;
    assert_eq!(list_accepted_states(&receiver), ["created", "cancelled"]);
}

#[tokio::test]
async fn replay_after_a_later_event_requires_force_even_once_that_is_pruned() {
    let settings = format!("{ORDER_CONFIG}[retention]\nevents = '1s'");
    let (server, receiver) = start_server_and_receiver(&settings).await;
    receiver.respond_with(|request| if request.json()["state"] == "shipped" { 200 } else { 400 });
    let event_id = post_webhook_event(&server, build_order_event(1, "created")).await;
    let shipped_id = post_webhook_event(&server, build_order_event(1, "shipped")).await;
    post_webhook_event(&server, build_order_event(2, "paid")).await;
    wait_until("the later event to be pruned", async || {
        (server.get(&format!("/events/{shipped_id}")).await.status == 404).then_some(())
    })
    .await;

    receiver.respond_with(|_| 200);
    let delivery = wait_for_delivery(&server, &event_id, "out", "dead").await;
    let path = format!("/deliveries/{}/replay", expect_string(&delivery["id"]));
    server.post(&path, json!({})).await.expect_error(409, "conflict");
    assert_counts(&server, "/deliveries/replay", json!({}), [1, 1]).await;
    server.wait_for_stats(json!({ "dead": 1, "pending": 0 })).await;
    assert_eq!(list_accepted_states(&receiver), ["shipped", "paid"]);

    assert_counts(&server, "/deliveries/replay", json!({ "force": true }), [1, 0]).await;
    server.wait_for_stats(json!({ "dead": 0, "pending": 0 })).await;
    assert_eq!(list_accepted_states(&receiver), ["shipped", "paid", "created"]);
}

#[tokio::test]
async fn order_by_that_is_added_later_also_guards_a_replay() {
    let (server, receiver) = start_server_and_receiver("").await;
    receiver.respond_with(|request| if request.json()["state"] == "shipped" { 200 } else { 400 });
    for (order_id, state) in [(1, "created"), (2, "paid"), (1, "shipped")] {
        post_webhook_event(&server, build_order_event(order_id, state)).await;
    }
    server.wait_for_stats(json!({ "dead": 2, "delivered": 1 })).await;
    server.reload_config(&build_single_route_config(&receiver.url("/"), ORDER_CONFIG)).await;
    // The sink sends this only after it has updated the order keys.
    post_webhook_event(&server, build_order_event(3, "shipped")).await;
    server.wait_for_stats(json!({ "delivered": 2 })).await;
    receiver.respond_with(|_| 200);
    assert_counts(&server, "/deliveries/replay", json!({}), [1, 1]).await;
    server.wait_for_stats(json!({ "dead": 1, "pending": 0 })).await;
    assert_eq!(list_accepted_states(&receiver), ["shipped", "shipped", "paid"]);
}

#[tokio::test]
async fn reverified_request_is_dead_if_a_later_event_with_its_key_came_first() {
    let receiver = MockReceiver::start().await;
    let build_config = |secret: &str| {
        format!(
            "[sources.in]\nscheme = 'bearer'\nsecret = '{secret}'\nsinks = ['out']\n{ORDER_CONFIG}{}",
            build_sink_config("out", &receiver.url("/"), "")
        )
    };
    let server = TestServer::start(&build_config("a mistyped secret")).await;
    let post_order_event = async |order_id, state| {
        let authorization = format!("Bearer {SECRET}");
        let body = build_order_event(order_id, state).to_string();
        server.post_webhook("/hooks/in", &[("authorization", &authorization)], body).await.status
    };
    for (order_id, state) in [(1, "created"), (2, "paid"), (2, "shipped")] {
        assert_eq!(post_order_event(order_id, state).await, 401);
    }
    server.reload_config(&build_config(SECRET)).await;
    assert_eq!(post_order_event(1, "cancelled").await, 200);
    server.wait_for_stats(json!({ "delivered": 1 })).await;

    assert_counts(&server, "/rejected/verify", json!({}), [3, 1]).await;
    server.wait_for_stats(json!({ "delivered": 3, "dead": 1 })).await;
    assert_eq!(list_accepted_states(&receiver), ["cancelled", "paid", "shipped"]);
    assert_eq!(server.get("/dead-letter").await.json()["items"][0]["reason"], "out-of-order");
    assert_counts(&server, "/deliveries/replay", json!({}), [0, 1]).await;
}

#[tokio::test]
async fn bulk_replay_omits_acknowledged_and_cancelled_deliveries_unless_asked() {
    let (server, receiver) = start_server_and_receiver("").await;
    receiver.respond_with(|_| 400);
    post_webhook_event(&server, "acknowledged").await;
    server.wait_for_stats(json!({ "dead": 1 })).await;
    server
        .post("/deliveries/acknowledge", json!({ "reason": "obsolete" }))
        .await
        .expect_status(200);
    post_webhook_event(&server, "failed").await;
    server.wait_for_stats(json!({ "dead": 2 })).await;
    server.post("/sinks/out/pause", json!({})).await.expect_status(200);
    post_webhook_event(&server, "cancelled").await;
    server.post("/deliveries/cancel", json!({})).await.expect_status(200);

    assert_counts(&server, "/deliveries/replay", json!({}), [1, 0]).await;
    let preview = server.post("/deliveries/replay?preview=true", json!({ "cause": "cancelled" }));
    assert_eq!(preview.await.expect_status(200)["count"], 1);
    assert_counts(&server, "/deliveries/replay", json!({ "includeResolved": true }), [2, 0]).await;
}
