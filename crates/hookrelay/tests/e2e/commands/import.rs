//! Imports the configs of other relays, and sends requests in those relays' formats.

use reqwest::Method;
use serde_json::json;

use super::*;

const ROUTES_JSONC: &str = include_str!("fixtures/routes.jsonc");
const SOURCES_JSON: &str = include_str!("fixtures/sources.json");
const DOTENV: &str = include_str!("fixtures/variables.env");

/// Writes `contents` to `file_name`, with the placeholder sink URL `http://127.0.0.1:9` replaced by
/// the URL of `receiver`, and imports it as `hookrelay.toml`. Returns the warnings printed to
/// stderr.
async fn import_config(
    installation: &Installation,
    file_name: &str,
    contents: &str,
    receiver: &MockReceiver,
) -> String {
    installation.write_file(file_name, contents.replace("http://127.0.0.1:9", &receiver.url("")));
    let output = run_cli_capturing_output(installation, &format!("import {file_name}"), "").await;
    installation.write_file("hookrelay.toml", output.stdout);
    run_cli_expecting_success(installation, "check").await;
    output.stderr
}

/// Creates an installation whose `.env` defines the variables that `ROUTES_JSONC` references.
async fn create_installation_for_routes_jsonc(receiver: &MockReceiver) -> Installation {
    let (installation, url) = (Installation::new().await, receiver.url(""));
    let url_variables = format!("TEAM_URL={url}/api/webhooks/1/a\nARCHIVE_URL={url}/archive\n");
    installation
        .write_file(".env", url_variables + "HMAC_SITE=new\nHMAC_SITE_OLD=old\nARCHIVE_KEY=key\n");
    installation
}

async fn assert_imported_github_source_delivers(server: &TestServer, receiver: &MockReceiver) {
    let post_issue_event = async |secret: &str, action: &str| {
        let body = json!({ "action": action, "issue": { "number": 1, "title": "A" } }).to_string();
        let signature = format!("sha256={}", compute_hmac_sha256_hex(secret, &body));
        let headers = [
            ("x-github-event", "issues"),
            ("x-github-delivery", action),
            ("x-hub-signature-256", &signature),
        ];
        server.post_webhook("/hook/github/old-github-slug-0123456789", &headers, body).await
    };
    post_issue_event("wrong", "opened").await.expect_status(401);
    assert_eq!(post_issue_event("new", "closed").await.expect_status(200)["queued"], 0);
    assert_eq!(post_issue_event("old", "opened").await.expect_status(200)["queued"], 1);
    // This receiver also gets the alert about the wrong secret, possibly before the delivery.
    let find_archive_request =
        async || receiver.requests().into_iter().find(|request| request.path == "/archive");
    let request = crate::harness::wait_until("the delivery", find_archive_request).await;
    assert_eq!(request.json()["data"]["subscription"], "github:acme/site");
    let signature = format!("sha256={}", compute_hmac_sha256_hex("key", &request.body));
    assert_eq!(request.header("x-hookrelay-signature-256"), signature);
}

