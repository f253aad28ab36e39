//! Replay and cancellation of deliveries.

use std::sync::Arc;

use hookrelay_api_types::{Filter, ReplayOptions};
use hookrelay_engine::{Clock, QueueControl, update_settled_order_keys};
use hookrelay_model::{QueueId, Reason, Secret, SinkId, Status, ValidationError};
use hookrelay_registry::{Keyring, Registry};
use hookrelay_store::{
    DefinitionKind, DeliveryRecord, HistoryFilter, PageRequest, Receipt, Store, StoreError,
};
use serde::{Deserialize, Serialize};

use crate::{authorization::principal::Principal, error::Error, history::lookup::HistoryLookup};

/// Rows per transaction. Bulk changes use many short transactions so that they do not block intake.
const BATCH_SIZE: usize = 1000;

/// Selects the deliveries that a change applies to.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum DeliverySelector {
    One {
        delivery: String,
    },
    /// Deliveries by id. Those whose status does not allow the change are skipped.
    Listed {
        deliveries: Vec<String>,
    },
    /// Deliveries that match a filter. For a replay, `status` defaults to `dead`, or to `filtered`
    /// if `cause` is `duplicate`.
    Matching(Filter),
}

/// The row id and queue id of each delivery in a batch.
type DeliveryBatch = [(i64, QueueId)];

/// The deliveries that a replay sends, and the number that it leaves out to keep their order.
pub(crate) struct ReplaySelection {
    pub filters: Vec<HistoryFilter>,
    pub out_of_order_count: u64,
    is_forced: bool,
}

pub(crate) struct DeliveryChanges {
    pub store: Store,
    pub clock: Clock,
    pub keyring: Arc<Keyring>,
    pub registry: Registry,
    pub queue_control: Arc<QueueControl>,
    pub history_lookup: Arc<HistoryLookup>,
}

impl DeliveryChanges {
    pub(crate) async fn select_for_replay(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
        ReplayOptions { force, include_resolved }: ReplayOptions,
        replaces_ingest_secret: bool,
    ) -> Result<ReplaySelection, Error> {
        let mut filters =
            self.build_replay_filters(principal, selector, force, replaces_ingest_secret).await?;
        let (mut out_of_order_count, mut is_forced) = (0, force);
        for filter in filters.iter_mut().filter(|filter| filter.status != Some(Status::Pending)) {
            filter.needs_attention |= filter.status == Some(Status::Dead)
                && !include_resolved
                && filter.reason != Some(Reason::Cancelled)
                && !matches!(selector, DeliverySelector::One { .. });
            // Selecting delivered deliveries is a request to send events again, after later ones.
            is_forced |= filter.status == Some(Status::Delivered);
            if !is_forced {
                filter.is_superseded = Some(false);
                let superseded = HistoryFilter { is_superseded: Some(true), ..filter.clone() };
                out_of_order_count +=
                    self.store.history().count_deliveries(&superseded).await? as u64;
            }
        }
        Ok(ReplaySelection { filters, out_of_order_count, is_forced })
    }

    /// Returns the store filters for the deliveries to replay. With `replaces_ingest_secret`, also
    /// selects pending deliveries, because attempts with the old secret may have opened the circuit
    /// breaker.
    async fn build_replay_filters(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
        force: bool,
        replaces_ingest_secret: bool,
    ) -> Result<Vec<HistoryFilter>, Error> {
        let build_secret_not_allowed_error = || {
            ValidationError::new(
                "a new secret requires one /ingest delivery, or a filter with `tag`",
            )
            .prepend_path("secret")
        };
        let filter = match selector {
            DeliverySelector::One { delivery } => {
                let record = self.history_lookup.find_delivery(principal, delivery).await?;
                let store_filter = build_filter_for_delivery(&record);
                let (event_id, is_duplicate) =
                    (record.event.id, record.reason == Some(Reason::Duplicate));
                let is_payload_removed =
                    self.store.retention().was_payload_removed(event_id).await?
                        && self.store.history().get_payloads(&[event_id.row_id]).await?.is_empty();
                return match store_filter.status {
                    _ if is_payload_removed => Err(Error::PayloadRemoved),
                    _ if replaces_ingest_secret && record.event.destination.is_none() => {
                        Err(build_secret_not_allowed_error().into())
                    }
                    Some(Status::Dead) => Ok(vec![store_filter]),
                    Some(Status::Filtered) if is_duplicate => Ok(vec![store_filter]),
                    Some(Status::Delivered) if force => Ok(vec![store_filter]),
                    Some(Status::Pending) if replaces_ingest_secret => Ok(vec![store_filter]),
                    Some(Status::Delivered) => Err(Error::Conflict(
                        "the delivery already succeeded; replay it with `force` to deliver \
                             it again"
                            .into(),
                    )),
                    _ => Err(Error::Conflict(
                        "only a dead delivery or a duplicate can be replayed".into(),
                    )),
                };
            }
            DeliverySelector::Listed { .. } if replaces_ingest_secret => {
                return Err(build_secret_not_allowed_error().into());
            }
            DeliverySelector::Listed { deliveries } => {
                let store_filter = self.build_filter_for_ids(principal, deliveries).await?;
                return Ok(vec![HistoryFilter { status: Some(Status::Dead), ..store_filter }]);
            }
            DeliverySelector::Matching(filter) => filter,
        };
        if replaces_ingest_secret && filter.tag.is_none() {
            return Err(build_secret_not_allowed_error()
                .with_hint("select one customer's deliveries with `tag`")
                .into());
        }
        let is_duplicate = filter.cause == Some(Reason::Duplicate);
        let status =
            filter.status.unwrap_or(if is_duplicate { Status::Filtered } else { Status::Dead });
        if status == Status::Pending || status == Status::Filtered && !is_duplicate {
            return Err(ValidationError::new(
                "must be `dead` or `delivered`, or `filtered` with the cause `duplicate`",
            )
            .prepend_path("status")
            .into());
        }
        let store_filter = self.resolve_delivery_filter(principal, filter).await?;
        // Select pending deliveries first; otherwise the newly replayed ones would be counted
        // twice.
        let statuses =
            replaces_ingest_secret.then_some(Status::Pending).into_iter().chain([status]);
        Ok(statuses
            .map(|status| HistoryFilter { status: Some(status), ..store_filter.clone() })
            .collect())
    }

