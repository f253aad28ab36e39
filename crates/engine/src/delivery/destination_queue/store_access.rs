//! Starts a queue's store tasks, and handles their results.

use std::time::Duration;

use hookrelay_model::{SignalCode, Time};
use hookrelay_registry::Destination;
use hookrelay_store::{DueDeliveries, DueDelivery, StoreError};

use super::{DestinationQueue, StoreTask};
use crate::delivery::{
    job::Job,
    prefetch_buffer::{FetchLimits, ReservedDeliveries},
    queue_context::QueueContext,
    resource_limiter::Resource,
};

const STORE_RETRY_DELAY: Duration = Duration::from_millis(500);

impl DestinationQueue {
    /// Drops the queued jobs, and calls `spawn_task` if nothing is in flight.
    pub(super) fn run_when_drained(
        &mut self,
        context: &mut QueueContext<'_>,
        spawn_task: fn(&mut Self, &mut QueueContext<'_>),
    ) -> Option<Time> {
        self.suspend(context, None);
        if self.is_drained() {
            spawn_task(self, context);
        }
        None
    }

    pub(super) fn update_order_keys(&mut self, context: &mut QueueContext<'_>) {
        self.store_task = Some(StoreTask::Update);
        let source_ids = std::mem::take(&mut self.reordered_source_ids);
        context.workers.store_tasks.update_order_keys(self.id, source_ids);
    }

    pub(super) fn expedite_retries(&mut self, context: &mut QueueContext<'_>) {
        if let Err(resource) = context.limiter.acquire_read() {
            return self.wait_for_resource(resource, context);
        }
        (self.store_task, self.needs_expedite) = (Some(StoreTask::Expedite), false);
        self.order_probe.restart();
        // While the breaker is open, attempted deliveries must stay behind the candidates for probes.
        let restores_order = !self.flow_control.is_circuit_breaker_open()
            && context.settings.is_some_and(|(destination, _)| destination.limits.concurrency == 1);
        context.workers.store_tasks.expedite_retries(self.id, restores_order);
    }

    pub(super) fn abandon_pending_deliveries(&mut self, context: &mut QueueContext<'_>) {
        self.store_task = Some(StoreTask::Update);
        self.reset_outage();
        let detail = "the circuit breaker stayed open for too long";
        Self::raise_signal(context, SignalCode::DeliveryDead, &detail);
        context.workers.store_tasks.abandon_pending_deliveries(self.id);
    }

    /// Called when a store task that updates deliveries has committed.
    pub fn handle_store_task_done(&mut self, context: &mut QueueContext<'_>) {
        if self.store_task.take() == Some(StoreTask::Expedite) {
            context.limiter.release_read();
        }
        self.is_store_task_stale = false;
        self.suspend(context, None);
        self.buffer.schedule_read(Time(0));
    }

    /// Loads `delivery` to be sent next, even if its retry is not due.
    pub(super) fn load_oldest_failure(
        &mut self,
        context: &mut QueueContext<'_>,
        delivery: DueDelivery,
    ) {
        self.suspend(context, None);
        if !self.is_drained() {
            return;
        }
        let reserved_deliveries = context.limiter.acquire_read().and_then(|()| {
            (self.buffer.reserve_single_delivery(delivery, context.limiter, &mut self.usage))
                .inspect_err(|_| context.limiter.release_unused_read())
        });
        match reserved_deliveries {
            Ok(reserved_deliveries) => {
                self.store_task = Some(StoreTask::Read);
                self.order_probe.start_loading(delivery.row_id);
                context.workers.store_tasks.load_jobs(self.id, reserved_deliveries, Time::NEVER);
            }
            Err(resource) => self.wait_for_resource(resource, context),
        }
    }

    /// Starts a store read if one is needed now. Otherwise returns when one may be needed.
    pub(super) fn start_read_if_needed(
        &mut self,
        context: &mut QueueContext<'_>,
        destination: &Destination,
        is_probe: bool,
    ) -> Option<Time> {
        let QueueContext { now, wall_now, .. } = *context;
        if self.store_task.is_some()
            || self.is_deferred
            || is_probe && self.buffer.peek().is_some()
            || context.limiter.is_waiting(Resource::Bytes, self.id)
        {
            return None;
        }
        if now < self.retry_read_at {
            return Some(self.retry_read_at);
        }
        let prefetch_limit =
            if is_probe { 1 } else { self.compute_prefetch_limit(destination, now) };
        if !self.buffer.should_read(prefetch_limit, wall_now) {
            // If a read is due but the buffer is full, the next finished attempt triggers it.
            let due_at = self.buffer.get_next_due_time_after(wall_now)?;
            return Some(now + due_at.duration_since(wall_now));
        }
        match context.limiter.acquire_read() {
            Ok(()) => {
                self.store_task = Some(StoreTask::Read);
                let fetch_limits = self.buffer.begin_read(prefetch_limit, is_probe);
                context.workers.store_tasks.find_due_deliveries(self.id, fetch_limits);
            }
            Err(resource) => self.wait_for_resource(resource, context),
        }
        None
    }

    pub fn handle_due_deliveries(
        &mut self,
        due_deliveries: Result<DueDeliveries, StoreError>,
        fetch_limits: FetchLimits,
        context: &mut QueueContext<'_>,
    ) {
        let Ok(due_deliveries) = due_deliveries else { return self.finish_read(context, true) };
        let (reserved_deliveries, exhausted_resource) = self.buffer.reserve_batch(
            due_deliveries,
            fetch_limits,
            context.limiter,
            &mut self.usage,
        );
        if let Some(resource) = exhausted_resource {
            self.wait_for_resource(resource, context);
        }
        if reserved_deliveries.unattempted.is_empty() && reserved_deliveries.scheduled.is_empty() {
            self.finish_read(context, false);
        } else {
            context.workers.store_tasks.load_jobs(self.id, reserved_deliveries, context.wall_now);
        }
    }

    pub fn handle_loaded_jobs(
        &mut self,
        reserved_deliveries: ReservedDeliveries,
        jobs: Result<Vec<Job>, StoreError>,
        context: &mut QueueContext<'_>,
    ) {
        let has_failed = jobs.is_err();
        let jobs = jobs.ok().filter(|_| !self.is_store_task_stale);
        match jobs.as_deref() {
            None => self.order_probe.cancel_loading(),
            Some([]) => self.order_probe.handle_empty_load(),
            Some(_) => {}
        }
        let jobs = jobs.unwrap_or_default();
        self.buffer.enqueue_loaded_jobs(
            reserved_deliveries,
            jobs,
            context.limiter,
            &mut self.usage,
        );
        self.finish_read(context, has_failed);
    }

    fn finish_read(&mut self, context: &mut QueueContext<'_>, has_failed: bool) {
        context.limiter.release_read();
        if has_failed {
            self.delay_next_read(context.now);
        }
        self.store_task = None;
        if std::mem::take(&mut self.is_store_task_stale) {
            self.buffer.schedule_read(Time(0));
        }
    }

    pub(super) fn delay_next_read(&mut self, now: Time) {
        self.retry_read_at = now + STORE_RETRY_DELAY;
        self.buffer.schedule_read(Time(0));
    }
}
