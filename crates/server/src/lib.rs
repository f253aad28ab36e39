//! The HTTP and SMTP listeners. Webhooks and email are passed to the engine, and all other requests
//! to `control`.

mod api;
mod basic_challenges;
mod bearer_token;
mod body;
mod client_ip;
mod dashboard;
mod hooks;
mod listener;
mod login_link;
mod response;
mod smtp;
mod source_propagation;
mod tls;

use std::{
    net::IpAddr,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use hookrelay_control::Control;
use hookrelay_engine::{Clock, Engine, StoreHealth};
use hookrelay_github::Github;
use hookrelay_registry::Registry;
use http::{Method, Request, StatusCode, uri::Scheme};
use hyper::body::Incoming;
use serde_json::json;
use tower_service::Service;

use crate::{
    body::BodyReader,
    hooks::WebhookHandler,
    response::{ApiError, Response},
    smtp::EmailHandler,
};
pub use crate::{
    listener::serve_http,
    login_link::build_login_link_path,
    smtp::serve_smtp,
    tls::{HttpsAcceptor, LOCAL_HOST},
};

/// The routes that a listener serves. Every listener serves `/health` and `/ready`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerScope {
    All,
    Hooks,
    Admin,
}

pub struct Server {
    registry: Registry,
    store_health: Arc<StoreHealth>,
    webhook_handler: WebhookHandler,
    email_handler: EmailHandler,
    state: Arc<ServerState>,
    /// The routers are built on first use, to save memory in an idle relay.
    api_router: OnceLock<axum::Router>,
    dashboard_router: OnceLock<axum::Router>,
}

struct ServerState {
    clock: Clock,
    registry: Registry,
    control: Control,
    github: Github,
    body_reader: Arc<BodyReader>,
    jwks_cache: dashboard::JwksCache,
}

impl Server {
    pub fn new(
        engine: &Engine,
        control: Control,
        github: Github,
        data_directory: PathBuf,
    ) -> Arc<Self> {
        let (body_reader, jwks_cache) =
            (Arc::new(BodyReader::new(data_directory)), Default::default());
        let Engine {
            clock,
            registry,
            definition_sync,
            webhook_intake: hooks,
            quarantine,
            signals,
            ..
        } = engine;
        let webhook_handler = WebhookHandler {
            clock: clock.clone(),
            definition_sync: definition_sync.clone(),
            intake: hooks.clone(),
            quarantine: quarantine.clone(),
            signals: signals.clone(),
            body_reader: body_reader.clone(),
            basic_challenges: Default::default(),
        };
        let email_handler = EmailHandler {
            clock: clock.clone(),
            definition_sync: definition_sync.clone(),
            intake: hooks.clone(),
            signals: signals.clone(),
        };
        let state = Arc::new(ServerState {
            clock: clock.clone(),
            registry: registry.clone(),
            control,
            github,
            body_reader,
            jwks_cache,
        });
        Arc::new(Self {
            registry: registry.clone(),
            store_health: engine.store_health.clone(),
            webhook_handler,
            email_handler,
            api_router: OnceLock::new(),
            dashboard_router: OnceLock::new(),
            state,
        })
    }

    /// Routes `request` by its path. Hook paths are matched directly, to avoid the router's
    /// overhead.
    async fn handle_request(
        &self,
        mut request: Request<Incoming>,
        peer_ip: IpAddr,
        scope: ListenerScope,
        is_https: bool,
    ) -> Response {
        let snapshot = self.registry.snapshot();
        let uri = request.uri().clone();
        // A proxy may or may not have removed the prefix of `public_url`.
        let path_prefix = snapshot.config.path_prefix();
        let route_path = strip_path_prefix(uri.path(), path_prefix);
        let merged_path = hooks::merge_slashes(uri.path());
        let hook_path = [strip_path_prefix(&merged_path, path_prefix), &merged_path]
            .into_iter()
            .find(|path| hooks::is_hook_path(path));
        let is_get_or_head = matches!(*request.method(), Method::GET | Method::HEAD);
        let result = match (hook_path, route_path) {
            (Some(_), _) if scope == ListenerScope::Admin => Err(ApiError::route_not_found()),
            (Some(path), _) => {
                self.webhook_handler.handle_webhook_request(&snapshot, path, peer_ip, request).await
            }
            (_, "/ready") if is_get_or_head && !self.store_health.is_writable().await => {
                Err(ApiError::store_unavailable())
            }
            (_, "/health" | "/ready") if is_get_or_head => Ok(response::build_json_response(
                StatusCode::OK,
                &json!({ "ok": true, "status": "ok" }),
            )),
            _ if scope == ListenerScope::Hooks => Err(ApiError::route_not_found()),
            _ => {
                if route_path.len() < uri.path().len() {
                    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
                    *request.uri_mut() = format!("{route_path}{query}").parse().unwrap_or_default();
                }
                request.extensions_mut().insert(scope);
                request.extensions_mut().insert(if is_https {
                    Scheme::HTTPS
                } else {
                    Scheme::HTTP
                });
                let is_dashboard_path = route_path == "/admin" || route_path.starts_with("/admin/");
                let router = match is_dashboard_path {
                    true => self
                        .dashboard_router
                        .get_or_init(|| dashboard::build_router(self.state.clone())),
                    false => self.api_router.get_or_init(|| api::build_router(self.state.clone())),
                };
                let Ok(response) = router.clone().call(request).await;
                Ok(response)
            }
        };
        result.unwrap_or_else(Response::from)
    }
}

fn strip_path_prefix<'a>(path: &'a str, prefix: &str) -> &'a str {
    path.strip_prefix(prefix).filter(|path| path.starts_with('/')).unwrap_or(path)
}
