//! Formats and escapes values as plain text, Markdown, part of a URL or JSON.

use std::{borrow::Cow, io};

use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value, value::ValueKind};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, Serializer, de::IgnoredAny, ser::Error as _};
use serde_json::{ser::PrettyFormatter, value::RawValue};

use crate::{
    build_operation_error,
    memory_limit::get_limit_bytes,
    rule_context::{JsonValue, MAX_DEPTH},
};
use hookrelay_model::text::escape_markdown;

pub(crate) const MARKDOWN_AUTO_ESCAPE: AutoEscape = AutoEscape::Custom(Cow::Borrowed("markdown"));
pub(crate) const JSON_AUTO_ESCAPE: AutoEscape = AutoEscape::Custom(Cow::Borrowed("json"));
pub(crate) const ESCAPE_FILTER: &str = "<escape>";

/// Characters that would end a Markdown link or start markup. Other URL syntax is preserved.
const WHOLE_URL_ENCODE_SET: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'(')
    .add(b')')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'`')
    .add(b'|');
const URL_PART_ENCODE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

/// Backslash escapes do not work in Markdown code, so a backtick is replaced with this similar
/// character.
const BACKTICK_SUBSTITUTE: &str = "\u{2cb}";

/// The escaping that a placeholder's context requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
pub(crate) enum EscapeMode {
    /// Plain text, or Markdown outside code and links. [`write_value`] applies this mode.
    Prose,
    CodeSpan,
    CodeSpanInTable,
    CodeBlock,
    WholeUrl,
    UrlPart,
    JsonValue,
    JsonString,
}

pub(crate) fn register_formatter(env: &mut Environment<'static>) {
    env.set_formatter(write_value);
    env.add_filter(ESCAPE_FILTER, |state: &State, value: Value, mode_index: usize| {
        let escape_mode = EscapeMode::from_repr(mode_index).unwrap_or(EscapeMode::Prose);
        escape_mode.apply(state, &value).map(Value::from_safe_string)
    });
}

fn write_value(
    output: &mut minijinja::Output,
    state: &mut State,
    value: &Value,
) -> Result<(), Error> {
    Ok(output.write_str(&escape_prose(state, value)?)?)
}

fn escape_prose<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    let text = value_to_text(state, value)?;
    if value.is_safe() || *state.auto_escape() != MARKDOWN_AUTO_ESCAPE {
        return Ok(text);
    }
    Ok(escape_markdown(&text).into_owned().into())
}

impl EscapeMode {
    fn apply(self, state: &State, value: &Value) -> Result<String, Error> {
        let get_text = || value_to_text(state, value);
        Ok(match self {
            Self::Prose => escape_prose(state, value)?.into_owned(),
            Self::CodeSpan => {
                match get_text()?.replace('`', BACKTICK_SUBSTITUTE).replace(['\r', '\n'], " ") {
                    // Two adjacent backticks would open a new code span instead of closing this
                    // one.
                    span if span.is_empty() => " ".into(),
                    span => span,
                }
            }
            Self::CodeSpanInTable => Self::CodeSpan.apply(state, value)?.replace('|', "\u{2223}"),
            Self::CodeBlock => get_text()?.replace("``", &BACKTICK_SUBSTITUTE.repeat(2)),
            Self::WholeUrl => {
                utf8_percent_encode(get_text()?.trim(), WHOLE_URL_ENCODE_SET).to_string()
            }
            Self::UrlPart => utf8_percent_encode(&get_text()?, URL_PART_ENCODE_SET).to_string(),
            // `| tojson` and `| safe` yield JSON text. One complete JSON value cannot alter the
            // surrounding structure.
            Self::JsonValue => match value.as_str() {
                Some(json) if value.is_safe() && is_json(json) => json.into(),
                _ => value_to_json(state, value, None)?,
            },
            Self::JsonString => {
                let quoted_json = value_to_json(state, &Value::from(&*get_text()?), None)?;
                quoted_json.get(1..quoted_json.len() - 1).unwrap_or_default().into()
            }
        })
    }
}

