//! A pending delivery and its event, in memory.

use std::sync::Arc;

use hookrelay_model::{DeliveryId, Payload};
use hookrelay_store::{DeliveryProgress, EventRecord};

use super::url_target::UrlTarget;

/// An event with its uncompressed payload, shared by all of its deliveries.
pub struct LoadedEvent {
    pub event: Arc<EventRecord>,
    pub payload: Payload,
    /// The destination of an `/ingest` event.
    pub url_target: Option<UrlTarget>,
}

/// A pending delivery with everything that an attempt needs.
pub struct Job {
    pub id: DeliveryId,
    pub order_key: Option<i64>,
    pub progress: DeliveryProgress,
    /// The payload size in bytes.
    pub size_bytes: usize,
    /// The event, or the reason that it could not be loaded.
    pub loaded_event: Result<Arc<LoadedEvent>, String>,
    /// Whether the job was read from the store, in which case a backlog may follow it.
    pub was_loaded_from_store: bool,
}

impl Job {
    pub fn new(
        id: DeliveryId,
        order_key: Option<i64>,
        progress: DeliveryProgress,
        loaded_event: Arc<LoadedEvent>,
    ) -> Self {
        Self {
            id,
            order_key,
            progress,
            size_bytes: loaded_event.event.size_bytes,
            loaded_event: Ok(loaded_event),
            was_loaded_from_store: false,
        }
    }

    pub fn origin_hash(&self) -> Option<u64> {
        Some(self.loaded_event.as_ref().ok()?.url_target.as_ref()?.origin_hash)
    }
}
