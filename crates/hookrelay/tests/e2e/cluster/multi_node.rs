//! Three nodes in normal operation.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use super::{
    load::{LoadGenerator, build_order_body, list_received_numbers},
    nodes::*,
    servers::PgBouncer,
};
use crate::harness::{
    MockReceiver, MockResponse, TestServer, connect_to_database, create_test_database, wait_until,
};

#[tokio::test]
async fn event_posted_concurrently_to_all_nodes_is_delivered_once() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    let nodes = start_three_nodes(&database_url, &build_shop_config(&receiver)).await;
    for number in 0..25 {
        let post_event = async |node_index: usize| {
            let webhook_response =
                nodes[node_index].post_webhook("/hooks/shop", &[], build_order_body(0, number));
            let ingest_request = json!({
                "url": receiver.url("/sent"), "secret": "a secret",
                "id": format!("sent-{number}"), "payload": { "key": 0, "number": number },
            });
            let (webhook_response, ingest_response) =
                tokio::join!(webhook_response, nodes[node_index].post("/ingest", ingest_request));
            (
                webhook_response.expect_status(200),
                ingest_response.json()["id"].as_str().unwrap().to_owned(),
            )
        };
        let responses = <[_; 3]>::from(tokio::join!(post_event(0), post_event(1), post_event(2)));
        assert_eq!(
            responses
                .iter()
                .filter(|(webhook_response, _)| webhook_response["duplicate"] == false)
                .count(),
            1
        );
        let ids = responses
            .map(|(webhook_response, ingest_id)| (webhook_response["eventId"].clone(), ingest_id));
        assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    }
    nodes[0].wait_for_stats(json!({ "pending": 0, "delivered": 75 })).await;
    assert_eq!(receiver.requests().len(), 75);
    assert_eq!(nodes[1].get("/events?limit=100").await.json().as_array().unwrap().len(), 50);
}

#[tokio::test]
async fn rate_limit_and_ordering_apply_across_nodes() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    let config = build_shop_config(&receiver) + r#"rate = "20/s""#;
    let nodes = start_three_nodes(&database_url, &config).await;
    let (started_at, load_generator) = (Instant::now(), LoadGenerator::start(&nodes));
    wait_until("a backlog", async || (load_generator.get_accepted_counts()[0] >= 25).then_some(()))
        .await;
    assert_eq!(load_generator.stop_and_verify(&nodes[0], &receiver).await, 0);

    let erp_requests = receiver.requests().into_iter().filter(|request| request.path == "/erp");
    for (sent_count, request) in (1..).zip(erp_requests) {
        let allowed_count =
            20.0 + 20.0 * request.received_at.duration_since(started_at).as_secs_f64();
        assert!(
            f64::from(sent_count) <= allowed_count + 1.0,
            "{sent_count} were sent, {allowed_count} allowed"
        );
    }
}

#[tokio::test]
async fn shards_rebalance_on_join_and_sigterm_without_duplicates() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    // Keeps an attempt in flight whenever a lease moves to another node.
    receiver.respond_with(|_| MockResponse { delay: Duration::from_millis(30), ..200.into() });
    let start_node = async || {
        create_node_installation(&database_url)
            .with_config(&build_shop_config(&receiver))
            .start_server()
            .await
    };
    let mut nodes = vec![start_node().await];
    let load_generator = LoadGenerator::start(&nodes);
    for node_count in 2..=3 {
        load_generator.wait_for_new_delivery(&receiver).await;
        nodes.push(start_node().await);
        wait_until_balanced(&database_url, node_count).await;
    }
    load_generator.set_targets(&nodes);

    let client = connect_to_database(&database_url).await;
    while nodes.len() > 1 {
        assert!(take_erp_owner(&database_url, &mut nodes).await.stop(Signal::TERM).await.success());
        let registered_count: i64 =
            client.query_one("SELECT count(*) FROM nodes", &[]).await.unwrap().get(0);
        assert_eq!(
            registered_count,
            nodes.len() as i64,
            "a stopped node must deregister before its lease expires"
        );
        load_generator.wait_for_new_delivery(&receiver).await;
    }
    assert_eq!(load_generator.stop_and_verify(&nodes[0], &receiver).await, 0);
}

/// Enough sinks that each of three nodes leases at least one.
const SENTINEL_SINK_COUNT: usize = 30;
/// The number of deliveries that one call of [`send_sentinel_events`] creates.
const SENTINEL_DELIVERY_COUNT: usize = 2 * SENTINEL_SINK_COUNT;

fn build_sentinel_config() -> String {
    let sink_names =
        Vec::from_iter((0..SENTINEL_SINK_COUNT).map(|index| format!("sentinel{index}")));
    let sink_configs: String =
        sink_names.iter().map(|name| format!("[sinks.{name}]\ntype = 'log'\n")).collect();
    format!(
        "[sources.sentinel]\nunauthenticated = true\ndedupe = false\nsinks = {sink_names:?}\n{sink_configs}"
    )
}

/// Posts two events to `non_owner_node` in sequence, and waits until `owner_node` has delivered
/// each. The first proves that `owner_node` has polled the store, the second that it has run since
/// that poll.
async fn send_sentinel_events(non_owner_node: &TestServer, owner_node: &TestServer) {
    for _ in 0..2 {
        let response_body =
            non_owner_node.post_webhook("/hooks/sentinel", &[], "{}").await.expect_status(200);
        owner_node.wait_for_log_entry(json!({ "event": response_body["eventId"] })).await;
    }
}

