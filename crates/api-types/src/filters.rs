//! The query parameters that filter, search and paginate lists.

use hookrelay_model::{Flag, Reason, Severity, Status, Time};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

/// All fields that are set must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams, ToSchema)]
#[into_params(parameter_in = Query)]
pub struct Filter {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<Status>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sink: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
    /// The earliest time at which the event was received.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Time>,
    /// The exclusive upper bound on the time at which the event was received.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Time>,
    /// The reason that a delivery is dead or filtered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Reason>,
    /// Only dead deliveries that were neither cancelled nor acknowledged.
    #[serde(
        default,
        deserialize_with = "deserialize_flag",
        skip_serializing_if = "std::ops::Not::not"
    )]
    pub attention: bool,
}

/// Also accepts a string, because query parameters are always strings.
fn deserialize_flag<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Flag::deserialize(deserializer).map(|flag| flag.0)
}

impl Filter {
    pub fn has_delivery_criteria(&self) -> bool {
        self.status.is_some() || self.sink.is_some() || self.cause.is_some() || self.attention
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Pagination {
    /// 50 by default, and 1,000 at most.
    #[param(value_type = Option<u32>, minimum = 1)]
    pub limit: Option<String>,
    /// The cursor from the previous page's `Link` header.
    pub cursor: Option<String>,
    /// Omits event bodies, so that no payload is read.
    #[serde(skip)]
    pub without_bodies: bool,
}

/// All fields that are set must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SearchQuery {
    /// An event or delivery id, or text in the title, type, source or provider-assigned id.
    pub q: Option<String>,
    /// Exact, or a prefix that ends in `*`.
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    pub severity: Option<Severity>,
    /// Text in the payload's body.
    pub payload: Option<String>,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SourceFilter {
    pub source: Option<String>,
}
