//! `hookrelay db`, and the restores that docs/backups.md describes.

use std::{fs, os::unix::fs::PermissionsExt};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{
    load::{LoadGenerator, build_order_body, list_received_numbers},
    nodes::*,
};
use crate::harness::{
    Installation, MockReceiver, ReceivedRequest, TestServer, create_test_database, wait_until,
};

/// Creates a delivered event, a dead `/ingest` delivery, and five ordered deliveries for a paused
/// sink. Returns the event list.
async fn create_pending_state(server: &TestServer, receiver: &MockReceiver) -> Value {
    receiver.respond_with(|request| if request.path == "/sent" { 400 } else { 200 });
    let ingest_request = json!({
        "url": receiver.url("/sent"), "secret": "its own secret", "signature": "sha256",
        "id": "once", "payload": "x".repeat(100_000),
    });
    server.post("/ingest", ingest_request.clone()).await;
    server.post_webhook("/hooks/shop", &[], build_order_body(0, 0)).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 2, "dead": 1 })).await;
    server.post("/sinks/erp/pause", json!({})).await.expect_status(200);
    for number in 1..=5 {
        server
            .post_webhook("/hooks/shop", &[], build_order_body(0, number))
            .await
            .expect_status(200);
    }
    server.wait_for_stats(json!({ "pending": 5, "delivered": 7 })).await;
    server.get("/events").await.expect_status(200)
}

/// Asserts that the state from [`create_pending_state`] is intact and can be delivered.
async fn assert_pending_state_resumes(server: &TestServer, receiver: &MockReceiver, events: Value) {
    assert_eq!(server.get("/events").await.expect_status(200), events);
    assert_eq!(
        server.post_webhook("/hooks/shop", &[], build_order_body(0, 3)).await.json()["duplicate"],
        true
    );
    server.post_webhook("/hooks/shop", &[], build_order_body(0, 6)).await.expect_status(200);
    server.wait_for_stats(json!({ "pending": 6, "delivered": 8, "dead": 1 })).await;

    receiver.respond_with(|_| 200);
    server.post("/sinks/erp/resume", json!({})).await.expect_status(200);
    server.post("/deliveries/replay", json!({ "status": "dead" })).await.expect_status(200);
    server.wait_for_stats(json!({ "pending": 0, "delivered": 15, "dead": 0 })).await;
    assert_eq!(list_received_numbers(receiver, "/erp", 0), [0, 1, 2, 3, 4, 5, 6]);
    let get_signature_and_body = |request: ReceivedRequest| {
        let mut headers = request.headers.iter();
        let (_, signature) = headers.find(|(name, _)| name.as_str().contains("signature")).unwrap();
        (signature.clone(), request.body)
    };
    let ingest_requests = receiver.requests().into_iter().filter(|request| request.path == "/sent");
    let ingest_requests: Vec<_> = ingest_requests.map(get_signature_and_body).collect();
    assert!(
        ingest_requests.len() == 2 && ingest_requests[0] == ingest_requests[1],
        "the replay must have the same body and signature"
    );
}

#[tokio::test]
async fn copy_to_postgresql_preserves_pending_state() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    let installation = Installation::new_sqlite().with_config(&build_shop_config(&receiver));
    let run_copy =
        async || installation.run_command(&["db", "copy", "--database", &database_url]).await;
    assert_failure_contains(run_copy().await, &["hookrelay.db", "--data"]);

    let mut server = installation.start_server().await;
    let events = create_pending_state(&server, &receiver).await;
    assert_failure_contains(run_copy().await, &["hookrelay-data", "process"]);
    server.stop(Signal::TERM).await;

    // Starting a node on the target with a different key must not prevent a later copy.
    let mut temporary_node = create_node_installation(&database_url).start_server().await;
    assert_failure_contains(run_copy().await, &["PostgreSQL", "running"]);
    temporary_node.stop(Signal::TERM).await;

    let output = expect_success_output(run_copy().await);
    assert!(
        output.contains("the counts agree") && output.contains("hookrelay-data/key"),
        "{output}"
    );
    let sqlite_connection =
        rusqlite::Connection::open(installation.path("hookrelay-data/hookrelay.db")).unwrap();
    // Dedupe keys use a different schema on PostgreSQL, and `picked` is empty outside a
    // transaction.
    let tables_sql = "SELECT name FROM sqlite_schema
                  WHERE type = 'table' AND name NOT GLOB 'key_*' AND name != 'picked'";
    for table in
        sqlite_connection.prepare(tables_sql).unwrap().query_map([], |row| row.get(0)).unwrap()
    {
        let table: String = table.unwrap();
        assert!(
            output.lines().any(|line| line.starts_with(&format!("{table} "))),
            "the output has no row count for table {table}"
        );
    }
    assert_failure_contains(run_copy().await, &["PostgreSQL", "events", "empty"]);

    let server =
        installation.clone().with_env("HOOKRELAY_DATABASE", &database_url).start_server().await;
    assert_pending_state_resumes(&server, &receiver, events).await;
    assert!(
        expect_failure_output(server.installation.run_command(&["db", "backup", "out"]).await)
            .contains("pg_dump")
    );
}

