use hookrelay_model::{Payload, Severity};
use hookrelay_providers::{ReceiveError, VerificationError};
use serde_json::{Value, json};

use crate::support::*;

const BATCH_HEADERS: [(&str, &str); 1] =
    [("content-type", "Application/CloudEvents-Batch+json; charset=utf-8")];

fn build_event(overrides: Value) -> Value {
    let mut event = json!({ "specversion": "1.0", "id": "1", "source": "/a b", "type": "t" });
    event.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    event
}

fn build_structured_request(overrides: Value) -> Payload {
    build_payload(&[("content-type", "application/cloudevents+json")], build_event(overrides))
}

#[test]
fn all_content_modes_produce_the_same_event() {
    let fields = json!({ "subject": "Café \"x\"", "severity": "error", "time": "2027-01-15T09:00:00+01:00", "data": { "n": 1 } });
    let binary_headers = [
        ("ce-specversion", "1.0"),
        ("ce-id", "1"),
        ("ce-source", "/a%20b"),
        ("ce-type", "t"),
        ("ce-subject", r#""Caf%C3%A9 \"x\"""#),
        ("ce-severity", "error"),
        ("ce-time", "2027-01-15T08:00:00Z"),
    ];
    let expected_event = receive_event("cloudevents", &build_structured_request(fields.clone()));
    let description = get_description("cloudevents", &expected_event.payload);
    assert_eq!(
        (&*description.title, description.severity, description.time),
        ("Café \"x\"", Severity::Error, Some(NOW))
    );
    for request in [
        build_payload(&binary_headers, json!({ "n": 1 })),
        build_payload(&BATCH_HEADERS, json!([build_event(fields)])),
    ] {
        let actual_event = receive_event("cloudevents", &request);
        assert_eq!(actual_event.dedupe_rule, expected_event.dedupe_rule);
        assert_eq!(get_description("cloudevents", &actual_event.payload), description);
    }
    assert_ne!(
        receive_event("cloudevents", &build_structured_request(json!({ "source": "/other" })))
            .dedupe_rule,
        expected_event.dedupe_rule
    );
}

#[test]
fn invalid_event_error_names_invalid_attribute() {
    for (request, expected_substring) in [
        (build_structured_request(json!({ "specversion": "0.3" })), "specversion"),
        (build_structured_request(json!({ "specversion": 1.0 })), "specversion"),
        (build_structured_request(json!({ "id": " " })), "attribute id"),
        (build_structured_request(json!({ "source": 5 })), "attribute source"),
        (build_structured_request(json!({ "time": "yesterday" })), "attribute time"),
        (build_structured_request(json!({ "time": 5 })), "attribute time"),
        (
            build_payload(
                &BATCH_HEADERS,
                json!([build_event(json!({})), build_event(json!({ "type": null }))]),
            ),
            "attribute type",
        ),
        (build_payload(&BATCH_HEADERS, build_event(json!({}))), "array"),
        (build_payload(&[("ce-specversion", "1.0")], ""), "header ce-id"),
        (build_payload(&[], build_event(json!({}))), "application/cloudevents+json"),
    ] {
        let error =
            post_request(&build_unauthenticated_verifier("cloudevents"), &request).unwrap_err();
        std::assert_matches!(&error, ReceiveError::Invalid(message) if message.contains(expected_substring));
    }
}

#[test]
fn text_data_stays_text_and_only_public_links_are_kept() {
    assert_eq!(
        get_description("cloudevents", &build_structured_request(json!({ "data": "*a*" }))).body,
        r"\*a\*"
    );
    let get_link =
        |url| get_description("cloudevents", &build_structured_request(json!({ "url": url }))).url;
    assert_eq!(get_link("https://example.com/a").unwrap(), "https://example.com/a");
    for url in [
        "http://example.com",
        "https://u:p@example.com",
        "https://10.0.0.1",
        "https://nas",
        "https://a.local",
    ] {
        assert_eq!(get_link(url), None);
    }
}

#[test]
fn query_token_is_accepted_and_not_stored() {
    let build_request =
        |token| with_query(&format!("access_token={token}"), build_structured_request(json!({})));
    assert_eq!(
        expect_events(post_request(
            &build_verifier_with_secret("cloudevents"),
            &build_request("a+secret+for+tests")
        ))[0]
            .payload
            .query,
        ""
    );
    assert_eq!(
        expect_verification_error(
            &build_verifier_with_secret("cloudevents"),
            &build_request("guess")
        ),
        VerificationError::WrongCredentials
    );
}

#[test]
fn options_handshake_allows_origin() {
    let validation_request = build_payload(&[("webhook-request-origin", "events.example.com")], "");
    let response = expect_handshake(send_request(
        &build_verifier_with_secret("cloudevents"),
        "OPTIONS",
        &validation_request,
        NOW,
    ));
    assert_eq!(response.headers()["webhook-allowed-origin"], "events.example.com");
    assert_eq!(response.headers()["webhook-allowed-rate"], "*");
}
