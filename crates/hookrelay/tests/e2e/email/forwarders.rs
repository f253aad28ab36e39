//! Tests of the email forwarders in `integrations/` against a running server.

use super::*;

/// Calls the worker as Cloudflare does.
const WORKER_DRIVER_SCRIPT: &str = r#"
    import { readFileSync } from "node:fs";
    const [file, HOOKRELAY_URL, to, from] = process.argv.slice(1);
    const worker = await import(`data:text/javascript;base64,${readFileSync(file, "base64")}`);
    let outcome = "accepted";
    const setReject = (reason) => { outcome = `bounced ${reason}`; };
    const message = { to, from, raw: new Blob([readFileSync(0)]).stream(), setReject };
    await worker.default.email(message, { HOOKRELAY_URL }).catch((e) => { outcome = `deferred ${e}`; });
    console.log(outcome);
"#;

async fn run_cloudflare_worker(
    url: &str,
    recipient: &str,
    sender: &str,
    raw_message: &str,
) -> String {
    let (mut node, worker_path) =
        (Command::new("node"), format!("{INTEGRATIONS_DIRECTORY}/cloudflare-email/worker.js"));
    let output = run_with_stdin(
        node.args([
            "--input-type=module",
            "-e",
            WORKER_DRIVER_SCRIPT,
            &worker_path,
            url,
            recipient,
            sender,
        ]),
        raw_message,
    )
    .await;
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the command line that the manual gives for `master.cf`.
async fn run_postfix_pipe(url: &str, recipient: &str, sender: &str, raw_message: &str) -> String {
    let command_line =
        MANUAL.lines().find_map(|command_line| command_line.split_once("argv=")).unwrap().1;
    let script_path = format!("{INTEGRATIONS_DIRECTORY}/postfix/hookrelay-pipe");
    let mut arguments = command_line.split_whitespace().map(|argument| match argument {
        "/usr/local/bin/hookrelay-pipe" => &script_path,
        "http://127.0.0.1:8080" => url,
        "${recipient}" => recipient,
        "${sender}" => sender,
        unknown_argument => {
            panic!("unexpected argument {unknown_argument} in the command in docs/email.md")
        }
    });
    let output =
        run_with_stdin(Command::new(arguments.next().unwrap()).args(arguments), raw_message).await;
    let stdout = String::from_utf8(output.stdout).unwrap();
    match (output.status.code(), stdout.get(..2)) {
        (Some(0), None) => "accepted".into(),
        (Some(69), Some("5.")) => format!("bounced {stdout}"),
        (Some(75), Some("4.")) => format!("deferred {stdout}"),
        other => panic!("unexpected exit code and status prefix from hookrelay-pipe: {other:?}"),
    }
}

async fn assert_forwards_bounces_and_defers(
    forward_message: impl AsyncFn(&str, &str, &str, &str) -> String,
) {
    let source_settings = "forward_raw = true\nmax_body = 1000\nallowed_senders = ['@status.example', 'ż+a@b.example']";
    let (server, receiver) = start_server(source_settings).await;
    let (other_server, disabled_token) = (MockReceiver::start().await, "a".repeat(32));
    let sources_config = build_source_config("status", TOKEN, source_settings)
        + &build_source_config("off", &disabled_token, "enabled = false");
    server.reload_config(&(build_config(&receiver, "") + &sources_config)).await;
    let (url, recipient, raw_message) =
        (server.url("/"), build_email_address(&TOKEN.to_uppercase()), build_message("Gęś"));
    let assert_outcome = async |url: &str,
                                recipient: &str,
                                sender: &str,
                                raw_message: &str,
                                expected_outcome: &str| {
        let outcome = forward_message(url, recipient, sender, raw_message).await;
        assert!(outcome.starts_with(expected_outcome), "{url} {recipient} {sender}: {outcome}");
        assert!(!outcome.to_lowercase().contains(TOKEN));
    };
    assert_outcome(&url, &recipient, "ż+a@b.example", &raw_message, "accepted").await;
    assert_eq!(receiver.wait_for_requests(1).await[0].body, raw_message);
    assert_outcome(&url, &build_email_address(&disabled_token), "", &raw_message, "accepted").await;
    assert_outcome(&url, &build_email_address(OTHER_TOKEN), SENDER, &raw_message, "bounced").await;
    assert_outcome(&url, "relay@mail.example", SENDER, &raw_message, "bounced").await;
    assert_outcome(&url, &recipient, "", &raw_message, "bounced").await;
    assert_outcome(&url, &recipient, SENDER, &build_message(&"x".repeat(1000)), "bounced").await;
    assert_outcome(&server.url("/wrong"), &recipient, SENDER, &raw_message, "deferred").await;
    assert_outcome("", &recipient, SENDER, &raw_message, "deferred").await;
    for status in [200, 503, 0] {
        other_server.respond_with(move |_| status);
        assert_outcome(&other_server.url(""), &recipient, SENDER, &raw_message, "deferred").await;
    }
}

#[tokio::test]
async fn cloudflare_worker_forwards_bounces_and_defers() {
    assert_forwards_bounces_and_defers(run_cloudflare_worker).await;
}

#[tokio::test]
async fn postfix_pipe_forwards_bounces_and_defers() {
    assert_forwards_bounces_and_defers(run_postfix_pipe).await;
}
