//! The task that commits queued writes, and notifies the dispatcher of each commit.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use hookrelay_store::{Store, StoreError};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};

use super::{
    committer::WriteQueue,
    deferred_outcomes::DeferredOutcomes,
    group::{CommitGroup, MAX_BATCH_WRITES},
};
use crate::{
    delivery::DispatcherHandle,
    telemetry::{Metrics, StoreHealth},
};

/// On PostgreSQL, the delay between outcome commits once a batch has `MIN_OUTCOMES_FOR_DELAY`
/// outcomes and none has an order key. Nothing waits for such outcomes, so larger batches are
/// cheaper.
const OUTCOME_BATCH_DELAY: Duration = Duration::from_millis(20);
const MIN_OUTCOMES_FOR_DELAY: usize = 16;
const OUTCOME_RETRY_DELAY: Duration = Duration::from_millis(250);

pub struct CommitWriter {
    store: Store,
    store_health: Arc<StoreHealth>,
    metrics: Arc<Metrics>,
    dispatcher: DispatcherHandle,
    /// Held from before a commit of events until the dispatcher has been notified of it.
    notification_lock: Mutex<()>,
}

impl CommitWriter {
    pub fn new(
        store: Store,
        store_health: Arc<StoreHealth>,
        metrics: Arc<Metrics>,
        dispatcher: DispatcherHandle,
    ) -> Self {
        Self { store, store_health, metrics, dispatcher, notification_lock: Mutex::default() }
    }

    pub async fn run(self: Arc<Self>, queue: WriteQueue) {
        let WriteQueue { receiver: mut write_receiver, queued_bytes } = queue;
        let is_cluster = self.store.cluster().is_some();
        let mut uncommitted_outcomes = Vec::new();
        let mut deferred_outcomes = DeferredOutcomes::default();
        loop {
            let first_write = match uncommitted_outcomes.is_empty() && deferred_outcomes.is_empty()
            {
                true => match write_receiver.recv().await {
                    Some(write) => Some(write),
                    None => return,
                },
                false => timeout(OUTCOME_RETRY_DELAY, write_receiver.recv()).await.unwrap_or(None),
            };
            let mut group = CommitGroup::default();
            group.batch.outcomes = uncommitted_outcomes;
            first_write.into_iter().for_each(|write| group.add_write(write));
            while group.has_capacity()
                && let Ok(write) = write_receiver.try_recv()
            {
                group.add_write(write);
            }
            queued_bytes.fetch_sub(group.queued_bytes, Relaxed);

            let outcomes = &group.batch.outcomes;
            let should_delay = is_cluster
                && outcomes.len() >= MIN_OUTCOMES_FOR_DELAY
                && outcomes.iter().all(|outcome| outcome.order_key.is_none());

            uncommitted_outcomes = Vec::new();
            let mut groups = deferred_outcomes.take_due_groups();
            groups.extend((group.len() > 0).then_some(group));
            while let Some(group) = groups.pop() {
                match self.commit_group(group).await {
                    Ok(()) => {}
                    // Retry each write separately, so that one invalid write does not fail the others.
                    Err((StoreError::Rejected(_) | StoreError::Damaged(_), group))
                        if group.len() > 1 =>
                    {
                        groups.extend(group.split_into_single_writes())
                    }
                    Err((error @ StoreError::Rejected(_), group)) => {
                        group.drop_rejected_write(&self.dispatcher, &error)
                    }
                    Err((StoreError::Damaged(_), group)) if group.batch.events.is_empty() => {
                        deferred_outcomes.add_group(*group)
                    }
                    Err((error @ StoreError::Damaged(_), group)) => {
                        self.store_health.record_write_result(Some(&error));
                        group.send_error(&error);
                    }
                    Err((error, mut group)) => {
                        self.store_health.record_write_result(Some(&error));
                        // Also fail the writes queued during the commit, so that each does not wait for
                        // its own timeout.
                        let dequeued_bytes = group.queued_bytes;
                        std::iter::from_fn(|| write_receiver.try_recv().ok())
                            .for_each(|write| group.add_write(write));
                        queued_bytes.fetch_sub(group.queued_bytes - dequeued_bytes, Relaxed);
                        uncommitted_outcomes.append(&mut group.batch.outcomes);
                        group.send_error(&error);
                    }
                }
            }
            if should_delay && write_receiver.len() < MAX_BATCH_WRITES / 4 {
                sleep(OUTCOME_BATCH_DELAY).await;
            }
        }
    }

    async fn commit_group(
        &self,
        mut group: CommitGroup,
    ) -> Result<(), (StoreError, Box<CommitGroup>)> {
        let batch = Arc::new(std::mem::take(&mut group.batch));

        let guard =
            if batch.events.is_empty() { None } else { Some(self.notification_lock.lock().await) };
        let started_at = Instant::now();
        let result = self.store.commit(batch.clone()).await;
        self.metrics.commit_duration.observe(started_at.elapsed());
        // A queue may already have read and sent a delivery whose notification is still pending. If
        // it released the delivery before that notification arrived, it would send it twice.
        let _guard = match guard {
            Some(guard) => guard,
            None => self.notification_lock.lock().await,
        };
        group.batch = Arc::into_inner(batch).unwrap_or_default();
        match result {
            Ok(commit_result) => {
                self.store_health.record_write_result(None);
                group.publish_commit(&self.dispatcher, commit_result);
            }
            Err(error) => return Err((error, Box::new(group))),
        }
        Ok(())
    }
}
