//! Classification of each service's responses.

use std::time::Duration;

use hookrelay_model::ResponseClass::{self, *};

use crate::support::{NOW, build_response, build_sink};

#[rustfmt::skip]
const CLASSIFICATION_CASES: &[(&str, u16, &str, ResponseClass)] = &[
    ("discord", 200, r#"{"id":"1","webhook_id":"2"}"#, Delivered),
    ("discord", 404, r#"{"message":"Unknown Webhook","code":10015}"#, EndpointRejected),
    ("discord", 401, r#"{"message":"Invalid Webhook Token","code":50027}"#, EndpointRejected),
    ("discord", 400, r#"{"message":"Webhooks posted to forum channels must have a thread_name or thread_id","code":220001}"#, EndpointRejected),
    ("discord", 400, r#"{"message":"Invalid Form Body","code":50035}"#, PayloadRejected),
    ("slack", 400, "invalid_payload", PayloadRejected),
    ("slack", 400, "invalid_token", EndpointRejected),
    ("slack", 404, "no_service", EndpointRejected),
    ("slack", 410, "channel_is_archived", EndpointRejected),
    ("slack", 500, "rollup_error", InternalError),
    ("telegram", 400, r#"{"ok":false,"description":"Bad Request: chat not found"}"#, EndpointRejected),
    ("telegram", 400, r#"{"ok":false,"parameters":{"migrate_to_chat_id":-100123}}"#, EndpointRejected),
    ("telegram", 400, r#"{"ok":false,"description":"Bad Request: message is too long"}"#, PayloadRejected),
    ("telegram", 403, r#"{"ok":false,"description":"Forbidden: bot was blocked by the user"}"#, EndpointRejected),
    ("ntfy", 200, r#"{"id":"a","topic":"SECRETtopic","message":"42908"}"#, Delivered),
    ("ntfy", 200, r#"{"id":"a","topic":"another"}"#, EndpointRejected),
    ("ntfy", 400, r#"{"code":40010,"error":"invalid request: topic name is not allowed"}"#, EndpointRejected),
    ("ntfy", 413, r#"{"code":41303}"#, PayloadRejected),
    ("gotify", 401, "{}", EndpointRejected),
    ("pushover", 200, r#"{"status":1}"#, Delivered),
    ("pushover", 200, r#"{"status":0}"#, PayloadRejected),
    ("pushover", 400, r#"{"user":"invalid","errors":["user identifier is invalid"],"status":0}"#, EndpointRejected),
    ("pushover", 400, r#"{"message":"cannot be blank","status":0}"#, PayloadRejected),
    ("matrix", 401, r#"{"errcode":"M_UNKNOWN_TOKEN"}"#, EndpointRejected),
    ("matrix", 413, r#"{"errcode":"M_TOO_LARGE"}"#, PayloadRejected),
    ("teams", 202, "", Delivered),
    ("teams", 200, "1", Delivered),
    ("teams", 200, "Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error 429", Throttled),
    ("teams", 200, "Webhook message delivery failed with error: Microsoft Teams endpoint returned HTTP error 500", Unavailable),
    ("teams", 400, r#"{"error":{"code":"WorkflowTriggerIsNotEnabled"}}"#, EndpointRejected),
    ("mattermost", 400, r#"{"id":"web.incoming_webhook.general.app_error"}"#, EndpointRejected),
    ("mattermost", 400, r#"{"id":"web.incoming_webhook.decode.app_error"}"#, PayloadRejected),
    ("mattermost", 501, "", Unavailable),
    ("google-chat", 400, r#"{"error":{"message":"API key not valid."}}"#, EndpointRejected),
    ("google-chat", 400, r#"{"error":{"message":"Message cannot be empty."}}"#, PayloadRejected),
    ("pagerduty", 202, r#"{"status":"success"}"#, Delivered),
    ("pagerduty", 400, "Invalid routing key", EndpointRejected),
    ("pagerduty", 400, r#"{"status":"invalid event"}"#, PayloadRejected),
    ("resend", 400, r#"{"name":"validation_error","message":"API key is invalid"}"#, EndpointRejected),
    ("resend", 403, r#"{"name":"validation_error","message":"The domain is not verified."}"#, EndpointRejected),
    ("resend", 409, r#"{"name":"concurrent_idempotent_requests"}"#, Busy),
    ("resend", 409, r#"{"name":"invalid_idempotent_request"}"#, PayloadRejected),
    ("smtp", 250, "2.0.0 queued", Delivered),
    ("smtp", 421, "4.3.2 shutting down", Unavailable),
    ("smtp", 450, "4.2.0 greylisted", Busy),
    ("smtp", 535, "5.7.8 bad credentials", EndpointRejected),
    ("smtp", 550, "5.1.1 no such user", EndpointRejected),
    ("smtp", 550, "5.4.5 Daily user sending limit exceeded", Throttled),
    ("smtp", 552, "5.3.4 message too big", PayloadRejected),
    ("smtp", 552, "Too many recipients", Busy),
    ("smtp", 554, "5.7.1 Relay access denied", EndpointRejected),
    ("smtp", 554, "5.7.1 rejected as spam", PayloadRejected),
    ("smtp", 554, "5.6.0 malformed header", PayloadRejected),
    ("smtp", 554, "5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException", Throttled),
    ("smtp", 554, "5.2.0 STOREDRV.Submission.Exception:OutboundSpamException", EndpointRejected),
    ("smtp", 554, "5.2.2 mailbox full", Unavailable),
    ("smtp", 552, "5.2.2 over quota", Unavailable),
    ("smtp", 552, "Quota exceeded", Unavailable),
    ("smtp", 552, "Message size exceeds fixed limit", PayloadRejected),
    ("smtp", 554, "5.2.252 SendAsDenied", EndpointRejected),
    ("smtp", 554, "5.7.1 Client host [192.0.2.7] blocked using zen.spamhaus.org", Unavailable),
    ("smtp", 550, "5.7.1 host 10.5.6.7 may not send", EndpointRejected),
    ("smtp", 550, "5.7.26 unauthenticated email is refused, to limit spam", EndpointRejected),
    ("smtp", 554, "Message rejected: the sender is not verified", EndpointRejected),
];

#[test]
fn errors_are_attributed_to_sink_or_payload() {
    for &(sink_type, status, body, expected_class) in CLASSIFICATION_CASES {
        let (sink, response) = (build_sink(sink_type), build_response(status, &[], body));
        assert_eq!(
            sink.classify(&response, NOW).response_class,
            expected_class,
            "{sink_type} {status} {body}"
        );
        assert!(
            expected_class != EndpointRejected || sink.get_hint(&response).is_some(),
            "{sink_type} {status} {body}"
        );
        if expected_class == Delivered {
            assert_eq!(
                (sink.get_hint(&response), sink.classify(&response, NOW).retry_after),
                (None, None)
            );
        }
    }
}

#[test]
fn retry_delay_is_parsed_from_each_rate_limit_response() {
    let build_retry_after_headers = |seconds| vec![("retry-after", seconds)];
    for (sink_type, headers, body, expected_delay_ms) in [
        ("discord", build_retry_after_headers("2"), r#"{"retry_after":1.25}"#, 1250),
        ("discord", build_retry_after_headers("2"), "<html>", 2000),
        ("discord", build_retry_after_headers("2"), r#"{"retry_after":-1e999}"#, 2000),
        ("slack", build_retry_after_headers("30"), "rate_limited", 30_000),
        ("webhook", build_retry_after_headers("Fri, 15 Jan 2027 08:00:07 GMT"), "", 7000),
        ("telegram", vec![], r#"{"parameters":{"retry_after":14}}"#, 14_000),
        ("matrix", vec![], r#"{"retry_after_ms":1500}"#, 1500),
        ("ntfy", vec![], r#"{"code":42901}"#, 5000),
        ("ntfy", vec![], r#"{"code":42908}"#, 3_600_000),
        ("pushover", vec![("x-limit-app-reset", "1800000090")], "", 90_000),
        ("resend", build_retry_after_headers("1"), r#"{"name":"rate_limit_exceeded"}"#, 1000),
        ("resend", build_retry_after_headers("1"), r#"{"name":"daily_quota_exceeded"}"#, 3_600_000),
        ("pagerduty", vec![], "", 60_000),
        ("teams", vec![], "", 60_000),
    ] {
        let classification =
            build_sink(sink_type).classify(&build_response(429, &headers, body), NOW);
        let expected = (Throttled, Some(Duration::from_millis(expected_delay_ms)));
        assert_eq!(
            (classification.response_class, classification.retry_after),
            expected,
            "{sink_type} {body}"
        );
    }
}

#[test]
fn discord_success_with_exhausted_rate_limit_sets_delay() {
    let headers = [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset-after", "0.5")];
    let classification = build_sink("discord").classify(&build_response(200, &headers, "{}"), NOW);
    assert_eq!(
        (classification.response_class, classification.retry_after),
        (Delivered, Some(Duration::from_millis(500)))
    );
}

#[test]
fn smtp_refusal_before_message_data_is_never_attributed_to_payload() {
    let sink = build_sink("smtp");
    for status in 500..600 {
        for body in ["", "5.6.0 refused", "5.7.1 your network is known as spam source"] {
            let mut response = build_response(status, &[], body);
            response.is_before_message_data = true;
            let response_class = sink.classify(&response, NOW).response_class;
            assert!(matches!(response_class, Unavailable | EndpointRejected), "{status} {body}");
        }
    }
}
