use std::{process::Stdio, time::Duration};

use bytes::Bytes;
use hookrelay_model::policy::AddressFilter;
use hookrelay_sinks::{ConnectionSettings, Outbound, SinkResponse, SinkTlsConfig};
use hookrelay_transport::{ConnectionPolicy, NetworkTransport, Proxy, Transport, TransportError};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader, Lines},
    net::{TcpListener, TcpStream},
    process::{Child, ChildStdout, Command},
    time::{Instant, timeout},
};

pub const TIMEOUT: Duration = Duration::from_secs(20);
pub const OK_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok";

pub struct Client {
    transport: NetworkTransport,
    policy: ConnectionPolicy,
    pub timeout: Duration,
}

impl Client {
    pub fn new() -> Self {
        Self::with_settings(&ConnectionSettings::default())
    }

    pub fn with_ca(ca_pem: &str) -> Self {
        let tls = Some(SinkTlsConfig { ca_pem: Some(ca_pem.into()), client_identity: None });
        Self::with_settings(&ConnectionSettings { tls, ..ConnectionSettings::default() })
    }

    pub fn with_settings(settings: &ConnectionSettings) -> Self {
        Self {
            transport: NetworkTransport::new(Proxy::default(), 16),
            policy: ConnectionPolicy::new(AddressFilter::Trusted, settings).unwrap(),
            timeout: TIMEOUT,
        }
    }

    pub async fn send(
        &self,
        request: http::Request<Bytes>,
    ) -> Result<SinkResponse, TransportError> {
        let deadline = Instant::now() + self.timeout;
        self.transport.send(Outbound::Http(request), &self.policy, deadline).await
    }

    pub async fn post(
        &self,
        url: &str,
        body_length: usize,
    ) -> Result<SinkResponse, TransportError> {
        self.send(http::Request::post(url).body(vec![b'a'; body_length].into()).unwrap()).await
    }
}

/// A TCP server whose connections the test serves itself.
pub struct RawServer {
    listener: TcpListener,
    pub url: String,
}

impl RawServer {
    pub async fn bind() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        Self { url: format!("http://{}/", listener.local_addr().unwrap()), listener }
    }

    /// Accepts a connection, and returns it with the head of its first request.
    pub async fn accept_request(&self) -> (TcpStream, String) {
        let accept_result = timeout(TIMEOUT, self.listener.accept()).await;
        let (mut stream, _) = accept_result.expect("expected a new connection").unwrap();
        stream.set_nodelay(true).unwrap();
        let head = read_request_head(&mut stream).await;
        (stream, head)
    }
}

pub async fn read_request_head(stream: &mut TcpStream) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(timeout(TIMEOUT, stream.read_u8()).await.unwrap().unwrap().into());
    }
    head
}

pub struct NodeServer {
    _process: Child,
    output_lines: Lines<BufReader<ChildStdout>>,
    pub port: u16,
}

impl NodeServer {
    /// Runs `handler_source` for each `request` and `response`. `identity` is a certificate and its
    /// key in PEM, and selects HTTPS.
    pub async fn start(handler_source: &str, identity: Option<[&str; 2]>) -> Self {
        let script = format!(
            "const [cert, key] = process.argv.slice(1);
            const server = require(cert ? 'node:https' : 'node:http')
                .createServer({{ cert, key }}, (request, response) => {{ {handler_source} }})
                .listen(0, '127.0.0.1', () => console.log(String(server.address().port)));"
        );
        let mut command = Command::new("node");
        command.args(["-e", &script, "--"]).args(identity.into_iter().flatten());
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let output_lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut server = Self { _process: process, output_lines, port: 0 };
        server.port = server.read_output_line().await.parse().unwrap();
        server
    }

    pub async fn read_output_line(&mut self) -> String {
        timeout(TIMEOUT, self.output_lines.next_line()).await.unwrap().unwrap().unwrap()
    }
}

/// Sends an empty POST with curl. Returns the status and the body, or `None` if curl fails.
pub async fn post_with_curl(url: &str, arguments: &[&str]) -> Option<(u16, Vec<u8>)> {
    let mut command = Command::new("curl");
    command.args(["--disable", "--silent", "--noproxy", "*", "--max-time", "20", "--data", ""]);
    command.args(["--write-out", "%{stderr}%{http_code}", url]).args(arguments);
    let output = command.output().await.unwrap();
    let status = str::from_utf8(&output.stderr).unwrap().parse().unwrap();
    output.status.success().then_some((status, output.stdout))
}
