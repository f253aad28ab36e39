//! `/github`. Credentials are sent in request bodies, so read-only GitHub operations also use POST.

use hookrelay_api_types::{
    AccountView, AdoptHookRequest, AuthOnlyRequest, ChangeResponse, CreateHookRequest,
    CredentialKind, DeleteHookRequest, ErrorCode, Fleet, GithubAuth, HandoffRequest, HookReport,
    HookTarget, HookView, ListRepositoriesRequest, NewAccount, PreviewQuery,
    RATE_LIMIT_RESET_HEADER, RotateHookRequest, SetHookEventsRequest, SyncHookRequest,
};
use hookrelay_github::{FleetMode, GithubError, HookOperation, NewHook, build_account_removal};
use hookrelay_model::ValidationError;
use http::{HeaderName, StatusCode};
use serde::de::DeserializeOwned;
use utoipa_axum::routes;

use super::{
    Routes,
    changes::{build_applied_response, submit_change},
    request::ApiRequest,
};
use crate::response::{ApiError, Response, build_json_response};

type ApiResult = Result<Response, ApiError>;

pub fn build_routes() -> Routes {
    Routes::new()
        .routes(routes!(list_accounts))
        .routes(routes!(set_account, delete_account))
        .routes(routes!(list_hooks, create_hook))
        .routes(routes!(create_handoff))
        .routes(routes!(adopt_hook))
        .routes(routes!(sync_hook))
        .routes(routes!(verify_hook))
        .routes(routes!(set_hook_events))
        .routes(routes!(rotate_hook_credentials))
        .routes(routes!(recover_missed_events))
        .routes(routes!(delete_hook))
        .routes(routes!(list_repositories))
        .routes(routes!(plan_fleet))
        .routes(routes!(apply_fleet))
        .routes(routes!(verify_fleet))
}

impl From<GithubError> for ApiError {
    fn from(github_error: GithubError) -> Self {
        let (status, code) = match github_error {
            GithubError::Control(error) => return error.into(),
            GithubError::Rejected { .. } => (StatusCode::CONFLICT, ErrorCode::GithubRefused),
            GithubError::Indeterminate(_) => {
                (StatusCode::SERVICE_UNAVAILABLE, ErrorCode::GithubUnavailable)
            }
            GithubError::RateLimited(reset_at) => {
                return Self::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    ErrorCode::GithubLimited,
                    github_error,
                )
                .with_header(HeaderName::from_static(RATE_LIMIT_RESET_HEADER), reset_at);
            }
        };
        Self::new(status, code, github_error)
    }
}

/// Parses the body, and rejects `?preview`: ignoring it would apply a change that was meant as a
/// dry run.
async fn read_body_without_preview<T: DeserializeOwned>(
    request: &ApiRequest,
) -> Result<T, ApiError> {
    if request.is_preview()? {
        return Err(ValidationError::new(
            "this route does not support previews; nothing was changed",
        )
        .prepend_path("preview")
        .into());
    }
    request.deserialize_body().await
}

async fn run_hook_operation(
    mut request: ApiRequest,
    operation: HookOperation,
    auth: GithubAuth,
) -> ApiResult {
    let source_name = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request
            .github()
            .operations
            .run_operation(&request.principal, &source_name, operation, auth)
            .await?,
    ))
}

async fn run_fleet_operation(request: ApiRequest, mode: FleetMode) -> ApiResult {
    let fleet = read_body_without_preview(&request).await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.github().fleets.run_fleet(&request.principal, fleet, mode).await?,
    ))
}

/// List the stored GitHub accounts
#[utoipa::path(get, path = "/github/accounts",
    responses((status = 200, description = "By name", body = [AccountView])))]
async fn list_accounts(request: ApiRequest) -> ApiResult {
    Ok(build_json_response(
        StatusCode::OK,
        &request.github().accounts.list_accounts(&request.principal).await?,
    ))
}

/// Validate a token or an App's key against GitHub, and store it
#[utoipa::path(put, path = "/github/accounts/{name}", params(PreviewQuery),
    request_body = NewAccount, responses((status = 200, body = ChangeResponse)))]
async fn set_account(mut request: ApiRequest) -> ApiResult {
    let (name, account) = (request.read_path_parameter().await?, request.deserialize_body().await?);
    let change =
        request.github().accounts.validate_account(&request.principal, &name, account).await?;
    submit_change(request, change, "applied").await
}

/// Delete a stored GitHub account
#[utoipa::path(delete, path = "/github/accounts/{name}", params(PreviewQuery),
    responses((status = 200, body = ChangeResponse)))]
async fn delete_account(mut request: ApiRequest) -> ApiResult {
    let change = build_account_removal(&request.read_path_parameter().await?);
    submit_change(request, change, "applied").await
}

/// List the managed hooks
#[utoipa::path(get, path = "/github/hooks",
    responses((status = 200, description = "By source", body = [HookView])))]
async fn list_hooks(request: ApiRequest) -> ApiResult {
    Ok(build_json_response(
        StatusCode::OK,
        &request.github().operations.list_hooks(&request.principal).await?,
    ))
}

/// Create a source and install its hook
#[utoipa::path(post, path = "/github/hooks", request_body = CreateHookRequest,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn create_hook(request: ApiRequest) -> ApiResult {
    let CreateHookRequest { name, repo, org, settings, auth } =
        read_body_without_preview(&request).await?;
    let new_hook = NewHook {
        name,
        target: HookTarget::from_repo_or_org(repo.as_deref(), org.as_deref())?,
        settings,
    };
    Ok(build_json_response(
        StatusCode::OK,
        &request.github().setup.add_hook(&request.principal, new_hook, auth).await?,
    ))
}

