//! PagerDuty's V3 webhooks.

use hookrelay_model::{
    Severity,
    hmac::{HmacScheme, TimestampFormat},
};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::AuthStrategy,
    dedupe_key::IdExtractor,
    describe::{EventContext, Layout},
};

pub static PROVIDER: Provider = Provider {
    name: "pagerduty",
    instructions: SetupInstructions::with_provider_secret(
        "The subscription's secret",
        "In PagerDuty: Integrations > Generic Webhooks (v3). Paste the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(
            HmacScheme::new("x-pagerduty-signature").separator(',').signature_prefix("v1="),
        )
    }),
    id_extractors: &[IdExtractor::Field("event.id"), IdExtractor::Header("x-webhook-id")],
    get_event_type: |event| event.render("{event.event_type}"),
    build_description,
    forwarded_header_prefixes: &["x-webhook-id", "x-webhook-subscription"],
    sample_template: include_str!("../../samples/pagerduty.http"),
    ..Provider::DEFAULTS
};

const LAYOUT: Layout =
    Layout::with_title("{$type:sentence_case}<: {data.title|data.incident.summary|data.summary}>")
        .fields(&[
            ("Incident", "#{data.number}"),
            ("Service", "{data.service.summary}"),
            ("Urgency", "{data.urgency}"),
            ("Priority", "{data.priority.summary}"),
            ("Assignee", "{data.assignees.0.summary}"),
            ("By", "{agent.summary}"),
        ])
        .body("{data.content|data.message}")
        .url("{data.html_url} || {data.incident.html_url}");

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let event = event.at_path("event");
    let severity = match event.event_type.strip_prefix("incident.") {
        Some("triggered" | "reopened" | "escalated" | "unacknowledged") => {
            if event.get_field_or_empty("data.urgency") == "low" {
                Severity::Warning
            } else {
                Severity::Critical
            }
        }
        _ => Severity::Info,
    };
    Some(
        LAYOUT
            .to_builder(event)?
            .severity(severity)
            .time("{occurred_at}", TimestampFormat::Rfc3339)
            .build(),
    )
}
