//! Identifiers. Event and delivery ids are ordered by time, so that each insert is an append.

use std::{
    fmt,
    str::FromStr,
    sync::atomic::{AtomicI64, AtomicU8, Ordering::Relaxed},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Time, hash_parts};

/// A row id is 51 bits of microseconds since 2025, 4 bits of sequence and 8 bits of node number.
const EPOCH_MICROS: i64 = 1_735_689_600_000_000;
const SEQUENCE_BITS: u32 = 4;
const NODE_BITS: u32 = 8;
const NONCE_LIMIT: i64 = 1 << 47;

macro_rules! define_public_id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name {
            /// The primary key in the store.
            pub row_id: i64,
            /// Random, so that two installations never generate the same id.
            pub nonce: i64,
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, concat!($prefix, "{:016x}{:012x}"), self.row_id, self.nonce)
            }
        }

        impl FromStr for $name {
            type Err = &'static str;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                let (row_id, nonce) = text
                    .strip_prefix($prefix)
                    .and_then(parse_id_digits)
                    .ok_or(concat!("expected an id that starts with ", $prefix))?;
                Ok(Self { row_id, nonce })
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

define_public_id!(EventId, "evt_");
define_public_id!(
    /// The same on every attempt and replay.
    DeliveryId,
    "dlv_"
);

fn parse_id_digits(digits: &str) -> Option<(i64, i64)> {
    if digits.len() != 28 || !digits.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    let (row_id, nonce) = digits.split_at(16);
    Some((i64::from_str_radix(row_id, 16).ok()?, i64::from_str_radix(nonce, 16).ok()?))
}

impl EventId {
    /// The id of the event's delivery at `index`. Delivery row ids count up from the event's, so
    /// looking them up needs no database index.
    pub fn delivery_id(self, index: usize) -> DeliveryId {
        DeliveryId {
            row_id: self.row_id.saturating_add((index as i64) << NODE_BITS),
            nonce: self.nonce,
        }
    }

    /// Upper bound for the delivery row ids of the event `row_id`.
    pub fn max_delivery_row_id(row_id: i64) -> i64 {
        const MAX_DELIVERIES_PER_EVENT: i64 = 1 << 18;
        row_id.saturating_add(MAX_DELIVERIES_PER_EVENT << NODE_BITS)
    }

    /// The time at which `row_id` was generated.
    pub fn time_from_row_id(row_id: i64) -> Time {
        Time(((row_id >> NODE_BITS >> SEQUENCE_BITS) + EPOCH_MICROS) / 1000)
    }

    /// Lower bound for the row ids of events received at or after `time`.
    pub fn min_row_id_at(time: Time) -> i64 {
        micros_to_tick(time.0.saturating_mul(1000)) << NODE_BITS
    }
}

/// Returns the first tick of `unix_micros`. A tick is a row id without its node number.
fn micros_to_tick(unix_micros: i64) -> i64 {
    unix_micros.saturating_sub(EPOCH_MICROS).clamp(0, (1 << 51) - 1) << SEQUENCE_BITS
}

/// Generates strictly increasing ids, even if the clock goes backwards.
#[derive(Debug, Default)]
pub struct IdGenerator {
    next_tick: AtomicI64,
    node_number: AtomicU8,
}

impl IdGenerator {
    /// Makes subsequent ids contain `node_number` and be greater than `max_row_id`.
    pub fn resume(&self, node_number: u8, max_row_id: i64) {
        self.node_number.store(node_number, Relaxed);
        self.next_tick.fetch_max((max_row_id >> NODE_BITS) + 1, Relaxed);
    }

    pub fn node_number(&self) -> u8 {
        self.node_number.load(Relaxed)
    }

    /// Reserves row ids for one event and its `delivery_count` deliveries.
    pub fn next_event_id(&self, unix_micros: i64, delivery_count: usize) -> EventId {
        self.next_tick.fetch_max(micros_to_tick(unix_micros), Relaxed);
        let tick = self.next_tick.fetch_add(delivery_count.max(1) as i64, Relaxed);
        let row_id = tick << NODE_BITS | i64::from(self.node_number.load(Relaxed));
        EventId { row_id, nonce: fastrand::i64(0..NONCE_LIMIT) }
    }
}

/// A source's id. It does not change when the source is renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SourceId(pub i64);

/// A sink's id. It does not change when the sink is renamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SinkId(pub i64);

impl SourceId {
    /// The pseudo-source of `/ingest` events.
    pub const INGEST: Self = Self(0);
}

impl SinkId {
    /// The pseudo-sink of `/ingest` deliveries, each of which has its own URL.
    pub const INGEST: Self = Self(0);
}

/// Identifies a destination queue: one sink, or one `/ingest` URL. The high bits of a URL's id are
/// its shard, so the queues of a shard form a contiguous range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QueueId(pub i64);

/// Identifies the queues that one node leases together. There are 256 shards, however many
/// destinations there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(pub i64);

const URL_QUEUE_FLAG: i64 = 1 << 62;
const URL_HASH_BITS: u32 = 56;
const URL_HASH_MASK: i64 = (1 << URL_HASH_BITS) - 1;
const URL_SHARD_COUNT: u8 = 16;
const SINK_SHARD_COUNT: i64 = 240;

/// Destinations of different kinds share no limit, so that one kind cannot starve another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DestinationKind {
    /// A sink that an operator defined.
    Sink,
    /// A URL that was given to `/ingest`.
    Url,
}

