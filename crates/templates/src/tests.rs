mod builtins;

use std::time::{Duration, Instant};

use proptest::prelude::*;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use crate::*;
use hookrelay_model::{
    Description, EventId, Json, Payload, SettingsReader, Severity, Time, ValidationError,
    ValidationErrorKind::{self, Invalid, UnknownKey, UnknownValue},
};

const ORDER_JSON: &str = r#"{"id": 9007199254740993, "wide": 18446744073709551617, "total": 1250,
    "huge": 1234567890123456789012345678901234567890123, "price": "5.00", "note": null,
    "paid": true, "currency": "usd", "created": 1798902245, "tags": ["a", "b"], "empty": "",
    "customer": {"name": "A *b* \"c\""}, "items": [{"n": 1}, {"n": 7}, {}]}"#;

fn with_rule_context<T>(body: &str, callback: impl FnOnce(&RuleContext) -> T) -> T {
    let headers = [("x-github-event", "push")].into_iter().collect();
    let payload = Payload { headers, body: body.to_owned().into(), ..Payload::default() };
    let description = Description {
        event_type: "Order.Item.paid".into(),
        title: "Paid".into(),
        body: "**Paid**".into(),
        url: Some("https://shop.example/".into()),
        severity: Severity::Warning,
        time: Some(Time(0)),
    };
    callback(&RuleContext {
        json: &Json::parse(payload.body.clone()).unwrap_or_default(),
        payload: &payload,
        parse_query: |_| Ok(Json::default()),
        unreadable_body: None,
        description: &description,
        event_id: EventId { row_id: 1, nonce: 2 },
        provider_event_id: None,
        source_name: "shop",
        provider_name: "generic",
    })
}

fn evaluate_filter(filter: Value) -> Result<bool, RuleError> {
    with_rule_context(ORDER_JSON, |rule_context| {
        Ok(Filter::new(filter).unwrap().find_rejection_reason(rule_context)?.is_none())
    })
}

fn compile_templates(table: Value) -> Result<Templates, ValidationError> {
    Templates::configure(&mut SettingsReader::new(table).unwrap())
}

fn apply_templates(table: Value, body: &str) -> Result<Option<Description>, RuleError> {
    let applied = with_rule_context(body, |rule_context| {
        compile_templates(table).unwrap().apply(rule_context)
    });
    applied.map(|applied| applied.first_error.map_or(Ok(applied.description), Err)).transpose()
}

fn render_title(template: &str) -> Result<String, RuleError> {
    Ok(apply_templates(json!({ "title": template }), ORDER_JSON)?.unwrap().title)
}

fn render_payload(template: &str, body: &str) -> Result<String, RuleError> {
    let json = with_rule_context(body, |rule_context| {
        PayloadTemplate::new(template).unwrap().render(rule_context)
    })?;
    Ok(String::from_utf8(json.unwrap().into()).unwrap())
}

/// Asserts that `error` has `kind` and `path`, and that its message or hint contains
/// `expected_substring`.
#[track_caller]
fn assert_error(
    error: &ValidationError,
    kind: ValidationErrorKind,
    path: &str,
    expected_substring: &str,
) {
    assert_eq!((error.kind, &*error.path.join(".")), (kind, path), "{error}");
    assert!(
        error.to_string()[path.len()..].contains(expected_substring),
        "{expected_substring}: {error}"
    );
}

#[test]
fn large_integer_with_zero_fraction_keeps_precision() {
    let body = r#"{"id": 820982911946154508.00, "price": 12.0, "ratio": 1000000000000000.5}"#;
    let table = json!({ "title": "{{ payload.id }} {{ payload.price }} {{ payload.ratio }}" });
    let title = apply_templates(table, body).unwrap().unwrap().title;
    assert_eq!(title, "820982911946154508 12.0 1000000000000000.5");
}

