//! The pending deliveries that a destination queue holds in memory, and what it knows about those
//! still in the store.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use hookrelay_model::Time;
use hookrelay_store::{DueDeliveries, DueDelivery};

use super::{
    job::Job,
    resource_limiter::{Resource, ResourceLimiter, ResourceUsage},
};

/// A queue prefetches as many jobs as it sends in this duration, so a stalled queue holds few.
const PREFETCH_DURATION: Duration = Duration::from_millis(250);
const PREFETCH_LIMIT_RANGE: std::ops::RangeInclusive<usize> = 64..=4096;
/// Exceeds what the highest concurrency needs. It stops a queue whose outcomes are not being
/// committed.
const MAX_RESERVED_DELIVERIES: usize = 32_768;

#[derive(Default)]
pub struct PrefetchBuffer {
    /// Jobs awaiting their first attempt. They alternate with `scheduled` (retries and digests), so
    /// that neither starves the other.
    unattempted: VecDeque<Job>,
    scheduled: VecDeque<Job>,
    prefers_scheduled: bool,
    /// Row id to order key, for each delivery that is loading, queued, in flight or awaiting its
    /// outcome commit. The store still lists these as due.
    reserved: HashMap<i64, Option<i64>>,
    reserved_order_keys: HashSet<i64>,
    /// A delivery was skipped because its order key is reserved.
    has_skipped_for_order_key: bool,
    /// The store may have unattempted deliveries that are not reserved.
    may_have_unloaded: bool,
    /// The store is known to have unattempted deliveries that are not reserved, so new ones must
    /// wait behind them.
    has_unloaded: bool,
    /// When the next retry or digest in the store is due.
    next_due_at: Option<Time>,
    /// Whether the last read found exactly one delivery that is due or waits for its due time.
    has_sole_candidate: bool,
    throughput: ThroughputWindow,
}

/// Deliveries that are reserved and being loaded.
pub struct ReservedDeliveries {
    pub unattempted: Vec<DueDelivery>,
    pub scheduled: Vec<DueDelivery>,
}

/// Finished attempts in the current and the previous `PREFETCH_DURATION`.
#[derive(Default)]
struct ThroughputWindow {
    started_at: Time,
    current_count: usize,
    previous_count: usize,
}

/// The size of one read from the store.
#[derive(Clone, Copy)]
pub struct FetchLimits {
    pub row_limit: usize,
    /// The maximum number of jobs of each kind that the read may queue.
    pub prefetch_limit: usize,
    /// Whether the read selects one delivery for a circuit breaker probe.
    pub is_probe: bool,
}

impl PrefetchBuffer {
    /// Returns the maximum number of queued jobs of each kind (unattempted and scheduled).
    pub fn compute_prefetch_limit(&self, concurrency: usize, now: Time) -> usize {
        let ThroughputWindow { started_at, current_count, previous_count } = self.throughput;
        let finished_count = if now.duration_since(started_at) < PREFETCH_DURATION * 2 {
            current_count.max(previous_count)
        } else {
            0
        };
        finished_count
            .max(concurrency)
            .clamp(*PREFETCH_LIMIT_RANGE.start(), *PREFETCH_LIMIT_RANGE.end())
    }

    pub fn record_finished_attempt(&mut self, now: Time) {
        if now.duration_since(self.throughput.started_at) >= PREFETCH_DURATION {
            self.throughput = ThroughputWindow {
                started_at: now,
                current_count: 0,
                previous_count: self.throughput.current_count,
            };
        }
        self.throughput.current_count += 1;
    }

    /// Fast path: queues a just-committed `job` whose payload is still in memory.
    pub fn offer_job(
        &mut self,
        job: Job,
        prefetch_limit: usize,
        limiter: &mut ResourceLimiter,
        usage: &mut ResourceUsage,
    ) {
        let delivery = DueDelivery {
            row_id: job.id.row_id,
            order_key: job.order_key,
            size_bytes: job.size_bytes,
        };
        if !self.check_reservable(&delivery) {
            return;
        }
        if self.has_unloaded
            || self.unattempted.len() >= prefetch_limit
            || self.reserve_delivery(&delivery, limiter, usage).is_err()
        {
            (self.may_have_unloaded, self.has_unloaded) = (true, true);
        } else {
            self.unattempted.push_back(job);
        }
    }

    /// Records that the store has a delivery due at the wall time `time`. `Time(0)` or less means an
    /// unattempted delivery, and `Time(1)` a scheduled one that is already due.
    pub fn schedule_read(&mut self, time: Time) {
        self.may_have_unloaded |= time <= Time(0);
        self.next_due_at = Some(self.next_due_at.map_or(time, |current| current.min(time)));
    }