impl DestinationKind {
    pub const ALL: [Self; 2] = [Self::Sink, Self::Url];

    pub fn queue_ids(self) -> std::ops::RangeInclusive<QueueId> {
        match self {
            Self::Sink => QueueId(0)..=QueueId(URL_QUEUE_FLAG - 1),
            Self::Url => QueueId(URL_QUEUE_FLAG)..=QueueId(i64::MAX),
        }
    }
}

impl QueueId {
    pub fn from_url(url: &url::Url) -> Self {
        let [origin_hash, ..] = hash_parts(&[url.origin().ascii_serialization().as_bytes()]);
        let [a, b, c, d, e, f, g, ..] = hash_parts(&[url.as_str().as_bytes()]);
        Self(
            URL_QUEUE_FLAG
                | i64::from_be_bytes([origin_hash % URL_SHARD_COUNT, a, b, c, d, e, f, g]),
        )
    }

    pub fn kind(self) -> DestinationKind {
        if self.0 < URL_QUEUE_FLAG { DestinationKind::Sink } else { DestinationKind::Url }
    }

    /// The sink under which the queue's deliveries are listed, paused and counted.
    pub fn sink_id(self) -> SinkId {
        match self.kind() {
            DestinationKind::Sink => SinkId(self.0),
            DestinationKind::Url => SinkId::INGEST,
        }
    }

    pub fn shard_id(self) -> ShardId {
        ShardId(match self.kind() {
            // Sink ids are sequential, so the first 240 sinks each have their own shard.
            DestinationKind::Sink => (self.0 - 1) % SINK_SHARD_COUNT + 1,
            DestinationKind::Url => self.0 & !URL_HASH_MASK,
        })
    }
}

impl From<SinkId> for QueueId {
    fn from(sink_id: SinkId) -> Self {
        Self(sink_id.0)
    }
}

impl ShardId {
    pub fn list_all() -> Vec<Self> {
        let url_shard_ids = (0..URL_SHARD_COUNT)
            .map(|shard_index| URL_QUEUE_FLAG | i64::from(shard_index) << URL_HASH_BITS);
        (1..=SINK_SHARD_COUNT).chain(url_shard_ids).map(Self).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_MICROS: i64 = 1_800_000_000_000_000;

    #[test]
    fn ids_increase_when_clock_stalls_or_goes_backwards() {
        let generator = IdGenerator::default();
        let first_id = generator.next_event_id(NOW_MICROS, 40);
        let second_id = generator.next_event_id(NOW_MICROS - 60_000_000, 1);
        assert!(first_id.delivery_id(39).row_id < second_id.row_id);
        assert!(EventId::min_row_id_at(Time(NOW_MICROS / 1000)) <= first_id.row_id);

        let restarted_generator = IdGenerator::default();
        restarted_generator.resume(3, second_id.row_id);
        assert!(restarted_generator.next_event_id(0, 1).row_id > second_id.row_id);
    }

    #[test]
    fn id_round_trips_through_string() {
        let id = IdGenerator::default().next_event_id(NOW_MICROS, 1);
        assert_eq!(id.to_string().parse(), Ok(id));
        assert!(id.to_string().parse::<DeliveryId>().is_err());
        assert!("evt_ééééééééééééé00".parse::<EventId>().is_err());
    }

    #[test]
    fn urls_of_one_origin_share_shard_but_not_queue() {
        let get_queue_id = |url: &str| QueueId::from_url(&url.parse().unwrap());
        let (first_queue_id, second_queue_id) =
            (get_queue_id("https://example.com/a"), get_queue_id("https://example.com/b"));
        assert_ne!(first_queue_id, second_queue_id);
        assert_eq!(first_queue_id.shard_id(), second_queue_id.shard_id());
        assert!(ShardId::list_all().contains(&first_queue_id.shard_id()));
    }

    #[test]
    fn any_number_of_sinks_has_a_fixed_number_of_shards() {
        let shard_ids = ShardId::list_all();
        assert_eq!(shard_ids.len(), 256);
        assert!((1..2000).all(|id| shard_ids.contains(&QueueId(id).shard_id())));
    }
}
