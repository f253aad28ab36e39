//! Checks the OpenAPI document, and that the API conforms to it.

use super::*;
use crate::harness::get_tool_path;

const SNAPSHOT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/openapi.json");

/// Routes that cannot create an event or an outbound request. The only deliveries are therefore to
/// the config file's sink, which is on loopback and read-only.
const LOCAL_ONLY_ROUTES: &str = concat!(
    r"^/(events|deliveries|dead-letter|stats|tokens|me|plans|receipts|manifest|signals)(/|$)",
    r"|^/(attention|rejected|status|metrics)$",
    r"|^/(sources|sinks)(/\{name\}(/(pause|resume|rename|rotate|finish-rotation|retire|restore",
    r"|reveal|verify))?)?$",
);

#[tokio::test]
async fn openapi_document_matches_snapshot() {
    let served_document =
        format!("{:#}\n", start_empty_server().await.get("/openapi.json").await.expect_status(200));
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        std::fs::write(SNAPSHOT_PATH, &served_document).unwrap();
    }
    let matches_snapshot = served_document == std::fs::read_to_string(SNAPSHOT_PATH).unwrap();
    assert!(
        matches_snapshot,
        "the API has changed; run this with UPDATE_OPENAPI=1 and review the diff"
    );
}

#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_mismatch() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|request| if request.body == "dead" { 400 } else { 200 });
    let server = TestServer::start(&format!(
        "[sources.shop]\nunauthenticated = true\nsinks = ['erp']\n\
         [sinks.erp]\ntype = 'webhook'\nurl = '{}'\nsignature = 'none'\n",
        receiver.url("/")
    ))
    .await;
    server.post_webhook("/hooks/shop", &[], "dead").await.expect_status(200);
    let event_id =
        server.post_webhook("/hooks/shop", &[], "{}").await.expect_status(200)["eventId"].clone();
    server.wait_for_stats(json!({ "dead": 1, "delivered": 1 })).await;
    create_definition(&server, "/sinks", "known", json!({ "type": "log" })).await;
    create_definition(&server, "/sources", "known", json!({ "sinks": ["known"] })).await;
    create_token(&server, json!({ "name": "known", "grants": ["read"] })).await;

    // Add existing ids and names as examples, so that Schemathesis also gets successful responses.
    let mut document = server.get("/openapi.json").await.expect_status(200);
    let delivery_id = server.get("/dead-letter").await.expect_status(200)["items"][0]["id"].clone();
    for (path, methods) in document["paths"].as_object_mut().unwrap() {
        let operations = methods.as_object_mut().unwrap().values_mut();
        for parameter in
            operations.flat_map(|operation| operation["parameters"].as_array_mut().unwrap())
        {
            match parameter["name"].as_str().unwrap() {
                "name" => parameter["example"] = json!("known"),
                "id" if path.starts_with("/events") => parameter["example"] = event_id.clone(),
                "id" => parameter["example"] = delivery_id.clone(),
                _ => {}
            }
        }
    }
    server.installation.write_file("openapi.json", document.to_string());
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,\
                  response_headers_conformance,response_schema_conformance";
    let mut command = tokio::process::Command::new(get_tool_path("venv/bin/schemathesis"));
    command.args([
        "run",
        "openapi.json",
        "--url",
        &server.url(""),
        "--include-path-regex",
        LOCAL_ONLY_ROUTES,
    ]);
    command.args(["--header", &format!("Authorization: Bearer {ADMIN_TOKEN}"), "--checks", checks]);
    command.args("--phases examples,fuzzing --seed 1 --max-examples 8 --no-shrink".split(' '));
    command.args("--suppress-health-check all --request-timeout 60 --no-color".split(' '));
    let output =
        command.current_dir(server.installation.path("")).env_clear().kill_on_drop(true).output();
    let output = output.await.unwrap();
    let report = String::from_utf8_lossy_owned([output.stdout, output.stderr].concat());
    assert!(output.status.success() && report.contains("passed"), "{report}");
}
