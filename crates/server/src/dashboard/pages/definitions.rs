//! Sources and sinks, with their health.

use askama::Template;
use hookrelay_api_types::{
    DefinitionView, EventView, Filter, HealthView, Owner, SearchQuery, SinkTestResult,
};
use hookrelay_control::DefinitionKind;
use hookrelay_model::Time;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::dashboard::{
    form::encode_query,
    formatting::*,
    request_context::{
        AuthenticatedRequest, PageResult, Permissions, RequestContext, build_first_page_pagination,
        ignore_forbidden,
    },
};

#[derive(Template)]
#[template(path = "definitions.html")]
struct DefinitionListPage {
    permissions: Permissions,
    kind: DefinitionKind,
    is_source: bool,
    summaries: Vec<DefinitionSummary>,
    next_cursor: Option<String>,
}

#[derive(Template)]
#[template(path = "definition.html")]
struct DefinitionPage {
    permissions: Permissions,
    kind: DefinitionKind,
    is_source: bool,
    summary: DefinitionSummary,
    path: String,
    /// The query string that identifies this definition in a `changes/` link.
    target_query: String,
    source_url: Option<String>,
    settings_toml: String,
    actions: Vec<(String, String)>,
    events: Vec<EventView>,
    test_result: Option<SinkTestResult>,
}

struct DefinitionSummary {
    view: DefinitionView,
    status_label: &'static str,
    badge_class: &'static str,
    /// The time of a source's last event, or of a sink's last successful delivery.
    last_activity_at: Option<Time>,
    /// The number of a source's rejected requests, or of a sink's pending deliveries.
    waiting_count: u64,
}

impl DefinitionSummary {
    fn new(kind: DefinitionKind, view: DefinitionView, health: Option<&HealthView>) -> Self {
        let stats = health.and_then(|health| match kind {
            DefinitionKind::Source => {
                (health.sources.iter().find(|source| source.name == view.name))
                    .map(|source| (source.last_event_at, source.rejected, false))
            }
            DefinitionKind::Sink => (health.sinks.iter().find(|sink| sink.name == view.name))
                .map(|sink| (sink.last_success_at, sink.pending, sink.breaker_open)),
        });
        let (last_activity_at, waiting_count, is_failing) = stats.unwrap_or_default();
        let (status_label, badge_class) = match kind {
            _ if view.retired => ("Retired", "filtered"),
            _ if view.enabled == Some(false) => ("Disabled", "filtered"),
            _ if view.paused => ("Paused", "warning"),
            _ if is_failing => ("Failing", "error"),
            DefinitionKind::Source if waiting_count > 0 => ("Has rejected requests", "warning"),
            _ => ("Active", "success"),
        };
        Self { view, status_label, badge_class, last_activity_at, waiting_count }
    }

    fn is_file_owned(&self) -> bool {
        self.view.owner == Owner::File
    }

    fn list_sink_names(&self) -> Vec<&str> {
        let sink_values = self.view.settings.get("sinks").and_then(Value::as_array);
        sink_values.into_iter().flatten().filter_map(Value::as_str).collect()
    }

    /// Returns the link and label of each change that is currently available.
    fn list_actions(&self, permissions: Permissions, target_query: &str) -> Vec<(String, String)> {
        let (view, mut actions) = (&self.view, Vec::new());
        let mut add_action =
            |is_available: bool, change_name: &str, credential: &str, label: String| {
                if is_available && !self.is_file_owned() {
                    let link = format!(
                        "changes/{change_name}?{target_query}&{}",
                        encode_query([("what", credential)])
                    );
                    actions.push((link.trim_end_matches('&').into(), label));
                }
            };
        for (credential, key, label) in
            [("secret", "secret", "secret"), ("slug", "slug_hash", "private URL")]
        {
            let can_rotate =
                permissions.can_provision && view.secrets.iter().any(|secret| secret == key);
            let is_rotating =
                view.rotations.iter().any(|rotation| rotation.what.to_string() == credential);
            add_action(
                can_rotate && !is_rotating,
                "rotate",
                credential,
                format!("Rotate the {label}"),
            );
            add_action(
                can_rotate && is_rotating,
                "finish-rotation",
                credential,
                format!("Drop the old {label}"),
            );
        }
        let has_credential = view.secrets.iter().any(|key| key == "secret" || key == "slug_hash");
        let can_toggle = permissions.can_configure && !view.retired;
        let other_actions = [
            (
                permissions.can_reveal_credentials && has_credential,
                "reveal",
                "Reveal the generated credentials",
            ),
            (can_toggle && view.enabled == Some(true), "disable", "Disable"),
            (can_toggle && view.enabled == Some(false), "enable", "Enable"),
            (permissions.can_provision, "rename", "Rename"),
            (permissions.can_provision && !view.retired, "retire", "Retire"),
            (permissions.can_provision && view.retired, "restore", "Restore"),
            (permissions.can_provision && view.retired, "finalise", "Remove permanently"),
        ];
        other_actions.into_iter().for_each(|(is_available, change_name, label)| {
            add_action(is_available, change_name, "", label.into())
        });
        actions
    }
}

