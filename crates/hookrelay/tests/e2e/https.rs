//! Tests HTTPS listeners that are configured with certificate files.

use std::{os::unix::fs::symlink, process::Output};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use reqwest::{Client, tls::TlsInfo};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    cluster::nodes::assert_failure_contains,
    harness::{ADMIN_TOKEN, Installation, TIMEOUT, TestResponse, TestServer, wait_until},
    operations::assert_doctor_finding,
};

const HOST: &str = "hooks.example.com";
const TLS_CONFIG: &str = "tls = { cert = { file = 'cert.pem' }, key = { file = 'key.pem' } }\n";
const SHOP_CONFIG: &str = "sources.shop = { unauthenticated = true, sinks = ['log'] }
                    sinks.log.type = 'log'\n";

pub struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

pub struct IssuedCertificate {
    pub chain_pem: String,
    pub key_pem: String,
    leaf_der: Vec<u8>,
}

impl CertificateAuthority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "Test CA");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn issue_certificate(&self, host: &str, expiry_year: i32) -> IssuedCertificate {
        let (mut params, key_pair) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = date_time_ymd(expiry_year, 1, 1);
        let leaf_certificate = params.signed_by(&key_pair, &self.0).unwrap();
        IssuedCertificate {
            chain_pem: leaf_certificate.pem() + &self.0.pem(),
            key_pem: key_pair.serialize_pem(),
            leaf_der: leaf_certificate.der().to_vec(),
        }
    }

    /// Builds a client that trusts only this CA and resolves `host` to loopback.
    pub fn build_client(&self, host: &str) -> Client {
        let root_certificate = reqwest::Certificate::from_der(self.0.der()).unwrap();
        let client = Client::builder().no_proxy().tls_certs_only([root_certificate]).tls_info(true);
        let client = client.resolve(host, ([127, 0, 0, 1], 0).into()).timeout(TIMEOUT);
        client.redirect(reqwest::redirect::Policy::none()).build().unwrap()
    }

    /// Returns the leaf certificate that `address` presents to a new connection.
    async fn fetch_peer_certificate(&self, address: &str) -> Vec<u8> {
        let response =
            self.build_client(HOST).get(build_https_url(address, "/health")).send().await.unwrap();
        response.extensions().get::<TlsInfo>().unwrap().peer_certificate().unwrap().into()
    }
}

fn build_https_url(address: &str, path: &str) -> String {
    format!("https://{}{path}", address.replace("127.0.0.1", HOST))
}

async fn create_installation(certificate: &IssuedCertificate, extra_config: &str) -> Installation {
    let installation =
        Installation::new().await.with_config(&format!("{TLS_CONFIG}{SHOP_CONFIG}{extra_config}"));
    installation.write_file("cert.pem", &certificate.chain_pem);
    installation.write_file("key.pem", &certificate.key_pem);
    installation
}

fn expect_success_stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn get_open_signals_json(server: &TestServer) -> String {
    let status_json =
        expect_success_stdout(server.installation.run_command(&["status", "--json"]).await);
    serde_json::from_str::<Value>(&status_json).unwrap()["signals"].to_string()
}

