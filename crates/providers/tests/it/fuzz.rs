//! Fuzz tests with mutated headers, bodies, forms and HTML email.

use hookrelay_fuzz::fuzz_bytes;
use hookrelay_model::{JsonKind, Payload};
use hookrelay_providers::{ParsedEmail, Provider};
use http::{HeaderName, HeaderValue};

use crate::{
    contract::{UNSIGNED_BODY_PROVIDERS, build_verifier_with_random_secret},
    property_tests::assert_accepted_and_described,
    support::*,
};

fn serialize_head(payload: &Payload) -> String {
    let lines = payload.headers.iter().map(|(name, value)| format!("\n{name}: {value}"));
    payload.query.clone() + &lines.collect::<String>()
}

/// Builds a request from `head` (the query, then header lines) and `body`. Invalid HTTP headers are
/// dropped.
fn parse_request(head: &[u8], body: &[u8]) -> Payload {
    let head = String::from_utf8_lossy(head);
    let (query, headers) = head.split_once('\n').unwrap_or((&head, ""));
    let headers =
        headers.lines().filter_map(|line| line.split_once(": ")).filter(|(name, value)| {
            name.parse::<HeaderName>().is_ok() && value.parse::<HeaderValue>().is_ok()
        });
    Payload { headers: headers.collect(), query: query.into(), body: body.to_vec().into() }
}

#[test]
fn fuzz_tampered_body_is_rejected_with_any_headers() {
    for provider in Provider::all() {
        let (verifier, name) = (build_verifier_with_random_secret(provider), provider.name());
        let signed_payload = sign_payload(&verifier, provider.build_sample(NOW));
        let mut tampered_body = signed_payload.body.to_vec();
        tampered_body[signed_payload.body.len() / 2] ^= 1;
        fuzz_bytes(300, &[serialize_head(&signed_payload)], |head| {
            let tampered_result = post_request(&verifier, &parse_request(head, &tampered_body));
            assert!(tampered_result.is_err() || UNSIGNED_BODY_PROVIDERS.contains(&name), "{name}");
            post_request(&verifier, &parse_request(head, &signed_payload.body)).is_ok()
        });
    }
}

#[test]
fn fuzz_any_body_is_accepted_and_described() {
    for provider in Provider::all() {
        let (sample, verifier) =
            (provider.build_sample(NOW), build_verifier_with_random_secret(provider));
        fuzz_bytes(100, &[&sample.body], |body| {
            let request = Payload { body: body.to_vec().into(), ..sample.clone() };
            assert!(
                post_request(&verifier, &request).is_err(),
                "{provider:?} accepted an unsigned request"
            );
            assert_accepted_and_described(provider, &request);
            provider.parse_payload(&request).kind() != JsonKind::Missing
        });
    }
}

#[test]
fn fuzz_forms_and_xml_are_accepted_and_described() {
    let multipart = "--b\r\nContent-Disposition: form-data; name=\"a[b]\"\r\n\r\n1\r\n--b\r\n\
        Content-Disposition: form-data; name=f; filename=\"é\"\r\nContent-Type: a/b\r\n\r\n\0\r\n--b--\r\n";
    let form = "type=a+b&title=%C3%A9&a[b][0]=1&a=2&a=3&payload=%7B%22id%22%3A1%7D";
    let xml = "<?xml version='1.0' encoding='utf-8'?><!DOCTYPE a [<!ENTITY e 'x'>]>\
        <a xmlns:n='u' n:b='&amp;é'><type>t&#233;</type><c/><c><![CDATA[<]]></c><!-- d --></a>";
    for (content_type, sample) in [
        (CONTENT_TYPE_FORM, form),
        ("multipart/form-data; boundary=b", multipart),
        ("text/xml", xml),
    ] {
        fuzz_bytes(1000, &[sample], |body| {
            let request = parse_request(format!("\ncontent-type: {content_type}").as_bytes(), body);
            assert_accepted_and_described(Provider::generic(), &request);
            Provider::generic().parse_payload(&request).members().len() > 0
        });
    }
}

#[test]
fn fuzz_html_email_body_has_no_urls_and_links_are_http() {
    let html = "<html><head><title>T</title><style>a{}</style></head><body><!-- c --><h1>Down</h1>\
        <table><tr><td><a href='https://a.example/x?y=1&amp;z'>Open <b>status</b></a></td></tr></table>\
        <ul><li>See (https://b.example/é), www.c.example.<br><img alt=\"Logo\" src=cid:1></ul>\
        <pre> &eacute;&#104;ttp://d.example </pre><a href=\"javascript:a\">b</a><script>c</script>";
    fuzz_bytes(1500, &[html], |html| {
        let raw = [b"Subject: A\r\nContent-Type: text/html\r\n\r\n", html].concat();
        let request = parse_request(b"", &raw);
        let body = get_description("email", &request).body.to_lowercase();
        assert!(!body.contains("http://") && !body.contains("https://"), "{body}");
        let links = ParsedEmail::from_stored_payload(&request).list_links();
        assert!(links.iter().all(|link| link.url.to_lowercase().starts_with("http")), "{links:?}");
        !links.is_empty()
    });
}
