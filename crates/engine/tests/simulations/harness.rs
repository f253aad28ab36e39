//! Simulation harness: one source, one webhook sink, and a mock transport whose responses the test
//! controls.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hookrelay_config::Config;
use hookrelay_engine::{Clock, Engine, EngineDependencies};
use hookrelay_model::{ErrorKind, Reason, Status, Time};
use hookrelay_providers::{ReceiveOutcome, Request};
use hookrelay_registry::{Keyring, SourceSelector};
use hookrelay_sinks::{Outbound, SinkResponse};
use hookrelay_store::{DeliveryTotals, HistoryFilter, PageRequest, Receipt, Store};
use hookrelay_transport::{ConnectionPolicy, Transport, TransportError};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, advance, sleep};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_mins(1);
pub const HOUR: Duration = Duration::from_hours(1);
pub const DAY: Duration = Duration::from_hours(24);
/// A pseudo status code that makes the connection fail.
pub const CONNECTION_FAILURE: u16 = 0;
/// The mock receiver's response time.
pub const RECEIVER_LATENCY: Duration = Duration::from_millis(10);
const START_TIME: Time = Time(1_800_000_000_000);

/// One request received by the mock transport.
#[derive(Clone, Copy, Debug)]
pub struct RecordedAttempt {
    pub event_number: u32,
    pub status: u16,
    pub received_at: Instant,
}

struct MockState {
    responder: Box<dyn FnMut(u32) -> u16 + Send>,
    attempts: Vec<RecordedAttempt>,
}

struct MockTransport(Arc<Mutex<MockState>>);

impl Transport for MockTransport {
    fn send<'a>(
        &'a self,
        outbound: Outbound,
        _: &'a ConnectionPolicy,
        _: Instant,
    ) -> BoxFuture<'a, Result<SinkResponse, TransportError>> {
        let Outbound::Http(request) = outbound else { panic!("not a webhook") };
        let body: Value = serde_json::from_slice(request.body()).unwrap();
        let (event_number, mut mock_state) = (body["n"].as_u64().unwrap() as u32, self.0.lock());
        let status = (mock_state.responder)(event_number);
        mock_state.attempts.push(RecordedAttempt {
            event_number,
            status,
            received_at: Instant::now(),
        });
        Box::pin(async move {
            sleep(RECEIVER_LATENCY).await;
            match status {
                CONNECTION_FAILURE => Err(TransportError::new(ErrorKind::Connect, "refused")),
                status => Ok(SinkResponse { status, ..SinkResponse::default() }),
            }
        })
    }
}

pub struct Simulation {
    pub engine: Engine,
    config: Value,
    mock_state: Arc<Mutex<MockState>>,
    _directory: TempDir,
}

impl Simulation {
    /// `sink_settings` are added to those of the webhook sink. Events have no order key.
    pub async fn new(sink_settings: Value) -> Self {
        Self::with_route(sink_settings, json!({})).await
    }

    pub async fn with_order_keys(sink_settings: Value) -> Self {
        Self::with_route(sink_settings, json!({ "order_by": "payload.key" })).await
    }

    async fn with_route(mut sink_settings: Value, route_settings: Value) -> Self {
        sink_settings["type"] = "webhook".into();
        sink_settings["url"] = "http://127.0.0.1:1/".into();
        sink_settings["signature"] = "none".into();
        let source = json!({
            "unauthenticated": true, "dedupe": false, "sinks": ["out"], "routes": { "out": route_settings },
        });
        let config = json!({ "sources": { "in": source }, "sinks": { "out": sink_settings } });
        let mock_state =
            Arc::new(Mutex::new(MockState { responder: Box::new(|_| 200), attempts: Vec::new() }));
        let directory = TempDir::new().unwrap();
        let engine = start_engine(
            &config,
            Store::open_sqlite(directory.path()).unwrap(),
            START_TIME,
            &mock_state,
        )
        .await;
        Self { engine, config, mock_state, _directory: directory }
    }

    /// Stops the relay, and starts a new one on its store `downtime` later.
    pub async fn restart(&mut self, downtime: Duration) {
        self.engine.finish_attempts().await;
        self.engine.stop().await;
        sleep(downtime).await;
        self.start_again().await;
    }

    /// Starts a new relay on the store of the stopped one.
    pub async fn start_again(&mut self) {
        let (store, now) = (self.engine.store.clone(), self.engine.clock.now());
        self.engine = start_engine(&self.config, store, now, &self.mock_state).await;
    }

    /// Sets the function that maps an event number to a response status.
    pub fn set_responder(&self, responder: impl FnMut(u32) -> u16 + Send + 'static) {
        self.mock_state.lock().responder = Box::new(responder);
    }

    /// Accepts one event for each of `event_numbers` in one commit, all with the same order key.
    pub async fn send_events(&self, event_numbers: impl IntoIterator<Item = u32>) {
        self.send_keyed_events(event_numbers, |_| 0).await;
    }

