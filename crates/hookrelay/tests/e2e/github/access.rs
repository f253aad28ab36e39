//! Authentication with Apps, tokens and `gh`; rate limits; and the restrictions on a token without
//! `admin`.

use std::os::unix::fs::PermissionsExt;

use reqwest::Method;
use serde_json::json;

use super::fixture::{GITHUB_TOKEN, GithubFixture};
use crate::harness::MockReceiver;

#[tokio::test]
async fn app_activation_token_renewal_and_key_replacement() {
    let fixture = GithubFixture::start().await;
    fixture.github.set_state(json!({ "pageSize": 1, "token": "none" })).await;
    let register_output = fixture.run_cli_expecting_success("github app register --org Acme").await;
    assert!(
        register_output
            .contains(&format!("{}/organizations/acme/settings/apps/new?", fixture.github.url))
    );
    let write_new_key = async |file_name| {
        let key = fixture.github.send_control_command("newKey", json!({})).await;
        fixture.server.installation.write_file(
            file_name,
            format!("\u{feff}{}", key.as_str().unwrap().replace('\n', "\r\n")),
        );
    };
    write_new_key("first.pem").await;
    fixture
        .run_cli_expecting_error(
            "github app activate --id 43 --key first.pem",
            &["401", "App's id"],
        )
        .await;
    fixture
        .run_cli_expecting_error("github app activate --id 42 --key hookrelay.toml", &["RSA"])
        .await;
    let output =
        fixture.run_cli_expecting_success("github app activate --id 42 --key first.pem").await;
    assert!(output.contains("/apps/acme-relay/installations/new"), "{output}");

    fixture.run_cli_expecting_success("source add shop github --repo acme/shop --sink out").await;
    assert_eq!(fixture.github.count_requests("access_tokens").await, 1);
    fixture
        .run_cli_expecting_error(
            "source add x github --repo third/x --sink out",
            &["third", "/apps/acme-relay/installations/new"],
        )
        .await;
    fixture.github.set_state(json!({ "installationTokens": [] })).await;
    fixture.server.installation.write_file("fleet.toml", "owner = 'acme'\n[profiles.stars]");
    assert!(fixture.run_cli_expecting_success("github fleet apply").await.contains("1 changed"));
    assert_eq!(fixture.github.count_requests("access_tokens").await, 2);

    fixture.github.set_state(json!({ "appKeys": [], "installationTokens": [] })).await;
    fixture.run_cli_expecting_error("github verify shop", &["replace-key"]).await;
    write_new_key("second.pem").await;
    fixture.run_cli_expecting_success("github app replace-key --key second.pem").await;
    fixture.run_cli_expecting_error("github app replace-key --key first.pem", &["401"]).await;
    fixture.run_cli_expecting_success("github verify").await;
}

#[tokio::test]
async fn gh_is_used_only_with_flag_and_has_no_fallback() {
    let mut fixture = GithubFixture::start().await;
    let bin_directory = fixture.server.installation.path("bin");
    std::fs::create_dir(&bin_directory).unwrap();
    fixture.server.installation.env.insert("PATH".into(), bin_directory.to_str().unwrap().into());
    let add_command = "source add shop github --repo acme/shop --sink out";
    fixture.run_cli_expecting_error(&format!("{add_command} --gh"), &["`gh`", "install"]).await;

    let gh_script = format!(
        "#!/bin/sh\n[ \"$*\" = 'auth token --hostname 127.0.0.1' ] && echo {GITHUB_TOKEN}\n"
    );
    fixture.server.installation.write_file("bin/gh", gh_script);
    std::fs::set_permissions(bin_directory.join("gh"), PermissionsExt::from_mode(0o700)).unwrap();
    fixture.run_cli_expecting_error(add_command, &["--gh"]).await;
    assert_eq!(fixture.github.count_requests("").await, 0);
    fixture.server.installation.env.remove("GITHUB_TOKEN");
    fixture.run_cli_expecting_success(&format!("{add_command} --gh")).await;
    assert_eq!(fixture.server.get("/github/accounts").await.expect_status(200), json!([]));
    fixture.run_cli_expecting_success("github login --gh").await;
    assert!(fixture.run_cli_expecting_success("github list").await.contains("by itself"));
    fixture.run_cli_expecting_success("github logout").await;
    fixture.run_cli_expecting_error("github sync", &["`default`", "github login"]).await;
}

