//! Sends one HTTP/1.1 request, on a pooled connection if available. Redirects are not followed.

mod connection;
mod request;
mod response_body;
mod response_head;

use std::{io, time::Duration};

use bytes::Bytes;
use hookrelay_model::ErrorKind;
use hookrelay_sinks::SinkResponse;
use http::{
    Method, Request, StatusCode, Uri,
    uri::{Authority, Scheme},
};
use tokio::time::{Instant, timeout_at};

use self::{
    connection::{Exchange, HttpConnection},
    response_body::{BodyFraming, BodyReader},
};
use crate::{
    ConnectionPolicy, NetworkTransport, TransportError,
    pool::{Pool, PoolKey, PooledConnection},
    with_deadline,
};

type Origin = (Option<Scheme>, Option<Authority>);
pub(crate) type HttpPool = Pool<Origin, HttpConnection>;

const MAX_RESPONSE_BODY_BYTES: usize = 64 << 10;
/// The status code decides an attempt's result, so a slow or endless body is abandoned after this
/// timeout.
const RESPONSE_BODY_TIMEOUT: Duration = Duration::from_millis(500);
/// The end of a larger request body may still be in the socket's send buffer when a 2xx arrives.
/// Closing the connection before the response ends can discard it.
const MAX_SMALL_REQUEST_BYTES: usize = 64 << 10;

/// Request extension for API calls: the response body must be complete, and at most this many
/// bytes.
#[derive(Clone, Copy)]
pub struct ResponseSizeLimit(pub usize);

impl NetworkTransport {
    pub(crate) async fn send_http(
        &self,
        request: Request<Bytes>,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<SinkResponse, TransportError> {
        let (mut parts, request_body) = request.into_parts();
        let origin = (parts.uri.scheme().cloned(), parts.uri.authority().cloned());
        let pool_key = PoolKey::new(origin, policy);
        let size_limit = parts.extensions.get::<ResponseSizeLimit>().copied();
        // A non-idempotent API request must not be resent transparently.
        let can_resend = size_limit.is_none() || parts.method == Method::GET;
        let mut idle_connection =
            can_resend.then(|| self.take_idle_connection(&pool_key, policy)).flatten();
        loop {
            let is_reused = idle_connection.is_some();
            let mut connection = match idle_connection.take() {
                Some(connection) => connection,
                None => Box::pin(self.open_connection(&parts.uri, policy, deadline)).await?,
            };
            let mut exchange = connection.inner.start_exchange(&request_body, |buffer| {
                request::encode_head(&parts, request_body.len(), &policy.header_names, buffer)
            });
            // The response reuses the allocation of the request's header map.
            let head_future = async {
                let head = response_head::read_head(&mut exchange, &mut parts.headers).await;
                head.map_err(|error| to_transport_error("no valid response", &error))
            };
            let head = match with_deadline(deadline, "the response", head_future).await {
                // The server closed the idle connection. Resend on a new one without counting an
                // attempt.
                Err(TransportError { kind: ErrorKind::Network | ErrorKind::Tls, .. })
                    if is_reused && !exchange.has_received_bytes() =>
                {
                    continue;
                }
                head => head?,
            };

            let should_await_end = head.status.is_success()
                && (request_body.len() > MAX_SMALL_REQUEST_BYTES || !exchange.is_request_written());
            let max_bytes = size_limit.map_or(MAX_RESPONSE_BODY_BYTES, |limit| limit.0);
            let body_deadline = match size_limit.is_some() || should_await_end {
                true => deadline,
                false => Instant::now() + RESPONSE_BODY_TIMEOUT,
            };
            let mut body_reader = BodyReader::new(max_bytes, should_await_end);
            let has_ended = head.framing == BodyFraming::Length(0) || {
                let body_future = body_reader.read_body(&mut exchange, head.framing);
                matches!(timeout_at(body_deadline, body_future).await, Ok(Ok(())))
            };
            if head.status.is_success() && !exchange.is_request_written() {
                Box::pin(finish_request(&mut exchange, head.status, deadline)).await?;
            }
            if size_limit.is_some() && (!has_ended || body_reader.is_truncated()) {
                return Err(TransportError::new(
                    ErrorKind::Network,
                    format_args!("the response body is incomplete or exceeds {max_bytes} bytes"),
                ));
            }
            if has_ended && can_resend && head.is_keep_alive && exchange.is_connection_reusable() {
                self.http_pool.put_connection(pool_key, connection);
            }
            return Ok(SinkResponse {
                status: head.status.as_u16(),
                headers: parts.headers,
                body: body_reader.into_prefix(),
                ..SinkResponse::default()
            });
        }
    }

    fn take_idle_connection(
        &self,
        pool_key: &PoolKey<Origin>,
        policy: &ConnectionPolicy,
    ) -> Option<Box<PooledConnection<HttpConnection>>> {
        loop {
            let mut connection = self.http_pool.take_connection(pool_key, policy)?;
            if connection.inner.is_idle() {
                return Some(connection);
            }
        }
    }

    async fn open_connection(
        &self,
        uri: &Uri,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<Box<PooledConnection<HttpConnection>>, TransportError> {
        let (stream, peer_ip) = self.connector.connect(uri, policy, deadline).await?;
        Ok(PooledConnection::new(HttpConnection::new(stream), peer_ip, policy))
    }
}

/// Writes the rest of the request after an early 2xx `status`, which counts only if this succeeds.
async fn finish_request(
    exchange: &mut Exchange<'_>,
    status: StatusCode,
    deadline: Instant,
) -> Result<(), TransportError> {
    let status = status.as_u16();
    let write_future = async {
        exchange.finish_request().await.map_err(|error| {
            let context = format!(
                "the receiver returned {status}, but closed the connection before it had read the \
                 request body"
            );
            to_transport_error(&context, &error)
        })
    };
    let awaited_label = format!("the receiver to read the request body after it returned {status}");
    with_deadline(deadline, &awaited_label, write_future).await
}

fn to_transport_error(context: &str, error: &io::Error) -> TransportError {
    // With TLS 1.3, a server rejects a client certificate only after the handshake.
    match error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>()) {
        true => TransportError::from_root_cause(ErrorKind::Tls, "TLS failed", error),
        false => TransportError::from_root_cause(ErrorKind::Network, context, error),
    }
}
