//! The task that runs all destination queues. It does no I/O, so queue state and shared limits need
//! no locks.

mod leases;
mod residency;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use hookrelay_model::{DestinationKind, QueueId, ShardId, SinkId, SourceId, Time};
use hookrelay_registry::{Registry, Snapshot};
use hookrelay_store::{ClusterNotification, Lease};
use tokio::sync::{mpsc, oneshot};

use super::{
    command::{Command, CommitNotification, DispatcherHandle},
    destination_queue::DestinationQueue,
    order_keys::{OrderRules, collect_order_rules},
    queue_context::{QueueContext, QueueWorkers},
    queue_schedule::QueueSchedule,
    resource_limiter::ResourceLimiter,
};
use crate::{clock::Clock, cluster::Membership};

const MAX_COMMANDS_PER_BATCH: usize = 1024;
/// Limits a sleep, because the wall clock can jump during it.
const MAX_SLEEP: Duration = Duration::from_secs(10);
/// Stop waking a wait queue after this many consecutive waiters fail to acquire the released
/// resource.
const MAX_FAILED_WAKEUPS: usize = 4;

pub struct Dispatcher {
    clock: Clock,
    registry: Registry,
    membership: Option<Arc<Membership>>,
    handle: DispatcherHandle,
    workers: QueueWorkers,
    snapshot: Arc<Snapshot>,
    /// Derived from `snapshot`.
    order_rules: OrderRules,
    queues: HashMap<QueueId, Box<DestinationQueue>>,
    /// Indexed by `DestinationKind`, as is `schedules`.
    limiters: [ResourceLimiter; 2],
    schedules: [QueueSchedule; 2],
    max_sockets: usize,
    /// By monotonic time.
    timers: BTreeSet<(Time, QueueId)>,
    /// The queues to advance after the current batch of commands.
    dirty_queue_ids: Vec<QueueId>,
    paused_sink_ids: HashSet<SinkId>,
    /// `None` on SQLite, where this process owns every queue.
    leases: Option<HashMap<ShardId, Lease>>,
    lease_start_times: HashMap<ShardId, Time>,
    /// The epochs of leases that were released but that the database may still list.
    released_epochs: HashSet<i64>,
    /// Whether shards may be waiting to be released once their queues are drained.
    is_handing_over: bool,
    is_stopping: bool,
    stopped_sender: Option<oneshot::Sender<()>>,
    /// The monotonic time of the current batch of commands.
    now: Time,
    wall_now: Time,
    /// Queues are evicted when there are more than this many.
    eviction_threshold: usize,
    last_eviction_at: Time,
}

impl Dispatcher {
    pub fn new(
        clock: Clock,
        registry: Registry,
        membership: Option<Arc<Membership>>,
        handle: DispatcherHandle,
        workers: QueueWorkers,
        max_sockets: usize,
    ) -> Self {
        let snapshot = registry.snapshot();
        Self {
            order_rules: collect_order_rules(&snapshot),
            snapshot,
            queues: HashMap::new(),
            limiters: DestinationKind::ALL.map(ResourceLimiter::new),
            schedules: Default::default(),
            max_sockets,
            timers: BTreeSet::new(),
            dirty_queue_ids: Vec::new(),
            paused_sink_ids: HashSet::new(),
            leases: membership.as_ref().map(|_| HashMap::new()),
            lease_start_times: HashMap::new(),
            released_epochs: HashSet::new(),
            is_handing_over: false,
            is_stopping: false,
            stopped_sender: None,
            now: clock.monotonic_now(),
            wall_now: clock.now(),
            eviction_threshold: residency::MAX_QUEUES,
            last_eviction_at: Time(0),
            clock,
            registry,
            membership,
            handle,
            workers,
        }
    }

