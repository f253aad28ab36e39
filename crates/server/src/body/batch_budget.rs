//! Limits the memory of requests that become many events. It can be a thousand times their size.

use http::HeaderMap;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::acquire_permits;
use crate::response::ApiError;

const BUDGET_BYTES: usize = 32 << 20;
/// The approximate memory use of one event and its deliveries, without its payload.
const EVENT_OVERHEAD_BYTES: usize = 2 << 10;

pub struct BatchBudget(Semaphore);

impl BatchBudget {
    pub(super) fn new() -> Self {
        Self(Semaphore::new(BUDGET_BYTES))
    }

    /// Reserves memory for the events in the JSON array `body`. Each of them gets a copy of
    /// `shared_headers` and `shared_query`.
    pub async fn acquire_memory(
        &self,
        body: &[u8],
        shared_headers: &HeaderMap,
        shared_query: &str,
    ) -> Result<SemaphorePermit<'_>, ApiError> {
        let header_sizes =
            shared_headers.iter().map(|(name, value)| name.as_str().len() + value.len());
        // An event is held both compressed and uncompressed.
        let event_bytes =
            EVENT_OVERHEAD_BYTES + 2 * (header_sizes.sum::<usize>() + shared_query.len());
        // Each event is an object, so this is an upper bound that needs no parsing.
        let event_count = memchr::memchr_iter(b'{', body).take(BUDGET_BYTES / event_bytes).count();
        acquire_permits(&self.0, event_count * event_bytes).await
    }
}
