//! Upgrading from format 1, and running on a newer format.

use std::assert_matches;

use hookrelay_model::{Reason, Secret};
use hookrelay_store::{
    DeliveryTransition, InsertResult, RoutingDecision, Store, StoreError, backup_sqlite,
    copy_to_postgres,
};
use tempfile::TempDir;
use tokio_postgres::Client;

use crate::support::*;

const SQLITE_FORMAT_1: &str = include_str!("../../src/migrations/sqlite/0001_initial.sql");
const POSTGRES_FORMAT_1: &str = include_str!("../../src/migrations/postgres/0001_initial.sql");

test_all_backends!(
    commits_work_after_columns_are_added,
    open_fails_only_if_min_writer_version_is_too_new
);

async fn create_format_1_postgres() -> (Secret, Client) {
    let url = create_database("").await;
    let client = connect_to_postgres(&url).await;
    let sql = format!(
        "CREATE TABLE hookrelay_format AS SELECT 1::BIGINT AS version; {POSTGRES_FORMAT_1}"
    );
    client.batch_execute(&sql).await.unwrap();
    (Secret::new(&url), client)
}

fn create_format_1_sqlite() -> TempDir {
    let directory = TempDir::new().unwrap();
    let sql = format!(
        "PRAGMA journal_mode = WAL; PRAGMA user_version = 1; {SQLITE_FORMAT_1}
         INSERT INTO meta (name, value) VALUES ('marker', 'kept')"
    );
    let connection = rusqlite::Connection::open(directory.path().join("hookrelay.db")).unwrap();
    connection.execute_batch(&sql).unwrap();
    directory
}

async fn get_postgres_version(client: &Client) -> i64 {
    client.query_one("SELECT version FROM hookrelay_format", &[]).await.unwrap().get("version")
}

/// Does what a future migration to format 50 would do.
async fn simulate_newer_format(store: &TestStore, min_writer_version: i64) {
    let set_version = match store.postgres_url {
        Some(_) => "UPDATE hookrelay_format SET version = 50",
        None => "PRAGMA user_version = 50",
    };
    let sql = format!(
        "DELETE FROM formats WHERE version = 50; {set_version};
         INSERT INTO formats (version, min_writer_version) VALUES (50, {min_writer_version})"
    );
    store.execute_sql(&sql).await;
}

async fn commits_work_after_columns_are_added(store: TestStore) {
    store.commit_events([build_test_event(1)]).await;
    let mut tables = vec!["events", "payloads", "queue", "settled", "attempts", "totals"];
    if store.postgres_url.is_some() {
        tables.extend(["dedupe_keys", "nodes", "leases", "changed_lanes"]);
    }
    for table in tables {
        store
            .execute_sql(&format!("ALTER TABLE {table} ADD COLUMN added BIGINT NOT NULL DEFAULT 7"))
            .await;
    }

    let events = [
        build_test_event(2).with_dedupe_key("a"),
        build_test_event(3).with_order_key(9),
        build_test_event(4).with_decision(RoutingDecision::Filtered(Reason::RouteFilter, None)),
    ];
    store.commit_events(events).await;
    let result = store.commit_events([build_test_event(5).with_dedupe_key("a")]).await;
    assert_eq!(result.events, [InsertResult::DuplicateOf(to_event_id(2))]);
    store.finish_attempt(1, build_retry_transition(NOW)).await;
    store.finish_attempt(1, DeliveryTransition::Delivered).await;
    store.finish_attempt(3, DeliveryTransition::Dead(Reason::Rejected)).await;
    assert_eq!(store.get_verified_totals().await, [1, 1, 1, 1]);
    assert_eq!(
        store.history().list_attempts([to_row_id(1)]).await.unwrap()[&to_row_id(1)].len(),
        2
    );
    if let Some(cluster) = store.cluster() {
        let (node_id, _) = cluster.join().await.unwrap();
        assert!(cluster.send_heartbeat(node_id, 0, 0).await.unwrap().is_some());
    }
}

