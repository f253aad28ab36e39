//! Provider-specific HTTP behaviour: handshakes, custom responses and batches.

use aws_lc_rs::hmac;
use hookrelay_engine::Clock;
use reqwest::Method;
use serde_json::json;

use super::{collect_field, expect_success};
use crate::harness::{MockReceiver, TestResponse, TestServer};

const FORM_HEADER: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

fn compute_hmac_sha256_hex(text: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, b"hush"), text.as_bytes()))
}

#[tokio::test]
async fn handshakes_get_response_and_are_not_stored() {
    let server = TestServer::start(
        "[sources]
        slack = { provider = 'slack', secret = 'hush' }
        zoom = { provider = 'zoom', secret = 'hush' }
        woo = { provider = 'woocommerce', secret = 'hush' }
        meta = { provider = 'meta', secret = 'hush', verify_token = 'correct' }
        cloud = { provider = 'cloudevents', secret = 'hush' }
        discord = { provider = 'discord', unauthenticated = true }",
    )
    .await;
    let timestamp = Clock::default().now().unix_seconds().to_string();
    let post_signed_request =
        async |path, [timestamp_header, signature_header]: [&str; 2], body: &'static str| {
            assert_eq!(server.post_webhook(path, &[], body).await.status, 401);
            let signature =
                format!("v0={}", compute_hmac_sha256_hex(&format!("v0:{timestamp}:{body}")));
            server
                .post_webhook(
                    path,
                    &[(timestamp_header, &timestamp), (signature_header, &signature)],
                    body,
                )
                .await
        };
    let headers = ["x-slack-request-timestamp", "x-slack-signature"];
    let body = r#"{"type":"url_verification","challenge":"abc"}"#;
    assert_eq!(post_signed_request("/hooks/slack", headers, body).await.body, "abc");
    let headers = ["x-zm-request-timestamp", "x-zm-signature"];
    let body = r#"{"event":"endpoint.url_validation","payload":{"plainToken":"abc"}}"#;
    assert_eq!(
        post_signed_request("/hooks/zoom", headers, body).await.json()["encryptedToken"],
        compute_hmac_sha256_hex("abc")
    );

    assert_eq!(
        server.post_webhook("/hooks/woo", &[FORM_HEADER], "webhook_id=12").await.status,
        200
    );
    assert_eq!(
        server.post_webhook("/hooks/discord", &[], r#"{"type":1}"#).await.body,
        r#"{"type":1}"#
    );
    let empty_response = server.post_webhook("/hooks/discord", &[], r#"{"type":0}"#).await;
    assert_eq!((empty_response.status, empty_response.headers.get("connection")), (204, None));
    let send_subscribe_request = |token| {
        let query = format!("hub.mode=subscribe&hub.challenge=42&hub.verify_token={token}");
        TestResponse::send(server.request(Method::GET, &format!("/hooks/meta?{query}")))
    };
    assert_eq!(send_subscribe_request("correct").await.body, "42");
    assert_eq!(send_subscribe_request("wrong").await.status, 401);
    let options_request = server.request(Method::OPTIONS, "/hooks/cloud");
    let options_response =
        TestResponse::send(options_request.header("webhook-request-origin", "example.com")).await;
    assert!(
        options_response.headers.contains_key("webhook-allowed-origin"),
        "{options_response:?}"
    );
    assert_eq!(server.get("/events").await.json(), json!([]));
}

#[tokio::test]
async fn custom_response_is_sent_and_event_is_stored() {
    let server = TestServer::start(
        "[sources]
        twilio = { provider = 'twilio', unauthenticated = true }
        slack = { provider = 'slack', unauthenticated = true }
        uptime = { provider = 'uptime', unauthenticated = true }",
    )
    .await;
    assert_eq!(
        server.post_webhook("/hooks/twilio", &[FORM_HEADER], "Body=a").await.body,
        "<Response/>"
    );
    assert_eq!(server.post_webhook("/hooks/slack", &[FORM_HEADER], "command=%2Fgo").await.body, "");
    let path_and_query =
        "/hooks/uptime?monitorFriendlyName=Shop&alertType=1&alertTypeFriendlyName=Down";
    TestResponse::send(server.request(Method::GET, path_and_query)).await.expect_status(200);
    let events = server.get("/events").await.json();
    assert_eq!(collect_field(&events, "source"), json!(["uptime", "slack", "twilio"]));
    assert_eq!(events[0]["title"], "Shop: Down");
}

#[tokio::test]
async fn mailgun_token_is_rejected_with_different_body() {
    let server =
        TestServer::start("sources.mail = { provider = 'mailgun', secret = 'hush' }").await;
    let timestamp = Clock::default().now().unix_seconds().to_string();
    let signature = json!({ "timestamp": timestamp, "token": "abc", "signature": compute_hmac_sha256_hex(&format!("{timestamp}abc")) });
    let post_event = |provider_event_id| {
        let body = json!({ "signature": signature, "event-data": { "id": provider_event_id, "event": "opened" } });
        server.post_webhook("/hooks/mail", &[], body.to_string())
    };
    assert_eq!(post_event("one").await.expect_status(200)["duplicate"], false);
    assert_eq!(post_event("one").await.expect_status(200)["duplicate"], true);
    assert_eq!(post_event("two").await.status, 401);
}

#[tokio::test]
async fn batch_items_are_deduplicated_individually() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&format!(
        "sources.cloud = {{ provider = 'cloudevents', unauthenticated = true, sinks = ['out'] }}
        sinks.out = {{ type = 'webhook', url = '{}', signature = 'none' }}",
        receiver.url("/")
    ))
    .await;
    let build_event = |provider_event_id| {
        format!(r#"{{"specversion":"1.0", "id":"{provider_event_id}","source":"s","type":"t"}}"#)
    };
    let post_batch = |items: [String; 2]| {
        let headers = &[("content-type", "application/cloudevents-batch+json")];
        server.post_webhook("/hooks/cloud", headers, format!("[{}]", items.join(" , ")))
    };
    assert_eq!(post_batch([build_event(1), build_event(2)]).await.expect_status(200)["queued"], 2);
    assert_eq!(post_batch([build_event(2), build_event(3)]).await.expect_status(200)["queued"], 1);
    assert_eq!(post_batch([build_event(4), "{}".into()]).await.status, 400);
    server.wait_for_stats(json!({ "delivered": 3, "pending": 0 })).await;
    let mut bodies: Vec<_> = receiver.requests().into_iter().map(|request| request.body).collect();
    bodies.sort();
    assert_eq!(bodies, [build_event(1), build_event(2), build_event(3)]);
}

#[tokio::test]
async fn wildcard_source_accepts_any_name_and_selects_provider_by_name() {
    let server = TestServer::start("sources.'*' = { secret = 'hush', scheme = 'bearer' }").await;
    let post_webhook = |path| {
        server.post_webhook(path, &[("authorization", "Bearer hush"), ("x-event-id", "1")], "{}")
    };
    for (path, is_duplicate) in [("/hooks/a", false), ("/hooks/b", false), ("/hooks/a", true)] {
        assert_eq!(post_webhook(path).await.expect_status(200)["duplicate"], is_duplicate);
    }
    assert_eq!(post_webhook("/hooks/github").await.status, 401);
    expect_success(server.installation.run_command(&["send", "github"]).await);
    let events = server.get("/events").await.json();
    assert_eq!(collect_field(&events, "source"), json!(["github", "b", "a"]));
    assert_eq!(collect_field(&events, "provider"), json!(["github", "generic", "generic"]));
}
