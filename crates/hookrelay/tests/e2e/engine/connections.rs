//! TLS, connection pooling, IPv6 and proxies.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use rcgen::{BasicConstraints, Certificate, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::{
    RootCertStore, ServerConfig, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer,
    server::WebPkiClientVerifier,
};
use serde_json::json;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::support::*;
use crate::harness::{Installation, MockReceiver, MockResponse, TIMEOUT, TestServer};

const TRUST_CA_SETTING: &str = "tls.ca = { file = 'ca.pem' }";

struct TestCertificateAuthority {
    root: Certificate,
    issuer: Issuer<'static, KeyPair>,
}

impl TestCertificateAuthority {
    fn new() -> Self {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "A private CA");
        Self { root: params.self_signed(&key).unwrap(), issuer: Issuer::new(params, key) }
    }

    fn issue_certificate(&self, host_name: &str) -> (Certificate, KeyPair) {
        let (params, key) =
            (CertificateParams::new([host_name.into()]), KeyPair::generate().unwrap());
        (params.unwrap().signed_by(&key, &self.issuer).unwrap(), key)
    }

    async fn start_receiver(
        &self,
        host_name: &str,
        requires_client_certificate: bool,
    ) -> MockReceiver {
        let (provider, mut roots) =
            (Arc::new(aws_lc_rs::default_provider()), RootCertStore::empty());
        roots.add(self.root.der().clone()).unwrap();
        let client_verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let client_verifier = if requires_client_certificate {
            client_verifier
        } else {
            client_verifier.allow_unauthenticated()
        };
        let (certificate, key) = self.issue_certificate(host_name);
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(client_verifier.build().unwrap())
            .with_single_cert(
                vec![certificate.into()],
                PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
            );
        MockReceiver::start_at("127.0.0.1:0", Some(Arc::new(config.unwrap()).into())).await
    }

    async fn create_installation(&self, config: &[String]) -> Installation {
        let installation = Installation::new().await.with_config(&config.concat());
        installation.write_file("ca.pem", self.root.pem());
        installation
    }
}

/// Starts a CONNECT proxy that always connects to `receiver`. Returns its address and the request
/// heads that it receives.
async fn start_proxy(receiver: &MockReceiver) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, receiver_address) =
        (listener.local_addr().unwrap().to_string(), receiver.address);
    let request_heads = Arc::new(Mutex::new(Vec::new()));
    let recorded_heads = request_heads.clone();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let head = read_http_head(&mut client).await;
            recorded_heads.lock().push(head);
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let mut server = TcpStream::connect(receiver_address).await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut client, &mut server).await });
        }
    });
    (address, request_heads)
}

fn build_localhost_url(receiver: &MockReceiver) -> String {
    format!("https://localhost:{}/", receiver.address.port())
}

#[tokio::test]
async fn https_requires_matching_ca_host_name_and_client_certificate() {
    let authority = TestCertificateAuthority::new();
    let receiver = authority.start_receiver("localhost", true).await;
    let (url, single_attempt_setting) = (build_localhost_url(&receiver), "retry.attempts = 1");
    let identity_settings = "tls.cert = { file = 'client.pem' }\ntls.key = { file = 'client.key' }";
    let installation = authority
        .create_installation(&[
            build_unauthenticated_source_config(&["good", "unknown-ca", "wrong-name", "anonymous"]),
            build_sink_config("good", &url, &format!("{TRUST_CA_SETTING}\n{identity_settings}")),
            build_sink_config(
                "unknown-ca",
                &url,
                &format!("{identity_settings}\n{single_attempt_setting}"),
            ),
            build_sink_config(
                "wrong-name",
                &receiver.url("/"),
                &format!("{TRUST_CA_SETTING}\n{identity_settings}\n{single_attempt_setting}"),
            ),
            build_sink_config(
                "anonymous",
                &url,
                &format!("{TRUST_CA_SETTING}\n{single_attempt_setting}"),
            ),
        ])
        .await;
    let (certificate, key) = authority.issue_certificate("client");
    installation.write_file("client.pem", certificate.pem());
    installation.write_file("client.key", key.serialize_pem());
    let server = installation.start_server().await;

    // The second iteration checks that other sinks do not reuse the pooled connection that has the
    // client certificate.
    for _ in 0..2 {
        let event_id = post_webhook_event(&server, "{}").await;
        wait_for_delivery(&server, &event_id, "good", "delivered").await;
        for sink_name in ["unknown-ca", "wrong-name"] {
            let dead_delivery = wait_for_delivery(&server, &event_id, sink_name, "dead").await;
            assert_eq!(dead_delivery["recentAttempts"][0]["errorKind"], "tls", "{dead_delivery}");
        }
        wait_for_delivery(&server, &event_id, "anonymous", "dead").await;
    }
    let requests = receiver.requests();
    assert_eq!((requests.len(), requests[0].peer_address), (2, requests[1].peer_address));
}

