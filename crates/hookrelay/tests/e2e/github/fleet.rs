use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::fixture::GithubFixture;
use crate::harness::wait_until;

async fn start_with_fleet(repositories: Value, fleet_file: &str) -> GithubFixture {
    let fixture = GithubFixture::start().await;
    fixture.github.set_state(json!({ "repositories": repositories })).await;
    fixture.server.installation.write_file("fleet.toml", fleet_file);
    fixture
}

async fn list_hook_targets(fixture: &GithubFixture) -> Vec<String> {
    let hooks = fixture.github.list_hooks().await;
    let mut targets: Vec<_> =
        hooks.iter().map(|hook| hook["target"].as_str().unwrap().into()).collect();
    targets.sort();
    targets
}

#[tokio::test]
async fn fleet_of_200_resumes_after_sigkill_and_is_idempotent() {
    let names: Vec<_> = (0..200).map(|number| format!("acme/r{number:03}")).collect();
    let repositories = names.iter().zip(1..).map(|(name, id)| json!({ "id": id, "name": name }));
    let fleet_file = "owner = 'acme'\n[profiles.activity]\nsinks = ['out']";
    let mut fixture = start_with_fleet(repositories.collect(), fleet_file).await;
    assert!(
        fixture
            .run_cli_expecting_success("github fleet plan --token")
            .await
            .ends_with("200 drifted\n")
    );
    assert_eq!((fixture.github.count_writes().await, fixture.list_sources().await.len()), (0, 0));

    // The mock creates the 100th hook but never responds to that request.
    fixture.github.set_state(json!({ "stallAtHookCount": 100, "throttleEvery": 70 })).await;
    let mut apply_process = fixture
        .server
        .installation
        .build_command(&["github", "fleet", "apply", "--token"])
        .spawn()
        .unwrap();
    wait_until("100 hooks to be created", async || {
        (fixture.github.count_requests("/hooks 201").await == 100).then_some(())
    })
    .await;
    apply_process.kill().await.unwrap();
    fixture.stop_server(Signal::KILL).await;
    fixture.github.set_state(json!({ "stallAtHookCount": null })).await;
    fixture.restart_server().await;
    fixture.run_cli_expecting_success("github fleet apply --token").await;
    fixture.github.set_state(json!({ "throttleEvery": 0 })).await;
    assert_eq!(
        fixture.run_cli_expecting_success("github fleet verify --token").await,
        "200 unchanged\n"
    );

    let hooks = fixture.github.list_hooks().await;
    assert_eq!(
        (list_hook_targets(&fixture).await, fixture.list_sources().await.len()),
        (names, 200)
    );
    assert!(
        hooks.iter().all(|hook| hook["events"] == json!(["push", "workflow_run", "pull_request"]))
    );
    for key in ["url", "secret"] {
        assert_eq!(
            hooks.iter().map(|hook| hook["config"][key].as_str()).collect::<BTreeSet<_>>().len(),
            200
        );
    }

    let get_last_receipt =
        async || fixture.server.get("/receipts?limit=1").await.expect_status(200);
    let state_before = (fixture.github.count_writes().await, get_last_receipt().await);
    assert_eq!(
        fixture.run_cli_expecting_success("github fleet apply --token").await,
        "200 unchanged\n"
    );
    assert_eq!((fixture.github.count_writes().await, get_last_receipt().await), state_before);
}