/// `url` is either `database_url` or the URL of a pooler in front of it.
async fn check_operations_on_non_owner_node(database_url: &str, url: &str) {
    let receiver = MockReceiver::start().await;
    let config = build_shop_config(&receiver).replace(r#"["erp", "audit"]"#, r#"["erp"]"#)
        + "concurrency = 1\n"
        + &build_sentinel_config();
    let mut nodes = start_three_nodes(url, &config).await;
    let owner_node = take_erp_owner(database_url, &mut nodes).await;
    let non_owner_node = &nodes[0];
    let post_event = async |key| {
        non_owner_node
            .post_webhook("/hooks/shop", &[], build_order_body(key, 0))
            .await
            .expect_status(200)
    };
    let apply_change = async |path: &str, body| {
        non_owner_node.post(path, body).await.expect_status(200)["count"].clone()
    };

    // The owner buffers all five deliveries behind one slow attempt.
    receiver.respond_with(|_| MockResponse { delay: Duration::from_secs(4), ..200.into() });
    for key in 0..5 {
        post_event(key).await;
    }
    receiver.wait_for_requests(1).await;
    receiver.respond_with(|_| 200);
    send_sentinel_events(non_owner_node, &owner_node).await;
    assert_eq!(apply_change("/deliveries/cancel", json!({ "sink": "erp" })).await, 5);
    non_owner_node.wait_for_stats(json!({ "delivered": SENTINEL_DELIVERY_COUNT + 1 })).await;
    post_event(5).await;
    non_owner_node
        .wait_for_stats(
            json!({ "pending": 0, "delivered": SENTINEL_DELIVERY_COUNT + 2, "dead": 4 }),
        )
        .await;
    assert_eq!(receiver.requests().len(), 2, "cancelled deliveries must not be sent");

    apply_change("/sinks/erp/pause", json!({})).await;
    let replay_filter = json!({ "sink": "erp", "includeResolved": true });
    assert_eq!(apply_change("/deliveries/replay", replay_filter).await, 4);
    post_event(6).await;
    send_sentinel_events(non_owner_node, &owner_node).await;
    assert_eq!(receiver.requests().len(), 2, "a paused sink must not send");
    apply_change("/sinks/erp/resume", json!({})).await;
    let delivered_count = 2 * SENTINEL_DELIVERY_COUNT + 7;
    non_owner_node
        .wait_for_stats(json!({ "pending": 0, "delivered": delivered_count, "dead": 0 }))
        .await;
    assert!((0..7).all(|key| list_received_numbers(&receiver, "/erp", key) == [0]));
}

#[tokio::test]
async fn any_node_cancels_pauses_and_replays() {
    let database_url = create_test_database().await;
    check_operations_on_non_owner_node(&database_url, &database_url).await;
}

#[tokio::test]
async fn any_node_cancels_pauses_and_replays_without_notifications() {
    let database_url = create_test_database().await;
    let pooler = PgBouncer::start(&database_url).await;
    check_operations_on_non_owner_node(&database_url, &pooler.url).await;
}

#[tokio::test]
async fn nodes_deliver_through_a_transaction_pooler() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    let pooler = PgBouncer::start(&database_url).await;
    let mut nodes = start_three_nodes(&pooler.url, &build_shop_config(&receiver)).await;
    let load_generator = LoadGenerator::start(&nodes);
    load_generator.wait_for_new_delivery(&receiver).await;
    take_erp_owner(&database_url, &mut nodes).await.stop(Signal::TERM).await;
    load_generator.wait_for_new_delivery(&receiver).await;
    assert_eq!(load_generator.stop_and_verify(&nodes[0], &receiver).await, 0);
    let log = std::fs::read_to_string(&pooler.log_path).unwrap();
    assert!(
        log.matches("WARNING").count() <= 3,
        "expected at most one probe notification per node: {log}"
    );
}

#[tokio::test]
async fn config_rollout_avoids_404_and_leases_only_configured_sinks() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    let old_config = build_shop_config(&receiver);
    let mut new_config = old_config.clone();
    // Several sinks, so that the other nodes would lease some of them if they were eligible.
    for sink_index in 0..6 {
        let url = receiver.url("/new");
        new_config += &format!(
            "[sinks.n{sink_index}]\ntype = 'webhook'\nurl = '{url}'\nsecret = 'a secret'\n"
        );
    }
    new_config += "[sources.new]\nprovider = 'generic'\nunauthenticated = true\n";
    new_config += "sinks = ['n0', 'n1', 'n2', 'n3', 'n4', 'n5']";
    let nodes = start_three_nodes(&database_url, &old_config).await;
    let post_event = async |node: &TestServer, number| {
        node.post_webhook("/hooks/new", &[], build_order_body(0, number)).await
    };
    post_event(&nodes[1], 0).await.expect_error(404, "unknown_source");

    nodes[0].reload_config(&new_config).await;
    post_event(&nodes[0], 1).await.expect_status(200);
    receiver.wait_for_requests(6).await;
    let rejected_response = post_event(&nodes[1], 2).await;
    rejected_response.expect_error(503, "rolling_out");
    assert!(rejected_response.headers.contains_key("retry-after"));
    nodes[1].post_webhook("/hooks/unknown", &[], "{}").await.expect_error(404, "unknown_source");

    let (delayed_response, ()) =
        tokio::join!(post_event(&nodes[1], 3), nodes[1].reload_config(&new_config));
    delayed_response.expect_status(200);
    nodes[0].reload_config(&old_config).await;
    post_event(&nodes[1], 4).await.expect_status(200);
    nodes[2].wait_for_stats(json!({ "pending": 0, "delivered": 18 })).await;
    assert_eq!(receiver.requests().len(), 18);
}
