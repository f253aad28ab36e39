use futures_util::future::join_all;
use hookrelay_model::SinkId;
use hookrelay_store::{DefinitionKind, DefinitionName, DeliveryTransition};

use crate::support::*;

test_all_backends!(
    id_is_stable_across_renames,
    reused_name_gets_new_id,
    concurrent_assignment_gives_one_id_per_name,
    sinks_with_pending_deliveries_use_current_names,
    only_first_encryption_key_is_accepted,
);

/// Each name is `new`, or `new<old` for a rename.
async fn assign_sink_ids(store: &TestStore, names: &[&str]) -> Vec<i64> {
    let names = names.iter().map(|name| match name.split_once('<') {
        Some((name, old_name)) => DefinitionName { name, renamed_from: Some(old_name) },
        None => DefinitionName { name, renamed_from: None },
    });
    let names: Vec<_> = names.collect();
    store.names().assign_ids(DefinitionKind::Sink, &names, |_, _| true).await.unwrap()
}

async fn id_is_stable_across_renames(store: TestStore) {
    assert_eq!(assign_sink_ids(&store, &["a", "b"]).await, [1, 2]);
    assert_eq!(assign_sink_ids(&store, &["c<a", "d<unknown"]).await, [1, 3]);
    assert_eq!(assign_sink_ids(&store, &["c<a", "b"]).await, [1, 2]);
    assert_eq!(store.names().find_id_by_name(DefinitionKind::Sink, "a").await.unwrap(), Some(1));
    assert_eq!(store.names().find_id_by_name(DefinitionKind::Source, "a").await.unwrap(), None);
    assert_eq!(assign_sink_ids(&store, &["a"]).await, [1], "on a node that has the old config");
    assert_eq!(assign_sink_ids(&store, &["c<a"]).await, [1]);
}

async fn reused_name_gets_new_id(store: TestStore) {
    assign_sink_ids(&store, &["a"]).await;
    assign_sink_ids(&store, &["b<a"]).await;
    for _ in 0..2 {
        assert_eq!(assign_sink_ids(&store, &["a", "b<a"]).await, [2, 1]);
    }
}

async fn concurrent_assignment_gives_one_id_per_name(store: TestStore) {
    let name_lists = [["shared", "a"], ["shared", "b"], ["shared", "c"], ["shared", "d"]];
    let ids = join_all(name_lists.iter().map(|names| assign_sink_ids(&store, names))).await;
    assert!(ids.iter().all(|ids| ids[0] == 1), "{ids:?}");
    let mut unshared_ids: Vec<_> = ids.iter().map(|ids| ids[1]).collect();
    unshared_ids.sort_unstable();
    assert_eq!(unshared_ids, [2, 3, 4, 5]);
}

async fn sinks_with_pending_deliveries_use_current_names(store: TestStore) {
    assign_sink_ids(&store, &["a", "b"]).await;
    store
        .commit_events([build_test_event(1), build_test_event(2).with_queue(OTHER_QUEUE_ID)])
        .await;
    store.finish_attempt(2, DeliveryTransition::Delivered).await;
    assign_sink_ids(&store, &["c<a"]).await;
    assert_eq!(
        store.pending().list_sinks_with_pending_deliveries().await.unwrap(),
        [(SinkId(1), "c".into())]
    );
    assert_eq!(
        [store.get_delivery(1).await.sink_name, store.get_delivery(2).await.sink_name],
        ["c", "b"]
    );
}

async fn only_first_encryption_key_is_accepted(store: TestStore) {
    store.metadata().check_writable(NOW).await.unwrap();
    for (fingerprint, expected) in [("first", true), ("second", false), ("first", true)] {
        assert_eq!(store.metadata().claim_encryption_key(fingerprint).await.unwrap(), expected);
    }
}
