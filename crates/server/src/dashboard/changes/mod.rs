//! Confirmation pages for changes. GET previews the change, and POST applies it.

mod definitions;
mod deliveries;

use askama::Template;
use axum::response::IntoResponse;
use hookrelay_api_types::{Receipt, SampleRequest};
use hookrelay_control::{Change, DefinitionKind, Error};
use http::StatusCode;

use super::{
    form::{Field, assign_form_error},
    formatting::*,
    pages::definitions::{build_definition_path, build_source_url},
    request_context::{AuthenticatedRequest, PageResult},
};
use crate::response::Response;

/// A change and the content of its confirmation page.
#[derive(Default)]
struct ChangeForm {
    /// `None` until the form is submitted, if the change needs user input.
    change: Option<Change>,
    title: String,
    description: &'static str,
    button_label: &'static str,
    is_destructive: bool,
    fields: Vec<Field>,
    /// Values from the preview that the POST must reuse.
    hidden_fields: Vec<(&'static str, String)>,
    /// The label of the affected count. Empty hides the count.
    count_label: &'static str,
    /// Whether more items match than one change can include.
    is_capped: bool,
    /// Such as "Replayed".
    success_message: &'static str,
    back_path: String,
    /// The redirect target after success. Defaults to `back_path`.
    success_path: Option<String>,
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct ConfirmationPage {
    form: ChangeForm,
    affected_count: Option<u64>,
    notes: Vec<String>,
    error_message: Option<String>,
    can_submit: bool,
}

#[derive(Template)]
#[template(path = "credentials.html")]
struct CredentialsPage<'a> {
    title: &'a str,
    labeled_credentials: Vec<(&'static str, String)>,
    notes: Vec<String>,
    back_path: &'a str,
}

impl ConfirmationPage {
    fn new(form: ChangeForm) -> Self {
        Self {
            form,
            affected_count: None,
            notes: Vec::new(),
            error_message: None,
            can_submit: true,
        }
    }

    fn render_page(&self, request: &AuthenticatedRequest, status: StatusCode) -> PageResult {
        let section = self.form.back_path.split(['/', '?']).next().unwrap_or_default();
        Ok((status, request.render_page(section, &self.form.title, self)).into_response())
    }
}

pub async fn handle_change(request: AuthenticatedRequest) -> PageResult {
    let (control, principal, change_name) =
        (request.control(), &request.principal, request.params.get_text("change"));
    let mut form = match deliveries::build_change_form(&request, change_name).await? {
        Some(form) => form,
        None => definitions::build_change_form(&request, change_name)?,
    };
    let change = form.change.take();
    if request.context.is_post() {
        form.fields.iter_mut().for_each(|field| field.fill_from(&request.params));
    }
    let mut page = ConfirmationPage::new(form);
    let error = match change {
        None => return page.render_page(&request, StatusCode::OK),
        Some(change) if request.context.is_post() => {
            match control.changes.apply_change(principal, change).await {
                Ok(receipt) => {
                    let form = &page.form;
                    let redirect_path = form.success_path.as_ref().unwrap_or(&form.back_path);
                    return Ok(build_success_response(
                        &request,
                        &receipt,
                        &format_success_message(&request, form, &receipt),
                        redirect_path,
                    ));
                }
                Err(error) => error,
            }
        }
        Some(change) => match control.changes.preview_change(principal, change).await {
            Ok(preview) => {
                page.affected_count = (!page.form.count_label.is_empty()).then_some(preview.count);
                if let Some(count @ 1..) = preview.out_of_order_count {
                    let (notice, field) = deliveries::build_out_of_order_notice(count);
                    page.notes.push(notice);
                    page.form.fields.push(field);
                }
                // A checkbox can select deliveries that the preview did not count.
                page.can_submit = page.affected_count != Some(0)
                    || preview.out_of_order_count.is_some() && !page.form.fields.is_empty();
                let notes = preview.effects.iter().flat_map(|effect| &effect.notes);
                page.notes.extend(notes.map(|note| format_sentence(note)));
                page.notes.extend(page.form.is_capped.then(|| deliveries::CAPPED_NOTICE.into()));
                return page.render_page(&request, StatusCode::OK);
            }
            Err(error) => error,
        },
    };
    let (status, error_message) = assign_form_error(error, &mut page.form.fields);
    page.error_message = Some(error_message);
    let fields = &page.form.fields;
    let has_field_error = fields.iter().any(|field| field.error_message.is_some());
    page.can_submit = has_field_error || request.context.is_post() && !fields.is_empty();
    page.render_page(&request, status)
}

fn format_success_message(
    request: &AuthenticatedRequest,
    form: &ChangeForm,
    receipt: &Receipt,
) -> String {
    let Ok(expected_count) = request.params.get_text("expected").parse::<u64>() else {
        return form.success_message.into();
    };
    let skipped_count_text = expected_count.saturating_sub(receipt.count).format_count();
    let capped_suffix =
        if form.is_capped { "; the limit was reached, so more may remain" } else { "" };
    format!(
        "{} {}, skipped {skipped_count_text}{capped_suffix}",
        form.success_message,
        receipt.count.format_count()
    )
}

/// Shows the credentials that a change generated, or redirects to `redirect_path` if there are
/// none.
pub fn build_success_response(
    request: &AuthenticatedRequest,
    receipt: &Receipt,
    success_message: &str,
    redirect_path: &str,
) -> Response {
    let notes = receipt.effects.iter().flat_map(|effect| &effect.notes);
    let notes: Vec<_> = notes.map(|note| format_sentence(note)).collect();
    let labeled_credentials = receipt.credentials.iter().flat_map(|credentials| {
        let values = [
            (
                "Address",
                build_source_url(
                    &request.context,
                    credentials.url.as_deref(),
                    credentials.path.as_deref(),
                ),
            ),
            ("Email address", credentials.email.clone()),
            ("Secret", credentials.secret.clone()),
            ("Token", credentials.token.clone()),
        ];
        values.into_iter().filter_map(|(label, value)| Some((label, value?)))
    });
    let labeled_credentials: Vec<_> = labeled_credentials.collect();
    if labeled_credentials.is_empty() {
        return request.redirect_with_flash(
            redirect_path,
            &format!("{success_message}. {}", notes.join(" ")),
        );
    }
    let section = redirect_path.split('/').next().unwrap_or_default();
    request.render_page(
        section,
        success_message,
        &CredentialsPage {
            title: success_message,
            labeled_credentials,
            notes,
            back_path: redirect_path,
        },
    )
}

pub async fn send_sample(request: AuthenticatedRequest) -> PageResult {
    let source_name = request.params.get_text("name");
    if request.context.is_post() {
        let events = request
            .control()
            .event_injector
            .inject_event(&request.principal, source_name, &SampleRequest::default())
            .await?;
        let event_id = events.first().ok_or(Error::NotFound("event"))?.event_id;
        return Ok(request.redirect_with_flash(&format!("events/{event_id}"), "Sent a sample."));
    }
    let form = ChangeForm {
        title: format!("Send a sample to {source_name}"),
        description: "The provider’s sample is signed and processed like a real event, so it is \
             delivered to the sinks.",
        button_label: "Send it",
        back_path: build_definition_path(DefinitionKind::Source, source_name),
        ..ChangeForm::default()
    };
    ConfirmationPage::new(form).render_page(&request, StatusCode::OK)
}
