use std::{any::Any, slice};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{
    build_unauthenticated_source_config, build_webhook_sink_config, get_list, post_event,
    run_cli_expecting_success,
};
use crate::harness::{
    Installation, MockReceiver, TestServer, uses_postgres, wait_for_signal, wait_until,
};

const FAST_RETRY_SETTING: &str = "retry = { first = '50ms', max = '200ms' }";
/// Any request to one of these sources is too large, and so causes an alert. Each can be used once,
/// because of the alert cooldown.
const SENTINEL_SOURCE_NAMES: [&str; 4] = ["sentinel0", "sentinel1", "sentinel2", "sentinel3"];

fn build_config(
    erp_url: &str,
    pager_receiver: &MockReceiver,
    alert_settings: &str,
    source_settings: &str,
) -> String {
    format!("[alerts]\nsinks = ['pager', 'erp']\n{alert_settings}\n")
        + &build_unauthenticated_source_config("shop", &["erp"], source_settings)
        + &SENTINEL_SOURCE_NAMES
            .map(|name| build_unauthenticated_source_config(name, &[], "max_body = 1"))
            .concat()
        + &build_webhook_sink_config("erp", erp_url, FAST_RETRY_SETTING)
        + &build_webhook_sink_config("pager", &pager_receiver.url("/"), "")
}

/// Starts one node on SQLite or two on PostgreSQL.
pub async fn start_nodes(config: &str) -> Vec<TestServer> {
    let installation =
        Installation::new().await.with_env("HOOKRELAY_KEY", &"ab".repeat(32)).with_config(config);
    let mut nodes = vec![installation.start_server().await];
    if uses_postgres() {
        nodes.push(installation.with_env("HOOKRELAY_DATA", "second").start_server().await);
    }
    nodes
}

/// Returns the bodies that `receiver` has received, other than alerts about sentinel sources.
fn list_non_sentinel_bodies(receiver: &MockReceiver) -> Vec<Value> {
    let bodies = receiver.requests().into_iter().map(|request| request.json());
    bodies.filter(|body| !body["topic"].to_string().contains("sentinel")).collect()
}

fn has_alert_for_source(receiver: &MockReceiver, source_name: &str) -> bool {
    receiver.requests().iter().any(|request| request.json()["signals"][0]["source"] == source_name)
}

async fn wait_for_source_alert(receiver: &MockReceiver, source_name: &str) {
    let poll_alert = async || has_alert_for_source(receiver, source_name).then_some(());
    wait_until(&format!("an alert about {source_name}"), poll_alert).await;
}

/// Waits for `min_alert_count` alerts and for any others that are due. Returns the type and topic
/// of each.
async fn collect_alerts(
    nodes: &[TestServer],
    pager_receiver: &MockReceiver,
    min_alert_count: usize,
) -> Vec<String> {
    let poll_alert_count =
        async || (list_non_sentinel_bodies(pager_receiver).len() >= min_alert_count).then_some(());
    wait_until(&format!("{min_alert_count} alerts"), poll_alert_count).await;
    // A sink receives alerts in order. The first sentinel alert proves that the scheduler has run
    // again, and the second arrives after everything that this run sent.
    for _ in 0..2 {
        let source_name = SENTINEL_SOURCE_NAMES
            .iter()
            .find(|source_name| !has_alert_for_source(pager_receiver, source_name))
            .unwrap();
        for node in nodes {
            node.post_webhook(&format!("/hooks/{source_name}"), &[], "{}")
                .await
                .expect_error(413, "too_large");
        }
        wait_for_source_alert(pager_receiver, source_name).await;
    }
    let format_alert =
        |message: Value| format!("{} {}", message["type"], message["topic"]).replace('"', "");
    list_non_sentinel_bodies(pager_receiver).into_iter().map(format_alert).collect()
}

/// Returns the code and sink of each open signal, other than those of sentinel sources.
async fn list_open_signals(server: &TestServer) -> Vec<Value> {
    let mut signals = get_list(server, "/signals?status=open").await;
    signals.retain(|signal| {
        SENTINEL_SOURCE_NAMES.iter().all(|source_name| signal["source"] != *source_name)
    });
    signals.iter().map(|signal| json!([signal["code"], signal["sink"]])).collect()
}

