//! For any event content, every sink renders a message that its service accepts.

use std::time::{Duration, Instant};

use hookrelay_model::{Description, Severity, Time};
use proptest::{prelude::*, sample::select};

use crate::{
    contracts::assert_contract,
    support::{TestEvent, build_event, build_sink, list_notification_sink_types},
};

/// Below the 8 KB of headers that receivers accept.
const MAX_HEADER_BYTES: usize = 7000;
/// The title and the event type: 700 UTF-16 units of up to 3 bytes each, plus punctuation.
const MAX_LOG_LINE_BYTES: usize = 2200;

#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    " ", " ", "\n", "\n", "\n\n", "\r\n", "\t", "\0", "word", "two words ", "snake_case", "é", "漢字",
    "👩‍👩‍👧‍👦", "🇯🇵", "\u{202e}", "\u{a0}", "*", "**", "_", "__", "~~", "`", "``", "```", "```json\n", "\\",
    "\\<", "\\*", "\\`", "\\[", "\\!", "\\#", "\\-", "\\=", "\\|", "# ", "> ", "- ", "1. ", "    ", "---", "===", "|", "[", "]",
    "(", ")", "!", ":", "\"", "'", "&", "&amp;", "&lt;", "&#64;", "&#10;", "<", ">", "@", "channel",
    "@everyone", "@channel", "@room", "<!channel>", "<@U123>", "<users/all>", "< 10% left", "<b>",
    "</b>", "<!--", "-->", "<li>", "<ul>", "</ul>", "<pre>", "</pre>", "<table><td>", "</td>", "<br>",
    "<h1>", "<script>", "</script>", "<img src=x onerror=y>", "**bold**", "*@here*", "`@code`",
    "[label](https://example.com/a_(b)?c=1&d=|`)", "[@all ]<x>](https://example.com/@all)",
    "[x](javascript:alert(1))", "![i](https://example.com/i.png)", "https://example.com/a_b*c",
    "<ann@example.com>", "](https://example.com)", "\n| a | b |\n|-|-|\n| 1 | 2 |\n", "\n- [x] done",
    "=?utf-8?q?a=0D=0Ab?=", "\r\nBcc: eve@example.com", "{{DATE(x)}}", "$",
];

fn arbitrary_text(max_fragment_count: usize) -> impl Strategy<Value = String> {
    let fragment = prop_oneof![20 => select(FRAGMENTS).prop_map(String::from), 1 => any::<char>().prop_map(String::from)];
    let repeat_count = prop_oneof![8 => Just(1), 2 => 2..20_usize, 1 => 100..300_usize];
    (prop::collection::vec(fragment, 0..max_fragment_count), repeat_count)
        .prop_map(|(fragments, repeat_count)| fragments.concat().repeat(repeat_count))
}

fn arbitrary_event() -> impl Strategy<Value = TestEvent> {
    let url_prefix = select(&["https://example.com/", "http://host:9090/", "javascript:", ""][..]);
    let url = prop::option::of(
        (url_prefix, arbitrary_text(6)).prop_map(|(prefix, suffix)| format!("{prefix}{suffix}")),
    );
    let severity = select(&[Severity::Debug, Severity::Warning, Severity::Critical][..]);
    (arbitrary_text(4), arbitrary_text(8), arbitrary_text(40), url, severity, any::<i64>())
        .prop_map(|(event_type, title, body, url, severity, time)| {
            Description { event_type, title, body, url, severity, time: Some(Time(time)) }.into()
        })
}

fn assert_all_contracts(event: &TestEvent) {
    list_notification_sink_types()
        .for_each(|sink_type| assert_contract(sink_type, &event.render_as_json(sink_type)));
}

proptest! {
    #![proptest_config(hookrelay_fuzz::build_proptest_config(200))]

    #[test]
    fn fuzz_any_event_satisfies_sink_contracts(event in arbitrary_event()) {
        assert_all_contracts(&event);
    }

    #[test]
    fn fuzz_webhook_headers_are_small_and_ascii(mut event in arbitrary_event(), provider_event_id in arbitrary_text(8), header_value in arbitrary_text(8)) {
        event.provider_event_id = Some(provider_event_id);
        let names = ["content-type", "content-length", "x-a", "x-b", "x-c", "webhook-id", "bad name"];
        event.payload.headers = names.into_iter().map(|name| (name, header_value.as_str())).collect();
        let request = event.render_request(&*build_sink("webhook"));
        let headers = request.headers();
        let header_bytes: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        prop_assert!(header_bytes < MAX_HEADER_BYTES);
        prop_assert!(headers.values().all(|value| value.to_str().is_ok()));
        prop_assert!(!headers.contains_key("content-length"));
        prop_assert_eq!(headers.get_all("webhook-id").iter().count(), 1);
    }

    #[test]
    fn fuzz_log_sink_writes_one_line(event in arbitrary_event()) {
        let line = event.render_as_json("log");
        prop_assert!(line.as_str().is_some_and(|text| text.len() < MAX_LOG_LINE_BYTES && !text.contains(char::is_control)));
    }
}

#[test]
fn edge_case_titles_and_bodies_satisfy_contracts() {
    let (emoji, cjk, accents) = ("👩‍👩‍👧‍👦".repeat(500), "漢".repeat(5000), "\u{301}".repeat(9000));
    let edge_cases =
        ["", " \n ", "@everyone", "<!channel>", "**a _b `c [d](", "< 10% left", "a\r\nb"];
    for text in edge_cases.into_iter().chain([&*emoji, &cjk, &accents]) {
        assert_all_contracts(&build_event(text, text));
    }
}

#[test]
fn message_fits_with_maximum_length_link() {
    // Each link is just under 2,000 bytes after escaping, where `&` and `(` count as 5 bytes.
    for filler in ["a".repeat(1980), "&".repeat(396), "(".repeat(396)] {
        let mut event = build_event(&"<@漢".repeat(300), &"<&> ".repeat(2000));
        event.description.event_type = "\"<@".repeat(100);
        event.description.url = Some(format!("http://intranet/?{filler}"));
        assert_all_contracts(&event);
        assert!(event.render_as_json("ntfy")["click"].is_string());
    }
}

#[test]
fn megabyte_body_is_truncated_with_notice() {
    let event =
        build_event("Big", &"Some **words** in a [line](https://example.com/).\n".repeat(21_000));
    for sink_type in list_notification_sink_types() {
        let rendered_message = event.render_as_json(sink_type);
        assert_contract(sink_type, &rendered_message);
        assert!(rendered_message.to_string().contains("… truncated"), "{sink_type}");
    }
}

#[test]
fn rendering_25_mb_body_takes_under_10_seconds() {
    let long_link = format!("[a]: https://example.com/{}\n\n", "x".repeat(1900));
    for (prefix, repeated_text) in [
        ("", "x"),
        ("", "> "),
        ("", "- "),
        ("", "*a "),
        ("", "["),
        ("", "<b>"),
        ("", "\n"),
        (&long_link, "[a]\n"),
    ] {
        let event = build_event(
            "Huge",
            &(prefix.to_owned() + &repeated_text.repeat(25_000_000 / repeated_text.len())),
        );
        let start_time = Instant::now();
        assert_contract("discord", &event.render_as_json("discord"));
        // Rendering takes milliseconds. Parsing all 25 MB would take a minute in a debug build.
        assert!(start_time.elapsed() < Duration::from_secs(10), "{repeated_text:?}");
    }
}
