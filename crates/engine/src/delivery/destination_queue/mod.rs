//! The scheduler of one destination: a sink, or one `/ingest` URL.

mod outcomes;
mod store_access;

use hookrelay_model::{
    QueueId, Signal, SignalCode, SourceId, Time,
    policy::{AttemptRole, FlowControl, FlowControlSettings, Priority, SendPermission},
};
use hookrelay_registry::Destination;

use super::{
    attempt_result::AttemptStart,
    job::Job,
    order_probe::OrderProbe,
    prefetch_buffer::PrefetchBuffer,
    queue_context::QueueContext,
    resource_limiter::{Resource, ResourceUsage},
};

/// Times are from the monotonic clock, except for the due times in `buffer`.
pub struct DestinationQueue {
    id: QueueId,
    flow_control: FlowControl,
    buffer: PrefetchBuffer,
    usage: ResourceUsage,
    order_probe: OrderProbe,
    /// A queue has at most one store task in flight.
    store_task: Option<StoreTask>,
    /// The store changed while that task was in flight, so its result is discarded.
    is_store_task_stale: bool,
    retry_read_at: Time,
    /// The retries in the store must be made due before the next attempt.
    needs_expedite: bool,
    /// The queue found a wait queue full, and does nothing until the schedule returns it.
    is_deferred: bool,
    /// The sources whose `order_by` may differ from the one that their pending deliveries have.
    pub reordered_source_ids: Vec<SourceId>,
    /// This queue's entry in the dispatcher's `timers`.
    pub wake_at: Option<Time>,
    pub last_advanced_at: Time,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StoreTask {
    Read,
    Expedite,
    /// A bulk update, which holds none of the limiter's reads because it can take long.
    Update,
}

impl DestinationQueue {
    pub fn new(id: QueueId, flow_control: FlowControl, destination: Option<Destination>) -> Self {
        let mut queue = Self {
            id,
            flow_control,
            buffer: PrefetchBuffer::default(),
            usage: ResourceUsage::default(),
            order_probe: OrderProbe::default(),
            store_task: None,
            is_store_task_stale: false,
            retry_read_at: Time(0),
            needs_expedite: false,
            is_deferred: false,
            reordered_source_ids: Vec::new(),
            wake_at: None,
            last_advanced_at: Time(0),
        };
        // The store may have older deliveries, which must be sent first.
        if let Some(destination) =
            destination.filter(|destination| destination.limits.concurrency == 1)
        {
            queue.buffer.schedule_read(Time(0));
            queue.needs_expedite = destination.is_notification();
        }
        queue
    }

    /// Starts all attempts and store reads that are possible now, and returns the time of the next
    /// call.
    pub fn advance(&mut self, context: &mut QueueContext<'_>) -> Option<Time> {
        self.last_advanced_at = context.now;
        let (Some((destination, flow_settings)), Some(lease_epoch), false) =
            (context.settings, context.lease_epoch, self.is_deferred)
        else {
            return self.suspend(context, None);
        };
        if self.store_task.is_some_and(|task| task != StoreTask::Read) {
            return self.suspend(context, None);
        }
        if !self.reordered_source_ids.is_empty() {
            return self.run_when_drained(context, Self::update_order_keys);
        }
        if self.needs_expedite {
            return self.run_when_drained(context, Self::expedite_retries);
        }
        loop {
            let has_unattempted = self.buffer.has_unattempted() || self.store_task.is_some();
            let permission =
                self.flow_control.get_send_permission(&flow_settings, has_unattempted, context.now);
            let is_probe = permission == SendPermission::Probe;
            match permission {
                // Otherwise the next delivery, possibly weeks later, would inherit this outage. A
                // sink's signal stays open, because nothing has shown that the sink works.
                SendPermission::Probe | SendPermission::GiveUp if self.is_idle() => {
                    self.reset_outage();
                }
                SendPermission::GiveUp => {
                    return self.run_when_drained(context, Self::abandon_pending_deliveries);
                }
                SendPermission::Blocked(until) => return self.suspend(context, Some(until)),
                SendPermission::RateLimited(until) => {
                    let read_at = self.start_read_if_needed(context, &destination, false);
                    let send_at = self.buffer.peek().map(|_| until);
                    return read_at.into_iter().chain(send_at).min();
                }
                SendPermission::Probe if self.usage.in_flight_count() > 0 => return None,
                SendPermission::Allowed | SendPermission::Probe => {
                    if self.try_start_order_probe(context, &destination) {
                        return None;
                    }
                    let limits = (destination.limits.concurrency, &flow_settings);
                    if !self.try_start_attempt(context, limits, lease_epoch, is_probe) {
                        return self.start_read_if_needed(context, &destination, is_probe);
                    }
                }
            }
        }
    }

