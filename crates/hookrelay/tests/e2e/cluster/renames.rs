//! Nodes that join a cluster after a source and a sink were renamed.

use super::nodes::create_node_installation;
use crate::{
    engine::support::build_sink_config,
    harness::{MockReceiver, connect_to_database, create_test_database},
};

#[tokio::test]
async fn joining_node_gets_id_of_previous_name_only_while_another_node_uses_it() {
    let receiver = MockReceiver::start().await;
    let build_config = |name: &str, setting: &str| {
        format!("[sources.{name}]\nunauthenticated = true\nsinks = ['{name}']\n{setting}\n")
            + &build_sink_config(name, &receiver.url("/"), setting)
    };
    for (is_rollout_complete, expected_id) in [(false, 1), (true, 2)] {
        let database_url = create_test_database().await;
        let start_node = async |config: &str| {
            create_node_installation(&database_url).with_config(config).start_server().await
        };
        let old_config = build_config("partner", "");
        let new_config = build_config("acme", "renamed_from = 'partner'");
        let first_node = start_node(&old_config).await;
        let _second_node = start_node(&new_config).await;
        if is_rollout_complete {
            first_node.reload_config(&new_config).await;
        }
        let _joining_node = start_node(&old_config).await;

        let sql = "SELECT array_agg(id) FROM identities WHERE name = 'partner' AND latest = 1";
        let row = connect_to_database(&database_url).await.query_one(sql, &[]).await.unwrap();
        assert_eq!(row.get::<_, Vec<i64>>(0), [expected_id; 2]);
    }
}
