//! Tests against mocks that enforce each service's documented limits, and against a real ntfy
//! server.

use std::{io::Write, path::Path, process::Stdio, time::Duration};

use hookrelay_engine::Clock;
use serde_json::{Value, json};
use tokio::process::Command;

use super::{build_edge_case_events, build_source_config, post_event};
use crate::{
    harness::{MockReceiver, MockResponse, ReceivedRequest, TestServer, wait_until},
    providers::{assert_contains_all, expect_failure, expect_success, find_free_address},
};

/// Sink type, TOML settings, maximum length of each field (by JSON pointer), and maximum request
/// size in bytes.
type ServiceSpec = (&'static str, &'static str, &'static [(&'static str, usize)], usize);

const URL_SETTINGS: &str = "url = 'http://me:SECRETpass@HOST/hooks/SECRETpath?key=SECRETquery'";
const TOKEN_SETTINGS: &str = "server = 'http://HOST', token = 'SECRETtoken'";
#[rustfmt::skip]
const SERVICES: &[ServiceSpec] = &[
    ("discord", URL_SETTINGS, &[("/embeds/0/title", 256), ("/embeds/0/description", 4096)], 1 << 20),
    ("slack", URL_SETTINGS, &[("/blocks/0/text/text", 150), ("/blocks/1/text/text", 3000)], 1 << 20),
    ("teams", URL_SETTINGS, &[], 28_000),
    ("mattermost", URL_SETTINGS, &[("/text", 16_383)], 1 << 20),
    ("google-chat", URL_SETTINGS, &[("/text", 4096)], 32_000),
    ("telegram", "server = 'http://HOST', token = '1:SECRETtoken', chat_id = 1", &[("/text", 32_768)], 1 << 20),
    ("matrix", "server = 'http://HOST', token = 'SECRETtoken', room = '!r:hs'", &[], 65_536),
    ("gotify", TOKEN_SETTINGS, &[], 1 << 20),
    ("ntfy", "server = 'http://HOST', topic = 'SECRETtopic'", &[("/message", 4095)], 8191),
    ("pushover", "server = 'http://HOST', token = 'SECRETtoken', user = 'SECRETuser'", &[("/title", 250), ("/message", 1024)], 1 << 20),
    ("pagerduty", "server = 'http://HOST', routing_key = 'SECRETkey'", &[("/payload/summary", 1024)], 512_000),
    ("resend", "server = 'http://HOST', token = 'SECRETtoken', from = 'a@example.com', to = 'b@example.com'", &[("/subject", 998)], 1 << 20),
];

/// Starts a server with one sink per entry of [`SERVICES`], named after its type, and one mock
/// receiver per sink.
async fn start_with_all_services(extra_settings: &str) -> (TestServer, Vec<MockReceiver>) {
    let (mut config, mut receivers) = ("[sinks]\n".to_owned(), Vec::new());
    for (sink_type, settings, ..) in SERVICES {
        let receiver = MockReceiver::start().await;
        let settings = settings.replace("HOST", &receiver.address.to_string());
        config += &format!(
            "{sink_type} = {{ type = '{sink_type}', {settings}, rate = '100/s', {extra_settings} }}\n"
        );
        receivers.push(receiver);
    }
    let sink_names: Vec<_> = SERVICES.iter().map(|service| service.0).collect();
    (TestServer::start(&(config + &build_source_config(&sink_names))).await, receivers)
}

fn is_valid_request(
    (sink_type, _, field_limits, max_bytes): ServiceSpec,
    request: &ReceivedRequest,
) -> bool {
    let payload: Value = match sink_type {
        "pushover" => {
            let form_url = format!("x:?{}", str::from_utf8(&request.body).unwrap());
            reqwest::Url::parse(&form_url).unwrap().query_pairs().collect()
        }
        _ => request.json(),
    };
    let is_within_limit = |(json_pointer, max_length): &(&str, usize)| {
        let text = payload.pointer(json_pointer).and_then(Value::as_str);
        text.is_none_or(|text| (1..=*max_length).contains(&text.encode_utf16().count()))
    };
    let has_mention = match sink_type {
        "discord" => payload["allowed_mentions"] != json!({ "parse": [] }),
        "slack" | "mattermost" => payload.to_string().contains("<!channel>"),
        "google-chat" => payload.to_string().contains("<users/all>"),
        _ => false,
    };
    request.body.len() <= max_bytes && field_limits.iter().all(is_within_limit) && !has_mention
}

