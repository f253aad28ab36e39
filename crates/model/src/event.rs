use bytes::Bytes;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use crate::Time;

/// A received request: the exact body, and the headers and query with credentials removed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Payload {
    pub headers: Headers,
    /// The query string, without the leading `?`.
    pub query: String,
    pub body: Bytes,
}

impl Payload {
    pub fn content_type(&self) -> Option<&str> {
        self.headers.get("content-type")
    }

    /// Returns the approximate memory use.
    pub fn estimate_size_bytes(&self) -> usize {
        self.headers.0.len() + self.query.len() + self.body.len()
    }
}

/// Headers as `name:value` lines with lowercase names. This needs one allocation and is also the
/// storage format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(String);

impl Headers {
    pub fn from_lines(lines: String) -> Self {
        Self(lines)
    }

    pub fn as_lines(&self) -> &str {
        &self.0
    }

    /// Appends a header, without the newlines in `value`. `name` must be lowercase.
    pub fn push(&mut self, name: &str, value: &str) {
        self.0.extend([name, ":"]);
        self.0.extend(value.split('\n'));
        self.0.push('\n');
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter()
            .find(|(header_name, _)| header_name.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        // Uses `memchr` because headers are read many times per event and `str::split` is slower.
        let mut line_start = 0;
        memchr::memchr_iter(b'\n', self.0.as_bytes()).filter_map(move |line_end| {
            let line = self.0.get(std::mem::replace(&mut line_start, line_end + 1)..line_end)?;
            let colon_index = line.bytes().position(|byte| byte == b':')?;
            line.get(..colon_index).zip(line.get(colon_index + 1..))
        })
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Headers {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut headers = Self(String::with_capacity(256));
        pairs.into_iter().for_each(|(name, value)| headers.push(name, value));
        headers
    }
}

/// The human-readable form of an event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Description {
    pub event_type: String,
    /// Plain text.
    pub title: String,
    /// Markdown. It is never stored, but rendered from the payload on demand.
    pub body: String,
    pub url: Option<String>,
    pub severity: Severity,
    /// When the event occurred, if the provider reports it.
    pub time: Option<Time>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Severity {
    Debug,
    #[default]
    Info,
    Warning,
    Error,
    Critical,
}
