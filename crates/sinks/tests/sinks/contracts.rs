//! Each service's constraints on a message, checked independently of the rendering code.

use html5gum::{Token, Tokenizer};
use pulldown_cmark::{Event as Markdown, Options, Parser, Tag, TagEnd};
use serde_json::{Value, json};

use crate::support::expect_str;

pub fn assert_contract(sink_type: &str, rendered: &Value) {
    match sink_type {
        "discord" => assert_discord_contract(rendered),
        "slack" => assert_slack_contract(rendered),
        "telegram" => {
            let html = expect_str(&rendered["text"]);
            let parsed_html =
                assert_well_formed_html(html, &["a", "b", "i", "s", "code", "pre", "blockquote"]);
            assert!(
                (1..=4096).contains(&count_utf16_units(&parsed_html.full_text))
                    && html.len() <= 32_768
            );
            assert!(parsed_html.element_count <= 100);
            assert_no_bare_mentions(&parsed_html.prose);
        }
        "matrix" => {
            assert!(rendered.to_string().len() <= 60_000);
            assert_eq!(rendered["m.mentions"], json!({}));
            let tags = ["a", "b", "i", "s", "code", "pre", "blockquote", "br"];
            assert_well_formed_html(expect_str(&rendered["formatted_body"]), &tags);
            assert_no_bare_mentions(expect_str(&rendered["body"]));
        }
        "mattermost" => {
            let post = assert_length(&rendered["text"], 16_383);
            assert!(!post.contains("<!") && !post.contains("<@"));
            assert_no_bare_mentions(&extract_commonmark_prose(post));
        }
        "google-chat" => {
            let message = assert_length(&rendered["text"], 4096);
            assert_balanced_fences(message);
            for after_bracket in message.split('<').skip(1) {
                let is_comparison = after_bracket.starts_with(|character: char| {
                    " =".contains(character) || character.is_ascii_digit()
                });
                assert!(is_comparison || is_mrkdwn_link(after_bracket), "{after_bracket}");
            }
        }
        "teams" => assert_teams_contract(rendered),
        "ntfy" => {
            assert!(rendered.to_string().len() < 8192);
            assert!((1..=4095).contains(&expect_str(&rendered["message"]).len()));
            assert_title(&rendered["title"], 250);
            assert!(rendered.get("markdown").is_none());
        }
        "gotify" => {
            assert_title(&rendered["title"], 250);
            assert_length(&rendered["message"], 10_000);
        }
        "pushover" => {
            assert_title(&rendered["title"], 250);
            assert_length(&rendered["message"], 1024);
            rendered
                .get("url")
                .map(|url| (assert_length(url, 512), assert_length(&rendered["url_title"], 100)));
        }
        "pagerduty" => {
            assert_title(&rendered["payload"]["summary"], 1024);
            assert_length(&rendered["dedup_key"], 255);
            assert!(rendered.to_string().len() < 512_000);
            let severity = expect_str(&rendered["payload"]["severity"]);
            assert!(["critical", "error", "warning", "info"].contains(&severity));
        }
        "resend" | "smtp" => assert_email_contract(rendered),
        other => panic!("add a contract for {other}"),
    }
}

fn assert_discord_contract(rendered: &Value) {
    assert_eq!(rendered["allowed_mentions"], json!({ "parse": [] }));
    let embed = &rendered["embeds"][0];
    let description = embed.get("description").map_or("", |text| assert_length(text, 4096));
    let parts = [
        assert_title(&embed["title"], 256),
        description,
        assert_length(&embed["footer"]["text"], 2048),
    ];
    assert!(count_utf16_units(&parts.concat()) <= 6000);
    assert!(
        expect_str(&embed["timestamp"]).starts_with(|character: char| character.is_ascii_digit())
    );
    assert!(embed.get("url").is_none_or(|url| assert_length(url, 2048).starts_with("http")));
    assert_balanced_fences(description);
    // Discord does not parse HTML. Only the CommonMark parser would treat `<…>` in a label as a
    // tag.
    let without_tags = description.replace('<', "‹");
    extract_commonmark_prose(
        &without_tags.replace("‹https://", "<https://").replace("‹http://", "<http://"),
    );
}

fn assert_slack_contract(rendered: &Value) {
    assert!(!expect_str(&rendered["text"]).contains('<'));
    let blocks = rendered["blocks"].as_array().unwrap();
    assert_title(&blocks[0]["text"]["text"], 150);
    let elements = blocks.last().unwrap()["elements"].as_array().unwrap();
    for object in blocks.iter().filter_map(|block| block.get("text")).chain(elements) {
        let content = assert_length(&object["text"], 3000);
        assert!(!content.contains("<!") && !content.contains("<@"));
        if object["type"] == "mrkdwn" {
            assert_eq!(object["verbatim"], true);
            assert_balanced_fences(content);
            assert!(content.split('<').skip(1).all(is_mrkdwn_link), "{content}");
            assert_complete_entities(content);
        }
    }
}

fn assert_teams_contract(rendered: &Value) {
    assert!(rendered.to_string().len() <= 20_000);
    for block in rendered["attachments"][0]["content"]["body"].as_array().unwrap() {
        assert_eq!(block["type"], "RichTextBlock");
        for run in block["inlines"].as_array().unwrap() {
            assert!(run["type"] == "TextRun" && !expect_str(&run["text"]).is_empty());
            assert!(
                run.get("selectAction")
                    .is_none_or(|action| has_safe_scheme(expect_str(&action["url"])))
            );
        }
    }
}

