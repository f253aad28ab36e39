//! Runs psql, the reference client for the differential tests.

use std::{path::Path, process::Output};

use tokio::{process::Command, time::timeout};

use super::nodes::expect_success_output;
use crate::harness::{Installation, TIMEOUT};

/// Runs psql with the working directory and the environment of `installation`. Uses the latest
/// release if `scripts/test` could install it, and otherwise the system's.
async fn run_psql(installation: &Installation, arguments: &[&str]) -> Output {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/postgresql/bin/psql");
    let mut command = Command::new(if path.exists() { &path } else { Path::new("psql") });
    command.args(arguments).current_dir(installation.path("")).kill_on_drop(true);
    command.env_clear().envs(&installation.env).env("PATH", std::env::var("PATH").unwrap());
    timeout(TIMEOUT, command.output()).await.expect("timed out waiting for psql").unwrap()
}

/// Runs `sql` on the database URL of `installation`. Returns the result, or else psql's error.
pub async fn query_with_psql(installation: &Installation, sql: &str) -> Result<String, String> {
    let url = &installation.env["HOOKRELAY_DATABASE"];
    let output = run_psql(installation, &["-XAtw", "-c", sql, url]).await;
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout).unwrap().trim().into()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

pub async fn get_psql_major_version() -> u32 {
    let output = expect_success_output(run_psql(&Installation::new_sqlite(), &["--version"]).await);
    output.split([' ', '.']).find_map(|word| word.parse().ok()).unwrap()
}
