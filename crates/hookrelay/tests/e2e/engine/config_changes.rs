//! Tests of settings that change while deliveries are pending.

use crate::harness::{DirectConnection, wait_for_signal};
use rustix::process::Signal;
use serde_json::json;

use super::support::*;
use crate::harness::{MockReceiver, TestServer};

/// Returns the TOML for the Discord sink `out`.
fn build_chat_sink_config(receiver: &MockReceiver) -> String {
    format!("[sinks.out]\ntype = 'discord'\nurl = '{}'\nrate = '100/s'\n", receiver.url("/chat"))
}

/// Returns the TOML for the source `in` with a route to `out`, extended by `settings`.
fn build_source_config(settings: &str) -> String {
    format!("{}{settings}\n", build_unauthenticated_source_config(&["out"]))
}

async fn post_sink_action(server: &TestServer, sink_name: &str, action: &str) {
    server.post(&format!("/sinks/{sink_name}/{action}"), json!({})).await.expect_status(200);
}

#[tokio::test]
async fn digest_members_are_sent_individually_after_sink_becomes_webhook() {
    for is_digest_attempted in [false, true] {
        let (chat_receiver, receiver) = (MockReceiver::start().await, MockReceiver::start().await);
        chat_receiver.respond_with(|_| 408);
        let server = TestServer::start(&format!(
            "{}{}{FAST_RETRY_SETTING}",
            build_source_config("routes.out.digest = '2s'"),
            build_chat_sink_config(&chat_receiver),
        ))
        .await;
        post_sink_action(&server, "out", "pause").await;
        let expected_bodies: Vec<_> = (10..30).map(|number| format!("[{number}]")).collect();
        for body in &expected_bodies {
            post_webhook_event(&server, body).await;
        }
        if is_digest_attempted {
            post_sink_action(&server, "out", "resume").await;
            chat_receiver.wait_for_requests(2).await;
        }
        server
            .reload_config(&build_single_route_config(&receiver.url("/"), FAST_RETRY_SETTING))
            .await;
        post_sink_action(&server, "out", "resume").await;

        server.wait_for_stats(json!({ "delivered": 20, "pending": 0 })).await;
        let mut bodies = collect_bodies(&receiver.requests());
        bodies.sort();
        assert_eq!(bodies, expected_bodies);
    }
}

const CONFIDENTIAL_BODY: &str = r#"{"title":"confidential","card":"confidential"}"#;

#[tokio::test]
async fn delivery_waits_for_removed_templates_without_delaying_other_sources() {
    let route_templates = "routes.out = { title = 'Masked', body = 'Masked' }";
    let digest_route_templates = "routes.out = { title = 'Masked', digest = '1s' }";
    let source_without_route = "[sources.in]\nunauthenticated = true\nsinks = []\n";
    for (templates, remaining_config) in [
        (route_templates, source_without_route),
        (digest_route_templates, source_without_route),
        ("title = 'Masked'\nbody = 'Masked'", ""),
    ] {
        let receiver = MockReceiver::start().await;
        let base_config = build_chat_sink_config(&receiver)
            + "[sources.other]\nunauthenticated = true\nsinks = ['out']\n";
        let full_config = base_config.clone() + &build_source_config(templates);
        let server = TestServer::start(&full_config).await;
        post_sink_action(&server, "out", "pause").await;
        for _ in 0..2 {
            post_webhook_event(&server, CONFIDENTIAL_BODY).await;
        }
        server.post_webhook("/hooks/other", &[], "{}").await.expect_status(200);
        server.reload_config(&(base_config + remaining_config)).await;
        post_sink_action(&server, "out", "resume").await;

        let signal = wait_for_signal(&server, "route-missing", "open").await;
        assert_eq!([&signal["source"], &signal["sink"]], ["in", "out"]);
        server.wait_for_stats(json!({ "delivered": 1, "pending": 2 })).await;

        server.reload_config(&full_config).await;
        server.wait_for_stats(json!({ "delivered": 3, "pending": 0 })).await;
        let bodies = collect_bodies(&receiver.requests()).concat();
        assert!(bodies.contains("Masked") && !bodies.contains("confidential"), "{bodies}");
        wait_for_signal(&server, "route-missing", "resolved").await;
    }
}