    pub fn mark_unattempted_available(&mut self) {
        self.may_have_unloaded = true;
    }

    pub fn should_read(&self, prefetch_limit: usize, now: Time) -> bool {
        let needs_unattempted = self.may_have_unloaded
            && (!self.has_unloaded || self.unattempted.len() <= prefetch_limit / 2);
        let is_due = self.next_due_at.is_some_and(|due_at| due_at <= now);
        (needs_unattempted || is_due && self.scheduled.len() <= prefetch_limit / 2)
            && self.reserved.len() < MAX_RESERVED_DELIVERIES
    }

    /// Returns the limits of a read that finds `prefetch_limit` unreserved deliveries of each kind.
    /// A probe reads one more, to learn whether its delivery is the only one.
    pub fn begin_read(&mut self, prefetch_limit: usize, is_probe: bool) -> FetchLimits {
        (self.may_have_unloaded, self.next_due_at) = (false, None);
        let row_limit = self.reserved.len() + prefetch_limit + usize::from(is_probe);
        FetchLimits { row_limit, prefetch_limit, is_probe }
    }

    /// Reserves as many of `due_deliveries` (read with `row_limit`) as fit, and returns them with
    /// the resource that is exhausted, if any.
    pub fn reserve_batch(
        &mut self,
        due_deliveries: DueDeliveries,
        FetchLimits { row_limit, prefetch_limit, is_probe }: FetchLimits,
        limiter: &mut ResourceLimiter,
        usage: &mut ResourceUsage,
    ) -> (ReservedDeliveries, Option<Resource>) {
        self.has_sole_candidate = due_deliveries.next_due_at.is_none()
            && due_deliveries.unattempted.len() + due_deliveries.scheduled.len() == 1;
        let mut exhausted_resource = None;
        let mut reserve_from =
            |buffer: &mut Self, candidates: Vec<DueDelivery>, capacity: usize| {
                let (mut selected_deliveries, mut has_more) =
                    (Vec::new(), candidates.len() >= row_limit);
                for delivery in candidates {
                    if !buffer.check_reservable(&delivery) {
                        continue;
                    }
                    let reservation = (selected_deliveries.len() < capacity)
                        .then(|| buffer.reserve_delivery(&delivery, limiter, usage));
                    if reservation != Some(Ok(())) {
                        (has_more, exhausted_resource) =
                            (true, exhausted_resource.or(reservation.and_then(Result::err)));
                        break;
                    }
                    selected_deliveries.push(delivery);
                }
                (selected_deliveries, has_more)
            };
        // The kind that reserves first gets the remaining bytes, so the kinds alternate.
        let capacities = [self.unattempted.len(), self.scheduled.len()]
            .map(|queued_count| prefetch_limit.saturating_sub(queued_count));
        let (unattempted, scheduled);
        if self.prefers_scheduled && !is_probe {
            scheduled = reserve_from(self, due_deliveries.scheduled, capacities[1]);
            unattempted = reserve_from(self, due_deliveries.unattempted, capacities[0]);
        } else {
            unattempted = reserve_from(self, due_deliveries.unattempted, capacities[0]);
            let has_probe = is_probe && !unattempted.0.is_empty();
            scheduled = reserve_from(
                self,
                due_deliveries.scheduled,
                if has_probe { 0 } else { capacities[1] },
            );
        }
        self.has_unloaded = unattempted.1;
        self.may_have_unloaded |= unattempted.1;
        let next_due_at = if scheduled.1 { Some(Time(1)) } else { due_deliveries.next_due_at };
        next_due_at.into_iter().for_each(|time| self.schedule_read(time));
        (
            ReservedDeliveries { unattempted: unattempted.0, scheduled: scheduled.0 },
            exhausted_resource,
        )
    }

    /// Reserves `delivery` to be loaded and sent next. The buffer must be empty.
    pub fn reserve_single_delivery(
        &mut self,
        delivery: DueDelivery,
        limiter: &mut ResourceLimiter,
        usage: &mut ResourceUsage,
    ) -> Result<ReservedDeliveries, Resource> {
        self.reserve_delivery(&delivery, limiter, usage)?;
        Ok(ReservedDeliveries { unattempted: vec![delivery], scheduled: Vec::new() })
    }

