//! Tests of the `smtp` sink against aiosmtpd.

use std::process::Stdio;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
    time::timeout,
};

use super::{build_edge_case_events, build_source_config, post_event};
use crate::{
    harness::{Installation, TIMEOUT, TestServer, get_tool_path},
    providers::assert_contains_all,
};

struct MockMailServer {
    installation: Installation,
    port: Value,
    stdout_lines: Lines<BufReader<ChildStdout>>,
    _process: Child,
}

impl MockMailServer {
    async fn start(scheme: &str) -> Self {
        let installation = Installation::new().await;
        let certified_key = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        installation.write_file("cert.pem", certified_key.cert.pem());
        installation.write_file("key.pem", certified_key.signing_key.serialize_pem());
        let mut process = Command::new(get_tool_path("venv/bin/python"))
            .args(["-c", include_str!("mail_server.py"), scheme])
            .current_dir(installation.path(""))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let stdout_lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut mail_server =
            Self { installation, port: Value::Null, stdout_lines, _process: process };
        mail_server.port = mail_server.read_json_line().await;
        mail_server
    }

    /// Reads the next JSON line that `mail_server.py` prints.
    async fn read_json_line(&mut self) -> Value {
        let line = timeout(TIMEOUT, self.stdout_lines.next_line())
            .await
            .expect("timed out waiting for output from aiosmtpd");
        serde_json::from_str(&line.unwrap().expect("aiosmtpd exited")).unwrap()
    }

    /// Returns the TOML for an SMTP sink. The host and port are appended to `url_prefix`, and
    /// `@example.com` to each name in `recipients`. A sink named `untrusted` has no CA certificate.
    fn build_sink_config(&self, name: &str, url_prefix: &str, recipients: &[&str]) -> String {
        let recipients: Vec<_> =
            recipients.iter().map(|name| format!("{name}@example.com")).collect();
        let ca_setting = if name == "untrusted" { "" } else { "tls.ca.file = 'cert.pem'" };
        format!(
            "[sinks.{name}]\ntype = 'smtp'\nurl = '{url_prefix}127.0.0.1:{}'\nfrom = 'relay@example.com'
            to = {recipients:?}\nrate = '100/s'\nretry.first = '1ms'\n{ca_setting}\n",
            self.port
        )
    }

    async fn start_relay(&self, sink_configs: &[String]) -> TestServer {
        self.installation
            .clone()
            .with_config(&(sink_configs.concat() + &build_source_config(&["out"])))
            .start_server()
            .await
    }
}

/// Asserts that a test send to `sink_name` fails without leaking a secret, and returns the result.
async fn run_failing_sink_test(server: &TestServer, sink_name: &str) -> Value {
    let result =
        server.post(&format!("/sinks/{sink_name}/test"), json!({})).await.expect_status(200);
    assert!(result["delivered"] == false && !result.to_string().contains("SECRET"), "{result}");
    result
}

#[tokio::test]
async fn email_is_sent_over_starttls_and_tls_with_authentication() {
    for scheme in ["smtp", "smtps"] {
        let mut mail_server = MockMailServer::start(scheme).await;
        let url_prefix = format!("{scheme}://me:SECRETpass@");
        let sink_configs = [
            mail_server.build_sink_config("out", &url_prefix, &["ann", "bo"]),
            mail_server.build_sink_config("untrusted", &url_prefix, &["ann"]),
            mail_server.build_sink_config(
                "wrong",
                &format!("{scheme}://me:SECRETwrong@"),
                &["ann"],
            ),
        ];
        let server = mail_server.start_relay(&sink_configs).await;
        let untrusted_result = run_failing_sink_test(&server, "untrusted").await;
        assert_eq!(untrusted_result["attempt"]["errorKind"], "tls");
        assert_contains_all(&untrusted_result["advice"].to_string(), &["tls.ca"]);
        let wrong_password_result = run_failing_sink_test(&server, "wrong").await;
        assert_eq!(wrong_password_result["attempt"]["statusCode"], 535);
        assert_contains_all(&wrong_password_result["advice"].to_string(), &["credentials"]);

        post_event(&server, json!({ "title": "Café ☕", "body": "one\n\n.\n\n**two**" })).await;
        let email = mail_server.read_json_line().await;
        assert_eq!(email["to"], json!(["ann@example.com", "bo@example.com"]));
        assert_eq!(email["subject"], "Café ☕");
        assert_contains_all(email["text"].as_str().unwrap(), &["one", "\n.\r\n", "two"]);
        server.wait_for_stats(json!({ "delivered": 1 })).await;
        let events = server.get("/events").await.json();
        let attempt = &events[0]["deliveries"][0]["recentAttempts"][0];
        assert_eq!(attempt["statusCode"], 250);
        assert_eq!(attempt["reply"], "2.0.0 Queued as 42");
    }
}

