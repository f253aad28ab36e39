//! Sentry's integration platform.

use hookrelay_model::{Severity, hmac::HmacScheme};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::AuthStrategy,
    dedupe_key::IdExtractor,
    describe::{EventContext, Layout},
};

pub static PROVIDER: Provider = Provider {
    name: "sentry",
    instructions: SetupInstructions::with_provider_secret(
        "The integration's Client Secret",
        "In Sentry, paste the URL as a custom integration's Webhook URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(HmacScheme::new("sentry-hook-signature"))
    }),
    // `event_id` identifies the error, which can trigger several alert rules. `Request-ID` changes
    // on a retry.
    id_extractors: &[
        IdExtractor::ContentWithField("data.event.event_id"),
        IdExtractor::ContentWithField("data.error.event_id"),
    ],
    event_header: Some("sentry-hook-resource"),
    get_event_type: |event| event.render("{@sentry-hook-resource}<.{action}>"),
    build_description,
    forwarded_header_prefixes: &["sentry-hook-"],
    sample_template: include_str!("../../samples/sentry.http"),
    ..Provider::DEFAULTS
};

const ISSUE_LAYOUT: Layout =
    Layout::with_title("<{data.issue.shortId} >{action:humanize}: {data.issue.title}")
        .fields(&[
            ("Project", "{data.issue.project.name|data.issue.project.slug}"),
            ("In", "{data.issue.culprit}"),
            ("Level", "{data.issue.level}"),
            ("Events", "{data.issue.count}"),
            ("Assignee", "{data.issue.assignedTo.name}"),
            ("By", "{actor.name}"),
        ])
        .url("{data.issue.web_url} || {data.issue.permalink}");

const ERROR_LAYOUT: Layout = Layout::with_title("{data.event.title|data.error.title}")
    .fields(&[
        ("Rule", "{data.triggered_rule}"),
        ("In", "{data.event.culprit|data.error.culprit}"),
        ("Level", "{data.event.level|data.error.level}"),
        ("Environment", "{data.event.environment|data.error.environment}"),
        ("Release", "{data.event.release|data.error.release}"),
    ])
    .body("{data.event.message|data.error.message}")
    .url("{data.event.web_url|data.error.web_url}");

const METRIC_ALERT_LAYOUT: Layout = Layout::with_title(
    "[{action}] {data.metric_alert.alert_rule.name|data.metric_alert.title|data.description_title}",
)
.body("{data.description_text}")
.url("{data.web_url}");

const FALLBACK_LAYOUT: Layout = Layout::with_title("Sentry {$type:humanize}< by {actor.name}>")
    .fields(&[
        ("Project", "{data.project_slug}"),
        ("Organization", "{data.installation.organization.slug}"),
    ])
    .body("{data.comment:markdown}");

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let (resource, action) = event.event_type.split_once('.')?;
    let (layout, level_format) = match (resource, action) {
        ("issue", "created" | "unresolved") => (ISSUE_LAYOUT, "{data.issue.level} || error"),
        ("issue", _) => (ISSUE_LAYOUT, ""),
        ("event_alert" | "error", _) => {
            (ERROR_LAYOUT, "{data.event.level|data.error.level} || error")
        }
        ("metric_alert", _) => (METRIC_ALERT_LAYOUT, "{action}"),
        _ => (FALLBACK_LAYOUT, ""),
    };
    let severity = event.render(level_format).map_or(Severity::Info, |level| match &*level {
        "fatal" => Severity::Critical,
        level => level.parse().unwrap_or_default(),
    });
    Some(layout.to_builder(event.require_object()?)?.severity(severity).build())
}
