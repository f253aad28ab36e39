//! The SMTP listener. It accepts messages for email sources and never relays them.

mod command;
mod connection;
mod data;
mod intake;
mod replies;
mod session;
mod starttls;
#[cfg(test)]
mod tests;

use std::{
    collections::HashMap,
    io::{self, Write},
    net::IpAddr,
    sync::Arc,
};

use hookrelay_config::Smtp;
use hookrelay_engine::to_client_network;
use parking_lot::Mutex;
use tokio::{net::TcpListener, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::intake::EmailHandler;
use self::{connection::Connection, replies::Reply, session::Session, starttls::StartTlsAcceptor};
use crate::{
    Server,
    listener::{SHUTDOWN_TIMEOUT, accept_connection},
};

/// Returns a future that serves until `shutdown` is cancelled, then waits for in-flight messages.
/// `initial_settings` applies whenever the current configuration has no `smtp` table.
pub fn serve_smtp(
    server: Arc<Server>,
    listener: TcpListener,
    initial_settings: Smtp,
    max_connections: usize,
    shutdown: CancellationToken,
) -> io::Result<impl Future<Output = ()> + use<>> {
    let registry = server.registry.clone();
    let acceptor = Arc::new(StartTlsAcceptor::new(registry.clone(), initial_settings.domain())?);
    Ok(async move {
        let (connection_counts, connection_tasks) =
            (ConnectionCounts::default(), TaskTracker::new());
        while let Some((stream, peer_address)) =
            shutdown.run_until_cancelled(accept_connection(&listener)).await
        {
            let snapshot = registry.snapshot();
            let smtp_settings = snapshot.config.smtp.as_ref().unwrap_or(&initial_settings);
            let has_capacity = connection_tasks.len() < max_connections;
            let permit = has_capacity.then(|| {
                connection_counts
                    .try_acquire(peer_address.ip(), smtp_settings.max_connections_per_ip)
            });
            let Some(permit) = permit.flatten() else {
                // One line fits a new socket's send buffer, so this write never blocks.
                let line = Reply::TOO_MANY_CONNECTIONS.to_line();
                stream.into_std().and_then(|mut stream| stream.write_all(line.as_bytes())).ok();
                continue;
            };
            let session =
                Session::new(smtp_settings.domain(), intake::get_max_message_bytes(&snapshot));
            let (server, acceptor, shutdown) =
                (server.clone(), acceptor.clone(), shutdown.child_token());
            let idle_timeout = smtp_settings.idle_timeout;
            connection_tasks.spawn(async move {
                let peer_ip = peer_address.ip().to_canonical();
                let connection = Connection {
                    email_handler: &server.email_handler,
                    body_reader: &server.state.body_reader,
                    peer_ip,
                    session,
                    idle_timeout,
                    shutdown: &shutdown,
                };
                connection.run(stream, &acceptor).await.ok();
                drop(permit);
            });
        }
        drop(listener);
        connection_tasks.close();
        timeout(SHUTDOWN_TIMEOUT, connection_tasks.wait()).await.ok();
    })
}

/// The number of open connections per client network.
#[derive(Clone, Default)]
struct ConnectionCounts(Arc<Mutex<HashMap<IpAddr, usize>>>);

struct ConnectionPermit(ConnectionCounts, IpAddr);

impl ConnectionCounts {
    fn try_acquire(&self, client_ip: IpAddr, max_connections: usize) -> Option<ConnectionPermit> {
        let client_network = to_client_network(client_ip.to_canonical());
        let mut connection_counts = self.0.lock();
        let count = Some(connection_counts.entry(client_network).or_default())
            .filter(|count| **count < max_connections)?;
        *count += 1;
        Some(ConnectionPermit(self.clone(), client_network))
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut connection_counts = self.0.0.lock();
        if let Some(count @ 2..) = connection_counts.remove(&self.1) {
            connection_counts.insert(self.1, count - 1);
        }
    }
}
