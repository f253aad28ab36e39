//! Damaged pages and rows in a store that has pending deliveries.

use std::{fs::File, os::unix::fs::FileExt};

use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::{DirectConnection, wait_for_signal};
use crate::{
    engine::support::{
        FAST_RETRY_SETTING, build_single_route_config, build_sink_config,
        build_unauthenticated_source_config, collect_bodies, post_webhook_event,
    },
    harness::{Installation, MockReceiver, TestServer, wait_until},
    operations::assert_doctor_finding,
};

const EVENT_COUNT: usize = 300;
const DATABASE_PATH: &str = "hookrelay-data/hookrelay.db";

/// Stores `EVENT_COUNT` events for the paused sink `out`, and stops the server.
async fn create_backlog(installation: Installation) -> (Installation, MockReceiver) {
    let receiver = MockReceiver::start().await;
    (
        store_events(installation.with_config(&build_single_route_config(&receiver.url("/"), "")))
            .await,
        receiver,
    )
}

async fn store_events(installation: Installation) -> Installation {
    let mut server = installation.start_server().await;
    server.post("/sinks/out/pause", json!({})).await.expect_status(200);
    for number in 0..EVENT_COUNT {
        post_webhook_event(&server, json!({ "number": number })).await;
    }
    server.stop(Signal::TERM).await;
    installation
}

/// Overwrites the leaf page of `table` at `leaf_index` with zeros, and returns its row count.
fn zero_leaf_page(installation: &Installation, table: &str, leaf_index: i64) -> usize {
    let connection = rusqlite::Connection::open(installation.path(DATABASE_PATH)).unwrap();
    let sql = "SELECT pgoffset, pgsize, ncell FROM dbstat WHERE name = ? AND pagetype = 'leaf'
               ORDER BY path LIMIT 1 OFFSET ?";
    let (offset, size, row_count): (u32, u32, u32) =
        connection.query_row(sql, (table, leaf_index), |row| row.try_into()).unwrap();
    connection.close().unwrap();
    let file = File::options().write(true).open(installation.path(DATABASE_PATH)).unwrap();
    file.write_all_at(&vec![0; size as usize], offset.into()).unwrap();
    row_count as usize
}

async fn start_and_resume_sink(installation: &Installation) -> TestServer {
    let server = installation.start_server().await;
    server.post("/sinks/out/resume", json!({})).await.expect_status(200);
    server
}

async fn assert_integrity_check(installation: &Installation, expected_status: &str) {
    let report = installation.run_command(&["doctor"]).await.stdout;
    assert_doctor_finding(&String::from_utf8_lossy(&report), expected_status, "integrity", "");
}

#[tokio::test]
async fn damaged_event_or_payload_page_affects_only_its_deliveries() {
    for table in ["payloads", "events"] {
        let (installation, receiver) = create_backlog(Installation::new_sqlite()).await;
        assert_integrity_check(&installation, "ok").await;
        let damaged_count = zero_leaf_page(&installation, table, 1);
        assert_integrity_check(&installation, "FAILED").await;

        let server = start_and_resume_sink(&installation).await;
        let intact_count = EVENT_COUNT - damaged_count;
        server
            .wait_for_stats(
                json!({ "delivered": intact_count, "dead": damaged_count, "pending": 0 }),
            )
            .await;
        assert_eq!(receiver.requests().len(), intact_count);
        wait_for_signal(&server, "store-damaged", "open").await;
        assert_integrity_check(&installation, "FAILED").await;
    }
}

#[tokio::test]
async fn damaged_queue_page_or_index_page_is_rebuilt_without_loss() {
    let cases = [("queue", 1), ("queue_due", 0), ("queue_order", 0), ("settled_by_sink", 0)];
    join_all(cases.map(async |(name, leaf_index)| {
        let receiver = MockReceiver::start().await;
        let config = build_unauthenticated_source_config(&["out"])
            + "routes.out.order_by = 'payload.number % 30'\n"
            + &build_sink_config("out", &receiver.url("/"), "");
        let installation = store_events(Installation::new_sqlite().with_config(&config)).await;
        zero_leaf_page(&installation, name, leaf_index);

        let server = start_and_resume_sink(&installation).await;
        server.wait_for_stats(json!({ "delivered": EVENT_COUNT, "pending": 0 })).await;
        wait_for_signal(&server, "store-damaged", "open").await;
        post_webhook_event(&server, json!({ "number": EVENT_COUNT })).await;
        server.wait_for_stats(json!({ "delivered": EVENT_COUNT + 1 })).await;
        let requests = receiver.requests();
        let mut numbers: Vec<_> =
            requests.iter().map(|request| request.json()["number"].as_u64().unwrap()).collect();
        numbers.sort_by_key(|number| number % 30);
        assert_eq!(numbers.len(), EVENT_COUNT + 1, "{name}");
        assert!(numbers.is_sorted_by(|a, b| (a % 30, a) < (b % 30, b)), "{name}: {numbers:?}");

        let server = server.restart(Signal::TERM).await;
        wait_for_signal(&server, "store-damaged", "resolved").await;
        assert_integrity_check(&installation, "ok").await;
    }))
    .await;
}

