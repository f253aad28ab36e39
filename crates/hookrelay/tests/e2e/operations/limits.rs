use serde_json::json;

use super::{VALID_SECRET, build_github_source_config, get_list, post_github_event};
use crate::{
    cluster::nodes::assert_failure_contains,
    harness::{Installation, TestServer, wait_for_signal},
};

const TRUSTED_PROXY_CONFIG: &str = "trusted_proxies = ['127.0.0.0/8']\n";

#[tokio::test]
async fn failed_requests_have_separate_rate_limit() {
    let server = TestServer::start(
        &(TRUSTED_PROXY_CONFIG.to_owned()
            + &build_github_source_config(VALID_SECRET, "rate = '3/h'")),
    )
    .await;
    let mut failure_count = 0;
    let limited_response = loop {
        match post_github_event(&server, "a guess", 0, "192.0.2.1").await {
            response if response.status == 401 && failure_count < 20_000 => failure_count += 1,
            response => break response,
        }
    };
    assert!(
        limited_response.status == 429
            && failure_count >= 1000
            && limited_response.headers.contains_key("retry-after")
    );
    assert_eq!(post_github_event(&server, "a guess", 0, "192.0.2.2").await.status, 401);

    for number in 0..3 {
        post_github_event(&server, VALID_SECRET, number, "192.0.2.1").await.expect_status(200);
    }
    let limited_response = post_github_event(&server, VALID_SECRET, 3, "192.0.2.1").await;
    limited_response.expect_error(429, "rate_limited");
    let retry_after_seconds: u64 =
        limited_response.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!((1000..=1200).contains(&retry_after_seconds), "{retry_after_seconds}");
    wait_for_signal(&server, "ingress-rate-limited", "open").await;
    assert_eq!(get_list(&server, "/events").await.len(), 3);
}

#[tokio::test]
async fn allow_from_uses_forwarded_address_only_from_trusted_proxies() {
    let source_config = build_github_source_config(VALID_SECRET, "allow_from = ['192.0.2.0/24']");
    let server = TestServer::start(&source_config).await;
    post_github_event(&server, VALID_SECRET, 0, "192.0.2.1")
        .await
        .expect_error(403, "address_not_allowed");
    assert_eq!(get_list(&server, "/rejected").await[0]["address"], "127.0.0.1");

    server.reload_config(&format!("{TRUSTED_PROXY_CONFIG}{source_config}")).await;
    post_github_event(&server, VALID_SECRET, 1, "192.0.2.1").await.expect_status(200);
    post_github_event(&server, VALID_SECRET, 2, "192.0.2.1, 198.51.100.1")
        .await
        .expect_error(403, "address_not_allowed");
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 0);

    server
        .reload_config(&build_github_source_config(VALID_SECRET, "allow_from = ['198.51.100.1']"))
        .await;
    assert_eq!(server.post("/rejected/verify", json!({})).await.expect_status(200)["count"], 1);
}

#[tokio::test]
async fn unknown_route_creates_no_signal_or_rejected_request() {
    let server = TestServer::start(&build_github_source_config(VALID_SECRET, "")).await;
    assert_eq!(server.post_webhook("/hooks/other", &[], "{}").await.status, 404);
    assert!(
        get_list(&server, "/signals").await.is_empty()
            && get_list(&server, "/rejected").await.is_empty()
    );
}

#[tokio::test]
async fn invalid_setting_error_names_its_key() {
    let installation = Installation::new_sqlite();
    for (config, expected_substrings) in [
        ("retention = { payloads = '9d', events = '1w' }", ["retention.payloads: ", "`events`"]),
        ("retention = '30d'", ["retention: ", "table"]),
        ("trusted_proxies = ['proxy.example']", ["trusted_proxies", "network"]),
        (&build_github_source_config(VALID_SECRET, "allow_from = []"), ["allow_from: ", "empty"]),
    ] {
        installation.write_file("hookrelay.toml", config);
        assert_failure_contains(installation.run_command(&["check"]).await, &expected_substrings);
    }

    // Only a warning, because the sink may have been created through the API.
    installation.write_file("hookrelay.toml", "alerts.sinks = ['fone']\nsinks.phone.type = 'log'");
    let stderr = String::from_utf8(installation.run_command(&["check"]).await.stderr).unwrap();
    assert!(stderr.contains("alerts.sinks: ") && stderr.contains("`phone`"), "{stderr}");
}
