//! Senders that probe a URL, send a query, wait for a challenge or bend HTTP's syntax.

use reqwest::Method;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::{MockReceiver, TestResponse, TestServer, wait_until};

const UNAUTHENTICATED: &str = "unauthenticated = true";

/// Starts a server whose generic source `in` has `source_settings` and sends to a raw webhook.
async fn start_server(source_settings: &str) -> (TestServer, MockReceiver) {
    let receiver = MockReceiver::start().await;
    let config = format!(
        "sinks.out = {{ type = 'webhook', url = '{}', signature = 'none' }}
         [sources.in]\nsinks = ['out']\n{source_settings}",
        receiver.url("/")
    );
    (TestServer::start(&config).await, receiver)
}

#[tokio::test]
async fn probe_gets_200_and_only_a_verified_query_is_an_event() {
    let (server, receiver) = start_server("scheme = 'bearer'\nsecret = 'hush'").await;
    for (method, path, expected_status) in [
        (Method::HEAD, "/hooks/in", 200),
        (Method::HEAD, "/hooks/in?a=1", 200),
        (Method::GET, "/hooks/in", 200),
        (Method::GET, "/hooks/absent", 404),
        (Method::GET, "/hooks/in?celsius=20", 401),
    ] {
        assert_eq!(TestResponse::send(server.request(method, path)).await.status, expected_status);
    }
    let request = server.request(Method::GET, "/hooks/in?type=reading&celsius=21");
    TestResponse::send(request.bearer_auth("hush")).await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1, "pending": 0 })).await;
    let request = &receiver.requests()[0];
    assert_eq!(request.header("x-event-query"), "type=reading&celsius=21");
    assert_eq!(request.header("x-event-type"), "reading");
}

#[tokio::test]
async fn basic_challenge_is_sent_and_only_wrong_credentials_raise_a_signal() {
    let (server, _receiver) = start_server("scheme = 'basic'\nsecret = 'me:hush'").await;
    let build_request = || server.request(Method::POST, "/hooks/in").body("{}");
    let assert_challenge = |response: TestResponse| {
        response.expect_status(401);
        assert!(response.headers["www-authenticate"].as_bytes().starts_with(b"Basic realm="));
    };
    let has_signal = async || {
        let signals = server.get("/signals").await.expect_status(200);
        signals.to_string().contains("ingress-authentication-rejected")
    };
    assert_challenge(TestResponse::send(build_request()).await);
    TestResponse::send(build_request().basic_auth("me", Some("hush"))).await.expect_status(200);
    assert!(!has_signal().await);
    assert_challenge(TestResponse::send(build_request().basic_auth("me", Some("no"))).await);
    wait_until("the signal", async || has_signal().await.then_some(())).await;
}

#[tokio::test]
async fn query_and_sender_headers_are_forwarded_without_credentials() {
    let settings = "scheme = 'bearer'\nsecret = 'hush'\nfilter.when = \"query.tenant == 'acme'\"";
    let (server, receiver) = start_server(settings).await;
    let withheld_names = [
        "x-api-key",
        "x-forwarded-for",
        "x_forwarded_user",
        "x-real-ip",
        "x-http-method-override",
        "x-amzn-trace-id",
        "x-ssl-client-verify",
    ];
    let mut headers = withheld_names.map(|name| (name, "1")).to_vec();
    headers.extend([("authorization", "Bearer hush"), ("x-acme-event", "paid")]);
    let path = "/hooks/in?token=1&tenant=acme&key=2&auth[token]=3&pwd=4&s=hush&n=%201";
    server.post_webhook(path, &headers, "{}").await.expect_status(200);
    server.post_webhook("/hooks/in", &headers, "{}").await.expect_status(200);
    server.wait_for_stats(json!({ "delivered": 1, "filtered": 1 })).await;
    let request = &receiver.requests()[0];
    assert_eq!(request.header("x-event-query"), "tenant=acme&n=%201");
    assert_eq!(request.header("x-acme-event"), "paid");
    for name in withheld_names.into_iter().chain(["authorization"]) {
        assert!(!request.headers.contains_key(name), "{name}");
    }
}

#[tokio::test]
async fn body_id_is_sent_as_event_id_only_with_sender_ids() {
    for (settings, is_strict) in [("", false), ("sender_ids = true", true)] {
        let (server, receiver) = start_server(&format!("{UNAUTHENTICATED}\n{settings}")).await;
        for stock in [5, 4, 5] {
            let body = json!({ "id": "sku-1", "stock": stock }).to_string();
            server.post_webhook("/hooks/in", &[], body).await.expect_status(200);
        }
        let expected_count = if is_strict { 1 } else { 3 };
        server.wait_for_stats(json!({ "delivered": expected_count, "pending": 0 })).await;
        for request in receiver.requests() {
            let expected_id =
                if is_strict { "sku-1" } else { request.header("x-hookrelay-event-id") };
            assert_eq!(request.header("x-event-id"), expected_id);
        }
    }
}

/// Each expected status is the one that nginx gives.
#[tokio::test]
async fn request_head_is_accepted_where_nginx_accepts_it() {
    let (server, receiver) = start_server(UNAUTHENTICATED).await;
    let many_headers: String = (0..990).map(|index| format!("X-{index}: 1\r\n")).collect();
    let default_line = b"POST /hooks/in HTTP/1.1";
    let requests: [(&[u8], &[u8], _); _] = [
        (b"POST /hooks/in?a={\"b\":\"<1>\"}&c=\xb0 HTTP/1.1", b"", "200"),
        (b"POST  /hooks/in  HTTP/1.1 ", b"", "200"),
        (b"POST //hooks//in HTTP/1.0", b"", "200"),
        (default_line, many_headers.as_bytes(), "200"),
        (default_line, b"X-Unit(C): 1\r\nX-\xe9: 1\r\nFlag\r\nX-A: 1\x012\r\n", "200"),
        (default_line, b"Transfer-Encoding : chunked\r\n", "400"),
        (default_line, b"X-A: 1\r\n 2\r\n", "400"),
    ];
    // The body must not be rewritten like the head.
    let body = b"A(1):  \"\xb0\"\n\nB";
    for (line, headers, expected_status) in requests {
        let framing =
            format!("\r\nHost: a\r\nConnection: close\r\nContent-Length: {}\r\n", body.len());
        let request = [line, framing.as_bytes(), headers, b"\r\n", body].concat();
        let mut stream = TcpStream::connect(&server.address).await.unwrap();
        stream.write_all(&request).await.unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).await.unwrap();
        assert_eq!(
            &response[9..12],
            expected_status,
            "{:.200}",
            request.escape_ascii().to_string()
        );
    }
    server.wait_for_stats(json!({ "delivered": 5, "pending": 0 })).await;
    let requests = receiver.requests();
    assert!(requests.iter().all(|request| request.body == body[..]));
    let query = requests.iter().find_map(|request| request.headers.get("x-event-query"));
    assert_eq!(query.unwrap(), "a={%22b%22:%22%3C1%3E%22}&c=%B0");
}
