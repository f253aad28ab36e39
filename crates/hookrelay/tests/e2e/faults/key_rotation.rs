//! Kills `hookrelay key rotate` while some values are encrypted with the new key and others with
//! the old one.

use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    cluster::nodes::expect_success_output,
    harness::{DirectConnection, MockReceiver, TestServer, wait_until},
};

/// More events than a rotation re-encrypts in one transaction.
const EVENT_COUNT: usize = 150;

fn build_signing_key(customer_number: usize) -> String {
    format!("the key of customer {customer_number:04}")
}

/// Blocks any update of the last event. Returns the SQL statement that removes the block.
async fn block_last_event_update(database: &DirectConnection) -> &'static str {
    if matches!(database, DirectConnection::Postgres(_)) {
        database.execute("BEGIN").await;
        database.execute("SELECT FROM events ORDER BY id DESC LIMIT 1 FOR UPDATE").await;
        return "ROLLBACK";
    }
    let slow_trigger_sql = "CREATE TRIGGER block_update BEFORE UPDATE ON events
                   WHEN old.id = (SELECT max(id) FROM events)
                   BEGIN SELECT count(*) FROM events a, events b, events c, events d, events e,
                       events f; END";
    database.execute(slow_trigger_sql).await;
    "DROP TRIGGER block_update"
}

/// Replays every delivery and asserts that each uses its own URL and signing secret.
async fn assert_secrets_decrypt(server: &TestServer, receiver: &MockReceiver) {
    let headers = [("authorization", "Bearer source-token")];
    server.post_webhook("/hooks/shop", &headers, "{}").await.expect_status(200);
    receiver.clear_requests();
    server.post("/deliveries/replay", json!({ "status": "delivered" })).await.expect_status(200);
    for request in receiver.wait_for_requests(EVENT_COUNT).await {
        let customer_number = request.json().as_u64().unwrap() as usize;
        let [webhook_id, timestamp] =
            ["webhook-id", "webhook-timestamp"].map(|name| request.header(name));
        let hmac_key =
            hmac::Key::new(hmac::HMAC_SHA256, build_signing_key(customer_number).as_bytes());
        let signature =
            hmac::sign(&hmac_key, format!("{webhook_id}.{timestamp}.{customer_number}").as_bytes());
        assert_eq!(request.path, format!("/{customer_number}"));
        let signature = format!("v1,{}", BASE64_STANDARD.encode(signature));
        assert_eq!(request.header("webhook-signature"), signature);
    }
    server.wait_for_stats(json!({ "delivered": EVENT_COUNT, "dead": 0 })).await;
}

#[tokio::test]
async fn interrupted_key_rotation_loses_nothing_and_can_be_resumed() {
    let receiver = MockReceiver::start().await;
    let mut server = TestServer::start("ingest.allow_networks = ['127.0.0.1']").await;
    let source_definition =
        json!({ "name": "shop", "settings": { "scheme": "bearer", "secret": "source-token" } });
    server.post("/sources", source_definition).await.expect_status(200);
    let ingest_items = (0..EVENT_COUNT).map(|customer_number| {
        let secret = format!("whsec_{}", BASE64_STANDARD.encode(build_signing_key(customer_number)));
        json!({ "url": receiver.url(&format!("/{customer_number}")), "secret": secret, "payload": customer_number })
    });
    server.post("/ingest", Value::from_iter(ingest_items)).await.expect_status(202);
    server.wait_for_stats(json!({ "delivered": EVENT_COUNT })).await;
    server.stop(Signal::TERM).await;

    let installation = &server.installation;
    let read_key_file =
        || std::fs::read_to_string(installation.path("hookrelay-data/key")).unwrap();
    let (old_keys, database) = (read_key_file(), DirectConnection::open(installation).await);
    database
        .execute("CREATE TABLE before_rotation AS SELECT id, sealed_address AS value FROM events")
        .await;
    let count_reencrypted_sql =
        "SELECT count(*) FROM events JOIN before_rotation USING (id) WHERE value != sealed_address";
    let unblock_sql = block_last_event_update(&database).await;
    let mut rotation_process = installation.build_command(&["key", "rotate"]).spawn().unwrap();
    wait_until("the rotation", async || {
        (database.query_integer(count_reencrypted_sql).await > 0).then_some(())
    })
    .await;
    rotation_process.kill().await.unwrap();
    database.execute(unblock_sql).await;
    assert!(database.query_integer(count_reencrypted_sql).await < EVENT_COUNT as i64);

    let mut partly_rotated_server = installation.start_server().await;
    assert_secrets_decrypt(&partly_rotated_server, &receiver).await;
    partly_rotated_server.stop(Signal::TERM).await;

    expect_success_output(installation.run_command(&["key", "rotate"]).await);
    assert_eq!(database.query_integer(count_reencrypted_sql).await, EVENT_COUNT as i64);
    assert!(read_key_file().lines().count() == 1 && read_key_file() != old_keys);
    assert_secrets_decrypt(&installation.start_server().await, &receiver).await;
}
