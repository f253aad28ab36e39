//! Which parts of an email reach sinks and the API, and which are redacted.

use super::*;
use crate::harness::TestResponse;

const LINK_SETTINGS: &str =
    "primary_link_labels = ['View incident']\nfallback_url = 'https://status.example/'";

fn build_status_email() -> String {
    format!(
        "From: {SENDER}\r\nTo: relay+{TOKEN}@mail.example\r\nSubject: API down {TOKEN}\r\n\
         Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\n\r\nSent to {TOKEN}.\r\n\
         View incident: https://t.example/c?u=1\r\nUnsubscribe: https://t.example/c?u=2\r\n--b\r\n\
         Content-Type: text/csv; name=log.csv\r\n\r\nattached\r\n--b--\r\n"
    )
}

async fn post_email(server: &TestServer, raw_message: String) -> String {
    let (path, sender) =
        (format!("/hook/email/{}", TOKEN.to_uppercase()), build_email_address(TOKEN));
    let response = server.post_webhook(&path, &[("x-envelope-from", &sender)], raw_message).await;
    response.expect_status(200)["eventId"].as_str().unwrap().into()
}

#[tokio::test]
async fn webhook_gets_description_and_api_returns_links() {
    let (server, receiver) = start_server(LINK_SETTINGS).await;
    let event_id = post_email(&server, build_status_email()).await;
    let request = receiver.wait_for_requests(1).await.remove(0);
    let expected_body = json!({
        "id": event_id, "source": "status", "type": "email.received", "title": "API down REDACTED",
        "body": "Sent to REDACTED.\nView incident:\nUnsubscribe:", "url": "https://t.example/c?u=1",
        "severity": "info", "time": request.json()["time"].as_str().unwrap(),
    });
    assert_eq!(
        (request.json(), request.header("content-type")),
        (expected_body, "application/json")
    );

    let path = format!("/events/{event_id}/links");
    let expected_links = json!([
        { "label": "View incident", "url": "https://t.example/c?u=1" },
        { "label": "Unsubscribe", "url": "https://t.example/c?u=2" },
    ]);
    assert_eq!(server.get(&path).await.expect_status(200), expected_links);
    assert_eq!(TestResponse::send(server.request(http::Method::GET, &path)).await.status, 401);
    assert_eq!(server.get(&format!("/events/{event_id}/raw")).await.body, build_status_email());
    assert!(
        !format!("{request:?} {:?} {}", server.get("/events").await, server.log()).contains(TOKEN)
    );

    post_email(&server, build_message("No link")).await;
    assert_eq!(receiver.wait_for_requests(2).await[1].json()["url"], "https://status.example/");
}

#[tokio::test]
async fn unparseable_message_is_still_delivered() {
    let (server, receiver) = start_server("").await;
    assert_eq!(
        SmtpClient::connect_with_ehlo(&server).await.send_message(&[TOKEN], "\0\u{1}\r\n").await,
        250
    );
    assert_eq!(
        receiver.wait_for_requests(1).await[0].json()["body"],
        "(the email could not be read)"
    );
    server.wait_for_log_entry(json!({ "signal": "ingress-parse-failed" })).await;
}

#[tokio::test]
async fn rule_payload_is_message_summary() {
    let rule_settings = r#"filter = { when = "payload.attachments | length > 0" }
        routes.hook.payload = "{{ payload | tojson }}""#;
    let (server, receiver) = start_server(rule_settings).await;
    post_email(&server, build_message("Filtered")).await;
    post_email(&server, build_status_email()).await;
    let expected_body = json!({
        "from": SENDER, "from_name": null, "envelope_from": "relay+REDACTED@mail.example",
        "to": ["relay+REDACTED@mail.example"], "cc": [], "subject": "API down REDACTED",
        "text": "Sent to REDACTED.\nView incident:\nUnsubscribe:", "date": null, "message_id": null,
        "attachments": [{ "name": "log.csv", "type": "text/csv", "size": 8 }], "readable": true,
    });
    assert_eq!(receiver.wait_for_requests(1).await[0].json(), expected_body);
    server.wait_for_stats(json!({ "delivered": 1, "filtered": 1 })).await;
}

#[tokio::test]
async fn raw_message_is_forwarded_only_while_forward_raw_is_set() {
    let (server, receiver) = start_server("forward_raw = true").await;
    post_email(&server, build_message("Raw")).await;
    let request = receiver.wait_for_requests(1).await.remove(0);
    assert_eq!(
        (request.header("content-type"), &request.body[..]),
        ("message/rfc822", build_message("Raw").as_bytes())
    );

    let rotated_source_config = build_source_config("status", OTHER_TOKEN, "");
    for (index, sources_config) in [rotated_source_config, String::new()].into_iter().enumerate() {
        server.post("/sinks/hook/pause", json!({})).await.expect_status(200);
        server
            .reload_config(
                &(build_config(&receiver, "")
                    + &build_source_config("status", TOKEN, "forward_raw = true")),
            )
            .await;
        let event_id =
            post_email(&server, build_status_email().replace("API", &index.to_string())).await;
        server.reload_config(&(build_config(&receiver, "") + &sources_config)).await;
        server.post("/sinks/hook/resume", json!({})).await.expect_status(200);

        let request = receiver.wait_for_requests(index + 2).await.remove(index + 1);
        assert_eq!(request.json()["body"], "Sent to REDACTED.\nView incident:\nUnsubscribe:");
        let output = format!("{request:?} {:?}", server.get(&format!("/events/{event_id}")).await);
        assert!(
            ![TOKEN, "t.example", "attached"]
                .iter()
                .any(|forbidden_substring| output.contains(forbidden_substring)),
            "{output}"
        );
    }
}

#[tokio::test]
async fn test_and_send_commands_ignore_allowed_senders() {
    let (server, receiver) =
        start_server(&format!("{LINK_SETTINGS}\nallowed_senders = ['@b.example']")).await;
    server.installation.write_file("saved.eml", build_status_email());
    let test_output = server.installation.run_command(&["test", "status", "saved.eml"]).await;
    let output = String::from_utf8_lossy(&test_output.stdout);
    assert!(output.contains("API down REDACTED") && output.contains("c?u=1"), "{test_output:?}");
    assert!(
        ![TOKEN, "c?u=2", "attached"]
            .iter()
            .any(|forbidden_substring| output.contains(forbidden_substring)),
        "{output}"
    );

    let send_output = server.installation.run_command(&["send", "status"]).await;
    assert!(send_output.status.success(), "{send_output:?}");
    assert_eq!(
        receiver.wait_for_requests(1).await[0].json()["url"],
        "https://status.example.com/incidents/42"
    );
}
