//! The context of a dashboard request, and helpers that build its response.

use std::sync::Arc;

use askama::Template;
use axum::{
    body::Body,
    extract::Request,
    response::{Html, IntoResponse, Redirect},
};
use cookie::{Cookie, SameSite};
use hookrelay_api_types::{ErrorCode, Pagination};
use hookrelay_control::{Control, Error, Principal};
use hookrelay_model::Grant;
use http::{HeaderValue, Method, StatusCode, header, request::Parts, uri::Scheme};

use super::{form::RequestParams, formatting::*, html::render_html};
use crate::{
    ServerState,
    response::{ApiError, Response},
};

const MAX_FORM_BYTES: usize = 1 << 20;
pub const SESSION_COOKIE: &str = "hookrelay_session";
const FLASH_COOKIE: &str = "hookrelay_flash";
const FLASH_COOKIE_MAX_AGE_SECONDS: u64 = 60;
const SECTIONS: [(&str, &str); 8] = [
    ("overview", "Overview"),
    ("events", "Events"),
    ("attention", "Needs attention"),
    ("sources", "Sources"),
    ("sinks", "Sinks"),
    ("health", "Health"),
    ("tokens", "Tokens"),
    ("audit", "Audit log"),
];

pub type PageResult = Result<Response, Error>;

/// A request that may be unauthenticated.
pub struct RequestContext {
    pub state: Arc<ServerState>,
    pub parts: Parts,
    /// `/admin`, after the prefix of `public_url`.
    pub base_path: String,
    /// The mutex only makes the type `Sync`.
    body: parking_lot::Mutex<Body>,
}

/// A request from a signed-in principal.
#[derive(Clone)]
pub struct AuthenticatedRequest {
    pub context: Arc<RequestContext>,
    pub principal: Principal,
    /// Path, form and query parameters, in that order of precedence.
    pub params: RequestParams,
}

/// Determines which buttons are shown. `control` enforces the grants.
#[derive(Clone, Copy)]
pub struct Permissions {
    pub can_read_payloads: bool,
    pub can_retry: bool,
    pub can_resolve: bool,
    pub can_configure: bool,
    pub can_provision: bool,
    pub can_reveal_credentials: bool,
    pub is_admin: bool,
}

#[derive(Template, Default)]
#[template(path = "layout.html")]
struct Layout<'a> {
    title: &'a str,
    base_path: &'a str,
    current_path: &'a str,
    principal_name: Option<&'a str>,
    has_session: bool,
    sections: Vec<(&'static str, &'static str, bool)>,
    flash_message: Option<String>,
    content: String,
}

#[derive(Template)]
#[template(path = "error.html")]
struct ErrorPage {
    title: &'static str,
    message: String,
}

impl From<&ApiError> for ErrorPage {
    fn from(api_error: &ApiError) -> Self {
        let title = match api_error.status {
            StatusCode::NOT_FOUND | StatusCode::GONE => "Not found",
            StatusCode::FORBIDDEN | StatusCode::UNAUTHORIZED => "Not allowed",
            StatusCode::SERVICE_UNAVAILABLE => "Not available",
            _ => "Request failed",
        };
        Self { title, message: format_sentence(&api_error.message) }
    }
}

impl RequestContext {
    pub fn new(state: Arc<ServerState>, request: Request) -> Self {
        let ((parts, body), snapshot) = (request.into_parts(), state.registry.snapshot());
        let base_path = format!("{}/admin", snapshot.config.path_prefix());
        Self { state, parts, base_path, body: body.into() }
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.parts.headers.get(name)?.to_str().ok()
    }

    /// Whether the browser uses HTTPS, either to the relay or to a reverse proxy.
    pub fn is_https(&self) -> bool {
        self.parts.extensions.get() == Some(&Scheme::HTTPS)
            || self.get_header("x-forwarded-proto") == Some("https")
            || self.get_header("origin").is_some_and(|origin| origin.starts_with("https:"))
    }

    pub fn is_post(&self) -> bool {
        self.parts.method == Method::POST
    }

    /// Returns the path and query relative to `base_path`.
    pub fn current_path(&self) -> &str {
        let path_and_query =
            self.parts.uri.path_and_query().map_or("", |path_and_query| path_and_query.as_str());
        path_and_query.strip_prefix("/admin/").unwrap_or_default()
    }

    /// Reads the form body and the query. Rejects a cross-origin POST.
    pub async fn read_params(&self) -> Result<RequestParams, Response> {
        let mut params = RequestParams::default();
        if self.is_post() {
            if !self.is_same_origin() {
                let message = "changes must come from the dashboard's own pages";
                return Err(self.render_standalone_error(ApiError::new(
                    StatusCode::FORBIDDEN,
                    ErrorCode::Forbidden,
                    message,
                )));
            }
            let body = std::mem::take(&mut *self.body.lock());
            let form_body = self
                .state
                .body_reader
                .create_buffer(MAX_FORM_BYTES)
                .read_body(body, &self.parts.headers)
                .await;
            params.extend_from_encoded(
                &form_body.map_err(|api_error| self.render_standalone_error(api_error))?.bytes,
            );
        }
        params.extend_from_encoded(self.parts.uri.query().unwrap_or_default().as_bytes());
        Ok(params)
    }

