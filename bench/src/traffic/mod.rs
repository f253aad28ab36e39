//! A low-overhead load generator and receiver: raw TCP, persistent connections and pre-generated
//! bodies.

mod connection;
mod corpus;
mod delivery_tracker;
pub mod discard_server;
mod email;
mod load_generator;
mod orders;
mod prepared_requests;
mod providers;
mod receiver;

use std::{cell::RefCell, net::SocketAddr, rc::Rc, time::Duration};

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep};

pub use self::{
    corpus::{Corpus, SECRET},
    delivery_tracker::{Percentiles, RunStats},
    email::{EMAIL_BASE_ADDRESS, EMAIL_SLUG},
    load_generator::Load,
    prepared_requests::{Target, build_post_request, open_stalled_connections},
    providers::{PUBLIC_URL, RequestGenerator},
    receiver::{Receiver, ResponseMode},
};
use delivery_tracker::DeliveryTracker;

/// Pending events count as lost after this long without a delivery.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(if cfg!(test) { 1 } else { 30 });

/// The stream of events for one source, from the load generator to the receiver.
pub struct EventFlow {
    pub receiver: Receiver,
    pub endpoint: IntakeEndpoint,
    tracker: Rc<RefCell<DeliveryTracker>>,
}

/// The endpoint that events are sent to.
pub enum IntakeEndpoint {
    /// `/hooks/{name}`.
    Hook(&'static str),
    /// `/ingest`, with this bearer token.
    Ingest(String),
    /// SMTP, to the source `mail`.
    Email,
}

impl EventFlow {
    /// Each event is expected once at each of the receiver's paths `/0` to `/{sink_count - 1}`.
    pub fn new(
        endpoint: IntakeEndpoint,
        corpus: Corpus,
        sink_count: u32,
        receiver: Receiver,
    ) -> Self {
        Self {
            receiver,
            endpoint,
            tracker: Rc::new(RefCell::new(DeliveryTracker::new(corpus, sink_count))),
        }
    }

    pub fn sink_count(&self) -> u32 {
        self.tracker.borrow().sink_count
    }

    /// Starts the receiver, which refuses connections until this is called.
    pub fn start_receiving(&mut self, mode: ResponseMode) -> Result<()> {
        self.receiver.listen(mode, &self.tracker)
    }

    /// Resets the statistics and sends `load`, distributing its connections over `node_addresses`.
    pub async fn send_load(&self, node_addresses: &[SocketAddr], load: Load) -> Result<()> {
        self.tracker.borrow_mut().start_run();
        let send_future = load_generator::send_load(self, node_addresses, load);
        tokio::time::timeout(load.compute_timeout(), send_future)
            .await
            .context("timed out sending the load")?
    }

    /// Waits until every accepted event is delivered, or none arrives for [`DELIVERY_TIMEOUT`].
    pub async fn wait_for_deliveries(&self) -> RunStats {
        let (mut pending_count, mut last_progress_time) = (u64::MAX, Instant::now());
        while pending_count > 0 && last_progress_time.elapsed() < DELIVERY_TIMEOUT {
            sleep(Duration::from_millis(20)).await;
            let current_count = self.tracker.borrow().pending_count;
            if current_count < pending_count {
                (pending_count, last_progress_time) = (current_count, Instant::now());
            }
        }
        // Allow time for duplicates to arrive and for the relay to commit its last outcomes.
        sleep(Duration::from_millis(100)).await;
        self.tracker.borrow_mut().compute_stats()
    }
}

/// Sends one API request and fails unless the status is 200. `route` is a method and a path, such
/// as `POST /sinks`.
pub async fn call_api(
    address: SocketAddr,
    token: &str,
    route: &str,
    body: &serde_json::Value,
) -> Result<()> {
    let (mut connection, body) =
        (connection::Connection::connect(address).await?, body.to_string());
    let head = format!("{route} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {token}\r\n");
    connection
        .write_message(format!("{head}content-length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await?;
    let status = connection.read_response_status().await?;
    anyhow::ensure!(status == 200, "{route} returned {status}");
    Ok(())
}

/// Returns whether `GET /ready` returns 200 within 5 s.
pub async fn is_ready(address: SocketAddr) -> bool {
    let probe = async {
        let mut connection = connection::Connection::connect(address).await?;
        connection.write_message(b"GET /ready HTTP/1.1\r\nhost: localhost\r\n\r\n").await?;
        connection.read_response_status().await
    };
    matches!(tokio::time::timeout(Duration::from_secs(5), probe).await, Ok(Ok(200)))
}

#[cfg(test)]
mod tests {
    use tokio::{net::TcpListener, task::LocalSet};

    use super::*;

    fn start_flow() -> EventFlow {
        let mut flow = EventFlow::new(
            IntakeEndpoint::Hook("in"),
            Corpus::generate_orders(),
            1,
            Receiver::bind(1).unwrap(),
        );
        flow.start_receiving(ResponseMode::Immediate).unwrap();
        flow
    }

    #[tokio::test]
    async fn events_sent_directly_to_receiver_are_all_counted() {
        let test = async {
            let flow = start_flow();
            flow.send_load(flow.receiver.addresses(), Load::for_count(500, 8)).await.unwrap();
            flow.wait_for_deliveries().await
        };
        let stats = LocalSet::new().run_until(test).await;
        assert_eq!((stats.delivered_count, stats.unaccepted_count), (500, 0));
        assert_eq!((stats.lost_count, stats.duplicate_count, stats.corrupted_count), (0, 0, 0));
    }

    #[tokio::test]
    async fn lost_duplicate_and_corrupted_events_are_detected() {
        let test = async {
            let flow = start_flow();
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let (address, receiver_address) =
                (listener.local_addr().unwrap(), flow.receiver.addresses()[0]);
            let faulty_relay = async {
                let mut inbound =
                    connection::Connection::new(listener.accept().await.unwrap().0).unwrap();
                let mut outbound = connection::Connection::connect(receiver_address).await.unwrap();
                for (copy_count, is_corrupted) in [(1, false), (0, false), (3, false), (1, true)] {
                    let request = inbound.read_request().await.unwrap();
                    let mut body = request.body.to_vec();
                    body[100] ^= u8::from(is_corrupted);
                    let id = String::from_utf8_lossy(request.event_id);
                    let length = body.len();
                    let head = format!(
                        "POST /0 HTTP/1.1\r\nx-event-id: {id}\r\ncontent-length: {length}\r\n\r\n"
                    );
                    for _ in 0..copy_count {
                        outbound.write_message(&[head.as_bytes(), &body].concat()).await.unwrap();
                        outbound.read_response_status().await.unwrap();
                    }
                    inbound.write_message(receiver::OK_RESPONSE).await.unwrap();
                }
            };
            let node_addresses = [address];
            tokio::join!(faulty_relay, flow.send_load(&node_addresses, Load::for_count(4, 1)))
                .1
                .unwrap();
            flow.wait_for_deliveries().await
        };
        let stats = LocalSet::new().run_until(test).await;
        assert_eq!(
            (stats.delivered_count, stats.lost_count, stats.duplicate_count, stats.corrupted_count),
            (3, 1, 2, 1)
        );
    }
}