    /// Queues the loaded `jobs`, and releases those of `reserved_deliveries` that were not loaded.
    pub fn enqueue_loaded_jobs(
        &mut self,
        reserved_deliveries: ReservedDeliveries,
        jobs: Vec<Job>,
        limiter: &mut ResourceLimiter,
        usage: &mut ResourceUsage,
    ) {
        let mut jobs: HashMap<_, _> = jobs.into_iter().map(|job| (job.id.row_id, job)).collect();
        for (deliveries, is_unattempted) in
            [(reserved_deliveries.unattempted, true), (reserved_deliveries.scheduled, false)]
        {
            for delivery in deliveries {
                match jobs.remove(&delivery.row_id) {
                    Some(job) if is_unattempted => {
                        let get_rank = |job: &Job| (!job.progress.flags.is_urgent, job.id.row_id);
                        let index = (self.unattempted)
                            .partition_point(|queued_job| get_rank(queued_job) < get_rank(&job));
                        self.unattempted.insert(index, job);
                    }
                    Some(job) => self.scheduled.push_back(job),
                    None => {
                        limiter.release_bytes(usage, delivery.size_bytes);
                        self.release_reservation(delivery.row_id);
                    }
                }
            }
        }
    }

    pub fn peek(&self) -> Option<&Job> {
        if self.is_scheduled_next() { self.scheduled.front() } else { self.unattempted.front() }
    }

    fn is_scheduled_next(&self) -> bool {
        self.unattempted.front().is_none_or(|job| {
            self.prefers_scheduled && !self.scheduled.is_empty() && !job.progress.flags.is_urgent
        })
    }

    /// Removes the job that [`PrefetchBuffer::peek`] returns. Its delivery stays reserved.
    pub fn pop(&mut self) -> Option<Job> {
        let is_from_scheduled = self.is_scheduled_next();
        self.prefers_scheduled = !is_from_scheduled;
        if is_from_scheduled { self.scheduled.pop_front() } else { self.unattempted.pop_front() }
    }

    /// Drops all queued jobs. They are read from the store again later.
    pub fn drop_queued_jobs(&mut self, limiter: &mut ResourceLimiter, usage: &mut ResourceUsage) {
        if !self.unattempted.is_empty() {
            (self.may_have_unloaded, self.has_unloaded) = (true, true);
        }
        if !self.scheduled.is_empty() {
            self.schedule_read(Time(1));
        }
        for job in std::mem::take(&mut self.unattempted)
            .into_iter()
            .chain(std::mem::take(&mut self.scheduled))
        {
            limiter.release_bytes(usage, job.size_bytes);
            self.release_reservation(job.id.row_id);
        }
    }

    /// Releases the reservation of `row_id`. Call this once its row in the store is up to date.
    pub fn release_reservation(&mut self, row_id: i64) {
        if let Some(Some(order_key)) = self.reserved.remove(&row_id) {
            self.reserved_order_keys.remove(&order_key);
            if std::mem::take(&mut self.has_skipped_for_order_key) {
                self.schedule_read(Time(0));
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.reserved.is_empty()
    }

    pub fn may_have_unattempted_in_store(&self) -> bool {
        self.may_have_unloaded
    }

    pub fn has_sole_candidate(&self) -> bool {
        self.has_sole_candidate
    }

    pub fn has_unattempted(&self) -> bool {
        self.may_have_unloaded || !self.unattempted.is_empty()
    }

    /// Returns when the store should next be read, or `None` if it has no deliveries for this
    /// queue.
    pub fn next_read_at(&self) -> Option<Time> {
        if self.may_have_unloaded { Some(Time(0)) } else { self.next_due_at }
    }

    pub fn get_next_due_time_after(&self, now: Time) -> Option<Time> {
        self.next_due_at.filter(|due_at| *due_at > now)
    }

    /// Returns whether neither `delivery` nor its order key is reserved, and records a skip for a
    /// reserved order key. A replay can make an earlier delivery due while another with the same
    /// order key is in flight.
    fn check_reservable(&mut self, delivery: &DueDelivery) -> bool {
        if self.reserved.contains_key(&delivery.row_id) {
            return false;
        }
        let is_blocked = delivery
            .order_key
            .is_some_and(|order_key| self.reserved_order_keys.contains(&order_key));
        self.has_skipped_for_order_key |= is_blocked;
        !is_blocked
    }

    fn reserve_delivery(
        &mut self,
        delivery: &DueDelivery,
        limiter: &mut ResourceLimiter,
        usage: &mut ResourceUsage,
    ) -> Result<(), Resource> {
        limiter.acquire_bytes(usage, delivery.size_bytes)?;
        self.reserved.insert(delivery.row_id, delivery.order_key);
        self.reserved_order_keys.extend(delivery.order_key);
        Ok(())
    }
}