#[tokio::test]
async fn receiver_outage_sends_one_alert_and_one_recovery() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    let nodes = start_nodes(&build_config(
        &erp_receiver.url("/"),
        &pager_receiver,
        "stale_after = '1s'",
        "",
    ))
    .await;
    post_event(&nodes[0], "shop", json!({ "n": -1 })).await;
    nodes[0].wait_for_stats(json!({ "delivered": 1 })).await;
    assert_eq!(
        run_cli_expecting_success(&nodes[0].installation, &["signals"]).await,
        "No signal is open.\n"
    );
    let erp_address = erp_receiver.address.to_string();
    drop(erp_receiver);

    for (number, node) in nodes.iter().cycle().take(30).enumerate() {
        post_event(node, "shop", json!({ "n": number })).await;
    }
    for node in &nodes {
        assert_eq!(wait_for_signal(node, "sink-unhealthy", "open").await["sink"], "erp");
        wait_for_signal(node, "delivery-stale", "open").await;
        let erp_status = &node.get("/status").await.expect_status(200)["sinks"][0];
        assert_eq!(
            (&erp_status["breakerOpen"], &erp_status["pending"]),
            (&json!(true), &json!(30))
        );
    }
    assert_eq!(
        collect_alerts(&nodes, &pager_receiver, 1).await,
        ["hookrelay.alert deliveries to erp"]
    );

    let erp_receiver = MockReceiver::start_at(&erp_address, None).await;
    nodes[0].wait_for_stats(json!({ "delivered": 31 })).await;
    assert_eq!(
        collect_alerts(&nodes, &pager_receiver, 2).await[1..],
        ["hookrelay.recovery deliveries to erp"]
    );
    wait_for_source_alert(&erp_receiver, SENTINEL_SOURCE_NAMES[3]).await;
    assert!(
        list_non_sentinel_bodies(&erp_receiver).iter().all(|body| body["n"].is_number()),
        "the sink `erp` received an alert about itself"
    );
    assert_eq!(list_open_signals(&nodes[0]).await, [] as [Value; 0]);
}

#[tokio::test]
async fn expired_token_sends_one_alert_across_restart() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    erp_receiver.respond_with(|_| 401);
    let server = TestServer::start(&build_config(
        &erp_receiver.url("/"),
        &pager_receiver,
        "stale_after = '2s'",
        "",
    ))
    .await;
    post_event(&server, "shop", json!({ "n": 0 })).await;
    // Both signals open after `stale_after`, so either can cause the alert.
    let alert = pager_receiver.wait_for_requests(1).await[0].json();
    let signal_code = &alert["signals"][0]["code"];
    assert!(signal_code == "delivery-stale" || signal_code == "sink-unhealthy", "{alert}");
    wait_for_signal(&server, "delivery-stale", "open").await;
    for number in 1..10 {
        post_event(&server, "shop", json!({ "n": number })).await;
    }
    wait_for_signal(&server, "sink-unhealthy", "open").await;
    server.wait_for_stats(json!({ "pending": 10 })).await;

    let mut server = server;
    server.stop(Signal::TERM).await;
    erp_receiver.respond_with(|_| 200);
    let server = server.installation.start_server().await;
    server.wait_for_stats(json!({ "delivered": 10 })).await;
    let expected_alerts =
        ["hookrelay.alert deliveries to erp", "hookrelay.recovery deliveries to erp"];
    assert_eq!(collect_alerts(&[server], &pager_receiver, 2).await, expected_alerts);
}

/// Blocks the server's writes from a separate database connection until the returned value is
/// dropped.
async fn lock_store(installation: &Installation) -> Box<dyn Any> {
    let Some(url) = installation.env.get("HOOKRELAY_DATABASE") else {
        let connection =
            rusqlite::Connection::open(installation.path("hookrelay-data/hookrelay.db")).unwrap();
        connection.execute_batch("BEGIN IMMEDIATE").unwrap();
        return Box::new(connection);
    };
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
        .batch_execute("BEGIN; LOCK events, meta, signals, alerts IN EXCLUSIVE MODE")
        .await
        .unwrap();
    Box::new(client)
}

#[tokio::test]
async fn unwritable_store_returns_503_alerts_once_and_recovers() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    let nodes = start_nodes(
        &build_config(&erp_receiver.url("/"), &pager_receiver, "", "")
            .replace("'pager', 'erp'", "'pager'"),
    )
    .await;
    let store_lock = lock_store(&nodes[0].installation).await;
    for node in &nodes {
        node.post_webhook("/hooks/shop", &[], "rejected")
            .await
            .expect_error(503, "store_unavailable");
        assert_eq!(
            wait_for_signal(node, "store-unavailable", "open").await["severity"],
            "critical"
        );
    }
    assert_eq!(
        collect_alerts(&nodes, &pager_receiver, 1).await,
        ["hookrelay.alert store-unavailable"]
    );

    drop(store_lock);
    assert_eq!(
        collect_alerts(&nodes, &pager_receiver, 2).await[1..],
        ["hookrelay.recovery store-unavailable"]
    );
    for node in &nodes {
        wait_for_signal(node, "store-unavailable", "resolved").await;
        assert_eq!(node.get("/ready").await.status, 200);
    }
    post_event(&nodes[0], "shop", json!({ "after": true })).await;
    wait_until("the delivery", async || {
        erp_receiver.requests().into_iter().find(|request| request.body.starts_with(b"{"))
    })
    .await;
    let server = nodes.into_iter().next().unwrap().restart(Signal::TERM).await;
    wait_for_signal(&server, "store-unavailable", "resolved").await;
}

