use super::*;

/// Previews `route`, and returns the route that applies the resulting plan.
async fn create_plan(server: &TestServer, route: &str, body: Value) -> String {
    let preview = call_api(server, &format!("{route}?preview=true"), body).await.expect_status(200);
    assert_eq!((&preview["applied"], &preview["credentials"]), (&json!(false), &json!([])));
    format!("POST /plans/{}/apply", preview["plan"]["id"].as_str().unwrap())
}

#[tokio::test]
async fn plan_applies_idempotently_and_only_for_its_own_token() {
    let server = start_empty_server().await;
    let other_token = create_token(&server, json!({ "name": "other", "grants": ["admin"] })).await;
    let new_source = json!({ "name": "shop", "settings": { "scheme": "bearer" } });
    let apply_route = create_plan(&server, "POST /sources", new_source).await;
    assert_eq!(server.get("/sources").await.expect_status(200), json!([]));
    assert_eq!(server.get("/plans").await.expect_status(200)[0]["effects"][0]["action"], "create");
    call_api_as(&server, &other_token, &apply_route, json!(null)).await.expect_status(404);

    create_definition(&server, "/sinks", "unrelated", json!({ "type": "log" })).await;
    let apply_plan = async || call_api(&server, &apply_route, json!(null)).await.expect_status(200);
    let (first, second) = tokio::join!(apply_plan(), apply_plan());
    assert_eq!((&first, &apply_plan().await), (&second, &second));
    assert_eq!(
        post_with_bearer(&server, "/hooks/shop", &first["credentials"][0]["secret"]).await,
        200
    );
    let receipts = server.get("/receipts").await.expect_status(200);
    assert_eq!((receipts.as_array().unwrap().len(), &receipts[0]), (3, &first["receipt"]));
}

#[tokio::test]
async fn rejects_stale_plan() {
    let server = start_empty_server().await;
    let apply_plan = async |route: String| call_api(&server, &route, json!(null)).await;
    create_definition(&server, "/sinks", "out", json!({ "type": "log" })).await;
    create_definition(&server, "/sources", "shop", build_open_source_settings(&["out"])).await;
    let stale_route =
        create_plan(&server, "PATCH /sources/shop", json!({ "settings": { "status": 201 } })).await;
    let edit = json!({ "settings": { "max_body": "1MiB" } });
    call_api(&server, "PATCH /sources/shop", edit).await.expect_status(200);
    assert_conflict(&apply_plan(stale_route).await, &["plan"]);

    apply_plan(create_plan(&server, "POST /sinks/out/pause", json!({})).await)
        .await
        .expect_status(200);
    let plan_cancellation =
        async || create_plan(&server, "POST /deliveries/cancel", json!({ "sink": "out" })).await;
    let stale_route = plan_cancellation().await;
    server.post_webhook("/hooks/shop", &[], "{}").await.expect_status(200);
    assert_conflict(&apply_plan(stale_route).await, &["plan"]);
    assert_eq!(apply_plan(plan_cancellation().await).await.expect_status(200)["count"], 1);
}
