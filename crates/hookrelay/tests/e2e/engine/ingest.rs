//! `POST /ingest`.

use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::support::*;
use crate::harness::{
    ADMIN_TOKEN, Installation, MockReceiver, MockResponse, TIMEOUT, TestResponse, TestServer,
};

const ALLOW_LOOPBACK_CONFIG: &str = "[ingest]\nallow_networks = ['127.0.0.1']\n";

async fn start_server_allowing_loopback(settings: &str) -> (TestServer, MockReceiver) {
    (
        TestServer::start(&format!("{ALLOW_LOOPBACK_CONFIG}{settings}")).await,
        MockReceiver::start().await,
    )
}

/// Builds an `/ingest` request for `url`. The fields of `overrides` replace the defaults.
fn build_ingest_request(url: &str, overrides: Value) -> Value {
    let mut request = json!({ "url": url, "secret": SECRET, "payload": {} });
    request.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    request
}

async fn post_raw_ingest(server: &TestServer, body: String) -> TestResponse {
    TestResponse::send(server.request(Method::POST, "/ingest").bearer_auth(ADMIN_TOKEN).body(body))
        .await
}

#[tokio::test]
async fn sends_payload_unchanged_with_default_or_requested_signature() {
    let (server, receiver) = start_server_allowing_loopback("signature = 'sha256'").await;
    let payload =
        "{ \"z\":12345678901234567890123,\r\n \"a\":1.10, \"s\":\"\\u00e9\\ud800\\u0000é\" }";
    let url = receiver.url("/in?x=1");
    let body =
        format!(r#"{{"payload": {payload} ,"url":"{url}","secret":"{SECRET}","type":"a.b"}}"#);
    let response = post_raw_ingest(&server, body).await.expect_status(202);
    assert_eq!(response["status"], "queued");
    wait_for_delivery(&server, &expect_string(&response["id"]), "ingest", "delivered").await;
    server
        .post("/ingest", build_ingest_request(&url, json!({ "signature": "standard" })))
        .await
        .expect_status(202);

    let [first_request, second_request] = &receiver.wait_for_requests(2).await[..] else {
        panic!("too many requests")
    };
    assert_eq!((&*first_request.body, &*first_request.path), (payload.as_bytes(), "/in?x=1"));
    let header_names = ["content-type", "x-event-type", "x-hookrelay-signature-256"];
    let signature = format!("sha256={}", compute_hmac_sha256_hex(SECRET, payload));
    assert_eq!(
        header_names.map(|name| first_request.header(name)),
        ["application/json", "a.b", &signature]
    );
    assert!(second_request.header("webhook-signature").starts_with("v1,"));
}

#[tokio::test]
async fn idempotency_key_header_is_the_default_id() {
    let (server, receiver) = start_server_allowing_loopback("").await;
    let post_with_key = async |key: &str, body: Value| {
        let request = server.request(Method::POST, "/ingest").bearer_auth(ADMIN_TOKEN);
        TestResponse::send(request.header("idempotency-key", key).body(body.to_string())).await
    };
    let build_request = |overrides| build_ingest_request(&receiver.url("/"), overrides);
    let request = build_request(json!({}));
    assert_eq!(post_with_key("a", request.clone()).await.expect_status(202)["id"], "a");
    assert_eq!(post_with_key("a", request.clone()).await.expect_status(200)["duplicate"], true);
    server.post("/ingest", build_request(json!({ "id": "a" }))).await.expect_status(200);
    post_with_key("a", build_request(json!({ "payload": 2 }))).await.expect_error(409, "conflict");
    assert_eq!(
        post_with_key("a", build_request(json!({ "id": "b" }))).await.expect_status(202)["id"],
        "b"
    );
    post_with_key(&"x".repeat(257), request.clone()).await.expect_status(400);

    for is_duplicate in [false, true] {
        let results = post_with_key("c", json!([request, request])).await.expect_status(202);
        for (index, id) in ["c:0", "c:1"].into_iter().enumerate() {
            assert_eq!(results[index]["id"], id);
            assert_eq!(results[index]["duplicate"], is_duplicate);
        }
    }
    server.wait_for_stats(json!({ "delivered": 4, "pending": 0 })).await;
}

#[tokio::test]
async fn duplicate_id_is_sent_once_and_conflicts_with_different_content() {
    let (server, receiver) = start_server_allowing_loopback("").await;
    let (url, id_override) = (receiver.url("/"), json!({ "id": "order-1" }));
    assert_eq!(
        server
            .post("/ingest", build_ingest_request(&url, id_override.clone()))
            .await
            .expect_status(202)["id"],
        "order-1"
    );
    wait_for_delivery(&server, "order-1", "ingest", "delivered").await;

    let server = server.restart(Signal::KILL).await;
    let duplicate_response = server
        .post("/ingest", build_ingest_request(&url, id_override.clone()))
        .await
        .expect_status(200);
    assert_eq!(
        (&duplicate_response["id"], &duplicate_response["status"]),
        (&json!("order-1"), &json!("delivered"))
    );
    server
        .post("/ingest", build_ingest_request(&receiver.url("/other"), id_override))
        .await
        .expect_error(409, "conflict");
    server
        .post("/ingest", build_ingest_request(&url, json!({ "id": "order-1", "payload": 2 })))
        .await
        .expect_error(409, "conflict");
    server.wait_for_stats(json!({ "delivered": 1, "pending": 0 })).await;
    assert_eq!(receiver.requests().len(), 1);
}

#[tokio::test]
async fn array_is_stored_atomically() {
    let (server, receiver) = start_server_allowing_loopback("").await;
    let build_item = |id, payload| {
        build_ingest_request(&receiver.url("/"), json!({ "id": id, "payload": payload }))
    };
    let response = server
        .post("/ingest", json!([build_item("a", 1), build_item("b", 2), build_item("a", 1)]))
        .await;
    let results = response.expect_status(202);
    assert_eq!([0, 1, 2].map(|index| results[index]["duplicate"] == true), [false, false, true]);

    server
        .post("/ingest", json!([build_item("c", 3), build_item("a", 9)]))
        .await
        .expect_error(409, "conflict");
    server
        .post("/ingest", json!([build_item("c", 3), build_item("c", 9)]))
        .await
        .expect_error(409, "conflict");
    let invalid_requests = json!([build_item("c", 3), build_ingest_request("nowhere", json!({}))]);
    let message = server.post("/ingest", invalid_requests).await.expect_error(400, "invalid");
    assert!(message.contains("1") && message.contains("url"), "{message}");
    assert_eq!(server.get("/events").await.expect_status(200).as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn replay_by_tag_can_replace_the_secret() {
    let settings = "signature = 'sha256'\nretry.final_statuses = [403]";
    let (server, receiver) = start_server_allowing_loopback(settings).await;
    receiver.respond_with(|request| {
        let is_signed = request
            .header("x-hookrelay-signature-256")
            .ends_with(&compute_hmac_sha256_hex("right", "{}"));
        match (is_signed, &*request.path) {
            (true, _) => 200,
            (false, "/acme") => 401,
            (false, _) => 403,
        }
    });
    for (tag, count) in [("acme", 8), ("zenith", 2)] {
        let requests =
            vec![
                build_ingest_request(&receiver.url(&format!("/{tag}")), json!({ "tag": tag }));
                count
            ];
        server.post("/ingest", requests.into()).await.expect_status(202);
    }
    server.wait_for_log_entry(json!({ "signal": "sink-unhealthy" })).await;
    server.wait_for_stats(json!({ "pending": 8, "dead": 2 })).await;
    let deliveries = server.get("/deliveries?tag=zenith").await.expect_status(200);
    assert_eq!(deliveries.as_array().unwrap().len(), 2);

    let replay_request = json!({ "tag": "acme", "secret": "right" });
    assert_eq!(
        server.post("/deliveries/replay", replay_request).await.expect_status(200)["count"],
        8
    );
    server.wait_for_stats(json!({ "delivered": 8, "dead": 2 })).await;
    let path = format!("/deliveries/{}/replay", expect_string(&deliveries[0]["id"]));
    server.post(&path, json!({ "secret": "right" })).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 9, "dead": 1 })).await;
}