#[tokio::test]
async fn source_silent_signal_stays_open_until_next_event() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    let server = TestServer::start(&build_config(
        &erp_receiver.url("/"),
        &pager_receiver,
        "",
        "expect_every = '2s'",
    ))
    .await;
    assert_eq!(wait_for_signal(&server, "source-silent", "open").await["source"], "shop");
    assert_eq!(
        pager_receiver.wait_for_requests(1).await[0].json()["topic"],
        "source-silent from shop"
    );
    wait_until("the recovery", async || {
        post_event(&server, "shop", json!({ "n": fastrand::u64(..) })).await;
        pager_receiver
            .requests()
            .into_iter()
            .find(|request| request.json()["type"] == "hookrelay.recovery")
    })
    .await;
}

#[tokio::test]
async fn deliveries_waiting_for_a_retry_or_a_rate_are_stale_and_paused_ones_are_not() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    erp_receiver.respond_with(|_| 503);
    let config = build_config(&erp_receiver.url("/"), &pager_receiver, "stale_after = '2s'", "")
        .replace(FAST_RETRY_SETTING, "retry.first = '1h'");
    let config = config
        + &build_unauthenticated_source_config("other", &["pager"], "")
        + &build_unauthenticated_source_config("burst", &["slow"], "")
        + &build_webhook_sink_config("slow", &pager_receiver.url("/slow"), "rate = '1/h'");
    let server = TestServer::start(&config).await;
    server.post("/sinks/pager/pause", json!({})).await.expect_status(200);
    post_event(&server, "shop", json!({})).await;
    post_event(&server, "other", json!({})).await;
    erp_receiver.wait_for_requests(1).await;

    // The second event waits for the rate limit. Once it is stale, the earlier deliveries have been
    // pending for longer than `stale_after`.
    for number in 0..2 {
        post_event(&server, "burst", json!({ "n": number })).await;
    }
    let mut signals = wait_until("the signal of `slow`", async || {
        Some(list_open_signals(&server).await)
            .filter(|signals| signals.iter().any(|signal| signal[1] == "slow"))
    })
    .await;
    signals.sort_by_key(Value::to_string);
    assert_eq!(signals, [json!(["delivery-stale", "erp"]), json!(["delivery-stale", "slow"])]);
}

