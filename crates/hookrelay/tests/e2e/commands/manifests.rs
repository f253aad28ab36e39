use super::*;

const MANIFEST: &str = r#"
[sources."shop:eu"]
sinks = ["erp"]

[sources."shop:eu".routes.erp]
filter = { types = ["order.*"] }

[sinks.erp]
type = "webhook"
url = { env = "ERP_URL" }
"#;

#[tokio::test]
async fn manifest_is_applied_exported_and_pruned() {
    let (server, receiver) = (TestServer::start("").await, MockReceiver::start().await);
    let installation = &server.installation;
    installation.write_file("fleet.toml", MANIFEST);
    run_cli_expecting_error(installation, "apply fleet.toml -y", "ERP_URL").await;
    installation.write_file(".env", format!("ERP_URL={}", receiver.url("/hush")));
    assert!(
        run_cli_expecting_success(installation, "apply fleet.toml --dry-run")
            .await
            .contains("create source shop:eu")
    );
    assert!(
        run_cli_expecting_success(installation, "apply fleet.toml --verify -y")
            .await
            .contains("verified  shop:eu")
    );
    server.wait_for_stats(serde_json::json!({ "pending": 0, "delivered": 0, "filtered": 0 })).await;

    let (secret, exported_manifest) = (
        read_latest_credential(installation, "secret"),
        run_cli_expecting_success(installation, "export").await,
    );
    assert!(
        !exported_manifest.contains("hush") && !exported_manifest.contains(&secret),
        "{exported_manifest}"
    );
    installation.write_file("exported.toml", exported_manifest);
    run_cli_expecting_success(installation, "sink add extra --type log -y").await;
    for file_name in ["fleet.toml", "exported.toml"] {
        assert_eq!(
            run_cli_expecting_success(installation, &format!("apply {file_name} -y")).await,
            "Nothing to change.\n"
        );
    }
    assert_eq!(read_saved_secrets(installation).len(), 2);
    run_cli_expecting_success(installation, "apply exported.toml --prune -y").await;
    assert_eq!(server.get("/sinks/extra").await.status, 404);
    post_signed_event(&server, "/hooks/shop:eu", &secret, r#"{"type":"order.paid"}"#)
        .await
        .expect_status(200);
    assert_eq!(receiver.wait_for_requests(1).await[0].path, "/hush");
}

#[tokio::test]
async fn invalid_manifest_changes_nothing() {
    let (server, _receiver) = start_shop_server().await;
    for (manifest, expected_substring) in [
        ("", "empty"),
        ("[source.a]", "`source`"),
        ("[sinks.a", "fleet.toml:1:"),
        ("[sinks.a]\ntype = 'log'\n[sources.a]\nsinks = ['b']", "sources.a.sinks"),
    ] {
        server.installation.write_file("fleet.toml", manifest);
        run_cli_expecting_error(
            &server.installation,
            "apply fleet.toml --prune -y",
            expected_substring,
        )
        .await;
    }
    assert_eq!(server.get("/sinks").await.expect_status(200).as_array().unwrap().len(), 1);
    server.installation.write_file("fleet.toml", "[sources.open]\nunauthenticated = true");
    let stderr =
        run_cli_expecting_error(&server.installation, "apply fleet.toml --verify -y", "--verify")
            .await;
    assert!(stderr.contains("open: ") && stderr.contains("anyone"), "{stderr}");
}
