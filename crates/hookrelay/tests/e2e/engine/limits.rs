//! Large bodies, slow clients and store failures.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use serde_json::json;
use tokio::{io::AsyncWriteExt, net::TcpStream};

use super::support::*;
use crate::harness::{Installation, MockReceiver, TestServer, wait_until};

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

async fn send_partial_request(server: &TestServer, request_prefix: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).await.unwrap();
    stream.write_all(request_prefix.as_bytes()).await.unwrap();
    stream
}

async fn start_server_with_max_body(max_body: &str) -> (TestServer, MockReceiver) {
    let receiver = MockReceiver::start().await;
    let source_config =
        format!("{}max_body = '{max_body}'\n", build_unauthenticated_source_config(&["out"]));
    (
        TestServer::start(&(source_config + &build_sink_config("out", &receiver.url("/"), "")))
            .await,
        receiver,
    )
}

#[tokio::test]
async fn max_body_is_exact_and_applies_after_decompression() {
    let (server, receiver) = start_server_with_max_body("2MiB").await;
    let (max_size_body, oversized_body) = (vec![b'a'; 2 << 20], vec![b'a'; (2 << 20) + 1]);
    let gzip_headers = [("content-encoding", "gzip")];
    server.post_webhook("/hooks/in", &[], max_size_body.clone()).await.expect_status(200);
    server
        .post_webhook("/hooks/in", &gzip_headers, compress_gzip(&max_size_body))
        .await
        .expect_status(200);
    server
        .post_webhook("/hooks/in", &gzip_headers, compress_gzip(&oversized_body))
        .await
        .expect_error(413, "too_large");
    server.post_webhook("/hooks/in", &[], oversized_body).await.expect_error(413, "too_large");

    server.wait_for_stats(json!({ "delivered": 2, "pending": 0 })).await;
    for request in receiver.requests() {
        assert!(request.body == max_size_body && !request.headers.contains_key("content-encoding"));
    }
}

#[tokio::test]
async fn rejects_gzip_bomb_and_forwards_body_mislabelled_as_gzip() {
    let (server, receiver) = start_server_with_max_body("25MiB").await;
    let gzip_headers = [("content-encoding", "gzip")];
    let gzip_bomb = compress_gzip(&vec![0; 1 << 20]).repeat(1024);
    server.post_webhook("/hooks/in", &gzip_headers, gzip_bomb).await.expect_error(413, "too_large");

    server.post_webhook("/hooks/in", &gzip_headers, "plain").await.expect_status(200);
    assert_eq!(collect_bodies(&receiver.wait_for_requests(1).await), ["plain"]);
}

#[tokio::test]
async fn responds_413_before_the_body_is_sent() {
    let (server, _receiver) = start_server_with_max_body("1KiB").await;
    let request_suffixes = [
        "Content-Length: 99999999999\r\n\r\n".to_owned(),
        "Content-Length: 2000\r\nExpect: 100-continue\r\n\r\n".to_owned(),
        format!("Transfer-Encoding: chunked\r\n\r\n800\r\n{}\r\n", "a".repeat(2048)),
    ];
    for request_suffix in request_suffixes {
        let mut stream = send_partial_request(
            &server,
            &format!("POST /hooks/in HTTP/1.1\r\nHost: a\r\n{request_suffix}"),
        )
        .await;
        let head = read_http_head(&mut stream).await;
        assert!(head.starts_with("HTTP/1.1 413"), "{head}");
    }
}

#[tokio::test]
async fn rejection_does_not_break_the_next_keep_alive_request() {
    let disabled_source = "[sources.off]\nunauthenticated = true\nenabled = false";
    let server =
        TestServer::start(&(build_unauthenticated_source_config(&[]) + disabled_source)).await;
    for (path, status) in [("/hooks/unknown", 404), ("/hooks/off", 204), ("/ingest", 401)] {
        let rejection_response = server.post_webhook(path, &[], "a".repeat(200_000)).await;
        assert_eq!(rejection_response.status, status);
        assert_eq!(rejection_response.headers["connection"], "close");
        let next_response = server.post_webhook("/hooks/in", &[], "{}").await;
        assert!(next_response.status == 200 && !next_response.headers.contains_key("connection"));
    }
}

#[tokio::test]
async fn slow_and_idle_clients_are_disconnected_without_blocking_others() {
    let (server, receiver) = start_server_and_receiver("").await;
    let head = "POST /hooks/in HTTP/1.1\r\nHost: a\r\nContent-Length: 20000000\r\n";
    let idle_streams =
        [send_partial_request(&server, "").await, send_partial_request(&server, head).await];
    let mut stalled_streams = Vec::new();
    for _ in 0..50 {
        stalled_streams.push(send_partial_request(&server, &format!("{head}\r\npartial")).await);
    }
    drop(send_partial_request(&server, &format!("{head}\r\ntruncated")).await);
    post_webhook_event(&server, "a".repeat(2 << 20)).await;

    for mut stream in idle_streams {
        assert_eq!(read_http_head(&mut stream).await, "");
    }
    for mut stream in stalled_streams {
        assert!(read_http_head(&mut stream).await.starts_with("HTTP/1.1 408"));
    }
    assert_eq!(receiver.wait_for_requests(1).await.len(), 1);
}

#[tokio::test]
async fn unwritable_store_returns_503_and_recovers() {
    let receiver = MockReceiver::start().await;
    let config = build_single_route_config(&receiver.url("/"), "");
    let server = Installation::new_sqlite().with_config(&config).start_server().await;
    let locking_connection =
        rusqlite::Connection::open(server.installation.path("hookrelay-data/hookrelay.db"))
            .unwrap();
    locking_connection.execute_batch("BEGIN IMMEDIATE").unwrap();

    let rejection_response = server.post_webhook("/hooks/in", &[], "refused").await;
    rejection_response.expect_error(503, "store_unavailable");
    assert!(rejection_response.headers.contains_key("retry-after"));
    server.get("/ready").await.expect_status(503);
    server.get("/health").await.expect_status(200);

    drop(locking_connection);
    wait_until("readiness", async || (server.get("/ready").await.status == 200).then_some(()))
        .await;
    post_webhook_event(&server, "accepted").await;
    server.wait_for_stats(json!({ "delivered": 1, "pending": 0 })).await;
    assert_eq!(collect_bodies(&receiver.requests()), ["accepted"]);
}
