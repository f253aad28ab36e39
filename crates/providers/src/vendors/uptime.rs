//! UptimeRobot, which sends its fields in the query, in a form, as JSON, or in two of them.

use hookrelay_model::{Severity, hmac::TimestampFormat};

use crate::{
    DescribedEvent, Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor,
    describe::EventContext, parse_body,
};

pub static PROVIDER: Provider = Provider {
    name: "uptime",
    instructions: SetupInstructions::with_private_url(
        "In UptimeRobot, add a Webhook integration with the URL.",
    ),
    methods: &["POST", "GET"],
    auth: AuthStrategy::Configured(Some("bearer")),
    parse_payload: |payload| match &*payload.query {
        "" => parse_body::parse_payload(payload),
        query => parse_body::merge_objects(
            &parse_body::parse_query(query).unwrap_or_default(),
            &parse_body::parse_payload(payload),
        ),
    },
    id_extractors: &[IdExtractor::ContentWithField("alertDateTime")],
    get_event_type: |event| Some(get_type_and_severity(event).0.into()),
    build_description,
    sample_template: include_str!("../../samples/uptime.http"),
    ..Provider::DEFAULTS
};

fn get_type_and_severity(event: EventContext) -> (&'static str, Severity) {
    match event.get_field_or_empty("alertType").trim() {
        "1" => ("monitor.down", Severity::Error),
        "2" => ("monitor.up", Severity::Info),
        "3" => ("monitor.ssl", Severity::Warning),
        _ => ("monitor.event", Severity::Info),
    }
}

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let builder = event.start_description(
        "{monitorFriendlyName}: {alertTypeFriendlyName|$type} \
         || {monitorURL:url_text}: {alertTypeFriendlyName|$type}",
    )?;
    let builder = builder
        .add_paragraph("{alertDetails}")
        .url_if_unset("{monitorURL}")
        .severity(get_type_and_severity(event).1);
    Some(builder.time("{alertDateTime}", TimestampFormat::Seconds).build())
}
