//! A mock receiver that records each request in the history and fails on demand.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;

use super::{
    history::{AttemptOutcome, ContentFingerprint, ReceivedAttempt},
    senders::TrafficState,
};
use crate::harness::{MockReceiver, MockResponse, wait_until};

/// Requests per up or down phase of `FailureMode::Flap`: enough consecutive rejections to open one
/// or two circuit breakers.
const FLAP_PHASE_REQUEST_COUNT: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureMode {
    Hang,
    Reset,
    Flap,
}

pub struct FaultyReceiver {
    pub mock: MockReceiver,
    traffic: Arc<Mutex<TrafficState>>,
}

impl FaultyReceiver {
    pub async fn start(traffic: &Arc<Mutex<TrafficState>>) -> Self {
        let receiver = Self { mock: MockReceiver::start().await, traffic: traffic.clone() };
        receiver.set_outcomes(|| AttemptOutcome::Accepted);
        receiver
    }

    /// Sets the function that chooses the outcome of each subsequent request.
    pub fn set_outcomes(
        &self,
        mut choose_outcome: impl FnMut() -> AttemptOutcome + Send + 'static,
    ) {
        let traffic = self.traffic.clone();
        self.mock.clear_requests();
        self.mock.respond_with(move |request| {
            let (outcome, attempts) = (choose_outcome(), &mut traffic.lock().history.attempts);
            attempts.push(ReceivedAttempt {
                message_name: request.header("x-event-id").into(),
                path: request.path.split('?').next().unwrap().into(),
                event_id: request.header("x-hookrelay-event-id").into(),
                delivery_id: request.header("webhook-id").into(),
                content: ContentFingerprint::from_headers(&request.headers, &request.body),
                signed_at_seconds: request.header("webhook-timestamp").parse().unwrap(),
                outcome,
            });
            match outcome {
                // The delay keeps attempts in flight, so that a kill can interrupt them.
                AttemptOutcome::Accepted => {
                    MockResponse { delay: Duration::from_millis(2), ..200.into() }
                }
                AttemptOutcome::Rejected => {
                    [503, 500, 503, 429, 502, 408][attempts.len() % 6].into()
                }
                AttemptOutcome::Hung | AttemptOutcome::Reset => {
                    MockResponse { delay: Duration::from_hours(24), ..0.into() }
                }
            }
        });
    }

    /// Fails requests according to `failure_mode` until the mode's failure count is reached, then
    /// accepts all requests again.
    pub async fn inject_failures(&self, failure_mode: FailureMode, mut rng: Rng) {
        let (outcome, failure_count) = match failure_mode {
            FailureMode::Hang => (AttemptOutcome::Hung, 10),
            FailureMode::Reset => (AttemptOutcome::Reset, 20),
            FailureMode::Flap => (AttemptOutcome::Rejected, 3 * FLAP_PHASE_REQUEST_COUNT),
        };
        let count_failures = || self.traffic.lock().history.count_attempts(outcome);
        let (target_count, mut request_numbers) = (count_failures() + failure_count, 0..);
        self.set_outcomes(move || {
            let is_down =
                (request_numbers.next().unwrap() / FLAP_PHASE_REQUEST_COUNT).is_multiple_of(2);
            let should_fail =
                if failure_mode == FailureMode::Flap { is_down } else { rng.u8(..3) == 0 };
            if should_fail { outcome } else { AttemptOutcome::Accepted }
        });
        wait_until(&format!("enough requests to fail with {failure_mode:?}"), async || {
            if failure_mode == FailureMode::Reset {
                self.mock.reset_connections();
            }
            (count_failures() >= target_count).then_some(())
        })
        .await;
        self.set_outcomes(|| AttemptOutcome::Accepted);
    }
}