    /// Drops the queued jobs, and returns `until` as the wake-up time.
    fn suspend(&mut self, context: &mut QueueContext<'_>, until: Option<Time>) -> Option<Time> {
        if self.buffer.peek().is_some() {
            self.order_probe.cancel_loading();
        }
        self.buffer.drop_queued_jobs(context.limiter, &mut self.usage);
        until.filter(|until| *until != Time::NEVER)
    }

    /// Makes the queue advance again when `resource` may be available.
    fn wait_for_resource(&mut self, resource: Resource, context: &mut QueueContext<'_>) {
        // An attempt in flight advances the queue when it finishes.
        if context.limiter.add_waiter(resource, self.usage.priority, self.id)
            || self.usage.in_flight_count() > 0
        {
            return;
        }
        self.suspend(context, None);
        (self.is_deferred, self.usage.priority) =
            (true, self.usage.priority.min(Priority::Backlog));
        let delay = context.limiter.plan_reload(resource, context.now);
        context.schedule.insert(context.wall_now + delay, self.id);
    }

    fn reset_outage(&mut self) {
        self.flow_control.give_up();
        self.order_probe = OrderProbe::default();
    }

    /// Returns whether the queue must wait for the oldest failed delivery to be loaded.
    fn try_start_order_probe(
        &mut self,
        context: &mut QueueContext<'_>,
        destination: &Destination,
    ) -> bool {
        let is_breaker_open = self.flow_control.is_circuit_breaker_open();
        // A webhook's retries keep their schedule unless the sink is known to be down.
        if self.usage.in_flight_count() > 0 || !(is_breaker_open || destination.is_notification()) {
            return false;
        }
        let oldest_failure =
            self.order_probe.request_probe(self.buffer.peek(), is_breaker_open, context.now);
        oldest_failure.map(|delivery| self.load_oldest_failure(context, delivery)).is_some()
    }

    /// Starts the next queued job if the concurrency and socket limits allow it. Returns whether
    /// one started.
    fn try_start_attempt(
        &mut self,
        context: &mut QueueContext<'_>,
        (concurrency, flow_settings): (usize, &FlowControlSettings),
        lease_epoch: i64,
        is_probe: bool,
    ) -> bool {
        let Some(job) = self.buffer.peek().filter(|_| self.usage.in_flight_count() < concurrency)
        else {
            return false;
        };
        if self.usage.priority == Priority::Backlog && job.progress.last_attempt_at.is_some() {
            self.usage.priority = Priority::Failing;
        }
        let origin_hash = job.origin_hash();
        if let Err(resource) =
            context.limiter.acquire_socket(&mut self.usage, origin_hash, concurrency)
        {
            self.wait_for_resource(resource, context);
            return false;
        }
        let finished_count_at_start = self.flow_control.start_attempt(flow_settings, context.now);
        let Some(job) = self.buffer.pop() else { return false };
        let role = match (self.order_probe.start_attempt(job.id.row_id), is_probe) {
            (true, _) => AttemptRole::OrderProbe,
            (false, true) if self.buffer.has_sole_candidate() => AttemptRole::SoleProbe,
            (false, true) => AttemptRole::Probe,
            (false, false) => AttemptRole::Regular,
        };
        let attempt_start = AttemptStart {
            queue_id: self.id,
            lease_epoch,
            finished_count_at_start,
            role,
            priority: self.usage.priority,
            origin_hash,
        };
        context.workers.attempt_runner.spawn_attempt(context.snapshot.clone(), job, attempt_start);
        true
    }

    /// Returns the maximum number of queued jobs of each kind.
    fn compute_prefetch_limit(&self, destination: &Destination, now: Time) -> usize {
        match destination.is_notification() {
            // The store decides what is sent next, so that a critical event goes first.
            true => destination.limits.concurrency,
            false => self.buffer.compute_prefetch_limit(destination.limits.concurrency, now),
        }
    }

