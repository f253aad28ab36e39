//! Detects the sinks whose settings in the config file changed while the relay was stopped.

use std::{collections::HashMap, sync::Arc};

use hookrelay_model::SinkId;
use hookrelay_registry::Registry;
use hookrelay_store::{Store, StoreError};
use parking_lot::Mutex;

use crate::delivery::QueueControl;

const METADATA_NAME: &str = "sink_fingerprints";

/// Two bytes of each fingerprint by sink id, which is too little to confirm a guessed secret.
type Fingerprints = HashMap<i64, [u8; 2]>;

pub struct SinkChangeDetector {
    store: Store,
    registry: Registry,
    queue_control: Arc<QueueControl>,
    /// `None` until the first check has succeeded.
    recorded_fingerprints: Mutex<Option<Fingerprints>>,
}

impl SinkChangeDetector {
    pub fn new(store: Store, registry: Registry, queue_control: Arc<QueueControl>) -> Self {
        Self { store, registry, queue_control, recorded_fingerprints: Mutex::default() }
    }

    /// Stores the current fingerprints. The first call also ends the waits of each sink whose stored
    /// fingerprint differs; the dispatcher detects later changes itself.
    pub async fn check_sinks(&self) -> Result<(), StoreError> {
        let (snapshot, mut fingerprints) = (self.registry.snapshot(), Fingerprints::new());
        for sink in snapshot.list_file_sink_ids().iter().filter_map(|id| snapshot.get_sink(*id)) {
            let [first_byte, second_byte, ..] = sink.config.fingerprint;
            fingerprints.insert(sink.id.0, [first_byte, second_byte]);
        }
        let mut previous_fingerprints = self.recorded_fingerprints.lock().clone();
        if previous_fingerprints.is_none() {
            let value = self.store.metadata().get_metadata(METADATA_NAME).await?;
            previous_fingerprints = value.and_then(|value| serde_json::from_str(&value).ok());
            for (sink_id, previous) in previous_fingerprints.iter().flatten() {
                if fingerprints.get(sink_id).is_some_and(|current| current != previous) {
                    self.queue_control.end_waits(SinkId(*sink_id)).await;
                }
            }
        }
        if previous_fingerprints.unwrap_or_default() != fingerprints {
            let value = serde_json::json!(fingerprints).to_string();
            self.store.metadata().set_metadata(METADATA_NAME, &value).await?;
        }
        *self.recorded_fingerprints.lock() = Some(fingerprints);
        Ok(())
    }
}
