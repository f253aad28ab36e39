//! Twilio, which signs the URL and a form's fields. Event Streams sends an array of CloudEvents.

use std::collections::BTreeSet;

use aws_lc_rs::hmac;
use hookrelay_model::{
    Secret, Severity, Time, ValidationError, hash_parts,
    hmac::{Encoding, HashAlgorithm, TimestampFormat, get_required_header},
};
use http::HeaderName;

use crate::{
    DescribedEvent, Provider, Request, SetupInstructions, VerificationError,
    auth::{AuthOutcome, AuthStrategy, Authenticator, OutgoingRequest},
    dedupe_key::{EventIdentity, IdExtractor, build_composite_id_rule},
    describe::EventContext,
    parse_body,
    request::{CONTENT_TYPE_JSON, build_response},
};

pub static PROVIDER: Provider = Provider {
    name: "twilio",
    instructions: SetupInstructions::with_provider_secret(
        "The Auth Token",
        "In Twilio's console, paste the URL as the webhook.",
    ),
    methods: &["POST", "GET"],
    auth: AuthStrategy::BuiltIn(|context| {
        Ok(Box::new(TwilioAuthenticator(context.secrets.clone())))
    }),
    get_batch_item_content_type: |_| Some(CONTENT_TYPE_JSON),
    id_extractors: &[
        IdExtractor::Computed(identify_stream_event),
        IdExtractor::NonUniqueHeader("i-twilio-idempotency-token"),
    ],
    build_custom_response: |_| Some(build_response("text/xml", "<Response/>")),
    get_event_type: |event| {
        event.render(
            "message.{MessageStatus|SmsStatus} || recording.{RecordingStatus} || call.{CallStatus} \
             || {EventType|StatusCallbackEvent|type} || callback",
        )
    },
    build_description,
    sample_template: include_str!("../../samples/twilio.http"),
    ..Provider::DEFAULTS
};

/// Twilio documents that two Event Streams events with the same `id` are the same event.
fn identify_stream_event(event: EventContext) -> Option<EventIdentity> {
    let id = event.get_field("specversion").and(event.get_field("id"))?;
    let dedupe_rule = build_composite_id_rule(&[id.as_bytes()]);
    Some((Some(id.into()), dedupe_rule))
}

fn build_description(event: EventContext) -> Option<DescribedEvent> {
    let short_type = event.event_type.trim_start_matches("com.twilio.");
    let is_failure = ["message.failed", "message.undelivered", "call.failed"]
        .iter()
        .any(|suffix| short_type.ends_with(suffix));
    let variables = [("event", short_type)];
    let builder = event
        .require_object()?
        .with_variables(&variables)
        .start_description("Twilio {$event:humanize}< from {From|data.from}>< to {To|data.to}>")?;
    let builder = builder
        .time("{time}", TimestampFormat::Rfc3339)
        .add_paragraph("{Body|data.body}")
        .add_fields(&[("Error", "{ErrorCode|data.errorCode}")])
        .add_payload_code_block_if_body_empty();
    Some(builder.severity(if is_failure { Severity::Warning } else { Severity::Info }).build())
}

const SIGNATURE_HEADER: HeaderName = HeaderName::from_static("x-twilio-signature");
const BODY_HASH_PARAMETER: &str = "bodySHA256";

struct TwilioAuthenticator(Vec<Secret>);

