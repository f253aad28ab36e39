use rustix::process::Signal;
use serde_json::json;

use super::fixture::GithubFixture;
use crate::harness::uses_postgres;

#[tokio::test]
async fn events_sent_while_the_relay_was_stopped_are_recovered_once() {
    let mut fixture = GithubFixture::start_with_hook().await;
    fixture.github.set_state(json!({ "pageSize": 10 })).await;
    assert_eq!(fixture.github.emit_push(0).await, json!([200]));
    fixture.stop_server(Signal::TERM).await;
    for number in 1..30 {
        assert_eq!(fixture.github.emit_push(number).await, json!([0]));
    }
    fixture.restart_server().await;
    // A second node sees the same missed events, but only the leader may recover them.
    let _second_node =
        if uses_postgres() { Some(fixture.server.installation.start_server().await) } else { None };
    assert_eq!(fixture.wait_for_pushes(30).await, Vec::from_iter(0..30));
    assert!(fixture.run_cli_expecting_success("github recover").await.contains("1 unchanged"));
    assert_eq!(fixture.github.count_requests("/attempts").await, 29);
}

#[tokio::test]
async fn recovery_uses_relay_records_over_github_status() {
    let fixture = GithubFixture::start().await;
    fixture
        .run_cli_expecting_success("source add shop github --token --repo acme/shop --sink out")
        .await;
    fixture.github.emit_push(0).await;
    // GitHub recorded a timeout for this event, although the relay accepted it.
    let mut hook = fixture.github.get_state_list("hooks").await.remove(0);
    hook["deliveries"][0]["status"] = json!("timed out");
    fixture.github.send_control_command("editHook", hook).await;
    fixture.github.set_state(json!({ "relay": null })).await;
    fixture.github.emit_push(1).await;
    fixture.github.emit_push(2).await;
    // GitHub recorded a success for this event, but the response came from a proxy.
    let mut hook = fixture.github.get_state_list("hooks").await.remove(0);
    hook["deliveries"][0]["status"] = json!("OK");
    hook["deliveries"][0]["delivered_at"] = json!("2100-01-01T00:00:00Z");
    fixture.github.send_control_command("editHook", hook).await;

    fixture.run_cli_expecting_error("github recover --token", &["public_url"]).await;
    assert_eq!(fixture.github.count_requests("/attempts").await, 0);
    fixture.github.set_state(json!({ "relay": fixture.server.address })).await;
    assert!(
        fixture
            .run_cli_expecting_success("github recover --token")
            .await
            .contains("2 event(s) recovered")
    );
    assert_eq!(fixture.wait_for_pushes(3).await, [0, 1, 2]);
    assert_eq!(fixture.github.count_requests("/attempts").await, 2);
}

#[tokio::test]
async fn recovery_skips_discarded_events_and_sends_no_duplicates_without_dedupe() {
    let fixture = GithubFixture::start_with_hook().await;
    let patch_source = async |settings| {
        let (token, body) = (crate::harness::ADMIN_TOKEN, json!({ "settings": settings }));
        fixture
            .send_request(token, reqwest::Method::PATCH, "/sources/shop", body)
            .await
            .expect_status(200);
    };
    patch_source(json!({ "enabled": false })).await;
    assert_eq!(fixture.github.emit_push(9).await, json!([204]));
    patch_source(json!({ "enabled": true })).await;
    fixture.run_cli_expecting_success("github recover").await;
    patch_source(json!({ "dedupe": false })).await;
    fixture.github.emit_push(0).await;
    fixture.github.set_state(json!({ "relay": null })).await;
    fixture.github.emit_push(1).await;
    fixture.github.set_state(json!({ "relay": fixture.server.address })).await;
    fixture.run_cli_expecting_success("github recover").await;
    fixture.run_cli_expecting_success("github recover").await;
    assert_eq!(fixture.wait_for_pushes(2).await, [0, 1]);
}

#[tokio::test]
async fn an_expired_token_raises_a_signal() {
    let mut fixture = GithubFixture::start_with_hook().await;
    fixture.stop_server(Signal::TERM).await;
    fixture.github.set_state(json!({ "token": "another" })).await;
    fixture.restart_server().await;
    let expected_fields = json!({ "signal": "github-recovery-failed", "source": "shop" });
    let entry = fixture.server.wait_for_log_entry(expected_fields).await;
    assert!(entry["detail"].as_str().unwrap().contains("hookrelay github login"), "{entry}");
}

#[tokio::test]
async fn rejected_redelivery_is_reported_and_later_events_are_recovered() {
    let fixture = GithubFixture::start().await;
    fixture
        .run_cli_expecting_success("source add shop github --token --repo acme/shop --sink out")
        .await;
    fixture.github.set_state(json!({ "relay": null })).await;
    for number in 0..3 {
        fixture.github.emit_push(number).await;
    }
    let hook = fixture.github.get_state_list("hooks").await.remove(0);
    let mut deliveries = hook["deliveries"].as_array().unwrap().iter();
    let oldest_push = deliveries.find(|delivery| delivery["payload"]["number"] == 0).unwrap();
    let fault = json!({ "method": "POST", "pathSuffix": "/attempts", "status": 422 });
    fixture.github.set_state(json!({ "relay": fixture.server.address, "faults": [fault] })).await;

    let expected_substrings =
        ["422", "redelivery of 1 event", oldest_push["guid"].as_str().unwrap()];
    fixture.run_cli_expecting_error("github recover --token", &expected_substrings).await;
    assert_eq!(fixture.wait_for_pushes(2).await, [1, 2]);
    fixture.run_cli_expecting_success("github recover --token").await;
    assert_eq!(fixture.wait_for_pushes(3).await, [0, 1, 2]);
}
