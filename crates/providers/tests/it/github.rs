use hookrelay_model::{Payload, Severity};
use hookrelay_providers::{GithubProfiles, ReceiveError};
use serde_json::{Value, json};

use crate::support::*;

fn build_github_request(event: &str, mut body: Value) -> Payload {
    body["repository"] = json!({ "full_name": "o/r", "html_url": "https://github.com/o/r" });
    body["sender"] = json!({ "login": "ann" });
    build_payload(&[("x-github-event", event), ("x-github-delivery", "1")], body)
}

/// Events whose name cannot be inferred from the payload alone.
const AMBIGUOUS_EVENTS: &[&str] =
    &["github_app_authorization", "public", "repository_import", "team_add"];

#[test]
fn every_published_example_is_recognised_and_fully_described() {
    let index = get_tool_path("node_modules/@octokit/webhooks-examples/api.github.com/index.json");
    let index: Vec<Value> = serde_json::from_slice(&std::fs::read(index).unwrap()).unwrap();
    let mut example_count = 0;
    for event in &index {
        let name = event["name"].as_str().unwrap();
        for example in event["examples"].as_array().unwrap() {
            let result =
                describe_event("github", &build_payload(&[("x-github-event", name)], example));
            let hookrelay_model::Description { event_type, title, body, url, .. } =
                &result.description;
            assert!(!result.parse_failed && event_type.starts_with(name), "{result:?}");
            assert!(!title.ends_with(event_type), "not specific: {result:?}");
            assert!(url.is_some() && !body.is_empty(), "{result:?}");
            for line in body.lines().chain([&**title]) {
                let has_missing_value =
                    ["null", "undefined", " ()", ": :"].iter().any(|marker| line.contains(marker));
                assert!(
                    !has_missing_value && !line.trim_end().ends_with(":**"),
                    "{line:?} in {result:?}"
                );
            }
            assert!(!title.ends_with([':', '#']) && !title.starts_with(':'), "{title}");
            let payload_with_headers =
                get_provider("github").add_default_headers(build_payload(&[], example), NOW);
            if !AMBIGUOUS_EVENTS.contains(&name) {
                assert_eq!(payload_with_headers.headers.get("x-github-event"), Some(name));
            }
            example_count += 1;
        }
    }
    assert!(example_count > 300);
}

#[test]
fn events_have_expected_type_title_and_severity() {
    use Severity::*;
    let build_run = |name, conclusion| json!({ "action": "completed", "workflow_run": { "name": name, "conclusion": conclusion } });
    let pull_request = json!({ "number": 7, "title": "Fix", "merged": true });
    let secret =
        json!({ "secret_type_display_name": "AWS key", "secret": "hunter2", "state": "open" });
    let rule = json!({ "rule": { "description": "Injection", "severity": "note", "security_severity_level": "high" } });
    #[rustfmt::skip]
    let cases = [
        ("pull_request.opened", json!({ "action": "opened", "pull_request": pull_request }), "o/r #7: Fix", Info),
        ("pull_request.closed", json!({ "action": "closed", "pull_request": pull_request }), "o/r #7: Fix (merged)", Info),
        ("push.deleted", json!({ "ref": "refs/tags/v1", "deleted": true, "forced": true }), "o/r: ann deleted tag v1", Warning),
        ("push.created", json!({ "ref": "refs/heads/a/b", "created": true }), "o/r: ann created branch a/b", Info),
        ("push.forced", json!({ "ref": "refs/heads/a", "forced": true, "commits": [{}, {}] }), "o/r: ann force-pushed 2 commits to a", Warning),
        ("workflow_run.completed", build_run("CI", "timed_out"), "o/r: CI timed_out", Error),
        ("workflow_run.completed", build_run("Publish after code-scanning", "cancelled"), "[security] o/r: Publish after code-scanning cancelled", Warning),
        ("workflow_run.completed", build_run("Prereleases", "success"), "o/r: Prereleases success", Info),
        ("deployment_status.odd", json!({ "deployment_status": { "state": "odd", "environment": "live" } }), "o/r: live deployment odd", Warning),
        ("page_build.errored", json!({ "build": { "status": "errored" } }), "o/r: Pages build errored", Error),
        ("check_run.completed", json!({ "action": "completed", "check_run": { "name": "lint", "conclusion": "failure" } }), "o/r: check lint: failure", Error),
        ("code_scanning_alert.created", json!({ "action": "created", "alert": rule }), "[security] o/r: Injection (created)", Error),
        ("code_scanning_alert.fixed", json!({ "action": "fixed", "alert": rule }), "[security] o/r: Injection (fixed)", Info),
        ("secret_scanning_alert.created", json!({ "action": "created", "alert": secret }), "[security] o/r: AWS key created", Critical),
        ("secret_scanning_alert_location.created", json!({ "action": "created", "alert": secret }), "[security] o/r: new location of AWS key", Critical),
        ("security_and_analysis.event", json!({}), "[security] o/r: security settings changed by ann", Warning),
        ("brand_new.made", json!({ "action": "made", "alert": secret }), "o/r: brand_new.made", Info),
    ];
    for (event_type, body, title, severity) in cases {
        let description = get_description(
            "github",
            &build_github_request(event_type.split('.').next().unwrap(), body),
        );
        assert_eq!(
            (&*description.event_type, &*description.title, description.severity),
            (event_type, title, severity)
        );
        assert!(description.url.is_some() && !description.body.contains("hunter2"));
    }
}

