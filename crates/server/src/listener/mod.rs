//! Accepts HTTP connections, and enforces their timeouts and the connection limit.

mod connection_stream;
mod handshake;
mod head_normalizer;
#[cfg(test)]
mod tests;

use std::{
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderValue, Request, header::CONNECTION};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{MissedTickBehavior, interval, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{connection_stream::ConnectionStream, head_normalizer::HeadNormalizer};
use crate::{HttpsAcceptor, ListenerScope, Server, response::Response};

/// Also limits the size of a request's headers. nginx's default buffers hold as much.
const READ_BUFFER_BYTES: usize = 33 << 10;
/// hyper reserves 64 bytes for each while it parses a request.
const MAX_HEADER_COUNT: usize = 1024;
const IDLE_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a new connection may be idle before its first request.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the keep-alive timeouts of proxies, so that none sends a webhook on a closing
/// connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// Shorter timeouts for when the listener is at its connection limit.
const FIRST_REQUEST_TIMEOUT_AT_CAPACITY: Duration = Duration::from_millis(500);
const IDLE_TIMEOUT_AT_CAPACITY: Duration = Duration::from_secs(2);
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);
pub(crate) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves until `shutdown` is cancelled, then waits for in-flight requests.
pub async fn serve_http(
    server: Arc<Server>,
    listener: TcpListener,
    scope: ListenerScope,
    https_acceptor: Option<HttpsAcceptor>,
    max_connections: usize,
    shutdown: CancellationToken,
) {
    let (permits, connection_tasks) =
        (Arc::new(Semaphore::new(max_connections)), TaskTracker::new());
    let accept_loop = async {
        let pressure = &server.state.body_reader.connection_pressure;
        while let Some(permit) = pressure.acquire_connection_permit(&permits).await {
            let (stream, peer_address) = accept_connection(&listener).await;
            let (server, shutdown) = (server.clone(), shutdown.child_token());
            let acceptor =
                https_acceptor.as_ref().map(|https_acceptor| https_acceptor.acceptor.clone());
            connection_tasks.spawn(async move {
                let is_at_capacity = || permit.semaphore().available_permits() <= 1;
                let (peer, is_https) = (peer_address.ip().to_canonical(), acceptor.is_some());
                let handler = |request| server.handle_request(request, peer, scope, is_https);
                let Some(acceptor) = acceptor else {
                    return serve_connection(stream, handler, &shutdown, is_at_capacity).await;
                };
                // Boxed, so that the future of a plain connection does not include the TLS state.
                Box::pin(async {
                    match handshake::accept_tls(&acceptor, stream, &shutdown, is_at_capacity).await
                    {
                        Ok(stream) => {
                            serve_connection(stream, handler, &shutdown, is_at_capacity).await
                        }
                        Err(error) => tracing::debug!(%peer, %error, "a TLS handshake failed"),
                    }
                })
                .await;
            });
        }
    };
    shutdown.run_until_cancelled(accept_loop).await;
    drop(listener);
    connection_tasks.close();
    timeout(SHUTDOWN_TIMEOUT, connection_tasks.wait()).await.ok();
}

pub(crate) async fn accept_connection(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        if let Ok((stream, peer_address)) = listener.accept().await {
            stream.set_nodelay(true).ok();
            return (stream, peer_address);
        }
        // Most likely out of file descriptors, so an immediate retry would fail too.
        sleep(ACCEPT_RETRY_DELAY).await;
    }
}

async fn serve_connection<ResponseFuture: Future<Output = Response>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    handler: impl Fn(Request<Incoming>) -> ResponseFuture,
    shutdown: &CancellationToken,
    is_at_capacity: impl Fn() -> bool,
) {
    // Odd while a request is in flight. It is polled on each tick, so requests need no timers.
    let activity_counter = AtomicU64::new(0);
    let service = service_fn(|request: Request<Incoming>| async {
        activity_counter.fetch_add(1, Relaxed);
        let has_body = !request.body().is_end_stream();
        let mut response = handler(request).await;
        // An unread body closes the connection. Without this header the client's next request is
        // lost, and behind a proxy that may be another provider's webhook.
        let may_have_unread_body = has_body && !response.status().is_success();
        // A busy keep-alive connection never times out, so it would keep its permit forever.
        if may_have_unread_body || is_at_capacity() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        activity_counter.fetch_add(1, Relaxed);
        Ok::<_, !>(response)
    });
    {
        let mut builder = http1::Builder::new();
        builder.max_buf_size(READ_BUFFER_BYTES).header_read_timeout(None).half_close(true);
        builder
            .max_headers(MAX_HEADER_COUNT)
            .allow_multiple_spaces_in_request_line_delimiters(true);
        // Count writes as activity: a slow client may need longer than the idle timeout for a large
        // response.
        let observed_stream = ConnectionStream {
            stream: &mut stream,
            head_normalizer: HeadNormalizer::new(READ_BUFFER_BYTES),
            on_write: || _ = activity_counter.fetch_add(2, Relaxed),
        };
        let mut connection = pin!(builder.serve_connection(TokioIo::new(observed_stream), service));
        let (mut shutdown_signal, mut is_shutting_down) = (pin!(shutdown.cancelled()), false);
        let mut ticks = interval(IDLE_CHECK_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut previous_activity, mut idle_time) = (0, Duration::ZERO);
        loop {
            tokio::select! {
                biased;
                _ = &mut connection => break,
                () = &mut shutdown_signal, if !is_shutting_down => {
                    is_shutting_down = true;
                    connection.as_mut().graceful_shutdown();
                }
                _ = ticks.tick() => {
                    let activity = activity_counter.load(Relaxed);
                    idle_time = if activity == previous_activity && activity.is_multiple_of(2) { idle_time + IDLE_CHECK_INTERVAL } else { Duration::ZERO };
                    previous_activity = activity;
                    let idle_timeout = match (activity, is_at_capacity()) {
                        (0, true) => FIRST_REQUEST_TIMEOUT_AT_CAPACITY,
                        (_, at_capacity) if at_capacity || is_shutting_down => IDLE_TIMEOUT_AT_CAPACITY,
                        (0, _) => FIRST_REQUEST_TIMEOUT,
                        _ => IDLE_TIMEOUT,
                    };
                    if idle_time > idle_timeout {
                        return;
                    }
                }
            }
        }
    }
    if !is_at_capacity() {
        drain_input(&mut stream, shutdown).await;
    }
}

/// Discards input for up to `LINGER_TIMEOUT`. Closing while the client is still sending would reset
/// the connection before it reads the error response.
pub(crate) async fn drain_input(
    stream: &mut (impl AsyncRead + Unpin),
    shutdown: &CancellationToken,
) {
    let mut discard = tokio::io::sink();
    shutdown
        .run_until_cancelled(timeout(LINGER_TIMEOUT, tokio::io::copy(stream, &mut discard)))
        .await;
}