    pub async fn send_keyed_events(
        &self,
        event_numbers: impl IntoIterator<Item = u32>,
        get_order_key: fn(u32) -> u32,
    ) {
        let snapshot = self.engine.registry.snapshot();
        let (source, source_name, verifier) =
            snapshot.resolve_source(SourceSelector::Name("in")).unwrap();
        let (method, headers) = (&http::Method::POST, &http::HeaderMap::new());
        let events = event_numbers.into_iter().flat_map(|event_number| {
            let body = &Bytes::from(format!(
                r#"{{"n":{event_number},"key":{}}}"#,
                get_order_key(event_number)
            ));
            let request = Request { method, url: "", query: "", headers, body };
            match verifier.receive(&request, self.engine.clock.now()) {
                Ok(ReceiveOutcome::Events { events, .. }) => events,
                _ => panic!("event {event_number} failed verification"),
            }
        });
        self.engine
            .webhook_intake
            .accept_webhook(source, source_name, verifier.provider(), events.collect())
            .await
            .unwrap();
    }

    pub async fn set_sink_paused(&self, is_paused: bool) {
        let (engine, now) = (&self.engine, self.engine.clock.now());
        let receipt = Receipt {
            row_id: now.0,
            applied_at: now,
            principal: "test".into(),
            ..Receipt::default()
        };
        let sink_id = engine.registry.snapshot().get_sink_by_name("out").unwrap().id;
        engine.store.pauses().set_sink_paused(sink_id, is_paused, &receipt).await.unwrap();
        engine.queue_control.notify_pauses_changed().await.unwrap();
    }

    pub async fn cancel_pending_deliveries(&self) {
        let (store, now) = (&self.engine.store, self.engine.clock.now());
        let filter = HistoryFilter { status: Some(Status::Pending), ..HistoryFilter::default() };
        let pending_deliveries =
            store.history().list_delivery_refs(&filter, 0..=i64::MAX, 1000).await.unwrap();
        store
            .transitions()
            .abandon_deliveries(&pending_deliveries, Reason::Cancelled, now, None)
            .await
            .unwrap();
        self.engine
            .queue_control
            .notify_deliveries_changed(
                pending_deliveries.into_iter().map(|(_, queue_id)| queue_id).collect(),
            )
            .await;
    }

    pub async fn get_totals(&self) -> DeliveryTotals {
        self.engine.store.history().get_totals().await.unwrap()
    }

    /// Returns the reason of each dead delivery.
    pub async fn list_dead_reasons(&self) -> Vec<Reason> {
        let filter = HistoryFilter { status: Some(Status::Dead), ..HistoryFilter::default() };
        let dead_deliveries = self
            .engine
            .store
            .history()
            .list_deliveries(&filter, PageRequest { before_row_id: None, limit: 1000 })
            .await;
        dead_deliveries.unwrap().into_iter().filter_map(|delivery| delivery.reason).collect()
    }

    /// Advances time until no delivery is pending. Panics after `timeout`.
    pub async fn wait_until_drained(&self, timeout: Duration) {
        let started_at = Instant::now();
        while self.get_totals().await.pending > 0 {
            assert!(started_at.elapsed() < timeout, "still pending: {:?}", self.get_totals().await);
            sleep(SECOND).await;
        }
    }

    pub fn list_attempts(&self) -> Vec<RecordedAttempt> {
        self.mock_state.lock().attempts.clone()
    }

    /// Returns the numbers of the events that received a 200, in delivery order.
    pub fn list_delivered_numbers(&self) -> Vec<u32> {
        self.list_attempts()
            .iter()
            .filter(|attempt| attempt.status == 200)
            .map(|attempt| attempt.event_number)
            .collect()
    }

    /// Asserts that events `0..event_count` were each delivered once, and in order within each
    /// result of `get_order_key`.
    #[track_caller]
    pub fn assert_delivered_in_order(&self, event_count: u32, get_order_key: fn(u32) -> u32) {
        let (mut delivered_numbers, mut expected) =
            (self.list_delivered_numbers(), Vec::from_iter(0..event_count));
        // The sort is stable, so it keeps each key's order.
        delivered_numbers.sort_by_key(|event_number| get_order_key(*event_number));
        expected.sort_by_key(|event_number| get_order_key(*event_number));
        let first_mismatch =
            delivered_numbers.iter().zip(&expected).find(|(actual, expected)| actual != expected);
        assert_eq!((delivered_numbers.len(), first_mismatch), (expected.len(), None));
    }
}

/// Advances time in steps of up to an hour, so that maintenance tasks run once per step instead of
/// every few seconds.
pub async fn advance_time(mut remaining: Duration) {
    while !remaining.is_zero() {
        let step = remaining.min(HOUR);
        advance(step - 5 * RECEIVER_LATENCY).await;
        sleep(5 * RECEIVER_LATENCY).await;
        remaining -= step;
    }
}

async fn start_engine(
    config: &Value,
    store: Store,
    now: Time,
    mock_state: &Arc<Mutex<MockState>>,
) -> Engine {
    let dependencies = EngineDependencies {
        config: Config::new(config.clone()).unwrap(),
        store,
        keyring: Keyring::new(&[7; 32]).unwrap(),
        clock: Clock::simulated(now),
        transport: Arc::new(MockTransport(mock_state.clone())),
        max_sockets: 1024,
    };
    Engine::start(dependencies).await.unwrap()
}
