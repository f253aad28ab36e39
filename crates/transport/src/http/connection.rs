//! The I/O of an HTTP/1.1 client connection. The attempt performs it directly, which saves a task
//! and a context switch.

use std::{
    future::poll_fn,
    io,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
};

use bytes::{Buf, BytesMut, buf::Chain};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::connect::Stream;

const READ_BUFFER_BYTES: usize = 8 << 10;
/// The read buffer is reclaimed or grown when it has less spare capacity than this.
const MIN_READ_BYTES: usize = 2 << 10;
/// A longer line grows the read buffer too much to keep the connection in the pool.
const MAX_POOLED_LINE_BYTES: usize = 2 * READ_BUFFER_BYTES;

pub struct HttpConnection {
    stream: Box<dyn Stream>,
    read_buffer: BytesMut,
    request_head: Vec<u8>,
}

/// One request and its response. Each read also writes as much of the request as possible, because
/// a server may respond before it has read the request.
pub struct Exchange<'a> {
    stream: &'a mut Box<dyn Stream>,
    read_buffer: &'a mut BytesMut,
    unwritten_request: Chain<&'a [u8], &'a [u8]>,
    /// `None` while the request is being written. An error does not end the exchange: a server that
    /// rejects a request may close the connection, and its response is still readable.
    write_result: Option<io::Result<()>>,
    has_received_bytes: bool,
    /// Whether anything was read that rules out another request on this connection.
    must_close: bool,
}

impl HttpConnection {
    pub fn new(stream: Box<dyn Stream>) -> Self {
        Self { stream, read_buffer: BytesMut::new(), request_head: Vec::new() }
    }

    /// Whether the server has neither closed the connection nor sent anything since its last
    /// response. Makes no system call unless the runtime has seen the socket become readable.
    pub fn is_idle(&mut self) -> bool {
        self.stream.read(&mut [0]).now_or_never().is_none()
    }

    pub fn start_exchange<'a>(
        &'a mut self,
        request_body: &'a [u8],
        encode_head: impl FnOnce(&mut Vec<u8>),
    ) -> Exchange<'a> {
        self.request_head.clear();
        encode_head(&mut self.request_head);
        Exchange {
            stream: &mut self.stream,
            read_buffer: &mut self.read_buffer,
            unwritten_request: Buf::chain(self.request_head.as_slice(), request_body),
            write_result: None,
            has_received_bytes: false,
            must_close: false,
        }
    }
}

impl Exchange<'_> {
    pub fn has_received_bytes(&self) -> bool {
        self.has_received_bytes
    }

    pub fn is_request_written(&self) -> bool {
        matches!(self.write_result, Some(Ok(())))
    }

    /// Whether the connection can carry another request, given that the response has ended.
    pub fn is_connection_reusable(&self) -> bool {
        self.is_request_written() && self.read_buffer.is_empty() && !self.must_close
    }

    /// Reads a line that ends in LF or CRLF, and returns it without the line ending. Subtracts its
    /// length from `remaining_bytes`, and fails if it is longer than that.
    pub async fn read_line(&mut self, remaining_bytes: &mut usize) -> io::Result<BytesMut> {
        let mut scanned_bytes = 0;
        loop {
            let scan_end = self.read_buffer.len().min(*remaining_bytes);
            let unscanned = &self.read_buffer[scanned_bytes..scan_end];
            if let Some(offset) = memchr::memchr(b'\n', unscanned) {
                let mut line = self.read_buffer.split_to(scanned_bytes + offset + 1);
                *remaining_bytes -= line.len();
                self.must_close |= line.len() > MAX_POOLED_LINE_BYTES;
                let last_index = line.iter().rposition(|byte| !matches!(byte, b'\r' | b'\n'));
                line.truncate(last_index.map_or(0, |index| index + 1));
                return Ok(line);
            }
            if scan_end == *remaining_bytes {
                let message = "the response headers are too large";
                return Err(io::Error::new(io::ErrorKind::InvalidData, message));
            }
            scanned_bytes = scan_end;
            self.fill_read_buffer().await?;
        }
    }

    /// Reads between 1 and `max_bytes` bytes.
    pub async fn read_bytes(&mut self, max_bytes: usize) -> io::Result<BytesMut> {
        if self.read_buffer.is_empty() {
            self.fill_read_buffer().await?;
        }
        Ok(self.read_buffer.split_to(max_bytes.min(self.read_buffer.len())))
    }

    /// Writes the rest of the request. Discards any input, so that a server that is blocked on
    /// writing resumes reading.
    pub async fn finish_request(&mut self) -> io::Result<()> {
        let mut is_readable = true;
        poll_fn(|cx| {
            self.advance_request(cx);
            while self.write_result.is_none() && is_readable {
                self.read_buffer.clear();
                is_readable = ready!(self.poll_read(cx)).is_ok();
                self.must_close = true;
            }
            match &mut self.write_result {
                Some(result) => Poll::Ready(std::mem::replace(result, Ok(()))),
                None => Poll::Pending,
            }
        })
        .await
    }

    async fn fill_read_buffer(&mut self) -> io::Result<()> {
        poll_fn(|cx| {
            self.advance_request(cx);
            self.poll_read(cx)
        })
        .await
    }

    /// Appends at least one byte to the read buffer. Fails with `UnexpectedEof` if the server has
    /// closed the connection, with or without a TLS `close_notify`.
    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.read_buffer.capacity() - self.read_buffer.len() < MIN_READ_BYTES {
            self.read_buffer.reserve(READ_BUFFER_BYTES);
        }
        Poll::Ready(match ready!(pin!(self.stream.read_buf(self.read_buffer)).poll(cx)) {
            Ok(1..) => {
                self.has_received_bytes = true;
                Ok(())
            }
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the receiver closed the connection",
            )),
        })
    }

    fn advance_request(&mut self, cx: &mut Context<'_>) {
        if self.write_result.is_none()
            && let Poll::Ready(result) = self.poll_write(cx)
        {
            self.write_result = Some(result);
        }
    }

    /// Writes the head and the body with one vectored write, if the socket has room for them.
    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(pin!(self.stream.write_all_buf(&mut self.unwritten_request)).poll(cx))?;
        Pin::new(&mut *self.stream).poll_flush(cx)
    }
}
