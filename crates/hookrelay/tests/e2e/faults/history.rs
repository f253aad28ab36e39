//! What the senders, the receiver and the final API reads observed. Nothing is read from the
//! database directly.

use std::collections::BTreeMap;

use hookrelay_model::hash_parts;

/// The receiver path of the sink that must preserve order per order key.
pub const ORDERED_PATH: &str = "/erp";

#[derive(Clone, Debug, Default)]
pub struct History {
    /// Keyed by message name, which is sent as `X-Event-Id`.
    pub sent_messages: BTreeMap<String, SentMessage>,
    /// The requests that the receiver got, in arrival order.
    pub attempts: Vec<ReceivedAttempt>,
    /// The responses of `/events/{id}/raw` at the end of the run, keyed by event id.
    pub stored_payloads: BTreeMap<String, ContentFingerprint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContentFingerprint {
    pub content_type: String,
    pub length_bytes: usize,
    pub hash: String,
}

impl ContentFingerprint {
    pub fn new(content_type: &str, body: &[u8]) -> Self {
        let hash = hex::encode(hash_parts(&[body]));
        Self { content_type: content_type.into(), length_bytes: body.len(), hash }
    }

    pub fn from_headers(headers: &http::HeaderMap, body: &[u8]) -> Self {
        Self::new(headers.get("content-type").map_or("", |value| value.to_str().unwrap()), body)
    }
}

#[derive(Clone, Debug)]
pub struct SentMessage {
    pub content: ContentFingerprint,
    /// The receiver paths that the message must be delivered to.
    pub receiver_paths: Vec<String>,
    /// The name of the previous message with the same order key, accepted before this one was sent.
    pub predecessor_name: Option<String>,
    /// Whether the server must detect a resend as a duplicate.
    pub is_deduped: bool,
    /// The event id from each success response.
    pub event_ids: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct ReceivedAttempt {
    pub message_name: String,
    pub path: String,
    pub event_id: String,
    pub delivery_id: String,
    pub content: ContentFingerprint,
    /// The `webhook-timestamp` header: when the server sent the request, in Unix seconds.
    pub signed_at_seconds: u64,
    pub outcome: AttemptOutcome,
}

/// How the receiver handled a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptOutcome {
    Accepted,
    Rejected,
    Hung,
    Reset,
}

impl History {
    pub fn iter_event_ids(&self) -> impl Iterator<Item = &String> {
        self.sent_messages.values().flat_map(|sent_message| &sent_message.event_ids)
    }

    pub fn count_attempts(&self, outcome: AttemptOutcome) -> usize {
        self.attempts.iter().filter(|attempt| attempt.outcome == outcome).count()
    }
}
