//! Cloudflare Notifications.

use hookrelay_model::{Severity, hmac::TimestampFormat};

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{AuthStrategy, TokenLocation},
    dedupe_key::IdExtractor,
    describe::EventContext,
};

pub static PROVIDER: Provider = Provider {
    name: "cloudflare-notifications",
    instructions: SetupInstructions::with_generated_secret(
        "In Cloudflare: Notifications > Destinations > Webhooks. Paste the URL and the secret.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        Ok(TokenLocation::from_header("cf-webhook-auth").into_authenticator(&context.secrets))
    }),
    id_extractors: &[IdExtractor::ContentWithField("ts")],
    get_event_type: |event| event.render("{alert_type} || unknown"),
    build_description,
    sample_template: include_str!("../../samples/cloudflare-notifications.http"),
    ..Provider::DEFAULTS
};

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let has_ended = event.get_field_or_empty("alert_event") == "ALERT_STATE_EVENT_END";
    let builder =
        event.start_description("{name|policy_name} || {text:first_line}")?.add_paragraph("{text}");
    let builder = builder.severity(if has_ended { Severity::Info } else { Severity::Warning });
    Some(builder.time("{ts}", TimestampFormat::Seconds).build())
}
