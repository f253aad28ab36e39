//! The provider for any HTTP client and any content type.

use hookrelay_model::{Flag, ValidationError, declare_settings};
use serde::Deserialize;

use crate::{
    Provider, SetupInstructions,
    auth::{AuthStrategy, ConfigContext},
    dedupe_key::{IdExtractor, build_content_rule},
    describe::generic,
};

pub static PROVIDER: Provider = Provider {
    name: "generic",
    instructions: SetupInstructions::with_generated_secret(
        "Configure the sender to POST to the URL. Unless `scheme` is set, it must sign \
             with the header\n  X-Signature: t=<Unix seconds>,v1=<hex HMAC-SHA256 of \
             \"<t>.<body>\">",
    ),
    methods: &["POST", "PUT", "GET"],
    auth: AuthStrategy::Configured(Some("timestamped")),
    parse_settings,
    id_extractors: &[
        // Checked first: an upstream hookrelay copies its provider's id to X-Event-Id, and that id
        // may not be unique (a Statuspage update that is edited, for example).
        IdExtractor::Header("x-hookrelay-delivery-id"),
        IdExtractor::Header("x-event-id"),
        IdExtractor::Header("idempotency-key"),
        IdExtractor::ResourceIdField("id"),
    ],
    get_event_type: generic::get_event_type,
    build_description: |event| Some(generic::build_description(event)),
    forwarded_header_prefixes: &["x-"],
    sample_template: include_str!("../../samples/generic.http"),
    ..Provider::DEFAULTS
};

fn parse_settings(context: &mut ConfigContext) -> Result<(), ValidationError> {
    declare_settings! {
        #[derive(Deserialize, schemars::JsonSchema)]
        struct GenericSettings {
            #[setting(Readable)]
            #[serde(default)]
            sender_ids: Flag,
        }
    }
    const SENDER_ID_EXTRACTORS: &[IdExtractor] = &[
        IdExtractor::Header("x-event-id"),
        IdExtractor::Field("id"),
        IdExtractor::Computed(|event| Some((None, build_content_rule(&[&event.payload.body])))),
    ];
    context.provider_settings.id_extractors_override = context
        .settings
        .take_declared::<GenericSettings>()?
        .sender_ids
        .0
        .then_some(SENDER_ID_EXTRACTORS);
    Ok(())
}
