//! A pool of connections to the server that accepts writes.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use deadpool::managed::{self, Metrics, Object, PoolError, RecycleError, RecycleResult};
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_util::task::AbortOnDropHandle;

use super::{
    connect::{ConnectError, Connector, ServerId, Session, query_writable_server_id},
    error::format_error,
};
use crate::StoreError;

pub type PooledConnection = Object<Manager>;

pub struct Connection {
    client: Client,
    server_id: ServerId,
    /// Aborted on drop, because it would wait indefinitely for an unresponsive server.
    _io_task: AbortOnDropHandle<()>,
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut Client {
        &mut self.client
    }
}

pub struct Manager(Arc<Connector>);

impl managed::Manager for Manager {
    type Type = Connection;
    type Error = ConnectError;

    async fn create(&self) -> Result<Connection, ConnectError> {
        let Session { client, connection, server_id } = self.0.connect().await?;
        let io_task = tokio::spawn(async {
            if let Err(error) = connection.await {
                tracing::warn!(cause = format_error(&error), "a PostgreSQL connection failed");
            }
        });
        Ok(Connection { client, server_id, _io_task: AbortOnDropHandle::new(io_task) })
    }

    async fn recycle(
        &self,
        connection: &mut Connection,
        _: &Metrics,
    ) -> RecycleResult<ConnectError> {
        if connection.is_closed() || !self.0.is_current_server(connection.server_id) {
            return Err(RecycleError::message(
                "the connection is closed, or its server was replaced",
            ));
        }
        Ok(())
    }
}

pub struct Pool {
    connections: managed::Pool<Manager>,
    reconnect_task: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Pool {
    pub fn new(connector: Arc<Connector>, size: usize) -> Result<Self, StoreError> {
        let connections = managed::Pool::builder(Manager(connector)).max_size(size).build();
        Ok(Self {
            connections: connections
                .map_err(|error| StoreError::Configuration(error.to_string()))?,
            reconnect_task: Mutex::default(),
        })
    }

    /// Opens the first connection. Unlike later failures, a wrong password, name or certificate is
    /// a `Configuration` error.
    pub async fn warm_up(&self) -> Result<(), StoreError> {
        match self.connections.get().await {
            Err(PoolError::Backend(error)) if error.is_permanent => {
                Err(StoreError::Configuration(error.format_message()))
            }
            result => result.map(drop).map_err(convert_pool_error),
        }
    }

    pub async fn get_connection(&self) -> Result<PooledConnection, StoreError> {
        self.connections.get().await.map_err(convert_pool_error)
    }

    pub fn is_in_use(&self) -> bool {
        let status = self.connections.status();
        status.available < status.size || status.waiting > 0
    }

    pub fn discard_idle_connections(&self) {
        self.connections.retain(|_, _| false);
    }

    /// Opens a connection that no operation's timeout cancels. A slow login, or `connect_timeout`
    /// for each unresponsive host, may take longer than any operation waits.
    fn reconnect_in_background(&self) {
        let mut task = self.reconnect_task.lock();
        if task.as_ref().is_none_or(AbortOnDropHandle::is_finished) {
            let connections = self.connections.clone();
            let reconnect = async move { drop(connections.get().await) };
            *task = Some(AbortOnDropHandle::new(tokio::spawn(reconnect)));
        }
    }
}

/// Runs `operation` on a connection from `pool`, within `timeout_duration`.
pub async fn with_connection<T>(
    pool: &Pool,
    timeout_duration: Duration,
    operation: impl AsyncFnOnce(&mut Client) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    let mut guard = InFlightGuard(None);
    let timed_operation = timeout(timeout_duration, async {
        let connection = guard.0.insert(pool.get_connection().await?);
        let result = operation(connection).await;
        // A former primary keeps its connections open, and fails every write.
        let is_usable = !matches!(result, Err(StoreError::Unavailable(_)))
            || matches!(query_writable_server_id(connection).await, Ok(Some(_)));
        if is_usable {
            drop(guard.0.take());
        }
        result
    });
    let timed_result = timed_operation.await;
    if guard.0.is_some() {
        // Idle connections have the same server and network path, and would fail too.
        pool.discard_idle_connections();
    }
    timed_result.unwrap_or_else(|_| {
        pool.reconnect_in_background();
        let message = format!("PostgreSQL did not respond within {timeout_duration:.1?}");
        Err(StoreError::Unavailable(message))
    })
}

/// Drop guard: removes a connection from the pool if its operation was cancelled or left it
/// unusable.
struct InFlightGuard(Option<PooledConnection>);

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

fn convert_pool_error(error: PoolError<ConnectError>) -> StoreError {
    match error {
        PoolError::Backend(error) => error.into_store_error(),
        error => StoreError::Unavailable(format!("the connection pool failed: {error:?}")),
    }
}
