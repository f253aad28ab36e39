//! Checks that queries read few rows on PostgreSQL, whose planner statistics lag far behind a
//! growing queue.

use hookrelay_model::{Reason, SinkId, SourceId, Status, Time};
use hookrelay_store::{
    DeliveryTransition, DigestScope, HistoryFilter, PageRequest, RoutingDecision,
};

use crate::{skewed_history, support::*};

const BACKLOG_SIZE: i64 = 12_000;

/// Inserts a few old deliveries of every kind, followed by a large backlog and history.
async fn populate_store(store: &TestStore) {
    let build_rare_event =
        |number| build_test_event(number).with_ingest_tag("rare").with_queue(OTHER_QUEUE_ID);
    store.commit_events((100..110).map(build_rare_event)).await;
    store.finish_attempt(100, DeliveryTransition::Dead(Reason::Rejected)).await;
    store
        .commit_events(
            (110..120).map(|number| {
                build_test_event(number).with_decision(RoutingDecision::DigestAt(NOW))
            }),
        )
        .await;
    for first_number in (200..200 + BACKLOG_SIZE).step_by(1000) {
        let events = (first_number..first_number + 1000).map(|number| match number % 4 {
            0 => build_test_event(number).with_order_key(9),
            1 => build_test_event(number)
                .with_decision(RoutingDecision::Filtered(Reason::RouteFilter, None)),
            _ => build_test_event(number).with_ingest_tag("common").with_source(1),
        });
        let add_dedupe_key =
            |event: TestEvent| event.clone().with_dedupe_key(&event.record.id.to_string());
        store.commit_events(events.map(add_dedupe_key)).await;
    }
}

/// Runs every query of the delivery engine and the list pages. Each should read only a few rows.
async fn run_queue_and_list_queries(store: &TestStore) {
    let next_number = 200 + BACKLOG_SIZE;
    store
        .commit_events([
            build_test_event(next_number).with_order_key(9).with_dedupe_key("a"),
            build_test_event(next_number + 1).with_resource_content("b", "open"),
        ])
        .await;
    store
        .commit_events([
            build_test_event(next_number + 2).with_dedupe_key("a"),
            build_test_event(next_number + 3).with_resource_content("b", "open"),
        ])
        .await;
    store.find_dedupe_keys(vec![hash_dedupe_key("a")], NOW).await.unwrap();
    store.run_maintenance(NOW).await.unwrap();
    for newest_first in [false, true] {
        store.pending().list_due_deliveries(DEFAULT_QUEUE_ID, NOW, 5, newest_first).await.unwrap();
    }
    store.pending().list_nonempty_queues(ALL_QUEUE_IDS, 100).await.unwrap();
    store.pending().list_sinks_with_pending_deliveries().await.unwrap();
    store.pending().count_ordered_backlog(DEFAULT_QUEUE_ID, 9, 5).await.unwrap();
    store.pending().count_unordered_backlog(DEFAULT_QUEUE_ID, to_row_id(206), 5).await.unwrap();
    store.due_times().expedite_retries(DEFAULT_QUEUE_ID, true, NOW).await.unwrap();
    for (leader_number, scope) in [
        (110, DigestScope::Window),
        (200, DigestScope::CatchUp(5)),
        (206, DigestScope::Unordered(5)),
    ] {
        store
            .transitions()
            .create_digest(DEFAULT_QUEUE_ID, to_row_id(leader_number), scope)
            .await
            .unwrap();
        store.pending().list_digest_members(to_row_id(leader_number), 5).await.unwrap();
        store.finish_attempt(leader_number, build_retry_transition(NOW)).await;
        store.finish_attempt(leader_number, DeliveryTransition::Dead(Reason::Rejected)).await;
    }
    store
        .transitions()
        .requeue_deliveries(&to_delivery_refs(&[110, 200]), Status::Dead, false, &build_receipt(1))
        .await
        .unwrap();
    store
        .transitions()
        .abandon_deliveries(&to_delivery_refs(&[110, 200]), Reason::Cancelled, NOW, None)
        .await
        .unwrap();
    store
        .transitions()
        .replace_ingest_secret(&to_delivery_refs(&[202]), |_| Some(b"new".into()))
        .await
        .unwrap();
    store.history().get_payloads(&[to_row_id(200), to_row_id(300)]).await.unwrap();
    store.history().list_attempts([to_row_id(200), to_row_id(300)]).await.unwrap();
    store.history().get_max_row_id().await.unwrap();

    let default_filter = HistoryFilter::default;
    let filters = [
        default_filter(),
        HistoryFilter { tag: Some("rare".into()), ..default_filter() },
        HistoryFilter {
            tag: Some("common".into()),
            status: Some(Status::Pending),
            ..default_filter()
        },
        HistoryFilter { since: Some(Time(NOW.0 + next_number - 3)), ..default_filter() },
        HistoryFilter { status: Some(Status::Pending), ..default_filter() },
        HistoryFilter { status: Some(Status::Dead), ..default_filter() },
        HistoryFilter { status: Some(Status::Dead), sink_id: Some(SinkId(1)), ..default_filter() },
        HistoryFilter { status: Some(Status::Filtered), ..default_filter() },
    ];
    for filter in filters {
        for before_row_id in [None, Some(to_row_id(next_number / 2))] {
            store
                .history()
                .list_events(&filter, PageRequest { before_row_id, limit: 5 })
                .await
                .unwrap();
            store
                .history()
                .list_deliveries(&filter, PageRequest { before_row_id, limit: 5 })
                .await
                .unwrap();
        }
        store.history().list_delivery_refs(&filter, 0..=i64::MAX, 5).await.unwrap();
    }
    let filter = HistoryFilter { source_id: Some(SourceId::INGEST), ..default_filter() };
    store
        .history()
        .list_events(&filter, PageRequest { before_row_id: None, limit: 5 })
        .await
        .unwrap();
}

