//! Tracks whether this node is the leader, which is the running node with the lowest number.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use hookrelay_store::{Store, StoreError};

use crate::telemetry::Signals;

pub struct Leadership {
    store: Store,
    signals: Arc<Signals>,
    is_leader: AtomicBool,
}

impl Leadership {
    /// The node is not the leader until [`Leadership::refresh`] finds that it is.
    pub fn new(store: Store, signals: Arc<Signals>) -> Self {
        Self { store, signals, is_leader: false.into() }
    }

    pub fn is_leader(&self) -> bool {
        self.is_leader.load(Relaxed)
    }

    /// Keeps the last known role during a store outage, so that one node alerts about the outage.
    pub async fn refresh(&self) -> Result<(), StoreError> {
        if !self.signals.is_store_down() {
            self.is_leader.store(self.store.is_leader().await?, Relaxed);
        }
        Ok(())
    }
}
