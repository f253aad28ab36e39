use std::collections::{BTreeMap, BTreeSet};

use super::*;

const GRANTS: &str = "send read payloads retry resolve configure provision handoff custody admin";

/// One line per route: the route, the grants that each suffice besides `admin`, and a valid body.
const ROUTES: &str = include_str!("routes.txt");

#[tokio::test]
async fn every_route_requires_exactly_its_listed_grants() {
    let (server, mut tokens) = (start_empty_server().await, BTreeMap::new());
    for grant in GRANTS.split(' ') {
        let fields = json!({ "name": format!("{grant}-only"), "grants": [grant] });
        tokens.insert(grant, create_token(&server, fields).await);
    }
    let (mut tested_routes, mut mismatches) = (BTreeSet::new(), Vec::new());
    for line in ROUTES.lines() {
        let mut columns = line.split('|').map(str::trim);
        let (route, sufficient_grants) = (columns.next().unwrap(), columns.next().unwrap());
        let body = columns.next().map_or(json!(null), |body| serde_json::from_str(body).unwrap());
        tested_routes.insert(route.to_owned());
        // The placeholder names do not exist, so no request changes or sends anything.
        let route = route.replace(['{', '}'], "_");
        call_api_as(&server, "hkr_unknown", &route, body.clone()).await.expect_status(401);
        for (grant, token) in &tokens {
            let status = call_api_as(&server, token, &route, body.clone()).await.status;
            let is_sufficient = sufficient_grants
                .split(' ')
                .chain(["admin"])
                .any(|candidate| [grant, "any"].contains(&candidate));
            if (status != 403) != is_sufficient || status >= 500 || status == 401 {
                mismatches.push(format!("{route} with {grant}: {status}"));
            }
        }
    }
    let document = server.get("/openapi.json").await.expect_status(200);
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let route = format!("{} {path}", method.to_uppercase());
            mismatches.extend(
                (!tested_routes.remove(&route)).then(|| format!("{route} is not in routes.txt")),
            );
        }
    }
    mismatches.extend(tested_routes.iter().map(|route| format!("{route} is not in /openapi.json")));
    assert!(mismatches.is_empty(), "{mismatches:#?}");
}

#[tokio::test]
async fn token_allowlists_limit_access_and_follow_renames() {
    let server = start_empty_server().await;
    for name in ["allowed", "other"] {
        create_definition(&server, "/sinks", name, json!({ "type": "log" })).await;
        server.post(&format!("/sinks/{name}/pause"), json!({})).await.expect_status(200);
    }
    create_definition(
        &server,
        "/sources",
        "both",
        build_open_source_settings(&["allowed", "other"]),
    )
    .await;
    create_definition(&server, "/sources", "hidden", build_open_source_settings(&["other"])).await;
    server.post_webhook("/hooks/both", &[], "{}").await.expect_status(200);
    let hidden_event_id =
        server.post_webhook("/hooks/hidden", &[], "{}").await.expect_status(200)["eventId"].clone();
    let delivery_id = server.get("/deliveries").await.expect_status(200)[0]["id"].clone();
    let grants = json!(["read", "payloads", "retry", "configure"]);
    let sink_scoped_token =
        create_token(&server, json!({ "name": "a", "grants": grants, "sinks": ["allowed"] })).await;
    let source_scoped_token =
        create_token(&server, json!({ "name": "b", "grants": grants, "sources": ["both"] })).await;
    server.post("/sinks/allowed/rename", json!({ "to": "renamed" })).await.expect_status(200);

    for (token, delivery_count) in [(&sink_scoped_token, 1), (&source_scoped_token, 2)] {
        let call_with_token = async |route: &str| {
            call_api_as(&server, token, &route.replace('"', ""), json!(null)).await
        };
        let events = call_with_token("GET /events").await.expect_status(200);
        assert_eq!(events.as_array().unwrap().len(), 1);
        assert_eq!(events[0]["deliveries"].as_array().unwrap().len(), delivery_count);
        assert_eq!(
            call_with_token("GET /deliveries").await.expect_status(200).as_array().unwrap().len(),
            delivery_count
        );
        assert_eq!(
            call_with_token("GET /stats").await.expect_status(200)["pending"],
            delivery_count
        );
        assert_eq!(
            call_with_token("POST /deliveries/cancel?preview").await.expect_status(200)["count"],
            delivery_count
        );
        call_with_token(&format!("GET /events/{hidden_event_id}")).await.expect_status(404);
        call_with_token(&format!("GET /events/{hidden_event_id}/raw")).await.expect_status(404);
        call_with_token(&format!("POST /deliveries/{delivery_id}/cancel")).await.expect_status(404);
    }
    let call_with_token =
        async |route, body| call_api_as(&server, &sink_scoped_token, route, body).await;
    assert_eq!(
        call_with_token("GET /sinks", json!(null))
            .await
            .expect_status(200)
            .as_array()
            .unwrap()
            .len(),
        1
    );
    call_with_token("POST /sinks/other/resume", json!(null)).await.expect_status(403);
    call_with_token("PATCH /sources/both", json!({ "settings": { "sinks": ["renamed"] } }))
        .await
        .expect_status(403);
}

