use hookrelay_api_types::{ExplainRequest, InjectionResult, SampleRequest};
use http::StatusCode;
use serde::de::DeserializeOwned;

use super::request::ApiRequest;
use crate::response::{self, ApiError, Response};

/// Fits a payload of the default maximum size, 25 MiB, encoded as a JSON string.
const MAX_BODY_BYTES: usize = 40 << 20;

/// Explain how an event would be routed, without storing or sending it
#[utoipa::path(post, path = "/explain", request_body = ExplainRequest,
    responses((status = 200, description = "Each sink's decision and request", body = Object)))]
pub async fn explain_event(request: ApiRequest) -> Result<Response, ApiError> {
    let explanation = request
        .control()
        .explainer
        .explain_request(&request.principal, read_body_without_query(&request).await?)
        .await?;
    Ok(response::build_json_response(StatusCode::OK, &explanation))
}

/// Sign a request as the source's provider would, and submit it to the source
#[utoipa::path(post, path = "/sources/{name}/send", request_body = Option<SampleRequest>,
    responses((status = 200, description = "The created events", body = Object)))]
pub async fn send_sample_request(mut request: ApiRequest) -> Result<Response, ApiError> {
    let source_name = request.read_path_parameter().await?;
    let events = request
        .control()
        .event_injector
        .inject_event(&request.principal, &source_name, &read_body_without_query(&request).await?)
        .await?;
    Ok(response::build_json_response(StatusCode::OK, &InjectionResult { ok: true, events }))
}

/// Send a test message to a sink
#[utoipa::path(post, path = "/sinks/{name}/test",
    responses((status = 200, description = "The attempt", body = Object)))]
pub async fn test_sink(mut request: ApiRequest) -> Result<Response, ApiError> {
    let sink_name = request.read_path_parameter().await?;
    request.parse_query()?.finish()?;
    request.read_body_fields().await?.finish()?;
    Ok(response::build_json_response(
        StatusCode::OK,
        &request.control().sink_tester.test_sink(&request.principal, &sink_name).await?,
    ))
}

/// Rejects any query parameter, so that `?preview` cannot be mistaken for a dry run.
async fn read_body_without_query<T: DeserializeOwned>(request: &ApiRequest) -> Result<T, ApiError> {
    request.parse_query()?.finish()?;
    request.read_json_body(MAX_BODY_BYTES).await
}
