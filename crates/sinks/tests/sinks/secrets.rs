//! Sinks do not leak credentials.

use hookrelay_sinks::{Outbound, Sink, list_sink_type_names};
use serde_json::{Value, json};

use crate::support::{build_event, build_sink, build_sink_with_overrides, build_valid_settings};

/// Redacts `text` the way the relay does before recording it.
fn redact(sink: &dyn Sink, text: &str) -> String {
    sink.secrets().iter().fold(text.into(), |text, secret| text.replace(secret.expose(), "…"))
}

fn extract_test_secrets(settings: &Value) -> Vec<String> {
    let text = settings.to_string();
    let words = text.split(|c: char| !c.is_ascii_alphanumeric());
    words.filter(|word| word.starts_with("SECRET")).map(Into::into).collect()
}

#[test]
fn credentials_are_redacted_in_raw_and_encoded_form() {
    for sink_type in list_sink_type_names() {
        let sink = build_sink(sink_type);
        for credential in extract_test_secrets(&build_valid_settings(sink_type)) {
            assert_eq!(redact(&*sink, &credential), "…", "{sink_type}");
        }
        let echoed_text = match build_event("T", "").render(&*sink) {
            Outbound::Http(request) => {
                let values = request.headers().values().map(|value| value.to_str().unwrap());
                format!("{request:?} {:?}", values.collect::<Vec<_>>())
            }
            Outbound::Email(mail) => format!("{:?} AUTH PLAIN AG1lAFNFQ1JFVHBhc3M=", mail.server),
            Outbound::Log(line) => line,
        };
        // `U0VDUkV` and `NFQ1JFV` are in the base64 of a login.
        let redacted = redact(&*sink, &echoed_text);
        assert!(
            !["SECRET", "U0VDUkV", "NFQ1JFV"].iter().any(|marker| redacted.contains(marker)),
            "{redacted}"
        );
    }
}

#[test]
fn debug_output_contains_no_credentials() {
    let auth = json!({
        "token_url": "https://id.test/token", "client_id": "me", "client_secret": "SECRETclient",
    });
    let webhook = build_sink_with_overrides("webhook", json!({ "auth": auth })).unwrap();
    assert_eq!(redact(&*webhook, "SECRETclient"), "…");
    let mut debug_output = format!(
        "{:?} {:?}",
        webhook.connection(),
        build_event("T", "").render_email(&*build_sink("smtp")).server
    );
    for sink in list_sink_type_names().map(build_sink) {
        debug_output += &format!("{:?}", sink.secrets());
        if let Outbound::Http(request) = build_event("T", "").render(&*sink) {
            debug_output += &format!("{:?}", request.headers());
        }
    }
    assert!(!debug_output.contains("SECRET"), "{debug_output}");
}

#[test]
fn percent_encoded_and_decoded_credentials_are_redacted() {
    let url = "https://me:p%40ssword@erp.test/hooks/order?token=a%2Fb%2Bc1234";
    let webhook =
        build_sink_with_overrides("webhook", json!({ "url": url, "auth": null })).unwrap();
    let echoed_text = "p%40ssword p@ssword a%2Fb%2Bc1234 a/b+c1234 no such order";
    assert_eq!(redact(&*webhook, echoed_text), "… … … … no such order");
}

#[test]
fn validation_errors_do_not_include_credentials() {
    let invalid_values = [
        json!("SECRET\nvalue"),
        json!("ftp://me:SECRET@host/SECRET"),
        json!("https://me:SECRET@host:port/"),
        json!("https://host/SECRET`?SECRET=\"<"),
        json!("SECRET:host"),
        json!([["SECRET"]]),
        json!({ "bearer": ["SECRET"], "cert": "SECRET", "key": "SECRET" }),
    ];
    let mut error_count = 0;
    for sink_type in list_sink_type_names() {
        let table = build_valid_settings(sink_type);
        let keys = table.as_object().unwrap().keys().map(String::as_str);
        for key in keys.chain(["server", "tls", "signature", "password"]) {
            for error in invalid_values.iter().filter_map(|value| {
                build_sink_with_overrides(sink_type, json!({ key: value })).err()
            }) {
                error_count += 1;
                let debug_output = format!("{error} {error:?}");
                assert!(
                    !debug_output.to_lowercase().contains("secret\n")
                        && !debug_output.contains("SECRET"),
                    "{debug_output}"
                );
            }
        }
    }
    assert!(error_count > 300);
}
