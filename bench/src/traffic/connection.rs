//! A minimal parser for HTTP/1.1 messages with a `Content-Length` and for SMTP responses, on a
//! persistent connection.

use std::{net::SocketAddr, ops::Range};

use anyhow::{Context, Result, ensure};
use httparse::{EMPTY_HEADER, Header, Status};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
};

const MAX_MESSAGE_BYTES: usize = 64 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

pub struct Connection {
    stream: Box<dyn Stream>,
    buffer: Vec<u8>,
    /// The length of the last returned message, which is still at the start of `buffer`.
    consumed_length: usize,
}

pub struct Request<'a> {
    pub path: &'a [u8],
    pub event_id: &'a [u8],
    pub body: &'a [u8],
}

impl Connection {
    pub fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self::from_stream(stream))
    }

    pub fn from_stream(stream: impl Stream + 'static) -> Self {
        Self { stream: Box::new(stream), buffer: Vec::with_capacity(4096), consumed_length: 0 }
    }

    pub async fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).await;
        Self::new(stream.with_context(|| format!("cannot connect to {address}"))?)
    }

    pub async fn write_message(&mut self, message: &[u8]) -> Result<()> {
        self.stream.write_all(message).await?;
        Ok(self.stream.flush().await?)
    }

    pub async fn read_request(&mut self) -> Result<Request<'_>> {
        let ((path, event_id), body) = self
            .read_message(|bytes| {
                let mut headers = [EMPTY_HEADER; 40];
                let mut request = httparse::Request::new(&mut headers);
                let Status::Complete(head_length) = request.parse(bytes)? else { return Ok(None) };
                let get_range = |part: Option<&[u8]>| {
                    part.map_or(0..0, |part| {
                        let start = part.as_ptr().addr() - bytes.as_ptr().addr();
                        start..start + part.len()
                    })
                };
                let event_id = find_header(request.headers, "x-event-id")
                    .or_else(|| find_header(request.headers, "x-github-delivery"));
                let parts = (get_range(request.path.map(str::as_bytes)), get_range(event_id));
                Ok(Some((parts, get_body_range(head_length, request.headers)?)))
            })
            .await?;
        let bytes = &self.buffer;
        Ok(Request { path: &bytes[path], event_id: &bytes[event_id], body: &bytes[body] })
    }

    /// Reads a complete HTTP response and returns its status code.
    pub async fn read_response_status(&mut self) -> Result<u16> {
        let response = self.read_message(|bytes| {
            let mut headers = [EMPTY_HEADER; 20];
            let mut response = httparse::Response::new(&mut headers);
            let Status::Complete(head_length) = response.parse(bytes)? else { return Ok(None) };
            let status = response.code.unwrap_or(0);
            let body = if status == 204 {
                head_length..head_length
            } else {
                get_body_range(head_length, response.headers)?
            };
            Ok(Some((status, body)))
        });
        Ok(response.await?.0)
    }

    /// Returns whether the last response had `connection: close`.
    pub fn is_closing(&self) -> bool {
        self.buffer[..self.consumed_length]
            .split(|byte| *byte == b'\n')
            .any(|line| line == b"connection: close\r")
    }

    /// Reads a complete SMTP response and returns its code.
    pub async fn read_smtp_code(&mut self) -> Result<u16> {
        let response = self.read_message(|bytes| {
            let mut end = 0;
            for line in bytes.split_inclusive(|byte| *byte == b'\n') {
                end += line.len();
                if let [code @ .., b' '] = &line[..line.len().min(4)]
                    && line.ends_with(b"\n")
                {
                    return Ok(Some((str::from_utf8(code)?.parse()?, end..end)));
                }
            }
            Ok(None)
        });
        Ok(response.await?.0)
    }

    /// Reads until `parse` returns a head and the body range that it returns is fully buffered.
    async fn read_message<T>(
        &mut self,
        parse: impl Fn(&[u8]) -> Result<Option<(T, Range<usize>)>>,
    ) -> Result<(T, Range<usize>)> {
        self.buffer.drain(..std::mem::take(&mut self.consumed_length));
        let (head, body) = loop {
            if !self.buffer.is_empty()
                && let Some(parsed) = parse(&self.buffer)?
            {
                break parsed;
            }
            self.fill_buffer().await?;
        };
        while self.buffer.len() < body.end {
            self.fill_buffer().await?;
        }
        self.consumed_length = body.end;
        Ok((head, body))
    }

    async fn fill_buffer(&mut self) -> Result<()> {
        ensure!(self.buffer.len() < MAX_MESSAGE_BYTES, "the message exceeds 64 MiB");
        ensure!(self.stream.read_buf(&mut self.buffer).await? > 0, "the connection was closed");
        Ok(())
    }
}

fn find_header<'a>(headers: &[Header<'a>], name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
}

fn get_body_range(head_length: usize, headers: &[Header]) -> Result<Range<usize>> {
    let length =
        find_header(headers, "content-length").context("a message has no Content-Length")?;
    Ok(head_length..head_length.saturating_add(str::from_utf8(length)?.parse()?))
}