    pub(crate) async fn build_cancel_filters(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
    ) -> Result<Vec<HistoryFilter>, Error> {
        let store_filter = self.resolve_selector(principal, selector).await?;
        if store_filter.status.is_some_and(|status| status != Status::Pending) {
            return Err(Error::Conflict("only a pending delivery can be cancelled".into()));
        }
        Ok(vec![HistoryFilter { status: Some(Status::Pending), ..store_filter }])
    }

    /// Counts the selected deliveries. Appends the counts and newest row ids to `fingerprint`, to
    /// distinguish these deliveries from another set of the same size.
    pub(crate) async fn count_selected(
        &self,
        store_filters: Vec<HistoryFilter>,
        fingerprint: &mut String,
    ) -> Result<u64, Error> {
        let mut selected_count = 0;
        for store_filter in &store_filters {
            selected_count += self.store.history().count_deliveries(store_filter).await? as u64;
            let first_page = PageRequest { before_row_id: None, limit: 1 };
            let newest_delivery =
                self.store.history().list_deliveries(store_filter, first_page).await?.pop();
            *fingerprint += &format!(
                "{selected_count} {:?};",
                newest_delivery.map(|delivery| (delivery.id.row_id, delivery.generation))
            );
        }
        Ok(selected_count)
    }

    pub(crate) async fn replay_deliveries(
        &self,
        selector: &DeliverySelector,
        ReplaySelection { filters, out_of_order_count, is_forced }: ReplaySelection,
        secret: Option<&Secret>,
        receipt: &Receipt,
    ) -> Result<u64, Error> {
        if matches!(selector, DeliverySelector::One { .. }) && out_of_order_count > 0 {
            return Err(Error::Conflict(
                "a later event with the same order key was delivered; replay with `force` to send \
                 this one anyway"
                    .into(),
            ));
        }
        let mut batches = self.start_batches(filters, receipt).await?;
        let (store, mut replayed_count) = (&self.store, 0);
        while let Some((batch, status)) = batches.next_batch().await? {
            let updated_count = match secret {
                Some(secret) => {
                    let encrypt_secret =
                        |location: &_| self.keyring.encrypt(location, secret.expose()).ok();
                    store.transitions().replace_ingest_secret(&batch, encrypt_secret).await?
                }
                None => 0,
            };
            update_settled_order_keys(store, &self.registry.snapshot(), &batch).await?;
            replayed_count += match status {
                Status::Pending => store
                    .receipts()
                    .upsert_receipt(receipt, updated_count)
                    .await
                    .map(|()| updated_count)?,
                _ => {
                    store
                        .transitions()
                        .requeue_deliveries(&batch, status, is_forced, receipt)
                        .await?
                }
            };
            self.notify_queues(&batch).await;
        }
        check_affected_count(selector, replayed_count)
    }

    pub(crate) async fn cancel_deliveries(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
        receipt: &Receipt,
    ) -> Result<u64, Error> {
        let (mut batches, mut cancelled_count) = (
            self.start_batches(self.build_cancel_filters(principal, selector).await?, receipt)
                .await?,
            0,
        );
        while let Some((batch, _)) = batches.next_batch().await? {
            let now = self.clock.now();
            cancelled_count += self
                .store
                .transitions()
                .abandon_deliveries(&batch, Reason::Cancelled, now, Some(receipt))
                .await?;
            self.notify_queues(&batch).await;
        }
        self.queue_control.wait_for_cluster_ack().await;
        check_affected_count(selector, cancelled_count)
    }

