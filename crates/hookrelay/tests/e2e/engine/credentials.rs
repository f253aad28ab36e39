//! Signatures, authentication and formats of outgoing webhook requests.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use super::support::*;
use crate::harness::{MockReceiver, MockResponse, ReceivedRequest, TestServer, get_tool_path};

/// Returns the request that a webhook sink with `settings` sends for one event.
async fn capture_delivery(settings: &str) -> ReceivedRequest {
    let receiver = MockReceiver::start().await;
    let url = receiver.url("/");
    let sink_config = format!("[sinks.out]\ntype = 'webhook'\nurl = '{url}'\n{settings}");
    let server =
        TestServer::start(&(build_unauthenticated_source_config(&["out"]) + &sink_config)).await;
    post_webhook_event(&server, r#"{"type":"order.paid", "title":"Café"}"#).await;
    receiver.wait_for_requests(1).await.remove(0)
}

#[tokio::test]
async fn standardwebhooks_package_verifies_delivery_with_either_rotated_secret() {
    const VERIFY_SCRIPT: &str = "
import json, sys
from standardwebhooks import Webhook, WebhookVerificationError
for secret in sys.argv[3:]:
    try:
        print(Webhook(secret).verify(sys.argv[1], json.loads(sys.argv[2]))['type'])
    except WebhookVerificationError:
        print('rejected')
";
    let secrets = [1, 2, 3].map(|byte| format!("whsec_{}", BASE64_STANDARD.encode([byte; 32])));
    let request = capture_delivery(&format!("secret = {:?}", &secrets[..2])).await;
    let header_names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
    let headers =
        serde_json::Value::from_iter(header_names.map(|name| (name, request.header(name))));

    let mut python = tokio::process::Command::new(get_tool_path("venv/bin/python"));
    python.args([
        "-c",
        VERIFY_SCRIPT,
        str::from_utf8(&request.body).unwrap(),
        &headers.to_string(),
    ]);
    let output = python.args(secrets).output().await.unwrap();
    assert_eq!(output.stdout, b"order.paid\norder.paid\nrejected\n", "{output:?}");
}

#[tokio::test]
async fn hex_timestamped_and_sha256_signatures_cover_the_sent_body() {
    let capture_signed_delivery = async |name| {
        let request =
            capture_delivery(&format!("secret = ['new-key', 'old-key']\nsignature = '{name}'"))
                .await;
        (String::from_utf8(request.body.to_vec()).unwrap(), request)
    };
    let (body, hex_request) = capture_signed_delivery("hex").await;
    let message = format!("{}.{body}", hex_request.header("webhook-timestamp"));
    assert_eq!(
        hex_request.header("webhook-signature"),
        format!("v1,{}", compute_hmac_sha256_hex("new-key", message))
    );

    let (body, timestamped_request) = capture_signed_delivery("timestamped").await;
    let timestamp = timestamped_request.header("x-signature").split(['=', ',']).nth(1).unwrap();
    assert!(timestamp.parse::<u64>().unwrap().abs_diff(get_unix_seconds()) < 300);
    let [new_signature, old_signature] = ["new-key", "old-key"]
        .map(|key| compute_hmac_sha256_hex(key, format!("{timestamp}.{body}")));
    assert_eq!(
        timestamped_request.header("x-signature"),
        format!("t={timestamp},v1={new_signature},v1={old_signature}")
    );

    let (body, sha256_request) = capture_signed_delivery("sha256").await;
    assert_eq!(
        sha256_request.header("x-hookrelay-signature-256"),
        format!("sha256={}", compute_hmac_sha256_hex("new-key", body))
    );
}

#[tokio::test]
async fn cloudevents_format_wraps_the_description() {
    let request = capture_delivery("secret = 'a-key'\nformat = 'cloudevents'").await;
    assert!(request.header("content-type").starts_with("application/cloudevents+json"));
    let signature = format!("sha256={}", compute_hmac_sha256_hex("a-key", &request.body));
    assert_eq!(request.header("x-hookrelay-signature-256"), signature);
    let event = request.json();
    assert_eq!(
        [&event["specversion"], &event["id"], &event["type"], &event["data"]["title"]],
        ["1.0", request.header("webhook-id"), "order.paid", "Café"]
    );
}

#[tokio::test]
async fn sends_configured_method_headers_and_authorization() {
    let receiver = MockReceiver::start().await;
    let config = [
        build_unauthenticated_source_config(&["a", "b", "c"]),
        build_sink_config(
            "a",
            &receiver.url("/a"),
            "method = 'PUT'\nheaders = { X-Tenant = 'acme' }",
        ),
        "auth = { bearer = 'a-token' }\n".into(),
        build_sink_config(
            "b",
            &receiver.url("/b"),
            "auth = { username = 'me', password = 'p@ss' }",
        ),
        build_sink_config("c", &format!("http://me:p%40ss@{}/c", receiver.address), ""),
    ];
    let server = TestServer::start(&config.concat()).await;
    post_webhook_event(&server, "{}").await;

    let mut requests = receiver.wait_for_requests(3).await;
    requests.sort_by_key(|request| request.path.clone());
    let basic_header = format!("Basic {}", BASE64_STANDARD.encode("me:p@ss"));
    let authorization_headers =
        Vec::from_iter(requests.iter().map(|request| request.header("authorization")));
    assert_eq!(authorization_headers, ["Bearer a-token", &basic_header, &basic_header]);
    assert_eq!((requests[0].method.as_str(), requests[0].header("x-tenant")), ("PUT", "acme"));
    assert_eq!(requests[2].header("host"), receiver.address.to_string());
}

#[tokio::test]
async fn oauth2_token_is_cached_and_renewed_when_revoked_or_expired() {
    let token_server = MockReceiver::start().await;
    let issued_count = Arc::new(AtomicU32::new(0));
    let counter = issued_count.clone();
    token_server.respond_with(move |_| {
        let number = counter.fetch_add(1, SeqCst) + 1;
        let expires_in = if number == 2 { 0 } else { 3600 };
        let token = json!({ "access_token": format!("token-{number}"), "expires_in": expires_in });
        MockResponse { body: token.to_string().into(), ..200.into() }
    });
    let url = token_server.url("/token");
    let auth_settings =
        format!("token_url = '{url}', client_id = 'me', client_secret = 'pass', scope = 'a b'");
    let (server, receiver) =
        start_server_and_receiver(&format!("auth = {{ {auth_settings} }}")).await;
    for number in 0..5 {
        post_webhook_event(&server, number).await;
    }
    server.wait_for_stats(json!({ "delivered": 5 })).await;
    let token_requests = token_server.requests();
    assert_eq!(collect_bodies(&token_requests), ["grant_type=client_credentials&scope=a+b"]);
    assert_eq!(
        token_requests[0].header("authorization"),
        format!("Basic {}", BASE64_STANDARD.encode("me:pass"))
    );

    receiver.respond_with(|request| {
        if request.header("authorization") == "Bearer token-1" { 401 } else { 200 }
    });
    for _ in 0..2 {
        let event_id = post_webhook_event(&server, "{}").await;
        assert_eq!(wait_for_delivery(&server, &event_id, "out", "delivered").await["attempts"], 1);
    }
    let requests = receiver.requests();
    let tokens =
        Vec::from_iter(requests[5..].iter().map(|request| request.header("authorization")));
    assert_eq!(tokens, ["Bearer token-1", "Bearer token-2", "Bearer token-3"]);
}
