//! A sink with its id, connection policy and metrics.

use std::sync::Arc;

use hookrelay_config::SinkConfig;
use hookrelay_model::{SinkId, policy::AddressFilter};
use hookrelay_sinks::SinkCapabilities;
use hookrelay_transport::ConnectionPolicy;

use crate::metrics::SinkMetrics;

pub struct CompiledSink {
    pub id: SinkId,
    pub config: Arc<SinkConfig>,
    pub capabilities: SinkCapabilities,
    pub connection_policy: ConnectionPolicy,
    pub metrics: Arc<SinkMetrics>,
}

impl CompiledSink {
    /// Fails if the sink's TLS settings are invalid.
    pub(crate) fn new(
        id: SinkId,
        config: Arc<SinkConfig>,
        address_filter: AddressFilter,
    ) -> Result<Self, String> {
        let connection_policy = ConnectionPolicy::new(address_filter, config.sink.connection())?;
        let capabilities = config.sink.capabilities();
        Ok(Self { id, config, capabilities, connection_policy, metrics: Arc::default() })
    }

    /// Builds a sink for routing without sending. It needs no store.
    pub fn for_dry_run(config: Arc<SinkConfig>) -> Self {
        Self {
            id: SinkId::INGEST,
            capabilities: config.sink.capabilities(),
            config,
            connection_policy: ConnectionPolicy::for_dry_run(),
            metrics: Arc::default(),
        }
    }

    pub fn to_route_target(&self) -> RouteTarget {
        RouteTarget {
            id: self.id,
            sends_raw_payload: self.capabilities.sends_raw_payload,
            is_notification: self.capabilities.is_notification,
        }
    }

    /// Returns whether the sink may connect to private addresses.
    pub(crate) fn is_trusted(&self) -> bool {
        self.connection_policy.address_filter == AddressFilter::Trusted
    }
}

/// The properties of a route's sink that affect routing.
#[derive(Clone, Copy)]
pub struct RouteTarget {
    pub id: SinkId,
    /// Whether the sink gets the payload instead of the description. It then also gets events that
    /// their provider marks as not worth a notification.
    pub sends_raw_payload: bool,
    /// Whether the sink is chat, push or email, where critical events are sent first.
    pub is_notification: bool,
}

impl RouteTarget {
    /// Returns the target for a sink that was removed from the config file. Its type is unknown, so
    /// every event gets a delivery, which stays pending until the sink is defined again.
    pub(crate) fn for_missing_sink(id: SinkId) -> Self {
        Self { id, sends_raw_payload: true, is_notification: false }
    }
}
