use std::{
    cell::Cell,
    io::Write,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{TryStreamExt, stream::FuturesUnordered};

use super::{EventFlow, IntakeEndpoint, SECRET, connection::Connection, email};

const MAX_EVENTS: u32 = 50_000_000;

/// A closed-loop load: each connection sends its next request after the previous response, until
/// `duration` or `event_count` is reached.
#[derive(Clone, Copy)]
pub struct Load {
    connection_count: u16,
    duration: Duration,
    event_count: u32,
    /// Minimum interval between the starts of two requests.
    min_interval: Option<Duration>,
}

impl Load {
    pub fn for_seconds(seconds: u64, connection_count: u16) -> Self {
        Self {
            connection_count,
            duration: Duration::from_secs(seconds),
            event_count: MAX_EVENTS,
            min_interval: None,
        }
    }

    pub fn for_count(event_count: u32, connection_count: u16) -> Self {
        Self { connection_count, duration: Duration::MAX, event_count, min_interval: None }
    }

    pub fn with_rate(self, events_per_second: u32) -> Self {
        let event_count = self.duration.as_secs() as u32 * events_per_second;
        Self { event_count, min_interval: Some(Duration::from_secs(1) / events_per_second), ..self }
    }

    /// Returns the time after which the system under test is considered stuck.
    pub(super) fn compute_timeout(self) -> Duration {
        let max_time_per_event = self.min_interval.unwrap_or(Duration::from_millis(2));
        self.duration.min(max_time_per_event * self.event_count) + Duration::from_secs(60)
    }
}

pub(super) async fn send_load(
    flow: &EventFlow,
    node_addresses: &[SocketAddr],
    load: Load,
) -> Result<()> {
    let mut open_connections = Vec::new();
    for node_address in node_addresses.iter().cycle().take(load.connection_count.into()) {
        open_connections.push((*node_address, open_connection(flow, *node_address).await?));
    }
    let (start_time, started_count) = (Instant::now(), &Cell::new(0));
    let connection_tasks =
        open_connections.into_iter().map(|(node_address, mut connection)| async move {
            let mut request = Vec::new();
            while started_count.get() < load.event_count && start_time.elapsed() < load.duration {
                let sequence_number = started_count.replace(started_count.get() + 1);
                if let Some(min_interval) = load.min_interval {
                    tokio::time::sleep_until((start_time + min_interval * sequence_number).into())
                        .await;
                }
                let event_number = write_next_request(flow, &mut request)?;
                let status = match flow.endpoint {
                    IntakeEndpoint::Email => email::send_message(&mut connection, &request).await,
                    _ => connection
                        .write_message(&request)
                        .await
                        .and(connection.read_response_status().await),
                };
                let is_accepted = matches!(status, Ok(200..=299));
                flow.tracker.borrow_mut().record_response(event_number, is_accepted);
                if !is_accepted {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    connection = open_connection(flow, node_address).await?;
                }
            }
            Ok(())
        });
    connection_tasks.collect::<FuturesUnordered<_>>().try_collect().await
}

async fn open_connection(flow: &EventFlow, node_address: SocketAddr) -> Result<Connection> {
    let mut connection = Connection::connect(node_address).await?;
    if matches!(flow.endpoint, IntakeEndpoint::Email) {
        email::send_ehlo(&mut connection).await?;
    }
    Ok(connection)
}

/// Serializes the next event into `request` and returns the event number.
fn write_next_request(flow: &EventFlow, request: &mut Vec<u8>) -> Result<usize> {
    const COMMON_HEADERS: &str =
        "HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n";
    let mut tracker = flow.tracker.borrow_mut();
    let now = Instant::now();
    let event_number = tracker.record_sent_event(now);
    let event_id = tracker.format_event_id(event_number);
    let event_id = str::from_utf8(&event_id)?;
    request.clear();
    match &flow.endpoint {
        IntakeEndpoint::Hook(source) => {
            let headers = tracker.corpus.get_signed_headers(event_number, now);
            write!(request, "POST /hooks/{source} {COMMON_HEADERS}{headers}{event_id}\r\n\r\n")?;
            request.extend_from_slice(tracker.corpus.get_body(event_number));
        }
        IntakeEndpoint::Email => {
            write!(request, "Message-ID: <{event_id}>\r\n")?;
            request.extend_from_slice(tracker.corpus.get_body(event_number));
            request.extend_from_slice(b".\r\n");
        }
        IntakeEndpoint::Ingest(token) => {
            let origins = flow.receiver.addresses();
            let origin = origins[event_number % origins.len()];
            let body_prefix = format!(
                r#"{{"id":"{event_id}","url":"http://{origin}/0","secret":"{SECRET}","payload":"#
            );
            let payload = tracker.corpus.get_body(event_number);
            let length = body_prefix.len() + payload.len() + 1;
            write!(request, "POST /ingest {COMMON_HEADERS}authorization: Bearer {token}\r\n")?;
            write!(request, "content-length: {length}\r\n\r\n{body_prefix}")?;
            request.extend_from_slice(payload);
            request.push(b'}');
        }
    }
    Ok(event_number)
}
