//! The page of one event and its deliveries.

use askama::Template;
use axum::response::IntoResponse;
use hookrelay_api_types::{DeliveryView, EventView, SinkHealthView};
use hookrelay_control::Error;
use hookrelay_model::Status;
use hookrelay_sinks::{render_markdown_as_html, sanitize_link};
use http::header;

use crate::dashboard::{
    formatting::*,
    payload::{self, FormattedPayload},
    request_context::{AuthenticatedRequest, PageResult, Permissions, ignore_forbidden},
};

#[derive(Template)]
#[template(path = "event.html")]
struct EventPage {
    permissions: Permissions,
    event: EventView,
    /// The event's URL, if it is safe to follow.
    safe_url: Option<String>,
    body_html: String,
    email_links: Vec<(String, String)>,
    headers: Vec<(String, String)>,
    payload: Result<FormattedPayload, String>,
    is_source_paused: bool,
    sink_health: Vec<SinkHealthView>,
}

impl EventPage {
    /// Whether the body is the generic description, which is only the payload in a code block.
    fn is_body_raw_payload(&self) -> bool {
        self.body_html.starts_with("<pre>")
    }

    fn describe_delivery(&self, delivery: &DeliveryView) -> String {
        let sink = self.sink_health.iter().find(|sink| sink.name == delivery.sink);
        format_sentence(match delivery.status {
            Status::Dead | Status::Filtered => {
                return format_sentence(&delivery.reason.to_display_text());
            }
            Status::Delivered if delivery.replays > 0 => "the sink accepted it after a replay",
            Status::Delivered => "it passed all filters, and the sink accepted it",
            _ if self.is_source_paused && delivery.next_attempt_at.is_none() => {
                "it is waiting because the source is paused"
            }
            _ if sink.is_some_and(|sink| sink.paused) => "it is waiting because the sink is paused",
            _ if sink.is_some_and(|sink| sink.breaker_open) => {
                "it is waiting because the sink’s circuit breaker is open. Probes do not \
                     count as retries"
            }
            _ if delivery.next_attempt_at.is_none() => "it is waiting for another delivery",
            _ if delivery.attempts > 0 => "it will be retried",
            Status::Pending => "it is queued",
        })
    }
}

pub async fn show_event(request: AuthenticatedRequest) -> PageResult {
    let (control, principal, event_id) =
        (request.control(), &request.principal, request.params.get_text("id"));
    let event = control.history.get_event(principal, event_id).await?;
    let mut headers = Vec::new();
    let payload = match control.history.get_payload(principal, event_id).await {
        Ok(payload) => {
            let query = Some(("(query)", &*payload.query)).filter(|(_, query)| !query.is_empty());
            let header_pairs = payload.headers.iter().chain(query);
            headers.extend(header_pairs.map(|(name, value)| (name.into(), value.into())));
            Ok(payload::format_payload(&payload.body))
        }
        Err(error @ (Error::Store(_) | Error::Overloaded)) => return Err(error),
        Err(error) => Err(format_sentence(&error.to_string())),
    };
    let email_links = match event.provider == "email" && payload.is_ok() {
        true => control.history.list_email_links(principal, event_id).await?,
        false => Vec::new(),
    };
    let health = match event.status {
        Status::Pending => ignore_forbidden(control.diagnostics.get_health(principal).await)?,
        _ => None,
    };
    // An event whose source name is not defined was received by the wildcard source `*`.
    let find_source =
        |name: &str| health.as_ref()?.sources.iter().find(|source| source.name == name);
    let is_source_paused =
        find_source(&event.source).or(find_source("*")).is_some_and(|source| source.paused);
    let page = EventPage {
        is_source_paused,
        permissions: request.get_permissions(),
        safe_url: event.url.as_deref().and_then(sanitize_link),
        body_html: event.body.as_deref().map(render_markdown_as_html).unwrap_or_default(),
        email_links: email_links
            .into_iter()
            .filter_map(|link| Some((link.label, sanitize_link(&link.url)?)))
            .collect(),
        sink_health: health.map(|health| health.sinks).unwrap_or_default(),
        event,
        headers,
        payload,
    };
    Ok(request.render_page("events", page.event.display_name(), &page))
}

/// Returns the raw payload as `application/octet-stream`, because the original content type is
/// untrusted.
pub async fn download_payload(request: AuthenticatedRequest) -> PageResult {
    let event_id = request.params.get_text("id");
    let payload = request.control().history.get_payload(&request.principal, event_id).await?;
    let file_name: String = event_id
        .chars()
        .filter(|character| character.is_ascii_alphanumeric() || *character == '_')
        .collect();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream"),
        (header::CONTENT_DISPOSITION, &format!("attachment; filename=\"{file_name}.raw\"")),
        (header::CONTENT_SECURITY_POLICY, "default-src 'none'; sandbox"),
    ];
    Ok((headers, payload.body).into_response())
}

pub async fn redirect_to_delivery_event(request: AuthenticatedRequest) -> PageResult {
    let delivery = request
        .control()
        .history
        .get_delivery(&request.principal, request.params.get_text("id"))
        .await?;
    Ok(request.context.redirect(&format!("events/{}", delivery.event_id)))
}
