use std::time::Duration;

use hookrelay_model::{DestinationKind, QueueId, Reason, SinkId, Status, Time, policy::RetryUsage};
use hookrelay_store::{
    DeliveryFlags, DeliveryOutcome, DeliveryProgress, DeliveryTransition, DigestScope, DueDelivery,
    RoutingDecision,
};

use crate::support::*;

test_all_backends!(
    only_order_key_head_is_due_and_settling_promotes_next,
    delivery_order_follows_commit_order,
    outcome_unblocks_order_key_within_same_batch,
    due_list_separates_unattempted_and_scheduled,
    load_returns_due_deliveries_with_progress,
    nonempty_queues_are_paginated,
    digest_membership_is_fixed_once_created,
    overdue_digests_are_merged,
    catch_up_digest_stops_at_critical_event,
    overdue_windows_merge_up_to_now,
    unordered_catch_up_skips_ineligible_deliveries,
    unordered_catch_up_includes_a_leader_that_is_a_retry,
    expedited_retries_are_due_and_refund_their_delay,
    urgent_deliveries_are_listed_first,
    backward_clock_step_makes_only_affected_retries_due,
);

const LATER: Time = Time(NOW.0 + 60_000);

async fn only_order_key_head_is_due_and_settling_promotes_next(store: TestStore) {
    let first_commit = store
        .commit_events([
            build_test_event(1).with_order_key(9),
            build_test_event(2).with_order_key(9),
            build_test_event(3).with_order_key(-8),
        ])
        .await;
    assert_eq!(first_commit.blocked_row_ids, [to_row_id(2)]);
    let filtered_event = build_test_event(4)
        .with_order_key(9)
        .with_decision(RoutingDecision::Filtered(Reason::RouteFilter, None));
    let other_queue_event = build_test_event(6).with_order_key(9).with_queue(OTHER_QUEUE_ID);
    assert_eq!(
        store
            .commit_events([
                filtered_event,
                build_test_event(5).with_order_key(9),
                other_queue_event
            ])
            .await
            .blocked_row_ids,
        [to_row_id(5)]
    );
    assert_eq!(store.list_due_event_numbers().await, [1, 3]);
    assert_eq!(store.pending().count_ordered_backlog(DEFAULT_QUEUE_ID, 9, 10).await.unwrap(), 3);
    assert_eq!(store.pending().count_ordered_backlog(DEFAULT_QUEUE_ID, 9, 2).await.unwrap(), 2);

    assert_eq!(
        store.finish_attempt(1, build_retry_transition(LATER)).await.unblocked_queue_ids,
        []
    );
    assert_eq!(store.list_due_event_numbers().await, [3]);
    assert_eq!(
        store.finish_attempt(1, DeliveryTransition::Delivered).await.unblocked_queue_ids,
        [DEFAULT_QUEUE_ID]
    );
    assert_eq!(store.list_due_event_numbers().await, [2, 3]);
    assert_eq!(
        store
            .finish_attempt(2, DeliveryTransition::Dead(Reason::Rejected))
            .await
            .unblocked_queue_ids,
        [DEFAULT_QUEUE_ID]
    );
    assert_eq!(
        store.finish_attempt(5, DeliveryTransition::Delivered).await.unblocked_queue_ids,
        []
    );
    assert_eq!(store.get_verified_totals().await, [2, 2, 1, 1]);
}

async fn delivery_order_follows_commit_order(store: TestStore) {
    for batch in [vec![5], vec![2, 3], vec![1], vec![9]] {
        store
            .commit_events(
                batch.into_iter().map(|number| build_test_event(number).with_order_key(9)),
            )
            .await;
    }
    for number in [5, 2, 3, 1, 9] {
        assert_eq!(store.list_due_event_numbers().await, [number]);
        store.finish_attempt(number, DeliveryTransition::Delivered).await;
    }
}

async fn outcome_unblocks_order_key_within_same_batch(store: TestStore) {
    store.commit_events([build_test_event(1).with_order_key(9)]).await;
    let outcome = store.build_outcome(1, DeliveryTransition::Delivered).await;
    let commit_result = store
        .write_batch(
            [build_test_event(2).with_order_key(9), build_test_event(3).with_order_key(9)],
            [outcome],
        )
        .await;
    assert_eq!(commit_result.unwrap().blocked_row_ids, [to_row_id(3)]);
    assert_eq!(store.list_due_event_numbers().await, [2]);
}

