//! Bodies that are stored in chunks.

use hookrelay_model::{Acknowledgement, AcknowledgementReason, Secret};
use hookrelay_store::{DeliveryTransition, PruneTarget, Store};

use crate::support::*;

test_all_backends!(chunked_body_is_deleted_with_its_payload);

async fn chunked_body_is_deleted_with_its_payload(store: TestStore) {
    let body: Vec<u8> = (0..2_500_001u32).map(|number| (number % 251) as u8).collect();
    let [orphan, pruned, erased, pending, uncommitted] = [1, 2, 3, 4, 5];
    for number in 1..=5 {
        let (start, end) = body.split_at(300_000);
        store
            .chunked_bodies()
            .write_chunked_body(to_row_id(number), &[start, end], |_, chunk| Some(chunk))
            .await
            .unwrap();
    }
    assert_eq!(
        store.history().get_max_row_id().await.unwrap(),
        to_row_id(5),
        "chunked bodies reserve their row ids"
    );
    store.commit_events([pruned, erased, pending, 9].map(build_test_event)).await;
    let payloads = store.history().get_payloads(&[to_row_id(pruned)]).await.unwrap();
    assert!(payloads[&to_row_id(pruned)].decompress().unwrap().body == body);
    for number in [pruned, erased, 9] {
        store.finish_attempt(number, DeliveryTransition::Delivered).await;
    }
    let is_stored = async |number| {
        store
            .chunked_bodies()
            .read_chunked_body(to_row_id(number), |_, chunk| Some(chunk))
            .await
            .unwrap()
            .is_some()
    };

    let acknowledgement = Acknowledgement {
        reason: AcknowledgementReason::Obsolete,
        note: None,
        by: "admin".into(),
        at: NOW,
    };
    store
        .retention()
        .erase_events(&[to_row_id(erased)], &acknowledgement, &build_receipt(1))
        .await
        .unwrap();
    assert!(!is_stored(erased).await && is_stored(pruned).await);
    let mut next_row_id = 0;
    while let Some(result) = store
        .retention()
        .prune_batch(PruneTarget::Payloads, next_row_id..=to_row_id(9))
        .await
        .unwrap()
    {
        next_row_id = result.last_row_id + 1;
    }
    assert!(!is_stored(pruned).await && is_stored(uncommitted).await);
    store.chunked_bodies().delete_orphaned_bodies(to_row_id(uncommitted)).await.unwrap();
    assert!(!is_stored(orphan).await && is_stored(pending).await && is_stored(uncommitted).await);
}

fn generate_incompressible_body(length: usize) -> Vec<u8> {
    let mut body = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut body);
    body
}

#[tokio::test]
async fn body_larger_than_copy_batch_is_copied_to_postgres() {
    let (mut source, body) = (TestStore::create_sqlite(), generate_incompressible_body(17 << 20));
    let bodies = [(to_row_id(1), &body[..]), (to_row_id(2), &body[..9])];
    for (owner, body) in bodies {
        source
            .chunked_bodies()
            .write_chunked_body(owner, &[body], |_, chunk| Some(chunk))
            .await
            .unwrap();
    }
    let (data_directory, url) =
        (source.data_directory.take().unwrap(), Secret::new(&create_database("").await));
    drop(source);

    hookrelay_store::copy_to_postgres(data_directory.path(), &url, |_| {}).await.unwrap();
    let target = Store::open_postgres(&url).await.unwrap();
    for (owner, body) in bodies {
        assert!(
            target
                .chunked_bodies()
                .read_chunked_body(owner, |_, chunk| Some(chunk))
                .await
                .unwrap()
                .unwrap()
                == body
        );
    }
}

#[tokio::test]
async fn discarded_body_is_overwritten_on_disk() {
    let (store, body) = (TestStore::create_sqlite(), generate_incompressible_body(600_000));
    store
        .chunked_bodies()
        .write_chunked_body(to_row_id(1), &[&body], |_, chunk| Some(chunk))
        .await
        .unwrap();
    store.chunked_bodies().discard_chunked_bodies(&[to_row_id(1)]).await.unwrap();

    let store = store.reopen().await;
    let file =
        std::fs::read(store.data_directory.as_ref().unwrap().path().join("hookrelay.db")).unwrap();
    let samples: Vec<_> = body.chunks(100_000).map(|chunk| &chunk[50_000..50_016]).collect();
    assert!(!file.windows(16).any(|bytes| samples.contains(&bytes)));
}