#[tokio::test]
async fn delivery_of_removed_route_without_templates_is_sent() {
    let (server, receiver) = start_server_and_receiver("").await;
    post_sink_action(&server, "out", "pause").await;
    post_webhook_event(&server, "[1]").await;
    server.reload_config(&build_sink_config("out", &receiver.url("/"), "")).await;
    post_sink_action(&server, "out", "resume").await;
    assert_eq!(collect_bodies(&receiver.wait_for_requests(1).await), ["[1]"]);
}

#[tokio::test]
async fn digest_lists_no_member_without_its_templates() {
    let receiver = MockReceiver::start().await;
    let build_config = |title: &str| {
        let route = format!("routes.out = {{ title = '{title}', digest = '1s' }}");
        build_chat_sink_config(&receiver) + &build_source_config(&route)
    };
    let server = TestServer::start(&build_config("Masked")).await;
    post_sink_action(&server, "out", "pause").await;
    for body in [
        json!({ "title": "confidential" }),
        json!({ "title": "confidential", "is_test": true }),
        json!({ "title": "confidential", "padding": "x".repeat(300_000) }),
    ] {
        post_webhook_event(&server, body).await;
    }
    server.reload_config(&build_config("{{ skip() if payload.is_test }}Masked")).await;
    post_sink_action(&server, "out", "resume").await;

    server.wait_for_stats(json!({ "delivered": 2, "filtered": 1 })).await;
    let bodies = collect_bodies(&receiver.requests()).concat();
    assert!(bodies.contains("Masked") && !bodies.contains("confidential"), "{bodies}");
}

/// Returns a config in which the source `in` sends in order to the sink `name`, at the path `/name`.
fn build_named_sink_config(receiver: &MockReceiver, name: &str, settings: &str) -> String {
    build_unauthenticated_source_config(&[name])
        + &format!("routes.{name}.order_by = 'event.source'\n")
        + &build_sink_config(name, &receiver.url(&format!("/{name}")), settings)
}

#[tokio::test]
async fn unrelated_sink_with_previous_name_gets_no_pending_deliveries() {
    for is_removed_first in [true, false] {
        let (acme_receiver, receiver) = (MockReceiver::start().await, MockReceiver::start().await);
        acme_receiver.respond_with(|_| 503);
        let server =
            TestServer::start(&build_named_sink_config(&acme_receiver, "partner", "")).await;
        let rename_settings = format!("renamed_from = 'partner'\n{FAST_RETRY_SETTING}");
        server
            .reload_config(&build_named_sink_config(&acme_receiver, "acme", &rename_settings))
            .await;
        let acme_event_id = post_webhook_event(&server, "[1]").await;
        acme_receiver.wait_for_requests(1).await;
        if is_removed_first {
            server.reload_config(&build_unauthenticated_source_config(&[])).await;
        }
        server.reload_config(&build_named_sink_config(&receiver, "partner", "")).await;

        let event_id = post_webhook_event(&server, "[2]").await;
        wait_for_delivery(&server, &event_id, "partner", "delivered").await;
        assert_eq!(collect_bodies(&receiver.requests()), ["[2]"]);
        wait_for_delivery(&server, &acme_event_id, "acme", "pending").await;
        assert_eq!(wait_for_signal(&server, "sink-missing", "open").await["sink"], "acme");
    }
}

