//! Standard Webhooks, also under Svix's header names: Resend, Clerk, OpenAI and many more.

use std::time::Duration;

use aws_lc_rs::hmac::{self, Key};
use hookrelay_model::{
    Secret, Time, ValidationError, declare_settings, hash_parts,
    hmac::{Encoding, HashAlgorithm, HmacScheme, TimestampFormat, get_required_header},
};
use http::{HeaderName, HeaderValue};
use serde::Deserialize;

use crate::{
    Provider, Request, SetupInstructions, VerificationError,
    auth::{
        AnyOf, AuthOutcome, AuthStrategy, Authenticator, AuthenticatorResult, ConfigContext,
        DEFAULT_TOLERANCE, HmacAuthenticator, OutgoingRequest, PublicKeys, SignatureAlgorithm,
        check_timestamp_tolerance,
    },
    dedupe_key::IdExtractor,
    random_id::generate_id,
    request::build_no_content_response,
};

pub static PROVIDER: Provider = Provider {
    name: "standard-webhooks",
    instructions: SetupInstructions::with_provider_secret(
        "The endpoint's signing secret",
        "Add an endpoint with the URL in the sender's webhook settings.",
    ),
    auth: AuthStrategy::BuiltIn(build_authenticator),
    id_extractors: &[IdExtractor::Header("webhook-id"), IdExtractor::Header("svix-id")],
    get_event_type: |event| event.require_object()?.render("{type|event_type|event} || webhook"),
    build_description: |event| {
        let is_untyped = event.event_type == "webhook";
        let title = if is_untyped {
            "{title} || Webhook: {$source}"
        } else {
            "{title} || {$type:sentence_case}<: {data.subject|data.title|data.name|data.id}>"
        };
        Some(
            event
                .start_description(title)?
                .add_payload_code_block()
                .time("{timestamp|created_at}", TimestampFormat::Seconds)
                .time("{timestamp|created_at}", TimestampFormat::Rfc3339)
                .build(),
        )
    },
    sample_template: include_str!("../../samples/standard-webhooks.http"),
    ..Provider::DEFAULTS
};

/// The names of the id, timestamp and signature headers.
#[derive(Clone, Copy)]
struct HeaderNames([&'static str; 3]);

const HEADER_NAMES: [HeaderNames; 2] = [
    HeaderNames(["webhook-id", "webhook-timestamp", "webhook-signature"]),
    HeaderNames(["svix-id", "svix-timestamp", "svix-signature"]),
];

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    declare_settings! {
        #[derive(Deserialize, schemars::JsonSchema)]
        struct StandardWebhooksSettings {
            #[setting(Readable)]
            endpoint_id: Option<String>,
        }
    }
    let endpoint_id = context.settings.take_declared::<StandardWebhooksSettings>()?.endpoint_id;
    let tolerance = context.take_tolerance(DEFAULT_TOLERANCE)?;
    let secret_setting_value_count = context.secrets.len();
    let setting_name = context.take_public_key()?;

    // A public key must never be used as a shared secret, because it is not confidential.
    let (mut shared_secrets, mut public_keys) = (Vec::new(), Vec::new());
    for (index, secret) in context.secrets.iter().enumerate() {
        match secret.expose().trim().strip_prefix("whpk_") {
            Some(key) => public_keys.push(Encoding::Base64.decode(key)),
            None if index >= secret_setting_value_count => {
                public_keys.push(Encoding::Base64.decode(secret.expose().trim()))
            }
            None => shared_secrets.extend(list_secret_interpretations(secret)),
        }
    }

    let mut authenticators: Vec<Box<dyn Authenticator>> = Vec::new();
    for header_names @ HeaderNames([id_header, timestamp_header, signature_header]) in HEADER_NAMES
    {
        if !shared_secrets.is_empty() {
            let scheme =
                HmacScheme::standard().header(signature_header).timestamp_header(timestamp_header);
            let scheme =
                HmacScheme { id_header: Some(HeaderName::from_static(id_header)), ..scheme };
            authenticators.push(Box::new(SymmetricAuthenticator(HmacAuthenticator::new(
                &scheme,
                &shared_secrets,
                tolerance,
            ))));
        }
        if !public_keys.is_empty() {
            let keys = PublicKeys::new(SignatureAlgorithm::Ed25519, public_keys.iter().cloned())
                .ok_or_else(|| {
                    ValidationError::new("the value is not a valid public key")
                        .prepend_path(setting_name)
                        .with_hint("copy the whole key, including the `whpk_` prefix")
                })?;
            authenticators.push(Box::new(AsymmetricAuthenticator {
                header_names,
                keys,
                endpoint_id: endpoint_id.clone(),
                tolerance,
            }));
        }
    }
    Ok(Box::new(AnyOf(authenticators)))
}

/// Returns a secret in the standard format for each key that a sender may derive from `secret`.
fn list_secret_interpretations(secret: &Secret) -> Vec<Secret> {
    let text = secret.expose();
    let add_prefix = |base64: &str| Secret::new(&format!("whsec_{base64}"));
    if text.starts_with("v1,whsec_") {
        // Supabase adds the signature version, and separates several secrets with `|`.
        text.split('|').map(|item| Secret::new(item.trim().trim_start_matches("v1,"))).collect()
    } else if text.starts_with("whsec_") {
        // For its older secrets, Polar uses the whole text as the key.
        vec![secret.clone(), add_prefix(&Encoding::Base64.encode(text.as_bytes()))]
    } else if Encoding::Base64.decode(text).is_some() {
        // The reference libraries also accept the base64 without the prefix.
        vec![secret.clone(), add_prefix(text)]
    } else {
        vec![secret.clone()]
    }
}

/// If the verified `request` has a `webhook-challenge` header, returns a response that proves
/// possession of `key`.
fn handle_challenge(request: &Request, version: &str, key: &Key) -> AuthOutcome {
    let Some(challenge) = request.get_header("webhook-challenge") else {
        return AuthOutcome::Authenticated;
    };
    let derived_key = HashAlgorithm::Sha256.create_key(hmac::sign(key, b"wev-v1").as_ref());
    let proof = Encoding::Base64.encode(hmac::sign(&derived_key, challenge.as_bytes()).as_ref());
    let name = HeaderName::from_static("webhook-challenge-response");
    let mut response = build_no_content_response();
    response
        .headers_mut()
        .extend(HeaderValue::try_from(format!("{version},{proof}")).map(|value| (name, value)));
    AuthOutcome::Challenge(response.into())
}

struct SymmetricAuthenticator(HmacAuthenticator);

impl Authenticator for SymmetricAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        Ok(handle_challenge(request, "v1", self.0.verify_and_get_key(request, now)?))
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        self.0.sign(outgoing, now)
    }
}

