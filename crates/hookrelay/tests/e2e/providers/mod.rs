//! Providers, filters and templates, and the `test` and `send` commands.

mod commands;
mod intake;
mod official_clients;
mod rules;
mod senders;
mod unreadable_bodies;

use std::process::Output;

use serde_json::Value;

/// Asserts that the command succeeded and returns its stdout.
#[track_caller]
pub fn expect_success(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Asserts that the command failed and returns its stderr.
#[track_caller]
pub fn expect_failure(output: Output) -> String {
    assert!(!output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[track_caller]
pub fn assert_contains_all(text: &str, substrings: &[&str]) {
    substrings
        .iter()
        .for_each(|substring| assert!(text.contains(substring), "no `{substring}` in:\n{text}"));
}

/// Returns an array of the `field` of each item in `list`.
pub fn collect_field(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// Returns an unused loopback address, for a server that cannot report the port it bound.
pub fn find_free_address() -> std::net::SocketAddr {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}
