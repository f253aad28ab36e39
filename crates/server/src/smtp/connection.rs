//! Runs a session over a socket, in bounded memory and time.

use std::{io, time::Duration};

use bytes::Bytes;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{
    intake::EmailHandler,
    replies::Reply,
    session::{Session, SessionAction},
    starttls::StartTlsAcceptor,
};
use crate::{
    body::{BodyBuffer, BodyReader, MIN_BYTES_PER_SECOND},
    listener::drain_input,
};

const READ_BUFFER_BYTES: usize = 32 << 10;
/// The deadline of a message is this many idle timeouts, plus one second per `MIN_BYTES_PER_SECOND`
/// bytes received. This stops a client from holding a connection by sending slowly.
const TIMEOUTS_PER_MESSAGE: u32 = 5;

pub struct Connection<'a> {
    pub email_handler: &'a EmailHandler,
    pub body_reader: &'a BodyReader,
    pub peer_ip: std::net::IpAddr,
    pub session: Session,
    pub idle_timeout: Duration,
    pub shutdown: &'a CancellationToken,
}

impl Connection<'_> {
    /// Runs the session, upgrading `stream` to TLS on STARTTLS. An error means that the client
    /// disconnected, and needs no handling.
    pub async fn run(
        mut self,
        mut stream: TcpStream,
        acceptor: &StartTlsAcceptor,
    ) -> io::Result<()> {
        if self.run_session(&mut stream).await? == SessionAction::StartTls {
            let mut stream =
                timeout(self.idle_timeout, acceptor.accept(stream, self.peer_ip)).await??;
            self.run_session(&mut stream).await?;
        }
        Ok(())
    }

    /// Runs until [`SessionAction::StartTls`] or [`SessionAction::Close`]. Unread input is
    /// discarded.
    async fn run_session(
        &mut self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> io::Result<SessionAction> {
        let (email_handler, body_reader) = (self.email_handler, self.body_reader);
        let (mut buffer, mut unread_length) = (Vec::with_capacity(READ_BUFFER_BYTES), 0);
        let (mut message_buffer, mut started_at, mut received_bytes) =
            (None::<BodyBuffer>, Instant::now(), 0);
        // The session enforces the size limit.
        let create_buffer = || body_reader.create_buffer(usize::MAX);
        let final_action = loop {
            let mut input = &buffer[buffer.len() - unread_length..];
            let action = self.session.advance(&mut input);
            unread_length = input.len();
            match action {
                SessionAction::ReadInput => {
                    if let Some((envelope, decoder)) = self.session.current_message() {
                        let (body_buffer, chunk) = (
                            message_buffer.get_or_insert_with(create_buffer),
                            decoder.take_decoded(),
                        );
                        received_bytes += chunk.as_ref().map_or(0, Vec::len);
                        match chunk
                            .map(|chunk| body_buffer.append_chunk(&chunk, envelope.declared_size))
                        {
                            Some(Ok(())) => {}
                            Some(Err(_)) => decoder.reject(Reply::OVERLOADED),
                            None => message_buffer = None,
                        }
                    }
                    self.flush_output(stream).await?;
                    let extra_time =
                        Duration::from_secs_f64(received_bytes as f64 / MIN_BYTES_PER_SECOND);
                    let deadline =
                        started_at + self.idle_timeout * TIMEOUTS_PER_MESSAGE + extra_time;
                    match self.read_input(stream, &mut buffer, deadline).await? {
                        Some(closing_reply) => break self.session.close(closing_reply),
                        None => unread_length = buffer.len(),
                    }
                }
                SessionAction::ResolveRecipient { address, sender, declared_size } => {
                    let result = email_handler
                        .resolve_recipient(self.peer_ip, &address, &sender, declared_size)
                        .await;
                    self.session.complete_recipient(result);
                }
                SessionAction::StoreMessage(envelope, last_chunk) => {
                    let message = finish_message(
                        message_buffer.get_or_insert_with(create_buffer),
                        last_chunk,
                    )
                    .await;
                    self.session
                        .complete_message(email_handler.store_message(envelope, message).await);
                    (message_buffer, started_at, received_bytes) = (None, Instant::now(), 0);
                }
                SessionAction::StartTls | SessionAction::Close => break action,
            }
        };
        drop(message_buffer);
        self.flush_output(stream).await?;
        if final_action == SessionAction::Close {
            timeout(self.idle_timeout, stream.shutdown()).await??;
            drain_input(stream, self.shutdown).await;
        }
        Ok(final_action)
    }

    /// Refills `buffer`. Returns the closing reply if the connection must be closed instead.
    async fn read_input(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        buffer: &mut Vec<u8>,
        deadline: Instant,
    ) -> io::Result<Option<Reply>> {
        buffer.clear();
        let now = Instant::now();
        if now > deadline {
            return Ok(Some(self.session.get_timeout_reply()));
        }
        tokio::select! {
            biased;
            // Shutdown waits for a message that is in progress.
            () = self.shutdown.cancelled(), if self.session.is_between_messages() => {
                Ok(Some(Reply::SHUTTING_DOWN))
            }
            read_result = timeout_at(deadline.min(now + self.idle_timeout), stream.read_buf(buffer)) => {
                match read_result {
                    Ok(Ok(0)) => Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok(read_result) => read_result.map(|_| None),
                    Err(_) => Ok(Some(self.session.get_timeout_reply())),
                }
            }
        }
    }

    async fn flush_output(&mut self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let output = self.session.take_output();
        let write_output = async {
            stream.write_all(&output).await?;
            stream.flush().await
        };
        timeout(self.idle_timeout, write_output).await?
    }
}

/// Appends `last_chunk` and returns the complete message.
async fn finish_message(
    message_buffer: &mut BodyBuffer<'_>,
    last_chunk: Result<Bytes, Reply>,
) -> Result<Bytes, Reply> {
    message_buffer.append_chunk(&last_chunk?, 0).map_err(|_| Reply::OVERLOADED)?;
    message_buffer.finish().await.map_err(|_| Reply::OVERLOADED)
}
