//! Config validation, startup, reload and shutdown.

use std::time::Duration;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

use super::support::*;
use crate::harness::{
    ADMIN_TOKEN, Installation, MockReceiver, MockResponse, TestResponse, TestServer,
    wait_for_signal,
};

#[tokio::test]
async fn second_process_on_the_data_directory_fails_to_start() {
    let server = Installation::new_sqlite()
        .with_config(&build_unauthenticated_source_config(&[]))
        .start_server()
        .await;
    let second_process = server.installation.run_command(&["serve"]).await;
    let message = String::from_utf8_lossy(&second_process.stderr);
    assert_eq!(second_process.status.code(), Some(1));
    assert!(message.contains("hookrelay-data") && message.contains("process"), "{message}");
    post_webhook_event(&server, "still served").await;
}

#[tokio::test]
async fn invalid_config_reports_line_and_hint_and_prevents_startup() {
    let installation = Installation::new_sqlite()
        .with_config(&build_single_route_config("http://127.0.0.1:1/", ""));
    let check_output = installation.run_command(&["check"]).await;
    assert!(check_output.status.success());
    assert!(String::from_utf8_lossy(&check_output.stdout).contains("1 source, 1 sink"));

    installation
        .write_file("hookrelay.toml", "[sources.shop]\nsinks = []\nsecert = 'do-not-show-me'\n");
    for command in ["check", "serve"] {
        let output = installation.run_command(&[command]).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && !message.contains("do-not-show-me"));
        assert!(message.contains("hookrelay.toml:3") && message.contains("`secret`"), "{message}");
    }
}

#[tokio::test]
async fn loads_secrets_from_env_file_and_dotenv_and_reloads_changed_files() {
    let config = "[sources.in]\nscheme = 'bearer'\n\
                  secret = [{ env = 'OWN' }, { file = 'secret.txt' }, { env = 'DOTTED' }]";
    let installation = Installation::new().await.with_config(config).with_env("OWN", "from-env");
    installation.write_file("secret.txt", "\u{feff}from-file\r\n");
    installation.write_file(".env", "OWN=overridden\r\nDOTTED='from-dotenv'\r\n");
    let server = installation.start_server().await;
    let post_with_secret = async |secret: &str| {
        server
            .post_webhook("/hooks/in", &[("authorization", &format!("Bearer {secret}"))], "{}")
            .await
            .status
    };
    for secret in ["from-env", "from-file", "from-dotenv"] {
        assert_eq!(post_with_secret(secret).await, 200, "{secret}");
    }
    assert_eq!(post_with_secret("overridden").await, 401);

    server.trigger_reload(|| installation.write_file("secret.txt", "rotated")).await;
    assert_eq!(
        (post_with_secret("rotated").await, post_with_secret("from-file").await),
        (200, 401)
    );
}

#[tokio::test]
async fn reloads_on_sighup_or_valid_edit_and_ignores_invalid_edit() {
    let (server, receiver) = start_server_and_receiver("").await;
    server.trigger_reload(|| server.send_signal(Signal::HUP)).await;
    server.reload_config(&build_single_route_config(&receiver.url("/edited"), "")).await;
    server
        .installation
        .write_file("hookrelay.toml", build_unauthenticated_source_config(&["missing"]));
    server.wait_for_log_entry(json!({ "signal": "config-rejected" })).await;

    post_webhook_event(&server, "{}").await;
    assert_eq!(receiver.wait_for_requests(1).await[0].path, "/edited");
}

