//! JWTs in the format of Cloudflare Access, signed with a key that a local mock server publishes.

use aws_lc_rs::{
    rand::SystemRandom,
    rsa::{KeyPair, KeySize},
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _, RSA_PKCS1_SHA256},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use serde_json::{Value, json};

use super::{DashboardClient, get_body_text};
use crate::{
    harness::{Installation, MockReceiver, MockResponse, TestResponse, TestServer, wait_until},
    providers::{assert_contains_all, expect_failure},
};

const ISSUER: &str = "https://team.cloudflareaccess.com";
const FAR_FUTURE_UNIX_SECONDS: u64 = 9_000_000_000;

fn sign_jwt(key: &KeyPair, header: Value, claims: &Value) -> String {
    let signing_input = [&header, claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let mut signature = vec![0; key.public_modulus_len()];
    key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signing_input.as_bytes(), &mut signature)
        .unwrap();
    format!("{signing_input}.{}", BASE64.encode(signature))
}

fn publish_jwks(jwks_server: &MockReceiver, key: &KeyPair, key_id: &str) {
    let (n, e) = (key.public_key().modulus(), key.public_key().exponent());
    let [n, e] = [n.big_endian_without_leading_zero(), e.big_endian_without_leading_zero()]
        .map(|bytes| BASE64.encode(bytes));
    let key = json!({ "kid": key_id, "kty": "RSA", "alg": "RS256", "use": "sig", "n": n, "e": e });
    let jwks = json!({ "keys": [key], "public_cert": { "kid": key_id, "cert": "" } }).to_string();
    jwks_server.respond_with(move |_| MockResponse { body: jwks.clone().into(), ..200.into() });
}

#[tokio::test]
async fn accepts_proxy_jwt_only_with_valid_signature_and_claims() {
    let [key, other_key] = [(); 2].map(|()| KeyPair::generate(KeySize::Rsa2048).unwrap());
    let jwks_server = MockReceiver::start().await;
    publish_jwks(&jwks_server, &key, "one");
    let server = TestServer::start(&format!(
        "[proxy_login]\nissuer = '{ISSUER}/'\naudience = 'tag'\njwks_url = '{}'\n\
         admins = ['Admin@example.com']",
        jwks_server.url("/certs")
    ))
    .await;
    let client = DashboardClient::new(&server.address);
    let get_with_jwt = async |path, jwt: &str| {
        TestResponse::send(client.build_request("GET", path).header("cf-access-jwt-assertion", jwt))
            .await
    };
    let build_header = |key_id: &str| json!({ "alg": "RS256", "kid": key_id });
    let build_claims = |name: &str, value: Value| {
        let mut claims = json!({ "iss": ISSUER, "aud": ["more", "tag"], "exp": FAR_FUTURE_UNIX_SECONDS, "email": "ann@example.com" });
        claims[name] = value;
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        claims
    };
    let sign_with_claim =
        |name, value| sign_jwt(&key, build_header("one"), &build_claims(name, value));
    let valid_claims = build_claims("sub", json!("1"));

    assert!(
        get_body_text(&get_with_jwt("events", &sign_with_claim("sub", json!("1"))).await)
            .contains("ann@example.com")
    );
    assert_eq!(get_with_jwt("tokens", &sign_with_claim("sub", json!("1"))).await.status, 403);
    assert_eq!(
        get_with_jwt("tokens", &sign_with_claim("email", json!("admin@example.com"))).await.status,
        200
    );
    let service_claims = json!({ "iss": ISSUER, "aud": ["tag"], "exp": FAR_FUTURE_UNIX_SECONDS, "sub": "", "common_name": "ci.access" });
    assert!(
        get_body_text(
            &get_with_jwt("events", &sign_jwt(&key, build_header("one"), &service_claims)).await
        )
        .contains("ci.access")
    );

    let invalid_jwts = [
        sign_with_claim("iss", json!("https://other.cloudflareaccess.com")),
        sign_with_claim("aud", json!(["other"])),
        sign_with_claim("aud", Value::Null),
        sign_with_claim("exp", json!(1)),
        sign_with_claim("exp", Value::Null),
        sign_with_claim("nbf", json!(FAR_FUTURE_UNIX_SECONDS)),
        sign_jwt(&other_key, build_header("one"), &valid_claims),
        sign_jwt(&key, json!({ "alg": "HS256", "kid": "one" }), &valid_claims),
        sign_jwt(&key, json!({ "alg": "none", "kid": "one" }), &valid_claims),
        "not-a-jwt".into(),
    ];
    for (index, jwt) in invalid_jwts.iter().enumerate() {
        assert_eq!(get_with_jwt("events", jwt).await.status, 401, "case {index}");
    }
    assert_eq!(jwks_server.requests().len(), 1);

    publish_jwks(&jwks_server, &other_key, "two");
    let rotated_jwt = sign_jwt(&other_key, build_header("two"), &valid_claims);
    wait_until("the rotated key to be accepted", async || {
        (get_with_jwt("events", &rotated_jwt).await.status == 200).then_some(())
    })
    .await;
    assert_eq!(jwks_server.requests().len(), 2);
}

