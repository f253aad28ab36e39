//! Handshakes, custom responses, form-encoded payloads and provider-specific signatures.

use aws_lc_rs::{
    hmac,
    signature::{Ed25519KeyPair, KeyPair},
};
use hookrelay_model::{
    Payload,
    hmac::{Encoding, HashAlgorithm},
};
use hookrelay_providers::{ReceiveOutcome, VerificationError};
use serde_json::{Value, json};

use crate::support::*;

fn compute_hmac(secret: &str, text: &str) -> hmac::Tag {
    hmac::sign(&HashAlgorithm::Sha256.create_key(secret.as_bytes()), text.as_bytes())
}

fn compute_hex_hmac(text: &str) -> String {
    Encoding::Hex.encode(compute_hmac(SECRET, text).as_ref())
}

#[test]
fn slack_challenge_requires_signature() {
    let slack_verifier = build_verifier_with_secret("slack");
    let challenge = build_payload(&[], json!({ "type": "url_verification", "challenge": "<b>" }));
    let response = expect_handshake(post_request(
        &slack_verifier,
        &sign_payload(&slack_verifier, challenge.clone()),
    ));
    assert_eq!(response.body(), "<b>");
    assert_eq!(response.headers()["content-type"], "text/plain; charset=utf-8");
    assert!(post_request(&slack_verifier, &challenge).is_err());
}

#[test]
fn unsigned_handshakes_get_response_and_are_not_stored() {
    for (provider_name, body) in
        [("slack", "ssl_check=1&token=x"), ("woocommerce", "webhook_id=12")]
    {
        assert_eq!(
            expect_handshake(post_request(
                &build_verifier_with_secret(provider_name),
                &build_payload(&[("content-type", CONTENT_TYPE_FORM)], body)
            ))
            .status(),
            200
        );
    }
    let message =
        build_payload(&[("content-type", "application/json")], json!({ "text": "&ssl_check=1&" }));
    assert_eq!(
        expect_events(post_request(
            &build_verifier_with_secret("slack"),
            &sign_payload(&build_verifier_with_secret("slack"), message)
        ))
        .len(),
        1
    );
    assert!(
        post_request(
            &build_verifier_with_secret("woocommerce"),
            &build_payload(&[], "webhook_id=12&more")
        )
        .is_err()
    );
}

