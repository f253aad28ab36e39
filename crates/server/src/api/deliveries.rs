use hookrelay_api_types::{DeadLetterList, DeliveryTotals, DeliveryView, Filter, Pagination};
use http::StatusCode;

use super::request::ApiRequest;
use crate::response::{self, ApiError, Response};

/// Count deliveries by status
#[utoipa::path(get, path = "/stats",
    responses((status = 200, description = "The totals", body = DeliveryTotals)))]
pub async fn get_stats(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(response::build_json_response(
        StatusCode::OK,
        &request.control().history.get_totals(&request.principal).await?,
    ))
}

/// List deliveries
///
/// A page may be short or empty and still have a next page.
#[utoipa::path(get, path = "/deliveries", params(Filter, Pagination),
    responses((status = 200, description = "Newest first", body = [DeliveryView])))]
pub async fn list_deliveries(request: ApiRequest) -> Result<Response, ApiError> {
    let (filter, pagination) = request.parse_list_query()?;
    let listing =
        request.control().history.list_deliveries(&request.principal, &filter, &pagination).await?;
    Ok(request.add_next_page_link(
        response::build_json_response(StatusCode::OK, &listing.items),
        listing.next_cursor,
    ))
}

/// Get a delivery and its attempts
#[utoipa::path(get, path = "/deliveries/{id}",
    responses((status = 200, description = "The delivery", body = DeliveryView)))]
pub async fn get_delivery(mut request: ApiRequest) -> Result<Response, ApiError> {
    let delivery_id = request.read_path_parameter().await?;
    Ok(response::build_json_response(
        StatusCode::OK,
        &request.control().history.get_delivery(&request.principal, &delivery_id).await?,
    ))
}

/// List dead deliveries
#[utoipa::path(get, path = "/dead-letter", params(Filter, Pagination),
    responses((status = 200, description = "Newest first", body = DeadLetterList)))]
pub async fn list_dead_letters(request: ApiRequest) -> Result<Response, ApiError> {
    let (filter, pagination) = request.parse_list_query()?;
    let (listing, total_count) = request
        .control()
        .history
        .list_dead_letters(&request.principal, &filter, &pagination)
        .await?;
    let items = listing.items.into_iter().map(Into::into).collect();
    let body = DeadLetterList { ok: true, count: total_count, items };
    Ok(request.add_next_page_link(
        response::build_json_response(StatusCode::OK, &body),
        listing.next_cursor,
    ))
}
