//! Email, received over SMTP or posted as a raw message.

use hookrelay_model::hmac::TimestampFormat;
use percent_encoding::percent_decode_str;

use crate::{
    DescribedEvent, Provider, SetupInstructions,
    describe::{DescriptionBuilder, EventContext},
    email::{ENVELOPE_FROM_HEADER, ParsedEmail},
};

pub static PROVIDER: Provider = Provider {
    name: "email",
    instructions: SetupInstructions::with_private_url(
        "Send email to the address, which requires `[smtp]` in the config file, or POST \
             raw messages to the URL.",
    ),
    parse_settings: |context| {
        context.settings.take_declared().map(|settings| context.provider_settings.email = settings)
    },
    build_event: Some(|provider_settings, request| {
        let (settings, sender) =
            (&provider_settings.email, request.get_header(ENVELOPE_FROM_HEADER).unwrap_or(""));
        let sender = percent_decode_str(sender).decode_utf8_lossy();
        settings.receive(&ParsedEmail::parse(request.body, &sender, [settings]))
    }),
    is_confidential: true,
    parse_payload: |payload| ParsedEmail::from_stored_payload(payload).summary().clone(),
    get_event_type: |_| Some("email.received".into()),
    // Never `None`, since the generic description would show the payload.
    build_description: |event| Some(build_description(event)),
    sample_template: include_str!("../../samples/email.http"),
    ..Provider::DEFAULTS
};

fn build_description(event: EventContext) -> DescribedEvent {
    let parse_failed = !event.is_true("readable");
    let title = event.get_field("subject").map_or_else(|| "(no subject)".into(), String::from);
    let body_format = match parse_failed {
        true => "{text} || (the email could not be read)",
        false => "{text} || (empty email body)",
    };
    let builder = DescriptionBuilder::new(event, title)
        .add_paragraph(body_format)
        .url_if_unset("{@x-primary-link}");
    DescribedEvent { parse_failed, ..builder.time("{date}", TimestampFormat::Rfc3339).build() }
}
