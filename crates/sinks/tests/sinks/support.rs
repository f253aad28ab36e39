use std::sync::Arc;

use bytes::Bytes;
use hookrelay_model::{Description, EventId, Payload, SettingsReader, Time, ValidationError};
use hookrelay_sinks::{Message, Outbound, OutboundEmail, Sink, SinkResponse};
use http::Request;
use serde_json::{Value, json};

pub const NOW: Time = Time(1_800_000_000_000);
pub const EVENT_ID: EventId = EventId { row_id: 0x1200, nonce: 0xabc };
pub const DELIVERY_ID: &str = "dlv_0000000000001200000000000abc";

/// Returns valid settings for `sink_type`. Every credential in them starts with `SECRET`.
pub fn build_valid_settings(sink_type: &str) -> Value {
    let (from, to) = ("Relay <relay@example.com>", ["ann@example.com", "Bo <bo@example.org>"]);
    match sink_type {
        "webhook" => json!({
            "url": "https://erp.test/hooks/SECRETpath?key=SECRETquery",
            "secret": ["SECRETnew", "SECRETold"],
            "headers": { "X-Api-Key": "SECRETheader" },
            "auth": { "bearer": "SECRETbearer" },
        }),
        "log" => json!({}),
        "discord" => json!({ "url": "https://discord.test/api/webhooks/123/SECRETtoken" }),
        "slack" => json!({ "url": "https://slack.test/services/T1/B2/SECRETtoken" }),
        "teams" => json!({ "url": "https://teams.test/invoke?sp=%2Frun&sig=SECRETsig" }),
        "mattermost" => json!({ "url": "https://me:SECRETpass@chat.test/hooks/SECRETkey" }),
        "google-chat" => {
            json!({ "url": "https://chat.test/v1/spaces/A/messages?key=SECRETkey&token=SECRETtoken" })
        }
        "telegram" => json!({ "token": "123:SECRETtoken", "chat_id": -1001234567890_i64 }),
        "ntfy" => json!({ "topic": "SECRETtopic", "token": "SECRETtoken" }),
        "gotify" => json!({ "server": "https://push.test/gotify/", "token": "SECRETtoken" }),
        "pushover" => json!({ "token": "SECRETtoken", "user": "SECRETuser" }),
        "pagerduty" => json!({ "routing_key": "SECRETkey" }),
        "matrix" => json!({ "server": "https://hs.test", "token": "SECRETtoken", "room": "!r:hs" }),
        "resend" => json!({ "token": "SECRETtoken", "from": from, "to": to }),
        "smtp" => json!({ "url": "smtp://me:SECRETpass@mail.test", "from": from, "to": to }),
        other => panic!("add settings for {other}"),
    }
}

pub fn configure_sink(sink_type: &str, table: Value) -> Result<Arc<dyn Sink>, ValidationError> {
    let mut settings = SettingsReader::new(table)?;
    let sink = hookrelay_sinks::configure_sink(sink_type, &mut settings)?;
    settings.finish().map(|()| sink)
}

/// Builds a sink from the valid settings with `overrides` applied. A null value removes its key.
pub fn build_sink_with_overrides(
    sink_type: &str,
    overrides: Value,
) -> Result<Arc<dyn Sink>, ValidationError> {
    let mut table = build_valid_settings(sink_type).as_object().unwrap().clone();
    table.extend(overrides.as_object().unwrap().clone());
    table.retain(|_, value| !value.is_null());
    configure_sink(sink_type, table.into())
}

pub fn build_sink(sink_type: &str) -> Arc<dyn Sink> {
    build_sink_with_overrides(sink_type, json!({})).unwrap()
}

pub fn list_notification_sink_types() -> impl Iterator<Item = &'static str> {
    hookrelay_sinks::list_sink_type_names()
        .filter(|name| build_sink(name).capabilities().is_notification)
}

#[derive(Clone, Debug)]
pub struct TestEvent {
    pub description: Description,
    pub payload: Payload,
    pub provider_event_id: Option<String>,
    pub templated_payload: Option<Bytes>,
    pub attempt_number: u32,
    pub generation: u32,
    pub now: Time,
}

pub fn build_event(title: &str, body: &str) -> TestEvent {
    TestEvent::from(Description {
        event_type: "issues.opened".into(),
        title: title.into(),
        body: body.into(),
        url: Some("https://example.com/issues/1".into()),
        time: Some(NOW),
        ..Description::default()
    })
}

impl From<Description> for TestEvent {
    fn from(description: Description) -> Self {
        Self {
            description,
            payload: Payload::default(),
            provider_event_id: None,
            templated_payload: None,
            attempt_number: 1,
            generation: 0,
            now: NOW,
        }
    }
}

impl TestEvent {
    pub fn render(&self, sink: &dyn Sink) -> Outbound {
        let message = Message {
            delivery_id: EVENT_ID.delivery_id(0),
            event_id: EVENT_ID,
            provider_event_id: self.provider_event_id.as_deref(),
            source_name: "repo",
            provider_name: "github",
            sink_name: "out",
            description: &self.description,
            payload: &self.payload,
            forwards_header: &|name| name != "x-private",
            templated_payload: self.templated_payload.as_ref(),
            attempt_number: self.attempt_number,
            generation: self.generation,
            now: self.now,
        };
        sink.render(&message).unwrap()
    }

    pub fn render_request(&self, sink: &dyn Sink) -> Request<Bytes> {
        let Outbound::Http(request) = self.render(sink) else { panic!("expected an HTTP request") };
        request
    }

    pub fn render_email(&self, sink: &dyn Sink) -> OutboundEmail {
        let Outbound::Email(email) = self.render(sink) else { panic!("expected an email") };
        email
    }

    /// Returns the body that a sink of `sink_type` sends, as JSON. A form or an email is converted
    /// to an object.
    pub fn render_as_json(&self, sink_type: &str) -> Value {
        match self.render(&*build_sink(sink_type)) {
            Outbound::Http(form) if sink_type == "pushover" => {
                url::form_urlencoded::parse(form.body()).collect()
            }
            Outbound::Http(request) => serde_json::from_slice(request.body()).unwrap(),
            Outbound::Email(email) => {
                let parsed_message =
                    mail_parser::MessageParser::default().parse(&email.data).unwrap();
                json!({
                    "subject": parsed_message.subject(),
                    "text": parsed_message.body_text(0),
                    "html": parsed_message.body_html(0),
                    "data": str::from_utf8(&email.data).unwrap(),
                })
            }
            Outbound::Log(line) => line.into(),
        }
    }
}

pub fn build_response(status: u16, headers: &[(&'static str, &str)], body: &str) -> SinkResponse {
    let headers =
        headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
    SinkResponse {
        status,
        headers: headers.collect(),
        body: body.to_owned().into(),
        ..SinkResponse::default()
    }
}

pub fn expect_str(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("expected a string, got {value}"))
}
