use reqwest::Method;
use serde_json::{Value, json};

use super::{build_unauthenticated_source_config, build_webhook_sink_config, post_event};
use crate::harness::{ADMIN_TOKEN, MockReceiver, TestResponse, TestServer};

type QueryParameters<'a> = &'a [(&'a str, &'a str)];

/// Returns the ids of the events that match `query`, following `Link` headers through all pages.
async fn search_event_ids(server: &TestServer, query: QueryParameters<'_>) -> Vec<String> {
    let (mut event_ids, mut request) =
        (Vec::new(), server.request(Method::GET, "/events").query(query));
    loop {
        let response = TestResponse::send(request.bearer_auth(ADMIN_TOKEN)).await;
        let get_id = |event: &Value| event["id"].as_str().unwrap().to_owned();
        event_ids.extend(response.expect_status(200).as_array().unwrap().iter().map(get_id));
        let Some(link) = response.headers.get("link") else { return event_ids };
        request =
            server.request(Method::GET, link.to_str().unwrap().split(['<', '>']).nth(1).unwrap());
    }
}

#[tokio::test]
async fn search_matches_event_fields_and_payload() {
    let erp_receiver = MockReceiver::start().await;
    erp_receiver
        .respond_with(|request| if request.json()["type"] == "order.failed" { 422 } else { 200 });
    let title_setting = "title = '{{ payload.name }}'";
    let config = build_unauthenticated_source_config("shop", &["erp"], title_setting)
        + &build_unauthenticated_source_config("billing", &[], title_setting);
    let server = TestServer::start(
        &(config + &build_webhook_sink_config("erp", &erp_receiver.url("/"), "")),
    )
    .await;
    let paid_event_id =
        &*post_event(&server, "shop", json!({ "type": "order.paid", "name": "Émile 100%" })).await;
    let failed_event_id = &*post_event(
        &server,
        "shop",
        json!({ "type": "order.failed", "name": "Amile 1000", "note": "say \"hi\"" }),
    )
    .await;
    let invoice_response = server
        .post_webhook("/hooks/billing", &[], r#"{"type":"invoice","name":"x","city":"K\u00f6ln"}"#)
        .await
        .json();
    let invoice_event_id = invoice_response["eventId"].as_str().unwrap();
    server.wait_for_stats(json!({ "delivered": 1, "dead": 1 })).await;

    let delivery_id = paid_event_id.replace("evt_", "dlv_");
    let cases: [(QueryParameters, &[&str]); 14] = [
        (&[("q", " éMILE ")], &[paid_event_id]),
        (&[("q", "100%")], &[paid_event_id]),
        (&[("q", "bill")], &[invoice_event_id]),
        (&[("q", "order."), ("limit", "1")], &[failed_event_id, paid_event_id]),
        (&[("q", failed_event_id)], &[failed_event_id]),
        (&[("q", &delivery_id)], &[paid_event_id]),
        (&[("type", "order.*"), ("status", "delivered")], &[paid_event_id]),
        (&[("type", "order")], &[]),
        (&[("attention", "true")], &[failed_event_id]),
        (&[("sink", "erp")], &[failed_event_id, paid_event_id]),
        (&[("severity", "critical")], &[]),
        (&[("payload", "köln")], &[invoice_event_id]),
        (&[("payload", "SAY \"hi\""), ("source", "shop")], &[failed_event_id]),
        (&[("payload", "name"), ("until", "2020-01-01T00:00:00Z")], &[]),
    ];
    for (query, expected_event_ids) in cases {
        assert_eq!(search_event_ids(&server, query).await, expected_event_ids, "{query:?}");
    }
}

#[tokio::test]
async fn paginated_search_returns_every_match() {
    let server =
        TestServer::start("[sources.mail]\nprovider = 'sendgrid'\nunauthenticated = true").await;
    for batch_index in 0..3 {
        let build_event = |number: usize| json!({ "event": if number % 1000 == 1 { "bounce" } else { "open" }, "sg_event_id": format!("{batch_index}-{number}") });
        post_event(&server, "mail", (0..4000).map(build_event).collect()).await;
    }
    let ids_by_type = search_event_ids(&server, &[("q", "bounce"), ("limit", "5")]).await;
    assert_eq!(ids_by_type.len(), 12);
    assert_eq!(search_event_ids(&server, &[("payload", "bounce")]).await, ids_by_type);
}

#[tokio::test]
async fn long_search_returns_every_match_across_partial_responses() {
    let installation = crate::harness::Installation::new_sqlite();
    let server = installation
        .with_config(&build_unauthenticated_source_config("shop", &[], ""))
        .start_server()
        .await;
    let newest_event_id = post_event(&server, "shop", json!({ "type": "needle" })).await;
    let database_path = server.installation.path("hookrelay-data/hookrelay.db");
    let insert_copies_sql = "WITH RECURSIVE numbers (n) AS
                      (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 300000)
                  INSERT INTO events (id, nonce, source_id, received_at, size, delivery_count,
                      provider, type, title, severity)
                  SELECT id - n * 4096000, n, source_id, received_at - n, 0, 0, provider,
                      iif(n % 100000 = 0, 'needle', 'hay'), '', severity FROM events, numbers";
    rusqlite::Connection::open(database_path).unwrap().execute_batch(insert_copies_sql).unwrap();

    let page = server.get("/admin/events?q=needle").await;
    assert!(String::from_utf8_lossy(&page.body).contains("data-partial-results"));
    let event_ids = search_event_ids(&server, &[("q", "needle")]).await;
    assert_eq!((event_ids.len(), &event_ids[0]), (4, &newest_event_id));
    assert!(event_ids.is_sorted_by(|newer_id, older_id| newer_id > older_id));
}
