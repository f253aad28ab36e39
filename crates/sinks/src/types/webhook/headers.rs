//! The headers that describe a delivery. Many values come from the incoming request, so all are
//! sanitized.

use hookrelay_model::hash_parts;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{CONTENT_ENCODING, CONTENT_TYPE},
};
use percent_encoding::{CONTROLS, utf8_percent_encode};

use crate::Message;

/// Receivers reject requests whose headers exceed about 8 KB in total.
const MAX_VALUE_BYTES: usize = 256;
const MAX_LONG_VALUE_BYTES: usize = 2048;
const MAX_FORWARDED_BYTES: usize = 3072;

static WEBHOOK_ID: HeaderName = HeaderName::from_static("webhook-id");
static IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
static DELIVERY_ID: HeaderName = HeaderName::from_static("x-hookrelay-delivery-id");
static EVENT_ID: HeaderName = HeaderName::from_static("x-hookrelay-event-id");
static PROVIDER_EVENT_ID: HeaderName = HeaderName::from_static("x-event-id");
static EVENT_SOURCE: HeaderName = HeaderName::from_static("x-event-source");
static EVENT_TYPE: HeaderName = HeaderName::from_static("x-event-type");
static DELIVERY_ATTEMPT: HeaderName = HeaderName::from_static("x-delivery-attempt");
static EVENT_QUERY: HeaderName = HeaderName::from_static("x-event-query");

pub static RESERVED_HEADERS: [&HeaderName; 9] = [
    &WEBHOOK_ID,
    &IDEMPOTENCY_KEY,
    &DELIVERY_ID,
    &EVENT_ID,
    &PROVIDER_EVENT_ID,
    &EVENT_SOURCE,
    &EVENT_TYPE,
    &DELIVERY_ATTEMPT,
    &EVENT_QUERY,
];

/// Whether `name` is a framing or hop-by-hop header, which only the transport may set.
pub fn is_transport_header(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "connection"
            | "content-encoding"
            | "content-length"
            | "expect"
            | "host"
            | "keep-alive"
            | "proxy-authorization"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    )
}

pub fn insert_delivery_headers(message: &Message<'_>, delivery_id: &str, headers: &mut HeaderMap) {
    let delivery_id_value = sanitize_header_value(delivery_id, MAX_VALUE_BYTES);
    let event_id_value = sanitize_header_value(&message.event_id.to_string(), MAX_VALUE_BYTES);
    let provider_event_id = message.provider_event_id.filter(|id| !id.trim().is_empty());
    headers.insert(&WEBHOOK_ID, delivery_id_value.clone());
    headers.insert(&IDEMPOTENCY_KEY, delivery_id_value.clone());
    headers.insert(&DELIVERY_ID, delivery_id_value);
    headers.insert(
        &PROVIDER_EVENT_ID,
        provider_event_id.map_or_else(
            || event_id_value.clone(),
            |id| sanitize_header_value(id, MAX_VALUE_BYTES),
        ),
    );
    headers.insert(&EVENT_ID, event_id_value);
    headers.insert(&EVENT_SOURCE, sanitize_header_value(message.source_name, MAX_VALUE_BYTES));
    headers.insert(
        &EVENT_TYPE,
        sanitize_header_value(&message.description.event_type, MAX_VALUE_BYTES),
    );
    headers.insert(&DELIVERY_ATTEMPT, message.attempt_number.into());
}

/// Forwards the provider's headers. If `sends_original_body`, also forwards the content type and
/// encoding.
pub fn forward_payload_headers(
    message: &Message<'_>,
    sends_original_body: bool,
    headers: &mut HeaderMap,
) {
    let mut remaining_bytes = MAX_FORWARDED_BYTES;
    for (name, value) in message.payload.headers.iter() {
        match name {
            "content-type" | "content-encoding" if !sends_original_body => {}
            "content-type" if headers.contains_key(CONTENT_TYPE) => {}
            "content-type" => drop(
                headers.insert(CONTENT_TYPE, sanitize_header_value(value, MAX_LONG_VALUE_BYTES)),
            ),
            "content-encoding" => drop(
                headers.insert(CONTENT_ENCODING, sanitize_header_value(value, MAX_VALUE_BYTES)),
            ),
            _ if (message.forwards_header)(name) => {
                let value = sanitize_header_value(value, MAX_LONG_VALUE_BYTES);
                // Each header counts as at least 64 bytes, which also limits the number of headers.
                let counted_bytes = (name.len() + value.len()).max(64);
                if let (Ok(name), Some(bytes_after_header)) =
                    (name.parse(), remaining_bytes.checked_sub(counted_bytes))
                    && !is_transport_header(&name)
                {
                    remaining_bytes = bytes_after_header;
                    headers.append(name, value);
                }
            }
            _ => {}
        }
    }
    // A `payload` template may withhold what the query contains.
    if sends_original_body && !message.payload.query.is_empty() {
        headers.insert(
            &EVENT_QUERY,
            sanitize_header_value(&message.payload.query, MAX_LONG_VALUE_BYTES),
        );
    }
}

/// Percent-encodes everything except printable ASCII. Text longer than `max_bytes` is truncated and
/// suffixed with its hash, so that long ids stay distinct.
fn sanitize_header_value(text: &str, max_bytes: usize) -> HeaderValue {
    let text = text.trim_ascii();
    let prefix = &text[..text.floor_char_boundary(max_bytes + 4)];
    let mut encoded: std::borrow::Cow<str> = utf8_percent_encode(prefix, CONTROLS).into();
    if encoded.len() > max_bytes {
        let hash = hex::encode(&hash_parts(&[text.as_bytes()])[..8]);
        let mut end = max_bytes - hash.len() - 1;
        end = encoded[end - 2..end].find('%').map_or(end, |offset| end - 2 + offset);
        encoded = format!("{}~{hash}", &encoded[..end]).into();
    }
    HeaderValue::from_str(&encoded).unwrap_or(HeaderValue::from_static(""))
}
