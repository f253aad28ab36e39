//! Key rotation finds every encrypted column, and each value has its own location.

use std::{cell::RefCell, collections::BTreeSet};

use hookrelay_model::{SourceId, Time};
use hookrelay_store::{CiphertextLocation, EncryptedRecord, RejectedRecord, Revision};

use crate::support::*;

test_all_backends!(
    rotation_visits_every_encrypted_column,
    replaced_secret_is_encrypted_per_event,
    each_body_chunk_has_its_own_location
);

/// The binary columns that are not encrypted with the store's key.
const UNROTATED_COLUMNS: [&str; 9] = [
    "dedupe_keys.content_hash",
    "dedupe_keys.hash",
    "key_buckets.entries",
    "key_log.entries",
    "key_runs.filter",
    "large_bodies.packed",
    "payloads.packed",
    "single_use.body_hash",
    "single_use.token",
];

async fn list_binary_columns(store: &TestStore) -> BTreeSet<String> {
    if let Some(url) = &store.postgres_url {
        let sql = "SELECT table_name || '.' || column_name AS name FROM information_schema.columns
                   WHERE table_schema = current_schema() AND data_type = 'bytea'";
        let rows = connect_to_postgres(url).await.query(sql, &[]).await.unwrap();
        return rows.iter().map(|row| row.get("name")).collect();
    }
    let path = store.data_directory.as_ref().unwrap().path().join("hookrelay.db");
    let connection = rusqlite::Connection::open(path).unwrap();
    let sql =
        "SELECT t.name || '.' || c.name AS name FROM sqlite_schema t, pragma_table_info(t.name) c
               WHERE t.type = 'table' AND c.type = 'BLOB'";
    let mut statement = connection.prepare(sql).unwrap();
    statement.query_map([], |row| row.get("name")).unwrap().map(Result::unwrap).collect()
}

/// Returns the associated data of `location`, as a fake ciphertext.
fn encode_location(location: &CiphertextLocation) -> Option<Vec<u8>> {
    Some(location.as_associated_data().into())
}

async fn rotation_visits_every_encrypted_column(store: TestStore) {
    let build_record = |key: &str, ciphertext| EncryptedRecord {
        kind: "sink".into(),
        key: key.into(),
        revision: 1,
        ciphertext,
    };
    let records = vec![build_record("12", Some(vec![1])), build_record("13", None)];
    let revision = Revision { number: 1, records, ..Revision::default() };
    store.records().commit_revision(&revision, &build_receipt(1), 1).await.unwrap();
    store.plans().add_plan("plan", "admin", &[1], (NOW, Time::NEVER)).await.unwrap();
    store.sessions().add_session("hash", &[1], NOW, Time::NEVER).await.unwrap();
    let rejected_record = RejectedRecord {
        row_id: 5,
        source_id: SourceId(1),
        received_at: NOW,
        size_bytes: 1,
        client_ip: "shop".into(),
        reason: String::new(),
    };
    store
        .rejected_requests()
        .update_quarantine(vec![(rejected_record, vec![1])], &[])
        .await
        .unwrap();
    store.commit_events([build_test_event(1).with_ingest_tag("tag"), build_test_event(2)]).await;

    let visited_locations = RefCell::new(Vec::new());
    let reencrypt = |location: &CiphertextLocation, _: &[u8]| {
        visited_locations.borrow_mut().push(location.clone());
        encode_location(location)
    };
    assert_eq!(store.ciphertexts().reencrypt_all(reencrypt).await.unwrap(), 6);
    let expected = [
        CiphertextLocation::for_record("sink", "12"),
        CiphertextLocation::for_plan("plan"),
        CiphertextLocation::for_session("hash"),
        CiphertextLocation::for_rejected_request(5),
        CiphertextLocation::for_ingest_url(to_row_id(1)),
        CiphertextLocation::for_ingest_secret(to_row_id(1)),
    ];
    assert_eq!(visited_locations.take(), expected);
    assert_eq!(expected[0].as_associated_data(), b"records.sealed 4:sink 2:12");

    let find_stale = |location: &CiphertextLocation, value: &[u8]| {
        encode_location(location).filter(|expected| expected != value)
    };
    assert_eq!(store.ciphertexts().reencrypt_all(find_stale).await.unwrap(), 0);

    let to_column = |location: CiphertextLocation| {
        String::from_utf8_lossy(location.as_associated_data()).split(' ').next().unwrap().to_owned()
    };
    let mut encrypted_columns = list_binary_columns(&store).await;
    encrypted_columns.retain(|column| !UNROTATED_COLUMNS.contains(&column.as_str()));
    assert_eq!(
        encrypted_columns,
        expected.map(to_column).into(),
        "add a new binary column to ROTATED_COLUMNS and this test, or to UNROTATED_COLUMNS"
    );
}

async fn replaced_secret_is_encrypted_per_event(store: TestStore) {
    let numbers: Vec<i64> = (1..=450).collect();
    store
        .commit_events(
            numbers.iter().map(|number| build_test_event(*number).with_ingest_tag("tag")),
        )
        .await;
    let deliveries = to_delivery_refs(&numbers);
    assert_eq!(
        store.transitions().replace_ingest_secret(&deliveries, encode_location).await.unwrap(),
        450
    );
    let events = store.history().list_events(&Default::default(), FULL_PAGE).await.unwrap();
    assert_eq!(events.len(), 450);
    for event in events {
        let location = CiphertextLocation::for_ingest_secret(event.id.row_id);
        assert_eq!(event.destination.unwrap().encrypted_secret, location.as_associated_data());
    }
}

async fn each_body_chunk_has_its_own_location(store: TestStore) {
    let encrypt = |location: &CiphertextLocation, chunk: Vec<u8>| {
        Some([location.as_associated_data(), &chunk].concat())
    };
    let decrypt = |location: &CiphertextLocation, chunk: Vec<u8>| {
        chunk.strip_prefix(location.as_associated_data()).map(Vec::from)
    };
    let chunked_bodies = store.chunked_bodies();
    chunked_bodies.write_chunked_body(1, &[b"one", b"two"], encrypt).await.unwrap();
    assert_eq!(chunked_bodies.read_chunked_body(1, decrypt).await.unwrap().unwrap(), "onetwo");
    store
        .execute_sql(
            "UPDATE large_bodies SET packed = (SELECT packed FROM large_bodies WHERE start = 0)",
        )
        .await;
    assert_eq!(chunked_bodies.read_chunked_body(1, decrypt).await.unwrap(), None);
}
