//! Duplicate detection and batch splitting.

use hookrelay_model::Payload;
use hookrelay_providers::DedupeRule;
use serde_json::json;

use crate::support::*;

fn is_duplicate(provider_name: &str, first_payload: &Payload, second_payload: &Payload) -> bool {
    let dedupe_rule = receive_event(provider_name, first_payload).dedupe_rule;
    assert_ne!(dedupe_rule, DedupeRule::Unique, "{provider_name} has no key");
    dedupe_rule == receive_event(provider_name, second_payload).dedupe_rule
}

#[test]
fn unique_id_alone_determines_duplicates() {
    for (provider_name, header) in [
        ("generic", "x-event-id"),
        ("generic", "idempotency-key"),
        ("gitlab", "idempotency-key"),
        ("gitea", "x-gitea-delivery"),
        ("shopify", "shopify-webhook-id"),
        ("linear", "linear-delivery"),
        ("standard-webhooks", "svix-id"),
    ] {
        let build_request = |id, body| build_payload(&[(header, id)], body);
        assert!(
            is_duplicate(provider_name, &build_request("1", "a"), &build_request("1", "b")),
            "{provider_name}"
        );
        assert!(
            !is_duplicate(provider_name, &build_request("1", "a"), &build_request("2", "a")),
            "{provider_name}"
        );
        assert_eq!(
            receive_event(provider_name, &build_request(" ", "a")).dedupe_rule,
            DedupeRule::Unique,
            "{provider_name}"
        );
    }
}

