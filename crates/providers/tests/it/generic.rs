use aws_lc_rs::hmac;
use hookrelay_model::{
    Payload,
    hmac::{Encoding, HashAlgorithm},
};
use hookrelay_providers::VerificationError;
use http::HeaderName;
use serde_json::json;

use crate::support::*;

fn compute_hex_hmac(text: &str) -> String {
    Encoding::Hex.encode(
        hmac::sign(&HashAlgorithm::Sha256.create_key(SECRET.as_bytes()), text.as_bytes()).as_ref(),
    )
}

#[test]
fn each_scheme_verifies_its_headers() {
    let (bare_signature, prefixed_signature) =
        (compute_hex_hmac("{}"), format!("sha256={}", compute_hex_hmac("{}").to_uppercase()));
    let timestamped_signature =
        format!("t=1800000000, v1=00, v1={}", compute_hex_hmac("1800000000.{}"));
    let basic_credentials =
        format!("Basic {}", Encoding::Base64.encode(format!("anyone:{SECRET}").as_bytes()));
    for (mut settings, header, value) in [
        (json!({}), "x-signature", &*timestamped_signature),
        (json!({ "header": "X-Shop" }), "x-shop", &timestamped_signature),
        (json!({ "scheme": "sha256" }), "x-signature", &bare_signature),
        (json!({ "scheme": " SHA256" }), "x-hub-signature-256", &prefixed_signature),
        (json!({ "scheme": "sha256", "header": "X-Shop" }), "x-shop", &bare_signature),
        (json!({ "scheme": "bearer" }), "authorization", &format!("bearer {SECRET}")),
        (json!({ "scheme": "bearer", "header": "X-Shop" }), "x-shop", SECRET),
        (json!({ "scheme": "basic" }), "authorization", &basic_credentials),
        (json!({ "scheme": { "header": "X-Shop" } }), "x-shop", &bare_signature),
    ] {
        let request = build_payload(&[(header, value)], "{}");
        settings["secret"] = json!(["the new secret", SECRET]);
        let stored_event =
            expect_events(post_request(&build_verifier("generic", settings.clone()), &request))
                .remove(0);
        assert_eq!(stored_event.payload.headers.get(header), None, "{settings}");
        settings["secret"] = "the new secret".into();
        assert!(post_request(&build_verifier("generic", settings), &request).is_err());
    }
}

#[test]
fn custom_hmac_scheme_is_verified() {
    let scheme = json!({
        "header": "X-Mac", "hash": "sha512", "encoding": "base64url", "key": "hex", "prefix": "mac ",
        "signed": "{id}|{timestamp}|{body}", "id_header": "X-Id", "timestamp_header": "X-At",
        "timestamp_format": "milliseconds",
    });
    let verifier = build_verifier("generic", json!({ "secret": "00ff", "scheme": scheme }));
    let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA512, &[0, 255]), b"7|1800000000000|hi");
    let mac = format!("mac {}", Encoding::Base64Url.encode(tag.as_ref()));
    let build_request =
        |id| build_payload(&[("x-mac", &mac), ("x-id", id), ("x-at", "1800000000000")], "hi");
    assert!(post_request(&verifier, &build_request("7")).is_ok());
    assert_eq!(
        expect_verification_error(&verifier, &build_request("8")),
        VerificationError::SignatureMismatch
    );
}

#[test]
fn verification_error_distinguishes_missing_malformed_and_wrong_signature() {
    let get_error = |headers: &[_]| {
        expect_verification_error(
            &build_verifier_with_secret("generic"),
            &build_payload(headers, "{}"),
        )
    };
    assert_eq!(
        get_error(&[]),
        VerificationError::MissingHeader(HeaderName::from_static("x-signature"))
    );
    assert_eq!(
        get_error(&[("x-signature", "t=soon,v1=00")]),
        VerificationError::MalformedHeader(HeaderName::from_static("x-signature"))
    );
    assert_eq!(
        get_error(&[("x-signature", "t=1800000000,v1=")]),
        VerificationError::SignatureMismatch
    );
}

