//! Tests of the `smtp` sink against a mail server that refuses its first connection.

use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
    time::timeout,
};

use super::{build_source_config, post_event};
use crate::harness::{TIMEOUT, TestServer, wait_until};

/// The step that precedes the client's first command.
const GREETING: &str = "greeting";

async fn start_relay(sink_settings: &str) -> (TestServer, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sink_config = format!(
        "[sinks.out]\ntype = 'smtp'\nurl = 'smtp+plain://{}'\nfrom = 'relay@example.com'
        to = 'ann@example.com'\nrate = '100/s'\nretry.first = '1ms'\n{sink_settings}\n",
        listener.local_addr().unwrap()
    );
    (TestServer::start(&(sink_config + &build_source_config(&["out"]))).await, listener)
}

/// Serves one connection until `final_step`, which is [`GREETING`], a verb or `.`, and responds to
/// that step with `final_reply`. Returns the lines that the client sent.
async fn serve_session(listener: &TcpListener, final_step: &str, final_reply: &str) -> Vec<String> {
    let (mut stream, _) = timeout(TIMEOUT, listener.accept()).await.unwrap().unwrap();
    let (reader, mut writer) = stream.split();
    let (mut lines, mut transcript) = (BufReader::new(reader).lines(), Vec::new());
    let mut step = GREETING.to_owned();
    while step != final_step {
        let reply = match step.as_str() {
            GREETING => "220 ready\r\n",
            "EHLO" | "MAIL" | "RCPT" => "250 OK\r\n",
            "DATA" => "354 Continue\r\n",
            _ => "",
        };
        writer.write_all(reply.as_bytes()).await.unwrap();
        let line = timeout(TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap();
        step = line.split(' ').next().unwrap().into();
        transcript.push(line);
    }
    writer.write_all(format!("{final_reply}\r\n").as_bytes()).await.unwrap();
    transcript
}

#[tokio::test]
async fn email_is_delivered_after_refusal_of_host_or_account() {
    let (server, listener) = start_relay("ehlo_name = 'Relay.example.net'").await;
    let refusals = [
        (GREETING, "554 No SMTP service here"),
        (GREETING, "554-mx.example.com\r\n554 Your network is known as spam source"),
        ("EHLO", "554 5.7.1 Not now"),
        ("MAIL", "550 5.7.1 Part of your network is on our block list"),
        ("RCPT", "554 5.7.1 Client host [10.5.6.7] blocked using zen.spamhaus.org"),
        ("DATA", "554 5.7.0 Account suspended"),
        (".", "554 5.2.2 mailbox full"),
    ];
    for (index, (step, reply)) in refusals.into_iter().enumerate() {
        post_event(&server, json!({ "title": reply })).await;
        serve_session(&listener, step, reply).await;
        assert_eq!(serve_session(&listener, ".", "250 OK").await[0], "EHLO relay.example.net");
        server.wait_for_stats(json!({ "delivered": index + 1, "dead": 0 })).await;
    }
    post_event(&server, json!({ "title": "Too large" })).await;
    serve_session(&listener, ".", "552 5.3.4 Message too big").await;
    server.wait_for_stats(json!({ "dead": 1, "pending": 0 })).await;
}

#[tokio::test]
async fn exhausted_quota_keeps_email_pending_and_default_ehlo_name_is_host_name() {
    let (server, listener) = start_relay("retry.attempts = 1").await;
    post_event(&server, json!({ "title": "Waiting" })).await;
    let reply = "554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException";
    let ehlo_line = &serve_session(&listener, ".", reply).await[0];
    assert!(ehlo_line.contains('.') && !ehlo_line.contains('['), "{ehlo_line}");
    let delivery = wait_until("the refusal to be recorded", async || {
        let delivery = server.get("/deliveries").await.json()[0].clone();
        delivery["lastError"].to_string().contains("554").then_some(delivery)
    })
    .await;
    assert_eq!(delivery["status"], "pending");
}
