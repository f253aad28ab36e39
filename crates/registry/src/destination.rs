//! What the engine needs to send to the destination of one queue.

use std::time::Duration;

use hookrelay_config::Limits;
use hookrelay_model::policy::FlowControlSettings;
use hookrelay_transport::ConnectionPolicy;

use crate::{CompiledSink, metrics::SinkMetrics};

/// How long a sink's circuit breaker may stay open before its pending deliveries become dead.
const MAX_SINK_OUTAGE: Duration = Duration::from_hours(30 * 24);

/// A configured sink, or a URL of `/ingest`.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The sink name in signals, metrics and lists.
    pub name: &'a str,
    pub limits: &'a Limits,
    pub connection_policy: &'a ConnectionPolicy,
    pub metrics: &'a SinkMetrics,
    /// `None` if each event contains its own URL and secret.
    pub sink: Option<&'a CompiledSink>,
    /// How long the circuit breaker may stay open before the pending deliveries become dead.
    pub max_outage: Duration,
}

impl<'a> Destination<'a> {
    pub(crate) fn from_sink(sink: &'a CompiledSink) -> Self {
        Self {
            name: &sink.config.name,
            limits: &sink.config.limits,
            connection_policy: &sink.connection_policy,
            metrics: &sink.metrics,
            sink: Some(sink),
            max_outage: MAX_SINK_OUTAGE,
        }
    }

    /// Returns whether a person reads the messages: chat, push or email.
    pub fn is_notification(&self) -> bool {
        self.sink.is_some_and(|sink| sink.capabilities.is_notification)
    }

    pub fn build_flow_settings(&self, is_paused: bool) -> FlowControlSettings {
        FlowControlSettings {
            rate: self.limits.rate,
            retry_policy: self.limits.retry_policy,
            outage_limit: self.limits.has_circuit_breaker.then_some(self.max_outage),
            is_paused,
        }
    }
}
