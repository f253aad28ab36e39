//! Handles a request for a source that has not propagated to this node yet.

use std::{sync::Arc, time::Duration};

use hookrelay_api_types::ErrorCode;
use hookrelay_engine::DefinitionSync;
use hookrelay_registry::{Snapshot, SourceSelector};
use tokio::time::{Instant, sleep};

use crate::response::ApiError;

/// Half of GitHub's delivery timeout.
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Returns the latest snapshot once it contains the source that `source_selector` selects, or
/// immediately if no node has that source. The request waits instead of failing, because some
/// providers never retry.
pub async fn wait_for_source(
    definition_sync: &DefinitionSync,
    source_selector: SourceSelector<'_>,
) -> Result<Arc<Snapshot>, ApiError> {
    let deadline = Instant::now() + PROPAGATION_TIMEOUT;
    let lookup = definition_sync.has_source_on_any_node(source_selector);
    let source_exists = lookup.await.map_err(|_| ApiError::store_unavailable())?;
    loop {
        let snapshot = definition_sync.snapshot();
        if !source_exists || snapshot.resolve_source(source_selector).is_some() {
            return Ok(snapshot);
        }
        if Instant::now() >= deadline {
            return Err(ApiError::service_unavailable(
                ErrorCode::RollingOut,
                "this node does not have the source yet",
            ));
        }
        sleep(POLL_INTERVAL).await;
    }
}
