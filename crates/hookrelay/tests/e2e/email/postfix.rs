//! Tests with a real Postfix, which forwards email to the relay.

use std::{fs, process::Child};

use rustix::process::{Signal, geteuid};

use super::*;
use crate::harness::{get_tool_path, wait_until};

/// A private Postfix instance on loopback.
pub struct Postfix {
    pub address: String,
    directory: tempfile::TempDir,
    /// Runs `postfix.sh`, which stops Postfix when its standard input closes.
    supervisor: Child,
}

impl Postfix {
    /// `main_cf` and `master_cf` are appended to the files of those names.
    pub async fn start(main_cf: &str, master_cf: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("extra-main.cf"), main_cf).unwrap();
        fs::write(directory.path().join("extra-master.cf"), master_cf).unwrap();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let supervisor =
            std::process::Command::new(if geteuid().is_root() { "env" } else { "sudo" })
                .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/email/postfix.sh"))
                .arg(get_tool_path("debian").canonicalize().unwrap())
                .arg(directory.path())
                .arg(address.port().to_string())
                .stdin(Stdio::piped())
                .spawn()
                .expect("cannot start postfix.sh, which needs root or sudo");
        let postfix = Self { address: address.to_string(), directory, supervisor };
        postfix.wait_for_log("daemon started").await;
        postfix
    }

    fn read_log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    async fn wait_for_log(&self, text: &str) {
        let find_text = async || self.read_log().contains(text).then_some(());
        wait_until(&format!("`{text}` in the Postfix log"), find_text).await;
    }

    async fn queue_message(&self, sender: &str, tokens: &[&str], subject: &str) {
        let mut client = SmtpClient::connect_to(&self.address).await;
        assert_eq!(client.read_reply_code().await, 220);
        assert_eq!(client.send_command("EHLO test").await, 250);
        client.begin_data(sender, tokens).await;
        let message =
            format!("From: {SENDER}\r\nSubject: {subject}\r\n\r\nZażółć\r\n..\r\nDone\r\n.");
        assert_eq!(client.send_command(&message).await, 250);
    }
}

impl Drop for Postfix {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.read_log());
        }
        // `wait` first closes standard input.
        self.supervisor.wait().ok();
    }
}

#[tokio::test]
async fn postfix_delivers_over_starttls_and_bounces_unknown_recipient() {
    let (server, receiver) = start_server("").await;
    let next_hop = server.get_smtp_address().replace("127.0.0.1", "[127.0.0.1]");
    let main_cf = format!(
        "relay_domains = mail.example\ntransport_maps = inline:{{ mail.example=smtp:{next_hop} }}\n\
         smtp_tls_security_level = encrypt\n"
    );
    let postfix = Postfix::start(&main_cf, "").await;
    postfix.queue_message(SENDER, &[OTHER_TOKEN, TOKEN], "Relayed").await;
    assert_delivered(&receiver, 0, "Relayed").await;
    postfix.wait_for_log("status=sent (250 2.0.0 OK)").await;
    postfix.wait_for_log("dsn=5.1.1, status=bounced").await;
}

#[tokio::test]
async fn documented_pipe_delivers_bounces_and_defers_under_postfix() {
    let (mut server, receiver) = start_server("").await;
    // The pipe runs as `nobody`, who may be unable to read the repository.
    let script_directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&script_directory, std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let script_path = script_directory.path().join("hookrelay-pipe");
    // A child process writes the copy, so that no concurrent fork inherits a writable descriptor.
    let mut install = Command::new("install");
    install.arg(format!("{INTEGRATIONS_DIRECTORY}/postfix/hookrelay-pipe")).arg(&script_path);
    assert!(install.status().await.unwrap().success());
    let find_documented_block = |text: &str| {
        let mut blocks = MANUAL.split("```").filter_map(|block| block.strip_prefix("text\n"));
        (blocks.find(|block| block.contains(text)).unwrap())
            .replace("/usr/local/bin/hookrelay-pipe", script_path.to_str().unwrap())
            .replace("http://127.0.0.1:8080", &server.url(""))
            .replace("mail.example.com", "mail.example")
    };
    let (main_cf, master_cf) =
        (find_documented_block("transport_maps"), find_documented_block("argv="));
    let postfix = Postfix::start(&main_cf, &master_cf).await;

    postfix.queue_message(SENDER, &[OTHER_TOKEN, TOKEN], "Piped").await;
    assert_delivered(&receiver, 0, "Piped").await;
    postfix.wait_for_log("dsn=5.1.1, status=bounced").await;
    postfix.queue_message("", &[TOKEN], "Null sender").await;
    assert_delivered(&receiver, 1, "Null sender").await;

    server.stop(Signal::TERM).await;
    postfix.queue_message(SENDER, &[TOKEN], "Deferred").await;
    postfix.wait_for_log("dsn=4.3.0, status=deferred (hookrelay cannot be reached").await;
}
