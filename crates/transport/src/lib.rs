//! All outbound connections: HTTP, SMTP, DNS, TLS, OAuth2 and connection pools. Each connection
//! passes the address filter.

mod certificate_verifier;
mod connect;
mod http;
mod oauth;
mod pool;
mod redaction;
mod resolve;
mod smtp;
mod tls;

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use hookrelay_model::{ErrorKind, policy::AddressFilter};
use hookrelay_sinks::{ConnectionSettings, Outbound, SinkResponse};
use rustls::ClientConfig;
use tokio::time::Instant;

use self::{connect::Connector, oauth::TokenCache, pool::Pool, tls::SystemRoots};
pub use self::{connect::Proxy, http::ResponseSizeLimit, redaction::redact_and_truncate};

/// Each idle connection holds about 25 KB of buffers.
const MAX_IDLE_HTTP_CONNECTIONS: usize = 1024;
const MAX_IDLE_SMTP_CONNECTIONS: usize = 64;
const HTTP_IDLE_TIMEOUT: Duration = Duration::from_secs(30);

pub trait Transport: Send + Sync {
    fn send<'a>(
        &'a self,
        outbound: Outbound,
        policy: &'a ConnectionPolicy,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<SinkResponse, TransportError>>;

    /// Connects to the destination of `outbound` without sending it.
    fn test_connection<'a>(
        &'a self,
        _outbound: Outbound,
        _policy: &'a ConnectionPolicy,
        _deadline: Instant,
    ) -> BoxFuture<'a, Result<(), TransportError>> {
        Box::pin(async {
            Err(TransportError::new(ErrorKind::Connect, "this transport has no network access"))
        })
    }

    /// Closes connections that have exceeded their idle timeout. Called every few seconds.
    fn close_idle_connections(&self) {}
}

/// The error of a request that received no response.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TransportError {
    pub kind: ErrorKind,
    pub message: String,
}

impl TransportError {
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Builds the message from `context` and the innermost source of `error`, which is the most
    /// specific.
    fn from_root_cause(
        kind: ErrorKind,
        context: &str,
        error: &(dyn std::error::Error + 'static),
    ) -> Self {
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        let cause = cause.unwrap_or(error);
        let io_cause = cause.downcast_ref().and_then(std::io::Error::get_ref);
        let hint = match io_cause.and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer)) => {
                "; for a private or self-signed certificate, set `tls.ca`"
            }
            _ => "",
        };
        Self::new(kind, format_args!("{context}: {cause}{hint}"))
    }
}

/// The addresses that a sink may connect to, and its TLS and OAuth2 credentials.
pub struct ConnectionPolicy {
    pub address_filter: AddressFilter,
    /// `None` means the system's root certificates and no client certificate.
    tls_config: Option<Arc<ClientConfig>>,
    token_cache: Option<TokenCache>,
    /// The header names that the sink's settings contain, in their original case.
    header_names: Vec<String>,
}

impl ConnectionPolicy {
    pub fn new(
        address_filter: AddressFilter,
        connection_settings: &ConnectionSettings,
    ) -> Result<Self, String> {
        let ConnectionSettings { tls, oauth2, header_names } = connection_settings;
        let build_tls_config = |system_roots| {
            tls.as_ref().map(|tls| tls::build_client_config(tls, system_roots)).transpose()
        };
        let token_cache = match oauth2 {
            Some(oauth2) => {
                Some(TokenCache::new(oauth2.clone(), build_tls_config(SystemRoots::AlsoTrusted)?))
            }
            None => None,
        };
        Ok(Self {
            address_filter,
            tls_config: build_tls_config(SystemRoots::ReplacedByCa)?,
            token_cache,
            header_names: header_names.clone(),
        })
    }

    /// Returns a policy for a sink that is only rendered, and never connected to.
    pub fn for_dry_run() -> Self {
        Self::with_tls_config(AddressFilter::PublicOrAllowlisted([].into()), None)
    }

    fn with_tls_config(
        address_filter: AddressFilter,
        tls_config: Option<Arc<ClientConfig>>,
    ) -> Self {
        Self { address_filter, tls_config, token_cache: None, header_names: Vec::new() }
    }

    fn get_tls_config(&self) -> Result<Arc<ClientConfig>, TransportError> {
        let config = self.tls_config.clone().map_or_else(|| tls::DEFAULT_CONFIG.clone(), Ok);
        config.map_err(|cause| TransportError::new(ErrorKind::Tls, cause))
    }
}

pub struct NetworkTransport {
    connector: Connector,
    http_pool: http::HttpPool,
    smtp_pool: smtp::SmtpPool,
}

impl NetworkTransport {
    pub fn new(proxy: Proxy, max_idle_connections: usize) -> Self {
        Self {
            connector: Connector::new(proxy),
            http_pool: Pool::new(max_idle_connections.min(MAX_IDLE_HTTP_CONNECTIONS)),
            smtp_pool: Pool::new((max_idle_connections / 4).min(MAX_IDLE_SMTP_CONNECTIONS)),
        }
    }
}

impl Transport for NetworkTransport {
    fn send<'a>(
        &'a self,
        outbound: Outbound,
        policy: &'a ConnectionPolicy,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<SinkResponse, TransportError>> {
        match (outbound, &policy.token_cache) {
            (Outbound::Http(request), None) => Box::pin(self.send_http(request, policy, deadline)),
            (Outbound::Http(request), Some(token_cache)) => {
                Box::pin(token_cache.send_authorized(self, request, policy, deadline))
            }
            (Outbound::Email(email), _) => Box::pin(self.send_email(email, policy, deadline)),
            (Outbound::Log(_), _) => {
                Box::pin(async { Ok(SinkResponse { status: 200, ..SinkResponse::default() }) })
            }
        }
    }

    fn test_connection<'a>(
        &'a self,
        outbound: Outbound,
        policy: &'a ConnectionPolicy,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<(), TransportError>> {
        Box::pin(async move {
            match outbound {
                Outbound::Http(request) => {
                    self.connector.connect(request.uri(), policy, deadline).await.map(drop)
                }
                Outbound::Email(email) => {
                    let (server, address_filter) = (&email.server, &policy.address_filter);
                    let connect_future =
                        self.connector.connect_tcp(&server.host, server.port, address_filter);
                    with_deadline(deadline, "a connection", connect_future).await.map(drop)
                }
                Outbound::Log(_) => Ok(()),
            }
        })
    }

    fn close_idle_connections(&self) {
        self.http_pool.take_expired_connections(HTTP_IDLE_TIMEOUT);
        self.close_idle_smtp_sessions();
    }
}

async fn with_deadline<T>(
    deadline: Instant,
    awaited_label: &str,
    future: impl Future<Output = Result<T, TransportError>>,
) -> Result<T, TransportError> {
    let to_timeout_error = |_| {
        TransportError::new(
            ErrorKind::Timeout,
            format_args!("timed out waiting for {awaited_label}"),
        )
    };
    tokio::time::timeout_at(deadline, future).await.map_err(to_timeout_error)?
}
