//! Parsing of charsets, forms and XML.

use hookrelay_model::Payload;
use hookrelay_providers::Provider;
use serde_json::{Value, json};

use crate::support::*;

const CONTENT_TYPE_MULTIPART: &str = "multipart/form-data; boundary=b";

fn build_request(content_type: &str, body: impl AsRef<[u8]>) -> Payload {
    let body = body.as_ref().to_vec().into();
    Payload { body, ..build_payload(&[("content-type", content_type)], "") }
}

#[track_caller]
fn parse_body(content_type: &str, body: impl AsRef<[u8]>) -> Value {
    let json = Provider::generic().parse_payload(&build_request(content_type, body));
    serde_json::from_slice(json.raw()).expect(content_type)
}

fn encode_utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

/// Each part is the text after `name=`, and the content.
fn build_multipart(parts: &[(&str, &[u8])]) -> Vec<u8> {
    let parts = parts.iter().flat_map(|(head, content)| {
        let head = format!("--b\r\nContent-Disposition: form-data; name={head}\r\n\r\n");
        [head.as_bytes(), content, b"\r\n"].concat()
    });
    parts.chain(*b"--b--\r\n").collect()
}

#[test]
fn text_is_decoded_from_its_declared_charset() {
    let latin_part = "name\r\nContent-Type: text/plain; charset=latin1";
    let requests: [(_, Vec<u8>); _] = [
        ("application/json; charset=ISO-8859-1", b"{\"name\":\"Ren\xe9e\"}".into()),
        ("application/json; Charset=\"UTF-16BE\"", encode_utf16(r#"{"name":"Renée"}"#)),
        ("application/json; charset=utf-8", encode_utf16("\u{feff}{\"name\":\"Renée\"}")),
        ("application/x-www-form-urlencoded; charset=windows-1252", b"name=Ren%E9e".into()),
        (CONTENT_TYPE_FORM, b"name=Ren%E9e&charset=windows-1252".into()),
        (CONTENT_TYPE_FORM, b"_charset_=windows-1252&name=Ren\xe9e".into()),
        (CONTENT_TYPE_FORM, "\u{feff}charset=digits&name=Ren%C3%A9e\r\n".into()),
        (CONTENT_TYPE_MULTIPART, build_multipart(&[(latin_part, b"Ren\xe9e")])),
        (CONTENT_TYPE_MULTIPART, build_multipart(&[("name", b"Ren\xe9e"), ("charset", b"cp1252")])),
        ("text/xml; charset=latin1", b"<name>Ren\xe9e</name>".into()),
        ("text/plain", b"<?xml version='1.0' encoding='latin1'?><name>Ren\xe9e</name>".into()),
        ("application/atom+xml", encode_utf16("\u{feff}<name>Renée</name>")),
    ];
    for (content_type, body) in requests {
        assert_eq!(parse_body(content_type, &body)["name"], "Renée", "{content_type}: {body:?}");
    }
    let text_request = build_request("text/plain; charset=latin1", b"Ren\xe9e");
    assert_eq!(get_description("generic", &text_request).body, "```\nRenée\n```");
}

#[test]
fn bracketed_form_names_are_nested_beside_their_flat_keys() {
    let form = "member%5Bplan%5D=gold&tags[]=a&tags[]=b+c&rows[1][n]=y&rows[0][n]=x&ids[7]=z\
                &plain=1&plain[a]=2&odd[a=3";
    assert_eq!(
        parse_body(CONTENT_TYPE_FORM, form),
        json!({
            "member[plan]": "gold", "member": { "plan": "gold" },
            "tags[]": ["a", "b c"], "tags": ["a", "b c"],
            "rows[1][n]": "y", "rows[0][n]": "x", "rows": [{ "n": "x" }, { "n": "y" }],
            "ids[7]": "z", "ids": { "7": "z" },
            "plain": "1", "plain[a]": "2", "odd[a": "3",
        })
    );
    let description = get_description("generic", &build_request(CONTENT_TYPE_FORM, "a[b]=1"));
    assert_eq!(description.body, "```json\n{\n  \"a[b]\": \"1\"\n}\n```");
    let deep_name = format!("a{}", "[b]".repeat(100_000));
    assert_eq!(parse_body(CONTENT_TYPE_FORM, format!("{deep_name}=1")), json!({ deep_name: "1" }));
}

#[test]
fn multipart_json_part_is_parsed() {
    let body = build_multipart(&[
        ("order\r\nContent-Type: application/json", br#"{"id": 7}"#),
        ("blob; filename=\"blob\"\r\nContent-Type: application/json", b"[1]"),
        ("broken; filename=\"a.json\"\r\nContent-Type: application/json", b"{"),
        ("photo; filename=\"a.png\"\r\nContent-Type: image/png", b"\x89\xff"),
        ("note", b"[2]"),
    ]);
    assert_eq!(
        parse_body(CONTENT_TYPE_MULTIPART, body),
        json!({
            "order": { "id": 7 }, "blob": [1], "broken": "a.json", "photo": "a.png", "note": "[2]",
        })
    );
}

#[test]
fn xml_is_parsed_as_a_tree() {
    let xml = r#"<?xml version="1.0"?><!DOCTYPE order SYSTEM "order.dtd">
        <s:order xmlns:s="urn:shop" s:id="7 &amp; 8"><!-- a comment -->
          <type>order.paid</type>
          <total currency="EUR"> 12.50 </total>
          <item>A &lt; B&#233;</item><item><![CDATA[<b>]]></item><note/>
        </s:order>"#;
    assert_eq!(
        parse_body("application/xml", xml),
        json!({ "order": {
            "@id": "7 & 8", "type": "order.paid", "item": ["A < Bé", "<b>"], "note": "",
            "total": { "@currency": "EUR", "#text": "12.50" },
        } })
    );
    let description = get_description("generic", &build_request("text/xml", xml));
    assert_eq!(description.event_type, "order.paid");
    assert_eq!(description.body, format!("```\n{xml}\n```"));
}

#[test]
fn unreadable_body_is_reported_with_its_cause() {
    let invalid_json_part = build_multipart(&[("a\r\nContent-Type: application/json", b"{")]);
    let requests: [(_, Vec<u8>, _); _] = [
        ("application/json", b"{\"name\":\"Ren\xe9e\"}".into(), "not valid UTF-8"),
        ("application/json; charset=x", b"{}".into(), "charset is unknown"),
        ("application/json", b"{\n\"a\": 1,}".into(), "line 2"),
        ("application/json; charset=utf-16", b"{\"a\":12}".into(), "decoded as UTF-16LE"),
        ("application/json", b"{\0}\0".into(), "decoded as UTF-8"),
        ("text/plain", b"disk is full".into(), "not JSON"),
        (CONTENT_TYPE_FORM, b"disk is full".into(), "is declared as a form"),
        (CONTENT_TYPE_FORM, b"name=Ren%E9e".into(), "not valid UTF-8"),
        (CONTENT_TYPE_FORM, "a=1&".repeat(10_001).into(), "10000 fields"),
        (CONTENT_TYPE_FORM, [b"a=", &[1; 1_100_000][..]].concat(), "converted to JSON"),
        (CONTENT_TYPE_MULTIPART, b"--b\r\n".into(), "multipart"),
        (CONTENT_TYPE_MULTIPART, invalid_json_part, "must contain JSON"),
        ("text/xml", format!("<a>{}</a>", "b".repeat(8 << 20)).into(), "bytes of XML"),
        ("application/json; charset=latin1", vec![0xe9; 9 << 20], "convert to UTF-8"),
        ("text/xml", b"<a><b></a>".into(), "well-formed"),
        ("text/xml", b"<a><b/>".into(), "well-formed"),
        ("text/xml", b"<a/><a/>".into(), "well-formed"),
        ("text/xml", b"<!DOCTYPE a [<!ENTITY e 'x'>]><a>&e;</a>".into(), "entity"),
        ("text/xml", "<a>".repeat(100_000).into(), "64 levels"),
        ("text/xml", format!("<a>{}</a>", "<b/>".repeat(100_000)).into(), "100000 XML elements"),
    ];
    for (content_type, body, expected_cause) in requests {
        let (provider, request) = (Provider::generic(), build_request(content_type, body));
        let diagnosis =
            provider.diagnose_unreadable_body(&request, &provider.parse_payload(&request));
        let (cause, _) = diagnosis.expect(expected_cause);
        assert!(cause.contains(expected_cause) && cause.contains(content_type), "{cause}");
    }
}

#[test]
fn only_a_type_from_headers_is_known_without_a_readable_body() {
    for provider in Provider::all().filter(|provider| provider.name() != "email") {
        let request = Payload { body: "?".into(), ..provider.build_sample(NOW) };
        let json = provider.parse_payload(&request);
        let (_, defaulted_fields) = provider.diagnose_unreadable_body(&request, &json).unwrap();
        let has_known_type = ["bitbucket", "shopify", "woocommerce"].contains(&provider.name());
        assert_eq!(!defaulted_fields.contains(&"type"), has_known_type, "{provider:?}");
        let has_known_severity = provider.name() == "generic";
        assert_eq!(!defaulted_fields.contains(&"severity"), has_known_severity, "{provider:?}");
    }
}

#[test]
fn undecodable_form_field_does_not_fail_mailgun_verification() {
    let verifier = build_verifier_with_secret("mailgun");
    let signed_payload = sign_payload(&verifier, get_provider("mailgun").build_sample(NOW));
    let fields = &serde_json::from_slice::<Value>(&signed_payload.body).unwrap()["signature"];
    let pairs = ["timestamp", "token", "signature"]
        .map(|name| format!("{name}={}", fields[name].to_string().trim_matches('"')));
    let form = format!("subject=Ren%E9e&{}", pairs.join("&"));
    assert_eq!(
        expect_events(post_request(&verifier, &build_request(CONTENT_TYPE_FORM, form))).len(),
        1
    );
}
