//! The lifecycle of one source's hook, from creation to deletion.

use hookrelay_model::hash_parts;
use reqwest::Method;
use serde_json::{Value, json};

use super::fixture::GithubFixture;
use crate::harness::{ADMIN_TOKEN, wait_until};

const ADD_COMMAND: &str = "source add shop github --token --sink out --repo";

#[tokio::test]
async fn adding_a_source_installs_a_hook_that_delivers() {
    let fixture = GithubFixture::start().await;
    let output = fixture
        .run_cli_expecting_success(&format!(
            "{ADD_COMMAND} https://github.com/Acme/Shop.git --events activity,alerts"
        ))
        .await;
    assert!(output.contains("ping arrived") && output.contains("github login"), "{output}");
    let [hook] = &fixture.github.list_hooks().await[..] else {
        panic!("expected exactly one hook")
    };
    let events =
        "push workflow_run pull_request code_scanning_alert dependabot_alert secret_scanning_alert";
    assert_eq!(hook["events"], json!(events.split(' ').collect::<Vec<_>>()));
    assert_eq!(hook["config"]["content_type"], "json");
    assert_eq!(fixture.github.emit_push(7).await, json!([200]));
    assert_eq!(fixture.wait_for_pushes(1).await, [7]);

    fixture
        .run_cli_expecting_success(
            "source add all github --token --org acme --events all --no-sinks",
        )
        .await;
    let org_hook = &fixture.github.list_hooks().await[1];
    assert_eq!((&org_hook["target"], &org_hook["events"]), (&json!("acme"), &json!(["*"])));

    let mut visible_text =
        output + &fixture.server.log() + &fixture.run_cli_expecting_success("github list").await;
    for path in ["/receipts", "/github/hooks", "/sources"] {
        visible_text += &fixture.server.get(path).await.expect_status(200).to_string();
    }
    let [url, secret] = ["url", "secret"].map(|key| hook["config"][key].as_str().unwrap());
    for sensitive_value in [url.rsplit('/').next().unwrap(), secret, super::fixture::GITHUB_TOKEN] {
        assert!(!visible_text.contains(sensitive_value), "{sensitive_value} is in {visible_text}");
    }
}

#[tokio::test]
async fn failed_add_reports_a_hint_and_leaves_no_state() {
    let fixture = GithubFixture::start().await;
    let repositories = json!([{ "name": "acme/shop" }, { "name": "acme/foreign", "admin": false }]);
    fixture.github.set_state(json!({ "repositories": repositories, "pageSize": 7 })).await;
    for number in 0..20 {
        fixture
            .github
            .add_unmanaged_hook("acme/shop", &format!("https://ci.example.test/{number}"))
            .await;
    }
    let hooks_before = fixture.github.list_hooks().await;
    fixture
        .run_cli_expecting_error(&format!("{ADD_COMMAND} acme/shpo"), &["404", "acme/shpo", "name"])
        .await;
    fixture
        .run_cli_expecting_error(&format!("{ADD_COMMAND} acme/foreign"), &["admin:repo_hook"])
        .await;
    fixture
        .run_cli_expecting_error(
            &format!("{ADD_COMMAND} acme/shop"),
            &["422", "20 hooks", "delete"],
        )
        .await;
    fixture
        .run_cli_expecting_error(&format!("{ADD_COMMAND} acme/shop --events alert"), &["`alerts`"])
        .await;
    fixture.run_cli_expecting_error(&format!("{ADD_COMMAND} acme/../x"), &["OWNER/REPO"]).await;
    fixture
        .run_cli_expecting_error(
            "source add shop github --repo acme/shop --sink out",
            &["github login"],
        )
        .await;
    fixture.github.set_state(json!({ "token": "another" })).await;
    fixture
        .run_cli_expecting_error(
            &format!("{ADD_COMMAND} acme/shop"),
            &["401", "expired", "github login"],
        )
        .await;
    assert_eq!(
        (fixture.list_sources().await, fixture.github.list_hooks().await),
        (vec![], hooks_before)
    );
    assert_eq!(fixture.server.get("/github/hooks").await.expect_status(200), json!([]));

    // GitHub's hook limit is per event type, and the failed attempts left the source name unused.
    fixture.github.set_state(json!({ "token": super::fixture::GITHUB_TOKEN })).await;
    fixture.run_cli_expecting_success(&format!("{ADD_COMMAND} acme/shop --events stars")).await;
    fixture.run_cli_expecting_error("github events shop push --token", &["422", "20 hooks"]).await;
    assert_eq!(fixture.list_sources().await[0]["settings"]["events"], json!(["stars"]));
    assert!(
        fixture.run_cli_expecting_success("github verify --token").await.contains("1 unchanged"),
        "the hook is on page 3"
    );
}

