use super::*;

fn list_actions(response: &Value) -> Vec<String> {
    let format_effect =
        |effect: &Value| format!("{} {}", effect["action"], effect["name"]).replace('"', "");
    response["effects"].as_array().unwrap().iter().map(format_effect).collect()
}

#[tokio::test]
async fn manifest_is_idempotent_renames_and_deletes_only_with_prune() {
    let (server, receiver) = (start_empty_server().await, MockReceiver::start().await);
    let apply_manifest = async |manifest: &Value| {
        server.post("/manifest", manifest.clone()).await.expect_status(200)
    };
    let verify_source = async |name| {
        server.post(&format!("/sources/{name}/verify"), json!({})).await.expect_status(200)
    };
    let mut manifest = json!({
        "sinks": { "erp": { "type": "webhook", "url": receiver.url("/in") } },
        "sources": {
            "code": { "provider": "github", "sinks": ["erp"] },
            "status": { "provider": "statuspage", "sinks": ["erp"] },
        },
    });
    let first_response = apply_manifest(&manifest).await;
    assert_eq!(list_actions(&first_response), ["create erp", "create code", "create status"]);
    for source in ["code", "status"] {
        assert_eq!(verify_source(source).await["problems"], json!([]));
    }
    assert_eq!(server.get("/events").await.expect_status(200), json!([]));
    for unchanged_manifest in [&manifest, &server.get("/manifest").await.expect_status(200)] {
        let response = apply_manifest(unchanged_manifest).await;
        assert_eq!((&response["count"], &response["credentials"]), (&json!(0), &json!([])));
    }

    manifest["sinks"]["new"] = json!({ "type": "log" });
    manifest["sources"]["code"]["sinks"] = json!(["nope"]);
    assert_invalid_field(
        &server.post("/manifest", manifest).await,
        "sources.code.sinks",
        &["`nope`"],
    );
    server.get("/sinks/new").await.expect_status(404);

    let mut smaller_manifest = json!({
        "sinks": { "books": { "type": "webhook", "renamed_from": "erp" } },
        "sources": { "open": build_open_source_settings(&["books"]) },
    });
    assert_eq!(
        list_actions(&apply_manifest(&smaller_manifest).await),
        ["rename books", "create open"]
    );
    assert_eq!(verify_source("open").await["verified"], false);
    server.post("/sinks/books/pause", json!({})).await.expect_status(200);
    server
        .post_webhook(first_response["credentials"][2]["path"].as_str().unwrap(), &[], "{}")
        .await
        .expect_status(200);
    smaller_manifest["prune"] = json!(true);
    assert_eq!(
        list_actions(&apply_manifest(&smaller_manifest).await),
        ["finalise code", "retire status"]
    );
    server.post("/sinks/books/resume", json!({})).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    assert_eq!(list_actions(&apply_manifest(&smaller_manifest).await), ["finalise status"]);
}
