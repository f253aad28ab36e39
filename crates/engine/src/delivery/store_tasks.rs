//! Store operations for a destination queue. Each runs in its own task and sends its result to the
//! dispatcher as a `Command`.

use std::{sync::Arc, time::Duration};

use hookrelay_model::{DeliveryId, IdGenerator, QueueId, Reason, SignalCode, SourceId, Time};
use hookrelay_registry::{Keyring, Registry};
use hookrelay_store::{
    DueDelivery, EventRecord, PendingDelivery, Store, StoreError, StoredPayload,
};

use super::{
    command::{Command, DispatcherHandle},
    job::{Job, LoadedEvent},
    order_keys::update_order_keys,
    prefetch_buffer::{FetchLimits, ReservedDeliveries},
    url_target::{UrlTarget, UrlTargetError},
};
use crate::{
    batching::chunk_by_size, clock::Clock, cpu_bound::run_cpu_bound, task::TaskGroup,
    telemetry::Signals,
};

const ABANDON_BATCH_SIZE: usize = 1000;
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub struct StoreTasks {
    pub store: Store,
    pub clock: Clock,
    pub id_generator: Arc<IdGenerator>,
    pub keyring: Arc<Keyring>,
    pub registry: Registry,
    pub signals: Arc<Signals>,
    pub tasks: TaskGroup,
    pub dispatcher: DispatcherHandle,
}

impl StoreTasks {
    pub fn find_due_deliveries(self: &Arc<Self>, queue_id: QueueId, limits: FetchLimits) {
        self.spawn_operation(async move |store_tasks| {
            // A probe uses the newest delivery, which is the least likely to fail for the same
            // payload-specific reason.
            let (now, is_probe) = (store_tasks.clock.now(), limits.is_probe);
            let due_deliveries = store_tasks
                .store
                .pending()
                .list_due_deliveries(queue_id, now, limits.row_limit, is_probe)
                .await;
            Command::DueDeliveriesFound(
                queue_id,
                due_deliveries.inspect_err(log_store_error),
                limits,
            )
        });
    }

    /// Loads `reserved_deliveries`, omitting those that are not due by `due_by`.
    pub fn load_jobs(
        self: &Arc<Self>,
        queue_id: QueueId,
        reserved_deliveries: ReservedDeliveries,
        due_by: Time,
    ) {
        self.spawn_operation(async move |store_tasks| {
            let jobs = store_tasks
                .load_jobs_in_batches(&reserved_deliveries, due_by)
                .await
                .inspect_err(log_store_error);
            Command::JobsLoaded(queue_id, reserved_deliveries, jobs)
        });
    }

    /// See `expedite_retries` of the store. Retries until the store is available.
    pub fn expedite_retries(self: &Arc<Self>, queue_id: QueueId, restores_order: bool) {
        self.spawn_operation(async move |store_tasks| {
            let Self { store, clock, .. } = &*store_tasks;
            while let Err(error @ StoreError::Unavailable(_)) =
                store.due_times().expedite_retries(queue_id, restores_order, clock.now()).await
            {
                log_and_back_off(&error).await;
            }
            Command::StoreTaskDone(queue_id)
        });
    }

    /// Applies the `order_by` of the routes from `source_ids` to the pending deliveries of `queue_id`.
    pub fn update_order_keys(self: &Arc<Self>, queue_id: QueueId, source_ids: Vec<SourceId>) {
        self.spawn_operation(async move |store_tasks| {
            let (store, snapshot) = (&store_tasks.store, store_tasks.registry.snapshot());
            while let Err(error) =
                update_order_keys(store, &snapshot, &source_ids, queue_id.sink_id()).await
            {
                log_and_back_off(&error).await;
            }
            Command::StoreTaskDone(queue_id)
        });
    }

    /// Marks the deliveries that are pending at the time of the call as dead.
    pub fn abandon_pending_deliveries(self: &Arc<Self>, queue_id: QueueId) {
        self.spawn_operation(async move |store_tasks| {
            let newest_row_id =
                store_tasks.id_generator.next_event_id(store_tasks.clock.now_micros(), 1).row_id;
            loop {
                match store_tasks.abandon_batch(queue_id, newest_row_id).await {
                    Ok(1..) => {}
                    Ok(0) => return Command::StoreTaskDone(queue_id),
                    Err(error) => log_and_back_off(&error).await,
                }
            }
        });
    }

    fn spawn_operation<F>(self: &Arc<Self>, operation: impl FnOnce(Arc<Self>) -> F)
    where
        F: Future<Output = Command> + Send + 'static,
    {
        let (dispatcher, operation) = (self.dispatcher.clone(), operation(self.clone()));
        self.tasks.spawn(async move { dispatcher.send(operation.await) });
    }

