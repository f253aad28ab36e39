use hookrelay_model::{Reason, SinkId, SourceId, Status, Time};
use hookrelay_store::{DeliveryTransition, HistoryFilter, PageRequest, RoutingDecision};

use crate::support::*;

test_all_backends!(filters_and_pagination_agree_across_list_queries);

type FilterSetter = fn(&mut HistoryFilter);

/// Pairs of a filter setter and the expected event numbers (the argument of `build_test_event`).
/// Each event has one delivery.
const EVENT_FILTER_CASES: [(FilterSetter, &[i64]); 10] = [
    (|_| {}, &[1, 2, 3, 4, 5, 6, 7, 8]),
    (|filter| filter.row_ids = Some([2, 7, 9].map(to_row_id).into()), &[2, 7]),
    (|filter| filter.row_ids = Some(Vec::new()), &[]),
    (|filter| filter.source_id = Some(SourceId(2)), &[3, 4]),
    (|filter| filter.wildcard_name = Some("x".into()), &[4]),
    (|filter| filter.tag = Some("a".into()), &[5, 6, 8]),
    (|filter| filter.tag = Some("A".into()), &[]),
    (|filter| filter.since = Some(Time(NOW.0 + 6)), &[6, 7, 8]),
    (|filter| filter.until = Some(Time(NOW.0 + 3)), &[1, 2]),
    (
        |filter| (filter.since, filter.until) = (Some(Time(0)), Some(Time::NEVER)),
        &[1, 2, 3, 4, 5, 6, 7, 8],
    ),
];
const DELIVERY_FILTER_CASES: [(FilterSetter, &[i64]); 7] = [
    (|_| {}, &[1, 2, 3, 4, 5, 6, 7, 8]),
    (|filter| filter.status = Some(Status::Pending), &[2, 7, 8]),
    (|filter| filter.status = Some(Status::Delivered), &[1, 5]),
    (|filter| filter.status = Some(Status::Dead), &[3, 6]),
    (|filter| filter.status = Some(Status::Filtered), &[4]),
    (|filter| filter.sink_id = Some(SinkId(2)), &[2, 3]),
    (|filter| filter.queue_id = Some(DEFAULT_QUEUE_ID), &[1, 4, 5, 6, 7, 8]),
];

/// Reads newest first in pages of two, and returns the event numbers oldest first.
async fn collect_event_numbers(list_page: impl AsyncFn(PageRequest) -> Vec<i64>) -> Vec<i64> {
    let mut row_ids = Vec::new();
    loop {
        let page_row_ids =
            list_page(PageRequest { before_row_id: row_ids.last().copied(), limit: 2 }).await;
        assert!(page_row_ids.len() <= 2);
        row_ids.extend(&page_row_ids);
        if page_row_ids.len() < 2 {
            return row_ids.into_iter().rev().map(to_event_number).collect();
        }
    }
}

async fn filters_and_pagination_agree_across_list_queries(store: TestStore) {
    let filtered_decision = RoutingDecision::Filtered(Reason::SourceFilter, None);
    let events = [
        build_test_event(1),
        build_test_event(2).with_queue(OTHER_QUEUE_ID),
        build_test_event(3).with_queue(OTHER_QUEUE_ID).with_source(2).with_wildcard_name("y"),
        build_test_event(4).with_source(2).with_wildcard_name("x").with_decision(filtered_decision),
    ];
    store.commit_events(events).await;
    store
        .commit_events(
            (5..)
                .zip(["a", "a", "b", "a"])
                .map(|(number, tag)| build_test_event(number).with_ingest_tag(tag)),
        )
        .await;
    let dead_transition = DeliveryTransition::Dead(Reason::Rejected);
    for (number, transition) in [
        (1, DeliveryTransition::Delivered),
        (3, dead_transition),
        (5, DeliveryTransition::Delivered),
        (6, dead_transition),
    ] {
        store.finish_attempt(number, transition).await;
    }

    for (set_filter, expected_event_numbers) in EVENT_FILTER_CASES {
        let mut filter = HistoryFilter::default();
        set_filter(&mut filter);
        let list_event_row_ids = async |page_request| {
            store
                .history()
                .list_events(&filter, page_request)
                .await
                .unwrap()
                .iter()
                .map(|event| event.id.row_id)
                .collect()
        };
        assert_eq!(
            collect_event_numbers(list_event_row_ids).await,
            expected_event_numbers,
            "{filter:?}"
        );

        for (set_filter, expected_delivery_numbers) in DELIVERY_FILTER_CASES {
            let mut filter = filter.clone();
            set_filter(&mut filter);
            let expected: Vec<_> = expected_event_numbers
                .iter()
                .copied()
                .filter(|number| expected_delivery_numbers.contains(number))
                .collect();
            let list_delivery_row_ids = async |page_request| {
                store
                    .history()
                    .list_deliveries(&filter, page_request)
                    .await
                    .unwrap()
                    .iter()
                    .map(|delivery| delivery.id.row_id)
                    .collect()
            };
            assert_eq!(collect_event_numbers(list_delivery_row_ids).await, expected, "{filter:?}");
            assert_eq!(
                store.history().count_deliveries(&filter).await.unwrap(),
                expected.len(),
                "{filter:?}"
            );

            let delivery_refs = store
                .history()
                .list_delivery_refs(&filter, to_row_id(2)..=to_row_id(7), 3)
                .await
                .unwrap();
            let expected_in_range =
                expected.into_iter().filter(|number| (2..=7).contains(number)).take(3);
            assert!(
                delivery_refs
                    .iter()
                    .map(|delivery_ref| to_event_number(delivery_ref.0))
                    .eq(expected_in_range),
                "{filter:?} returned {delivery_refs:?}"
            );
        }
    }
}
