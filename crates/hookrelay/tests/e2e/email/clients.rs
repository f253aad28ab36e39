//! Tests of the SMTP listener with real email clients.

use super::*;
use crate::harness::{Installation, get_tool_path};

/// Runs `send.py`. `tls_mode` is `plain`, `starttls`, or the name of a CA file to verify the server
/// with.
async fn send_with_smtplib(server: &TestServer, subject: &str, tls_mode: &str) -> Output {
    let mut python = Command::new(get_tool_path("venv/bin/python"));
    python.args(["-", &server.get_smtp_address(), &build_email_address(TOKEN), subject, tls_mode]);
    run_with_stdin(python.current_dir(server.installation.path(".")), include_str!("send.py")).await
}

/// Runs swaks against `server`. `arguments` override the defaults.
async fn send_with_swaks(server: &TestServer, arguments: &[&str]) -> Output {
    let recipient = build_email_address(&TOKEN.to_uppercase());
    let mut swaks = Command::new("swaks");
    swaks.args(["--server", &server.get_smtp_address(), "--to", &recipient]);
    swaks.args(["--helo", "test", "--from", SENDER, "--body", "Hello"]).args(arguments);
    run_with_stdin(&mut swaks, "").await
}

async fn send_with_tls12_cipher(server: &TestServer, cipher: &str) -> Output {
    send_with_swaks(server, &["--tls", "--tls-protocol", "tlsv1_2", "--tls-cipher", cipher]).await
}

#[tokio::test]
async fn swaks_delivers_with_and_without_starttls() {
    let (server, receiver) = start_server("").await;
    let argument_sets: [&[&str]; 5] = [
        &["--protocol", "SMTP"],
        &["--tls"],
        &["--pipeline", "--from", "<>"],
        &["--auth", "LOGIN", "--auth-user", "camera", "--auth-password", "any"],
        &["--tls", "--auth", "PLAIN", "--auth-user", "camera", "--auth-password", "any"],
    ];
    for (index, extra_args) in argument_sets.into_iter().enumerate() {
        let header = format!("Subject: Number {index}");
        let output = send_with_swaks(&server, &[extra_args, &["--header", &header]].concat()).await;
        assert!(output.status.success(), "{output:?}");
        let delivered_body = receiver.wait_for_requests(index + 1).await[index].json();
        assert_eq!(
            (&delivered_body["title"], &delivered_body["body"]),
            (&json!(format!("Number {index}")), &json!("Hello"))
        );
    }
}

#[tokio::test]
async fn msmtp_delivers_with_any_login_but_only_to_valid_token() {
    let (server, receiver) = start_server("").await;
    let send_with_msmtp = async |options: &[&str], token: &str| {
        let mut msmtp = Command::new(get_tool_path("debian/usr/bin/msmtp"));
        msmtp.args(["--host=127.0.0.1", "--from", SENDER, "--tls-certcheck=off"]);
        msmtp.arg(server.get_smtp_address().replace("127.0.0.1:", "--port="));
        msmtp.args(["--user=camera", "--passwordeval=echo SECRETpass"]).args(options);
        let message = format!("Subject: {}\n\nZażółć\n.\nDone\n", options.join(" "));
        run_with_stdin(msmtp.arg(build_email_address(token)), &message).await
    };
    let option_sets: [&[&str]; 4] = [
        &["--auth=off"],
        &["--auth=login"],
        &["--auth=on", "--tls=on"],
        &["--auth=plain", "--tls=on", "--tls-priorities=NORMAL:-VERS-TLS1.3:-KX-ALL:+ECDHE-RSA"],
    ];
    for (index, options) in option_sets.into_iter().enumerate() {
        let output = send_with_msmtp(options, TOKEN).await;
        assert!(output.status.success(), "{output:?}");
        assert_delivered(&receiver, index, &options.join(" ")).await;
    }
    let output = send_with_msmtp(&["--auth=login"], OTHER_TOKEN).await;
    assert!(String::from_utf8_lossy(&output.stderr).contains("550 5.1.1"), "{output:?}");
    assert!(!server.log().contains("SECRET"));
}

#[tokio::test]
async fn rsa_only_client_completes_starttls_and_unsupported_cipher_is_logged() {
    let (server, receiver) = start_server("").await;
    let certificate = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let ecdsa_setting = format!(
        "tls = {{ cert = {:?}, key = {:?} }}",
        certificate.cert.pem(),
        certificate.signing_key.serialize_pem()
    );
    for tls_setting in [&ecdsa_setting, ""] {
        let source_config = build_source_config("status", TOKEN, "");
        server.reload_config(&(build_config(&receiver, tls_setting) + &source_config)).await;
        for cipher in ["aRSA", "ECDHE-RSA-AES128-GCM-SHA256", "ECDHE-ECDSA-AES128-GCM-SHA256"] {
            let output = send_with_tls12_cipher(&server, cipher).await;
            assert!(output.status.success(), "{cipher}: {output:?}");
        }
    }
    for cipher in ["kRSA", "kDHE", "ECDHE-RSA-AES128-SHA"] {
        assert!(!send_with_tls12_cipher(&server, cipher).await.status.success(), "{cipher}");
    }
    server.wait_for_log_value("message", "STARTTLS handshake failed").await;
}

#[tokio::test]
async fn smtplib_delivers_with_and_without_starttls() {
    let (server, receiver) = start_server("").await;
    for (index, tls_mode) in ["plain", "starttls"].into_iter().enumerate() {
        let output = send_with_smtplib(&server, &format!("Gęś {tls_mode}"), tls_mode).await;
        assert!(output.status.success(), "{output:?}");
        let delivered_body = receiver.wait_for_requests(index + 1).await[index].json();
        assert_eq!(delivered_body["title"], format!("Gęś {tls_mode}"));
        assert_eq!(delivered_body["body"], "Zażółć\n.\nDone");
        let path = format!("/events/{}/attachments", delivered_body["id"].as_str().unwrap());
        let expected_attachments =
            json!([{ "name": "graf ż.png", "type": "image/png", "size": 256 }]);
        assert_eq!(server.get(&path).await.expect_status(200), expected_attachments);
    }
}

#[tokio::test]
async fn renewed_certificate_is_presented_without_restart() {
    let (installation, receiver) = (Installation::new().await, MockReceiver::start().await);
    let issue_certificate = |ca_file_name| {
        let certificate = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        installation.write_file(ca_file_name, certificate.cert.pem());
        installation.write_file("key.pem", certificate.signing_key.serialize_pem());
        installation.write_file("cert.pem", certificate.cert.pem());
    };
    issue_certificate("old.pem");
    let tls_setting = "tls = { cert = { file = 'cert.pem' }, key = { file = 'key.pem' } }";
    installation.write_file(
        "hookrelay.toml",
        build_config(&receiver, tls_setting) + &build_source_config("status", TOKEN, ""),
    );
    let server = installation.start_server().await;
    let output = send_with_smtplib(&server, "Old", "old.pem").await;
    assert!(output.status.success(), "{output:?}");

    server.trigger_reload(|| issue_certificate("new.pem")).await;
    assert!(send_with_smtplib(&server, "New", "new.pem").await.status.success());
    assert!(!send_with_smtplib(&server, "Stale", "old.pem").await.status.success());

    installation.write_file("key.pem", rcgen::KeyPair::generate().unwrap().serialize_pem());
    server.wait_for_log_value("problem", "smtp.tls.key:").await;
    assert!(send_with_smtplib(&server, "Kept", "new.pem").await.status.success());
}
