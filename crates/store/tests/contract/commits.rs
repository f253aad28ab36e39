use std::time::Duration;

use hookrelay_model::{Attempt, Description, ErrorKind, EventId, Reason, Severity, Status, Time};
use hookrelay_store::{
    DefinitionKind, DefinitionName, DeliveryOutcome, DeliveryTransition, InsertResult,
    RoutingDecision, StoreError,
};

use crate::support::*;

test_all_backends!(
    event_round_trips_after_reopen,
    routing_decision_determines_status,
    rejected_item_rolls_back_batch,
    outcome_settles_delivery_and_stores_attempt,
    outcome_commit_is_idempotent,
    only_latest_attempts_are_stored,
    nul_in_text_is_replaced,
);

async fn event_round_trips_after_reopen(store: TestStore) {
    store
        .names()
        .assign_ids(
            DefinitionKind::Source,
            &[DefinitionName { name: "shop", renamed_from: None }],
            |_, _| false,
        )
        .await
        .unwrap();
    let full_event = build_test_event(1).modify_with(|event| {
        event.record.source_name = "shop".into();
        event.record.provider_event_id = Some("it's ?1 $1".into());
        event.record.description = Description {
            event_type: "order.paid".into(),
            title: "Größe 🧾".into(),
            body: String::new(),
            url: Some("https://shop.example/1".into()),
            severity: Severity::Critical,
            time: Some(Time(-5)),
        };
        event.payload.headers = [("content-type", "image/png")].into_iter().collect();
        event.payload.query = "a=1".into();
        let mut rng = fastrand::Rng::with_seed(1);
        event.payload.body = (0..100_000).map(|_| rng.u8(..)).collect();
    });
    let ingest_event = build_test_event(3)
        .with_ingest_tag("acme")
        .modify_with(|event| event.record.source_name = "ingest".into());
    let events = [full_event, build_test_event(2).with_wildcard_name("anything"), ingest_event];
    assert_eq!(store.commit_events(events.clone()).await.events, [InsertResult::New; 3]);

    let store = store.reopen().await;
    let payloads = store.history().get_payloads(&[1, 2, 3, 4].map(to_row_id)).await.unwrap();
    assert_eq!(payloads.len(), 3);
    for TestEvent { record, payload, .. } in events {
        assert_eq!(payloads[&record.id.row_id].decompress().unwrap(), payload);
        assert_eq!(store.history().get_event(record.id).await.unwrap(), Some(record));
    }
    assert_eq!(
        store.history().get_event(EventId { nonce: 0, ..to_event_id(1) }).await.unwrap(),
        None
    );
    assert_eq!(store.history().get_max_row_id().await.unwrap(), to_row_id(3));
}

async fn routing_decision_determines_status(store: TestStore) {
    let decisions = [
        RoutingDecision::Send,
        RoutingDecision::DigestAt(Time(NOW.0 + 50)),
        RoutingDecision::Filtered(Reason::RouteFilter, Some("types".into())),
        RoutingDecision::Dead(Reason::TemplateFailed, "no such field".into()),
    ];
    let routed_event = build_test_event(1).modify_with(|event| {
        event.deliveries =
            decisions.map(|decision| build_delivery(DEFAULT_QUEUE_ID, decision)).into()
    });
    store
        .commit_events([
            routed_event,
            build_test_event(0).modify_with(|event| event.deliveries.clear()),
        ])
        .await;

    let deliveries = store.history().list_deliveries(&Default::default(), FULL_PAGE).await.unwrap();
    let deliveries = deliveries.iter().rev().map(|delivery| {
        (delivery.id, delivery.status, delivery.reason, delivery.detail.as_deref())
    });
    assert_eq!(
        deliveries.collect::<Vec<_>>(),
        [
            (to_event_id(1).delivery_id(0), Status::Pending, None, None),
            (to_event_id(1).delivery_id(1), Status::Pending, None, None),
            (
                to_event_id(1).delivery_id(2),
                Status::Filtered,
                Some(Reason::RouteFilter),
                Some("types")
            ),
            (
                to_event_id(1).delivery_id(3),
                Status::Dead,
                Some(Reason::TemplateFailed),
                Some("no such field")
            ),
        ]
    );
    assert_eq!(store.get_verified_totals().await, [2, 0, 1, 1]);
    assert_eq!(
        store.history().get_max_row_id().await.unwrap(),
        to_event_id(1).delivery_id(3).row_id
    );
    assert!(store.history().get_event(to_event_id(0)).await.unwrap().is_some());
}

async fn rejected_item_rolls_back_batch(store: TestStore) {
    store.commit_events([build_test_event(1)]).await;
    let (valid_event, outcome) = (
        build_test_event(2).with_dedupe_key("a"),
        store.build_outcome(1, DeliveryTransition::Delivered).await,
    );
    let result =
        store.write_batch([valid_event.clone(), build_test_event(1)], [outcome.clone()]).await;
    std::assert_matches!(result, Err(StoreError::Rejected(_)));
    assert_eq!(store.get_verified_totals().await, [1, 0, 0, 0]);
    assert_eq!(store.find_dedupe_keys(vec![hash_dedupe_key("a")], NOW).await.unwrap(), [None]);

    assert_eq!(
        store.write_batch([valid_event], [outcome]).await.unwrap().events,
        [InsertResult::New]
    );
    assert_eq!(store.get_verified_totals().await, [1, 1, 0, 0]);
}

