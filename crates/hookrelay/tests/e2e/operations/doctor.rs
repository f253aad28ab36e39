use serde_json::Value;

use super::{
    assert_doctor_finding, build_unauthenticated_source_config, build_webhook_sink_config,
    run_cli_expecting_success,
};
use crate::harness::{Installation, MockReceiver};

/// Runs `hookrelay doctor`. Returns whether it succeeded, and the status and check of each finding,
/// such as `ok store`.
async fn run_doctor(installation: &Installation) -> (bool, Vec<String>) {
    let output = installation.run_command(&["doctor", "--json"]).await;
    let findings: Vec<Value> =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert!(findings.iter().all(|finding| (finding["status"] == "ok") == finding["fix"].is_null()));
    assert!(!String::from_utf8_lossy(&output.stdout).contains("private-path"));
    let format_finding =
        |finding: &Value| format!("{} {}", finding["status"], finding["check"]).replace('"', "");
    (output.status.success(), findings.iter().map(format_finding).collect())
}

fn assert_has_findings(findings: &[String], expected_findings: &[&str]) {
    assert!(
        expected_findings
            .iter()
            .all(|expected_finding| findings.iter().any(|finding| finding == expected_finding)),
        "{findings:?}"
    );
}

#[tokio::test]
async fn doctor_reports_failures_before_and_after_server_start() {
    let (erp_receiver, pager_receiver) = (MockReceiver::start().await, MockReceiver::start().await);
    // A bound socket that does not listen refuses connections and reserves the port.
    let closed_socket = tokio::net::TcpSocket::new_v4().unwrap();
    closed_socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let unreachable_sink_config = build_webhook_sink_config(
        "unreachable",
        &format!("http://{}/private-path", closed_socket.local_addr().unwrap()),
        "",
    );
    let valid_config = build_unauthenticated_source_config("shop", &["erp"], "")
        + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "")
        + &build_webhook_sink_config("pager", &pager_receiver.url("/"), "");
    let installation = Installation::new().await.with_config(&format!(
        "public_url = '{}'\n{valid_config}{unreachable_sink_config}",
        erp_receiver.url("")
    ));

    let (has_passed, findings) = run_doctor(&installation).await;
    assert_has_findings(
        &findings,
        &["warning relay", "ok store", "warning alerts", "ok sink erp", "failed sink unreachable"],
    );
    assert!(
        !has_passed
            && erp_receiver.requests().is_empty()
            && !installation.path("hookrelay-data").exists()
    );

    let mut server = installation.start_server().await;
    assert_has_findings(
        &run_doctor(&installation).await.1,
        &["ok relay", "ok secrets", "ok clock", "failed public_url", "failed sink unreachable"],
    );
    server
        .reload_config(&format!(
            "public_url = '{}'\nalerts.sinks = ['pager']\n{valid_config}",
            server.url("")
        ))
        .await;
    let report = run_cli_expecting_success(&installation, &["doctor"]).await;
    assert_doctor_finding(&report, "ok", "alerts", "pager");
    assert_doctor_finding(&report, "warning", "public_url", &server.url(""));
    assert!(pager_receiver.requests().is_empty());

    server.stop(rustix::process::Signal::TERM).await;
    assert_has_findings(
        &run_doctor(&installation.clone().with_env("HOOKRELAY_KEY", &"0".repeat(64))).await.1,
        &["failed secrets"],
    );
    installation.write_file("hookrelay.toml", "[sources.shop]\nsecret = { env = 'UNSET' }");
    assert_eq!(run_doctor(&installation).await, (false, vec!["failed config".to_owned()]));
}
