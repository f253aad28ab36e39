//! Text helpers: Markdown escaping, truncation, money formatting and URL parsing.

use std::borrow::Cow;

use iso_currency::Currency;
use url::Url;

/// Escapes `text` so that it renders literally in Markdown (CommonMark with tables, strikethrough
/// and HTML). Punctuation that cannot be markup in its position is not escaped, to keep the text
/// readable.
pub fn escape_markdown(text: &str) -> Cow<'_, str> {
    let mut escaped_text = String::new();
    let mut copied_len = 0;
    let mut line_state = LineState::Blank;
    let mut previous_character = None;
    for (offset, character) in text.char_indices() {
        let end = offset + character.len_utf8();
        let remaining_text = &text[end..];
        // Indentation would start a code block, and a paragraph ignores it anyway.
        let is_indentation = line_state == LineState::Blank
            && (character == '\t' || character == ' ' && remaining_text.starts_with([' ', '\t']));
        if is_indentation {
            escaped_text.push_str(&text[copied_len..offset]);
            if !remaining_text.starts_with([' ', '\t']) {
                escaped_text.push(' ');
            }
            copied_len = end;
        } else if is_markup(character, previous_character, remaining_text, line_state) {
            escaped_text.extend([&text[copied_len..offset], "\\"]);
            copied_len = offset;
        }
        line_state = line_state.advance(character);
        previous_character = Some(character);
    }
    if escaped_text.is_empty() && copied_len == 0 {
        return Cow::Borrowed(text);
    }
    escaped_text.push_str(&text[copied_len..]);
    Cow::Owned(escaped_text)
}

/// What the current line contains so far.
#[derive(Clone, Copy, PartialEq)]
enum LineState {
    Blank,
    Digits,
    Text,
}

impl LineState {
    fn advance(self, character: char) -> Self {
        match (self, character) {
            (_, '\n' | '\r') | (Self::Blank, ' ' | '\t') => Self::Blank,
            (Self::Blank | Self::Digits, '0'..='9') => Self::Digits,
            _ => Self::Text,
        }
    }
}

fn is_markup(
    character: char,
    previous_character: Option<char>,
    remaining_text: &str,
    line_state: LineState,
) -> bool {
    let is_word_next = || remaining_text.starts_with(char::is_alphanumeric);
    match character {
        '\\' | '`' | '*' | '[' | ']' | '<' | '|' | '~' => true,
        '_' => !(previous_character.is_some_and(char::is_alphanumeric) && is_word_next()),
        '&' => {
            let is_entity_character = |c: char| c.is_ascii_alphanumeric() || c == '#';
            remaining_text.trim_start_matches(is_entity_character).starts_with(';')
        }
        '#' => previous_character.is_none_or(char::is_whitespace) && !is_word_next(),
        '>' => line_state == LineState::Blank,
        '-' | '+' | '=' | ':' => line_state == LineState::Blank && !is_word_next(),
        '.' | ')' => line_state == LineState::Digits && !is_word_next(),
        // It would form a link with a `[label]` directly before `text`.
        '(' => previous_character.is_none(),
        _ => false,
    }
}

/// Formats `minor_units` with the decimal places of `currency`: `12.50 USD`, `1250 JPY`, `1.250
/// KWD`. A code that is not in ISO 4217 gets two decimal places.
pub fn format_money(minor_units: i128, currency: &str) -> String {
    let currency_code = currency.trim().to_ascii_uppercase();
    let decimal_places =
        Currency::from_code(&currency_code).map_or(2, |currency| currency.exponent().unwrap_or(0));
    let scale = 10u128.pow(decimal_places.into());
    let (integer_part, fraction) =
        (minor_units.unsigned_abs() / scale, minor_units.unsigned_abs() % scale);
    let sign = if minor_units < 0 { "-" } else { "" };
    let space = if currency_code.is_empty() { "" } else { " " };
    match usize::from(decimal_places) {
        0 => format!("{sign}{integer_part}{space}{currency_code}"),
        width => format!("{sign}{integer_part}.{fraction:0width$}{space}{currency_code}"),
    }
}

/// Truncates `text` to `max_chars` characters. If it was truncated, the last is `…`.
pub fn truncate(text: &str, max_chars: usize) -> Cow<'_, str> {
    if text.chars().nth(max_chars).is_none() {
        return Cow::Borrowed(text);
    }
    let prefix = text.chars().take(max_chars.saturating_sub(1));
    prefix.chain((max_chars > 0).then_some('…')).collect()
}

/// Returns a hint if `code` contains typographic quotes or invisible characters, as pasted from a
/// web page or word processor.
pub fn find_confusable_hint(code: &str) -> Option<&'static str> {
    code.chars().find_map(|character| match character {
        '“' | '”' | '„' | '‘' | '’' => {
            Some("replace the typographic quotes with straight ones")
        }
        '\u{a0}' | '\u{2000}'..='\u{200b}' | '\u{202f}' | '\u{3000}' | '\u{feff}' => {
            Some("retype the spaces: one is a no-break space or another invisible character")
        }
        _ => None,
    })
}

/// Whether `character` is a control, line separator, bidirectional formatting or noncharacter code
/// point.
pub fn is_control(character: char) -> bool {
    let is_separator_or_bidi =
        matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || is_separator_or_bidi || matches!(character, '\u{fffe}' | '\u{ffff}')
}

/// Collapses each run of whitespace and control characters into one space, and truncates to
/// `max_chars`.
pub fn to_single_line(text: String, max_chars: usize) -> String {
    let is_normalized = text.len() <= max_chars
        && text.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic())
        && text.split(' ').all(|word| !word.is_empty());
    if is_normalized {
        return text;
    }
    let is_separator = |c: char| c.is_whitespace() || is_control(c);
    let words = text.split(is_separator).filter(|word| !word.is_empty());
    let mut characters = words.flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    let mut line: String = characters.by_ref().take(max_chars).collect();
    if characters.next().is_some() {
        line.pop();
        line.push('…');
    }
    line
}

/// Parses an http or https URL. Returns `None` if it contains credentials.
pub fn parse_http_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok()?;
    let has_no_credentials = url.username().is_empty() && url.password().is_none();
    (has_no_credentials && matches!(url.scheme(), "http" | "https")).then_some(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_is_not_escaped() {
        let prose = "Fix #12 in user_name (v1.2), R&D - 5 > 3! See https://a.example/?x=1&y=2";
        std::assert_matches!(escape_markdown(prose), Cow::Borrowed(_));
    }

    #[test]
    fn markup_is_escaped() {
        let cases = [
            ("*a* _b_ `c` ~~d~~", r"\*a\* \_b\_ \`c\` \~\~d\~\~"),
            ("[x](y) <b> a|b &amp;", r"\[x\](y) \<b> a\|b \&amp;"),
            ("# h\n> q\n- i\n1. n\n===", "\\# h\n\\> q\n\\- i\n1\\. n\n\\==="),
            ("a\n\n     code", "a\n\n code"),
        ];
        for (text, expected) in cases {
            assert_eq!(escape_markdown(text), expected);
        }
    }

    #[test]
    fn format_money_uses_currency_decimals() {
        assert_eq!(format_money(1250, "usd"), "12.50 USD");
        assert_eq!(format_money(-5, "EUR"), "-0.05 EUR");
        assert_eq!(format_money(1250, "JPY"), "1250 JPY");
        assert_eq!(format_money(1250, "KWD"), "1.250 KWD");
        assert_eq!(format_money(1250, ""), "12.50");
        assert_eq!(format_money(i128::MIN, "JPY"), format!("{} JPY", i128::MIN));
    }
}
