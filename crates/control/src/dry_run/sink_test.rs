//! Sends one test message to a sink, bypassing its queue. Nothing is stored or retried.

use std::{sync::Arc, time::Duration};

use hookrelay_api_types::SinkTestResult;
use hookrelay_engine::{Clock, OutboundClient, QueueControl, SendResult};
use hookrelay_model::{
    Description, ErrorKind, Grant, IdGenerator, Payload, ResponseClass, ValidationError,
};
use hookrelay_registry::Registry;
use hookrelay_sinks::{Message, Outbound};
use hookrelay_store::DefinitionKind;
use serde_json::json;

use crate::{
    authorization::principal::Principal, error::Error, history::views::build_attempt_view,
};

/// Caps the sink's timeout, because a client is waiting for the result.
const MAX_TIMEOUT: Duration = Duration::from_secs(30);
const EVENT_TYPE: &str = "hookrelay.test";
const MAX_SUGGESTION_CANDIDATES: usize = 100;

pub struct SinkTester {
    pub(crate) clock: Clock,
    pub(crate) id_generator: Arc<IdGenerator>,
    pub(crate) registry: Registry,
    pub(crate) client: OutboundClient,
    pub(crate) queue_control: Arc<QueueControl>,
}

impl SinkTester {
    pub async fn test_sink(
        &self,
        principal: &Principal,
        sink_name: &str,
    ) -> Result<SinkTestResult, Error> {
        principal.require_grant(Grant::Configure)?;
        principal.require_access(DefinitionKind::Sink, sink_name)?;
        let (snapshot, now) = (self.registry.snapshot(), self.clock.now());
        let known_names = snapshot.sinks().map(|sink| sink.config.name.as_str());
        let known_names = known_names
            .filter(|name| principal.can_access(DefinitionKind::Sink, name))
            .take(MAX_SUGGESTION_CANDIDATES);
        let compiled_sink = snapshot
            .get_sink_by_name(sink_name)
            .ok_or_else(|| ValidationError::unknown_name("sink", sink_name, known_names))?;

        let description = Description {
            event_type: EVENT_TYPE.into(),
            title: format!("Test of the sink {sink_name}"),
            body: "If you can read this, **hookrelay** can deliver here.".into(),
            time: Some(now),
            ..Description::default()
        };
        let payload = Payload {
            headers: [("content-type", "application/json")].into_iter().collect(),
            body: json!({ "type": EVENT_TYPE, "title": description.title }).to_string().into(),
            ..Payload::default()
        };
        let event_id = self.id_generator.next_event_id(self.clock.now_micros(), 1);
        let sink = &*compiled_sink.config.sink;
        let message = Message::from_relay(event_id, sink_name, &description, &payload, now);
        let outbound = sink.render(&Message { source_name: "test", ..message })?;
        if let Outbound::Log(text) = &outbound {
            tracing::info!(sink = sink_name, "delivered: {text}");
        }
        let timeout = compiled_sink.config.limits.timeout.min(MAX_TIMEOUT);
        let SendResult { attempt, classification, hint } = self
            .client
            .send_to_sink(sink, outbound, &compiled_sink.connection_policy, timeout)
            .await;
        let is_delivered = classification.response_class == ResponseClass::Delivered;
        if is_delivered {
            self.queue_control.end_waits(compiled_sink.id).await;
        }
        Ok(SinkTestResult {
            sink: sink_name.into(),
            delivered: is_delivered,
            advice: (hint.or(attempt.error_kind.map(get_transport_hint)))
                .or(get_response_hint(classification.response_class))
                .map(Into::into),
            attempt: build_attempt_view(1, &attempt, principal.has_grant(Grant::Payloads)),
        })
    }
}

fn get_transport_hint(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Dns => "Check the spelling of the host, and that the relay's machine has DNS.",
        ErrorKind::Connect => "Check the host and port, and that the service is running.",
        ErrorKind::Proxy => "Check HTTPS_PROXY, or list the host in NO_PROXY.",
        ErrorKind::Tls => "Check the scheme and port. For a private authority, set `tls.ca`.",
        ErrorKind::Timeout => {
            "Check the scheme and port, and whether a firewall blocks the connection."
        }
        ErrorKind::Network => "Check the scheme and port: the server uses a different protocol.",
        ErrorKind::Auth => "Check the sink's login, or its `auth`.",
        ErrorKind::Blocked => {
            "A private address needs a sink from the config file or an admin token."
        }
    }
}

fn get_response_hint(response_class: ResponseClass) -> Option<&'static str> {
    Some(match response_class {
        ResponseClass::Delivered => return None,
        ResponseClass::EndpointRejected => "Check the sink's address and credentials.",
        ResponseClass::PayloadRejected => {
            "The receiver rejected the message. Its response may give the reason."
        }
        _ => "The receiver is temporarily unavailable. A real delivery would be retried.",
    })
}
