//! Markdown with backslash escapes.

use super::{
    format_fenced_block, is_word_character, label_matches_target, neutralize_mentions,
    replace_characters, replace_delimiters_with_homoglyphs,
};
use crate::markdown::{Dialect, percent_encode};

/// Mentions in an embed do not notify anyone, so escaping their `<` is enough.
pub const DISCORD: Dialect = Dialect {
    format_text: escape_text,
    format_inline_code,
    format_code_block: format_fenced_block,
    format_link: |label, target| match label {
        _ if label_matches_target(label, target) => format!("<{target}>"),
        // Discord does not render a link whose label is a different URL.
        _ if label.contains("://") => format!("{} (<{target}>)", escape_text(label)),
        // Discord displays backslashes in a label literally, so use look-alike characters.
        _ => {
            let label = replace_delimiters_with_homoglyphs(&neutralize_mentions(label));
            format_link(&label.replace('[', "［").replace(']', "］").replace('\\', "⧵"), target)
        }
    },
    bold: ["**", "**"],
    italic: ["*", "*"],
    strikethrough: ["~~", "~~"],
    quote: ["", ""],
    quote_line_prefix: "> ",
    bullet: "- ",
    indent: "   ",
    newline: "\n",
};

/// The server rewrites Slack's `<…>` syntax before it parses Markdown, even inside code.
pub const MATTERMOST: Dialect = Dialect {
    format_text: escape_mattermost_text,
    // Rewriting `<a|b>` could move a backtick, leaving a mention outside its code span.
    format_inline_code: |text| {
        if text.contains('<') { escape_mattermost_text(text) } else { format_inline_code(text) }
    },
    format_code_block: |language, text| {
        format_fenced_block(language, &neutralize_slack_mentions(text))
    },
    format_link: |label, target| format_link(&escape_mattermost_text(label), target),
    ..DISCORD
};

fn escape_mattermost_text(text: &str) -> String {
    escape_text(&neutralize_mentions(text)).replace("\\<", "&lt;").replace('$', "\\$")
}

fn neutralize_slack_mentions(text: &str) -> String {
    text.replace("<!", "<\u{200b}!").replace("<@", "<\u{200b}@")
}

/// A title supports emphasis, but not links or blocks.
pub fn escape_discord_title(text: &str) -> String {
    escape_with_backslash(text, "\\*~`|<")
}

fn escape_text(text: &str) -> String {
    let mut escaped =
        escape_with_backslash(text, if text.contains(';') { "\\*~`|<[]&" } else { "\\*~`|<[]" });
    // Escape characters that would start a heading, quotation or list at the start of a line.
    let digit_count = escaped.bytes().take_while(u8::is_ascii_digit).count();
    match escaped.as_bytes()[digit_count..] {
        [b'#' | b'>' | b'+' | b'-' | b'=', ..] if digit_count == 0 => escaped.insert(0, '\\'),
        [b'.' | b')'] | [b'.' | b')', b' ', ..] if digit_count > 0 => {
            escaped.insert(digit_count, '\\')
        }
        _ => {}
    }
    // A `!` directly before a link would turn the link into an image.
    if escaped.ends_with('!') {
        escaped.insert(escaped.len() - 1, '\\');
    }
    escaped
}

fn escape_with_backslash(text: &str, special_characters: &str) -> String {
    replace_characters(text, |previous_character, character, next_character| {
        let is_emphasis = character == '_'
            && !(is_word_character(previous_character) && is_word_character(next_character));
        (is_emphasis || special_characters.contains(character)).then(|| format!("\\{character}"))
    })
}

fn format_inline_code(text: &str) -> String {
    if text.contains('`') {
        format!("`` {} ``", text.replace('`', "`\u{200b}"))
    } else {
        format!("`{text}`")
    }
}

fn format_link(label: &str, target: &str) -> String {
    format!("[{label}]({})", percent_encode(target, "()"))
}