#[tokio::test]
async fn retention_continues_after_damaged_page() {
    join_all(["events", "payloads", "settled"].map(async |table| {
        let (installation, receiver) = create_backlog(Installation::new_sqlite()).await;
        let mut server = start_and_resume_sink(&installation).await;
        server.wait_for_stats(json!({ "delivered": EVENT_COUNT })).await;
        server.stop(Signal::TERM).await;
        zero_leaf_page(&installation, table, 0);

        let config = build_single_route_config(&receiver.url("/"), "[retention]\nevents = '1s'");
        let server = installation.with_config(&config).start_server().await;
        // SQLite cannot delete all rows of the two pages next to the damaged one.
        wait_until(
            &format!("most events after the first page of {table} to be pruned"),
            async || {
                let delivered_count = server.get("/stats").await.json()["delivered"].as_u64()?;
                (delivered_count < EVENT_COUNT as u64 / 2).then_some(())
            },
        )
        .await;
        wait_for_signal(&server, "store-damaged", "open").await;
    }))
    .await;
}

#[tokio::test]
async fn digest_is_sent_without_its_unreadable_members() {
    // The first page has the delivery that leads the digest.
    join_all([0, 1].map(async |leaf_index| {
        let receiver = MockReceiver::start().await;
        receiver.respond_with(|_| 408);
        let config = format!(
            "{}routes.out.digest = '1s'\n[sinks.out]\ntype = 'discord'\nurl = '{}'\n\
             rate = '1000/s'\n{FAST_RETRY_SETTING}",
            build_unauthenticated_source_config(&["out"]),
            receiver.url("/")
        );
        let installation = store_events(Installation::new_sqlite().with_config(&config)).await;
        // One window, whose digest is stored by a failed attempt.
        DirectConnection::open(&installation).await.execute("UPDATE queue SET due_at = 1").await;
        let mut server = start_and_resume_sink(&installation).await;
        receiver.wait_for_requests(1).await;
        server.stop(Signal::TERM).await;
        let damaged_count = zero_leaf_page(&installation, "events", leaf_index);

        receiver.respond_with(|_| 200);
        receiver.clear_requests();
        let server = installation.start_server().await;
        let intact_count = EVENT_COUNT - damaged_count;
        server.wait_for_stats(json!({ "delivered": intact_count, "dead": damaged_count })).await;
        let bodies = collect_bodies(&receiver.requests());
        assert!(bodies.len() == 1 && bodies[0].contains(&format!("{intact_count} ")), "{bodies:?}");
    }))
    .await;
}

#[tokio::test]
async fn missing_event_row_affects_only_its_delivery() {
    let (installation, _receiver) = create_backlog(Installation::new().await).await;
    let delete_sql = "DELETE FROM events WHERE id = (SELECT min(id) FROM events)";
    DirectConnection::open(&installation).await.execute(delete_sql).await;

    let server = start_and_resume_sink(&installation).await;
    server.wait_for_stats(json!({ "delivered": EVENT_COUNT - 1, "dead": 1, "pending": 0 })).await;
    wait_for_signal(&server, "store-damaged", "open").await;
    assert_integrity_check(&installation, "FAILED").await;

    // No page is damaged, and no pending delivery needs the missing row.
    let server = server.restart(Signal::TERM).await;
    wait_for_signal(&server, "store-damaged", "resolved").await;
}

#[tokio::test]
async fn outcome_on_damaged_page_does_not_block_intake() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|request| if request.body == "refused" { 400 } else { 200 });
    let installation =
        Installation::new_sqlite().with_config(&build_single_route_config(&receiver.url("/"), ""));
    installation.start_server().await.stop(Signal::TERM).await;
    // Only a failed attempt writes to this table.
    zero_leaf_page(&installation, "attempts", 0);

    let server = installation.start_server().await;
    post_webhook_event(&server, "refused").await;
    wait_for_signal(&server, "store-damaged", "open").await;
    post_webhook_event(&server, "accepted").await;
    server.wait_for_stats(json!({ "delivered": 1, "dead": 1, "pending": 0 })).await;
    assert_eq!(receiver.requests().len(), 2);
}
