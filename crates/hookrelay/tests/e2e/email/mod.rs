//! Inbound email: intake over SMTP and HTTP, and delivery to sinks.

mod clients;
mod dialogues;
mod forwarders;
mod listener;
mod postfix;
mod sinks;

use std::process::{Output, Stdio};

use hookrelay_model::hash_parts;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
    process::Command,
    time::timeout,
};

use crate::harness::{MockReceiver, TIMEOUT, TestServer};

const INTEGRATIONS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../integrations");
const MANUAL: &str = include_str!("../../../../../docs/email.md");
const TOKEN: &str = "0123456789abcdef0123456789abcdef";
const OTHER_TOKEN: &str = "fedcba9876543210fedcba9876543210";
const SENDER: &str = "noreply@status.example";

fn build_email_address(token: &str) -> String {
    format!("relay+{token}@mail.example")
}

/// Returns a config with the SMTP listener, extended by `smtp_settings`, and the sink `hook`.
fn build_config(receiver: &MockReceiver, smtp_settings: &str) -> String {
    format!(
        "[smtp]\nlisten = '127.0.0.1:0'\naddress = 'Relay@mail.example'\n{smtp_settings}\n\
         [sinks.hook]\ntype = 'webhook'\nurl = '{}'\nsecret = 'a secret for tests'\n",
        receiver.url("/")
    )
}

fn build_source_config(name: &str, token: &str, settings: &str) -> String {
    let slug_hash = hex::encode(hash_parts(&[token.as_bytes()]));
    format!(
        "[sources.{name}]\nprovider = 'email'\nslug_hash = '{slug_hash}'\nsinks = ['hook']\n{settings}\n"
    )
}

/// Starts a server with the single source `status`, extended by `source_settings`.
async fn start_server(source_settings: &str) -> (TestServer, MockReceiver) {
    let receiver = MockReceiver::start().await;
    let config =
        build_config(&receiver, "") + &build_source_config("status", TOKEN, source_settings);
    (TestServer::start(&config).await, receiver)
}

fn build_message(subject: &str) -> String {
    format!(
        "From: {SENDER}\r\nTo: {}\r\nSubject: {subject}\r\nMessage-ID: <1@status.example>\r\n\r\nText\r\n",
        build_email_address(TOKEN)
    )
}

/// Asserts that request number `index` has `subject`, and a text with non-ASCII letters and a line
/// that needs dot-stuffing.
async fn assert_delivered(receiver: &MockReceiver, index: usize, subject: &str) {
    let body = receiver.wait_for_requests(index + 1).await[index].json();
    assert_eq!((&body["title"], &body["body"]), (&json!(subject), &json!("Zażółć\n.\nDone")));
}

async fn run_with_stdin(command: &mut Command, stdin: &str) -> Output {
    command.env("no_proxy", "*").kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .expect("cannot start the command; run scripts/test to install the test tools");
    // The process may exit without reading stdin.
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).await.ok();
    timeout(TIMEOUT, child.wait_with_output()).await.unwrap().unwrap()
}

struct SmtpClient(BufReader<TcpStream>);

impl SmtpClient {
    async fn connect(server: &TestServer) -> Self {
        Self::connect_to(&server.get_smtp_address()).await
    }

    async fn connect_to(address: &str) -> Self {
        Self(BufReader::new(TcpStream::connect(address).await.unwrap()))
    }

    async fn connect_with_ehlo(server: &TestServer) -> Self {
        let mut client = Self::connect(server).await;
        assert_eq!(
            (client.read_reply_code().await, client.send_command("EHLO test").await),
            (220, 250)
        );
        client
    }

    /// Returns the code of the next reply, or 0 if the server closed the connection.
    async fn read_reply_code(&mut self) -> u16 {
        loop {
            let mut line = String::new();
            timeout(TIMEOUT, self.0.read_line(&mut line)).await.unwrap().unwrap();
            if line.get(3..4) != Some("-") {
                return line.get(..3).map_or(0, |code| code.parse().unwrap());
            }
        }
    }

    async fn send_command(&mut self, line: &str) -> u16 {
        self.0.write_all(format!("{line}\r\n").as_bytes()).await.unwrap();
        self.read_reply_code().await
    }

    /// Pipelines MAIL, RCPT and DATA, and asserts that each is accepted.
    async fn begin_data(&mut self, sender: &str, tokens: &[&str]) {
        let rcpt_commands: String = tokens
            .iter()
            .map(|token| format!("RCPT TO:<{}>\r\n", build_email_address(token)))
            .collect();
        assert_eq!(
            self.send_command(&format!("MAIL FROM:<{sender}>\r\n{rcpt_commands}DATA")).await,
            250
        );
        for _ in tokens {
            assert_eq!(self.read_reply_code().await, 250);
        }
        assert_eq!(self.read_reply_code().await, 354);
    }

    async fn send_message(&mut self, tokens: &[&str], message: &str) -> u16 {
        self.begin_data(SENDER, tokens).await;
        self.send_command(&format!("{message}.")).await
    }

    /// Sends `MAIL FROM:{reverse_path}` and returns the reply code for `RCPT TO:<{recipient}>`.
    async fn try_recipient(&mut self, reverse_path: &str, recipient: &str) -> u16 {
        assert_eq!(
            (
                self.send_command("RSET").await,
                self.send_command(&format!("MAIL FROM:{reverse_path}")).await
            ),
            (250, 250)
        );
        self.send_command(&format!("RCPT TO:<{recipient}>")).await
    }
}
