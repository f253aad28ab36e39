//! Node and database failures under load.

use std::time::{Duration, Instant, UNIX_EPOCH};

use aws_lc_rs::hmac;
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;
use tokio::{task::JoinSet, time::sleep};

use super::{
    load::{LoadGenerator, build_order_body},
    nodes::*,
    servers::{PartitionProxy, Postgres},
};
use crate::harness::{
    ADMIN_TOKEN, MockReceiver, MockResponse, ReceivedRequest, TestResponse, TestServer,
    create_test_database, wait_until,
};

const FAILOVER_TIMEOUT: Duration = Duration::from_secs(15);
/// Longer than the 500 ms for which `/ready` relies on the last successful write.
const READINESS_CACHE_EXPIRY: Duration = Duration::from_millis(600);

/// The response delay keeps attempts in flight when a failure is injected.
async fn start_slow_receiver() -> MockReceiver {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| MockResponse { delay: Duration::from_millis(5), ..200.into() });
    receiver
}

/// Waits until `erp` receives a request that cannot have been in flight before the failure.
async fn assert_delivery_resumes(receiver: &MockReceiver) {
    let failed_at = Instant::now();
    let resumed_request = wait_until("the queue to resume", async || {
        let mut requests = receiver.requests().into_iter();
        requests.find(|request| {
            request.path == "/erp" && request.received_at > failed_at + Duration::from_secs(1)
        })
    });
    let elapsed = resumed_request.await.received_at - failed_at;
    assert!(elapsed < FAILOVER_TIMEOUT, "delivery resumed after {elapsed:?}");
}

#[tokio::test]
async fn queues_of_killed_node_fail_over() {
    let (database_url, receiver) = (create_test_database().await, start_slow_receiver().await);
    let mut nodes = start_three_nodes(&database_url, &build_shop_config(&receiver)).await;
    let load_generator = LoadGenerator::start(&nodes);
    let mut owner_node = take_erp_owner(&database_url, &mut nodes).await;
    load_generator.wait_for_new_delivery(&receiver).await;
    owner_node.stop(Signal::KILL).await;
    assert_delivery_resumes(&receiver).await;
    load_generator.stop_and_verify(&nodes[0], &receiver).await;
}

#[tokio::test]
async fn suspended_node_is_replaced_and_sends_nothing_stale_on_resume() {
    let (database_url, receiver) = (create_test_database().await, start_slow_receiver().await);
    let mut nodes = start_three_nodes(&database_url, &build_shop_config(&receiver)).await;
    let load_generator = LoadGenerator::start(&nodes);
    let owner_node = take_erp_owner(&database_url, &mut nodes).await;
    load_generator.wait_for_new_delivery(&receiver).await;
    let initial_join_count = list_assigned_node_numbers(&owner_node).len();
    owner_node.send_signal(Signal::STOP);
    assert_delivery_resumes(&receiver).await;
    load_generator.wait_for_new_delivery(&receiver).await;

    let resumed_at = Instant::now();
    owner_node.send_signal(Signal::CONT);
    wait_until("the node to rejoin", async || {
        (list_assigned_node_numbers(&owner_node).len() > initial_join_count).then_some(())
    })
    .await;
    wait_until_balanced(&database_url, 3).await;
    load_generator.wait_for_new_delivery(&receiver).await;
    load_generator.stop_and_verify(&owner_node, &receiver).await;
    let mut seen_bodies = std::collections::HashSet::new();
    for request in receiver.requests().iter().filter(|request| request.path == "/erp") {
        assert!(
            seen_bodies.insert(request.body.clone()) || request.received_at < resumed_at,
            "{request:?}"
        );
    }
}

#[tokio::test]
async fn partitioned_node_stops_sending_before_failover() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    receiver.respond_with(|_| MockResponse { delay: Duration::from_secs(1), ..200.into() });
    let config = build_shop_config(&receiver).replace(r#"["erp", "audit"]"#, r#"["erp"]"#)
        + "concurrency = 1";
    let proxy = PartitionProxy::start(&database_url).await;
    let partitioned_node =
        create_node_installation(&proxy.url).with_config(&config).start_server().await;
    for key in 0..30 {
        partitioned_node
            .post_webhook("/hooks/shop", &[], build_order_body(key, 0))
            .await
            .expect_status(200);
    }
    let partitioned_peer = receiver.wait_for_requests(1).await[0].peer_address;
    proxy.start_partition();

    let other_node =
        create_node_installation(&database_url).with_config(&config).start_server().await;
    let is_from_other_node = |request: &ReceivedRequest| request.peer_address != partitioned_peer;
    wait_until("the takeover", async || receiver.requests().into_iter().find(is_from_other_node))
        .await;
    receiver.respond_with(|_| 200);
    other_node.wait_for_stats(json!({ "pending": 0, "delivered": 30 })).await;
    let received_requests = receiver.requests();
    assert!(
        received_requests.iter().map(is_from_other_node).is_sorted(),
        "two nodes sent concurrently"
    );
    assert!(received_requests.iter().filter(|request| is_from_other_node(request)).count() <= 30);
}

