use hookrelay_model::{Reason, SinkId, SourceId, Status, Time};
use hookrelay_store::{DeliveryTransition, DigestScope, HistoryFilter, Revision, RoutingDecision};

use crate::support::*;

test_all_backends!(
    paused_source_does_not_block_others_and_resumes_in_order,
    held_deliveries_can_be_cancelled_replayed_and_settled,
    digest_members_ungrouped_during_pause_are_held,
    multi_batch_backlog_is_held_and_released,
    removed_source_stays_paused_while_deliveries_are_held,
);

const SHOP_SOURCE_ID: SourceId = SourceId(1);

async fn paused_source_does_not_block_others_and_resumes_in_order(store: TestStore) {
    store
        .commit_events([
            build_test_event(1).with_order_key(9),
            build_test_event(2).with_order_key(9).with_source(2),
            build_test_event(3),
        ])
        .await;
    assert_eq!(
        store
            .pauses()
            .pause_source(SHOP_SOURCE_ID, &[DEFAULT_QUEUE_ID], &build_receipt(1))
            .await
            .unwrap(),
        [DEFAULT_QUEUE_ID]
    );
    let later_events = [
        build_test_event(4).with_order_key(9),
        build_test_event(5),
        build_test_event(6).with_order_key(8),
        build_test_event(7).with_order_key(8).with_source(2),
        build_test_event(8).with_decision(RoutingDecision::DigestAt(NOW)),
    ];
    assert_eq!(
        store
            .commit_events(later_events)
            .await
            .blocked_row_ids
            .iter()
            .filter(|row_id| **row_id == to_row_id(5))
            .count(),
        1
    );
    assert_eq!(store.list_due_event_numbers().await, [2, 7]);
    store.finish_attempt(2, DeliveryTransition::Delivered).await;
    store.finish_attempt(7, DeliveryTransition::Delivered).await;
    assert!(store.pending().list_nonempty_queues(ALL_QUEUE_IDS, 10).await.unwrap().is_empty());
    assert!(store.queue_stats().get_wait_start_times(Time::NEVER).await.unwrap().is_empty());
    assert!(
        store
            .pending()
            .load_due_deliveries(&[to_row_id(3), to_row_id(5)], Time::NEVER)
            .await
            .unwrap()
            .is_empty()
    );

    let filter = HistoryFilter {
        sink_id: Some(SinkId(1)),
        status: Some(Status::Pending),
        ..HistoryFilter::default()
    };
    let held_deliveries = store.history().list_deliveries(&filter, FULL_PAGE).await.unwrap();
    assert_eq!(
        held_deliveries
            .iter()
            .map(|delivery| to_event_number(delivery.id.row_id))
            .collect::<Vec<_>>(),
        [8, 6, 5, 4, 3, 1]
    );
    assert!(
        held_deliveries
            .iter()
            .all(|delivery| delivery.queue_id == DEFAULT_QUEUE_ID && delivery.due_at.is_none())
    );

    store.commit_events([build_test_event(9).with_order_key(9).with_source(2)]).await;
    assert_eq!(
        store.pauses().resume_source(SHOP_SOURCE_ID, &build_receipt(2)).await.unwrap(),
        [DEFAULT_QUEUE_ID]
    );
    assert!(store.pauses().list_paused_sources().await.unwrap().is_empty());
    store.commit_events([build_test_event(10).with_order_key(9)]).await;
    for head_number in [1, 4, 9, 10] {
        let mut expected = vec![head_number, 3, 5, 6];
        expected.sort_unstable();
        assert_eq!(store.list_due_event_numbers().await, [expected, vec![8]].concat());
        store.finish_attempt(head_number, DeliveryTransition::Delivered).await;
    }
    assert_eq!(store.get_verified_totals().await, [4, 6, 0, 0]);
}

