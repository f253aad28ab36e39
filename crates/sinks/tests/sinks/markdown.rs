//! How a body is rendered in each dialect.

use crate::support::{build_event, expect_str};

fn render_discord_body(body: &str) -> String {
    build_event("T", body).render_as_json("discord")["embeds"][0]["description"]
        .as_str()
        .unwrap_or("")
        .into()
}

fn render_plain_body(body: &str) -> String {
    expect_str(&build_event("T", body).render_as_json("ntfy")["message"]).into()
}

const BODY: &str = "## Plan\nShip **it** _now_, ~~later~~: [docs](https://example.com/d?a=1&b=2)\n\n\
    > wise\n\n1. `a<b`\n   - inner\n2. two\n\n```json\n{\n\n  \"a\": \"<&>\"\n}\n```\n";

#[test]
fn body_is_rendered_in_each_dialect() {
    let render_for_sink_type = |sink_type| build_event("T", BODY).render_as_json(sink_type);
    assert_eq!(
        render_discord_body(BODY),
        "**Plan**\n\nShip **it** *now*, ~~later~~: [docs](https://example.com/d?a=1&b=2)\n\n\
         > wise\n\n1. `a<b`\n   - inner\n2. two\n\n```json\n{\n\n  \"a\": \"<&>\"\n}\n```"
    );
    assert_eq!(
        render_for_sink_type("slack")["blocks"][1]["text"]["text"],
        "*Plan*\n\nShip *it* _now_, ~later~: <https://example.com/d?a=1&amp;b=2|docs>\n\n\
         > wise\n\n1. `a&lt;b`\n    • inner\n2. two\n\n```\n{\n\n  \"a\": \"&lt;&amp;&gt;\"\n}\n```"
    );
    assert_eq!(
        render_for_sink_type("telegram")["text"],
        "<b>T</b>\n\n<b>Plan</b>\n\nShip <b>it</b> <i>now</i>, <s>later</s>: \
         <a href=\"https://example.com/d?a=1&amp;b=2\">docs</a>\n\n<blockquote>wise</blockquote>\n\n\
         1. <code>a&lt;b</code>\n\u{a0}\u{a0}\u{a0}• inner\n2. two\n\n\
         <pre>{\n\n  \"a\": \"&lt;&amp;&gt;\"\n}</pre>\n\n\
         <a href=\"https://example.com/issues/1\">Open on example.com</a>\n\
         <i>github / repo / issues.opened</i>"
    );
    assert_eq!(
        render_plain_body(BODY),
        "Plan\n\nShip it now, ~later~: docs (https://example.com/d?a=1&b=2)\n\n\
         > wise\n\n1. a<b\n  - inner\n2. two\n\n{\n\n  \"a\": \"<&>\"\n}"
    );
}

#[test]
fn html_is_converted_to_text() {
    let body = "<!-- template\n\nhint -->\n<details>\n<summary>Notes</summary>\n<h2>v2 &amp; on</h2>\n\
        <ul>\n<li>Fix <code>x</code></li>\n<li>\n<p>Add <a href=\"https://example.com\">y</a></p>\n</li>\n</ul>\n\
        <style>p { color: red }</style></details>\n\nOne<br>two <b>three</b><!-- gone -->";
    assert_eq!(
        render_discord_body(body),
        "Notes\n\n**v2 & on**\n\n- Fix x\n- Add y\n\nOne\ntwo three"
    );
    let table =
        "<table>\n<tr>\n<td>a</td>\n<td>b</td>\n</tr>\n<tr><td>1</td><td>2</td></tr></table>";
    assert_eq!(render_plain_body(table), "a | b\n1 | 2");
}

#[test]
fn text_resembling_markup_is_preserved() {
    for body in [
        "< 10% left",
        "Vec<String> was <nil>",
        "<!channel> look",
        "<none>",
        "XSS by a <script> tag",
        "<script> is not escaped",
        "<!-- never closed",
        "<?php echo 1 ?>",
        "**a _b `c [d](",
        "https://example.com/a_b_c?d=1",
    ] {
        assert_eq!(render_plain_body(body), body);
    }
}

