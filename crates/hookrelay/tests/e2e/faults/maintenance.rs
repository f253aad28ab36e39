//! Background tasks after a store error and after a long uptime.

use rustix::process::Signal;
use serde_json::json;

use crate::{
    engine::support::{expect_string, get_unix_seconds},
    harness::{DirectConnection, Installation, wait_until},
};

#[tokio::test]
async fn use_of_old_secret_is_saved_after_a_store_error() {
    let installation = Installation::new().await.with_config("").with_env("HOOKRELAY_LOG", "debug");
    let server = installation.start_server().await;
    let source =
        json!({ "name": "shop", "settings": { "scheme": "bearer" }, "generate": ["secret"] });
    let old_secret = expect_string(
        &server.post("/sources", source).await.expect_status(200)["credentials"][0]["secret"],
    );
    server.post("/sources/shop/rotate", json!({ "what": "secret" })).await.expect_status(200);

    let database = DirectConnection::open(&installation).await;
    database.execute("ALTER TABLE meta RENAME COLUMN value TO renamed_value").await;
    let authorization = format!("Bearer {old_secret}");
    server.post_webhook("/hooks/shop", &[("authorization", &authorization)], "{}").await;
    server.wait_for_log_entry(json!({ "task": "save-rotation-usage" })).await;
    database.execute("ALTER TABLE meta RENAME COLUMN renamed_value TO value").await;

    wait_until("`oldLastUsedAt` to be set", async || {
        server.get("/sources/shop").await.json()["rotations"][0]["oldLastUsedAt"].as_str().map(drop)
    })
    .await;
}

#[tokio::test]
async fn signals_are_pruned_30_days_after_they_resolve() {
    let installation = Installation::new().await;
    installation.start_server().await.stop(Signal::TERM).await;
    let database = DirectConnection::open(&installation).await;
    let [expired_at, recent_at] = [31, 29].map(|days| (get_unix_seconds() - days * 86_400) * 1000);
    for sql in [
        format!(
            "INSERT INTO signals (code, source, sink, first_seen, last_seen, count, resolved_at)
             VALUES ('sink-unhealthy', '', 'expired', 1, 1, 1, {expired_at}),
                 ('sink-unhealthy', '', 'recent', 1, 1, 1, {recent_at}),
                 ('sink-unhealthy', '', 'open', 1, 1, 1, NULL)"
        ),
        format!(
            "INSERT INTO alerts (topic, told_at, is_open)
             VALUES ('expired', {expired_at}, 0), ('recent', {recent_at}, 0), ('open', 1, 1)"
        ),
    ] {
        database.execute(&sql).await;
    }

    let _server = installation.start_server().await;
    let count_rows = async |names: &str| {
        let sql = format!(
            "SELECT (SELECT count(*) FROM signals WHERE sink IN ({names}))
                 + (SELECT count(*) FROM alerts WHERE topic IN ({names}))"
        );
        database.query_integer(&sql).await
    };
    wait_until("the pruning", async || (count_rows("'expired'").await == 0).then_some(())).await;
    assert_eq!(count_rows("'recent', 'open'").await, 4);
}
