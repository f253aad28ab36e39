//! Rotating the encryption key.

use super::*;
use crate::providers::{expect_failure, expect_success};

const NEW_KEY: &str = "ffeeddccbbaa99887766554433221100ffeeddccbbaa99887766554433221100";
const CONFIG: &str = "ingest = { allow_networks = ['127.0.0.0/8'] }";

/// Creates a source, a token and a dead `/ingest` delivery, which are stored encrypted. Returns the
/// token.
async fn create_encrypted_records(server: &TestServer, receiver: &MockReceiver) -> String {
    receiver.respond_with(|_| 400);
    create_definition(server, "/sources", "shop", json!({ "scheme": "bearer", "secret": "kept" }))
        .await;
    let event = json!({ "url": receiver.url("/"), "secret": "s3cret", "payload": 1 });
    server.post("/ingest", event).await.expect_status(202);
    server.wait_for_stats(json!({ "dead": 1 })).await;
    receiver.respond_with(|_| 200);
    create_token(server, json!({ "name": "ci", "grants": ["retry"] })).await
}

async fn assert_records_decrypt(server: &TestServer, token: &str) {
    assert_eq!(post_with_bearer(server, "/hooks/shop", &json!("kept")).await, 200);
    call_api_as(server, token, "POST /deliveries/replay", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1 })).await;
}

/// Runs `key rotate`, and asserts that it re-encrypts the values of `create_encrypted_records`.
async fn rotate_key(installation: &Installation) {
    let stdout = expect_success(installation.run_command(&["key", "rotate"]).await);
    assert_contains_all(&stdout, &["Encrypted 4 values"]);
}

/// Asserts that `command` fails, and that its stderr contains `expected_substring`.
async fn assert_command_fails(
    installation: &Installation,
    command: &str,
    expected_substring: &str,
) {
    let output = installation.run_command(&command.split(' ').collect::<Vec<_>>()).await;
    assert_contains_all(&expect_failure(output), &[expected_substring]);
}

#[tokio::test]
async fn rotation_replaces_key_file_and_rejects_old_key() {
    let (mut server, receiver) = (TestServer::start(CONFIG).await, MockReceiver::start().await);
    let (token, installation) =
        (create_encrypted_records(&server, &receiver).await, server.installation.clone());
    server.stop(Signal::TERM).await;
    let read_key_file =
        || std::fs::read_to_string(installation.path("hookrelay-data/key")).unwrap();
    let old_key = read_key_file();
    rotate_key(&installation).await;
    assert_eq!(read_key_file().len(), old_key.len());
    assert_command_fails(
        &installation.clone().with_env("HOOKRELAY_KEY", &old_key),
        "serve",
        "this store",
    )
    .await;
    assert_records_decrypt(&installation.start_server().await, &token).await;
}

#[tokio::test]
async fn rotation_requires_both_keys_on_every_running_node() {
    let installation = Installation::new().await.with_config(CONFIG);
    let keys = [ENCRYPTION_KEY, &format!("{NEW_KEY}, {ENCRYPTION_KEY}"), NEW_KEY];
    let [with_old_key, with_both_keys, with_new_key] =
        keys.map(|keys| installation.clone().with_env("HOOKRELAY_KEY", keys));
    let (mut server, receiver) = (with_old_key.start_server().await, MockReceiver::start().await);
    let is_postgres = installation.env.contains_key("HOOKRELAY_DATABASE");
    assert_command_fails(
        &with_both_keys,
        "key rotate",
        if is_postgres { "running node" } else { "process" },
    )
    .await;
    server.stop(Signal::TERM).await;
    assert_command_fails(&with_old_key, "key rotate", "NEW,OLD").await;

    // With both keys the node still encrypts with the old key, which may be the only key of other
    // nodes.
    let mut server = with_both_keys.start_server().await;
    let token = create_encrypted_records(&server, &receiver).await;
    if !is_postgres {
        server.stop(Signal::TERM).await;
    }
    rotate_key(&with_both_keys).await;
    if is_postgres {
        create_definition(&server, "/sinks", "later", json!({ "type": "log" })).await;
        server.stop(Signal::TERM).await;
    }
    assert_records_decrypt(&with_new_key.start_server().await, &token).await;
}
