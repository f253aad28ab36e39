//! A pool of idle connections for one protocol, with one capacity shared by all endpoints.

use std::{hash::Hash, net::IpAddr, sync::Arc, time::Duration};

use hookrelay_model::policy::AddressFilter;
use indexmap::IndexMap;
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::time::Instant;

use crate::ConnectionPolicy;

pub struct PooledConnection<Inner> {
    pub inner: Inner,
    /// `None` if a proxy resolved the host.
    peer_ip: Option<IpAddr>,
    /// Keeps the TLS config allocated, because its pointer is part of the [`PoolKey`] and must not
    /// be reused.
    _tls_config: Option<Arc<ClientConfig>>,
    idle_since: Instant,
}

impl<Inner> PooledConnection<Inner> {
    pub fn new(inner: Inner, peer_ip: Option<IpAddr>, policy: &ConnectionPolicy) -> Box<Self> {
        Box::new(Self {
            inner,
            peer_ip,
            _tls_config: policy.tls_config.clone(),
            idle_since: Instant::now(),
        })
    }
}

/// An endpoint and a TLS config pointer. Connections with different client certificates or roots
/// are not interchangeable.
#[derive(PartialEq, Eq, Hash)]
pub struct PoolKey<Endpoint>(Endpoint, usize);

impl<Endpoint> PoolKey<Endpoint> {
    pub fn new(endpoint: Endpoint, policy: &ConnectionPolicy) -> Self {
        Self(endpoint, policy.tls_config.as_ref().map_or(0, |config| Arc::as_ptr(config).addr()))
    }
}

pub struct Pool<Endpoint, Inner> {
    capacity: usize,
    idle_connections: Mutex<IdleConnections<Endpoint, Inner>>,
}

struct IdleConnections<Endpoint, Inner> {
    /// Most recently used last. Boxed, because connections are moved in and out frequently.
    by_key: IndexMap<PoolKey<Endpoint>, Vec<Box<PooledConnection<Inner>>>>,
    connection_count: usize,
}

impl<Endpoint: Hash + Eq, Inner> Pool<Endpoint, Inner> {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            idle_connections: Mutex::new(IdleConnections {
                by_key: IndexMap::new(),
                connection_count: 0,
            }),
        }
    }

    /// Takes an idle connection. A trusted sink may have opened it, so its peer is checked against
    /// the address filter of `policy`.
    pub fn take_connection(
        &self,
        key: &PoolKey<Endpoint>,
        policy: &ConnectionPolicy,
    ) -> Option<Box<PooledConnection<Inner>>> {
        let is_trusted = policy.address_filter == AddressFilter::Trusted;
        let mut idle_connections = self.idle_connections.lock();
        let connections = idle_connections.by_key.get_mut(key)?;
        let is_allowed = |peer_ip| policy.address_filter.check_address(peer_ip).is_ok();
        let connection = connections
            .pop_if(|connection| is_trusted || connection.peer_ip.is_some_and(is_allowed))?;
        if connections.is_empty() {
            idle_connections.by_key.swap_remove(key);
        }
        idle_connections.connection_count -= 1;
        Some(connection)
    }

    /// Returns `connection` to the pool. When over capacity, evicts the connections of a random
    /// endpoint; busy endpoints soon reconnect.
    pub fn put_connection(
        &self,
        key: PoolKey<Endpoint>,
        mut connection: Box<PooledConnection<Inner>>,
    ) {
        connection.idle_since = Instant::now();
        let mut idle_connections = self.idle_connections.lock();
        idle_connections.by_key.entry(key).or_default().push(connection);
        idle_connections.connection_count += 1;
        if idle_connections.connection_count > self.capacity {
            let index = fastrand::usize(..idle_connections.by_key.len());
            let evicted_connections = idle_connections
                .by_key
                .swap_remove_index(index)
                .map(|(_, connections)| connections);
            idle_connections.connection_count -= evicted_connections.as_ref().map_or(0, Vec::len);
            // Release the lock before closing the evicted connections, which takes system calls.
            drop(idle_connections);
        }
    }

    /// Removes and returns the connections that have been idle for `idle_timeout`.
    pub fn take_expired_connections(&self, idle_timeout: Duration) -> Vec<Inner> {
        let (mut idle_connections, mut expired_connections) =
            (self.idle_connections.lock(), Vec::new());
        idle_connections.by_key.retain(|_, connections| {
            let removed_connections = connections
                .extract_if(.., |connection| connection.idle_since.elapsed() >= idle_timeout);
            expired_connections.extend(removed_connections.map(|connection| connection.inner));
            !connections.is_empty()
        });
        idle_connections.connection_count -= expired_connections.len();
        expired_connections
    }
}
