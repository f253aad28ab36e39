//! A skewed history in which the matching rows are older than many non-matching rows.

use std::time::Instant;

use hookrelay_model::{Reason, SinkId, SourceId, Status, Time};
use hookrelay_store::{HistoryFilter, PageRequest, SearchCriteria};

use crate::support::*;

test_all_backends!(old_rows_are_found_in_one_step, search_resumes_from_cursor);

/// Events with lower numbers are the rare ones: source 2, sink 2, tag `rare`.
const OLD_EVENT_COUNT: i64 = 40;
/// Four groups of this many events follow: acknowledged, dead for sink 3, pending, delivered.
pub const EVENTS_PER_GROUP: i64 = 20_000;

pub async fn populate_store(store: &TestStore, events_per_group: i64) {
    let rows_cte = format!(
        "WITH RECURSIVE numbers (n) AS (
             SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {OLD_EVENT_COUNT} + 4 * {events_per_group}
         ), made AS (
             SELECT n, {} + n * {} AS id, n < {OLD_EVENT_COUNT} AS is_old,
                 CASE WHEN n < {OLD_EVENT_COUNT} THEN 2 WHEN (n - {OLD_EVENT_COUNT}) / {events_per_group} = 1 THEN 3 ELSE 1 END AS sink,
                 CASE WHEN n < {OLD_EVENT_COUNT} THEN n % 4 WHEN n < {OLD_EVENT_COUNT} + 2 * {events_per_group} THEN 2
                     WHEN n < {OLD_EVENT_COUNT} + 3 * {events_per_group} THEN 0 ELSE 1 END AS status
             FROM numbers)",
        to_row_id(0),
        to_row_id(1) - to_row_id(0),
    );
    let shared_columns = "id, event_id, sink_id, lane, flags, attempts, generation";
    let sql = format!(
        "{rows_cte} INSERT INTO events (id, nonce, source_id, received_at, size, delivery_count,
             caught_as, provider, type, title, severity, tag)
         SELECT id, n + 7, CASE WHEN is_old THEN 2 ELSE 1 END, {now} + n, 0, 1,
             CASE WHEN n % 997 = 0 THEN 'seldom' END, 'generic', '', '', 'info',
             CASE WHEN is_old THEN 'rare' ELSE 'common' END FROM made;
         {rows_cte} INSERT INTO queue ({shared_columns}, due_at, spent_attempts, spent_ms)
         SELECT id, id, sink, sink, 0, 0, 0, 0, 0, 0 FROM made WHERE status = 0;
         {rows_cte} INSERT INTO settled ({shared_columns}, status, settled_at, reason)
         SELECT id, id, sink, sink, CASE WHEN status = 2 AND sink = 1 THEN 8 ELSE 0 END, 1, 0,
             status, {now} + n,
             CASE status WHEN 2 THEN 'rejected' WHEN 3 THEN 'route-filter' END
         FROM made WHERE status > 0",
        now = NOW.0
    );
    store.execute_sql(&sql).await;
}

type FilterSetter = fn(&mut HistoryFilter);

/// Pairs of a filter setter and the event number of its newest match, as `(group_count, offset)`:
/// `group_count * events_per_group + offset`.
const CASES: [(FilterSetter, Option<(i64, i64)>); 17] = [
    (|_| {}, Some((4, OLD_EVENT_COUNT - 1))),
    (|filter| filter.sink_id = Some(SinkId(2)), Some((0, 39))),
    (|filter| filter.sink_id = Some(SinkId(3)), Some((2, OLD_EVENT_COUNT - 1))),
    (|filter| filter.sink_id = Some(SinkId(9)), None),
    (|filter| filter.allowed_sink_ids = Some(vec![2, 9]), Some((0, 39))),
    (|filter| filter.source_id = Some(SourceId(2)), Some((0, 39))),
    (|filter| filter.allowed_source_ids = Some(vec![2, 9]), Some((0, 39))),
    (|filter| filter.tag = Some("rare".into()), Some((0, 39))),
    (|filter| filter.until = Some(Time(NOW.0 + 10)), Some((0, 9))),
    (|filter| filter.status = Some(Status::Filtered), Some((0, 39))),
    (|filter| filter.status = Some(Status::Dead), Some((2, OLD_EVENT_COUNT - 1))),
    (
        |filter| (filter.status, filter.sink_id) = (Some(Status::Dead), Some(SinkId(2))),
        Some((0, 38)),
    ),
    (
        |filter| (filter.status, filter.sink_id) = (Some(Status::Pending), Some(SinkId(2))),
        Some((0, 36)),
    ),
    (
        |filter| (filter.status, filter.source_id) = (Some(Status::Delivered), Some(SourceId(2))),
        Some((0, 37)),
    ),
    (
        |filter| (filter.reason, filter.tag) = (Some(Reason::Rejected), Some("rare".into())),
        Some((0, 38)),
    ),
    (|filter| (filter.needs_attention, filter.sink_id) = (true, Some(SinkId(2))), Some((0, 38))),
    (|filter| (filter.needs_attention, filter.sink_id) = (true, Some(SinkId(1))), None),
];