async fn due_list_separates_unattempted_and_scheduled(store: TestStore) {
    store
        .commit_events(
            (1..=8).map(build_test_event).chain([build_test_event(9).with_queue(OTHER_QUEUE_ID)]),
        )
        .await;
    for (number, due_at) in [(1, NOW), (2, Time(1)), (3, Time(7)), (4, Time::NEVER), (5, LATER)] {
        store.finish_attempt(number, build_retry_transition(due_at)).await;
    }
    assert_eq!(store.list_due_event_numbers().await, [6, 7, 8, 2, 3, 1]);
    let build_due_delivery = |number| DueDelivery {
        row_id: to_row_id(number),
        order_key: None,
        size_bytes: build_test_event(number).record.size_bytes,
    };
    let due_deliveries =
        store.pending().list_due_deliveries(DEFAULT_QUEUE_ID, NOW, 2, false).await.unwrap();
    assert_eq!(
        (due_deliveries.unattempted, due_deliveries.scheduled),
        ([6, 7].map(build_due_delivery).into(), [2, 3].map(build_due_delivery).into())
    );
    assert_eq!(due_deliveries.next_due_at, Some(LATER));
    assert_eq!(
        store
            .pending()
            .list_due_deliveries(DEFAULT_QUEUE_ID, NOW, 1, true)
            .await
            .unwrap()
            .unattempted,
        [build_due_delivery(8)]
    );
}

async fn load_returns_due_deliveries_with_progress(store: TestStore) {
    let flags =
        DeliveryFlags { is_critical: true, has_route_templates: true, ..DeliveryFlags::default() };
    let flagged_event = build_test_event(1)
        .with_order_key(9)
        .modify_with(|event| event.deliveries[0].flags = flags);
    store
        .commit_events([
            flagged_event,
            build_test_event(2).with_order_key(9),
            build_test_event(3),
            build_test_event(4),
            build_test_event(5),
        ])
        .await;
    store.finish_attempt(1, build_retry_transition(NOW)).await;
    store.finish_attempt(3, build_retry_transition(LATER)).await;
    store.finish_attempt(4, DeliveryTransition::Delivered).await;

    let loaded_deliveries =
        store.pending().load_due_deliveries(&[6, 5, 4, 3, 2, 1].map(to_row_id), NOW).await.unwrap();
    let [retried_delivery, unattempted_delivery] = &loaded_deliveries[..] else {
        panic!("expected 2 deliveries, found {}", loaded_deliveries.len())
    };
    let retry_usage = RetryUsage { attempt_count: 1, elapsed: Duration::from_secs(5) };
    let progress = DeliveryProgress {
        flags,
        attempt_count: 1,
        retry_usage,
        last_attempt_at: Some(NOW),
        ..Default::default()
    };
    assert_eq!(
        (retried_delivery.id, retried_delivery.order_key),
        (to_event_id(1).delivery_id(0), Some(9))
    );
    assert_eq!(
        (retried_delivery.progress, unattempted_delivery.progress),
        (progress, DeliveryProgress::default())
    );
    assert_eq!(unattempted_delivery.event, build_test_event(5).record);
    assert_eq!(
        unattempted_delivery.payload.as_ref().unwrap().decompress().unwrap(),
        build_test_event(5).payload
    );
    assert!(store.pending().load_due_deliveries(&[], NOW).await.unwrap().is_empty());
}

async fn nonempty_queues_are_paginated(store: TestStore) {
    let list_queues = async |queue_ids, limit| {
        store.pending().list_nonempty_queues(queue_ids, limit).await.unwrap()
    };
    assert_eq!(list_queues(ALL_QUEUE_IDS, 10).await, []);
    let url_queue_id = QueueId::from_url(&"https://example.com/".parse().unwrap());
    let queue_ids = [DEFAULT_QUEUE_ID, DEFAULT_QUEUE_ID, OTHER_QUEUE_ID, QueueId(7), url_queue_id];
    store
        .commit_events(
            (1..)
                .zip(queue_ids)
                .map(|(number, queue_id)| build_test_event(number).with_queue(queue_id)),
        )
        .await;
    store.finish_attempt(1, build_retry_transition(LATER)).await;
    store.finish_attempt(3, build_retry_transition(LATER)).await;

    let expected = [
        (DEFAULT_QUEUE_ID, Time(0)),
        (OTHER_QUEUE_ID, LATER),
        (QueueId(7), Time(0)),
        (url_queue_id, Time(0)),
    ];
    assert_eq!(list_queues(ALL_QUEUE_IDS, 10).await, expected);
    assert_eq!(list_queues(ALL_QUEUE_IDS, 2).await, expected[..2]);
    assert_eq!(list_queues(OTHER_QUEUE_ID..=QueueId(7), 10).await, expected[1..3]);
    assert_eq!(list_queues(QueueId(3)..=QueueId(6), 10).await, []);
    assert_eq!(list_queues(DestinationKind::Url.queue_ids(), 10).await, expected[3..]);
}