#[tokio::test]
async fn lost_write_responses_are_resolved_by_reading_state() {
    let fixture = GithubFixture::start().await;
    let faults = json!([
        { "method": "GET", "pathSuffix": "/hooks", "status": 502 },
        { "method": "POST", "pathSuffix": "/hooks", "status": 500 },
        { "method": "POST", "pathSuffix": "/hooks", "status": 0, "takesEffect": true },
        { "method": "DELETE", "pathSuffix": "", "status": 0, "takesEffect": true },
    ]);
    fixture.github.set_state(json!({ "faults": faults })).await;
    fixture.run_cli_expecting_success(&format!("{ADD_COMMAND} acme/shop")).await;
    assert_eq!(
        (
            fixture.github.list_hooks().await.len(),
            fixture.github.count_requests("/hooks 201").await
        ),
        (1, 0)
    );
    assert_eq!(fixture.github.emit_push(1).await, json!([200]));
    fixture.run_cli_expecting_success("github delete shop --token").await;
    assert_eq!(
        (fixture.github.list_hooks().await.len(), fixture.github.count_requests("DELETE").await),
        (0, 1)
    );
}

#[tokio::test]
async fn indeterminate_hook_creation_keeps_source_for_sync() {
    let fixture = GithubFixture::start().await;
    let faults = json!([
        { "method": "POST", "pathSuffix": "/hooks", "status": 0, "takesEffect": true },
        { "method": "GET", "pathSuffix": "/hooks", "status": 403, "skip": 1 },
    ]);
    fixture.github.set_state(json!({ "faults": faults })).await;
    fixture
        .run_cli_expecting_error(&format!("{ADD_COMMAND} acme/shop"), &["github sync shop"])
        .await;
    assert_eq!(fixture.github.emit_push(1).await, json!([200]));
    fixture.run_cli_expecting_success("github sync shop --token").await;
    fixture.run_cli_expecting_success("github verify --token").await;
    assert_eq!(fixture.github.list_hooks().await.len(), 1);
}

#[tokio::test]
async fn sync_repairs_only_managed_hooks() {
    let fixture = GithubFixture::start_with_hook().await;
    let unmanaged_url = "https://hooks.example.test/hook/github/AAAAAAAAAAAAAAAAAAAAAA";
    fixture.github.add_unmanaged_hook("acme/shop", unmanaged_url).await;
    let hooks_before = fixture.github.list_hooks().await;
    let config = json!({ "url": hooks_before[0]["config"]["url"], "content_type": "form", "insecure_ssl": "1" });
    let drift = json!({ "id": hooks_before[0]["id"], "active": false, "events": ["fork"], "config": config });
    fixture.github.send_control_command("editHook", drift).await;
    let write_count = fixture.github.count_writes().await;
    fixture
        .run_cli_expecting_error(
            "github verify",
            &["send the secret", "set the events", "activate", "TLS"],
        )
        .await;
    assert!(fixture.run_cli_expecting_success("github sync --dry-run").await.contains("1 drifted"));
    assert_eq!(fixture.github.count_writes().await, write_count);
    fixture.run_cli_expecting_success("github sync").await;
    assert_eq!(fixture.github.list_hooks().await, hooks_before);

    // GitHub never returns the secret, so only a ping detects that it changed.
    let mut config = hooks_before[0]["config"].clone();
    config["secret"] = json!("changed");
    fixture
        .github
        .send_control_command("editHook", json!({ "id": hooks_before[0]["id"], "config": config }))
        .await;
    fixture.run_cli_expecting_error("github verify shop", &["sync --force"]).await;
    fixture.run_cli_expecting_success("github sync --force").await;

    fixture.run_cli_expecting_success("github events shop Releases,push").await;
    let hooks_after = fixture.github.list_hooks().await;
    assert_eq!(
        (&hooks_after[0]["events"], &hooks_after[0]["config"]),
        (&json!(["release", "push"]), &hooks_before[0]["config"])
    );

    let mut unmanaged_hook = hooks_before[1].clone();
    unmanaged_hook["deliveries"] = json!([]);
    fixture.github.set_state(json!({ "hooks": [unmanaged_hook] })).await;
    assert!(fixture.run_cli_expecting_success("github sync").await.contains("install the hook"));
    assert_eq!(fixture.github.emit_push(1).await, json!([404, 200]));
    fixture.run_cli_expecting_success("github delete shop --retire").await;
    assert_eq!(fixture.github.list_hooks().await, hooks_before[1..]);
    assert_eq!(fixture.list_sources().await[0]["retired"], true);
}

