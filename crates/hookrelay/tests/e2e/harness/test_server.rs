//! Runs the built `hookrelay` binary as a child process.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::{ExitStatus, Output, Stdio},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::{Method, RequestBuilder};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::timeout,
};

use super::{TIMEOUT, create_test_database, uses_postgres, wait_until};

pub const ADMIN_TOKEN: &str = "hkr_admin-token-for-tests";

/// A temporary working directory and the environment variables that `hookrelay` runs with.
#[derive(Clone)]
pub struct Installation {
    directory: Arc<TempDir>,
    pub env: BTreeMap<String, String>,
    /// The arguments of `prlimit`, if the process runs with resource limits.
    resource_limits: Vec<String>,
}

impl Installation {
    /// Creates an installation with no config file, on the store selected by
    /// `HOOKRELAY_TEST_STORE`.
    pub async fn new() -> Self {
        let installation = Self::new_sqlite();
        if uses_postgres() {
            installation.with_env("HOOKRELAY_DATABASE", &create_test_database().await)
        } else {
            installation
        }
    }

    /// Creates an installation that uses SQLite regardless of `HOOKRELAY_TEST_STORE`.
    pub fn new_sqlite() -> Self {
        let installation = Self {
            directory: TempDir::new().unwrap().into(),
            env: BTreeMap::new(),
            resource_limits: Vec::new(),
        };
        installation
            .with_env("HOOKRELAY_ADMIN_TOKEN", ADMIN_TOKEN)
            .with_env("HOOKRELAY_LISTEN", "127.0.0.1:0")
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets `RLIMIT_DATA`, so that an allocation above `limit_bytes` aborts the process.
    pub fn with_memory_limit(mut self, limit_bytes: u64) -> Self {
        self.resource_limits.push(format!("--data={limit_bytes}"));
        self
    }

    pub fn with_open_file_limit(mut self, file_count: u32) -> Self {
        self.resource_limits.push(format!("--nofile={file_count}"));
        self
    }

    /// Compiles `faults/{name}.c`, and makes `hookrelay` load it with `LD_PRELOAD`.
    pub fn with_preloaded_library(self, name: &str) -> Self {
        let source_path = format!("{}/tests/e2e/faults/{name}.c", env!("CARGO_MANIFEST_DIR"));
        let library_path = self.path(&format!("{name}.so"));
        let mut compiler = std::process::Command::new("cc");
        compiler.args(["-shared", "-fPIC", &source_path, "-o"]).arg(&library_path);
        assert!(compiler.status().unwrap().success());
        self.with_env("LD_PRELOAD", library_path.to_str().unwrap())
    }

    pub fn with_config(self, config_text: &str) -> Self {
        self.write_file("hookrelay.toml", config_text);
        self
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let binary_path = env!("CARGO_BIN_EXE_hookrelay");
        let mut command = Command::new(binary_path);
        if !self.resource_limits.is_empty() {
            command = Command::new("/usr/bin/prlimit");
            command.args(&self.resource_limits).arg(binary_path);
        }
        command.args(arguments).current_dir(self.directory.path()).env_clear().envs(&self.env);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Runs `hookrelay` with `arguments` and waits for it to exit.
    pub async fn run_command(&self, arguments: &[&str]) -> Output {
        timeout(TIMEOUT, self.build_command(arguments).output())
            .await
            .expect("timed out waiting for the command to exit")
            .unwrap()
    }

    /// Spawns `hookrelay serve` and waits until it logs its listen address.
    pub async fn start_server(&self) -> TestServer {
        let mut child = self.build_command(&["serve"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let log = Arc::new(Mutex::new(String::new()));
        let address = loop {
            let line = timeout(TIMEOUT, lines.next_line())
                .await
                .expect("timed out waiting for the server to listen");
            let line = line
                .unwrap()
                .unwrap_or_else(|| panic!("the server exited before listening: {}", log.lock()));
            log.lock().extend([&line, "\n"]);
            let entry: Value = serde_json::from_str(&line).unwrap_or_default();
            if entry["message"] == "listening" {
                break entry["address"].as_str().unwrap().to_owned();
            }
        };
        let task_log = log.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                task_log.lock().extend([&line, "\n"]);
            }
        });
        // An empty root certificate list avoids the cost of loading the system roots.
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT);
        TestServer {
            installation: self.clone(),
            address,
            client: client.build().unwrap(),
            child,
            log,
        }
    }
}

/// A running `hookrelay serve` process. Dropping it kills the process, and prints the end of its
/// log if the test is panicking.
pub struct TestServer {
    pub installation: Installation,
    /// `host:port`.
    pub address: String,
    client: reqwest::Client,
    child: Child,
    log: Arc<Mutex<String>>,
}

