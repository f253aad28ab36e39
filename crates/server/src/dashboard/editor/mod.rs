//! The pages that add or edit a source or sink. A source also gets a routing preview.

mod settings_form;
mod sink;
mod source;

use askama::Template;
use axum::response::IntoResponse;
use hookrelay_api_types::{
    CredentialKind, DefinitionView, ExplainRequest, Explanation, Filter, Owner, Receipt,
};
use hookrelay_control::{DefinitionKind, DefinitionRef, Edit, Error, WriteMode};
use hookrelay_model::ValidationError;
use http::StatusCode;

use self::settings_form::{FieldGroup, SettingsForm, SettingsTable};
use super::{
    changes::build_success_response,
    form::assign_form_error,
    formatting::*,
    pages::definitions::build_definition_path,
    request_context::{AuthenticatedRequest, PageResult, build_first_page_pagination},
};

const PREVIEW_EVENT_COUNT: usize = 5;

#[derive(Template)]
#[template(path = "editor.html")]
struct EditorPage {
    title: String,
    back_path: String,
    revision: String,
    is_read_only: bool,
    groups: Vec<FieldGroup>,
    error_message: Option<String>,
    preview: Option<Preview>,
}

#[derive(Default)]
struct Preview {
    is_sample: bool,
    /// The result of routing each previewed event with the unsaved settings.
    explanations: Vec<Explanation>,
    error_message: Option<String>,
}

pub async fn add_definition(request: AuthenticatedRequest, kind: DefinitionKind) -> PageResult {
    let sink_type = request.params.get_text("type");
    let form = match kind {
        DefinitionKind::Source => source::build_form(&request, None).await?,
        DefinitionKind::Sink if sink_type.is_empty() => {
            return Ok(sink::render_type_chooser(&request));
        }
        DefinitionKind::Sink => sink::build_form(sink_type, true),
    };
    handle_editor_request(&request, kind, form, None).await
}

pub async fn edit_definition(request: AuthenticatedRequest, kind: DefinitionKind) -> PageResult {
    let stored_definition = request
        .control()
        .definitions
        .get_definition(&request.principal, kind, request.params.get_text("name"))
        .await?;
    let form = match kind {
        DefinitionKind::Source => source::build_form(&request, Some(&stored_definition)).await?,
        DefinitionKind::Sink if stored_definition.owner == Owner::File => {
            return Ok(request
                .context
                .redirect(&build_definition_path(kind, &stored_definition.name)));
        }
        DefinitionKind::Sink => sink::build_form(&stored_definition.type_name, false),
    };
    handle_editor_request(&request, kind, form, Some(&stored_definition)).await
}

async fn handle_editor_request(
    request: &AuthenticatedRequest,
    kind: DefinitionKind,
    mut form: SettingsForm,
    stored_definition: Option<&DefinitionView>,
) -> PageResult {
    let (params, name) = (&request.params, request.params.get_text("name"));
    if let Some(stored_definition) = stored_definition {
        form.load_definition(stored_definition);
    }
    // Keep the submitted revision, so that a stale form also conflicts when it is submitted again.
    let mut revision = stored_definition.and_then(|stored_definition| stored_definition.revision);
    if request.context.is_post() {
        form.fields_mut().for_each(|field| field.fill_from(params));
        revision = params.get_text("revision").parse().ok();
    }
    let (mut status, mut error_message) = (StatusCode::OK, None);
    if request.context.is_post() && params.get("preview").is_none() {
        let target = DefinitionRef { kind, name: name.into(), revision };
        match save_definition(request, target, &form, stored_definition.is_none()).await {
            Ok(receipt) => {
                let success_message = format!(
                    "{} {name}",
                    if stored_definition.is_none() { "Added" } else { "Saved" }
                );
                return Ok(build_success_response(
                    request,
                    &receipt,
                    &success_message,
                    &build_definition_path(kind, name),
                ));
            }
            Err(error) => {
                let form_error = assign_form_error(error, form.fields_mut());
                (status, error_message) = (form_error.0, Some(form_error.1));
            }
        }
    }
    let preview =
        match kind == DefinitionKind::Source && request.get_permissions().can_read_payloads {
            true => Some(
                build_preview(request, form.to_table(), stored_definition).await.unwrap_or_else(
                    |error| Preview {
                        error_message: Some(assign_form_error(error, []).1),
                        ..Preview::default()
                    },
                ),
            ),
            false => None,
        };
    let is_read_only =
        stored_definition.is_some_and(|stored_definition| stored_definition.owner == Owner::File);
    let page = EditorPage {
        title: match stored_definition {
            Some(_) if is_read_only => format!("Try filters and templates on {name}"),
            Some(_) => format!("Edit {name}"),
            None => format!("Add a {kind}"),
        },
        back_path: stored_definition
            .map_or(format!("{kind}s"), |_| build_definition_path(kind, name)),
        revision: revision.map(|revision| revision.to_string()).unwrap_or_default(),
        groups: form.groups,
        is_read_only,
        error_message,
        preview,
    };
    Ok((status, request.render_page(&format!("{kind}s"), &page.title, &page)).into_response())
}

async fn save_definition(
    request: &AuthenticatedRequest,
    target: DefinitionRef,
    form: &SettingsForm,
    is_new: bool,
) -> Result<Receipt, Error> {
    let (mut settings, mut credentials_to_generate) = (form.to_table()?, Vec::new());
    match request.params.get_text(settings_form::AUTH_METHOD_FIELD) {
        "slug" => credentials_to_generate.push(CredentialKind::Slug),
        "open" => _ = settings.insert("unauthenticated".into(), true.into()),
        _ => {}
    }
    let mode = if is_new { WriteMode::Create } else { WriteMode::Replace };
    let edit =
        Edit::Upsert { target, mode, settings: settings.into(), generate: credentials_to_generate };
    request.control().changes.apply_change(&request.principal, edit.into()).await
}

async fn build_preview(
    request: &AuthenticatedRequest,
    draft_settings: Result<SettingsTable, ValidationError>,
    stored_definition: Option<&DefinitionView>,
) -> Result<Preview, Error> {
    let (control, principal, mut draft_settings) =
        (request.control(), &request.principal, draft_settings?);
    draft_settings.retain(|key, _| hookrelay_config::is_readable_source_key(key));
    let mut events = Vec::new();
    if let Some(stored_definition) = stored_definition {
        let source_filter =
            Filter { source: Some(stored_definition.name.clone()), ..Filter::default() };
        events = control
            .history
            .list_events(
                principal,
                &source_filter,
                &build_first_page_pagination(PREVIEW_EVENT_COUNT),
            )
            .await?
            .items;
    }
    let build_explain_request = |event_id| ExplainRequest {
        source: Some(request.params.get("name").unwrap_or("new-source".into())),
        draft: Some(draft_settings.clone().into()),
        event_id,
        request: None,
    };
    let mut explanations = Vec::new();
    for event in events {
        match control
            .explainer
            .explain_request(principal, build_explain_request(Some(event.id)))
            .await
        {
            Err(Error::PayloadRemoved) => {}
            result => explanations.push(result?),
        }
    }
    let is_sample = explanations.is_empty();
    if is_sample {
        explanations
            .push(control.explainer.explain_request(principal, build_explain_request(None)).await?);
    }
    Ok(Preview { is_sample, explanations, error_message: None })
}
