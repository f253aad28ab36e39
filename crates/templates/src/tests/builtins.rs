//! Tests of the filters that convert and format values.

use super::*;

#[test]
fn date_reads_common_formats_and_prints_in_a_time_zone() {
    for text in [
        "2027-01-05 15:04:05 UTC",
        "2027-01-05 15:04:05",
        "2027-01-05 16:04:05 +0100",
        "2027-01-05 10:04:05.25 -05:00",
        "2027-01-05 16:04:05 +0100 CET",
        "Tue, 05 Jan 2027 16:04:05 +0100",
        "Tue, 05 Jan 2027 15:04:05 GMT",
    ] {
        let title = render_title(&format!("{{{{ '{text}' | date }}}}"));
        assert_eq!(title.as_deref(), Ok("2027-01-05 15:04 UTC"), "{text}");
    }
    for (template, expected) in [
        ("{{ '2027-01-05T23:30:00Z' | date('%F %R', 'Europe/Berlin') }}", "2027-01-06 00:30"),
        ("{{ '2027-07-05T15:04:05Z' | date(none, 'Europe/Berlin') }}", "2027-07-05 17:04 CEST"),
        ("{{ '2027-01-05' | date('%F', 'America/New_York') }}", "2027-01-05"),
    ] {
        assert_eq!(render_title(template).as_deref(), Ok(expected));
    }
    for input in
        ["'2027-01-05 15:04:05 CST' | date", "'05/01/2027' | date", "0 | date('%F', 'Berlin')"]
    {
        assert!(render_title(&format!("{{{{ {input} }}}}")).is_err(), "{input}");
    }
}

#[test]
fn money_reads_whole_numbers_but_not_decimal_amounts() {
    assert_eq!(render_title("{{ 1250.0 | money('eur') }}").unwrap(), "12.50 EUR");
    assert_eq!(
        render_title("{{ ('19.99' | float * 100) | round | money('eur') }}").unwrap(),
        "19.99 EUR"
    );
    for amount in ["12.5", "'12.0'", "'12.00'"] {
        assert!(render_title(&format!("{{{{ {amount} | money('eur') }}}}")).is_err(), "{amount}");
    }
}

#[test]
fn fromjson_parses_text_with_exact_numbers() {
    let body = r#"{"text": "{\"id\": 123456789012345678901}", "object": {"id": 2}, "word": "a"}"#;
    let template = "[{{ (payload.text | fromjson).id }}, {{ (payload.object | fromjson).id }}, \
                    {{ payload.absent | fromjson }}]";
    assert_eq!(render_payload(template, body).unwrap(), "[123456789012345678901, 2, null]");
    assert!(render_payload("{{ payload.word | fromjson }}", body).is_err());
}

#[test]
fn documented_loop_handles_one_or_many_xml_elements() {
    let template = "{% for item in (payload.item if payload.item is sequence else [payload.item]) %}\
                    {{ item.n }}{% endfor %}";
    for (body, expected) in [(r#"{"item":{"n":1}}"#, "1"), (r#"{"item":[{"n":1},{"n":2}]}"#, "12")]
    {
        let description = apply_templates(json!({ "title": template }), body).unwrap().unwrap();
        assert_eq!(description.title, expected);
    }
}
