//! The mock receivers of all sinks. They record every request, and open no connection.

use std::{
    pin::Pin,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use fastrand::Rng;
use hookrelay_model::ErrorKind;
use hookrelay_sinks::{Outbound, SinkResponse};
use hookrelay_transport::{ConnectionPolicy, Transport, TransportError};
use tokio::time::{Instant, sleep_until};

use super::topology::{SINK_COUNT, find_event_numbers, parse_sink_path};

/// More requests than this between two checks mean that the relay retries without a delay. They get
/// no response, so that it becomes idle.
pub const MAX_NEW_REQUESTS: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Response {
    Status(u16),
    /// 429, with this many seconds in `Retry-After`.
    RetryAfter(u32),
    Error(ErrorKind),
}

impl Response {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Status(200..300))
    }
}

/// The requests that get a [`Behavior`]'s response. All others get 200.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    AllRequests,
    RandomHalf,
    /// The requests with an event whose number is a multiple of this.
    EveryNthEvent(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Behavior {
    pub response: Response,
    pub scope: Scope,
    pub latency: Duration,
}

impl Behavior {
    pub const HEALTHY: Self = Self {
        response: Response::Status(200),
        scope: Scope::AllRequests,
        latency: Duration::ZERO,
    };
}

pub struct Request {
    pub sink_index: usize,
    pub url_version: u32,
    pub body: String,
    /// The events that `body` contains. A digest has several.
    pub event_numbers: Vec<usize>,
    pub response: Response,
    pub received_at: Instant,
    pub responded_at: Instant,
}

pub struct ReceiverState {
    rng: Rng,
    pub behaviors: [Behavior; SINK_COUNT],
    /// The requests that the oracle has not checked yet, oldest first.
    pub new_requests: Vec<Request>,
    response_times: Vec<Instant>,
}

pub struct MockReceivers(Mutex<ReceiverState>);

impl MockReceivers {
    pub fn new(rng: Rng) -> Self {
        let behaviors = [Behavior::HEALTHY; SINK_COUNT];
        let (new_requests, response_times) = Default::default();
        Self(Mutex::new(ReceiverState { rng, behaviors, new_requests, response_times }))
    }

    pub fn lock(&self) -> MutexGuard<'_, ReceiverState> {
        self.0.lock().unwrap()
    }

    /// Returns `None` if no request is in flight.
    pub fn get_time_until_next_response(&self) -> Option<Duration> {
        let (mut state, now) = (self.lock(), Instant::now());
        state.response_times.retain(|responded_at| *responded_at > now);
        state.response_times.iter().min().map(|responded_at| *responded_at - now)
    }
}

impl Transport for MockReceivers {
    fn send<'a>(
        &'a self,
        outbound: Outbound,
        _: &'a ConnectionPolicy,
        deadline: Instant,
    ) -> Pin<Box<dyn Future<Output = Result<SinkResponse, TransportError>> + Send + 'a>> {
        let Outbound::Http(request) = outbound else { panic!("expected an HTTP request") };
        let (sink_index, url_version) = parse_sink_path(request.uri().path());
        let body = String::from_utf8(request.body().to_vec()).unwrap();
        let (event_numbers, mut state) = (find_event_numbers(&body), self.lock());
        if state.new_requests.len() == MAX_NEW_REQUESTS {
            return Box::pin(std::future::pending());
        }
        let Behavior { response, scope, latency } = state.behaviors[sink_index];
        let is_in_scope = match scope {
            Scope::AllRequests => true,
            Scope::RandomHalf => state.rng.bool(),
            Scope::EveryNthEvent(n) => event_numbers.iter().any(|number| number % n == 0),
        };
        let response = if is_in_scope { response } else { Response::Status(200) };
        let received_at = Instant::now();
        let responded_at = match response {
            Response::Error(ErrorKind::Timeout) => deadline,
            _ => received_at + latency,
        };
        state.response_times.push(responded_at);
        state.new_requests.push(Request {
            sink_index,
            url_version,
            body,
            event_numbers,
            response,
            received_at,
            responded_at,
        });
        Box::pin(async move {
            if responded_at > received_at {
                sleep_until(responded_at).await;
            }
            match response {
                Response::Status(status) => Ok(SinkResponse { status, ..SinkResponse::default() }),
                Response::RetryAfter(seconds) => {
                    let headers = [(http::header::RETRY_AFTER, seconds.into())];
                    let headers = headers.into_iter().collect();
                    Ok(SinkResponse { status: 429, headers, ..SinkResponse::default() })
                }
                Response::Error(kind) => Err(TransportError::new(kind, "simulated failure")),
            }
        })
    }
}
