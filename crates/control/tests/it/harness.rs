use std::{pin::Pin, sync::Arc, time::Duration};

use hookrelay_api_types::{Receipt, SampleRequest};
use hookrelay_config::Config;
use hookrelay_control::{Change, Control, EditExtension, Error, Principal};
use hookrelay_engine::{Clock, Engine, EngineDependencies};
use hookrelay_model::{Grant, Secret, Time};
use hookrelay_registry::Keyring;
use hookrelay_sinks::{Outbound, SinkResponse};
use hookrelay_store::Store;
use hookrelay_transport::{ConnectionPolicy, Transport, TransportError};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{self, Instant};

const ADMIN_TOKEN: &str = "admin-token";
pub const START_TIME: Time = Time(1_800_000_000_000);
/// The mock transport responds to this URL with 422, so its deliveries become dead.
pub const REJECTING_URL: &str = "http://127.0.0.1:1/reject";
pub const ALL_GRANTS: [Grant; 10] = {
    use Grant::*;
    [Send, Read, Payloads, Retry, Resolve, Configure, Provision, Handoff, Custody, Admin]
};

/// Asserts that `$result` is an `Err` that matches `$pattern`.
macro_rules! assert_error {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = $result.err();
        assert!(matches!(&error, Some($pattern) $(if $guard)?), "got {error:?}");
    }};
}
pub(crate) use assert_error;

/// Responds with 422 to [`REJECTING_URL`] and with 200 otherwise, without opening a connection.
struct MockTransport;

impl Transport for MockTransport {
    fn send<'a>(
        &'a self,
        outbound: Outbound,
        _: &'a ConnectionPolicy,
        _: Instant,
    ) -> Pin<Box<dyn Future<Output = Result<SinkResponse, TransportError>> + Send + 'a>> {
        let is_rejected =
            matches!(outbound, Outbound::Http(request) if request.uri() == REJECTING_URL);
        let status = if is_rejected { 422 } else { 200 };
        Box::pin(async move { Ok(SinkResponse { status, ..SinkResponse::default() }) })
    }
}

/// An engine and its control components. By default they use a temporary SQLite database.
pub struct TestRelay {
    pub engine: Engine,
    pub control: Control,
    pub admin: Principal,
    _data_directory: Option<TempDir>,
}

impl TestRelay {
    /// `config` is the content of a config file, as JSON.
    pub async fn start(config: Value, extensions: Vec<Box<dyn EditExtension>>) -> Self {
        let data_directory = tempfile::tempdir().unwrap();
        let store = Store::open_sqlite(data_directory.path()).unwrap();
        let relay = Self::start_with_dependencies(build_dependencies(config, store), extensions);
        Self { _data_directory: Some(data_directory), ..relay.await }
    }

    pub async fn start_with_dependencies(
        dependencies: EngineDependencies,
        extensions: Vec<Box<dyn EditExtension>>,
    ) -> Self {
        let engine = Engine::start(dependencies).await.unwrap();
        let control = Control::new(&engine, Secret::new(ADMIN_TOKEN), extensions);
        let admin = control.authenticator.authenticate(ADMIN_TOKEN.as_bytes()).await.unwrap();
        Self { engine, control, admin, _data_directory: None }
    }

    pub async fn start_empty() -> Self {
        Self::start(json!({}), Vec::new()).await
    }

    pub async fn apply_change_as(
        &self,
        principal: &Principal,
        change: Value,
    ) -> Result<Receipt, Error> {
        self.control.changes.apply_change(principal, parse_change(change)).await
    }

    /// Applies `change` as the admin. Panics if it fails.
    pub async fn apply_change(&self, change: Value) -> Receipt {
        let result = self.apply_change_as(&self.admin, change.clone()).await;
        result.unwrap_or_else(|error| panic!("{change} failed: {error:?}"))
    }

    pub async fn create_definition(&self, kind: &str, name: &str, settings: Value) -> Receipt {
        self.apply_change(build_upsert("create", kind, name, settings)).await
    }

    /// Returns the plaintext of the new token.
    pub async fn create_token(&self, fields: Value) -> String {
        let mut receipt =
            self.apply_change(json!({ "kind": "create-token", "token": fields })).await;
        receipt.credentials.remove(0).token.unwrap()
    }

    pub async fn authenticate_token(&self, token: &str) -> Result<Principal, Error> {
        self.control.authenticator.authenticate(token.as_bytes()).await
    }

    pub async fn create_principal(&self, fields: Value) -> Principal {
        self.authenticate_token(&self.create_token(fields).await).await.unwrap()
    }

    /// Sends an event to `source`, and returns the event's id.
    pub async fn send_event(&self, source: &str, body: &str) -> String {
        let request = SampleRequest::from_body(body.into());
        let events = self.control.event_injector.inject_event(&self.admin, source, &request).await;
        events.unwrap()[0].event_id.to_string()
    }
}

pub fn build_dependencies(config: Value, store: Store) -> EngineDependencies {
    EngineDependencies {
        config: Config::new(config).unwrap(),
        store,
        keyring: Keyring::new(&[7; 32]).unwrap(),
        clock: Clock::simulated(START_TIME),
        transport: Arc::new(MockTransport),
        max_sockets: 16,
    }
}

pub fn parse_change(change: Value) -> Change {
    serde_json::from_value(change).unwrap()
}

pub fn build_upsert(mode: &str, kind: &str, name: &str, settings: Value) -> Value {
    json!({
        "kind": "define", "mode": mode, "of": kind, "name": name,
        "settings": { "$writeOnly": settings }, "generate": [],
    })
}

pub fn build_manifest_change(manifest: Value, prune: bool) -> Value {
    json!({ "kind": "manifest", "manifest": { "$writeOnly": manifest }, "prune": prune })
}

pub fn build_open_source_settings(sinks: &[&str]) -> Value {
    json!({ "unauthenticated": true, "dedupe": false, "sinks": sinks })
}

/// Advances the relay's clock without waiting.
pub async fn advance_time(duration: Duration) {
    time::pause();
    time::advance(duration).await;
    time::resume();
}

/// Runs the background tasks until `condition` is true. Panics after 30 seconds.
pub async fn wait_until(description: &str, condition: impl AsyncFn() -> bool) {
    let start = std::time::Instant::now();
    while !condition().await {
        assert!(start.elapsed() < Duration::from_secs(30), "timed out waiting for {description}");
        advance_time(Duration::from_millis(1)).await;
    }
}
