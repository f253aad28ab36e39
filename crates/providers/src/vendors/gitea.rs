//! Gitea and Forgejo, whose payloads follow GitHub's.

use std::borrow::Cow;

use hookrelay_model::hmac::HmacScheme;

use super::github;
use crate::{
    Provider, Request, SetupInstructions,
    auth::{
        AnyOf, AuthStrategy, AuthenticatorResult, ConfigContext, HmacAuthenticator, SignedContent,
    },
    dedupe_key::IdExtractor,
    describe::EventContext,
    parse_body,
};

const EVENT_HEADER: &str = "x-gitea-event";

pub static PROVIDER: Provider = Provider {
    name: "gitea",
    instructions: SetupInstructions::with_generated_secret(
        "In the repository: Settings > Webhooks. Paste the URL as Target URL and the secret as \
         Secret.",
    ),
    methods: &["POST", "GET"],
    auth: AuthStrategy::BuiltIn(build_authenticator),
    parse_payload: parse_body::parse_wrapped_payload,
    id_extractors: &[
        IdExtractor::Header("x-gitea-delivery"),
        IdExtractor::Header("x-forgejo-delivery"),
    ],
    event_header: Some(EVENT_HEADER),
    get_event_type: |event| github::get_event_type(get_event_name(event)?, event),
    build_description: |event| github::describe_event(get_event_name(event)?, event),
    infer_event_name: github::infer_event_name,
    forwarded_header_prefixes: &["x-gitea-", "x-forgejo-", "x-github-"],
    sample_template: include_str!("../../samples/gitea.http"),
    ..Provider::DEFAULTS
};

fn get_event_name(event: EventContext<'_>) -> Option<&str> {
    event.get_header("x-forgejo-event").or_else(|| event.get_header(EVENT_HEADER))
}

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    let schemes = [
        HmacScheme::new("x-gitea-signature"),
        HmacScheme::new("x-forgejo-signature"),
        github::build_hmac_scheme(),
    ];
    let build_for_scheme = |scheme| {
        HmacAuthenticator::new(&scheme, &context.secrets, None)
            .with_signed_content(get_signed_json)
            .boxed()
    };
    Ok(Box::new(AnyOf(schemes.map(build_for_scheme).into())))
}

/// For a form or a query, the signature covers only the JSON in the `payload` field.
fn get_signed_json<'a>(request: &Request<'a>) -> SignedContent<'a> {
    let content = SignedContent::from_request(request);
    SignedContent {
        body: parse_body::extract_payload_field(request.query, request.body)
            .map_or(content.body, Cow::Owned),
        ..content
    }
}
