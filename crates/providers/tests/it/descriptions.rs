//! The event descriptions of each provider.

use hookrelay_model::{Payload, Severity::*};
use hookrelay_providers::Provider;
use serde_json::{Value, json};

use crate::support::*;

/// Returns the sample of `provider_name`, with the values at the JSON pointers in `overrides`
/// replaced.
fn build_modified_sample(provider_name: &str, overrides: Value) -> Payload {
    let sample = receive_event(provider_name, &get_provider(provider_name).build_sample(NOW));
    let mut body: Value = serde_json::from_slice(sample.json.raw()).unwrap();
    for (pointer, value) in overrides.as_object().unwrap() {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        body.pointer_mut(parent).unwrap()[key] = value.clone();
    }
    Payload { body: body.to_string().into(), ..sample.payload }
}

#[test]
fn events_have_expected_type_title_and_severity() {
    #[rustfmt::skip]
    let cases = [
        ("alertmanager", json!({}), "firing", "[FIRING] DiskAlmostFull: A disk is almost full", Critical),
        ("alertmanager", json!({ "/status": "resolved", "/alerts/0/status": "resolved" }), "resolved", "[RESOLVED] DiskAlmostFull: A disk is almost full", Info),
        ("alertmanager", json!({ "/alerts": [{}, {}], "/commonAnnotations": {} }), "firing", "[FIRING:2] DiskAlmostFull", Warning),
        ("cal", json!({}), "booking_created", "New booking: Example Guest - Introduction", Info),
        ("cal", json!({ "/triggerEvent": "BOOKING_CANCELLED" }), "booking_cancelled", "Booking cancelled: Example Guest - Introduction", Info),
        ("cloudflare-notifications", json!({}), "http_alert_origin_error", "Origin errors", Warning),
        ("cloudflare-notifications", json!({ "/alert_type": null, "/alert_event": "ALERT_STATE_EVENT_END" }), "unknown", "Origin errors", Info),
        ("gitea", json!({ "/before": "0000" }), "push.created", "example/shop: example-user created branch main", Info),
        ("gitlab", json!({ "/object_attributes/action": "merge" }), "merge_request.merge", "example/shop !7: Round totals once (merged)", Info),
        ("gitlab", json!({ "/object_kind": "pipeline", "/object_attributes": { "status": "failed", "ref": "main" } }), "pipeline.failed", "example/shop: pipeline failed on main", Error),
        ("gitlab", json!({ "/object_kind": "push", "/object_attributes": null, "/user_username": "ann", "/ref": "refs/heads/a", "/total_commits_count": 3 }), "push", "example/shop: ann pushed 3 commits to a", Info),
        ("grafana", json!({ "/title": "My own title" }), "firing", "My own title", Warning),
        ("linear", json!({}), "issue.create", "Linear create: SHOP-42 Totals are a cent short", Info),
        ("meta", json!({}), "whatsapp_business_account.messages", "WhatsApp message: Is my order on its way?", Info),
        ("pagerduty", json!({}), "incident.triggered", "Incident triggered: Checkout is down", Critical),
        ("sentry", json!({ "/data/issue/level": "fatal" }), "issue.created", "SHOP-1A created: TypeError: total is undefined", Critical),
        ("shopify", json!({}), "orders/create", "New order #1042: 129.50 EUR", Info),
        ("statuspage", json!({}), "incident.created", "[investigating] Elevated API errors", Warning),
        ("statuspage", json!({ "/incident/status": "resolved" }), "incident.resolved", "[resolved] Elevated API errors", Info),
        ("statuspage", json!({ "/incident/status": "in_progress", "/incident/impact": "none" }), "maintenance.started", "[in_progress] Elevated API errors", Warning),
        ("statuspage", json!({ "/incident": null, "/component": { "name": "API" }, "/component_update": { "new_status": "major_outage" } }), "component.status_changed", "API -> major_outage", Critical),
        ("stripe", json!({ "/type": "customer.subscription.created" }), "customer.subscription.created", "New subscription: in_sample", Info),
        ("stripe", json!({ "/type": "invoice.payment_failed", "/data/object/amount_due": 5 }), "invoice.payment_failed", "Invoice payment failed: 0.05 EUR", Warning),
        ("twilio", json!({ "/MessageStatus": "failed", "/From": "" }), "message.failed", "Twilio message failed to +15005550006", Warning),
        ("typeform", json!({}), "form_response", "New response: Feedback", Info),
        ("uptime", json!({ "/alertType": 3, "/alertTypeFriendlyName": "", "/monitorFriendlyName": null }), "monitor.ssl", "https://shop.example.com/: monitor.ssl", Warning),
        ("uptime-kuma", json!({ "/heartbeat": null, "/monitor": null, "/msg": "Testing" }), "monitor.event", "Testing", Info),
        ("vercel", json!({ "/type": "deployment.error" }), "deployment.error", "shop: deployment error (production)", Error),
        ("woocommerce", json!({}), "order.created", "Order created: #1042, 129.50 EUR", Info),
    ];
    for (provider_name, overrides, event_type, title, severity) in cases {
        let description =
            get_description(provider_name, &build_modified_sample(provider_name, overrides));
        assert_eq!(
            (&*description.event_type, &*description.title, description.severity),
            (event_type, title, severity)
        );
    }
}

