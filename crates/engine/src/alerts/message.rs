//! The text and JSON payload of an alert or recovery notice.

use hookrelay_config::Config;
use hookrelay_model::{
    Description, EventId, Payload, Severity, SignalCode, SignalState, Time, policy::Notice,
};
use serde_json::json;

const DEFAULT_SUBJECT: &str = "hookrelay";

pub struct AlertMessage {
    pub event_id: EventId,
    pub topic: String,
    pub description: Description,
    pub payload: Payload,
}

impl AlertMessage {
    pub fn new(
        event_id: EventId,
        topic: &str,
        notice: Notice,
        signals: &[SignalState],
        config: &Config,
        now: Time,
    ) -> Self {
        let mut open_signals: Vec<_> = signals.iter().filter(|state| state.is_open()).collect();
        let get_priority = |code: SignalCode| (code.severity(), code == SignalCode::SinkUnhealthy);
        open_signals.sort_by_key(|state| std::cmp::Reverse(get_priority(state.signal.code)));
        let signal_lines = open_signals.iter().map(
            |SignalState { signal, occurrence_count: count, last_seen, .. }| {
                let (code, summary) = (<&str>::from(signal.code), signal.code.summary());
                format!("- `{code}`: {summary}. Count {count}, last at {last_seen}.\n")
            },
        );
        let signal_lines: String = signal_lines.collect();
        let (event_type, title, severity, body) = match (notice, open_signals.first()) {
            (Notice::Alert, Some(SignalState { signal, .. })) => {
                let subject_name = signal.sink.as_ref().or(signal.source.as_ref());
                let title = format!(
                    "{}: {}",
                    subject_name.map_or(DEFAULT_SUBJECT, |subject_name| subject_name),
                    signal.code.summary()
                );
                let body = format!("{signal_lines}\nSee `hookrelay signals`.");
                ("hookrelay.alert", title, signal.code.severity(), body)
            }
            _ => {
                let introduction = if open_signals.is_empty() {
                    "Its signals have resolved."
                } else {
                    "Still open:"
                };
                (
                    "hookrelay.recovery",
                    format!("Recovered: {topic}"),
                    Severity::Info,
                    format!("{introduction}\n\n{signal_lines}"),
                )
            }
        };

        // With `admin_listen`, the dashboard is not at the public address.
        let url = config.build_public_url("/admin/health");
        let url = url.filter(|_| config.admin_listen.is_none());
        let signal_entries = open_signals.iter().map(|SignalState { signal, occurrence_count: count, first_seen, last_seen, .. }| {
            json!({ "id": signal.id(), "code": signal.code, "source": signal.source, "sink": signal.sink,
                    "count": count, "firstSeen": first_seen, "lastSeen": last_seen })
        });
        let json = json!({ "type": event_type, "topic": topic, "title": title, "severity": severity,
                           "time": now, "signals": signal_entries.collect::<Vec<_>>() });
        Self {
            event_id,
            topic: topic.into(),
            description: Description {
                event_type: event_type.into(),
                title,
                body,
                url,
                severity,
                time: Some(now),
            },
            payload: Payload {
                headers: [("content-type", "application/json")].into_iter().collect(),
                query: String::new(),
                body: json.to_string().into(),
            },
        }
    }
}
