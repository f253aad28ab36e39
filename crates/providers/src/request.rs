//! The input and output types of a verifier.

use bytes::Bytes;
use hookrelay_model::{Json, Payload};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use crate::VerificationError;

pub(crate) type ProviderResponse = http::Response<Bytes>;

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a Method,
    /// The URL that the client requested, including the query. Required only if the signature
    /// covers the URL.
    pub url: &'a str,
    /// Without the leading `?`.
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    /// Decompressed, if the request was compressed.
    pub body: &'a Bytes,
}

impl<'a> Request<'a> {
    /// Returns the value of the header `name`, or `None` if it is absent or blank.
    pub(crate) fn get_header(&self, name: &str) -> Option<&'a str> {
        let value = str::from_utf8(self.headers.get(name)?.as_bytes()).ok()?;
        Some(value.trim_ascii()).filter(|value| !value.is_empty())
    }
}

#[derive(Debug)]
pub enum ReceiveOutcome {
    /// Send this response and store nothing.
    Handshake(ProviderResponse),
    /// Store `events`, which is never empty. `response`, if set, replaces the default response.
    Events { events: Vec<ReceivedEvent>, response: Option<ProviderResponse> },
}

#[derive(Clone, Debug)]
pub struct ReceivedEvent {
    /// The request with credentials removed. For a batch item, the body is that item's exact bytes.
    pub payload: Payload,
    /// The result of [`Provider::parse_payload`](crate::Provider::parse_payload) for `payload`.
    pub json: Json,
    /// The id that the provider assigned to the event, for display.
    pub provider_event_id: Option<String>,
    pub dedupe_rule: DedupeRule,
    /// A token whose signature does not cover the body. It must be rejected if it is reused with a
    /// different body.
    pub single_use_token: Option<String>,
}

/// How to decide whether an event is a duplicate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DedupeRule {
    /// A duplicate of any event that has the same source and this id.
    EventId(Vec<u8>),
    /// A duplicate of any event that has the same source and this content hash.
    Content([u8; 32]),
    /// A duplicate only if the source's latest event with `resource_id` has this `content_hash`.
    LatestContent { resource_id: String, content_hash: [u8; 32] },
    /// Never a duplicate.
    Unique,
}

/// Why a request was rejected. The message contains no secret and no request data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReceiveError {
    #[error(transparent)]
    Unverified(#[from] VerificationError),
    #[error("{0}")]
    Invalid(String),
    #[error("this provider does not accept this HTTP method")]
    MethodNotAllowed,
    #[error("the sender is not in this source's `allowed_senders`")]
    SenderNotAllowed,
}

pub(crate) const CONTENT_TYPE_JSON: &str = "application/json";
pub(crate) const CONTENT_TYPE_TEXT: &str = "text/plain; charset=utf-8";

pub(crate) fn build_response(
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> ProviderResponse {
    let mut response = ProviderResponse::new(body.into());
    response.headers_mut().extend([
        (header::CONTENT_TYPE, HeaderValue::from_static(content_type)),
        // Some handshakes echo text from the request.
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ]);
    response
}

pub(crate) fn build_no_content_response() -> ProviderResponse {
    let mut response = build_response(CONTENT_TYPE_JSON, "");
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}
