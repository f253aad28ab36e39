use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use hookrelay_model::{ResponseClass, Secret};
use hookrelay_sinks::{Signature, Webhook};
use http::Request;
use serde_json::{Value, json};

use crate::support::{
    DELIVERY_ID, EVENT_ID, NOW, TestEvent, build_event, build_response, build_sink,
    build_sink_with_overrides,
};

fn build_push_event() -> TestEvent {
    let mut event = build_event("Pushed", "Two commits");
    event.payload.body = Bytes::from_static(b"\xff\x00 not JSON");
    event.payload.headers = [
        ("content-type", "application/x-thing; a=\"b\""),
        ("content-encoding", "br"),
        ("x-github-event", "push"),
        ("x-private", "no"),
        ("x-api-key", "the sender's"),
        ("x-event-source", "forged"),
    ]
    .into_iter()
    .collect();
    event
}

fn render_webhook_request(overrides: Value) -> Request<Bytes> {
    build_push_event().render_request(&*build_sink_with_overrides("webhook", overrides).unwrap())
}

fn compute_hmac(key: &[u8], prefix: &str, body: &[u8]) -> Vec<u8> {
    let message = [prefix.as_bytes(), body].concat();
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &message).as_ref().to_vec()
}

#[test]
fn raw_format_sends_original_body_and_headers() {
    let request = render_webhook_request(json!({ "signature": "none" }));
    assert_eq!(request.body(), &build_push_event().payload.body);
    assert_eq!(request.uri(), "https://erp.test/hooks/SECRETpath?key=SECRETquery");
    let headers = request.headers().iter();
    let mut lines: Vec<_> =
        headers.map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect();
    lines.sort();
    let expected = format!(
        "authorization: Bearer SECRETbearer\ncontent-encoding: br\n\
         content-type: application/x-thing; a=\"b\"\nidempotency-key: {DELIVERY_ID}\n\
         webhook-id: {DELIVERY_ID}\nx-api-key: SECRETheader\nx-delivery-attempt: 1\n\
         x-event-id: {EVENT_ID}\nx-event-source: repo\nx-event-type: issues.opened\n\
         x-github-event: push\nx-hookrelay-delivery-id: {DELIVERY_ID}\n\
         x-hookrelay-event-id: {EVENT_ID}"
    );
    assert_eq!(lines.join("\n"), expected);
    let capabilities = build_sink("webhook").capabilities();
    assert!(
        capabilities.sends_raw_payload
            && capabilities.accepts_payload_template
            && !capabilities.reads_description_body
            && !capabilities.supports_digests
    );
}

#[test]
fn every_signature_can_be_recomputed() {
    let body = build_push_event().payload.body;
    let (timestamp_seconds, new_secret, old_secret) =
        (NOW.unix_seconds(), b"SECRETnew", b"SECRETold");
    let sign_standard = |key: &[u8]| {
        BASE64_STANDARD.encode(compute_hmac(
            key,
            &format!("{DELIVERY_ID}.{timestamp_seconds}."),
            &body,
        ))
    };
    let sign_timestamped =
        |key: &[u8]| hex::encode(compute_hmac(key, &format!("{timestamp_seconds}."), &body));
    let body_signature = hex::encode(compute_hmac(new_secret, "", &body));
    for (signature, name, value) in [
        (
            json!(null),
            "webhook-signature",
            format!("v1,{} v1,{}", sign_standard(new_secret), sign_standard(old_secret)),
        ),
        (json!("standard"), "webhook-timestamp", timestamp_seconds.to_string()),
        (json!("hex"), "webhook-signature", format!("v1,{}", sign_timestamped(new_secret))),
        (
            json!("timestamped"),
            "x-signature",
            format!(
                "t={timestamp_seconds},v1={},v1={}",
                sign_timestamped(new_secret),
                sign_timestamped(old_secret)
            ),
        ),
        (json!("sha256"), "x-hookrelay-signature-256", format!("sha256={body_signature}")),
        (
            json!({ "header": "X-Hub-Signature-256", "prefix": "sha256=" }),
            "x-hub-signature-256",
            format!("sha256={body_signature}"),
        ),
    ] {
        assert_eq!(
            render_webhook_request(json!({ "signature": signature })).headers()[name],
            value
        );
    }
    let request = render_webhook_request(
        json!({ "secret": format!("whsec_{}", BASE64_STANDARD.encode([7; 24])) }),
    );
    assert_eq!(request.headers()["webhook-signature"], format!("v1,{}", sign_standard(&[7; 24])));
}