async fn open_fails_only_if_min_writer_version_is_too_new(store: TestStore) {
    simulate_newer_format(&store, 2).await;
    let mut store = store.reopen().await;
    store.commit_events([build_test_event(1)]).await;
    assert_eq!(store.list_due_event_numbers().await, [1]);

    simulate_newer_format(&store, 50).await;
    let (url, directory) = (store.postgres_url.take(), store.data_directory.take());
    drop(store);
    let result = match url {
        Some(url) => Store::open_postgres(&Secret::new(&url)).await,
        None => Store::open_sqlite(directory.as_ref().unwrap().path()),
    };
    assert_matches!(result.map(drop), Err(StoreError::UnsupportedVersion(50)));
}

#[tokio::test]
async fn running_node_stops_writing_when_its_format_is_too_old() {
    let store = TestStore::create_postgres().await;
    let cluster = store.cluster().unwrap();
    let (node_id, _) = cluster.join().await.unwrap();
    store.commit_events([build_test_event(1)]).await;

    simulate_newer_format(&store, 50).await;
    for result in [
        store.write_batch([build_test_event(2)], []).await.map(drop),
        store.metadata().set_metadata("name", "value").await,
        cluster.send_heartbeat(node_id, 0, 0).await.map(drop),
        cluster.join().await.map(drop),
    ] {
        assert_matches!(result, Err(StoreError::Unavailable(message)) if message.contains("version 50"));
    }
    assert_eq!(store.list_due_event_numbers().await, [1]);
}

#[tokio::test]
async fn format_1_lease_blocks_upgrade_until_it_expires() {
    let (url, client) = create_format_1_postgres().await;
    client.batch_execute("SELECT join_cluster(600000)").await.unwrap();
    assert_matches!(
        Store::open_postgres(&url).await.map(drop),
        Err(StoreError::Unavailable(message)) if message.contains("Stop all nodes")
    );
    assert_eq!(get_postgres_version(&client).await, 1);
    client.batch_execute("SELECT heartbeat(1, 600000, 0, 0)").await.unwrap();

    client.batch_execute("UPDATE nodes SET expires_at = now()").await.unwrap();
    let (first_result, second_result) =
        tokio::join!(Store::open_postgres(&url), Store::open_postgres(&url));
    first_result.and(second_result).unwrap().metadata().check_writable(NOW).await.unwrap();
    assert!(get_postgres_version(&client).await > 1);
    for format_1_write in ["heartbeat(1, 600000, 0, 0)", "join_cluster(1)", "begin_change('{}')"] {
        assert!(client.batch_execute(&format!("SELECT {format_1_write}")).await.is_err());
    }
}

#[tokio::test]
async fn failed_postgres_migration_leaves_format_1_intact() {
    let (url, client) = create_format_1_postgres().await;
    // The migration creates this type after it has dropped the functions of format 1.
    client.batch_execute("CREATE TYPE outcome_input_v2 AS ()").await.unwrap();
    let list_objects = async || -> String {
        let sql = "SELECT string_agg(name, ' ' ORDER BY name) AS names FROM (
                       SELECT proname AS name FROM pg_proc UNION ALL SELECT typname FROM pg_type
                   ) objects";
        client.query_one(sql, &[]).await.unwrap().get("names")
    };
    let objects = list_objects().await;
    assert_matches!(Store::open_postgres(&url).await.map(drop), Err(StoreError::Configuration(_)));
    assert_eq!(get_postgres_version(&client).await, 1);
    assert!(list_objects().await == objects);

    client.batch_execute("DROP TYPE outcome_input_v2").await.unwrap();
    Store::open_postgres(&url).await.unwrap();
}

#[tokio::test]
async fn postgres_upgrade_can_be_declined() {
    let (url, client) = create_format_1_postgres().await;
    assert_matches!(
        Store::open_postgres_without_upgrade(&url).await.map(drop),
        Err(StoreError::UpgradeRequired(1))
    );
    assert_eq!(get_postgres_version(&client).await, 1);
    Store::open_postgres_without_upgrade(&Secret::new(&create_database("").await)).await.unwrap();
}

