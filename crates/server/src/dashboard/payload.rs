//! Formats the start of a payload for display. JSON is indented without parsing its values, so
//! numbers keep their exact text.

use bytes::Bytes;
use hookrelay_model::Json;

use super::formatting::FormatCount;

const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_BINARY_BYTES: usize = 512;
/// More spans would slow the browser down.
const MAX_SPANS: usize = 12_000;
const MAX_INDENT_DEPTH: usize = 20;

pub struct FormattedPayload {
    pub size_label: String,
    /// Pairs of CSS class, which may be empty, and text.
    pub spans: Vec<(&'static str, String)>,
}

pub fn format_payload(body: &Bytes) -> FormattedPayload {
    let prefix = &body[..body.len().min(MAX_TEXT_BYTES)];
    let mut is_truncated = prefix.len() < body.len();
    let text = String::from_utf8_lossy(prefix);
    let text = text.trim_start_matches('\u{feff}');
    let mut spans = if prefix.contains(&0) {
        is_truncated = body.len() > MAX_BINARY_BYTES;
        vec![("", format_hex_dump(&body[..body.len().min(MAX_BINARY_BYTES)]))]
    } else if text.trim_start().starts_with(['{', '['])
        && (is_truncated || Json::parse(body.clone()).is_some())
    {
        format_json(text)
    } else {
        vec![("", text.into())]
    };
    is_truncated |= spans.len() > MAX_SPANS;
    spans.truncate(MAX_SPANS);
    let byte_count_text = (body.len() as u64).format_count();
    let size_label =
        format!("{}{byte_count_text} bytes", if is_truncated { "The start of " } else { "" });
    FormattedPayload { size_label, spans }
}

fn format_hex_dump(bytes: &[u8]) -> String {
    let format_line =
        |line: &[u8]| line.iter().map(|byte| format!("{byte:02x} ")).collect::<String>();
    bytes.chunks(16).map(format_line).collect::<Vec<_>>().join("\n")
}

fn format_json(mut remaining_text: &str) -> Vec<(&'static str, String)> {
    let (mut spans, mut depth) = (Vec::new(), 0_usize);
    let format_line_break =
        |depth: usize| format!("\n{}", "  ".repeat(depth.min(MAX_INDENT_DEPTH)));
    while spans.len() <= MAX_SPANS {
        remaining_text = remaining_text.trim_start();
        let (token, after_token) = remaining_text.split_at(measure_token_length(remaining_text));
        remaining_text = after_token.trim_start();
        spans.push(match token {
            "" => break,
            "{" | "[" if remaining_text.starts_with(['}', ']']) => {
                let (closing_bracket, after_token) = remaining_text.split_at(1);
                remaining_text = after_token;
                ("", format!("{token}{closing_bracket}"))
            }
            "{" | "[" => {
                depth += 1;
                ("", format!("{token}{}", format_line_break(depth)))
            }
            "}" | "]" => {
                depth = depth.saturating_sub(1);
                ("", format_line_break(depth) + token)
            }
            "," => ("", format!(",{}", format_line_break(depth))),
            ":" => ("", ": ".into()),
            _ if remaining_text.starts_with(':') => ("name", token.into()),
            _ if token.starts_with('"') => ("string", token.into()),
            _ => ("literal", token.into()),
        });
    }
    spans
}

fn measure_token_length(text: &str) -> usize {
    let Some(string_content) = text.strip_prefix('"') else {
        let end = text
            .find(|character: char| "{}[],:\"".contains(character) || character.is_whitespace());
        return end.map_or(text.len(), |end| end.max(1));
    };
    let mut is_escaped = false;
    let end = string_content.bytes().position(|byte| {
        let is_closing_quote = byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_closing_quote
    });
    end.map_or(text.len(), |end| end + 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_as_text(body: impl Into<Bytes>) -> String {
        format_payload(&body.into()).spans.into_iter().map(|(_, text)| text).collect()
    }

    #[test]
    fn indents_json_and_preserves_values() {
        let formatted =
            format_as_text(r#"{"id":12345678901234567890123,"a":[],"b":["x\\","\",é{"]}"#);
        let lines = [
            "{",
            r#"  "id": 12345678901234567890123,"#,
            r#"  "a": [],"#,
            r#"  "b": ["#,
            r#"    "x\\","#,
            r#"    "\",é{""#,
            "  ]",
            "}",
        ];
        assert_eq!(formatted, lines.join("\n"));
    }

    #[test]
    fn formats_other_bodies_as_text_or_hex() {
        assert_eq!(format_as_text("{not, json"), "{not, json");
        assert_eq!(format_as_text(&b"\x00\xff"[..]), "00 ff ");
    }

    #[test]
    fn truncates_large_bodies() {
        for pattern in ["[", "[1,", "{\"é", "[\u{2003}é", "\0"] {
            let formatted = format_payload(&pattern.repeat(1 << 20).into());
            assert!(formatted.size_label.starts_with("The start of"));
            assert!(formatted.spans.iter().map(|(_, text)| text.len()).sum::<usize>() < 1 << 20);
        }
    }
}