    /// Whether the request comes from the dashboard's origin. Browsers send `Sec-Fetch-Site` only
    /// over HTTPS and to loopback, and `Origin` always.
    fn is_same_origin(&self) -> bool {
        if let Some(fetch_site) = self.get_header("sec-fetch-site") {
            return fetch_site == "same-origin";
        }
        let Some(origin) = self.get_header("origin") else { return false };
        let snapshot = self.state.registry.snapshot();
        let public_url = snapshot.config.public_url.as_ref();
        origin.split_once("://").is_some_and(|(_, host)| Some(host) == self.get_header("host"))
            || public_url.is_some_and(|url| url.origin().ascii_serialization() == origin)
    }

    pub fn get_cookie(&self, name: &str) -> Option<String> {
        let header_values = self.parts.headers.get_all(header::COOKIE).iter();
        let header_values =
            header_values.map(|header_value| String::from_utf8_lossy(header_value.as_bytes()));
        let mut cookies = header_values.flat_map(Cookie::split_parse_encoded).flatten();
        cookies.find(|cookie| cookie.name() == name).map(|cookie| cookie.value().into())
    }

    /// Adds a `Set-Cookie` header to `response`. A `max_age_seconds` of zero deletes the cookie.
    pub fn set_cookie(
        &self,
        response: &mut Response,
        name: &str,
        value: &str,
        max_age_seconds: u64,
    ) {
        let cookie = Cookie::build((name, value))
            .path(&self.base_path)
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(self.is_https())
            .max_age(cookie::time::Duration::seconds(max_age_seconds as i64));
        if let Ok(header_value) = HeaderValue::try_from(cookie.build().encoded().to_string()) {
            response.headers_mut().append(header::SET_COOKIE, header_value);
        }
    }

    /// Builds a redirect to `path`, which is relative to `base_path` to prevent an open redirect.
    pub fn redirect(&self, path: &str) -> Response {
        let path = percent_encoding::utf8_percent_encode(path, percent_encoding::CONTROLS);
        Redirect::to(&format!("{}/{path}", self.base_path)).into_response()
    }

    /// Renders a page without the navigation.
    pub fn render_standalone_page(
        &self,
        status: StatusCode,
        title: &str,
        content: &impl Template,
    ) -> Response {
        let layout = Layout {
            title,
            base_path: &self.base_path,
            content: render_html(content),
            ..Layout::default()
        };
        (status, Html(render_html(&layout))).into_response()
    }

    pub fn render_standalone_error(&self, api_error: ApiError) -> Response {
        let error_page = ErrorPage::from(&api_error);
        self.render_standalone_page(api_error.status, error_page.title, &error_page)
    }
}

impl AuthenticatedRequest {
    pub fn control(&self) -> &Control {
        &self.context.state.control
    }

    pub fn get_permissions(&self) -> Permissions {
        let has_grant = |grant| self.principal.has_grant(grant);
        Permissions {
            can_read_payloads: has_grant(Grant::Payloads),
            can_retry: has_grant(Grant::Retry),
            can_resolve: has_grant(Grant::Resolve),
            can_configure: has_grant(Grant::Configure),
            can_provision: has_grant(Grant::Provision),
            can_reveal_credentials: has_grant(Grant::Custody),
            is_admin: has_grant(Grant::Admin),
        }
    }

    /// Returns the pagination for the request's `cursor` parameter.
    pub fn build_pagination(&self, limit: usize) -> Pagination {
        Pagination { cursor: self.params.get("cursor"), ..build_first_page_pagination(limit) }
    }

    pub fn render_page(&self, section: &str, title: &str, content: &impl Template) -> Response {
        let context = &self.context;
        // A background refresh in another tab must not consume the flash message.
        let flash_message = context
            .get_cookie(FLASH_COOKIE)
            .filter(|_| context.get_header("x-background").is_none());
        let sections = SECTIONS
            .into_iter()
            .filter(|entry| entry.0 != "tokens" || self.get_permissions().is_admin);
        let layout = Layout {
            title,
            base_path: &context.base_path,
            current_path: context.current_path(),
            principal_name: Some(&self.principal.name),
            has_session: context.get_cookie(SESSION_COOKIE).is_some(),
            sections: sections.map(|(path, label)| (path, label, path == section)).collect(),
            flash_message,
            content: render_html(content),
        };
        let mut response = Html(render_html(&layout)).into_response();
        if layout.flash_message.is_some() {
            context.set_cookie(&mut response, FLASH_COOKIE, "", 0);
        }
        response
    }

    /// Redirects to `path`, which shows `message` once.
    pub fn redirect_with_flash(&self, path: &str, message: &str) -> Response {
        let mut response = self.context.redirect(path);
        self.context.set_cookie(&mut response, FLASH_COOKIE, message, FLASH_COOKIE_MAX_AGE_SECONDS);
        response
    }

    pub fn render_error(&self, error: Error) -> Response {
        let api_error = ApiError::from(error);
        let error_page = ErrorPage::from(&api_error);
        (api_error.status, self.render_page("", error_page.title, &error_page)).into_response()
    }
}

/// Returns the pagination for the first `limit` items. It omits event bodies, which dashboard lists
/// do not show.
pub fn build_first_page_pagination(limit: usize) -> Pagination {
    Pagination { limit: Some(limit.to_string()), without_bodies: true, ..Pagination::default() }
}

/// Maps a permission error to `None`, so that the page omits that section.
pub fn ignore_forbidden<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::Forbidden(_) | Error::OutOfScope(_)) => Ok(None),
        result => result.map(Some),
    }
}
