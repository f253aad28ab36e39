//! Tests with the providers' official SDKs and servers.

use std::process::Stdio;

use serde_json::json;
use tokio::process::Command;

use super::{assert_contains_all, collect_field, expect_success, find_free_address};
use crate::harness::{TestServer, get_tool_path, wait_until};

#[tokio::test]
async fn events_from_stripe_and_cloudevents_sdks_are_delivered() {
    let server = TestServer::start(
        "sinks.out.type = 'log'
        sources.stripe = { provider = 'stripe', secret = 'whsec_hush', sinks = ['out'] }
        sources.cloud = { provider = 'cloudevents', secret = 'hush', sinks = ['out'] }",
    )
    .await;
    let mut python = Command::new(get_tool_path("venv/bin/python"));
    expect_success(
        python.args(["-c", include_str!("sdks.py"), &server.url("")]).output().await.unwrap(),
    );
    server.wait_for_stats(json!({ "delivered": 3, "pending": 0 })).await;
    let events = server.get("/events").await.json();
    assert_eq!(
        collect_field(&events, "type"),
        json!(["to_structured", "to_binary", "charge.succeeded"])
    );
    assert_contains_all(&events[2].to_string(), &["1250 JPY"]);
}

#[tokio::test]
async fn real_alertmanager_sends_firing_and_resolved_events() {
    let server =
        TestServer::start("sources.am = { provider = 'alertmanager', secret = 'hush' }").await;
    let webhook_config = json!({
        "url": server.url("/hooks/am"),
        "http_config": { "authorization": { "credentials": "hush" } },
    });
    let config = json!({
        "route": { "receiver": "relay", "group_wait": "0s", "group_interval": "1s" },
        "receivers": [{ "name": "relay", "webhook_configs": [webhook_config] }],
    });
    server.installation.write_file("alertmanager.yml", config.to_string());
    let address = find_free_address();
    let _alertmanager_process = Command::new("prometheus-alertmanager")
        .args([
            "--config.file=alertmanager.yml",
            "--storage.path=alerts",
            "--cluster.listen-address=",
        ])
        .arg(format!("--web.listen-address={address}"))
        .current_dir(server.installation.path(""))
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .expect("prometheus-alertmanager is missing: run scripts/test");

    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    for (ends_at, event_type, title, severity) in [
        ("2999-01-01T00:00:00Z", "firing", "[FIRING] DiskFull: < 10% left", "critical"),
        ("2020-01-02T00:00:00Z", "resolved", "[RESOLVED] DiskFull: < 10% left", "info"),
    ] {
        let alerts = json!([{
            "labels": { "alertname": "DiskFull", "severity": "critical", "instance": "db1" },
            "annotations": { "summary": "< 10% left" },
            "startsAt": "2020-01-01T00:00:00Z",
            "endsAt": ends_at,
        }]);
        let post_alerts =
            || client.post(format!("http://{address}/api/v2/alerts")).json(&alerts).send();
        let response = wait_until("Alertmanager", async || post_alerts().await.ok()).await;
        assert_eq!(response.status(), 200);
        let event = wait_until(event_type, async || {
            Some(server.get("/events").await.json()[0].clone())
                .filter(|event| event["type"] == event_type)
        });
        let event = event.await;
        assert_eq!([&event["title"], &event["severity"]], [title, severity]);
    }
}
