//! Encryption key rotation.
//!
//! The store lists the fingerprints of all keys that its values may be encrypted with, and nodes
//! encrypt with the first. The list is valid after every step, so a crash loses no data.

use std::{sync::Arc, time::Duration};

use hookrelay_model::IdGenerator;
use hookrelay_registry::{ConfigureError, Keyring};
use hookrelay_store::{Receipt, Store, StoreError};
use tokio::time::sleep;

use crate::{clock::Clock, task::Task};

const ACTIVE_KEYS_METADATA_KEY: &str = "key";
/// Metadata key prefix, followed by a node number. The value is the node's active fingerprint, then
/// all of its fingerprints.
const NODE_KEYS_PREFIX: &str = "held-by:";
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_NODE_POLL_COUNT: u32 = 15;
/// Longer than the commit timeout, so that commits using the old key have finished.
const COMMIT_GRACE_PERIOD: Duration = Duration::from_secs(3);

async fn get_active_fingerprints(store: &Store) -> Result<String, StoreError> {
    Ok(store
        .metadata()
        .list_metadata_by_prefix(ACTIVE_KEYS_METADATA_KEY)
        .await?
        .remove("")
        .unwrap_or_default())
}

/// Makes `keyring` encrypt with the store's active key. A new store adopts the keyring's newest
/// key.
pub async fn select_store_key(store: &Store, keyring: &Keyring) -> Result<(), ConfigureError> {
    if try_select_store_key(store, keyring).await? { Ok(()) } else { Err(ConfigureError::WrongKey) }
}

pub async fn try_select_store_key(store: &Store, keyring: &Keyring) -> Result<bool, StoreError> {
    Ok(store.metadata().claim_encryption_key(keyring.active_fingerprint()).await?
        || keyring.select_active_key(&get_active_fingerprints(store).await?))
}

/// In a cluster, follows key rotations and reports this node's keys.
pub struct KeyReporter {
    store: Store,
    keyring: Arc<Keyring>,
    id_generator: Arc<IdGenerator>,
    /// The metadata name and value that were last written.
    last_report: Option<(String, String)>,
}

impl KeyReporter {
    pub fn new(store: Store, keyring: Arc<Keyring>, id_generator: Arc<IdGenerator>) -> Self {
        Self { store, keyring, id_generator, last_report: None }
    }
}

impl Task for KeyReporter {
    async fn run(&mut self) -> Result<(), StoreError> {
        let Self { store, keyring, id_generator, last_report } = self;
        if keyring.fingerprints().count() > 1 {
            keyring.select_active_key(&get_active_fingerprints(store).await?);
        }
        let fingerprints: Vec<_> =
            [keyring.active_fingerprint()].into_iter().chain(keyring.fingerprints()).collect();
        let report =
            (format!("{NODE_KEYS_PREFIX}{}", id_generator.node_number()), fingerprints.join(" "));
        if last_report.as_ref() != Some(&report) {
            *last_report = None;
            store.metadata().set_metadata(&report.0, &report.1).await?;
            *last_report = Some(report);
        }
        Ok(())
    }
}

/// Returns the key report of each running node.
async fn list_node_reports(store: &Store) -> Result<Vec<String>, StoreError> {
    let (node_numbers, mut reports_by_node) = (
        store.metadata().list_running_nodes().await?,
        store.metadata().list_metadata_by_prefix(NODE_KEYS_PREFIX).await?,
    );
    Ok(node_numbers
        .iter()
        .map(|node_number| reports_by_node.remove(&node_number.to_string()).unwrap_or_default())
        .collect())
}

/// Waits until the report of every running node satisfies `predicate`, and returns whether any node
/// is running.
async fn wait_for_all_nodes(
    store: &Store,
    predicate: impl Fn(&str) -> bool,
    max_poll_count: u32,
) -> Result<bool, StoreError> {
    for _ in 0..max_poll_count {
        let reports = list_node_reports(store).await?;
        if reports.iter().all(|report| predicate(report)) {
            return Ok(!reports.is_empty());
        }
        sleep(POLL_INTERVAL).await;
    }
    Err(StoreError::Configuration(
        "a running node lacks the new key. Restart every node with both keys, in its file `key` \
         or as HOOKRELAY_KEY=NEW,OLD, then run this again"
            .into(),
    ))
}

/// Re-encrypts all stored values with the newest key in `keyring`, and returns the number of values
/// changed.
pub async fn rotate_key(store: &Store, keyring: &Keyring) -> Result<u64, ConfigureError> {
    select_store_key(store, keyring).await?;
    let (new_fingerprint, old_fingerprints) =
        (keyring.fingerprints().next().unwrap_or_default(), get_active_fingerprints(store).await?);
    wait_for_all_nodes(store, |report| report.contains(new_fingerprint), 2).await?;
    let all_fingerprints = [new_fingerprint]
        .into_iter()
        .chain(old_fingerprints.split(' ').filter(|fingerprint| *fingerprint != new_fingerprint));
    store
        .metadata()
        .set_metadata(ACTIVE_KEYS_METADATA_KEY, &all_fingerprints.collect::<Vec<_>>().join(" "))
        .await?;
    keyring.select_active_key(new_fingerprint);
    if wait_for_all_nodes(store, |report| report.starts_with(new_fingerprint), MAX_NODE_POLL_COUNT)
        .await?
    {
        sleep(COMMIT_GRACE_PERIOD).await;
    }
    let mut total_count = 0;
    while let reencrypted_count @ 1.. = store
        .ciphertexts()
        .reencrypt_all(|location, ciphertext| keyring.reencrypt(location, ciphertext))
        .await?
    {
        total_count += reencrypted_count;
    }
    store.metadata().set_metadata(ACTIVE_KEYS_METADATA_KEY, new_fingerprint).await?;

    let clock = Clock::default();
    let receipt = Receipt {
        row_id: IdGenerator::default().next_event_id(clock.now_micros(), 1).row_id,
        applied_at: clock.now(),
        principal: "hookrelay".into(),
        change_json: r#"{"kind":"rotate-key"}"#.into(),
        ..Receipt::default()
    };
    store.receipts().upsert_receipt(&receipt, total_count).await?;
    Ok(total_count)
}
