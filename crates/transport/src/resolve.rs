//! DNS resolution with the system resolver.

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, ToSocketAddrs},
    sync::Arc,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use hookrelay_model::ErrorKind;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::TransportError;

/// A lookup occupies a blocking thread and cannot be cancelled. The store needs blocking threads
/// too.
const MAX_CONCURRENT_LOOKUPS: usize = 256;

type Lookup = Shared<BoxFuture<'static, Result<Vec<IpAddr>, TransportError>>>;

/// Resolves a host name, and blocks until it has the result.
pub type LookupFunction = fn(&str) -> io::Result<Vec<IpAddr>>;

pub fn query_system_resolver(host: &str) -> io::Result<Vec<IpAddr>> {
    Ok((host, 0).to_socket_addrs()?.map(|address| address.ip()).collect())
}

pub struct Resolver {
    lookup_function: LookupFunction,
    /// Concurrent attempts share one lookup per host, so a hanging lookup occupies only one thread.
    in_flight_lookups: Arc<Mutex<HashMap<String, Lookup>>>,
    thread_permits: Arc<Semaphore>,
}

impl Resolver {
    pub fn new(lookup_function: LookupFunction) -> Self {
        Self {
            lookup_function,
            in_flight_lookups: Arc::default(),
            thread_permits: Semaphore::new(MAX_CONCURRENT_LOOKUPS).into(),
        }
    }

    pub async fn resolve_host(&self, host: &str) -> Result<Vec<IpAddr>, TransportError> {
        if let Ok(address) = host.parse() {
            return Ok(vec![address]);
        }
        let lookup = self
            .in_flight_lookups
            .lock()
            .entry(host.into())
            .or_insert_with(|| self.spawn_lookup(host))
            .clone();
        lookup.await
    }

    fn spawn_lookup(&self, host: &str) -> Lookup {
        let (host, in_flight_lookups, thread_permits) =
            (host.to_owned(), self.in_flight_lookups.clone(), self.thread_permits.clone());
        let lookup_function = self.lookup_function;
        let task = tokio::spawn(async move {
            let _permit = thread_permits.acquire().await;
            let host_name = host.clone();
            let result = tokio::task::spawn_blocking(move || lookup_function(&host_name)).await;
            in_flight_lookups.lock().remove(&host);
            result?
        });
        let to_transport_error = |error| {
            TransportError::from_root_cause(ErrorKind::Dns, "the host name did not resolve", &error)
        };
        async move { task.await.unwrap_or_else(|error| Err(error.into())).map_err(to_transport_error) }
            .boxed()
            .shared()
    }
}
