//! A lazy, lossless view of JSON. A container is indexed one level deep on first access, so reading
//! a few fields of a large payload never builds a tree, and numbers keep their original text.

use std::{
    borrow::Cow,
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use serde::de::{Deserializer as _, IgnoredAny, Visitor};
use serde_json::Deserializer;

/// A JSON value. The default is a missing value.
#[derive(Clone, Default)]
pub struct Json {
    raw: Bytes,
    children: OnceLock<Arc<Vec<ChildEntry>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JsonKind {
    Missing,
    Null,
    Bool,
    Number,
    String,
    Array,
    Object,
}

/// The byte ranges of an object member or array item in its parent's text. For an item, `key` is
/// empty.
struct ChildEntry {
    key: Range<u32>,
    value: Range<u32>,
    parsed_value: OnceLock<Box<Json>>,
}

/// Limits memory use: the index takes 32 bytes per child, up to 16 times the size of the text.
const MAX_CHILDREN: usize = 500_000;

static MISSING: Json = Json::from_raw(Bytes::new());

impl Json {
    const fn from_raw(raw: Bytes) -> Self {
        Self { raw, children: OnceLock::new() }
    }

    /// Returns `None` if `text` is not JSON. A byte order mark is skipped.
    pub fn parse(text: Bytes) -> Option<Self> {
        u32::try_from(text.len()).ok()?;
        let trimmed_text = str::from_utf8(&text).ok()?.trim_start_matches('\u{feff}').trim_ascii();
        let json = Self::from_raw(text.slice_ref(trimmed_text.as_bytes()));
        if trimmed_text.starts_with('{') {
            // Nearly every root object is accessed, so one scan both validates and indexes it.
            return Some(Self { children: Arc::new(index_children(&json.raw)?).into(), ..json });
        }
        serde_json::from_str::<IgnoredAny>(trimmed_text).ok().map(|_| json)
    }

    /// Returns the member named `key`. Among duplicates the last wins, as in JavaScript.
    pub fn get(&self, key: &str) -> &Self {
        let matches_key = |child: &&ChildEntry| {
            let quoted_key = self.slice_range(&child.key);
            match quoted_key {
                // An escape sequence is always longer than the character that it encodes.
                [_, name @ .., _] if name.len() > key.len() => {
                    name.contains(&b'\\') && unquote(quoted_key) == key
                }
                [_, name @ .., _] => name == key.as_bytes() && !name.contains(&b'\\'),
                _ => false,
            }
        };
        let matching_child = self.get_children(JsonKind::Object).iter().rev().find(matches_key);
        matching_child.map_or(&MISSING, |child| self.get_child_value(child))
    }

    pub fn get_item(&self, index: usize) -> &Self {
        self.get_children(JsonKind::Array)
            .get(index)
            .map_or(&MISSING, |child| self.get_child_value(child))
    }

    /// Returns the value at a dotted `path` of keys and array indexes, such as `a.b.0.c`.
    pub fn get_path(&self, path: &str) -> &Self {
        path.split('.').fold(self, |json, segment| match json.kind() {
            JsonKind::Array => segment.parse().map_or(&MISSING, |index| json.get_item(index)),
            _ => json.get(segment),
        })
    }

    /// An array's items; empty for any other kind.
    pub fn items(&self) -> impl ExactSizeIterator<Item = &Self> + DoubleEndedIterator {
        self.get_children(JsonKind::Array).iter().map(|child| self.get_child_value(child))
    }

    /// An object's members, in order; empty for any other kind.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (Cow<'_, str>, &Self)> {
        let children = self.get_children(JsonKind::Object).iter();
        children.map(|child| (unquote(self.slice_range(&child.key)), self.get_child_value(child)))
    }

    pub fn kind(&self) -> JsonKind {
        match self.raw.first() {
            None => JsonKind::Missing,
            Some(b'n') => JsonKind::Null,
            Some(b't' | b'f') => JsonKind::Bool,
            Some(b'"') => JsonKind::String,
            Some(b'[') => JsonKind::Array,
            Some(b'{') => JsonKind::Object,
            Some(_) => JsonKind::Number,
        }
    }

    /// A string's value, or a number's or bool's exact text.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        match self.kind() {
            JsonKind::String => Some(unquote(&self.raw)),
            JsonKind::Number | JsonKind::Bool => Some(String::from_utf8_lossy(&self.raw)),
            _ => None,
        }
    }

    /// The exact JSON text; empty if missing.
    pub fn raw(&self) -> &Bytes {
        &self.raw
    }

    /// Whether this container has more than `MAX_CHILDREN` children. If so, it appears empty.
    pub fn exceeds_child_limit(&self) -> bool {
        self.raw.len() > MAX_CHILDREN
            && matches!(self.kind(), JsonKind::Array | JsonKind::Object)
            && self.get_children(self.kind()).is_empty()
            && self.raw[1..].trim_ascii().len() > 1
    }

    /// Returns the key and value of the child at `index`, for iteration. A small child of a large
    /// container is not cached, so its index is freed when it is dropped.
    pub fn get_entry_uncached(&self, index: usize) -> Option<(Cow<'_, str>, Cow<'_, Self>)> {
        let child = self.get_children(self.kind()).get(index)?;
        let (key, text) = (self.slice_range(&child.key), self.slice_range(&child.value));
        let value = match self.raw.len() > (8 * text.len()).max(64 << 10) {
            true => Cow::Owned(Self::from_raw(self.raw.slice_ref(text))),
            false => Cow::Borrowed(self.get_child_value(child)),
        };
        Some((if key.is_empty() { "".into() } else { unquote(key) }, value))
    }

    fn get_children(&self, kind: JsonKind) -> &[ChildEntry] {
        if self.kind() != kind {
            return &[];
        }
        self.children.get_or_init(|| Arc::new(index_children(&self.raw).unwrap_or_default()))
    }

    fn slice_range(&self, range: &Range<u32>) -> &[u8] {
        &self.raw[range.start as usize..range.end as usize]
    }

    fn get_child_value<'a>(&self, child: &'a ChildEntry) -> &'a Self {
        child.parsed_value.get_or_init(|| {
            Box::new(Self::from_raw(self.raw.slice_ref(self.slice_range(&child.value))))
        })
    }
}

