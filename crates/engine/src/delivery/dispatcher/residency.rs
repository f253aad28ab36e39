//! Decides which queues are in memory. Any number may have pending deliveries: the others are in
//! the schedule, or only in the store.

use std::time::Duration;

use hookrelay_model::{DestinationKind, QueueId, SourceId, Time, policy::FlowControl};

use super::Dispatcher;
use crate::delivery::destination_queue::DestinationQueue;

/// Above this count, a quarter of the queues are evicted.
pub(super) const MAX_QUEUES: usize = 20_000;
/// An idle queue is kept this long, because it knows whether its destination is healthy.
const IDLE_TIMEOUT: Duration = Duration::from_hours(1);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_mins(10);

impl Dispatcher {
    pub(super) fn ensure_queue(&mut self, queue_id: QueueId) {
        self.queues.entry(queue_id).or_insert_with(|| {
            let destination = self.snapshot.resolve_destination(queue_id.sink_id());
            // The previous owner of the shard may just have used the rate limit's burst.
            let flow_control = match self.lease_start_times.get(&queue_id.shard_id()) {
                Some(leased_at) => {
                    let rate = destination.and_then(|destination| destination.limits.rate);
                    FlowControl::after_takeover(rate, *leased_at)
                }
                None => FlowControl::default(),
            };
            let mut queue = DestinationQueue::new(queue_id, flow_control, destination);
            // The backlog may have been accepted under an earlier config.
            let rules = self.order_rules.get(&queue_id.sink_id()).into_iter().flatten();
            queue.reordered_source_ids.extend(rules.map(|(source_id, _)| SourceId(*source_id)));
            queue.into()
        });
    }

    pub(super) fn remove_queue(&mut self, queue_id: QueueId) {
        if let Some(time) = self.queues.remove(&queue_id).and_then(|queue| queue.wake_at) {
            self.timers.remove(&(time, queue_id));
        }
    }

    /// Records that the store has a delivery of `queue_id` that is due at `due_at`.
    pub(super) fn schedule_queue(&mut self, queue_id: QueueId, due_at: Time) {
        if self.queues.get(&queue_id).is_some_and(|queue| !queue.is_deferred()) {
            self.update_queue(queue_id, |queue, _| queue.buffer_mut().schedule_read(due_at));
        } else if self.can_run_queue(queue_id) {
            self.schedules[queue_id.kind() as usize].insert(due_at, queue_id);
        }
    }

    /// The store is polled when a queue that cannot run becomes able to.
    fn can_run_queue(&self, queue_id: QueueId) -> bool {
        !self.is_stopping
            && self.owns_queue(queue_id)
            && !self.paused_sink_ids.contains(&queue_id.sink_id())
            && self.snapshot.resolve_destination(queue_id.sink_id()).is_some()
    }

    /// Loads the queues that are due first, as far as the wait queues have room.
    pub(super) fn load_due_queues(&mut self) {
        for index in DestinationKind::ALL.map(|kind| kind as usize) {
            for _ in 0..self.limiters[index].count_loadable_queues() {
                let Some(queue_id) = self.schedules[index].pop_due(self.wall_now) else { break };
                if self.can_run_queue(queue_id) {
                    self.ensure_queue(queue_id);
                }
                self.run_on_queue(queue_id, |queue, _| queue.activate());
                self.advance_queue(queue_id);
            }
            self.schedules[index].release_poller(self.wall_now);
        }
    }

    /// Returns the delay until `load_due_queues` has work, unless it must wait for a resource.
    pub(super) fn get_next_load_delay(&self) -> Option<Duration> {
        let due_times =
            (self.schedules.iter().zip(&self.limiters)).filter_map(|(schedule, limiter)| {
                schedule.next_due_at().filter(|_| limiter.count_loadable_queues() > 0)
            });
        due_times.min().map(|due_at| due_at.duration_since(self.wall_now))
    }

    pub(super) fn evict_queues(&mut self) {
        let is_over_limit = self.queues.len() > self.eviction_threshold;
        if !is_over_limit && self.now.duration_since(self.last_eviction_at) < IDLE_CHECK_INTERVAL {
            return;
        }
        let drained_queues = self.queues.iter().filter(|(_, queue)| queue.is_drained());
        let queue_ids: Vec<_> = drained_queues.map(|(queue_id, _)| *queue_id).collect();
        let mut candidates: Vec<_> = (queue_ids.into_iter())
            .filter_map(|queue_id| {
                self.run_on_queue(queue_id, |queue, context| {
                    let is_limiting = queue.is_limiting(context);
                    let is_expired = queue.is_idle()
                        && !is_limiting
                        && context.now.duration_since(queue.last_advanced_at) > IDLE_TIMEOUT;
                    // What is cheapest to lose sorts first.
                    let is_sink = queue_id.kind() == DestinationKind::Sink;
                    let value = (is_sink, is_limiting, queue.is_healthy(), queue.last_advanced_at);
                    (!is_expired, value, queue_id)
                })
            })
            .collect();
        candidates.sort_unstable();
        let max_count = if is_over_limit { MAX_QUEUES * 3 / 4 } else { usize::MAX };
        for (is_current, _, queue_id) in candidates {
            if is_current && self.queues.len() <= max_count {
                break;
            }
            self.run_on_queue(queue_id, |queue, context| queue.schedule_reload(context));
            self.remove_queue(queue_id);
        }
        self.eviction_threshold = MAX_QUEUES.max(self.queues.len() + MAX_QUEUES / 4);
        self.last_eviction_at = self.now;
    }
}
