//! Meta and Twilio requests that contain several events.

use hookrelay_model::{Description, Severity};
use hookrelay_providers::{DedupeRule, ReceivedEvent};
use serde_json::{Value, json};

use crate::support::*;

fn receive_signed_events(provider_name: &str, body: impl ToString) -> Vec<ReceivedEvent> {
    let verifier = build_verifier_with_secret(provider_name);
    let request = build_payload(&[("content-type", "application/json")], body);
    expect_events(post_request(&verifier, &sign_payload(&verifier, request)))
}

fn list_descriptions(provider_name: &str, events: &[ReceivedEvent]) -> Vec<Description> {
    events.iter().map(|event| get_description(provider_name, &event.payload)).collect()
}

fn build_page_request(entries: Value) -> Value {
    json!({ "object": "page", "entry": entries })
}

#[test]
fn each_meta_update_is_an_event_in_its_own_envelope() {
    let feed_change = json!({ "field": "feed", "value": { "verb": "add" } });
    let name_change = json!({ "value": "Bakery", "field": "name" });
    let message = json!({ "message": { "text": "Open today?" } });
    let events = receive_signed_events(
        "meta",
        build_page_request(json!([
            { "id": "1", "changes": [feed_change, name_change], "time": 5 },
            { "id": "2", "time": 6, "messaging": [message], "standby": [message] },
            { "id": "3", "time": 7, "changed_fields": ["name"] },
        ])),
    );
    let expected_entries = [
        json!({ "id": "1", "changes": [feed_change], "time": 5 }),
        json!({ "id": "1", "changes": [name_change], "time": 5 }),
        json!({ "id": "2", "time": 6, "messaging": [message] }),
        json!({ "id": "2", "time": 6, "standby": [message] }),
        json!({ "id": "3", "time": 7, "changed_fields": ["name"] }),
    ];
    assert_eq!(events.len(), expected_entries.len());
    for (event, entry) in events.iter().zip(expected_entries) {
        // A retry can contain the update alone.
        let single_event = receive_signed_events("meta", build_page_request(json!([entry])));
        assert_eq!(event.payload.body, single_event[0].payload.body);
        assert_ne!(event.dedupe_rule, DedupeRule::Unique);
    }
    let descriptions = list_descriptions("meta", &events);
    assert_eq!(
        descriptions.iter().map(|description| &description.event_type).collect::<Vec<_>>(),
        ["page.feed", "page.name", "page", "page", "page"]
    );
}

#[test]
fn each_whatsapp_message_and_status_is_an_event() {
    let value = json!({
        "contacts": [
            { "wa_id": "1", "profile": { "name": "Ann" } },
            { "wa_id": "2", "profile": { "name": "Bo" } },
        ],
        "messages": [
            { "from": "2", "timestamp": "5", "text": { "body": "Hello" } },
            { "from": "1", "timestamp": "5", "text": { "body": "Thanks" } },
        ],
        "statuses": [{ "status": "read", "timestamp": "6" }],
    });
    let entry = json!({ "changes": [{ "value": value, "field": "messages" }] });
    let body = json!({ "object": "whatsapp_business_account", "entry": [entry] });
    let descriptions = list_descriptions("meta", &receive_signed_events("meta", body));
    assert_eq!(
        descriptions.iter().map(|description| &description.title).collect::<Vec<_>>(),
        [
            "WhatsApp message from Bo: Hello",
            "WhatsApp message from Ann: Thanks",
            "WhatsApp message read"
        ]
    );
}

#[test]
fn meta_request_with_one_update_or_too_many_keeps_its_bytes() {
    let build_request = |id_length: usize, change_count: usize| {
        let changes = vec![json!({ "field": "feed" }); change_count];
        build_page_request(json!([{ "id": "1".repeat(id_length), "changes": changes }]))
    };
    assert_eq!(receive_signed_events("meta", build_request(1, 1000)).len(), 1000);
    for body in [
        build_request(1, 0),
        build_request(1, 1),
        build_request(1, 10_001),
        build_request(1 << 20, 9),
    ] {
        let text = format!("{body:#}");
        let [event] = receive_signed_events("meta", &text).try_into().unwrap();
        assert!(event.payload.body == text);
    }
}

#[test]
fn each_twilio_stream_item_is_an_event_identified_by_its_id() {
    let build_item = |id, status| {
        json!({
            "specversion": "1.0", "id": id, "time": NOW.to_string(), "data": { "to": "+15550100" },
            "type": format!("com.twilio.messaging.message.{status}"),
        })
    };
    let (sent_item, failed_item) = (build_item("EZ1", "sent"), build_item("EZ2", "failed"));
    let events = receive_signed_events("twilio", json!([sent_item, failed_item]));
    let [sent, failed] = list_descriptions("twilio", &events).try_into().unwrap();
    assert_eq!(sent.event_type, "com.twilio.messaging.message.sent");
    assert_eq!(
        (&*failed.title, failed.severity, failed.time),
        ("Twilio messaging message failed to +15550100", Severity::Warning, Some(NOW))
    );
    let retried_event = receive_signed_events("twilio", json!([failed_item])).remove(0);
    assert_eq!(retried_event.provider_event_id.unwrap(), "EZ2");
    assert_eq!(retried_event.dedupe_rule, events[1].dedupe_rule);
    assert_ne!(retried_event.dedupe_rule, events[0].dedupe_rule);
}
