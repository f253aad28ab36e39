//! Parses URL-encoded forms, multipart forms and query strings.

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use futures_util::{FutureExt, stream};
use hookrelay_model::Json;
use percent_encoding::percent_decode;

use super::{
    charset::{check_conversion_limit, decode_text, get_charset},
    error::ParseError,
    tree::{Members, Node, append_member, convert_to_json},
};

/// Bounds the cost of parsing an unauthenticated form.
pub const MAX_FIELDS: usize = 10_000;
/// A name with more pairs of brackets is not nested.
const MAX_NAME_DEPTH: usize = 16;

/// A field whose text is not yet decoded.
#[derive(Default)]
struct Field {
    name: Bytes,
    value: Bytes,
    /// The content type of a part of a multipart form.
    content_type: String,
    file_name: Option<String>,
}

pub struct Form {
    /// At most `MAX_FIELDS + 1` fields.
    fields: Vec<Field>,
    body_length: usize,
}

/// How a field with a name such as `member[plan]` appears in the JSON.
#[derive(Clone, Copy, PartialEq)]
pub enum NameLayout {
    /// Only under its whole name.
    Flat,
    /// Also as the member `plan` of an object `member`.
    FlatAndNested,
}

impl Form {
    pub fn from_urlencoded(text: &Bytes) -> Self {
        let unescape = |part: &[u8]| {
            if memchr::memchr2(b'%', b'+', part).is_none() {
                return text.slice_ref(part);
            }
            let mut bytes = Vec::with_capacity(part.len());
            for (index, word) in part.split(|byte| *byte == b'+').enumerate() {
                bytes.extend((index > 0).then_some(b' '));
                bytes.extend(percent_decode(word));
            }
            bytes.into()
        };
        let parse_field = |pair: &[u8]| {
            let mut parts = pair.splitn(2, |byte| *byte == b'=').map(unescape);
            let (name, value) = (parts.next(), parts.next());
            Field {
                name: name.unwrap_or_default(),
                value: value.unwrap_or_default(),
                ..Field::default()
            }
        };
        // A form that was saved as a file ends in a line break, which is not part of its last value.
        let line_break_count = text.iter().rev().take_while(|byte| b"\r\n".contains(byte)).count();
        let pairs = text[..text.len() - line_break_count].split(|byte| *byte == b'&');
        let fields = pairs.filter(|pair| !pair.is_empty()).take(MAX_FIELDS + 1).map(parse_field);
        Self { fields: fields.collect(), body_length: text.len() }
    }

    pub fn from_multipart(content_type: &str, body: &Bytes) -> Result<Self, ParseError> {
        let read_fields = async {
            let chunks = [Ok::<_, !>(body.clone())];
            let boundary = multer::parse_boundary(content_type)?;
            let mut parts = multer::Multipart::new(stream::iter(chunks), boundary);
            let mut fields = Vec::new();
            while fields.len() <= MAX_FIELDS
                && let Some(part) = parts.next_field().await?
            {
                let mut field = Field {
                    name: part.name().unwrap_or_default().to_owned().into(),
                    content_type: part.content_type().map(ToString::to_string).unwrap_or_default(),
                    file_name: part.file_name().map(str::to_owned),
                    ..Field::default()
                };
                if field.file_name.is_none() || has_subtype(&field.content_type, "json") {
                    field.value = part.bytes().await?;
                }
                fields.push(field);
            }
            Ok::<_, multer::Error>(fields)
        };
        // The whole body is in memory, so the future is ready on the first poll.
        let fields = read_fields.now_or_never().and_then(Result::ok);
        Ok(Self { fields: fields.ok_or(ParseError::InvalidMultipart)?, body_length: body.len() })
    }

    /// Removes the fields whose name is not in `names`.
    pub fn retain_fields(&mut self, names: &[&str]) {
        self.fields.retain(|field| names.iter().any(|name| field.name == name));
    }

