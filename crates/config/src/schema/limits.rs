use std::time::Duration;

use hookrelay_model::{
    BoundedU32, Flag, Interval, Rate, ResponseClass, SettingsReader, ValidationError,
    declare_settings, policy::RetryPolicy,
};
use hookrelay_sinks::{Signature, SinkCapabilities};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::values::Network;

/// The concurrency, rate, timeout and retry limits of a destination queue.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub concurrency: usize,
    pub rate: Option<Rate>,
    pub timeout: Duration,
    pub retry_policy: RetryPolicy,
    /// The response statuses that make a delivery dead immediately.
    pub final_statuses: Vec<u16>,
    pub has_circuit_breaker: bool,
}

declare_settings! {
    /// The limits that a table sets explicitly.
    #[derive(Deserialize, schemars::JsonSchema)]
    pub(super) struct LimitSettings {
        #[setting(Public, grant = Configure)]
        concurrency: Option<BoundedU32<1, 10_000>>,
        #[setting(
            Public,
            grant = Configure,
            label = "Rate",
            hint = "Such as 10/s. Chat, push and email sinks default to their service’s limit.",
        )]
        #[schemars(extend("type" = ["boolean", "string"]))]
        rate: Option<Value>,
        #[setting(Public, grant = Configure, label = "Timeout", hint = "Such as 15s.")]
        timeout: Option<Interval>,
        #[setting(Public, grant = Configure)]
        retry: Option<Value>,
        #[setting(Public, grant = Configure)]
        breaker: Option<Flag>,
    }
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    pub(super) struct RetrySettings {
        #[setting(Public)]
        first: Option<Interval>,
        #[setting(Public)]
        max: Option<Interval>,
        #[setting(Public, label = "Give up after", hint = "If empty, 3d.")]
        give_up_after: Option<Interval>,
        #[setting(Public)]
        attempts: Option<BoundedU32<1, 1_000_000>>,
        #[setting(Public)]
        final_statuses: Option<Vec<BoundedU32<300, 599>>>,
    }
}

impl Limits {
    pub(super) fn defaults_for(capabilities: SinkCapabilities) -> Self {
        Self {
            concurrency: if capabilities.is_notification { 1 } else { 16 },
            rate: capabilities.rate,
            timeout: capabilities.timeout.unwrap_or(Duration::from_secs(15)),
            retry_policy: RetryPolicy::default(),
            final_statuses: Vec::new(),
            has_circuit_breaker: true,
        }
    }
}

impl LimitSettings {
    pub fn apply_defaults(self, defaults: Limits) -> Result<Limits, ValidationError> {
        let rate = match self.rate {
            None => defaults.rate,
            Some(value) if Flag::parse_bool(&value) == Some(false) => None,
            Some(rate) => Some(Rate::deserialize(rate).map_err(|error| {
                ValidationError::new(error.to_string())
                    .with_hint("for no limit, write `rate = false`")
                    .prepend_path("rate")
            })?),
        };
        let (retry_policy, final_statuses) = (self.retry.map(parse_retry_settings).transpose())
            .map_err(|error| error.prepend_path("retry"))?
            .unwrap_or((defaults.retry_policy, None));
        Ok(Limits {
            concurrency: self.concurrency.map_or(defaults.concurrency, |count| count.0 as usize),
            rate,
            timeout: self.timeout.map_or(defaults.timeout, |timeout| timeout.0),
            retry_policy,
            final_statuses: final_statuses.unwrap_or(defaults.final_statuses),
            has_circuit_breaker: self
                .breaker
                .map_or(defaults.has_circuit_breaker, |breaker| breaker.0),
        })
    }
}

/// Returns the retry policy, and `final_statuses` if it is set.
fn parse_retry_settings(table: Value) -> Result<(RetryPolicy, Option<Vec<u16>>), ValidationError> {
    let reader = SettingsReader::new(table).map_err(|error| {
        error.with_hint(r#"write `{ attempts = 5 }` or `{ give_up_after = "1d" }`"#)
    })?;
    let settings: RetrySettings = reader.take_all()?;
    let defaults = RetryPolicy::default();
    // If only one of `first` and `max` is set, the other's default is adjusted so that
    // `initial_delay <= max_delay`.
    let initial_delay = settings.first.map(|initial_delay| initial_delay.0);
    let max_delay = settings
        .max
        .map_or(defaults.max_delay.max(initial_delay.unwrap_or_default()), |max_delay| max_delay.0);
    let initial_delay = initial_delay.unwrap_or(defaults.initial_delay.min(max_delay));
    if initial_delay > max_delay {
        let error = ValidationError::new("`first` is longer than `max`");
        return Err(error.with_hint("shorten `first`, or raise `max`").prepend_path("first"));
    }
    let retry_policy = RetryPolicy {
        initial_delay,
        max_delay,
        give_up_after: settings.give_up_after.map_or(defaults.give_up_after, |limit| limit.0),
        max_attempts: settings.attempts.map(|attempts| attempts.0),
    };
    let final_statuses = (settings.final_statuses)
        .map(|statuses| statuses.iter().map(|status| status.0 as u16).collect());
    Ok((retry_policy, final_statuses))
}

/// The settings of `POST /ingest`.
#[derive(Clone, Debug, PartialEq)]
pub struct Ingest {
    pub allow_networks: Vec<IpNet>,
    pub signature: Signature,
    /// `limits.concurrency` applies to each origin.
    pub limits: Limits,
}

declare_settings! {
    #[derive(Default, Deserialize, schemars::JsonSchema)]
    #[serde(default)]
    pub(super) struct IngestSettings {
        #[setting(Public)]
        allow_networks: Vec<Network>,
        #[setting(Readable)]
        signature: Signature,
    }
}

impl Default for Ingest {
    fn default() -> Self {
        // Nobody who could correct a customer's URL or credentials is watching the relay.
        let final_statuses = (300..500)
            .filter(|status| ResponseClass::from_status(*status) == ResponseClass::EndpointRejected)
            .collect();
        let sink_limits = Limits::defaults_for(SinkCapabilities::default());
        let limits = Limits { concurrency: 64, final_statuses, ..sink_limits };
        Self { allow_networks: Vec::new(), signature: Signature::default(), limits }
    }
}

impl Ingest {
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        let mut reader = SettingsReader::new(table)?;
        let settings: IngestSettings = reader.take()?;
        let limits = reader.take::<LimitSettings>()?.apply_defaults(Self::default().limits)?;
        reader.finish()?;
        let allow_networks = settings.allow_networks.into_iter().map(|network| network.0).collect();
        Ok(Self { allow_networks, signature: settings.signature, limits })
    }
}
