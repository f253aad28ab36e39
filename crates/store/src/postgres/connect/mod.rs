//! Connects to the server that accepts writes, among the hosts of a libpq URL and their addresses.

mod parameters;
mod password_file;
mod settings;
mod tls;
mod url;

use std::{
    error::Error,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use hookrelay_model::Secret;
use parking_lot::Mutex;
use tokio::{
    net::lookup_host,
    sync::{Notify, futures::Notified},
    task::spawn_blocking,
    time::timeout,
};
use tokio_postgres::{
    Client, Config, Connection, Socket, config::SslMode, error::SqlState, tls::MakeTlsConnect,
};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::{parameters::Parameters, settings::Settings};
use super::error::format_error;
use crate::StoreError;

/// Without `connect_timeout`: the timeout for each address.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// Without `connect_timeout`: the time after which the next address is tried concurrently.
const DEFAULT_ATTEMPT_DELAY: Duration = Duration::from_secs(2);
/// Bounds `Connector::recent_endpoints` when a name resolves to ever new addresses.
const MAX_RECENT_ENDPOINTS: usize = 16;

type DriverConnection = Connection<Socket, <MakeRustlsConnect as MakeTlsConnect<Socket>>::Stream>;

/// Identifies a server process by its start time, whichever name or proxy leads to it.
#[derive(Clone, Copy, PartialEq)]
pub struct ServerId(i64);

pub struct Session {
    pub client: Client,
    pub connection: DriverConnection,
    pub server_id: ServerId,
}

/// The failures of all attempts to connect.
#[derive(Debug, Default)]
pub struct ConnectError {
    messages: Vec<String>,
    /// Whether a password, name or certificate was rejected, so that a retry would fail too.
    pub is_permanent: bool,
    /// Whether the TLS handshake failed or `pg_hba.conf` rejected the connection.
    may_succeed_without_tls: bool,
}

impl ConnectError {
    fn new_transient(message: impl ToString) -> Self {
        Self { messages: vec![message.to_string()], ..Self::default() }
    }

    fn merge(mut self, other: Self) -> Self {
        self.messages.extend(other.messages);
        // Sorted, so that the same failures always have the same message.
        self.messages.sort_unstable();
        self.messages.dedup();
        self.is_permanent |= other.is_permanent;
        self
    }

    pub fn format_message(&self) -> String {
        format!("cannot use PostgreSQL: {}", self.messages.join("; "))
    }
}

impl From<tokio_postgres::Error> for ConnectError {
    fn from(error: tokio_postgres::Error) -> Self {
        let io_error = error.source().and_then(|source| source.downcast_ref::<io::Error>());
        // TLS reports a failed handshake as `InvalidData`.
        let is_tls_error = io_error.is_some_and(|cause| cause.kind() == io::ErrorKind::InvalidData);
        let is_transient = match (error.code(), io_error) {
            // Too many connections, or starting up or shutting down.
            (Some(state), _) => ["53", "57"].iter().any(|class| state.code().starts_with(class)),
            (None, Some(_)) => !is_tls_error,
            (None, None) => error.is_closed(),
        };
        Self {
            messages: vec![format_error(&error)],
            is_permanent: !is_transient,
            may_succeed_without_tls: is_tls_error
                || error.code() == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION),
        }
    }
}

