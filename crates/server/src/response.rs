//! JSON responses, and the error format of all routes.

use std::time::Duration;

use axum::{body::Body, response::IntoResponse};
use hookrelay_api_types::{ErrorBody, ErrorCode, ErrorDetail, UNKNOWN_ROUTE_HEADER};
use hookrelay_control::Error;
use hookrelay_model::ValidationError;
use http::{HeaderName, HeaderValue, StatusCode, header};
use serde::Serialize;

pub type Response = http::Response<Body>;

pub fn build_json_response(status: StatusCode, value: &impl Serialize) -> Response {
    let mut response = Response::new(serde_json::to_vec(value).unwrap_or_default().into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    code: ErrorCode,
    pub message: String,
    header: Option<(HeaderName, HeaderValue)>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: ErrorCode, message: impl ToString) -> Self {
        Self { status, code, message: message.to_string(), header: None }
    }

    /// Ignores a `value` that is not a valid header value.
    pub fn with_header(self, name: HeaderName, value: impl ToString) -> Self {
        Self { header: value.to_string().parse().ok().map(|value| (name, value)), ..self }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, ErrorCode::Invalid, message)
    }

    pub fn route_not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, ErrorCode::NotFound, "there is no such route")
            .with_header(HeaderName::from_static(UNKNOWN_ROUTE_HEADER), true)
    }

    pub fn method_not_allowed() -> Self {
        Self::new(
            StatusCode::METHOD_NOT_ALLOWED,
            ErrorCode::MethodNotAllowed,
            "this route does not support the request's HTTP method",
        )
    }

    pub fn store_unavailable() -> Self {
        Self::service_unavailable(
            ErrorCode::StoreUnavailable,
            "the store is unavailable; try again shortly",
        )
    }

    pub fn rate_limited(message: impl ToString, retry_after: Duration) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, ErrorCode::RateLimited, message)
            .with_header(header::RETRY_AFTER, retry_after.as_secs_f64().ceil() as u64)
    }

    pub fn service_unavailable(code: ErrorCode, message: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message)
    }
}

impl From<ApiError> for Response {
    fn from(ApiError { status, code, message, header }: ApiError) -> Self {
        let mut response = build_json_response(
            status,
            &ErrorBody { ok: false, error: ErrorDetail { code, message } },
        );
        let extra_header = match (status, code) {
            (StatusCode::SERVICE_UNAVAILABLE, _) => Some((header::RETRY_AFTER, "5")),
            (_, ErrorCode::Unauthenticated) => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(extra_header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.headers_mut().extend(header);
        response
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        self.into()
    }
}

impl From<ValidationError> for ApiError {
    fn from(error: ValidationError) -> Self {
        Self::invalid(error)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::Unauthenticated => (StatusCode::UNAUTHORIZED, ErrorCode::Unauthenticated),
            Error::Forbidden(_) | Error::OutOfScope(_) => {
                (StatusCode::FORBIDDEN, ErrorCode::Forbidden)
            }
            Error::NotFound(_) => (StatusCode::NOT_FOUND, ErrorCode::NotFound),
            Error::Invalid(_) => (StatusCode::BAD_REQUEST, ErrorCode::Invalid),
            Error::Conflict(_) => (StatusCode::CONFLICT, ErrorCode::Conflict),
            Error::PayloadRemoved => (StatusCode::GONE, ErrorCode::PayloadRemoved),
            Error::PayloadMissing => (StatusCode::BAD_GATEWAY, ErrorCode::PayloadMissing),
            Error::Overloaded => (StatusCode::SERVICE_UNAVAILABLE, ErrorCode::Overloaded),
            Error::Store(cause) => {
                tracing::warn!(%cause, "an API request failed because the store is unavailable");
                return Self::store_unavailable();
            }
        };
        Self::new(status, code, error)
    }
}