#[tokio::test]
async fn verifies_es256_jwt_against_published_key() {
    let [key, other_key] =
        [(); 2].map(|()| EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap());
    let (x, y) = key.public_key().as_ref()[1..].split_at(32);
    let [x, y] = [x, y].map(|bytes| BASE64.encode(bytes));
    let jwks = json!({ "keys": [{ "kid": "one", "kty": "EC", "crv": "P-256", "x": x, "y": y }] });
    let jwks_server = MockReceiver::start().await;
    jwks_server.respond_with(move |_| MockResponse { body: jwks.to_string().into(), ..200.into() });
    let server = TestServer::start(&format!(
        "[proxy_login]\nissuer = 'https://proxy.example'\naudience = 'tag'\njwks_url = '{}'\n\
         header = 'x-jwt'",
        jwks_server.url("/keys")
    ))
    .await;

    let cases = [
        (&key, "ES256", "tag", 200),
        (&other_key, "ES256", "tag", 401),
        (&key, "ES256", "other", 401),
        (&key, "RS256", "tag", 401),
    ];
    for (key, algorithm, audience, expected_status) in cases {
        let claims = json!({ "iss": "https://proxy.example", "aud": audience, "exp": FAR_FUTURE_UNIX_SECONDS, "sub": "ann" });
        let parts = [json!({ "alg": algorithm, "kid": "one" }), claims];
        let signing_input = parts.map(|part| BASE64.encode(part.to_string())).join(".");
        let signature = key.sign(&SystemRandom::new(), signing_input.as_bytes()).unwrap();
        let jwt = format!("{signing_input}.{}", BASE64.encode(signature));
        let request = DashboardClient::new(&server.address)
            .build_request("GET", "events")
            .header("x-jwt", jwt);
        assert_eq!(
            TestResponse::send(request).await.status,
            expected_status,
            "{algorithm} for {audience}"
        );
    }
}

#[tokio::test]
async fn rejects_unsafe_or_incomplete_proxy_login_config() {
    let cases = [
        ("issuer = 'a', audience = 'b', header = 'c'", ["proxy_login", "`jwks_url`"]),
        (
            "issuer = 'a', audience = 'b', jwks_url = 'http://example.com'",
            ["proxy_login.jwks_url:", "https://"],
        ),
        (
            "issuer = 'https://t.cloudflareaccess.com', audience = ' '",
            ["proxy_login.audience:", "empty"],
        ),
        (
            "issuer = 'https://t.cloudflareaccess.com', audience = 'b', grants = ['reed']",
            ["proxy_login.grants:", "`read`"],
        ),
    ];
    for (settings, expected_substrings) in cases {
        let installation =
            Installation::new_sqlite().with_config(&format!("proxy_login = {{ {settings} }}"));
        assert_contains_all(
            &expect_failure(installation.run_command(&["check"]).await),
            &expected_substrings,
        );
    }
}
