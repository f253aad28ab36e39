//! Raises signals for the faults that the store detects in any of its operations.

use std::sync::Arc;

use hookrelay_model::SignalCode;
use hookrelay_store::{Store, StoreError};
use parking_lot::Mutex;

use crate::{
    clock::Clock,
    telemetry::{Signals, StoreHealth},
};

pub struct StoreMonitor {
    pub store: Store,
    pub clock: Clock,
    pub signals: Arc<Signals>,
    pub store_health: Arc<StoreHealth>,
    /// The input of the repair task.
    pub unrepaired_error: Arc<Mutex<Option<StoreError>>>,
}

impl StoreMonitor {
    pub async fn report_faults(&self) -> Result<(), StoreError> {
        if let Some(error) = self.store.take_damage_error() {
            self.signals.raise(SignalCode::StoreDamaged.into(), &error);
            *self.unrepaired_error.lock() = Some(error);
        }
        self.store
            .check_write_stall()
            .inspect_err(|error| self.store_health.record_write_result(Some(error)))
    }

    /// Resolves a `store-damaged` signal from before this start, unless the damage remains.
    pub async fn resolve_repaired_damage(self: Arc<Self>) {
        let signal = SignalCode::StoreDamaged.into();
        let Some(state) = self.signals.get_state(&signal).filter(|state| state.is_open()) else {
            return;
        };
        let started_at = self.clock.now();
        // The signal may have been raised again during the check.
        if self.store.check_integrity().await.is_ok()
            && self.signals.get_state(&signal) == Some(state)
        {
            self.signals.resolve_as_of(&signal, started_at);
        }
    }
}