#[test]
fn stripe_amounts_use_stripe_minor_units() {
    for (currency, amount) in [
        ("usd", "125.00 USD"),
        ("jpy", "12500 JPY"),
        ("kwd", "12.500 KWD"),
        ("huf", "125.00 HUF"),
        ("isk", "125 ISK"),
        ("ugx", "125 UGX"),
        ("mga", "12500 MGA"),
    ] {
        let overrides =
            json!({ "/data/object/amount_paid": 12500, "/data/object/currency": currency });
        assert_eq!(
            get_description("stripe", &build_modified_sample("stripe", overrides)).title,
            format!("Invoice paid: {amount}")
        );
    }
}

#[test]
fn large_id_keeps_precision() {
    let url = get_description("shopify", &get_provider("shopify").build_sample(NOW)).url.unwrap();
    assert_eq!(url, "https://example.myshopify.com/admin/orders/9007199254740993");
}

#[test]
fn plain_values_are_escaped_and_markdown_is_kept() {
    let overrides = json!({ "/data/state/name": "[x](y)\n# z", "/data/priorityLabel": null, "/data/description": "**a**" });
    assert_eq!(
        get_description("linear", &build_modified_sample("linear", overrides)).body,
        "- **State:** \\[x\\](y) \\# z\n\n**a**"
    );
    assert_eq!(
        get_description("typeform", &get_provider("typeform").build_sample(NOW)).body,
        "**How was it?**\n\nQuick and easy\n\n**What did you buy?**\n\nTea, Teapot"
    );
}

#[test]
fn only_web_links_without_credentials_are_shown() {
    for url in [
        "javascript:alert(1)",
        "ftp://example.com/",
        "example.com",
        "https://ann:hunter2@example.com/",
    ] {
        let description = get_description(
            "uptime",
            &build_modified_sample("uptime", json!({ "/monitorURL": url })),
        );
        assert_eq!(description.url, None);
        let unnamed_monitor = build_modified_sample(
            "uptime",
            json!({ "/monitorURL": url, "/monitorFriendlyName": "" }),
        );
        assert!(!get_description("uptime", &unnamed_monitor).title.contains("hunter2"));
    }
}

#[test]
fn unparseable_payload_gets_generic_description() {
    // `email` parses any text as a message without headers.
    let parses_any_body = |provider: &&Provider| ["generic", "email"].contains(&provider.name());
    for provider in Provider::all().filter(|provider| !parses_any_body(provider)) {
        let described_event = describe_event(
            provider.name(),
            &Payload { body: "<xml/>".into(), ..provider.build_sample(NOW) },
        );
        let (title, body) =
            (&*described_event.description.title, &*described_event.description.body);
        assert_eq!(
            (title, body, described_event.parse_failed),
            ("Webhook: shop", "```\n<xml/>\n```", true),
            "{provider:?}"
        );
    }
}

#[test]
fn typeform_description_memory_is_bounded() {
    let fields = json!([{ "id": "a", "title": "*".repeat(60_000) }]);
    let answers = vec![json!({ "field": { "id": "a" }, "text": "yes" }); 100_000];
    let response =
        json!({ "form_id": "f", "definition": { "fields": fields }, "answers": answers });
    let body = json!({ "event_type": "form_response", "form_response": response });
    // Truncating a `String` keeps its capacity, so the capacity shows its peak size.
    assert!(get_description("typeform", &build_payload(&[], body)).body.capacity() < 1 << 20);
}

#[test]
fn setup_instructions_mention_the_url() {
    for provider in Provider::all() {
        assert!(provider.instructions.steps.contains("URL"), "{provider:?}");
    }
}

#[test]
fn statuspage_type_and_severity_depend_on_earlier_updates() {
    for (statuses_newest_first, event_type, severity) in [
        (&["identified"][..], "incident.created", Critical),
        (&["monitoring"], "incident.created", Critical),
        (&["investigating", "investigating"], "incident.updated", Critical),
        (&["identified", "investigating"], "incident.updated", Critical),
        (&["postmortem", "resolved", "identified"], "incident.updated", Info),
        (&["in_progress", "scheduled"], "maintenance.started", Warning),
        (&["in_progress", "in_progress", "scheduled"], "maintenance.updated", Info),
    ] {
        let updates = statuses_newest_first.iter().map(|status| json!({ "status": status }));
        let overrides = json!({
            "/incident/impact": "critical",
            "/incident/status": statuses_newest_first[0],
            "/incident/incident_updates": Value::from_iter(updates),
        });
        let description =
            get_description("statuspage", &build_modified_sample("statuspage", overrides));
        assert_eq!((&*description.event_type, description.severity), (event_type, severity));
    }
}

#[test]
fn shopify_events_type_includes_the_action() {
    for action in ["create", "update", "delete"] {
        let headers = [("shopify-topic", "Product"), ("shopify-action", action)];
        let described_event = describe_event("shopify", &build_payload(&headers, "{}"));
        assert_eq!(described_event.description.event_type, format!("Product/{action}"));
        assert!(!described_event.parse_failed);
    }
}

#[test]
fn event_time_is_read_as_unix_seconds_or_rfc_3339() {
    for (provider_name, field) in [("stripe", "created"), ("standard-webhooks", "created_at")] {
        for time in [json!(NOW.unix_seconds()), json!("2027-01-15T08:00:00.000Z")] {
            let body = json!({ "type": "v1.billing.meter.no_meter_found", field: time });
            let description = get_description(provider_name, &build_payload(&[], &body));
            assert_eq!(description.time, Some(NOW), "{provider_name}: {body}");
        }
    }
}