#[tokio::test]
async fn system_roots_are_trusted_for_the_token_url_but_not_for_the_receiver() {
    let (private_authority, system_authority) =
        (TestCertificateAuthority::new(), TestCertificateAuthority::new());
    let private_receiver = private_authority.start_receiver("localhost", false).await;
    let public_receiver = system_authority.start_receiver("localhost", false).await;
    let token_server = system_authority.start_receiver("localhost", false).await;
    token_server
        .respond_with(|_| MockResponse { body: r#"{"access_token":"abc"}"#.into(), ..200.into() });
    let build_config = |name, receiver| {
        let token_url = build_localhost_url(&token_server);
        let settings = format!(
            "{TRUST_CA_SETTING}\nretry.attempts = 1
            auth = {{ token_url = '{token_url}', client_id = 'a', client_secret = 'b' }}"
        );
        build_sink_config(name, &build_localhost_url(receiver), &settings)
    };
    let installation = private_authority
        .create_installation(&[
            build_unauthenticated_source_config(&["private", "public", "same-origin"]),
            build_config("private", &private_receiver),
            build_config("public", &public_receiver),
            build_config("same-origin", &token_server),
        ])
        .await;
    installation.write_file("system.pem", system_authority.root.pem());
    let server = installation.with_env("SSL_CERT_FILE", "system.pem").start_server().await;

    let event_id = post_webhook_event(&server, "{}").await;
    wait_for_delivery(&server, &event_id, "private", "delivered").await;
    assert_eq!(private_receiver.requests()[0].header("authorization"), "Bearer abc");
    for (sink_name, expected_kind) in [("public", "tls"), ("same-origin", "auth")] {
        let delivery = wait_for_delivery(&server, &event_id, sink_name, "dead").await;
        assert_eq!(delivery["recentAttempts"][0]["errorKind"], expected_kind, "{delivery}");
    }
}

#[tokio::test]
async fn sends_configured_header_case_and_accepts_irregular_response_headers() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let settings = "headers = { X-API-key = 'a' }\nsignature = { header = 'X-HMAC-SHA256' }";
    let server = TestServer::start(&build_single_route_config(&url, settings)).await;
    let event_id = post_webhook_event(&server, "{}").await;

    let (mut stream, _) = timeout(TIMEOUT, listener.accept()).await.unwrap().unwrap();
    let head = read_http_head(&mut stream).await;
    for name in ["Content-Length", "X-API-key", "X-HMAC-SHA256", "X-Event-Id", "webhook-id"] {
        assert!(head.contains(&format!("\r\n{name}: ")), "{name}: {head}");
    }
    let headers = "Cache-Control : no-store\r\n".repeat(101);
    let response = format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: 0\r\n\r\n");
    stream.write_all(response.as_bytes()).await.unwrap();
    assert_eq!(wait_for_delivery(&server, &event_id, "out", "delivered").await["attempts"], 1);
}

#[tokio::test]
async fn reuses_connections_and_does_not_count_a_closed_one_as_an_attempt() {
    let (server, receiver) = start_server_and_receiver("concurrency = 2").await;
    for number in 0..30 {
        post_webhook_event(&server, number).await;
    }
    server.wait_for_stats(json!({ "delivered": 30 })).await;
    let peers: HashSet<_> =
        receiver.requests().iter().map(|request| request.peer_address).collect();
    assert!(peers.len() <= 2, "{peers:?}");

    receiver
        .respond_with(move |request| if peers.contains(&request.peer_address) { 0 } else { 200 });
    let event_id = post_webhook_event(&server, "{}").await;
    assert_eq!(wait_for_delivery(&server, &event_id, "out", "delivered").await["attempts"], 1);
}

#[tokio::test]
async fn delivers_to_ipv6_address() {
    if TcpListener::bind("[::1]:0").await.is_err() {
        return eprintln!("skipped: this machine has no IPv6 loopback");
    }
    let receiver = MockReceiver::start_at("[::1]:0", None).await;
    let server = TestServer::start(&build_single_route_config(&receiver.url("/"), "")).await;
    post_webhook_event(&server, "{}").await;
    assert_eq!(receiver.wait_for_requests(1).await[0].header("host"), receiver.address.to_string());
}

#[tokio::test]
async fn https_goes_through_the_proxy_unless_no_proxy_lists_the_host() {
    let authority = TestCertificateAuthority::new();
    let proxied_receiver = authority.start_receiver("localhost", false).await;
    let direct_receiver = authority.start_receiver("127.0.0.1", false).await;
    let (proxy_address, request_heads) = start_proxy(&proxied_receiver).await;
    let installation = authority
        .create_installation(&[
            build_unauthenticated_source_config(&["proxied", "direct"]),
            build_sink_config("proxied", &build_localhost_url(&proxied_receiver), TRUST_CA_SETTING),
            build_sink_config("direct", &direct_receiver.url("/"), TRUST_CA_SETTING),
        ])
        .await;
    let installation =
        installation.with_env("HTTPS_PROXY", &format!("http://me:pass@{proxy_address}"));
    let server = installation.with_env("NO_PROXY", "example.com, 127.0.0.1").start_server().await;

    post_webhook_event(&server, "{}").await;
    server.wait_for_stats(json!({ "delivered": 2 })).await;
    let request_heads = request_heads.lock();
    assert_eq!(request_heads.len(), 1);
    assert!(
        request_heads[0]
            .starts_with(&format!("CONNECT localhost:{} ", proxied_receiver.address.port()))
    );
    assert!(request_heads[0].contains("Basic bWU6cGFzcw=="), "{request_heads:?}");
}

#[tokio::test]
async fn proxy_receives_only_addresses_allowed_by_the_address_filter() {
    let authority = TestCertificateAuthority::new();
    let receiver = authority.start_receiver("localhost", false).await;
    let (proxy_address, request_heads) = start_proxy(&receiver).await;
    let installation =
        authority.create_installation(&[build_unauthenticated_source_config(&[])]).await;
    let installation =
        installation.with_env("HTTPS_PROXY", &proxy_address).with_env("SSL_CERT_FILE", "ca.pem");
    let server = installation.start_server().await;
    let ingest_request =
        json!({ "url": build_localhost_url(&receiver), "secret": SECRET, "payload": {} });

    let event_id = expect_string(
        &server.post("/ingest", ingest_request.clone()).await.expect_status(202)["id"],
    );
    assert_eq!(
        wait_for_delivery(&server, &event_id, "ingest", "dead").await["reason"],
        "address-blocked"
    );
    assert!(request_heads.lock().is_empty());

    server.reload_config("ingest.allow_networks = ['127.0.0.1']").await;
    server.post("/ingest", ingest_request).await.expect_status(202);
    receiver.wait_for_requests(1).await;
    assert!(request_heads.lock()[0].starts_with(&format!("CONNECT {} ", receiver.address)));
}
