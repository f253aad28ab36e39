use std::collections::HashSet;

use super::*;

#[tokio::test]
async fn definitions_apply_immediately_on_every_node_and_survive_restart() {
    let installation = Installation::new()
        .await
        .with_config("# empty\n")
        .with_env("HOOKRELAY_KEY", ENCRYPTION_KEY);
    let (server, receiver) = (installation.start_server().await, MockReceiver::start().await);
    let second_node = match installation.env.contains_key("HOOKRELAY_DATABASE") {
        true => Some(installation.with_env("HOOKRELAY_DATA", "second").start_server().await),
        false => None,
    };
    create_definition(&server, "/sinks", "erp", build_webhook_settings(&receiver)).await;
    let settings = json!({ "scheme": "bearer", "dedupe": false, "sinks": ["erp"] });
    let credentials = create_definition(&server, "/sources", "acme/shop", settings).await;
    assert_eq!(credentials["path"], "/hooks/acme/shop");

    let node = second_node.as_ref().unwrap_or(&server);
    assert_eq!(post_with_bearer(node, "/hooks/acme/shop", &credentials["secret"]).await, 200);
    assert_eq!(post_with_bearer(node, "/hooks/acme/shop", &json!("guess")).await, 401);
    let read_token = create_token(&server, json!({ "name": "reader", "grants": ["read"] })).await;
    let source = call_api_as(node, &read_token, "GET /sources/acme%2Fshop", json!(null))
        .await
        .expect_status(200);
    assert_eq!((&source["owner"], &source["secrets"]), (&json!("api"), &json!(["secret"])));
    server.wait_for_stats(json!({ "delivered": 1 })).await;

    call_api(&server, "DELETE /tokens/reader", json!(null)).await.expect_status(200);
    wait_for_token_rejection(node, &read_token).await;
    let server = server.restart(Signal::TERM).await;
    assert_eq!(post_with_bearer(&server, "/hooks/acme/shop", &credentials["secret"]).await, 200);
    receiver.wait_for_requests(2).await;
}

#[tokio::test]
async fn invalid_input_names_field_and_stale_revision_is_rejected() {
    let server = TestServer::start("[sinks.from-file]\ntype = 'log'\n").await;
    for (path, name, settings, field, term) in [
        ("/sinks", "a b", json!({ "type": "log" }), "name", "A-Z"),
        ("/sinks", "a", json!({ "type": "log", "timout": "1s" }), "settings.timout", "`timeout`"),
        (
            "/sinks",
            "a",
            json!({ "type": "slack", "url": { "env": "HOME" } }),
            "settings.url",
            "`env`",
        ),
        ("/sources", "a", json!({ "secret": [{ "file": "key" }] }), "settings.secret", "`file`"),
        ("/sources", "a", json!({ "sinks": ["nope"] }), "settings.sinks", "`nope`"),
    ] {
        assert_invalid_field(
            &server.post(path, json!({ "name": name, "settings": settings })).await,
            field,
            &[term],
        );
    }
    let conflicting_sink = json!({ "name": "from-file", "settings": { "type": "log" } });
    assert_conflict(&server.post("/sinks", conflicting_sink).await, &["config file"]);
    assert_conflict(&server.post("/sinks/from-file/retire", json!({})).await, &["config file"]);
    server.post("/sinks/from-file/pause", json!({})).await.expect_status(200);
    let sink = &server.get("/sinks").await.expect_status(200)[0];
    assert_eq!((&sink["owner"], &sink["paused"]), (&json!("file"), &json!(true)));

    create_definition(&server, "/sources", "shop", build_open_source_settings(&["from-file"]))
        .await;
    let revision = server.get("/sources/shop").await.expect_status(200)["revision"].clone();
    let build_patch = |status| json!({ "revision": revision, "settings": { "status": status } });
    call_api(&server, "PATCH /sources/shop", build_patch(202)).await.expect_status(200);
    assert_conflict(
        &call_api(&server, "PATCH /sources/shop", build_patch(201)).await,
        &["revision"],
    );
    assert_eq!(server.post_webhook("/hooks/shop", &[], "{}").await.status, 202);

    server.installation.write_file("hookrelay.toml", "[sources.shop]\nunauthenticated = true\n");
    let entry = server.wait_for_log_entry(json!({ "signal": "config-rejected" })).await;
    assert_contains_all(entry["detail"].as_str().unwrap(), &["source `shop`", "API"]);
}

