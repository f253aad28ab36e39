use super::*;
use crate::harness::MockResponse;

/// Returns the raw contents of every table.
async fn dump_database(installation: &Installation) -> String {
    let Some(url) = installation.env.get("HOOKRELAY_DATABASE") else {
        let files = ["db", "db-wal"]
            .map(|extension| installation.path(&format!("hookrelay-data/hookrelay.{extension}")));
        let bytes = files.map(|file| std::fs::read(file).unwrap_or_default()).concat();
        return String::from_utf8_lossy(&bytes).into_owned();
    };
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    let tables_sql = "SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()";
    client.batch_execute("SET bytea_output = escape").await.unwrap();
    let mut dump = String::new();
    for table in client.query(tables_sql, &[]).await.unwrap() {
        let rows_sql = format!("SELECT t::text FROM {} t", table.get::<_, &str>(0));
        dump.extend(
            client.query(&rows_sql, &[]).await.unwrap().iter().map(|row| row.get::<_, &str>(0)),
        );
    }
    dump
}

#[tokio::test]
async fn secrets_do_not_leak_to_responses_log_or_database() {
    let receiver = MockReceiver::start().await;
    receiver
        .respond_with(|request| MockResponse { body: request.path.clone().into(), ..400.into() });
    let config =
        format!("[sinks.from-file]\ntype = 'slack'\nurl = '{}'\n", receiver.url("/PLANTED-file"));
    let installation =
        Installation::new().await.with_config(&config).with_env("HOOKRELAY_LOG", "debug");
    let mut server = installation.start_server().await;
    let webhook_sink = json!({ "name": "hook", "settings": {
        "type": "webhook", "url": receiver.url("/PLANTED-in-the-path?k=PLANTED-in-the-query"),
        "secret": "PLANTED-signing", "headers": { "x-key": "PLANTED-header" },
    }});
    let ntfy_sink = json!({
        "type": "ntfy", "server": receiver.url(""), "topic": "PLANTED-topic", "token": "PLANTED-token",
    });
    let source =
        json!({ "scheme": "bearer", "secret": "PLANTED-bearer", "sinks": ["hook", "push"] });
    let mut responses = String::new();
    for (route, body, status) in [
        ("POST /sinks?preview=true", webhook_sink.clone(), 200),
        ("POST /sinks", webhook_sink, 200),
        (
            "POST /manifest",
            json!({ "sinks": { "push": ntfy_sink }, "sources": { "shop": source } }),
            200,
        ),
        ("POST /sources/shop/rotate?preview=true", json!({ "secret": "PLANTED-next" }), 200),
        ("POST /sources/shop/rotate", json!({ "secret": "PLANTED-next" }), 200),
        ("POST /sources/shop/reveal", json!({}), 409),
        ("POST /explain", json!({ "source": "shop" }), 200),
        ("POST /sinks/hook/test", json!({}), 200),
        ("PATCH /sinks/hook", json!({ "settings": { "secert": "PLANTED-typo" } }), 400),
        ("PATCH /sinks/hook", json!({ "settings": { "headers": "PLANTED-misplaced" } }), 400),
        ("PATCH /sinks/hook", json!({ "settings": "PLANTED-misplaced" }), 400),
    ] {
        responses += &call_api(&server, route, body).await.expect_status(status).to_string();
    }
    assert_eq!(post_with_bearer(&server, "/hooks/shop", &json!("PLANTED-bearer")).await, 200);
    server.wait_for_stats(json!({ "dead": 2 })).await;
    let new_source = json!({ "name": "generated", "settings": {}, "generate": ["secret", "slug"] });
    let credentials =
        server.post("/sources", new_source).await.expect_status(200)["credentials"][0].clone();
    let token = create_token(&server, json!({ "name": "ci", "grants": ["read"] })).await;

    let document = server.get("/openapi.json").await.expect_status(200);
    let paths = document["paths"].as_object().unwrap().iter();
    for (path, _) in
        paths.filter(|(path, methods)| methods["get"].is_object() && !path.contains('{'))
    {
        responses += &String::from_utf8_lossy(&server.get(path).await.body);
    }
    server.stop(Signal::KILL).await;
    let slug = credentials["path"].as_str().unwrap().rsplit('/').next().unwrap();
    for (location, text) in [
        ("responses", responses),
        ("log", server.log()),
        ("rows", dump_database(&installation).await),
    ] {
        assert!(text.contains("shop"), "the {location} were not read");
        for secret in ["PLANTED", slug, credentials["secret"].as_str().unwrap(), &token] {
            let leak =
                text.find(secret).map(|index| text[index..].chars().take(30).collect::<String>());
            assert_eq!(leak, None, "in the {location}");
        }
    }
}

