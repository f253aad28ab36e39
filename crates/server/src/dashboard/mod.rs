//! The dashboard: server-rendered pages over `control`.
//!
//! `authentication` extracts the principal and the parameters into the types of
//! `request_context`. Each module in `pages` reads from `control` and renders a file in
//! `templates/`. Buttons that change state link to `changes`.

mod assets;
mod authentication;
mod changes;
mod chart;
mod editor;
mod form;
mod formatting;
mod html;
mod pages;
mod payload;
mod proxy_auth;
mod request_context;

use std::sync::Arc;

use axum::{
    Router,
    extract::{Request, State as StateExtractor},
    middleware::map_response,
    routing::{MethodFilter, MethodRouter, get, on, post},
};
use hookrelay_control::{DefinitionKind, Error};
use http::{HeaderValue, header};

pub use self::proxy_auth::JwksCache;
use self::{
    pages::{access, attention, definitions, event, events, health, overview},
    request_context::{AuthenticatedRequest, PageResult, RequestContext},
};
use crate::{ServerState, response::Response};

const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; object-src 'none'; base-uri 'self'; \
                      form-action 'self'; frame-ancestors 'none'";

pub fn build_router(state: Arc<ServerState>) -> Router {
    let (get_only, post_only) = (MethodFilter::GET, MethodFilter::POST);
    let (get_or_post, redirect_to_events) =
        (get_only.or(post_only), async |request: AuthenticatedRequest| {
            Ok(request.context.redirect("events"))
        });
    let mut router = Router::new()
        .route("/admin", build_page_route(get_only, redirect_to_events))
        .route("/admin/", build_page_route(get_only, redirect_to_events))
        .route("/admin/login", get(authentication::show_login).post(authentication::submit_login))
        .route("/admin/logout", post(authentication::log_out))
        .route("/admin/assets/{name}", get(assets::serve_asset))
        .route("/admin/overview", build_page_route(get_only, overview::show_overview))
        .route("/admin/events", build_page_route(get_only, events::list_events))
        .route("/admin/events/{id}", build_page_route(get_only, event::show_event))
        .route("/admin/events/{id}/raw", build_page_route(get_only, event::download_payload))
        .route(
            "/admin/deliveries/{id}",
            build_page_route(get_only, event::redirect_to_delivery_event),
        )
        .route("/admin/attention", build_page_route(get_only, attention::show_attention))
        .route("/admin/health", build_page_route(get_only, health::show_health))
        .route("/admin/tokens", build_page_route(get_only, access::show_tokens))
        .route("/admin/audit", build_page_route(get_only, access::show_audit_log))
        .route("/admin/changes/{change}", build_page_route(get_or_post, changes::handle_change))
        .route("/admin/sinks/{name}/test", build_page_route(post_only, definitions::test_sink))
        .route("/admin/sources/{name}/sample", build_page_route(get_or_post, changes::send_sample))
        .route(
            "/admin/{*rest}",
            build_page_route(get_or_post, async |_| Err(Error::NotFound("page"))),
        );
    for kind in [DefinitionKind::Source, DefinitionKind::Sink] {
        let (list_path, detail_path) =
            (format!("/admin/{kind}s"), format!("/admin/{kind}s/{{name}}"));
        router = router
            .route(
                &list_path,
                build_page_route(get_only, move |request| {
                    definitions::list_definitions(request, kind)
                }),
            )
            .route(
                &detail_path,
                build_page_route(get_only, move |request| {
                    definitions::show_definition(request, kind)
                }),
            )
            .route(
                &format!("{detail_path}/edit"),
                build_page_route(get_or_post, move |request| {
                    editor::edit_definition(request, kind)
                }),
            )
            .route(
                &format!("/admin/new/{kind}"),
                build_page_route(get_or_post, move |request| editor::add_definition(request, kind)),
            );
    }
    router.layer(map_response(async |response| add_security_headers(response))).with_state(state)
}

/// Builds a route that requires authentication and renders errors as pages.
fn build_page_route<PageFuture: Future<Output = PageResult> + Send + 'static>(
    methods: MethodFilter,
    handler: impl Fn(AuthenticatedRequest) -> PageFuture + Clone + Send + Sync + 'static,
) -> MethodRouter<Arc<ServerState>> {
    on(
        methods,
        move |StateExtractor(state): StateExtractor<Arc<ServerState>>, request: Request| async move {
            match authentication::authenticate_request(RequestContext::new(state, request)).await {
                Ok(authenticated_request) => handler(authenticated_request.clone())
                    .await
                    .unwrap_or_else(|error| authenticated_request.render_error(error)),
                Err(response) => response,
            }
        },
    )
}

fn add_security_headers(mut response: Response) -> Response {
    let default_headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    for (name, value) in default_headers {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
