use bytes::Bytes;
use hookrelay_model::{Description, Payload, hash_parts, hmac::Encoding};
use hookrelay_providers::{
    DedupeRule, ParsedEmail, ReceiveError, ReceivedEvent, parse_route_token,
};
use proptest::{prelude::*, sample::select};
use serde_json::{Value, json};

use crate::support::*;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";

fn try_receive_email(
    settings: Value,
    sender: &str,
    raw: impl AsRef<[u8]>,
) -> Result<ReceivedEvent, ReceiveError> {
    let verifier =
        build_verifier("email", settings).with_redacted_slugs(&[hash_parts(&[TOKEN.as_bytes()])]);
    let body = Bytes::copy_from_slice(raw.as_ref());
    let request = Payload { body, ..build_payload(&[("x-envelope-from", sender)], "") };
    post_request(&verifier, &request).map(|outcome| expect_events(Ok(outcome)).remove(0))
}

fn receive_email(raw: impl AsRef<[u8]>) -> ReceivedEvent {
    let settings =
        json!({ "primary_link_labels": ["View full incident details", " OPEN  status "] });
    try_receive_email(settings, "a@example.com", raw).unwrap()
}

/// Describes the message from its stored payload alone.
fn describe_email(raw: impl AsRef<[u8]>) -> Description {
    get_description("email", &receive_email(raw).payload)
}

fn extract_links(raw: &str) -> Vec<(String, String)> {
    let links = ParsedEmail::from_stored_payload(&receive_email(raw).payload).list_links();
    links.into_iter().map(|link| (link.label, link.url)).collect()
}

fn build_multipart_alternative(plain: &str, html: &str) -> String {
    format!(
        "Subject: Outage\r\nContent-Type: multipart/alternative; boundary=b\r\n\r\n--b\r\n\r\n{plain}\
         \r\n--b\r\nContent-Type: text/html\r\n\r\n{html}\r\n--b--\r\n"
    )
}

#[test]
fn legacy_charsets_and_encoded_headers_are_decoded() {
    let polish_description = describe_email(
        b"Subject: =?ISO-8859-2?Q?Za=BF=F3=B3=E6?=\r\nDate: Sat, 2 Jan 2027 10:00:00 +0100\r\n\
          Content-Type: text/plain; charset=ISO-8859-2\r\n\r\ng\xea\xb6l\xb1 ja\xbc\xf1\r\n",
    );
    assert_eq!((&*polish_description.title, &*polish_description.body), ("Zażółć", "gęślą jaźń"));
    assert_eq!(polish_description.time.unwrap().to_string(), "2027-01-02T09:00:00.000Z");
    assert_eq!(polish_description.event_type, "email.received");

    // The second byte of 表 is a backslash.
    let japanese_description = describe_email(
        "Subject: =?Shift_JIS?B?j+GKUQ==?=\r\nContent-Type: text/plain; charset=\"Shift_JIS\"\r\n\
         Content-Transfer-Encoding: BASE64\r\n\r\nk/qWe4zqlVw=\r\n",
    );
    assert_eq!((&*japanese_description.title, &*japanese_description.body), ("障害", "日本語表"));
}

#[test]
fn missing_or_wrong_charset_is_named_in_the_payload() {
    let get_error =
        |raw: &[u8]| receive_email(raw).json.get("decoding_error").as_text().map(String::from);
    for (raw, expected_cause) in [
        (&b"Subject: a\r\n\r\nT\xfcr"[..], "declares no charset"),
        (b"Content-Type: text/plain; charset=utf-8\r\n\r\nT\xfcr", "its declared charset"),
        (b"Subject: St\xf6rung\r\n\r\na", "the subject"),
    ] {
        assert!(get_error(raw).unwrap().contains(expected_cause), "{expected_cause}");
    }
    assert_eq!(get_error("Subject: ö\r\n\r\nTür \u{fffd}".as_bytes()), None);
}

