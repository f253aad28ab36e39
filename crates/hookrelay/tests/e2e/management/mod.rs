//! Sources, sinks, tokens, plans and receipts through the API.

mod config_schema;
mod contract;
mod definitions;
mod grants;
mod key_rotation;
mod manifests;
mod plans;
mod secrets;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    harness::{ADMIN_TOKEN, Installation, MockReceiver, TestResponse, TestServer, wait_until},
    providers::assert_contains_all,
};

const ENCRYPTION_KEY: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";

/// Starts a server with an empty config file.
async fn start_empty_server() -> TestServer {
    TestServer::start("# empty\n").await
}

/// `route` is a method and a path, such as `GET /me`. A null `body` sends no body.
async fn call_api_as(server: &TestServer, token: &str, route: &str, body: Value) -> TestResponse {
    let (method, path) = route.split_once(' ').unwrap();
    let request = server.request(method.parse().unwrap(), path).bearer_auth(token);
    TestResponse::send(if body.is_null() { request } else { request.json(&body) }).await
}

async fn call_api(server: &TestServer, route: &str, body: Value) -> TestResponse {
    call_api_as(server, ADMIN_TOKEN, route, body).await
}

/// Asserts a `conflict` error whose message contains each of `expected_substrings`.
#[track_caller]
fn assert_conflict(response: &TestResponse, expected_substrings: &[&str]) {
    assert_contains_all(&response.expect_error(409, "conflict"), expected_substrings);
}

/// Asserts an `invalid` error for `field` whose message contains each of `expected_substrings`.
#[track_caller]
fn assert_invalid_field(response: &TestResponse, field: &str, expected_substrings: &[&str]) {
    let message = response.expect_error(400, "invalid");
    let (actual_field, reason) = message.split_once(": ").unwrap_or_default();
    assert_eq!(actual_field, field, "{message}");
    assert_contains_all(reason, expected_substrings);
}

async fn create_token(server: &TestServer, fields: Value) -> String {
    let create_response = server.post("/tokens", fields).await.expect_status(200);
    create_response["credentials"][0]["token"].as_str().unwrap().into()
}

async fn wait_for_token_rejection(server: &TestServer, token: &str) {
    let get_status = async || call_api_as(server, token, "GET /me", json!(null)).await.status;
    wait_until("the token to be rejected", async || (get_status().await == 401).then_some(()))
        .await;
}

/// Creates a source or sink, and returns its generated credentials.
async fn create_definition(server: &TestServer, path: &str, name: &str, settings: Value) -> Value {
    let create_response = server.post(path, json!({ "name": name, "settings": settings })).await;
    create_response.expect_status(200)["credentials"][0].clone()
}

fn build_webhook_settings(receiver: &MockReceiver) -> Value {
    json!({ "type": "webhook", "url": receiver.url("/in"), "signature": "none" })
}

/// Returns the settings of an unauthenticated source that routes to `sinks`.
fn build_open_source_settings(sinks: &[&str]) -> Value {
    json!({ "unauthenticated": true, "dedupe": false, "sinks": sinks })
}

/// Posts a webhook with `secret` as its bearer token, and returns the response status.
async fn post_with_bearer(server: &TestServer, path: &str, secret: &Value) -> u16 {
    let header = format!("Bearer {}", secret.as_str().unwrap());
    server.post_webhook(path, &[("authorization", &header)], "{}").await.status
}
