//! Authentication and deduplication of incoming requests.

use base64::{Engine, prelude::BASE64_STANDARD};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::json;

use super::support::*;
use crate::harness::{MockReceiver, TestResponse, TestServer};

const BODY: &str = r#"{"type":"order.paid","total":12345678901234567890}"#;

async fn start_server_with_sources(sources: &str) -> (TestServer, MockReceiver) {
    let receiver = MockReceiver::start().await;
    (
        TestServer::start(&(build_sink_config("out", &receiver.url("/"), "") + sources)).await,
        receiver,
    )
}

/// Posts each `(path, id, body)` in `requests`, and returns whether each was reported as a
/// duplicate.
async fn post_and_collect_duplicate_flags<const N: usize>(
    server: &TestServer,
    requests: [(&str, Option<&str>, &str); N],
) -> Vec<bool> {
    let mut duplicate_flags = Vec::new();
    for (path, id, body) in requests {
        let headers = Vec::from_iter(id.map(|id| ("x-event-id", id)));
        let response =
            server.post_webhook(&format!("/hooks/{path}"), &headers, body.to_owned()).await;
        duplicate_flags.push(response.expect_status(200)["duplicate"] == true);
    }
    duplicate_flags
}

#[tokio::test]
async fn generic_schemes_accept_only_configured_secrets() {
    let schemes = [
        ("timestamped", "'timestamped'"),
        ("sha256", "'sha256'"),
        ("bearer", "'bearer'"),
        ("basic", "'basic'"),
        ("table", "{ header = 'X-Custom', prefix = 'mac:' }"),
    ];
    let build_scheme_source_config = |(name, scheme)| {
        let settings = "secret = ['new-secret', 'old-secret']\ndedupe = false\nsinks = ['out']";
        format!("[sources.{name}]\nscheme = {scheme}\n{settings}\n")
    };
    let (server, receiver) =
        start_server_with_sources(&schemes.map(build_scheme_source_config).concat()).await;
    let build_auth_header = |scheme, secret: &str, now: u64| match scheme {
        "timestamped" => (
            "x-signature",
            format!("t={now},v1={}", compute_hmac_sha256_hex(secret, format!("{now}.{BODY}"))),
        ),
        "sha256" => ("x-signature", format!("sha256={}", compute_hmac_sha256_hex(secret, BODY))),
        "bearer" => ("authorization", format!("Bearer {secret}")),
        "basic" => {
            ("authorization", format!("Basic {}", BASE64_STANDARD.encode(format!("me:{secret}"))))
        }
        _ => ("x-custom", format!("mac:{}", compute_hmac_sha256_hex(secret, BODY))),
    };
    for (scheme, _) in schemes {
        let path = format!("/hooks/{scheme}");
        for (secret, status) in [("new-secret", 200), ("old-secret", 200), ("bad-secret", 401)] {
            let (name, value) = build_auth_header(scheme, secret, get_unix_seconds());
            assert_eq!(
                server.post_webhook(&path, &[(name, &value)], BODY).await.status,
                status,
                "{path}"
            );
        }
        assert_eq!(server.post_webhook(&path, &[], BODY).await.expect_status(401)["ok"], false);
    }
    let (name, stale_signature) =
        build_auth_header("timestamped", "new-secret", get_unix_seconds() - 600);
    server
        .post_webhook("/hooks/timestamped", &[(name, &stale_signature)], BODY)
        .await
        .expect_error(401, "unverified");
    let (name, value) = build_auth_header("sha256", "new-secret", 0);
    server
        .post_webhook("/hooks/sha256", &[(name, &value)], "altered")
        .await
        .expect_error(401, "unverified");

    server.wait_for_stats(json!({ "delivered": 10, "pending": 0 })).await;
    for request in receiver.requests() {
        assert_eq!(
            (&*request.body, request.header("x-event-type")),
            (BODY.as_bytes(), "order.paid")
        );
        let credential_header_names = ["authorization", "x-signature", "x-custom"];
        assert!(credential_header_names.iter().all(|name| !request.headers.contains_key(*name)));
    }
}