#[tokio::test]
async fn a_hook_is_adopted_by_its_slug_or_by_its_id() {
    let slug = "BBBBBBBBBBBBBBBBBBBBBB";
    let fixture = GithubFixture::start_with_config(&format!(
        "[sources.old]\nprovider = 'github'\nsecret = 's1'\nslug_hash = '{}'\n\
         [sources.plain]\nprovider = 'github'\nsecret = 's2'\n",
        hex::encode(hash_parts(&[slug.as_bytes()]))
    ))
    .await;
    fixture.run_cli_expecting_success("github login").await;
    fixture.run_cli_expecting_error("github adopt old --repo acme/shop", &["`old`", "slug"]).await;
    let old_hook_id = fixture
        .github
        .add_unmanaged_hook("acme/shop", &format!("https://old.example.test/hook/github/{slug}"))
        .await;
    let other_hook_id =
        fixture.github.add_unmanaged_hook("acme/shop", "https://ci.example.test/").await;
    fixture.run_cli_expecting_success("github adopt old --repo acme/shop").await;
    assert_eq!(fixture.github.emit_push(1).await, json!([200, 0]));
    fixture
        .run_cli_expecting_error(
            &format!("github adopt plain --repo acme/shop --hook {old_hook_id}"),
            &["source `old`"],
        )
        .await;
    fixture
        .run_cli_expecting_error(
            "github adopt plain --repo acme/shop --hook 5",
            &["acme/shop", "hook 5"],
        )
        .await;
    fixture
        .run_cli_expecting_success(&format!(
            "github adopt plain --repo acme/shop --hook {other_hook_id}"
        ))
        .await;
    assert_eq!(fixture.github.emit_push(2).await, json!([200, 200]));

    fixture.run_cli_expecting_success("github delete plain --forget").await;
    assert_eq!(fixture.github.list_hooks().await.len(), 2);
    fixture.run_cli_expecting_error("github sync plain", &["github adopt"]).await;
}

#[tokio::test]
async fn finalising_a_source_deletes_its_hook() {
    let fixture = GithubFixture::start_with_hook().await;
    let unmanaged_hook_id =
        fixture.github.add_unmanaged_hook("acme/shop", "https://ci.example.test/").await;
    fixture.server.wait_for_stats(json!({ "pending": 0 })).await;
    fixture.server.post("/sources/shop/retire", json!({})).await.expect_status(200);
    fixture
        .send_request(ADMIN_TOKEN, Method::DELETE, "/sources/shop", json!({}))
        .await
        .expect_status(200);
    let has_no_hooks =
        async || (fixture.server.get("/github/hooks").await.json() == json!([])).then_some(());
    wait_until("the hook to be deleted", has_no_hooks).await;
    let remaining_ids: Vec<Value> =
        fixture.github.list_hooks().await.iter().map(|hook| hook["id"].clone()).collect();
    assert_eq!(remaining_ids, [unmanaged_hook_id]);
}

#[tokio::test]
async fn handoff_makes_no_github_request_and_reveals_secret_only_with_custody() {
    let fixture = GithubFixture::start().await;
    let (token, body) = (fixture.create_token(&["handoff"]).await, json!({ "name": "partner" }));
    let handoff_response = fixture
        .send_request(&token, Method::POST, "/github/handoffs", body)
        .await
        .expect_status(200);
    assert_eq!(handoff_response["credentials"], json!([]));
    fixture
        .send_request(&token, Method::POST, "/sources/partner/reveal", json!({}))
        .await
        .expect_status(403);
    let reveal_response =
        fixture.server.post("/sources/partner/reveal", json!({})).await.expect_status(200);
    let config = json!({ "url": reveal_response["credentials"][0]["url"], "secret": reveal_response["credentials"][0]["secret"] });
    fixture
        .github
        .send_control_command("addHook", json!({ "target": "acme/shop", "config": config }))
        .await;
    assert_eq!(fixture.github.emit_push(1).await, json!([200]));

    let output =
        fixture.run_cli_expecting_success("github handoff more --events branches --sink out").await;
    assert!(output.contains("create, delete") && !output.contains("/hook/github/"), "{output}");
    let secrets_jsonl =
        std::fs::read_to_string(fixture.server.installation.path("hookrelay-secrets.jsonl"))
            .unwrap();
    assert!(secrets_jsonl.contains("https://hooks.example.test/hook/github/"));
    assert_eq!(fixture.github.count_requests("").await, 0);
}

#[tokio::test]
async fn hook_omits_events_that_enterprise_server_lacks() {
    let fixture = GithubFixture::start().await;
    let mut unknown_events =
        vec!["repository_advisory", "repository_import", "sub_issues", "issue_dependencies"];
    let set_version = async |version: &str, unknown_events: &[&str]| {
        let state = json!({ "enterpriseVersion": version, "unknownEvents": unknown_events });
        fixture.github.set_state(state).await;
    };
    let has_event = async |name: &str| {
        fixture.github.list_hooks().await[0]["events"].as_array().unwrap().contains(&json!(name))
    };
    set_version("3.18.4", &unknown_events).await;
    fixture
        .run_cli_expecting_success(
            "source add shop github --token --repo acme/shop --sink out \
             --events recommended,issues,repository",
        )
        .await;
    assert!(has_event("milestone").await && !has_event("issue_dependencies").await);
    let output = fixture.run_cli_expecting_success("github sync --token").await;
    assert!(output.contains("1 unchanged"), "{output}");

    unknown_events.pop();
    set_version("3.19.0", &unknown_events).await;
    fixture.run_cli_expecting_success("github sync --token").await;
    assert!(has_event("issue_dependencies").await);
}
