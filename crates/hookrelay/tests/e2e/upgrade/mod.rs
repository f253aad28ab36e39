//! Starts the current binary on stores that a released binary wrote. See `format_1/README.md`.

mod manifest;
mod restore;
mod tcp_proxy;

use std::{fs::File, path::PathBuf, time::Duration};

use reqwest::Method;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use self::{manifest::Manifest, tcp_proxy::forward_connections};
use crate::{
    github::MockGithub,
    harness::{DirectConnection, Installation, MockReceiver, TestResponse, TestServer, wait_until},
};

#[tokio::test]
async fn sqlite_format_1_is_readable_and_its_queue_is_delivered() {
    Fixture::restore(StoreKind::Sqlite).await.assert_matches_manifest().await;
}

#[tokio::test]
async fn postgres_format_1_is_readable_and_its_queue_is_delivered() {
    Fixture::restore(StoreKind::Postgres).await.assert_matches_manifest().await;
}

#[tokio::test]
async fn sqlite_format_1_is_readable_after_key_rotation() {
    Fixture::restore(StoreKind::Sqlite).await.rotate_key().await.assert_matches_manifest().await;
}

#[tokio::test]
async fn postgres_format_1_is_readable_after_key_rotation() {
    Fixture::restore(StoreKind::Postgres).await.rotate_key().await.assert_matches_manifest().await;
}

#[tokio::test]
async fn sqlite_format_1_is_readable_after_a_kill_during_the_upgrade() {
    let fixture = Fixture::restore(StoreKind::Sqlite).await;
    let database = DirectConnection::open(&fixture.installation).await;
    // The migration updates this row, and then runs the trigger's query forever.
    let insert_row = "INSERT INTO settled (id, event_id, sink_id, lane, order_key, flags, attempts,
        generation, status, settled_at) VALUES (1, 1, 1, 1, 0, 0, 0, 0, 1, 0)";
    let create_trigger = "CREATE TRIGGER stall AFTER UPDATE ON settled BEGIN
        SELECT count(*) FROM (
            WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n FROM numbers)
            SELECT n FROM numbers);
        END";
    for sql in [insert_row, create_trigger] {
        database.execute(sql).await;
    }
    let DirectConnection::Sqlite(connection) = &database else { panic!("expected SQLite") };
    connection.busy_timeout(Duration::ZERO).unwrap();
    let mut busy_count = 0;
    fixture
        .kill_server_when(async || {
            let is_busy = connection.execute_batch("BEGIN IMMEDIATE; ROLLBACK").is_err();
            busy_count = if is_busy { busy_count + 1 } else { 0 };
            busy_count == 5
        })
        .await;
    assert_eq!(database.query_integer("PRAGMA user_version").await, 1);
    for sql in ["DROP TRIGGER stall", "DELETE FROM settled WHERE id = 1"] {
        database.execute(sql).await;
    }
    drop(database);
    fixture.assert_matches_manifest().await;
}

#[tokio::test]
async fn postgres_format_1_is_readable_after_a_kill_during_the_upgrade() {
    let fixture = Fixture::restore(StoreKind::Postgres).await;
    let database = DirectConnection::open(&fixture.installation).await;
    // The migration changes this table last.
    for sql in ["BEGIN", "LOCK settled IN SHARE MODE"] {
        database.execute(sql).await;
    }
    let count_waiters = "SELECT count(*) FROM pg_locks WHERE NOT granted
        AND relation = 'settled'::regclass
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())";
    fixture.kill_server_when(async || database.query_integer(count_waiters).await > 0).await;
    database.execute("ROLLBACK").await;
    assert_eq!(database.query_integer("SELECT version FROM hookrelay_format").await, 1);
    fixture.assert_matches_manifest().await;
}

const KEY_PATH: &str = "hookrelay-data/key";

#[derive(Clone, Copy)]
enum StoreKind {
    Sqlite,
    Postgres,
}

impl StoreKind {
    fn get_fixture_path(self, file_name: &str) -> PathBuf {
        let directory_name = match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgres",
        };
        [env!("CARGO_MANIFEST_DIR"), "tests/e2e/upgrade/format_1", directory_name, file_name]
            .iter()
            .collect()
    }

    fn read_fixture_text(self, file_name: &str) -> String {
        std::fs::read_to_string(self.get_fixture_path(file_name)).unwrap()
    }
}