#[test]
fn body_id_deduplicates_only_identical_requests() {
    let build_order =
        |status| build_payload(&[], format!(r#"{{"id":9007199254740993,"status":"{status}"}}"#));
    assert!(is_duplicate("generic", &build_order("paid"), &build_order("paid")));
    assert!(!is_duplicate("generic", &build_order("paid"), &build_order("shipped")));
    assert!(!is_duplicate(
        "generic",
        &build_order("paid"),
        &with_query("topic=b", build_order("paid"))
    ));
    assert_eq!(receive_event("generic", &build_order("paid")).provider_event_id, None);
    let strict_verifier = build_verifier("generic", json!({ "sender_ids": true }));
    let event = expect_events(post_request(&strict_verifier, &build_order("paid"))).remove(0);
    assert_eq!(event.provider_event_id.unwrap(), "9007199254740993");
}

#[test]
fn chained_relays_deduplicate_by_delivery_id() {
    let build_relayed_request = |delivery_id| {
        build_payload(&[("x-event-id", "order-7"), ("x-hookrelay-delivery-id", delivery_id)], "")
    };
    assert!(is_duplicate("generic", &build_relayed_request("a"), &build_relayed_request("a")));
    assert!(!is_duplicate("generic", &build_relayed_request("a"), &build_relayed_request("b")));
}

#[test]
fn event_without_unique_id_has_no_dedupe_key() {
    let headers =
        [("x-wc-webhook-delivery-id", "1"), ("request-id", "1"), ("x-gitlab-event-uuid", "1")];
    for provider_name in [
        "woocommerce",
        "sentry",
        "gitlab",
        "shopify",
        "uptime",
        "uptime-kuma",
        "cal",
        "cloudflare-notifications",
    ] {
        assert_eq!(
            receive_event(provider_name, &build_payload(&headers, json!({ "id": 1 }))).dedupe_rule,
            DedupeRule::Unique,
            "{provider_name}"
        );
    }
    for provider_name in ["alertmanager", "grafana"] {
        assert_eq!(
            receive_event(provider_name, &get_provider(provider_name).build_sample(NOW))
                .dedupe_rule,
            DedupeRule::Unique
        );
    }
    assert_eq!(receive_event("generic", &build_payload(&[], "{}")).dedupe_rule, DedupeRule::Unique);
    assert_eq!(
        receive_event("generic", &with_query("token=a", build_payload(&[], ""))).dedupe_rule,
        DedupeRule::Unique
    );
}

#[test]
fn edited_status_update_is_not_a_duplicate() {
    let build_update = |text, name| {
        build_payload(
            &[],
            json!({ "incident": { "id": "i", "name": name, "incident_updates": [{ "id": "u", "body": text }] } }),
        )
    };
    assert!(is_duplicate("statuspage", &build_update("a", 1), &build_update("a", 1)));
    assert!(!is_duplicate("statuspage", &build_update("a", 1), &build_update("a", 2)));
    assert!(!is_duplicate("statuspage", &build_update("a", 1), &build_update("b", 1)));
    assert_eq!(
        receive_event("statuspage", &build_update("a", 1)).provider_event_id.unwrap(),
        "i:u"
    );
}

#[test]
fn reused_ids_do_not_cause_false_duplicates() {
    let build_mailgun_event =
        |time| build_payload(&[], json!({ "event-data": { "id": "a", "timestamp": time } }));
    assert!(!is_duplicate("mailgun", &build_mailgun_event(1), &build_mailgun_event(90_000)));

    let build_hubspot_event = |value, attempt| {
        build_payload(
            &[],
            json!([{ "eventId": 1, "occurredAt": 5, "propertyValue": value, "attemptNumber": attempt }]),
        )
    };
    assert!(is_duplicate("hubspot", &build_hubspot_event("a", 0), &build_hubspot_event("a", 1)));
    assert!(!is_duplicate("hubspot", &build_hubspot_event("a", 0), &build_hubspot_event("b", 0)));

    let build_alert = |state| {
        build_payload(&[], json!({ "ts": 5, "alert_correlation_id": "a", "alert_event": state }))
    };
    assert!(!is_duplicate("cloudflare-notifications", &build_alert("START"), &build_alert("END")));
}

#[test]
fn content_key_covers_the_whole_body() {
    for (provider_name, body) in [
        ("cal", json!({ "createdAt": "t" })),
        ("cloudflare-notifications", json!({ "ts": 5 })),
        ("discord", json!({ "type": 1, "event": { "timestamp": "t" } })),
        ("mailgun", json!({ "timestamp": 5 })),
        ("meta", json!({ "entry": [{ "time": 5 }] })),
        ("sentry", json!({ "data": { "event": { "event_id": "a" } } })),
        ("sentry", json!({ "data": { "error": { "event_id": "a" } } })),
        ("slack", json!({ "trigger_id": "a" })),
        ("statuspage", json!({ "component_update": { "id": "a" } })),
        ("typeform", json!({ "event_id": "a" })),
        ("uptime", json!({ "alertDateTime": 5 })),
        ("uptime-kuma", json!({ "heartbeat": { "time": "t" } })),
        ("vercel", json!({ "id": "a" })),
        ("zoom", json!({ "event_ts": 5 })),
    ] {
        let get_dedupe_rule = |detail: u8| {
            let mut body = body.clone();
            body["detail"] = detail.into();
            receive_event(provider_name, &build_payload(&[], body)).dedupe_rule
        };
        std::assert_matches!(get_dedupe_rule(1), DedupeRule::Content(_), "{provider_name}");
        assert_eq!(get_dedupe_rule(1), get_dedupe_rule(1), "{provider_name}");
        assert_ne!(get_dedupe_rule(1), get_dedupe_rule(2), "{provider_name}");
    }
}

#[test]
fn scheme_id_header_is_the_event_id_except_for_batch_items() {
    let scheme = json!({ "header": "X-Mac", "signed": "{id}.{body}", "id_header": "X-Id" });
    let verifier = build_verifier("generic", json!({ "secret": SECRET, "scheme": scheme }));
    let wildcard_verifiers = verifier.build_wildcard_verifiers();
    let receive_events = |provider_name: &str| {
        let verifier = wildcard_verifiers
            .iter()
            .find(|verifier| verifier.provider().name() == provider_name)
            .unwrap();
        let payload =
            build_payload(&[("x-id", "7"), ("content-type", "application/json")], r#"{"id":1}"#);
        expect_events(post_request(verifier, &sign_payload(verifier, payload)))
    };
    for provider_name in ["generic", "alertmanager", "uptime", "email"] {
        let event = &receive_events(provider_name)[0];
        assert_eq!(event.dedupe_rule, DedupeRule::EventId(b"7".into()), "{provider_name}");
    }
    let verifier = build_verifier("cloudevents", json!({ "scheme": scheme }));
    let items =
        ["a", "b"].map(|id| json!({ "specversion": "1.0", "id": id, "source": "s", "type": "t" }));
    let headers = [("x-id", "7"), ("content-type", "application/cloudevents-batch+json")];
    let events = expect_events(post_request(&verifier, &build_payload(&headers, json!(items))));
    assert_ne!(events[0].dedupe_rule, events[1].dedupe_rule);
}

#[test]
fn batch_items_keep_exact_bytes() {
    let items = [r#"{ "sg_event_id": "a", "n": 1.0 }"#, r#"{"event":"open"}"#];
    let events = expect_events(post_request(
        &build_unauthenticated_verifier("sendgrid"),
        &build_payload(&[], format!("[{}]\r\n", items.join(",\r\n"))),
    ));
    assert_eq!(events.iter().map(|event| &event.payload.body).collect::<Vec<_>>(), items);
    assert_eq!(
        [&events[0].dedupe_rule, &events[1].dedupe_rule],
        [&DedupeRule::EventId(b"a".into()), &DedupeRule::Unique]
    );
    assert_eq!(
        expect_handshake(post_request(
            &build_unauthenticated_verifier("sendgrid"),
            &build_payload(&[], "[]")
        ))
        .status(),
        200
    );
}

#[test]
fn invalid_or_oversized_batch_is_not_split() {
    for body in [json!([1, {}]), json!({ "objectId": 1 }), json!(vec![json!({}); 10_001])] {
        assert_eq!(
            receive_event("hubspot", &build_payload(&[], &body)).payload.body,
            body.to_string()
        );
    }
}
