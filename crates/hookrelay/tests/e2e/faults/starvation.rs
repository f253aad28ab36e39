//! A resource that is exhausted or hangs must not leave senders without a response.

use std::{
    collections::BTreeSet,
    process::Stdio,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    engine::support::*,
    harness::{ADMIN_TOKEN, Installation, MockReceiver, TIMEOUT, TestResponse, wait_for_signal},
};

const MAX_RESPONSE_TIME: Duration = Duration::from_secs(3);

#[tokio::test]
async fn busy_keep_alive_connections_do_not_block_a_new_sender() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let (server, _receiver) = start_server_and_receiver("").await;
    let mut pollers = JoinSet::new();
    for _ in 0..1030 {
        let address = server.address.clone();
        let mut stream = TcpStream::connect(&address).await.unwrap();
        let request = b"HEAD /health HTTP/1.1\r\nhost: relay\r\n\r\n";
        stream.write_all(request).await.unwrap();
        pollers.spawn(async move {
            loop {
                let head = read_http_head(&mut stream).await;
                if head.is_empty() || head.contains("connection: close") {
                    stream = TcpStream::connect(&address).await.unwrap();
                } else {
                    sleep(Duration::from_secs(1)).await;
                }
                stream.write_all(request).await.ok();
            }
        });
    }

    let started_at = Instant::now();
    post_webhook_event(&server, "{}").await;
    assert!(started_at.elapsed() < Duration::from_secs(10), "{:?}", started_at.elapsed());
}

#[tokio::test]
async fn blocked_standard_error_delays_only_the_log_sink() {
    const EVENT_COUNT: usize = 600;
    let config = build_unauthenticated_source_config(&["log"]) + "[sinks.log]\ntype = 'log'";
    let installation = Installation::new().await.with_config(&config);
    let mut child = installation.build_command(&["serve"]).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let mut read_until_field = async |field: &str| loop {
        let line = timeout(TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap();
        if let Some(value) = serde_json::from_str::<Value>(&line).unwrap().get(field) {
            break expect_string(value);
        }
    };
    let url = format!("http://{}", read_until_field("address").await);

    let client =
        reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TIMEOUT).build().unwrap();
    let mut event_ids = BTreeSet::new();
    for _ in 0..EVENT_COUNT {
        let request =
            client.post(format!("{url}/hooks/in")).json(&json!({ "title": "a".repeat(100) }));
        event_ids.insert(expect_string(
            &TestResponse::send(request).await.expect_status(200)["eventId"],
        ));
    }
    let stats = TestResponse::send(client.get(format!("{url}/stats")).bearer_auth(ADMIN_TOKEN))
        .await
        .json();
    assert!(stats["pending"].as_u64().unwrap() > 100, "{stats}");

    while !event_ids.is_empty() {
        event_ids.remove(&read_until_field("event").await);
    }
}

#[tokio::test]
async fn hanging_fsync_returns_503_and_recovers() {
    let receiver = MockReceiver::start().await;
    let installation =
        Installation::new_sqlite().with_config(&build_single_route_config(&receiver.url("/"), ""));
    let server = installation.with_preloaded_library("hanging_fsync").start_server().await;

    server.installation.write_file("block-fsync", "");
    for body in ["in flight".into(), "refused".into(), "a".repeat(2 << 20)] {
        let started_at = Instant::now();
        server.post_webhook("/hooks/in", &[], body).await.expect_error(503, "store_unavailable");
        assert!(started_at.elapsed() < MAX_RESPONSE_TIME, "{:?}", started_at.elapsed());
    }
    server.get("/ready").await.expect_status(503);
    wait_for_signal(&server, "store-unavailable", "open").await;

    std::fs::remove_file(server.installation.path("block-fsync")).unwrap();
    wait_for_signal(&server, "store-unavailable", "resolved").await;
    post_webhook_event(&server, "accepted").await;
    // The write that was in flight commits, although its sender got 503.
    server.wait_for_stats(json!({ "delivered": 2, "pending": 0 })).await;
    assert_eq!(
        BTreeSet::from_iter(collect_bodies(&receiver.requests())),
        ["accepted", "in flight"].map(String::from).into()
    );
}
