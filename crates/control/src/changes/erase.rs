//! Permanent erasure of event payloads.

use std::sync::Arc;

use hookrelay_api_types::{AcknowledgementInput, Filter};
use hookrelay_model::{AcknowledgementReason, Grant, ValidationError};
use hookrelay_store::{HistoryFilter, PageRequest, Receipt, Store};
use serde::{Deserialize, Serialize};

use super::acknowledge::build_acknowledgement;
use crate::{authorization::principal::Principal, error::Error, history::lookup::HistoryLookup};

const BATCH_SIZE: usize = 500;
const MAX_EVENT_IDS: usize = 1000;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum EventSelector {
    Listed { ids: Vec<String> },
    Matching(Filter),
}

pub(crate) struct PayloadEraser {
    pub store: Store,
    pub history_lookup: Arc<HistoryLookup>,
}

impl PayloadEraser {
    /// Counts the selected events that are not yet erased. Fails if any has a pending delivery.
    pub(crate) async fn count_erasable_events(
        &self,
        principal: &Principal,
        selector: &EventSelector,
    ) -> Result<u64, Error> {
        let (store_filter, mut cursor) =
            (self.build_erasure_filter(principal, selector).await?, None);
        let (mut erasable_count, mut pending_count) = (0, 0);
        while let Some(row_ids) = self.load_next_event_batch(&store_filter, &mut cursor).await? {
            let batch_counts = self.store.retention().count_erasable_events(&row_ids).await?;
            (erasable_count, pending_count) =
                (erasable_count + batch_counts.0, pending_count + batch_counts.1);
        }
        match pending_count {
            0 => Ok(erasable_count as u64),
            _ => Err(Error::Conflict(format!(
                "deliveries are pending for {pending_count} of these events; wait, or cancel them first"
            ))),
        }
    }

    pub(crate) async fn erase_payloads(
        &self,
        principal: &Principal,
        selector: &EventSelector,
        receipt: &Receipt,
    ) -> Result<u64, Error> {
        self.count_erasable_events(principal, selector).await?;
        let (store, store_filter) =
            (&self.store, self.build_erasure_filter(principal, selector).await?);
        let note = Some("its payload was erased".into());
        let acknowledgement = build_acknowledgement(
            &AcknowledgementInput { reason: AcknowledgementReason::AcceptedLoss, note },
            receipt,
        );
        let (mut cursor, mut erased_count) = (None, 0);
        store.receipts().upsert_receipt(receipt, 0).await?;
        while let Some(row_ids) = self.load_next_event_batch(&store_filter, &mut cursor).await? {
            erased_count +=
                store.retention().erase_events(&row_ids, &acknowledgement, receipt).await?;
        }
        // Purge even if `erased_count` is 0, so that a retry completes an erasure that failed
        // partway.
        store.purge_erased_data().await?;
        Ok(erased_count)
    }

    async fn build_erasure_filter(
        &self,
        principal: &Principal,
        selector: &EventSelector,
    ) -> Result<HistoryFilter, Error> {
        match selector {
            EventSelector::Listed { ids } if !(1..=MAX_EVENT_IDS).contains(&ids.len()) => {
                Err(ValidationError::new(format!("must contain 1 to {MAX_EVENT_IDS} ids"))
                    .prepend_path("ids")
                    .into())
            }
            EventSelector::Listed { ids } => {
                let mut row_ids = Vec::new();
                for event_id in ids {
                    row_ids.push(
                        self.history_lookup
                            .find_event(principal, event_id.trim(), Grant::Read)
                            .await?
                            .id
                            .row_id,
                    );
                }
                Ok(HistoryFilter { row_ids: Some(row_ids), ..HistoryFilter::default() })
            }
            EventSelector::Matching(filter) if filter.has_delivery_criteria() => {
                Err(ValidationError::new(
                    "events to erase can be selected only by `source`, `tag`, `since` and \
                         `until`",
                )
                .into())
            }
            EventSelector::Matching(Filter {
                source: None,
                tag: None,
                since: None,
                until: None,
                ..
            }) => {
                let error = ValidationError::new("this would erase every event");
                Err(error
                    .with_hint(
                        "provide `ids`, or at least one of `source`, `tag`, `since` and `until`",
                    )
                    .into())
            }
            EventSelector::Matching(filter) => {
                self.history_lookup.resolve_filter(principal, filter).await
            }
        }
    }

    async fn load_next_event_batch(
        &self,
        store_filter: &HistoryFilter,
        cursor: &mut Option<i64>,
    ) -> Result<Option<Vec<i64>>, Error> {
        let events = self
            .store
            .history()
            .list_events(store_filter, PageRequest { before_row_id: *cursor, limit: BATCH_SIZE })
            .await?;
        let row_ids: Vec<_> = events.iter().map(|event| event.id.row_id).collect();
        *cursor = row_ids.last().copied();
        Ok(cursor.map(|_| row_ids))
    }
}
