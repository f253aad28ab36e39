//! The tree that a form or an XML document is parsed into, and its conversion to JSON.

use std::io::{self, Write};

use bytes::Bytes;
use hookrelay_model::Json;
use indexmap::{IndexMap, map::Entry};

use super::error::ParseError;

/// The JSON may have this many bytes plus twice the size of the body.
const BASE_JSON_LIMIT_BYTES: usize = 4 << 20;

pub type Members = IndexMap<String, Node>;

#[derive(Clone)]
pub enum Node {
    /// UTF-8 text.
    Text(Bytes),
    /// Valid JSON text.
    Json(Bytes),
    Array(Vec<Node>),
    Object(Box<Members>),
}

/// Adds `node` to `members`. A name that occurs several times gets an array.
pub fn append_member(members: &mut Members, name: String, node: Node) {
    match members.entry(name) {
        Entry::Vacant(entry) => _ = entry.insert(node),
        Entry::Occupied(entry) => match entry.into_mut() {
            Node::Array(items) => items.push(node),
            existing_node => {
                let first_node = std::mem::replace(existing_node, Node::Array(Vec::new()));
                *existing_node = Node::Array(vec![first_node, node]);
            }
        },
    }
}

/// Converts `members`, which were parsed from `body_length` bytes, to a JSON object. The JSON is
/// measured first, because escaping can make it six times larger than the body.
pub fn convert_to_json(members: Members, body_length: usize) -> Result<Json, ParseError> {
    let root = Node::Object(members.into());
    let max_bytes = BASE_JSON_LIMIT_BYTES + 2 * body_length;
    let build_error = |_| ParseError::LimitExceeded(max_bytes, "bytes when converted to JSON");
    let mut counter = ByteCounter { byte_count: 0, max_bytes };
    write_json(&root, &mut counter).map_err(build_error)?;
    let mut text = Vec::with_capacity(counter.byte_count);
    write_json(&root, &mut text).map_err(build_error)?;
    Ok(Json::parse(text.into()).unwrap_or_default())
}

fn write_json(node: &Node, writer: &mut impl Write) -> io::Result<()> {
    match node {
        Node::Text(text) => Ok(serde_json::to_writer(writer, &String::from_utf8_lossy(text))?),
        Node::Json(text) => writer.write_all(text),
        Node::Array(items) => {
            writer.write_all(b"[")?;
            for (index, item) in items.iter().enumerate() {
                writer.write_all(if index > 0 { b"," } else { b"" })?;
                write_json(item, writer)?;
            }
            writer.write_all(b"]")
        }
        Node::Object(members) => {
            writer.write_all(b"{")?;
            for (index, (name, value)) in members.iter().enumerate() {
                writer.write_all(if index > 0 { b"," } else { b"" })?;
                serde_json::to_writer(&mut *writer, name)?;
                writer.write_all(b":")?;
                write_json(value, writer)?;
            }
            writer.write_all(b"}")
        }
    }
}

/// Discards its input, and fails after `max_bytes` bytes.
struct ByteCounter {
    byte_count: usize,
    max_bytes: usize,
}

impl Write for ByteCounter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.byte_count += bytes.len();
        match self.byte_count <= self.max_bytes {
            true => Ok(bytes.len()),
            false => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
