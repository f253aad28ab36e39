//! Property tests: no payload makes a provider panic or produce an invalid description.

use hookrelay_model::Payload;
use hookrelay_providers::{Provider, ReceiveOutcome};
use proptest::{prelude::*, sample::select};
use serde_json::Value;

use crate::support::*;

const GITHUB_EVENTS: &[&str] = &[
    "push",
    "issues",
    "pull_request",
    "workflow_run",
    "security_advisory",
    "security_and_analysis",
    "gollum",
];

fn arbitrary_json() -> impl Strategy<Value = Value> {
    let keys =
        select(&["type", "id", "title", "action", "data", "event", "status", "name", "0", ""][..]);
    let edge_case_strings = [
        "",
        " ",
        "\0",
        "\n# a",
        "\u{202e}",
        "javascript:a",
        "-170141183460469231731687303715884105728",
    ];
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        ".{0,20}".prop_map(Value::from),
        select(edge_case_strings.to_vec()).prop_map(Value::from),
        Just("é".repeat(600).into()),
    ];
    leaf.prop_recursive(3, 24, 5, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((keys.clone(), inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

/// Replaces about one value in five with `replacement`, so that the remaining structure still
/// reaches provider-specific code.
fn mutate_json(value: &mut Value, replacement: &Value, rng: &mut fastrand::Rng) {
    match value {
        _ if rng.u8(..5) == 0 => value.clone_from(replacement),
        Value::Array(items) => {
            items.iter_mut().for_each(|item| mutate_json(item, replacement, rng))
        }
        Value::Object(members) => {
            members.values_mut().for_each(|item| mutate_json(item, replacement, rng))
        }
        _ => {}
    }
}

pub fn assert_accepted_and_described(provider: &Provider, request: &Payload) {
    let name = provider.name();
    match post_request(&build_unauthenticated_verifier(name), request) {
        Ok(ReceiveOutcome::Events { events, .. }) => assert!(!events.is_empty()),
        Ok(ReceiveOutcome::Handshake(_)) => {
            assert!(["discord", "sendgrid", "hubspot", "meta", "twilio"].contains(&name))
        }
        Err(error) => assert_eq!(name, "cloudevents", "{error}"),
    }
    let description = get_description(name, request);
    for line in [&description.title, &description.event_type] {
        assert!(!line.trim().is_empty() && !line.contains(char::is_control), "{name}: {line:?}");
    }
    assert!(description.title.chars().count() <= 250);
    assert!(
        description.url.is_none_or(|url| url.starts_with("https://") || url.starts_with("http://"))
    );
}

proptest! {
    #![proptest_config(hookrelay_fuzz::build_proptest_config(128))]

    #[test]
    fn fuzz_any_json_is_accepted_and_described(replacement in arbitrary_json(), seed: u64, event in select(GITHUB_EVENTS)) {
        let mut rng = fastrand::Rng::with_seed(seed);
        for provider in Provider::all() {
            let sample = provider.build_sample(NOW);
            let mut mutated = serde_json::from_slice(provider.parse_payload(&sample).raw()).unwrap();
            mutate_json(&mut mutated, &replacement, &mut rng);
            for body in [&replacement, &mutated] {
                assert_accepted_and_described(provider, &Payload { body: body.to_string().into(), ..sample.clone() });
            }
        }
        assert_accepted_and_described(get_provider("github"), &build_payload(&[("x-github-event", event), ("x-github-delivery", "1")], &replacement));
    }

    #[test]
    fn fuzz_any_bytes_are_accepted_and_described(body: Vec<u8>) {
        for provider in Provider::all() {
            assert_accepted_and_described(provider, &Payload { body: body.clone().into(), ..provider.build_sample(NOW) });
        }
    }
}