/// A copy of a fixture, with no server running yet.
struct Fixture {
    installation: Installation,
    manifest: Manifest,
    /// Tests of one fixture run one at a time, because they listen on the same addresses.
    _lock_file: File,
}

impl Fixture {
    async fn restore(store_kind: StoreKind) -> Self {
        let lock_file = File::open(store_kind.get_fixture_path("manifest.json")).unwrap();
        lock_file.lock().unwrap();
        let manifest: Manifest =
            serde_json::from_str(&store_kind.read_fixture_text("manifest.json")).unwrap();
        let installation = Installation::new_sqlite()
            .with_config(&store_kind.read_fixture_text("hookrelay.toml"))
            .with_env("HOOKRELAY_ADMIN_TOKEN", store_kind.read_fixture_text("admin-token").trim());
        std::fs::create_dir(installation.path("hookrelay-data")).unwrap();
        installation.write_file(KEY_PATH, store_kind.read_fixture_text("key"));

        let age_ms = manifest.get_age_ms();
        let installation = match store_kind {
            StoreKind::Sqlite => {
                restore::restore_sqlite(&installation.path("hookrelay-data/hookrelay.db"), age_ms);
                installation
            }
            StoreKind::Postgres => installation
                .with_env("HOOKRELAY_DATABASE", &restore::restore_postgres(age_ms).await),
        };
        Self { installation, manifest, _lock_file: lock_file }
    }

    async fn kill_server_when(&self, mut is_migrating: impl AsyncFnMut() -> bool) {
        let mut child = self.installation.build_command(&["serve"]).spawn().unwrap();
        wait_until("the migration to stall", async || is_migrating().await.then_some(())).await;
        child.kill().await.unwrap();
    }

    async fn rotate_key(self) -> Self {
        let read_key = || std::fs::read_to_string(self.installation.path(KEY_PATH)).unwrap();
        let old_key = read_key();
        let output = self.installation.run_command(&["key", "rotate"]).await;
        assert!(output.status.success(), "{output:?}");
        assert!(!read_key().contains(old_key.trim()), "the key file still has the old key");
        self
    }

    async fn assert_matches_manifest(&self) {
        let Self { installation, manifest, .. } = self;
        let github_mock = MockGithub::start().await;
        github_mock.set_state(manifest.github_state.clone()).await;
        let github_listener = bind_address(&manifest.github_address).await;
        let _github_proxy =
            forward_connections(github_listener, github_mock.url.trim_start_matches("http://"));
        // Until this listener accepts connections, no attempt finishes, so the queue stays as it
        // was stored.
        let receiver_listener = bind_address(&manifest.receiver_address).await;

        let server = installation.start_server().await;
        github_mock.set_state(json!({ "relay": server.address })).await;
        let path = format!("/sources/{}", manifest.rotating_source);
        wait_until("the stored GitHub rotation to finish", async || {
            let source = get_json(&server, &path).await;
            (source["rotations"] == json!([])).then_some(())
        })
        .await;
        for exchange in manifest.exchanges.iter() {
            exchange.replay_and_assert_response(&server).await;
        }

        let receiver = MockReceiver::start().await;
        let _receiver_proxy = forward_connections(receiver_listener, &receiver.address.to_string());
        let stats = wait_until("an empty queue", async || {
            Some(get_json(&server, "/stats").await).filter(|stats| stats["pending"] == 0)
        })
        .await;
        manifest.assert_deliveries(&receiver.requests(), &stats);
        assert_eq!(github_mock.get_state_list("violations").await, [] as [Value; 0]);
    }
}

/// Binds `address`, and retries because a test run in another checkout may be using it.
async fn bind_address(address: &str) -> TcpListener {
    wait_until(&format!("{address} to be free"), async || TcpListener::bind(address).await.ok())
        .await
}

/// Sends a GET request with the fixture's admin token.
async fn get_json(server: &TestServer, path: &str) -> Value {
    let token = &server.installation.env["HOOKRELAY_ADMIN_TOKEN"];
    let request = server.request(Method::GET, path).bearer_auth(token);
    TestResponse::send(request).await.expect_status(200)
}