#[tokio::test]
async fn renamed_from_added_after_rename_transfers_pending_deliveries_in_order() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_named_sink_config(&receiver, "partner", "")).await;
    post_sink_action(&server, "partner", "pause").await;
    post_webhook_event(&server, "[1]").await;
    post_webhook_event(&server, "[2]").await;
    server.reload_config(&build_named_sink_config(&receiver, "acme", "")).await;
    wait_for_signal(&server, "sink-missing", "open").await;
    post_sink_action(&server, "acme", "pause").await;
    post_webhook_event(&server, "[3]").await;

    let config = build_named_sink_config(&receiver, "acme", "renamed_from = 'partner'");
    server.reload_config(&config).await;
    wait_for_signal(&server, "sink-missing", "resolved").await;
    post_sink_action(&server, "acme", "resume").await;
    server.wait_for_stats(json!({ "delivered": 3, "pending": 0 })).await;
    assert_eq!(collect_bodies(&receiver.requests()), ["[1]", "[2]", "[3]"]);
    assert!(receiver.requests().iter().all(|request| request.path == "/acme"));
}

#[tokio::test]
async fn renamed_from_added_after_rename_transfers_dead_deliveries_and_their_signal() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| 422);
    let server = TestServer::start(&build_named_sink_config(&receiver, "partner", "")).await;
    let event_id = post_webhook_event(&server, "[1]").await;
    wait_for_delivery(&server, &event_id, "partner", "dead").await;
    server.reload_config(&build_named_sink_config(&receiver, "acme", "")).await;

    let config = build_named_sink_config(&receiver, "acme", "renamed_from = 'partner'");
    server.reload_config(&config).await;
    wait_for_delivery(&server, &event_id, "acme", "dead").await;
    crate::harness::wait_until("`delivery-dead` to be open for the new name", async || {
        let signals = server.get("/signals?status=open").await.expect_status(200);
        let is_expected = |signal: &&serde_json::Value| {
            signal["code"] == "delivery-dead" && signal["sink"] == "acme"
        };
        signals.as_array()?.iter().find(is_expected).map(drop)
    })
    .await;
}

#[tokio::test]
async fn renamed_from_added_after_source_rename_applies_its_templates() {
    let receiver = MockReceiver::start().await;
    let build_config = |source_name: &str, settings: &str| {
        format!(
            "{}[sources.{source_name}]\nunauthenticated = true\nsinks = ['out']\n\
             routes.out.payload = '[1]'\n{settings}",
            build_sink_config("out", &receiver.url("/"), "")
        )
    };
    let server = TestServer::start(&build_config("in", "")).await;
    post_sink_action(&server, "out", "pause").await;
    post_webhook_event(&server, CONFIDENTIAL_BODY).await;
    server.reload_config(&build_config("shop", "")).await;
    post_sink_action(&server, "out", "resume").await;
    wait_for_signal(&server, "route-missing", "open").await;
    server.reload_config(&build_config("shop", "renamed_from = 'in'")).await;
    assert_eq!(collect_bodies(&receiver.wait_for_requests(1).await), ["[1]"]);
}

#[tokio::test]
async fn new_event_does_not_overtake_backlog_after_order_by_changes() {
    for (old_setting, needs_restart) in [
        ("routes.out.order_by = 'payload.k'", false),
        ("routes.out.order_by = 'payload.n'", true),
        ("", false),
    ] {
        let receiver = MockReceiver::start().await;
        receiver.respond_with(|request| if request.json()["k"] == "a" { 408 } else { 200 });
        let build_config = |setting: &str| {
            build_source_config(setting)
                + &build_sink_config("out", &receiver.url("/"), FAST_RETRY_SETTING)
        };
        let mut server = TestServer::start(&build_config(old_setting)).await;
        for number in 1..=2 {
            post_webhook_event(&server, json!({ "k": "a", "n": number })).await;
        }
        receiver.wait_for_requests(2).await;
        let new_config = build_config("routes.out.order_by = '[payload.k]'");
        if needs_restart {
            server.stop(Signal::TERM).await;
            server = server.installation.clone().with_config(&new_config).start_server().await;
        } else {
            server.reload_config(&new_config).await;
        }
        post_webhook_event(&server, json!({ "k": "a", "n": 3 })).await;
        post_webhook_event(&server, json!({ "k": "b", "n": 4 })).await;
        server.wait_for_stats(json!({ "delivered": 1 })).await;

        // Only the first delivery of the key is retried.
        receiver.clear_requests();
        let retries = receiver.wait_for_requests(4).await;
        assert!(retries.iter().all(|request| request.json()["n"] == 1), "{retries:?}");
        receiver.respond_with(|_| 200);
        server.wait_for_stats(json!({ "delivered": 4 })).await;
        let accepted_requests =
            receiver.requests().into_iter().filter(|request| request.response_status == 200);
        let numbers: Vec<_> = accepted_requests.map(|request| request.json()["n"].take()).collect();
        assert_eq!(numbers, [1, 2, 3]);
    }
}

