//! Parses `.env` files, with literal values. The common libraries expand `$word`, which silently
//! changes a secret that contains a dollar sign, and they include the line in their errors.

use hookrelay_model::ValidationError;

use super::snippet::{MASK, SourceSnippet};

pub struct Assignment {
    pub line_number: usize,
    pub name: String,
    /// An error if other parsers would read the value differently. It is reported only if the
    /// variable is used.
    pub value: Result<String, ValidationError>,
}

/// Fails at the first line that is not an assignment, a comment or blank.
pub fn parse_dotenv(text: &str) -> Result<Vec<Assignment>, Box<(ValidationError, SourceSnippet)>> {
    let text = super::normalize_line_endings(text);
    let mut assignments = Vec::new();
    let (mut remaining_text, mut line_number) = (text.as_str(), 1);
    while !remaining_text.is_empty() {
        let (first_line, mut following_lines) = split_line(remaining_text);
        if !is_blank_or_comment(first_line) {
            let Some(name) =
                first_line.split_once('=').and_then(|(name_text, _)| parse_name(name_text))
            else {
                let error = ValidationError::new("this line is not an assignment");
                return Err(Box::new((
                    error.with_hint("write NAME=value, or start it with #"),
                    build_snippet(line_number, ""),
                )));
            };
            let value_text = remaining_text.split_once('=').unwrap_or_default().1;
            let value;
            (value, following_lines) = parse_value(value_text)
                .map_err(|error| (error, build_snippet(line_number, name)))?;
            assignments.push(Assignment { line_number, name: name.into(), value });
        }
        line_number += remaining_text
            .bytes()
            .take(remaining_text.len() - following_lines.len())
            .filter(|byte| *byte == b'\n')
            .count();
        remaining_text = following_lines;
    }
    Ok(assignments)
}

pub fn build_snippet(line_number: usize, name: &str) -> SourceSnippet {
    let text = if looks_like_variable_name(name) { format!("{name}={MASK}") } else { MASK.into() };
    SourceSnippet { line_number, highlight: text.len() - MASK.len()..text.len(), text }
}

/// Distinguishes a variable name from a secret that was written in its place.
pub fn looks_like_variable_name(name: &str) -> bool {
    name.starts_with(|first_character: char| first_character.is_ascii_uppercase())
        && name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
        && name.split('_').all(|word| word.len() < 16)
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

fn is_blank_or_comment(text: &str) -> bool {
    text.trim_start().chars().next().is_none_or(|first_character| first_character == '#')
}

fn parse_name(name_text: &str) -> Option<&str> {
    let words: Vec<_> = name_text.split_whitespace().collect();
    let (["export", name] | [name]) = words[..] else { return None };
    name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)).then_some(name)
}

/// Returns the value at the start of `text`, and the lines after it.
fn parse_value(text: &str) -> Result<(Result<String, ValidationError>, &str), ValidationError> {
    let trimmed_text = text.trim_start_matches(|c: char| c.is_whitespace() && c != '\n');
    let (value, tail) = if let Some(after_quote) = trimmed_text.strip_prefix('\'') {
        let (value, tail) = after_quote.split_once('\'').ok_or_else(build_unclosed_quote_error)?;
        (Ok(value.to_owned()), tail)
    } else if let Some(after_quote) = trimmed_text.strip_prefix('"') {
        let (value, tail) =
            parse_double_quoted(after_quote).ok_or_else(build_unclosed_quote_error)?;
        (reject_interpolation(value), tail)
    } else {
        let (line, following_lines) = split_line(text);
        let comment_offset = [" #", "\t#"].iter().filter_map(|marker| line.find(marker)).min();
        let value = comment_offset.and_then(|offset| line.get(..offset)).unwrap_or(line).trim();
        if value.starts_with(['“', '‘', '„']) {
            let error = ValidationError::new("the value is in typographic quotes");
            return Ok((Err(error.with_hint("use straight quotes, or none")), following_lines));
        }
        return Ok((reject_interpolation(value.into()), following_lines));
    };
    match split_line(tail) {
        (line_end, following_lines) if is_blank_or_comment(line_end) => {
            Ok((value, following_lines))
        }
        _ => Err(ValidationError::new("there is text after the closing quote")
            .with_hint("put the whole value in the other kind of quotes")),
    }
}

fn parse_double_quoted(text: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            '\\' => match characters.next()? {
                'n' => value.push('\n'),
                escaped @ ('"' | '\\' | '$') => value.push(escaped),
                other => value.extend(['\\', other]),
            },
            other => value.push(other),
        }
    }
}

fn reject_interpolation(value: String) -> Result<String, ValidationError> {
    let is_variable_reference = value.strip_prefix('$').is_some_and(looks_like_variable_name);
    if is_variable_reference
        || value.split_once("${").is_some_and(|(_, remaining)| remaining.contains('}'))
    {
        return Err(ValidationError::new(
            "the value appears to reference another variable, which is not expanded",
        )
        .with_hint("write the actual value, or put it in 'single quotes' to use it literally"));
    }
    Ok(value)
}

fn build_unclosed_quote_error() -> ValidationError {
    ValidationError::new("a quote is not closed")
        .with_hint("end the value with the quote that starts it")
}
