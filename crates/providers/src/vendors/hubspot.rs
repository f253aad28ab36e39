//! HubSpot, with its v3 signature.

use hookrelay_model::hmac::{HmacScheme, TimestampFormat};

use crate::{
    Provider, Request, SetupInstructions,
    auth::{AuthStrategy, AuthenticatorResult, ConfigContext, SignedContent},
    dedupe_key::{EventIdentity, IdExtractor, build_content_rule},
    describe::EventContext,
    request::CONTENT_TYPE_JSON,
};

pub static PROVIDER: Provider = Provider {
    name: "hubspot",
    instructions: SetupInstructions::with_provider_secret(
        "The app's client secret",
        "Paste the URL as the app's webhook target.",
    ),
    auth: AuthStrategy::BuiltIn(build_authenticator),
    get_batch_item_content_type: |_| Some(CONTENT_TYPE_JSON),
    id_extractors: &[IdExtractor::Computed(identify_event)],
    // A workflow sends one object, of any shape.
    get_event_type: |event| {
        event.require_object()?.render("{subscriptionType|eventType} || workflow")
    },
    build_description: |event| {
        let builder =
            event.start_description("HubSpot {$type}<: {objectId}>< ({propertyName})>")?;
        Some(
            builder
                .add_payload_code_block()
                .time("{occurredAt}", TimestampFormat::Milliseconds)
                .build(),
        )
    },
    sample_template: include_str!("../../samples/hubspot.http"),
    ..Provider::DEFAULTS
};

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    let scheme = HmacScheme::new("x-hubspot-signature-v3")
        .base64()
        .signed_template("{method}{url}{body}{timestamp}");
    let scheme = HmacScheme {
        timestamp_format: TimestampFormat::Milliseconds,
        ..scheme.timestamp_header("x-hubspot-request-timestamp")
    };
    Ok(context.build_hmac_authenticator(&scheme)?.with_signed_content(get_signed_content).boxed())
}

/// HubSpot percent-decodes exactly these characters in the URL before signing it.
fn get_signed_content<'a>(request: &Request<'a>) -> SignedContent<'a> {
    let decode_character =
        |url: String, c: char| url.replace(&format!("%{:02X}", u32::from(c)), &c.to_string());
    let url = ":/?@!$'()*,;".chars().fold(request.url.to_owned(), decode_character);
    SignedContent { url: url.into(), ..SignedContent::from_request(request) }
}

/// `eventId` is not unique, so the key covers every member except `attemptNumber`, which changes on
/// a retry.
fn identify_event(event: EventContext) -> Option<EventIdentity> {
    let id = event.get_field("occurredAt").and(event.get_field("eventId"))?;
    let members: Vec<_> =
        event.json.members().filter(|(name, _)| name != "attemptNumber").collect();
    let parts: Vec<_> =
        members.iter().flat_map(|(name, value)| [name.as_bytes(), value.raw()]).collect();
    Some((Some(id.into()), build_content_rule(&parts)))
}
