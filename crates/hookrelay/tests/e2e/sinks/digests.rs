//! Tests of the `digest` and `catch_up` settings.

use std::{
    collections::VecDeque,
    ops::Range,
    time::{Duration, Instant},
};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{build_source_config, post_event};
use crate::{
    harness::{MockReceiver, MockResponse, ReceivedRequest, TestServer, wait_until},
    providers::{assert_contains_all, collect_field},
};

/// Returns a config with the source `in` and the sink `out`. The placeholder `URL` in `settings` is
/// replaced by the URL of `receiver`.
fn build_config(receiver: &MockReceiver, settings: &str) -> String {
    let settings = settings.replace("URL", &receiver.url(""));
    format!("sinks.out = {{ {settings} }}\n{}", build_source_config(&["out"]))
}

const DISCORD_SETTINGS: &str = "type = 'discord', url = 'URL/hook'";
/// At this rate, [`BACKLOG_SIZE`] messages take over ten minutes, which triggers catch-up.
const SLOW_RATE_SETTING: &str = "rate = '1/2s'";
const BACKLOG_SIZE: usize = 310;
const MATRIX_SETTINGS: &str = "type = 'matrix', server = 'URL', token = 'token', room = '!r:hs'";

async fn post_numbered_events(server: &TestServer, numbers: Range<usize>) {
    for number in numbers {
        let url = format!("https://example.com/{number}");
        post_event(server, json!({ "title": format!("Event #{number}"), "url": url })).await;
    }
}

async fn post_sink_action(server: &TestServer, action: &str) {
    server.post(&format!("/sinks/out/{action}"), json!({})).await.expect_status(200);
}

fn get_title(request: &ReceivedRequest) -> String {
    request.json()["embeds"][0]["title"].as_str().unwrap().into()
}

fn list_delivered_titles(receiver: &MockReceiver) -> Vec<String> {
    receiver
        .requests()
        .iter()
        .filter(|request| request.response_status == 200)
        .map(get_title)
        .collect()
}

/// Asserts that the delivered messages list consecutive event numbers with no gap, and returns the
/// total number of events.
fn assert_consecutive_and_count_events(receiver: &MockReceiver) -> usize {
    let delivered_requests =
        receiver.requests().into_iter().filter(|request| request.response_status == 200);
    delivered_requests.fold(0, |next_number, request| {
        let title = get_title(&request);
        let count = title.split_once(" event").map(|(count, _)| count.parse::<usize>().unwrap());
        let text = match count {
            Some(_) => request.json()["embeds"][0]["description"].as_str().unwrap().into(),
            None => title,
        };
        let mut numbers = text.split('#').skip(1).map(|suffix| {
            suffix.split(|c: char| !c.is_ascii_digit()).next().unwrap().parse::<usize>().unwrap()
        });
        assert_eq!(numbers.next(), Some(next_number), "{text}");
        assert!(
            numbers.zip(next_number + 1..).all(|(number, expected)| number == expected),
            "{text}"
        );
        next_number + count.unwrap_or(1)
    })
}