#[tokio::test]
async fn token_cannot_outlive_creator_and_keeps_dedupe_ids_after_rotation() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start("ingest = { allow_networks = ['127.0.0.0/8'] }").await;
    let build_expiring_token = |name, year| json!({ "name": name, "grants": ["admin"], "expiresAt": format!("{year}-01-01T00:00:00Z") });
    let expiring_token = create_token(&server, build_expiring_token("short-lived", 2999)).await;
    assert_invalid_field(
        &call_api_as(
            &server,
            &expiring_token,
            "POST /tokens",
            build_expiring_token("long-lived", 3000),
        )
        .await,
        "expiresAt",
        &[],
    );
    for reserved in ["admin", "hookrelay"] {
        assert_conflict(
            &server.post("/tokens", build_expiring_token(reserved, 2999)).await,
            &[&format!("token `{reserved}`")],
        );
    }

    let old_token = create_token(&server, json!({ "name": "app", "grants": ["send"] })).await;
    let event = json!({ "url": receiver.url("/"), "secret": "s3cret", "payload": 1, "id": "one" });
    call_api_as(&server, &old_token, "POST /ingest", event.clone()).await.expect_status(202);
    let rotated =
        server.post("/tokens/app/rotate", json!({ "overlap": "200ms" })).await.expect_status(200);
    let new_token = rotated["credentials"][0]["token"].as_str().unwrap();
    call_api_as(&server, new_token, "POST /ingest", event.clone()).await.expect_status(200);
    server.post("/ingest", event).await.expect_status(202);
    wait_for_token_rejection(&server, &old_token).await;
}

#[tokio::test]
async fn token_allowlists_follow_file_rename_but_not_reused_name() {
    let build_config = |sinks: &[(&str, &str)]| -> String {
        sinks
            .iter()
            .map(|(name, extra_settings)| {
                format!("[sinks.{name}]\ntype = 'log'\n{extra_settings}\n")
            })
            .collect()
    };
    let server = TestServer::start(&build_config(&[("erp", "")])).await;
    let build_scoped_token = |name| json!({ "name": name, "grants": ["read"], "sinks": ["erp"] });
    let first_token = create_token(&server, build_scoped_token("first")).await;
    let get_allowed_sinks = async |server: &TestServer, token: &str| {
        call_api_as(server, token, "GET /me", json!(null)).await.expect_status(200)["sinks"].clone()
    };
    server.reload_config(&build_config(&[("books", "renamed_from = 'erp'")])).await;
    assert_eq!(get_allowed_sinks(&server, &first_token).await, json!(["books"]));

    create_definition(&server, "/sinks", "erp", json!({ "type": "log" })).await;
    let second_token = create_token(&server, build_scoped_token("second")).await;
    server.reload_config(&build_config(&[("books", "renamed_from = 'erp'"), ("other", "")])).await;
    assert_eq!(get_allowed_sinks(&server, &second_token).await, json!(["erp"]));

    let mut stopped = server;
    stopped.stop(Signal::TERM).await;
    stopped
        .installation
        .write_file("hookrelay.toml", build_config(&[("ledger", "renamed_from = 'books'")]));
    assert_eq!(
        get_allowed_sinks(&stopped.installation.start_server().await, &first_token).await,
        json!(["ledger"])
    );
}
