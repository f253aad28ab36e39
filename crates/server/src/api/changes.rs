//! Handlers that build a `Change`. It is previewed with `?preview=true`, and applied otherwise.

use hookrelay_api_types::{
    BulkReplayRequest, ChangeResponse, Filter, Plan, PlanHandle, Preview, PreviewQuery, Receipt,
    ReplayOptions, ReplayRequest, SecretOverride,
};
use hookrelay_control::{Change, DeliverySelector, PauseTarget, WriteOnly};
use hookrelay_model::ValidationError;
use http::StatusCode;
use serde_json::json;

use super::request::ApiRequest;
use crate::response::{self, ApiError, Response};

/// Builds the response to an applied change. `flag_name` names its boolean field, such as
/// `replayed`.
pub fn build_applied_response(mut receipt: Receipt, flag_name: &str) -> Response {
    let Receipt { count, out_of_order_count, ref change, ref effects, .. } = receipt;
    let change_summary = ChangeResponse {
        count,
        out_of_order_count,
        change: change.clone(),
        effects: effects.clone(),
        ..Default::default()
    };
    let credentials = std::mem::take(&mut receipt.credentials);
    let change_response =
        ChangeResponse { applied: true, credentials, receipt: Some(receipt), ..change_summary };
    build_change_response(change_response, flag_name)
}

/// Serialises `change_response`, and copies `applied` to the route-specific field `flag_name`.
fn build_change_response(change_response: ChangeResponse, flag_name: &str) -> Response {
    let mut body = json!(ChangeResponse { ok: true, ..change_response });
    body[flag_name] = body["applied"].clone();
    let mut response = response::build_json_response(StatusCode::OK, &body);
    let no_store = http::HeaderValue::from_static("no-store");
    response.headers_mut().insert(http::header::CACHE_CONTROL, no_store);
    response
}

/// Replay a dead delivery
#[utoipa::path(post, path = "/deliveries/{id}/replay", params(PreviewQuery),
    request_body = Option<ReplayRequest>, responses((status = 200, body = ChangeResponse)))]
pub async fn replay_delivery(mut request: ApiRequest) -> Result<Response, ApiError> {
    let (delivery_id, ReplayRequest { force, secret }) =
        (request.read_path_parameter().await?, request.deserialize_body().await?);
    let (selector, secret) =
        (DeliverySelector::One { delivery: delivery_id }, secret.map(WriteOnly::from_secret));
    let options = ReplayOptions { force, ..ReplayOptions::default() };
    submit_change(request, Change::Replay { selector, secret, options }, "replayed").await
}

/// Replay a dead delivery
#[utoipa::path(post, path = "/dead-letter/{id}/replay", params(PreviewQuery),
    request_body = Option<ReplayRequest>, responses((status = 200, body = ChangeResponse)))]
pub async fn replay_dead_letter(request: ApiRequest) -> Result<Response, ApiError> {
    replay_delivery(request).await
}

/// Replay the dead deliveries that match a filter
#[utoipa::path(post, path = "/deliveries/replay", params(PreviewQuery),
    request_body = Option<BulkReplayRequest>, responses((status = 200, body = ChangeResponse)))]
pub async fn replay_matching_deliveries(request: ApiRequest) -> Result<Response, ApiError> {
    let mut fields = request.read_body_fields().await?;
    let (filter, SecretOverride { secret }, options) =
        (fields.take()?, fields.take()?, fields.take()?);
    fields.finish()?;
    let (selector, secret) =
        (DeliverySelector::Matching(filter), secret.map(WriteOnly::from_secret));
    submit_change(request, Change::Replay { selector, secret, options }, "replayed").await
}

/// Cancel a pending delivery
#[utoipa::path(post, path = "/deliveries/{id}/cancel", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
pub async fn cancel_delivery(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = DeliverySelector::One { delivery: request.read_path_parameter().await? };
    request.read_body_fields().await?.finish()?;
    submit_change(request, Change::Cancel { selector }, "cancelled").await
}

/// Cancel the pending deliveries that match a filter
#[utoipa::path(post, path = "/deliveries/cancel", params(PreviewQuery),
    request_body = Option<Filter>, responses((status = 200, body = ChangeResponse)))]
pub async fn cancel_matching_deliveries(request: ApiRequest) -> Result<Response, ApiError> {
    let selector = DeliverySelector::Matching(request.deserialize_body().await?);
    submit_change(request, Change::Cancel { selector }, "cancelled").await
}

/// Pause a sink. Its deliveries are stored but not sent
#[utoipa::path(post, path = "/sinks/{name}/pause", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
pub async fn pause_sink(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = PauseTarget::Sink(read_name_without_body(&mut request).await?);
    submit_change(request, Change::Pause { selector }, "paused").await
}

/// Resume a paused sink
#[utoipa::path(post, path = "/sinks/{name}/resume", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
pub async fn resume_sink(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = PauseTarget::Sink(read_name_without_body(&mut request).await?);
    submit_change(request, Change::Resume { selector }, "resumed").await
}

/// Pause a source. Its events are stored but not delivered
#[utoipa::path(post, path = "/sources/{name}/pause", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
pub async fn pause_source(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = PauseTarget::Source(read_name_without_body(&mut request).await?);
    submit_change(request, Change::Pause { selector }, "paused").await
}

/// Resume a paused source
#[utoipa::path(post, path = "/sources/{name}/resume", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
pub async fn resume_source(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = PauseTarget::Source(read_name_without_body(&mut request).await?);
    submit_change(request, Change::Resume { selector }, "resumed").await
}

/// Returns the path parameter. Fails if the request body has any field.
async fn read_name_without_body(request: &mut ApiRequest) -> Result<String, ApiError> {
    let name = request.read_path_parameter().await?;
    request.read_body_fields().await?.finish()?;
    Ok(name)
}

/// Previews or applies `change`. `flag_name` names the response's boolean field, such as
/// `replayed`.
pub async fn submit_change(
    request: ApiRequest,
    change: Change,
    flag_name: &str,
) -> Result<Response, ApiError> {
    if !request.is_preview()? {
        return Ok(build_applied_response(
            request.control().changes.apply_change(&request.principal, change).await?,
            flag_name,
        ));
    }
    let Plan { id: plan_id, expires_at, preview } =
        request.control().plans.create_plan(&request.principal, change).await?;
    let (Preview { change, count, out_of_order_count, effects }, plan) =
        (preview, Some(PlanHandle { id: plan_id, expires_at }));
    let change_response = ChangeResponse {
        count,
        out_of_order_count,
        change,
        effects,
        plan,
        ..ChangeResponse::default()
    };
    Ok(build_change_response(change_response, flag_name))
}

impl ApiRequest {
    /// Rejects unknown query parameters, so that a misspelt `preview` does not apply the change.
    pub fn is_preview(&self) -> Result<bool, ValidationError> {
        self.query_pairs().try_fold(false, |is_preview, (name, value)| match (&*name, &*value) {
            ("preview", "" | "true" | "1") => Ok(true),
            ("preview", "false" | "0") => Ok(is_preview),
            ("preview", _) => {
                Err(ValidationError::new("must be true or false").prepend_path("preview"))
            }
            _ => Err(ValidationError::unknown_name("parameter", &name, ["preview"]).with_hint(
                "the only query parameter is `preview`; send other fields as a JSON body",
            )),
        })
    }
}