    /// Converts the fields to a JSON object. Without a `declared_charset`, the charset is the one
    /// that a field `charset` or `_charset_` names, or else UTF-8.
    pub fn into_json(
        self,
        declared_charset: Option<&'static Encoding>,
        name_layout: NameLayout,
    ) -> Result<Json, ParseError> {
        if self.fields.len() > MAX_FIELDS {
            return Err(ParseError::LimitExceeded(MAX_FIELDS, "fields"));
        }
        let charset = declared_charset.or_else(|| self.find_charset_field()).unwrap_or(UTF_8);
        // Forms are never encoded in UTF-16: a page in that charset submits UTF-8.
        let charset = charset.output_encoding();
        check_conversion_limit(charset, self.fields.iter().map(|field| &field.value))?;
        let (mut members, mut nested_members) = (Members::new(), Members::new());
        for field in self.fields {
            let name = String::from_utf8_lossy(&decode_text(charset, &field.name)?).into_owned();
            let value = field.decode_value(charset)?;
            if name_layout == NameLayout::FlatAndNested
                && let Some(path) = split_name(&name)
            {
                insert_nested(&mut nested_members, &path, value.clone());
            }
            append_member(&mut members, name, value);
        }
        for (name, node) in nested_members {
            members.entry(name).or_insert_with(|| convert_indexed_objects(node));
        }
        convert_to_json(members, self.body_length)
    }

    /// A value that names no charset is ordinary data.
    fn find_charset_field(&self) -> Option<&'static Encoding> {
        let is_charset_field = |field: &&Field| matches!(&*field.name, b"charset" | b"_charset_");
        let mut charset_fields = self.fields.iter().filter(is_charset_field);
        charset_fields.find_map(|field| Encoding::for_label(&field.value))
    }
}

impl Field {
    /// The value of a file is its name, unless it is JSON.
    fn decode_value(self, form_charset: &'static Encoding) -> Result<Node, ParseError> {
        let decode_with_default = |default_charset| {
            let declared_charset = match self.content_type.is_empty() {
                true => None,
                false => get_charset(&self.content_type, &self.value)?,
            };
            decode_text(declared_charset.unwrap_or(default_charset), &self.value)
        };
        let json_node = has_subtype(&self.content_type, "json").then(|| {
            let json = Json::parse(decode_with_default(UTF_8)?);
            Ok(Node::Json(json.ok_or(ParseError::InvalidJsonField)?.raw().clone()))
        });
        match (json_node, &self.file_name) {
            (None | Some(Err(_)), Some(file_name)) => Ok(Node::Text(file_name.clone().into())),
            (Some(result), _) => result,
            (None, None) => decode_with_default(form_charset).map(Node::Text),
        }
    }
}

/// Whether the subtype of `content_type` is `subtype`, or has the suffix `+subtype`.
pub fn has_subtype(content_type: &str, subtype: &str) -> bool {
    let media_type = content_type.split(';').next().unwrap_or_default().trim();
    media_type.rsplit_once(['/', '+']).is_some_and(|(_, last)| last.eq_ignore_ascii_case(subtype))
}

/// Splits `a[b][]` into `a`, `b` and an empty segment. Returns `None` for a name of another form.
fn split_name(name: &str) -> Option<Vec<&str>> {
    let (root, remainder) = name.strip_suffix(']')?.split_once('[')?;
    let path: Vec<_> =
        [root].into_iter().chain(remainder.split("][")).take(MAX_NAME_DEPTH + 2).collect();
    let is_valid = !root.is_empty()
        && path.len() <= MAX_NAME_DEPTH + 1
        && !path.iter().any(|segment| segment.contains(['[', ']']));
    is_valid.then_some(path)
}

/// Inserts `value` at `path`, unless an earlier field has put a value at a prefix of `path`. An
/// empty segment stands for the next index.
fn insert_nested(members: &mut Members, path: &[&str], value: Node) {
    let Some((segment, remaining_path)) = path.split_first() else { return };
    let name = if segment.is_empty() { members.len().to_string() } else { (*segment).to_owned() };
    if remaining_path.is_empty() {
        if !matches!(members.get(&name), Some(Node::Object(_))) {
            append_member(members, name, value);
        }
    } else if let Node::Object(children) =
        members.entry(name).or_insert_with(|| Node::Object(Box::default()))
    {
        insert_nested(children, remaining_path, value);
    }
}

/// Converts each object whose names are the indexes from 0, in any order, to an array.
fn convert_indexed_objects(node: Node) -> Node {
    let Node::Object(mut members) = node else { return node };
    if (0..members.len()).all(|index| members.contains_key(&index.to_string())) {
        members.sort_by_cached_key(|name, _| name.parse::<usize>().ok());
        return Node::Array(members.into_values().map(convert_indexed_objects).collect());
    }
    let converted_members =
        members.into_iter().map(|(name, child)| (name, convert_indexed_objects(child)));
    Node::Object(Box::new(converted_members.collect()))
}