impl ConnectError {
    pub fn into_store_error(self) -> StoreError {
        StoreError::Unavailable(self.format_message())
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Endpoint {
    host_index: usize,
    /// `None` for a Unix socket.
    address: Option<IpAddr>,
}

pub struct Connector {
    settings: Arc<Settings>,
    /// The endpoints that have completed a login, latest first. They are tried before the others,
    /// so that an unresponsive host does not delay every connection.
    recent_endpoints: Mutex<Vec<Endpoint>>,
    current_server_id: Mutex<Option<ServerId>>,
    reconnect_notify: Notify,
}

impl Connector {
    pub fn new(url: &Secret) -> Result<Self, StoreError> {
        let get_variable = |name: &str| std::env::var(name).ok();
        let parameters =
            Parameters::collect(url.expose().trim(), std::env::home_dir(), get_variable)?;
        Ok(Self {
            settings: Settings::from_parameters(&parameters)?.into(),
            recent_endpoints: Mutex::default(),
            current_server_id: Mutex::default(),
            reconnect_notify: Notify::new(),
        })
    }

    /// Returns whether the latest connection was made to the server `server_id`.
    pub fn is_current_server(&self, server_id: ServerId) -> bool {
        *self.current_server_id.lock() == Some(server_id)
    }

    /// Completes when the connections that exist at the time of the call may have become unusable:
    /// a new connection has reached another server, or `notify_reconnect` was called.
    pub fn wait_for_reconnect(&self) -> Notified<'_> {
        self.reconnect_notify.notified()
    }

    pub fn notify_reconnect(&self) {
        self.reconnect_notify.notify_waiters();
    }

    /// The future is boxed, because it would otherwise be part of the future of every query.
    pub fn connect(&self) -> BoxFuture<'_, Result<Session, ConnectError>> {
        Box::pin(self.connect_any_host())
    }

    async fn connect_any_host(&self) -> Result<Session, ConnectError> {
        // Certificates and passwords are read for each connection, because they may be rotated.
        let settings = self.settings.clone();
        let load_files = move || (settings.tls.load_connector(), settings.load_host_configs());
        let (tls, configs) =
            spawn_blocking(load_files).await.map_err(ConnectError::new_transient)?;
        let tls = tls.map_err(|error| ConnectError {
            is_permanent: true,
            ..ConnectError::new_transient(error)
        })?;

        let mut hosts: Vec<_> = configs.into_iter().enumerate().collect();
        self.sort_candidates(&mut hosts, |host, endpoint| host.0 == endpoint.host_index);
        let attempts =
            hosts.into_iter().map(|(index, config)| self.connect_host(index, config, &tls));
        let session = self.run_attempts(attempts.collect()).await?;
        let previous_server_id = self.current_server_id.lock().replace(session.server_id);
        if previous_server_id.is_some_and(|server_id| server_id != session.server_id) {
            tracing::info!("connected to a different or restarted PostgreSQL server");
            self.notify_reconnect();
        }
        Ok(session)
    }

    /// Moves the `candidates` that match a recent endpoint to the front, latest first.
    fn sort_candidates<T>(&self, candidates: &mut [T], is_match: impl Fn(&T, &Endpoint) -> bool) {
        if self.settings.should_shuffle_hosts {
            fastrand::shuffle(candidates);
        }
        let recent_endpoints = self.recent_endpoints.lock();
        candidates.sort_by_key(|candidate| {
            let index = recent_endpoints.iter().position(|endpoint| is_match(candidate, endpoint));
            index.unwrap_or(usize::MAX)
        });
    }

    /// Returns the first session that one of `attempts` opens. Starts each attempt when an earlier
    /// one has failed, or has been pending for `connect_timeout` or `DEFAULT_ATTEMPT_DELAY`.
    async fn run_attempts(
        &self,
        attempts: Vec<impl Future<Output = Result<Session, ConnectError>>>,
    ) -> Result<Session, ConnectError> {
        let attempt_delay = self.settings.connect_timeout.unwrap_or(DEFAULT_ATTEMPT_DELAY);
        let (mut attempts, mut pending_attempts) = (attempts.into_iter(), FuturesUnordered::new());
        let mut combined_error = ConnectError::default();
        loop {
            pending_attempts.extend(attempts.next());
            match timeout(attempt_delay, pending_attempts.next()).await {
                Ok(Some(Ok(session))) => return Ok(session),
                Ok(Some(Err(error))) => combined_error = combined_error.merge(error),
                Ok(None) => return Err(combined_error),
                Err(_) => {}
            }
        }
    }

