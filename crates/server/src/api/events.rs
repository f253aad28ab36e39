use hookrelay_api_types::{
    ErrorBody, EventView, Filter, IngestEventInput, IngestResponse, Pagination, SearchQuery,
};
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::request::ApiRequest;
use crate::response::{ApiError, Response, build_json_response};

const MAX_INGEST_BODY_BYTES: usize = 25 << 20;

#[derive(utoipa::ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only describes the body for OpenAPI; `control` parses it")]
#[schema(as = Parcels)]
enum IngestBody {
    One(IngestEventInput<'static>),
    Many(Vec<IngestEventInput<'static>>),
}

/// Send one payload, or an array of payloads, to a URL
#[utoipa::path(post, path = "/ingest", request_body = IngestBody,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "The `id` of an event that has none. In an array, `:` and the index are appended")),
    responses(
    (status = 202, description = "Stored", body = IngestResponse),
    (status = 200, description = "Duplicate of an earlier `id`", body = IngestResponse)))]
pub async fn ingest_events(request: ApiRequest) -> Result<Response, ApiError> {
    let mut buffer = request.state.body_reader.create_buffer(MAX_INGEST_BODY_BYTES);
    let body = request.read_body(&mut buffer).await?;
    let _batch_permit = match body.trim_ascii_end().ends_with(b"]") {
        true => Some(
            request
                .state
                .body_reader
                .batch_budget
                .acquire_memory(&body, &HeaderMap::new(), "")
                .await?,
        ),
        false => None,
    };
    let ingest_response = request
        .control()
        .ingest_api
        .ingest_events(&request.principal, &body, request.get_header("idempotency-key"))
        .await?;
    let is_duplicate = matches!(&ingest_response, IngestResponse::One(event) if event.duplicate);
    Ok(build_json_response(
        if is_duplicate { StatusCode::OK } else { StatusCode::ACCEPTED },
        &ingest_response,
    ))
}

/// List or search events
///
/// A page may be short or empty and still have a next page.
#[utoipa::path(get, path = "/events", params(Filter, SearchQuery, Pagination),
    responses((status = 200, description = "Newest first", body = [EventView])))]
pub async fn list_events(request: ApiRequest) -> Result<Response, ApiError> {
    let mut query = request.parse_query()?;
    let (filter, search, pagination) = (query.take()?, query.take()?, query.take()?);
    query.finish()?;
    let listing = request
        .control()
        .history
        .search_events(&request.principal, &filter, &search, &pagination)
        .await?;
    Ok(request.add_next_page_link(
        build_json_response(StatusCode::OK, &listing.items),
        listing.next_cursor,
    ))
}

/// Get an event and its deliveries
#[utoipa::path(get, path = "/events/{id}",
    responses((status = 200, description = "The event", body = EventView)))]
pub async fn get_event(mut request: ApiRequest) -> Result<Response, ApiError> {
    let event_id = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().history.get_event(&request.principal, &event_id).await?,
    ))
}

/// List an email's links
#[utoipa::path(get, path = "/events/{id}/links",
    responses((status = 200, description = "In the message's order", body = [Object])))]
pub async fn list_email_links(mut request: ApiRequest) -> Result<Response, ApiError> {
    let event_id = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().history.list_email_links(&request.principal, &event_id).await?,
    ))
}

/// List an email's attachments
#[utoipa::path(get, path = "/events/{id}/attachments",
    responses((status = 200, description = "In the message's order", body = [Object])))]
pub async fn list_email_attachments(mut request: ApiRequest) -> Result<Response, ApiError> {
    let event_id = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().history.list_email_attachments(&request.principal, &event_id).await?,
    ))
}

/// Get an event's raw payload
///
/// The content type is untrusted, so the response headers prevent a browser from executing the
/// payload.
#[utoipa::path(get, path = "/events/{id}/raw", responses(
    (status = 200, description = "The raw payload", content_type = "*/*"),
    (status = 410, description = "The payload was pruned or erased", body = ErrorBody),
    (status = 502, description = "The payload is missing from the store", body = ErrorBody)))]
pub async fn get_raw_payload(mut request: ApiRequest) -> Result<Response, ApiError> {
    let event_id = request.read_path_parameter().await?;
    let payload = request.control().history.get_payload(&request.principal, &event_id).await?;
    let mut response = Response::new(payload.body.into());
    let content_type = payload.headers.get("content-type").or(Some("application/octet-stream"));
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_ENCODING, payload.headers.get("content-encoding")),
        (header::X_CONTENT_TYPE_OPTIONS, Some("nosniff")),
        (header::CONTENT_SECURITY_POLICY, Some("default-src 'none'; sandbox")),
    ];
    let to_valid_header =
        |(name, value): (_, Option<&str>)| Some((name, HeaderValue::from_str(value?).ok()?));
    response.headers_mut().extend(headers.into_iter().filter_map(to_valid_header));
    Ok(response)
}
