//! Stores rejected requests, so that they can be recovered after a secret is corrected.
//!
//! Requests are buffered and written in batches, which limits their share of store time. When the
//! buffer or a source's quota is full, requests are evicted from the client address that uses the
//! most bytes.

use std::{
    collections::{BTreeMap, HashSet},
    hash::{BuildHasher, RandomState},
    net::{IpAddr, Ipv6Addr},
    num::NonZeroU32,
    sync::Arc,
    time::Duration,
};

use hookrelay_model::{
    EventId, IdGenerator, Rate, SourceId, Time,
    policy::{FairBuffer, TokenBucket},
};
use hookrelay_registry::{CompiledSource, Keyring};
use hookrelay_store::{PageRequest, RejectedRecord, Store, StoreError};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::raw_request::RawRequest;
use crate::{
    batching::chunk_by_size,
    clock::Clock,
    task::{LastRun, Task},
};

const RETENTION_PERIOD: Duration = Duration::from_hours(7 * 24);
const MAX_BYTES_PER_SOURCE: usize = 64 << 20;
const MAX_REQUESTS_PER_SOURCE: usize = 10_000;
const MAX_BUFFERED_BYTES: usize = 8 << 20;
/// Memory used by a buffered request in addition to its own bytes.
const RECORD_OVERHEAD_BYTES: usize = 512;
/// Requests with chunked bodies are written immediately, up to this many bytes per
/// [`MAX_FLUSH_INTERVAL`].
const MAX_CHUNKED_BYTES_PER_INTERVAL: usize = 64 << 20;
/// The limit on rejected requests for each source and client address.
const FAILURE_RATE_LIMIT: Rate =
    Rate { count: NonZeroU32::MIN.saturating_add(999), period: Duration::from_mins(1) };
/// Client addresses are hashed to this many rate limiters, which bounds memory.
const RATE_LIMITER_COUNT: usize = 4096;
const MAX_FLUSH_INTERVAL: Duration = Duration::from_secs(10);

type BufferedRequest = (RejectedRecord, RawRequest);

pub struct Quarantine {
    store: Store,
    clock: Clock,
    id_generator: Arc<IdGenerator>,
    keyring: Arc<Keyring>,
    buffer: Mutex<FairBuffer<(SourceId, IpAddr), BufferedRequest>>,
    flush_trigger: Notify,
    /// The start of the current interval, and the chunked body bytes written in it.
    chunked_usage: Mutex<(Time, usize)>,
    rate_limiters: Mutex<Vec<TokenBucket>>,
    hasher: RandomState,
    write_lock: tokio::sync::Mutex<()>,
}

/// Returns an IPv4 `client_ip` unchanged, and the /64 prefix of an IPv6 one, because one client
/// controls a whole /64.
pub fn to_client_network(client_ip: IpAddr) -> IpAddr {
    match client_ip {
        IpAddr::V4(_) => client_ip,
        IpAddr::V6(client_ip) => Ipv6Addr::from_bits(client_ip.to_bits() >> 64 << 64).into(),
    }
}

impl Quarantine {
    pub(crate) fn new(
        store: Store,
        clock: Clock,
        id_generator: Arc<IdGenerator>,
        keyring: Arc<Keyring>,
    ) -> Self {
        Self {
            store,
            clock,
            id_generator,
            keyring,
            buffer: FairBuffer::new(MAX_BUFFERED_BYTES).into(),
            flush_trigger: Notify::new(),
            chunked_usage: Mutex::default(),
            rate_limiters: vec![TokenBucket::default(); RATE_LIMITER_COUNT].into(),
            hasher: RandomState::new(),
            write_lock: Default::default(),
        }
    }

    /// Quarantines a `request` that `source` rejected. Returns a `Retry-After` delay if the client
    /// has exceeded `FAILURE_RATE_LIMIT`.
    pub async fn add_request(
        &self,
        source: &CompiledSource,
        request: RawRequest,
        reason: String,
    ) -> Option<Duration> {
        let now = self.clock.now();
        let client_hash = self.hasher.hash_one((source.id, to_client_network(request.client_ip)));
        let record = RejectedRecord {
            row_id: self.id_generator.next_event_id(self.clock.now_micros(), 1).row_id,
            source_id: source.id,
            received_at: now,
            // With a minimum size, the byte quota also limits the request count.
            size_bytes: request.size_bytes().max(MAX_BYTES_PER_SOURCE / MAX_REQUESTS_PER_SOURCE),
            client_ip: request.client_ip.to_string(),
            reason,
        };
        if !request.needs_chunking() {
            self.buffer_request(record, request);
        } else if self.try_reserve_chunked_bytes(record.size_bytes, now) {
            // Write it now, while the body still counts towards the listener's memory limit.
            let _guard = self.write_lock.lock().await;
            if let Err(error) = self.write_requests(source.id, &[(record, request)]).await {
                tracing::debug!(%error, "a large rejected request could not be quarantined");
            }
        }
        self.rate_limiters.lock()[client_hash as usize % RATE_LIMITER_COUNT]
            .try_acquire(FAILURE_RATE_LIMIT, now)
            .err()
    }

