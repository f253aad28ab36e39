//! Tests of the features for operating a relay: monitoring, limits and recovery.

mod alerts;
mod doctor;
mod grants;
mod limits;
mod metrics;
mod pauses;
mod quarantine;
mod retention;
mod search;

use aws_lc_rs::hmac;
use serde_json::{Value, json};

use crate::harness::{Installation, TestResponse, TestServer};

const VALID_SECRET: &str = "the right secret";

fn build_webhook_sink_config(name: &str, url: &str, extra_settings: &str) -> String {
    format!(
        "[sinks.{name}]\ntype = 'webhook'\nurl = '{url}'\nsecret = 'sink secret'\n{extra_settings}\n"
    )
}

fn build_unauthenticated_source_config(
    name: &str,
    sink_names: &[&str],
    extra_settings: &str,
) -> String {
    format!("[sources.{name}]\nunauthenticated = true\nsinks = {sink_names:?}\n{extra_settings}\n")
}

fn build_github_source_config(secret: &str, extra_settings: &str) -> String {
    format!("[sources.hub]\nprovider = 'github'\nsecret = '{secret}'\n{extra_settings}\n")
}

fn compute_hmac_sha256_hex(secret: &str, text: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), text.as_bytes()))
}

/// Posts a GitHub webhook signed with `secret` to the source `hub`, with `forwarded_for` as its
/// `X-Forwarded-For` header.
async fn post_github_event(
    server: &TestServer,
    secret: &str,
    event_number: usize,
    forwarded_for: &str,
) -> TestResponse {
    let body = json!({ "number": event_number }).to_string();
    let (signature, github_delivery_id) = (
        format!("sha256={}", compute_hmac_sha256_hex(secret, &body)),
        format!("delivery-{event_number}"),
    );
    let headers = [
        ("x-hub-signature-256", signature.as_str()),
        ("x-github-delivery", &github_delivery_id),
        ("x-github-event", "star"),
        ("content-type", "application/json"),
        ("x-forwarded-for", forwarded_for),
    ];
    server.post_webhook("/hooks/hub", &headers, body).await
}

/// Posts `body` to `source_name` and returns the event id.
async fn post_event(server: &TestServer, source_name: &str, body: Value) -> String {
    let (path, headers) = (format!("/hooks/{source_name}"), [("content-type", "application/json")]);
    let response_body =
        server.post_webhook(&path, &headers, body.to_string()).await.expect_status(200);
    response_body["eventId"].as_str().unwrap().into()
}

async fn get_list(server: &TestServer, path: &str) -> Vec<Value> {
    serde_json::from_value(server.get(path).await.expect_status(200)).unwrap()
}

/// Asserts that the output of `hookrelay doctor` has a line with `status` and `check_name` that
/// contains `expected_substring`.
#[track_caller]
pub fn assert_doctor_finding(
    report: &str,
    status: &str,
    check_name: &str,
    expected_substring: &str,
) {
    let prefix = format!("{status:8} {check_name}: ");
    assert!(
        report.lines().any(|line| line.starts_with(&prefix) && line.contains(expected_substring)),
        "expected `{prefix}` with `{expected_substring}` in:\n{report}"
    );
}

/// Asserts that the command succeeds and returns its stdout.
async fn run_cli_expecting_success(installation: &Installation, arguments: &[&str]) -> String {
    let output = installation.run_command(arguments).await;
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Returns whether any file at the top level of the data directory contains `needle`.
fn data_directory_contains(installation: &Installation, needle: impl AsRef<[u8]>) -> bool {
    let needle = needle.as_ref();
    let entries = std::fs::read_dir(installation.path("hookrelay-data")).unwrap();
    let mut contents =
        entries.map(|entry| std::fs::read(entry.unwrap().path()).unwrap_or_default());
    contents.any(|bytes| bytes.windows(needle.len()).any(|window| window == needle))
}
