//! Invariants that every provider must satisfy.

use std::time::Duration;

use aws_lc_rs::{
    encoding::AsDer,
    signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, Ed25519KeyPair, KeyPair},
};
use hookrelay_model::{Payload, SettingsReader, Time, hmac::Encoding};
use hookrelay_providers::{DedupeRule, Provider, ReceiveError, VerificationError, Verifier};
use serde_json::json;

use crate::support::*;

/// Providers that send the secret itself, or whose signature does not cover the body.
pub const UNSIGNED_BODY_PROVIDERS: &[&str] = &[
    "alertmanager",
    "cloudflare-notifications",
    "email",
    "gitlab",
    "mailgun",
    "statuspage",
    "uptime",
    "uptime-kuma",
];

/// Each call generates a different secret.
pub fn build_verifier_with_random_secret(provider: &Provider) -> Verifier {
    let secret = match provider.name() {
        "discord" => {
            Encoding::Hex.encode(Ed25519KeyPair::generate().unwrap().public_key().as_ref())
        }
        "sendgrid" => {
            let key_pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap();
            Encoding::Base64.encode(key_pair.public_key().as_der().unwrap().as_ref())
        }
        _ => format!("secret {}", fastrand::u64(..)),
    };
    match provider.name() {
        name @ ("email" | "statuspage") => {
            build_verifier(name, json!({ "secret": secret, "scheme": "basic" }))
        }
        name => build_verifier(name, json!({ "secret": secret })),
    }
}

