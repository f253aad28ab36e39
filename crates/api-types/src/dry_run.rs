//! Explaining an event, injecting a sample, verifying a source and testing a sink.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use hookrelay_model::{EventId, Reason, Severity, SignalCode, Status};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::deliveries::AttemptView;

/// A sample request. Without a body, the provider's built-in sample is used.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
#[schema(as = Specimen)]
pub struct SampleRequest {
    pub body: Option<String>,
    /// Alternative to `body` for binary content.
    pub body_base64: Option<String>,
    pub headers: BTreeMap<String, String>,
    /// The value of the event type header, for providers that send one.
    pub event_name: Option<String>,
}

impl SampleRequest {
    pub fn from_body(body: Vec<u8>) -> Self {
        match String::from_utf8(body) {
            Ok(text) => Self { body: Some(text), ..Self::default() },
            Err(error) => Self {
                body_base64: Some(BASE64_STANDARD.encode(error.as_bytes())),
                ..Self::default()
            },
        }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ExplainRequest {
    /// The source's name. With `eventId`, it defaults to that event's.
    pub source: Option<String>,
    /// Source settings to use instead of the saved ones. No secret is required.
    pub draft: Option<Value>,
    /// The id of a stored event to use instead of `request`.
    pub event_id: Option<String>,
    pub request: Option<SampleRequest>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub source: String,
    pub provider: String,
    pub enabled: bool,
    /// The number of events in the request. `events` may contain only the first few.
    pub count: usize,
    pub events: Vec<ExplainedEvent>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExplainedEvent {
    #[serde(rename = "type")]
    pub event_type: String,
    pub title: String,
    pub body: String,
    pub url: Option<String>,
    pub severity: Severity,
    /// The provider's id for the event.
    pub sender_id: Option<String>,
    /// Non-fatal errors that the event would raise.
    pub signals: Vec<ExplainedSignal>,
    pub deliveries: Vec<ExplainedDelivery>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct ExplainedSignal {
    pub code: SignalCode,
    pub sink: Option<String>,
    pub detail: String,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExplainedDelivery {
    pub sink: String,
    /// The initial status: pending, filtered or dead.
    pub status: Status,
    pub reason: Option<Reason>,
    /// A description of the rule that determined the status.
    pub rule: String,
    /// The digest window, if any. `request` is then a digest of only this event.
    pub digest: Option<String>,
    pub request: Option<RedactedRequest>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RedactedRequest {
    /// An HTTP method, `MAIL` or `LOG`.
    pub method: String,
    pub url: Option<String>,
    /// For an email, the SMTP envelope.
    pub headers: Vec<(String, String)>,
    /// Bytes that are not UTF-8 show as U+FFFD.
    pub body: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct InjectionResult {
    pub ok: bool,
    pub events: Vec<InjectedEvent>,
}

/// The result for one event of the request.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InjectedEvent {
    /// For a duplicate, the id of the original event.
    pub event_id: EventId,
    /// The number of deliveries that were queued.
    pub queued: usize,
    pub duplicate: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Verification {
    pub source: String,
    /// Whether the source accepts an authentic request and rejects a forged one.
    pub verified: bool,
    /// The reasons that verification failed.
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SinkTestResult {
    pub sink: String,
    pub delivered: bool,
    pub attempt: AttemptView,
    /// A hint on how to fix a failure.
    pub advice: Option<String>,
}
