//! Byte, socket and store read limits that the queues of one kind of destination share, with a wait
//! queue for each resource.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    time::Duration,
};

use hookrelay_model::{
    DestinationKind, QueueId, Time,
    policy::{FairQuota, Priority, PriorityQuota},
};

/// Large enough that a body of the default `max_body` is counted in full.
const MAX_JOB_COST_BYTES: usize = 26 << 20;
/// Memory used by a job in addition to its payload.
const JOB_OVERHEAD_BYTES: usize = 1024;
const MAX_CONCURRENT_READS: usize = 8;
/// The length of a wait queue, by `Priority`. A waiter holds its jobs in memory, so further queues
/// go back to the schedule.
const MAX_WAITERS: [usize; 4] = [256, 256, 4096, usize::MAX];
/// More queues are loaded from the schedule only while fewer than this many wait.
const MAX_BACKGROUND_WAITERS: usize = 128;
/// The queues that do not fit in an origin's wait queue are loaded again at this interval.
const ORIGIN_RELOAD_INTERVAL: Duration = Duration::from_millis(1);
const MIN_ORIGIN_RELOAD_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Read,
    Bytes,
    Socket,
    /// A concurrency slot for the `/ingest` origin with this hash.
    Origin(u64),
}

/// The resources that one destination queue holds.
#[derive(Debug, Default)]
pub struct ResourceUsage {
    pub priority: Priority,
    buffered_bytes: usize,
    socket_count: usize,
    origin_socket_count: usize,
    /// The queue's only job was admitted above the byte limit.
    exceeds_byte_limit: bool,
}

pub struct ResourceLimiter {
    byte_quota: FairQuota,
    /// One payload at a time may exceed the byte limit. Otherwise a slow queue's buffer could
    /// starve a large payload.
    can_exceed_byte_limit: bool,
    socket_quota: PriorityQuota,
    origins: HashMap<u64, Origin>,
    active_read_count: usize,
    wait_queues: HashMap<(Resource, Priority), VecDeque<QueueId>>,
    waiters: HashSet<(Resource, QueueId)>,
    /// Resources that were released while a queue was waiting for them.
    released_resources: Vec<Resource>,
}

struct Origin {
    quota: PriorityQuota,
    /// When the last queue that did not fit in the wait queue is loaded again.
    last_reload_at: Time,
}

impl ResourceUsage {
    pub fn in_flight_count(&self) -> usize {
        self.socket_count
    }
}

/// The cost is capped, so that a payload larger than the byte limit can still be sent.
fn compute_job_cost(size_bytes: usize) -> usize {
    (size_bytes + JOB_OVERHEAD_BYTES).min(MAX_JOB_COST_BYTES)
}

impl ResourceLimiter {
    pub fn new(kind: DestinationKind) -> Self {
        let (origins, wait_queues, waiters, released_resources) = Default::default();
        Self {
            byte_quota: FairQuota::new(match kind {
                DestinationKind::Sink => 32 << 20,
                DestinationKind::Url => 16 << 20,
            }),
            can_exceed_byte_limit: true,
            socket_quota: PriorityQuota::new(0),
            origins,
            active_read_count: 0,
            wait_queues,
            waiters,
            released_resources,
        }
    }

    pub fn socket_count(&self) -> usize {
        self.socket_quota.quota.used_amount()
    }

    /// Sets this limiter's share of `max_sockets`. It leaves the other kind of destination a
    /// quarter, or else its `other_socket_count` and the reserve that belongs to it.
    pub fn share_sockets(&mut self, max_sockets: usize, other_socket_count: usize) {
        let min_count = (max_sockets / 4).max(1);
        let other_count = (other_socket_count * 4 / 3).max(min_count);
        self.socket_quota.quota.capacity = max_sockets.saturating_sub(other_count).max(min_count);
    }

    pub fn acquire_bytes(
        &mut self,
        usage: &mut ResourceUsage,
        size_bytes: usize,
    ) -> Result<(), Resource> {
        // The last eighth is for destinations that are known to work.
        let is_within_priority = usage.priority == Priority::Healthy
            || self.byte_quota.used_amount() < self.byte_quota.capacity / 8 * 7;
        if !usage.exceeds_byte_limit
            && is_within_priority
            && self.byte_quota.can_acquire(usage.buffered_bytes, compute_job_cost(size_bytes))
        {
            self.byte_quota.acquire(&mut usage.buffered_bytes, compute_job_cost(size_bytes));
        } else if usage.buffered_bytes == 0 && self.can_exceed_byte_limit {
            (usage.exceeds_byte_limit, self.can_exceed_byte_limit) = (true, false);
        } else {
            return Err(Resource::Bytes);
        }
        Ok(())
    }

    pub fn release_bytes(&mut self, usage: &mut ResourceUsage, size_bytes: usize) {
        match std::mem::take(&mut usage.exceeds_byte_limit) {
            true => self.can_exceed_byte_limit = true,
            false => {
                self.byte_quota.release(&mut usage.buffered_bytes, compute_job_cost(size_bytes))
            }
        }
        self.mark_released(Resource::Bytes);
    }

    /// `max_origin_concurrency` is the maximum number of attempts in flight to the origin
    /// `origin_hash`.
    pub fn acquire_socket(
        &mut self,
        usage: &mut ResourceUsage,
        origin_hash: Option<u64>,
        max_origin_concurrency: usize,
    ) -> Result<(), Resource> {
        if !self.socket_quota.can_acquire(usage.socket_count, usage.priority) {
            return Err(Resource::Socket);
        }
        if let Some(origin_hash) = origin_hash {
            let new_origin = Origin { quota: PriorityQuota::new(0), last_reload_at: Time(0) };
            let origin_quota = &mut self.origins.entry(origin_hash).or_insert(new_origin).quota;
            origin_quota.quota.capacity = max_origin_concurrency;
            if !origin_quota.can_acquire(usage.origin_socket_count, usage.priority) {
                return Err(Resource::Origin(origin_hash));
            }
            origin_quota.acquire(&mut usage.origin_socket_count, usage.priority);
        }
        self.socket_quota.acquire(&mut usage.socket_count, usage.priority);
        Ok(())
    }