#[tokio::test]
async fn burst_of_500_events_reaches_discord_in_order_with_default_settings() {
    let (discord_receiver, mut accepted_times) = (MockReceiver::start().await, VecDeque::new());
    discord_receiver.respond_with(move |request| {
        accepted_times.retain(|accepted_at: &Instant| {
            request.received_at - *accepted_at < Duration::from_mins(1)
        });
        let description_length = request.json()["embeds"][0]["description"]
            .as_str()
            .map_or(0, |description| description.chars().count());
        match accepted_times.len() {
            30.. => MockResponse { body: r#"{"retry_after":2}"#.into(), ..429.into() },
            _ if description_length > 4096 => 400.into(),
            _ => {
                accepted_times.push_back(request.received_at);
                200.into()
            }
        }
    });
    let server = TestServer::start(&format!(
        "sources.repo = {{ provider = 'github', unauthenticated = true, sinks = ['out'] }}
        sinks.out = {{ type = 'discord', url = '{}' }}",
        discord_receiver.url("/hook")
    ))
    .await;
    let post_issue_opened_events = async |numbers: Range<usize>| {
        for number in numbers {
            let issue = json!({ "number": number, "title": "Bug", "html_url": format!("https://example.com/{number}") });
            let body =
                json!({ "action": "opened", "issue": issue, "repository": { "full_name": "a/b" } });
            let headers =
                [("x-github-event", "issues"), ("x-github-delivery", &number.to_string())];
            server.post_webhook("/hooks/repo", &headers, body.to_string()).await.expect_status(200);
        }
    };
    post_issue_opened_events(0..300).await;
    let find_digest = async || {
        list_delivered_titles(&discord_receiver).into_iter().find(|title| title.contains(" events"))
    };
    wait_until("a digest", find_digest).await;
    // The remaining 200 events are below the ten-minute catch-up threshold. Pausing prevents the
    // last few from being sent individually.
    post_sink_action(&server, "pause").await;
    post_issue_opened_events(300..500).await;
    post_sink_action(&server, "resume").await;

    server.wait_for_stats(json!({ "delivered": 500, "dead": 0 })).await;
    assert_eq!(assert_consecutive_and_count_events(&discord_receiver), 500);
    assert!(discord_receiver.requests().iter().all(|request| request.response_status == 200));
}

#[tokio::test]
async fn catch_up_sends_critical_events_individually_and_first() {
    let receiver = MockReceiver::start().await;
    let server = TestServer::start(&build_config(
        &receiver,
        &format!("{DISCORD_SETTINGS}, {SLOW_RATE_SETTING}"),
    ))
    .await;
    post_sink_action(&server, "pause").await;
    post_numbered_events(&server, 0..3).await;
    post_event(&server, json!({ "title": "Event #3", "severity": "critical" })).await;
    post_numbered_events(&server, 4..BACKLOG_SIZE).await;
    post_sink_action(&server, "resume").await;
    server.wait_for_stats(json!({ "delivered": BACKLOG_SIZE })).await;
    assert_eq!(list_delivered_titles(&receiver), ["Event #3", "309 events from in"]);

    let deliveries = server.get("/deliveries?limit=500").await.json();
    let get_delivery_id = |number: usize| deliveries[BACKLOG_SIZE - 1 - number]["id"].clone();
    let expected_leader_ids = [
        vec![get_delivery_id(0); BACKLOG_SIZE - 4],
        vec![Value::Null],
        vec![get_delivery_id(0); 3],
    ]
    .concat();
    assert_eq!(collect_field(&deliveries, "foldedInto"), json!(expected_leader_ids));
}

#[tokio::test]
async fn catch_up_applies_to_unordered_sinks() {
    let receiver = MockReceiver::start().await;
    let settings = format!("{DISCORD_SETTINGS}, {SLOW_RATE_SETTING}, concurrency = 4");
    let server = TestServer::start(&build_config(&receiver, &settings)).await;
    post_sink_action(&server, "pause").await;
    post_numbered_events(&server, 0..BACKLOG_SIZE).await;
    post_sink_action(&server, "resume").await;
    server.wait_for_stats(json!({ "delivered": BACKLOG_SIZE })).await;
    let parse_event_count = |title: &String| title.split(' ').next().unwrap().parse().unwrap_or(1);
    let titles = list_delivered_titles(&receiver);
    assert!(
        titles.len() <= 4 && titles.iter().map(parse_event_count).sum::<usize>() >= BACKLOG_SIZE,
        "{titles:?}"
    );
}

#[tokio::test]
async fn backlog_is_not_digested_for_pagerduty_or_when_catch_up_is_disabled() {
    let pagerduty_settings = "type = 'pagerduty', server = 'URL', routing_key = 'key'";
    for settings in [pagerduty_settings, &format!("{DISCORD_SETTINGS}, catch_up = false")] {
        let receiver = MockReceiver::start().await;
        let server = TestServer::start(&build_config(
            &receiver,
            &format!("{settings}, {SLOW_RATE_SETTING}"),
        ))
        .await;
        post_sink_action(&server, "pause").await;
        post_numbered_events(&server, 0..BACKLOG_SIZE).await;
        post_sink_action(&server, "resume").await;
        for (number, request) in receiver.wait_for_requests(2).await.iter().enumerate() {
            assert_eq!(request.json().to_string().matches("Event #").count(), 1);
            assert_contains_all(&request.json().to_string(), &[&format!("Event #{number}")]);
        }
    }
}

#[tokio::test]
async fn digest_uses_one_rate_limit_token_and_excludes_critical_events() {
    let receiver = MockReceiver::start().await;
    let config = build_config(&receiver, &format!("{DISCORD_SETTINGS}, {SLOW_RATE_SETTING}"));
    let server = TestServer::start(&(config.clone() + "routes.out.digest = '2s'")).await;
    post_numbered_events(&server, 0..60).await;
    server.wait_for_stats(json!({ "delivered": 60 })).await;
    // If each member used a rate limit token, the next digest would be delayed by over a minute.
    post_numbered_events(&server, 60..61).await;
    server.wait_for_stats(json!({ "delivered": 61 })).await;
    assert_eq!(assert_consecutive_and_count_events(&receiver), 61);
    assert_contains_all(&format!("{:?}", receiver.requests()[0].body), &["https://example.com/0"]);

    server.reload_config(&(config + "routes.out.digest = '3650d'")).await;
    post_numbered_events(&server, 61..62).await;
    post_event(&server, json!({ "title": "Critical", "severity": "critical" })).await;
    server.wait_for_stats(json!({ "delivered": 62, "pending": 1 })).await;
    assert_eq!(list_delivered_titles(&receiver).last().unwrap(), "Critical");
}

/// Matrix's idempotency key is the transaction id in the request path.
#[tokio::test]
async fn digest_keeps_body_and_idempotency_key_after_crash() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| MockResponse { delay: Duration::from_mins(5), ..200.into() });
    let config = build_config(&receiver, &format!("{MATRIX_SETTINGS}, timeout = '5m'"))
        + "routes.out.digest = '2s'";
    let server = TestServer::start(&config).await;
    post_numbered_events(&server, 0..5).await;
    let interrupted_request = receiver.wait_for_requests(1).await.remove(0);
    post_numbered_events(&server, 5..8).await;
    receiver.respond_with(|_| 200);

    let server = server.restart(Signal::KILL).await;
    server.wait_for_stats(json!({ "delivered": 8, "pending": 0 })).await;
    let requests_after_restart = &receiver.requests()[1..];
    assert_eq!(
        (&requests_after_restart[0].path, &requests_after_restart[0].body),
        (&interrupted_request.path, &interrupted_request.body)
    );
    let bodies: String =
        requests_after_restart.iter().map(|request| request.json()["body"].to_string()).collect();
    (0..8).for_each(|number| {
        assert_eq!(bodies.matches(&format!("Event #{number}")).count(), 1, "{bodies}")
    });
}

