//! The error response of every route.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Set on a 404 response if the path matches no route, as opposed to an unknown resource.
pub const UNKNOWN_ROUTE_HEADER: &str = "hookrelay-unknown-route";
/// Set on a `github_limited` response: the RFC 3339 time at which GitHub's rate limit resets.
pub const RATE_LIMIT_RESET_HEADER: &str = "hookrelay-rate-limit-reset";

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorBody {
    pub ok: bool,
    #[schema(inline)]
    pub error: ErrorDetail,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = Cause)]
pub struct ErrorDetail {
    /// A machine-readable code, such as `invalid`, `forbidden`, `not_found` or `conflict`.
    #[schema(value_type = String)]
    pub code: ErrorCode,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    AddressNotAllowed,
    Conflict,
    Forbidden,
    GithubLimited,
    GithubRefused,
    GithubUnavailable,
    HttpsRequired,
    Invalid,
    MethodNotAllowed,
    NotFound,
    Overloaded,
    PayloadMissing,
    PayloadRemoved,
    RateLimited,
    RollingOut,
    SenderNotAllowed,
    StoreUnavailable,
    TooLarge,
    TooSlow,
    Unauthenticated,
    UnknownSource,
    Unverified,
    /// A code from a later version of the server. Never sent.
    #[serde(other)]
    Unknown,
}