async fn list_member_numbers(
    store: &TestStore,
    leader_number: i64,
    limit: usize,
) -> (Vec<i64>, usize) {
    let (events, member_count) =
        store.pending().list_digest_members(to_row_id(leader_number), limit).await.unwrap();
    (events.iter().map(|event| to_event_number(event.id.row_id)).collect(), member_count)
}

async fn digest_membership_is_fixed_once_created(store: TestStore) {
    let build_digest_event = |number, window_end| {
        build_test_event(number).with_decision(RoutingDecision::DigestAt(window_end))
    };
    let window_events = [1, 2, 3].map(|number| build_digest_event(number, NOW));
    store
        .commit_events(
            window_events
                .into_iter()
                .chain([build_digest_event(4, NOW).with_source(2), build_digest_event(5, LATER)]),
        )
        .await;
    assert!(
        store.pending().load_due_deliveries(&[to_row_id(1)], NOW).await.unwrap()[0]
            .progress
            .is_awaiting_digest
    );
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(1), DigestScope::Window)
        .await
        .unwrap();
    assert_eq!(list_member_numbers(&store, 1, 2).await, (vec![1, 2], 3));

    store.commit_events([build_digest_event(6, NOW)]).await;
    for leader_number in [1, 2, 6] {
        store
            .transitions()
            .create_digest(DEFAULT_QUEUE_ID, to_row_id(leader_number), DigestScope::Window)
            .await
            .unwrap();
    }
    assert_eq!(
        list_member_numbers(&store, 1, 9).await,
        (vec![1, 2, 3], 3),
        "a retry must have the same members"
    );
    assert_eq!(list_member_numbers(&store, 6, 9).await, (vec![6], 1));
    assert_eq!(store.list_due_event_numbers().await, [1, 4, 6]);

    store.finish_attempt(1, build_retry_transition(NOW)).await;
    assert_eq!(store.get_verified_totals().await, [6, 0, 0, 0]);
    store.finish_attempt(1, DeliveryTransition::Delivered).await;
    assert_eq!(store.get_verified_totals().await, [3, 3, 0, 0]);
    assert_eq!(store.get_delivery(3).await.digest_leader_row_id, Some(to_row_id(1)));
}

async fn overdue_digests_are_merged(store: TestStore) {
    let get_window_end = |number: i64| Time(NOW.0 + number);
    let build_digest_event = |number| {
        build_test_event(number).with_decision(RoutingDecision::DigestAt(get_window_end(number)))
    };
    store.commit_events([1, 2, 3, 4].map(build_digest_event)).await;
    for (leader_number, stale_before, expected) in
        [(1, get_window_end(1), vec![1]), (2, get_window_end(3), vec![2, 3])]
    {
        store
            .transitions()
            .create_digest(
                DEFAULT_QUEUE_ID,
                to_row_id(leader_number),
                DigestScope::WindowOrOverdue { stale_before, now: get_window_end(3) },
            )
            .await
            .unwrap();
        assert_eq!(list_member_numbers(&store, leader_number, 9).await.0, expected);
    }
}

async fn catch_up_digest_stops_at_critical_event(store: TestStore) {
    let build_ordered_event = |number| {
        build_test_event(number)
            .with_order_key(0)
            .modify_with(|event| event.deliveries[0].flags.is_critical = number == 6)
    };
    store.commit_events((1..=7).map(build_ordered_event)).await;
    for _ in 0..2 {
        store
            .transitions()
            .create_digest(DEFAULT_QUEUE_ID, to_row_id(1), DigestScope::CatchUp(3))
            .await
            .unwrap();
        assert_eq!(list_member_numbers(&store, 1, 9).await, (vec![1, 2, 3], 3));
    }
    assert_eq!(
        store
            .finish_attempt(1, DeliveryTransition::Dead(Reason::Rejected))
            .await
            .unblocked_queue_ids,
        [DEFAULT_QUEUE_ID]
    );
    assert_eq!(store.list_due_event_numbers().await, [4]);
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(4), DigestScope::CatchUp(9))
        .await
        .unwrap();
    store.finish_attempt(4, DeliveryTransition::Delivered).await;
    assert_eq!(store.list_due_event_numbers().await, [6]);
    assert_eq!(store.get_verified_totals().await, [2, 2, 3, 0]);
}