#[tokio::test]
async fn acknowledgement_keeps_status_sends_nothing_and_is_cleared_by_replay() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    erp_receiver.respond_with(|_| 422);
    let server =
        TestServer::start(&build_config(&erp_receiver.url("/"), &pager_receiver, "", "")).await;
    for number in 0..3 {
        post_event(&server, "shop", json!({ "n": number })).await;
    }
    server.wait_for_stats(json!({ "dead": 3 })).await;
    pager_receiver.wait_for_requests(1).await;
    server.post("/sinks/erp/pause", json!({})).await.expect_status(200);
    post_event(&server, "shop", json!({ "n": "cancelled" })).await;
    server.post("/deliveries/cancel", json!({ "sink": "erp" })).await.expect_status(200);
    let dead_letter_group = &get_list(&server, "/attention").await[0];
    assert_eq!(
        (&dead_letter_group["reason"], &dead_letter_group["count"]),
        (&json!("rejected"), &json!(3))
    );

    let dead_deliveries = get_list(&server, "/deliveries?attention=true").await;
    let (installation, delivery_id) =
        (&server.installation, dead_deliveries[0]["id"].as_str().unwrap());
    let delivery_path = format!("/deliveries/{delivery_id}");
    server
        .post(&format!("{delivery_path}/acknowledge"), json!({ "reason": "unknown" }))
        .await
        .expect_error(400, "invalid");
    run_cli_expecting_success(
        installation,
        &["acknowledge", delivery_id, "--reason", "obsolete", "--note", "a test order", "-y"],
    )
    .await;
    let delivery = server.get(&delivery_path).await.expect_status(200);
    let acknowledgement = &delivery["acknowledgement"];
    let actual = [
        &delivery["status"],
        &acknowledgement["reason"],
        &acknowledgement["note"],
        &acknowledgement["by"],
    ];
    assert_eq!(actual, ["dead", "obsolete", "a test order", "admin"]);
    let bulk_arguments = ["acknowledge", "--sink", "erp", "--reason", "accepted-loss"];
    let stderr = String::from_utf8(installation.run_command(&bulk_arguments).await.stderr).unwrap();
    assert!(stderr.contains("acknowledge 2 deliveries") && stderr.contains("-y"), "{stderr}");
    assert!(
        run_cli_expecting_success(installation, &[&bulk_arguments[..], &["-y"]].concat())
            .await
            .starts_with("Applied")
    );
    wait_for_signal(&server, "delivery-dead", "resolved").await;
    assert_eq!(collect_alerts(slice::from_ref(&server), &pager_receiver, 1).await.len(), 1);
    assert_eq!(list_non_sentinel_bodies(&erp_receiver).len(), 3);

    server.post("/sinks/erp/resume", json!({})).await.expect_status(200);
    server.post(&format!("{delivery_path}/replay"), json!({})).await.expect_status(200);
    let reopened_signal = wait_for_signal(&server, "delivery-dead", "open").await;
    assert_eq!(
        (&reopened_signal["count"], &reopened_signal["acknowledgement"]),
        (&json!(4), &Value::Null)
    );
    assert_eq!(server.get(&delivery_path).await.expect_status(200)["acknowledgement"], Value::Null);
    run_cli_expecting_success(
        installation,
        &["acknowledge", reopened_signal["id"].as_str().unwrap(), "--reason", "recovered", "-y"],
    )
    .await;
    assert!(
        run_cli_expecting_success(installation, &["signals"]).await.contains("open, recovered")
    );
}

#[tokio::test]
async fn failed_alert_appears_in_status_and_raises_no_signal() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    erp_receiver.respond_with(|_| 400);
    pager_receiver.respond_with(|_| 400);
    let server =
        TestServer::start(&build_config(&erp_receiver.url("/"), &pager_receiver, "", "")).await;
    post_event(&server, "shop", json!({})).await;
    let poll_failed_status = async || {
        Some(server.get("/status").await.json())
            .filter(|status| status["alerts"][0]["error"].is_string())
    };
    let status = wait_until("the failure", poll_failed_status).await;
    let error = status["alerts"][0]["error"].as_str().unwrap();
    assert!(error.contains("pager") && error.contains("400"), "{error}");
    assert_eq!(status["signals"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn outage_with_single_delivery_is_detected() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    erp_receiver.respond_with(|_| 503);
    let server = TestServer::start(&build_config(
        &erp_receiver.url("/"),
        &pager_receiver,
        "stale_after = '1s'",
        "",
    ))
    .await;
    post_event(&server, "shop", json!({})).await;
    wait_for_signal(&server, "sink-unhealthy", "open").await;
    pager_receiver.wait_for_requests(1).await;
    erp_receiver.respond_with(|_| 200);
    assert_eq!(
        collect_alerts(&[server], &pager_receiver, 2).await[1..],
        ["hookrelay.recovery deliveries to erp"]
    );
}

#[tokio::test]
async fn managed_alert_sink_receives_alerts_and_cannot_be_renamed_or_retired() {
    let pager_receiver = MockReceiver::start().await;
    let config = "alerts = { sinks = ['pager'], stale_after = '1s' }\n".to_owned()
        + &super::build_github_source_config("right", "");
    let server = TestServer::start(&config).await;
    assert_eq!(wait_for_signal(&server, "alert-sink-missing", "open").await["sink"], "pager");

    let settings = json!({ "type": "webhook", "url": pager_receiver.url("/") });
    server
        .post("/sinks", json!({ "name": "pager", "settings": settings }))
        .await
        .expect_status(200);
    wait_for_signal(&server, "alert-sink-missing", "resolved").await;
    super::post_github_event(&server, "wrong", 1, "192.0.2.1")
        .await
        .expect_error(401, "unverified");
    wait_for_source_alert(&pager_receiver, "hub").await;

    for (action, body) in [("rename", json!({ "to": "phone" })), ("retire", json!({}))] {
        let message = server
            .post(&format!("/sinks/pager/{action}"), body)
            .await
            .expect_error(409, "conflict");
        assert!(message.contains("`alerts.sinks`"), "{message}");
    }
}
