//! Parses an XML document into JSON. A document type declaration is ignored, so no entity is
//! expanded and nothing is fetched.

use bytes::Bytes;
use encoding_rs::{Encoding, UTF_8};
use hookrelay_model::Json;
use quick_xml::{
    Reader, XmlVersion,
    escape::resolve_xml_entity,
    events::{BytesStart, Event},
};

use super::{
    charset::{decode_text, get_charset, parse_charset},
    error::ParseError,
    tree::{Members, Node, append_member, convert_to_json},
};

/// Limits memory use: the text is copied into the tree, and from there into the JSON.
const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 64;
/// Limits memory use: the tree takes up to about 300 bytes for each element or attribute.
const MAX_NODES: usize = 100_000;
const MAX_DECLARATION_BYTES: usize = 200;

/// An element whose end tag has not been read.
#[derive(Default)]
struct OpenElement {
    name: String,
    members: Members,
    text: String,
}

impl OpenElement {
    fn close_into(self, parent: &mut Self) {
        let Self { name, mut members, text } = self;
        let text = Bytes::from(text);
        let text = text.slice_ref(text.trim_ascii());
        let node = if members.is_empty() {
            Node::Text(text)
        } else {
            members.extend((!text.is_empty()).then(|| ("#text".into(), Node::Text(text))));
            members.shrink_to_fit();
            Node::Object(members.into())
        };
        append_member(&mut parent.members, name, node);
    }
}

/// Returns the charset of the byte order mark, or else of `content_type`, or else of the XML
/// declaration. That is the order of RFC 7303.
pub fn get_xml_charset(content_type: &str, body: &[u8]) -> Result<&'static Encoding, ParseError> {
    if let Some(charset) = get_charset(content_type, body)? {
        return Ok(charset);
    }
    let body = body.trim_ascii_start();
    let prefix = String::from_utf8_lossy(&body[..body.len().min(MAX_DECLARATION_BYTES)]);
    let Ok(Event::Decl(declaration)) = Reader::from_str(&prefix).read_event() else {
        return Ok(UTF_8);
    };
    declaration.encoding().and_then(Result::ok).map_or(Ok(UTF_8), |label| parse_charset(&label))
}

pub fn parse_xml(content_type: &str, body: &Bytes) -> Result<Json, ParseError> {
    if body.len() > MAX_BODY_BYTES {
        return Err(ParseError::LimitExceeded(MAX_BODY_BYTES, "bytes of XML"));
    }
    let charset = get_xml_charset(content_type, body)?;
    let text = decode_text(charset, body)?;
    let text = String::from_utf8_lossy(&text);
    let mut reader = Reader::from_str(&text);
    reader.config_mut().expand_empty_elements = true;
    // `element` is the innermost open element, or the document if `ancestors` is empty.
    let (mut element, mut ancestors, mut node_count) = (OpenElement::default(), Vec::new(), 0);
    loop {
        let offset = reader.buffer_position();
        let syntax_error = ParseError::InvalidXml { charset_name: charset.name(), offset };
        let Ok(event) = reader.read_event() else { return Err(syntax_error) };
        match event {
            Event::Start(tag) => {
                let child = open_element(&tag, &mut node_count).ok_or(syntax_error)?;
                ancestors.push(std::mem::replace(&mut element, child));
                if ancestors.len() > MAX_DEPTH {
                    return Err(ParseError::LimitExceeded(MAX_DEPTH, "levels of XML elements"));
                }
                if node_count > MAX_NODES {
                    return Err(ParseError::LimitExceeded(
                        MAX_NODES,
                        "XML elements and attributes",
                    ));
                }
            }
            Event::End(_) => {
                let parent = ancestors.pop().ok_or(syntax_error)?;
                std::mem::replace(&mut element, parent).close_into(&mut element);
            }
            Event::Text(text) => element.text.push_str(&text.xml10_content()),
            Event::CData(text) => element.text.push_str(&text.xml10_content()),
            Event::GeneralRef(reference) => match reference.resolve_char_ref() {
                Ok(Some(character)) => element.text.push(character),
                Ok(None) => element
                    .text
                    .push_str(resolve_xml_entity(&reference).ok_or(ParseError::CustomXmlEntity)?),
                Err(_) => return Err(syntax_error),
            },
            Event::Eof => {
                let has_one_root = element.members.len() == 1
                    && !matches!(element.members.first(), Some((_, Node::Array(_))));
                if !(ancestors.is_empty() && has_one_root && element.text.trim().is_empty()) {
                    return Err(syntax_error);
                }
                return convert_to_json(element.members, text.len());
            }
            _ => {}
        }
    }
}

/// Returns `None` if an attribute is malformed. Adds the element and its attributes to
/// `node_count`, and stops reading attributes once that exceeds [`MAX_NODES`].
///
/// Namespace prefixes are removed, because a sender may choose any prefix for a namespace.
fn open_element(tag: &BytesStart, node_count: &mut usize) -> Option<OpenElement> {
    let mut members = Members::new();
    *node_count += 1;
    for attribute in tag.attributes().with_checks(false) {
        let attribute = attribute.ok()?;
        *node_count += 1;
        if *node_count > MAX_NODES {
            break;
        }
        if attribute.key.as_namespace_binding().is_none() {
            let value = attribute.normalized_value(XmlVersion::Implicit1_0).ok()?.into_owned();
            let name = ["@", attribute.key.local_name().into_inner()].concat();
            append_member(&mut members, name, Node::Text(value.into()));
        }
    }
    Some(OpenElement { name: tag.local_name().into_inner().into(), members, text: String::new() })
}
