//! Decodes the message after DATA. Only CRLF.CRLF terminates it: accepting a bare LF or CR would
//! allow SMTP smuggling.

use bytes::Bytes;

use super::replies::Reply;

pub struct DataDecoder {
    /// Decoded bytes that have not been taken yet. After a rejection, further input is discarded.
    message: Result<Vec<u8>, Reply>,
    remaining_bytes: usize,
    state: DecoderState,
}

#[derive(Clone, Copy)]
enum DecoderState {
    LineStart,
    AfterDot,
    AfterDotCr,
    InLine,
    AfterCr,
}

impl DataDecoder {
    pub fn new(max_bytes: usize) -> Self {
        Self { message: Ok(Vec::new()), remaining_bytes: max_bytes, state: DecoderState::LineStart }
    }

    /// Consumes `input` and removes dot-stuffing. Returns true at the end of the message.
    pub fn decode(&mut self, input: &mut &[u8]) -> bool {
        while let Some(next_byte) = input.first() {
            let (consumed_length, decoded, next_state): (_, &[u8], _) =
                match (self.state, next_byte) {
                    (DecoderState::LineStart, b'.') => (1, b"", DecoderState::AfterDot),
                    (DecoderState::AfterDot, b'\r') => (1, b"", DecoderState::AfterDotCr),
                    (DecoderState::AfterDotCr, b'\n') => {
                        *input = &input[1..];
                        return true;
                    }
                    (DecoderState::AfterDotCr, _) => (0, b"\r", DecoderState::InLine),
                    (DecoderState::AfterCr, b'\n') => (1, b"\n", DecoderState::LineStart),
                    _ => match memchr::memchr(b'\r', input) {
                        Some(index) => (index + 1, &input[..=index], DecoderState::AfterCr),
                        None => (input.len(), input, DecoderState::InLine),
                    },
                };
            match &mut self.message {
                Ok(_) if decoded.len() > self.remaining_bytes => self.reject(Reply::TOO_LARGE),
                Ok(bytes) => {
                    bytes.extend_from_slice(decoded);
                    self.remaining_bytes -= decoded.len();
                }
                Err(_) => {}
            }
            (*input, self.state) = (&input[consumed_length..], next_state);
        }
        false
    }

    pub fn reject(&mut self, reply: Reply) {
        self.message = Err(reply);
    }

    /// Returns the bytes decoded since the last call, or `None` if the message was rejected.
    pub fn take_decoded(&mut self) -> Option<Vec<u8>> {
        self.message.as_mut().ok().map(std::mem::take)
    }

    /// Returns the remaining decoded bytes.
    pub fn finish(self) -> Result<Bytes, Reply> {
        self.message.map(|bytes| bytes.into_boxed_slice().into())
    }
}
