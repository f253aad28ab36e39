//! `/plans` and `/receipts`. Receipts are the audit log.

use hookrelay_api_types::{ChangeResponse, Pagination, Plan, Receipt};
use hookrelay_model::ValidationError;
use http::StatusCode;

use super::{changes::build_applied_response, request::ApiRequest};
use crate::response::{ApiError, Response, build_json_response};

/// List the calling token's plans
#[utoipa::path(get, path = "/plans",
    responses((status = 200, description = "The newest 50 that have not expired", body = [Plan])))]
pub async fn list_plans(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().plans.list_plans(&request.principal).await?,
    ))
}

/// Get a plan
#[utoipa::path(get, path = "/plans/{id}",
    responses((status = 200, description = "The plan", body = Plan)))]
pub async fn get_plan(mut request: ApiRequest) -> Result<Response, ApiError> {
    let plan_id = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().plans.get_plan(&request.principal, &plan_id).await?,
    ))
}

/// Apply a plan. If it was already applied, return the same receipt
#[utoipa::path(post, path = "/plans/{id}/apply", responses((status = 200, body = ChangeResponse)))]
pub async fn apply_plan(mut request: ApiRequest) -> Result<Response, ApiError> {
    let plan_id = request.read_path_parameter().await?;
    request.read_body_fields().await?.finish()?;
    if request.is_preview()? {
        return Err(ValidationError::new(
            "applying a plan cannot be previewed; get the plan to see its effects",
        )
        .prepend_path("preview")
        .into());
    }
    Ok(build_applied_response(
        request.control().plans.apply_plan(&request.principal, &plan_id).await?,
        "applied",
    ))
}

/// List receipts: all of them for an admin, otherwise the calling token's
#[utoipa::path(get, path = "/receipts", params(Pagination),
    responses((status = 200, description = "Newest first", body = [Receipt])))]
pub async fn list_receipts(request: ApiRequest) -> Result<Response, ApiError> {
    let listing = request
        .control()
        .receipts
        .list_receipts(&request.principal, &request.deserialize_query()?)
        .await?;
    Ok(request.add_next_page_link(
        build_json_response(StatusCode::OK, &listing.items),
        listing.next_cursor,
    ))
}

/// Get a receipt
#[utoipa::path(get, path = "/receipts/{id}",
    responses((status = 200, description = "The receipt", body = Receipt)))]
pub async fn get_receipt(mut request: ApiRequest) -> Result<Response, ApiError> {
    let receipt_id = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().receipts.get_receipt(&request.principal, &receipt_id).await?,
    ))
}
