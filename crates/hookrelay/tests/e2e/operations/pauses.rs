use rustix::process::Signal;
use serde_json::{Value, json};

use super::{
    alerts::start_nodes, build_unauthenticated_source_config, build_webhook_sink_config, get_list,
    post_event, run_cli_expecting_success,
};
use crate::harness::{MockReceiver, wait_until};

fn build_config(erp_receiver: &MockReceiver) -> String {
    let order_setting = "routes.erp.order_by = 'payload.key'";
    build_unauthenticated_source_config("shop", &["erp"], order_setting)
        + &build_unauthenticated_source_config("warehouse", &["erp"], order_setting)
        + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "retry = { first = '1h' }")
}

fn list_delivered_numbers(erp_receiver: &MockReceiver) -> Vec<Value> {
    let delivered_requests =
        erp_receiver.requests().into_iter().filter(|request| request.response_status == 200);
    delivered_requests.map(|request| request.json()["n"].clone()).collect()
}

#[tokio::test]
async fn source_pause_survives_restart_and_does_not_affect_other_sources() {
    let erp_receiver = MockReceiver::start().await;
    let mut nodes = start_nodes(&build_config(&erp_receiver)).await;
    erp_receiver.respond_with(|_| 500);
    post_event(&nodes[0], "shop", json!({ "key": 1, "n": 0 })).await;
    let poll_first_attempt =
        async || (get_list(&nodes[0], "/deliveries").await[0]["attempts"] == 1).then_some(());
    wait_until("a failed attempt", poll_first_attempt).await;
    erp_receiver.respond_with(|_| 200);

    run_cli_expecting_success(&nodes[0].installation, &["source", "pause", "shop", "-y"]).await;
    for (number, node) in (1..6).zip(nodes.iter().cycle()) {
        post_event(node, "shop", json!({ "key": 1, "n": number })).await;
    }
    let server = nodes.pop().unwrap().restart(Signal::TERM).await;
    post_event(&server, "warehouse", json!({ "key": 1, "n": "other" })).await;
    server.wait_for_stats(json!({ "delivered": 1, "pending": 6 })).await;
    assert_eq!(list_delivered_numbers(&erp_receiver), ["other"]);
    assert_eq!(server.get("/sources/shop").await.expect_status(200)["paused"], true);
    assert_eq!(server.get("/status").await.expect_status(200)["sources"][0]["paused"], true);
    let pending_deliveries = get_list(&server, "/deliveries?status=pending&sink=erp").await;
    assert!(
        pending_deliveries.len() == 6
            && pending_deliveries.iter().all(|delivery| delivery["nextAttemptAt"].is_null()),
        "{pending_deliveries:?}"
    );
    let event_page = server
        .get(&format!("/admin/events/{}", pending_deliveries[0]["eventId"].as_str().unwrap()))
        .await;
    assert!(String::from_utf8_lossy(&event_page.body).contains("the source is paused"));

    assert_eq!(
        server.post("/sources/shop/resume", json!({})).await.expect_status(200)["resumed"],
        true
    );
    server.wait_for_stats(json!({ "delivered": 7, "pending": 0 })).await;
    assert_eq!(list_delivered_numbers(&erp_receiver)[1..], [0, 1, 2, 3, 4, 5]);
    server.post("/sources/unknown/pause", json!({})).await.expect_error(404, "not_found");
    server.post("/sources/ingest/pause", json!({})).await.expect_error(400, "invalid");
}

#[tokio::test]
async fn pause_and_resume_under_traffic_preserve_order() {
    const EVENT_COUNT: usize = 150;
    let erp_receiver = MockReceiver::start().await;
    let nodes = start_nodes(&build_config(&erp_receiver)).await;
    let send_events = async {
        for (number, node) in (0..EVENT_COUNT).zip(nodes.iter().cycle()) {
            post_event(node, "shop", json!({ "key": 1, "n": number })).await;
        }
    };
    let toggle_pause = async {
        for action in ["pause", "resume"].repeat(8) {
            nodes[0].post(&format!("/sources/shop/{action}"), json!({})).await.expect_status(200);
        }
    };
    tokio::join!(send_events, toggle_pause);
    nodes[0].wait_for_stats(json!({ "delivered": EVENT_COUNT, "pending": 0 })).await;
    assert_eq!(list_delivered_numbers(&erp_receiver), Vec::from_iter(0..EVENT_COUNT));
}