fn assert_email_contract(rendered: &Value) {
    assert_title(&rendered["subject"], 400);
    let html = expect_str(&rendered["html"]);
    assert!(html.len() < 102_000);
    let tags = "a b blockquote body br code div h1 h2 hr i li ol pre s table td tr ul";
    let body = &html[html.find("<body").unwrap()..html.rfind("</html>").unwrap()];
    assert_well_formed_html(body, &tags.split(' ').collect::<Vec<_>>());
    if let Some(data) = rendered["data"].as_str() {
        let is_valid_line = |line: &str| line.len() <= 998 && !line.contains(['\r', '\n', '\0']);
        assert!(data.is_ascii() && data.split("\r\n").all(is_valid_line));
        let header_lines = data.split("\r\n\r\n").next().unwrap().lines();
        let names = header_lines.filter(|line| !line.starts_with([' ', '\t']));
        let mut names: Vec<_> = names.map(|line| line.split(':').next().unwrap()).collect();
        names.sort_unstable();
        let expected_names =
            "Auto-Submitted Content-Type Date From MIME-Version Message-ID Subject To";
        assert_eq!(names.join(" "), expected_names);
    }
}

fn count_utf16_units(text: &str) -> usize {
    text.encode_utf16().count()
}

fn assert_length(value: &Value, max_length: usize) -> &str {
    let content = expect_str(value);
    assert!(
        !content.trim().is_empty() && count_utf16_units(content) <= max_length,
        "{} of {max_length}",
        count_utf16_units(content)
    );
    content
}

fn assert_title(value: &Value, max_length: usize) -> &str {
    assert!(!expect_str(value).contains(char::is_control), "{value}");
    assert_length(value, max_length)
}

fn has_safe_scheme(target: &str) -> bool {
    ["https://", "http://", "mailto:"].iter().any(|scheme| target.starts_with(scheme))
}

/// Whether `remainder`, the text after a `<`, completes `<url|label>`.
fn is_mrkdwn_link(remainder: &str) -> bool {
    remainder.split_once('>').is_some_and(|(link, _)| has_safe_scheme(link) && !link.contains('\n'))
}

fn assert_balanced_fences(markup: &str) {
    assert_eq!(markup.lines().filter(|line| line.starts_with("```")).count() % 2, 0, "{markup}");
}

fn assert_complete_entities(markup: &str) {
    let is_entity =
        |remainder: &str| ["amp;", "lt;", "gt;"].iter().any(|name| remainder.starts_with(name));
    assert!(markup.split('&').skip(1).all(is_entity), "{markup}");
}

fn assert_no_bare_mentions(prose: &str) {
    for (index, _) in prose.match_indices('@') {
        let is_in_email_address =
            prose[..index].ends_with(|character: char| character.is_ascii_alphanumeric());
        assert!(
            is_in_email_address || !prose[index + 1..].starts_with(char::is_alphanumeric),
            "{prose}"
        );
    }
}

/// Parses `markup`, asserts that it has only allowed elements, and returns its text outside code.
fn extract_commonmark_prose(markup: &str) -> String {
    let (mut prose, mut is_in_code_block) = (String::new(), false);
    for event in Parser::new_ext(markup, Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TABLES) {
        match event {
            Markdown::Html(_)
            | Markdown::InlineHtml(_)
            | Markdown::Start(Tag::Image { .. } | Tag::Heading { .. } | Tag::Table(_)) => {
                panic!("{event:?} in {markup}")
            }
            Markdown::Start(Tag::Link { dest_url, .. }) => {
                assert!(has_safe_scheme(&dest_url), "{markup}")
            }
            Markdown::Start(Tag::CodeBlock(_)) => is_in_code_block = true,
            Markdown::End(TagEnd::CodeBlock) => is_in_code_block = false,
            Markdown::Text(text) if !is_in_code_block => prose += &text,
            _ => prose.push(' '),
        }
    }
    prose
}

#[derive(Default)]
struct ParsedHtml {
    full_text: String,
    /// The text outside code elements.
    prose: String,
    element_count: usize,
}

fn assert_well_formed_html(html: &str, allowed_tags: &[&str]) -> ParsedHtml {
    assert_complete_entities(html);
    let (mut parsed_html, mut open_tags) = (ParsedHtml::default(), Vec::new());
    let decode_utf8 = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    for Ok(token) in Tokenizer::new(html) {
        match token {
            Token::StartTag(tag) => {
                let name = decode_utf8(&tag.name);
                assert!(allowed_tags.contains(&&*name), "<{name}> in {html}");
                for (key, value) in &tag.attributes {
                    assert!(!key.starts_with(b"on") && **key != b"src");
                    assert!(**key != b"href" || has_safe_scheme(&decode_utf8(value)));
                }
                open_tags.extend(Some(name).filter(|name| name != "br" && name != "hr"));
                parsed_html.element_count += 1;
                parsed_html.prose.push(' ');
            }
            Token::EndTag(tag) => {
                assert_eq!(open_tags.pop(), Some(decode_utf8(&tag.name)), "{html}")
            }
            Token::String(text) => {
                parsed_html.full_text += &decode_utf8(&text);
                if !open_tags.iter().any(|name| name == "code" || name == "pre") {
                    parsed_html.prose += &decode_utf8(&text);
                }
            }
            // Unicode noncharacters are harmless.
            Token::Error(error) if error.value == html5gum::Error::NoncharacterInInputStream => {}
            other => panic!("{other:?} in {html}"),
        }
    }
    assert!(open_tags.is_empty(), "{open_tags:?} left open in {html}");
    parsed_html
}
