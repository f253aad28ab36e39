//! SendGrid's Event Webhook.

use hookrelay_model::{
    Severity,
    hmac::{Encoding, TimestampFormat},
};
use http::HeaderName;

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{AuthStrategy, PublicKeyScheme, SignatureAlgorithm},
    dedupe_key::IdExtractor,
    describe::EventContext,
    request::CONTENT_TYPE_JSON,
};

pub static PROVIDER: Provider = Provider {
    name: "sendgrid",
    instructions: SetupInstructions::with_provider_secret(
        "The verification key",
        "In SendGrid, add a signed Event Webhook with the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        let scheme = PublicKeyScheme {
            algorithm: SignatureAlgorithm::EcdsaP256,
            encoding: Encoding::Base64,
            signature_header: HeaderName::from_static("x-twilio-email-event-webhook-signature"),
            timestamp_header: HeaderName::from_static("x-twilio-email-event-webhook-timestamp"),
            key_hint: "copy the verification key from the signed Event Webhook's settings",
        };
        scheme.build_authenticator(context)
    }),
    get_batch_item_content_type: |_| Some(CONTENT_TYPE_JSON),
    id_extractors: &[IdExtractor::Field("sg_event_id")],
    get_event_type: |event| event.render("{event}"),
    build_description,
    sample_template: include_str!("../../samples/sendgrid.http"),
    ..Provider::DEFAULTS
};

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let is_failure = matches!(event.event_type, "bounce" | "dropped" | "spamreport");
    let builder = event
        .start_description("Email {$type:humanize}<: {email}>")?
        .add_payload_code_block()
        .time("{timestamp}", TimestampFormat::Seconds);
    Some(builder.severity(if is_failure { Severity::Warning } else { Severity::Info }).build())
}