#[test]
fn html_only_email_in_nested_multiparts_becomes_text() {
    let raw = "From: \"Shop\" <shop@example.com>\nTo: a@x.example, B <b@x.example>\n\
        Content-Type: multipart/mixed; boundary=b\n\npreamble\n--b\n\
        Content-Type: multipart/related; boundary=b1\n\n--b1\n\
        Content-Type: Multipart/Alternative; boundary=b12\n\n--b12\n\
        Content-Type: text/html; charset=utf-8\nContent-Transfer-Encoding: quoted-printable\n\n\
        <head><title>No</title><style>p{x:y}</style></head><script>if(a<b)no()</script>\
        <h1>Caf=C3=A9 &amp; bar</h1><p>One\n  two<br>*three*<!-- no --></p>\
        <table><tr><td>Total</td><td>5</td></tr></table><ul><li>A<li>B</ul>\
        <a href=3D\"https://t.example/1\">Pay</a> https://t.example/2\n--b12--\n--b1\n\
        Content-Type: image/png\nContent-Transfer-Encoding: base64\n\nAAAA\n--b1--\n--b\n\
        Content-Type: text/plain\nContent-Disposition: attachment; filename*=utf-8''%C5%BC.txt\n\n\
        attached\n--b--\nepilogue";
    let description = describe_email(raw);
    assert_eq!(description.title, "(no subject)");
    assert_eq!(
        description.body,
        "Café & bar\n\nOne two\n\\*three\\*\n\nTotal 5\n\n• A\n• B\n\nPay"
    );
    let summary: Value = serde_json::from_slice(receive_email(raw).json.raw()).unwrap();
    let attachments = json!([
        { "name": null, "type": "image/png", "size": 3 },
        { "name": "ż.txt", "type": "text/plain", "size": 8 },
    ]);
    assert_eq!(summary["attachments"], attachments);
    assert_eq!(summary["to"], json!(["a@x.example", "b@x.example"]));
    assert_eq!(
        (&summary["from"], &summary["from_name"]),
        (&json!("shop@example.com"), &json!("Shop"))
    );
}

#[test]
fn attached_message_is_one_attachment_and_is_omitted_from_body() {
    for (subtype, part_headers) in [("mixed", "Content-Type: message/rfc822\n"), ("digest", "")] {
        let raw = format!(
            "Content-Type: multipart/{subtype}; boundary=b\n\n--b\n{part_headers}\nSubject: Old\n\nInner\n\
             --b\nContent-Type: text/plain\n\nOuter\n--b--"
        );
        assert_eq!(describe_email(&raw).body, "Outer");
        let attachments = json!([{ "name": null, "type": "message/rfc822", "size": 19 }]);
        assert_eq!(
            json!(ParsedEmail::from_stored_payload(&receive_email(&raw).payload).attachments()),
            attachments
        );
    }
}

#[test]
fn hidden_html_content_is_omitted() {
    for html in [
        "<head><meta charset=a>No</head>Yes",
        "<head><title>No</title><p>Yes",
        "<noscript><img src=no></noscript><svg/>Yes",
        "<div>&nbsp;&zwnj;&nbsp;&#847; &zwnj;</div>Yes",
    ] {
        assert_eq!(describe_email(build_multipart_alternative(" ", html)).body, "Yes", "{html}");
    }
}

#[test]
fn primary_link_is_selected_by_label_on_shared_tracking_host() {
    let raw = build_multipart_alternative(
        "API is down.\r\n\r\n** View full incident details: ( https://t.example/c?u=1 )\r\n\
         Unsubscribe <https://t.example/c?u=2>",
        r#"<a href="https://t.example/c?u=1"><b>View  full</b> incident DETAILS</a>
           <a href="https://t.example/c?u=2&amp;v=3"><img alt="Stop"></a><a href="mailto:a@b">Us</a>"#,
    );
    let description = describe_email(&raw);
    assert_eq!(description.url.as_deref(), Some("https://t.example/c?u=1"));
    assert_eq!(description.body, "API is down.\n\n\\*\\* View full incident details:\nUnsubscribe");
    let expected = [
        ("View full incident details", "https://t.example/c?u=1"),
        ("Unsubscribe", "https://t.example/c?u=2"),
        ("View full incident DETAILS", "https://t.example/c?u=1"),
        ("Stop", "https://t.example/c?u=2&v=3"),
    ];
    assert_eq!(extract_links(&raw), expected.map(|(label, url)| (label.into(), url.into())));
}