#[tokio::test]
async fn delivery_waits_for_template_that_was_added_after_intake_and_then_removed() {
    let receiver = MockReceiver::start().await;
    let sink_config = build_sink_config("out", &receiver.url("/"), "");
    let server = TestServer::start(&(build_source_config("") + &sink_config)).await;
    post_sink_action(&server, "out", "pause").await;
    post_webhook_event(&server, CONFIDENTIAL_BODY).await;
    let templated_config = build_source_config("routes.out.payload = '[1]'") + &sink_config;
    server.reload_config(&templated_config).await;
    server.reload_config(&sink_config).await;
    let server = server.restart(Signal::TERM).await;
    post_sink_action(&server, "out", "resume").await;

    wait_for_signal(&server, "route-missing", "open").await;
    server.reload_config(&templated_config).await;
    assert_eq!(collect_bodies(&receiver.wait_for_requests(1).await), ["[1]"]);
}

#[tokio::test]
async fn new_event_does_not_overtake_held_deliveries_when_route_returns() {
    let receiver = MockReceiver::start().await;
    let sink_config = build_sink_config("out", &receiver.url("/"), "");
    let full_config = build_source_config(
        "routes.out = { order_by = 'event.source', payload = '{{ payload }}' }",
    ) + &sink_config;
    let mut server = TestServer::start(&full_config).await;
    post_sink_action(&server, "out", "pause").await;
    post_webhook_event(&server, "[1]").await;
    post_webhook_event(&server, "[2]").await;
    post_webhook_event(&server, "[3]").await;
    server.reload_config(&sink_config).await;
    post_sink_action(&server, "out", "resume").await;
    wait_for_signal(&server, "route-missing", "open").await;

    // The state after a commit that came between the route's return and the release.
    let installation = server.installation.clone();
    server.stop(Signal::TERM).await;
    let sql = "UPDATE queue SET lane = sink_id, due_at = 0 WHERE id = (SELECT max(id) FROM queue)";
    DirectConnection::open(&installation).await.execute(sql).await;
    let _server = installation.with_config(&full_config).start_server().await;
    assert_eq!(collect_bodies(&receiver.wait_for_requests(3).await), ["[1]", "[2]", "[3]"]);
}

#[tokio::test]
async fn replayed_delivery_gets_order_key_of_current_order_by() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| 400);
    let build_config = |order_by: &str| {
        build_source_config(&format!("routes.out.order_by = '{order_by}'"))
            + &build_sink_config("out", &receiver.url("/"), FAST_RETRY_SETTING)
    };
    let server = TestServer::start(&build_config("payload.k")).await;
    let event_id = post_webhook_event(&server, json!({ "k": "a", "n": 1 })).await;
    let delivery_id =
        expect_string(&wait_for_delivery(&server, &event_id, "out", "dead").await["id"]);
    server.reload_config(&build_config("[payload.k]")).await;
    post_webhook_event(&server, json!({ "k": "b", "n": 0 })).await;
    server.wait_for_stats(json!({ "dead": 2 })).await;

    receiver.respond_with(|request| if request.json()["n"] == 1 { 408 } else { 200 });
    let response = server.post(&format!("/deliveries/{delivery_id}/replay"), json!({})).await;
    assert!(response.status < 300, "{response:?}");
    post_webhook_event(&server, json!({ "k": "a", "n": 2 })).await;
    let requests = receiver.wait_for_requests(6).await;
    assert!(requests[2..].iter().all(|request| request.json()["n"] == 1), "{requests:?}");
    receiver.respond_with(|_| 200);
    server.wait_for_stats(json!({ "delivered": 2 })).await;
}
