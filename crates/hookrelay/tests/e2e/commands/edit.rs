use reqwest::Method;
use serde_json::json;

use super::*;

#[tokio::test]
async fn edit_shows_plan_and_changes_only_specified_keys() {
    let (server, receiver) = start_shop_server().await;
    let (installation, secret) =
        (&server.installation, read_latest_credential(&server.installation, "secret"));
    let edit_command = "sink edit erp --set retry.attempts=7 --set timeout=3s";
    assert!(
        run_cli_expecting_success(installation, &format!("{edit_command} --dry-run"))
            .await
            .contains(r#"+ timeout = "3s""#)
    );
    assert_eq!(run_cli_expecting_json(installation, "sink show erp").await["revision"], 1);
    let edit_result = run_cli_expecting_json(installation, &format!("{edit_command} -y")).await;
    assert!(edit_result["receipt"]["plan"].is_string(), "{edit_result}");
    assert_eq!(
        run_cli_expecting_success(installation, &format!("{edit_command} -y")).await,
        "Nothing to change.\n"
    );

    let command_line = "sink edit erp --unset timeout --ask auth.bearer -y";
    assert!(
        !format!("{:?}", run_cli_capturing_output(installation, command_line, "hush\n").await)
            .contains("hush")
    );
    let settings = json!({ "type": "webhook", "retry": { "attempts": 7 } });
    assert_eq!(run_cli_expecting_json(installation, "sink show erp").await["settings"], settings);
    assert!(
        run_cli_expecting_success(installation, "sink show erp")
            .await
            .contains("retry = { attempts = 7 }")
    );
    post_signed_event(&server, "/hooks/shop", &secret, "{}").await.expect_status(200);
    assert_eq!(receiver.wait_for_requests(1).await[0].header("authorization"), "Bearer hush");
    run_cli_expecting_error(installation, "sink edit erp --set timeout=soon -y", "timeout").await;
    run_cli_expecting_error(installation, "sink edit erp -y", "--set").await;
}

#[tokio::test]
async fn paused_sink_keeps_queue_after_rename() {
    let (server, receiver) = start_shop_server().await;
    let installation = &server.installation;
    run_cli_expecting_success(installation, "sink pause erp -y").await;
    post_signed_event(
        &server,
        "/hooks/shop",
        &read_latest_credential(installation, "secret"),
        "{}",
    )
    .await
    .expect_status(200);
    run_cli_expecting_success(installation, "sink rename erp books -y").await;
    assert!(
        run_cli_expecting_success(installation, "sink list")
            .await
            .contains("books  webhook  paused")
    );
    assert!(
        run_cli_expecting_success(installation, "source list").await.contains("/hooks/shop  books")
    );
    assert!(run_cli_expecting_success(installation, "status").await.contains("1 pending"));
    assert!(receiver.requests().is_empty());
    run_cli_expecting_success(installation, "sink resume books -y").await;
    receiver.wait_for_requests(1).await;
}

#[tokio::test]
async fn both_secrets_are_valid_until_rotation_finishes() {
    let (server, _receiver) = start_shop_server().await;
    let (installation, old_secret) =
        (&server.installation, read_latest_credential(&server.installation, "secret"));
    assert!(
        run_cli_expecting_success(installation, "source rotate shop -y")
            .await
            .contains("source rotate shop --finish")
    );
    let new_secret = read_latest_credential(installation, "secret");
    let post_and_get_status =
        async |secret| post_signed_event(&server, "/hooks/shop", secret, "{}").await.status;
    assert_eq!(
        [post_and_get_status(&old_secret).await, post_and_get_status(&new_secret).await],
        [200, 200]
    );
    assert!(run_cli_expecting_success(installation, "source show shop").await.contains("rotating"));
    run_cli_expecting_success(installation, "source rotate shop --finish -y").await;
    assert_eq!(
        [post_and_get_status(&old_secret).await, post_and_get_status(&new_secret).await],
        [401, 200]
    );
    let reveal_result =
        run_cli_expecting_json(installation, "source reveal shop -y --secrets-file -").await;
    assert_eq!(reveal_result["credentials"][0]["secret"], new_secret);
}

#[tokio::test]
async fn private_url_is_saved_and_never_printed() {
    let server = TestServer::start("").await;
    let installation = &server.installation;
    let add_output = run_cli_expecting_success(
        installation,
        "source add up --provider statuspage --no-sinks -y --json",
    )
    .await;
    let (old_path, rotate_output) = (
        read_latest_credential(installation, "path"),
        run_cli_expecting_success(installation, "source rotate up -y").await,
    );
    assert!(
        !add_output.contains("/hook/") && !rotate_output.contains("/hook/"),
        "{add_output}{rotate_output}"
    );
    run_cli_expecting_success(installation, "source rotate up --finish -y").await;
    server.post_webhook(&old_path, &[], "{}").await.expect_status(404);
    server
        .post_webhook(&read_latest_credential(installation, "path"), &[], "{}")
        .await
        .expect_status(200);
}

#[tokio::test]
async fn sources_and_sinks_are_retired_restored_and_finalised() {
    let (server, _receiver) = start_shop_server().await;
    let (installation, secret) =
        (&server.installation, read_latest_credential(&server.installation, "secret"));
    let post_and_get_status =
        async || post_signed_event(&server, "/hooks/shop", &secret, "{}").await.status;
    run_cli_expecting_error(installation, "sink retire erp -y", "source `shop`").await;
    run_cli_expecting_error(installation, "source finalise shop -y", "not retired").await;
    for (subcommand, expected_status) in
        [("retire", 204), ("restore", 204), ("enable", 200), ("disable", 204)]
    {
        run_cli_expecting_success(installation, &format!("source {subcommand} shop -y")).await;
        assert_eq!(post_and_get_status().await, expected_status, "{subcommand}");
    }
    server.wait_for_stats(json!({ "delivered": 1 })).await;
    for command_line in
        ["source retire shop", "source finalise shop", "sink retire erp", "sink finalise erp"]
    {
        run_cli_expecting_success(installation, &format!("{command_line} -y")).await;
    }
    assert_eq!(post_and_get_status().await, 404);
    assert_eq!(run_cli_expecting_json(installation, "sink list").await, json!([]));
}

#[tokio::test]
async fn token_is_created_rotated_and_revoked() {
    let server = TestServer::start("").await;
    let installation = &server.installation;
    let get_status_with_token = async |token: &str| {
        TestResponse::send(server.request(Method::GET, "/events").bearer_auth(token)).await.status
    };
    assert!(
        !run_cli_expecting_success(
            installation,
            "token add ci --grant read,Retry --expires 90d -y"
        )
        .await
        .contains("hkr_")
    );
    let first_token = read_latest_credential(installation, "token");
    assert!(run_cli_expecting_success(installation, "token list").await.contains("read, retry"));
    assert!(run_cli_expecting_json(installation, "token list").await[0]["expiresAt"].is_string());
    let limited_installation = installation.clone().with_env("HOOKRELAY_TOKEN", &first_token);
    run_cli_expecting_error(&limited_installation, "sink add a --type log -y", "HOOKRELAY_TOKEN")
        .await;

    run_cli_expecting_success(installation, "token rotate ci -y").await;
    let second_token = read_latest_credential(installation, "token");
    assert_eq!(
        [get_status_with_token(&first_token).await, get_status_with_token(&second_token).await],
        [401, 200]
    );
    run_cli_expecting_success(installation, "token revoke ci -y").await;
    assert_eq!(get_status_with_token(&second_token).await, 401);
}