/// With a reused key, Matrix would drop the digest as a duplicate and lose its other members. The
/// key is the transaction id in the request path.
#[tokio::test]
async fn digest_does_not_reuse_idempotency_key_of_single_message_after_crash() {
    let receiver = MockReceiver::start().await;
    receiver.respond_with(|_| MockResponse { delay: Duration::from_mins(5), ..200.into() });
    let config =
        build_config(&receiver, &format!("{MATRIX_SETTINGS}, timeout = '5m', {SLOW_RATE_SETTING}"));
    let server = TestServer::start(&config).await;
    post_numbered_events(&server, 0..1).await;
    receiver.wait_for_requests(1).await;
    post_numbered_events(&server, 1..BACKLOG_SIZE).await;
    receiver.respond_with(|_| 200);

    let server = server.restart(Signal::KILL).await;
    server.wait_for_stats(json!({ "delivered": BACKLOG_SIZE })).await;
    let requests = receiver.requests();
    assert!(requests.len() == 2 && requests[0].path != requests[1].path);
}

#[tokio::test]
async fn failed_digest_is_redelivered_with_all_members() {
    for (status_code, needs_replay) in [(400, true), (404, false)] {
        let receiver = MockReceiver::start().await;
        receiver.respond_with(move |_| status_code);
        let settings = format!(
            "{DISCORD_SETTINGS}, rate = '100/s', retry = {{ first = '5ms', max = '50ms' }}"
        );
        let server = TestServer::start(
            &(build_config(&receiver, &settings) + "routes.out.digest = '300ms'"),
        )
        .await;
        let mut posted_count = 0;
        // Five consecutive 404 responses open the circuit breaker, which requeues the dead
        // deliveries. After a 400, they stay dead until they are replayed.
        while receiver.requests().len() < 5 {
            let request_count = receiver.requests().len();
            post_numbered_events(&server, posted_count..posted_count + 4).await;
            posted_count += 4;
            receiver.wait_for_requests(request_count + 1).await;
        }
        server.wait_for_stats(json!({ "dead": if needs_replay { posted_count } else { 0 } })).await;
        receiver.respond_with(|_| 200);
        if needs_replay {
            server.post("/deliveries/replay", json!({ "sink": "out" })).await.expect_status(200);
        }
        server.wait_for_stats(json!({ "delivered": posted_count, "dead": 0 })).await;
        let parse_event_count =
            |title: &String| title.split(' ').next().unwrap().parse::<usize>().unwrap();
        assert_eq!(
            list_delivered_titles(&receiver).iter().map(parse_event_count).sum::<usize>(),
            posted_count
        );
    }
}

#[tokio::test]
async fn replayed_delivery_is_filtered_before_joining_digest() {
    let receiver = MockReceiver::start().await;
    let build_config_with_filter = |left_operand| {
        let base_config =
            build_config(&receiver, &format!("{DISCORD_SETTINGS}, {SLOW_RATE_SETTING}"));
        format!("{base_config}routes.out.filter.when = '{left_operand} > 5'")
    };
    let server = TestServer::start(&build_config_with_filter("payload.n")).await;
    post_sink_action(&server, "pause").await;
    for field_value in [vec![json!(9); BACKLOG_SIZE], vec![json!("1")]].concat() {
        post_event(&server, json!({ "n": field_value, "id": fastrand::u64(..) })).await;
    }
    server.reload_config(&build_config_with_filter("payload.n | int")).await;
    let replay_response: Value =
        server.post("/deliveries/replay", json!({ "sink": "out" })).await.json();
    assert_eq!(replay_response["count"], 1);
    post_sink_action(&server, "resume").await;
    server.wait_for_stats(json!({ "delivered": BACKLOG_SIZE, "filtered": 1 })).await;
}
