use hookrelay_sinks::MailSecurity::{Plain, StartTls, Tls};
use mail_parser::MessageParser;
use serde_json::json;

use crate::support::{DELIVERY_ID, build_event, build_sink, build_sink_with_overrides, expect_str};

#[test]
fn email_has_envelope_headers_and_text_and_html_parts() {
    let mut event = build_event("漢字 🎉\r\nBcc: eve@example.com", "Hello **you**\n.\n");
    let email = event.render_email(&*build_sink("smtp"));
    assert_eq!(email.from, "relay@example.com");
    assert_eq!(email.to, ["ann@example.com", "bo@example.org"]);

    let parsed_message = MessageParser::default().parse(&email.data).unwrap();
    assert_eq!(parsed_message.subject(), Some("漢字 🎉 Bcc: eve@example.com"));
    assert_eq!(parsed_message.message_id().unwrap(), format!("{DELIVERY_ID}-0@example.com"));
    assert_eq!(parsed_message.date().unwrap().to_rfc3339(), "2027-01-15T08:00:00Z");
    assert_eq!(parsed_message.to().unwrap().iter().count(), 2);
    assert!(parsed_message.body_text(0).unwrap().contains("Hello you\r\n.\r\n"));
    assert!(parsed_message.body_html(0).unwrap().contains("Hello <b>you</b>"));

    // Mailboxes deduplicate by message id, so a replay needs a new one.
    event.generation = 1;
    assert!(
        expect_str(&event.render_as_json("smtp")["data"]).contains(&format!("<{DELIVERY_ID}-1@"))
    );
}

#[test]
fn title_is_not_decoded_as_mime_encoded_word() {
    let rendered = build_event("=?utf-8?q?a=0D=0Ab?=", "").render_as_json("smtp");
    assert_eq!(expect_str(&rendered["subject"]).replace('\u{200b}', ""), "=?utf-8?q?a=0D=0Ab?=");
}

#[test]
fn url_scheme_determines_security_and_port() {
    for (url, host, port, security) in [
        ("smtps://Mail.Test", "mail.test", 465, Tls),
        (" SMTP://mail.test/ ", "mail.test", 587, StartTls),
        ("smtp+plain://[::1]:2525", "::1", 2525, Plain),
        ("smtp+plain://127.0.0.1", "127.0.0.1", 25, Plain),
    ] {
        let server = build_event("T", "")
            .render_email(&*build_sink_with_overrides("smtp", json!({ "url": url })).unwrap())
            .server;
        assert_eq!((&*server.host, server.port, server.security), (host, port, security));
        assert_eq!(server.credentials, None);
    }
}

#[test]
fn credentials_are_read_from_url_or_settings() {
    for overrides in [
        json!({ "url": "smtp://me%40example.com:p%2Fw%20d@mail.test" }),
        json!({ "url": "smtp://me@example.com:p%2Fw%20d@mail.test" }),
        json!({ "url": "smtp://mail.test", "username": "me@example.com", "password": "p/w d" }),
    ] {
        let email = build_event("T", "")
            .render_email(&*build_sink_with_overrides("smtp", overrides).unwrap());
        let (user, password) = email.server.credentials.unwrap();
        assert_eq!((&*user, password.expose()), ("me@example.com", "p/w d"));
    }
}

#[test]
fn recipients_can_be_comma_separated() {
    let to = " a@example.com ,\"Doe, Jo\" <jo@example.com>,a@example.com, ";
    let resend = build_sink_with_overrides("resend", json!({ "to": to })).unwrap();
    let rendered: serde_json::Value =
        serde_json::from_slice(build_event("T", "").render_request(&*resend).body()).unwrap();
    assert_eq!(rendered["to"], json!(["a@example.com", "\"Doe, Jo\" <jo@example.com>"]));
}
