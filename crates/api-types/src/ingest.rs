//! The request and response bodies of `/ingest`.

use hookrelay_model::{EventId, Secret};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use utoipa::ToSchema;

/// One event for `/ingest`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with url, secret and payload")]
#[schema(as = Parcel)]
pub struct IngestEventInput<'a> {
    pub url: String,
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub secret: Option<Secret>,
    #[serde(borrow)]
    #[schema(value_type = Value)]
    pub payload: &'a RawValue,
    pub id: Option<String>,
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub tag: Option<String>,
    pub signature: Option<Value>,
}

/// An object if the request was an object, or an array if it was an array.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(untagged)]
#[schema(as = Sent)]
pub enum IngestResponse {
    One(IngestResult),
    Many(Vec<IngestResult>),
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SentItem)]
pub struct IngestResult {
    /// The `id` from the request if there was one, otherwise the event id.
    pub id: String,
    pub event_id: EventId,
    /// `queued`, or for a duplicate, the current status of the original event.
    pub status: String,
    pub duplicate: bool,
}
