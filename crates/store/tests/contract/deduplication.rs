use std::collections::HashMap;

use hookrelay_model::{Reason, Time};
use hookrelay_store::{
    DedupeKind,
    InsertResult::{DuplicateOf, New},
    RoutingDecision,
};

use crate::support::*;

test_all_backends!(
    known_key_is_duplicate_until_expiry,
    duplicates_are_detected_within_batch,
    duplicate_does_not_block_order_key,
    latest_content_dedupe_is_independent_of_batching,
    duplicate_does_not_extend_latest_content_key,
    content_duplicate_is_stored_with_filtered_deliveries,
    single_use_token_is_bound_to_first_body,
);

async fn known_key_is_duplicate_until_expiry(store: TestStore) {
    store
        .commit_events([
            build_test_event(0).with_dedupe_key("a"),
            build_test_event(500).with_dedupe_key("b"),
        ])
        .await;
    let store = store.reopen().await;
    assert_eq!(
        store.commit_events([build_test_event(999).with_dedupe_key("a")]).await.events,
        [DuplicateOf(to_event_id(0))]
    );
    assert_eq!(store.history().get_event(to_event_id(999)).await.unwrap(), None);
    assert!(store.history().get_payloads(&[to_row_id(999)]).await.unwrap().is_empty());

    let (hashes, later_time) = (["b", "c", "a"].map(hash_dedupe_key), Time(NOW.0 + 1000));
    let find_originals = async |now| store.find_dedupe_keys(hashes.into(), now).await.unwrap();
    assert_eq!(find_originals(NOW).await, [Some(to_event_id(500)), None, Some(to_event_id(0))]);
    assert_eq!(find_originals(later_time).await, [Some(to_event_id(500)), None, None]);
    assert_eq!(
        store.commit_events([build_test_event(1000).with_dedupe_key("a")]).await.events,
        [New]
    );
    store.run_maintenance(later_time).await.unwrap();
    assert_eq!(
        find_originals(later_time).await,
        [Some(to_event_id(500)), None, Some(to_event_id(1000))]
    );
    assert_eq!(store.get_verified_totals().await, [3, 0, 0, 0]);
}

async fn duplicates_are_detected_within_batch(store: TestStore) {
    store.commit_events([build_test_event(1).with_dedupe_key("a")]).await;
    let batch = (2..)
        .zip(["b", "a", "b", "a", "c"])
        .map(|(number, name)| build_test_event(number).with_dedupe_key(name));
    assert_eq!(
        store.commit_events(batch).await.events,
        [
            New,
            DuplicateOf(to_event_id(1)),
            DuplicateOf(to_event_id(2)),
            DuplicateOf(to_event_id(1)),
            New
        ]
    );
    assert_eq!(store.list_due_event_numbers().await, [1, 2, 6]);
    assert_eq!(store.get_verified_totals().await, [3, 0, 0, 0]);
}

async fn duplicate_does_not_block_order_key(store: TestStore) {
    store.commit_events([build_test_event(1).with_dedupe_key("a")]).await;
    let commit_result = store
        .commit_events([
            build_test_event(2).with_dedupe_key("a").with_order_key(9),
            build_test_event(3).with_order_key(9),
        ])
        .await;
    assert_eq!(commit_result.blocked_row_ids, NO_EVENTS);
    assert_eq!(store.list_due_event_numbers().await, [1, 3]);
}

async fn latest_content_dedupe_is_independent_of_batching(store: TestStore) {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut latest_by_resource_id, mut expected_totals) = (HashMap::new(), [0; 4]);
    let mut numbers = 0..;
    for _ in 0..60 {
        let (mut batch, mut expected) = (Vec::new(), Vec::new());
        for number in numbers.by_ref().take(rng.usize(1..7)) {
            let resource_id = rng.choice(["door", "window"]).unwrap();
            let content = rng.choice(["open", "closed"]).unwrap();
            batch.push(build_test_event(number).with_resource_content(resource_id, content));
            match latest_by_resource_id.get(resource_id) {
                Some(&(latest_content, event_id)) if latest_content == content => {
                    expected.push(DuplicateOf(event_id));
                    expected_totals[3] += 1;
                }
                _ => {
                    latest_by_resource_id.insert(resource_id, (content, to_event_id(number)));
                    expected.push(New);
                    expected_totals[0] += 1;
                }
            }
        }
        assert_eq!(store.commit_events(batch).await.events, expected);
    }
    assert_eq!(store.get_verified_totals().await, expected_totals);
}

async fn duplicate_does_not_extend_latest_content_key(store: TestStore) {
    let build_event = |number| build_test_event(number).with_resource_content("door", "open");
    store.commit_events([build_event(0)]).await;
    let store = store.reopen().await;
    assert_eq!(store.commit_events([build_event(999)]).await.events, [DuplicateOf(to_event_id(0))]);
    assert_eq!(store.commit_events([build_event(1000)]).await.events, [New]);
}

async fn content_duplicate_is_stored_with_filtered_deliveries(store: TestStore) {
    let build_event = |number| build_test_event(number).with_dedupe_kind("a", DedupeKind::Content);
    store.commit_events([build_event(0).with_order_key(9)]).await;
    let cases = [
        (RoutingDecision::Send, Reason::Duplicate),
        (RoutingDecision::DigestAt(NOW), Reason::Duplicate),
        (RoutingDecision::Dead(Reason::ExpressionFailed, "error".into()), Reason::Duplicate),
        (RoutingDecision::Filtered(Reason::RouteFilter, None), Reason::RouteFilter),
    ];
    for (first_number, (decision, expected_reason)) in (1..).step_by(2).zip(cases) {
        // On PostgreSQL, SQL detects the first duplicate of a batch, and Rust the second.
        let numbers = [first_number, first_number + 1];
        let batch = numbers
            .map(|number| build_event(number).with_order_key(9).with_decision(decision.clone()));
        let commit_result = store.commit_events(batch).await;
        assert_eq!(commit_result.events, [DuplicateOf(to_event_id(0)); 2]);
        assert_eq!(commit_result.blocked_row_ids, NO_EVENTS);
        for number in numbers {
            assert_eq!(store.get_delivery(number).await.reason, Some(expected_reason));
            assert_eq!(store.history().get_payloads(&[to_row_id(number)]).await.unwrap().len(), 1);
        }
    }
    assert_eq!(store.list_due_event_numbers().await, [0]);
    assert_eq!(store.get_verified_totals().await, [1, 0, 0, 8]);
}

async fn single_use_token_is_bound_to_first_body(store: TestStore) {
    let claim_tokens = async |bodies: &[u8]| {
        let claims: Vec<_> = bodies.iter().map(|body| ([0; 32], [*body; 32])).collect();
        store.single_use_tokens().claim_single_use_tokens(&claims, NOW).await.unwrap()
    };
    assert_eq!(claim_tokens(b"aab").await, [true, true, false]);
    store.run_maintenance(NOW).await.unwrap();
    assert_eq!(claim_tokens(b"b").await, [false]);
    store.run_maintenance(Time(NOW.0 + 1)).await.unwrap();
    assert_eq!(claim_tokens(b"b").await, [true]);
}
