//! Tests of retention and erasure.

use serde_json::json;

use super::{
    build_unauthenticated_source_config, build_webhook_sink_config, data_directory_contains,
    get_list, post_event, run_cli_expecting_success,
};
use crate::harness::{Installation, MockReceiver, TestServer, uses_postgres, wait_until};

async fn count_rows(installation: &Installation, table_name: &str) -> i64 {
    let sql = format!("SELECT count(*) FROM {table_name}");
    let Some(url) = installation.env.get("HOOKRELAY_DATABASE") else {
        let database =
            rusqlite::Connection::open(installation.path("hookrelay-data/hookrelay.db")).unwrap();
        return database.query_row(&sql, [], |row| row.get(0)).unwrap();
    };
    let (database, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    database.query_one(&sql, &[]).await.unwrap().get(0)
}

async fn wait_for_status_code(server: &TestServer, path: &str, status_code: u16) {
    let description = format!("{status_code} from {path}");
    wait_until(&description, async || (server.get(path).await.status == status_code).then_some(()))
        .await;
}

#[tokio::test]
async fn retention_keeps_pending_and_unacknowledged_deliveries() {
    let erp_receiver = MockReceiver::start().await;
    erp_receiver.respond_with(|request| if request.path == "/rejecting" { 422 } else { 200 });
    let build_config = |retention_settings: &str| {
        let sinks = ["erp", "rejecting", "paused"];
        let build_source_and_sink_config = |name: &str| {
            let sink_names = if name == "erp" { vec!["erp"] } else { vec!["erp", name] };
            build_unauthenticated_source_config(
                name,
                &sink_names,
                "filter.exclude_types = ['noise']",
            ) + &build_webhook_sink_config(name, &erp_receiver.url(&format!("/{name}")), "")
        };
        format!(
            "retention = {{ {retention_settings} }}\n{}",
            sinks.map(build_source_and_sink_config).concat()
        )
    };
    let server = TestServer::start(&build_config("")).await;
    server.post("/sinks/paused/pause", json!({})).await.expect_status(200);
    let (dead_event_id, pending_event_id) = (
        post_event(&server, "rejecting", json!({})).await,
        post_event(&server, "paused", json!({})).await,
    );
    post_event(&server, "erp", json!({ "type": "noise" })).await;
    let delivered_event_id = post_event(&server, "erp", json!({})).await;
    server.wait_for_stats(json!({ "delivered": 3, "dead": 1, "pending": 1, "filtered": 1 })).await;

    server.reload_config(&build_config("payloads = '1s'")).await;
    wait_for_status_code(&server, &format!("/events/{delivered_event_id}/raw"), 410).await;
    let event = server.get(&format!("/events/{delivered_event_id}")).await.expect_status(200);
    let replay_path =
        format!("/deliveries/{}/replay", event["deliveries"][0]["id"].as_str().unwrap());
    server.post(&replay_path, json!({ "force": true })).await.expect_error(410, "payload_removed");

    server.reload_config(&build_config("events = '1s'")).await;
    wait_for_status_code(&server, &format!("/events/{delivered_event_id}"), 404).await;
    server.wait_for_stats(json!({ "delivered": 2, "dead": 1, "pending": 1, "filtered": 0 })).await;
    for retained_event_id in [&dead_event_id, &pending_event_id] {
        assert_eq!(server.get(&format!("/events/{retained_event_id}/raw")).await.status, 200);
    }
    assert_eq!(count_rows(&server.installation, "attempts").await, 1);

    server
        .post("/deliveries/acknowledge", json!({ "reason": "obsolete" }))
        .await
        .expect_status(200);
    server.post("/sinks/paused/resume", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 0, "dead": 0, "pending": 0 })).await;
    assert!(erp_receiver.requests().iter().any(|request| request.path == "/paused"));
    for table_name in ["events", "payloads", "settled", "attempts", "acknowledgements"] {
        assert_eq!(count_rows(&server.installation, table_name).await, 0, "{table_name}");
    }
    let status = server.get("/status").await.expect_status(200);
    let timestamps = [
        &status["retention"]["lastRunAt"],
        &status["sources"][0]["lastEventAt"],
        &status["sinks"][0]["lastSuccessAt"],
    ];
    assert!(timestamps.iter().all(|time| time.is_string()), "{status}");
}