#[tokio::test]
async fn routes_jsonc_import_preserves_private_urls_and_settings() {
    let receiver = MockReceiver::start().await;
    let installation = create_installation_for_routes_jsonc(&receiver).await;
    let warnings = import_config(&installation, "routes.jsonc", ROUTES_JSONC, &receiver).await;
    for expected_substring in ["`subs.status.colour`", "`pager`", "smtp.listen", "acme/site"] {
        assert!(warnings.contains(expected_substring), "{expected_substring}: {warnings}");
    }
    let config = std::fs::read_to_string(installation.path("hookrelay.toml")).unwrap();
    for expected_substring in [r#"{ events = "90d", payloads = "30d" }"#, r#"cooldown = "1h 30m""#]
    {
        assert!(config.contains(expected_substring), "{config}");
    }

    let server = installation.start_server().await;
    assert_imported_github_source_delivers(&server, &receiver).await;
    let disabled_source_response =
        server.post_webhook("/hook/statuspage/old-status-slug-0123456789", &[], "{}").await;
    assert_eq!(disabled_source_response.status, 204);
    let post_email = async |sender: &str| {
        let (path, subject_and_body) =
            ("/hook/email/00112233445566778899aabbccddeeff", "Subject: Down\r\n\r\nA");
        server
            .post_webhook(
                path,
                &[("x-envelope-from", sender)],
                format!("From: {sender}\r\n{subject_and_body}"),
            )
            .await
    };
    post_email("a@other.example.com").await.expect_status(403);
    assert_eq!(post_email("a@status.example.com").await.expect_status(200)["queued"], 1);
}

#[tokio::test]
async fn import_applies_to_running_server() {
    let receiver = MockReceiver::start().await;
    let server =
        create_installation_for_routes_jsonc(&receiver).await.with_config("").start_server().await;
    let installation = &server.installation;
    installation
        .write_file("routes.jsonc", ROUTES_JSONC.replace("http://127.0.0.1:9", &receiver.url("")));
    let warnings =
        run_cli_capturing_output(installation, "import routes.jsonc --apply -y", "").await.stderr;
    assert!(warnings.contains("public_url = ") && warnings.contains("alerts"), "{warnings}");
    assert_imported_github_source_delivers(&server, &receiver).await;
    assert_eq!(
        run_cli_expecting_success(installation, "import routes.jsonc --apply -y").await,
        "Nothing to change.\n"
    );
    installation.write_file("sources.json", SOURCES_JSON);
    run_cli_expecting_error(installation, "import sources.json --apply -y", "SIGNING_SECRET").await;
}

#[tokio::test]
async fn sources_json_import_preserves_inbound_and_outbound_protocol() {
    let (installation, receiver) = (Installation::new().await, MockReceiver::start().await);
    installation.write_file(
        ".env",
        "SIGNING_SECRET=key\nMAX_ATTEMPTS=2\nBASE_DELAY_MS=10\nTIMEOUT_MS=50000",
    );
    assert!(
        import_config(&installation, "sources.json", SOURCES_JSON, &receiver)
            .await
            .contains("`shop-3`")
    );
    let server = installation.start_server().await;
    let post_event =
        async |body| post_signed_event(&server, "/hooks/shop", "old-shop-secret", body).await;

    let first_response = post_event(r#"{"id":"e1","type":"order.paid"}"#).await.expect_status(202);
    assert_eq!(
        first_response,
        json!({ "ok": true, "eventId": "e1", "queued": 1, "duplicate": false })
    );
    let duplicate_response =
        post_event(r#"{"id":"e1","type":"order.paid","try":2}"#).await.expect_status(202);
    assert_eq!(
        duplicate_response,
        json!({ "ok": true, "eventId": "e1", "queued": 0, "duplicate": true })
    );
    let request = &receiver.wait_for_requests(1).await[0];
    let (timestamp, signature) = request.header("x-signature")[2..].split_once(",v1=").unwrap();
    assert_eq!(
        signature,
        compute_hmac_sha256_hex("key", [timestamp.as_bytes(), b".", &request.body].concat())
    );
    assert_eq!([&request.path, request.header("x-event-id")], ["/all", "e1"]);

    let now_seconds = get_unix_seconds();
    let signature = format!(
        "t={now_seconds},v1={}",
        compute_hmac_sha256_hex("old-shop-secret", format!(r#"{now_seconds}.{{"id":"e1"}}"#))
    );
    let headers = [("x-signature", signature.as_str()), ("x-event-id", "e2")];
    let header_id_response =
        server.post_webhook("/hooks/shop", &headers, r#"{"id":"e1"}"#).await.expect_status(202);
    assert_eq!(
        (&header_id_response["eventId"], &header_id_response["duplicate"]),
        (&json!("e2"), &json!(false))
    );
    server.wait_for_stats(json!({ "delivered": 2 })).await;

    receiver.respond_with(|_| 500);
    assert_eq!(post_event(r#"{"type":"refund.made"}"#).await.expect_status(202)["queued"], 2);
    server.wait_for_stats(json!({ "dead": 2 })).await;
    assert_eq!(receiver.requests().len(), 6);
}

#[tokio::test]
async fn dotenv_import_preserves_inbound_signatures() {
    let (installation, receiver) = (Installation::new().await, MockReceiver::start().await);
    assert!(import_config(&installation, ".env", DOTENV, &receiver).await.contains("PORT"));
    let config = run_cli_expecting_success(&installation, "import .env").await;
    assert!(!config.contains("old"), "{config}");
    for expected_substring in
        [r#"["email", "slack", "telegram"]"#, r#"attempts = 4, first = "1s 500ms", max = "1m""#]
    {
        assert!(config.contains(expected_substring), "{config}");
    }

    // Only the Slack URL can point at a local receiver, so disable the other sinks.
    let slack_only_env = DOTENV.replace("RESEND", "# ").replace("TELEGRAM", "# ");
    assert!(
        import_config(&installation, ".env", &slack_only_env, &receiver)
            .await
            .contains("sink `email`")
    );
    let server = installation.start_server().await;
    server.post_webhook("/hooks/shop", &[], "{}").await.expect_status(401);
    let signature = compute_hmac_sha256_hex("old-shared-secret", "{}");
    server
        .post_webhook("/hooks/shop", &[("x-signature", &signature)], "{}")
        .await
        .expect_status(202);
    assert_eq!(receiver.wait_for_requests(1).await[0].path, "/services/T1/B1/old");
}

/// In the invalid inputs, `hush` is a sentinel secret that no error message may contain.
#[tokio::test]
async fn import_reports_unauthenticated_sources_and_invalid_input_without_secrets() {
    let installation = Installation::new_sqlite();
    installation.write_file("old.env", "WEBHOOK_SECRET=\nSLACK_WEBHOOK_URL=http://127.0.0.1:9/a");
    let output = run_cli_capturing_output(&installation, "import old.env", "").await;
    assert!(
        output.stdout.contains("unauthenticated = true") && output.stderr.contains("anyone"),
        "{output:?}"
    );
    for (file_name, contents, expected_substring) in [
        ("a.env", "webhook_secret=hush\nRETRY_MAX_ATTEMPTS=1", "WEBHOOK_SECRET"),
        ("a.env", "WEBHOOK_SECRET=${hush}", "single quotes"),
        ("a.env", "RETRY_MAX_ATTEMPTS=1,000", "RETRY_MAX_ATTEMPTS"),
        ("a.env", "WEBHOOK_SECRET=hush\nPORT=70000", "65535"),
        ("a.env", "PORT=3000\nADMIN_TOKEN=hush", "sources.json"),
        ("a.env", "OTHER=hush", "SLACK_WEBHOOK_URL"),
        ("a.json", "{\n\"a\": {\"secret\": \"hush\" ]", "line 2"),
        ("a.json", r#"{"a": {"targets": []}}"#, "`secret`"),
        ("a.json", r#"{"a": "hush"}"#, "`targets`"),
        ("a.json", r#"{"a": {"secret": "hush", "targets": ["hush"]}}"#, "sinks.a-1.url"),
        ("a.json", &"[".repeat(100_000), "JSON"),
        ("a.jsonc", r#"{"subs": [], "retention": {"r2Days": "7"}}"#, "retention.r2Days"),
        ("a.json", "{“a”: 1}", "typographic"),
        ("a.jsonc", r#"{"subs": [], "retention": {"r2Days": 0}}"#, "retention.payloads"),
        ("a.jsonc", r#"{"subs": [{"name": "a"}]}"#, "subs.0"),
    ] {
        installation.write_file(file_name, contents);
        assert!(
            !run_cli_expecting_error(
                &installation,
                &format!("import {file_name}"),
                expected_substring
            )
            .await
            .contains("hush")
        );
    }
}

#[tokio::test]
async fn import_ignores_bom_and_crlf() {
    let installation = Installation::new_sqlite();
    for (file_name, contents) in
        [("a.jsonc", ROUTES_JSONC), ("a.json", SOURCES_JSON), ("a.env", DOTENV)]
    {
        installation.write_file(file_name, contents);
        let expected_config =
            run_cli_expecting_success(&installation, &format!("import {file_name}")).await;
        installation.write_file(file_name, format!("\u{feff}{}", contents.replace('\n', " \r\n")));
        assert_eq!(
            run_cli_expecting_success(&installation, &format!("import {file_name}")).await,
            expected_config
        );
    }
}

async fn get_status_with_token(server: &TestServer, token: &str, path: &str) -> u16 {
    TestResponse::send(server.request(Method::GET, path).bearer_auth(token)).await.status
}

#[tokio::test]
async fn sources_json_import_preserves_port_and_admin_token() {
    let (installation, receiver) = (Installation::new().await, MockReceiver::start().await);
    for (token, expected_warning) in [("", "is not set"), ("short", "is not imported")] {
        installation.write_file(".env", format!("SIGNING_SECRET=key\nADMIN_TOKEN={token}"));
        let warnings = import_config(&installation, "sources.json", SOURCES_JSON, &receiver).await;
        assert!(warnings.contains(&format!("ADMIN_TOKEN {expected_warning}")), "{warnings}");
    }
    installation.write_file(".env", "SIGNING_SECRET=key\nADMIN_TOKEN=old-admin-token\nPORT=4100");
    import_config(&installation, "sources.json", SOURCES_JSON, &receiver).await;
    let config = std::fs::read_to_string(installation.path("hookrelay.toml")).unwrap();
    assert!(config.contains(r#"listen = "0.0.0.0:4100""#), "{config}");
    assert!(!config.contains("old-admin-token") && !config.contains("env_file"), "{config}");

    // The installation's `HOOKRELAY_LISTEN` overrides `listen`.
    let server = installation.start_server().await;
    assert_eq!(get_status_with_token(&server, "old-admin-token", "/tokens").await, 200);
    assert_eq!(get_status_with_token(&server, "old-admin-tokeN", "/stats").await, 401);
    let new_token = json!({ "name": "imported-admin", "grants": ["read"] });
    server.post("/tokens", new_token).await.expect_error(409, "conflict");
    server.reload_config("listen = '0.0.0.0:4100'").await;
    assert_eq!(get_status_with_token(&server, "old-admin-token", "/stats").await, 401);
}

#[tokio::test]
async fn imported_replay_token_replays_but_is_not_an_admin() {
    let (installation, receiver) = (Installation::new().await, MockReceiver::start().await);
    let variables = "WEBHOOK_REPLAY_TOKEN=old-replay-token\nSLACK_WEBHOOK_URL=http://127.0.0.1:9/a";
    import_config(&installation, "production.env", variables, &receiver).await;
    let server = installation.start_server().await;
    receiver.respond_with(|_| 400);
    server.post_webhook("/hooks/shop", &[], "{}").await.expect_status(202);
    server.wait_for_stats(json!({ "dead": 1 })).await;
    receiver.respond_with(|_| 200);

    let send_with_token = async |method, path: &str| {
        TestResponse::send(server.request(method, path).bearer_auth("old-replay-token")).await
    };
    let dead_letters = send_with_token(Method::GET, "/dead-letter").await.expect_status(200);
    let delivery_id = dead_letters["items"][0]["id"].as_str().unwrap();
    let replay_path = format!("/dead-letter/{delivery_id}/replay");
    send_with_token(Method::POST, &replay_path).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    send_with_token(Method::GET, "/tokens").await.expect_status(403);
}

#[tokio::test]
async fn routes_jsonc_import_reads_dev_vars_in_its_directory() {
    let receiver = MockReceiver::start().await;
    let installation = create_installation_for_routes_jsonc(&receiver).await;
    std::fs::create_dir(installation.path("worker")).unwrap();
    std::fs::rename(installation.path(".env"), installation.path("worker/.dev.vars")).unwrap();
    let warnings =
        import_config(&installation, "worker/routes.jsonc", ROUTES_JSONC, &receiver).await;
    assert!(warnings.contains(".dev.vars") && !warnings.contains("not set"), "{warnings}");
    assert_imported_github_source_delivers(&installation.start_server().await, &receiver).await;
}
