use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::engine::support::{
    expect_string, post_webhook_event, start_server_and_receiver, wait_for_delivery,
};

#[tokio::test]
async fn events_are_listed_and_shown_as_text() {
    let (server, _receiver) = start_server_and_receiver("").await;
    let installation = &server.installation;
    let body = r#"{"type":"order.paid",  "title":"Paid \u001b[31mred"}"#;
    let (event_id, _) =
        (post_webhook_event(&server, body).await, post_webhook_event(&server, "{}").await);
    wait_for_delivery(&server, &event_id, "out", "delivered").await;

    let (list_output, show_output) = (
        run_cli_expecting_success(installation, "events list").await,
        run_cli_expecting_success(installation, &format!("events show {event_id}")).await,
    );
    assert!(list_output.contains(&event_id) && list_output.contains("order.paid"), "{list_output}");
    assert!(show_output.contains("delivered") && show_output.contains("attempt"), "{show_output}");
    assert!(!(list_output + &show_output).contains('\u{1b}'));
    assert_eq!(
        run_cli_expecting_success(installation, &format!("events show {event_id} --raw")).await,
        body
    );
    for (filter_flags, expected_count) in
        [("-n 1", 1), ("--since 1h", 2), ("--until 1h", 0), ("--source no", 0)]
    {
        let events =
            run_cli_expecting_json(installation, &format!("events list {filter_flags}")).await;
        assert_eq!(events.as_array().unwrap().len(), expected_count, "{filter_flags}");
    }
    run_cli(installation, "events list --since yesterday", "")
        .await
        .expect_failure(USAGE_ERROR_EXIT_CODE, "--since");
}

#[tokio::test]
async fn tail_prints_each_event_once_and_in_order() {
    let (server, _receiver) = start_server_and_receiver("").await;
    let mut event_id = post_webhook_event(&server, "{}").await;
    let mut command = server.installation.build_command(&["events", "tail", "--json"]);
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let mut stdout_lines = BufReader::new(child.stdout.take().unwrap()).lines();
    for _ in 0..3 {
        let line = timeout(TIMEOUT, stdout_lines.next_line()).await.unwrap().unwrap().unwrap();
        assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["id"], event_id);
        event_id = post_webhook_event(&server, "{}").await;
    }
}

#[tokio::test]
async fn deliveries_are_cancelled_and_replayed() {
    let (server, receiver) = start_server_and_receiver("").await;
    let installation = &server.installation;
    run_cli_expecting_success(installation, "sink pause out -y").await;
    for _ in 0..3 {
        post_webhook_event(&server, "{}").await;
    }
    run_cli_expecting_error(installation, "deliveries cancel -y", "--all").await;
    run_cli_expecting_error(installation, "deliveries cancel --all", "cancel 3 deliveries").await;
    for dot_segment in [".", ".."] {
        run_cli_expecting_error(
            installation,
            &format!("deliveries cancel {dot_segment} -y"),
            "no such delivery",
        )
        .await;
    }
    run_cli_expecting_success(installation, "deliveries cancel --sink out -y").await;
    run_cli_expecting_success(installation, "sink resume out -y").await;
    assert!(
        run_cli_expecting_success(installation, "deliveries list --status dead")
            .await
            .contains("cancelled")
    );

    let delivery_id = expect_string(
        &run_cli_expecting_json(installation, "deliveries list --status dead").await[0]["id"],
    );
    run_cli_expecting_success(installation, &format!("deliveries replay {delivery_id} -y")).await;
    server.wait_for_stats(json!({ "delivered": 1, "dead": 2 })).await;
    assert!(
        run_cli_expecting_success(installation, &format!("deliveries show {delivery_id}"))
            .await
            .contains("delivered")
    );
    run_cli_expecting_error(
        installation,
        &format!("deliveries replay {delivery_id} -y"),
        "`force`",
    )
    .await;
    run_cli_expecting_success(installation, &format!("deliveries replay {delivery_id} --force -y"))
        .await;
    let output = run_cli_expecting_success(installation, "deliveries replay --all -y").await;
    assert!(output.contains("--include-resolved"), "{output}");
    assert_eq!(
        run_cli_expecting_json(installation, "deliveries replay --all --include-resolved -y").await
            ["count"],
        2
    );
    receiver.wait_for_requests(4).await;
    assert_eq!(
        run_cli_expecting_success(installation, "deliveries replay --all --include-resolved -y")
            .await,
        "No delivery matches.\n"
    );
}

#[tokio::test]
async fn bulk_change_with_yes_flag_applies_under_traffic() {
    let (server, _receiver) = start_server_and_receiver("").await;
    run_cli_expecting_success(&server.installation, "sink pause out -y").await;
    post_webhook_event(&server, "{}").await;
    let event_sender = async {
        loop {
            post_webhook_event(&server, "{}").await;
        }
    };
    tokio::select! {
        () = event_sender => {}
        result = run_cli_expecting_json(&server.installation, "deliveries cancel --sink out -y") => {
            assert_eq!(result["cancelled"], true);
        }
    }
}

#[tokio::test]
async fn error_output_contains_no_terminal_escapes() {
    let installation = Installation::new_sqlite();
    installation.write_file("fleet.toml", r#""\u001b[31m" = 1"#);
    let stderr = run_cli_expecting_error(&installation, "github fleet plan", "[31m").await;
    assert!(!stderr.contains('\u{1b}'), "{stderr:?}");
}
