//! Sends one request through the transport, and turns the response into an attempt record.

use std::{sync::Arc, time::Duration};

use hookrelay_model::{Attempt, ResponseClass};
use hookrelay_sinks::{Classification, Outbound, Sink, SinkResponse};
use hookrelay_transport::{
    ConnectionPolicy, ResponseSizeLimit, Transport, TransportError, redact_and_truncate,
};
use tokio::time::Instant;

use crate::clock::Clock;

/// The result of one request to a sink.
pub struct SendResult {
    /// The attempt record, with the sink's secrets redacted.
    pub attempt: Attempt,
    pub classification: Classification,
    /// How to correct the failure, if the request failed and the sink recognises the response.
    pub hint: Option<&'static str>,
}

#[derive(Clone)]
pub struct OutboundClient {
    pub(crate) transport: Arc<dyn Transport>,
    pub(crate) clock: Clock,
}

impl OutboundClient {
    /// Sends `request` to a third-party API. Fails if the response body exceeds
    /// `max_response_bytes`.
    pub async fn send_api_request(
        &self,
        mut request: http::Request<bytes::Bytes>,
        policy: &ConnectionPolicy,
        timeout: Duration,
        max_response_bytes: usize,
    ) -> Result<SinkResponse, TransportError> {
        request.extensions_mut().insert(ResponseSizeLimit(max_response_bytes));
        self.transport.send(Outbound::Http(request), policy, Instant::now() + timeout).await
    }

    pub async fn send_to_sink(
        &self,
        sink: &dyn Sink,
        outbound: Outbound,
        policy: &ConnectionPolicy,
        timeout: Duration,
    ) -> SendResult {
        let (started_at, start_instant) = (self.clock.now(), Instant::now());
        let protocol = match outbound {
            Outbound::Http(_) => Some("HTTP"),
            Outbound::Email(_) => Some("SMTP"),
            Outbound::Log(_) => None,
        };
        let result = self.transport.send(outbound, policy, start_instant + timeout).await;
        let attempt =
            Attempt { started_at, duration: start_instant.elapsed(), ..Attempt::default() };
        let response = match result {
            Ok(response) => response,
            Err(TransportError { kind, message }) => {
                let error = Some(redact_and_truncate(message.as_bytes(), sink.secrets()));
                let attempt = Attempt { error_kind: Some(kind), error, ..attempt };
                return SendResult {
                    attempt,
                    classification: ResponseClass::Unreachable.into(),
                    hint: None,
                };
            }
        };
        let classification = sink.classify(&response, self.clock.now());
        let has_failed = classification.response_class != ResponseClass::Delivered;
        let hint = has_failed.then(|| sink.get_hint(&response)).flatten();
        let error = protocol.filter(|_| has_failed).map(|protocol| match hint {
            Some(hint) => format!("{protocol} {}: {hint}", response.status),
            None => format!("{protocol} {}", response.status),
        });
        let response_body = (!response.body.is_empty())
            .then(|| redact_and_truncate(&response.body, sink.secrets()));
        // An email that only some recipients accepted counts as delivered, and also records an
        // error.
        let error = error.or_else(|| {
            Some(redact_and_truncate(response.partial_failure.as_ref()?.as_bytes(), sink.secrets()))
        });
        let status_code = protocol.map(|_| response.status);
        SendResult {
            attempt: Attempt { status_code, error, response_body, ..attempt },
            classification,
            hint,
        }
    }
}