#[test]
fn push_description_lists_first_ten_commits_escaped() {
    let commit = json!({ "id": "0123456789", "url": "https://github.com/a(b)", "message": "[x](y) <b>\n\nmore" });
    let body = get_description(
        "github",
        &build_github_request("push", json!({ "ref": "a", "commits": vec![commit; 12] })),
    )
    .body;
    let line = "- [`0123456`](https://github.com/a%28b%29) \\[x\\](y) \\<b>\n";
    assert_eq!(body, line.repeat(10) + "- and 2 more");
}

#[test]
fn deployment_links_to_environment_url_only_on_success() {
    let get_link = |state| {
        let status = json!({ "state": state, "environment": "live", "environment_url": "https://site.example/", "log_url": "", "target_url": "https://log.example/" });
        get_description(
            "github",
            &build_github_request("deployment_status", json!({ "deployment_status": status })),
        )
        .url
        .unwrap()
    };
    assert_eq!(
        [get_link("success"), get_link("failure")],
        ["https://site.example/", "https://log.example/"]
    );
}

#[test]
fn ping_and_in_progress_events_are_record_only() {
    for (event, body, expected) in [
        ("ping", json!({}), true),
        ("deployment", json!({}), true),
        ("workflow_run", json!({ "action": "requested" }), true),
        ("workflow_job", json!({ "action": "waiting" }), true),
        (
            "workflow_job",
            json!({ "action": "completed", "workflow_job": { "status": "in_progress" } }),
            false,
        ),
        ("deployment_status", json!({ "deployment_status": { "state": "queued" } }), true),
        ("deployment_status", json!({ "deployment_status": { "state": "success" } }), false),
        ("page_build", json!({ "build": { "status": "building" } }), true),
        ("check_suite", json!({ "action": "requested" }), false),
    ] {
        assert_eq!(
            describe_event("github", &build_github_request(event, body)).record_only,
            expected,
            "{event}"
        );
    }
    assert!(
        !describe_event("gitea", &build_payload(&[("x-gitea-event", "ping")], "{}")).record_only
    );
}

#[test]
fn form_payload_is_described_like_json() {
    let sample = get_provider("github").build_sample(NOW);
    let encoded_body: String = form_urlencoded::byte_serialize(&sample.body).collect();
    let form = sign_payload(
        &build_verifier_with_secret("github"),
        build_payload(&[("content-type", CONTENT_TYPE_FORM)], format!("payload={encoded_body}")),
    );
    let stored_payload =
        expect_events(post_request(&build_verifier_with_secret("github"), &form)).remove(0).payload;
    assert_eq!(stored_payload.body, form.body);
    assert_eq!(get_description("github", &stored_payload), get_description("github", &sample));
}

#[test]
fn payload_without_required_headers_is_rejected() {
    for (header, missing_header) in [
        (("x-github-delivery", "1"), "x-github-event"),
        (("x-github-event", "push"), "x-github-delivery"),
    ] {
        let result = post_request(
            &build_unauthenticated_verifier("github"),
            &build_payload(&[header], "{}"),
        );
        std::assert_matches!(result, Err(ReceiveError::Invalid(message)) if message.contains(missing_header));
    }
}

#[test]
fn only_activity_profile_derives_type_filter() {
    let get_type_filter = |events| {
        build_verifier("github", json!({ "events": events }))
            .default_event_types()
            .map(|types| types.join(" "))
    };
    assert_eq!(
        get_type_filter(json!(["activity", "stars"])).unwrap(),
        "push.created push.updated push.deleted workflow_run.* pull_request.opened pull_request.closed star.*"
    );
    assert_eq!(
        get_type_filter(json!("Push, activity")).unwrap(),
        "push.* workflow_run.* pull_request.opened pull_request.closed"
    );
    for events in
        [json!("activity,push,pull-requests"), json!(["alerts"]), json!("all"), json!("manual")]
    {
        assert_eq!(get_type_filter(events), None);
    }
}

#[test]
fn profiles_form_an_ordered_union() {
    let parse_events = |text: &str| text.parse::<GithubProfiles>().unwrap().events();
    assert_eq!(
        parse_events("workflows,activity"),
        ["workflow_job", "workflow_run", "push", "pull_request"]
    );
    assert_eq!(parse_events("security,alerts").len(), 6);
    assert_eq!(parse_events("recommended").len(), 19);
    assert_eq!([parse_events("all"), parse_events("manual")], [vec!["*"], vec![]]);
    for (events, expected_substring) in [
        (json!([]), "empty"),
        (json!("push,"), "empty"),
        (json!(["push", "push"]), "`push`"),
        (json!("all,push"), "`all`"),
        (json!("alert"), "`alerts`"),
        (json!(5), "list of"),
    ] {
        let error = try_build_verifier("github", json!({ "events": events })).unwrap_err();
        assert!(error.path == ["events"] && error.message.contains(expected_substring), "{error}");
    }
}
