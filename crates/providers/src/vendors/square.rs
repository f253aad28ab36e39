//! Square.

use hookrelay_model::hmac::{HmacScheme, TimestampFormat};

use crate::{Provider, SetupInstructions, auth::AuthStrategy, dedupe_key::IdExtractor};

pub static PROVIDER: Provider = Provider {
    name: "square",
    instructions: SetupInstructions::with_provider_secret(
        "The subscription's signature key",
        "In Square's Developer Console, add a webhook subscription with the URL.",
    ),
    auth: AuthStrategy::BuiltIn(|context| {
        context.build_hmac(
            HmacScheme::new("x-square-hmacsha256-signature")
                .base64()
                .signed_template("{url}{body}"),
        )
    }),
    id_extractors: &[IdExtractor::Field("event_id")],
    build_description: |event| {
        let builder = event.start_description("{$type:sentence_case}<: {data.id}>")?;
        Some(
            builder.add_payload_code_block().time("{created_at}", TimestampFormat::Rfc3339).build(),
        )
    },
    forwarded_header_prefixes: &["square-environment"],
    sample_template: include_str!("../../samples/square.http"),
    ..Provider::DEFAULTS
};
