use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{EnumString, FromRepr, IntoStaticStr};

use crate::Time;

/// The status of a delivery. The discriminants are stored in the database.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    FromRepr,
    IntoStaticStr,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[repr(i64)]
pub enum Status {
    Pending = 0,
    Delivered = 1,
    Dead = 2,
    Filtered = 3,
}

/// Why a delivery is dead or filtered.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    strum::VariantNames,
    utoipa::ToSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    RecordOnly,
    SourceFilter,
    RouteFilter,
    TemplateSkip,
    /// The event has the same content as an earlier event.
    Duplicate,
    /// The receiver returned a non-retryable response.
    Rejected,
    RetriesExhausted,
    /// The circuit breaker stayed open for too long.
    SinkUnreachable,
    AddressBlocked,
    Cancelled,
    /// Sending it would have made it arrive after a later event with its order key.
    OutOfOrder,
    ExpressionFailed,
    TemplateFailed,
    /// The stored payload or destination could not be decoded or decrypted.
    Unreadable,
}

impl Reason {
    pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;
}

/// One delivery attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attempt {
    pub started_at: Time,
    pub duration: Duration,
    /// The HTTP or SMTP status code, if there was a response.
    pub status_code: Option<u16>,
    pub error_kind: Option<ErrorKind>,
    /// The error message. It never contains a credential.
    pub error: Option<String>,
    /// The beginning of the response body.
    pub response_body: Option<String>,
}

/// The stage at which an attempt failed without a response.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ErrorKind {
    Dns,
    Connect,
    Proxy,
    Tls,
    Timeout,
    /// The connection was lost, or the response was not valid HTTP.
    Network,
    /// No OAuth2 token could be obtained.
    Auth,
    /// The address filter rejected the destination.
    Blocked,
}

/// Classifies the result of an attempt, for the retry decision and the circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ResponseClass {
    Delivered,
    /// 429: delays the whole destination queue, and does not count as an attempt.
    Throttled,
    /// 408, 425: retryable. Counts as a sink failure.
    Busy,
    /// 500: retryable. The cause may be the sink or the payload.
    InternalError,
    /// Any other 5xx: retryable. Counts as a sink failure.
    Unavailable,
    /// No response: retryable. Counts as a sink failure.
    Unreachable,
    /// 3xx, 401, 403, 404, 410: retryable, because the sink's URL or credentials are probably wrong.
    EndpointRejected,
    /// Any other status: not retryable. The payload is probably invalid.
    PayloadRejected,
}

impl ResponseClass {
    pub fn from_status(status_code: u16) -> Self {
        match status_code {
            200..=299 => Self::Delivered,
            429 => Self::Throttled,
            408 | 425 => Self::Busy,
            500 => Self::InternalError,
            501..=599 => Self::Unavailable,
            300..=399 | 401 | 403 | 404 | 410 => Self::EndpointRejected,
            _ => Self::PayloadRejected,
        }
    }

    /// Returns whether the response may mean that the sink fails for every delivery.
    pub fn is_sink_failure(self) -> bool {
        !matches!(self, Self::Delivered | Self::Throttled | Self::PayloadRejected)
    }
}
