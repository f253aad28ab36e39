//! Retries that carry the signature of the first attempt.

use std::time::Duration;

use hookrelay_providers::DedupeRule;
use serde_json::json;

use crate::support::*;

#[test]
fn every_scheduled_retry_is_accepted_as_a_duplicate() {
    for (provider_name, delays_minutes) in
        [("linear", &[1, 60, 360][..]), ("mailgun", &[5, 10, 15, 60, 120, 240])]
    {
        let verifier = build_verifier_with_secret(provider_name);
        let request = sign_payload(&verifier, get_provider(provider_name).build_sample(NOW));
        let get_dedupe_rule = |now| {
            expect_events(send_request(&verifier, "POST", &request, now)).remove(0).dedupe_rule
        };
        assert_ne!(get_dedupe_rule(NOW), DedupeRule::Unique);
        let mut now = NOW;
        for delay_minutes in delays_minutes {
            now = now + Duration::from_mins(*delay_minutes) + Duration::from_secs(5);
            assert_eq!(get_dedupe_rule(now), get_dedupe_rule(NOW), "{provider_name}");
        }
    }
}

#[test]
fn linear_duplicates_depend_only_on_the_signed_body() {
    let receive_delivery = |delivery_id, query, timestamp: i64| {
        let body = json!({ "type": "Issue", "webhookTimestamp": timestamp });
        let request = build_payload(&[("linear-delivery", delivery_id)], body);
        receive_event("linear", &with_query(query, request))
    };
    let first_event = receive_delivery("a", "", 1);
    assert_eq!(first_event.provider_event_id.unwrap(), "a");
    assert_eq!(receive_delivery("b", "page=2", 1).dedupe_rule, first_event.dedupe_rule);
    assert_ne!(receive_delivery("a", "", 2).dedupe_rule, first_event.dedupe_rule);
}