    /// Converts `selector` to a store filter. Its `status` is the current one for a single
    /// delivery, and has no default otherwise.
    pub(crate) async fn resolve_selector(
        &self,
        principal: &Principal,
        selector: &DeliverySelector,
    ) -> Result<HistoryFilter, Error> {
        match selector {
            DeliverySelector::One { delivery } => {
                let record = self.history_lookup.find_delivery(principal, delivery).await?;
                Ok(build_filter_for_delivery(&record))
            }
            DeliverySelector::Listed { deliveries } => {
                self.build_filter_for_ids(principal, deliveries).await
            }
            DeliverySelector::Matching(filter) => {
                self.resolve_delivery_filter(principal, filter).await
            }
        }
    }

    async fn build_filter_for_ids(
        &self,
        principal: &Principal,
        delivery_ids: &[String],
    ) -> Result<HistoryFilter, Error> {
        let parse_row_id =
            |id: &String| id.parse::<hookrelay_model::DeliveryId>().map(|id| id.row_id);
        let row_ids = delivery_ids
            .iter()
            .map(parse_row_id)
            .collect::<Result<_, _>>()
            .map_err(ValidationError::new)?;
        Ok(HistoryFilter {
            row_ids: Some(row_ids),
            ..self.history_lookup.resolve_filter(principal, &Filter::default()).await?
        })
    }

    /// Converts `filter` to a store filter. Unlike in list queries, an unknown sink name is an
    /// error.
    async fn resolve_delivery_filter(
        &self,
        principal: &Principal,
        filter: &Filter,
    ) -> Result<HistoryFilter, Error> {
        if let Some(sink_name) = &filter.sink {
            principal.require_access(DefinitionKind::Sink, sink_name)?;
            self.require_sink_id(sink_name).await?;
        }
        self.history_lookup.resolve_filter(principal, filter).await
    }

    /// Stores `receipt` with a count of 0, and returns a cursor over the deliveries in
    /// `store_filters`.
    pub(crate) async fn start_batches(
        &self,
        mut store_filters: Vec<HistoryFilter>,
        receipt: &Receipt,
    ) -> Result<BatchCursor<'_>, Error> {
        self.store.receipts().upsert_receipt(receipt, 0).await?;
        store_filters.reverse();
        Ok(BatchCursor {
            store: &self.store,
            store_filters,
            next_row_id: 0,
            max_row_id: self.store.history().get_max_row_id().await?,
        })
    }

    /// Returns the id of the sink `name`, even if it was removed: it may still have deliveries.
    async fn require_sink_id(&self, name: &str) -> Result<SinkId, Error> {
        self.store
            .names()
            .find_id_by_name(DefinitionKind::Sink, name)
            .await?
            .map(SinkId)
            .ok_or(Error::NotFound("sink"))
    }

    async fn notify_queues(&self, batch: &DeliveryBatch) {
        let mut queue_ids: Vec<_> = batch.iter().map(|(_, queue_id)| *queue_id).collect();
        queue_ids.sort_unstable();
        queue_ids.dedup();
        self.queue_control.notify_deliveries_changed(queue_ids).await;
    }
}

fn build_filter_for_delivery(delivery: &DeliveryRecord) -> HistoryFilter {
    let (row_ids, status) = (Some(vec![delivery.id.row_id]), Some(delivery.status));
    HistoryFilter { row_ids, status, ..HistoryFilter::default() }
}

/// Returns `Conflict` if a single-delivery change affected no row, which means that a concurrent
/// request changed the delivery first.
fn check_affected_count(selector: &DeliverySelector, affected_count: u64) -> Result<u64, Error> {
    match (selector, affected_count) {
        (DeliverySelector::One { .. }, 0) => {
            Err(Error::Conflict("the delivery's status was changed by a concurrent request".into()))
        }
        _ => Ok(affected_count),
    }
}

/// Iterates over the selected deliveries in batches, oldest first. Excludes deliveries that were
/// created after `start_batches`.
pub(crate) struct BatchCursor<'a> {
    store: &'a Store,
    /// A stack: the last element is processed first.
    store_filters: Vec<HistoryFilter>,
    next_row_id: i64,
    max_row_id: i64,
}

impl BatchCursor<'_> {
    pub(crate) async fn next_batch(
        &mut self,
    ) -> Result<Option<(Vec<(i64, QueueId)>, Status)>, StoreError> {
        while let Some(store_filter) = self.store_filters.last() {
            let batch = self
                .store
                .history()
                .list_delivery_refs(store_filter, self.next_row_id..=self.max_row_id, BATCH_SIZE)
                .await?;
            if let (Some((last_row_id, _)), Some(status)) = (batch.last(), store_filter.status) {
                self.next_row_id = last_row_id + 1;
                return Ok(Some((batch, status)));
            }
            self.next_row_id = 0;
            self.store_filters.pop();
        }
        Ok(None)
    }
}
