//! Validation errors for a sink's settings name the invalid key.

use hookrelay_model::{
    SettingsReader, ValidationError,
    ValidationErrorKind::{self, Invalid, Missing, UnknownKey, UnknownValue},
};
use hookrelay_sinks::SinkType;
use rcgen::generate_simple_self_signed;
use serde_json::json;

use crate::support::{
    build_event, build_sink_with_overrides, build_valid_settings, configure_sink,
};

/// Asserts that `result` is an error of `kind` at `path`, whose message or hint contains
/// `expected_substring`.
#[track_caller]
fn assert_error<T>(
    result: Result<T, ValidationError>,
    kind: ValidationErrorKind,
    path: &str,
    expected_substring: &str,
) {
    let Err(error) = result else {
        panic!("expected an error at `{path}` that mentions {expected_substring}")
    };
    assert_eq!((error.kind, &*error.path.join(".")), (kind, path), "{error}");
    assert!(
        error.to_string()[path.len()..].contains(expected_substring),
        "{expected_substring}: {error}"
    );
}

#[test]
fn invalid_settings_report_key_and_reason() {
    let too_many_recipients: Vec<_> =
        (0..51).map(|index| format!("a{index}@example.com")).collect();
    // The last column is a substring that distinguishes errors with the same kind and path.
    #[rustfmt::skip]
    let cases = [
        ("webhook", json!({ "secret": null }), Missing, "secret", "`signature"),
        ("webhook", json!({ "url": "erp.test/hooks" }), Invalid, "url", "scheme"),
        ("webhook", json!({ "url": "file:///etc/passwd" }), Invalid, "url", "https://"),
        ("webhook", json!({ "signature": "md5" }), Invalid, "signature", "standard"),
        ("webhook", json!({ "format": "cloudevent" }), UnknownValue, "format", "`cloudevents`"),
        ("webhook", json!({ "method": "CONNECT" }), UnknownValue, "method", "`CONNECT`"),
        ("webhook", json!({ "success": [99] }), Invalid, "success.0", "200"),
        ("webhook", json!({ "headers": { "Content-Length": "1" } }), Invalid, "headers.Content-Length", "hookrelay"),
        ("webhook", json!({ "headers": { "Webhook-Id": "1" } }), Invalid, "headers.Webhook-Id", "hookrelay"),
        ("webhook", json!({ "headers": { "webhook-signature": "1" } }), Invalid, "headers.webhook-signature", "hookrelay"),
        ("webhook", json!({ "headers": { "a b": "1" } }), Invalid, "headers.a b", "header name"),
        ("webhook", json!({ "headers": { "a": "1\r\nb: 2" } }), Invalid, "headers.a", "line break"),
        ("webhook", json!({ "headers": { "A": "1", "a": "2" } }), Invalid, "headers.a", "twice"),
        ("webhook", json!({ "url": "https://a:b@erp.test" }), Invalid, "auth", "`headers`"),
        ("webhook", json!({ "auth": { "bearer": "a", "username": "b" } }), Invalid, "auth", "{ bearer }"),
        ("webhook", json!({ "auth": { "client_id": "a" } }), Missing, "auth", "client_secret"),
        ("webhook", json!({ "tls": { "ca": "ca.pem" } }), Invalid, "tls.ca", "no certificate"),
        ("webhook", json!({ "tls": { "key": "k" } }), Invalid, "tls", "`cert`"),
        ("discord", json!({ "url": null }), Missing, "", "`url`"),
        ("discord", json!({ "topic": "a" }), UnknownKey, "topic", "`topic`"),
        ("gotify", json!({ "server": null }), Missing, "", "`server`"),
        ("ntfy", json!({ "topic": "https://ntfy.sh/a" }), Invalid, "topic", "`server`"),
        ("ntfy", json!({ "server": "https://a:b@ntfy.test" }), Invalid, "token", "`authorization`"),
        ("telegram", json!({ "token": "1/../2" }), Invalid, "token", "BotFather"),
        ("telegram", json!({ "chat_id": "my group" }), Invalid, "chat_id", "`@name`"),
        ("matrix", json!({ "room": "#ops:hs" }), Invalid, "room", "`!`"),
        ("resend", json!({ "to": too_many_recipients }), Invalid, "to", "50"),
        ("resend", json!({ "to": [] }), Invalid, "to", "at least one"),
        ("smtp", json!({ "to": "ann" }), Invalid, "to", "`ops@example.com`"),
        ("smtp", json!({ "from": "a@b.test, c@d.test" }), Invalid, "from", "one address"),
        ("smtp", json!({ "from": "\"a\r\nBcc: x\" <a@b.test>" }), Invalid, "from", "`ops@example.com`"),
        ("smtp", json!({ "url": "smtp://mail.test:465" }), Invalid, "url", "465"),
        ("smtp", json!({ "url": "smtp://mail.test?tls=off" }), Invalid, "url", "query"),
        ("smtp", json!({ "ehlo_name": "a.test\r\nRSET" }), Invalid, "ehlo_name", "host name"),
        ("smtp", json!({ "url": "mail.test:587" }), Invalid, "url", "SMTP URL"),
        ("smtp", json!({ "url": "smtp://me@mail.test" }), Invalid, "", "`password`"),
    ];
    for (sink_type, overrides, kind, path, expected_substring) in cases {
        assert_error(
            build_sink_with_overrides(sink_type, overrides),
            kind,
            path,
            expected_substring,
        );
    }
    assert_error(configure_sink("slak", json!({})), UnknownValue, "type", "`slack`");
}

