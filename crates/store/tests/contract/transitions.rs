use hookrelay_model::{Reason, SinkId, Status, Time};
use hookrelay_store::{DeliveryTransition, DigestScope, RoutingDecision};

use crate::support::*;

test_all_backends!(
    replay_resets_retry_state_and_ignores_stale_outcomes,
    later_success_supersedes_dead_and_replayed_deliveries,
    success_is_listed_once_after_duplicate_commits_and_replays,
    replayed_delivery_keeps_its_position,
    abandoning_head_promotes_next_delivery,
    success_after_cancellation_marks_delivered,
    cancelling_digest_leader_ungroups_members,
    secret_is_replaced_only_for_ingest_events,
    sink_pauses_persist_after_reopen,
);

const REJECTED_TRANSITION: DeliveryTransition = DeliveryTransition::Dead(Reason::Rejected);

async fn replay_deliveries(store: &TestStore, event_numbers: &[i64], status: Status) -> u64 {
    store
        .transitions()
        .requeue_deliveries(&to_delivery_refs(event_numbers), status, false, &build_receipt(1))
        .await
        .unwrap()
}

async fn cancel_deliveries(store: &TestStore, event_numbers: &[i64]) -> u64 {
    store
        .transitions()
        .abandon_deliveries(
            &to_delivery_refs(event_numbers),
            Reason::Cancelled,
            NOW,
            Some(&build_receipt(2)),
        )
        .await
        .unwrap()
}

async fn replay_resets_retry_state_and_ignores_stale_outcomes(store: TestStore) {
    store.commit_events((1..=3).map(build_test_event)).await;
    store.finish_attempt(1, build_retry_transition(NOW)).await;
    let mut stale_outcomes = Vec::new();
    for transition in
        [build_retry_transition(Time::NEVER), DeliveryTransition::Delivered, REJECTED_TRANSITION]
    {
        stale_outcomes.push(store.build_outcome(1, transition).await);
    }
    store.finish_attempt(1, REJECTED_TRANSITION).await;
    store.finish_attempt(2, DeliveryTransition::Delivered).await;
    assert_eq!(replay_deliveries(&store, &[1, 2, 3, 4], Status::Dead).await, 1);
    assert_eq!(replay_deliveries(&store, &[1], Status::Dead).await, 0);
    assert_eq!(replay_deliveries(&store, &[], Status::Dead).await, 0);

    for outcome in stale_outcomes {
        store.commit_outcome(outcome).await;
    }
    assert_eq!(store.get_verified_totals().await, [2, 1, 0, 0]);
    let progress =
        store.pending().load_due_deliveries(&[to_row_id(1)], NOW).await.unwrap()[0].progress;
    assert_eq!((progress.generation, progress.attempt_count), (1, 2));
    assert_eq!((progress.retry_usage, progress.last_attempt_at), Default::default());
    assert_eq!(progress.previous_dead_reason, Some(Reason::Rejected));

    assert_eq!(replay_deliveries(&store, &[2], Status::Delivered).await, 1);
    assert_eq!(store.list_due_event_numbers().await, [1, 2, 3]);
    assert_eq!(store.get_verified_totals().await, [3, 0, 0, 0]);
}

async fn success_is_listed_once_after_duplicate_commits_and_replays(store: TestStore) {
    let list_attempt_numbers = async || -> Vec<u32> {
        let attempts = store
            .history()
            .list_attempts([to_row_id(1)])
            .await
            .unwrap()
            .remove(&to_row_id(1))
            .unwrap();
        attempts.into_iter().map(|(number, _)| number).collect()
    };
    store.commit_events([build_test_event(1)]).await;
    store.finish_attempt(1, build_retry_transition(NOW)).await;
    let success_outcome = store.build_outcome(1, DeliveryTransition::Delivered).await;
    for _ in 0..2 {
        store.commit_outcome(success_outcome.clone()).await;
        assert_eq!(list_attempt_numbers().await, [1, 2]);
    }
    for expected in [&[1, 2, 3][..], &[1, 2, 3, 4]] {
        assert_eq!(replay_deliveries(&store, &[1], Status::Delivered).await, 1);
        assert_eq!(list_attempt_numbers().await, expected[..expected.len() - 1]);
        store.finish_attempt(1, DeliveryTransition::Delivered).await;
        assert_eq!(list_attempt_numbers().await, expected);
    }
}

async fn later_success_supersedes_dead_and_replayed_deliveries(store: TestStore) {
    store.commit_events((1..=4).map(|number| build_test_event(number).with_order_key(9))).await;
    store.commit_events([build_test_event(5).with_order_key(8)]).await;
    for number in [1, 2, 5] {
        store.finish_attempt(number, REJECTED_TRANSITION).await;
    }
    cancel_deliveries(&store, &[4]).await;
    let in_flight_outcome = store.build_outcome(3, DeliveryTransition::Delivered).await;
    replay_deliveries(&store, &[2], Status::Dead).await;
    store.commit_outcome(in_flight_outcome).await;

    replay_deliveries(&store, &[1], Status::Dead).await;
    let is_superseded = async |number| {
        let deliveries = store.pending().load_due_deliveries(&[to_row_id(number)], NOW).await;
        deliveries.unwrap()[0].progress.flags.is_superseded
    };
    for (number, expected) in [(1, true), (2, true), (4, false), (5, false)] {
        replay_deliveries(&store, &[number], Status::Dead).await;
        assert_eq!(is_superseded(number).await, expected, "{number}");
        store.finish_attempt(number, REJECTED_TRANSITION).await;
    }
}

