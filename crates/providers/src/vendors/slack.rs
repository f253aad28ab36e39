//! Slack's events, slash commands and interactions.

use hookrelay_model::hmac::{HmacScheme, TimestampFormat};

use crate::{
    DescribedEvent, Provider, Request, SetupInstructions,
    auth::AuthStrategy,
    dedupe_key::IdExtractor,
    describe::EventContext,
    parse_body,
    request::{CONTENT_TYPE_TEXT, ProviderResponse, build_response},
};

pub static PROVIDER: Provider = Provider {
    name: "slack",
    instructions: SetupInstructions::with_provider_secret(
        "The app's Signing Secret",
        "At https://api.slack.com/apps, paste the URL as your app's Request URL.",
    ),
    handle_unsigned_handshake: |_, request| handle_ssl_check(request).map(Ok),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(build_hmac_scheme("x-slack-signature", "x-slack-request-timestamp"))
    }),
    parse_payload: parse_body::parse_wrapped_payload,
    handle_handshake: |event| {
        let challenge = event
            .get_field("challenge")
            .filter(|_| event.get_field_or_empty("type") == "url_verification");
        challenge.map(|challenge| build_response(CONTENT_TYPE_TEXT, challenge.into_owned()))
    },
    id_extractors: &[IdExtractor::Field("event_id"), IdExtractor::NonUniqueField("trigger_id")],
    // Slack would display the default response to the user who typed the command.
    build_custom_response: |event| {
        event.get_field("event_id").is_none().then(|| build_response(CONTENT_TYPE_TEXT, ""))
    },
    get_event_type: |event| event.render("{command|event.type|type}"),
    build_description,
    forwarded_header_prefixes: &["x-slack-retry-"],
    sample_template: include_str!("../../samples/slack.http"),
    ..Provider::DEFAULTS
};

/// Slack's HMAC scheme, which Zoom also uses.
pub fn build_hmac_scheme(header: &'static str, timestamp_header: &'static str) -> HmacScheme {
    HmacScheme::new(header)
        .signature_prefix("v0=")
        .timestamp_header(timestamp_header)
        .signed_template("v0:{timestamp}:{body}")
}

fn handle_ssl_check(request: &Request) -> Option<ProviderResponse> {
    let is_small_form = request.body.len() < 1024
        && parse_body::starts_with_ignore_case(
            request.get_header("content-type")?,
            parse_body::CONTENT_TYPE_FORM,
        );
    (is_small_form && parse_body::get_form_field(request.body, "ssl_check")? == "1")
        .then(|| build_response(CONTENT_TYPE_TEXT, ""))
}

/// The payload is omitted, because it contains a token and a URL that posts to the channel.
fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let builder = event.start_description(
        "Slack {command}< {text:first_line}> || Slack {$type:humanize}<: \
         {event.text|actions.0.action_id|callback_id:first_line}>",
    )?;
    let builder = builder.add_fields(&[
        ("User", "{user_name|user.username|event.user|user_id}"),
        ("Channel", "{channel_name|channel.name|event.channel}"),
    ]);
    Some(
        builder
            .add_paragraph("{event.text|text}")
            .time("{event_time}", TimestampFormat::Seconds)
            .build(),
    )
}
