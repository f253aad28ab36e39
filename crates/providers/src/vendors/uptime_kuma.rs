//! Uptime Kuma.

use hookrelay_model::{Json, JsonKind, Payload, Severity};

use crate::{
    DescribedEvent, Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor,
    describe::EventContext, parse_body,
};

pub static PROVIDER: Provider = Provider {
    name: "uptime-kuma",
    instructions: SetupInstructions::with_private_url(
        "In Uptime Kuma: Settings > Notifications. Add a Webhook with the URL.",
    ),
    methods: &["POST", "GET"],
    auth: AuthStrategy::Configured(Some("bearer")),
    parse_payload,
    id_extractors: &[IdExtractor::ContentWithField("heartbeat.time")],
    get_event_type: |event| Some(get_type_and_severity(event).0.into()),
    build_description,
    sample_template: include_str!("../../samples/uptime-kuma.http"),
    ..Provider::DEFAULTS
};

/// The JSON is in the `data` field of a multipart form, or in the `heartbeat` and `monitor` query
/// parameters.
fn parse_payload(payload: &Payload) -> Json {
    let fields = parse_body::parse_payload(payload);
    let parse_field = |name| match fields.get(name) {
        part if part.kind() == JsonKind::Object => Some(part.clone()),
        field => Json::parse(field.as_text()?.into_owned().into()),
    };
    parse_field("data").unwrap_or_else(|| {
        let parts = ["heartbeat", "monitor"]
            .into_iter()
            .filter_map(|name| Some((name, parse_field(name)?)));
        parts.fold(fields.clone(), |merged, (name, part)| {
            parse_body::set_member(&merged, name, part.raw())
        })
    })
}

fn get_type_and_severity(event: EventContext) -> (&'static str, Severity) {
    match &*event.get_field_or_empty("heartbeat.status") {
        "0" => ("monitor.down", Severity::Error),
        "1" => ("monitor.up", Severity::Info),
        "2" => ("monitor.pending", Severity::Warning),
        "3" => ("monitor.maintenance", Severity::Info),
        _ => ("monitor.event", Severity::Info),
    }
}

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let state = event.event_type.strip_prefix("monitor.").filter(|state| *state != "event");
    let variables = [(
        "state",
        state.map_or("", |state| if state == "maintenance" { "in maintenance" } else { state }),
    )];
    let builder = event
        .with_variables(&variables)
        .start_description("{monitor.name} is {$state} || {msg:first_line}")?;
    let builder = builder
        .add_paragraph("{heartbeat.msg|msg}")
        .add_fields(&[("Response time", "{heartbeat.ping} ms")]);
    Some(builder.url_if_unset("{monitor.url}").severity(get_type_and_severity(event).1).build())
}
