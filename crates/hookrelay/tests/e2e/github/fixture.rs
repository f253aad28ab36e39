//! A test fixture that connects a relay, a mock receiver and a mock GitHub server.

use std::process::Stdio;

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::harness::{Installation, MockReceiver, TestResponse, TestServer, get_tool_path};

pub const GITHUB_TOKEN: &str = "ghp_test";

pub struct MockGithub {
    pub url: String,
    client: reqwest::Client,
    _child: Child,
}

pub struct GithubFixture {
    pub github: MockGithub,
    pub server: TestServer,
    pub receiver: MockReceiver,
}

impl MockGithub {
    pub async fn start() -> Self {
        let script_path =
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/github/mock_server/main.mjs");
        let mut node_command = Command::new("node");
        node_command
            .arg(script_path)
            .arg(get_tool_path("github-operations.json").canonicalize().unwrap());
        let mut child = node_command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next_line().await.unwrap();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { url: format!("http://127.0.0.1:{}", port.unwrap()), client, _child: child }
    }

    pub async fn send_control_command(&self, command: &str, body: Value) -> Value {
        let request = self.client.post(format!("{}/control/{command}", self.url)).json(&body);
        TestResponse::send(request).await.expect_status(200)
    }

    pub async fn set_state(&self, changes: Value) {
        self.send_control_command("set", changes).await;
    }

    pub async fn get_state_list(&self, key: &str) -> Vec<Value> {
        self.send_control_command("get", json!(key)).await.as_array().unwrap().clone()
    }

    /// Returns the hooks, with `deliveries` set to null.
    pub async fn list_hooks(&self) -> Vec<Value> {
        let mut hooks = self.get_state_list("hooks").await;
        hooks.iter_mut().for_each(|hook| hook["deliveries"] = Value::Null);
        hooks
    }

    /// Counts the requests whose `METHOD path status` log line contains `substring`.
    pub async fn count_requests(&self, substring: &str) -> usize {
        self.get_state_list("requests")
            .await
            .iter()
            .filter(|request| request.as_str().unwrap().contains(substring))
            .count()
    }

    pub async fn count_writes(&self) -> usize {
        self.count_requests("").await - self.count_requests("GET ").await
    }

    /// Adds a push hook that the relay does not manage, and returns its id.
    pub async fn add_unmanaged_hook(&self, target: &str, url: &str) -> Value {
        let config = json!({ "url": url, "secret": "unmanaged-secret" });
        self.send_control_command("addHook", json!({ "target": target, "config": config })).await
    }

    /// Emits a push event for acme/shop. Returns the response status code for each hook.
    pub async fn emit_push(&self, push_number: usize) -> Value {
        let payload = json!({ "ref": "refs/heads/main", "number": push_number });
        self.send_control_command(
            "emit",
            json!({ "target": "acme/shop", "event": "push", "payload": payload }),
        )
        .await
    }
}

impl GithubFixture {
    pub async fn start() -> Self {
        Self::start_with_config("").await
    }

    /// Starts with the repository acme/shop, the sink `out`, and no stored GitHub credentials.
    pub async fn start_with_config(extra_config: &str) -> Self {
        let (github, receiver) = (MockGithub::start().await, MockReceiver::start().await);
        let config = format!(
            "public_url = 'https://hooks.example.test'\n\
             [sinks.out]\ntype = 'webhook'\nurl = '{}'\nsignature = 'none'\n{extra_config}",
            receiver.url("/")
        );
        let installation = Installation::new().await.with_config(&config);
        let installation = installation
            .with_env("HOOKRELAY_GITHUB_URL", &github.url)
            .with_env("GITHUB_TOKEN", GITHUB_TOKEN);
        let server = installation.start_server().await;
        let repositories = json!([{ "id": 1, "name": "acme/shop" }]);
        github.set_state(json!({ "relay": server.address, "repositories": repositories })).await;
        Self { github, server, receiver }
    }

    /// Starts with a stored token, and the source `shop` with its hook installed.
    pub async fn start_with_hook() -> Self {
        let fixture = Self::start().await;
        fixture.run_cli_expecting_success("github login").await;
        fixture
            .run_cli_expecting_success("source add shop github --repo acme/shop --sink out")
            .await;
        fixture
    }

    async fn run_command(&self, command_line: &str, expect_success: bool) -> String {
        let output = self
            .server
            .installation
            .run_command(&command_line.split(' ').collect::<Vec<_>>())
            .await;
        let output_text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(
            output.status.success(),
            expect_success,
            "hookrelay {command_line}\n{output_text}"
        );
        assert_eq!(self.github.get_state_list("violations").await, [] as [Value; 0]);
        output_text
    }

    /// Runs a command that must succeed, and returns its stdout and stderr.
    pub async fn run_cli_expecting_success(&self, command_line: &str) -> String {
        self.run_command(command_line, true).await
    }

    /// Runs a command that must fail and print each of `expected_substrings`.
    pub async fn run_cli_expecting_error(
        &self,
        command_line: &str,
        expected_substrings: &[&str],
    ) -> String {
        let output_text = self.run_command(command_line, false).await;
        assert!(
            expected_substrings.iter().all(|substring| output_text.contains(substring)),
            "{expected_substrings:?} is not in: {output_text}"
        );
        output_text
    }

    pub async fn stop_server(&mut self, signal: Signal) {
        self.github.set_state(json!({ "relay": null })).await;
        self.server.stop(signal).await;
    }

    pub async fn restart_server(&mut self) {
        self.server = self.server.installation.start_server().await;
        self.github.set_state(json!({ "relay": self.server.address })).await;
    }

    pub async fn list_sources(&self) -> Vec<Value> {
        self.server.get("/sources?limit=500").await.expect_status(200).as_array().unwrap().clone()
    }

    pub async fn create_token(&self, grants: &[&str]) -> String {
        let response = self
            .server
            .post("/tokens", json!({ "name": grants.join("-"), "grants": grants }))
            .await;
        response.expect_status(200)["credentials"][0]["token"].as_str().unwrap().into()
    }

    pub async fn send_request(
        &self,
        token: &str,
        method: Method,
        path: &str,
        body: Value,
    ) -> TestResponse {
        TestResponse::send(self.server.request(method, path).bearer_auth(token).json(&body)).await
    }

    /// Waits until the receiver has `push_count` pushes, and returns their numbers in ascending
    /// order.
    pub async fn wait_for_pushes(&self, push_count: usize) -> Vec<usize> {
        let get_numbers = || {
            let received_requests = self.receiver.requests().into_iter();
            let mut numbers: Vec<_> = received_requests
                .filter_map(|request| request.json()["number"].as_u64())
                .map(|number| number as usize)
                .collect();
            numbers.sort();
            numbers
        };
        crate::harness::wait_until("the pushes", async || {
            (get_numbers().len() >= push_count).then_some(())
        })
        .await;
        self.server.wait_for_stats(json!({ "pending": 0 })).await;
        get_numbers()
    }
}
