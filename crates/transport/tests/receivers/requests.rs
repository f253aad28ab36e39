//! The bytes of a request, and the OAuth2 token request.

use std::time::Duration;

use hookrelay_model::Secret;
use hookrelay_sinks::{ConnectionSettings, OAuth2};
use tokio::{io::AsyncWriteExt, join};

use crate::support::{Client, OK_RESPONSE, RawServer};

async fn respond_with_200(server: &RawServer) -> String {
    let (mut stream, head) = server.accept_request().await;
    stream.write_all(OK_RESPONSE).await.unwrap();
    head
}

#[tokio::test]
async fn header_names_have_the_conventional_or_configured_case() {
    let server = RawServer::bind().await;
    let header_names = vec!["X-API-key".into(), "user-agent".into()];
    let client = Client::with_settings(&ConnectionSettings { header_names, ..Default::default() });
    let names =
        ["Content-Type", "webhook-id", "X-GitHub-Event", "X-API-key", "X-Api-Key-Id", "user-agent"];
    let request = http::Request::put(format!("{}a%20b?c=d", server.url));
    let request = names.iter().fold(request, |request, name| request.header(*name, "1"));

    let (result, head) =
        join!(client.send(request.body("{}".into()).unwrap()), respond_with_200(&server));
    assert_eq!(result.unwrap().status, 200);
    let host = server.url.trim_start_matches("http://").trim_end_matches('/');
    let lines = names.map(|name| format!("{name}: 1\r\n")).concat();
    let expected_head =
        format!("PUT /a%20b?c=d HTTP/1.1\r\nHost: {host}\r\n{lines}Content-Length: 2\r\n\r\n");
    assert_eq!(head, expected_head);
}

#[tokio::test]
async fn empty_body_has_content_length_except_in_get() {
    for (method, expects_length) in [("POST", true), ("DELETE", true), ("GET", false)] {
        let (server, client) = (RawServer::bind().await, Client::new());
        let request = http::Request::builder().method(method).uri(&server.url);
        let (_, head) =
            join!(client.send(request.body("".into()).unwrap()), respond_with_200(&server));
        assert_eq!(head.contains("\r\nContent-Length: 0\r\n"), expects_length, "{head}");
        assert!(head.contains("\r\nUser-Agent: hookrelay/"), "{head}");
    }
}

#[tokio::test]
async fn oauth2_token_body_may_arrive_long_after_its_head() {
    let (token_server, receiver) = join!(RawServer::bind(), RawServer::bind());
    let oauth2 = Some(OAuth2 {
        token_url: token_server.url.parse().unwrap(),
        client_id: "relay".into(),
        client_secret: Secret::new("secret"),
        params: Vec::new(),
        credentials_in_body: false,
    });
    let client = Client::with_settings(&ConnectionSettings { oauth2, ..Default::default() });
    let serve_requests = async {
        let (mut stream, _) = token_server.accept_request().await;
        let body = r#"{"access_token":"delayed-token"}"#;
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
        stream.write_all(head.as_bytes()).await.unwrap();
        tokio::time::sleep(Duration::from_millis(700)).await;
        stream.write_all(body.as_bytes()).await.unwrap();
        respond_with_200(&receiver).await
    };

    let (result, head) = join!(client.post(&receiver.url, 0), serve_requests);
    assert_eq!(result.unwrap().status, 200);
    assert!(head.contains("\r\nAuthorization: Bearer delayed-token\r\n"), "{head}");
}
