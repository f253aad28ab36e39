use std::process::Stdio;

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::timeout,
};

use super::{DashboardClient, get_body_text, get_header};
use crate::harness::{
    ADMIN_TOKEN, Installation, TIMEOUT, TestResponse, TestServer, create_test_database,
    get_tool_path, wait_until,
};

const CONFIG: &str = "sources.shop = { unauthenticated = true, sinks = ['log'] }
                      sinks.log = { type = 'log' }";

#[tokio::test]
async fn requires_authentication_and_rejects_cross_origin_posts() {
    let server = TestServer::start(CONFIG).await;
    let anonymous_client = DashboardClient::new(&server.address);
    for path in ["", "overview", "events/x/raw", "health", "tokens", "new/sink", "nowhere"] {
        assert!(
            get_header(&anonymous_client.get(path).await, "location").starts_with("/admin/login")
        );
        assert_eq!(
            TestResponse::send(anonymous_client.client.get(server.url(&format!("/admin/{path}"))))
                .await
                .status,
            401
        );
    }
    assert_eq!(anonymous_client.post("login", &[("token", "hkr_wrong")]).await.status, 401);

    let login_response =
        anonymous_client.post("login", &[("token", ADMIN_TOKEN), ("next", "/example.com")]).await;
    assert!(get_header(&login_response, "location").starts_with("/admin/"));
    let cookie = get_header(&login_response, "set-cookie");
    assert!(cookie.contains("HttpOnly") && cookie.contains("SameSite=Lax"), "{cookie}");
    assert!(!cookie.contains(ADMIN_TOKEN));

    let admin_client = DashboardClient::sign_in_as_admin(&server).await;
    assert_eq!(get_header(&admin_client.get("").await, "location"), "/admin/events");
    assert!(
        !get_header(&admin_client.get("events").await, "content-security-policy")
            .contains("unsafe")
    );
    let build_pause_request =
        || admin_client.build_request("POST", "changes/pause?of=sink&name=log");
    let cross_origin_requests = [
        build_pause_request(),
        build_pause_request().header("origin", "http://127.0.0.1:1"),
        build_pause_request().header("sec-fetch-site", "same-site"),
    ];
    for request in cross_origin_requests {
        assert_eq!(TestResponse::send(request).await.status, 403);
    }
    admin_client.get_html("changes/pause?of=sink&name=log").await;
    assert_eq!(server.get("/sinks/log").await.json()["paused"], false);
    let api_request =
        admin_client.client.get(server.url("/events")).header("cookie", &admin_client.cookie);
    assert_eq!(TestResponse::send(api_request).await.status, 401);

    admin_client.post("logout", &[]).await;
    assert_eq!(admin_client.get("events").await.status, 303);
}

#[tokio::test]
async fn login_link_is_single_use_and_not_a_session_cookie() {
    let server = TestServer::start(CONFIG).await;
    let stdout =
        String::from_utf8(server.installation.run_command(&["login"]).await.stdout).unwrap();
    let login_code = stdout.trim().strip_prefix(&server.url("/admin/login#")).unwrap();
    let anonymous_client = DashboardClient::new(&server.address);
    let client_with_code_as_cookie = DashboardClient {
        cookie: format!("hookrelay_session={login_code}"),
        ..anonymous_client.clone()
    };
    assert_eq!(client_with_code_as_cookie.get("events").await.status, 303);

    anonymous_client.clone().sign_in(("code", login_code)).await.get_html("tokens").await;
    assert_eq!(anonymous_client.post("login", &[("code", login_code)]).await.status, 401);
    assert!(!server.log().contains(login_code) && !server.log().contains("login#"));
}

