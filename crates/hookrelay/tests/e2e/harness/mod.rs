//! Test harness: the server under test, a mock receiver and polling helpers.

mod database;
mod direct_connection;
mod mock_receiver;
mod test_server;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use database::{connect_to_database, create_test_database, uses_postgres};
pub use direct_connection::DirectConnection;
pub use mock_receiver::{MockReceiver, MockResponse, ReceivedRequest};
use serde_json::Value;
pub use test_server::{ADMIN_TOKEN, Installation, TestResponse, TestServer};

/// Timeout for every wait. It can be long because only a failing test reaches it.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Calls `poll` until it returns `Some`. Panics with `description` after [`TIMEOUT`].
pub async fn wait_until<T>(description: &str, mut poll: impl AsyncFnMut() -> Option<T>) -> T {
    let (started_at, mut delay) = (Instant::now(), Duration::from_millis(5));
    loop {
        if let Some(value) = poll().await {
            return value;
        }
        assert!(started_at.elapsed() < TIMEOUT, "timed out waiting for {description}");
        tokio::time::sleep(delay).await;
        delay = (delay * 2).min(Duration::from_millis(100));
    }
}

/// Returns the absolute path of a tool that `scripts/test` installs, such as `venv/bin/python`.
pub fn get_tool_path(path: &str) -> PathBuf {
    let tool_path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools").join(path);
    assert!(tool_path.exists(), "{path} is missing: run scripts/test");
    tool_path
}

pub async fn wait_for_signal(server: &TestServer, signal_code: &str, status: &str) -> Value {
    wait_until(&format!("{signal_code} to be {status}"), async || {
        let signals = server.get(&format!("/signals?status={status}")).await.expect_status(200);
        signals.as_array()?.iter().find(|signal| signal["code"] == signal_code).cloned()
    })
    .await
}
