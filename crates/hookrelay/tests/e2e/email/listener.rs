//! The SMTP listener's rejections, and the durability that a 250 reply guarantees.

use rustix::process::Signal;

use super::*;
use crate::harness::{Installation, create_test_database, wait_until};

async fn list_event_sources(server: &TestServer) -> Vec<String> {
    let events = server.get("/events").await.expect_status(200);
    let events = events.as_array().unwrap().iter().rev();
    events.map(|event| event["source"].as_str().unwrap().into()).collect()
}

async fn execute_sql(installation: &Installation, sql: &str) {
    if let Some(url) = installation.env.get("HOOKRELAY_DATABASE") {
        let (client, connection) =
            tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        client.batch_execute(sql).await.unwrap();
    } else {
        let database =
            rusqlite::Connection::open(installation.path("hookrelay-data/hookrelay.db")).unwrap();
        database.busy_timeout(TIMEOUT).unwrap();
        database.execute_batch(sql).unwrap();
    }
}

#[tokio::test]
async fn unknown_recipients_disallowed_senders_and_large_messages_are_rejected() {
    let (server, _receiver) =
        start_server("max_body = 1000\nallowed_senders = ['@status.example']").await;
    let (mut client, reverse_path) =
        (SmtpClient::connect_with_ehlo(&server).await, format!("<{SENDER}>"));
    let foreign_addresses =
        [format!("relay+{TOKEN}@example.org"), format!("other+{TOKEN}@mail.example")];
    for recipient in foreign_addresses
        .into_iter()
        .chain([build_email_address(OTHER_TOKEN), "relay@mail.example".into()])
    {
        assert_eq!(client.try_recipient(&reverse_path, &recipient).await, 550, "{recipient}");
    }
    assert_eq!(client.try_recipient("<a@example.org>", &build_email_address(TOKEN)).await, 550);
    assert_eq!(client.try_recipient("<>", &build_email_address(TOKEN)).await, 550);
    assert_eq!(
        client
            .try_recipient(&format!("{reverse_path} SIZE=1001"), &build_email_address(TOKEN))
            .await,
        552
    );
    client.send_command("RSET").await;
    assert_eq!(client.send_message(&[TOKEN], &build_message(&"x".repeat(100_000))).await, 552);
    assert_eq!(client.send_message(&[TOKEN], "From: a@example.org\r\n\r\nText\r\n").await, 550);
    assert_eq!(client.send_message(&[TOKEN], &build_message("Fits")).await, 250);
    assert_eq!(list_event_sources(&server).await, ["status"]);
    server.wait_for_log_entry(json!({ "signal": "ingress-payload-too-large" })).await;
    assert!(!server.log().contains(TOKEN) && !server.log().contains(OTHER_TOKEN));
}

#[tokio::test]
async fn message_for_several_sources_is_stored_atomically() {
    let (receiver, disabled_token, authenticated_token) =
        (MockReceiver::start().await, "a".repeat(32), "b".repeat(32));
    let sources_config = build_source_config("one", TOKEN, "")
        + &build_source_config("two", OTHER_TOKEN, "")
        + &build_source_config("off", &disabled_token, "enabled = false\nmax_body = 1")
        + &build_source_config(
            "authenticated",
            &authenticated_token,
            "scheme = 'bearer'\nsecret = 'a secret for tests'",
        );
    let server = TestServer::start(&(build_config(&receiver, "") + &sources_config)).await;
    let (mut client, all_tokens) = (
        SmtpClient::connect_with_ehlo(&server).await,
        [TOKEN, OTHER_TOKEN, TOKEN, &disabled_token],
    );

    execute_sql(&server.installation, "ALTER TABLE payloads RENAME TO renamed_payloads").await;
    assert_eq!(client.send_message(&all_tokens, &build_message("Down")).await, 451);
    execute_sql(&server.installation, "ALTER TABLE renamed_payloads RENAME TO payloads").await;
    assert!(list_event_sources(&server).await.is_empty());

    // The second message is a duplicate, which is stored but not delivered.
    for _ in 0..2 {
        assert_eq!(client.send_message(&all_tokens, &build_message("Down")).await, 250);
    }
    assert_eq!(client.send_message(&[&disabled_token], &build_message("Dropped")).await, 250);
    assert_eq!(client.try_recipient("<>", &build_email_address(&authenticated_token)).await, 550);
    let server = server.restart(Signal::KILL).await;
    assert_eq!(list_event_sources(&server).await, ["one", "two", "one", "two"]);
    server.wait_for_stats(serde_json::json!({ "delivered": 2, "filtered": 2, "pending": 0 })).await;
}

