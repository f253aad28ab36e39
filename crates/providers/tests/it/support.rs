use std::path::PathBuf;

use bytes::Bytes;
use hookrelay_model::{Description, Payload, SettingsReader, Time, ValidationError};
use hookrelay_providers::{
    DescribedEvent, Provider, ReceiveError, ReceiveOutcome, ReceivedEvent, Request,
    VerificationError, Verifier,
};
use http::{HeaderMap, HeaderName, Response};
use serde_json::{Value, json};

pub const NOW: Time = Time(1_800_000_000_000);
pub const URL: &str = "https://hooks.example.com/hooks/shop";
pub const SECRET: &str = "a secret for tests";
pub const CONTENT_TYPE_FORM: &str = "application/x-www-form-urlencoded";

pub fn get_provider(provider_name: &str) -> &'static Provider {
    Provider::find(provider_name).unwrap()
}

pub fn try_build_verifier(
    provider_name: &str,
    settings_json: Value,
) -> Result<Verifier, ValidationError> {
    let mut settings = SettingsReader::new(settings_json)?;
    let verifier = get_provider(provider_name).configure(&mut settings)?;
    settings.finish().map(|()| verifier)
}

pub fn build_verifier(provider_name: &str, settings_json: Value) -> Verifier {
    try_build_verifier(provider_name, settings_json).unwrap()
}

pub fn build_verifier_with_secret(provider_name: &str) -> Verifier {
    build_verifier(provider_name, json!({ "secret": SECRET }))
}

/// Builds a verifier that accepts requests without credentials.
pub fn build_unauthenticated_verifier(provider_name: &str) -> Verifier {
    build_verifier(provider_name, json!({}))
}

pub fn build_payload(headers: &[(&str, &str)], body: impl ToString) -> Payload {
    Payload {
        headers: headers.iter().copied().collect(),
        query: String::new(),
        body: body.to_string().into(),
    }
}

pub fn with_query(query: &str, payload: Payload) -> Payload {
    Payload { query: query.into(), ..payload }
}

pub fn send_request(
    verifier: &Verifier,
    method: &str,
    payload: &Payload,
    now: Time,
) -> Result<ReceiveOutcome, ReceiveError> {
    let headers = payload.headers.iter();
    let headers: HeaderMap = headers
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        .collect();
    let Payload { query, body, .. } = payload;
    let url = if query.is_empty() { URL.into() } else { format!("{URL}?{query}") };
    verifier.receive(
        &Request { method: &method.parse().unwrap(), url: &url, query, headers: &headers, body },
        now,
    )
}

pub fn post_request(
    verifier: &Verifier,
    payload: &Payload,
) -> Result<ReceiveOutcome, ReceiveError> {
    send_request(verifier, "POST", payload, NOW)
}

pub fn sign_payload(verifier: &Verifier, payload: Payload) -> Payload {
    verifier.sign(payload, URL, NOW).unwrap()
}

#[track_caller]
pub fn expect_verification_error(verifier: &Verifier, payload: &Payload) -> VerificationError {
    match post_request(verifier, payload) {
        Err(ReceiveError::Unverified(error)) => error,
        result => panic!("expected a verification error, got {result:?}"),
    }
}

pub fn expect_events(result: Result<ReceiveOutcome, ReceiveError>) -> Vec<ReceivedEvent> {
    match result.unwrap() {
        ReceiveOutcome::Events { events, .. } => events,
        outcome => panic!("expected events, got {outcome:?}"),
    }
}

pub fn expect_handshake(result: Result<ReceiveOutcome, ReceiveError>) -> Response<Bytes> {
    match result.unwrap() {
        ReceiveOutcome::Handshake(response) => response,
        outcome => panic!("expected a handshake, got {outcome:?}"),
    }
}

/// Returns the single event that an unauthenticated source extracts from `payload`.
pub fn receive_event(provider_name: &str, payload: &Payload) -> ReceivedEvent {
    let [event] =
        expect_events(post_request(&build_unauthenticated_verifier(provider_name), payload))
            .try_into()
            .unwrap();
    event
}

pub fn describe_event(provider_name: &str, payload: &Payload) -> DescribedEvent {
    get_provider(provider_name).describe(
        payload,
        &get_provider(provider_name).parse_payload(payload),
        "shop",
        true,
    )
}

pub fn get_description(provider_name: &str, payload: &Payload) -> Description {
    describe_event(provider_name, payload).description
}

pub fn get_tool_path(path: &str) -> PathBuf {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../target/tools").join(path);
    assert!(path.exists(), "{} is missing: run scripts/test", path.display());
    path
}