/// Create a source whose hook someone else installs
#[utoipa::path(post, path = "/github/handoffs", request_body = HandoffRequest,
    responses((status = 200, body = ChangeResponse)))]
async fn create_handoff(request: ApiRequest) -> ApiResult {
    let HandoffRequest { name, settings } = read_body_without_preview(&request).await?;
    let receipt = request.github().setup.hand_off_hook(&request.principal, &name, settings).await?;
    Ok(build_applied_response(receipt, "applied"))
}

/// Manage the hook of an existing source, installing it if there is none
#[utoipa::path(post, path = "/github/hooks/{source}/adopt", request_body = AdoptHookRequest,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn adopt_hook(request: ApiRequest) -> ApiResult {
    let AdoptHookRequest { repo, org, hook: hook_id, auth } =
        read_body_without_preview(&request).await?;
    let target = HookTarget::from_repo_or_org(repo.as_deref(), org.as_deref())?;
    run_hook_operation(request, HookOperation::Adopt { target, hook_id }, auth).await
}

/// Update the hook to match its source
#[utoipa::path(post, path = "/github/hooks/{source}/sync", request_body = Option<SyncHookRequest>,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn sync_hook(request: ApiRequest) -> ApiResult {
    let SyncHookRequest { force, dry_run, auth } = read_body_without_preview(&request).await?;
    run_hook_operation(
        request,
        if dry_run { HookOperation::Compare } else { HookOperation::Sync { force } },
        auth,
    )
    .await
}

/// Report drift, and have GitHub send a ping
#[utoipa::path(post, path = "/github/hooks/{source}/verify", request_body = Option<AuthOnlyRequest>,
    responses((status = 200, description = "The verification report", body = HookReport)))]
async fn verify_hook(request: ApiRequest) -> ApiResult {
    let AuthOnlyRequest { auth } = read_body_without_preview(&request).await?;
    run_hook_operation(request, HookOperation::Verify, auth).await
}

/// Set the event profiles of the source, then of its hook
#[utoipa::path(post, path = "/github/hooks/{source}/events", request_body = SetHookEventsRequest,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn set_hook_events(request: ApiRequest) -> ApiResult {
    let SetHookEventsRequest { events, auth } = read_body_without_preview(&request).await?;
    run_hook_operation(request, HookOperation::SetEvents(events), auth).await
}

/// Rotate the secret or slug of the source and its hook
#[utoipa::path(post, path = "/github/hooks/{source}/rotate", request_body = Option<RotateHookRequest>,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn rotate_hook_credentials(request: ApiRequest) -> ApiResult {
    let RotateHookRequest { what, overlap, auth } = read_body_without_preview(&request).await?;
    let credentials = if what.is_empty() { vec![CredentialKind::Secret] } else { what };
    run_hook_operation(
        request,
        HookOperation::Rotate { credentials, overlap: overlap.map(|interval| interval.0) },
        auth,
    )
    .await
}

/// Request redelivery of the events that the relay never accepted
#[utoipa::path(post, path = "/github/hooks/{source}/recover", request_body = Option<AuthOnlyRequest>,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn recover_missed_events(request: ApiRequest) -> ApiResult {
    let AuthOnlyRequest { auth } = read_body_without_preview(&request).await?;
    run_hook_operation(request, HookOperation::Recover, auth).await
}

/// Delete the hook
#[utoipa::path(post, path = "/github/hooks/{source}/delete", request_body = Option<DeleteHookRequest>,
    responses((status = 200, description = "The operation's report", body = HookReport)))]
async fn delete_hook(request: ApiRequest) -> ApiResult {
    let DeleteHookRequest { forget, retire, auth } = read_body_without_preview(&request).await?;
    run_hook_operation(request, HookOperation::Delete { forget, retire }, auth).await
}

/// List an owner's repositories
#[utoipa::path(post, path = "/github/repositories", request_body = ListRepositoriesRequest,
    responses((status = 200, description = "By name", body = [String])))]
async fn list_repositories(request: ApiRequest) -> ApiResult {
    let ListRepositoriesRequest { owner, auth } = read_body_without_preview(&request).await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.github().fleets.list_repositories(&request.principal, &owner, &auth).await?,
    ))
}

/// Preview the changes that applying a fleet would make
#[utoipa::path(post, path = "/github/fleet/plan", request_body = Fleet,
    responses((status = 200, description = "By repository and profile", body = [HookReport])))]
async fn plan_fleet(request: ApiRequest) -> ApiResult {
    run_fleet_operation(request, FleetMode::Plan).await
}

/// Create a source and a hook for each repository and profile
#[utoipa::path(post, path = "/github/fleet/apply", request_body = Fleet,
    responses((status = 200, description = "By repository and profile", body = [HookReport])))]
async fn apply_fleet(request: ApiRequest) -> ApiResult {
    run_fleet_operation(request, FleetMode::Apply).await
}

/// Report a fleet's drift, and have GitHub ping each hook
#[utoipa::path(post, path = "/github/fleet/verify", request_body = Fleet,
    responses((status = 200, description = "By repository and profile", body = [HookReport])))]
async fn verify_fleet(request: ApiRequest) -> ApiResult {
    run_fleet_operation(request, FleetMode::Verify).await
}
