//! Tracks whether each event was sent, accepted and delivered.

use std::{
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use super::{Corpus, connection::Request};

pub struct DeliveryTracker {
    pub corpus: Corpus,
    pub sink_count: u32,
    /// Number of accepted events that have not reached every sink yet.
    pub pending_count: u64,
    events: Vec<EventState>,
    id_hasher: RandomState,
    counters: RunCounters,
}

struct EventState {
    sent_at: Instant,
    is_accepted: bool,
    /// Bit mask of the sinks that have not received the event yet.
    pending_sink_mask: u32,
}

#[derive(Default)]
struct RunCounters {
    first_event_number: usize,
    first_delivery_time: Option<Instant>,
    last_delivery_time: Option<Instant>,
    deliveries_per_second: Vec<u64>,
    accept_micros: Vec<u32>,
    delivery_micros: Vec<u32>,
    unaccepted_count: u64,
    duplicate_count: u64,
    corrupted_count: u64,
}

/// The statistics of one run.
pub struct RunStats {
    /// Events that reached every sink.
    pub delivered_count: u64,
    /// From the first request to the last delivery.
    pub duration: Duration,
    /// From the first delivery to the last.
    pub delivery_duration: Duration,
    pub accept_latency: Option<Percentiles>,
    pub delivery_latency: Option<Percentiles>,
    /// Requests without a 2xx response.
    pub unaccepted_count: u64,
    pub lost_count: u64,
    pub duplicate_count: u64,
    /// Deliveries with a modified body or an unknown event id.
    pub corrupted_count: u64,
    deliveries_per_second: Vec<u64>,
    accept_micros: Vec<u32>,
    delivery_micros: Vec<u32>,
}

#[derive(Clone, Copy)]
pub struct Percentiles {
    pub p50: Duration,
    pub p99: Duration,
}

impl DeliveryTracker {
    pub fn new(corpus: Corpus, sink_count: u32) -> Self {
        let (events, id_hasher, counters) = Default::default();
        Self { corpus, sink_count, pending_count: 0, events, id_hasher, counters }
    }

    pub fn start_run(&mut self) {
        self.counters =
            RunCounters { first_event_number: self.events.len(), ..RunCounters::default() };
        self.pending_count = 0;
    }

    /// Records a new event and returns its number.
    pub fn record_sent_event(&mut self, now: Instant) -> usize {
        self.events.push(EventState {
            sent_at: now,
            is_accepted: false,
            pending_sink_mask: (1 << self.sink_count) - 1,
        });
        self.events.len() - 1
    }

    /// Returns 32 hex digits: a random hash of `event_number`, followed by `event_number`.
    pub fn format_event_id(&self, event_number: usize) -> [u8; 32] {
        let id = u128::from(self.id_hasher.hash_one(event_number)) << 64 | event_number as u128;
        std::array::from_fn(|digit| b"0123456789abcdef"[(id >> (124 - 4 * digit)) as usize & 15])
    }

    pub fn record_response(&mut self, event_number: usize, is_accepted: bool) {
        let event = &mut self.events[event_number];
        event.is_accepted = is_accepted;
        if is_accepted {
            self.pending_count += u64::from(event.pending_sink_mask != 0);
            self.counters.accept_micros.push(to_micros(event.sent_at.elapsed()));
        } else {
            self.counters.unaccepted_count += 1;
        }
    }

    pub fn record_delivery(&mut self, request: &Request) {
        let Some(event_number) = self.parse_event_number(request.event_id) else {
            return self.counters.corrupted_count += 1;
        };
        self.counters.corrupted_count +=
            u64::from(!self.corpus.is_intact(event_number, request.body));
        let sink_bit = match request.path {
            [b'/', digit @ b'0'..=b'9'] => 1 << (digit - b'0'),
            // nginx forwards the original path, which counts as sink 0.
            _ => 1,
        };
        let event = &mut self.events[event_number];
        if event.pending_sink_mask & sink_bit == 0 {
            return self.counters.duplicate_count += 1;
        }
        event.pending_sink_mask &= !sink_bit;
        if event.pending_sink_mask != 0 || event_number < self.counters.first_event_number {
            return;
        }
        let now = Instant::now();
        self.pending_count -= u64::from(event.is_accepted);
        self.counters.delivery_micros.push(to_micros(now - event.sent_at));
        self.counters.last_delivery_time = Some(now);
        let second =
            (now - *self.counters.first_delivery_time.get_or_insert(now)).as_secs() as usize;
        self.counters.deliveries_per_second.resize(second + 1, 0);
        self.counters.deliveries_per_second[second] += 1;
    }

    fn parse_event_number(&self, id: &[u8]) -> Option<usize> {
        let event_number = usize::from_str_radix(str::from_utf8(id.get(16..)?).ok()?, 16).ok()?;
        (event_number < self.events.len() && id == self.format_event_id(event_number))
            .then_some(event_number)
    }

    pub fn compute_stats(&mut self) -> RunStats {
        let counters = &mut self.counters;
        let get_time_to_last_delivery = |start: Option<Instant>| {
            start
                .zip(counters.last_delivery_time)
                .map(|(start, end)| end - start)
                .unwrap_or_default()
        };
        RunStats {
            delivered_count: counters.delivery_micros.len() as u64,
            duration: get_time_to_last_delivery(
                self.events.get(counters.first_event_number).map(|event| event.sent_at),
            ),
            delivery_duration: get_time_to_last_delivery(counters.first_delivery_time),
            accept_latency: Percentiles::from_micros(&mut counters.accept_micros),
            delivery_latency: Percentiles::from_micros(&mut counters.delivery_micros),
            unaccepted_count: counters.unaccepted_count,
            lost_count: self.pending_count,
            duplicate_count: counters.duplicate_count,
            corrupted_count: counters.corrupted_count,
            deliveries_per_second: counters.deliveries_per_second.clone(),
            accept_micros: counters.accept_micros.clone(),
            delivery_micros: counters.delivery_micros.clone(),
        }
    }
}

impl RunStats {
    pub fn merge(&mut self, other: Self) {
        self.delivered_count += other.delivered_count;
        self.duration += other.duration;
        self.delivery_duration += other.delivery_duration;
        self.unaccepted_count += other.unaccepted_count;
        self.lost_count += other.lost_count;
        self.duplicate_count += other.duplicate_count;
        self.corrupted_count += other.corrupted_count;
        self.deliveries_per_second.clear();
        self.accept_micros.extend(other.accept_micros);
        self.delivery_micros.extend(other.delivery_micros);
        self.accept_latency = Percentiles::from_micros(&mut self.accept_micros);
        self.delivery_latency = Percentiles::from_micros(&mut self.delivery_micros);
    }

    /// Returns the number of delivered events per second.
    pub fn events_per_second(&self) -> f64 {
        if self.duration.is_zero() {
            0.0
        } else {
            self.delivered_count as f64 / self.duration.as_secs_f64()
        }
    }

    /// Returns the events per second in each complete interval of `interval_seconds`.
    pub fn compute_interval_rates(&self, interval_seconds: usize) -> Vec<u64> {
        let intervals = self.deliveries_per_second.chunks_exact(interval_seconds);
        intervals.map(|interval| interval.iter().sum::<u64>() / interval_seconds as u64).collect()
    }
}

impl Percentiles {
    pub fn from_micros(micros: &mut [u32]) -> Option<Self> {
        micros.sort_unstable();
        let get_percentile = |percent| micros.get(micros.len() * percent / 100);
        let to_duration = |micros: &u32| Duration::from_micros((*micros).into());
        Some(Self { p50: to_duration(get_percentile(50)?), p99: to_duration(get_percentile(99)?) })
    }
}

fn to_micros(duration: Duration) -> u32 {
    duration.as_micros().try_into().unwrap_or(u32::MAX)
}
