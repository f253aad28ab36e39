//! The URL, headers and body of each service's request.

use hookrelay_model::{Severity, Time};
use serde_json::json;

use crate::support::{
    DELIVERY_ID, build_event, build_sink, build_sink_with_overrides, expect_str,
    list_notification_sink_types,
};

#[test]
fn request_has_expected_url_and_credentials() {
    let idempotency_key = format!("{DELIVERY_ID}-0");
    let bearer_header = ("authorization", "Bearer SECRETtoken");
    let json_header = ("content-type", "application/json");
    let matrix_request_line =
        "PUT https://hs.test/_matrix/client/v3/rooms/%21r%3Ahs/send/m.room.message";
    let chat_request_line =
        "POST https://chat.test/v1/spaces/A/messages?key=SECRETkey&token=SECRETtoken";
    for (sink_type, expected_request_line, (name, value)) in [
        (
            "discord",
            "POST https://discord.test/api/v10/webhooks/123/SECRETtoken?wait=true",
            json_header,
        ),
        ("slack", "POST https://slack.test/services/T1/B2/SECRETtoken", json_header),
        ("teams", "POST https://teams.test/invoke?sp=%2Frun&sig=SECRETsig", json_header),
        (
            "mattermost",
            "POST https://chat.test/hooks/SECRETkey",
            ("authorization", "Basic bWU6U0VDUkVUcGFzcw=="),
        ),
        ("google-chat", &format!("{chat_request_line}&requestId={idempotency_key}"), json_header),
        ("telegram", "POST https://api.telegram.org/bot123:SECRETtoken/sendMessage", json_header),
        ("ntfy", "POST https://ntfy.sh/", bearer_header),
        ("gotify", "POST https://push.test/gotify/message", ("x-gotify-key", "SECRETtoken")),
        (
            "pushover",
            "POST https://api.pushover.net/1/messages.json",
            ("content-type", "application/x-www-form-urlencoded"),
        ),
        ("pagerduty", "POST https://events.pagerduty.com/v2/enqueue", json_header),
        ("matrix", &format!("{matrix_request_line}/{idempotency_key}"), bearer_header),
        ("resend", "POST https://api.resend.com/emails", bearer_header),
    ] {
        let request = build_event("T", "").render_request(&*build_sink(sink_type));
        assert_eq!(format!("{} {}", request.method(), request.uri()), expected_request_line);
        assert_eq!(request.headers()[name], value);
    }
}

#[test]
fn server_setting_overrides_base_url() {
    for sink_type in ["telegram", "ntfy", "gotify", "pushover", "pagerduty", "matrix", "resend"] {
        let sink =
            build_sink_with_overrides(sink_type, json!({ "server": "http://127.0.0.1:9/base/" }))
                .unwrap();
        let uri = build_event("T", "").render_request(&*sink).uri().to_string();
        assert!(uri.starts_with("http://127.0.0.1:9/base/") && !uri.contains("base//"), "{uri}");
    }
}

#[test]
fn retry_is_identical_and_replay_has_new_idempotency_key() {
    let first_attempt = build_event("T", "Body");
    let (mut retry, mut replay) = (first_attempt.clone(), first_attempt.clone());
    (retry.attempt_number, retry.now, replay.generation) =
        (2, Time(first_attempt.now.0 + 90_000), 1);
    for sink_type in list_notification_sink_types().filter(|name| *name != "smtp") {
        let sink = build_sink(sink_type);
        let [first_attempt, retry, replay] = [&first_attempt, &retry, &replay].map(|event| {
            let request = event.render_request(&*sink);
            (request.uri().clone(), request.headers().clone(), request.into_body())
        });
        assert_eq!(first_attempt, retry, "{sink_type}");
        let has_idempotency_key =
            ["matrix", "resend", "pagerduty", "google-chat"].contains(&sink_type);
        assert_eq!(first_attempt != replay, has_idempotency_key, "{sink_type}");
    }
}

