//! The responses and deliveries recorded from the released binary, and their comparison with those
//! of the current binary.

use std::{collections::HashMap, time::UNIX_EPOCH};

use aws_lc_rs::{digest, hmac};
use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::{Client, redirect::Policy};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::harness::{ReceivedRequest, TIMEOUT, TestResponse, TestServer};

/// The bodies of recorded duplicates whose dedupe rule only 0.1.0 has. They are not sent again.
const REPLACED_DEDUPE_RULE_BODIES: [&str; 2] =
    [r#"{"id":"body-1","title":"By body"}"#, r#"{"title":"By the previous request"}"#];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Manifest {
    snapshot_time_ms: i64,
    pub receiver_address: String,
    pub github_address: String,
    pub github_state: Value,
    /// The name of a source whose GitHub secret rotation was still in its overlap period at the
    /// snapshot.
    pub rotating_source: String,
    pub exchanges: Exchanges,
    deliveries: Vec<ExpectedDelivery>,
    /// The event ids of each order key, in order.
    ordered_events: Vec<Vec<String>>,
    final_stats: Value,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchanges {
    reads: Vec<Exchange>,
    duplicates: Vec<Exchange>,
    plans: Vec<Exchange>,
    credentials: Vec<Exchange>,
    pub sessions: Vec<Exchange>,
    github: Vec<Exchange>,
    rejected: Vec<Exchange>,
    /// Requests that resume paused sources and sinks, and replay a dead delivery.
    deliveries: Vec<Exchange>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exchange {
    request: RecordedRequest,
    expected: ExpectedResponse,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RecordedRequest {
    method: String,
    path: String,
    headers: HashMap<String, String>,
    #[serde(default)]
    body: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExpectedResponse {
    status: u16,
    json: Option<Value>,
    /// Whether the arrays in the response may have more items, and in any order.
    #[serde(default)]
    allow_extra_items: bool,
    #[serde(flatten)]
    body: ExpectedBody,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExpectedDelivery {
    method: String,
    path: String,
    #[serde(default)]
    headers: HashMap<String, String>,
    /// The request must have a Standard Webhooks signature for each of these secrets.
    #[serde(default)]
    signing_secrets: Vec<String>,
    #[serde(flatten)]
    body: ExpectedBody,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExpectedBody {
    body_sha256: Option<String>,
    #[serde(default)]
    body_includes: Vec<String>,
}

impl Manifest {
    pub fn get_age_ms(&self) -> i64 {
        UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 - self.snapshot_time_ms
    }

    /// Asserts that `requests` has each expected delivery exactly once, and nothing else.
    pub fn assert_deliveries(&self, requests: &[ReceivedRequest], stats: &Value) {
        let mut unmatched_requests: Vec<_> = requests.iter().collect();
        for expected in &self.deliveries {
            let Some(index) =
                unmatched_requests.iter().position(|request| expected.matches(request))
            else {
                unmatched_requests.retain(|request| request.path == expected.path);
                let headers: Vec<_> =
                    unmatched_requests.iter().map(|request| &request.headers).collect();
                panic!("no request matches {expected:#?}\nrequests to its path: {headers:#?}");
            };
            let request = unmatched_requests.remove(index);
            expected.signing_secrets.iter().for_each(|secret| assert_signature(request, secret));
        }
        let paths: Vec<_> = unmatched_requests.iter().map(|request| &request.path).collect();
        assert!(paths.is_empty(), "unexpected requests to {paths:?}");

        for expected_ids in &self.ordered_events {
            let received_ids: Vec<_> = (requests.iter())
                .filter(|request| request.path == "/retry/ordered")
                .map(|request| request.header("x-hookrelay-event-id"))
                .filter(|id| expected_ids.iter().any(|expected_id| expected_id == id))
                .collect();
            assert_eq!(received_ids, *expected_ids);
        }
        assert_eq!(compare_json("/stats", &self.final_stats, stats, false), Ok(()));
    }
}

impl Exchanges {
    /// Returns the exchanges in the order of their recording.
    pub fn iter(&self) -> impl Iterator<Item = &Exchange> {
        let Self { reads, duplicates, plans, credentials, sessions, github, rejected, deliveries } =
            self;
        [reads, duplicates, plans, credentials, sessions, github, rejected, deliveries]
            .into_iter()
            .flatten()
            .filter(|exchange| {
                !REPLACED_DEDUPE_RULE_BODIES.contains(&exchange.request.body.as_str())
            })
    }
}

impl Exchange {
    pub async fn replay_and_assert_response(&self, server: &TestServer) {
        let Self { request: RecordedRequest { method, path, headers, body }, expected } = self;
        let client = Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none());
        let client = client.timeout(TIMEOUT).build().unwrap();
        let request = client.request(method.parse().unwrap(), server.url(path));
        let request = request.headers(headers.try_into().unwrap()).body(body.clone());
        let response = TestResponse::send(request).await;

        let text = String::from_utf8_lossy(&response.body);
        assert_eq!(response.status, expected.status, "{method} {path}: {text:.2000}");
        assert!(
            expected.body.matches(&response.body),
            "{method} {path}: expected {:?}, got {text:.5000}",
            expected.body
        );
        if let Some(json) = &expected.json
            && let Err(difference) =
                compare_json("body", json, &response.json(), expected.allow_extra_items)
        {
            panic!("{method} {path}: {difference}");
        }
    }
}

impl ExpectedDelivery {
    fn matches(&self, request: &ReceivedRequest) -> bool {
        let has_header = |(name, expected): (&String, &String)| {
            request.headers.get(name).is_some_and(|value| value == expected)
        };
        request.method == *self.method
            && request.path == self.path
            && self.headers.iter().all(has_header)
            && self.body.matches(&request.body)
    }
}

impl ExpectedBody {
    fn matches(&self, body: &[u8]) -> bool {
        let hash = hex::encode(digest::digest(&digest::SHA256, body));
        self.body_sha256.as_ref().is_none_or(|expected| *expected == hash)
            && self.body_includes.iter().all(|text| String::from_utf8_lossy(body).contains(text))
    }
}

fn assert_signature(request: &ReceivedRequest, secret: &str) {
    let key = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap()).unwrap();
    let signed_prefix =
        format!("{}.{}.", request.header("webhook-id"), request.header("webhook-timestamp"));
    let message = [signed_prefix.as_bytes(), &request.body].concat();
    let hmac_tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), &message);
    let expected = format!("v1,{}", BASE64_STANDARD.encode(hmac_tag));
    assert!(
        request.header("webhook-signature").split(' ').any(|signature| signature == expected),
        "the request to {} is not signed with {secret}",
        request.path
    );
}

/// Returns the first difference. Objects in `actual` may have fields that `expected` lacks.
fn compare_json(
    path: &str,
    expected: &Value,
    actual: &Value,
    allow_extra_items: bool,
) -> Result<(), String> {
    match (expected, actual) {
        (Value::Object(expected), Value::Object(actual)) => {
            let mut fields = expected.iter().filter(|(key, _)| !is_outdated_field(expected, key));
            fields.try_for_each(|(key, expected)| {
                let actual = actual.get(key).ok_or_else(|| format!("{path}.{key} is missing"))?;
                compare_json(&format!("{path}.{key}"), expected, actual, allow_extra_items)
            })
        }
        (Value::Array(expected), Value::Array(actual)) if allow_extra_items => {
            let is_present = |item: &Value| {
                actual.iter().any(|actual| compare_json(path, item, actual, true).is_ok())
            };
            let missing_item = expected.iter().find(|item| !is_present(item));
            missing_item
                .map_or(Ok(()), |item| Err(format!("{path} has no item that matches {item}")))
        }
        (Value::Array(expected), Value::Array(actual)) if expected.len() == actual.len() => {
            expected.iter().zip(actual).enumerate().try_for_each(|(index, (expected, actual))| {
                compare_json(&format!("{path}[{index}]"), expected, actual, false)
            })
        }
        // The generator's JSON encoder writes 1.0 as 1.
        (Value::Number(_), Value::Number(_)) if expected.as_f64() == actual.as_f64() => Ok(()),
        _ if expected == actual => Ok(()),
        _ => Err(format!("{path}: expected {expected}, got {actual}")),
    }
}

/// Returns whether the recorded value of `key` in `object` follows a rule that only 0.1.0 has.
fn is_outdated_field(object: &Map<String, Value>, key: &str) -> bool {
    let get_text = |key| object.get(key).and_then(Value::as_str);
    match key {
        // A chat sink's retries become due at startup, so that they are sent oldest first.
        "nextAttemptAt" => get_text("sink") == Some("digest-retrying"),
        "force" => get_text("kind") != Some("replay"),
        _ => false,
    }
}
