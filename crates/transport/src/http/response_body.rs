//! Decodes a response body, and keeps a prefix of it.

use std::io;

use bytes::{Bytes, BytesMut};

use super::connection::Exchange;

/// Limits the framing of each chunk, and the last chunk together with the trailers.
const MAX_CHUNK_FRAMING_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BodyFraming {
    Length(u64),
    Chunked,
    UntilClose,
    /// The headers did not end, so the body cannot be read.
    Unknown,
}

pub struct BodyReader {
    prefix: BytesMut,
    max_bytes: usize,
    /// Whether to discard the bytes after `max_bytes`, instead of failing at the first of them.
    should_read_to_end: bool,
    is_truncated: bool,
}

impl BodyReader {
    pub fn new(max_bytes: usize, should_read_to_end: bool) -> Self {
        Self { prefix: BytesMut::new(), max_bytes, should_read_to_end, is_truncated: false }
    }

    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    pub fn into_prefix(self) -> Bytes {
        self.prefix.freeze()
    }

    /// Reads the body to its end. The prefix is kept if this fails or is cancelled.
    pub async fn read_body(
        &mut self,
        exchange: &mut Exchange<'_>,
        framing: BodyFraming,
    ) -> io::Result<()> {
        match framing {
            BodyFraming::Length(length) => self.read_data(exchange, length).await,
            BodyFraming::Chunked => self.read_chunks(exchange).await,
            BodyFraming::UntilClose => match self.read_data(exchange, u64::MAX).await {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
                result => result,
            },
            BodyFraming::Unknown => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    async fn read_chunks(&mut self, exchange: &mut Exchange<'_>) -> io::Result<()> {
        loop {
            let mut remaining_bytes = MAX_CHUNK_FRAMING_BYTES;
            let size = parse_chunk_size(&exchange.read_line(&mut remaining_bytes).await?);
            let size = size.ok_or(io::ErrorKind::InvalidData)?;
            if size == 0 {
                while !exchange.read_line(&mut remaining_bytes).await?.is_empty() {}
                return Ok(());
            }
            self.read_data(exchange, size).await?;
            if !exchange.read_line(&mut remaining_bytes).await?.is_empty() {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
    }

    async fn read_data(&mut self, exchange: &mut Exchange<'_>, mut length: u64) -> io::Result<()> {
        while length > 0 {
            let data = exchange.read_bytes(length.try_into().unwrap_or(usize::MAX)).await?;
            length -= data.len() as u64;
            let kept_bytes = data.len().min(self.max_bytes - self.prefix.len());
            self.prefix.extend_from_slice(&data[..kept_bytes]);
            self.is_truncated |= kept_bytes < data.len();
            if self.is_truncated && !self.should_read_to_end {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
        }
        Ok(())
    }
}

/// Parses the hexadecimal size at the start of `line`, and ignores chunk extensions.
fn parse_chunk_size(line: &[u8]) -> Option<u64> {
    let digits = line.split(|byte| *byte == b';').next()?.trim_ascii();
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
