//! Authenticates dashboard requests by session cookie, bearer token or proxy JWT.

use std::sync::Arc;

use askama::Template;
use axum::extract::{FromRequestParts, Path, Request, State as StateExtractor};
use hookrelay_control::{Error, Principal, SESSION_TTL};
use http::StatusCode;

use super::{
    form::{RequestParams, encode_query},
    formatting::{RenderInlineCode, format_sentence},
    request_context::{AuthenticatedRequest, RequestContext, SESSION_COOKIE},
};
use crate::{
    ServerState,
    bearer_token::parse_bearer_token,
    response::{ApiError, Response},
};

#[derive(Template)]
#[template(path = "login.html")]
struct LoginPage<'a> {
    next_path: &'a str,
    error_message: Option<String>,
}

/// Identifies the principal, then reads the path, form and query parameters.
pub async fn authenticate_request(
    mut context: RequestContext,
) -> Result<AuthenticatedRequest, Response> {
    let principal = identify_principal(&context).await?;
    let path_parameters =
        Path::<Vec<(String, String)>>::from_request_parts(&mut context.parts, &()).await;
    let mut params = RequestParams(path_parameters.map(|path| path.0).unwrap_or_default());
    params.0.extend(context.read_params().await?.0);
    Ok(AuthenticatedRequest { context: context.into(), principal, params })
}

async fn identify_principal(context: &RequestContext) -> Result<Principal, Response> {
    let (state, snapshot) = (&context.state, context.state.registry.snapshot());
    let mut result = Err(Error::Unauthenticated);
    if let Some(session_secret) = context.get_cookie(SESSION_COOKIE) {
        result = state.control.sessions.authenticate_session(&session_secret).await;
    }
    if let (Err(_), Some(token)) = (&result, parse_bearer_token(&context.parts.headers)) {
        result = state.control.authenticator.authenticate(token).await;
    }
    if let (Err(_), Some(proxy_login)) = (&result, &snapshot.config.proxy_login)
        && let Some(jwt) = context.get_header(&proxy_login.header_name)
    {
        return state.jwks_cache.verify_jwt(proxy_login, jwt).await.map_err(|reason| {
            let error_message = format_sentence(&format!("proxy sign-in failed: {reason}"));
            render_login_page(
                context,
                StatusCode::UNAUTHORIZED,
                context.current_path(),
                Some(error_message),
            )
        });
    }
    let is_browser =
        context.get_header("accept").is_some_and(|accept| accept.contains("text/html"));
    result.map_err(|error| match error {
        Error::Unauthenticated if is_browser => {
            let next_path = if context.is_post() { "" } else { context.current_path() };
            context.redirect(
                format!("login?{}", encode_query([("next", next_path)])).trim_end_matches('?'),
            )
        }
        Error::Unauthenticated => ApiError::from(error).into(),
        error => context.render_standalone_error(error.into()),
    })
}

fn render_login_page(
    context: &RequestContext,
    status: StatusCode,
    next_path: &str,
    error_message: Option<String>,
) -> Response {
    context.render_standalone_page(status, "Sign in", &LoginPage { next_path, error_message })
}

pub async fn show_login(
    StateExtractor(state): StateExtractor<Arc<ServerState>>,
    request: Request,
) -> Result<Response, Response> {
    let context = RequestContext::new(state, request);
    Ok(render_login_page(
        &context,
        StatusCode::OK,
        context.read_params().await?.get_text("next"),
        None,
    ))
}

pub async fn submit_login(
    StateExtractor(state): StateExtractor<Arc<ServerState>>,
    request: Request,
) -> Result<Response, Response> {
    let context = RequestContext::new(state, request);
    let (params, control) = (context.read_params().await?, &context.state.control);
    let (principal, failure_message) = match params.get("code") {
        Some(code) => (
            control.sessions.redeem_login_link(&code).await,
            "This link was already used or has expired.",
        ),
        None => (
            control.authenticator.authenticate(params.get_text("token").as_bytes()).await,
            "This token is invalid or has expired.",
        ),
    };
    let session_result = async { control.sessions.start_session(&principal?).await }.await;
    let session_secret = session_result.map_err(|error| match error {
        Error::Unauthenticated => render_login_page(
            &context,
            StatusCode::UNAUTHORIZED,
            params.get_text("next"),
            Some(failure_message.into()),
        ),
        error => context.render_standalone_error(error.into()),
    })?;
    let mut response = context.redirect(&params.get("next").unwrap_or("overview".into()));
    context.set_cookie(
        &mut response,
        SESSION_COOKIE,
        session_secret.expose(),
        SESSION_TTL.as_secs(),
    );
    Ok(response)
}

pub async fn log_out(
    StateExtractor(state): StateExtractor<Arc<ServerState>>,
    request: Request,
) -> Result<Response, Response> {
    let context = RequestContext::new(state, request);
    context.read_params().await?;
    if let Some(session_secret) = context.get_cookie(SESSION_COOKIE) {
        context
            .state
            .control
            .sessions
            .end_session(&session_secret)
            .await
            .map_err(|error| context.render_standalone_error(error.into()))?;
    }
    let mut response = context.redirect("login");
    context.set_cookie(&mut response, SESSION_COOKIE, "", 0);
    Ok(response)
}
