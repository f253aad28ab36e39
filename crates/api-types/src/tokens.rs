//! Tokens, the principal that a token authenticates, and login links.

use std::collections::BTreeSet;

use hookrelay_model::{Grant, Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewToken {
    pub name: String,
    pub grants: BTreeSet<Grant>,
    /// Restricts the token to these sources. If omitted, all sources are allowed.
    pub sources: Option<BTreeSet<String>>,
    /// Restricts the token to these sinks. If omitted, all sinks are allowed.
    pub sinks: Option<BTreeSet<String>>,
    /// Defaults to the expiry time of the token that creates this one.
    pub expires_at: Option<Time>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TokenView {
    pub name: String,
    pub grants: BTreeSet<Grant>,
    pub sources: Option<BTreeSet<String>>,
    pub sinks: Option<BTreeSet<String>>,
    pub expires_at: Option<Time>,
    pub created_at: Time,
    pub created_by: String,
    /// The token was replaced by a rotation and remains valid only until it expires.
    pub replaced: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Overlap)]
pub struct RotateTokenRequest {
    /// How long the old token stays valid, such as `1h`. By default it is revoked immediately.
    pub overlap: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct LoginLink {
    /// Relative to the API's base URL.
    pub path: String,
    /// The absolute URL, if the dashboard is served at `public_url`.
    pub url: Option<String>,
    pub expires_at: Time,
}

/// The authenticated identity of a request, with its grants and scope.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Caller)]
pub struct PrincipalView {
    /// The token's name. Receipts record it, and it scopes the ids of `/ingest`.
    pub name: String,
    pub grants: Vec<Grant>,
    pub sources: Option<Vec<String>>,
    pub sinks: Option<Vec<String>>,
    pub expires_at: Option<Time>,
}