#[tokio::test]
async fn secret_and_url_are_encrypted_at_rest_and_usable_after_restart() {
    let receiver = MockReceiver::start().await;
    receiver
        .respond_with(|request| MockResponse { body: request.path.clone().into(), ..503.into() });
    let config = format!("{ALLOW_LOOPBACK_CONFIG}signature = 'sha256'\n{FAST_RETRY_SETTING}");
    let mut server = Installation::new_sqlite().with_config(&config).start_server().await;
    let url = receiver.url("/private-path-0123456789");
    server
        .post("/ingest", build_ingest_request(&url, json!({ "tag": "plain-tag" })))
        .await
        .expect_status(202);
    receiver.wait_for_requests(2).await;
    server.stop(Signal::KILL).await;

    let entries = std::fs::read_dir(server.installation.path("hookrelay-data")).unwrap();
    let bytes = entries.filter_map(|entry| std::fs::read(entry.unwrap().path()).ok()).flatten();
    let persisted_text = String::from_utf8_lossy_owned(Vec::from_iter(bytes)) + &server.log();
    assert_eq!(
        ["plain-tag", SECRET, "private-path"].map(|text| persisted_text.contains(text)),
        [true, false, false]
    );

    receiver.respond_with(|_| 200);
    server.installation.start_server().await.wait_for_stats(json!({ "delivered": 1 })).await;
    let last_request = receiver.requests().pop().unwrap();
    assert!(
        last_request
            .header("x-hookrelay-signature-256")
            .ends_with(&compute_hmac_sha256_hex(SECRET, "{}"))
    );
}

