//! Rules on bodies that are not UTF-8 JSON, and templates that fail.

use std::io::Write;

use flate2::{Compression, write::ZlibEncoder};
use serde_json::{Value, json};

use super::collect_field;
use crate::harness::{MockReceiver, ReceivedRequest, TestServer};

const ORDER_JSON: &str = r#"{"name":"Müller"}"#;
const ROUTE_RULES: &str = r#"routes.a.filter.when = "payload.name == 'Müller'"
    routes.b.payload = '{"name": {{ payload.name }}}'
    routes.c.order_by = 'payload.name'
    routes.chat.title = '{{ payload.name }}'
    routes.d.filter.when = 'headers.content_type is defined'
    routes.d.title = '{{ payload.name }}'
    routes.e.filter.types = ['webhook']"#;

/// Returns a config in which `in` sends to the Discord sink `chat` and to five webhook sinks, each
/// at the path of its name.
fn build_config(receiver: &MockReceiver, rules: &str) -> String {
    let build_sink = |name| {
        let type_settings = match name {
            "chat" => "type = 'discord', rate = '100/s'",
            _ => "type = 'webhook', signature = 'none'",
        };
        let url = receiver.url(&format!("/{name}"));
        format!("sinks.{name} = {{ {type_settings}, url = '{url}' }}\n")
    };
    let names = ["a", "b", "c", "chat", "d", "e"];
    let sinks = names.map(build_sink).concat();
    format!("{sinks}[sources.in]\nunauthenticated = true\nsinks = {names:?}\n{rules}")
}

fn compress_zlib(text: &str) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Posts an event and returns its deliveries.
async fn post_body(server: &TestServer, [content_type, encoding]: [&str; 2], body: &[u8]) -> Value {
    let headers = [("content-type", content_type), ("content-encoding", encoding)];
    let response = server.post_webhook("/hooks/in", &headers, body.to_vec()).await;
    let path = format!("/events/{}", response.expect_status(200)["eventId"].as_str().unwrap());
    server.get(&path).await.json()["deliveries"].take()
}

async fn wait_for_sorted_requests(receiver: &MockReceiver, count: usize) -> Vec<ReceivedRequest> {
    let mut requests = receiver.wait_for_requests(count).await;
    requests.sort_by_key(|request| request.path.clone());
    requests
}

#[tokio::test]
async fn rules_read_declared_charsets_deflate_and_xml() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_config(&receiver, ROUTE_RULES)).await;
    let utf16_json = format!("\u{feff}{ORDER_JSON}");
    let requests: [(_, Vec<u8>); _] = [
        (["application/json; charset=ISO-8859-1", "identity"], b"{\"name\":\"M\xfcller\"}".into()),
        (
            ["application/json", "identity"],
            utf16_json.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        (["application/json", "deflate"], compress_zlib(ORDER_JSON)),
        (["application/xml", "identity"], "<name>Müller</name>".into()),
    ];
    for (headers, body) in requests {
        receiver.clear_requests();
        post_body(&server, headers, &body).await;
        let requests = wait_for_sorted_requests(&receiver, 6).await;
        let expected_body = if headers[1] == "deflate" { ORDER_JSON.as_bytes() } else { &body };
        assert_eq!(requests[0].body, expected_body, "{headers:?}");
        assert_eq!(requests[1].json(), json!({ "name": "Müller" }), "{headers:?}");
        assert_eq!(requests[3].json()["embeds"][0]["title"], "Müller", "{headers:?}");
    }
}

#[tokio::test]
async fn delivery_that_needs_an_unreadable_body_is_dead_and_replayable() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_config(&receiver, ROUTE_RULES)).await;
    let compressed_json = compress_zlib(ORDER_JSON);
    let requests: [(_, &[u8], _); _] = [
        (["application/json", "deflate"], &compressed_json[..12], "compressed data"),
        (["application/json", "identity"], b"{\"name\":\"M\xfcller\"}", "not valid UTF-8"),
        (["text/plain", "identity"], b"disk is full", "text/plain"),
    ];
    for (headers, body, expected_cause) in requests {
        receiver.clear_requests();
        let deliveries = post_body(&server, headers, body).await;
        let (expression, template) = ("expression-failed", "template-failed");
        assert_eq!(
            collect_field(&deliveries, "reason"),
            json!([expression, template, expression, template, null, expression]),
            "{headers:?}"
        );
        for index in [0, 1, 2, 3, 5] {
            let error = deliveries[index]["lastError"].as_str().unwrap();
            assert!(error.contains(expected_cause), "{error}");
        }
        let request = receiver.wait_for_requests(1).await.remove(0);
        assert_eq!((&*request.path, &*request.body), ("/d", body));
    }
    server.wait_for_stats(json!({ "delivered": 3, "dead": 15, "filtered": 0 })).await;

    let response = server.post("/deliveries/replay", json!({ "source": "in" })).await;
    assert_eq!(response.expect_status(200)["count"], 15);
    server.wait_for_stats(json!({ "delivered": 3, "dead": 15, "pending": 0 })).await;

    server.reload_config(&build_config(&receiver, "")).await;
    server.post("/deliveries/replay", json!({ "source": "in" })).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 18, "dead": 0 })).await;
}

#[tokio::test]
async fn source_template_on_unreadable_body_affects_only_deliveries_that_use_its_result() {
    let receiver = MockReceiver::start().await;
    let rules = r#"severity = '{{ payload.level }}'
        routes.a.filter.severities = ['error']
        routes.b.payload = '{{ event }}'
        routes.c.filter.types = ['*']
        routes.d.filter.when = "'full' in event.body"
        routes.e.filter.when = "event.title == 'Disk'""#;
    let server = TestServer::start(&build_config(&receiver, rules)).await;
    let (expression, template) = ("expression-failed", "template-failed");
    let deliveries = post_body(&server, ["text/plain", "identity"], b"disk is full").await;
    assert_eq!(
        collect_field(&deliveries, "reason"),
        json!([expression, template, null, template, null, expression])
    );

    let rules = format!(
        "{rules}\nroutes.chat.severity = 'error'\nroutes.chat.title = '! {{{{ event.title }}}}'"
    );
    server.reload_config(&build_config(&receiver, &rules)).await;
    server.post("/deliveries/replay", json!({ "source": "in" })).await.expect_status(200);
    let requests = wait_for_sorted_requests(&receiver, 3).await;
    assert_eq!(requests[1].json()["embeds"][0]["title"], "! Webhook: in");
}

#[tokio::test]
async fn failed_template_on_readable_body_notifies_without_payload_text() {
    let receiver = MockReceiver::start().await;
    for table in ["", "routes.chat."] {
        let rules = format!(
            "{table}title = '{{{{ payload.total | money(\"eur\") }}}}'
             {table}body = '{{{{ payload.total | date }}}}'
             {table}severity = 'critical'"
        );
        let server = TestServer::start(&build_config(&receiver, &rules)).await;
        receiver.clear_requests();
        let body = br#"{"title":"PRIVATE","total":"PRIVATE"}"#;
        post_body(&server, ["application/json", "identity"], body).await;
        let message = wait_for_sorted_requests(&receiver, 6).await[3].json();
        assert!(!message.to_string().contains("PRIVATE"), "{message}");
        assert_eq!(message["embeds"][0]["title"], "Event from in");
        server.wait_for_log_entry(json!({ "signal": "template-failed", "source": "in" })).await;
    }
}