    pub fn offer_job(&mut self, job: Job, context: &mut QueueContext<'_>) {
        self.mark_new_delivery();
        let is_urgent = job.progress.flags.is_urgent;
        if is_urgent {
            self.suspend(context, None);
            self.flow_control.allow_probe(context.now);
        }
        let may_have_backlog =
            self.store_task.is_some() || self.buffer.may_have_unattempted_in_store();
        let prefetch_limit = context.settings.map_or(0, |(destination, _)| {
            let is_fifo = destination.limits.concurrency == 1 && job.order_key.is_none();
            // A probe is selected by a read of the store.
            match is_fifo && may_have_backlog || self.flow_control.is_circuit_breaker_open() {
                true => 0,
                false => self.compute_prefetch_limit(&destination, context.now),
            }
        });
        self.buffer.offer_job(job, prefetch_limit, context.limiter, &mut self.usage);
    }

    /// Called when another node has stored a delivery for this queue.
    pub fn handle_remote_delivery(&mut self, context: &mut QueueContext<'_>) {
        self.mark_new_delivery();
        if context.settings.is_some_and(|(destination, _)| destination.is_notification()) {
            // It may be urgent.
            self.suspend(context, None);
            self.flow_control.allow_probe(context.now);
        }
        self.buffer.schedule_read(Time(0));
    }

    fn mark_new_delivery(&mut self) {
        if self.usage.priority == Priority::Backlog && !self.is_deferred {
            self.usage.priority = Priority::New;
        }
    }

    /// Called when the schedule returns this queue.
    pub fn activate(&mut self) {
        self.is_deferred = false;
        self.buffer.schedule_read(Time(0));
    }

    /// Called after deliveries were replayed or cancelled in the store, which makes the buffer
    /// stale.
    pub fn handle_external_change(&mut self, context: &mut QueueContext<'_>) {
        self.invalidate_buffer(context);
        self.order_probe.restart();
        self.flow_control.handle_changed_deliveries(context.now);
    }

    /// Ends the waits for a 429, for the next probe and for retries.
    pub fn end_waits(&mut self, context: &mut QueueContext<'_>) {
        self.flow_control.end_waits(context.now);
        (self.needs_expedite, self.is_deferred) = (true, false);
    }

    fn invalidate_buffer(&mut self, context: &mut QueueContext<'_>) {
        self.suspend(context, None);
        self.is_store_task_stale = self.store_task.is_some();
        self.buffer.schedule_read(Time(0));
    }

    /// All `/ingest` URLs share one signal, so the recovery of one URL does not resolve it.
    fn resolve_unhealthy_signal(&self, context: &QueueContext<'_>) {
        if let Some((Destination { name, sink: Some(_), .. }, _)) = context.settings {
            context.workers.signals.resolve(&Signal::for_sink(SignalCode::SinkUnhealthy, name));
        }
    }

    fn raise_signal(context: &QueueContext<'_>, code: SignalCode, detail: &dyn std::fmt::Display) {
        if let Some((destination, _)) = context.settings {
            context.workers.signals.raise(Signal::for_sink(code, destination.name), detail);
        }
    }

    pub fn buffer_mut(&mut self) -> &mut PrefetchBuffer {
        &mut self.buffer
    }

    pub fn is_deferred(&self) -> bool {
        self.is_deferred
    }

    /// Returns whether nothing is buffered or in flight, so that the queue can be dropped or handed
    /// over.
    pub fn is_drained(&self) -> bool {
        self.buffer.is_empty() && self.store_task.is_none()
    }

    /// Returns whether no delivery is known to be pending, in memory or in the store.
    pub fn is_idle(&self) -> bool {
        self.is_drained() && self.buffer.next_read_at().is_none()
    }

    /// Returns whether a new queue would ignore a rate limit, a 429 or an open circuit breaker.
    pub fn is_limiting(&self, context: &QueueContext<'_>) -> bool {
        (context.settings)
            .is_some_and(|(_, settings)| self.flow_control.is_limiting(&settings, context.now))
    }

    pub fn is_healthy(&self) -> bool {
        self.usage.priority == Priority::Healthy
    }

    /// Leaves an entry in the schedule if the store has deliveries. Call this before dropping a
    /// drained queue.
    pub fn schedule_reload(&self, context: &mut QueueContext<'_>) {
        let Some(due_at) = self.buffer.next_read_at().filter(|_| !self.is_deferred) else { return };
        let delay = self.wake_at.unwrap_or_default().duration_since(context.now);
        let reload_at = if due_at > context.wall_now { due_at } else { context.wall_now + delay };
        context.schedule.insert(reload_at, self.id);
    }
}
