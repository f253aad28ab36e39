use serde_json::json;

use super::*;

#[tokio::test]
async fn github_event_reaches_discord_from_empty_installation() {
    let (server, receiver) =
        (Installation::new().await.start_server().await, MockReceiver::start().await);
    let (installation, url) = (&server.installation, receiver.url("/api/webhooks/1/private-part"));

    let sink_output = run_cli_capturing_output(
        installation,
        "sink add chat --type discord --secret-stdin -y",
        &url,
    )
    .await;
    assert!(!format!("{sink_output:?}").contains("private-part"), "{sink_output:?}");
    assert!(sink_output.stdout.contains("hookrelay source add --sink chat"), "{sink_output:?}");
    let source_output = run_cli_capturing_output(
        installation,
        "source add repo --provider github --sink chat -y",
        "",
    )
    .await;
    assert!(source_output.stdout.contains(&server.url("/hooks/repo")), "{source_output:?}");
    assert!(source_output.stdout.contains("Payload URL"), "{source_output:?}");
    run_cli_expecting_success(installation, "send repo").await;
    let message = receiver.wait_for_requests(1).await[0].json();
    assert!(message["embeds"][0]["footer"]["text"].as_str().unwrap().starts_with("github / repo"));

    // The generated secret is saved to the secrets file, is not printed, and verifies GitHub
    // signatures.
    let secret = read_latest_credential(installation, "secret");
    assert!(!format!("{source_output:?}").contains(&secret));
    let signature = format!("sha256={}", compute_hmac_sha256_hex(&secret, "{}"));
    let headers = [
        ("x-github-event", "ping"),
        ("x-github-delivery", "1"),
        ("x-hub-signature-256", &signature),
    ];
    server.post_webhook("/hooks/repo", &headers, "{}").await.expect_status(200);
}

#[tokio::test]
async fn missing_input_without_terminal_reports_required_flag() {
    let (server, _receiver) = start_shop_server().await;
    for (command_line, expected_substring) in [
        ("sink add", "--type"),
        ("sink add --type log", "NAME"),
        ("sink add new --type slack", "--secret-stdin"),
        ("sink add new --type gotify", "--set server="),
        ("sink add new --type log", "-y"),
        ("sink add erp --type log -y", "sink `erp`"),
        ("source add new", "--provider"),
        ("source add new --provider github", "--sink"),
        ("source add new --provider stripe --sink erp", "--private-url"),
        ("source add new --provider github --sink nowhere -y", "`nowhere`"),
    ] {
        run_cli_expecting_error(&server.installation, command_line, expected_substring).await;
    }
    assert_eq!(server.get("/sinks/new").await.status, 404);
    assert_eq!(server.get("/sources/new").await.status, 404);
    run_cli_expecting_error(&Installation::new_sqlite(), "sink add", "--print").await;
}

#[tokio::test]
async fn secrets_in_arguments_are_rejected() {
    let installation = Installation::new_sqlite();
    for (command_line, alternative_flag) in [
        ("sink add a --print --type slack --url http://127.0.0.1:9/hush", "--secret-stdin"),
        ("sink add a --print --type slack --set url=http://127.0.0.1:9/hush", "--ask url"),
        ("sink add a --print --type webhook --url http://me:hush@127.0.0.1:9/", "--secret-stdin"),
        ("sink add a --print --type webhook --set auth.bearer=hush", "--ask auth.bearer"),
        ("source add a --print --provider github --set secret=hush", "--ask secret"),
    ] {
        let stderr = run_cli_expecting_error(&installation, command_line, alternative_flag).await;
        assert!(stderr.contains("arguments") && !stderr.contains("hush"), "{stderr}");
    }
    let output =
        run_cli(&installation, "sink add a --print --type slack --secret-stdin", "one\ntwo\n")
            .await;
    output.expect_failure(FAILURE_EXIT_CODE, "--set-file");
}

#[tokio::test]
async fn source_is_not_created_if_secrets_file_is_unwritable() {
    let server = TestServer::start("").await;
    let command_line =
        "source add a --provider github --no-sinks -y --secrets-file no/such/directory";
    run_cli_expecting_error(&server.installation, command_line, "--secrets-file no/such/directory")
        .await;
    assert_eq!(server.get("/sources/a").await.status, 404);
}

#[tokio::test]
async fn secret_from_stdin_is_stripped_of_bom_and_whitespace() {
    let server = TestServer::start("").await;
    let command_line = "source add shop --provider Generic --no-sinks --secret-stdin -y";
    run_cli_capturing_output(&server.installation, command_line, "\u{feff}user-secret \r\n\r\n")
        .await;
    post_signed_event(&server, "/hooks/shop", "user-secret", "{}").await.expect_status(200);
    assert!(!server.installation.path(SECRETS_FILE_NAME).exists());
}

#[tokio::test]
async fn print_flag_outputs_working_config() {
    let (installation, receiver) = (Installation::new().await, MockReceiver::start().await);
    let command_line = format!("sink add erp --type webhook --url {} --print", receiver.url("/"));
    installation.write_file(
        "hookrelay.toml",
        run_cli_expecting_success(&installation, &command_line).await,
    );
    let config_file =
        std::fs::File::options().append(true).open(installation.path("hookrelay.toml")).unwrap();
    let command_line = "source add a:b --provider generic --sink erp --private-url --print";
    let mut command = installation.build_command(&command_line.split(' ').collect::<Vec<_>>());
    let child = command.stdout(config_file).stderr(Stdio::piped()).spawn().unwrap();
    let stderr = String::from_utf8(child.wait_with_output().await.unwrap().stderr).unwrap();
    assert_eq!(get_file_mode(&installation, "hookrelay.toml"), 0o600, "{stderr}");

    let get_word_after =
        |label: &str| stderr.split_once(label).unwrap().1.split_whitespace().next().unwrap();
    let (path, server) = (
        format!("/hook/generic/{}", get_word_after("/hook/generic/")),
        installation.start_server().await,
    );
    post_signed_event(&server, &path, get_word_after("Secret"), r#"{"n":1}"#)
        .await
        .expect_status(200);
    assert_eq!(receiver.wait_for_requests(1).await[0].json(), json!({ "n": 1 }));
    run_cli_expecting_error(&installation, command_line, "source `a:b`").await;
}

#[tokio::test]
async fn printed_webhook_url_never_uses_admin_listener() {
    let command_line = "source add a --provider github --no-sinks -y";
    let admin_listener_server = TestServer::start("admin_listen = '127.0.0.1:0'").await;
    let stdout = run_cli_expecting_success(&admin_listener_server.installation, command_line).await;
    assert!(stdout.contains("Path    /hooks/a") && !stdout.contains("http://"), "{stdout}");
    let stdout = run_cli_expecting_success(
        &admin_listener_server.installation,
        "github handoff b --secrets-file -",
    )
    .await;
    assert!(stdout.contains("/hook/github/") && !stdout.contains("http://"), "{stdout}");
    let public_url_server = TestServer::start("public_url = 'https://hooks.example.com/in'").await;
    assert!(
        run_cli_expecting_success(&public_url_server.installation, command_line)
            .await
            .contains("https://hooks.example.com/in/hooks/a")
    );
}

#[tokio::test]
async fn completions_are_generated_for_every_shell() {
    for shell in ["bash", "zsh", "fish"] {
        let script =
            run_cli_expecting_success(&Installation::new_sqlite(), &format!("completions {shell}"))
                .await;
        assert!(script.contains("secret-stdin") && script.contains("deliveries"), "{shell}");
    }
}