#[test]
fn settings_ignore_case_and_surrounding_whitespace() {
    let format_request = |sink_type, table| {
        format!(
            "{:?}",
            build_event("T", "").render_request(&*configure_sink(sink_type, table).unwrap())
        )
    };
    assert_eq!(
        format_request(
            " Telegram",
            json!({ "token": "bot1:a\r\n", "chat_id": " 7 ", "server": " HTTP://Tg.test/\n" })
        ),
        format_request(
            "telegram",
            json!({ "token": "1:a", "chat_id": 7, "server": "http://tg.test" })
        ),
    );
    assert_eq!(
        format_request(
            "webhook",
            json!({ "url": "http://a.test#b", "signature": "None ", "method": "put", "format": "CloudEvents" })
        ),
        format_request(
            "webhook",
            json!({ "url": "http://a.test/", "signature": "none", "method": "PUT", "format": "cloudevents" })
        ),
    );
}

#[test]
fn certificates_and_keys_are_validated_on_load() {
    let [key_pair, other_key_pair] =
        [(); 2].map(|()| generate_simple_self_signed(["a.test".into()]).unwrap());
    let (cert, key) = (key_pair.cert.pem(), key_pair.signing_key.serialize_pem());
    let pem_with_bom_and_crlf = format!("\u{feff}{cert}{key}").replace('\n', "\r\n");
    for sink_type in ["webhook", "ntfy", "smtp"] {
        let tls =
            json!({ "ca": cert, "cert": pem_with_bom_and_crlf, "key": pem_with_bom_and_crlf });
        let sink = build_sink_with_overrides(sink_type, json!({ "tls": tls })).unwrap();
        let tls = sink.connection().tls.clone().unwrap();
        let (chain, key) = tls.client_identity.unwrap();
        assert_eq!(chain.replace('\n', ""), cert.replace('\n', ""));
        assert_eq!(tls.ca_pem, Some(chain));
        assert!(sink.secrets().contains(&key));
    }

    let wrong_key = other_key_pair.signing_key.serialize_pem();
    let malformed_pem = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n";
    for (tls, path, expected_substring) in [
        (json!({ "cert": cert, "key": wrong_key }), "tls.key", "match"),
        (json!({ "cert": cert, "key": cert }), "tls.key", "unencrypted"),
        (json!({ "ca": malformed_pem }), "tls.ca", "malformed"),
    ] {
        assert_error(
            build_sink_with_overrides("webhook", json!({ "tls": tls })),
            Invalid,
            path,
            expected_substring,
        );
    }
}

#[test]
fn prompts_marked_required_match_required_settings() {
    for sink_type in SinkType::all() {
        let (name, prompted_settings) = (sink_type.name, sink_type.list_prompted_settings());
        let valid_settings = build_valid_settings(name);
        for key in valid_settings.as_object().unwrap().keys() {
            let is_prompted =
                prompted_settings.iter().any(|setting| setting.key == key && setting.is_required);
            // The relay generates a webhook's `secret`.
            let is_required =
                key != "secret" && build_sink_with_overrides(name, json!({ key: null })).is_err();
            assert_eq!(is_prompted, is_required, "{name}: {key}");
        }
    }
}

#[test]
fn declared_keys_match_consumed_keys() {
    for sink_type in SinkType::all() {
        let mut reader = SettingsReader::new(build_valid_settings(sink_type.name)).unwrap();
        hookrelay_sinks::configure_sink(sink_type.name, &mut reader).unwrap();
        let settings = sink_type.settings.iter().flat_map(|group| group.settings);
        let declared_keys: Vec<_> = settings.map(|setting| setting.key).collect();
        assert_eq!(declared_keys, reader.known_keys(), "{}", sink_type.name);
    }
}