/// Returns the service's 429 response that requests a delay of at least 1 s. ntfy does not specify
/// a delay.
fn build_rate_limit_response(sink_type: &str) -> MockResponse {
    let reset_at_seconds = Clock::default().now().unix_seconds() + 3;
    let (headers, body) = match sink_type {
        "discord" => (vec![], r#"{"retry_after":1.1,"global":false}"#),
        "telegram" => (vec![], r#"{"ok":false,"error_code":429,"parameters":{"retry_after":1}}"#),
        "matrix" => (vec![], r#"{"errcode":"M_LIMIT_EXCEEDED","retry_after_ms":1000}"#),
        "ntfy" => (vec![], r#"{"code":42901,"http":429}"#),
        "pushover" => (vec![("x-limit-app-reset", reset_at_seconds.to_string())], ""),
        "mattermost" => (vec![("retry-after", "1".into()), ("x-ratelimit-reset", "1".into())], ""),
        _ => (vec![("retry-after", "1".into())], ""),
    };
    MockResponse { headers, body: body.into(), ..429.into() }
}

#[tokio::test]
async fn every_sink_honours_retry_after_and_size_limits() {
    let (server, receivers) =
        start_with_all_services("retry = { first = '1ms', attempts = 1 }").await;
    for (service, receiver) in SERVICES.iter().zip(&receivers) {
        let mut is_first_request = true;
        receiver.respond_with(move |request| match std::mem::take(&mut is_first_request) {
            true => build_rate_limit_response(service.0),
            false => if is_valid_request(*service, request) { 200 } else { 400 }.into(),
        });
    }
    // Post the longest event last, because the first event is retried and so rendered twice.
    for event in build_edge_case_events().into_iter().rev() {
        post_event(&server, event).await;
    }
    server.wait_for_stats(json!({ "pending": 0 })).await;
    assert_eq!(server.get("/dead-letter").await.json()["items"], json!([]));
    for ((sink_type, ..), receiver) in SERVICES.iter().zip(&receivers) {
        let requests = receiver.requests();
        assert_eq!(requests.len(), build_edge_case_events().len() + 1, "{sink_type}");
        assert!(
            requests[1].received_at - requests[0].received_at >= Duration::from_millis(990),
            "{sink_type}"
        );
        assert_eq!((&requests[0].path, &requests[0].body), (&requests[1].path, &requests[1].body));
        let get_idempotency_key = |index: usize| requests[index].headers.get("idempotency-key");
        assert_eq!(get_idempotency_key(0), get_idempotency_key(1), "{sink_type}");
    }
}

#[tokio::test]
async fn credentials_do_not_leak_into_errors_logs_attempts_or_dry_runs() {
    let (server, receivers) =
        start_with_all_services("breaker = false, retry = { attempts = 1 }").await;
    for receiver in &receivers {
        receiver.respond_with(|request| {
            let ReceivedRequest { path, headers, body, .. } = request;
            let echoed_request = format!("{path} {:?} {body:?}", headers.get("authorization"));
            MockResponse { body: echoed_request.into(), ..401.into() }
        });
    }
    let mut all_output = expect_success(server.installation.run_command(&["test", "in"]).await);
    post_event(&server, json!({ "title": "Rejected" })).await;
    server.wait_for_stats(json!({ "dead": SERVICES.len() })).await;
    for (sink_type, ..) in SERVICES {
        all_output += &server
            .post(&format!("/sinks/{sink_type}/test"), json!({}))
            .await
            .expect_status(200)
            .to_string();
    }
    receivers.iter().for_each(|receiver| receiver.respond_with(|_| 0));
    post_event(&server, json!({ "title": "No response" })).await;
    server.wait_for_stats(json!({ "dead": SERVICES.len() * 2 })).await;
    all_output += &(server.get("/events").await.json().to_string() + &server.log());
    assert_contains_all(&all_output, &["HTTP 401", "[redacted]"]);
    let leak_context = all_output
        .find("SECRET")
        .map(|index| &all_output[all_output.floor_char_boundary(index - 80)..index + 6]);
    assert_eq!(leak_context, None);
}

#[tokio::test]
async fn sink_test_prints_response_and_hint() {
    let receiver = MockReceiver::start().await;
    let config =
        format!("sinks.chat = {{ type = 'discord', url = '{}' }}", receiver.url("/1/token"));
    let server = TestServer::start(&config).await;
    let run_sink_test = async || server.installation.run_command(&["sink", "test", "chat"]).await;
    assert_contains_all(&expect_success(run_sink_test().await), &["Delivered to chat", "200"]);
    assert_eq!(receiver.requests()[0].json()["embeds"][0]["title"], "Test of the sink chat");

    receiver.respond_with(|_| MockResponse { body: "Unknown Webhook".into(), ..404.into() });
    let output = run_sink_test().await;
    assert_contains_all(str::from_utf8(&output.stdout).unwrap(), &["404 Unknown Webhook", "`url`"]);
    assert_eq!(output.status.code(), Some(1));
    receiver.respond_with(|_| 0);
    assert_contains_all(
        str::from_utf8(&run_sink_test().await.stdout).unwrap(),
        &["Fix", "scheme", "port"],
    );
    assert_contains_all(
        &expect_failure(server.installation.run_command(&["sink", "test", "caht"]).await),
        &["`chat`"],
    );
    assert_eq!(server.get("/events").await.json(), json!([]));
}

#[tokio::test]
async fn real_ntfy_server_accepts_edge_case_events_in_order() {
    let ntfy_path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/ntfy/bin/ntfy");
    if !ntfy_path.exists() {
        // The test runner captures `eprintln!` for a passing test, but not direct writes to stderr.
        return writeln!(
            std::io::stderr(),
            "SKIPPED: ntfy is not installed; scripts/test needs micromamba to install it"
        )
        .unwrap();
    }
    let address = find_free_address();
    let sink_config =
        format!("sinks.out = {{ type = 'ntfy', server = 'http://{address}', topic = 'test' }}");
    let server =
        TestServer::start(&format!("{sink_config}\n{}", build_source_config(&["out"]))).await;
    server.installation.write_file("ntfy.yml", "");
    let _ntfy_server = Command::new(ntfy_path)
        .args(["serve", "--config", "ntfy.yml", "--listen-http", &address.to_string()])
        .current_dir(server.installation.path(""))
        .env_clear()
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    wait_until("ntfy", async || std::net::TcpStream::connect(address).ok()).await;

    for event in build_edge_case_events() {
        post_event(&server, event).await;
    }
    server.wait_for_stats(json!({ "delivered": build_edge_case_events().len() })).await;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let response = client.get(format!("http://{address}/test/json?poll=1")).send().await.unwrap();
    let body = response.text().await.unwrap();
    let messages: Vec<Value> =
        body.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(messages.len(), build_edge_case_events().len());
    assert!(messages.iter().all(|message| message["attachment"].is_null()));
    assert!(messages[0]["message"].as_str().unwrap().ends_with("… truncated"));
    assert_eq!(messages[4]["title"], "< 10% left Bcc: eve@example.com");
}