#[tokio::test]
async fn serves_hooks_api_and_dashboard_and_rejects_plain_http() {
    let authority = CertificateAuthority::new();
    let server = create_installation(&authority.issue_certificate(HOST, 2200), "")
        .await
        .start_server()
        .await;
    let (client, build_url) =
        (authority.build_client(HOST), |path: &str| build_https_url(&server.address, path));

    let body = "x".repeat(1 << 20);
    let intake_response =
        TestResponse::send(client.post(build_url("/hooks/shop")).body(body.clone()))
            .await
            .expect_status(200);
    let raw_url =
        build_url(&format!("/events/{}/raw", intake_response["eventId"].as_str().unwrap()));
    assert!(TestResponse::send(client.get(raw_url).bearer_auth(ADMIN_TOKEN)).await.body == body);

    let login_request =
        client.post(build_url("/admin/login")).header("sec-fetch-site", "same-origin");
    let login_response =
        TestResponse::send(login_request.body(format!("token={ADMIN_TOKEN}"))).await;
    assert!(login_response.headers["set-cookie"].to_str().unwrap().contains("; Secure"));
    let page =
        TestResponse::send(client.get(build_url("/admin/sources/shop")).bearer_auth(ADMIN_TOKEN))
            .await;
    assert!(str::from_utf8(&page.body).unwrap().contains(&build_url("/hooks/shop")));

    server.post_webhook("/hooks/shop", &[], "plaintext").await.expect_error(400, "https_required");
    let events = TestResponse::send(client.get(build_url("/events")).bearer_auth(ADMIN_TOKEN))
        .await
        .expect_status(200);
    assert_eq!(events.as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn reloads_valid_certificate_and_keeps_old_one_on_error() {
    let authority = CertificateAuthority::new();
    let [old_certificate, new_certificate] =
        [(); 2].map(|()| authority.issue_certificate(HOST, 2200));
    let server = create_installation(&old_certificate, "").await.start_server().await;
    let (installation, persistent_client) = (&server.installation, authority.build_client(HOST));
    let post_webhook = || {
        TestResponse::send(
            persistent_client.post(build_https_url(&server.address, "/hooks/shop")).body("{}"),
        )
    };
    post_webhook().await.expect_status(200);

    installation.write_file("cert.pem", &new_certificate.chain_pem);
    server.wait_for_log_value("problem", "tls.key:").await;
    assert!(get_open_signals_json(&server).await.contains("config-rejected"));
    assert_eq!(authority.fetch_peer_certificate(&server.address).await, old_certificate.leaf_der);

    // Truncate only the CA certificate: the leaf is intact and matches the key.
    installation.write_file(
        "cert.pem",
        &new_certificate.chain_pem[..new_certificate.chain_pem.len() - 100],
    );
    installation.write_file("key.pem", &new_certificate.key_pem);
    server.wait_for_log_value("problem", "tls.cert:").await;
    assert_eq!(authority.fetch_peer_certificate(&server.address).await, old_certificate.leaf_der);

    installation.write_file(
        "cert2.pem",
        format!("\u{feff}{}", new_certificate.chain_pem.replace('\n', "\r\n")),
    );
    symlink("cert2.pem", installation.path("link")).unwrap();
    std::fs::rename(installation.path("link"), installation.path("cert.pem")).unwrap();
    let poll_signal_resolved =
        async || (!get_open_signals_json(&server).await.contains("config-rejected")).then_some(());
    wait_until("the signal to resolve", poll_signal_resolved).await;
    assert_eq!(authority.fetch_peer_certificate(&server.address).await, new_certificate.leaf_der);
    post_webhook().await.expect_status(200);

    installation.write_file("hookrelay.toml", SHOP_CONFIG);
    server.wait_for_log_value("problem", "restart").await;
    assert_eq!(authority.fetch_peer_certificate(&server.address).await, new_certificate.leaf_der);
    assert!(!server.log().contains(new_certificate.key_pem.lines().nth(1).unwrap()));
}

#[tokio::test]
async fn stalled_handshakes_time_out_without_blocking_other_clients() {
    let authority = CertificateAuthority::new();
    let installation = create_installation(&authority.issue_certificate(HOST, 2200), "").await;
    let server = installation.with_env("HOOKRELAY_LOG", "debug").start_server().await;
    let mut stalled_connections = Vec::new();
    for handshake_prefix in [&b""[..], b"\x16\x03\x01\x02\x00\x01"] {
        stalled_connections.push(TcpStream::connect(&server.address).await.unwrap());
        stalled_connections.last_mut().unwrap().write_all(handshake_prefix).await.unwrap();
    }
    authority.fetch_peer_certificate(&server.address).await;
    assert!(server.list_log_values("peer").is_empty(), "a handshake failed before its timeout");
    for mut stream in stalled_connections {
        assert_eq!(timeout(TIMEOUT, stream.read(&mut [0])).await.unwrap().unwrap(), 0);
    }
    server.wait_for_log_value("error", "timed out").await;
}

#[tokio::test]
async fn local_commands_work_with_an_expired_certificate_for_a_public_host() {
    let certificate = CertificateAuthority::new().issue_certificate(HOST, 2001);
    let installation =
        create_installation(&certificate, "").await.with_env("HOOKRELAY_LISTEN", "0.0.0.0:0");
    let server = installation.start_server().await;
    let public_url = format!("https://{}", server.address.replace("0.0.0.0", HOST));

    expect_success_stdout(installation.run_command(&["send", "shop"]).await);
    assert!(
        expect_success_stdout(installation.run_command(&["events", "list"]).await).contains("shop")
    );
    assert!(
        expect_success_stdout(installation.run_command(&["login"]).await)
            .starts_with(&format!("{public_url}/admin/login#"))
    );
    let doctor_report =
        String::from_utf8(installation.run_command(&["doctor"]).await.stdout).unwrap();
    assert_doctor_finding(&doctor_report, "ok", "relay", "running");
    assert_doctor_finding(&doctor_report, "FAILED", "tls", "2001-01-01");
}

#[tokio::test]
async fn server_flag_verifies_certificate() {
    let authority = CertificateAuthority::new();
    let installation =
        create_installation(&authority.issue_certificate("localhost", 2200), "").await;
    installation.write_file("ca.pem", authority.0.pem());
    installation.write_file("other.pem", CertificateAuthority::new().0.pem());
    let server = installation.clone().with_env("SSL_CERT_FILE", "ca.pem").start_server().await;
    let server_url = format!("https://{}", server.address.replace("127.0.0.1", "localhost"));
    server.reload_config(&format!("public_url = '{server_url}'\n{TLS_CONFIG}{SHOP_CONFIG}")).await;

    let run_status_command = async |ca_file, server_url: &str| {
        let remote_installation = installation.clone().with_env("HOOKRELAY_TOKEN", ADMIN_TOKEN);
        remote_installation
            .with_env("SSL_CERT_FILE", ca_file)
            .run_command(&["status", "--server", server_url])
            .await
    };
    assert!(
        expect_success_stdout(run_status_command("ca.pem", &server_url).await).contains("shop")
    );
    let get_stderr = |output: Output| String::from_utf8(output.stderr).unwrap();
    assert!(get_stderr(run_status_command("other.pem", &server_url).await).contains("certificate"));
    assert!(get_stderr(run_status_command("ca.pem", &server.url("")).await).contains("https://"));

    let doctor_report = expect_success_stdout(installation.run_command(&["doctor"]).await);
    assert_doctor_finding(&doctor_report, "ok", "tls", "2200-01-01");
    assert_doctor_finding(&doctor_report, "ok", "public_url", &server_url);
}

#[tokio::test]
async fn admin_listener_uses_shared_separate_or_no_certificate() {
    let authority = CertificateAuthority::new();
    let [public_certificate, admin_certificate] =
        [(); 2].map(|()| authority.issue_certificate(HOST, 2200));
    let admin_tls_config = format!(
        "admin_tls = {{ cert = {:?}, key = {:?} }}",
        admin_certificate.chain_pem, admin_certificate.key_pem
    );
    for (setting, expected_certificate) in [
        ("", Some(&public_certificate)),
        (&admin_tls_config, Some(&admin_certificate)),
        ("admin_tls = false", None),
    ] {
        let installation = create_installation(
            &public_certificate,
            &format!("admin_listen = '127.0.0.1:0'\n{setting}"),
        )
        .await;
        let server = installation.start_server().await;
        assert_eq!(
            authority.fetch_peer_certificate(&server.address).await,
            public_certificate.leaf_der
        );
        let login_url = expect_success_stdout(installation.run_command(&["login"]).await);
        let (scheme, after_scheme) = login_url.split_once("://").unwrap();
        assert_eq!(scheme, if expected_certificate.is_some() { "https" } else { "http" });
        if let Some(certificate) = expected_certificate {
            assert_eq!(
                authority.fetch_peer_certificate(after_scheme.split('/').next().unwrap()).await,
                certificate.leaf_der
            );
        }
    }

    let output =
        Installation::new_sqlite().with_config(&admin_tls_config).run_command(&["serve"]).await;
    assert_failure_contains(output, &["`admin_tls`", "`admin_listen`"]);
}