#[test]
fn templated_payload_is_sent_as_json_and_signed() {
    let event = TestEvent { templated_payload: Some("{}".into()), ..build_push_event() };
    let request = event.render_request(
        &*build_sink_with_overrides("webhook", json!({ "signature": "sha256" })).unwrap(),
    );
    assert_eq!(request.body(), "{}");
    assert_eq!(request.headers()["content-type"], "application/json");
    assert_eq!(request.headers().get("content-encoding"), None);
    let signature = format!("sha256={}", hex::encode(compute_hmac(b"SECRETnew", "", b"{}")));
    assert_eq!(request.headers()["x-hookrelay-signature-256"], signature);
}

#[test]
fn cloudevents_sends_the_description() {
    let request = render_webhook_request(json!({ "format": "cloudevents" }));
    assert_eq!(
        serde_json::from_slice::<Value>(request.body()).unwrap(),
        json!({
            "specversion": "1.0", "id": DELIVERY_ID, "source": "urn:hookrelay:source:github",
            "type": "issues.opened", "time": "2027-01-15T08:00:00.000Z", "subject": "repo",
            "data": {
                "title": "Pushed", "body": "Two commits", "url": "https://example.com/issues/1",
                "severity": "info", "source": "github", "subscription": "repo",
                "eventId": EVENT_ID, "sinkName": "out", "generation": 0, "attempt": 1,
            },
        })
    );
    let headers = request.headers();
    assert_eq!(headers["content-type"], "application/cloudevents+json");
    assert!(headers.contains_key("x-hookrelay-signature-256"));
    assert!(!headers.contains_key("x-github-event") && !headers.contains_key("content-encoding"));
}

#[test]
fn provider_event_id_header_is_sanitized_and_unique() {
    let render_event_id_header = |id: &str| {
        let request = TestEvent { provider_event_id: Some(id.into()), ..build_push_event() }
            .render_request(&*build_sink("webhook"));
        request.headers()["x-event-id"].to_str().unwrap().to_owned()
    };
    assert_eq!(render_event_id_header("é\r\nEvil: 1"), "%C3%A9%0D%0AEvil: 1");
    assert_eq!(render_event_id_header(" "), EVENT_ID.to_string());
    let long_id = "é".repeat(100_000);
    assert_ne!(
        render_event_id_header(&format!("{long_id}1")),
        render_event_id_header(&format!("{long_id}2"))
    );
    assert!(render_event_id_header(&long_id).len() <= 256);
}

#[test]
fn query_is_forwarded_when_body_is_empty() {
    let mut event = build_event("Down", "");
    event.payload.query = "monitor=shop&alertType=1".into();
    assert_eq!(
        event.render_request(&*build_sink("webhook")).headers()["x-event-query"],
        "monitor=shop&alertType=1"
    );
}

#[test]
fn method_and_content_type_can_be_set() {
    let request = render_webhook_request(
        json!({ "method": "PUT", "headers": { "Content-Type": "text/x-mine" } }),
    );
    assert_eq!(request.method(), "PUT");
    assert_eq!(request.headers()["content-type"], "text/x-mine");
    assert!(render_webhook_request(json!({ "method": "GET" })).body().is_empty());
}

#[test]
fn url_credentials_move_to_basic_auth_header() {
    let expected_header = format!("Basic {}", BASE64_STANDARD.encode("me@x:p:ä"));
    let request_from_settings =
        render_webhook_request(json!({ "auth": { "username": "me@x", "password": "p:ä" } }));
    assert_eq!(request_from_settings.headers()["authorization"], expected_header);

    let url = "http://me%40x:p%3A%C3%A4@[::1]:8080/in#part".parse().unwrap();
    let webhook = Webhook::from_url(&url, &Signature::Hex, &[Secret::new("s")]).unwrap();
    let request_from_url = build_push_event().render_request(&webhook);
    assert_eq!(request_from_url.uri(), "http://[::1]:8080/in");
    assert_eq!(request_from_url.headers()["authorization"], expected_header);
    assert_eq!(Webhook::from_url(&url, &Signature::Hex, &[]).err().unwrap().path, ["secret"]);
}

#[test]
fn oauth2_settings_are_passed_to_transport() {
    let auth = json!({
        "token_url": "https://id.test/token", "client_id": "me", "client_secret": "s",
        "scope": "a b", "credentials_in": "body",
    });
    let sink = build_sink_with_overrides("webhook", json!({ "auth": auth })).unwrap();
    let oauth2 = sink.connection().oauth2.clone().unwrap();
    assert_eq!(oauth2.params, [("scope".into(), "a b".into())]);
    assert!(oauth2.credentials_in_body);
    assert!(!build_push_event().render_request(&*sink).headers().contains_key("authorization"));
}

#[test]
fn success_statuses_extend_2xx() {
    let sink = build_sink_with_overrides("webhook", json!({ "success": [409] })).unwrap();
    let response_classes = [204, 409, 422]
        .map(|status| sink.classify(&build_response(status, &[], ""), NOW).response_class);
    assert_eq!(
        response_classes,
        [ResponseClass::Delivered, ResponseClass::Delivered, ResponseClass::PayloadRejected]
    );
}