#[test]
fn primary_link_requires_one_distinct_url() {
    let build_anchor = |target: &str| format!(r#"<a href="{target}">Open status</a>"#);
    let get_url = |plain, html: &str| describe_email(build_multipart_alternative(plain, html)).url;
    assert_eq!(get_url("text", &build_anchor("https://a.example/")).unwrap(), "https://a.example/");
    assert_eq!(
        get_url("[Open status](https://a.example/x_(y)).", "").unwrap(),
        "https://a.example/x_(y)"
    );
    assert_eq!(
        get_url("Open status https://b.example/", &build_anchor("https://a.example/")),
        None
    );
    assert_eq!(get_url("Open status\r\nhttps://a.example/", ""), None);
    assert_eq!(get_url("Do not open status https://a.example/", ""), None);
    for invalid_url in
        ["javascript:a", "https://u:p@a.example/", &format!("https://a.example/{TOKEN}")]
    {
        assert_eq!(get_url("", &build_anchor(invalid_url)), None);
    }
}

#[test]
fn url_wrapped_by_flowed_text_is_removed_entirely() {
    let raw = "Content-Type: text/plain; format=flowed; delsp=yes\r\n\r\nSee https://a.example/lo \r\nng now";
    assert_eq!(describe_email(raw).body, "See now");
    assert_eq!(extract_links(raw), [("See".into(), "https://a.example/long".into())]);
}

#[test]
fn token_appears_only_in_raw_message() {
    let (uppercase_token, other_token) = (TOKEN.to_uppercase(), "f".repeat(32));
    let (token_prefix, token_suffix) = TOKEN.split_at(9);
    let raw = format!(
        "To: relay+{uppercase_token}@x.example\r\nCc: relay+{other_token}@x.example\r\nFrom: {TOKEN} <{TOKEN}@a.example>\r\n\
         Subject: =?utf-8?Q?For_{token_prefix}?= =?utf-8?Q?{token_suffix}?=\r\nMessage-ID: <{TOKEN}@a>\r\n\
         Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\nContent-Type: text/html\r\n\r\n\
         {token_prefix}<wbr>&shy;{token_suffix} 00{TOKEN}ff md5 d41d8cd98f00b204e9800998ecf8427e \
         <a href='https://a.example/?to=relay%2B{TOKEN}%40x'>{TOKEN}</a>\r\n\
         --b\r\nContent-Type: {TOKEN}/a; name={TOKEN}\r\n\r\n--b--"
    );
    let event =
        try_receive_email(json!({}), &format!("bounce-relay+{TOKEN}=x.example@a.example"), &raw)
            .unwrap();
    let (payload, email) = (&event.payload, ParsedEmail::from_stored_payload(&event.payload));
    assert_eq!(payload.body, raw);
    assert_eq!(event.json, get_provider("email").parse_payload(payload));
    let summary = String::from_utf8_lossy(event.json.raw());
    let parts =
        (&payload.headers, &event.provider_event_id, email.list_links(), email.attachments());
    let output =
        format!("{summary} {parts:?} {:?}", get_description("email", payload)).to_lowercase();
    assert!(!output.contains(token_suffix) && !output.contains(&other_token), "{output}");
    assert!(output.contains("for redacted") && output.contains("d41d8cd98f00b204e9800998ecf8427e"));
}

#[test]
fn route_token_follows_last_plus_in_address() {
    let parse_token = |address: String| parse_route_token(&address, "in+mail@x.example");
    assert_eq!(parse_token(format!("In+Mail+{}@X.example", TOKEN.to_uppercase())).unwrap(), TOKEN);
    for invalid_address in
        ["in+T@x.example", "in+mail+T@y.example", "in+mail+T0@x.example", "in+mail@x.example"]
    {
        assert_eq!(parse_token(invalid_address.replace('T', TOKEN)), None, "{invalid_address}");
    }
}

#[test]
fn every_sender_must_be_allowed() {
    let settings = json!({ "allowed_senders": [" @Status.example ", "Ops@a.example"] });
    let oversized_headers =
        format!("From: x@status.example\n{}From: x@b.example", "A: b\n".repeat(60_000));
    for (sender, headers, is_allowed) in [
        ("x@STATUS.example", "From: Ops <ops@A.example>\nSender: y@status.example", true),
        ("<ops@a.example>", "From: x@status.example", true),
        ("", "From: x@status.example", false),
        ("x@mail.status.example", "From: x@status.example", false),
        ("x@status.example", "From: dev@a.example", false),
        ("x@status.example", "From: \"x@status.example\" <x@b.example>", false),
        ("x@status.example", "From: x@status.example, x@b.example", false),
        ("x@status.example", "From: x@b.example\nFrom: x@status.example", false),
        ("x@status.example", "From: x@status.example\nSender: x@b.example", false),
        ("x@status.example", "From: nobody", false),
        ("x@status.example", &oversized_headers, false),
    ] {
        let error = try_receive_email(settings.clone(), sender, format!("{headers}\n\ntext")).err();
        assert_eq!(
            error,
            (!is_allowed).then_some(ReceiveError::SenderNotAllowed),
            "{sender} {headers}"
        );
    }
    for invalid_address in ["status.example", "*@a.example", "a@b, c@d", "@"] {
        let error = try_build_verifier("email", json!({ "allowed_senders": [invalid_address] }))
            .unwrap_err();
        assert_eq!(error.path, ["allowed_senders", "0"]);
    }
}

#[test]
fn duplicate_has_same_message_id_subject_and_text() {
    let get_dedupe_rule = |raw: &str| receive_email(raw).dedupe_rule;
    let original_message = "Message-ID: <1@a>\r\nSubject: Down\r\n\r\nSee https://a.example/1\r\n";
    assert_eq!(
        get_dedupe_rule(original_message),
        get_dedupe_rule(&format!("Received: by b\n{}", original_message.replace('\r', "")))
    );
    for (old, new) in [("1@a", "2@a"), ("Down", "Up"), ("example/1", "example/2")] {
        assert_ne!(
            get_dedupe_rule(original_message),
            get_dedupe_rule(&original_message.replace(old, new))
        );
    }
    let dated_message = "Date: Sat, 2 Jan 2027 10:00:00 +0000\r\n\r\nOpen";
    std::assert_matches!(get_dedupe_rule(dated_message), DedupeRule::Content(_));
    assert_ne!(
        get_dedupe_rule(dated_message),
        get_dedupe_rule(&dated_message.replace("10:", "11:"))
    );
    assert_eq!(get_dedupe_rule("Subject: Door\r\n\r\nOpen"), DedupeRule::Unique);
}

#[test]
fn message_with_another_date_html_or_attachment_is_not_a_duplicate() {
    let get_dedupe_rule = |raw: &str| receive_email(raw).dedupe_rule;
    let original_message = "Message-ID: <1@a>\nDate: Sat, 2 Jan 2027 10:00:00 +0000\nSubject: Scan\n\
        Content-Type: multipart/mixed; boundary=b\n\n\
        --b\n\nSee the attachment\n\
        --b\nContent-Type: text/html\n\n<p>One page</p>\n\
        --b\nContent-Type: application/pdf; name=a.pdf\n\nAAAA\n--b--\n";
    let original_rule = get_dedupe_rule(original_message);
    assert_eq!(original_rule, get_dedupe_rule(&format!("Received: by b\n{original_message}")));
    for (old, new) in [("10:", "11:"), ("One", "Two"), ("a.pdf", "b.pdf"), ("AAAA", "BBBB")] {
        assert_ne!(original_rule, get_dedupe_rule(&original_message.replace(old, new)), "{new}");
    }
}

#[test]
fn malformed_messages_get_fallback_description() {
    let build_nested = |content_type: &str| -> String {
        let build_level =
            |depth| format!("Content-Type: {content_type}; boundary=b{depth}\n\n--b{depth}\n");
        (0..5000).map(build_level).collect()
    };
    let unreadable_notice = "(the email could not be read)";
    for (raw, body) in [
        (b"\xff\xfe\0\x01".to_vec(), unreadable_notice),
        (b"Content-Type: multipart/mixed; boundary=absent\n\nAAAA".into(), unreadable_notice),
        (build_nested("multipart/mixed").into(), unreadable_notice),
        ("Subject:\n".repeat(100_000).into(), unreadable_notice),
        ("Content-Type: message/rfc822\n\n".repeat(50_000).into(), unreadable_notice),
        (Vec::new(), "(empty email body)"),
        (b"Alarm: door open".into(), "Alarm: door open"),
        (b"Alarm: door\nPriority: high".into(), "Alarm: door\nPriority: high"),
        (b"Subject:\n\nText".into(), "Text"),
        (b"Content-Type: multipart/mixed; boundary=b\n\n--b\nNo blank\n--b--".into(), "No blank"),
        (b"Content-Type: multipart/mixed; boundary=b\n\n--b\n\nNot closed".into(), "Not closed"),
    ] {
        let described_event = describe_event("email", &receive_email(raw).payload);
        assert_eq!(described_event.parse_failed, body == unreadable_notice);
        assert_eq!(
            (&*described_event.description.title, &*described_event.description.body),
            ("(no subject)", body)
        );
    }
    assert_eq!(describe_email("\u{feff}Subject: Saved\r\n\r\nText").title, "Saved");
    assert_eq!(describe_email("Subject: No body\r\n").title, "No body");
    assert_eq!(
        describe_email("Subject: Disk\nNo blank line: sda is full").body,
        "No blank line: sda is full"
    );
}

#[test]
fn fuzz_mutated_message_is_accepted_without_panic() {
    let seed_message = "From: =?utf-8?B?w6k=?= (c) <a@b>, G: \"x\" <c@d>;\r\nDate: 2 Jan 2027 10:00 +0100\r\n\
        Message-ID: <1@a>\r\nReceived: from a ([::1]) by b; 1 Jan 01 00:00 EST\r\n\
        Content-Type: multipart/mixed;\r\n boundary=b\r\n\r\n--b\r\n\
        Content-Type: text/html; charset=utf-7\r\nContent-Transfer-Encoding: quoted-printable\r\n\r\n\
        <a href=3D'http://a/'>Open status</a>&eacute;=C3=A9=\r\n<pre>é (https://b)\r\n--b\r\n\
        Content-Type: a/b; name*0*=utf-8''%C5; name*1=x\r\nContent-Transfer-Encoding: base64\r\n\r\n\
        w6k=\r\n--b--\r\n";
    hookrelay_fuzz::fuzz_bytes(1000, &[seed_message], |raw| {
        let body = describe_email(raw).body;
        assert!(!body.is_empty());
        body.contains("Open status")
    });
}

proptest! {
    #![proptest_config(hookrelay_fuzz::build_proptest_config(500))]

    #[test]
    fn fuzz_description_contains_no_url_or_token(
        fragments in prop::collection::vec(select(&[
            "http", "HTTPS", "s", "://", ":", "//", "https://a.example/x", "<", ">", "(", ")", " ", "\r\n",
            "é", "。", ".", "\u{200b}", "<b>", "<p>", "&#104;ttp", "--b", "0123456789abcdef", TOKEN,
        ][..]), 0..30),
        content_type in select(&["text/plain", "text/html", "multipart/mixed; boundary=b"][..]),
    ) {
        let text = fragments.concat();
        let subject = Encoding::Base64.encode(text.as_bytes());
        let event = receive_email(format!("Subject: =?utf-8?B?{subject}?=\r\nContent-Type: {content_type}\r\n\r\n{text}"));
        let Description { title, body, .. } = get_description("email", &event.payload);
        let output = format!("{title} {body} {}", String::from_utf8_lossy(event.json.raw()));
        for forbidden in ["http://", "https://", TOKEN] {
            prop_assert!(!output.to_lowercase().contains(forbidden), "{output}");
        }
    }
}