async fn replayed_delivery_keeps_its_position(store: TestStore) {
    store.commit_events((1..=4).map(|number| build_test_event(number).with_order_key(9))).await;
    store.finish_attempt(1, REJECTED_TRANSITION).await;
    store.finish_attempt(2, REJECTED_TRANSITION).await;
    let in_flight_outcome = store.build_outcome(3, build_retry_transition(NOW)).await;
    assert_eq!(replay_deliveries(&store, &[2], Status::Dead).await, 1);
    assert_eq!(replay_deliveries(&store, &[1], Status::Dead).await, 1);
    store.commit_outcome(in_flight_outcome).await;
    for number in 1..=4 {
        assert_eq!(store.list_due_event_numbers().await, [number]);
        store.finish_attempt(number, DeliveryTransition::Delivered).await;
    }
}

async fn abandoning_head_promotes_next_delivery(store: TestStore) {
    store.commit_events((1..=5).map(|number| build_test_event(number).with_order_key(9))).await;
    store.finish_attempt(1, DeliveryTransition::Delivered).await;
    assert_eq!(cancel_deliveries(&store, &[1, 4]).await, 1);
    assert_eq!(store.list_due_event_numbers().await, [2]);
    let abandoned_count = store
        .transitions()
        .abandon_deliveries(&to_delivery_refs(&[2, 3]), Reason::SinkUnreachable, NOW, None)
        .await;
    assert_eq!(abandoned_count.unwrap(), 2);
    assert_eq!(store.list_due_event_numbers().await, [5]);
    assert_eq!(store.get_delivery(4).await.reason, Some(Reason::Cancelled));
    assert_eq!(store.get_verified_totals().await, [1, 1, 3, 0]);
}

async fn success_after_cancellation_marks_delivered(store: TestStore) {
    store.commit_events((1..=2).map(build_test_event)).await;
    let late_outcomes = [
        store.build_outcome(1, DeliveryTransition::Delivered).await,
        store.build_outcome(2, build_retry_transition(NOW)).await,
    ];
    assert_eq!(cancel_deliveries(&store, &[1, 2]).await, 2);
    for _ in 0..2 {
        store.write_batch([], late_outcomes.clone()).await.unwrap();
        assert_eq!(store.get_verified_totals().await, [0, 1, 1, 0]);
    }
    let delivery = store.get_delivery(1).await;
    assert_eq!((delivery.status, delivery.reason), (Status::Delivered, None));
}

async fn cancelling_digest_leader_ungroups_members(store: TestStore) {
    store
        .commit_events(
            (1..=3).map(|number| {
                build_test_event(number).with_decision(RoutingDecision::DigestAt(NOW))
            }),
        )
        .await;
    store.commit_events((4..=6).map(|number| build_test_event(number).with_order_key(0))).await;
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(1), DigestScope::Window)
        .await
        .unwrap();
    store
        .transitions()
        .create_digest(DEFAULT_QUEUE_ID, to_row_id(4), DigestScope::CatchUp(9))
        .await
        .unwrap();
    assert_eq!(cancel_deliveries(&store, &[1, 4]).await, 2);
    assert_eq!(store.list_due_event_numbers().await, [2, 3, 5]);
    assert_eq!(store.get_delivery(6).await.digest_leader_row_id, None);
    assert_eq!(store.get_verified_totals().await, [4, 0, 2, 0]);
}

async fn secret_is_replaced_only_for_ingest_events(store: TestStore) {
    store
        .commit_events([
            build_test_event(1).with_ingest_tag("a"),
            build_test_event(2).with_ingest_tag("a"),
            build_test_event(3),
        ])
        .await;
    assert_eq!(
        store
            .transitions()
            .replace_ingest_secret(&to_delivery_refs(&[1, 3]), |_| Some(b"new".into()))
            .await
            .unwrap(),
        1
    );
    let get_secret =
        async |number| store.get_delivery(number).await.event.destination.unwrap().encrypted_secret;
    assert_eq!(get_secret(1).await, b"new");
    assert_eq!(get_secret(2).await, [2, 0]);
}

async fn sink_pauses_persist_after_reopen(store: TestStore) {
    for (sink_id, is_paused) in [(1, true), (1, true), (2, true), (2, false), (3, false)] {
        store
            .pauses()
            .set_sink_paused(SinkId(sink_id), is_paused, &build_receipt(sink_id))
            .await
            .unwrap();
    }
    store.receipts().upsert_receipt(&build_receipt(9), 0).await.unwrap();
    let store = store.reopen().await;
    assert_eq!(store.pauses().list_paused_sinks().await.unwrap(), [SinkId(1)].into());
    assert_eq!(
        store.history().get_max_row_id().await.unwrap(),
        9,
        "receipts and events share one row id sequence"
    );
}
