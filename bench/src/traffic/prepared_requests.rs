//! Sends pre-serialized HTTP requests.

use std::{cell::RefCell, net::SocketAddr, time::Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use hookrelay_model::Payload;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
};
use tokio_rustls::TlsConnector;

use super::connection::Connection;

/// The address and connection options for sending requests.
#[derive(Clone)]
pub struct Target {
    pub address: SocketAddr,
    pub tls: Option<TlsConnector>,
    pub keep_alive: bool,
    /// Any other response status is an error.
    pub expected_statuses: &'static [u16],
}

pub fn build_post_request(path: &str, Payload { headers, query, body }: &Payload) -> Vec<u8> {
    let separator = if query.is_empty() { "" } else { "?" };
    let mut head = format!("POST {path}{separator}{query} HTTP/1.1\r\nhost: localhost\r\n");
    head.extend(headers.iter().flat_map(|(name, value)| [name, ": ", value, "\r\n"]));
    [format!("{head}content-length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
}

impl Target {
    pub fn expecting_success(address: SocketAddr) -> Self {
        Self { address, tls: None, keep_alive: true, expected_statuses: &[200, 202, 204] }
    }

    pub fn expecting_rejection(address: SocketAddr) -> Self {
        Self { expected_statuses: &[401, 413, 429], ..Self::expecting_success(address) }
    }

    /// Sends `requests` over `connection_count` concurrent connections. Returns each request's
    /// latency in microseconds.
    pub async fn send_requests(
        &self,
        requests: impl IntoIterator<Item = &Vec<u8>>,
        connection_count: u16,
    ) -> Result<Vec<u32>> {
        let requests = RefCell::new(requests.into_iter());
        let take_next_request = || requests.borrow_mut().next();
        let run_connection = async |_| {
            let (mut idle_connection, mut latency_micros) = (None, Vec::new());
            while let Some(request) = take_next_request() {
                let start_time = Instant::now();
                let mut connection = match idle_connection.take() {
                    Some(connection) => connection,
                    None => self.connect().await?,
                };
                connection.write_message(request).await?;
                let status = connection.read_response_status().await?;
                ensure!(
                    self.expected_statuses.contains(&status),
                    "the relay returned unexpected status {status}"
                );
                latency_micros.push(start_time.elapsed().as_micros().try_into()?);
                idle_connection =
                    (self.keep_alive && !connection.is_closing()).then_some(connection);
            }
            Ok(latency_micros)
        };
        Ok(try_join_all((0..connection_count).map(run_connection)).await?.concat())
    }

    async fn connect(&self) -> Result<Connection> {
        let Some(tls) = &self.tls else { return Connection::connect(self.address).await };
        let stream = TcpStream::connect(self.address).await?;
        stream.set_nodelay(true)?;
        Ok(Connection::from_stream(tls.connect("localhost".try_into()?, stream).await?))
    }
}

/// Opens `count` concurrent connections that each send one of `partial_requests` and then stall.
/// Waits until the relay has closed all of them.
pub async fn open_stalled_connections(
    address: SocketAddr,
    partial_requests: &[String],
    count: usize,
) -> Result<()> {
    let mut connection_tasks = JoinSet::new();
    for partial_request in partial_requests.iter().cycle().take(count) {
        let partial_request = partial_request.clone();
        connection_tasks.spawn(async move {
            let mut stream = TcpStream::connect(address).await?;
            if stream.write_all(partial_request.as_bytes()).await.is_ok() {
                stream.read_to_end(&mut Vec::new()).await.ok();
            }
            anyhow::Ok(())
        });
        tokio::task::yield_now().await;
    }
    connection_tasks.join_all().await.into_iter().collect()
}