#[tokio::test]
async fn waits_for_primary_and_secondary_rate_limits() {
    let fixture = GithubFixture::start().await;
    fixture.github.set_state(json!({ "primaryRateLimit": 5, "throttleEvery": 2 })).await;
    fixture
        .run_cli_expecting_success("source add shop github --token --repo acme/shop --sink out")
        .await;
    assert!(
        fixture.github.count_requests(" 403").await > 0
            && fixture.github.count_requests(" 429").await > 0
    );
    assert_eq!(fixture.github.list_hooks().await.len(), 1);

    // A long `retry-after` is returned as an error, and no request is sent until it has elapsed.
    let fault = json!({ "method": "GET", "pathSuffix": "/hooks", "status": 403, "headers": { "retry-after": 900 } });
    fixture.github.set_state(json!({ "primaryRateLimit": null, "faults": [fault] })).await;
    let (initial_request_count, auth) = (
        fixture.github.count_requests("").await,
        json!({ "token": GITHUB_TOKEN, "server": fixture.github.url }),
    );
    for _ in 0..2 {
        let response =
            fixture.server.post("/github/hooks/shop/sync", json!({ "auth": auth })).await;
        response.expect_error(503, "github_limited");
    }
    assert_eq!(fixture.github.count_requests("").await, initial_request_count + 1);
}

#[tokio::test]
async fn provision_grant_installs_hooks_but_cannot_target_other_servers() {
    let (fixture, other_server) =
        (GithubFixture::start_with_hook().await, MockReceiver::start().await);
    let (token, read_token) =
        (fixture.create_token(&["provision"]).await, fixture.create_token(&["read"]).await);
    let post_with_token =
        async |path: &str, body| fixture.send_request(&token, Method::POST, path, body).await;
    let build_hook_body = |auth| json!({ "name": "new", "repo": "acme/shop", "auth": auth });
    fixture
        .send_request(&read_token, Method::POST, "/github/hooks", build_hook_body(json!({})))
        .await
        .expect_status(403);

    let (http_url, https_url) =
        (other_server.url(""), other_server.url("").replace("http:", "https:"));
    post_with_token("/github/hooks", build_hook_body(json!({ "token": "x", "server": http_url })))
        .await
        .expect_status(400);
    let message = post_with_token(
        "/github/hooks",
        build_hook_body(json!({ "token": "x", "server": https_url })),
    )
    .await
    .expect_error(409, "github_refused");
    assert!(message.contains("admin token"), "{message}");
    post_with_token(
        "/github/hooks",
        build_hook_body(json!({ "account": "default", "server": https_url })),
    )
    .await
    .expect_status(400);
    let moved_account = json!({ "token": "x", "server": https_url });
    fixture
        .send_request(&token, Method::PUT, "/github/accounts/default", moved_account)
        .await
        .expect_status(409);
    fixture
        .send_request(&token, Method::DELETE, "/github/accounts/default", json!({}))
        .await
        .expect_status(403);
    post_with_token("/github/hooks/shop/adopt", json!({ "org": "acme" })).await.expect_status(403);
    // Not even an admin can send a hook's secret to another server.
    let auth = json!({ "auth": { "token": "x", "server": http_url } });
    fixture.server.post("/github/hooks/shop/sync", auth).await.expect_status(400);
    let redirect = json!({ "method": "GET", "pathSuffix": "/hooks", "status": 301, "headers": { "location": http_url } });
    fixture.github.set_state(json!({ "faults": [redirect] })).await;
    post_with_token("/github/hooks/shop/sync", json!({})).await.expect_status(409);
    assert!(other_server.requests().is_empty());

    post_with_token("/github/hooks?preview=true", build_hook_body(json!({})))
        .await
        .expect_status(400);
    assert_eq!(fixture.github.list_hooks().await.len(), 1);
    assert_eq!(
        post_with_token("/github/hooks", build_hook_body(json!({}))).await.expect_status(200)["state"],
        "changed"
    );
    assert_eq!(fixture.github.emit_push(1).await, json!([200, 200]));
}
