use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr, VariantArray};

use crate::{Severity, Time, hash_parts};

/// A condition that needs an operator's attention. It contains only names and a code, so it cannot
/// leak a secret or payload.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Signal {
    pub code: SignalCode,
    pub source: Option<String>,
    pub sink: Option<String>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    VariantArray,
    utoipa::ToSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum SignalCode {
    IngressRateLimited,
    IngressPayloadTooLarge,
    IngressAuthenticationRejected,
    IngressParseFailed,
    TemplateFailed,
    ExpressionFailed,
    OrderKeyMissing,
    SourceSilent,
    SourceMissing,
    DeliveryStale,
    DeliveryDead,
    RecipientRefused,
    SinkUnhealthy,
    SinkMissing,
    RouteMissing,
    AlertSinkMissing,
    ConfigRejected,
    DiskLow,
    RetentionFailed,
    GithubRecoveryFailed,
    StoreUnavailable,
    StoreDamaged,
    SecretsUnavailable,
}

impl SignalCode {
    pub fn severity(self) -> Severity {
        self.get_severity_and_summary().0
    }

    pub fn summary(self) -> &'static str {
        self.get_severity_and_summary().1
    }

    fn get_severity_and_summary(self) -> (Severity, &'static str) {
        use Severity::{Critical, Error, Warning};
        match self {
            Self::IngressRateLimited => (Warning, "A request exceeded the source's rate limit"),
            Self::SourceSilent => {
                (Warning, "A source has received no event for longer than expected")
            }
            Self::DeliveryStale => (Warning, "A delivery has been waiting for too long"),
            Self::DiskLow => (Warning, "The disk of the store is nearly full"),
            Self::RetentionFailed => (Error, "Retention could not remove old history"),
            Self::GithubRecoveryFailed => (Error, "Missed events cannot be recovered from GitHub"),
            Self::SecretsUnavailable => (Critical, "A stored secret cannot be decrypted"),
            Self::IngressPayloadTooLarge => (Warning, "A request exceeded the size limit"),
            Self::IngressAuthenticationRejected => (Warning, "A request failed verification"),
            Self::IngressParseFailed => {
                (Error, "An event could not be parsed, so it has the generic description")
            }
            Self::TemplateFailed => (Warning, "A template failed on an event"),
            Self::ExpressionFailed => (Warning, "An expression failed on an event"),
            Self::OrderKeyMissing => (Warning, "An event has no order key, so it is unordered"),
            Self::DeliveryDead => (Error, "A delivery failed permanently and needs a replay"),
            Self::RecipientRefused => (Error, "An email reached only some of its recipients"),
            Self::SinkUnhealthy => (Error, "A sink keeps failing, so its deliveries are delayed"),
            Self::SourceMissing => {
                (Error, "A source was removed while paused, and still has pending deliveries")
            }
            Self::SinkMissing => {
                (Error, "Deliveries are pending for a sink that is not configured")
            }
            Self::RouteMissing => {
                (Error, "Deliveries are pending that need the rules of a removed route")
            }
            Self::AlertSinkMissing => (Error, "A sink that should get alerts does not exist"),
            Self::ConfigRejected => {
                (Error, "The config file is invalid; the last valid one remains in use")
            }
            Self::StoreDamaged => (Critical, "Part of the store cannot be read"),
            Self::StoreUnavailable => (Critical, "The store cannot be written to"),
        }
    }
}

impl From<SignalCode> for Signal {
    fn from(code: SignalCode) -> Self {
        Self { code, source: None, sink: None }
    }
}

impl Signal {
    /// A stable id: the same on every node, and each time that the signal reopens.
    pub fn id(&self) -> String {
        let [source_name, sink_name] =
            [&self.source, &self.sink].map(|name| name.as_deref().unwrap_or(""));
        let parts = [self.code.into(), source_name, sink_name].map(str::as_bytes);
        format!("sig_{}", hex::encode(&hash_parts(&parts)[..6]))
    }

    /// The key that groups signals into one alert. All signals of a sink's outage have the same
    /// topic.
    pub fn topic(&self) -> String {
        use SignalCode::{DeliveryDead, DeliveryStale, SinkUnhealthy};
        let is_outage = matches!(self.code, DeliveryDead | DeliveryStale | SinkUnhealthy);
        let prefix = if is_outage { "deliveries" } else { self.code.into() };
        let source_suffix = self.source.as_ref().map(|source| format!(" from {source}"));
        let sink_suffix = self.sink.as_ref().map(|sink| format!(" to {sink}"));
        format!("{prefix}{}{}", source_suffix.unwrap_or_default(), sink_suffix.unwrap_or_default())
    }

    pub fn for_source(code: SignalCode, source_name: &str) -> Self {
        Self { code, source: Some(source_name.into()), sink: None }
    }

    pub fn for_sink(code: SignalCode, sink_name: &str) -> Self {
        Self { code, source: None, sink: Some(sink_name.into()) }
    }
}

/// A signal with its aggregated occurrences.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SignalState {
    pub signal: Signal,
    pub first_seen: Time,
    pub last_seen: Time,
    pub occurrence_count: u64,
    pub resolved_at: Option<Time>,
    pub last_acknowledgement: Option<Acknowledgement>,
}

impl SignalState {
    pub fn new(signal: Signal, seen_at: Time) -> Self {
        let (resolved_at, last_acknowledgement) = (None, None);
        Self {
            signal,
            first_seen: seen_at,
            last_seen: seen_at,
            occurrence_count: 0,
            resolved_at,
            last_acknowledgement,
        }
    }

    pub fn is_open(&self) -> bool {
        self.resolved_at.is_none()
    }

    /// Returns the last acknowledgement, unless the signal has occurred again since.
    pub fn acknowledgement(&self) -> Option<&Acknowledgement> {
        self.last_acknowledgement
            .as_ref()
            .filter(|acknowledgement| acknowledgement.at >= self.last_seen)
    }

    pub fn needs_attention(&self) -> bool {
        self.is_open() && self.acknowledgement().is_none()
    }
}

/// An operator's confirmation that a signal or a dead delivery needs no further action.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Acknowledgement {
    pub reason: AcknowledgementReason,
    pub note: Option<String>,
    pub by: String,
    pub at: Time,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    EnumString,
    IntoStaticStr,
    utoipa::ToSchema,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[schema(as = Disposition)]
pub enum AcknowledgementReason {
    Recovered,
    Obsolete,
    AcceptedLoss,
}
