//! Stores routed events: chunked bodies first, then the events in one commit.

use std::time::Duration;

use hookrelay_model::EventId;
use hookrelay_store::{
    CHUNKED_BODY_THRESHOLD_BYTES, InsertResult, RoutingDecision, Store, StoreError,
};

use crate::{
    clock::Clock,
    commit::{Committer, IncomingEvent},
};

/// Upper bound on the duration of a commit, with a margin for clock skew between nodes.
const MAX_COMMIT_DURATION: Duration = Duration::from_hours(6);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AcceptedEvent {
    /// For a duplicate, the id of the original event.
    pub id: EventId,
    /// The number of pending deliveries created.
    pub queued_delivery_count: usize,
    pub is_duplicate: bool,
}

pub struct EventWriter {
    pub store: Store,
    pub clock: Clock,
    pub committer: Committer,
}

impl EventWriter {
    /// Returns once `events` and their deliveries are durably committed in one transaction.
    pub async fn store_events(
        &self,
        events: Vec<IncomingEvent>,
    ) -> Result<Vec<AcceptedEvent>, StoreError> {
        let to_accepted_event = |event: &IncomingEvent| {
            let pending_deliveries = event.new_event.deliveries.iter().filter(|delivery| {
                matches!(delivery.decision, RoutingDecision::Send | RoutingDecision::DigestAt(_))
            });
            AcceptedEvent {
                id: event.new_event.record.id,
                queued_delivery_count: pending_deliveries.count(),
                is_duplicate: false,
            }
        };
        let mut accepted_events: Vec<_> = events.iter().map(to_accepted_event).collect();
        // The chunked bodies to discard if their event is a duplicate.
        let mut chunked_row_ids = Vec::new();
        for IncomingEvent { loaded_event, new_event } in &events {
            if loaded_event.event.size_bytes > CHUNKED_BODY_THRESHOLD_BYTES {
                let (row_id, body) =
                    (loaded_event.event.id.row_id, [&loaded_event.payload.body[..]]);
                Box::pin(self.store.chunked_bodies().write_chunked_body(
                    row_id,
                    &body,
                    |_, chunk| Some(chunk),
                ))
                .await?;
                chunked_row_ids.extend((!new_event.is_stored_if_duplicate()).then_some(row_id));
            }
        }
        for (accepted_event, result) in accepted_events
            .iter_mut()
            .zip(self.store.run_until_write_stall(self.committer.commit_events(events)).await?)
        {
            if let InsertResult::DuplicateOf(id) = result {
                *accepted_event =
                    AcceptedEvent { id, queued_delivery_count: 0, is_duplicate: true };
            }
        }
        chunked_row_ids
            .retain(|row_id| accepted_events.iter().all(|event| event.id.row_id != *row_id));
        if !chunked_row_ids.is_empty() {
            // These bodies belong to duplicates. If this fails, `delete_orphaned_chunked_bodies`
            // removes them later.
            Box::pin(self.store.chunked_bodies().discard_chunked_bodies(&chunked_row_ids))
                .await
                .ok();
        }
        Ok(accepted_events)
    }

    /// Deletes chunked bodies whose event commit failed or was interrupted.
    pub async fn delete_orphaned_chunked_bodies(&self) -> Result<(), StoreError> {
        self.store
            .chunked_bodies()
            .delete_orphaned_bodies(EventId::min_row_id_at(
                self.clock.compute_cutoff(MAX_COMMIT_DURATION),
            ))
            .await
    }
}