#[test]
fn discord_ping_is_a_handshake() {
    let get_response = |body: Value| {
        expect_handshake(post_request(
            &build_unauthenticated_verifier("discord"),
            &build_payload(&[], body),
        ))
    };
    assert_eq!(get_response(json!({ "type": 1, "id": "1" })).body(), r#"{"type":1}"#);
    let ping_response = get_response(json!({ "type": 0 }));
    assert!(ping_response.status() == 204 && ping_response.headers().contains_key("content-type"));
}

#[test]
fn providers_get_custom_responses() {
    let build_form = |body| build_payload(&[("content-type", CONTENT_TYPE_FORM)], body);
    for (provider_name, request, expected) in [
        ("discord", build_payload(&[], json!({ "type": 1, "event": {} })), Some((204, ""))),
        ("discord", build_payload(&[], json!({ "type": 2 })), Some((200, r#"{"type":5}"#))),
        ("twilio", build_form("Body=a"), Some((200, "<Response/>"))),
        ("slack", build_form("command=%2Fdeploy"), Some((200, ""))),
        ("slack", get_provider("slack").build_sample(NOW), None),
    ] {
        let Ok(ReceiveOutcome::Events { response, .. }) =
            post_request(&build_unauthenticated_verifier(provider_name), &request)
        else {
            panic!("{provider_name}")
        };
        let response = response
            .as_ref()
            .map(|response| (response.status().as_u16(), str::from_utf8(response.body()).unwrap()));
        assert_eq!(response, expected);
    }
}

#[test]
fn zoom_challenge_requires_signature_and_uses_matching_key() {
    let rotating_verifier = build_verifier("zoom", json!({ "secret": ["the new secret", SECRET] }));
    let challenge = build_payload(
        &[],
        json!({ "event": "endpoint.url_validation", "payload": { "plainToken": "abc" } }),
    );
    let response = expect_handshake(post_request(
        &rotating_verifier,
        &sign_payload(&build_verifier_with_secret("zoom"), challenge.clone()),
    ));
    let response: Value = serde_json::from_slice(response.body()).unwrap();
    assert_eq!(response, json!({ "plainToken": "abc", "encryptedToken": compute_hex_hmac("abc") }));
    assert!(post_request(&rotating_verifier, &challenge).is_err());
}

#[test]
fn meta_subscription_requires_verify_token() {
    let meta_verifier =
        build_verifier("meta", json!({ "secret": SECRET, "verify_token": "let me in" }));
    let subscribe = |verifier, token| {
        let query = format!("hub.mode=subscribe&hub.challenge=42&hub.verify_token={token}");
        send_request(verifier, "GET", &with_query(&query, Payload::default()), NOW)
    };
    assert_eq!(expect_handshake(subscribe(&meta_verifier, "let+me+in")).body(), "42");
    assert!(subscribe(&meta_verifier, "guess").is_err());
    assert!(subscribe(&build_verifier_with_secret("meta"), "").is_err());
}

#[test]
fn gitea_verifies_wrapped_json_and_rejects_extra_fields() {
    let headers = [
        ("x-forgejo-signature", &*compute_hex_hmac(r#"{"a":1}"#)),
        ("content-type", CONTENT_TYPE_FORM),
    ];
    let wrapped_json = "payload=%7B%22a%22%3A1%7D";
    let query_outcome = send_request(
        &build_verifier_with_secret("gitea"),
        "GET",
        &with_query(wrapped_json, build_payload(&headers, "")),
        NOW,
    );
    for outcome in [
        post_request(&build_verifier_with_secret("gitea"), &build_payload(&headers, wrapped_json)),
        query_outcome,
    ] {
        assert_eq!(expect_events(outcome)[0].json.get("a").raw(), "1");
    }
    for body in [format!("{wrapped_json}&payload=2"), format!(r#"{{"b":"&{wrapped_json}&"}}"#)] {
        assert_eq!(
            expect_verification_error(
                &build_verifier_with_secret("gitea"),
                &build_payload(&headers, body)
            ),
            VerificationError::SignatureMismatch
        );
    }
}

fn build_multipart(fields: &[(&str, &str)]) -> Payload {
    let format_part = |(name, value): &(&str, &str)| {
        format!("--edge\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let body = fields.iter().map(format_part).collect::<String>() + "--edge--\r\n";
    build_payload(&[("content-type", "multipart/form-data; boundary=edge")], body)
}

#[test]
fn mailgun_token_is_single_use() {
    let build_request = |token: &str| {
        let signature = compute_hex_hmac(&format!("1800000000{token}"));
        build_multipart(&[
            ("timestamp", "1800000000"),
            ("token", token),
            ("signature", &signature),
            ("from", "a"),
        ])
    };
    let event =
        expect_events(post_request(&build_verifier_with_secret("mailgun"), &build_request("abc")))
            .remove(0);
    assert_eq!(event.single_use_token.unwrap(), "1800000000abc");
    // This token makes the signed text equal to what the `timestamped` scheme signs. Rejecting it
    // prevents the reuse of a signature from that scheme.
    assert_eq!(
        expect_verification_error(&build_verifier_with_secret("mailgun"), &build_request(".{}")),
        VerificationError::InvalidField("token")
    );
}

#[test]
fn uptime_payloads_are_parsed_in_every_format() {
    let fields = "monitorFriendlyName=Shop&alertType=1&alertTypeFriendlyName=Down";
    for request in [
        with_query(fields, Payload::default()),
        build_payload(&[("content-type", CONTENT_TYPE_FORM)], fields),
        with_query(
            "alertType=1&alertTypeFriendlyName=Down",
            build_payload(&[], json!({ "monitorFriendlyName": "Shop" })),
        ),
    ] {
        assert_eq!(get_description("uptime", &request).title, "Shop: Down");
    }
    for request in [
        build_multipart(&[("data", r#"{"heartbeat":{"status":1},"monitor":{"name":"Shop"}}"#)]),
        with_query(r#"msg=a&heartbeat={"status":1}&monitor={"name":"Shop"}"#, Payload::default()),
    ] {
        assert_eq!(get_description("uptime-kuma", &request).title, "Shop is up");
    }
}

#[test]
fn provider_specific_signature_variants_are_verified() {
    let compute_base64_hmac =
        |secret, text| Encoding::Base64.encode(compute_hmac(secret, text).as_ref());
    let woocommerce_verifier = build_verifier("woocommerce", json!({ "secret": "a&amp;lt;&lt;" }));
    assert!(
        post_request(
            &woocommerce_verifier,
            &build_payload(
                &[("x-wc-webhook-signature", &compute_base64_hmac("a&lt;<", "{}"))],
                "{}"
            )
        )
        .is_ok()
    );

    let signature = compute_base64_hmac(SECRET, &format!("POST{URL}?to=a@b%20c{{}}{}", NOW.0));
    let headers = [
        ("x-hubspot-signature-v3", &*signature),
        ("x-hubspot-request-timestamp", &NOW.0.to_string()),
    ];
    assert!(
        post_request(
            &build_verifier_with_secret("hubspot"),
            &with_query("to=a%40b%20c", build_payload(&headers, "{}"))
        )
        .is_ok()
    );

    let grafana_verifier =
        build_verifier("grafana", json!({ "secret": SECRET, "timestamp_header": "X-At" }));
    let headers = [
        ("x-grafana-alerting-signature", &*compute_hex_hmac("1800000000:{}")),
        ("x-at", "1800000000"),
    ];
    assert!(post_request(&grafana_verifier, &build_payload(&headers, "{}")).is_ok());
}

#[test]
fn public_key_is_not_accepted_as_shared_secret() {
    let key = format!("whpk_{}", Encoding::Base64.encode(&[9; 32]));
    let verifier = build_verifier("standard-webhooks", json!({ "secret": key }));
    let signature =
        format!("v1,{}", Encoding::Base64.encode(compute_hmac(&key, "a.1800000000.{}").as_ref()));
    let headers = [
        ("webhook-id", "a"),
        ("webhook-timestamp", "1800000000"),
        ("webhook-signature", &signature),
    ];
    assert_eq!(
        expect_verification_error(&verifier, &build_payload(&headers, "{}")),
        VerificationError::SignatureMismatch
    );
    assert!(post_request(&verifier, &sign_payload(&verifier, build_payload(&[], "{}"))).is_ok());
}

#[test]
fn ed25519_signatures_are_verified_with_public_key() {
    let key_pair = Ed25519KeyPair::generate().unwrap();
    let public_key = key_pair.public_key().as_ref();
    let discord_signature = Encoding::Hex.encode(key_pair.sign(b"1800000000{}").as_ref());
    let svix_signature = format!(
        "v9,AA v1a,{}",
        Encoding::Base64.encode(key_pair.sign(b"a.1800000000.{}").as_ref())
    );
    let headers = [
        ("x-signature-timestamp", "1800000000"),
        ("x-signature-ed25519", &discord_signature),
        ("svix-id", "a"),
        ("svix-timestamp", "1800000000"),
        ("svix-signature", &svix_signature),
    ];
    for (provider_name, key) in [
        ("discord", Encoding::Hex.encode(public_key)),
        ("standard-webhooks", format!("whpk_{}", Encoding::Base64.encode(public_key))),
    ] {
        let verifier = build_verifier(provider_name, json!({ "public_key": key }));
        assert!(post_request(&verifier, &build_payload(&headers, "{}")).is_ok());
        assert_eq!(
            expect_verification_error(&verifier, &build_payload(&headers, "[]")),
            VerificationError::SignatureMismatch
        );
    }
}
