//! Runs real reverse proxies in front of the relay, with the example configs.

use std::{fs::File, net::SocketAddr};

use tokio::{net::TcpStream, process::Command};

use super::read_with_replacements;
use crate::{
    harness::{ADMIN_TOKEN, TestResponse, TestServer, wait_until},
    https::CertificateAuthority,
    providers::find_free_address,
};

const HOST: &str = "hooks.example.com";
const SLUG: &str = "a-slug-of-22-characters";

struct Fixture {
    server: TestServer,
    authority: CertificateAuthority,
    proxy_address: SocketAddr,
}

impl Fixture {
    async fn new() -> Self {
        let slug_hash =
            hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, SLUG.as_ref()));
        let config = format!(
            "trusted_proxies = ['127.0.0.1']
            sources.shop = {{ scheme = 'bearer', header = 'shop_token', secret = 'a secret' }}
            sources.private.slug_hash = '{slug_hash}'
            sources.office = {{ unauthenticated = true, allow_from = ['192.0.2.1'] }}"
        );
        let (server, authority) = (TestServer::start(&config).await, CertificateAuthority::new());
        let certificate = authority.issue_certificate(HOST, 2200);
        server.installation.write_file("fullchain.pem", certificate.chain_pem);
        server.installation.write_file("privkey.pem", certificate.key_pem);
        Self { server, authority, proxy_address: find_free_address() }
    }

    async fn assert_proxies_only_hooks(&self, program: &str, arguments: &[&str]) {
        let (installation, mut proxy_command) = (&self.server.installation, Command::new(program));
        proxy_command
            .args(arguments)
            .current_dir(installation.path(""))
            .env_clear()
            .env("HOME", installation.path(""));
        proxy_command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        proxy_command
            .stderr(File::create(installation.path("proxy.log")).unwrap())
            .kill_on_drop(true);
        let mut proxy_process =
            proxy_command.spawn().expect("cannot start the proxy; run scripts/test to install it");
        let read_log = || std::fs::read_to_string(installation.path("proxy.log")).unwrap();
        wait_until(program, async || {
            assert!(proxy_process.try_wait().unwrap().is_none(), "{}", read_log());
            TcpStream::connect(self.proxy_address).await.ok()
        })
        .await;

        let client = self.authority.build_client(HOST);
        let build_url = |path: &str| format!("https://{HOST}:{}{path}", self.proxy_address.port());
        let body = "é".repeat(1 << 20);
        let large_request = client.post(build_url("/hooks/shop")).header("shop_token", "a secret");
        let intake_response =
            TestResponse::send(large_request.body(body.clone())).await.expect_status(200);
        let raw_path = format!("/events/{}/raw", intake_response["eventId"].as_str().unwrap());
        assert!(self.server.get(&raw_path).await.body == body);
        TestResponse::send(client.post(build_url(&format!("/hook/generic/{SLUG}"))).body("{}"))
            .await
            .expect_status(200);
        TestResponse::send(client.get(build_url("/health"))).await.expect_status(200);
        assert!(!read_log().contains(SLUG));

        let spoofed_request =
            client.post(build_url("/hooks/office")).header("x-forwarded-for", "192.0.2.1");
        TestResponse::send(spoofed_request.body("{}")).await.expect_status(403);
        for path in ["/events", "/admin/login", "/metrics"] {
            let response =
                TestResponse::send(client.get(build_url(path)).bearer_auth(ADMIN_TOKEN)).await;
            assert_eq!(response.status, 404, "{path}");
        }
    }
}

#[tokio::test]
async fn nginx_proxies_only_hook_routes() {
    let fixture = Fixture::new().await;
    let site_config = read_with_replacements(
        "deploy/nginx.conf",
        &[
            ("127.0.0.1:8080", &fixture.server.address),
            ("listen 443", &format!("listen {}", fixture.proxy_address)),
            ("/etc/letsencrypt/live/hooks.example.com/", ""),
        ],
    );
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temp_paths = temp_paths.map(|name| format!("{name}_temp_path {name};\n")).concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; events {{}}\n\
         http {{ access_log proxy.log; {temp_paths}{site_config} }}"
    );
    fixture.server.installation.write_file("nginx.conf", config);
    fixture
        .assert_proxies_only_hooks("nginx", &["-p", ".", "-c", "nginx.conf", "-e", "stderr"])
        .await;
}

#[tokio::test]
async fn caddy_proxies_only_hook_routes() {
    let fixture = Fixture::new().await;
    let site_header = format!(
        "{HOST}:{} {{\nbind 127.0.0.1\ntls fullchain.pem privkey.pem",
        fixture.proxy_address.port()
    );
    let site_config = read_with_replacements(
        "deploy/Caddyfile",
        &[("127.0.0.1:8080", &fixture.server.address), ("hooks.example.com {", &site_header)],
    );
    fixture
        .server
        .installation
        .write_file("Caddyfile", format!("{{\nadmin off\nauto_https off\n}}\n{site_config}"));
    fixture.assert_proxies_only_hooks("caddy", &["run"]).await;
}
