use serde_json::{Value, json};

use super::collect_field;
use crate::harness::{MockReceiver, TestServer};

/// Returns a config with the source `in`, extended by `source_settings`, and the sinks `raw` and
/// `chat`.
fn build_config(receiver: &MockReceiver, source_settings: &str) -> String {
    let (raw_url, chat_url) = (receiver.url("/raw"), receiver.url("/chat"));
    format!(
        "sinks.raw = {{ type = 'webhook', url = '{raw_url}', signature = 'none' }}
        sinks.chat = {{ type = 'discord', url = '{chat_url}' }}
        [sources.in]
        unauthenticated = true
        sinks = ['raw', 'chat']
        {source_settings}"
    )
}

/// Posts an event and returns its deliveries.
async fn post_event_and_get_deliveries(
    server: &TestServer,
    headers: &[(&str, &str)],
    body: &'static str,
) -> Value {
    let event_id =
        server.post_webhook("/hooks/in", headers, body).await.expect_status(200)["eventId"].take();
    server.get(&format!("/events/{}", event_id.as_str().unwrap())).await.json()["deliveries"].take()
}

#[tokio::test]
async fn filtered_delivery_is_stored_with_its_rule() {
    let receiver = MockReceiver::start().await;
    let source_settings = "filter = { types = ['order.*'], exclude_types = ['order.viewed'] }
        routes.raw.filter.when = 'payload.id == 9007199254740993'
        routes.chat.title = '{% if payload.test %}{{ skip() }}{% endif %}'";
    let server = TestServer::start(&build_config(&receiver, source_settings)).await;
    let viewed_deliveries =
        post_event_and_get_deliveries(&server, &[], r#"{"type":"order.viewed"}"#).await;
    assert_eq!(
        collect_field(&viewed_deliveries, "reason"),
        json!(["source-filter", "source-filter"])
    );
    assert_eq!(
        viewed_deliveries[0]["rule"],
        "type `order.viewed` matches `order.viewed` in exclude_types"
    );
    let adjacent_id_deliveries = post_event_and_get_deliveries(
        &server,
        &[],
        r#"{"type":"order.paid","id":9007199254740992,"test":true}"#,
    );
    assert_eq!(
        collect_field(&adjacent_id_deliveries.await, "reason"),
        json!(["route-filter", "template-skip"])
    );
    post_event_and_get_deliveries(&server, &[], r#"{"type":"order.paid","id":9007199254740993}"#)
        .await;
    server.wait_for_stats(json!({ "delivered": 2, "filtered": 4, "pending": 0 })).await;
    assert_eq!(receiver.requests().len(), 2);
}

#[tokio::test]
async fn record_only_events_reach_raw_webhooks_and_unparsed_events_reach_all_sinks() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_config(&receiver, "provider = 'github'")).await;
    let ping_deliveries = post_event_and_get_deliveries(
        &server,
        &[("x-github-event", "ping"), ("x-github-delivery", "1")],
        r#"{"zen":"Hi","hook_id":1}"#,
    )
    .await;
    assert_eq!(collect_field(&ping_deliveries, "reason"), json!([null, "record-only"]));
    post_event_and_get_deliveries(
        &server,
        &[("x-github-event", "issues"), ("x-github-delivery", "2")],
        "not even JSON",
    )
    .await;
    server.wait_for_stats(json!({ "delivered": 3, "filtered": 1 })).await;
}

#[tokio::test]
async fn templates_render_descriptions_and_payloads_with_exact_numbers() {
    let receiver = MockReceiver::start().await;
    let source_settings = r#"title = "Order {{ payload.id }}"
        routes.raw.payload = '{"order": {{ payload.id }}, "note": "By {{ payload.name }}"}'
        routes.chat.body = "{{ payload.total | money('jpy') }} from {{ payload.name }}"
        routes.chat.url = "https://shop.example.com/{{ payload.id }}"
        routes.chat.severity = "{{ payload.name > 5 if payload.fails }}""#;
    let server = TestServer::start(&build_config(&receiver, source_settings)).await;
    post_event_and_get_deliveries(
        &server,
        &[],
        r#"{"id":123456789012345678901,"total":1250,"name":"\"*A*\""}"#,
    )
    .await;
    let mut received_requests = receiver.wait_for_requests(2).await;
    received_requests.sort_by_key(|request| request.path.clone());
    let embed = &received_requests[0].json()["embeds"][0];
    assert_eq!(embed["title"], "Order 123456789012345678901");
    assert_eq!(embed["url"], "https://shop.example.com/123456789012345678901");
    assert_eq!(embed["description"], r#"1250 JPY from "\*A\*""#);
    assert_eq!(
        received_requests[1].body,
        r#"{"order": 123456789012345678901, "note": "By \"*A*\""}"#
    );

    post_event_and_get_deliveries(&server, &[], r#"{"id":2,"name":"B","fails":true}"#).await;
    server.wait_for_stats(json!({ "delivered": 4, "dead": 0 })).await;
    server.wait_for_log_entry(json!({ "signal": "template-failed", "source": "in" })).await;
}

#[tokio::test]
async fn failing_rule_dead_letters_delivery_and_replay_reevaluates_it() {
    let receiver = MockReceiver::start().await;
    let build_config_with_price = |price_expression: &str| {
        let filter_setting = format!("routes.chat.filter.when = '{price_expression} > 100'");
        build_config(
            &receiver,
            &format!(
                "{filter_setting}\nroutes.raw.payload = '[{{{{ {price_expression} > 100 }}}}]'"
            ),
        )
    };
    let server = TestServer::start(&build_config_with_price("payload.price")).await;
    for body in [r#"{"price":"500.00"}"#, r#"{"price":"5.00"}"#] {
        let reasons =
            collect_field(&post_event_and_get_deliveries(&server, &[], body).await, "reason");
        assert_eq!(reasons, json!(["template-failed", "expression-failed"]));
    }
    assert_eq!(
        server.post("/deliveries/replay", json!({"source": "in"})).await.expect_status(200)["count"],
        4
    );
    server.wait_for_stats(json!({ "dead": 4, "pending": 0 })).await;
    assert!(receiver.requests().is_empty());

    server.reload_config(&build_config_with_price("payload.price | float")).await;
    server.post("/deliveries/replay", json!({"source": "in"})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 3, "filtered": 1, "dead": 0 })).await;
    let raw_requests = receiver.requests().into_iter().filter(|request| request.path == "/raw");
    let mut bodies: Vec<_> = raw_requests.map(|request| request.body).collect();
    bodies.sort();
    assert_eq!(bodies, ["[false]", "[true]"]);
}
