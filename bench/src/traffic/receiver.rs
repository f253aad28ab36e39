use std::{
    cell::{Cell, RefCell},
    net::{Ipv4Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    task::{JoinSet, spawn_local},
    time::sleep,
};

use super::{connection::Connection, delivery_tracker::DeliveryTracker};

pub(super) const OK_RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok";
const OK_CLOSE_RESPONSE: &[u8] =
    b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok";

/// File descriptors reserved for the load generator and for connections that are being closed.
const RESERVED_FILE_DESCRIPTORS: u64 = 500;
const HOSTS_PER_SUBNET: u16 = 250;
const LISTEN_BACKLOG: u32 = 4096;

/// When the receiver responds to a request.
#[derive(Clone, Copy)]
pub enum ResponseMode {
    Immediate,
    Delayed(Duration),
    /// Neither responds nor records the delivery.
    Never,
}

/// Receives deliveries on one port of one loopback address per origin. The sockets are bound at
/// construction, so that no other process can receive the traffic.
pub struct Receiver {
    addresses: Vec<SocketAddr>,
    bound_sockets: Vec<TcpSocket>,
    accept_tasks: JoinSet<()>,
    connection_counters: Rc<ConnectionCounters>,
}

#[derive(Default)]
struct ConnectionCounters {
    open_count: Cell<u64>,
    open_limit: u64,
    closed_over_limit_count: Cell<u64>,
}

impl Receiver {
    pub fn bind(origin_count: u16) -> Result<Self> {
        let file_descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let open_limit = file_descriptor_limit
            .checked_sub(u64::from(origin_count) + RESERVED_FILE_DESCRIPTORS)
            .with_context(|| {
                format!(
                    "the open file limit of {file_descriptor_limit} is too low: raise `ulimit -Hn`, or lower \
                 --origins"
                )
            })?;
        let (mut addresses, mut bound_sockets) = (Vec::<SocketAddr>::new(), Vec::new());
        for origin_index in 0..origin_count {
            let host = Ipv4Addr::new(
                127,
                0,
                (origin_index / HOSTS_PER_SUBNET) as u8,
                (origin_index % HOSTS_PER_SUBNET + 1) as u8,
            );
            let socket = TcpSocket::new_v4()?;
            socket.bind((host, addresses.first().map_or(0, SocketAddr::port)).into())?;
            addresses.push(socket.local_addr()?);
            bound_sockets.push(socket);
        }
        let connection_counters =
            Rc::new(ConnectionCounters { open_limit, ..ConnectionCounters::default() });
        Ok(Self { addresses, bound_sockets, accept_tasks: JoinSet::new(), connection_counters })
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub fn open_connection_count(&self) -> u64 {
        self.connection_counters.open_count.get()
    }

    /// Returns the number of connections closed to stay under the open file limit.
    pub fn closed_over_limit_count(&self) -> u64 {
        self.connection_counters.closed_over_limit_count.get()
    }

    pub(super) fn listen(
        &mut self,
        mode: ResponseMode,
        tracker: &Rc<RefCell<DeliveryTracker>>,
    ) -> Result<()> {
        for socket in self.bound_sockets.drain(..) {
            let server = Server {
                mode,
                tracker: tracker.clone(),
                connection_counters: self.connection_counters.clone(),
            };
            self.accept_tasks
                .spawn_local(server.accept_connections(socket.listen(LISTEN_BACKLOG)?));
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Server {
    mode: ResponseMode,
    tracker: Rc<RefCell<DeliveryTracker>>,
    connection_counters: Rc<ConnectionCounters>,
}

impl Server {
    async fn accept_connections(self, listener: TcpListener) {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_millis(10)).await;
                continue;
            };
            let server = self.clone();
            spawn_local(async move {
                server.connection_counters.open_count.update(|open_count| open_count + 1);
                // A keep-alive connection always ends with an error. The tracker reports any lost
                // event.
                let _ = server.serve_connection(stream).await;
                server.connection_counters.open_count.update(|open_count| open_count - 1);
            });
        }
    }

    async fn serve_connection(&self, stream: TcpStream) -> Result<()> {
        let mut connection = Connection::new(stream)?;
        loop {
            let request = connection.read_request().await?;
            match self.mode {
                ResponseMode::Immediate => {}
                ResponseMode::Delayed(delay) => sleep(delay).await,
                ResponseMode::Never => continue,
            }
            self.tracker.borrow_mut().record_delivery(&request);
            if self.connection_counters.open_count.get() > self.connection_counters.open_limit {
                self.connection_counters.closed_over_limit_count.update(|count| count + 1);
                return connection.write_message(OK_CLOSE_RESPONSE).await;
            }
            connection.write_message(OK_RESPONSE).await?;
        }
    }
}
