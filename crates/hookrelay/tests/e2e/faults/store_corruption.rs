//! Validates the fault injection harness: corrupts the database after a kill and expects the
//! checker to report it.

use std::collections::BTreeSet;

use hookrelay_model::EventId;

use super::{
    checker::{Guarantee, find_violations},
    deployment::Deployment,
    history::AttemptOutcome,
};
use crate::harness::{DirectConnection, wait_until};

#[tokio::test]
async fn checker_reports_exactly_the_corrupted_messages() {
    let mut deployment = Deployment::start().await;
    deployment.receiver.set_outcomes(|| AttemptOutcome::Rejected);
    deployment.start_senders(1);
    let attempted_message_name = wait_until("a backlog", async || {
        let history = &deployment.traffic.lock().history;
        let required_names = ["Orders-0-2", "Orders-1-2", "Orders-2-2", "Orders-3-2"];
        let mut attempted_names =
            history.attempts.iter().map(|attempt| attempt.message_name.clone());
        let are_all_sent = required_names
            .iter()
            .all(|message_name| history.sent_messages.contains_key(*message_name));
        attempted_names
            .find(|message_name| message_name.starts_with("Ingest"))
            .filter(|_| are_all_sent)
    })
    .await;
    deployment.stop_senders().await;
    for node_index in 0..deployment.nodes.len() {
        deployment.kill_node(node_index).await;
    }

    let sent_messages = deployment.traffic.lock().history.sent_messages.clone();
    let sender_0_names =
        sent_messages.keys().filter(|message_name| message_name.starts_with("Orders-0-"));
    let last_message_name = format!("Orders-0-{}", sender_0_names.count() - 1);
    let [lost_row_id, corrupted_row_id, other_row_id, reordered_row_id, changed_nonce_row_id] =
        [&last_message_name, "Orders-1-1", "Orders-2-0", "Orders-3-1", &attempted_message_name]
            .map(|message_name| {
                sent_messages[message_name].event_ids[0].parse::<EventId>().unwrap().row_id
            });
    let database = DirectConnection::open(&deployment.nodes[0].installation).await;
    for sql in [
        format!("DELETE FROM queue WHERE event_id = {lost_row_id} AND order_key IS NULL"),
        format!(
            "UPDATE payloads SET packed = (SELECT packed FROM payloads WHERE event_id = {other_row_id})
             WHERE event_id = {corrupted_row_id}"
        ),
        format!(
            "UPDATE queue SET position = (SELECT max(position) + 1 FROM queue)
             WHERE event_id = {reordered_row_id} AND order_key IS NOT NULL"
        ),
        format!("UPDATE events SET nonce = nonce / 2 WHERE id = {changed_nonce_row_id}"),
    ] {
        assert_eq!(database.execute(&sql).await, 1, "{sql}");
    }
    drop(database);
    deployment.receiver.set_outcomes(|| AttemptOutcome::Accepted);
    deployment.restart_killed_nodes().await;

    let violations = find_violations(&deployment.collect_history().await);
    let actual: BTreeSet<_> = violations
        .iter()
        .map(|violation| (violation.guarantee, violation.message_name.as_str()))
        .collect();
    let expected = [
        (Guarantee::NoLoss, last_message_name.as_str()),
        (Guarantee::NoCorruption, "Orders-1-1"),
        (Guarantee::Ordering, "Orders-3-1"),
        (Guarantee::Ordering, "Orders-3-2"),
        (Guarantee::StableId, &attempted_message_name),
        // The event is no longer found under the id that was returned to the sender.
        (Guarantee::NoLoss, &attempted_message_name),
    ];
    assert_eq!(actual, expected.into(), "{violations:#?}");
}
