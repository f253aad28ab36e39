//! Events, and the requests that erase their payloads.

use hookrelay_model::{Severity, Status, Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{deliveries::DeliveryView, filters::Filter};

/// `title`, `body` and `url` are null without the `payloads` grant.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct EventView {
    pub id: String,
    pub source: String,
    pub provider: String,
    #[serde(rename = "type")]
    pub event_type: String,
    pub title: Option<String>,
    pub body: Option<String>,
    pub url: Option<String>,
    pub severity: Severity,
    /// The id that the sender assigned to the event.
    pub sender_id: Option<String>,
    pub tag: Option<String>,
    pub occurred_at: Option<Time>,
    pub received_at: Time,
    /// The first of pending, dead and delivered that any delivery has; else filtered.
    pub status: Status,
    pub deliveries: Vec<DeliveryView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct EventIds {
    /// Event ids. Cannot be combined with a filter.
    pub ids: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = EventsToErase)]
pub struct BulkEraseRequest {
    #[serde(flatten)]
    pub ids: EventIds,
    #[serde(flatten)]
    pub filter: Filter,
}
