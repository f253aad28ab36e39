//! Requests signed by the vendors' own SDKs.

use std::process::Command;

use hookrelay_model::Payload;
use hookrelay_providers::VerificationError;
use serde_json::{Value, json};

use crate::support::*;

fn run_command(command: &mut Command) -> String {
    let output = command.output().expect("run scripts/test");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn requests_signed_by_python_sdks_are_accepted() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/vendor_sdks.py");
    let arguments = [script, URL, &NOW.unix_seconds().to_string(), SECRET];
    let requests = run_command(Command::new(get_tool_path("venv/bin/python")).args(arguments));
    let requests: Vec<Value> = serde_json::from_str(&requests).unwrap();
    assert_eq!(requests.len(), 16);
    for request in requests {
        let get_string = |key: &str| request[key].as_str().unwrap_or("");
        let verifier = build_verifier(get_string("provider"), request["settings"].clone());
        let headers = request["headers"].as_object().unwrap().iter();
        let headers: Vec<_> =
            headers.map(|(name, value)| (&**name, value.as_str().unwrap())).collect();
        let signed_request =
            with_query(get_string("query"), build_payload(&headers, get_string("body")));
        match get_string("challenge_response") {
            "" => assert!(post_request(&verifier, &signed_request).is_ok(), "{request}"),
            expected_response => {
                let response = expect_handshake(post_request(&verifier, &signed_request));
                assert_eq!(response.headers()["webhook-challenge-response"], expected_response);
            }
        }
        if request["unsigned_body"] != true {
            let tampered_request =
                Payload { body: format!("{} ", get_string("body")).into(), ..signed_request };
            assert_eq!(
                expect_verification_error(&verifier, &tampered_request),
                VerificationError::SignatureMismatch,
                "{request}"
            );
        }
    }
}

#[test]
fn github_signature_matches_octokit() {
    let script = "import { sign } from '@octokit/webhooks-methods';
        process.stdout.write(await sign(...process.argv.slice(1)));";
    let body = json!({ "zen": "Café ☕" }).to_string();
    let arguments = ["--input-type=module", "--eval", script, SECRET, &body];
    let octokit_signature = run_command(
        Command::new("node").current_dir(get_tool_path("node_modules/..")).args(arguments),
    );
    let signed_payload =
        sign_payload(&build_verifier_with_secret("github"), build_payload(&[], &body));
    assert_eq!(signed_payload.headers.get("x-hub-signature-256"), Some(&*octokit_signature));
    for name in ["github", "gitea", "meta"] {
        assert!(post_request(&build_verifier_with_secret(name), &signed_payload).is_ok(), "{name}");
    }
}
