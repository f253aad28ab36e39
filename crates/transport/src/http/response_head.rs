//! Parses the status line and the headers.
//!
//! A receiver that sent a status has processed the request, and an error would deliver it again. So
//! nothing after the status line is an error. Any irregularity closes the connection instead, which
//! keeps the rest of a response from being read as the next one.

use std::io;

use bytes::BytesMut;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};

use super::{connection::Exchange, response_body::BodyFraming};

/// curl's limits. The size includes interim responses.
const MAX_HEAD_BYTES: usize = 300 << 10;
const MAX_HEADER_COUNT: usize = 5000;

pub struct ResponseHead {
    pub status: StatusCode,
    pub framing: BodyFraming,
    pub is_keep_alive: bool,
}

/// Skips interim responses, and replaces `headers` with those of the final response. Does not
/// modify `headers` until a status line has been read.
pub async fn read_head(
    exchange: &mut Exchange<'_>,
    headers: &mut HeaderMap,
) -> io::Result<ResponseHead> {
    let mut remaining_bytes = MAX_HEAD_BYTES;
    loop {
        let line = exchange.read_line(&mut remaining_bytes).await?;
        if line.is_empty() {
            continue;
        }
        let (is_http_1_1, status) = parse_status_line(&line).ok_or_else(|| {
            let message = "the response does not start with an HTTP status line";
            io::Error::new(io::ErrorKind::InvalidData, message)
        })?;
        headers.clear();
        let headers_result = read_headers(exchange, &mut remaining_bytes, headers).await;
        if status.is_informational() && status != StatusCode::SWITCHING_PROTOCOLS {
            headers_result?;
            continue;
        }
        let Ok(is_well_formed) = headers_result else {
            return Ok(ResponseHead {
                status,
                framing: BodyFraming::Unknown,
                is_keep_alive: false,
            });
        };
        let (framing, is_unambiguous) = select_framing(status, headers);
        let has_option = |option| contains_token(headers, &header::CONNECTION, option);
        let is_persistent = !has_option("close") && (is_http_1_1 || has_option("keep-alive"));
        let is_keep_alive = is_persistent && is_well_formed && is_unambiguous;
        return Ok(ResponseHead { status, framing, is_keep_alive });
    }
}

/// Returns whether the version is 1.1, and the status.
fn parse_status_line(line: &[u8]) -> Option<(bool, StatusCode)> {
    let (protocol, rest) = line.split_at_checked("HTTP/".len())?;
    let (version, rest) = rest.split_at(rest.iter().position(u8::is_ascii_whitespace)?);
    let (code, reason) = rest.trim_ascii_start().split_at_checked(3)?;
    let is_valid = protocol.eq_ignore_ascii_case(b"HTTP/")
        && matches!(version, [b'1'..=b'3'] | [b'1'..=b'3', b'.', b'0'..=b'9'])
        && !reason.first().is_some_and(u8::is_ascii_digit);
    let status = StatusCode::from_bytes(code).ok().filter(|_| is_valid)?;
    Some((version == b"1.1", status))
}

/// Appends the valid headers to `headers`, and returns whether all were well-formed. Fails if the
/// connection closes or a limit is exceeded before the empty line.
async fn read_headers(
    exchange: &mut Exchange<'_>,
    remaining_bytes: &mut usize,
    headers: &mut HeaderMap,
) -> io::Result<bool> {
    let (mut is_well_formed, mut pending_field) = (true, None::<BytesMut>);
    while headers.len() <= MAX_HEADER_COUNT {
        let line_result = exchange.read_line(remaining_bytes).await;
        // A line that starts with whitespace continues the previous header (obs-fold).
        if let (Ok(line), Some(field)) = (&line_result, &mut pending_field)
            && matches!(line.first(), Some(b' ' | b'\t'))
        {
            field.extend_from_slice(b" ");
            field.extend_from_slice(line.trim_ascii());
            is_well_formed = false;
            continue;
        }
        if let Some(field) = pending_field.take() {
            is_well_formed &= append_header(field, headers).unwrap_or(false);
        }
        match line_result? {
            line if line.is_empty() => return Ok(is_well_formed),
            line => pending_field = Some(line),
        }
    }
    Err(io::Error::new(io::ErrorKind::InvalidData, "the response has too many headers"))
}

/// Appends `field` to `headers`, and returns whether its name had no surrounding whitespace.
/// Returns `None` if it is invalid.
fn append_header(field: BytesMut, headers: &mut HeaderMap) -> Option<bool> {
    let field = field.freeze();
    let colon_index = memchr::memchr(b':', &field)?;
    let name = HeaderName::from_bytes(field[..colon_index].trim_ascii()).ok()?;
    let value = field.slice_ref(field[colon_index + 1..].trim_ascii());
    let is_well_formed = name.as_str().len() == colon_index;
    headers.try_append(name, HeaderValue::from_maybe_shared(value).ok()?).ok()?;
    Some(is_well_formed)
}

/// Returns how the body is delimited, and whether the next response is certain to follow it.
fn select_framing(status: StatusCode, headers: &HeaderMap) -> (BodyFraming, bool) {
    let mut lengths = list_tokens(headers, &header::CONTENT_LENGTH)
        .map(|token| str::from_utf8(token).ok()?.parse::<u64>().ok());
    let first_length = lengths.next();
    let length = first_length.flatten().filter(|length| lengths.all(|next| next == Some(*length)));
    let has_transfer_encoding = headers.contains_key(header::TRANSFER_ENCODING);
    match (status.as_u16(), length) {
        (101, _) => (BodyFraming::Length(0), false),
        // A server that declares a body for these statuses may send one.
        (204 | 304, _) => {
            let declares_body = first_length.is_some() && length != Some(0);
            (BodyFraming::Length(0), !declares_body && !has_transfer_encoding)
        }
        _ if contains_token(headers, &header::TRANSFER_ENCODING, "chunked") => {
            (BodyFraming::Chunked, first_length.is_none())
        }
        (_, Some(length)) => (BodyFraming::Length(length), !has_transfer_encoding),
        (_, None) => (BodyFraming::UntilClose, false),
    }
}

/// Returns the comma-separated items of every header `name`.
fn list_tokens<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let values = headers.get_all(name).into_iter();
    values.flat_map(|value| value.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
}

fn contains_token(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    list_tokens(headers, name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}
