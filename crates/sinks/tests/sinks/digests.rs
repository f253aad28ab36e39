use hookrelay_model::{Description, Severity, Time};
use hookrelay_sinks::build_digest;

use crate::{
    contracts::assert_contract,
    support::{TestEvent, expect_str, list_notification_sink_types},
};

fn build_orders(count: usize) -> Vec<Description> {
    let build_order = |number: usize| Description {
        event_type: if number.is_multiple_of(3) { "order.paid" } else { "order.created" }.into(),
        title: format!("Order {number}"),
        url: Some(format!("https://shop.example.com/orders/{number}")),
        time: Some(Time(number as i64)),
        ..Description::default()
    };
    (1..=count).map(build_order).collect()
}

fn build_shop_digest(events: &[Description], total_count: usize) -> Description {
    build_digest(&events.iter().map(|event| ("shop", event)).collect::<Vec<_>>(), total_count)
}

#[test]
fn digest_counts_and_lists_events_in_order() {
    let mut events = build_orders(3);
    events[1].severity = Severity::Error;
    events[2].url = None;
    let description = build_shop_digest(&events, 3);
    assert_eq!(description.title, "3 events from shop");
    assert_eq!((description.severity, description.time), (Severity::Error, Some(Time(3))));
    assert_eq!(
        expect_str(
            &TestEvent::from(description).render_as_json("discord")["embeds"][0]["description"]
        )
        .replace('\u{a0}', " "),
        "2 × order.created, 1 × order.paid\n\n\
         1. [Order 1](https://shop.example.com/orders/1)\n\
         2. [Order 2](https://shop.example.com/orders/2) · 🔴 error\n\
         3. Order 3"
    );
}

#[test]
fn digest_names_multiple_sources() {
    let events = build_orders(2);
    let description = build_digest(&[("shop", &events[0]), ("outlet", &events[1])], 2);
    assert_eq!(description.title, "2 events from outlet and shop");
    assert!(description.body.ends_with(" · outlet\n"));
}

#[test]
fn title_cannot_inject_entries_or_links() {
    let mut events = build_orders(1);
    events[0].title = "a](https://evil.test)\n2. **b** <i>&amp; `c`".into();
    events[0].url = Some("https://example.com/(a)?b&copy;=1".into());
    let rendered = TestEvent::from(build_shop_digest(&events, 1)).render_as_json("ntfy");
    assert_eq!(rendered["title"], "1 event from shop");
    assert!(expect_str(&rendered["message"]).ends_with(
        "\n\n1. a](https://evil.test) 2. **b** <i>&amp; `c` (https://example.com/(a)?b&copy;=1)"
    ));
}

#[test]
fn total_count_is_kept_after_truncation() {
    let description = build_shop_digest(&build_orders(200), 500);
    assert_eq!(description.title, "500 events");
    assert!(
        description.body.contains("Of the first 200")
            && description.body.ends_with("… and 300 more\n")
    );
    let event = TestEvent::from(description);
    for sink_type in list_notification_sink_types() {
        let rendered = event.render_as_json(sink_type);
        assert_contract(sink_type, &rendered);
        let rendered = rendered.to_string();
        assert!(rendered.contains("500 events") && rendered.contains("orders/1"), "{sink_type}");
        assert!(
            rendered.contains("… truncated") != rendered.contains("and 300 more"),
            "{sink_type}"
        );
    }
    assert!(expect_str(&event.render_as_json("smtp")["html"]).contains("Order 200"));
}