#[test]
fn escaped_text_does_not_become_markup() {
    assert_eq!(
        render_discord_body(r"\*a\* \[b\](c) \_d\_ snake_case"),
        r"\*a\* \[b\](c) \_d\_ snake_case"
    );
    assert_eq!(render_discord_body("\\# a\n1\\. b\n\\- c"), "\\# a\n1\\. b\n\\- c");
    assert_eq!(
        render_discord_body("see https://x.test/__init__.py."),
        "see <https://x.test/__init__.py>."
    );
    let slack_message =
        build_event("T", r"\*a\* 2 * 3 * 4 snake_case_name").render_as_json("slack");
    assert_eq!(slack_message["blocks"][1]["text"]["text"], "∗a∗ 2 * 3 * 4 snake_case_name");
}

#[test]
fn only_http_and_mailto_links_are_rendered() {
    let body = "[a](javascript:x) [b](data:text/html,x) [c](/relative) [d](https://bank@evil.test) \
        [e](tg://user?id=1) <ann@example.com> ![](https://example.com/i.png)";
    assert_eq!(
        render_plain_body(body),
        "a b c d e ann@example.com image (https://example.com/i.png)"
    );
}

#[test]
fn mentions_are_neutralized_outside_code() {
    let rendered =
        build_event("T", "@channel ann@example.com `npm i @scope/x`").render_as_json("mattermost");
    assert!(
        expect_str(&rendered["text"]).contains("@\u{200b}channel ann@example.com `npm i @scope/x`")
    );
}

#[test]
fn mattermost_output_contains_no_slack_link_syntax() {
    let rendered = build_event("T", "`<a` | `@channel>`").render_as_json("mattermost");
    assert!(expect_str(&rendered["text"]).contains("&lt;a \\| `@channel>`"));
}

#[test]
fn body_at_size_limit_is_not_truncated() {
    assert_eq!(render_plain_body(&"é".repeat(2047)), "é".repeat(2047));
    assert_eq!(render_plain_body(&"x".repeat(4095)).len(), 4095);
    assert!(render_plain_body(&"x".repeat(4096)).ends_with("x\n\n… truncated"));
    assert_eq!(render_discord_body(&"漢".repeat(4096)), "漢".repeat(4096));
}

#[test]
fn truncation_prefers_line_then_word_then_grapheme_boundary() {
    const TRUNCATION_NOTICE: &str = "\n\n*… truncated; open the title for the rest*";
    for (repeated_text, expected_suffix) in
        [("a whole line\n", "line"), ("words ", "words"), ("👩‍👩‍👧‍👦", "👩‍👩‍👧‍👦")]
    {
        let truncated_body = render_discord_body(&repeated_text.repeat(2000));
        let prefix = truncated_body.strip_suffix(TRUNCATION_NOTICE).unwrap();
        assert!(
            prefix.ends_with(expected_suffix) && prefix.encode_utf16().count() > 4000,
            "{repeated_text}"
        );
    }
    let body_with_early_line_break = render_discord_body(&format!("short\n{}", "x".repeat(9000)));
    assert!(body_with_early_line_break.len() > 4000);
    assert!(
        render_discord_body(&format!("**{}x**", "bold ".repeat(2000)))
            .ends_with(&format!("bold**{TRUNCATION_NOTICE}"))
    );
    assert!(
        render_discord_body(&format!("```\n{}```", "code\n".repeat(2000)))
            .ends_with(&format!("code\n```{TRUNCATION_NOTICE}"))
    );
}

#[test]
fn hidden_markup_does_not_count_towards_limit() {
    assert_eq!(render_discord_body(&format!("<!-- {} -->\nHello", "hint ".repeat(5000))), "Hello");
}

#[test]
fn bom_and_crlf_do_not_affect_output() {
    assert_eq!(
        render_discord_body(&format!("\u{feff}{}", BODY.replace('\n', "\r\n"))),
        render_discord_body(BODY)
    );
}
