//! Leases and heartbeats, which exist only on PostgreSQL.

use hookrelay_store::{DeliveryOutcome, DeliveryTransition, NodeUpdate};

use crate::support::*;

#[tokio::test]
async fn outcome_with_stale_lease_epoch_is_ignored() {
    let store = TestStore::create_postgres().await;
    store
        .commit_events([
            build_test_event(1).with_order_key(9),
            build_test_event(2).with_order_key(9),
            build_test_event(3),
        ])
        .await;
    let stale_outcomes = [
        store.build_outcome(1, DeliveryTransition::Delivered).await,
        store.build_outcome(3, build_retry_transition(NOW)).await,
    ];

    let client = connect_to_postgres(store.postgres_url.as_ref().unwrap()).await;
    client.batch_execute("UPDATE nodes SET expires_at = now()").await.unwrap();
    let cluster = store.cluster().unwrap();
    let (node_id, _) = cluster.join().await.unwrap();
    let update =
        NodeUpdate { shard_ids: Some(vec![DEFAULT_QUEUE_ID.shard_id()]), ..NodeUpdate::default() };
    cluster.publish_update(node_id, &update).await.unwrap();
    let epoch =
        cluster.send_heartbeat(node_id, 0, 0).await.unwrap().unwrap().leases.unwrap()[0].epoch;
    assert!(
        cluster.send_heartbeat(node_id - 1, 0, 0).await.unwrap().is_none(),
        "the previous node must be evicted"
    );

    store.write_batch([build_test_event(4)], stale_outcomes.clone()).await.unwrap();
    assert_eq!(store.list_due_event_numbers().await, [1, 3, 4]);
    assert!(store.history().list_attempts([1, 3].map(to_row_id)).await.unwrap().is_empty());
    store
        .write_batch([], stale_outcomes.map(|outcome| DeliveryOutcome { epoch, ..outcome }))
        .await
        .unwrap();
    assert_eq!(store.list_due_event_numbers().await, [2, 4, 3]);
}

#[tokio::test]
async fn queue_change_is_reported_until_acknowledged() {
    let store = TestStore::create_postgres().await;
    let cluster = store.cluster().unwrap();
    let (first_node_id, second_node_id) =
        (cluster.join().await.unwrap().0, cluster.join().await.unwrap().0);
    let send_heartbeat = async |node_id, known_version| {
        cluster.send_heartbeat(node_id, known_version, 0).await.unwrap().unwrap()
    };
    let known_version = send_heartbeat(second_node_id, 0).await.version;

    cluster
        .publish_update(
            first_node_id,
            &NodeUpdate { changed_queue_ids: vec![DEFAULT_QUEUE_ID], ..NodeUpdate::default() },
        )
        .await
        .unwrap();
    assert_eq!(send_heartbeat(first_node_id, known_version).await.changed_queue_ids, []);
    assert_eq!(
        send_heartbeat(second_node_id, known_version).await.changed_queue_ids,
        [DEFAULT_QUEUE_ID]
    );
    let repeated_heartbeat = send_heartbeat(second_node_id, known_version).await;
    assert_eq!(
        repeated_heartbeat.changed_queue_ids,
        [DEFAULT_QUEUE_ID],
        "the first response may have been lost"
    );
    assert_eq!(
        send_heartbeat(second_node_id, repeated_heartbeat.version).await.changed_queue_ids,
        []
    );
}

#[tokio::test]
async fn history_lock_does_not_block_a_sink_whose_id_is_a_multiple_of_the_stripe_count() {
    let url = TestStore::create_postgres().await.postgres_url.unwrap();
    let (retention_client, sink_client) =
        (connect_to_postgres(&url).await, connect_to_postgres(&url).await);
    retention_client.batch_execute("BEGIN; SELECT begin_write_v2(2, '{0}')").await.unwrap();
    sink_client.batch_execute("SELECT begin_write_v2(2, '{1024, 2048}')").await.unwrap();
}