    /// Loads in batches, because the queue's byte reservation covers the jobs but not also the rows
    /// that they are built from.
    async fn load_jobs_in_batches(
        &self,
        reserved_deliveries: &ReservedDeliveries,
        due_by: Time,
    ) -> Result<Vec<Job>, StoreError> {
        let deliveries =
            reserved_deliveries.unattempted.iter().chain(&reserved_deliveries.scheduled);
        let mut jobs = Vec::new();
        for (batch, size_bytes) in
            chunk_by_size(deliveries.map(|delivery| (*delivery, delivery.size_bytes)))
        {
            let row_ids: Vec<_> = batch.iter().map(|delivery| delivery.row_id).collect();
            match self.store.pending().load_due_deliveries(&row_ids, due_by).await {
                Err(error) if error.is_unreadable_data() => {
                    for delivery in batch {
                        jobs.extend(self.load_single_job(delivery, due_by).await?);
                    }
                }
                result => {
                    let rows = result?;
                    run_cpu_bound(size_bytes / 8, || {
                        jobs.extend(rows.into_iter().map(|row| self.build_job(row)))
                    });
                }
            }
        }
        Ok(jobs)
    }

    /// If the event or the payload is unreadable, returns a job whose attempt marks the delivery as
    /// dead.
    async fn load_single_job(
        &self,
        DueDelivery { row_id, order_key, size_bytes }: DueDelivery,
        due_by: Time,
    ) -> Result<Option<Job>, StoreError> {
        let error = match self.store.pending().load_due_deliveries(&[row_id], due_by).await {
            Err(error) if error.is_unreadable_data() => error,
            result => {
                let row = result?.pop();
                return Ok(run_cpu_bound(size_bytes / 8, || row.map(|row| self.build_job(row))));
            }
        };
        let progress = self.store.pending().load_delivery_progress(row_id, due_by).await?;
        Ok(progress.map(|progress| Job {
            // The nonce is in the event's row, and only a sent message needs it.
            id: DeliveryId { row_id, nonce: 0 },
            order_key,
            progress,
            size_bytes,
            loaded_event: Err(self.report_damage(&error)),
            was_loaded_from_store: true,
        }))
    }

    /// Raises `store-damaged`, and returns `error` as the detail of the dead delivery.
    fn report_damage(&self, error: &dyn std::fmt::Display) -> String {
        self.signals.raise(SignalCode::StoreDamaged.into(), error);
        error.to_string()
    }

    /// Abandons a batch of the pending deliveries up to `max_row_id`, and returns its size.
    async fn abandon_batch(&self, queue_id: QueueId, max_row_id: i64) -> Result<usize, StoreError> {
        let pending = self.store.pending();
        let batch = pending.list_queue_batch(queue_id, max_row_id, ABANDON_BATCH_SIZE).await?;
        self.store
            .transitions()
            .abandon_deliveries(&batch, Reason::SinkUnreachable, self.clock.now(), None)
            .await?;
        Ok(batch.len())
    }

    fn build_job(&self, pending_delivery: PendingDelivery) -> Job {
        let PendingDelivery { id, order_key, progress, event, payload } = pending_delivery;
        let (size_bytes, loaded_event) = (event.size_bytes, self.decode_event(event, payload));
        Job { id, order_key, progress, size_bytes, loaded_event, was_loaded_from_store: true }
    }

    fn decode_event(
        &self,
        event: EventRecord,
        payload: Option<StoredPayload>,
    ) -> Result<Arc<LoadedEvent>, String> {
        let payload =
            payload.ok_or_else(|| self.report_damage(&"the payload is missing from the store"))?;
        let payload = payload.decompress().map_err(|error| self.report_damage(&error))?;
        let url_target = event.destination.as_deref().map(|destination| {
            UrlTarget::decrypt(
                event.id.row_id,
                destination,
                &self.keyring,
                &self.registry.snapshot(),
            )
        });
        if let Some(Err(error @ UrlTargetError::Undecryptable)) = &url_target {
            self.signals.raise(SignalCode::SecretsUnavailable.into(), error);
        }
        let url_target = url_target.transpose().map_err(|error| error.to_string())?;
        Ok(Arc::new(LoadedEvent { event: event.into(), payload, url_target }))
    }
}

fn log_store_error(error: &StoreError) {
    tracing::debug!(%error, "a destination queue could not access the store");
}

async fn log_and_back_off(error: &StoreError) {
    log_store_error(error);
    tokio::time::sleep(RETRY_DELAY).await;
}