#[tokio::test]
async fn enforces_same_grants_as_api() {
    let server = TestServer::start(CONFIG).await;
    let accepted_body =
        server.post_webhook("/hooks/shop", &[], r#"{"title":"Private title"}"#).await.json();
    let event_path = format!("events/{}", accepted_body["eventId"].as_str().unwrap());
    assert!(
        DashboardClient::sign_in_as_admin(&server)
            .await
            .get_html(&event_path)
            .await
            .contains("Private title")
    );

    let reader_client = DashboardClient::sign_in_with_grants(&server, "reader", &["read"]).await;
    for path in
        ["overview", "events", "events?q=private", &event_path, "sources/shop", "sources/shop/edit"]
    {
        assert!(!reader_client.get_html(path).await.contains("Private title"), "{path}");
    }
    for path in [&format!("{event_path}/raw"), "tokens", "events?payload=private"] {
        assert_eq!(reader_client.get(path).await.status, 403, "{path}");
    }
    let response = reader_client.post("changes/pause?of=sink&name=log", &[]).await;
    assert!(response.status == 403 && get_body_text(&response).contains("configure"));
    assert_eq!(reader_client.post("new/sink?type=log", &[("name", "more")]).await.status, 403);
}

#[tokio::test]
async fn session_is_valid_on_every_node_until_token_is_revoked() {
    let database_url = create_test_database().await;
    let start_node = async || {
        let installation = Installation::new_sqlite().with_config(CONFIG);
        let installation = installation.with_env("HOOKRELAY_DATABASE", &database_url);
        installation.with_env("HOOKRELAY_KEY", &"ab".repeat(32)).start_server().await
    };
    let (first_node, second_node) = (start_node().await, start_node().await);
    let first_client = DashboardClient::sign_in_with_grants(&first_node, "ann", &["read"]).await;
    let second_client = DashboardClient { origin: second_node.url(""), ..first_client.clone() };
    second_client.get_html("events").await;

    let revoke_response = DashboardClient::sign_in_as_admin(&first_node)
        .await
        .post("changes/revoke-token?name=ann", &[])
        .await;
    assert_eq!(get_header(&revoke_response, "location"), "/admin/tokens");
    assert_eq!(first_client.get("events").await.status, 303);
    wait_until("the second node to reject the session", async || {
        (second_client.get("events").await.status == 303).then_some(())
    })
    .await;
}

#[tokio::test]
async fn admin_listen_removes_dashboard_from_public_listener() {
    let config =
        format!("admin_listen = '127.0.0.1:0'\npublic_url = 'https://example.com'\n{CONFIG}");
    let server = TestServer::start(&config).await;
    assert_eq!(DashboardClient::new(&server.address).get("login").await.status, 404);
    assert_eq!(server.post("/login-links", json!({})).await.status, 404);

    let stdout =
        String::from_utf8(server.installation.run_command(&["login"]).await.stdout).unwrap();
    let link = stdout.trim().strip_prefix("http://").unwrap();
    let (address, login_code) = link.split_once("/admin/login#").unwrap();
    let admin_client = DashboardClient::new(address).sign_in(("code", login_code)).await;
    assert!(admin_client.get_html("sources/shop").await.contains("https://example.com/hooks/shop"));
}

#[tokio::test]
async fn first_start_on_terminal_prints_valid_login_link() {
    let installation = Installation::new().await;
    // The parent process execs the relay on a pseudo-terminal. The child copies its output to
    // stdout.
    let pty_script = "
import os, sys
master_fd, slave_fd = os.openpty()
if os.fork():
    os.dup2(slave_fd, 1)
    os.execv(sys.argv[1], sys.argv[1:])
os.close(slave_fd)
while chunk := os.read(master_fd, 4096):
    os.write(1, chunk)";
    let mut python = tokio::process::Command::new(get_tool_path("venv/bin/python"));
    python.args(["-c", pty_script, env!("CARGO_BIN_EXE_hookrelay"), "serve"]);
    python.current_dir(installation.path("")).env_clear().envs(&installation.env);
    python.stderr(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = python.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let link = loop {
        let line = timeout(TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap();
        if line.contains("/admin/login#") {
            break line.trim().replace("http://", "");
        }
    };
    let (address, login_code) = link.split_once("/admin/login#").unwrap();
    let overview_html = DashboardClient::new(address)
        .sign_in(("code", login_code))
        .await
        .get_html("overview")
        .await;
    assert!(overview_html.contains("Relay your first event"));
}