#[tokio::test]
async fn deliveries_for_sink_removed_from_file_go_to_managed_sink_of_same_name() {
    let server = TestServer::start("[sinks.erp]\ntype = 'log'\n").await;
    let receiver = MockReceiver::start().await;
    create_definition(&server, "/sources", "shop", build_open_source_settings(&["erp"])).await;
    server.reload_config("# empty\n").await;
    assert_eq!(
        server.post_webhook("/hooks/shop", &[], "kept").await.expect_status(200)["queued"],
        1
    );
    create_definition(&server, "/sinks", "erp", build_webhook_settings(&receiver)).await;
    assert_eq!(receiver.wait_for_requests(1).await[0].body, "kept");
}

#[tokio::test]
async fn renaming_sink_keeps_ten_thousand_pending_deliveries() {
    let (server, receiver) = (start_empty_server().await, MockReceiver::start().await);
    create_definition(&server, "/sinks", "old", build_webhook_settings(&receiver)).await;
    let mut settings = build_open_source_settings(&["old"]);
    settings["provider"] = json!("sendgrid");
    settings["routes"] = json!({ "old": { "filter": { "exclude_types": ["never"] } } });
    create_definition(&server, "/sources", "shop", settings).await;
    server.post("/sinks/old/pause", json!({})).await.expect_status(200);
    for batch_index in 0..10 {
        let batch: Value =
            (0..1000).map(|index| json!({ "n": batch_index * 1000 + index })).collect();
        assert_eq!(server.post_webhook("/hooks/shop", &[], batch.to_string()).await.status, 200);
    }
    server.wait_for_stats(json!({ "pending": 10_000 })).await;

    server.post("/sinks/old/rename", json!({ "to": "new" })).await.expect_status(200);
    create_definition(&server, "/sinks", "old", json!({ "type": "log" })).await;
    let source = server.get("/sources/shop").await.expect_status(200);
    assert_eq!(source["settings"]["sinks"], json!(["new"]));
    assert!(source["settings"]["routes"]["new"].is_object());
    server.post("/sinks/new/resume", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 10_000, "pending": 0 })).await;
    let bodies: HashSet<_> =
        receiver.requests().iter().map(|request| request.body.to_vec()).collect();
    assert_eq!(bodies.len(), 10_000);
}

#[tokio::test]
async fn rotation_accepts_both_credentials_and_reports_last_use_of_old() {
    let server = start_empty_server().await;
    let settings = json!({ "scheme": "bearer" });
    let new_source =
        json!({ "name": "shop", "settings": settings, "generate": ["secret", "slug"] });
    let mut current_credentials =
        server.post("/sources", new_source).await.expect_status(200)["credentials"][0].clone();
    let post_with_credentials = async |credentials: &Value| {
        post_with_bearer(&server, credentials["path"].as_str().unwrap(), &credentials["secret"])
            .await
    };
    let get_old_last_used_at = async || {
        server.get("/sources/shop").await.expect_status(200)["rotations"][0]["oldLastUsedAt"]
            .clone()
    };
    for (credential, field, rejection_status) in
        [("secret", "secret", 401), ("slug", "path", 404), ("secret", "secret", 401)]
    {
        let (old_credentials, request_body) =
            (current_credentials.clone(), json!({ "what": credential }));
        let rotate_response =
            server.post("/sources/shop/rotate", request_body.clone()).await.expect_status(200);
        current_credentials[field] = rotate_response["credentials"][0][field].clone();
        assert_conflict(
            &server.post("/sources/shop/rotate", request_body.clone()).await,
            &["rotation"],
        );
        assert_eq!(
            (post_with_credentials(&current_credentials).await, get_old_last_used_at().await),
            (200, json!(null))
        );
        assert_eq!(post_with_credentials(&old_credentials).await, 200);
        wait_until("`oldLastUsedAt` to be set", async || {
            get_old_last_used_at().await.as_str().map(drop)
        })
        .await;
        server.post("/sources/shop/finish-rotation", request_body).await.expect_status(200);
        assert_eq!(
            (
                post_with_credentials(&current_credentials).await,
                post_with_credentials(&old_credentials).await
            ),
            (200, rejection_status)
        );
    }
    let reveal_response = server.post("/sources/shop/reveal", json!({})).await.expect_status(200);
    assert_eq!(reveal_response["credentials"][0], current_credentials);
}

