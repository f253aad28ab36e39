//! Tests of chat, push and email sinks, including digests.

mod digests;
mod services;
mod smtp;
mod smtp_refusals;

use serde_json::{Value, json};

use crate::harness::TestServer;

/// Returns the TOML for a source named `in` that reads the description fields from the JSON
/// payload. Callers may append more keys.
fn build_source_config(sink_names: &[&str]) -> String {
    format!(
        "[sources.in]
        unauthenticated = true
        sinks = {sink_names:?}
        body = '{{{{ payload.body | safe }}}}'
        url = '{{{{ payload.url }}}}'
        severity = '{{{{ payload.severity }}}}'
        "
    )
}

async fn post_event(server: &TestServer, event: Value) {
    server.post_webhook("/hooks/in", &[], event.to_string()).await.expect_status(200);
}

/// Returns events with oversized, empty, non-ASCII, mention and malformed Markdown content.
fn build_edge_case_events() -> Vec<Value> {
    vec![
        json!({ "title": "Long", "body": "**many** words 語 ".repeat(50_000) }),
        json!({ "title": "Empty", "body": "" }),
        json!({ "title": "🎉日本語".repeat(200), "body": "👩‍👩‍👧".repeat(2000) }),
        json!({ "title": "@everyone <!channel>", "body": "@everyone <!channel> <users/all>" }),
        json!({ "title": "< 10% left\r\nBcc: eve@example.com", "body": "**a `b <i>c [d](\n.\n```" }),
    ]
}
