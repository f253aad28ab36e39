//! `/sources` and `/sinks`. Both have the same routes.

use hookrelay_api_types::{
    ApplyManifestRequest, ChangeResponse, CreateDefinitionRequest, CredentialKind, DefinitionView,
    ExpectedRevision, FinishRotationRequest, Manifest, Pagination, PreviewQuery, RenameRequest,
    RotateRequest, UpdateSettingsRequest, Verification,
};
use hookrelay_control::{DefinitionKind, DefinitionRef, Edit, WriteMode, WriteOnly};
use http::StatusCode;

use super::{changes::submit_change, request::ApiRequest};
use crate::response::{ApiError, Response, build_json_response};

const MAX_MANIFEST_BYTES: usize = 16 << 20;

async fn read_target(
    request: &mut ApiRequest,
    kind: DefinitionKind,
    revision: Option<i64>,
) -> Result<DefinitionRef, ApiError> {
    Ok(DefinitionRef { kind, name: request.read_path_parameter().await?, revision })
}

async fn update_settings(
    mut request: ApiRequest,
    kind: DefinitionKind,
    mode: WriteMode,
) -> Result<Response, ApiError> {
    let UpdateSettingsRequest { settings, generate, revision } = request.deserialize_body().await?;
    let (target, settings) = (read_target(&mut request, kind, revision).await?, settings.into());
    submit_change(request, Edit::Upsert { target, mode, settings, generate }.into(), "applied")
        .await
}

async fn submit_edit(
    mut request: ApiRequest,
    kind: DefinitionKind,
    build_edit: fn(DefinitionRef) -> Edit,
) -> Result<Response, ApiError> {
    let ExpectedRevision { revision } = request.deserialize_body().await?;
    let target = read_target(&mut request, kind, revision).await?;
    submit_change(request, build_edit(target).into(), "applied").await
}

/// Defines the handlers for one `DefinitionKind`. `#[utoipa::path]` accepts only literals, so each
/// path is an argument.
macro_rules! handlers {
    ($module:ident, $kind:expr, $all:tt, $one:tt, $rename:tt, $rotate:tt, $finish:tt,
     $retire:tt, $restore:tt, $reveal:tt) => {
        pub mod $module {
            use utoipa_axum::routes;

            use super::*;

            pub fn routes() -> crate::api::Routes {
                crate::api::Routes::new()
                    .routes(routes!(list_definitions, create_definition))
                    .routes(routes!(get_definition, replace_settings, patch_settings, finalise_definition))
                    .routes(routes!(rename_definition))
                    .routes(routes!(rotate_credential))
                    .routes(routes!(finish_rotation))
                    .routes(routes!(retire_definition))
                    .routes(routes!(restore_definition))
                    .routes(routes!(reveal_credentials))
            }

            /// List definitions, including those from the config file
            #[utoipa::path(get, path = $all, params(Pagination),
                responses((status = 200, description = "Newest first", body = [DefinitionView])))]
            async fn list_definitions(request: ApiRequest) -> Result<Response, ApiError> {
                let pagination = request.deserialize_query()?;
                let listing = request.control().definitions.list_definitions(&request.principal, $kind, &pagination).await?;
                Ok(request.add_next_page_link(build_json_response(StatusCode::OK, &listing.items), listing.next_cursor))
            }

            /// Get a definition, without its secrets
            #[utoipa::path(get, path = $one,
                responses((status = 200, description = "The definition", body = DefinitionView)))]
            async fn get_definition(mut request: ApiRequest) -> Result<Response, ApiError> {
                let name = request.read_path_parameter().await?;
                let view = request.control().definitions.get_definition(&request.principal, $kind, &name).await?;
                Ok(build_json_response(StatusCode::OK, &view))
            }

            /// Create a definition
            #[utoipa::path(post, path = $all, params(PreviewQuery), request_body = CreateDefinitionRequest,
                responses((status = 200, body = ChangeResponse)))]
            async fn create_definition(request: ApiRequest) -> Result<Response, ApiError> {
                let CreateDefinitionRequest { name, settings, generate } = request.deserialize_body().await?;
                let (target, mode) = (DefinitionRef { kind: $kind, name, revision: None }, WriteMode::Create);
                let change = Edit::Upsert { target, mode, settings: settings.into(), generate };
                submit_change(request, change.into(), "applied").await
            }

            /// Replace a definition's settings
            #[utoipa::path(put, path = $one, params(PreviewQuery), request_body = UpdateSettingsRequest,
                responses((status = 200, body = ChangeResponse)))]
            async fn replace_settings(request: ApiRequest) -> Result<Response, ApiError> {
                update_settings(request, $kind, WriteMode::Replace).await
            }

            /// Update some of a definition's settings
            #[utoipa::path(patch, path = $one, params(PreviewQuery), request_body = UpdateSettingsRequest,
                responses((status = 200, body = ChangeResponse)))]
            async fn patch_settings(request: ApiRequest) -> Result<Response, ApiError> {
                update_settings(request, $kind, WriteMode::Patch).await
            }

            /// Finalise a retired definition
            #[utoipa::path(delete, path = $one, params(PreviewQuery), request_body = Option<ExpectedRevision>,
                responses((status = 200, body = ChangeResponse)))]
            async fn finalise_definition(request: ApiRequest) -> Result<Response, ApiError> {
                submit_edit(request, $kind, Edit::Finalise).await
            }

            /// Rename a definition, keeping its queue, history and routes
            #[utoipa::path(post, path = $rename, params(PreviewQuery), request_body = RenameRequest,
                responses((status = 200, body = ChangeResponse)))]
            async fn rename_definition(mut request: ApiRequest) -> Result<Response, ApiError> {
                let RenameRequest { to, revision } = request.deserialize_body().await?;
                let target = read_target(&mut request, $kind, revision).await?;
                submit_change(request, Edit::Rename { target, new_name: to }.into(), "applied").await
            }

            /// Add a new secret or slug, keeping the old one valid
            #[utoipa::path(post, path = $rotate, params(PreviewQuery),
                request_body = Option<RotateRequest>, responses((status = 200, body = ChangeResponse)))]
            async fn rotate_credential(mut request: ApiRequest) -> Result<Response, ApiError> {
                let RotateRequest { what, secret, revision } = request.deserialize_body().await?;
                let target = read_target(&mut request, $kind, revision).await?;
                let (what, secret) = (what.unwrap_or(CredentialKind::Secret), secret.map(WriteOnly::from_secret));
                submit_change(request, Edit::Rotate { target, credential: what, secret }.into(), "applied").await
            }

            /// Remove the old secret or slug
            #[utoipa::path(post, path = $finish, params(PreviewQuery),
                request_body = Option<FinishRotationRequest>, responses((status = 200, body = ChangeResponse)))]
            async fn finish_rotation(mut request: ApiRequest) -> Result<Response, ApiError> {
                let FinishRotationRequest { what, revision } = request.deserialize_body().await?;
                let target = read_target(&mut request, $kind, revision).await?;
                let what = what.unwrap_or(CredentialKind::Secret);
                submit_change(request, Edit::FinishRotation { target, credential: what }.into(), "applied").await
            }

            /// Retire a definition. Its pending deliveries are still sent
            #[utoipa::path(post, path = $retire, params(PreviewQuery), request_body = Option<ExpectedRevision>,
                responses((status = 200, body = ChangeResponse)))]
            async fn retire_definition(request: ApiRequest) -> Result<Response, ApiError> {
                submit_edit(request, $kind, Edit::Retire).await
            }

            /// Restore a retired definition
            #[utoipa::path(post, path = $restore, params(PreviewQuery), request_body = Option<ExpectedRevision>,
                responses((status = 200, body = ChangeResponse)))]
            async fn restore_definition(request: ApiRequest) -> Result<Response, ApiError> {
                submit_edit(request, $kind, Edit::Restore).await
            }

            /// Reveal the private URL and secret that the relay generated
            #[utoipa::path(post, path = $reveal, params(PreviewQuery), request_body = Option<ExpectedRevision>,
                responses((status = 200, body = ChangeResponse)))]
            async fn reveal_credentials(request: ApiRequest) -> Result<Response, ApiError> {
                submit_edit(request, $kind, Edit::Reveal).await
            }
        }
    };
}

