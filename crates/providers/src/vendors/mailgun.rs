//! Mailgun, which signs only a timestamp and a token inside the body, not the event data.

use std::time::Duration;

use aws_lc_rs::hmac::{self, Key};
use hookrelay_model::{
    Json, JsonKind, Severity, Time, ValidationError,
    hmac::{Encoding, HashAlgorithm, TimestampFormat},
};
use serde_json::json;

use crate::{
    DescribedEvent, Provider, Request, SetupInstructions, VerificationError,
    auth::{
        AuthOutcome, AuthStrategy, Authenticator, AuthenticatorResult, ConfigContext,
        OutgoingRequest, RETRY_TOLERANCE, check_timestamp_tolerance,
    },
    dedupe_key::{IdExtractor, build_composite_id_rule},
    describe::EventContext,
    parse_body,
    random_id::generate_id,
};

pub static PROVIDER: Provider = Provider {
    name: "mailgun",
    instructions: SetupInstructions::with_provider_secret(
        "The HTTP webhook signing key",
        "In Mailgun, paste the URL as the domain's webhook.",
    ),
    auth: AuthStrategy::BuiltIn(build_authenticator),
    id_extractors: &[
        // The id alone is unique only within a day.
        IdExtractor::Computed(|event| {
            let id = event.get_field("event-data.id")?;
            let event_data = event.json.get("event-data");
            let parts = ["id", "event", "timestamp"].map(|name| &event_data.get(name).raw()[..]);
            Some((Some(id.into()), build_composite_id_rule(&parts)))
        }),
        IdExtractor::ContentWithField("timestamp"),
        IdExtractor::ContentWithField("signature.timestamp"),
    ],
    get_event_type: |event| event.render("{event-data.event|event} || inbound"),
    build_description,
    sample_template: include_str!("../../samples/mailgun.http"),
    ..Provider::DEFAULTS
};

/// The payload is omitted, because it contains the signature.
fn build_description(event: EventContext) -> Option<DescribedEvent> {
    if event.event_type == "inbound" {
        let builder = event
            .start_description("Email from {from|sender}<: {subject}>")?
            .add_fields(&[("To", "{recipient}")]);
        return Some(builder.add_paragraph("{stripped-text|body-plain}").build());
    }
    let data = event.at_path("event-data").require_object().unwrap_or(event);
    let is_failure = matches!(event.event_type, "failed" | "rejected" | "complained");
    let builder = data.start_description("Email {$type:humanize}<: {recipient}>")?.add_fields(&[
        ("Subject", "{message.headers.subject}"),
        ("Reason", "{delivery-status.message|delivery-status.description|reason}"),
        ("Link", "{url}"),
    ]);
    Some(builder.severity(if is_failure { Severity::Warning } else { Severity::Info }).build())
}

fn build_authenticator(context: &mut ConfigContext) -> AuthenticatorResult {
    let keys = context
        .secrets
        .iter()
        .map(|secret| HashAlgorithm::Sha256.create_key(secret.expose().as_bytes()))
        .collect();
    Ok(Box::new(MailgunAuthenticator { keys, tolerance: context.take_tolerance(RETRY_TOLERANCE)? }))
}

struct MailgunAuthenticator {
    keys: Vec<Key>,
    tolerance: Option<Duration>,
}

impl Authenticator for MailgunAuthenticator {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        let json = parse_body::parse_credential_fields(
            request.get_header("content-type").unwrap_or_default(),
            request.body,
            &["timestamp", "token", "signature", "parent-signature"],
        );
        let signature_member = json.get("signature");
        let fields =
            if signature_member.kind() == JsonKind::Object { signature_member } else { &json };
        // If punctuation were allowed, a token could be a body that was signed for another
        // provider.
        let get_token_field = |name| {
            let has_token_chars = |text: &str| {
                !text.is_empty()
                    && text
                        .bytes()
                        .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            };
            fields
                .get(name)
                .as_text()
                .filter(|text| has_token_chars(text))
                .ok_or(VerificationError::InvalidField(name))
        };
        let (timestamp, token) = (get_token_field("timestamp")?, get_token_field("token")?);
        let sent_at = TimestampFormat::Seconds
            .parse_time(&timestamp)
            .ok_or(VerificationError::InvalidField("timestamp"))?;
        let signed_text = format!("{timestamp}{token}");

        let signatures = ["signature", "parent-signature"].map(|name| fields.get(name));
        let mut signatures = signatures
            .into_iter()
            .filter_map(Json::as_text)
            .filter_map(|text| Encoding::Hex.decode(&text));
        let is_valid_signature = |signature: Vec<u8>| {
            self.keys
                .iter()
                .any(|key| hmac::verify(key, signed_text.as_bytes(), &signature).is_ok())
        };
        if !signatures.any(is_valid_signature) {
            return Err(VerificationError::SignatureMismatch);
        }
        check_timestamp_tolerance(sent_at, now, self.tolerance)?;
        // Use the timestamp and the token together, because the signature stays valid if the
        // boundary between them is moved.
        Ok(AuthOutcome::SingleUseToken(signed_text))
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        let (timestamp, token) = (TimestampFormat::Seconds.format_time(now), generate_id());
        let hmac_tag =
            self.keys.first().map(|key| hmac::sign(key, format!("{timestamp}{token}").as_bytes()));
        let signature = hmac_tag.map(|hmac_tag| Encoding::Hex.encode(hmac_tag.as_ref()));
        let fields = json!({ "timestamp": timestamp, "token": token, "signature": signature });
        if outgoing.set_json_member("signature", fields) {
            return Ok(());
        }
        Err(ValidationError::new("a Mailgun signature requires a body that is a JSON object"))
    }
}
