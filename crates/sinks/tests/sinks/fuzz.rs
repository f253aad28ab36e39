//! Fuzz tests with malformed Markdown and malformed responses.

use hookrelay_fuzz::fuzz_text;
use hookrelay_sinks::render_markdown_as_html;
use http::HeaderValue;

use crate::{
    contracts::assert_contract,
    support::{NOW, build_event, build_response, build_sink, list_notification_sink_types},
};

#[test]
fn fuzz_markdown_stays_within_each_dialect() {
    let samples = [
        "# Title\n\nSome **bold _and_ ~~gone~~** `code` [label](https://example.com/a_(b)?c=1&d \"t\")\n",
        "> quote\n> - [x] done\n>   1. deep @everyone <!channel>\n\n```json\n{\"a\": `1`}\n```\n\n---\n",
        "| a | b |\n|-|:-:|\n| <https://example.com> | ![i][r] |\n\n[r]: https://example.com/i.png\n",
        "<details><summary>More</summary>\n\n<ul><li><a href=\"https://example.com\">a &amp; b</a><br>\
         <pre><code>c</code></pre></li></ul><!-- d --><script>e</script></details>",
    ];
    fuzz_text(500, &samples, |markdown| {
        let event = build_event("Title", markdown);
        list_notification_sink_types()
            .for_each(|sink_type| assert_contract(sink_type, &event.render_as_json(sink_type)));
        let html = render_markdown_as_html(markdown);
        assert!(!html.contains("<script") && !html.contains("href=\"javascript"), "{html}");
        html.contains('<')
    });
}

#[test]
fn fuzz_any_response_is_classified() {
    let samples = [
        "120\n{\"retry_after\": 0.5, \"retry_after_ms\": 20, \"parameters\": {\"retry_after\": 3}}",
        "Sat, 02 Jan 2027 15:04:05 GMT\n{\"ok\": false, \"error\": \"ratelimited\", \"code\": 1}",
    ];
    let sinks: Vec<_> = hookrelay_sinks::list_sink_type_names().map(build_sink).collect();
    fuzz_text(1000, &samples, |text| {
        let (header_value, body) = text.split_once('\n').unwrap_or((text, ""));
        let Ok(_) = header_value.parse::<HeaderValue>() else { return false };
        let header_names = ["retry-after", "x-ratelimit-reset-after", "x-ratelimit-remaining"];
        for status in [200, 400, 429, 503] {
            let response =
                build_response(status, &header_names.map(|name| (name, header_value)), body);
            for sink in &sinks {
                sink.classify(&response, NOW);
                sink.get_hint(&response);
            }
        }
        true
    });
}