#[tokio::test]
async fn copy_rejects_target_with_api_changes() {
    let (database_url, installation) = (create_test_database().await, Installation::new_sqlite());
    installation.start_server().await.stop(Signal::TERM).await;
    let mut target_node = create_node_installation(&database_url).start_server().await;
    let response = target_node.post("/tokens", json!({ "name": "app", "grants": ["send"] })).await;
    assert!(response.status < 300, "{response:?}");
    target_node.stop(Signal::TERM).await;
    assert!(
        expect_failure_output(
            installation.run_command(&["db", "copy", "--to", &database_url]).await
        )
        .contains("tokens")
    );
}

/// Returns a new installation with the backup from `installation`, but without its encryption key.
fn restore_backup(installation: &Installation, receiver: &MockReceiver) -> Installation {
    let restored_installation =
        Installation::new_sqlite().with_config(&build_shop_config(receiver));
    fs::create_dir(restored_installation.path("hookrelay-data")).unwrap();
    fs::copy(
        installation.path("backup.db"),
        restored_installation.path("hookrelay-data/hookrelay.db"),
    )
    .unwrap();
    restored_installation
}

fn restore_key(installation: &Installation, restored_installation: &Installation) {
    fs::copy(
        installation.path("hookrelay-data/key"),
        restored_installation.path("hookrelay-data/key"),
    )
    .unwrap();
}

#[tokio::test]
async fn backup_restore_requires_encryption_key() {
    let receiver = MockReceiver::start().await;
    let installation = Installation::new_sqlite().with_config(&build_shop_config(&receiver));
    let mut server = installation.start_server().await;
    let events = create_pending_state(&server, &receiver).await;
    server.stop(Signal::KILL).await;
    let run_backup = async |file_name| installation.run_command(&["db", "backup", file_name]).await;
    assert!(expect_success_output(run_backup("backup.db").await).contains("hookrelay-data/key"));
    assert_eq!(
        installation.path("backup.db").metadata().unwrap().permissions().mode() & 0o777,
        0o600
    );
    assert!(expect_failure_output(run_backup("backup.db").await).contains("exists"));
    assert!(expect_failure_output(run_backup("absent/backup.db").await).contains("absent"));

    let restored_installation = restore_backup(&installation, &receiver);
    assert!(
        expect_failure_output(restored_installation.run_command(&["serve"]).await)
            .contains("encryption key")
    );
    restore_key(&installation, &restored_installation);
    assert_pending_state_resumes(&restored_installation.start_server().await, &receiver, events)
        .await;
}

#[tokio::test]
async fn backup_under_load_contains_previously_accepted_events() {
    let receiver = MockReceiver::start().await;
    let installation = Installation::new_sqlite().with_config(&build_shop_config(&receiver));
    let nodes = [installation.start_server().await];
    let load_generator = LoadGenerator::start(&nodes);
    load_generator.wait_for_new_delivery(&receiver).await;
    nodes[0].post("/sinks/erp/pause", json!({})).await.expect_status(200);
    let future_number = load_generator.get_accepted_counts()[0] + 10;
    wait_until("a backlog", async || {
        (load_generator.get_accepted_counts()[0] > future_number).then_some(())
    })
    .await;
    expect_success_output(installation.run_command(&["db", "backup", "backup.db"]).await);
    nodes[0].post("/sinks/erp/resume", json!({})).await.expect_status(200);
    assert_eq!(load_generator.stop_and_verify(&nodes[0], &receiver).await, 0);

    let new_receiver = MockReceiver::start().await;
    let restored_installation = restore_backup(&installation, &new_receiver);
    restore_key(&installation, &restored_installation);
    let server = restored_installation.start_server().await;
    server.post("/sinks/erp/resume", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "pending": 0, "dead": 0 })).await;
    let event_count =
        server.get("/events?limit=500").await.expect_status(200).as_array().unwrap().len();
    assert_eq!(server.get("/stats").await.json()["delivered"], 2 * event_count);
    let received_numbers = list_received_numbers(&new_receiver, "/erp", 0);
    assert!(
        received_numbers.contains(&future_number)
            && received_numbers.windows(2).all(|pair| pair[1] == pair[0] + 1),
        "{received_numbers:?}"
    );
}

#[tokio::test]
async fn postgresql_dump_is_restorable() {
    let (database_url, receiver) = (create_test_database().await, MockReceiver::start().await);
    let mut server = create_node_installation(&database_url)
        .with_config(&build_shop_config(&receiver))
        .start_server()
        .await;
    let events = create_pending_state(&server, &receiver).await;
    server.stop(Signal::TERM).await;

    let (dump_path, target_database_url) =
        (server.installation.path("relay.dump"), create_test_database().await);
    let mut dump_command = Command::new("pg_dump");
    expect_success_output(
        dump_command
            .args(["--format=custom", &database_url, "--file"])
            .arg(&dump_path)
            .output()
            .await
            .unwrap(),
    );
    let mut restore_command = Command::new("pg_restore");
    restore_command
        .args(["--no-owner", "--single-transaction", "--dbname", &target_database_url])
        .arg(&dump_path);
    expect_success_output(restore_command.output().await.unwrap());
    let server = create_node_installation(&target_database_url)
        .with_config(&build_shop_config(&receiver))
        .start_server()
        .await;
    assert_pending_state_resumes(&server, &receiver, events).await;
}
