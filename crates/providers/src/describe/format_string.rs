//! Format strings: the small templates that providers use to describe events.
//!
//! - `{a.b}` is a payload value, and `{.}` is the current root.
//! - `{@name}` is a header, and `{$name}` is a variable set by the provider.
//! - `{a|b}` is the first value that is present.
//! - `{a:style}` transforms the value; see [`apply_style`].
//! - If a value is missing, null or blank, the whole format string renders to `None`.
//! - `<…>` is an optional segment, which is omitted in that case.
//! - `… || …` is the first alternative that renders to non-empty text.

use std::borrow::Cow;

use hookrelay_model::text::{escape_markdown, to_single_line};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use super::{EventContext, MAX_BODY_BYTES, parse_web_url};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputMode {
    Plain,
    /// The format string is Markdown, and values are escaped.
    Markdown,
    /// Like `Markdown`, and each value is collapsed to one line of at most `MAX_LINE_CHARS`.
    MarkdownLine,
}

const MAX_LINE_CHARS: usize = 500;
const PATH_ENCODE_SET: &AsciiSet = &CONTROLS.add(b'#').add(b'?').add(b'%').add(b'\\');

pub(super) fn render_format(event: EventContext, format: &str, mode: OutputMode) -> Option<String> {
    format.split(" || ").find_map(|mut remaining| {
        let mut text = String::new();
        while let Some((required_segment, tail)) = remaining.split_once('<') {
            let (optional_segment, tail) = tail.split_once('>')?;
            render_segment(event, required_segment, mode, &mut text)?;
            let previous_len = text.len();
            if render_segment(event, optional_segment, mode, &mut text).is_none() {
                text.truncate(previous_len);
            }
            remaining = tail;
        }
        render_segment(event, remaining, mode, &mut text)?;
        Some(text).filter(|text| !text.trim().is_empty())
    })
}

fn render_segment(
    event: EventContext,
    mut remaining: &str,
    mode: OutputMode,
    text: &mut String,
) -> Option<()> {
    while let Some((literal, tail)) = remaining.split_once('{') {
        let (placeholder, tail) = tail.split_once('}')?;
        let (names, style) = placeholder.split_once(':').unwrap_or((placeholder, ""));
        let value = names.split('|').find_map(|name| resolve_placeholder(event, name))?;
        let value = apply_style(&value[..value.floor_char_boundary(MAX_BODY_BYTES)], style)?;
        text.push_str(literal);
        match mode {
            _ if matches!(style, "markdown" | "link") => text.push_str(&value),
            OutputMode::Plain => text.push_str(&value),
            OutputMode::Markdown => text.push_str(&escape_markdown(&value)),
            OutputMode::MarkdownLine => {
                text.push_str(&escape_markdown(&to_single_line(
                    value.into_owned(),
                    MAX_LINE_CHARS,
                )));
            }
        }
        remaining = tail;
    }
    text.push_str(remaining);
    Some(())
}

fn resolve_placeholder<'a>(event: EventContext<'a>, name: &str) -> Option<Cow<'a, str>> {
    let value = match name.split_at_checked(1)? {
        ("@", header) => event.get_header(header)?,
        ("$", "type") => event.event_type,
        ("$", "source") => event.source_name,
        ("$", name) => event.variables.iter().find(|(variable_name, _)| *variable_name == name)?.1,
        (".", "") => return event.json.as_text(),
        _ => return event.get_field(name),
    };
    (!value.is_empty()).then(|| value.into())
}

fn apply_style<'a>(value: &'a str, style: &str) -> Option<Cow<'a, str>> {
    let to_words = || value.replace(['_', '.', '/', ':'], " ");
    let trimmed = value.trim();
    Some(match style {
        // The value is already Markdown and is not escaped.
        "markdown" => value.trim_end().into(),
        // The target of a Markdown link.
        "link" => {
            let url = String::from(parse_web_url(value)?);
            url.replace('(', "%28").replace(')', "%29").replace('\\', "%5C").into()
        }
        "origin" => parse_web_url(value)?.origin().ascii_serialization().into(),
        // A URL shown as text. Omitted if it may contain credentials.
        "url_text" => Some(trimmed).filter(|address| !address.contains('@'))?.into(),
        "url_encode" => utf8_percent_encode(trimmed, PATH_ENCODE_SET).into(),
        "first_line" => trimmed.lines().next()?.into(),
        "short_sha" => trimmed.chars().filter(char::is_ascii_alphanumeric).take(7).collect(),
        "short_ref" => {
            trimmed.trim_start_matches("refs/heads/").trim_start_matches("refs/tags/").into()
        }
        "lower" => trimmed.to_lowercase().into(),
        "upper" => trimmed.to_uppercase().into(),
        "humanize" => to_words().into(),
        "sentence_case" => {
            let words = to_words().to_lowercase();
            let mut chars = words.trim().chars();
            chars.next()?.to_uppercase().chain(chars).collect()
        }
        _ => {
            debug_assert!(style.is_empty(), "unknown style {style}");
            trimmed.into()
        }
    })
}
