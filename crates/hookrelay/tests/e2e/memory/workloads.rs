//! Workloads for the memory tests. Each one asserts its response codes and that accepted events are
//! delivered unmodified.

use std::{io::Write, time::Duration};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures_util::future::join_all;
use hookrelay_model::hash_parts;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Mutex,
    task::JoinSet,
    time::timeout,
};

use super::start_server_with_memory_limit;
use crate::{
    engine::support::{
        SECRET, build_sink_config, compute_hmac_sha256_hex, expect_string, wait_for_delivery,
    },
    harness::{MockReceiver, TIMEOUT, TestResponse, TestServer, wait_until},
};

const EMAIL_TOKEN: &str = "0123456789abcdef0123456789abcdef";
const SLOW_CONNECTION_COUNT: usize = 10_000;
const MAX_CONNECTIONS: usize = 1024;

pub struct Fixture {
    pub server: TestServer,
    pub receiver: MockReceiver,
}

/// Returns `length_bytes` incompressible bytes.
pub fn generate_random_bytes(length_bytes: usize) -> Bytes {
    // The repeated block is larger than the compressor's window.
    let mut block = vec![0; 3 << 20];
    fastrand::Rng::with_seed(1).fill(&mut block);
    Bytes::from(block.repeat(length_bytes.div_ceil(block.len()))).slice(..length_bytes)
}

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

impl Fixture {
    pub async fn start() -> Self {
        Self::start_with(start_server_with_memory_limit).await
    }

    pub async fn start_with(start_server: impl AsyncFnOnce(&str) -> TestServer) -> Self {
        let receiver = MockReceiver::start().await;
        Self { server: start_server(&Self::build_config(&receiver, SECRET)).await, receiver }
    }

    pub fn build_config(receiver: &MockReceiver, secret: &str) -> String {
        let github_settings =
            format!("provider = 'github'\nsecret = '{secret}'\nsinks = ['a', 'b']");
        let slug_hash = hex::encode(hash_parts(&[EMAIL_TOKEN.as_bytes()]));
        format!(
            "[smtp]\nlisten = '127.0.0.1:0'\naddress = 'relay@mail.example'\n\
             [sources.mail]\nprovider = 'email'\nslug_hash = '{slug_hash}'\nsinks = ['a']\n\
             [sources.hub]\n{github_settings}\n[sources.filtered]\n{github_settings}\nfilter.when = 'payload.list[0] != 7'\n{}{}",
            build_sink_config("a", &receiver.url("/a"), ""),
            build_sink_config("b", &receiver.url("/b"), "")
        )
    }

    pub async fn post_github_event(
        &self,
        source_name: &str,
        github_delivery_id: &str,
        signature: &str,
        body: &Bytes,
    ) -> TestResponse {
        let signature = format!("sha256={signature}");
        let encoding = if body.starts_with(b"\x1f\x8b") { "gzip" } else { "identity" };
        let headers = [
            ("x-github-event", "push"),
            ("x-github-delivery", github_delivery_id),
            ("x-hub-signature-256", &signature),
            ("content-encoding", encoding),
        ];
        self.server.post_webhook(&format!("/hooks/{source_name}"), &headers, body.clone()).await
    }

    /// Waits until both sinks have received `github_delivery_id`, and asserts that the delivered
    /// body equals `body`.
    pub async fn wait_for_delivery(&self, github_delivery_id: &str, body: &Bytes) {
        for path in ["/a", "/b"] {
            let request = wait_until("a delivery", async || {
                let mut requests = self.receiver.requests().into_iter();
                requests.find(|request| {
                    request.path == path
                        && request
                            .headers
                            .get("x-github-delivery")
                            .is_some_and(|value| value == github_delivery_id)
                })
            });
            assert!(
                request.await.body == body,
                "the body of delivery {github_delivery_id} was modified"
            );
        }
    }

    async fn post_and_wait_for_delivery(&self, source_name: &str, signature: &str, body: &Bytes) {
        let github_delivery_id = fastrand::u64(..).to_string();
        self.post_github_event(source_name, &github_delivery_id, signature, body)
            .await
            .expect_status(200);
        self.wait_for_delivery(&github_delivery_id, body).await;
    }