#[tokio::test]
async fn large_message_is_stored_unchanged() {
    let (server, _receiver) = start_server("").await;
    let headers = "Subject: Large\r\nContent-Type: application/octet-stream\r\n\r\n";
    let raw_message = headers.to_owned() + &format!("{}\r\n", "x".repeat(998)).repeat(3000);
    let mut client = SmtpClient::connect_with_ehlo(&server).await;
    // Three messages would exceed the buffer capacity unless each releases its reserved bytes.
    for _ in 0..3 {
        assert_eq!(client.send_message(&[TOKEN], &raw_message).await, 250);
    }
    let event_id = server.get("/events").await.expect_status(200)[0]["id"].clone();
    assert!(
        server.get(&format!("/events/{}/raw", event_id.as_str().unwrap())).await.body
            == raw_message
    );
}

#[tokio::test]
async fn connections_and_idle_time_are_bounded() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_config(&receiver, "connections_per_address = 2")).await;
    let open_clients = [
        SmtpClient::connect_with_ehlo(&server).await,
        SmtpClient::connect_with_ehlo(&server).await,
    ];
    assert_eq!(SmtpClient::connect(&server).await.read_reply_code().await, 421);
    drop(open_clients);
    let try_connect =
        async || (SmtpClient::connect(&server).await.read_reply_code().await == 220).then_some(());
    wait_until("a free connection slot", try_connect).await;

    server.reload_config(&build_config(&receiver, "idle_timeout = '100ms'")).await;
    let mut idle_client = SmtpClient::connect(&server).await;
    assert_eq!(
        [
            idle_client.read_reply_code().await,
            idle_client.read_reply_code().await,
            idle_client.read_reply_code().await
        ],
        [220, 421, 0]
    );
    let mut busy_client = SmtpClient::connect(&server).await;
    busy_client.read_reply_code().await;
    wait_until("the server to disconnect a client that sends only NOOP", async || {
        (busy_client.send_command("NOOP").await == 421).then_some(())
    })
    .await;
}

#[tokio::test]
async fn shutdown_completes_in_flight_message() {
    let (server, _receiver) = start_server("").await;
    let (mut idle_client, mut sending_client) = (
        SmtpClient::connect_with_ehlo(&server).await,
        SmtpClient::connect_with_ehlo(&server).await,
    );
    sending_client.begin_data(SENDER, &[TOKEN]).await;
    server.send_signal(Signal::TERM);
    assert_eq!(idle_client.read_reply_code().await, 421);
    assert_eq!(sending_client.send_command(&format!("{}.", build_message("Last"))).await, 250);
    assert_eq!(sending_client.read_reply_code().await, 421);
    server.wait_for_log_entry(json!({ "message": "stopped" })).await;
    let server = server.restart(Signal::KILL).await;
    server.wait_for_stats(json!({ "delivered": 1 })).await;
}

#[tokio::test]
async fn address_configured_only_on_another_node_is_deferred() {
    let (receiver, database_url) = (MockReceiver::start().await, create_test_database().await);
    let start_node = async |sources_config: &str| {
        let installation = Installation::new_sqlite().with_env("HOOKRELAY_DATABASE", &database_url);
        let installation = installation.with_env("HOOKRELAY_KEY", &"1".repeat(64));
        installation
            .with_config(&(build_config(&receiver, "") + sources_config))
            .start_server()
            .await
    };
    let (_updated_node, outdated_node) =
        (start_node(&build_source_config("status", TOKEN, "")).await, start_node("").await);
    let mut client = SmtpClient::connect_with_ehlo(&outdated_node).await;
    assert_eq!(client.try_recipient("<>", &build_email_address(TOKEN)).await, 451);
    assert_eq!(client.try_recipient("<>", &build_email_address(OTHER_TOKEN)).await, 550);
}

#[tokio::test]
async fn source_rate_limit_and_allow_from_apply_to_email() {
    let receiver = MockReceiver::start().await;
    let sources_config = build_source_config("status", TOKEN, "rate = '1/h'")
        + &build_source_config("restricted", OTHER_TOKEN, "allow_from = ['192.0.2.1']");
    let server = TestServer::start(&(build_config(&receiver, "") + &sources_config)).await;
    let mut client = SmtpClient::connect_with_ehlo(&server).await;
    assert_eq!(client.send_message(&[TOKEN], &build_message("first")).await, 250);
    assert_eq!(client.send_message(&[TOKEN], &build_message("second")).await, 451);
    assert_eq!(
        client.try_recipient(&format!("<{SENDER}>"), &build_email_address(OTHER_TOKEN)).await,
        550
    );
}