impl Authenticator for TwilioAuthenticator {
    fn verify(&self, request: &Request, _: Time) -> Result<AuthOutcome, VerificationError> {
        let signature =
            Encoding::Base64.decode(get_required_header(request.headers, &SIGNATURE_HEADER)?);
        let signature = signature.ok_or(VerificationError::MalformedHeader(SIGNATURE_HEADER))?;
        let (url, fields) = (build_signed_url(request), concatenate_fields(request)?);
        let candidate_messages =
            [Some(url.clone()), toggle_port(&url)].map(|url| Some(url? + &fields));
        let is_signed_with_secret = |secret| {
            let key = build_hmac_key(request, secret);
            candidate_messages
                .iter()
                .flatten()
                .any(|text| hmac::verify(&key, text.as_bytes(), &signature).is_ok())
        };
        if self.0.iter().any(is_signed_with_secret) {
            Ok(AuthOutcome::Authenticated)
        } else {
            Err(VerificationError::SignatureMismatch)
        }
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, _: Time) -> Result<(), ValidationError> {
        if concatenate_fields(&outgoing.as_request()).is_err() {
            let hash = format!("{BODY_HASH_PARAMETER}={}", hash_body(&outgoing.body));
            let other_pairs = outgoing
                .query
                .split('&')
                .filter(|pair| !pair.is_empty() && !pair.starts_with(BODY_HASH_PARAMETER));
            outgoing.query = other_pairs.chain([&*hash]).collect::<Vec<_>>().join("&");
        }
        let request = outgoing.as_request();
        let text = build_signed_url(&request) + &concatenate_fields(&request).unwrap_or_default();
        let hmac_tag = self
            .0
            .first()
            .map(|secret| hmac::sign(&build_hmac_key(&request, secret), text.as_bytes()));
        outgoing.set_header(
            SIGNATURE_HEADER.as_str(),
            &hmac_tag
                .map(|hmac_tag| Encoding::Base64.encode(hmac_tag.as_ref()))
                .unwrap_or_default(),
        )
    }

    fn signs_url(&self) -> bool {
        true
    }
}

fn build_hmac_key(request: &Request, secret: &Secret) -> hmac::Key {
    let settings = request.get_header("x-twilio-webhooks-signature-settings").unwrap_or("");
    let is_sha256 =
        settings.split(',').any(|item| item.trim().eq_ignore_ascii_case("algorithm=HMAC_SHA256"));
    if is_sha256 { HashAlgorithm::Sha256 } else { HashAlgorithm::Sha1 }
        .create_key(secret.expose().as_bytes())
}

/// Builds the URL from `request.query`, so that the query that is parsed is the one that was
/// verified.
fn build_signed_url(request: &Request) -> String {
    match (request.url.split_once('?'), request.query) {
        (_, "") => request.url.into(),
        (url_parts, query) => {
            format!("{}?{query}", url_parts.map_or(request.url, |(base, _)| base))
        }
    }
}

/// Removes the port from `url`, or adds the default port if it has none. Twilio signs either form.
fn toggle_port(url: &str) -> Option<String> {
    let (scheme, after_scheme) = url.split_once("://")?;
    let (authority, path) =
        after_scheme.split_at(after_scheme.find(['/', '?']).unwrap_or(after_scheme.len()));
    let authority = match authority.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host.into(),
        _ => format!("{authority}:{}", if scheme == "https" { 443 } else { 80 }),
    };
    Some(format!("{scheme}://{authority}{path}"))
}

/// Returns the signed text that follows the URL: the sorted form fields. Any other body must match
/// the `bodySHA256` query parameter.
fn concatenate_fields(request: &Request) -> Result<String, VerificationError> {
    let is_form = request.get_header("content-type").is_some_and(|content_type| {
        parse_body::starts_with_ignore_case(content_type, parse_body::CONTENT_TYPE_FORM)
    });
    match parse_body::get_form_field(request.query.as_bytes(), BODY_HASH_PARAMETER) {
        Some(hash) if hash == hash_body(request.body) => Ok(String::new()),
        Some(_) => Err(VerificationError::SignatureMismatch),
        None if is_form || request.body.is_empty() => {
            let mut pairs = form_urlencoded::parse(request.body);
            let sorted_pairs: BTreeSet<_> = pairs.by_ref().take(parse_body::MAX_FIELDS).collect();
            let text = sorted_pairs.into_iter().flat_map(|(name, value)| [name, value]).collect();
            pairs.next().map_or(Ok(text), |_| Err(VerificationError::SignatureMismatch))
        }
        None => Err(VerificationError::InvalidField(BODY_HASH_PARAMETER)),
    }
}

fn hash_body(body: &[u8]) -> String {
    Encoding::Hex.encode(&hash_parts(&[body]))
}