#[tokio::test]
async fn inspection_backup_and_copy_leave_sqlite_format_1_unmodified() {
    let directory = create_format_1_sqlite();
    let read_file = || std::fs::read(directory.path().join("hookrelay.db")).unwrap();
    let (original_bytes, url) = (read_file(), Secret::new(&create_database("").await));

    assert_matches!(
        Store::open_sqlite_without_upgrade(directory.path()).map(drop),
        Err(StoreError::UpgradeRequired(1))
    );
    backup_sqlite(directory.path(), &directory.path().join("backup.db")).unwrap();
    copy_to_postgres(directory.path(), &url, |_| {}).await.unwrap();
    assert!(read_file() == original_bytes);
    assert_matches!(
        Store::open_sqlite_without_upgrade(directory.path()).map(drop),
        Err(StoreError::UpgradeRequired(1))
    );

    let (copied_store, upgraded_store) =
        (Store::open_postgres(&url).await, Store::open_sqlite(directory.path()));
    for store in [copied_store.unwrap(), upgraded_store.unwrap()] {
        assert_eq!(store.metadata().list_metadata_by_prefix("marker").await.unwrap()[""], "kept");
    }
    Store::open_sqlite_without_upgrade(directory.path()).unwrap();
}

/// Order key 0 is a chat sink's in format 1. With key 9, 5 was delivered after 4 died.
const FORMAT_1_DELIVERIES_SQL: &str = "
    INSERT INTO queue (id, event_id, sink_id, lane, order_key, position, flags, attempts,
        generation, folded_into, due_at, spent_attempts, spent_ms)
    VALUES (1, 1, 1, 1, 0, 1, 0, 1, 0, 1, 70, 0, 0), (2, 2, 1, 1, 0, 2, 0, 0, 0, 1, NULL, 0, 0),
        (3, 3, 1, 1, 0, 3, 0, 0, 0, NULL, NULL, 0, 0), (8, 8, 1, 1, 9, 8, 0, 0, 0, NULL, NULL, 0, 0);
    INSERT INTO settled (id, event_id, sink_id, lane, order_key, position, flags, attempts,
        generation, status, settled_at)
    VALUES (4, 4, 1, 1, 9, 4, 0, 1, 0, 2, 0), (5, 5, 1, 1, 9, 5, 0, 1, 0, 1, 0),
        (6, 6, 1, 1, 9, 6, 0, 1, 0, 2, 0), (7, 7, 1, 1, 0, 0, 0, 1, 0, 2, 0),
        (9, 9, 2, 2, 9, 4, 0, 1, 0, 2, 0)";

#[tokio::test]
async fn upgrade_unorders_chat_messages_and_marks_superseded_deliveries() {
    let query = "
        SELECT id, order_key, due_at, flags FROM queue
        UNION ALL SELECT id, order_key, NULL, flags FROM settled ORDER BY id";
    let expected: [(i64, Option<i64>, Option<i64>, i64); 9] = [
        (1, None, Some(70), 0),
        (2, None, None, 0),
        (3, None, Some(0), 0),
        (4, Some(9), None, 8192),
        (5, Some(9), None, 0),
        (6, Some(9), None, 0),
        (7, None, None, 0),
        (8, Some(9), None, 0),
        (9, Some(9), None, 0),
    ];

    let directory = create_format_1_sqlite();
    let connection = rusqlite::Connection::open(directory.path().join("hookrelay.db")).unwrap();
    connection.execute_batch(FORMAT_1_DELIVERIES_SQL).unwrap();
    drop(Store::open_sqlite(directory.path()).unwrap());
    let mut statement = connection.prepare(query).unwrap();
    let rows = statement.query_map([], |row| row.try_into()).unwrap();
    assert_eq!(rows.collect::<Result<Vec<(_, _, _, _)>, _>>().unwrap(), expected);

    let (url, client) = create_format_1_postgres().await;
    client.batch_execute(FORMAT_1_DELIVERIES_SQL).await.unwrap();
    Store::open_postgres(&url).await.unwrap();
    let rows = client.query(query, &[]).await.unwrap();
    let rows = rows.iter().map(|row| (row.get(0), row.get(1), row.get(2), row.get(3)));
    assert_eq!(rows.collect::<Vec<_>>(), expected);
}