impl PartialEq for Json {
    fn eq(&self, other: &Self) -> bool {
        self.raw == other.raw
    }
}

impl fmt::Debug for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Json({})", String::from_utf8_lossy(&self.raw))
    }
}

/// Indexes the children of the object or array in `json_bytes`. serde_json validates and skips each
/// child. Its `RawValue` would also give the offsets, but scans everything twice.
fn index_children(json_bytes: &[u8]) -> Option<Vec<ChildEntry>> {
    let is_object = json_bytes.starts_with(b"{");
    let closing_byte = if is_object { b'}' } else { b']' };
    let mut cursor = Cursor { json_bytes, offset: 1 };
    let (mut children, mut child_count) = (Vec::with_capacity((json_bytes.len() / 32).min(32)), 0);
    while cursor.consume(closing_byte).is_none() {
        if child_count > 0 {
            cursor.consume(b',')?;
        }
        let key = if is_object { cursor.read_key()? } else { 0..0 };
        let value = cursor.read_value()?;
        child_count += 1;
        if child_count <= MAX_CHILDREN {
            children.push(ChildEntry { key, value, parsed_value: OnceLock::new() });
        }
    }
    (cursor.offset == json_bytes.len())
        .then(|| if child_count <= MAX_CHILDREN { children } else { Vec::new() })
}

struct Cursor<'a> {
    json_bytes: &'a [u8],
    offset: usize,
}