#[tokio::test]
async fn renaming_preserves_pending_deliveries_and_dedupe_keys() {
    let receiver = MockReceiver::start().await;
    let build_config = |source_name: &str, sink_name: &str, rename_settings: [&str; 2]| {
        let sink_config = build_sink_config(
            sink_name,
            &receiver.url(&format!("/{sink_name}")),
            rename_settings[1],
        );
        format!(
            "{sink_config}[sources.{source_name}]\nunauthenticated = true\nsinks = ['{sink_name}']\n{}",
            rename_settings[0]
        )
    };
    let server = TestServer::start(&build_config("in", "out", ["", ""])).await;
    server.post("/sinks/out/pause", json!({})).await.expect_status(200);
    let event_id = post_webhook_event(&server, r#"{"id":1}"#).await;

    server
        .reload_config(&build_config(
            "shop",
            "erp",
            ["renamed_from = 'in'", "renamed_from = 'out'"],
        ))
        .await;
    let duplicate_response =
        server.post_webhook("/hooks/shop", &[], r#"{"id":1}"#).await.expect_status(200);
    assert_eq!(duplicate_response["eventId"], event_id);
    server.post("/sinks/erp/resume", json!({})).await.expect_status(200);
    assert_eq!(wait_for_delivery(&server, &event_id, "erp", "delivered").await["source"], "shop");
    assert_eq!(receiver.requests()[0].path, "/erp");
}

#[tokio::test]
async fn deliveries_of_a_removed_sink_stay_pending_until_it_is_restored() {
    let (server, receiver) = start_server_and_receiver(FAST_RETRY_SETTING).await;
    receiver.respond_with(|_| 503);
    let event_id = post_webhook_event(&server, "{}").await;
    receiver.wait_for_requests(1).await;
    server.reload_config(&build_unauthenticated_source_config(&[])).await;
    let server = server.restart(Signal::TERM).await;
    server.wait_for_log_entry(json!({ "signal": "sink-missing" })).await;
    wait_for_delivery(&server, &event_id, "out", "pending").await;

    receiver.respond_with(|_| 200);
    server.reload_config(&build_single_route_config(&receiver.url("/"), "")).await;
    wait_for_delivery(&server, &event_id, "out", "delivered").await;
}

#[tokio::test]
async fn removed_paused_source_raises_a_signal_until_resumed() {
    let (server, receiver) = start_server_and_receiver("").await;
    server.post("/sources/in/pause", json!({})).await.expect_status(200);
    let event_id = post_webhook_event(&server, "{}").await;
    server.reload_config(&build_sink_config("out", &receiver.url("/"), "")).await;
    assert_eq!(wait_for_signal(&server, "source-missing", "open").await["source"], "in");

    server.post("/sources/in/resume", json!({})).await.expect_status(200);
    wait_for_delivery(&server, &event_id, "out", "delivered").await;
    wait_for_signal(&server, "source-missing", "resolved").await;
}

#[tokio::test]
async fn admin_listen_removes_the_api_from_the_public_address() {
    let server = TestServer::start(&format!(
        "admin_listen = '127.0.0.1:0'\n{}",
        build_unauthenticated_source_config(&[])
    ))
    .await;
    let admin_address = server.get_admin_address();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let request_admin_status = async |method, path: &str| {
        let request = client.request(method, format!("http://{admin_address}{path}"));
        TestResponse::send(request.bearer_auth(ADMIN_TOKEN)).await.status
    };

    post_webhook_event(&server, "{}").await;
    server.get("/ready").await.expect_status(200);
    server.get("/stats").await.expect_error(404, "not_found");
    server.post("/ingest", json!({})).await.expect_error(404, "not_found");
    assert_eq!(request_admin_status(Method::GET, "/stats").await, 200);
    assert_eq!(request_admin_status(Method::POST, "/hooks/in").await, 404);
}

#[tokio::test]
async fn routes_match_with_and_without_the_path_prefix() {
    let config = format!(
        "public_url = 'https://example.com/relay/'\n{}",
        build_unauthenticated_source_config(&[])
    );
    let server = TestServer::start(&config).await;
    for prefix in ["/relay", ""] {
        server.post_webhook(&format!("{prefix}/hooks/in"), &[], "{}").await.expect_status(200);
        server.get(&format!("{prefix}/health")).await.expect_status(200);
    }
    let page = server.get("/relay/events?limit=1").await;
    assert!(page.headers["link"].to_str().unwrap().starts_with("</relay/events?limit=1&cursor="));
}

#[tokio::test]
async fn sigterm_waits_for_attempts_in_flight_and_records_them() {
    let (mut server, receiver) = start_server_and_receiver("").await;
    receiver.respond_with(|_| MockResponse { delay: Duration::from_secs(2), ..200.into() });
    for number in 0..5 {
        post_webhook_event(&server, number).await;
    }
    receiver.wait_for_requests(5).await;
    assert!(server.stop(Signal::TERM).await.success());

    let stats = server.installation.start_server().await.get("/stats").await.expect_status(200);
    assert_eq!((&stats["delivered"], &stats["pending"]), (&json!(5), &json!(0)));
    assert_eq!(receiver.requests().len(), 5);
}

#[tokio::test]
async fn logs_and_api_responses_omit_secrets_and_slugs() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|request| {
        let echo = format!("{} {:?} {SECRET}", request.path, request.headers);
        MockResponse { body: echo.into(), ..400.into() }
    });
    let slug = "hidden-slug-0123456789";
    let slug_hash =
        hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, slug.as_bytes()));
    let path_and_query = "/hidden-path-0123456789?key=hidden-query";
    let config = [
        format!(
            "[sources.in]\nslug_hash = '{slug_hash}'\nscheme = 'bearer'\nsecret = 'hidden-token'"
        ),
        "sinks = ['out', 'down', 'log']\n[sinks.log]\ntype = 'log'".into(),
        build_sink_config(
            "out",
            &receiver.url(path_and_query),
            "auth = { bearer = 'hidden-bearer' }",
        ),
        "headers = { X-Key = 'hidden-header' }".into(),
        build_sink_config(
            "down",
            &format!("http://me:hidden-word@127.0.0.1:1{path_and_query}"),
            "retry.attempts = 1",
        ),
    ];
    let installation = Installation::new().await.with_config(&config.join("\n"));
    let server = installation.with_env("HOOKRELAY_LOG", "debug").start_server().await;
    let (path, auth_headers) =
        (format!("/hook/generic/{slug}"), [("authorization", "Bearer hidden-token")]);
    server.post_webhook("/hooks/in", &auth_headers, "{}").await.expect_error(404, "unknown_source");
    server
        .post_webhook(&format!("{path}x"), &auth_headers, "{}")
        .await
        .expect_error(404, "unknown_source");
    server
        .post_webhook(&path, &[("authorization", "Bearer hidden-guess")], "{}")
        .await
        .expect_error(401, "unverified");
    let event_id = expect_string(
        &server.post_webhook(&path, &auth_headers, "{}").await.expect_status(200)["eventId"],
    );
    server.wait_for_stats(json!({ "dead": 2, "delivered": 1 })).await;
    let dead_delivery = wait_for_delivery(&server, &event_id, "down", "dead").await;
    assert_eq!(dead_delivery["recentAttempts"][0]["errorKind"], "connect");
    server.wait_for_log_value("detail", &expect_string(&dead_delivery["lastError"])).await;

    let mut visible_output = server.log();
    for path in [&format!("/events/{event_id}"), "/events", "/deliveries", "/dead-letter"] {
        visible_output += &server.get(path).await.expect_status(200).to_string();
    }
    assert!(visible_output.contains("[redacted]"));
    assert!(
        ["hidden-", SECRET, ADMIN_TOKEN].iter().all(|secret| !visible_output.contains(secret)),
        "{visible_output}"
    );
}