#[tokio::test]
async fn github_event_is_verified_typed_and_deduplicated() {
    let (server, receiver) = start_server_with_sources(
        "[sources.repo]\nprovider = 'github'\nsecret = 'gh-secret'\nsinks = ['out']",
    )
    .await;
    let body = r#"{"action":"opened","issue":{"number":1}}"#;
    let post_github_event = async |secret, id| {
        let signature = format!("sha256={}", compute_hmac_sha256_hex(secret, body));
        let headers = [
            ("x-hub-signature-256", &*signature),
            ("x-github-event", "issues"),
            ("x-github-delivery", id),
            ("content-type", "application/json"),
        ];
        server.post_webhook("/hooks/repo", &headers, body).await
    };
    post_github_event("another", "guid-1").await.expect_error(401, "unverified");
    let first_response = post_github_event("gh-secret", "guid-1").await.expect_status(200);
    let event_id = &first_response["eventId"];
    assert_eq!(
        first_response,
        json!({ "ok": true, "eventId": event_id, "queued": 1, "duplicate": false })
    );
    let duplicate_response = post_github_event("gh-secret", "guid-1").await.expect_status(200);
    assert_eq!(
        duplicate_response,
        json!({ "ok": true, "eventId": event_id, "queued": 0, "duplicate": true })
    );

    let request = &receiver.wait_for_requests(1).await[0];
    let header_values =
        ["x-github-event", "x-event-type", "x-event-id"].map(|name| request.header(name));
    assert_eq!(header_values, ["issues", "issues.opened", "guid-1"]);
    assert_eq!(
        post_github_event("gh-secret", "guid-2").await.expect_status(200)["duplicate"],
        false
    );
}

#[tokio::test]
async fn rejections_follow_documented_precedence_and_store_nothing() {
    let (server, _receiver) = start_server_with_sources(
        "[sources.off]\nsecret = 'a-secret'\nenabled = false\nmax_body = 4\n\
         [sources.small]\nsecret = 'a-secret'\nmax_body = 4\n\
         [sources.custom-status]\nunauthenticated = true\nstatus = 202",
    )
    .await;
    for (name, body, status) in [
        ("unknown", "large", 404),
        ("off", "large", 204),
        ("small", "large", 413),
        ("small", "tiny", 401),
    ] {
        assert_eq!(server.post_webhook(&format!("/hooks/{name}"), &[], body).await.status, status);
    }
    assert_eq!(server.get("/events").await.expect_status(200), json!([]));
    assert_eq!(
        server.post_webhook("/hooks/custom-status", &[], "{}").await.expect_status(202)["queued"],
        0
    );
}

#[tokio::test]
async fn only_health_and_readiness_need_no_token() {
    let (server, _receiver) = start_server_and_receiver("").await;
    for path in ["/health", "/ready"] {
        let response = TestResponse::send(server.request(Method::GET, path)).await;
        assert_eq!(response.expect_status(200), json!({ "ok": true, "status": "ok" }));
    }
    let read_routes =
        ["/events", "/deliveries", "/dead-letter", "/stats"].map(|path| (Method::GET, path));
    let write_routes =
        ["/ingest", "/deliveries/replay", "/sinks/out/pause"].map(|path| (Method::POST, path));
    for (method, path) in read_routes.into_iter().chain(write_routes) {
        TestResponse::send(server.request(method.clone(), path))
            .await
            .expect_error(401, "unauthenticated");
        TestResponse::send(server.request(method, path).bearer_auth("hkr_not-the-token"))
            .await
            .expect_error(401, "unauthenticated");
    }
}

#[tokio::test]
async fn deduplicates_by_id_per_source_across_restart() {
    let sources =
        ["a", "b", "'*'"].map(|name| format!("[sources.{name}]\nunauthenticated = true\n"));
    let (server, _receiver) = start_server_with_sources(&sources.concat()).await;
    let requests = ["a", "b", "wildcard", "other"].map(|name| (name, Some("1"), "first"));
    assert_eq!(post_and_collect_duplicate_flags(&server, requests).await, [false; 4]);

    let server = server.restart(Signal::KILL).await;
    let requests =
        [("a", Some("2"), "first"), ("a", Some("1"), "edited"), ("wildcard", Some("1"), "")];
    assert_eq!(post_and_collect_duplicate_flags(&server, requests).await, [false, true, true]);
}

