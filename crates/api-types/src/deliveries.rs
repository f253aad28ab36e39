//! Deliveries, their attempts, and the requests that replay or acknowledge them.

use hookrelay_model::{
    Acknowledgement, AcknowledgementReason, DeliveryId, ErrorKind, EventId, Reason, Secret, Status,
    Time,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::filters::Filter;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DeliveryView {
    pub id: DeliveryId,
    pub event_id: EventId,
    pub source: String,
    pub sink: String,
    pub tag: Option<String>,
    pub status: Status,
    pub reason: Option<Reason>,
    /// The rule that filtered the delivery.
    pub rule: Option<String>,
    pub attempts: u32,
    pub replays: u32,
    /// Null once settled, and while it waits for another delivery.
    pub next_attempt_at: Option<Time>,
    pub last_error: Option<String>,
    /// The digest leader: the delivery whose message includes this one.
    pub folded_into: Option<DeliveryId>,
    pub created_at: Time,
    /// Set if a dead delivery has been acknowledged.
    pub acknowledgement: Option<Acknowledgement>,
    /// Oldest first. Omitted in lists of deliveries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recent_attempts: Option<Vec<AttemptView>>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AttemptView {
    pub number: u32,
    pub started_at: Time,
    pub duration_ms: f64,
    pub status_code: Option<u16>,
    pub error_kind: Option<ErrorKind>,
    pub error: Option<String>,
    /// Null without the `payloads` grant.
    pub reply: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Totals)]
pub struct DeliveryTotals {
    pub pending: i64,
    pub delivered: i64,
    pub dead: i64,
    pub filtered: i64,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = DeadLetters)]
pub struct DeadLetterList {
    pub ok: bool,
    /// The total number of matches on all pages.
    pub count: usize,
    pub items: Vec<DeadLetterView>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DeadLetterView {
    #[serde(flatten)]
    pub delivery: DeliveryView,
    /// `lastError`, or `reason` if there is none.
    pub error: String,
}

impl From<DeliveryView> for DeadLetterView {
    fn from(delivery: DeliveryView) -> Self {
        let error = delivery.last_error.as_deref().or(delivery.reason.map(Into::into));
        Self { error: error.unwrap_or_default().into(), delivery }
    }
}

/// Dead deliveries that need attention, for one sink and reason.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = DeadGroupView)]
pub struct DeadLetterGroupView {
    pub sink: String,
    pub reason: Option<Reason>,
    pub count: u64,
    pub first_died_at: Time,
    pub last_died_at: Time,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = NewSecret)]
pub struct SecretOverride {
    /// A corrected secret, for deliveries of `/ingest`.
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub secret: Option<Secret>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Again)]
pub struct ReplayRequest {
    /// Replay it even if it was delivered, or if a later event with its order key was.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
    /// A corrected secret, for a delivery of `/ingest`.
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub secret: Option<Secret>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = AllAgain)]
pub struct BulkReplayRequest {
    #[serde(flatten)]
    pub filter: Filter,
    #[serde(flatten)]
    pub secret: SecretOverride,
    #[serde(flatten)]
    pub options: ReplayOptions,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReplayOptions {
    /// Also replay a delivery that would arrive after a later event with its order key.
    #[serde(default)]
    pub force: bool,
    /// Also replay the deliveries that were acknowledged or cancelled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub include_resolved: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = OfSource)]
pub struct ReverifyRequest {
    pub source: Option<String>,
    /// Deliver a request even if it would arrive after a later event with its order key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub force: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Remark)]
pub struct AcknowledgementInput {
    pub reason: AcknowledgementReason,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = RemarkOnAll)]
pub struct BulkAcknowledgeRequest {
    #[serde(flatten)]
    pub acknowledgement: AcknowledgementInput,
    #[serde(flatten)]
    pub filter: Filter,
}