#[test]
fn resend_idempotency_key_depends_on_body() {
    let get_idempotency_key = |body| {
        build_event("T", body).render_request(&*build_sink("resend")).headers()["idempotency-key"]
            .clone()
    };
    assert_ne!(get_idempotency_key("first body"), get_idempotency_key("other body"));
}

#[test]
fn discord_request_has_one_embed() {
    let mut event = build_event("Disk *full*", "");
    event.description.severity = Severity::Error;
    assert_eq!(
        event.render_as_json("discord"),
        json!({
            "username": "hookrelay",
            "embeds": [{
                "title": "Disk \\*full\\*",
                "url": "https://example.com/issues/1",
                "color": 0xED4245,
                "timestamp": "2027-01-15T08:00:00.000Z",
                "footer": { "text": "github / repo / issues.opened" },
            }],
            "allowed_mentions": { "parse": [] },
        })
    );
}

#[test]
fn discord_link_with_invalid_host_is_appended_to_body() {
    let mut event = build_event("T", "Body");
    event.description.url = Some("http://prometheus:9090/graph".into());
    let embed = &event.render_as_json("discord")["embeds"][0];
    assert_eq!(embed.get("url"), None);
    assert_eq!(embed["description"], "Body\n\n[Open on prometheus](http://prometheus:9090/graph)");
}

#[test]
fn discord_url_keeps_thread_id_and_sets_wait() {
    let url = "https://discord.test/api/webhooks/1/t?wait=false&thread_id=7";
    let request = build_event("T", "")
        .render_request(&*build_sink_with_overrides("discord", json!({ "url": url })).unwrap());
    assert_eq!(request.uri().query(), Some("thread_id=7&wait=true"));
}

#[test]
fn discord_url_without_version_uses_v10() {
    for (path, expected_path) in [
        ("/api/webhooks/1/t", "/api/v10/webhooks/1/t"),
        ("/api/v9/webhooks/1/t", "/api/v9/webhooks/1/t"),
        ("/proxy/1/t", "/proxy/1/t"),
    ] {
        let settings = json!({ "url": format!("https://discord.test{path}?thread_id=7") });
        let sink = build_sink_with_overrides("discord", settings).unwrap();
        let request = build_event("T", "").render_request(&*sink);
        let expected_uri = format!("https://discord.test{expected_path}?thread_id=7&wait=true");
        assert_eq!(request.uri().to_string(), expected_uri);
    }
}

#[test]
fn ntfy_request_has_priority_tags_and_click() {
    let mut event = build_event("T", "Body");
    event.description.severity = Severity::Critical;
    assert_eq!(
        event.render_as_json("ntfy"),
        json!({
            "topic": "SECRETtopic", "title": "T", "message": "Body", "priority": 5,
            "tags": ["github", "issues.opened"], "click": "https://example.com/issues/1",
        })
    );
}

#[test]
fn log_line_omits_body_and_payload() {
    let mut event = build_event("Paid\r\n\u{1b}[31mforged", "private");
    event.payload.body = "private".into();
    assert_eq!(expect_str(&event.render_as_json("log")), "Paid [31mforged (issues.opened)");
}

#[test]
fn default_rates_are_within_service_limits() {
    for (sink_type, allowed_count, window_seconds) in
        [("discord", 30, 60), ("teams", 25, 300), ("smtp", 30, 60)]
    {
        let rate = build_sink(sink_type).capabilities().rate.unwrap();
        let burst_count = u64::from(rate.count.get());
        let refill_count = burst_count * window_seconds / rate.period.as_secs();
        assert!(burst_count + refill_count <= allowed_count, "{sink_type}");
    }
    let get_telegram_rate = |id| {
        build_sink_with_overrides("telegram", json!({ "chat_id": id }))
            .unwrap()
            .capabilities()
            .rate
            .unwrap()
    };
    assert_eq!(
        (get_telegram_rate("42").period.as_secs(), get_telegram_rate("-42").period.as_secs()),
        (1, 3)
    );
    assert!(
        list_notification_sink_types()
            .all(|name| build_sink(name).capabilities().supports_digests == (name != "pagerduty"))
    );
}