#[tokio::test]
async fn unhealthy_url_does_not_block_other_urls_on_the_same_host() {
    let (server, receiver) = start_server_allowing_loopback("timeout = '10m'").await;
    receiver.respond_with(|request| match &*request.path {
        "/hanging" => MockResponse { delay: TIMEOUT * 10, ..200.into() },
        "/failing" => 503.into(),
        "/throttling" => {
            MockResponse { headers: vec![("retry-after", "600".into())], ..429.into() }
        }
        _ => 200.into(),
    });
    for path in ["/hanging", "/failing", "/throttling", "/healthy"] {
        let requests = vec![build_ingest_request(&receiver.url(path), json!({})); 200];
        server.post("/ingest", requests.into()).await.expect_status(202);
    }
    server.wait_for_stats(json!({ "delivered": 200, "pending": 600 })).await;
}

#[tokio::test]
async fn invalid_request_reports_the_field_and_stores_nothing() {
    let (server, receiver) = (
        TestServer::start(&build_unauthenticated_source_config(&[])).await,
        MockReceiver::start().await,
    );
    let (port, url) =
        (receiver.address.port(), format!("http://localhost:{}/", receiver.address.port()));
    let mut invalid_requests = Vec::new();
    for field in ["url", "secret", "payload"] {
        let mut incomplete_request = build_ingest_request(&url, json!({}));
        incomplete_request.as_object_mut().unwrap().remove(field);
        invalid_requests.push((field, incomplete_request));
    }
    let invalid_fields = [
        ("url", json!("no url")),
        ("url", json!(format!("ftp://localhost:{port}/"))),
        ("url", json!(7)),
        ("secret", json!("")),
        ("id", json!("")),
        ("tag", json!("a\nb")),
        ("signature", json!("md5")),
        ("paylod", json!(1)),
    ];
    invalid_requests.extend(
        invalid_fields
            .map(|(field, value)| (field, build_ingest_request(&url, json!({ field: value })))),
    );
    for host in ["127.0.0.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"] {
        invalid_requests.push((
            "allow_networks",
            build_ingest_request(&format!("http://{host}:{port}/"), json!({})),
        ));
    }
    for (expected_field, request) in invalid_requests {
        let response = server.post("/ingest", request.clone()).await;
        assert_eq!(response.status, 400, "{request}");
        let message = response.expect_error(400, "invalid");
        assert!(
            message.contains(expected_field) && !message.contains(SECRET),
            "{request}: {message}"
        );
    }
    for (body, is_json) in [("[]", true), ("null", true), ("", false), ("{\"payload\":NaN}", false)]
    {
        let message = post_raw_ingest(&server, body.into()).await.expect_error(400, "invalid");
        assert_eq!(message.contains("JSON"), !is_json, "{message}");
    }
    assert_eq!(server.get("/events").await.expect_status(200), json!([]));
}

#[tokio::test]
async fn host_with_private_address_is_blocked_with_a_hint() {
    let receiver = MockReceiver::start().await;
    let url = format!("http://localhost:{}/", receiver.address.port());
    let server = TestServer::start(&build_single_route_config(&url, "")).await;
    // A sink from the config file may connect to that address, and leaves a pooled connection.
    wait_for_delivery(&server, &post_webhook_event(&server, "own").await, "out", "delivered").await;

    let event_id = expect_string(
        &server.post("/ingest", build_ingest_request(&url, json!({}))).await.expect_status(202)["id"],
    );
    let dead_delivery = wait_for_delivery(&server, &event_id, "ingest", "dead").await;
    assert_eq!(dead_delivery["reason"], "address-blocked");
    assert!(expect_string(&dead_delivery["lastError"]).contains("ingest.allow_networks"));
    assert_eq!(receiver.requests().len(), 1);

    server.reload_config(ALLOW_LOOPBACK_CONFIG).await;
    server
        .post(&format!("/deliveries/{}/replay", expect_string(&dead_delivery["id"])), json!({}))
        .await
        .expect_status(200);
    wait_for_delivery(&server, &event_id, "ingest", "delivered").await;
}

#[tokio::test]
async fn only_an_admin_finds_the_id_that_another_token_sent() {
    let (server, receiver) = start_server_allowing_loopback("").await;
    let create_token = async |name: &str| {
        let response = server.post("/tokens", json!({ "name": name, "grants": ["send", "read"] }));
        expect_string(&response.await.expect_status(200)["credentials"][0]["token"])
    };
    let ingest_with_token = async |token: &str| {
        let body = build_ingest_request(&receiver.url("/"), json!({ "id": "order-7" }));
        let request = server.request(Method::POST, "/ingest").bearer_auth(token).json(&body);
        TestResponse::send(request).await.expect_status(202);
    };
    let (shop_token, billing_token) = (create_token("shop").await, create_token("billing").await);
    ingest_with_token(&shop_token).await;
    assert_eq!(server.get("/events/order-7").await.expect_status(200)["senderId"], "order-7");
    let output = server.installation.run_command(&["events", "show", "order-7"]).await;
    assert!(output.status.success(), "{output:?}");
    let request = server.request(Method::GET, "/events/order-7").bearer_auth(&billing_token);
    TestResponse::send(request).await.expect_error(404, "not_found");

    ingest_with_token(&billing_token).await;
    let error = server.get("/events/order-7").await.expect_status(409).to_string();
    assert_eq!(error.matches("evt_").count(), 2, "{error}");
    ingest_with_token(ADMIN_TOKEN).await;
    server.get("/events/order-7").await.expect_status(200);
}
