//! Fuzz tests for expressions, filters and templates.
#![cfg(test)]

use hookrelay_fuzz::{fuzz_bytes, fuzz_text};
use hookrelay_model::{Description, EventId, Json, Payload, SettingsReader, Time};
use hookrelay_templates::{Expression, Filter, PayloadTemplate, RuleContext, Templates};
use serde_json::json;

const ORDER_JSON: &str = r#"{"id": 9007199254740993, "total": 1250, "price": "5.00", "note": null,
    "huge": 1234567890123456789012345678901234567890123, "paid": true, "currency": "usd",
    "created": 1798902245, "tags": ["a", "b"], "link": "https://a.example/x y", "rate": -1.5e3,
    "customer": {"name": "A *b* \"c\"\n\u00e9\ud83d\ude00"}, "items": [{"n": 1}, {"n": 7}, {}]}"#;

fn with_rule_context(body: &[u8], callback: impl FnOnce(&RuleContext)) {
    let headers = [("x-kind", "push")].into_iter().collect();
    let payload = Payload { headers, body: body.to_vec().into(), ..Payload::default() };
    callback(&RuleContext {
        json: &Json::parse(payload.body.clone()).unwrap_or_default(),
        payload: &payload,
        parse_query: |_| Ok(Json::default()),
        unreadable_body: None,
        description: &Description { time: Some(Time(0)), ..Description::default() },
        event_id: EventId { row_id: 1, nonce: 2 },
        provider_event_id: None,
        source_name: "shop",
        provider_name: "generic",
    });
}

const EXPRESSIONS: [&str; 8] = [
    "1000 < payload.total <= 1250 and not (payload.note == none or payload.huge > payload.id)",
    "payload.price | float * 2 // 3 % 7 ** 2 - -payload.rate / payload.total + payload.id",
    "'a' in payload.tags and payload.tags[-1] is startingwith('b') and headers.x_kind != ''",
    "payload.items | selectattr('n', '<', 5) | map(attribute='n') | list | length",
    "[payload.absent | default(3), payload.customer.name[1:3] | upper, event.severity >= 'error']",
    "payload.total | money(payload.currency) ~ payload.created | date ~ event.time | date",
    "payload.customer.name | truncate(5) | urlencode if payload.paid else payload | tojson(2)",
    "payload.tags | sort | join(', ') | replace('a', 'b') ~ payload.rate | round(1) | abs | int",
];

const TEMPLATES: [&str; 5] = [
    "**{{ payload.customer.name }}** `{{ payload.tags }}` [a]({{ payload.link }}?b={{ payload.id }})",
    "{% for item in payload.items[:10] if item.n %}\n- {{ loop.index }} {{ item.n }}{%- endfor %}",
    "{% set a = payload.note %}{% if a is none %}```\n{{ payload }}\n```{% else %}{{ skip() }}{% endif %}",
    r#"{"id": {{ payload.huge }}, "by": "\"{{ payload.customer.name }}", "n": {{ payload.items }}}"#,
    "https://shop.example/{{ payload.customer.name }}{# note #}{% raw %}{{{% endraw %}",
];

type Rule = Box<dyn Fn(&RuleContext)>;

/// Compiles `source` as each kind of rule for which it is valid.
fn compile_rules(source: &str) -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    if let Ok(expression) = Expression::new("order_by", source) {
        rules.push(Box::new(move |rule_context| drop(expression.evaluate_key(rule_context))));
    }
    if let Ok(filter) = Filter::new(json!({ "when": source })) {
        rules.push(Box::new(move |rule_context| drop(filter.find_rejection_reason(rule_context))));
    }
    if !source.contains(['{', '}']) {
        return rules;
    }
    for key in ["title", "body", "url"] {
        let reader = &mut SettingsReader::new(json!({ key: source })).unwrap();
        let Ok(templates) = Templates::configure(reader) else { continue };
        rules.push(Box::new(move |rule_context| {
            let description = templates
                .apply(rule_context)
                .map(|applied| applied.description)
                .unwrap_or_default();
            assert!(!description.title.contains(char::is_control));
            assert!(description.url.is_none_or(|url| url.starts_with("http")));
        }));
    }
    if let Ok(template) = PayloadTemplate::new(source) {
        rules.push(Box::new(move |rule_context| drop(template.render(rule_context))));
    }
    rules
}

#[test]
fn fuzz_rules_compile_and_run_without_panic() {
    fuzz_text(3000, &[&EXPRESSIONS[..], &TEMPLATES].concat(), |source| {
        let rules = compile_rules(source);
        with_rule_context(ORDER_JSON.as_bytes(), |rule_context| {
            rules.iter().for_each(|rule| rule(rule_context))
        });
        !rules.is_empty()
    });
}

#[test]
fn fuzz_rules_run_on_any_payload() {
    let rule_sets: Vec<_> = EXPRESSIONS.into_iter().chain(TEMPLATES).map(compile_rules).collect();
    assert_eq!(rule_sets.iter().position(Vec::is_empty), None);
    fuzz_bytes(1000, &[ORDER_JSON], |body| {
        with_rule_context(body, |rule_context| {
            rule_sets.iter().flatten().for_each(|rule| rule(rule_context))
        });
        Json::parse(body.to_vec().into()).is_some()
    });
}