    pub async fn run(mut self, mut command_receiver: mpsc::UnboundedReceiver<Command>) {
        let mut commands = Vec::new();
        loop {
            let receive_future = command_receiver.recv_many(&mut commands, MAX_COMMANDS_PER_BATCH);
            let timer_delay = self.timers.first().map(|(time, _)| time.duration_since(self.now));
            match timer_delay.into_iter().chain(self.get_next_load_delay()).min() {
                Some(delay) => _ = tokio::time::timeout(delay.min(MAX_SLEEP), receive_future).await,
                None => _ = receive_future.await,
            }
            (self.now, self.wall_now) = (self.clock.monotonic_now(), self.clock.now());
            commands.drain(..).for_each(|command| self.handle_command(command));
            self.advance_dirty_queues();
            self.load_due_queues();
            self.evict_queues();
            if self.is_handing_over {
                self.release_drained_shards();
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Committed(notification) => self.handle_commit(notification),
            Command::AttemptFinished(attempt) => self
                .update_queue(attempt.start.queue_id, |queue, context| {
                    queue.handle_finished_attempt(*attempt, context)
                }),
            Command::DueDeliveriesFound(queue_id, due_deliveries, fetch_limits) => self
                .update_queue(queue_id, |queue, context| {
                    queue.handle_due_deliveries(due_deliveries, fetch_limits, context)
                }),
            Command::JobsLoaded(queue_id, reserved, jobs) => self
                .update_queue(queue_id, |queue, context| {
                    queue.handle_loaded_jobs(reserved, jobs, context)
                }),
            Command::StoreTaskDone(queue_id) => {
                self.update_queue(queue_id, DestinationQueue::handle_store_task_done)
            }
            Command::QueuesPolled(kind, queues, done_sender) => {
                queues.into_iter().for_each(|(queue_id, time)| self.schedule_queue(queue_id, time));
                self.schedules[kind as usize].hold_poller(self.wall_now, done_sender);
            }
            Command::DeliveriesDue(queue_id) if self.owns_queue(queue_id) => {
                self.ensure_queue(queue_id);
                self.update_queue(queue_id, DestinationQueue::handle_remote_delivery);
            }
            Command::DeliveriesDue(_) => {}
            Command::EndWaits(sink_ids) => self.end_waits(&sink_ids.into_iter().collect()),
            Command::DeliveriesChanged(queue_ids) => {
                for queue_id in queue_ids {
                    if self.owns_queue(queue_id) {
                        self.ensure_queue(queue_id);
                    }
                    self.update_queue(queue_id, DestinationQueue::handle_external_change);
                }
            }
            Command::SetPausedSinks(paused_sink_ids) if paused_sink_ids == self.paused_sink_ids => {
            }
            Command::SetPausedSinks(paused_sink_ids) => {
                let previous_paused_sink_ids =
                    std::mem::replace(&mut self.paused_sink_ids, paused_sink_ids);
                let resumed_sink_ids = &previous_paused_sink_ids - &self.paused_sink_ids;
                if !resumed_sink_ids.is_empty() {
                    self.end_waits(&resumed_sink_ids);
                    self.handle.request_full_poll();
                }
                self.refresh_all_queues();
            }
            Command::Reconfigured => self.apply_current_snapshot(),
            Command::SetLeases(leases) => self.update_leases(leases),
            Command::Barrier(done_sender) => _ = done_sender.send(()),
            Command::Stop(done_sender) => {
                (self.is_stopping, self.is_handing_over, self.stopped_sender) =
                    (true, true, Some(done_sender));
                self.refresh_all_queues();
            }
        }
    }

    /// Tells each queue which of its routes have a new `order_by` in the current snapshot.
    fn update_order_rules(&mut self) {
        let previous_rules =
            std::mem::replace(&mut self.order_rules, collect_order_rules(&self.snapshot));
        for (sink_id, rules) in &self.order_rules {
            let Some(queue) = self.queues.get_mut(&QueueId::from(*sink_id)) else { continue };
            let new_rules = rules.iter().filter(|rule| {
                previous_rules.get(sink_id).is_none_or(|previous| !previous.contains(rule))
            });
            queue.reordered_source_ids.extend(new_rules.map(|(source_id, _)| SourceId(*source_id)));
        }
    }

    /// Handles recorded outcomes first, so that their order keys are released before new jobs are
    /// offered.
    fn handle_commit(&mut self, notification: CommitNotification) {
        // An event may have been routed with a snapshot whose `Reconfigured` command has not
        // arrived yet.
        if !self.registry.is_current(&self.snapshot) {
            self.apply_current_snapshot();
        }
        for (queue_id, row_id) in notification.recorded_outcomes {
            self.update_queue(queue_id, |queue, _| queue.buffer_mut().release_reservation(row_id));
        }
        for queue_id in notification.unblocked_queue_ids {
            self.update_queue(queue_id, |queue, _| queue.buffer_mut().mark_unattempted_available());
        }
        for (queue_id, time) in notification.scheduled_reads {
            self.update_or_notify_owner(queue_id, |queue, _| {
                queue.buffer_mut().schedule_read(time)
            });
        }
        for (queue_id, job) in notification.new_jobs {
            self.update_or_notify_owner(queue_id, |queue, context| queue.offer_job(job, context));
        }
    }

    /// Runs `action` if this node owns the queue `queue_id`. Otherwise notifies the owning node.
    fn update_or_notify_owner(
        &mut self,
        queue_id: QueueId,
        action: impl FnOnce(&mut DestinationQueue, &mut QueueContext<'_>),
    ) {
        match &self.membership {
            Some(membership) if !self.owns_queue(queue_id) => {
                membership.notify_cluster(ClusterNotification::DeliveriesDue(queue_id))
            }
            _ => {
                self.ensure_queue(queue_id);
                self.update_queue(queue_id, action);
            }
        }
    }

    fn owns_queue(&self, queue_id: QueueId) -> bool {
        self.leases.as_ref().is_none_or(|leases| leases.contains_key(&queue_id.shard_id()))
    }

    /// Runs `action` on the queue `queue_id` if it exists, and marks the queue to be advanced.
    fn update_queue(
        &mut self,
        queue_id: QueueId,
        action: impl FnOnce(&mut DestinationQueue, &mut QueueContext<'_>),
    ) {
        if self.run_on_queue(queue_id, action).is_some()
            && self.dirty_queue_ids.last() != Some(&queue_id)
        {
            self.dirty_queue_ids.push(queue_id);
        }
    }

    fn run_on_queue<T>(
        &mut self,
        queue_id: QueueId,
        action: impl FnOnce(&mut DestinationQueue, &mut QueueContext<'_>) -> T,
    ) -> Option<T> {
        let (queue, sink_id) = (self.queues.get_mut(&queue_id)?, queue_id.sink_id());
        let lease_epoch = match &self.leases {
            _ if self.is_stopping => None,
            Some(leases) => leases
                .get(&queue_id.shard_id())
                .filter(|lease| lease.should_keep)
                .map(|lease| lease.epoch),
            None => Some(0),
        };
        let is_paused = self.paused_sink_ids.contains(&sink_id);
        let index = queue_id.kind() as usize;
        let other_socket_count = self.limiters[1 - index].socket_count();
        self.limiters[index].share_sockets(self.max_sockets, other_socket_count);
        let mut context = QueueContext {
            workers: &self.workers,
            snapshot: &self.snapshot,
            limiter: &mut self.limiters[index],
            schedule: &mut self.schedules[index],
            now: self.now,
            wall_now: self.wall_now,
            settings: (self.snapshot.resolve_destination(sink_id))
                .map(|destination| (destination, destination.build_flow_settings(is_paused))),
            lease_epoch,
        };
        Some(action(queue, &mut context))
    }

    /// Marks every queue to be advanced.
    fn refresh_all_queues(&mut self) {
        self.dirty_queue_ids.extend(self.queues.keys());
    }

    /// Ends the waits of the queues of `sink_ids`.
    fn end_waits(&mut self, sink_ids: &HashSet<SinkId>) {
        // A sink's queue may be in the schedule, until its next retry.
        for sink_id in sink_ids {
            let queue_id = QueueId::from(*sink_id);
            if self.snapshot.get_sink(*sink_id).is_some() && self.owns_queue(queue_id) {
                self.ensure_queue(queue_id);
            }
        }
        let queue_ids =
            self.queues.keys().filter(|queue_id| sink_ids.contains(&queue_id.sink_id()));
        for queue_id in queue_ids.copied().collect::<Vec<_>>() {
            self.update_queue(queue_id, DestinationQueue::end_waits);
        }
    }

    fn apply_current_snapshot(&mut self) {
        let previous_snapshot = std::mem::replace(&mut self.snapshot, self.registry.snapshot());
        self.update_order_rules();
        let mut changed_sink_ids: HashSet<_> =
            self.queues.keys().map(|queue_id| queue_id.sink_id()).collect();
        // Only an existing sink, so that adding many sinks loads no queues.
        changed_sink_ids.extend(previous_snapshot.sinks().map(|sink| sink.id));
        changed_sink_ids
            .retain(|sink_id| self.snapshot.has_sink_changed(&previous_snapshot, *sink_id));
        self.end_waits(&changed_sink_ids);
        self.refresh_all_queues();
        self.handle.request_poll(DestinationKind::Sink);
    }

    fn advance_dirty_queues(&mut self) {
        while let Some(&(time, queue_id)) =
            self.timers.first().filter(|(time, _)| *time <= self.now)
        {
            self.timers.remove(&(time, queue_id));
            self.update_queue(queue_id, |queue, _| queue.wake_at = None);
        }
        // Queues that were waiting for a resource go before those that just released it.
        self.wake_waiters();
        let mut dirty_queue_ids = std::mem::take(&mut self.dirty_queue_ids);
        dirty_queue_ids.sort_unstable();
        dirty_queue_ids.dedup();
        dirty_queue_ids.drain(..).for_each(|queue_id| self.advance_queue(queue_id));
        self.dirty_queue_ids = dirty_queue_ids;
        self.wake_waiters();
    }

    fn wake_waiters(&mut self) {
        for index in DestinationKind::ALL.map(|kind| kind as usize) {
            // A woken queue may release another resource by dropping its queued jobs.
            while let Some((resource, priorities)) = self.limiters[index].pop_released_resource() {
                for priority in priorities {
                    let mut failed_wakeup_count = 0;
                    for _ in 0..self.limiters[index].waiter_count(resource, priority) {
                        let waiter = self.limiters[index].pop_waiter(resource, priority);
                        let Some(queue_id) = waiter else { break };
                        self.advance_queue(queue_id);
                        let has_failed = self.limiters[index].is_waiting(resource, queue_id);
                        failed_wakeup_count = if has_failed { failed_wakeup_count + 1 } else { 0 };
                        if failed_wakeup_count == MAX_FAILED_WAKEUPS {
                            break;
                        }
                    }
                }
            }
        }
    }

    fn advance_queue(&mut self, queue_id: QueueId) {
        let timers = self.run_on_queue(queue_id, |queue, context| {
            let wake_at = queue.advance(context);
            (std::mem::replace(&mut queue.wake_at, wake_at), wake_at)
        });
        if let Some((previous_timer, timer)) = timers.filter(|(previous, timer)| previous != timer)
        {
            previous_timer.map(|time| self.timers.remove(&(time, queue_id)));
            self.timers.extend(timer.map(|time| (time, queue_id)));
        }
    }
}