handlers! {
    sources, DefinitionKind::Source, "/sources", "/sources/{name}", "/sources/{name}/rename",
    "/sources/{name}/rotate", "/sources/{name}/finish-rotation", "/sources/{name}/retire",
    "/sources/{name}/restore", "/sources/{name}/reveal"
}
handlers! {
    sinks, DefinitionKind::Sink, "/sinks", "/sinks/{name}", "/sinks/{name}/rename",
    "/sinks/{name}/rotate", "/sinks/{name}/finish-rotation", "/sinks/{name}/retire",
    "/sinks/{name}/restore", "/sinks/{name}/reveal"
}

/// Check a source's authentication with an event that is neither stored nor delivered
#[utoipa::path(post, path = "/sources/{name}/verify",
    responses((status = 200, description = "The verification result", body = Verification)))]
pub async fn verify_source(mut request: ApiRequest) -> Result<Response, ApiError> {
    let name = request.read_path_parameter().await?;
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().source_verifier.verify_source(&request.principal, &name).await?,
    ))
}

/// Export the managed sources and sinks, without secrets
#[utoipa::path(get, path = "/manifest",
    responses((status = 200, description = "The current manifest", body = Manifest)))]
pub async fn export_manifest(request: ApiRequest) -> Result<Response, ApiError> {
    Ok(build_json_response(
        StatusCode::OK,
        &request.control().definitions.export_manifest(&request.principal).await?,
    ))
}

/// Reconcile many sources and sinks in one change
#[utoipa::path(post, path = "/manifest", params(PreviewQuery), request_body = ApplyManifestRequest,
    responses((status = 200, body = ChangeResponse)))]
pub async fn apply_manifest(request: ApiRequest) -> Result<Response, ApiError> {
    let ApplyManifestRequest { sources, sinks, prune } =
        request.deserialize_body_with_limit(MAX_MANIFEST_BYTES).await?;
    let manifest = Manifest { sources, sinks }.into();
    submit_change(request, Edit::Manifest { manifest, prune }.into(), "applied").await
}
