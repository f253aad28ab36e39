//! Health, signals and rejected requests.

use hookrelay_model::{Acknowledgement, Severity, SignalCode, SignalState, Time};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::deliveries::DeliveryTotals;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = Health)]
pub struct HealthView {
    pub totals: DeliveryTotals,
    /// When the oldest pending delivery was stored.
    pub oldest_pending_at: Option<Time>,
    /// The open signals.
    pub signals: Vec<SignalView>,
    pub alert_sinks: Vec<String>,
    /// The last alert of each topic, latest first.
    pub alerts: Vec<AlertView>,
    pub sources: Vec<SourceHealthView>,
    pub sinks: Vec<SinkHealthView>,
    pub retention: RetentionView,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct AlertView {
    /// The key that groups the signals of one alert.
    pub topic: String,
    pub alerted_at: Time,
    /// Whether the signals of this topic have resolved.
    pub recovered: bool,
    /// The reason that the alert was not delivered to any sink.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SourceHealth)]
pub struct SourceHealthView {
    pub name: String,
    pub paused: bool,
    pub last_event_at: Option<Time>,
    /// The number of this source's requests in the quarantine.
    pub rejected: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = SinkHealth)]
pub struct SinkHealthView {
    pub name: String,
    pub paused: bool,
    /// Whether the circuit breaker is open, as reported by the `sink-unhealthy` signal. For
    /// `ingest`, whether it is open for any URL.
    pub breaker_open: bool,
    pub last_success_at: Option<Time>,
    /// The number of pending deliveries.
    pub pending: u64,
    pub oldest_pending_at: Option<Time>,
}

/// Retention periods. Null means no limit.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RetentionView {
    /// How long payloads are kept.
    pub payloads: Option<String>,
    /// How long events are kept.
    pub events: Option<String>,
    pub last_run_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SignalStatus {
    Open,
    Resolved,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SignalView {
    pub id: String,
    pub code: SignalCode,
    pub severity: Severity,
    pub summary: String,
    pub source: Option<String>,
    pub sink: Option<String>,
    pub status: SignalStatus,
    pub count: u64,
    pub first_seen: Time,
    pub last_seen: Time,
    pub resolved_at: Option<Time>,
    /// Reset to null when the signal recurs.
    pub acknowledgement: Option<Acknowledgement>,
}

impl From<SignalState> for SignalView {
    fn from(state: SignalState) -> Self {
        let code = state.signal.code;
        Self {
            id: state.signal.id(),
            code,
            severity: code.severity(),
            summary: code.summary().into(),
            status: if state.is_open() { SignalStatus::Open } else { SignalStatus::Resolved },
            count: state.occurrence_count,
            first_seen: state.first_seen,
            last_seen: state.last_seen,
            resolved_at: state.resolved_at,
            acknowledgement: state.acknowledgement().cloned(),
            source: state.signal.source,
            sink: state.signal.sink,
        }
    }
}

#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct SignalQuery {
    #[param(inline)]
    pub status: Option<SignalStatus>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = RejectedView)]
pub struct RejectedRequestView {
    pub id: String,
    pub source: String,
    pub received_at: Time,
    /// The client's IP address.
    pub address: String,
    /// The reason that the last verification failed.
    pub reason: String,
}
