//! Tests of the management commands, run non-interactively.

mod add;
mod edit;
mod history;
mod import;
mod manifests;

use std::{os::unix::fs::PermissionsExt, process::Stdio};

use serde_json::Value;
use tokio::{io::AsyncWriteExt, time::timeout};

use crate::{
    engine::support::{compute_hmac_sha256_hex, get_unix_seconds},
    harness::{Installation, MockReceiver, TIMEOUT, TestResponse, TestServer},
};

const SECRETS_FILE_NAME: &str = "hookrelay-secrets.jsonl";
const FAILURE_EXIT_CODE: i32 = 1;
const USAGE_ERROR_EXIT_CODE: i32 = 2;

#[derive(Debug)]
struct CliOutput {
    exit_code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl CliOutput {
    /// Asserts the exit code, and that stderr contains `expected_substring`, such as the invalid
    /// flag or key. Returns stderr.
    #[track_caller]
    fn expect_failure(self, expected_exit_code: i32, expected_substring: &str) -> String {
        assert!(
            self.exit_code == Some(expected_exit_code) && self.stderr.contains(expected_substring),
            "{expected_substring}: {self:?}"
        );
        self.stderr
    }
}

/// Runs `hookrelay` with `command_line` split at spaces, and writes `stdin` to it.
async fn run_cli(installation: &Installation, command_line: &str, stdin: &str) -> CliOutput {
    let mut command = installation.build_command(&command_line.split(' ').collect::<Vec<_>>());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // Ignore write errors: the command may exit before it reads stdin.
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).await.ok();
    let output = timeout(TIMEOUT, child.wait_with_output()).await.unwrap().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    CliOutput { exit_code: output.status.code(), stdout, stderr }
}

/// Like `run_cli`, but asserts that the command succeeds.
async fn run_cli_capturing_output(
    installation: &Installation,
    command_line: &str,
    stdin: &str,
) -> CliOutput {
    let output = run_cli(installation, command_line, stdin).await;
    assert_eq!(output.exit_code, Some(0), "{command_line}: {}", output.stderr);
    output
}

/// Asserts that the command succeeds and returns its stdout.
async fn run_cli_expecting_success(installation: &Installation, command_line: &str) -> String {
    run_cli_capturing_output(installation, command_line, "").await.stdout
}

/// Runs the command with `--json` and returns the parsed stdout.
async fn run_cli_expecting_json(installation: &Installation, command_line: &str) -> Value {
    serde_json::from_str(
        &run_cli_expecting_success(installation, &format!("{command_line} --json")).await,
    )
    .unwrap()
}

/// Asserts that the command fails and that its stderr contains `expected_substring`. Returns
/// stderr.
async fn run_cli_expecting_error(
    installation: &Installation,
    command_line: &str,
    expected_substring: &str,
) -> String {
    run_cli(installation, command_line, "")
        .await
        .expect_failure(FAILURE_EXIT_CODE, expected_substring)
}

fn get_file_mode(installation: &Installation, file_name: &str) -> u32 {
    installation.path(file_name).metadata().unwrap().permissions().mode() & 0o777
}

/// Asserts that the secrets file has mode 0600 and returns its parsed lines.
fn read_saved_secrets(installation: &Installation) -> Vec<Value> {
    assert_eq!(get_file_mode(installation, SECRETS_FILE_NAME), 0o600);
    let secrets_jsonl = std::fs::read_to_string(installation.path(SECRETS_FILE_NAME)).unwrap();
    secrets_jsonl.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Returns `field` from the last line of the secrets file.
fn read_latest_credential(installation: &Installation, field: &str) -> String {
    read_saved_secrets(installation).last().unwrap()[field].as_str().unwrap().into()
}

/// Posts `body` to `path` with the generic provider's timestamped `X-Signature` header.
async fn post_signed_event(
    server: &TestServer,
    path: &str,
    secret: &str,
    body: &str,
) -> TestResponse {
    let now_seconds = get_unix_seconds();
    let signature = format!(
        "t={now_seconds},v1={}",
        compute_hmac_sha256_hex(secret, format!("{now_seconds}.{body}"))
    );
    server.post_webhook(path, &[("x-signature", &signature)], body.to_owned()).await
}

/// Starts a server with the managed source `shop` and the webhook sink `erp`. The source's secret
/// is on the last line of the secrets file.
async fn start_shop_server() -> (TestServer, MockReceiver) {
    let (server, receiver) = (TestServer::start("").await, MockReceiver::start().await);
    let url = receiver.url("/erp");
    run_cli_expecting_success(
        &server.installation,
        &format!("sink add erp --type webhook --url {url} -y"),
    )
    .await;
    run_cli_expecting_success(
        &server.installation,
        "source add shop --provider generic --sink erp -y",
    )
    .await;
    (server, receiver)
}
