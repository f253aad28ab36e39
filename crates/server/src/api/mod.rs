//! The JSON API. A handler parses its request, makes one call to `control`, and serialises the
//! response. Its `#[utoipa::path]` attribute defines its route and its OpenAPI operation.

mod changes;
mod definitions;
mod deliveries;
mod events;
mod github;
mod openapi;
mod operations;
mod plans;
mod request;
mod test_requests;
mod tokens;

use std::sync::Arc;

use axum::Router;
use http::StatusCode;
use utoipa_axum::{router::OpenApiRouter, routes};

use self::request::ApiRequest;
use crate::{
    ServerState,
    response::{self, ApiError, Response},
};

/// `clippy.toml` forbids `OpenApiRouter::route`, which would omit the route from the OpenAPI
/// document.
type Routes = OpenApiRouter<Arc<ServerState>>;

/// Each `routes!` takes the handlers of one path.
fn build_routes() -> Routes {
    Routes::with_openapi(openapi::build_base_document())
        .routes(routes!(events::ingest_events))
        .routes(routes!(events::list_events))
        .routes(routes!(events::get_event))
        .routes(routes!(events::get_raw_payload))
        .routes(routes!(events::list_email_links))
        .routes(routes!(events::list_email_attachments))
        .routes(routes!(deliveries::get_stats))
        .routes(routes!(deliveries::list_deliveries))
        .routes(routes!(deliveries::get_delivery))
        .routes(routes!(deliveries::list_dead_letters))
        .routes(routes!(changes::replay_matching_deliveries))
        .routes(routes!(changes::cancel_matching_deliveries))
        .routes(routes!(changes::replay_delivery))
        .routes(routes!(changes::replay_dead_letter))
        .routes(routes!(changes::cancel_delivery))
        .routes(routes!(changes::pause_sink))
        .routes(routes!(changes::resume_sink))
        .routes(routes!(changes::pause_source))
        .routes(routes!(changes::resume_source))
        .merge(definitions::sources::routes())
        .merge(definitions::sinks::routes())
        .routes(routes!(definitions::verify_source))
        .routes(routes!(definitions::export_manifest, definitions::apply_manifest))
        .routes(routes!(tokens::get_current_principal))
        .routes(routes!(tokens::create_login_link))
        .routes(routes!(tokens::list_tokens, tokens::create_token))
        .routes(routes!(tokens::get_token, tokens::revoke_token))
        .routes(routes!(tokens::rotate_token))
        .routes(routes!(plans::list_plans))
        .routes(routes!(plans::get_plan))
        .routes(routes!(plans::apply_plan))
        .routes(routes!(plans::list_receipts))
        .routes(routes!(plans::get_receipt))
        .routes(routes!(test_requests::explain_event))
        .routes(routes!(test_requests::send_sample_request))
        .routes(routes!(test_requests::test_sink))
        .merge(operations::build_routes())
        .merge(github::build_routes())
        .routes(routes!(get_openapi_document))
}

pub fn build_router(state: Arc<ServerState>) -> Router {
    Router::from(build_routes())
        .method_not_allowed_fallback(async || ApiError::method_not_allowed())
        .fallback(async || ApiError::route_not_found())
        .with_state(state)
}

/// Get the OpenAPI document
#[utoipa::path(get, path = "/openapi.json",
    responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
async fn get_openapi_document(_: ApiRequest) -> Response {
    response::build_json_response(
        StatusCode::OK,
        &openapi::complete_document(build_routes().get_openapi()),
    )
}