#[tokio::test]
async fn body_id_is_a_duplicate_only_of_the_latest_request_with_that_id() {
    let (server, receiver) =
        start_server_with_sources("[sources.a]\nunauthenticated = true\nsinks = ['out']").await;
    let bodies = [("sku-1", 5), ("sku-1", 4), ("sku-1", 5), ("sku-2", 5), ("sku-1", 5)]
        .map(|(id, stock)| json!({ "id": id, "stock": stock }).to_string());
    let requests = bodies.each_ref().map(|body| ("a", None, body.as_str()));
    assert_eq!(
        post_and_collect_duplicate_flags(&server, requests).await,
        [false, false, false, false, true]
    );
    server.wait_for_stats(json!({ "delivered": 4, "filtered": 1, "pending": 0 })).await;
    assert_eq!(receiver.requests().len(), 4);
}

#[tokio::test]
async fn identical_requests_without_an_id_are_duplicates_only_with_sender_ids() {
    let (server, _receiver) = start_server_with_sources(
        "[sources.a]\nunauthenticated = true\nsinks = ['out']\n\
         [sources.strict]\nunauthenticated = true\nsender_ids = true\nsinks = ['out']",
    )
    .await;
    assert_eq!(
        post_and_collect_duplicate_flags(&server, [("a", None, "pressed"); 3]).await,
        [false; 3]
    );
    let requests = ["open", "closed", "open"].map(|body| ("strict", None, body));
    assert_eq!(post_and_collect_duplicate_flags(&server, requests).await, [false, false, true]);
    server.wait_for_stats(json!({ "delivered": 5, "filtered": 1, "pending": 0 })).await;
}

#[tokio::test]
async fn scheme_id_header_identifies_the_event() {
    let (server, _receiver) = start_server_with_sources(
        "[sources.a]\nsecret = 'a-secret'\n\
         scheme = { header = 'X-Mac', signed = '{id}.{body}', id_header = 'X-Id' }",
    )
    .await;
    for (id, body, is_duplicate) in
        [("1", "open", false), ("2", "open", false), ("3", "closed", false), ("1", "open", true)]
    {
        let signature = compute_hmac_sha256_hex("a-secret", format!("{id}.{body}"));
        let response =
            server.post_webhook("/hooks/a", &[("x-id", id), ("x-mac", &signature)], body).await;
        assert_eq!(response.expect_status(200)["duplicate"], is_duplicate, "{id}");
    }
}

#[tokio::test]
async fn sentry_retry_after_another_event_is_a_duplicate() {
    let (server, _receiver) =
        start_server_with_sources("[sources.a]\nprovider = 'sentry'\nunauthenticated = true").await;
    let bodies =
        [("1", "first"), ("1", "second"), ("2", "first"), ("1", "first")].map(|(id, rule)| {
            json!({ "data": { "event": { "event_id": id }, "triggered_rule": rule } }).to_string()
        });
    let requests = bodies.each_ref().map(|body| ("a", None, body.as_str()));
    assert_eq!(
        post_and_collect_duplicate_flags(&server, requests).await,
        [false, false, false, true]
    );
}

#[tokio::test]
async fn content_duplicate_is_stored_and_can_be_replayed() {
    let (server, receiver) = start_server_with_sources(
        "[sinks.log]\ntype = 'log'\n[sources.a]\nunauthenticated = true\n\
         sinks = ['out', 'log']\nroutes.log.filter.when = 'payload.id == 2'",
    )
    .await;
    // Over 1 MiB, so it is stored in chunks.
    let body = json!({ "id": 1, "text": "x".repeat(1_100_000) }).to_string();
    let post_event =
        async || server.post_webhook("/hooks/a", &[], body.clone()).await.expect_status(200);
    let event_id = post_event().await["eventId"].clone();
    for _ in 0..2 {
        assert_eq!(
            post_event().await,
            json!({ "ok": true, "eventId": event_id, "queued": 0, "duplicate": true })
        );
    }
    server.wait_for_stats(json!({ "delivered": 1, "filtered": 5, "pending": 0 })).await;

    let replay_newest = async |cause: &str| {
        let deliveries = server.get(&format!("/deliveries?cause={cause}")).await.expect_status(200);
        let path = format!("/deliveries/{}/replay", expect_string(&deliveries[0]["id"]));
        server.post(&path, json!({})).await.status
    };
    assert_eq!(replay_newest("route-filter").await, 409);
    assert!((200..300).contains(&replay_newest("duplicate").await));
    server.post("/deliveries/replay", json!({ "status": "filtered" })).await.expect_status(400);
    let output = server
        .installation
        .run_command(&["deliveries", "replay", "--cause", "duplicate", "--yes"])
        .await;
    assert!(output.status.success(), "{output:?}");
    server.wait_for_stats(json!({ "delivered": 3, "filtered": 3, "pending": 0 })).await;
    assert!(collect_bodies(&receiver.requests()) == [body.as_str(); 3]);
}

