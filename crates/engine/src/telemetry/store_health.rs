//! Tracks whether the store accepts writes, for `/ready` and the `store-unavailable` signal.

use std::{sync::Arc, time::Duration};

use hookrelay_model::SignalCode;
use hookrelay_store::{Store, StoreError};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::signals::Signals;
use crate::clock::Clock;

const HEALTH_CACHE_TTL: Duration = Duration::from_millis(500);
const HEALTH_CHECK_TIMEOUT: Duration = Duration::from_millis(2500);

pub struct StoreHealth {
    store: Store,
    clock: Clock,
    signals: Arc<Signals>,
    /// The time of the last store write, and whether it succeeded.
    last_write: Mutex<Option<(Instant, bool)>>,
    health_check_lock: tokio::sync::Mutex<()>,
}

impl StoreHealth {
    pub(crate) fn new(store: Store, clock: Clock, signals: Arc<Signals>) -> Self {
        let (last_write, health_check_lock) = Default::default();
        Self { store, clock, signals, last_write, health_check_lock }
    }

    /// The readiness route is unauthenticated, so a write result newer than `HEALTH_CACHE_TTL` is
    /// reused instead of testing the store.
    pub async fn is_writable(&self) -> bool {
        let check = async {
            let _guard = self.health_check_lock.lock().await;
            let recent_write = self
                .last_write
                .lock()
                .filter(|(written_at, _)| written_at.elapsed() < HEALTH_CACHE_TTL);
            if let Some((_, succeeded)) = recent_write {
                return succeeded;
            }
            let result = self.store.metadata().check_writable(self.clock.now()).await;
            self.record_write_result(result.as_ref().err());
            result.is_ok()
        };
        timeout(HEALTH_CHECK_TIMEOUT, check).await.unwrap_or(false)
    }

    pub(crate) fn record_write_result(&self, error: Option<&StoreError>) {
        let previous_write = self.last_write.lock().replace((Instant::now(), error.is_none()));
        let signal = SignalCode::StoreUnavailable.into();
        match (error, previous_write) {
            (Some(error), _) => self.signals.raise(signal, error),
            (None, Some((_, false))) => self.signals.resolve(&signal),
            (None, _) => {}
        }
    }
}
