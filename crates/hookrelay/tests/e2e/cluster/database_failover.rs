//! Failovers to a synchronous streaming standby, compared with psql.

use std::time::{Duration, Instant};

use tokio::time::sleep;
use tokio_postgres::Client;

use super::{
    load::LoadGenerator,
    nodes::*,
    psql::query_with_psql,
    servers::{PartitionProxy, Postgres, parse_password_and_host},
};
use crate::harness::{MockReceiver, TestServer, connect_to_database, wait_until};

const RECOVERY_TIMEOUT: Duration = Duration::from_secs(15);
/// How long the name still leads to the old primary. The pools reconnect to it in that time.
const DNS_TTL: Duration = Duration::from_millis(1500);

/// Returns a primary and its synchronous standby.
async fn start_replicated_servers() -> (Postgres, Postgres) {
    let primary = Postgres::create().await;
    let standby = primary.create_standby().await;
    let client = connect_to_database(&primary.url).await;
    change_setting(&client, "synchronous_standby_names = '*'").await;
    wait_for_row(&client, "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'").await;
    (primary, standby)
}

async fn change_setting(client: &Client, assignment: &str) {
    client.batch_execute(&format!("ALTER SYSTEM SET {assignment}")).await.unwrap();
    client.batch_execute("SELECT pg_reload_conf()").await.unwrap();
}

async fn wait_for_row(client: &Client, sql: &str) {
    wait_until(sql, async || client.query(sql, &[]).await.unwrap().pop()).await;
}

async fn wait_until_node_disconnects(server: &Postgres) {
    let sql = "SELECT WHERE NOT EXISTS (
        SELECT FROM pg_stat_activity WHERE application_name = 'hookrelay')";
    wait_for_row(&connect_to_database(&server.url).await, sql).await;
}

async fn promote_standby(standby: &Postgres) {
    connect_to_database(&standby.url).await.batch_execute("SELECT pg_promote()").await.unwrap();
}

fn build_multi_host_url(servers: [&Postgres; 2], query: &str) -> String {
    let hosts = servers.map(|server| parse_password_and_host(&server.url).1);
    format!("{}?{query}", servers[0].url.replace(hosts[0], &hosts.join(",")))
}

/// A node that is receiving and delivering events.
struct LoadedNode {
    node: TestServer,
    receiver: MockReceiver,
    load_generator: LoadGenerator,
}

impl LoadedNode {
    async fn start(database_url: &str) -> Self {
        let receiver = MockReceiver::start().await;
        let installation =
            create_node_installation(database_url).with_config(&build_shop_config(&receiver));
        let node = installation.start_server().await;
        let load_generator = LoadGenerator::start(std::slice::from_ref(&node));
        load_generator.wait_for_new_delivery(&receiver).await;
        Self { node, receiver, load_generator }
    }

    /// Asserts that the node's commits, queries and listener move to `writer`, and that `writer` has
    /// every acknowledged event.
    async fn assert_moves_to(self, writer: &Postgres) {
        let started_at = Instant::now();
        self.load_generator.wait_for_new_delivery(&self.receiver).await;
        let client = connect_to_database(&writer.url).await;
        wait_for_row(&client, "SELECT FROM pg_stat_activity WHERE query = 'LISTEN hookrelay'")
            .await;
        assert!(started_at.elapsed() < RECOVERY_TIMEOUT, "took {:?}", started_at.elapsed());
        self.load_generator.stop_and_verify(&self.node, &self.receiver).await;
    }
}

async fn assert_psql_reaches(database_url: &str, server: &Postgres) {
    let port = parse_password_and_host(&server.url).1.split_once(':').unwrap().1;
    let result = query_with_psql(&create_node_installation(database_url), "SHOW port").await;
    assert_eq!(result.as_deref(), Ok(port));
}

#[tokio::test]
async fn node_leaves_old_primary_that_returns_as_standby_behind_one_name() {
    let (primary, standby) = start_replicated_servers().await;
    let proxy = PartitionProxy::start(&primary.url).await;
    let loaded_node = LoadedNode::start(&proxy.url).await;
    primary.run_action("stop").await;
    promote_standby(&standby).await;
    primary.write_data_file("standby.signal", "");
    primary.write_data_file("postgresql.auto.conf", "log_connections = on");
    primary.run_action("start").await;
    wait_until("a login on the old primary", async || {
        primary.read_log().contains("application_name=hookrelay").then_some(())
    })
    .await;
    sleep(DNS_TTL).await;
    proxy.set_target(&standby.url);
    loaded_node.assert_moves_to(&standby).await;
    wait_until_node_disconnects(&primary).await;
    assert_psql_reaches(&proxy.url, &standby).await;
}

#[tokio::test]
async fn node_leaves_old_primary_that_becomes_read_only_with_open_connections() {
    let (primary, standby) = start_replicated_servers().await;
    let proxy = PartitionProxy::start(&primary.url).await;
    let loaded_node = LoadedNode::start(&proxy.url).await;
    let client = connect_to_database(&primary.url).await;
    wait_for_row(&client, "SELECT FROM pg_stat_activity WHERE query = 'LISTEN hookrelay'").await;
    change_setting(&client, "default_transaction_read_only = on").await;
    wait_until("a write to fail", async || {
        primary.read_log().contains("in a read-only transaction").then_some(())
    })
    .await;
    promote_standby(&standby).await;
    proxy.set_target(&standby.url);
    loaded_node.assert_moves_to(&standby).await;
    assert_psql_reaches(&proxy.url, &standby).await;
    wait_until_node_disconnects(&primary).await;
}

/// Suspends the first host and promotes the second, for a node whose URL has `query`.
async fn assert_failover_from_suspended_host(query: &str) {
    let (primary, standby) = start_replicated_servers().await;
    let url = build_multi_host_url([&primary, &standby], query);
    let loaded_node = LoadedNode::start(&url).await;
    primary.suspend();
    promote_standby(&standby).await;
    let psql_url = format!("{url}&connect_timeout=2");
    tokio::join!(loaded_node.assert_moves_to(&standby), assert_psql_reaches(&psql_url, &standby));
    let new_node = create_node_installation(&url).start_server().await;
    new_node.get("/ready").await.expect_status(200);
}

#[tokio::test]
async fn node_fails_over_from_suspended_host_by_default() {
    assert_failover_from_suspended_host("target_session_attrs=read-write").await;
}

#[tokio::test]
async fn node_fails_over_with_connect_timeout_above_commit_timeout() {
    assert_failover_from_suspended_host("target_session_attrs=read-write&connect_timeout=3").await;
}

#[tokio::test]
async fn node_skips_standby_until_it_is_promoted() {
    let (primary, standby) = start_replicated_servers().await;
    let standby_installation =
        create_node_installation(&standby.url).with_env("HOOKRELAY_DATABASE_WAIT", "100ms");
    assert_failure_contains(standby_installation.run_command(&["serve"]).await, &["standby"]);

    let url = build_multi_host_url([&standby, &primary], "target_session_attrs=primary");
    assert_psql_reaches(&url, &primary).await;
    let loaded_node = LoadedNode::start(&url).await;
    primary.run_action("stop").await;
    promote_standby(&standby).await;
    loaded_node.assert_moves_to(&standby).await;
    assert_psql_reaches(&url, &standby).await;
}