    /// `priority` is the one with which the socket was acquired.
    pub fn release_socket(
        &mut self,
        usage: &mut ResourceUsage,
        origin_hash: Option<u64>,
        priority: Priority,
    ) {
        self.socket_quota.release(&mut usage.socket_count, priority);
        self.mark_released(Resource::Socket);
        let Some((origin_hash, origin)) =
            origin_hash.and_then(|hash| Some((hash, self.origins.get_mut(&hash)?)))
        else {
            return;
        };
        origin.quota.release(&mut usage.origin_socket_count, priority);
        if origin.quota.quota.is_unused() {
            self.origins.remove(&origin_hash);
        }
        self.mark_released(Resource::Origin(origin_hash));
    }

    pub fn acquire_read(&mut self) -> Result<(), Resource> {
        if self.active_read_count == MAX_CONCURRENT_READS {
            return Err(Resource::Read);
        }
        self.active_read_count += 1;
        Ok(())
    }

    pub fn release_read(&mut self) {
        self.active_read_count -= 1;
        self.mark_released(Resource::Read);
    }

    /// Releases a read acquired in the same step. No queue can have started waiting for it, so none
    /// is woken.
    pub fn release_unused_read(&mut self) {
        self.active_read_count -= 1;
    }

    /// Returns `false` if the wait queue is full.
    pub fn add_waiter(
        &mut self,
        resource: Resource,
        priority: Priority,
        queue_id: QueueId,
    ) -> bool {
        if self.is_waiting(resource, queue_id) {
            return true;
        }
        let has_room = self.waiter_count(resource, priority) < MAX_WAITERS[priority as usize];
        if has_room {
            self.waiters.insert((resource, queue_id));
            self.wait_queues.entry((resource, priority)).or_default().push_back(queue_id);
        }
        has_room
    }

    /// Returns the delay after which to load a queue that found the wait queue of `resource` full.
    /// The waiters of an origin do not stop the loading of queues, so these delays pace it.
    pub fn plan_reload(&mut self, resource: Resource, now: Time) -> Duration {
        let Resource::Origin(origin_hash) = resource else { return Duration::ZERO };
        self.origins.get_mut(&origin_hash).map_or(MIN_ORIGIN_RELOAD_DELAY, |origin| {
            origin.last_reload_at =
                (origin.last_reload_at + ORIGIN_RELOAD_INTERVAL).max(now + MIN_ORIGIN_RELOAD_DELAY);
            origin.last_reload_at.duration_since(now)
        })
    }

    /// Returns how many queues may be loaded from the schedule now.
    pub fn count_loadable_queues(&self) -> usize {
        let waiter_counts = [Resource::Read, Resource::Bytes, Resource::Socket].map(|resource| {
            self.waiter_count(resource, Priority::Failing)
                + self.waiter_count(resource, Priority::Backlog)
        });
        MAX_BACKGROUND_WAITERS.saturating_sub(waiter_counts.iter().sum())
    }

    pub fn is_waiting(&self, resource: Resource, queue_id: QueueId) -> bool {
        !self.waiters.is_empty() && self.waiters.contains(&(resource, queue_id))
    }

    /// Returns a released resource, and the order in which to wake its waiters. The order is random,
    /// so that no priority starves.
    pub fn pop_released_resource(&mut self) -> Option<(Resource, [Priority; 4])> {
        let (resource, mut priorities) = (self.released_resources.pop()?, Priority::ALL);
        priorities.rotate_left(fastrand::usize(..4));
        Some((resource, priorities))
    }

    pub fn waiter_count(&self, resource: Resource, priority: Priority) -> usize {
        self.wait_queues.get(&(resource, priority)).map_or(0, VecDeque::len)
    }

    pub fn pop_waiter(&mut self, resource: Resource, priority: Priority) -> Option<QueueId> {
        let wait_queue = self.wait_queues.get_mut(&(resource, priority))?;
        let queue_id = wait_queue.pop_front()?;
        if wait_queue.is_empty() {
            self.wait_queues.remove(&(resource, priority));
        }
        self.waiters.remove(&(resource, queue_id));
        Some(queue_id)
    }

    fn mark_released(&mut self, resource: Resource) {
        if !self.wait_queues.is_empty()
            && !self.released_resources.contains(&resource)
            && Priority::ALL.into_iter().any(|priority| self.waiter_count(resource, priority) > 0)
        {
            self.released_resources.push(resource);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_queue_starves_neither_large_nor_small_payloads() {
        let (mut limiter, large_size) = (ResourceLimiter::new(DestinationKind::Sink), 25 << 20);
        let [mut slow_usage, mut first_usage, mut second_usage, mut small_usage] =
            Default::default();
        while limiter.acquire_bytes(&mut slow_usage, 1 << 20).is_ok() {}

        assert_eq!(limiter.acquire_bytes(&mut first_usage, large_size), Ok(()));
        assert_eq!(limiter.acquire_bytes(&mut first_usage, 1), Err(Resource::Bytes));
        assert_eq!(limiter.acquire_bytes(&mut second_usage, large_size), Err(Resource::Bytes));
        assert!((0..1000).all(|_| limiter.acquire_bytes(&mut small_usage, 1024).is_ok()));
        limiter.release_bytes(&mut first_usage, large_size);
        assert_eq!(limiter.acquire_bytes(&mut second_usage, large_size), Ok(()));
    }
}