#[tokio::test]
async fn failure_of_one_repository_does_not_abort_fleet() {
    let repositories = json!([
        { "id": 1, "name": "acme/full" }, { "id": 2, "name": "acme/Shop" },
        { "id": 3, "name": "acme/old", "archived": true }, { "id": 4, "name": "acme/vault", "private": true },
        { "id": 5, "name": "acme/foreign", "admin": false }, { "id": 6, "name": "acme/sandbox" },
    ]);
    let profiles = "[profiles.push]\r\nsinks = ['out']\r\n[profiles.Alerts]\r\n";
    let fleet_file = format!("\u{feff}owner = 'Acme'\r\nexclude = ['Sandbox']\r\n{profiles}");
    let fixture = start_with_fleet(repositories, &fleet_file).await;
    fixture.run_cli_expecting_success("github login").await;
    for number in 0..20 {
        fixture
            .github
            .add_unmanaged_hook("acme/full", &format!("https://ci.example.test/{number}"))
            .await;
    }
    let unmanaged_hooks = fixture.github.list_hooks().await;
    let expected_substrings = [
        "20 hooks",
        "archived",
        "private = true",
        "not an admin",
        "3 changed, 1 failed, 6 skipped",
    ];
    fixture.run_cli_expecting_error("github fleet apply", &expected_substrings).await;
    assert_eq!(fixture.list_sources().await.len(), 3);
    assert_eq!(fixture.github.emit_push(1).await, json!([200]));

    fixture.server.installation.write_file(
        "fleet.toml",
        "owner = 'acme'\nprivate = true\nexclude = ['full', 'sandbox']\n[profiles.push]",
    );
    let output = fixture.run_cli_expecting_success("github fleet apply").await;
    assert!(
        output.contains("update the source") && output.contains("2 changed, 2 skipped, 2 surplus"),
        "{output}"
    );
    fixture.run_cli_expecting_error("github fleet retire --surplus", &["--yes"]).await;
    fixture.run_cli_expecting_success("github fleet retire --surplus --yes").await;
    assert_eq!(list_hook_targets(&fixture).await[20..], ["acme/shop", "acme/vault"]);

    let hooks_before = fixture.github.list_hooks().await;
    fixture.run_cli_expecting_success("github fleet rotate --what slug").await;
    let hooks_after = fixture.github.list_hooks().await;
    assert!(
        hooks_before
            .iter()
            .zip(&hooks_after)
            .skip(20)
            .all(|(old_hook, new_hook)| old_hook["config"]["url"] != new_hook["config"]["url"])
    );
    fixture.run_cli_expecting_success("github fleet retire --yes").await;
    assert_eq!(fixture.github.list_hooks().await, unmanaged_hooks);
    assert!(fixture.list_sources().await.iter().all(|source| source["retired"] == true));

    fixture.run_cli_expecting_success("github fleet apply").await;
    assert_eq!(fixture.github.emit_push(2).await, json!([200]));
}

#[tokio::test]
async fn discovers_repositories_from_checkouts_and_keeps_hook_after_rename() {
    let repositories =
        json!([{ "id": 1, "name": "octocat/shop" }, { "id": 2, "name": "octocat/blog" }]);
    let mut fixture =
        start_with_fleet(repositories, "name = 'personal'\ncheckouts = ['src']\n[profiles.push]")
            .await;
    fixture.server.installation.env.insert("PATH".into(), std::env::var("PATH").unwrap());
    for (directory, remote_url) in [
        ("a/shop", "git@127.0.0.1:octocat/shop.git"),
        ("blog", "git@lab.example.test:octocat/blog"),
    ] {
        let directory = fixture.server.installation.path("src").join(directory);
        std::fs::create_dir_all(&directory).unwrap();
        for arguments in [&["init", "-q"][..], &["remote", "add", "origin", remote_url]] {
            assert!(
                std::process::Command::new("git")
                    .current_dir(&directory)
                    .args(arguments)
                    .status()
                    .unwrap()
                    .success()
            );
        }
    }
    assert!(
        fixture.run_cli_expecting_success("github fleet apply --token").await.contains("src/blog")
    );
    assert_eq!(list_hook_targets(&fixture).await, ["octocat/shop"]);

    let hook_id = &fixture.github.list_hooks().await[0]["id"];
    fixture
        .github
        .send_control_command("editHook", json!({ "id": hook_id, "target": "octocat/store" }))
        .await;
    fixture
        .github
        .set_state(json!({ "repositories": [{ "id": 1, "name": "octocat/store" }] }))
        .await;
    fixture
        .server
        .installation
        .write_file("fleet.toml", "name = 'personal'\nowner = 'octocat'\n[profiles.push]");
    fixture.run_cli_expecting_success("github fleet apply --token").await;
    fixture.run_cli_expecting_success("github verify --token").await;
    assert_eq!(
        (list_hook_targets(&fixture).await, fixture.list_sources().await.len()),
        (vec!["octocat/store".to_owned()], 1)
    );

    // A new repository that reuses the old name gets its own source and hook.
    let repositories =
        json!([{ "id": 1, "name": "octocat/store" }, { "id": 3, "name": "octocat/shop" }]);
    fixture.github.set_state(json!({ "repositories": repositories })).await;
    fixture.run_cli_expecting_success("github fleet apply --token").await;
    assert_eq!(
        fixture.run_cli_expecting_success("github fleet verify --token").await,
        "2 unchanged\n"
    );
    assert_eq!(
        (list_hook_targets(&fixture).await.len(), fixture.list_sources().await.len()),
        (2, 2)
    );

    fixture.server.installation.write_file("fleet.toml", "onwer = 'octocat'");
    fixture.run_cli_expecting_error("github fleet plan --token", &["`onwer`", "`owner`"]).await;
}
