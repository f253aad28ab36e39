//! How each kind of response, or a missing response, affects a delivery.

use std::time::Duration;

use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpListener};

use super::support::*;
use crate::harness::{MockReceiver, MockResponse, TIMEOUT, TestServer};

/// Starts a server that writes `response_prefix`, then `filler` every `interval` until the client
/// disconnects. Returns its URL.
async fn start_raw_server(
    response_prefix: &'static str,
    filler: &'static [u8],
    interval: Duration,
) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut stream, _) = listener.accept().await.unwrap();
        read_http_head(&mut stream).await;
        stream.write_all(response_prefix.as_bytes()).await.unwrap();
        while stream.write_all(filler).await.is_ok() {
            tokio::time::sleep(interval).await;
        }
    });
    url
}

#[tokio::test]
async fn status_code_determines_delivery_retry_or_dead_letter() {
    let (server, receiver) = start_server_and_receiver(
        "success = [409]\nbreaker = false\nretry = { first = '10ms', attempts = 2, final_statuses = [410] }",
    )
    .await;
    let location = receiver.url("/moved");
    receiver.respond_with(move |request| {
        let status = request.json().as_u64().unwrap() as u16;
        MockResponse { headers: vec![("location", location.clone())], ..status.into() }
    });
    let cases = [
        (&[200, 202, 204, 409][..], "delivered", json!(null), 1),
        (&[400, 410, 422], "dead", json!("rejected"), 1),
        (
            &[301, 307, 401, 403, 404, 408, 425, 500, 502, 503],
            "dead",
            json!("retries-exhausted"),
            2,
        ),
    ];
    for (statuses, expected_status, expected_reason, expected_attempt_count) in cases {
        for status in statuses {
            let settled_delivery = wait_for_delivery(
                &server,
                &post_webhook_event(&server, status).await,
                "out",
                expected_status,
            )
            .await;
            assert_eq!(
                (&settled_delivery["reason"], &settled_delivery["attempts"]),
                (&expected_reason, &json!(expected_attempt_count))
            );
            assert_eq!(settled_delivery["recentAttempts"][0]["statusCode"], *status);
        }
    }
    assert!(
        receiver.requests().iter().all(|request| request.path == "/"),
        "no redirect is followed"
    );
}

#[tokio::test]
async fn attempt_without_response_reports_its_error_kind() {
    let (hanging_receiver, closing_receiver) =
        (MockReceiver::start().await, MockReceiver::start().await);
    hanging_receiver.respond_with(|_| MockResponse { delay: TIMEOUT, ..200.into() });
    closing_receiver.respond_with(|_| 0);
    // Bound but not listening, so that nothing else can take the port.
    let closed_socket = tokio::net::TcpSocket::new_v4().unwrap();
    closed_socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let oauth_setting = format!(
        "auth = {{ token_url = '{}', client_id = 'a', client_secret = 'b' }}",
        closing_receiver.url("/")
    );
    let failures = [
        // The label is too long for a DNS query, so none is sent.
        ("dns", format!("http://{}.invalid/", "a".repeat(70)), ""),
        ("connect", format!("http://{}/", closed_socket.local_addr().unwrap()), ""),
        ("timeout", hanging_receiver.url("/"), "timeout = '300ms'"),
        ("network", closing_receiver.url("/"), ""),
        ("tls", format!("https://{}/", closing_receiver.address), ""),
        ("auth", hanging_receiver.url("/"), &oauth_setting),
    ];
    let error_kinds = failures.each_ref().map(|(error_kind, ..)| *error_kind);
    let sink_configs = failures.map(|(error_kind, url, settings)| {
        build_sink_config(error_kind, &url, &format!("retry.attempts = 1\n{settings}"))
    });
    let server = TestServer::start(
        &(build_unauthenticated_source_config(&error_kinds) + &sink_configs.concat()),
    )
    .await;

    let event_id = post_webhook_event(&server, "{}").await;
    for error_kind in error_kinds {
        let dead_delivery = wait_for_delivery(&server, &event_id, error_kind, "dead").await;
        let attempt = &dead_delivery["recentAttempts"][0];
        assert_eq!(
            (&attempt["errorKind"], &attempt["statusCode"]),
            (&json!(error_kind), &json!(null))
        );
        assert_eq!(expect_string(&attempt["error"]), expect_string(&dead_delivery["lastError"]));
        assert!(error_kind != "timeout" || attempt["durationMs"].as_f64().unwrap() >= 300.0);
    }
}

#[tokio::test]
async fn status_200_succeeds_despite_malformed_or_endless_body() {
    let (open_ended_prefix, interval) = ("HTTP/1.1 200 OK\r\n\r\nstart", Duration::from_millis(50));
    let huge_prefix = "HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\nstart";
    let malformed_prefix = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nstart\r\n";
    let servers = [
        ("huge", start_raw_server(huge_prefix, &[b'a'; 65536], Duration::ZERO).await),
        ("endless", start_raw_server(open_ended_prefix, b".", interval).await),
        ("binary", start_raw_server(open_ended_prefix, b"\xff\x00\xc3", interval).await),
        ("broken", start_raw_server(malformed_prefix, b"no chunk", interval).await),
    ];
    let sink_names = servers.each_ref().map(|(name, _)| *name);
    let sink_configs = servers.map(|(name, url)| build_sink_config(name, &url, ""));
    let server = TestServer::start(
        &(build_unauthenticated_source_config(&sink_names) + &sink_configs.concat()),
    )
    .await;

    let event_id = post_webhook_event(&server, "{}").await;
    for name in sink_names {
        let delivery = wait_for_delivery(&server, &event_id, name, "delivered").await;
        let response_text = expect_string(&delivery["recentAttempts"][0]["reply"]);
        assert!(
            response_text.starts_with("start") && response_text.len() <= 1100,
            "{name}: {response_text}"
        );
    }
}