#[tokio::test]
async fn dedupe_accepts_expression_or_false_and_delivers_without_a_key() {
    let (server, _receiver) = start_server_with_sources(
        "[sources.by]\nunauthenticated = true\ndedupe = 'payload.ref'\n\
         [sources.off]\nunauthenticated = true\ndedupe = false",
    )
    .await;
    let (large_ref, adjacent_ref) = (r#"{"ref":9007199254740993}"#, r#"{"ref":9007199254740992}"#);
    let bodies = [
        large_ref,
        adjacent_ref,
        r#"{"ref":9007199254740993,"more":1}"#,
        "{}",
        "{}",
        "text",
        "text",
    ];
    let duplicate_flags =
        post_and_collect_duplicate_flags(&server, bodies.map(|body| ("by", Some("1"), body))).await;
    assert_eq!(duplicate_flags, [false, false, true, false, false, false, false]);
    assert_eq!(
        post_and_collect_duplicate_flags(&server, [("off", Some("1"), "{}"); 2]).await,
        [false; 2]
    );
}

#[tokio::test]
async fn concurrent_duplicates_create_one_event() {
    let (server, _receiver) =
        start_server_with_sources("[sources.a]\nunauthenticated = true\nsinks = ['out']").await;
    let mut request_tasks = tokio::task::JoinSet::new();
    for _ in 0..30 {
        request_tasks.spawn(TestResponse::send(
            server.request(Method::POST, "/hooks/a").header("x-event-id", "1"),
        ));
    }
    let responses = request_tasks.join_all().await;
    assert_eq!(
        responses
            .iter()
            .filter(|response| response.expect_status(200)["duplicate"] == false)
            .count(),
        1
    );
    server.wait_for_stats(json!({ "delivered": 1, "pending": 0 })).await;
}

#[tokio::test]
async fn unusual_bodies_are_delivered_unchanged_from_memory_and_store() {
    let (server, receiver) = start_server_and_receiver("concurrency = 1").await;
    let (deeply_nested_body, random_bytes) =
        ("[".repeat(100_000), Vec::from_iter((0..300_000).map(|_| fastrand::u8(..))));
    let unusual_bodies: [&[u8]; 9] = [
        b"",
        b"not json",
        b"\xff\xfe\x00\x80",
        br#"{"type":"a\u0000b","title":"\u0000","id":"\u0000"}"#,
        br#"{"type":"\ud800","title":"\udfff"}"#,
        br#"{"type":"a\r\nX-Injected: 1"}"#,
        b"\xef\xbb\xbf{ \"a\" : 1.0 ,\r\n\"a\":1e400 }\n",
        deeply_nested_body.as_bytes(),
        &random_bytes,
    ];
    let content_type = "application/x-odd; charset=latin1";
    for is_paused in [false, true] {
        if is_paused {
            server.post("/sinks/out/pause", json!({})).await.expect_status(200);
        }
        for body in unusual_bodies {
            let response = server
                .post_webhook("/hooks/in", &[("content-type", content_type)], body.to_vec())
                .await;
            let event_id = expect_string(&response.expect_status(200)["eventId"]);
            assert!(server.get(&format!("/events/{event_id}/raw")).await.body == body);
            server.get(&format!("/events/{event_id}")).await.expect_status(200);
        }
    }
    server.post("/sinks/out/resume", json!({})).await.expect_status(200);
    for (request, body) in
        receiver.wait_for_requests(18).await.iter().zip(unusual_bodies.iter().cycle())
    {
        assert!(request.body == *body, "{:?}", request.headers);
        assert_eq!(request.header("content-type"), content_type);
        assert!(!request.headers.contains_key("x-injected"));
    }
}