    /// Sends an event on a new connection, which competes with the workload for a connection
    /// permit.
    pub async fn send_small_event(&self) {
        let (github_delivery_id, body) =
            (fastrand::u64(..), format!(r#"{{"text":"{}"}}"#, "a".repeat(10_000)));
        let request = format!(
            "POST /hooks/hub HTTP/1.1\r\nHost: a\r\nX-GitHub-Event: push\r\nConnection: close\r\n\
             X-GitHub-Delivery: {github_delivery_id}\r\nX-Hub-Signature-256: sha256={}\r\n\
             Content-Length: {}\r\n\r\n{body}",
            compute_hmac_sha256_hex(SECRET, &body),
            body.len()
        );
        let response = send_raw_request(self.server.address.clone(), request.into()).await;
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
        self.wait_for_delivery(&github_delivery_id.to_string(), &body.into()).await;
    }

    /// Opens connections that stall in a short header, in a long header, after one body byte, or
    /// after 20,000 body bytes.
    pub async fn open_slow_connections(&self) {
        static FILE_LIMIT_LOCK: Mutex<()> = Mutex::const_new(());
        let _guard = FILE_LIMIT_LOCK.lock().await;
        let hard_limit = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit }).unwrap();

        let request_head = "POST /hooks/hub HTTP/1.1\r\nHost: a\r\n";
        let partial_requests = [
            request_head.to_owned(),
            format!("{request_head}X-Long: {}", "a".repeat(30_000)),
            format!("{request_head}Content-Length: 25000000\r\n\r\n{{"),
            format!("{request_head}Content-Length: 900000\r\n\r\n{}", "a".repeat(20_000)),
        ];
        let mut stalled_connections = JoinSet::new();
        for partial_request in
            partial_requests.map(Bytes::from).into_iter().cycle().take(SLOW_CONNECTION_COUNT)
        {
            stalled_connections
                .spawn(send_raw_request(self.server.address.clone(), partial_request));
            tokio::task::yield_now().await;
        }
        // Stop at `MAX_CONNECTIONS`: once no connection is waiting for a permit, the remaining ones
        // get the normal timeout.
        while stalled_connections.len() > MAX_CONNECTIONS {
            let response = stalled_connections.join_next().await.unwrap().unwrap();
            assert!(response.is_empty() || response.starts_with("HTTP/1.1 408"), "{response}");
        }
    }

    pub async fn send_gzip_bombs(&self) {
        let gzip_bomb = compress_gzip(&vec![0; 1 << 20]).repeat(1024).into();
        for response in
            join_all((0..4).map(|_| self.post_github_event("hub", "bomb", "00", &gzip_bomb))).await
        {
            response.expect_error(413, "too_large");
        }
    }

    pub async fn send_deep_and_wide_json(&self) {
        let nested_arrays = "[".repeat(2_000_000) + &"]".repeat(2_000_000);
        let deep_body = Bytes::from(format!(r#"{{"list":{nested_arrays}}}"#));
        self.post_and_wait_for_delivery(
            "filtered",
            &compute_hmac_sha256_hex(SECRET, &deep_body),
            &deep_body,
        )
        .await;

        let wide_body = Bytes::from(format!(r#"{{"list":[{}0]}}"#, "0,".repeat(4_200_000)));
        let intake_response = self
            .post_github_event(
                "filtered",
                "wide",
                &compute_hmac_sha256_hex(SECRET, &wide_body),
                &wide_body,
            )
            .await
            .expect_status(200);
        let dead_delivery = wait_for_delivery(
            &self.server,
            &expect_string(&intake_response["eventId"]),
            "a",
            "dead",
        )
        .await;
        assert!(expect_string(&dead_delivery["lastError"]).contains("500,000"), "{dead_delivery}");
    }

    /// Concurrently sends `request_count` validly signed and `request_count` forged bodies of 25
    /// MiB.
    pub async fn send_max_size_bodies(&self, request_count: usize) {
        let body = generate_random_bytes(25 << 20);
        let signature = compute_hmac_sha256_hex(SECRET, &body);
        let signed_requests = join_all(
            (0..request_count).map(|_| self.post_and_wait_for_delivery("hub", &signature, &body)),
        );
        let forged_requests = join_all(
            (0..request_count).map(|_| self.post_github_event("hub", "forged", "00", &body)),
        );
        for response in tokio::join!(signed_requests, forged_requests).1 {
            response.expect_error(401, "unverified");
        }
    }

    /// Sends bodies just below the threshold for chunked storage.
    pub async fn send_megabyte_bodies(&self) {
        let body = generate_random_bytes(1_000_000);
        let signature = compute_hmac_sha256_hex(SECRET, &body);
        let send_sequentially = async |_| {
            for _ in 0..3 {
                self.post_and_wait_for_delivery("hub", &signature, &body).await;
            }
        };
        join_all((0..24).map(send_sequentially)).await;
    }

    pub async fn send_large_email(&self) {
        let lines = format!("{}\r\n", "word ".repeat(200)).repeat(20_000);
        let smtp_commands = format!(
            "EHLO a\r\nMAIL FROM:<a@b.example>\r\nRCPT TO:<relay+{EMAIL_TOKEN}@mail.example>\r\n\
             DATA\r\nSubject: Long\r\n\r\n{lines}.\r\nQUIT\r\n"
        );
        let responses =
            send_raw_request(self.server.get_smtp_address(), smtp_commands.into()).await;
        assert!(responses.lines().nth_back(1).unwrap().starts_with("250"), "{responses}");
        wait_until("the email", async || {
            let mut requests = self.receiver.requests().into_iter();
            requests
                .find(|request| !request.headers.contains_key("x-github-delivery"))
                .map(|request| assert_eq!(request.json()["title"], "Long"))
        })
        .await;
    }
}

/// Sends `request` on a new TCP connection and returns everything received until it closes.
async fn send_raw_request(address: String, request: Bytes) -> String {
    let mut response = Vec::new();
    let round_trip = async {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(&request).await.ok();
        stream.read_to_end(&mut response).await.ok();
    };
    // Allow extra time: when the listen backlog is full, TCP retries with exponential backoff.
    timeout(TIMEOUT + Duration::from_secs(60), round_trip)
        .await
        .expect("timed out waiting for the server to close the connection");
    String::from_utf8(response).unwrap()
}
