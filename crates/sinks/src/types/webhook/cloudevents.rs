//! `format = "cloudevents"`: the description of an event as a structured CloudEvent.

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::Message;

pub const CONTENT_TYPE: &str = "application/cloudevents+json";
const URN_ENCODE_SET: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub fn build_envelope(message: &Message<'_>) -> Bytes {
    let description = message.description;
    let mut data = json!({
        "title": description.title,
        "body": description.body,
        "severity": description.severity,
        "source": message.provider_name,
        "subscription": message.source_name,
        "eventId": message.event_id,
        "sinkName": message.sink_name,
        "generation": message.generation,
        "attempt": message.attempt_number,
    });
    if let Some(url) = &description.url {
        data["url"] = url.as_str().into();
    }
    // CloudEvents requires a non-empty type without control characters.
    let event_type = description.event_type.replace(char::is_control, "");
    let provider = utf8_percent_encode(message.provider_name, URN_ENCODE_SET);
    let mut envelope = json!({
        "specversion": "1.0",
        "id": message.delivery_id,
        "source": format!("urn:hookrelay:source:{provider}"),
        "type": if event_type.trim().is_empty() { "event" } else { &event_type },
        "time": message.event_time(),
        "subject": message.source_name,
    });
    envelope["data"] = data;
    envelope.to_string().into()
}