async fn overdue_windows_merge_up_to_now(store: TestStore) {
    let decisions =
        [-9, -8, -7, 0, 1].map(|offset_ms| RoutingDecision::DigestAt(Time(NOW.0 + offset_ms)));
    store
        .commit_events(
            (1..)
                .zip(decisions)
                .map(|(number, decision)| build_test_event(number).with_decision(decision)),
        )
        .await;
    for (leader_number, stale_before, expected) in [(1, -9, vec![1]), (2, -7, vec![2, 3, 4])] {
        let scope =
            DigestScope::WindowOrOverdue { stale_before: Time(NOW.0 + stale_before), now: NOW };
        store
            .transitions()
            .create_digest(DEFAULT_QUEUE_ID, to_row_id(leader_number), scope)
            .await
            .unwrap();
        assert_eq!(list_member_numbers(&store, leader_number, 9).await.0, expected);
    }
}

async fn unordered_catch_up_skips_ineligible_deliveries(store: TestStore) {
    let critical_event =
        build_test_event(3).modify_with(|event| event.deliveries[0].flags.is_critical = true);
    store
        .commit_events([
            build_test_event(1),
            build_test_event(2),
            critical_event,
            build_test_event(4).with_order_key(9),
        ])
        .await;
    store.commit_events((5..=7).map(build_test_event)).await;
    assert_eq!(
        store.pending().count_unordered_backlog(DEFAULT_QUEUE_ID, to_row_id(2), 9).await.unwrap(),
        5
    );
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(2), DigestScope::Unordered(3))
        .await
        .unwrap();
    assert_eq!(list_member_numbers(&store, 2, 9).await.0, [2, 5, 6]);
    assert!(
        store.pending().is_pending_outside_digest(to_row_id(7)).await.unwrap()
            && !store.pending().is_pending_outside_digest(to_row_id(5)).await.unwrap()
    );

    assert_eq!(store.pending().get_last_catch_up_time(SinkId(1)).await.unwrap(), None);
    store.finish_attempt(2, DeliveryTransition::Dead(Reason::Rejected)).await;
    assert_eq!(store.pending().get_last_catch_up_time(SinkId(1)).await.unwrap(), Some(NOW));
    for number in [5, 6] {
        assert_eq!(store.get_delivery(number).await.status, Status::Dead);
    }
}

async fn unordered_catch_up_includes_a_leader_that_is_a_retry(store: TestStore) {
    store.commit_events((1..=3).map(build_test_event)).await;
    store.finish_attempt(1, build_retry_transition(NOW)).await;
    let (transitions, scope) = (store.transitions(), DigestScope::Unordered(9));
    transitions.create_digest(DEFAULT_QUEUE_ID, to_row_id(1), scope).await.unwrap();
    assert_eq!(list_member_numbers(&store, 1, 9).await, (vec![1, 2, 3], 3));
}

async fn expedited_retries_are_due_and_refund_their_delay(store: TestStore) {
    store.commit_events((1..=3).map(build_test_event)).await;
    store
        .commit_events([build_test_event(4).with_decision(RoutingDecision::DigestAt(LATER))])
        .await;
    let elapsed = LATER.duration_since(NOW) + Duration::from_secs(7);
    let retry_usage = RetryUsage { attempt_count: 1, elapsed };
    store.finish_attempt(1, DeliveryTransition::Retry { due_at: LATER, retry_usage }).await;
    store.finish_attempt(2, build_retry_transition(NOW)).await;

    store.due_times().expedite_retries(DEFAULT_QUEUE_ID, false, NOW).await.unwrap();
    assert_eq!(store.list_due_event_numbers().await, [3, 1, 2]);
    store.due_times().expedite_retries(DEFAULT_QUEUE_ID, true, NOW).await.unwrap();
    assert_eq!(store.list_due_event_numbers().await, [1, 2, 3]);
    let deliveries = store.pending().load_due_deliveries(&[to_row_id(1)], NOW).await.unwrap();
    assert_eq!(deliveries[0].progress.retry_usage.elapsed, Duration::from_secs(7));
}

async fn urgent_deliveries_are_listed_first(store: TestStore) {
    let mut urgent_event = build_test_event(2);
    urgent_event.deliveries[0].flags.is_urgent = true;
    store.commit_events([build_test_event(1), urgent_event, build_test_event(3)]).await;
    assert_eq!(store.list_due_event_numbers().await, [2, 1, 3]);
}

async fn backward_clock_step_makes_only_affected_retries_due(store: TestStore) {
    store.commit_events((1..=2).map(build_test_event)).await;
    let stepped_time = NOW.saturating_sub(Duration::from_hours(2));
    for (number, finished_at) in [(1, NOW), (2, stepped_time)] {
        let outcome = store.build_outcome(number, build_retry_transition(LATER)).await;
        store.commit_outcome(DeliveryOutcome { finished_at, ..outcome }).await;
    }
    assert!(store.due_times().clamp_future_times(stepped_time).await.unwrap());
    assert_eq!(store.list_due_event_numbers().await, [1]);
}
