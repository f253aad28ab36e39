//! The `retention` and `alerts` tables.

use std::time::Duration;

use hookrelay_model::{Interval, SettingsReader, ValidationError, declare_settings};
use serde::Deserialize;
use serde_json::Value;

/// Retention periods. `None` retains indefinitely.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    pub payload_retention: Option<Duration>,
    /// Deleting an event also deletes its payload, deliveries and attempts.
    pub event_retention: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alerts {
    pub sink_names: Vec<String>,
    pub cooldown: Duration,
    pub stale_after: Duration,
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    pub(super) struct RetentionSettings {
        #[setting(Readable)]
        payloads: Option<Interval>,
        #[setting(Public)]
        events: Option<Interval>,
    }
}

declare_settings! {
    #[derive(Default, Deserialize, schemars::JsonSchema)]
    #[serde(default)]
    pub(super) struct AlertSettings {
        #[setting(Public)]
        sinks: Vec<String>,
        #[setting(Readable)]
        cooldown: Option<Interval>,
        #[setting(Readable)]
        stale_after: Option<Interval>,
    }
}

impl Retention {
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        let reader = SettingsReader::new(table)
            .map_err(|error| error.with_hint(r#"write `{ payloads = "30d", events = "90d" }`"#))?;
        let settings: RetentionSettings = reader.take_all()?;
        let [payloads, events] =
            [settings.payloads, settings.events].map(|age| age.map(|age| age.0));
        if payloads.zip(events).is_some_and(|(payloads, events)| payloads > events) {
            let error = ValidationError::new("a payload cannot be kept longer than its event");
            return Err(error
                .with_hint("shorten `payloads`, or lengthen `events`")
                .prepend_path("payloads"));
        }
        Ok(Self { payload_retention: payloads, event_retention: events })
    }
}

impl Default for Alerts {
    fn default() -> Self {
        let (cooldown, stale_after) = (Duration::from_hours(1), Duration::from_mins(15));
        Self { sink_names: Vec::new(), cooldown, stale_after }
    }
}

impl Alerts {
    /// Does not check that `sinks` exist: they may be defined through the API, which only a running
    /// relay can see.
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        let reader = SettingsReader::new(table)
            .map_err(|error| error.with_hint(r#"write `{ sinks = ["NAME"] }`"#))?;
        let settings: AlertSettings = reader.take_all()?;
        let mut alerts = Self::default();
        for name in settings.sinks.iter().map(|name| name.trim().to_owned()) {
            if !alerts.sink_names.contains(&name) {
                alerts.sink_names.push(name);
            }
        }
        alerts.cooldown = settings.cooldown.map_or(alerts.cooldown, |cooldown| cooldown.0);
        alerts.stale_after = settings.stale_after.map_or(alerts.stale_after, |interval| interval.0);
        Ok(alerts)
    }
}
