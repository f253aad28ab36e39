use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use serde_json::Value;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    time::timeout,
};

use crate::harness::{MockReceiver, ReceivedRequest, TIMEOUT, TestServer, wait_until};

pub const SECRET: &str = "a-secret-for-tests";
pub const FAST_RETRY_SETTING: &str = r#"retry = { first = "20ms", max = "100ms" }"#;

/// Returns the TOML for a webhook sink with additional `settings`.
pub fn build_sink_config(name: &str, url: &str, settings: &str) -> String {
    format!("[sinks.{name}]\ntype = 'webhook'\nurl = '{url}'\nsecret = '{SECRET}'\n{settings}\n")
}

/// Returns the TOML for the source `in`, with authentication and deduplication disabled.
pub fn build_unauthenticated_source_config(sink_names: &[&str]) -> String {
    format!("[sources.in]\nunauthenticated = true\ndedupe = false\nsinks = {sink_names:?}\n")
}

/// Returns the TOML that routes the source `in` to the webhook sink `out`.
pub fn build_single_route_config(url: &str, settings: &str) -> String {
    build_unauthenticated_source_config(&["out"]) + &build_sink_config("out", url, settings)
}

pub async fn start_server_and_receiver(settings: &str) -> (TestServer, MockReceiver) {
    let receiver = MockReceiver::start().await;
    (TestServer::start(&build_single_route_config(&receiver.url("/"), settings)).await, receiver)
}

/// Posts `body` to the source `in`, and returns the event id.
pub async fn post_webhook_event(server: &TestServer, body: impl ToString) -> String {
    expect_string(
        &server.post_webhook("/hooks/in", &[], body.to_string()).await.expect_status(200)["eventId"],
    )
}

#[track_caller]
pub fn expect_string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("expected a JSON string, got {value}")).into()
}

pub fn collect_bodies(requests: &[ReceivedRequest]) -> Vec<String> {
    requests.iter().map(|request| String::from_utf8_lossy(&request.body).into()).collect()
}

/// Waits until the delivery of `event_id` to the sink `sink_name` has `status`, and returns it.
pub async fn wait_for_delivery(
    server: &TestServer,
    event_id: &str,
    sink_name: &str,
    status: &str,
) -> Value {
    wait_until(&format!("a delivery to {sink_name} that is {status}"), async || {
        let event = server.get(&format!("/events/{event_id}")).await.expect_status(200);
        let mut deliveries = event["deliveries"].as_array().unwrap().iter();
        deliveries
            .find(|delivery| delivery["sink"] == sink_name && delivery["status"] == status)
            .cloned()
    })
    .await
}

pub fn compute_hmac_sha256_hex(secret: &str, message: impl AsRef<[u8]>) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), message.as_ref()))
}

pub fn get_unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Reads an HTTP message's start line and headers. Returns a partial result if the connection
/// closes first.
pub async fn read_http_head(stream: &mut (impl AsyncRead + Unpin)) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n")
        && let Ok(byte) =
            timeout(TIMEOUT, stream.read_u8()).await.expect("timed out reading the HTTP head")
    {
        head.push(byte.into());
    }
    head
}