async fn held_deliveries_can_be_cancelled_replayed_and_settled(store: TestStore) {
    store
        .commit_events([
            build_test_event(1).with_order_key(9),
            build_test_event(2).with_order_key(9),
            build_test_event(3),
        ])
        .await;
    let in_flight_outcome =
        store.build_outcome(1, DeliveryTransition::Dead(Reason::Rejected)).await;
    store
        .pauses()
        .pause_source(SHOP_SOURCE_ID, &[DEFAULT_QUEUE_ID], &build_receipt(1))
        .await
        .unwrap();
    store.commit_outcome(in_flight_outcome).await;
    store
        .transitions()
        .abandon_deliveries(&to_delivery_refs(&[3]), Reason::Cancelled, NOW, None)
        .await
        .unwrap();
    assert_eq!(
        store
            .transitions()
            .requeue_deliveries(&to_delivery_refs(&[3]), Status::Dead, false, &build_receipt(2))
            .await
            .unwrap(),
        1
    );
    assert_eq!(store.list_due_event_numbers().await, NO_EVENTS);

    store.pauses().resume_source(SHOP_SOURCE_ID, &build_receipt(3)).await.unwrap();
    assert_eq!(store.list_due_event_numbers().await, [2, 3]);
    store
        .transitions()
        .requeue_deliveries(&to_delivery_refs(&[1]), Status::Dead, false, &build_receipt(4))
        .await
        .unwrap();
    assert_eq!(store.list_due_event_numbers().await, [1, 3]);
    assert!(
        store.pauses().resume_source(SHOP_SOURCE_ID, &build_receipt(5)).await.unwrap().is_empty()
    );
}

async fn digest_members_ungrouped_during_pause_are_held(store: TestStore) {
    let ordered_events = [
        build_test_event(4).with_order_key(9),
        build_test_event(5).with_order_key(9),
        build_test_event(6).with_order_key(9).with_source(2),
    ];
    store
        .commit_events(
            [build_test_event(1), build_test_event(2), build_test_event(3).with_source(2)]
                .into_iter()
                .chain(ordered_events),
        )
        .await;
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(1), DigestScope::Unordered(3))
        .await
        .unwrap();
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(4), DigestScope::CatchUp(3))
        .await
        .unwrap();
    store
        .pauses()
        .pause_source(SHOP_SOURCE_ID, &[DEFAULT_QUEUE_ID], &build_receipt(1))
        .await
        .unwrap();
    assert_eq!(store.list_due_event_numbers().await, [1, 4]);

    store
        .transitions()
        .abandon_deliveries(&to_delivery_refs(&[1, 4]), Reason::Cancelled, NOW, None)
        .await
        .unwrap();
    assert_eq!(store.list_due_event_numbers().await, [3, 6]);
    store.pauses().resume_source(SHOP_SOURCE_ID, &build_receipt(2)).await.unwrap();
    assert_eq!(store.list_due_event_numbers().await, [2, 3, 5]);
}

async fn multi_batch_backlog_is_held_and_released(store: TestStore) {
    let build_ordered_event = |number| {
        build_test_event(number)
            .with_order_key(9)
            .with_queue([DEFAULT_QUEUE_ID, OTHER_QUEUE_ID][number as usize % 2])
    };
    store.commit_events((0..2200).map(build_ordered_event)).await;
    store.pauses().pause_source(SHOP_SOURCE_ID, &[], &build_receipt(1)).await.unwrap();
    assert!(store.pending().list_nonempty_queues(ALL_QUEUE_IDS, 10).await.unwrap().is_empty());
    assert_eq!(
        store.pauses().resume_source(SHOP_SOURCE_ID, &build_receipt(2)).await.unwrap(),
        [DEFAULT_QUEUE_ID, OTHER_QUEUE_ID]
    );
    assert_eq!(store.list_due_event_numbers().await, [0]);
    for queue_id in [DEFAULT_QUEUE_ID, OTHER_QUEUE_ID] {
        assert_eq!(store.pending().count_ordered_backlog(queue_id, 9, 5000).await.unwrap(), 1100);
    }
}

async fn removed_source_stays_paused_while_deliveries_are_held(store: TestStore) {
    for source_id in [SHOP_SOURCE_ID, SourceId(2)] {
        store
            .pauses()
            .pause_source(source_id, &[DEFAULT_QUEUE_ID], &build_receipt(source_id.0))
            .await
            .unwrap();
    }
    store.commit_events([build_test_event(1)]).await;
    let removal = Revision { number: 1, removed_source_ids: vec![1, 2], ..Revision::default() };
    store.records().commit_revision(&removal, &build_receipt(3), 2).await.unwrap();
    assert_eq!(store.pauses().list_paused_sources().await.unwrap(), [SHOP_SOURCE_ID].into());

    store.pauses().resume_source(SHOP_SOURCE_ID, &build_receipt(4)).await.unwrap();
    assert_eq!(store.list_due_event_numbers().await, [1]);
}