async fn outcome_settles_delivery_and_stores_attempt(store: TestStore) {
    store.commit_events((1..=3).map(build_test_event)).await;
    let attempt = Attempt {
        started_at: NOW,
        duration: Duration::from_micros(1234),
        status_code: Some(422),
        error_kind: Some(ErrorKind::Network),
        error: Some("HTTP 422".into()),
        response_body: Some("no".into()),
    };
    let dead_outcome = store.build_outcome(2, DeliveryTransition::Dead(Reason::Rejected)).await;
    let skipped_outcome =
        store.build_outcome(3, DeliveryTransition::Filtered(Reason::TemplateSkip)).await;
    let outcomes = [
        store.build_outcome(1, DeliveryTransition::Delivered).await,
        DeliveryOutcome {
            attempt: Some(attempt.clone()),
            error: attempt.error.clone(),
            ..dead_outcome
        },
        DeliveryOutcome { attempt: None, attempt_count: 0, ..skipped_outcome },
    ];
    store.write_batch([], outcomes).await.unwrap();

    assert_eq!(store.get_verified_totals().await, [0, 1, 1, 1]);
    let dead_delivery = store.get_delivery(2).await;
    assert_eq!(
        (dead_delivery.reason, dead_delivery.attempt_count, dead_delivery.due_at),
        (Some(Reason::Rejected), 1, None)
    );
    assert_eq!(dead_delivery.detail, attempt.error);
    let attempts = store.history().list_attempts([2, 3].map(to_row_id)).await.unwrap();
    assert_eq!(attempts, [(to_row_id(2), vec![(1, attempt)])].into());
}

/// A commit is retried if its response is lost.
async fn outcome_commit_is_idempotent(store: TestStore) {
    store.commit_events((1..=3).map(|number| build_test_event(number).with_order_key(9))).await;
    let mut outcomes = Vec::new();
    for transition in [build_retry_transition(Time(5)), build_retry_transition(Time(6))] {
        outcomes.push(store.build_outcome(1, transition).await);
        store.commit_outcome(outcomes.last().unwrap().clone()).await;
    }
    store.commit_outcome(outcomes[0].clone()).await;
    let retried_delivery = store.get_delivery(1).await;
    assert_eq!((retried_delivery.attempt_count, retried_delivery.due_at), (2, Some(Time(6))));

    outcomes.push(store.build_outcome(1, DeliveryTransition::Delivered).await);
    for _ in 0..2 {
        store.write_batch([], outcomes.clone()).await.unwrap();
        assert_eq!(store.get_verified_totals().await, [2, 1, 0, 0]);
        assert_eq!(store.list_due_event_numbers().await, [2]);
        assert_eq!(
            store.history().list_attempts([to_row_id(1)]).await.unwrap()[&to_row_id(1)].len(),
            3
        );
    }
}

async fn only_latest_attempts_are_stored(store: TestStore) {
    store.commit_events([build_test_event(1)]).await;
    let retry_outcome = store.build_outcome(1, build_retry_transition(NOW)).await;
    for attempt_count in 1..=52 {
        store.commit_outcome(DeliveryOutcome { attempt_count, ..retry_outcome.clone() }).await;
    }
    store.finish_attempt(1, DeliveryTransition::Delivered).await;
    let stored_attempts =
        store.history().list_attempts([to_row_id(1)]).await.unwrap().remove(&to_row_id(1)).unwrap();
    assert!(stored_attempts.iter().map(|(number, _)| *number).eq(4..=53));
}

async fn nul_in_text_is_replaced(store: TestStore) {
    let (input, expected) = ("a\0b", "a\u{fffd}b");
    let event_with_nul = build_test_event(1)
        .with_ingest_tag(input)
        .modify_with(|event| event.record.description.title = input.into());
    store.commit_events([event_with_nul]).await;
    let attempt = Some(Attempt { response_body: Some(input.into()), ..Attempt::default() });
    for transition in [build_retry_transition(NOW), DeliveryTransition::Dead(Reason::Rejected)] {
        let outcome = store.build_outcome(1, transition).await;
        store
            .commit_outcome(DeliveryOutcome {
                error: Some(input.into()),
                attempt: attempt.clone(),
                ..outcome
            })
            .await;
        assert_eq!(store.get_delivery(1).await.detail.unwrap(), expected);
    }
    let filter = hookrelay_store::HistoryFilter { tag: Some(input.into()), ..Default::default() };
    assert_eq!(
        store.history().list_events(&filter, FULL_PAGE).await.unwrap()[0].description.title,
        expected
    );
    let attempts = store.history().list_attempts([to_row_id(1)]).await.unwrap();
    assert_eq!(attempts[&to_row_id(1)][0].1.response_body.as_deref(), Some(expected));
}
