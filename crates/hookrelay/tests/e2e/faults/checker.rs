//! Checks a [`History`] against the delivery guarantees. Does no I/O.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::history::{AttemptOutcome, History, ORDERED_PATH};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Guarantee {
    NoLoss,
    NoCorruption,
    Ordering,
    StableId,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Violation {
    pub guarantee: Guarantee,
    pub message_name: String,
    pub detail: String,
}

pub fn find_violations(history: &History) -> BTreeSet<Violation> {
    let checks: [(_, CheckFn); 4] = [
        (Guarantee::NoLoss, check_no_loss),
        (Guarantee::NoCorruption, check_no_corruption),
        (Guarantee::Ordering, check_ordering),
        (Guarantee::StableId, check_stable_ids),
    ];
    let mut violations = BTreeSet::new();
    for (guarantee, check_guarantee) in checks {
        check_guarantee(history, &mut |message_name, detail| {
            violations.insert(Violation { guarantee, message_name: message_name.into(), detail });
        });
    }
    violations
}

type CheckFn = fn(&History, ReportFn);
/// Records a violation, given the message name and a description.
type ReportFn<'a> = &'a mut dyn FnMut(&str, String);

/// Checks that every accepted event was delivered to each sink and can be read back. Only attempts
/// with a success response count as delivered.
fn check_no_loss(history: &History, report_violation: ReportFn) {
    let accepted_attempts =
        history.attempts.iter().filter(|attempt| attempt.outcome == AttemptOutcome::Accepted);
    let accepted_deliveries: HashSet<_> = accepted_attempts
        .map(|attempt| (&attempt.message_name, &attempt.event_id, &attempt.path))
        .collect();
    for (message_name, sent_message) in &history.sent_messages {
        for event_id in &sent_message.event_ids {
            for path in sent_message
                .receiver_paths
                .iter()
                .filter(|path| !accepted_deliveries.contains(&(message_name, event_id, path)))
            {
                report_violation(message_name, format!("{event_id} never reached {path}"));
            }
            if !history.stored_payloads.contains_key(event_id) {
                report_violation(message_name, format!("{event_id} cannot be read back"));
            }
        }
    }
}

fn check_no_corruption(history: &History, report_violation: ReportFn) {
    for attempt in &history.attempts {
        let (message_name, path) = (&attempt.message_name, &attempt.path);
        match history
            .sent_messages
            .get(message_name)
            .filter(|sent_message| sent_message.receiver_paths.contains(path))
        {
            None => report_violation(
                message_name,
                format!("delivered to {path}, which is not one of its destinations"),
            ),
            Some(sent_message) if sent_message.content == attempt.content => {}
            Some(_) => report_violation(
                message_name,
                format!("delivered to {path} with modified content {:?}", attempt.content),
            ),
        }
    }
    for (message_name, sent_message) in &history.sent_messages {
        let stored_contents = sent_message
            .event_ids
            .iter()
            .filter_map(|event_id| history.stored_payloads.get(event_id));
        for content in stored_contents.filter(|content| **content != sent_message.content) {
            report_violation(message_name, format!("read back with modified content {content:?}"));
        }
    }
}

/// Checks that no message is attempted before its predecessor was accepted, and that the
/// predecessor is not sent again afterwards.
fn check_ordering(history: &History, report_violation: ReportFn) {
    let (mut accepted_message_names, mut successor_timestamps) = (HashSet::new(), HashMap::new());
    for attempt in history.attempts.iter().filter(|attempt| attempt.path == ORDERED_PATH) {
        let message_name = &attempt.message_name;
        if let Some(predecessor_name) = history
            .sent_messages
            .get(message_name)
            .and_then(|sent_message| sent_message.predecessor_name.as_ref())
        {
            successor_timestamps.entry(predecessor_name).or_insert(attempt.signed_at_seconds);
            if !accepted_message_names.contains(predecessor_name) {
                report_violation(
                    message_name,
                    format!("attempted before its predecessor {predecessor_name} was accepted"),
                );
            }
        }
        // A timed-out attempt can arrive late, so compare signature timestamps instead of arrival
        // order.
        if successor_timestamps
            .get(message_name)
            .is_some_and(|signed_at| attempt.signed_at_seconds >= *signed_at)
        {
            report_violation(
                message_name,
                "sent after its successor with the same order key".into(),
            );
        }
        if attempt.outcome == AttemptOutcome::Accepted {
            accepted_message_names.insert(message_name);
        }
    }
}

/// Checks that a receiver that deduplicates by delivery id processes each message exactly once.
fn check_stable_ids(history: &History, report_violation: ReportFn) {
    let (mut id_by_delivery, mut delivery_by_id) = (HashMap::new(), HashMap::new());
    for attempt in &history.attempts {
        let (message_name, path, delivery_id) =
            (&attempt.message_name, &attempt.path, &attempt.delivery_id);
        // Without deduplication, a sender's retry correctly creates a separate event.
        let is_deduped = history
            .sent_messages
            .get(message_name)
            .is_some_and(|sent_message| sent_message.is_deduped);
        let delivery_key = (message_name, path, (!is_deduped).then_some(&attempt.event_id));
        let first_id = *id_by_delivery.entry(delivery_key).or_insert(delivery_id);
        if first_id != delivery_id {
            report_violation(
                message_name,
                format!("delivered to {path} with id {first_id}, then with id {delivery_id}"),
            );
        }
        let first_key = *delivery_by_id.entry(delivery_id).or_insert(delivery_key);
        if first_key != delivery_key {
            report_violation(
                message_name,
                format!(
                    "delivery id {delivery_id} is also used for {} to {}",
                    first_key.0, first_key.1
                ),
            );
        }
    }
    for (message_name, sent_message) in
        history.sent_messages.iter().filter(|(_, sent_message)| sent_message.is_deduped)
    {
        if sent_message.event_ids.iter().any(|event_id| *event_id != sent_message.event_ids[0]) {
            report_violation(
                message_name,
                format!("accepted with different event ids: {:?}", sent_message.event_ids),
            );
        }
    }
}
