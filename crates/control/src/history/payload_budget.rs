//! Limits the memory of the payloads that API and dashboard requests hold at the same time.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

use crate::error::Error;

/// The capacity of each budget. A larger payload takes the whole budget.
const BUDGET_BYTES: usize = 26 << 20;
const LARGE_PAYLOAD_BYTES: usize = 1 << 20;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(60);

/// The client decides how long a download takes. Downloads therefore have their own budgets, so
/// that a slow one delays no search, and a large one delays no small one.
pub(crate) struct PayloadBudget {
    processing: Arc<Semaphore>,
    small_downloads: Arc<Semaphore>,
    large_downloads: Arc<Semaphore>,
}

impl Default for PayloadBudget {
    fn default() -> Self {
        let [processing, small_downloads, large_downloads] =
            [(); 3].map(|()| Arc::new(Semaphore::new(BUDGET_BYTES)));
        Self { processing, small_downloads, large_downloads }
    }
}

impl PayloadBudget {
    /// Reserves memory for payloads that are dropped before the response is sent.
    pub(crate) async fn acquire_for_processing(
        &self,
        size_bytes: usize,
    ) -> Result<OwnedSemaphorePermit, Error> {
        acquire_bytes(&self.processing, size_bytes).await
    }

    /// Reserves memory for a payload that is sent to the client. See [`attach_permit`].
    pub(crate) async fn acquire_for_download(
        &self,
        size_bytes: usize,
    ) -> Result<OwnedSemaphorePermit, Error> {
        match size_bytes > LARGE_PAYLOAD_BYTES {
            true => acquire_bytes(&self.large_downloads, size_bytes).await,
            false => acquire_bytes(&self.small_downloads, size_bytes).await,
        }
    }
}

async fn acquire_bytes(
    budget: &Arc<Semaphore>,
    size_bytes: usize,
) -> Result<OwnedSemaphorePermit, Error> {
    let acquisition = budget.clone().acquire_many_owned(size_bytes.min(BUDGET_BYTES) as u32);
    match timeout(ACQUIRE_TIMEOUT, acquisition).await {
        Ok(Ok(permit)) => Ok(permit),
        _ => Err(Error::Overloaded),
    }
}

/// Returns `body` as a buffer that holds `permit` until its last reference is dropped.
pub(crate) fn attach_permit(body: Bytes, permit: OwnedSemaphorePermit) -> Bytes {
    struct BodyWithPermit {
        body: Bytes,
        _permit: OwnedSemaphorePermit,
    }

    impl AsRef<[u8]> for BodyWithPermit {
        fn as_ref(&self) -> &[u8] {
            &self.body
        }
    }

    Bytes::from_owner(BodyWithPermit { body, _permit: permit })
}
