//! Generates status page emails and sends them with a minimal SMTP client.

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::{connection::Connection, orders::generate_words};

pub const EMAIL_BASE_ADDRESS: &str = "relay@mail.example";
pub const EMAIL_SLUG: &str = "00112233445566778899aabbccddeeff";
const MESSAGE_BYTES: usize = 10_000;

/// Returns a raw message without a Message-ID header, and the expected body of its event
/// description.
pub fn generate_message(rng: &mut Rng, attachment_bytes: usize) -> (Vec<u8>, String) {
    let (mut lines, mut html) = (Vec::new(), String::new());
    while html.len() + lines.iter().map(String::len).sum::<usize>() < MESSAGE_BYTES - 900 {
        let line = generate_words(rng, 8);
        html += &format!("<tr><td style=3D\"padding:4px;color:#333\">=\r\n{line}</td></tr>\r\n");
        lines.push(line);
    }
    let (subject, plain_text) = (generate_words(rng, 6), lines.join("\r\n"));
    let link = format!("https://track.example/c/{:x}", rng.u64(..));
    let mut raw_message = format!(
        "From: Status <noreply@status.example>\r\nTo: {to}\r\nSubject: {subject}\r\n\
         Date: Sat, 2 Jan 2027 10:00:00 +0000\r\nMIME-Version: 1.0\r\n\
         Content-Type: multipart/mixed; boundary=outer\r\n\r\n--outer\r\n\
         Content-Type: multipart/alternative; boundary=inner\r\n\r\n--inner\r\n\
         Content-Type: text/plain; charset=utf-8\r\n\r\n{plain_text}\r\nView incident {link}\r\n--inner\r\n\
         Content-Type: text/html; charset=utf-8\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n\
         <table>{html}</table><a href=3D\"{link}\">View incident</a>\r\n--inner--\r\n",
        to = format_recipient_address(),
    );
    if attachment_bytes > 0 {
        raw_message +=
            "--outer\r\nContent-Type: image/jpeg\r\nContent-Transfer-Encoding: base64\r\n\r\n";
        for _ in 0..attachment_bytes / 78 {
            raw_message.extend((0..76).map(|_| rng.alphanumeric()).chain("\r\n".chars()));
        }
    }
    ((raw_message + "--outer--\r\n").into(), lines.join("\n") + "\nView incident")
}

fn format_recipient_address() -> String {
    EMAIL_BASE_ADDRESS.replace('@', &format!("+{EMAIL_SLUG}@"))
}

pub async fn send_ehlo(connection: &mut Connection) -> Result<()> {
    ensure!(connection.read_smtp_code().await? == 220, "the SMTP greeting was not 220");
    connection.write_message(b"EHLO bench.example\r\n").await?;
    ensure!(connection.read_smtp_code().await? == 250, "the response to EHLO was not 250");
    Ok(())
}

/// Pipelines MAIL, RCPT and DATA as mail servers do, sends `data`, and returns the final response
/// code.
pub async fn send_message(connection: &mut Connection, data: &[u8]) -> Result<u16> {
    let (size, to) = (data.len(), format_recipient_address());
    let envelope =
        format!("MAIL FROM:<noreply@status.example> SIZE={size}\r\nRCPT TO:<{to}>\r\nDATA\r\n");
    connection.write_message(envelope.as_bytes()).await?;
    for expected in [250, 250, 354] {
        ensure!(
            connection.read_smtp_code().await? == expected,
            "the relay rejected the SMTP envelope: expected code {expected}"
        );
    }
    connection.write_message(data).await?;
    connection.read_smtp_code().await
}