/// Returns the total rows read from tables and indexes. Terminates the connections, because they
/// flush their statistics on close.
async fn count_rows_read(store: TestStore) -> (TestStore, i64) {
    let client = connect_to_postgres(store.postgres_url.as_ref().unwrap()).await;
    let terminate_sql = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity
                 WHERE datname = current_database() AND application_name = 'hookrelay'";
    client.batch_execute(terminate_sql).await.unwrap();
    let sum_query = "SELECT ((SELECT sum(seq_tup_read) FROM pg_stat_user_tables)
                   + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes))::BIGINT";
    let row_count = client.query_one(sum_query, &[]).await.unwrap().get(0);
    (store.reopen().await, row_count)
}

/// Returns a PostgreSQL store with three settled deliveries and autovacuum disabled.
async fn create_nearly_empty_store() -> TestStore {
    let store = TestStore::create_postgres().await;
    for table in ["events", "payloads", "queue", "settled", "dedupe_keys"] {
        store.execute_sql(&format!("ALTER TABLE {table} SET (autovacuum_enabled = false)")).await;
    }
    store.commit_events((1..4).map(|number| build_test_event(number).with_order_key(9))).await;
    for number in 1..4 {
        store.finish_attempt(number, DeliveryTransition::Delivered).await;
    }
    store
}

/// `sql_before` runs before the tables are populated, and `sql_after` afterwards.
async fn count_rows_read_by_queue_queries(sql_before: &str, sql_after: &str) -> i64 {
    let store = create_nearly_empty_store().await;
    store.execute_sql(sql_before).await;
    populate_store(&store).await;
    store.execute_sql(sql_after).await;
    let (store, initial_count) = count_rows_read(store).await;
    run_queue_and_list_queries(&store).await;
    count_rows_read(store).await.1 - initial_count
}

/// The count includes dead index entries, which PostgreSQL reads repeatedly while another test has
/// a transaction open. That only adds rows, so the lowest of up to three counts is used.
async fn assert_queue_queries_are_bounded(sql_before: &str, sql_after: &str) {
    let mut row_counts = Vec::new();
    for _ in 0..3 {
        let row_count = count_rows_read_by_queue_queries(sql_before, sql_after).await;
        if (1..BACKLOG_SIZE / 4).contains(&row_count) {
            return;
        }
        row_counts.push(row_count);
    }
    panic!("{row_counts:?} rows were read");
}

#[tokio::test]
async fn queue_queries_are_bounded_with_empty_table_statistics() {
    assert_queue_queries_are_bounded("VACUUM ANALYZE", "").await;
}

#[tokio::test]
async fn queue_queries_are_bounded_with_fresh_statistics() {
    assert_queue_queries_are_bounded("", "ANALYZE").await;
}

async fn assert_page_queries_are_bounded(sql_before: &str, sql_after: &str) {
    let store = create_nearly_empty_store().await;
    store.execute_sql(sql_before).await;
    store.execute_sql("DELETE FROM events; DELETE FROM settled").await;
    skewed_history::populate_store(&store, skewed_history::EVENTS_PER_GROUP).await;
    store.execute_sql(sql_after).await;
    let (store, initial_count) = count_rows_read(store).await;
    skewed_history::assert_old_rows_are_found(&store, skewed_history::EVENTS_PER_GROUP).await;
    let row_count = count_rows_read(store).await.1 - initial_count;
    assert!(
        (1..skewed_history::EVENTS_PER_GROUP).contains(&row_count),
        "{row_count} rows were read"
    );
}

#[tokio::test]
async fn page_queries_are_bounded_without_statistics() {
    assert_page_queries_are_bounded("", "").await;
}

#[tokio::test]
async fn page_queries_are_bounded_with_stale_statistics() {
    assert_page_queries_are_bounded("VACUUM ANALYZE", "").await;
}

#[tokio::test]
async fn page_queries_are_bounded_with_fresh_statistics() {
    assert_page_queries_are_bounded("", "ANALYZE").await;
}