impl Cursor<'_> {
    /// Skips whitespace and returns the next byte.
    fn peek(&mut self) -> Option<u8> {
        while matches!(self.json_bytes.get(self.offset)?, b' ' | b'\n' | b'\r' | b'\t') {
            self.offset += 1;
        }
        self.json_bytes.get(self.offset).copied()
    }

    fn consume(&mut self, expected_byte: u8) -> Option<()> {
        (self.peek()? == expected_byte).then(|| self.offset += 1)
    }

    fn read_key(&mut self) -> Option<Range<u32>> {
        let key = (self.peek()? == b'"').then(|| self.read_value())??;
        self.consume(b':').map(|()| key)
    }

    fn read_value(&mut self) -> Option<Range<u32>> {
        self.peek()?;
        let start = self.offset;
        let mut values = Deserializer::from_slice(self.json_bytes.get(start..)?).into_iter();
        let IgnoredAny = values.next()?.ok()?;
        self.offset += values.byte_offset();
        Some(start as u32..self.offset as u32)
    }
}

/// Decodes a JSON string literal. It is read as bytes, so a lone surrogate is replaced instead of
/// failing the whole string.
fn unquote(quoted: &[u8]) -> Cow<'_, str> {
    struct LossyStringVisitor;

    impl<'a> Visitor<'a> for LossyStringVisitor {
        type Value = Cow<'a, str>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a string")
        }

        fn visit_borrowed_bytes<E>(self, bytes: &'a [u8]) -> Result<Self::Value, E> {
            Ok(String::from_utf8_lossy(bytes))
        }

        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Self::Value, E> {
            Ok(String::from_utf8_lossy(bytes).into_owned().into())
        }
    }

    Deserializer::from_slice(quoted).deserialize_bytes(LossyStringVisitor).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_json(text: &str) -> Json {
        Json::parse(Bytes::copy_from_slice(text.as_bytes())).unwrap()
    }

    #[test]
    fn get_path_returns_exact_values() {
        let json =
            parse_json("\u{feff} {\"a\": {\"b\": [1, {\"c\": 820982911946154508123.10}]}}\r\n");
        assert_eq!(json.get_path("a.b.1.c").as_text().unwrap(), "820982911946154508123.10");
        assert_eq!(json.get_path("a.b").items().len(), 2);
        assert_eq!(json.get_path("a.b.0").kind(), JsonKind::Number);
        for missing_path in ["x", "a.b.2", "a.b.c", "a.b.0.d"] {
            assert_eq!(json.get_path(missing_path).kind(), JsonKind::Missing);
        }
    }

    #[test]
    fn keys_are_unescaped_and_last_duplicate_wins() {
        let json = parse_json(r#"{"type": 1, "t\u0079pe": 2, "a\n": 3}"#);
        assert_eq!(json.get("type").raw(), "2");
        assert_eq!(json.get("a\n").raw(), "3");
        assert_eq!(json.get(r"a\n").kind(), JsonKind::Missing);
        assert_eq!(json.members().map(|(key, _)| key).collect::<Vec<_>>(), ["type", "type", "a\n"]);
    }

    #[test]
    fn lone_surrogate_does_not_affect_other_values() {
        let json =
            parse_json(r#"{"\ud800": 1, "a": "x\ud800y", "b": "\u0000", "c": "\ud83d\ude00"}"#);
        assert_eq!(json.get("a").as_text().unwrap().replace('\u{fffd}', ""), "xy");
        assert_eq!(json.get("b").as_text().unwrap(), "\0");
        assert_eq!(json.get("c").as_text().unwrap(), "😀");
    }

    #[test]
    fn parse_rejects_invalid_json() {
        for text in [
            &b""[..],
            b"{",
            b"{} x",
            b"[1,]",
            b"{\"a\":1,}",
            b"{,}",
            b"{1:1}",
            b"{\"a\":01}",
            b"a=1",
            b"\"\xff\"",
        ] {
            assert_eq!(Json::parse(Bytes::from_static(text)), None);
        }
    }

    #[test]
    fn deep_nesting_does_not_overflow_stack() {
        let deeply_nested_json =
            format!("{{\"a\":{}{},\"b\":1}}", "[".repeat(200_000), "]".repeat(200_000));
        assert_eq!(parse_json(&deeply_nested_json).get("b").raw(), "1");
    }
}