/// Ed25519: `v1a` signs the content, and `v2a` the hash of the endpoint's id and the content.
struct AsymmetricAuthenticator {
    header_names: HeaderNames,
    keys: PublicKeys,
    endpoint_id: Option<String>,
    tolerance: Option<Duration>,
}

/// Each signature costs one pass over the body. A provider needs two during key rotation.
const MAX_SIGNATURES: usize = 4;

fn build_signed_content(id: &str, timestamp: &str, body: &[u8]) -> Vec<u8> {
    [id.as_bytes(), timestamp.as_bytes(), body].join(&b'.')
}

impl Authenticator for AsymmetricAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        let [id_header, timestamp_header, signature_header] =
            self.header_names.0.map(HeaderName::from_static);
        let signature_list = get_required_header(request.headers, &signature_header)?;
        let timestamp = get_required_header(request.headers, &timestamp_header)?;
        let sent_at = TimestampFormat::Seconds
            .parse_time(timestamp)
            .ok_or(VerificationError::MalformedHeader(timestamp_header))?;
        let content = build_signed_content(
            get_required_header(request.headers, &id_header)?,
            timestamp,
            request.body,
        );
        let endpoint_id_bytes = self.endpoint_id.as_deref().map(str::as_bytes);

        let signatures = signature_list.split(' ').filter_map(|item| item.split_once(','));
        let mut signatures = signatures
            .filter(|(version, _)| matches!(*version, "v1a" | "v2a"))
            .take(MAX_SIGNATURES);
        let verifying_key = signatures.find_map(|(version, signature)| {
            let signature = Encoding::Base64.decode(signature)?;
            match version {
                "v1a" => self.keys.find_verifying_key(&content, &signature),
                _ => self.keys.find_verifying_key(
                    &hash_parts(&[&[endpoint_id_bytes?, &content].join(&b'.')]),
                    &signature,
                ),
            }
        });
        let verifying_key = verifying_key.ok_or(VerificationError::SignatureMismatch)?;
        check_timestamp_tolerance(sent_at, now, self.tolerance)?;
        Ok(handle_challenge(
            request,
            "v2a",
            &HashAlgorithm::Sha256
                .create_key(&[verifying_key, endpoint_id_bytes.unwrap_or_default()].join(&b'.')),
        ))
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        let [id_header, timestamp_header, signature_header] = self.header_names.0;
        let id =
            outgoing.as_request().get_header(id_header).map_or_else(generate_id, str::to_owned);
        let timestamp = TimestampFormat::Seconds.format_time(now);
        let signature = self.keys.sign(&build_signed_content(&id, &timestamp, &outgoing.body))?;
        outgoing.set_header(id_header, &id)?;
        outgoing.set_header(timestamp_header, &timestamp)?;
        outgoing
            .set_header(signature_header, &format!("v1a,{}", Encoding::Base64.encode(&signature)))
    }
}