#[test]
fn conditions_evaluate_identically_in_filters_and_templates() {
    let true_cases = [
        "payload.total > 1000 and payload.total<=1250.0",
        "1000 < payload.total <= 1250 != 3",
        "payload.price | float < 100",
        "payload.id == 9007199254740993 and payload.id != 9007199254740992",
        "payload.wide == 18446744073709551617 and payload.wide > 18446744073709551616",
        "payload.huge > payload.wide and payload.huge == payload.huge",
        "payload.note == none and payload.note is none and payload.note != 5",
        "payload.absent is undefined and not payload.absent.deeper",
        "not (payload.absent == 1) and not (payload.absent in [1])",
        "payload.absent | default(3) == 3 and payload.note | default(3) == 3",
        "payload.absent | float(2) == 2",
        "'a' in payload.tags and 'c' not in payload.tags and 'name' in payload.customer",
        "payload.tags == ['a', 'b'] and payload.tags[-1] == 'b' and payload.tags.0 == 'a'",
        "payload.price in [5, '5.00'] and 'us' in payload.currency",
        "payload.items | selectattr('n', '<', 5) | list | length == 1",
        "payload.total * 2 - 500 == 2000 and 0 + 0 == 0",
        "headers['X-GitHub-Event'] == 'push' and headers.x_github_event == 'push'",
        "event.severity > 'info' and event.severity < 'error' and event.source == 'shop'",
        "payload.currency is startingwith('u') and payload.currency != 5",
    ];
    let false_cases = [
        "payload.absent < 5",
        "payload.absent.deeper[0] >= 5",
        "payload.absent != 5",
        "payload.absent == payload.other",
        "payload.absent not in ['a']",
        "'a' not in payload.absent",
        "'a' in payload.note",
        "payload.note < 5",
        "payload.note.deeper < 5",
        "payload.absent | float < 5",
        "payload.note | int < 5",
        "payload.note | lower == 'none'",
        "payload.absent * 2 < 5",
        "0 < payload.absent < 5",
        "1 < payload.total < 5",
        "payload.absent is lt(5)",
        "payload.paid == 1",
        "none < 5",
    ];
    for (cases, expected) in [(&true_cases[..], true), (&false_cases[..], false)] {
        for when in cases {
            assert_eq!(evaluate_filter(json!({ "when": when })), Ok(expected), "{when}");
            assert_eq!(
                render_title(&format!("{{{{ {when} }}}}")),
                Ok(expected.to_string()),
                "{when}"
            );
        }
    }
}

#[test]
fn numeric_string_requires_explicit_conversion() {
    let cases = [
        "payload.price > 100",
        r#""5.00" > 100"#,
        "100 <= payload.price",
        "payload.price > '100'",
        "payload.price != 5",
        "payload.price in [5]",
        "payload.price * 100",
        "0 < payload.price < 9",
        "[payload.price] | select('gt', 100) | list",
    ];
    for when in cases {
        let errors = [
            evaluate_filter(json!({ "when": when })).err(),
            render_title(&format!("{{{{ {when} }}}}")).err(),
        ];
        for error in errors {
            assert!(error.is_some_and(|error| error.to_string().contains("| float")), "{when}");
        }
    }
    assert!(evaluate_filter(json!({ "when": "payload.tags > 1" })).is_err());
    assert!(evaluate_filter(json!({ "when": "payload.paid > 0" })).is_err());
}

#[test]
fn filter_matches_types_and_severities() {
    let cases = [
        (json!({}), true),
        (json!({ "types": ["*"] }), true),
        (json!({ "types": ["ORDER.*"] }), true),
        (json!({ "types": [" order.item.paid "] }), true),
        (json!({ "types": ["order", "order.item.paid.*", "ord.*"] }), false),
        (json!({ "types": ["order.*"], "exclude_types": ["order.item.*"] }), false),
        (json!({ "severities": ["Warning"] }), true),
        (json!({ "severities": ["error"] }), false),
        (json!({ "severities": ["warning"], "exclude_severities": ["warning"] }), false),
        (json!({ "types": ["*"], "when": "payload.note" }), false),
    ];
    for (filter, expected) in cases {
        assert_eq!(evaluate_filter(filter.clone()), Ok(expected), "{filter}");
    }
}

