//! Helpers for nodes that share a database.

use std::process::Output;

use serde_json::Value;

use crate::harness::{Installation, MockReceiver, TestServer, connect_to_database, wait_until};

const ENCRYPTION_KEY: &str = "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff";

/// Returns a config in which source `shop` routes to `audit`, and to `erp` ordered by
/// `payload.key`. Appended lines apply to the sink `erp`.
pub fn build_shop_config(receiver: &MockReceiver) -> String {
    format!(
        r#"
        ingest = {{ allow_networks = ["127.0.0.0/8"] }}

        [sources.shop]
        provider = "generic"
        unauthenticated = true
        dedupe = "payload.id"
        sinks = ["erp", "audit"]
        routes.erp.order_by = "payload.key"

        [sinks.audit]
        type = "webhook"
        url = "{}"
        secret = "a secret"

        [sinks.erp]
        type = "webhook"
        url = "{}"
        secret = "a secret"
        "#,
        receiver.url("/audit"),
        receiver.url("/erp")
    )
}

pub fn create_node_installation(database_url: &str) -> Installation {
    Installation::new_sqlite()
        .with_env("HOOKRELAY_DATABASE", database_url)
        .with_env("HOOKRELAY_KEY", ENCRYPTION_KEY)
}

/// Starts the nodes concurrently. The database may have no tables yet.
pub async fn start_three_nodes(database_url: &str, config: &str) -> Vec<TestServer> {
    let [a, b, c] = [(); 3].map(|()| create_node_installation(database_url).with_config(config));
    <[_; 3]>::from(tokio::join!(a.start_server(), b.start_server(), c.start_server())).into()
}

/// Waits until `node_count` nodes have joined and every shard is leased to its assigned node.
pub async fn wait_until_balanced(database_url: &str, node_count: i64) {
    let sql = "SELECT count(*) = $1 AND count(*) = (SELECT count(DISTINCT node) FROM leases)
                   AND NOT EXISTS (
                       (SELECT DISTINCT ON (shard) shard, id FROM nodes, unnest(shards) shard
                        ORDER BY shard, hashint8extended(shard, number))
                       EXCEPT SELECT shard, node FROM leases)
               FROM nodes";
    let client = connect_to_database(database_url).await;
    let is_balanced =
        async || client.query_one(sql, &[&node_count]).await.unwrap().get::<_, bool>(0);
    wait_until("the shards to be balanced", async || is_balanced().await.then_some(())).await;
}

/// Returns the node number that `node` was assigned each time it joined the cluster.
pub fn list_assigned_node_numbers(node: &TestServer) -> Vec<Value> {
    node.list_log_values("node")
}

/// Removes and returns the node that leases `erp`. `nodes` must contain every node in the cluster.
pub async fn take_erp_owner(database_url: &str, nodes: &mut Vec<TestServer>) -> TestServer {
    wait_until_balanced(database_url, nodes.len() as i64).await;
    let sql = "SELECT number FROM nodes JOIN leases ON node = nodes.id
               JOIN identities i ON i.id = shard WHERE kind = 'sink' AND name = 'erp'";
    let owner_number: i64 =
        connect_to_database(database_url).await.query_one(sql, &[]).await.unwrap().get(0);
    let is_owner =
        |node: &TestServer| list_assigned_node_numbers(node).pop().unwrap() == owner_number;
    nodes.remove(nodes.iter().position(is_owner).unwrap())
}

/// Asserts exit code 1, and returns stdout followed by stderr.
#[track_caller]
pub fn expect_failure_output(output: Output) -> String {
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

/// Asserts exit code 1, and that the output contains every one of `terms`.
#[track_caller]
pub fn assert_failure_contains(output: Output, terms: &[&str]) {
    let text = expect_failure_output(output);
    assert!(terms.iter().all(|term| text.contains(term)), "expected {terms:?} in: {text}");
}

/// Asserts success, and returns stdout.
#[track_caller]
pub fn expect_success_output(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}