#[tokio::test]
async fn ingest_id_is_deduplicated_after_event_is_pruned() {
    let erp_receiver = MockReceiver::start().await;
    let server =
        TestServer::start("retention.events = '1s'\ningest.allow_networks = ['127.0.0.1']").await;
    let ingest_item = json!({ "url": erp_receiver.url("/"), "secret": "a secret", "payload": {}, "id": "order-1" });
    server.post("/ingest", ingest_item.clone()).await.expect_status(202);
    wait_for_status_code(&server, "/events/order-1", 404).await;
    assert_eq!(server.post("/ingest", ingest_item).await.expect_status(200)["status"], "pruned");
    assert_eq!(erp_receiver.requests().len(), 1);
}

#[tokio::test]
async fn erasure_removes_payload_from_disk() {
    const CUSTOMER_NAME: &str = "Xq7ZvK9wJb3R";
    let erp_receiver = MockReceiver::start().await;
    erp_receiver.respond_with(|request| crate::harness::MockResponse {
        body: request.body.clone(),
        ..422.into()
    });
    let source_config = build_unauthenticated_source_config(
        "shop",
        &["erp"],
        "title = 'Order of {{ payload.name }}'",
    );
    let server = TestServer::start(
        &(source_config + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "")),
    )
    .await;
    let (installation, event_id) =
        (&server.installation, post_event(&server, "shop", json!({ "name": CUSTOMER_NAME })).await);
    for number in 0..60 {
        post_event(&server, "shop", json!({ "name": format!("someone {number}") })).await;
    }
    server.wait_for_stats(json!({ "dead": 61 })).await;
    // `CUSTOMER_NAME` is stored as plain text in the event title and the sink's response. The
    // payload is stored compressed, so search for its compressed bytes.
    let compressed_payload = (!uses_postgres()).then(|| {
        let database =
            rusqlite::Connection::open(installation.path("hookrelay-data/hookrelay.db")).unwrap();
        let sql = "SELECT packed FROM payloads ORDER BY event_id LIMIT 1";
        database.query_row(sql, [], |row| row.get::<_, Vec<u8>>(0)).unwrap()
    });
    assert!(compressed_payload.iter().all(|compressed_payload| data_directory_contains(
        installation,
        compressed_payload
    ) && data_directory_contains(
        installation,
        CUSTOMER_NAME
    )));

    assert!(
        !installation.run_command(&["erase", &event_id]).await.status.success(),
        "erase must require confirmation"
    );
    server.post("/events/erase", json!({})).await.expect_error(400, "invalid");
    assert_eq!(
        run_cli_expecting_success(installation, &["erase", &event_id, "--dry-run"]).await,
        "erase 1 payload for good\n"
    );
    assert!(
        run_cli_expecting_success(installation, &["erase", &event_id, "--yes"])
            .await
            .starts_with("Applied")
    );
    // Repeating the command completes a failed erasure, so it is applied even when no payload
    // remains.
    assert!(
        run_cli_expecting_success(installation, &["erase", &event_id]).await.starts_with("Applied")
    );
    assert_eq!(server.get(&format!("/events/{event_id}/raw")).await.status, 410);
    let event = server.get(&format!("/events/{event_id}")).await.expect_status(200);
    assert!(
        !event.to_string().contains(CUSTOMER_NAME)
            && !data_directory_contains(installation, CUSTOMER_NAME)
    );
    assert!(!compressed_payload.is_some_and(|compressed_payload| data_directory_contains(
        installation,
        compressed_payload
    )));
    assert_eq!(get_list(&server, "/attention").await[0]["count"], 60);

    server.post("/sinks/erp/pause", json!({})).await.expect_status(200);
    assert_eq!(server.post("/deliveries/replay", json!({})).await.expect_status(200)["count"], 60);
    server.post("/events/erase", json!({ "source": "shop" })).await.expect_error(409, "conflict");
    server.post("/deliveries/cancel", json!({})).await.expect_status(200);
    let erase_output = run_cli_expecting_success(
        installation,
        &["erase", "--source", "shop", "--since", "1h", "-y", "--json"],
    )
    .await;
    assert!(
        erase_output.contains(r#""count": 60"#) && erase_output.contains("pln_"),
        "{erase_output}"
    );
    assert!(!data_directory_contains(installation, "someone"));
}