#[test]
fn invalid_rules_fail_to_compile() {
    let filter_cases = [
        (json!({ "when": "paylod.a" }), UnknownValue, "when", "`payload`"),
        (json!({ "when": "payload.a | flaot" }), UnknownValue, "when", "`float`"),
        (json!({ "when": "event.titel" }), UnknownValue, "when", "`title`"),
        (json!({ "when": "payload.a is defind" }), UnknownValue, "when", "`defined`"),
        (json!({ "when": "payload.a.startswith('x')" }), Invalid, "when", "startingwith"),
        (json!({ "when": "payload.a == null" }), Invalid, "when", "`none`"),
        (json!({ "when": "skip()" }), UnknownValue, "when", "function `skip`"),
        (json!({ "when": "{{ payload.a }}" }), Invalid, "when", "`{{`"),
        (json!({ "when": "payload.a >" }), Invalid, "when", "syntax"),
        (json!({ "when": "payload.a }} b" }), Invalid, "when", "syntax"),
        (json!({ "when": "1+".repeat(20_000) + "1" }), Invalid, "when", "tokens"),
        (json!({ "types": ["order*"] }), Invalid, "types.0", "pattern"),
        (json!({ "types": [] }), Invalid, "types", "empty"),
        (json!({ "severities": ["warnng"] }), UnknownValue, "severities.0", "`warning`"),
        (json!({ "typs": ["a"] }), UnknownKey, "typs", "`types`"),
    ];
    for (filter, kind, path, expected_substring) in filter_cases {
        assert_error(&Filter::new(filter).unwrap_err(), kind, path, expected_substring);
    }
    let template_cases = [
        ("title", "{{ skp() }}", UnknownValue, "`skip`"),
        ("body", "a\n{% if %}", Invalid, "line 2"),
        ("body", "{% include 'x' %}", Invalid, "`include`"),
        ("body", "{% macro m() %}{% endmacro %}", Invalid, "macros"),
        ("body", "{% for a in payload recursive %}{% endfor %}", Invalid, "recursive"),
        ("body", "{% set a = namespace() %}", UnknownValue, "function `namespace`"),
        ("body", &"{% set a = [payload] %}".repeat(1000), Invalid, "tokens"),
        ("body", &("{% if a %}".to_owned() + &"{% elif a %}".repeat(101)), Invalid, "`elif`"),
        ("body", &"{% set a = [payload] %}".repeat(201), Invalid, "200 lists"),
        ("body", &("{{ ".to_owned() + &"(range(".repeat(100)), Invalid, "32 deep"),
        ("body", "a ` {{ payload.a }}", Invalid, "backtick"),
        ("url", "javascript:alert(1)", Invalid, "http"),
        ("severity", "high", UnknownValue, "`high`"),
    ];
    for (key, source, kind, expected_substring) in template_cases {
        assert_error(
            &compile_templates(json!({ key: source })).unwrap_err(),
            kind,
            key,
            expected_substring,
        );
    }
    for payload in
        [r#"{% if payload.a %}"{% endif %}{{ payload.b }}"#, r#""\{{ payload }}""#, "{a}"]
    {
        assert!(PayloadTemplate::new(payload).is_err(), "{payload}");
    }
}

#[test]
fn maximum_nesting_does_not_overflow_stack() {
    let nesting = format!("{{% set x = {}x{} %}}", "[".repeat(30), "]".repeat(30)).repeat(6);
    let template = format!(
        "{{% set x = payload %}}{nesting}{{{{ x == [x] }}}} {{{{ [x] | join is string }}}}"
    );
    assert_eq!(render_title(&template).unwrap(), "false true");
    let branches = "{% elif payload.note %}".repeat(100);
    assert_eq!(
        render_title(&format!("{{% if 0 %}}{branches}{{% else %}}a{{% endif %}}")).unwrap(),
        "a"
    );
    assert_eq!(
        evaluate_filter(json!({ "when": "payload.paid".to_owned() + &"|bool".repeat(240) })),
        Ok(true)
    );
    // With all limits combined, each source is rejected for its depth or for its unclosed brackets.
    for depth in [0, 40, 80, 140] {
        for operator in ["not ", "-", "1 if 0 else ", "1 ** ", "1 + "] {
            let (blocks, calls) = ("{% if 1 %}".repeat(depth), "range(".repeat(32));
            let chain = operator.repeat(420 / operator.split_whitespace().count());
            let source = format!("{{% if 0 %}}{branches}{blocks}{{{{ {calls}{chain}1");
            let reader = &mut SettingsReader::new(json!({ "title": source })).unwrap();
            assert_error(&Templates::configure(reader).unwrap_err(), Invalid, "title", "syntax");
        }
    }
}

#[test]
fn key_is_none_if_any_part_is_absent() {
    let evaluate_key = |source| {
        with_rule_context(ORDER_JSON, |rule_context| {
            Expression::new("dedupe", source).unwrap().evaluate_key(rule_context)
        })
    };
    let present_cases = [
        ("payload.id", "9007199254740993"),
        ("payload.huge", "1234567890123456789012345678901234567890123"),
        ("payload.currency ~ ':' ~ payload.total", "usd:1250"),
        ("[payload.currency, payload.total]", r#"["usd","1250"]"#),
        ("payload.absent or payload.total", "1250"),
    ];
    for (source, expected) in present_cases {
        assert_eq!(evaluate_key(source), Ok(Some(expected.into())));
    }
    let absent_cases = [
        "payload.absent.id",
        "payload.note",
        "payload.empty",
        "payload.absent | string",
        "payload.absent ~ ':' ~ payload.total",
        "[payload.total, payload.note]",
        "[payload.absent, 1] | join(':')",
        "'%s:' | format(payload.absent)",
    ];
    for source in absent_cases {
        assert_eq!(evaluate_key(source), Ok(None), "{source}");
    }
}

#[test]
fn title_renders_as_single_plain_line() {
    let cases = [
        (" {{ payload.customer.name }}\r\n\t{{ payload.note }}x", r#"A *b* "c" x"#),
        (
            "{{ payload.wide }} {{ payload.paid }} {{ payload.tags }}",
            r#"18446744073709551617 true ["a", "b"]"#,
        ),
        ("{{ 'a' ~ payload.note ~ payload.paid }}", "atrue"),
        ("{{ payload.total | money(payload.currency) }}", "12.50 USD"),
        ("{{ payload.created | date }}", "2027-01-02 15:04 UTC"),
        ("{{ (payload.created * 1000) | date('%F') }}", "2027-01-02"),
        (
            "{{ '2027-01-02T23:00:00-02:00' | date('%F') }} {{ '2027-01-02' | date('%d') }}",
            "2027-01-03 02",
        ),
        ("{{ 'äöüäöü' | truncate(4) }} {{ 'abc' | truncate(length=3) }}", "äöü… abc"),
        ("{% for event in payload.items %}{{ loop.index }}{{ event.n }}{% endfor %}", "11273"),
        ("{{ payload.absent }}", "Paid"),
    ];
    for (template, expected) in cases {
        assert_eq!(render_title(template).as_deref(), Ok(expected));
    }
    assert_eq!(render_title("{{ 'x' * 5000 }}").unwrap().chars().count(), 1000);
}

#[test]
fn markdown_escaping_depends_on_context() {
    let cases = [
        ("**{{ payload.a }}** {{ event.body }}", r"**\*a\* \`\`\` (b)** **Paid**"),
        ("`{{ payload.a }}`", "`*a* ˋˋˋ (b)`"),
        ("```\n{{ payload.a }}\n```\n{{ '*' }}", "```\n*a* ˋˋ` (b)\n```\n\\*"),
        ("[x](https://a.example/{{ payload.a[:3] }})", "[x](https://a.example/%2Aa%2A)"),
        ("[x]({{ 'https://a.example/?b=(c)' }})", "[x](https://a.example/?b=%28c%29)"),
        ("{{ payload.a[:3] | safe }} {{ payload.a[:3] | tojson }}", r#"*a* "\*a\*""#),
        ("{% set x %}*{{ '_' }}*{% endset %}{{ x ~ '_' }}", r"*\_*\_"),
    ];
    for (template, expected) in cases {
        let result = apply_templates(json!({ "body": template }), r#"{"a": "*a* ``` (b)"}"#);
        assert_eq!(result.unwrap().unwrap().body, expected);
    }
    assert!(
        compile_templates(json!({ "body": "{{ event.body }}" })).unwrap().reads_description_body()
    );
    assert!(
        !compile_templates(json!({ "body": "{{ event.title }}" }))
            .unwrap()
            .reads_description_body()
    );
}

#[test]
fn url_template_requires_http_and_encodes_parts() {
    let body =
        r#"{"link": "https://a.example/?b=c#d", "id": "x/1?&", "bad": "javascript:alert(1)"}"#;
    let render_url = |template| {
        apply_templates(json!({ "url": template }), body)
            .map(|description| description.unwrap().url.unwrap())
    };
    assert_eq!(render_url("{{ payload.link }}").unwrap(), "https://a.example/?b=c#d");
    assert_eq!(
        render_url("https://a.example/{{ payload.id }}").unwrap(),
        "https://a.example/x/1%3F%26"
    );
    assert_eq!(render_url("{{ payload.absent }}").unwrap(), "https://shop.example/");
    assert!(render_url("{{ payload.bad }}").is_err());
}

#[test]
fn skip_applies_to_description_and_payload_templates() {
    let skip_template = "{% if payload.paid %}{{ skip() }}{% endif %}";
    assert_eq!(
        apply_templates(json!({ "title": "{{ 'a' > 1 }}", "severity": skip_template }), ORDER_JSON),
        Ok(None)
    );
    assert_eq!(
        with_rule_context(ORDER_JSON, |rule_context| PayloadTemplate::new(skip_template)
            .unwrap()
            .render(rule_context)),
        Ok(None)
    );
    let result = apply_templates(json!({ "severity": format!("{skip_template} Error") }), "{}");
    assert_eq!(result.unwrap().unwrap().severity, Severity::Error);
}

#[test]
fn payload_template_preserves_exact_values() {
    let template = r#"[{{ payload.huge }},{{ payload.wide }},{{ payload.absent }},{{ payload.tags }},
        {{ {"z": payload.huge, "a": [payload.note]} }},{{ payload.price | tojson }},"{{ [1] | tojson }}",
        {{ "1,2" | safe }},{{ event.body }}]"#;
    let huge_integer = "1234567890123456789012345678901234567890123";
    let expected = format!(
        r#"[{huge_integer},18446744073709551617,null,["a","b"],{{"z":{huge_integer},"a":[null]}},"5.00","[1]","1,2","**Paid**"]"#
    );
    assert_eq!(render_payload(template, ORDER_JSON).unwrap().replace([' ', '\n'], ""), expected);
    let error = render_payload("{{ 1 }} {{ 2 }}", ORDER_JSON).unwrap_err();
    assert!(error.config_key == "payload" && error.message.contains("JSON"), "{error}");
}

#[test]
fn oversized_result_is_rejected_before_it_is_built() {
    let (text, rows) = (",\n".repeat(600_000), vec![json!({}); 200_000]);
    let payload = json!({ "text": text, "rows": rows, "width": 100_000_000 }).to_string();
    for expression in [
        "payload.text | split(',')",
        "payload.text | lines",
        "payload.text | list",
        "payload.text | indent(width=100)",
        "payload.text | replace(',', 'x' * 100)",
        "[payload.text] | map('split', ',')",
        "payload.rows | list",
        "'-' * payload.width",
    ] {
        let error = render_payload(&format!("{{{{ ({expression}) | length }}}}"), &payload);
        assert!(error.unwrap_err().to_string().contains("memory limit"), "{expression}");
    }
    let template = "{{ payload.text | split(',', 2) | length }}";
    assert_eq!(render_payload(template, &payload).unwrap(), "3");
}

#[test]
fn fuel_limit_stops_unbounded_templates_but_allows_large_payloads() {
    let large_payload = json!({ "text": "x".repeat(20 << 20) }).to_string();
    assert_eq!(
        render_payload("[{{ payload }}]", &large_payload).unwrap().len(),
        large_payload.len() + 2
    );

    let medium_payload = json!({ "text": "x".repeat(100_000) }).to_string();
    let unbounded_templates = [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{{ 'x' * 9999999999 }}",
        "{{ 'x' * 2000000 }}",
        "{{ [payload] * 50000 }}",
    ];
    for template in unbounded_templates {
        let start_time = Instant::now();
        assert!(
            apply_templates(json!({ "body": template }), &medium_payload).is_err(),
            "{template}"
        );
        assert!(start_time.elapsed() < Duration::from_secs(20), "{template}");
    }

    let nesting = "[".repeat(5000) + &"]".repeat(5000);
    let deep_payload = format!(r#"{{"a": {nesting}, "b": {nesting}}}"#);
    assert!(
        render_payload("[{{ payload.a == payload.b }}, {{ payload | tojson(2) }}]", &deep_payload)
            .is_ok()
    );
}

#[test]
fn container_over_child_limit_fails_on_access_but_serializes() {
    let build_payload =
        |item_count: usize| format!(r#"{{"id":1,"list":[{}7]}}"#, "0,".repeat(item_count - 1));
    let length_and_last_template = "[{{ payload.list | length }}, {{ payload.list[-1] }}]";
    assert_eq!(
        render_payload(length_and_last_template, &build_payload(500_000)).unwrap(),
        "[500000, 7]"
    );
    let oversized_payload = build_payload(500_001);
    for template in [
        "{{ payload.list[0] | default(1) }}",
        "{{ payload.list | length }}",
        "{{ 7 in payload.list }}",
        "[{% for item in payload.list %}{% endfor %}]",
    ] {
        assert!(render_payload(template, &oversized_payload).is_err(), "{template}");
    }
    assert_eq!(render_payload("{{ payload.id }}", &oversized_payload).unwrap(), "1");
    assert!(
        render_payload("{{ payload | tojson }}", &oversized_payload).unwrap() == oversized_payload
    );
}

fn parse_markup_events(markdown: &str) -> Vec<Event<'_>> {
    let options = Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH;
    let is_plain = |event: &Event| {
        use Event::{End, HardBreak, SoftBreak, Start, Text};
        matches!(
            event,
            Text(_) | SoftBreak | HardBreak | Start(Tag::Paragraph) | End(TagEnd::Paragraph)
        )
    };
    Parser::new_ext(markdown, options).filter(|event| !is_plain(event)).collect()
}

proptest! {
    #![proptest_config(hookrelay_fuzz::build_proptest_config(3000))]

    #[test]
    fn fuzz_escaped_markdown_contains_no_markup(text in "([ -/:-@\\[-`{-~ \t\r\n\n]|a|1|é|amp;|    ){0,16}") {
        let escaped = hookrelay_model::text::escape_markdown(&text);
        prop_assert_eq!(parse_markup_events(&escaped), []);
        let rendered = Parser::new(&escaped).filter_map(|event| match event {
            Event::Text(text) => Some(text.into_string()),
            _ => None,
        });
        let strip_whitespace = |text: &str| text.split_whitespace().collect::<String>();
        prop_assert_eq!(strip_whitespace(&rendered.collect::<String>()), strip_whitespace(&text));
    }

    #[test]
    fn fuzz_json_escaping_prevents_injection(text in "[\"\\\\{}:,\n\u{0}aé1 ]{0,12}") {
        let template = r#"{"alone": {{ payload.a }}, "inside": "\"{{ payload.a }}!"}"#;
        let json = render_payload(template, &json!({ "a": text }).to_string()).unwrap();
        let expected = json!({ "alone": text, "inside": format!("\"{text}!") });
        prop_assert_eq!(serde_json::from_str::<Value>(&json).unwrap(), expected);
    }
}
