//! Tests that bodies stored in chunks behave like small ones.

use bytes::Bytes;
use rustix::process::Signal;
use serde_json::json;

use super::workloads::{Fixture, compress_gzip, generate_random_bytes};
use crate::{
    engine::support::{SECRET, compute_hmac_sha256_hex, expect_string},
    harness::{MockReceiver, TestServer},
};

#[tokio::test]
async fn chunked_body_survives_crash_and_is_deduplicated() {
    let mut fixture = Fixture::start().await;
    fixture.server.post("/sinks/a/pause", json!({})).await.expect_status(200);
    let body = generate_random_bytes(3_000_001);
    let first_response = fixture
        .post_github_event("hub", "1", &compute_hmac_sha256_hex(SECRET, &body), &body)
        .await
        .expect_status(200);
    fixture.server = fixture.server.restart(Signal::KILL).await;
    let duplicate_response = fixture
        .post_github_event("hub", "1", &compute_hmac_sha256_hex(SECRET, &body), &body)
        .await
        .expect_status(200);
    assert_eq!(
        (&duplicate_response["duplicate"], &duplicate_response["eventId"]),
        (&json!(true), &first_response["eventId"])
    );

    fixture.server.post("/sinks/a/resume", json!({})).await.expect_status(200);
    fixture.wait_for_delivery("1", &body).await;
    let raw_response = fixture
        .server
        .get(&format!("/events/{}/raw", expect_string(&first_response["eventId"])))
        .await;
    assert!(raw_response.body == body);
}

#[tokio::test]
async fn rejected_chunked_bodies_are_recovered_after_secret_is_fixed() {
    let receiver = MockReceiver::start().await;
    let fixture = Fixture {
        server: TestServer::start(&Fixture::build_config(&receiver, "wrong")).await,
        receiver,
    };
    let (binary_body, text_body) =
        (generate_random_bytes(3_000_001), Bytes::from("text ".repeat(300_000)));
    fixture
        .post_github_event(
            "hub",
            "plain",
            &compute_hmac_sha256_hex(SECRET, &binary_body),
            &binary_body,
        )
        .await
        .expect_error(401, "unverified");
    fixture
        .post_github_event(
            "hub",
            "gzip",
            &compute_hmac_sha256_hex(SECRET, &text_body),
            &compress_gzip(&text_body).into(),
        )
        .await
        .expect_error(401, "unverified");

    fixture.server.reload_config(&Fixture::build_config(&fixture.receiver, SECRET)).await;
    assert_eq!(
        fixture.server.post("/rejected/verify", json!({})).await.expect_status(200)["count"],
        2
    );
    fixture.wait_for_delivery("plain", &binary_body).await;
    fixture.wait_for_delivery("gzip", &text_body).await;
}
