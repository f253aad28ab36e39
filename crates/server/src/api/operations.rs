use hookrelay_api_types::{
    AcknowledgementInput, BulkAcknowledgeRequest, BulkEraseRequest, ChangeResponse,
    DeadLetterGroupView, EventIds, Filter, HealthView, Pagination, PreviewQuery,
    RejectedRequestView, ReverifyRequest, SignalQuery, SignalView, SourceFilter,
};
use hookrelay_control::{Change, DeliverySelector, EventSelector};
use hookrelay_model::ValidationError;
use http::{HeaderValue, StatusCode, header};
use utoipa_axum::routes;

use super::{Routes, changes::submit_change, request::ApiRequest};
use crate::response::{ApiError, Response, build_json_response};

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(list_signals))
        .routes(routes!(acknowledge_signal))
        .routes(routes!(acknowledge_delivery))
        .routes(routes!(acknowledge_matching_deliveries))
        .routes(routes!(list_dead_letter_groups))
        .routes(routes!(list_rejected_requests))
        .routes(routes!(reverify_rejected_requests))
        .routes(routes!(erase_payload))
        .routes(routes!(erase_matching_payloads))
        .routes(routes!(get_status))
        .routes(routes!(run_diagnostics))
        .routes(routes!(get_metrics))
}

/// List signals
#[utoipa::path(get, path = "/signals", params(SignalQuery),
    responses((status = 200, description = "The latest first", body = [SignalView])))]
async fn list_signals(request: ApiRequest) -> Result<Response, ApiError> {
    let SignalQuery { status } = request.deserialize_query()?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().signal_reader.list_signals(&request.principal, status).await?,
    ))
}

/// Acknowledge a signal
#[utoipa::path(post, path = "/signals/{id}/acknowledge", params(PreviewQuery),
    request_body = AcknowledgementInput, responses((status = 200, body = ChangeResponse)))]
async fn acknowledge_signal(mut request: ApiRequest) -> Result<Response, ApiError> {
    let (signal_id, acknowledgement) =
        (request.read_path_parameter().await?, request.deserialize_body().await?);
    submit_change(
        request,
        Change::AcknowledgeSignal { signal: signal_id, acknowledgement },
        "acknowledged",
    )
    .await
}

/// Acknowledge a dead delivery
#[utoipa::path(post, path = "/deliveries/{id}/acknowledge", params(PreviewQuery),
    request_body = AcknowledgementInput, responses((status = 200, body = ChangeResponse)))]
async fn acknowledge_delivery(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = DeliverySelector::One { delivery: request.read_path_parameter().await? };
    let acknowledgement = request.deserialize_body().await?;
    submit_change(request, Change::Acknowledge { selector, acknowledgement }, "acknowledged").await
}

/// Acknowledge the dead deliveries that match a filter
#[utoipa::path(post, path = "/deliveries/acknowledge", params(PreviewQuery),
    request_body = BulkAcknowledgeRequest, responses((status = 200, body = ChangeResponse)))]
async fn acknowledge_matching_deliveries(request: ApiRequest) -> Result<Response, ApiError> {
    let mut fields = request.read_body_fields().await?;
    let (acknowledgement, selector) = (fields.take()?, DeliverySelector::Matching(fields.take()?));
    fields.finish()?;
    submit_change(request, Change::Acknowledge { selector, acknowledgement }, "acknowledged").await
}

/// Count the dead deliveries that need attention, by sink and reason
#[utoipa::path(get, path = "/attention",
    responses((status = 200, description = "The largest group first", body = [DeadLetterGroupView])))]
async fn list_dead_letter_groups(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().diagnostics.list_dead_letter_groups(&request.principal).await?,
    ))
}

/// List rejected requests
#[utoipa::path(get, path = "/rejected", params(SourceFilter, Pagination),
    responses((status = 200, description = "Newest first", body = [RejectedRequestView])))]
async fn list_rejected_requests(request: ApiRequest) -> Result<Response, ApiError> {
    let mut query = request.parse_query()?;
    let (SourceFilter { source: source_name }, pagination) = (query.take()?, query.take()?);
    query.finish()?;
    let listing = request
        .control()
        .rejected_requests
        .list_rejected_requests(&request.principal, source_name.as_deref(), &pagination)
        .await?;
    Ok(request.add_next_page_link(
        build_json_response(StatusCode::OK, &listing.items),
        listing.next_cursor,
    ))
}

/// Verify rejected requests again, and accept those that pass
#[utoipa::path(post, path = "/rejected/verify", params(PreviewQuery),
    request_body = Option<ReverifyRequest>, responses((status = 200, body = ChangeResponse)))]
async fn reverify_rejected_requests(request: ApiRequest) -> Result<Response, ApiError> {
    let ReverifyRequest { source, force } = request.deserialize_body().await?;
    submit_change(request, Change::VerifyAgain { source, force }, "admitted").await
}

/// Erase an event's payload
#[utoipa::path(post, path = "/events/{id}/erase", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
async fn erase_payload(mut request: ApiRequest) -> Result<Response, ApiError> {
    let selector = EventSelector::Listed { ids: vec![request.read_path_parameter().await?] };
    request.read_body_fields().await?.finish()?;
    submit_change(request, Change::Erase { selector }, "erased").await
}

/// Erase the payloads of several events
#[utoipa::path(post, path = "/events/erase", params(PreviewQuery),
    request_body = BulkEraseRequest, responses((status = 200, body = ChangeResponse)))]
async fn erase_matching_payloads(request: ApiRequest) -> Result<Response, ApiError> {
    let mut fields = request.read_body_fields().await?;
    let (EventIds { ids: event_ids }, filter): (_, Filter) = (fields.take()?, fields.take()?);
    fields.finish()?;
    let selector = match event_ids {
        None => EventSelector::Matching(filter),
        Some(event_ids) if filter == Filter::default() => EventSelector::Listed { ids: event_ids },
        Some(_) => {
            return Err(ValidationError::new(
                "cannot be combined with a filter; send either `ids` or a filter",
            )
            .prepend_path("ids")
            .into());
        }
    };
    submit_change(request, Change::Erase { selector }, "erased").await
}

/// Get the status of the sources, the sinks and the queue
#[utoipa::path(get, path = "/status",
    responses((status = 200, description = "The relay's status", body = HealthView)))]
async fn get_status(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().diagnostics.get_health(&request.principal).await?,
    ))
}

/// Check the installation, connecting to each sink
#[utoipa::path(post, path = "/doctor", responses(
    (status = 200, description = "Each with `check`, `status`, `message` and `fix`", body = [Object])))]
async fn run_diagnostics(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().diagnostics.run_doctor_checks(&request.principal).await?,
    ))
}

/// Get the metrics
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, description = "Prometheus's text format", content_type = "text/plain")))]
async fn get_metrics(request: ApiRequest) -> Result<Response, ApiError> {
    let mut response = Response::new(
        request.control().metrics_exporter.render_metrics(&request.principal).await?.into(),
    );
    let content_type = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, content_type);
    Ok(response)
}
