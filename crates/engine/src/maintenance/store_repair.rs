//! Rebuilds the damaged parts of the store that can be derived from other parts.

use std::{sync::Arc, time::Duration};

use hookrelay_store::{Store, StoreError};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    delivery::DispatcherHandle,
    task::{LastRun, Task},
};

/// Damage that cannot be repaired is reported again and again, and each search reads whole tables.
const IDLE_TIME_FACTOR: u32 = 20;

pub struct StoreRepairTask {
    store: Store,
    dispatcher: DispatcherHandle,
    /// The latest [`StoreError::Damaged`] since the previous run.
    pub unrepaired_error: Arc<Mutex<Option<StoreError>>>,
}

impl StoreRepairTask {
    pub fn new(store: Store, dispatcher: DispatcherHandle) -> Self {
        Self { store, dispatcher, unrepaired_error: Arc::default() }
    }
}

impl Task for StoreRepairTask {
    async fn run(&mut self) -> Result<(), StoreError> {
        let Some(error) = self.unrepaired_error.lock().take() else { return Ok(()) };
        let result = self.store.repair_damage(&error).await;
        self.dispatcher.request_full_poll();
        result.inspect_err(|error| tracing::warn!(%error, "could not repair the database"))
    }

    async fn wait_for_next_run(&mut self, interval: Duration, last_run: LastRun) {
        sleep(interval.max(last_run.duration * IDLE_TIME_FACTOR)).await;
    }
}
