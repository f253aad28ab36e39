//! The Slack and Google Chat dialects, which have no escape for `*`, `_`, `~` and backticks.

use super::{
    escape_html, format_fenced_block, neutralize_mentions, replace_characters,
    replace_delimiters_with_homoglyphs,
};
use crate::markdown::Dialect;

pub const SLACK: Dialect = Dialect {
    format_text: |text| escape_slack_text(&replace_delimiters_with_homoglyphs(text)),
    format_inline_code: |text| format_inline_code(&escape_html(text)),
    format_code_block: |_, text| format_fenced_block("", &escape_html(text)),
    format_link: |label, target| {
        format!(
            "<{}|{}>",
            escape_html(target),
            escape_slack_text(&replace_delimiters_with_homoglyphs(label))
        )
    },
    bold: ["*", "*"],
    italic: ["_", "_"],
    strikethrough: ["~", "~"],
    quote: ["", ""],
    quote_line_prefix: "> ",
    bullet: "• ",
    indent: "    ",
    newline: "\n",
};

pub const GOOGLE_CHAT: Dialect = Dialect {
    format_text: |text| neutralize_tags(&replace_delimiters_with_homoglyphs(text)),
    format_inline_code: |text| format_inline_code(&neutralize_tags(text)),
    format_code_block: |_, text| format_fenced_block("", &neutralize_tags(text)),
    format_link: |label, target| {
        format!(
            "<{target}|{}>",
            replace_delimiters_with_homoglyphs(label).replace('<', "‹").replace('>', "›")
        )
    },
    ..SLACK
};

fn escape_slack_text(text: &str) -> String {
    escape_html(&neutralize_mentions(text))
}

/// Google Chat has no HTML entities, and `<users/all>` notifies a whole space.
fn neutralize_tags(text: &str) -> String {
    replace_characters(text, |_, character, next_character| {
        let is_comparison =
            next_character.is_some_and(|next| next == ' ' || next == '=' || next.is_ascii_digit());
        (character == '<' && !is_comparison).then_some("‹")
    })
}

fn format_inline_code(text: &str) -> String {
    format!("`{}`", text.replace('`', "ˋ"))
}
