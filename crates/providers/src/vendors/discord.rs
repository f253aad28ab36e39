//! Discord's webhook events and interactions. `type` 1 is a ping for interactions but a regular
//! event for webhook events. Only webhook events have an `event` member.

use hookrelay_model::hmac::Encoding;
use http::HeaderName;

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    auth::{AuthStrategy, PublicKeyScheme, SignatureAlgorithm},
    dedupe_key::IdExtractor,
    describe::EventContext,
    request::{CONTENT_TYPE_JSON, ProviderResponse, build_no_content_response, build_response},
};

pub static PROVIDER: Provider = Provider {
    name: "discord",
    instructions: SetupInstructions::with_provider_secret(
        "The application's Public Key",
        "In the Developer Portal, paste the URL as the application's interactions or webhooks \
         endpoint.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        let scheme = PublicKeyScheme {
            algorithm: SignatureAlgorithm::Ed25519,
            encoding: Encoding::Hex,
            signature_header: HeaderName::from_static("x-signature-ed25519"),
            timestamp_header: HeaderName::from_static("x-signature-timestamp"),
            key_hint: "copy the 64 hex digits of Public Key on the application's General \
                 Information page",
        };
        scheme.build_authenticator(context)
    }),
    handle_handshake: |event| match &*event.get_field_or_empty("type") {
        "0" => Some(build_no_content_response()),
        "1" if event.at_path("event").require_object().is_none() => {
            Some(build_response(CONTENT_TYPE_JSON, r#"{"type":1}"#))
        }
        _ => None,
    },
    id_extractors: &[IdExtractor::Field("id"), IdExtractor::ContentWithField("event.timestamp")],
    build_custom_response: |event| Some(build_acknowledgement(event)),
    get_event_type,
    build_description,
    sample_template: include_str!("../../samples/discord.http"),
    ..Provider::DEFAULTS
};

/// Returns a deferred response to an interaction, so that the sink's receiver can still respond to
/// it.
fn build_acknowledgement(event: EventContext) -> ProviderResponse {
    match &*event.get_field_or_empty("type") {
        "2" | "5" => build_response(CONTENT_TYPE_JSON, r#"{"type":5}"#),
        "3" => build_response(CONTENT_TYPE_JSON, r#"{"type":6}"#),
        "4" => build_response(CONTENT_TYPE_JSON, r#"{"type":8,"data":{"choices":[]}}"#),
        _ => build_no_content_response(),
    }
}

fn get_event_type(event: EventContext) -> Option<String> {
    event.render(match &*event.get_field_or_empty("type") {
        "2" => "interaction.command",
        "3" => "interaction.component",
        "4" => "interaction.autocomplete",
        "5" => "interaction.modal",
        _ => "{event.type} || interaction.{type}",
    })
}

/// An interaction's payload is omitted, because it contains the interaction token.
fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let builder = event
        .start_description("Discord: {$type:sentence_case}< {data.name|data.custom_id}>")?
        .add_fields(&[
            ("User", "{member.user.username|user.username|event.data.user.username}"),
            ("Server", "{event.data.guild.name|guild_id}"),
            ("Channel", "{channel.name}"),
        ]);
    Some(builder.add_list("data.options", "{name}<: {value}>").build())
}
