//! The TLS handshake of an HTTPS connection.

use std::io;

use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{Instant, sleep},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::sync::CancellationToken;

use super::{FIRST_REQUEST_TIMEOUT, IDLE_CHECK_INTERVAL, IDLE_TIMEOUT_AT_CAPACITY, drain_input};

const HTTPS_REQUIRED_BODY: &str = r#"{"ok":false,"error":{"code":"https_required","message":"this port speaks HTTPS; use https://"}}"#;

/// Runs the TLS handshake. Times out after `FIRST_REQUEST_TIMEOUT`. At capacity or during shutdown
/// it uses `IDLE_TIMEOUT_AT_CAPACITY`, which still allows for the handshake's round trips.
pub async fn accept_tls(
    acceptor: &TlsAcceptor,
    stream: TcpStream,
    shutdown: &CancellationToken,
    is_at_capacity: impl Fn() -> bool,
) -> io::Result<TlsStream<TcpStream>> {
    let handshake = async {
        let mut first_byte = [0];
        stream.peek(&mut first_byte).await?;
        // An HTTP method starts with a letter; a TLS record never does.
        if first_byte[0].is_ascii_alphabetic() {
            reject_plain_http(stream, shutdown).await?;
            return Err(io::Error::other("the client sent plain HTTP to an HTTPS port"));
        }
        acceptor.accept(stream).await
    };
    let deadline = async {
        let get_current_timeout = || {
            if shutdown.is_cancelled() || is_at_capacity() {
                IDLE_TIMEOUT_AT_CAPACITY
            } else {
                FIRST_REQUEST_TIMEOUT
            }
        };
        let started_at = Instant::now();
        while started_at.elapsed() < get_current_timeout() {
            sleep(IDLE_CHECK_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        stream = handshake => stream,
        () = deadline => Err(io::ErrorKind::TimedOut.into()),
    }
}

/// Responds with 400, not a redirect: providers do not follow redirects, and the request was
/// already sent unencrypted.
async fn reject_plain_http(mut stream: TcpStream, shutdown: &CancellationToken) -> io::Result<()> {
    let response = format!(
        "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\
         connection: close\r\n\r\n{HTTPS_REQUIRED_BODY}",
        HTTPS_REQUIRED_BODY.len()
    );
    stream.write_all(response.as_bytes()).await?;
    stream.shutdown().await?;
    drain_input(&mut stream, shutdown).await;
    Ok(())
}
