//! Generates messages deterministically from the seed, the sender id and the sequence number.

use bytes::Bytes;
use fastrand::Rng;

use super::history::{ContentFingerprint, ORDERED_PATH, SentMessage};

const JSON_CONTENT_TYPE: &str = "application/json";
const CUSTOMER_COUNT: u64 = 12;

/// The source that a sender posts to. The variant names are the source names in
/// `deployment::build_config`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SourceKind {
    /// Routed to one ordered and one unordered sink. Each sender has its own order key.
    Orders,
    /// Routed to two unordered sinks.
    News,
    /// Routed to one sink, without deduplication.
    Ticks,
    /// Large incompressible bodies that fill the disk.
    Bulk,
    /// Sent to `/ingest`.
    Ingest,
}

pub struct Message {
    pub name: String,
    pub content_type: &'static str,
    pub body: Bytes,
    pub receiver_paths: Vec<String>,
    predecessor_name: Option<String>,
    source_kind: SourceKind,
}

impl Message {
    pub fn new(seed: u64, source_kind: SourceKind, sender_id: u64, sequence_number: u64) -> Self {
        let rng =
            &mut Rng::with_seed(Rng::with_seed(seed).u64(..) ^ (sender_id << 48) ^ sequence_number);
        let (content_type, body) = match source_kind {
            SourceKind::Bulk => ("application/zip", generate_bytes(rng, 1 << 20)),
            SourceKind::Ingest => {
                (JSON_CONTENT_TYPE, generate_with_random_size(rng, generate_json))
            }
            _ => generate_body(rng),
        };
        let receiver_paths = match source_kind {
            SourceKind::Orders => vec![ORDERED_PATH.into(), "/audit".into()],
            SourceKind::News => vec!["/audit".into(), "/archive".into()],
            SourceKind::Ticks | SourceKind::Bulk => vec!["/archive".into()],
            SourceKind::Ingest => vec![format!("/customers/{}", rng.u64(..CUSTOMER_COUNT))],
        };
        let format_name =
            |sequence_number| format!("{source_kind:?}-{sender_id}-{sequence_number}");
        let predecessor_name = sequence_number
            .checked_sub(1)
            .filter(|_| source_kind == SourceKind::Orders)
            .map(format_name);
        Self {
            name: format_name(sequence_number),
            content_type,
            body: body.into(),
            receiver_paths,
            predecessor_name,
            source_kind,
        }
    }

    pub fn to_sent_message(&self) -> SentMessage {
        SentMessage {
            content: ContentFingerprint::new(self.content_type, &self.body),
            receiver_paths: self.receiver_paths.clone(),
            predecessor_name: self.predecessor_name.clone(),
            is_deduped: self.source_kind != SourceKind::Ticks,
            event_ids: Vec::new(),
        }
    }
}

fn generate_body(rng: &mut Rng) -> (&'static str, Vec<u8>) {
    match rng.u8(..20) {
        0 => ("text/plain", Vec::new()),
        1 => (
            "text/plain; charset=latin1",
            generate_with_random_size(rng, |_, size_bytes| vec![0xe9; size_bytes]),
        ),
        2 => (
            JSON_CONTENT_TYPE,
            generate_with_random_size(rng, |rng, size_bytes| {
                generate_json(rng, size_bytes).split_off(1)
            }),
        ),
        3..=7 => ("application/octet-stream", generate_with_random_size(rng, generate_bytes)),
        _ => (JSON_CONTENT_TYPE, generate_with_random_size(rng, generate_json)),
    }
}

/// Calls `generate` with a log-uniform size in bytes: under 32 KiB in 99% of calls, otherwise up to
/// 2 MiB.
fn generate_with_random_size(rng: &mut Rng, generate: fn(&mut Rng, usize) -> Vec<u8>) -> Vec<u8> {
    let exponent = if rng.u8(..100) == 0 { rng.u32(15..21) } else { rng.u32(2..15) };
    let size_bytes = rng.usize(1 << exponent..2 << exponent);
    generate(rng, size_bytes)
}

fn generate_bytes(rng: &mut Rng, size_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; size_bytes];
    rng.fill(&mut bytes);
    bytes
}

/// Returns compressible JSON with whitespace, escapes and numbers that would change if it were
/// parsed and serialized again.
fn generate_json(rng: &mut Rng, size_bytes: usize) -> Vec<u8> {
    let mut text = format!(r#"{{"type":"order.paid",  "total":{}.10,"items":["#, rng.u128(..));
    while text.len() < size_bytes {
        let (sku, count) = (rng.u16(..), rng.u8(1..9));
        text += &format!(r#"{{"sku":"A-{sku}","name":"Cr\u00e8me brûlée","count":{count}}},"#);
    }
    (text + "null]}").into()
}
