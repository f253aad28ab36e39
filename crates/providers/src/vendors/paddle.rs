//! Paddle Billing.

use hookrelay_model::hmac::{HmacScheme, TimestampFormat};

use crate::{Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor};

pub static PROVIDER: Provider = Provider {
    name: "paddle",
    instructions: SetupInstructions::with_provider_secret(
        "The destination's secret key",
        "In Paddle: Developer tools > Notifications. Add a destination with the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        let scheme = HmacScheme::new("paddle-signature").separator(';').timestamp_prefix("ts=");
        context.build_hmac(scheme.signature_prefix("h1=").signed_template("{timestamp}:{body}"))
    }),
    id_extractors: &[IdExtractor::Field("event_id")],
    get_event_type: |event| event.render("{event_type}"),
    build_description: |event| {
        let builder =
            event.start_description("{$type:sentence_case}<: {data.name|data.email|data.id}>")?;
        Some(
            builder
                .add_payload_code_block()
                .time("{occurred_at}", TimestampFormat::Rfc3339)
                .build(),
        )
    },
    sample_template: include_str!("../../samples/paddle.http"),
    ..Provider::DEFAULTS
};