    /// Writes the buffered requests to the store.
    pub async fn flush(&self) -> Result<(), StoreError> {
        let _guard = self.write_lock.lock().await;
        let mut requests_by_source: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let buffered_requests = self.buffer.lock().take_all();
        buffered_requests
            .into_iter()
            .for_each(|entry| requests_by_source.entry(entry.0.source_id).or_default().push(entry));
        let mut result = Ok(());
        for (source_id, new_requests) in requests_by_source {
            if result.is_ok() {
                result = self.write_requests(source_id, &new_requests).await;
            }
            if result.is_err() {
                new_requests
                    .into_iter()
                    .for_each(|(record, request)| self.buffer_request(record, request));
            }
        }
        result
    }

    async fn write_requests(
        &self,
        source_id: SourceId,
        new_requests: &[BufferedRequest],
    ) -> Result<(), StoreError> {
        let stored_records = self.list_requests(source_id).await?;
        let (mut fair_buffer, mut evicted_row_ids) =
            (FairBuffer::new(MAX_BYTES_PER_SOURCE), HashSet::new());
        for record in stored_records.iter().chain(new_requests.iter().map(|(record, _)| record)) {
            let eviction_key = record.client_ip.parse().ok().map(to_client_network);
            evicted_row_ids.extend(fair_buffer.push(
                eviction_key,
                record.size_bytes,
                record.row_id,
            ));
        }
        let retained_requests =
            new_requests.iter().filter(|(record, _)| !evicted_row_ids.contains(&record.row_id));
        let batches = chunk_by_size(
            retained_requests.map(|entry| (entry, entry.1.size_bytes() + RECORD_OVERHEAD_BYTES)),
        );
        let mut evicted_row_ids = Vec::from_iter(evicted_row_ids);
        for (batch, _) in batches {
            let mut encrypted_requests = Vec::new();
            for (record, request) in batch {
                let ciphertext = request.encrypt(record.row_id, &self.store, &self.keyring).await?;
                encrypted_requests
                    .extend(ciphertext.map(|ciphertext| (record.clone(), ciphertext)));
            }
            self.store
                .rejected_requests()
                .update_quarantine(encrypted_requests, &std::mem::take(&mut evicted_row_ids))
                .await?;
        }
        if evicted_row_ids.is_empty() {
            Ok(())
        } else {
            self.store.rejected_requests().update_quarantine(Vec::new(), &evicted_row_ids).await
        }
    }

    /// Returns the quarantined requests of the source `source_id`, oldest first.
    pub(super) async fn list_requests(
        &self,
        source_id: SourceId,
    ) -> Result<Vec<RejectedRecord>, StoreError> {
        // Concurrent writes from several nodes can briefly exceed `MAX_REQUESTS_PER_SOURCE`.
        let page = PageRequest { before_row_id: None, limit: MAX_REQUESTS_PER_SOURCE * 10 };
        let mut records =
            self.store.rejected_requests().list_rejected_requests(Some(&[source_id]), page).await?;
        records.reverse();
        Ok(records)
    }

    pub(crate) async fn delete_expired_requests(&self) -> Result<(), StoreError> {
        self.store
            .rejected_requests()
            .delete_expired_requests(EventId::min_row_id_at(
                self.clock.compute_cutoff(RETENTION_PERIOD),
            ))
            .await
    }

    fn buffer_request(&self, record: RejectedRecord, request: RawRequest) {
        let eviction_key = (record.source_id, to_client_network(request.client_ip));
        let size_bytes = request.size_bytes() + RECORD_OVERHEAD_BYTES;
        // The evicted requests are dropped after the lock is released.
        let _evicted = self.buffer.lock().push(eviction_key, size_bytes, (record, request));
        self.flush_trigger.notify_one();
    }

    fn try_reserve_chunked_bytes(&self, size_bytes: usize, now: Time) -> bool {
        let (window_start, written_bytes) = &mut *self.chunked_usage.lock();
        if now.duration_since(*window_start) > MAX_FLUSH_INTERVAL {
            (*window_start, *written_bytes) = (now, 0);
        }
        let is_within_limit = *written_bytes + size_bytes <= MAX_CHUNKED_BYTES_PER_INTERVAL;
        *written_bytes += if is_within_limit { size_bytes } else { 0 };
        is_within_limit
    }
}

/// Flushes the quarantine once it has buffered a request. It sleeps for 20 times the duration of
/// each flush, up to `MAX_FLUSH_INTERVAL`.
pub struct QuarantineFlusher {
    quarantine: Arc<Quarantine>,
    flush_duration: Duration,
}

impl QuarantineFlusher {
    pub fn new(quarantine: Arc<Quarantine>) -> Self {
        Self { quarantine, flush_duration: Duration::ZERO }
    }
}

impl Task for QuarantineFlusher {
    async fn run(&mut self) -> Result<(), StoreError> {
        self.quarantine.flush_trigger.notified().await;
        let started_at = Instant::now();
        let result = self.quarantine.flush().await;
        self.flush_duration = started_at.elapsed();
        result
    }

    async fn wait_for_next_run(&mut self, interval: Duration, _last_run: LastRun) {
        sleep((self.flush_duration * 20).max(interval).min(MAX_FLUSH_INTERVAL)).await;
    }
}