#[test]
fn signed_sample_is_accepted_and_forged_sample_is_rejected() {
    for provider in Provider::all() {
        let verifier = build_verifier_with_random_secret(provider);
        let signed_payload = sign_payload(&verifier, provider.build_sample(NOW));
        assert_eq!(
            expect_events(post_request(&verifier, &signed_payload)).len(),
            1,
            "{provider:?}"
        );

        let is_rejected =
            |payload| matches!(post_request(&verifier, &payload), Err(ReceiveError::Unverified(_)));
        assert!(is_rejected(provider.build_sample(NOW)), "{provider:?} unsigned");
        assert!(
            is_rejected(sign_payload(
                &build_verifier_with_random_secret(provider),
                provider.build_sample(NOW)
            )),
            "{provider:?} other secret"
        );

        // Mailgun signs only the token, which immediately precedes the signature in the body.
        let mut body = signed_payload.body.to_vec();
        let index = match provider.name() {
            "mailgun" => String::from_utf8_lossy(&body).find(r#"","signature":""#).unwrap() - 1,
            name if UNSIGNED_BODY_PROVIDERS.contains(&name) => continue,
            _ => body.len() / 2,
        };
        body[index] = if body[index] == b'0' { b'1' } else { b'0' };
        assert!(
            is_rejected(Payload { body: body.into(), ..signed_payload }),
            "{provider:?} changed body"
        );
    }
}

#[test]
fn stored_payload_has_no_credentials_and_can_be_described() {
    for provider in Provider::all() {
        let verifier = build_verifier_with_random_secret(provider);
        let sample = provider.build_sample(NOW);
        let event =
            expect_events(post_request(&verifier, &sign_payload(&verifier, sample.clone())))
                .remove(0);
        for (name, _) in event.payload.headers.iter() {
            assert!(
                sample.headers.get(name).is_some() || name.ends_with("timestamp"),
                "{provider:?} {name}"
            );
        }
        assert_eq!(event.json, provider.parse_payload(&event.payload));

        let with_body = provider.describe(&event.payload, &event.json, "shop", true);
        assert!(!with_body.parse_failed && !with_body.record_only, "{provider:?}");
        assert!(!with_body.description.body.is_empty(), "{provider:?}");
        let mut without_body = provider.describe(&event.payload, &event.json, "shop", false);
        assert_eq!(without_body.description.body, "");
        without_body.description.body.clone_from(&with_body.description.body);
        assert_eq!(without_body, with_body);
    }
}

#[test]
fn no_signature_is_forwarded() {
    for provider in Provider::all() {
        let signed_payload =
            sign_payload(&build_verifier_with_random_secret(provider), provider.build_sample(NOW));
        let sample = provider.build_sample(NOW);
        for (name, _) in
            signed_payload.headers.iter().filter(|(name, _)| sample.headers.get(name).is_none())
        {
            assert!(!provider.forwards_header(name), "{provider:?} {name}");
        }
    }
    assert!(get_provider("shopify").forwards_header("x-shopify-topic"));
    assert!(get_provider("github").forwards_header("x-github-event"));
}

#[test]
fn two_samples_are_not_duplicates() {
    for provider in Provider::all() {
        let [first_event, second_event] =
            [(); 2].map(|()| receive_event(provider.name(), &provider.build_sample(NOW)));
        match first_event.dedupe_rule {
            DedupeRule::EventId(_) | DedupeRule::Content(_) | DedupeRule::LatestContent { .. } => {
                assert_ne!(first_event.dedupe_rule, second_event.dedupe_rule, "{provider:?}")
            }
            _ => assert_ne!(first_event.payload.body, second_event.payload.body, "{provider:?}"),
        }
    }
}

#[test]
fn signing_adds_required_headers() {
    for provider in Provider::all() {
        let verifier = build_verifier_with_random_secret(provider);
        let one_hour_ago = Time(NOW.0 - 3_600_000);
        let body_only_payload =
            Payload { body: provider.build_sample(one_hour_ago).body, ..Payload::default() };
        assert_eq!(
            expect_events(post_request(&verifier, &sign_payload(&verifier, body_only_payload)))
                .len(),
            1,
            "{provider:?}"
        );
    }
}

#[test]
fn signed_timestamp_expires_after_tolerance() {
    let tolerances = [
        ("generic", 300),
        ("stripe", 300),
        ("paddle", 300),
        ("slack", 300),
        ("hubspot", 300),
        ("standard-webhooks", 300),
        ("linear", 86_400),
        ("mailgun", 86_400),
    ];
    for (provider_name, tolerance_seconds) in tolerances {
        let signed_payload = sign_payload(
            &build_verifier_with_secret(provider_name),
            get_provider(provider_name).build_sample(NOW),
        );
        let send_after_seconds = |verifier: &Verifier, seconds| {
            send_request(verifier, "POST", &signed_payload, NOW + Duration::from_secs(seconds))
        };
        assert!(
            send_after_seconds(&build_verifier_with_secret(provider_name), tolerance_seconds)
                .is_ok(),
            "{provider_name}"
        );
        let error =
            send_after_seconds(&build_verifier_with_secret(provider_name), tolerance_seconds + 1)
                .unwrap_err();
        assert_eq!(error, VerificationError::TimestampTooOld(tolerance_seconds + 1).into());
        assert!(
            send_after_seconds(
                &build_verifier(provider_name, json!({ "secret": SECRET, "tolerance": "1h" })),
                3600
            )
            .is_ok()
        );
    }
}

#[test]
fn wildcard_source_requires_authentication_for_every_provider() {
    let wildcard_verifier =
        build_verifier("generic", json!({ "secret": SECRET, "scheme": "sha256" }));
    let verifiers = wildcard_verifier.build_wildcard_verifiers();
    assert_eq!(verifiers.len(), Provider::all().count());
    for verifier in &verifiers {
        let (provider_name, sample) =
            (verifier.provider().name(), verifier.provider().build_sample(NOW));
        std::assert_matches!(
            post_request(verifier, &sample),
            Err(ReceiveError::Unverified(_)),
            "{provider_name}"
        );
        match provider_name {
            "discord" | "sendgrid" => assert!(verifier.sign(sample, URL, NOW).is_err()),
            "generic" | "alertmanager" | "email" | "statuspage" | "uptime" | "uptime-kuma" => {
                assert!(
                    post_request(verifier, &sign_payload(&wildcard_verifier, sample)).is_ok(),
                    "{provider_name}"
                );
            }
            _ => assert!(
                post_request(
                    verifier,
                    &sign_payload(&build_verifier_with_secret(provider_name), sample)
                )
                .is_ok(),
                "{provider_name}"
            ),
        }
    }
    assert!(
        build_unauthenticated_verifier("generic")
            .build_wildcard_verifiers()
            .iter()
            .all(|verifier| !verifier.has_secret())
    );
}

#[test]
fn only_hubspot_square_and_twilio_sign_the_url() {
    let url_signing_providers =
        Provider::all().filter(|provider| build_verifier_with_random_secret(provider).signs_url());
    assert_eq!(
        url_signing_providers.map(Provider::name).collect::<Vec<_>>(),
        ["hubspot", "square", "twilio"]
    );
    for provider_name in ["hubspot", "square", "twilio"] {
        let signed_for_other_url = build_verifier_with_secret(provider_name).sign(
            get_provider(provider_name).build_sample(NOW),
            "https://example.org/",
            NOW,
        );
        assert_eq!(
            expect_verification_error(
                &build_verifier_with_secret(provider_name),
                &signed_for_other_url.unwrap()
            ),
            VerificationError::SignatureMismatch
        );
    }
}

#[test]
fn probes_are_answered_and_unsupported_methods_are_rejected() {
    for provider in Provider::all() {
        let verifier = build_verifier_with_random_secret(provider);
        for method in ["GET", "HEAD"] {
            let response =
                expect_handshake(send_request(&verifier, method, &Payload::default(), NOW));
            assert_eq!(response.status(), 200, "{provider:?}");
        }
        for method in ["DELETE", "OPTIONS"] {
            let error = send_request(
                &build_unauthenticated_verifier(provider.name()),
                method,
                &Payload::default(),
                NOW,
            )
            .unwrap_err();
            assert_eq!(error, ReceiveError::MethodNotAllowed);
        }
    }
}

#[test]
fn validation_error_names_key_and_omits_secret() {
    for (provider_name, mut settings, key) in [
        ("generic", json!({ "scheme": "sha265" }), "scheme"),
        ("generic", json!({ "scheme": 5 }), "scheme"),
        ("generic", json!({ "scheme": { "header": "a", "hash": "md5" } }), "scheme.hash"),
        ("generic", json!({ "scheme": { "header": "a", "key": "hex" } }), "secret"),
        ("generic", json!({ "header": "not a name" }), "header"),
        ("generic", json!({ "scheme": "basic", "tolerance": "1m" }), "tolerance"),
        ("github", json!({ "scheme": "bearer" }), "scheme"),
        ("statuspage", json!({}), "secret"),
        ("discord", json!({}), "secret"),
        ("sendgrid", json!({}), "secret"),
        ("standard-webhooks", json!({ "public_key": "whpk_AAAA" }), "public_key"),
    ] {
        settings["secret"] = SECRET.into();
        let error = try_build_verifier(provider_name, settings).unwrap_err();
        assert_eq!(error.path.join("."), key, "{error}");
        assert!(!error.to_string().contains(SECRET));
    }
}

#[test]
fn every_provider_is_documented() {
    let page = include_str!("../../../../docs/providers.md");
    for provider in Provider::all() {
        assert!(page.contains(&format!("| `{}` |", provider.name())), "{provider:?}");
    }
}

#[test]
fn event_headers_are_declared_and_present_in_samples() {
    let mut declared_headers = Vec::new();
    for provider in Provider::all() {
        let Some(header) = provider.event_header() else { continue };
        assert!(provider.build_sample(Time(0)).headers.get(header).is_some(), "{provider:?}");
        declared_headers.push((provider.name(), header));
    }
    let expected = [
        ("bitbucket", "x-event-key"),
        ("gitea", "x-gitea-event"),
        ("github", "x-github-event"),
        ("gitlab", "x-gitlab-event"),
        ("sentry", "sentry-hook-resource"),
        ("shopify", "x-shopify-topic"),
        ("woocommerce", "x-wc-webhook-topic"),
    ];
    for entry in expected {
        assert!(declared_headers.contains(&entry), "{entry:?}");
    }
}

#[test]
fn every_consumed_key_is_declared() {
    for provider in Provider::all() {
        let groups = provider.list_settings();
        let declared_keys: Vec<_> =
            groups.iter().flat_map(|group| group.settings).map(|setting| setting.key).collect();
        for table in [json!({}), json!({ "scheme": "sha256" }), json!({ "scheme": "bearer" })] {
            let mut reader = SettingsReader::new(table).unwrap();
            provider.configure(&mut reader).unwrap();
            for key in reader.known_keys() {
                assert!(declared_keys.contains(key), "{provider:?}: {key}");
            }
        }
    }
}
