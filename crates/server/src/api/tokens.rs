use hookrelay_api_types::{
    ChangeResponse, LoginLink, NewToken, PreviewQuery, PrincipalView, RotateTokenRequest, TokenView,
};
use hookrelay_control::Edit;
use http::StatusCode;

use super::{changes::submit_change, request::ApiRequest};
use crate::{
    login_link::build_login_link_path,
    response::{ApiError, Response, build_json_response},
};

/// Create a single-use link that signs in to the dashboard as the calling token
#[utoipa::path(post, path = "/login-links",
    responses((status = 200, description = "The link", body = LoginLink)))]
pub async fn create_login_link(request: ApiRequest) -> Result<Response, ApiError> {
    request.read_body_fields().await?.finish()?;
    let (code, expires_at) =
        request.control().sessions.create_login_link(&request.principal).await?;
    let (path, snapshot) = (build_login_link_path(&code), request.state.registry.snapshot());
    let url = snapshot.config.build_public_url(&path).filter(|_| request.is_on_public_listener());
    Ok(build_json_response(StatusCode::OK, &LoginLink { path, url, expires_at }))
}

/// Get the calling token's permissions
#[utoipa::path(get, path = "/me",
    responses((status = 200, description = "The authenticated principal", body = PrincipalView)))]
pub async fn get_current_principal(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(StatusCode::OK, &request.principal.to_view()))
}

/// List the tokens that were created through the API
#[utoipa::path(get, path = "/tokens",
    responses((status = 200, description = "Newest first", body = [TokenView])))]
pub async fn list_tokens(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().tokens.list_tokens(&request.principal).await?,
    ))
}

/// Get a token's grants, allowed sources and sinks, and expiry
#[utoipa::path(get, path = "/tokens/{name}",
    responses((status = 200, description = "The token, without its secret value", body = TokenView)))]
pub async fn get_token(mut request: ApiRequest) -> Result<Response, ApiError> {
    let name = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().tokens.get_token(&request.principal, &name).await?,
    ))
}

/// Create a token
#[utoipa::path(post, path = "/tokens", params(PreviewQuery), request_body = NewToken,
    responses((status = 200, body = ChangeResponse)))]
pub async fn create_token(request: ApiRequest) -> Result<Response, ApiError> {
    let token = request.deserialize_body().await?;
    submit_change(request, Edit::CreateToken { token }.into(), "applied").await
}

/// Replace a token's secret value, keeping its name and grants
#[utoipa::path(post, path = "/tokens/{name}/rotate", params(PreviewQuery),
    request_body = Option<RotateTokenRequest>, responses((status = 200, body = ChangeResponse)))]
pub async fn rotate_token(mut request: ApiRequest) -> Result<Response, ApiError> {
    let (name, RotateTokenRequest { overlap }) =
        (request.read_path_parameter().await?, request.deserialize_body().await?);
    submit_change(request, Edit::RotateToken { name, overlap }.into(), "applied").await
}

/// Revoke a token
#[utoipa::path(delete, path = "/tokens/{name}", params(PreviewQuery), responses((status = 200, body = ChangeResponse)))]
pub async fn revoke_token(mut request: ApiRequest) -> Result<Response, ApiError> {
    let name = request.read_path_parameter().await?;
    request.read_body_fields().await?.finish()?;
    submit_change(request, Edit::RevokeToken { name }.into(), "applied").await
}
