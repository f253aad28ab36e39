//! Dashboard tests, in Chromium and over plain HTTP.

mod access;
mod pages;
mod proxy_auth;

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use reqwest::{Client, RequestBuilder, redirect::Policy};
use serde_json::json;

use crate::harness::{
    ADMIN_TOKEN, MockReceiver, MockResponse, TestResponse, TestServer, get_tool_path,
};

/// An HTTP client that sends a browser's headers. It does not follow redirects.
#[derive(Clone)]
pub struct DashboardClient {
    client: Client,
    origin: String,
    cookie: String,
}

impl DashboardClient {
    fn new(address: &str) -> Self {
        let client = Client::builder().no_proxy().tls_certs_only([]).redirect(Policy::none());
        let origin = format!("http://{address}");
        Self { client: client.build().unwrap(), origin, cookie: String::new() }
    }

    pub async fn sign_in_as_admin(server: &TestServer) -> Self {
        Self::new(&server.address).sign_in(("token", ADMIN_TOKEN)).await
    }

    async fn sign_in_with_grants(server: &TestServer, name: &str, grants: &[&str]) -> Self {
        let response_body =
            server.post("/tokens", json!({ "name": name, "grants": grants })).await.json();
        let token = response_body["credentials"][0]["token"].as_str().unwrap();
        Self::new(&server.address).sign_in(("token", token)).await
    }

    async fn sign_in(self, credential_field: (&str, &str)) -> Self {
        let response = self.post("login", &[credential_field]).await;
        Self {
            cookie: get_header(&response, "set-cookie").split(';').next().unwrap().into(),
            ..self
        }
    }

    fn build_request(&self, method: &str, path: &str) -> RequestBuilder {
        let url = format!("{}/admin/{path}", self.origin);
        let request = self.client.request(method.parse().unwrap(), url);
        request.header("accept", "text/html").header("cookie", &self.cookie)
    }

    async fn get(&self, path: &str) -> TestResponse {
        TestResponse::send(self.build_request("GET", path)).await
    }

    pub async fn get_html(&self, path: &str) -> String {
        let response = self.get(path).await;
        assert_eq!(response.status, 200, "{path}: {}", get_body_text(&response));
        get_body_text(&response)
    }

    async fn post(&self, path: &str, fields: &[(&str, &str)]) -> TestResponse {
        let url_with_fields = reqwest::Url::parse_with_params(&self.origin, fields).unwrap();
        let request = self.build_request("POST", path).header("origin", &self.origin);
        TestResponse::send(request.body(url_with_fields.query().unwrap_or_default().to_owned()))
            .await
    }
}

fn get_body_text(response: &TestResponse) -> String {
    String::from_utf8(response.body.to_vec()).unwrap()
}

#[track_caller]
fn get_header<'a>(response: &'a TestResponse, name: &str) -> &'a str {
    response
        .headers
        .get(name)
        .unwrap_or_else(|| panic!("missing header {name}: {response:?}"))
        .to_str()
        .unwrap()
}

#[tokio::test]
async fn onboarding_and_replay_work_in_chromium() {
    let (receiver, has_rejected) = (MockReceiver::start().await, AtomicBool::new(false));
    receiver.respond_with(move |request| {
        match request.header("x-event-type") == "order.paid" && !has_rejected.swap(true, Relaxed) {
            true => MockResponse { body: "<b>no such order</b>".into(), ..422.into() },
            false => 200.into(),
        }
    });
    // With a path prefix, any link that omits the prefix loses the session cookie and fails the
    // test.
    let server = TestServer::start("public_url = 'https://example.com/relay'").await;
    let stdout =
        String::from_utf8(server.installation.run_command(&["login"]).await.stdout).unwrap();
    let login_url = server.url(stdout.trim().strip_prefix("https://example.com").unwrap());

    get_tool_path("node_modules/playwright-core");
    let script_path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/e2e/dashboard/onboarding.mjs");
    let mut node_command = tokio::process::Command::new("node");
    let output =
        node_command.arg(script_path).args([login_url, receiver.url("/")]).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    server.wait_for_stats(json!({ "delivered": 1, "dead": 0 })).await;
}