    async fn connect_host(
        &self,
        host_index: usize,
        config: Config,
        tls: &MakeRustlsConnect,
    ) -> Result<Session, ConnectError> {
        let host = &self.settings.hosts[host_index];
        let connect_addresses = async {
            let addresses = if host.is_unix_socket() || host.address.is_some() {
                vec![host.address]
            } else {
                let addresses = lookup_host((host.name.as_str(), host.port)).await;
                let to_ip_address = |address: SocketAddr| Some(address.ip());
                addresses.map_err(ConnectError::new_transient)?.map(to_ip_address).collect()
            };
            let mut endpoints: Vec<_> =
                addresses.into_iter().map(|address| Endpoint { host_index, address }).collect();
            self.sort_candidates(&mut endpoints, Endpoint::eq);
            let attempts = endpoints.into_iter();
            let attempts =
                attempts.map(|endpoint| self.connect_endpoint(endpoint, config.clone(), tls));
            self.run_attempts(attempts.collect()).await
        };
        connect_addresses.await.map_err(|mut error| {
            error.messages = vec![format!("{host}: {}", error.messages.join(", and "))];
            error
        })
    }

    async fn connect_endpoint(
        &self,
        endpoint: Endpoint,
        mut config: Config,
        tls: &MakeRustlsConnect,
    ) -> Result<Session, ConnectError> {
        match endpoint.address {
            Some(address) => config.hostaddr(address),
            // libpq ignores `sslmode` on a Unix socket.
            None => config.ssl_mode(SslMode::Disable),
        };
        let handshake = async {
            let (client, mut connection) = log_in(config, tls).await?;
            let query_result = tokio::select! {
                result = query_writable_server_id(&client) => result,
                Err(error) = &mut connection => Err(error),
            };
            // Transient, because a pooler accepts a login while its server is unavailable.
            let server_id =
                query_result.map_err(|error| ConnectError::new_transient(format_error(&error)))?;
            self.record_login(endpoint);
            let server_id = server_id.ok_or_else(|| {
                ConnectError::new_transient("the server is a standby, or is read-only")
            })?;
            Ok(Session { client, connection, server_id })
        };
        let duration = self.settings.connect_timeout.unwrap_or(DEFAULT_CONNECT_TIMEOUT);
        timeout(duration, handshake).await.unwrap_or_else(|_| {
            Err(ConnectError::new_transient(format!("it did not respond within {duration:?}")))
        })
    }

    fn record_login(&self, endpoint: Endpoint) {
        let mut recent_endpoints = self.recent_endpoints.lock();
        recent_endpoints.retain(|recent_endpoint| *recent_endpoint != endpoint);
        recent_endpoints.insert(0, endpoint);
        recent_endpoints.truncate(MAX_RECENT_ENDPOINTS);
    }
}

/// With `sslmode=prefer`, retries without TLS if TLS may have caused the failure, as libpq does.
async fn log_in(
    mut config: Config,
    tls: &MakeRustlsConnect,
) -> Result<(Client, DriverConnection), ConnectError> {
    match config.connect(tls.clone()).await.map_err(ConnectError::from) {
        Err(error) if error.may_succeed_without_tls && config.get_ssl_mode() == SslMode::Prefer => {
            let result = config.ssl_mode(SslMode::Disable).connect(tls.clone()).await;
            result.map_err(|retry_error| ConnectError::from(retry_error).merge(error))
        }
        result => result,
    }
}

/// Returns `None` if the server does not accept writes.
pub async fn query_writable_server_id(
    client: &Client,
) -> Result<Option<ServerId>, tokio_postgres::Error> {
    let sql = "SELECT (extract(epoch FROM pg_postmaster_start_time()) * 1e6)::BIGINT AS id
               WHERE current_setting('transaction_read_only') = 'off'";
    let rows = client.query_typed(sql, &[]).await?;
    rows.first().map(|row| row.try_get("id").map(ServerId)).transpose()
}
