//! The writes that share one transaction, and the clients that wait for it.

use std::sync::Arc;

use hookrelay_model::{Payload, QueueId, Time};
use hookrelay_store::{
    CHUNKED_BODY_THRESHOLD_BYTES, CommitBatch, CommitResult, CompressedPayload, DedupeKey,
    DeliveryOutcome, DeliveryProgress, DeliveryTransition, EventRecord, InsertResult, NewDelivery,
    NewEvent, RoutingDecision, StoreError,
};
use tokio::sync::oneshot;

use crate::delivery::{Command, CommitNotification, DispatcherHandle, Job, LoadedEvent, UrlTarget};

pub const MAX_BATCH_WRITES: usize = 4096;
const MAX_BATCH_BYTES: usize = 2 << 20;
const EVENT_OVERHEAD_BYTES: usize = 1024;

/// An event in two forms: compressed for the store, and uncompressed for the destination queues.
pub struct IncomingEvent {
    pub new_event: NewEvent,
    pub loaded_event: Arc<LoadedEvent>,
}

impl IncomingEvent {
    pub fn new(
        record: EventRecord,
        payload: Payload,
        url_target: Option<UrlTarget>,
        dedupe_key: Option<DedupeKey>,
        deliveries: Vec<NewDelivery>,
    ) -> Self {
        let record = Arc::new(record);
        // Compress on the request's task, so that the single writer does not have to.
        let compressed_payload = match record.size_bytes > CHUNKED_BODY_THRESHOLD_BYTES {
            true => {
                CompressedPayload::new(&Payload { body: Default::default(), ..payload.clone() })
            }
            false => CompressedPayload::new(&payload),
        };
        Self {
            new_event: NewEvent {
                record: record.clone(),
                payload: compressed_payload,
                dedupe_key,
                deliveries,
            },
            loaded_event: Arc::new(LoadedEvent { event: record, payload, url_target }),
        }
    }
}

type ResultSender = oneshot::Sender<Result<Vec<InsertResult>, StoreError>>;

pub enum WriteRequest {
    Events(Vec<IncomingEvent>, ResultSender),
    Outcome(Box<DeliveryOutcome>),
}

pub fn estimate_queued_bytes(events: &[IncomingEvent]) -> usize {
    events
        .iter()
        .map(|event| {
            event.new_event.record.size_bytes.min(CHUNKED_BODY_THRESHOLD_BYTES)
                + EVENT_OVERHEAD_BYTES
        })
        .sum()
}

/// A batch, with the channels that wait for its results.
#[derive(Default)]
pub struct CommitGroup {
    pub batch: CommitBatch,
    loaded_events: Vec<Arc<LoadedEvent>>,
    /// Each sender with the number of events that it submitted.
    result_senders: Vec<(usize, ResultSender)>,
    pub queued_bytes: usize,
}

impl CommitGroup {
    pub fn len(&self) -> usize {
        self.result_senders.len() + self.batch.outcomes.len()
    }

    pub fn has_capacity(&self) -> bool {
        self.len() < MAX_BATCH_WRITES && self.queued_bytes < MAX_BATCH_BYTES
    }

    pub fn add_write(&mut self, write_request: WriteRequest) {
        match write_request {
            WriteRequest::Outcome(outcome) => self.batch.outcomes.push(*outcome),
            WriteRequest::Events(events, result_sender) => {
                self.queued_bytes += estimate_queued_bytes(&events);
                self.result_senders.push((events.len(), result_sender));
                for IncomingEvent { new_event, loaded_event } in events {
                    self.batch.events.push(new_event);
                    self.loaded_events.push(loaded_event);
                }
            }
        }
    }

    /// Notifies the dispatcher, then the clients. Doing it here preserves commit order, and works
    /// even if a client has disconnected.
    pub fn publish_commit(self, dispatcher: &DispatcherHandle, commit_result: CommitResult) {
        let mut notification = CommitNotification {
            unblocked_queue_ids: commit_result.unblocked_queue_ids,
            ..self.build_outcome_notification()
        };
        let events = self.batch.events.iter().zip(self.loaded_events).zip(&commit_result.events);
        for ((event, loaded_event), _) in
            events.filter(|(_, insert_result)| **insert_result == InsertResult::New)
        {
            for (index, delivery) in event.deliveries.iter().enumerate() {
                let delivery_id = event.record.id.delivery_id(index);
                match delivery.decision {
                    RoutingDecision::Send
                        if commit_result
                            .blocked_row_ids
                            .binary_search(&delivery_id.row_id)
                            .is_err() =>
                    {
                        let progress = DeliveryProgress {
                            flags: delivery.flags,
                            ..DeliveryProgress::default()
                        };
                        let job = Job::new(
                            delivery_id,
                            delivery.order_key,
                            progress,
                            loaded_event.clone(),
                        );
                        notification.new_jobs.push((delivery.queue_id, job));
                    }
                    RoutingDecision::DigestAt(window_end) => {
                        notification.scheduled_reads.push((delivery.queue_id, window_end))
                    }
                    _ => {}
                }
            }
        }
        dispatcher.send(Command::Committed(notification));
        let mut results = commit_result.events.into_iter();
        for (event_count, result_sender) in self.result_senders {
            result_sender.send(Ok(results.by_ref().take(event_count).collect())).ok();
        }
    }

    fn build_outcome_notification(&self) -> CommitNotification {
        let retries = self.batch.outcomes.iter().filter_map(|outcome| match outcome.transition {
            DeliveryTransition::Retry { due_at, .. } => Some((outcome.queue_id, due_at)),
            _ => None,
        });
        let scheduled_reads: Vec<(QueueId, Time)> = retries.collect();
        let recorded_outcomes =
            self.batch.outcomes.iter().map(|outcome| (outcome.queue_id, outcome.delivery_row_id));
        CommitNotification {
            recorded_outcomes: recorded_outcomes.collect(),
            scheduled_reads,
            ..CommitNotification::default()
        }
    }

    pub fn split_into_single_writes(self) -> Vec<Self> {
        let mut events = self.batch.events.into_iter().zip(self.loaded_events);
        let event_writes = self.result_senders.into_iter().map(|(event_count, result_sender)| {
            let request_events = events
                .by_ref()
                .take(event_count)
                .map(|(new_event, loaded_event)| IncomingEvent { new_event, loaded_event });
            WriteRequest::Events(request_events.collect(), result_sender)
        });
        let outcomes =
            self.batch.outcomes.into_iter().map(|outcome| WriteRequest::Outcome(outcome.into()));
        let single_write_groups = outcomes.chain(event_writes).map(|write_request| {
            let mut group = Self::default();
            group.add_write(write_request);
            group
        });
        let mut groups: Vec<_> = single_write_groups.collect();
        groups.reverse();
        groups
    }

    /// Drops a write that the store rejected. A dropped outcome leaves its delivery pending until
    /// the next poll.
    pub fn drop_rejected_write(self, dispatcher: &DispatcherHandle, error: &StoreError) {
        tracing::error!(%error, "the store rejected a write, which was dropped");
        dispatcher.send(Command::Committed(CommitNotification {
            scheduled_reads: Vec::new(),
            ..self.build_outcome_notification()
        }));
        self.send_error(error);
    }

    pub fn send_error(self, error: &StoreError) {
        self.result_senders
            .into_iter()
            .for_each(|(_, result_sender)| drop(result_sender.send(Err(error.clone()))));
    }
}
