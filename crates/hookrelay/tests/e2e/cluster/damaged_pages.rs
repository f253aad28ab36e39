//! Damaged pages of a PostgreSQL server.

use std::{fs::File, os::unix::fs::FileExt};

use rustix::process::Signal;
use serde_json::json;

use super::{nodes::create_node_installation, servers::Postgres};
use crate::{
    engine::support::{build_single_route_config, post_webhook_event},
    harness::{MockReceiver, connect_to_database, wait_for_signal},
};

const EVENT_COUNT: i64 = 150;
const PAGE_BYTES: usize = 8192;

#[tokio::test]
async fn damaged_index_is_rebuilt_and_damaged_payload_page_affects_only_its_deliveries() {
    let (postgres, receiver) = (Postgres::create().await, MockReceiver::start().await);
    let installation = create_node_installation(&postgres.url)
        .with_config(&build_single_route_config(&receiver.url("/"), ""));
    let mut server = installation.start_server().await;
    server.post("/sinks/out/pause", json!({})).await.expect_status(200);
    for number in 0..EVENT_COUNT {
        post_webhook_event(&server, json!({ "number": number })).await;
    }
    server.stop(Signal::TERM).await;

    let client = connect_to_database(&postgres.url).await;
    let sql = "SELECT count(*), current_setting('data_directory'),
                   pg_relation_filepath('payloads'), pg_relation_filepath('queue_due')
               FROM payloads WHERE ctid >= '(1,0)' AND ctid < '(2,0)'";
    let row = client.query_one(sql, &[]).await.unwrap();
    let (damaged_count, data_directory): (i64, &str) = (row.get(0), row.get(1));
    assert!((1..EVENT_COUNT).contains(&damaged_count));
    // Without a checkpoint, recovery would restore the pages from the WAL.
    client.batch_execute("CHECKPOINT").await.unwrap();
    postgres.run_action("stop").await;
    for path in [2, 3].map(|index| format!("{data_directory}/{}", row.get::<_, &str>(index))) {
        let file = File::options().write(true).open(path).unwrap();
        file.write_all_at(&[0xff; PAGE_BYTES], PAGE_BYTES as u64).unwrap();
    }
    postgres.run_action("start").await;

    let server = installation.start_server().await;
    server.post("/sinks/out/resume", json!({})).await.expect_status(200);
    let intact_count = EVENT_COUNT - damaged_count;
    server.wait_for_stats(json!({ "delivered": intact_count, "dead": damaged_count })).await;
    assert_eq!(receiver.requests().len() as i64, intact_count);
    server.wait_for_log_entry(json!({ "name": "queue_due" })).await;
    wait_for_signal(&server, "store-damaged", "open").await;
}
