//! Cal.com.

use hookrelay_model::hmac::{HmacScheme, TimestampFormat};

use crate::{
    DescribedEvent, Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor,
    describe::EventContext,
};

pub static PROVIDER: Provider = Provider {
    name: "cal",
    instructions: SetupInstructions::with_generated_secret(
        "In Cal.com: Settings > Developer > Webhooks. Paste the URL and the secret.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(HmacScheme::new("x-cal-signature-256"))
    }),
    id_extractors: &[IdExtractor::ContentWithField("createdAt")],
    get_event_type: |event| event.render("{triggerEvent:lower}"),
    build_description,
    forwarded_header_prefixes: &["x-cal-"],
    sample_template: include_str!("../../samples/cal.http"),
    ..Provider::DEFAULTS
};

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    // Events of a meeting in progress have their fields at the top level, not under `payload`.
    let booking = event.at_path("payload").require_object().unwrap_or(event);
    let title = match event.event_type {
        "booking_created" => "New booking: <{attendees.0.name} - >{title}",
        _ => "{$type:sentence_case}: <{attendees.0.name} - >{title} || {$type:sentence_case}",
    };
    let builder = booking.start_description(title)?.add_fields(&[
        ("Attendee", "{attendees.0.name}"),
        ("Email", "{attendees.0.email}"),
        ("Time zone", "{attendees.0.timeZone}"),
        ("Starts", "{startTime}"),
        ("Ends", "{endTime}"),
        ("Was to start", "{rescheduleStartTime}"),
        ("Reason", "{cancellationReason|rejectionReason|responses.rescheduleReason.value}"),
        ("Notes", "{additionalNotes}"),
    ]);
    let builder = builder
        .add_payload_code_block_if_body_empty()
        .url_if_unset("{bookerUrl:origin}/booking/{uid:url_encode} || {metadata.videoCallUrl}");
    Some(builder.with_root(event.json).time("{createdAt}", TimestampFormat::Rfc3339).build())
}
