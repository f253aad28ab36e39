//! Removes URLs from text. Opening one, even through a link preview, may unsubscribe the recipient.

use std::ops::Range;

use memchr::memmem;
use serde::Serialize;

/// Maximum body text that is processed. A description shows at most a quarter of it.
pub(super) const MAX_TEXT_BYTES: usize = 256 << 10;
pub(super) const MAX_LINKS: usize = 1000;
const BRACKETS: [(char, char); 4] = [('<', '>'), ('(', ')'), ('[', ']'), ('{', '}')];
/// Mailers use these characters to pad preview text and to allow line breaks in long words.
pub(super) const INVISIBLE_CHARS: [char; 5] =
    ['\u{ad}', '\u{34f}', '\u{200b}', '\u{2060}', '\u{feff}'];

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct EmailLink {
    /// Empty if the link has no label.
    pub label: String,
    pub url: String,
}

pub(super) fn is_web_url(url: &str) -> bool {
    ["http://", "https://"]
        .iter()
        .any(|scheme| crate::parse_body::starts_with_ignore_case(url, scheme))
}

/// Truncates `text` to at most `max_bytes`, dropping trailing hex digits that may be part of a
/// token.
pub(super) fn truncate_text(text: &str, max_bytes: usize) -> &str {
    if text.len() <= max_bytes {
        return text;
    }
    let prefix = &text[..text.floor_char_boundary(max_bytes)];
    let hex_digit_count = prefix.bytes().rev().take(32).take_while(u8::is_ascii_hexdigit).count();
    &prefix[..prefix.len() - hex_digit_count]
}

/// Returns `text` with URLs removed and line endings normalised, and each URL labelled with the
/// words that precede it.
pub(super) fn extract_links(text: &str) -> (String, Vec<EmailLink>) {
    let text = truncate_text(text, MAX_TEXT_BYTES).replace(INVISIBLE_CHARS, "");
    let (mut output, mut links) = (String::with_capacity(text.len()), Vec::new());
    for mut line in text.lines() {
        while let Some(url_range) = find_url(line) {
            let (mut text_before_url, mut text_after_url) =
                (line[..url_range.start].trim_end(), &line[url_range.end..]);
            if links.len() < MAX_LINKS {
                links.push(EmailLink {
                    label: normalize_label(text_before_url),
                    url: line[url_range].into(),
                });
            }
            for (opening_bracket, closing_bracket) in BRACKETS {
                let unbracketed = text_before_url
                    .strip_suffix(opening_bracket)
                    .zip(text_after_url.trim_start().strip_prefix(closing_bracket));
                (text_before_url, text_after_url) =
                    unbracketed.unwrap_or((text_before_url, text_after_url));
            }
            output.push_str(text_before_url.trim_end());
            // Without a space, the text on both sides could join into a new URL.
            if !text_after_url.starts_with([' ', '.', ',']) {
                output.push(' ');
            }
            line = text_after_url;
        }
        output.push_str(line);
        output.truncate(output.trim_end_matches(|c: char| c != '\n' && c.is_whitespace()).len());
        if !output.ends_with("\n\n") {
            output.push('\n');
        }
    }
    (output.trim().into(), links)
}

/// Finds the first URL in `line`. Prefers false positives: also matches a URL that is attached to a
/// word or contains invalid characters.
fn find_url(line: &str) -> Option<Range<usize>> {
    let start = memmem::find_iter(line.as_bytes(), "://").find_map(|separator_index| {
        let candidate_offsets = ["https", "http"]
            .into_iter()
            .filter_map(|scheme| separator_index.checked_sub(scheme.len()));
        candidate_offsets.into_iter().find(|start| line.get(*start..).is_some_and(is_web_url))
    })?;
    // Japanese and Chinese put no space after a URL.
    let is_url_terminator = |c: char| {
        c.is_whitespace()
            || matches!(c, '<' | '>' | '"' | '\u{3001}'..='\u{30ff}' | '\u{ff01}'..='\u{ff65}')
    };
    let mut bracket_depth = 0;
    let mut closes_outer_bracket = |c| {
        bracket_depth += i32::from(matches!(c, '(' | '[')) - i32::from(matches!(c, ')' | ']'));
        bracket_depth < 0
    };
    let url = line[start..].split(|c| is_url_terminator(c) || closes_outer_bracket(c)).next()?;
    Some(start..start + url.trim_end_matches(['.', ',', ';', ':', '!', '?', '\'', '*']).len())
}

/// Returns the words of `label` without brackets and plain text markup.
pub(super) fn normalize_label(label: &str) -> String {
    let is_separator = |c: char| c.is_whitespace() || "<>()[]{}*#=_-:".contains(c);
    label.split(is_separator).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}
