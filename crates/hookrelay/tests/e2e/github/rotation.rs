use std::cell::Cell;

use futures_util::future::join_all;
use serde_json::json;

use super::fixture::GithubFixture;
use crate::harness::wait_until;

async fn is_rotating(fixture: &GithubFixture) -> bool {
    fixture.list_sources().await[0]["rotations"] != json!([])
}

#[tokio::test]
async fn secret_and_slug_rotate_under_load_without_rejecting_events() {
    let fixture = GithubFixture::start_with_hook().await;
    // Events that were signed with the old secret arrive after the ping.
    fixture.github.set_state(json!({ "deliveryDelayMs": 300 })).await;
    let old_config = fixture.github.list_hooks().await.remove(0)["config"].take();
    let (sent_count, is_finished) = (Cell::new(0), Cell::new(false));
    let send_pushes = async || {
        while !is_finished.get() {
            assert_eq!(
                fixture.github.emit_push(sent_count.replace(sent_count.get() + 1)).await,
                json!([200])
            );
        }
    };
    let rotation = async {
        fixture
            .run_cli_expecting_success("github rotate shop --what secret,slug --overlap 3s")
            .await;
        wait_until("the old credentials to be removed", async || {
            (!is_rotating(&fixture).await).then_some(())
        })
        .await;
        is_finished.set(true);
    };
    tokio::join!(join_all((0..8).map(|_| send_pushes())), rotation);
    assert_eq!(
        fixture.wait_for_pushes(sent_count.get()).await,
        Vec::from_iter(0..sent_count.get())
    );

    let hook = fixture.github.list_hooks().await.remove(0);
    for (key, expected_status) in [("secret", 401), ("url", 404)] {
        let mut config = hook["config"].clone();
        config[key] = old_config[key].clone();
        fixture
            .github
            .send_control_command("editHook", json!({ "id": hook["id"], "config": config }))
            .await;
        assert_eq!(fixture.github.emit_push(0).await, json!([expected_status]), "the old {key}");
    }
}

#[tokio::test]
async fn old_url_stays_valid_until_new_url_passes_a_ping() {
    let fixture = GithubFixture::start_with_hook().await;
    let rotate_command = "github rotate shop --what slug --overlap 1ms";
    fixture.github.set_state(json!({ "relay": null })).await;
    fixture.run_cli_expecting_error(rotate_command, &["public_url", "valid"]).await;
    let hooks_after_first_run = fixture.github.list_hooks().await;
    assert!(is_rotating(&fixture).await);
    fixture.github.set_state(json!({ "relay": fixture.server.address })).await;
    fixture.run_cli_expecting_success(rotate_command).await;
    assert_eq!(
        fixture.github.list_hooks().await,
        hooks_after_first_run,
        "the second run must not generate a third slug"
    );
    wait_until("the old slug to be removed", async || (!is_rotating(&fixture).await).then_some(()))
        .await;
}

#[tokio::test]
async fn cannot_finish_rotation_while_github_uses_old_secret() {
    let fixture = GithubFixture::start_with_hook().await;
    fixture.server.post("/sources/shop/rotate", json!({})).await.expect_status(200);
    let finish_rotation =
        async || fixture.server.post("/sources/shop/finish-rotation", json!({})).await;
    assert!(finish_rotation().await.expect_error(409, "conflict").contains("github sync shop"));
    assert!(fixture.run_cli_expecting_success("github sync").await.contains("send the secret"));
    finish_rotation().await.expect_status(200);
    assert_eq!(fixture.github.emit_push(1).await, json!([200]));
}