/// Runs every case as an event page and a delivery page, with a deadline that has already passed.
pub async fn assert_old_rows_are_found(store: &TestStore, events_per_group: i64) {
    let (page_request, expired_deadline) =
        (PageRequest { before_row_id: None, limit: 5 }, Instant::now());
    for (set_filter, newest_match) in CASES {
        let mut filter = HistoryFilter::default();
        set_filter(&mut filter);
        let newest_row_id = newest_match
            .map(|(group_count, offset)| to_row_id(group_count * events_per_group + offset));
        let events = store
            .history()
            .search_events(&filter, &SearchCriteria::default(), page_request, expired_deadline)
            .await
            .unwrap();
        assert_eq!(events.items.first().map(|item| item.id.row_id), newest_row_id, "{filter:?}");
        let deliveries = store
            .history()
            .scan_deliveries(&filter, page_request, Some(expired_deadline))
            .await
            .unwrap();
        assert_eq!(
            deliveries.items.first().map(|item| item.id.row_id),
            newest_row_id,
            "{filter:?}"
        );
        assert_eq!(
            [events.next_cursor.is_some(), deliveries.next_cursor.is_some()],
            [newest_row_id.is_some(); 2]
        );
    }
    assert!(!store.dead_letters().has_unacknowledged_dead_letters(SinkId(1)).await.unwrap());
    assert_eq!(store.pending().get_last_catch_up_time(SinkId(2)).await.unwrap(), None);
    let filter = HistoryFilter {
        sink_id: Some(SinkId(2)),
        needs_attention: true,
        ..HistoryFilter::default()
    };
    for (until, expected_count) in
        [(None, 10), (Some(Time(NOW.0 + 7)), 2), (Some(Time(NOW.0 + 6)), 1)]
    {
        assert_eq!(
            store
                .history()
                .count_deliveries(&HistoryFilter { until, ..filter.clone() })
                .await
                .unwrap(),
            expected_count
        );
    }
    let filter = HistoryFilter {
        sink_id: Some(SinkId(3)),
        status: Some(Status::Dead),
        ..HistoryFilter::default()
    };
    assert_eq!(
        store.history().list_delivery_refs(&filter, 0..=i64::MAX, 1).await.unwrap()[0].0,
        to_row_id(OLD_EVENT_COUNT + events_per_group)
    );
}

async fn old_rows_are_found_in_one_step(store: TestStore) {
    populate_store(&store, 5000).await;
    assert_old_rows_are_found(&store, 5000).await;
    let groups = store.dead_letters().list_dead_letter_groups().await.unwrap();
    let groups =
        groups.iter().map(|group| (group.count, group.first_died_at.0, group.last_died_at.0));
    let expected = [(5000, 5040, 10_039), (10, 2, 38)];
    assert!(groups.eq(expected.map(|(count, first, last)| (count, NOW.0 + first, NOW.0 + last))));
}

async fn search_resumes_from_cursor(store: TestStore) {
    populate_store(&store, 2500).await;
    let filter = HistoryFilter { wildcard_name: Some("seldom".into()), ..HistoryFilter::default() };
    let text_criteria = SearchCriteria { text: Some("ELDO".into()), ..SearchCriteria::default() };
    let (default_filter, default_criteria, expired_deadline) =
        (HistoryFilter::default(), SearchCriteria::default(), Instant::now());
    for (filter, criteria) in [
        (&filter, Some(&default_criteria)),
        (&default_filter, Some(&text_criteria)),
        (&filter, None),
    ] {
        let (mut event_numbers, mut before_row_id, mut page_count) = (Vec::new(), None, 0);
        while page_count == 0 || before_row_id.is_some() {
            let page_request = PageRequest { before_row_id, limit: 50 };
            if let Some(criteria) = criteria {
                let events = store
                    .history()
                    .search_events(filter, criteria, page_request, expired_deadline)
                    .await
                    .unwrap();
                event_numbers
                    .extend(events.items.iter().map(|item| to_event_number(item.id.row_id)));
                before_row_id = events.next_cursor;
            } else {
                let deliveries = store
                    .history()
                    .scan_deliveries(filter, page_request, Some(expired_deadline))
                    .await
                    .unwrap();
                event_numbers
                    .extend(deliveries.items.iter().map(|item| to_event_number(item.id.row_id)));
                before_row_id = deliveries.next_cursor;
            }
            page_count += 1;
        }
        assert_eq!(
            event_numbers,
            (0..=10).rev().map(|multiple| multiple * 997).collect::<Vec<_>>()
        );
        assert!(
            page_count >= 3,
            "the search took only {page_count} pages, so one scan was unbounded"
        );
    }
}
