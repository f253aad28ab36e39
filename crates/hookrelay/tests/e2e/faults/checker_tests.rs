//! Unit tests of the checker: each mutation of a valid history must violate the expected guarantee.

use std::collections::BTreeSet;

use super::{
    checker::{Guarantee, find_violations},
    history::{
        AttemptOutcome, ContentFingerprint, History, ORDERED_PATH, ReceivedAttempt, SentMessage,
    },
};

fn build_content(message_name: &str) -> ContentFingerprint {
    ContentFingerprint::new("text/plain", message_name.as_bytes())
}

/// Returns a history in which `a` and then `b` are delivered to two paths, with one retry and one
/// duplicate.
fn build_valid_history() -> History {
    let build_sent_message = |message_name: &str, predecessor_name: Option<&str>| SentMessage {
        content: build_content(message_name),
        receiver_paths: vec![ORDERED_PATH.into(), "/audit".into()],
        predecessor_name: predecessor_name.map(Into::into),
        is_deduped: true,
        event_ids: vec![format!("evt_{message_name}"); 2],
    };
    let attempts = [
        ("a", ORDERED_PATH, AttemptOutcome::Hung),
        ("a", ORDERED_PATH, AttemptOutcome::Accepted),
        ("b", ORDERED_PATH, AttemptOutcome::Accepted),
        ("b", "/audit", AttemptOutcome::Accepted),
        ("a", "/audit", AttemptOutcome::Accepted),
        ("b", "/audit", AttemptOutcome::Accepted),
    ];
    let attempts =
        attempts.into_iter().zip(0..).map(|((message_name, path, outcome), signed_at)| {
            ReceivedAttempt {
                message_name: message_name.into(),
                path: path.into(),
                event_id: format!("evt_{message_name}"),
                delivery_id: format!("dlv_{message_name}{path}"),
                content: build_content(message_name),
                signed_at_seconds: signed_at,
                outcome,
            }
        });
    History {
        sent_messages: [
            ("a".into(), build_sent_message("a", None)),
            ("b".into(), build_sent_message("b", Some("a"))),
        ]
        .into(),
        attempts: attempts.collect(),
        stored_payloads: ["a", "b"]
            .map(|message_name| (format!("evt_{message_name}"), build_content(message_name)))
            .into(),
    }
}

#[track_caller]
fn assert_violations<T>(expected: &[Guarantee], mutate_history: impl FnOnce(&mut History) -> T) {
    let mut history = build_valid_history();
    mutate_history(&mut history);
    let actual: BTreeSet<_> =
        find_violations(&history).iter().map(|violation| violation.guarantee).collect();
    assert_eq!(Vec::from_iter(actual), expected);
}

fn get_message_a_mut(history: &mut History) -> &mut SentMessage {
    history.sent_messages.get_mut("a").unwrap()
}

#[test]
fn valid_histories_have_no_violations() {
    assert_violations(&[], |_| ());
    assert_violations(&[], |history| history.attempts.push(history.attempts[0].clone()));
    assert_violations(&[], |history| {
        get_message_a_mut(history).event_ids.clear();
        history.attempts.remove(4)
    });
    assert_violations(&[], |history| {
        get_message_a_mut(history).is_deduped = false;
        let (event_id, delivery_id) = ("evt_again".into(), "dlv_again".into());
        history.attempts.push(ReceivedAttempt {
            event_id,
            delivery_id,
            ..history.attempts[4].clone()
        });
    });
}

#[test]
fn detects_lost_events() {
    let expected = &[Guarantee::NoLoss];
    assert_violations(expected, |history| history.attempts.remove(4));
    assert_violations(expected, |history| history.attempts[4].outcome = AttemptOutcome::Reset);
    assert_violations(expected, |history| history.stored_payloads.remove("evt_b"));
}

#[test]
fn detects_corrupted_content() {
    let expected = &[Guarantee::NoCorruption];
    assert_violations(expected, |history| history.attempts[0].content = build_content("A"));
    assert_violations(expected, |history| history.attempts[5].content.content_type.clear());
    assert_violations(expected, |history| {
        history.stored_payloads.insert("evt_a".into(), build_content("b"))
    });
    assert_violations(expected, |history| history.sent_messages.remove("b"));
    assert_violations(expected, |history| get_message_a_mut(history).receiver_paths.pop());
}

#[test]
fn detects_ordering_violations() {
    let expected = &[Guarantee::Ordering];
    assert_violations(expected, |history| history.attempts.swap(1, 2));
    assert_violations(expected, |history| {
        history
            .attempts
            .push(ReceivedAttempt { signed_at_seconds: 2, ..history.attempts[1].clone() })
    });
}

#[test]
fn detects_changed_or_shared_ids() {
    let expected = &[Guarantee::StableId];
    assert_violations(expected, |history| history.attempts[0].delivery_id.push('2'));
    assert_violations(expected, |history| history.attempts[5].delivery_id.push('2'));
    assert_violations(expected, |history| {
        history.attempts[4].delivery_id = history.attempts[3].delivery_id.clone()
    });
    assert_violations(&[Guarantee::NoLoss, Guarantee::StableId], |history| {
        get_message_a_mut(history).event_ids.push("evt_again".into())
    });
}
