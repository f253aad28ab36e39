//! Standard Webhooks secrets in the formats that senders display.

use aws_lc_rs::hmac;
use hookrelay_model::{Payload, hmac::Encoding};
use hookrelay_providers::VerificationError;
use serde_json::json;

use crate::support::*;

const KEY: &[u8] = b"thirty-two bytes of key material";
const OTHER_KEY: &[u8] = b"another key for a secret rollout";

/// Builds a request with one signature for each of `keys`, joined as Supabase joins them.
fn build_signed_request(keys: &[&[u8]]) -> Payload {
    let timestamp = NOW.unix_seconds().to_string();
    let sign_with_key = |key: &&[u8]| {
        let key = hmac::Key::new(hmac::HMAC_SHA256, key);
        let tag = hmac::sign(&key, format!("msg_1.{timestamp}.{{}}").as_bytes());
        format!("v1,{}", Encoding::Base64.encode(tag.as_ref()))
    };
    let signatures = keys.iter().map(sign_with_key).collect::<Vec<_>>().join(", ");
    let headers = [
        ("webhook-id", "msg_1"),
        ("webhook-timestamp", &timestamp),
        ("webhook-signature", &signatures),
    ];
    build_payload(&headers, "{}")
}

#[test]
fn each_secret_format_verifies_only_its_key() {
    let [base64, other_base64] = [KEY, OTHER_KEY].map(|key| Encoding::Base64.encode(key));
    let standard_secret = format!("whsec_{base64}");
    for (secret, signing_keys) in [
        (standard_secret.clone(), vec![KEY]),
        (base64.clone(), vec![KEY]),
        (format!("v1,{standard_secret}"), vec![KEY]),
        (format!("v1,{standard_secret}"), vec![KEY, OTHER_KEY]),
        (format!("v1,whsec_{other_base64}|v1,{standard_secret}"), vec![KEY]),
        (standard_secret.clone(), vec![standard_secret.as_bytes()]),
        ("polar_whs_Ab3".into(), vec![b"polar_whs_Ab3"]),
    ] {
        let verifier = build_verifier("standard-webhooks", json!({ "secret": secret }));
        let result = post_request(&verifier, &build_signed_request(&signing_keys));
        assert!(result.is_ok(), "{secret}: {result:?}");
        assert_eq!(
            expect_verification_error(&verifier, &build_signed_request(&[b"wrong key"])),
            VerificationError::SignatureMismatch
        );
    }
}
