//! Sends mutated requests to a running server. This also passes unusual text through each store's
//! wire format.

use hookrelay_fuzz::InputGenerator;
use reqwest::Method;
use serde_json::json;

use crate::{
    engine::support::{build_unauthenticated_source_config, expect_string, post_webhook_event},
    harness::{ADMIN_TOKEN, TestResponse, TestServer},
};

async fn start_server() -> TestServer {
    TestServer::start(
        &(build_unauthenticated_source_config(&["out"]) + "[sinks.out]\ntype = 'log'"),
    )
    .await
}

async fn send_admin_request(
    server: &TestServer,
    method: Method,
    path: &str,
    body: Vec<u8>,
) -> TestResponse {
    TestResponse::send(server.request(method, path).bearer_auth(ADMIN_TOKEN).body(body)).await
}

#[tokio::test]
async fn fuzz_cursors_and_filters_cause_no_server_error() {
    let server = start_server().await;
    let event_id = post_webhook_event(&server, r#"{"type":"order.paid","title":"Café"}"#).await;
    let samples = [
        "/events?q=caf%C3%A9&type=order.*&severity=info&limit=1&cursor=7e0123456789abcd".into(),
        "/events?payload=order&source=in&since=2020-01-02T15:04:05Z&until=2999-01-01T00:00:00Z"
            .into(),
        "/deliveries?status=dead&sink=out&tag=a&cause=rejected&attention=true&cursor=ff".into(),
        "/receipts?limit=5&cursor=1".into(),
        "/rejected?source=in&cursor=1".into(),
        format!("/events?q={event_id}"),
        format!("/events/{event_id}/raw"),
        format!("/deliveries/{}", event_id.replace("evt", "dlv")),
    ];
    let mut inputs = InputGenerator::new(600, &samples);
    while let Some(input) = inputs.next_input() {
        // The leading slash ensures that the input changes only the path, never the host.
        let path = format!("/{}", String::from_utf8_lossy(&input).trim_start_matches('/'));
        let response = send_admin_request(
            &server,
            Method::GET,
            &path[..path.floor_char_boundary(4000)],
            vec![],
        )
        .await;
        assert!(response.status < 500, "{response:?}");
        if response.status == 200 {
            inputs.record_accepted();
        }
    }
}

#[tokio::test]
async fn fuzz_any_event_is_stored_and_read_back() {
    let server = start_server().await;
    let sample = r#"{"type":"order.paid","title":"Café \"A\"","id":"1"}"#;
    let (mut inputs, mut sent_count) = (InputGenerator::new(150, &[sample]), 0);
    while let Some(body) = inputs.next_input() {
        let event_id = expect_string(
            &server.post_webhook("/hooks/in", &[], body.clone()).await.expect_status(200)["eventId"],
        );
        assert_eq!(server.get(&format!("/events/{event_id}/raw")).await.body, body);
        server.get(&format!("/events/{event_id}")).await.expect_status(200);
        if serde_json::from_slice::<serde_json::Value>(&body).is_ok() {
            inputs.record_accepted();
        }
        sent_count += 1;
    }
    server.wait_for_stats(json!({ "delivered": sent_count })).await;
}

#[tokio::test]
async fn fuzz_change_previews_cause_no_server_error() {
    let server = start_server().await;
    let requests = [
        ("/sources", r#"{"name":"shop","settings":{"sinks":["out"],"dedupe":"payload.id"}}"#),
        ("/manifest", r#"{"sinks":{"a":{"type":"log","rate":"2/s","renamed_from":"b"}}}"#),
        ("/tokens", r#"{"name":"ci","grants":["read","send"],"sources":["in"]}"#),
        ("/deliveries/replay", r#"{"sink":"out","tag":"a","since":"2027-01-02T15:04:05Z"}"#),
    ];
    for (path, sample) in requests {
        let mut inputs = InputGenerator::new(200, &[sample]);
        while let Some(body) = inputs.next_input() {
            let response =
                send_admin_request(&server, Method::POST, &format!("{path}?preview=true"), body)
                    .await;
            assert!(response.status < 500, "{response:?}");
            if response.status == 200 {
                inputs.record_accepted();
            }
        }
    }
}