#[test]
fn any_body_is_accepted_unchanged() {
    let bodies: [&[u8]; 6] = [
        b"",
        b"plain",
        b"\xff\x00\xfe",
        br#"{"title":"a\u0000b","id":"\u0000"}"#,
        br#"{"type":"\ud800"}"#,
        b"{",
    ];
    for body in bodies {
        let signed_payload = sign_payload(
            &build_verifier_with_secret("generic"),
            Payload { body: body.into(), ..Payload::default() },
        );
        let event =
            expect_events(post_request(&build_verifier_with_secret("generic"), &signed_payload))
                .remove(0);
        assert_eq!(event.payload.body, body);
        let described_event = describe_event("generic", &event.payload);
        assert!(!described_event.parse_failed);
        assert!(
            !format!("{:?}{:?}", described_event.description, event.provider_event_id)
                .contains("\\0")
        );
    }
    assert!(
        describe_event("generic", &build_payload(&[("content-type", "application/json")], "{"))
            .parse_failed
    );
}

#[test]
fn credentials_and_request_path_are_not_stored() {
    let redacted_headers = [
        "authorization",
        "proxy-authorization",
        "cookie",
        "x-api-key",
        "apikey",
        "x-auth-token",
        "x_secret",
        "cf-access-jwt-assertion",
        "x-original-uri",
        "x-forwarded-prefix",
        "x-envoy-original-path",
        "referer",
        "connection",
        "content-length",
    ];
    let stored_headers =
        ["content-type", "x-event-key", "idempotency-key", "x-author", "x-forwarded-for", "ce-url"];
    let headers: Vec<_> =
        redacted_headers.iter().chain(&stored_headers).map(|name| (*name, "x")).collect();
    let request =
        with_query("a=%20b&Access_Token=x&%74oken=x&key=1&apiKey=x", build_payload(&headers, ""));
    let stored_payload = receive_event("generic", &request).payload;
    assert_eq!(
        stored_payload.headers.iter().map(|(name, _)| name).collect::<Vec<_>>(),
        stored_headers
    );
    assert_eq!(stored_payload.query, "a=%20b&key=1");
}

#[test]
fn type_and_title_come_from_the_body() {
    let get_type_and_title = |headers: &[_], body| {
        let description = get_description("generic", &build_payload(headers, body));
        [description.event_type, description.title]
    };
    assert_eq!(
        get_type_and_title(&[], r#"{"type":"a","event":"b","title":" Two\n lines "}"#),
        ["a", "Two lines"]
    );
    assert_eq!(
        get_type_and_title(&[], "\u{feff}{\"type\":\"\",\"event\":\"b\"}"),
        ["b", "Webhook: shop"]
    );
    assert_eq!(
        get_type_and_title(&[], r#"{"event":{"a":1},"title":null}"#),
        ["webhook", "Webhook: shop"]
    );
    assert_eq!(
        get_type_and_title(&[("content-type", CONTENT_TYPE_FORM)], "type=a&title=b+c"),
        ["a", "b c"]
    );
    assert_eq!(
        get_type_and_title(&[("content-type", CONTENT_TYPE_FORM)], r#"{"type":"a","title":"b+c"}"#),
        ["a", "b+c"]
    );
    let body_without_title = format!(r#"{{"type":"{}","title":"\u0000"}}"#, "a".repeat(400));
    assert_eq!(
        get_type_and_title(&[], &body_without_title),
        ["a".repeat(400), "a".repeat(249) + "…"]
    );
}

#[test]
fn description_body_is_exact_payload_in_code_block() {
    let describe_body = |text: &str| get_description("generic", &build_payload(&[], text)).body;
    assert_eq!(
        describe_body(r#"{"id":820982911946154508123,"a":[1.10,{},[ ]],"b":"\\\":,{"}"#),
        r#"```json
{
  "id": 820982911946154508123,
  "a": [
    1.10,
    {},
    []
  ],
  "b": "\\\":,{"
}
```"#
    );
    assert_eq!(describe_body("a\n````\n``\0``"), "`````\na\n````\n``?``\n`````");
}

#[test]
fn plain_text_with_form_content_type_is_shown_as_text() {
    for text in ["disk is full", "<a b=\"c\"/>"] {
        let body = get_description(
            "generic",
            &build_payload(&[("content-type", CONTENT_TYPE_FORM)], text),
        )
        .body;
        assert_eq!(body, format!("```\n{text}\n```"));
    }
}

#[test]
fn long_body_is_truncated_and_code_block_is_closed() {
    for text in [
        json!(["é".repeat(100_000)]).to_string(),
        "[".repeat(50_000) + &"]".repeat(50_000),
        "`".repeat(100_000),
    ] {
        let body = get_description("generic", &build_payload(&[], text)).body;
        assert!(body.len() <= 64 * 1024);
        assert!(body.ends_with("\n```\n\n*The rest is not shown.*"));
    }
}