#[tokio::test]
async fn postgresql_crash_loses_no_events() {
    let (postgres, receiver) = (Postgres::create().await, start_slow_receiver().await);
    let nodes = start_three_nodes(&postgres.url, &build_config_with_mailgun(&receiver)).await;
    let load_generator = LoadGenerator::start(&nodes);
    load_generator.wait_for_new_delivery(&receiver).await;
    postgres.run_action("stop").await;
    assert_all_intake_returns_503(&nodes[0], &receiver).await;
    postgres.run_action("start").await;
    assert_delivery_resumes(&receiver).await;
    for node in &nodes {
        wait_until_ready(node).await;
    }
    load_generator.stop_and_verify(&nodes[0], &receiver).await;
}

#[tokio::test]
async fn unresponsive_database_causes_503_without_delay_and_node_recovers() {
    let (proxy, receiver) =
        (PartitionProxy::start(&create_test_database().await).await, MockReceiver::start().await);
    let nodes = [create_node_installation(&proxy.url)
        .with_config(&build_config_with_mailgun(&receiver))
        .start_server()
        .await];
    let load_generator = LoadGenerator::start(&nodes);
    load_generator.wait_for_new_delivery(&receiver).await;
    proxy.start_partition();
    // These requests occupy every connection in the query pool.
    let request_stats = || nodes[0].request(Method::GET, "/stats").bearer_auth(ADMIN_TOKEN).send();
    let blocked_requests: JoinSet<_> = (0..5).map(|_| request_stats()).collect();
    // First on existing connections, then on new ones.
    for _ in 0..2 {
        assert_all_intake_returns_503(&nodes[0], &receiver).await;
    }
    proxy.end_partition();
    let restored_at = Instant::now();
    assert_delivery_resumes(&receiver).await;
    blocked_requests.join_all().await;
    assert!(
        restored_at.elapsed() < FAILOVER_TIMEOUT,
        "the node kept waiting on unresponsive connections"
    );
    wait_until_ready(&nodes[0]).await;
    load_generator.stop_and_verify(&nodes[0], &receiver).await;
}

fn build_config_with_mailgun(receiver: &MockReceiver) -> String {
    build_shop_config(receiver)
        + "[sources.mail]\nprovider = 'mailgun'\nsecret = 'a secret'\nsinks = ['audit']"
}

/// Each request reaches the database through a different code path.
async fn assert_all_intake_returns_503(node: &TestServer, receiver: &MockReceiver) {
    let timestamp = UNIX_EPOCH.elapsed().unwrap().as_secs().to_string();
    let key = hmac::Key::new(hmac::HMAC_SHA256, b"a secret");
    let signature = hex::encode(hmac::sign(&key, format!("{timestamp}once").as_bytes()));
    let signature = json!({ "timestamp": timestamp, "token": "once", "signature": signature });
    let mailgun_body = json!({ "signature": signature, "event-data": {} }).to_string();
    let ingest_request =
        json!({ "url": receiver.url("/"), "secret": "a secret", "payload": 1, "id": "a" });
    let check_readiness = async {
        sleep(READINESS_CACHE_EXPIRY).await;
        assert_503_without_delay("/ready", node.get("/ready")).await;
    };
    tokio::join!(
        assert_503_without_delay(
            "a hook",
            node.post_webhook("/hooks/shop", &[], build_order_body(0, 0))
        ),
        assert_503_without_delay(
            "Mailgun",
            node.post_webhook("/hooks/mail", &[("content-type", "application/json")], mailgun_body)
        ),
        assert_503_without_delay("/ingest", node.post("/ingest", ingest_request)),
        assert_503_without_delay("an unknown source", node.post_webhook("/hooks/one", &[], "{}")),
        assert_503_without_delay(
            "another unknown source",
            node.post_webhook("/hooks/two", &[], "{}")
        ),
        check_readiness,
    );
    node.get("/health").await.expect_status(200);
}

async fn assert_503_without_delay(label: &str, response: impl Future<Output = TestResponse>) {
    let started_at = Instant::now();
    assert_eq!(response.await.status, 503, "{label}");
    assert!(
        started_at.elapsed() < Duration::from_secs(3),
        "{label} took {:?}",
        started_at.elapsed()
    );
}

async fn wait_until_ready(node: &TestServer) {
    wait_until("/ready", async || (node.get("/ready").await.status == 200).then_some(())).await;
}
