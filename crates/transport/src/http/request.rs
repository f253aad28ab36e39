//! Encodes the request line and the headers.

use std::io::Write;

use http::{Method, header, request::Parts};

const USER_AGENT_LINE: &str = concat!("User-Agent: hookrelay/", env!("CARGO_PKG_VERSION"), "\r\n");
/// Prefixes of the header names whose specification does not use title case. The first match
/// applies.
const IRREGULAR_PREFIXES: [&str; 6] = [
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
    "X-GitHub-Hook-ID",
    "X-GitHub-",
    "X-WC-",
];

/// Appends the head of `request` to `buffer`, and adds `Host`, `Content-Length` and a default
/// `User-Agent`. A header that is in `configured_names` is written in the case that it has there.
pub fn encode_head(
    request: &Parts,
    body_length: usize,
    configured_names: &[String],
    buffer: &mut Vec<u8>,
) {
    let Parts { method, uri, headers, .. } = request;
    let (query_separator, query) = uri.query().map_or(("", ""), |query| ("?", query));
    let host = uri.authority().map_or("", |authority| authority.as_str());
    let target = [method.as_str(), " ", uri.path(), query_separator, query];
    for text in target.into_iter().chain([" HTTP/1.1\r\nHost: ", host, "\r\n"]) {
        buffer.extend_from_slice(text.as_bytes());
    }
    if !headers.contains_key(header::USER_AGENT) {
        buffer.extend_from_slice(USER_AGENT_LINE.as_bytes());
    }
    for (name, value) in headers {
        encode_header_name(name.as_str(), configured_names, buffer);
        for bytes in [b": ", value.as_bytes(), b"\r\n"] {
            buffer.extend_from_slice(bytes);
        }
    }
    // Many servers reject a POST without `Content-Length`, even if it has no body.
    if body_length > 0 || method != Method::GET {
        // Writing to a `Vec` cannot fail.
        write!(buffer, "Content-Length: {body_length}\r\n").ok();
    }
    buffer.extend_from_slice(b"\r\n");
}

fn encode_header_name(lowercase_name: &str, configured_names: &[String], buffer: &mut Vec<u8>) {
    let start_index = buffer.len();
    buffer.extend_from_slice(lowercase_name.as_bytes());
    let name = &mut buffer[start_index..];
    let mut is_word_start = true;
    for byte in name.iter_mut() {
        if is_word_start {
            byte.make_ascii_uppercase();
        }
        is_word_start = *byte == b'-';
    }
    let is_prefix = |prefix: &&str| {
        lowercase_name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    let mut configured_names = configured_names.iter().map(String::as_str);
    let spelling = configured_names
        .find(|configured_name| configured_name.eq_ignore_ascii_case(lowercase_name))
        .or_else(|| IRREGULAR_PREFIXES.into_iter().find(is_prefix));
    if let Some(spelling) = spelling {
        name[..spelling.len()].copy_from_slice(spelling.as_bytes());
    }
}