/// Returns the path of a definition's page. `name` is percent-encoded, since it may contain a
/// slash.
pub fn build_definition_path(kind: DefinitionKind, name: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    format!("{kind}s/{}", utf8_percent_encode(name, RESERVED))
}

/// Returns `url` if set. Without `public_url`, prefixes `path` with the request's origin, provided
/// that this listener also serves webhooks.
pub fn build_source_url(
    context: &RequestContext,
    url: Option<&str>,
    path: Option<&str>,
) -> Option<String> {
    let is_serving_hooks = context.parts.extensions.get() == Some(&crate::ListenerScope::All);
    let scheme = if context.is_https() { "https" } else { "http" };
    let origin = context
        .get_header("host")
        .filter(|_| is_serving_hooks)
        .map(|host| format!("{scheme}://{host}"));
    url.map(Into::into).or_else(|| Some(origin.unwrap_or_default() + path?))
}

pub async fn list_definitions(request: AuthenticatedRequest, kind: DefinitionKind) -> PageResult {
    let (control, principal) = (request.control(), &request.principal);
    let mut listing = control
        .definitions
        .list_definitions(principal, kind, &request.build_pagination(100))
        .await?;
    listing.items.sort_by(|a, b| a.name.cmp(&b.name));
    let health = ignore_forbidden(control.diagnostics.get_health(principal).await)?;
    let page = DefinitionListPage {
        permissions: request.get_permissions(),
        kind,
        is_source: kind == DefinitionKind::Source,
        summaries: listing
            .items
            .into_iter()
            .map(|view| DefinitionSummary::new(kind, view, health.as_ref()))
            .collect(),
        next_cursor: listing.next_cursor,
    };
    Ok(request.render_page(
        &format!("{kind}s"),
        if page.is_source { "Sources" } else { "Sinks" },
        &page,
    ))
}

pub async fn show_definition(request: AuthenticatedRequest, kind: DefinitionKind) -> PageResult {
    render_definition(&request, kind, None).await
}

pub async fn test_sink(request: AuthenticatedRequest) -> PageResult {
    let test_result = request
        .control()
        .sink_tester
        .test_sink(&request.principal, request.params.get_text("name"))
        .await?;
    render_definition(&request, DefinitionKind::Sink, Some(test_result)).await
}

async fn render_definition(
    request: &AuthenticatedRequest,
    kind: DefinitionKind,
    test_result: Option<SinkTestResult>,
) -> PageResult {
    let (control, principal, name) =
        (request.control(), &request.principal, request.params.get_text("name"));
    let view = control.definitions.get_definition(principal, kind, name).await?;
    let get_name_if_kind =
        |filter_kind: DefinitionKind| (filter_kind == kind).then(|| name.to_owned());
    let filter = Filter {
        source: get_name_if_kind(DefinitionKind::Source),
        sink: get_name_if_kind(DefinitionKind::Sink),
        ..Filter::default()
    };
    let events = ignore_forbidden(
        control
            .history
            .search_events(
                principal,
                &filter,
                &SearchQuery::default(),
                &build_first_page_pagination(5),
            )
            .await,
    )?;
    let summary = DefinitionSummary::new(
        kind,
        view,
        ignore_forbidden(control.diagnostics.get_health(principal).await)?.as_ref(),
    );
    let target_query = encode_query([("of", kind.as_str()), ("name", name)]);
    let page = DefinitionPage {
        permissions: request.get_permissions(),
        kind,
        is_source: kind == DefinitionKind::Source,
        path: build_definition_path(kind, name),
        source_url: build_source_url(
            &request.context,
            summary.view.url.as_deref(),
            summary.view.path.as_deref(),
        ),
        settings_toml: toml::to_string(&summary.view.settings).unwrap_or_default(),
        actions: summary.list_actions(request.get_permissions(), &target_query),
        events: events.map(|listing| listing.items).unwrap_or_default(),
        summary,
        target_query,
        test_result,
    };
    Ok(request.render_page(&format!("{kind}s"), name, &page))
}