fn is_json(text: &str) -> bool {
    serde_json::from_str::<IgnoredAny>(text).is_ok()
}

/// Undefined and null become empty; booleans and containers are formatted as JSON.
pub(crate) fn value_to_text<'a>(state: &State, value: &'a Value) -> Result<Cow<'a, str>, Error> {
    Ok(match value.kind() {
        ValueKind::String => value.as_str().unwrap_or_default().into(),
        ValueKind::Undefined | ValueKind::None => "".into(),
        ValueKind::Number => value.to_string().into(),
        _ => value_to_json(state, value, None)?.into(),
    })
}

pub(crate) fn value_to_json(
    state: &State,
    value: &Value,
    indent: Option<usize>,
) -> Result<String, Error> {
    // A short list can reference a large payload many times, so limit the output by the remaining
    // fuel.
    let remaining_bytes = state
        .fuel_levels()
        .map_or(u64::MAX, |(_, remaining_fuel)| remaining_fuel.saturating_mul(64))
        .min(get_limit_bytes(state) as u64);
    let mut writer = BoundedWriter { buffer: Vec::new(), remaining_bytes };
    let lossless_value = LosslessValue { value, depth: 0, preserves_formatting: indent.is_none() };
    let result = match indent {
        None => serde_json::to_writer(&mut writer, &lossless_value),
        Some(width) => {
            let spaces = " ".repeat(width.min(16));
            let formatter = PrettyFormatter::with_indent(spaces.as_bytes());
            lossless_value
                .serialize(&mut serde_json::Serializer::with_formatter(&mut writer, formatter))
        }
    };
    match result {
        Ok(()) => String::from_utf8(writer.buffer)
            .map_err(|_| build_operation_error("the JSON is not UTF-8")),
        Err(error) if error.is_io() => Err(ErrorKind::OutOfFuel.into()),
        Err(error) => Err(build_operation_error(error.to_string())),
    }
}

struct BoundedWriter {
    buffer: Vec<u8>,
    remaining_bytes: u64,
}

impl io::Write for BoundedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.remaining_bytes = self
            .remaining_bytes
            .checked_sub(bytes.len() as u64)
            .ok_or(io::ErrorKind::OutOfMemory)?;
        self.buffer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Serializes payload values from their original JSON text.
#[derive(Clone, Copy)]
struct LosslessValue<'a> {
    value: &'a Value,
    depth: usize,
    preserves_formatting: bool,
}

impl Serialize for LosslessValue<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let kind = self.value.kind();
        if let Some(json_value) = self.value.downcast_object_ref::<JsonValue>()
            && (self.preserves_formatting || kind == ValueKind::Plain)
        {
            let text = String::from_utf8_lossy(json_value.json.raw());
            let raw: &RawValue = serde_json::from_str(&text).map_err(S::Error::custom)?;
            return raw.serialize(serializer);
        }
        if self.depth > 2 * MAX_DEPTH {
            return Err(S::Error::custom("a value is nested too deeply"));
        }
        let wrap_child = |value| LosslessValue { value, depth: self.depth + 1, ..*self };
        match (kind, self.value.as_object()) {
            (ValueKind::Map, Some(map)) => {
                let pairs: Vec<_> = map.try_iter_pairs().into_iter().flatten().collect();
                let entries = pairs.iter().map(|(key, value)| (key.to_string(), wrap_child(value)));
                serializer.collect_map(entries)
            }
            (ValueKind::Seq | ValueKind::Iterable, Some(list)) => {
                use serde::ser::SerializeSeq;
                let mut items = serializer.serialize_seq(list.enumerator_len())?;
                for value in list.try_iter().into_iter().flatten() {
                    items.serialize_element(&LosslessValue {
                        value: &value,
                        depth: self.depth + 1,
                        ..*self
                    })?;
                }
                items.end()
            }
            _ => self.value.serialize(serializer),
        }
    }
}
