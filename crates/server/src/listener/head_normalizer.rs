//! Rewrites the parts of a request head that nginx accepts and hyper rejects, such as the quotes in
//! a device's `GET /hooks/a?data={"t":21}`.
//!
//! Only the first head of a connection is rewritten. Finding a later one would need a second parser
//! of message framing, and any disagreement with hyper's would allow request smuggling.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::HeaderName;
use tokio::io::{AsyncRead, ReadBuf};

#[derive(Clone, Copy, PartialEq)]
enum Position {
    RequestLine,
    Headers,
    AfterHead,
}

pub struct HeadNormalizer {
    position: Position,
    /// After this many more bytes, the input is passed on unchanged and hyper rejects it.
    remaining_bytes: usize,
    incomplete_line: Vec<u8>,
    output: Bytes,
}

impl HeadNormalizer {
    pub fn new(max_head_bytes: usize) -> Self {
        Self {
            position: Position::RequestLine,
            remaining_bytes: max_head_bytes,
            incomplete_line: Vec::new(),
            output: Bytes::new(),
        }
    }

    pub fn poll_read(
        &mut self,
        mut stream: Pin<&mut impl AsyncRead>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.output.is_empty() {
            let start = buffer.filled().len();
            ready!(stream.as_mut().poll_read(context, buffer))?;
            if self.position == Position::AfterHead || buffer.filled().len() == start {
                return Poll::Ready(Ok(()));
            }
            self.output = self.normalize_input(&buffer.filled()[start..]).into();
            buffer.set_filled(start);
        }
        buffer.put_slice(&self.output.split_to(self.output.len().min(buffer.remaining())));
        Poll::Ready(Ok(()))
    }

    /// Returns the lines that `input` completes, and any input after the head.
    fn normalize_input(&mut self, input: &[u8]) -> Vec<u8> {
        let mut output = Vec::with_capacity(input.len());
        let (mut line, mut consumed_length) = (std::mem::take(&mut self.incomplete_line), 0);
        for fragment in input.split_inclusive(|byte| *byte == b'\n') {
            // Another protocol, such as TLS, may never send a line break.
            let is_other_protocol = self.position == Position::RequestLine
                && !line.first().or(fragment.first()).is_some_and(can_start_request);
            if is_other_protocol || fragment.len() > self.remaining_bytes {
                self.position = Position::AfterHead;
            }
            if self.position == Position::AfterHead {
                break;
            }
            self.remaining_bytes -= fragment.len();
            consumed_length += fragment.len();
            line.extend_from_slice(fragment);
            if let Some(content) = line.strip_suffix(b"\n") {
                self.write_line(content.strip_suffix(b"\r").unwrap_or(content), &mut output);
                line.clear();
            }
        }
        match self.position {
            Position::AfterHead => {
                output.append(&mut line);
                output.extend_from_slice(&input[consumed_length..]);
            }
            _ => self.incomplete_line = line,
        }
        output
    }

    fn write_line(&mut self, line: &[u8], output: &mut Vec<u8>) {
        match self.position {
            Position::RequestLine if line.is_empty() => {}
            Position::RequestLine => {
                write_request_line(line, output);
                self.position = Position::Headers;
            }
            _ if line.is_empty() => self.position = Position::AfterHead,
            _ => {
                let mut parts = line.splitn(2, |byte| *byte == b':');
                let (name, value) = (parts.next().unwrap_or_default(), parts.next());
                // Like nginx, ignore a name such as `X-Unit(C)`, but reject one with white space:
                // a proxy may have read `Content-Length :` as the length.
                let is_printable = name.iter().all(|byte| *byte > b' ' && *byte != 0x7f);
                if !name.is_empty() && is_printable && HeaderName::from_bytes(name).is_err() {
                    return;
                }
                output.extend_from_slice(name);
                output.push(b':');
                let needs_encoding =
                    |byte: u8| byte.is_ascii_control() && !b"\0\t\r".contains(&byte);
                write_percent_encoded(value.unwrap_or_default(), needs_encoding, output);
            }
        }
        output.extend_from_slice(b"\r\n");
    }
}

fn can_start_request(byte: &u8) -> bool {
    byte.is_ascii_alphabetic() || b"\r\n".contains(byte)
}

fn write_request_line(line: &[u8], output: &mut Vec<u8>) {
    let words = line.split(|byte| *byte == b' ').filter(|word| !word.is_empty());
    let [method, target, version] = words.take(4).collect::<Vec<_>>()[..] else {
        return output.extend_from_slice(line);
    };
    // A target that hyper accepts stays unchanged, because a signature may cover it.
    let is_rejected = http::Uri::try_from(target).is_err();
    let needs_encoding = |byte: u8| is_rejected && (!byte.is_ascii() || b"\"<>`".contains(&byte));
    output.extend_from_slice(method);
    output.push(b' ');
    write_percent_encoded(target, needs_encoding, output);
    output.push(b' ');
    output.extend_from_slice(version);
}

fn write_percent_encoded(bytes: &[u8], needs_encoding: impl Fn(u8) -> bool, output: &mut Vec<u8>) {
    for &byte in bytes {
        match needs_encoding(byte) {
            true => output.extend(percent_encoding::percent_encode_byte(byte).bytes()),
            false => output.push(byte),
        }
    }
}
