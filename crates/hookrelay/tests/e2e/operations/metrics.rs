use std::{fs::File, path::Path, process::Command};

use reqwest::Method;
use serde_json::json;

use super::{build_unauthenticated_source_config, build_webhook_sink_config, post_event};
use crate::harness::{MockReceiver, TestResponse, TestServer};

fn run_promtool(command: &mut Command) {
    let output = command.output().expect("promtool is missing: run scripts/test");
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn metrics_and_rules_pass_promtool_and_label_cardinality_is_bounded() {
    let erp_receiver = MockReceiver::start().await;
    let spare_sinks_config: String =
        (0..230).map(|number| format!("[sinks.spare{number}]\ntype = 'log'\n")).collect();
    let config = build_unauthenticated_source_config("'*'", &["erp"], "max_body = 100")
        + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "")
        + &spare_sinks_config;
    let server = TestServer::start(&config).await;
    for source_name in ["one", "two", "two"] {
        post_event(&server, source_name, json!({ "id": 1 })).await;
    }
    server.post_webhook("/hooks/three", &[], vec![b'x'; 101]).await;
    server.wait_for_stats(json!({ "delivered": 2 })).await;
    server.post("/sinks/erp/pause", json!({})).await.expect_status(200);
    post_event(&server, "four", json!({})).await;
    server.reload_config(&(config + "# Counters outlive a reload.")).await;

    assert_eq!(TestResponse::send(server.request(Method::GET, "/metrics")).await.status, 401);
    let metrics_text = String::from_utf8(server.get("/metrics").await.body.into()).unwrap();
    for expected_line in [
        r#"hookrelay_intake_total{source="*",result="accepted"} 3"#,
        r#"hookrelay_intake_total{source="*",result="duplicate"} 1"#,
        r#"hookrelay_intake_total{source="*",result="too_large"} 1"#,
        r#"hookrelay_attempts_total{sink="erp",outcome="delivered"} 2"#,
        r#"hookrelay_delivery_latency_seconds_bucket{sink="erp",le="+Inf"} 2"#,
        r#"hookrelay_backlog{sink="erp"} 1"#,
        r#"hookrelay_breaker_open{sink="(other)"} 0"#,
        r#"hookrelay_signals_open{code="ingress-payload-too-large",severity="warning"} 1"#,
    ] {
        assert!(
            metrics_text.lines().any(|line| line == expected_line),
            "/metrics has no line `{expected_line}`"
        );
    }
    assert_eq!(metrics_text.matches("\nhookrelay_backlog{").count(), 201);

    server.installation.write_file("metrics.txt", &metrics_text);
    let metrics_file = File::open(server.installation.path("metrics.txt")).unwrap();
    run_promtool(Command::new("promtool").args(["check", "metrics"]).stdin(metrics_file));
    let rules_path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy/prometheus/rules.yml");
    run_promtool(Command::new("promtool").args(["check", "rules"]).arg(&rules_path));
    let rules = std::fs::read_to_string(rules_path).unwrap();
    let words = rules.split(|c: char| !c.is_alphanumeric() && c != '_');
    for metric_name in words.filter(|word| word.starts_with("hookrelay_")) {
        assert!(
            metrics_text.contains(&format!("\n{metric_name}")),
            "rules.yml uses {metric_name}, which /metrics does not export"
        );
    }
}
