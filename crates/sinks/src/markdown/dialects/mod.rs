//! The markup dialects of the services, and their shared escaping functions.

mod commonmark;
mod html;
mod mrkdwn;

pub use commonmark::{DISCORD, MATTERMOST, escape_discord_title};
pub use html::{HTML, MATRIX, TELEGRAM, escape_html};
pub use mrkdwn::{GOOGLE_CHAT, SLACK};

use super::Dialect;

pub const PLAIN: Dialect = Dialect {
    format_text: str::to_owned,
    format_inline_code: str::to_owned,
    format_code_block: |_, code| code.to_owned(),
    format_link: |label, target| {
        if label_matches_target(label, target) {
            label.to_owned()
        } else {
            format!("{label} ({target})")
        }
    },
    bold: ["", ""],
    italic: ["", ""],
    // Struck-through text must stay distinguishable from normal text.
    strikethrough: ["~", "~"],
    quote: ["", ""],
    quote_line_prefix: "> ",
    bullet: "- ",
    indent: "  ",
    newline: "\n",
};

fn label_matches_target(label: &str, target: &str) -> bool {
    target.strip_prefix("mailto:") == Some(label)
        || super::sanitize_link(label).is_some_and(|label| label == target)
}

/// Replaces each character for which `get_replacement(previous, character, next)` returns `Some`.
fn replace_characters<R: AsRef<str>>(
    text: &str,
    get_replacement: impl Fn(Option<char>, char, Option<char>) -> Option<R>,
) -> String {
    let mut output = String::with_capacity(text.len());
    let (mut previous_character, mut characters) = (None, text.chars().peekable());
    while let Some(character) = characters.next() {
        match get_replacement(previous_character, character, characters.peek().copied()) {
            Some(replacement) => output.push_str(replacement.as_ref()),
            None => output.push(character),
        }
        previous_character = Some(character);
    }
    output
}

fn is_word_character(character: Option<char>) -> bool {
    character.is_some_and(|character| character.is_ascii_alphanumeric())
}

/// Prevents `@name`, `<!channel>` and `<@id>` from notifying anyone. Email addresses are unchanged.
pub fn neutralize_mentions(text: &str) -> String {
    replace_characters(text, |previous_character, character, next_character| {
        match (character, next_character) {
            ('@', _) if !is_word_character(previous_character) && next_character != Some(' ') => {
                Some("@\u{200b}")
            }
            ('<', Some('!' | '@' | '#')) => Some("<\u{200b}"),
            _ => None,
        }
    })
}

/// For dialects without escapes: replaces each delimiter that could pair with another by a
/// similar-looking character.
fn replace_delimiters_with_homoglyphs(text: &str) -> String {
    let paired_delimiters: String =
        "*_~`".chars().filter(|delimiter| text.matches(*delimiter).nth(1).is_some()).collect();
    replace_characters(text, |previous_character, character, next_character| match character {
        _ if !paired_delimiters.contains(character) => None,
        '`' => Some("ˋ"),
        _ if previous_character == Some(' ') && next_character == Some(' ') => None,
        '*' => Some("∗"),
        '~' => Some("∼"),
        _ => (!is_word_character(previous_character) || !is_word_character(next_character))
            .then_some("ˍ"),
    })
}

/// Formats a fenced code block that `code` cannot close early.
fn format_fenced_block(language: &str, code: &str) -> String {
    let code = if code.contains("```") { code.replace('`', "`\u{200b}") } else { code.into() };
    format!("```{language}\n{code}\n```")
}
