use hookrelay_model::{SinkId, Time};
use hookrelay_store::{
    DefinitionKind, EncryptedRecord, Receipt, ReceiptFilter, Revision, StoreError,
};

use crate::support::*;

test_all_backends!(
    revisions_commit_in_sequence_and_update_names,
    plans_are_visible_to_their_principal_until_expiry,
    receipt_accumulates_affected_count,
    metadata_is_found_by_prefix,
);

fn build_revision(number: i64, key: &str, ciphertext: Option<&[u8]>) -> Revision {
    let (kind, key, ciphertext) = ("sink".into(), key.into(), ciphertext.map(Vec::from));
    let records = vec![EncryptedRecord { kind, key, revision: number, ciphertext }];
    Revision { number, records, ..Revision::default() }
}

async fn revisions_commit_in_sequence_and_update_names(store: TestStore) {
    let commit_revision = async |revision: Revision| {
        store.records().commit_revision(&revision, &build_receipt(revision.number), 1).await
    };
    let list_records_after = async |revision| {
        let records = store.records().list_records_after(revision).await.unwrap().into_iter();
        records.map(|record| (record.key, record.ciphertext)).collect::<Vec<_>>()
    };
    let build_names = |name: &str| vec![(DefinitionKind::Sink, name.into(), 1)];
    commit_revision(Revision { new_names: build_names("a"), ..build_revision(1, "1", Some(b"x")) })
        .await
        .unwrap();
    for out_of_sequence in [build_revision(1, "2", None), build_revision(3, "2", None)] {
        std::assert_matches!(commit_revision(out_of_sequence).await, Err(StoreError::Rejected(_)));
    }
    assert_eq!(list_records_after(0).await, [("1".into(), Some(b"x".into()))]);

    commit_revision(Revision { renames: build_names("b"), ..build_revision(2, "1", Some(b"y")) })
        .await
        .unwrap();
    let current_ids =
        store.names().get_current_ids(DefinitionKind::Sink, &["a", "b", "c"]).await.unwrap();
    assert_eq!(current_ids, ([("b".into(), 1)].into(), 1));

    store.pauses().set_sink_paused(SinkId(1), true, &build_receipt(9)).await.unwrap();
    commit_revision(Revision { removed_sink_ids: vec![1], ..build_revision(3, "1", None) })
        .await
        .unwrap();
    assert_eq!(list_records_after(2).await, [("1".into(), None)]);
    assert_eq!(list_records_after(3).await, []);
    assert!(store.pauses().list_paused_sinks().await.unwrap().is_empty());
}

async fn plans_are_visible_to_their_principal_until_expiry(store: TestStore) {
    for (id, principal, expires_at) in [("a", "me", 10), ("b", "me", 20), ("c", "you", 20)] {
        store
            .plans()
            .add_plan(id, principal, id.as_bytes(), (Time(0), Time(expires_at)))
            .await
            .unwrap();
    }
    let list_own_plans = async |id, now| {
        let plans = store.plans().list_plans("me", id, Time(now), 9).await.unwrap();
        assert!(plans.iter().all(|(id, ciphertext)| id.as_bytes() == ciphertext));
        plans.into_iter().flat_map(|(_, ciphertext)| ciphertext).collect::<Vec<_>>()
    };
    assert_eq!(list_own_plans(None, 0).await, b"ba");
    assert_eq!(list_own_plans(None, 10).await, b"b");
    assert_eq!(list_own_plans(Some("a"), 0).await, b"a");
    assert_eq!(list_own_plans(Some("c"), 0).await, b"");
}

async fn receipt_accumulates_affected_count(store: TestStore) {
    store.commit_events((1..=3).map(build_test_event)).await;
    for numbers in [&[1, 2][..], &[2, 3]] {
        let reason = hookrelay_model::Reason::Cancelled;
        store
            .transitions()
            .abandon_deliveries(&to_delivery_refs(numbers), reason, NOW, Some(&build_receipt(1)))
            .await
            .unwrap();
    }
    let plan_receipt =
        Receipt { principal: "app".into(), plan_id: Some("p".into()), ..build_receipt(2) };
    store.receipts().upsert_receipt(&plan_receipt, 7).await.unwrap();

    let default_filter = ReceiptFilter::default();
    for (filter, expected) in [
        (default_filter, &[(2, 7), (1, 3)][..]),
        (ReceiptFilter { row_id: Some(1), ..default_filter }, &[(1, 3)]),
        (ReceiptFilter { principal: Some("app"), ..default_filter }, &[(2, 7)]),
        (ReceiptFilter { plan_id: Some("p"), ..default_filter }, &[(2, 7)]),
    ] {
        let receipts = store.receipts().list_receipts(filter, FULL_PAGE).await.unwrap();
        assert_eq!(
            receipts.iter().map(|(receipt, count)| (receipt.row_id, *count)).collect::<Vec<_>>(),
            expected
        );
    }
}

async fn metadata_is_found_by_prefix(store: TestStore) {
    for (name, value) in [("a_b:1", "old"), ("a_b:1", "new"), ("axb:2", "other")] {
        store.metadata().set_metadata(name, value).await.unwrap();
    }
    assert_eq!(
        store.metadata().list_metadata_by_prefix("a_b:").await.unwrap(),
        [("1".into(), "new".into())].into()
    );
}