#[tokio::test]
async fn starttls_is_required_and_edge_case_events_are_accepted() {
    let mut mail_server = MockMailServer::start("smtp+plain").await;
    let sink_configs = [
        mail_server.build_sink_config("out", "smtp+plain://", &["ann"]),
        mail_server.build_sink_config("strict", "smtp://me:SECRETpass@", &["ann"]),
        mail_server.build_sink_config("no-recipient", "smtp+plain://", &["unknown"]),
    ];
    let server = mail_server.start_relay(&sink_configs).await;
    let attempt = &run_failing_sink_test(&server, "strict").await["attempt"];
    assert_eq!(attempt["errorKind"], "tls");
    assert_contains_all(&attempt["error"].to_string(), &["STARTTLS"]);
    let attempt = &run_failing_sink_test(&server, "no-recipient").await["attempt"];
    assert_eq!(attempt["statusCode"], 550);
    assert_contains_all(&attempt.to_string(), &["unknown@example.com"]);
    for event in build_edge_case_events() {
        post_event(&server, event).await;
        assert_eq!(mail_server.read_json_line().await["to"], json!(["ann@example.com"]));
    }
    server.wait_for_stats(json!({ "delivered": build_edge_case_events().len() })).await;
}

#[tokio::test]
async fn rejected_recipients_are_reported_and_others_receive_one_copy() {
    let mut mail_server = MockMailServer::start("smtp+plain").await;
    let sink_config = mail_server.build_sink_config(
        "out",
        "smtp+plain://",
        &["ann", "unknown", "greylisted", "full"],
    );
    let server = mail_server.start_relay(&[sink_config]).await;
    for title in ["First", "Second"] {
        post_event(&server, json!({ "title": title })).await;
        let email = mail_server.read_json_line().await;
        assert_eq!(email["subject"], title);
        assert_eq!(email["to"], json!(["ann@example.com", "greylisted@example.com"]));
    }
    server.wait_for_stats(json!({ "delivered": 2 })).await;
    let error = server.get("/deliveries").await.json()[0]["lastError"].to_string();
    assert_contains_all(&error, &["unknown@example.com: 550 5.1.1", "full@example.com: 452 4.2.2"]);
    server.wait_for_log_entry(json!({ "signal": "recipient-refused" })).await;
}

#[tokio::test]
async fn connection_is_reused_per_login_and_reconnect_counts_no_attempt() {
    let mut mail_server = MockMailServer::start("smtp").await;
    let sink_configs = [
        mail_server.build_sink_config("out", "smtp://me:SECRETpass@", &["ann"]),
        mail_server.build_sink_config("wrong", "smtp://me:SECRETwrong@", &["ann"]),
    ];
    let server = mail_server.start_relay(&sink_configs).await;
    // The mock server accepts three messages per connection. Each case is a subject and its
    // expected position on the connection.
    let cases = [("A", 1), ("B", 2), ("C", 3), ("Disconnect", 1), ("D", 1), ("Last", 2)];
    for (index, (title, expected_position)) in cases.into_iter().enumerate() {
        post_event(&server, json!({ "title": title })).await;
        let email = mail_server.read_json_line().await;
        assert_eq!(
            (&email["subject"], &email["position"]),
            (&json!(title), &json!(expected_position))
        );
        server.wait_for_stats(json!({ "delivered": index + 1 })).await;
    }
    assert_eq!(run_failing_sink_test(&server, "wrong").await["attempt"]["statusCode"], 535);
    let deliveries = server.get("/deliveries").await.json();
    assert!(
        deliveries.as_array().unwrap().iter().all(|delivery| delivery["attempts"] == 1),
        "{deliveries}"
    );
    assert_eq!(mail_server.read_json_line().await, "QUIT");
}

#[tokio::test]
async fn shutdown_does_not_wait_for_stalled_mail_server() {
    let mut mail_server = MockMailServer::start("smtp+plain").await;
    let server = mail_server
        .start_relay(&[mail_server.build_sink_config("out", "smtp+plain://", &["ann"])])
        .await;
    post_event(&server, json!({ "title": "Stall" })).await;
    mail_server.read_json_line().await;
    let _restarted_server = server.restart(Signal::TERM).await;
    assert_eq!(mail_server.read_json_line().await["subject"], "Stall");
}