#[tokio::test]
async fn retire_drains_queue_and_finalise_requires_empty_queue() {
    let (server, receiver) = (start_empty_server().await, MockReceiver::start().await);
    let call_route = async |route| call_api(&server, route, json!(null)).await;
    create_definition(&server, "/sinks", "erp", build_webhook_settings(&receiver)).await;
    create_definition(&server, "/sources", "shop", build_open_source_settings(&["erp"])).await;
    call_route("POST /sinks/erp/pause").await.expect_status(200);
    server.post_webhook("/hooks/shop", &[], "{}").await.expect_status(200);

    assert_conflict(&call_route("POST /sinks/erp/retire").await, &["`shop`", "enabled"]);
    assert_conflict(&call_route("DELETE /sources/shop").await, &["`shop`", "not retired"]);
    call_route("POST /sources/shop/retire").await.expect_status(200);
    call_route("POST /sinks/erp/retire").await.expect_status(200);
    let source_with_retired_sink =
        json!({ "name": "other", "settings": build_open_source_settings(&["erp"]) });
    assert_invalid_field(
        &server.post("/sources", source_with_retired_sink).await,
        "settings.sinks",
        &["`erp`", "retired"],
    );
    assert_conflict(&call_route("DELETE /sources/shop").await, &["`shop`", "pending"]);
    call_route("POST /sources/shop/restore").await.expect_status(200);
    assert_eq!(server.post_webhook("/hooks/shop", &[], "{}").await.status, 204);

    call_route("POST /sinks/erp/resume").await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    assert_conflict(&call_route("DELETE /sinks/erp").await, &["`shop`", "`sinks`"]);
    for route in ["POST /sources/shop/retire", "DELETE /sources/shop", "DELETE /sinks/erp"] {
        call_route(route).await.expect_status(200);
    }
    assert_eq!(server.post_webhook("/hooks/shop", &[], "{}").await.status, 404);
    let archived_settings =
        &server.get("/receipts").await.expect_status(200)[0]["effects"][0]["before"];
    assert_eq!(
        *archived_settings,
        json!({ "type": "webhook", "url": "[secret]", "signature": "none" })
    );
}

#[tokio::test]
async fn default_inbox_is_created_once_and_overridden_by_config_file() {
    let server = Installation::new().await.start_server().await;
    assert_eq!(server.get("/sources/inbox").await.expect_status(200)["owner"], "api");
    let config =
        "[sinks.log]\ntype = 'log'\n[sources.inbox]\nunauthenticated = true\nsinks = ['log']";
    server.reload_config(config).await;
    let mut server = server.restart(Signal::TERM).await;
    assert_eq!(server.get("/sinks").await.expect_status(200).as_array().unwrap().len(), 1);
    server.post_webhook("/hooks/inbox", &[], "{}").await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1 })).await;

    server.stop(Signal::TERM).await;
    std::fs::remove_file(server.installation.path("hookrelay.toml")).unwrap();
    let server = server.installation.start_server().await;
    assert_eq!(
        server.post("/manifest", json!({ "prune": true })).await.expect_status(200)["count"],
        2
    );
    let server = server.restart(Signal::TERM).await;
    assert_eq!(server.get("/sources").await.expect_status(200), json!([]));
}