impl TestServer {
    pub async fn start(config: &str) -> Self {
        Installation::new().await.with_config(config).start_server().await
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Builds an unauthenticated request. Send it with [`TestResponse::send`].
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, self.url(path))
    }

    /// Posts a webhook with `headers` and `body` to `path`, without the admin token.
    pub async fn post_webhook(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: impl Into<Bytes>,
    ) -> TestResponse {
        let request = self.request(Method::POST, path).body(body.into());
        TestResponse::send(
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value)),
        )
        .await
    }

    /// Sends a GET request with the admin token.
    pub async fn get(&self, path: &str) -> TestResponse {
        TestResponse::send(self.request(Method::GET, path).bearer_auth(ADMIN_TOKEN)).await
    }

    /// Sends a POST request with the admin token and a JSON `body`.
    pub async fn post(&self, path: &str, body: Value) -> TestResponse {
        TestResponse::send(self.request(Method::POST, path).bearer_auth(ADMIN_TOKEN).json(&body))
            .await
    }

    /// Waits until every field of `expected` has the same value in `/stats`.
    pub async fn wait_for_stats(&self, expected: Value) {
        wait_until(&format!("/stats to reach {expected}"), async || {
            has_fields(&self.get("/stats").await.json(), &expected).then_some(())
        })
        .await;
    }

    pub fn log(&self) -> String {
        self.log.lock().clone()
    }

    pub async fn wait_for_log(&self, text: &str) {
        wait_until(&format!("`{text}` in the log"), async || {
            self.log().contains(text).then_some(())
        })
        .await;
    }

    fn parse_log_entries(&self) -> Vec<Value> {
        self.log().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Returns the log entries in which every field of `expected` has the same value.
    pub fn find_log_entries(&self, expected: &Value) -> Vec<Value> {
        self.parse_log_entries().into_iter().filter(|entry| has_fields(entry, expected)).collect()
    }

    /// Returns the value of `field` in each log entry that has it.
    pub fn list_log_values(&self, field: &str) -> Vec<Value> {
        self.parse_log_entries().iter().filter_map(|entry| entry.get(field).cloned()).collect()
    }

    /// Waits for a log entry whose string `field` contains `substring`.
    pub async fn wait_for_log_value(&self, field: &str, substring: &str) {
        let is_match = |value: &Value| value.as_str().is_some_and(|text| text.contains(substring));
        wait_until(&format!("`{substring}` in the log field `{field}`"), async || {
            self.list_log_values(field).into_iter().find(is_match)
        })
        .await;
    }

    /// Returns the address of the SMTP listener.
    pub fn get_smtp_address(&self) -> String {
        self.get_listener_address("listening for mail")
    }

    /// Returns the address of the `admin_listen` listener.
    pub fn get_admin_address(&self) -> String {
        self.get_listener_address("listening for the API")
    }

    /// Only the log message identifies which listener an `address` belongs to.
    fn get_listener_address(&self, message: &str) -> String {
        let entries = self.find_log_entries(&json!({ "message": message }));
        entries[0]["address"].as_str().unwrap().into()
    }

    /// Waits for a log entry in which every field of `expected` has the same value, and returns it.
    pub async fn wait_for_log_entry(&self, expected: Value) -> Value {
        wait_until(&format!("a log entry with {expected}"), async || {
            self.find_log_entries(&expected).into_iter().next()
        })
        .await
    }

    /// Calls `trigger` and waits until the server has reloaded its config.
    pub async fn trigger_reload(&self, trigger: impl FnOnce()) {
        // Each successful reload logs the number of sources.
        let count_reloads = || self.list_log_values("sources").len();
        let initial_count = count_reloads();
        trigger();
        wait_until("the reload", async || (count_reloads() > initial_count).then_some(())).await;
    }

    /// Overwrites the config file with `config` and waits until the server has reloaded it.
    pub async fn reload_config(&self, config: &str) {
        self.trigger_reload(|| self.installation.write_file("hookrelay.toml", config)).await;
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// Returns the peak resident memory (`VmHWM`) in bytes.
    pub fn read_peak_memory_bytes(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid()));
        let after_label = status.as_ref().unwrap().split_once("VmHWM:").unwrap().1;
        after_label.split_whitespace().next().unwrap().parse::<u64>().unwrap() * 1024
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.pid() as i32).unwrap(), signal).unwrap();
    }

    pub async fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.send_signal(signal);
        timeout(TIMEOUT, self.child.wait())
            .await
            .expect("timed out waiting for the server to exit")
            .unwrap()
    }

    /// Stops the server with `signal` and starts it again on a new port.
    pub async fn restart(mut self, signal: Signal) -> Self {
        self.stop(signal).await;
        self.installation.start_server().await
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "Last 4000 bytes of the server log:\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
    }
}

/// A fully buffered HTTP response.
#[derive(Debug)]
pub struct TestResponse {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: Bytes,
}

impl TestResponse {
    pub async fn send(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, body: response.bytes().await.unwrap() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("the response body is not JSON: {self:?}"))
    }

    /// Asserts that the status code is `status` and returns the JSON body.
    #[track_caller]
    pub fn expect_status(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{:?}", self.body);
        self.json()
    }

    /// Asserts that the response is an error with `status` and `code`. Returns its message.
    #[track_caller]
    pub fn expect_error(&self, status: u16, code: &str) -> String {
        let body = self.expect_status(status);
        assert_eq!(body["error"]["code"], code, "{body}");
        body["error"]["message"].as_str().unwrap().to_owned()
    }
}

/// Returns whether every field of the object `expected` has the same value in `actual`.
fn has_fields(actual: &Value, expected: &Value) -> bool {
    expected.as_object().unwrap().iter().all(|(key, value)| actual[key] == *value)
}