#[tokio::test]
async fn changed_url_gets_no_stored_credential_and_private_url_requires_admin() {
    let (server, original_receiver, other_receiver) =
        (start_empty_server().await, MockReceiver::start().await, MockReceiver::start().await);
    let mut settings = build_webhook_settings(&original_receiver);
    settings["headers"] = json!({ "x-key": "stored" });
    create_definition(&server, "/sinks", "erp", settings).await;
    create_definition(&server, "/sources", "shop", build_open_source_settings(&["erp"])).await;
    let grants = json!({ "name": "ops", "grants": ["configure", "provision", "payloads"] });
    let operator_token = create_token(&server, grants).await;
    let patch_sink = async |token: &str, settings: Value| {
        call_api_as(&server, token, "PATCH /sinks/erp", json!({ "settings": settings })).await
    };
    let post_event =
        async || server.post_webhook("/hooks/shop", &[], "{}").await.expect_status(200);

    for token in [&operator_token, ADMIN_TOKEN] {
        assert_invalid_field(
            &patch_sink(token, json!({ "url": other_receiver.url("/") })).await,
            "settings.headers",
            &[],
        );
    }
    assert_invalid_field(
        &patch_sink(&operator_token, json!({ "method": "DELETE" })).await,
        "settings.url",
        &[],
    );
    patch_sink(&operator_token, json!({ "timeout": "20s" })).await.expect_status(200);
    post_event().await;
    server.wait_for_stats(json!({ "delivered": 1 })).await;

    patch_sink(&operator_token, json!({ "url": other_receiver.url("/"), "headers": null }))
        .await
        .expect_status(200);
    patch_sink(ADMIN_TOKEN, json!({ "timeout": "30s" })).await.expect_status(200);
    post_event().await;
    server.wait_for_stats(json!({ "dead": 1 })).await;
    assert_eq!(
        server.get("/dead-letter").await.expect_status(200)["items"][0]["reason"],
        "address-blocked"
    );
    assert!(other_receiver.requests().is_empty());

    patch_sink(ADMIN_TOKEN, json!({ "url": other_receiver.url("/") })).await.expect_status(200);
    post_event().await;
    assert!(!other_receiver.wait_for_requests(1).await[0].headers.contains_key("x-key"));
}

#[tokio::test]
async fn generates_secret_only_if_provider_accepts_one() {
    let server = start_empty_server().await;
    let credentials =
        create_definition(&server, "/sources", "forms", json!({ "provider": "typeform" })).await;
    assert!(
        credentials["secret"].is_string() && credentials["path"] == "/hooks/forms",
        "{credentials}"
    );
    server.post("/sources/forms/rotate", json!({})).await.expect_status(200);

    create_definition(
        &server,
        "/sources",
        "pay",
        json!({ "provider": "stripe", "secret": "whsec_old" }),
    )
    .await;
    assert_invalid_field(
        &server.post("/sources/pay/rotate", json!({})).await,
        "secret",
        &["provider"],
    );
    server.post("/sources/pay/rotate", json!({ "secret": "whsec_new" })).await.expect_status(200);
}

#[tokio::test]
async fn uppercase_new_email_slug_is_not_recorded_as_old_slug_use() {
    let server = start_empty_server().await;
    let post_email = async |path: String| {
        server.post_webhook(&path, &[], "Subject: hello\r\n\r\nhello").await.expect_status(200);
    };
    let mut paths = Vec::new();
    for name in ["mail", "sentinel"] {
        let old_credentials =
            create_definition(&server, "/sources", name, json!({ "provider": "email" })).await;
        let (route, request_body) = (format!("/sources/{name}/rotate"), json!({ "what": "slug" }));
        let new_credentials =
            server.post(&route, request_body).await.expect_status(200)["credentials"][0].clone();
        paths.push(
            [old_credentials, new_credentials]
                .map(|credentials| credentials["path"].as_str().unwrap().to_owned()),
        );
    }
    let get_old_last_used_at = async |name| {
        let source = server.get(&format!("/sources/{name}")).await.expect_status(200);
        source["rotations"][0]["oldLastUsedAt"].as_str().map(String::from)
    };
    post_email(paths[0][1].to_uppercase().replace("/HOOK/", "/hook/")).await;
    post_email(paths[1][0].clone()).await;
    wait_until("`oldLastUsedAt` to be set", async || get_old_last_used_at("sentinel").await).await;
    assert_eq!(get_old_last_used_at("mail").await, None);
}
