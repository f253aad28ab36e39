use reqwest::Method;
use serde_json::{Value, json};

use super::{
    build_github_source_config, build_unauthenticated_source_config, build_webhook_sink_config,
    post_event, post_github_event,
};
use crate::harness::{MockReceiver, TestResponse, TestServer, wait_for_signal};

#[tokio::test]
async fn token_access_is_limited_by_grants_and_source_list() {
    let erp_receiver = MockReceiver::start().await;
    erp_receiver.respond_with(|_| 422);
    let shop_config = build_unauthenticated_source_config("shop", &["erp"], "title = 'Private'")
        + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "");
    let server =
        TestServer::start(&(build_github_source_config("mistyped", "") + &shop_config)).await;
    post_github_event(&server, "another", 0, "").await;
    post_event(&server, "shop", json!({})).await;
    server.wait_for_stats(json!({ "dead": 1 })).await;
    let dead_signal = wait_for_signal(&server, "delivery-dead", "open").await;
    let acknowledge_path = format!("/signals/{}/acknowledge", dead_signal["id"].as_str().unwrap());

    let create_token = async |settings: Value| {
        server.post("/tokens", settings).await.expect_status(200)["credentials"][0]["token"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let read_token = create_token(json!({ "name": "reader", "grants": ["read"] })).await;
    let hub_token = create_token(
        json!({ "name": "hub", "grants": ["read", "resolve", "retry"], "sources": ["hub"] }),
    )
    .await;
    let get_with_token = async |token: &str, path: &str| {
        TestResponse::send(server.request(Method::GET, path).bearer_auth(token)).await
    };
    let post_with_token = async |token: &str, path: &str, body: Value| {
        TestResponse::send(server.request(Method::POST, path).bearer_auth(token).json(&body)).await
    };
    let build_obsolete_reason_body = || json!({ "reason": "obsolete" });

    assert_eq!(
        get_with_token(&read_token, "/events?q=private").await.expect_status(200),
        json!([])
    );
    get_with_token(&read_token, "/events?payload=a").await.expect_error(403, "forbidden");
    post_with_token(&read_token, &acknowledge_path, build_obsolete_reason_body())
        .await
        .expect_error(403, "forbidden");
    for path in ["/rejected/verify", "/events/erase", "/doctor"] {
        post_with_token(&read_token, path, json!({ "source": "shop" }))
            .await
            .expect_error(403, "forbidden");
    }

    let signals = get_with_token(&hub_token, "/signals").await.expect_status(200);
    assert_eq!((signals.as_array().unwrap().len(), &signals[0]["source"]), (1, &json!("hub")));
    assert_eq!(
        get_with_token(&hub_token, "/events?attention=true").await.expect_status(200),
        json!([])
    );
    for path in ["/status", "/metrics", "/attention", "/rejected?source=shop"] {
        get_with_token(&hub_token, path).await.expect_error(403, "forbidden");
    }
    post_with_token(&hub_token, &acknowledge_path, build_obsolete_reason_body())
        .await
        .expect_error(404, "not_found");
    assert_eq!(
        post_with_token(&hub_token, "/deliveries/acknowledge", build_obsolete_reason_body())
            .await
            .expect_status(200)["count"],
        0
    );
}

#[tokio::test]
async fn acknowledge_and_erase_plans_apply_previewed_changes() {
    let erp_receiver = MockReceiver::start().await;
    erp_receiver.respond_with(|_| 422);
    let server = TestServer::start(
        &(build_unauthenticated_source_config("shop", &["erp"], "")
            + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "")),
    )
    .await;
    let event_ids = [
        post_event(&server, "shop", json!([1])).await,
        post_event(&server, "shop", json!([2])).await,
    ];
    server.wait_for_stats(json!({ "dead": 2 })).await;
    let changes = [
        ("/deliveries/acknowledge", json!({ "reason": "obsolete", "cause": "rejected" }), 2),
        ("/events/erase", json!({ "ids": [event_ids[0]] }), 1),
        ("/events/erase", json!({ "source": "shop" }), 1),
    ];
    for (path, body, expected_count) in changes {
        let preview = server.post(&format!("{path}?preview=true"), body).await.expect_status(200);
        let apply_path = format!("/plans/{}/apply", preview["plan"]["id"].as_str().unwrap());
        let apply_result = server.post(&apply_path, json!({})).await.expect_status(200);
        assert_eq!([&preview["count"], &apply_result["count"]], [expected_count; 2]);
        assert_eq!(
            server.post(&apply_path, json!({})).await.expect_status(200)["count"],
            expected_count,
            "applying a plan again must return the stored receipt"
        );
    }
}
