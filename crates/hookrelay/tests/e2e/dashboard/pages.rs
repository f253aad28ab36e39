use rustix::process::Signal;
use serde_json::json;

use super::{DashboardClient, get_body_text, get_header};
use crate::harness::{MockReceiver, TestServer};

async fn start_shop_server(receiver_status: u16) -> (TestServer, MockReceiver, DashboardClient) {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(move |_| receiver_status);
    let server = TestServer::start(&format!(
        "sources.shop = {{ unauthenticated = true, sinks = ['erp'] }}
         sinks.erp = {{ type = 'webhook', url = '{}', secret = 'private-secret' }}",
        receiver.url("/private-path")
    ))
    .await;
    let admin_client = DashboardClient::sign_in_as_admin(&server).await;
    (server, receiver, admin_client)
}

async fn post_event(server: &TestServer, event_type: &str, title: &str) -> String {
    let body = json!({ "type": event_type, "title": title }).to_string();
    server.post_webhook("/hooks/shop", &[], body).await.json()["eventId"].as_str().unwrap().into()
}

/// Returns the name and value of each hidden input in `page`.
fn parse_hidden_fields(page: &str) -> Vec<(&str, &str)> {
    let inputs = page.split(r#"<input type="hidden" name=""#).skip(1);
    inputs.filter_map(|input| input.split_once("\">")?.0.split_once(r#"" value=""#)).collect()
}

#[tokio::test]
async fn filters_select_events_and_invalid_filter_returns_400() {
    let (server, _receiver, admin_client) = start_shop_server(200).await;
    post_event(&server, "order.paid", "Green tea").await;
    post_event(&server, "refund.made", "Black coffee").await;
    server.wait_for_stats(json!({ "delivered": 2 })).await;
    let cases = [
        ("q=+TEA+", [true, false]),
        ("type=refund.*&within=1h", [false, true]),
        ("payload=coffee&source=shop", [false, true]),
        ("status=delivered&sink=erp&since=2025-06-01+10:00", [true, true]),
        ("status=attention", [false, false]),
        ("until=2025-06-01", [false, false]),
        ("severity=error", [false, false]),
    ];
    for (query, expected_matches) in cases {
        let page = admin_client.get_html(&format!("events?{query}")).await;
        assert_eq!(
            ["Green tea", "Black coffee"].map(|title| page.contains(title)),
            expected_matches,
            "{query}"
        );
    }
    let error_response = admin_client.get("events?since=yesterday").await;
    assert!(
        error_response.status == 400
            && get_body_text(&error_response).contains(r#"value="yesterday""#)
    );
    for path in ["sinks", "sinks/erp", "health", "audit"] {
        let page = admin_client.get_html(path).await;
        assert!(!page.contains("private-secret") && !page.contains("private-path"), "{path}");
    }
    assert!(
        admin_client
            .get_html("sinks/erp")
            .await
            .contains("This sink is defined in the config file")
    );
}

#[tokio::test]
async fn bulk_replay_includes_only_previewed_deliveries_that_are_still_dead() {
    let (server, receiver, admin_client) = start_shop_server(422).await;
    for title in ["Tea 1", "Tea 2", "Coffee 1"] {
        post_event(&server, "order.paid", title).await;
    }
    server.wait_for_stats(json!({ "dead": 3 })).await;
    let (search_path, filter_path) =
        ("changes/replay?q=tea", "changes/replay?status=attention&sink=erp");
    let confirmation_pages =
        [admin_client.get_html(search_path).await, admin_client.get_html(filter_path).await];
    post_event(&server, "order.paid", "Tea 3").await;
    server.wait_for_stats(json!({ "dead": 4 })).await;
    receiver.respond_with(|_| 200);

    let expected_messages = ["Replayed%202%2C%20skipped%200", "Replayed%201%2C%20skipped%202"];
    for ((path, confirmation_page), expected_message) in
        [search_path, filter_path].iter().zip(&confirmation_pages).zip(expected_messages)
    {
        let response = admin_client.post(path, &parse_hidden_fields(confirmation_page)).await;
        assert!(get_header(&response, "set-cookie").contains(expected_message), "{response:?}");
    }
    server.wait_for_stats(json!({ "dead": 1, "delivered": 3 })).await;

    let acknowledgement = [("reason", "obsolete"), ("note", "Sent by post")];
    admin_client
        .post("changes/acknowledge?status=attention&sink=erp&cause=rejected", &acknowledgement)
        .await;
    assert!(admin_client.get_html("attention").await.contains("No dead deliveries"));
}

#[tokio::test]
async fn large_or_binary_payload_is_truncated_on_page_and_downloads_in_full() {
    let (server, _receiver, admin_client) = start_shop_server(200).await;
    let json = format!(r#"{{"id":12345678901234567890123,"data":"{}"}}"#, "<".repeat(24 << 20));
    for (body, expected_text) in
        [(json.into_bytes(), "12345678901234567890123"), (vec![0, 255, 60], "00 ff 3c")]
    {
        let response = server
            .post_webhook("/hooks/shop", &[("content-type", "text/html")], body.clone())
            .await;
        let path = format!("events/{}", response.json()["eventId"].as_str().unwrap());
        let page = admin_client.get_html(&path).await;
        assert!(page.len() < 1 << 20 && page.contains(expected_text));
        let download_response = admin_client.get(&format!("{path}/raw")).await;
        assert!(
            download_response.body == body
                && get_header(&download_response, "content-type") == "application/octet-stream"
        );
    }
}

#[tokio::test]
async fn charts_count_each_event_once_across_a_restart() {
    let (server, _receiver, admin_client) = start_shop_server(422).await;
    post_event(&server, "order.paid", "Tea").await;
    post_event(&server, "order.paid", "Coffee").await;
    server.wait_for_stats(json!({ "dead": 2 })).await;
    let assert_chart_totals = async |client: DashboardClient| {
        for period in ["1h", "24h", "7d", "30d"] {
            let page = client.get_html(&format!("overview?period={period}")).await;
            assert!(page.contains("<dt>Events received</dt><dd>2</dd>"));
            assert!(page.contains("period. Failed attempts: 2. Dead deliveries: 2"));
        }
    };
    assert_chart_totals(admin_client.clone()).await;
    let server = server.restart(Signal::TERM).await;
    assert_chart_totals(DashboardClient { origin: server.url(""), ..admin_client }).await;
}

#[tokio::test]
async fn editor_keeps_hidden_settings_and_rejects_stale_revision() {
    let (server, _receiver, admin_client) = start_shop_server(200).await;
    let settings = json!({ "secret": "old-secret", "sinks": ["erp"], "max_body": "1MiB" });
    server.post("/sources", json!({ "name": "eu/shop", "settings": settings })).await;
    let form_html = admin_client.get_html("sources/eu%2Fshop/edit").await;
    assert!(form_html.contains("1MiB") && !form_html.contains("old-secret"));
    let mut fields = parse_hidden_fields(&form_html);
    fields.extend([("sinks", "erp"), ("routes.erp.filter.types", " a.*, b "), ("body", "x\r\ny")]);

    fields.push(("toml", "\r\nmax_body = 1MiB"));
    let error_response = admin_client.post("sources/eu%2Fshop/edit", &fields).await;
    assert!(
        error_response.status == 400
            && get_body_text(&error_response).contains("Line 2")
            && get_body_text(&error_response).contains(" a.*, b ")
    );
    *fields.last_mut().unwrap() = ("toml", "max_body = '1MiB'");
    assert_eq!(admin_client.post("sources/eu%2Fshop/edit", &fields).await.status, 303);
    let stored_definition = server.get("/sources/eu%2Fshop").await.json();
    let routes = json!({ "erp": { "filter": { "types": ["a.*", "b"] } } });
    let expected_settings =
        json!({ "sinks": ["erp"], "max_body": "1MiB", "body": "x\ny", "routes": routes });
    assert_eq!(
        (&stored_definition["settings"], &stored_definition["secrets"]),
        (&expected_settings, &json!(["secret"]))
    );
    assert_eq!(admin_client.post("sources/eu%2Fshop/edit", &fields).await.status, 409);
}

#[tokio::test]
async fn supports_every_source_lifecycle_change() {
    let (server, _receiver, admin_client) = start_shop_server(200).await;
    let fields = [("name", "mail"), ("provider", "email"), ("sinks", "erp")];
    assert!(
        get_body_text(&admin_client.post("new/source", &fields).await).contains("/hook/email/")
    );
    let sample_response = admin_client.post("sources/mail/sample", &[]).await;
    let event_path = get_header(&sample_response, "location").strip_prefix("/admin/").unwrap();
    assert!(admin_client.get_html(event_path).await.contains("Links in the email"));
    server.wait_for_stats(json!({ "pending": 0 })).await;

    for change_name in [
        "reveal",
        "rotate",
        "finish-rotation",
        "disable",
        "enable",
        "retire",
        "restore",
        "retire",
        "finalise",
    ] {
        assert!(
            admin_client
                .get_html("sources/mail")
                .await
                .contains(&format!("changes/{change_name}?")),
            "{change_name}"
        );
        let path = format!("changes/{change_name}?of=source&name=mail&what=slug");
        admin_client.get_html(&path).await;
        let response = admin_client.post(&path, &[]).await;
        assert!(response.status < 400, "{change_name}: {}", get_body_text(&response));
    }
    assert_eq!(admin_client.get("sources/mail").await.status, 404);
    assert!(admin_client.get_html("audit").await.contains("Finalise source mail"));
}

#[tokio::test]
async fn rotation_prompts_for_provider_issued_secret() {
    let server = TestServer::start("").await;
    let settings = json!({ "provider": "stripe", "secret": "whsec_old" });
    server
        .post("/sources", json!({ "name": "pay", "settings": settings }))
        .await
        .expect_status(200);
    let (admin_client, path) =
        (DashboardClient::sign_in_as_admin(&server).await, "changes/rotate?of=source&name=pay");
    let page = get_body_text(&admin_client.get(path).await);
    let alert = page.split_once(r#"role="alert">"#).unwrap().1.split_once("</p>").unwrap().0;
    assert!(alert.contains("<code>secret</code>") && page.contains(">Rotate</button>"), "{page}");
    admin_client.post(path, &[("secret", "whsec_new")]).await;
    assert_eq!(server.get("/sources/pay").await.json()["rotations"][0]["what"], "secret");
}
