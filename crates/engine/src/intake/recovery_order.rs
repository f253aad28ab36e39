//! Keeps a request from the quarantine from being delivered after a later event with its order key.

use std::collections::{HashMap, HashSet};

use hookrelay_model::{EventId, SinkId, Time};
use hookrelay_registry::CompiledSource;
use hookrelay_store::{RoutingDecision, Store, StoreError};

use crate::routing::Routing;

/// The state of one run of re-verification.
pub struct RecoveryOrder {
    store: Store,
    /// The smallest row id that was stored after the oldest request of the run.
    first_row_id: i64,
    sinks: HashMap<SinkId, SinkDeliveries>,
    /// The events that this run has stored. Their row ids are later than their requests.
    pub recovered_event_row_ids: HashSet<i64>,
}

#[derive(Default)]
struct SinkDeliveries {
    /// The largest row id that has been read.
    last_row_id: i64,
    /// The latest row id of each order key.
    latest_row_ids: HashMap<i64, i64>,
}

impl RecoveryOrder {
    pub fn new(store: Store, oldest_received_at: Time) -> Self {
        let first_row_id = EventId::min_row_id_at(oldest_received_at);
        Self { store, first_row_id, sinks: HashMap::new(), recovered_event_row_ids: HashSet::new() }
    }

    /// Returns whether `sink_id` has a delivery with `order_key` that is later than the request
    /// `request_row_id`, and that is pending or delivered.
    pub async fn has_later_delivery(
        &mut self,
        (sink_id, order_key): (SinkId, i64),
        request_row_id: i64,
    ) -> Result<bool, StoreError> {
        // Events keep arriving during the run.
        let sink = self.sinks.entry(sink_id).or_default();
        let max_row_id = self.store.history().get_max_row_id().await?;
        let row_ids = self.first_row_id.max(sink.last_row_id + 1)..=max_row_id;
        let (order_keys, excluded_row_ids) =
            (self.store.order_keys(), &self.recovered_event_row_ids);
        sink.latest_row_ids
            .extend(order_keys.list_latest_deliveries(sink_id, row_ids, excluded_row_ids).await?);
        sink.last_row_id = max_row_id;
        Ok(sink.latest_row_ids.get(&order_key).is_some_and(|row_id| *row_id > request_row_id))
    }
}

/// Returns the sink and order key of each ordered delivery that the event of `routing` would get.
pub fn list_order_keys(mut routing: Routing<'_>, source: &CompiledSource) -> Vec<(SinkId, i64)> {
    let ordered_routes = source.routes().filter(|(route, _)| route.order_by.is_some());
    ordered_routes
        .filter_map(|(route, target)| {
            let delivery = routing.decide_delivery(route, target);
            let order_key =
                delivery.order_key.filter(|_| delivery.decision == RoutingDecision::Send);
            Some((target.id, order_key?))
        })
        .collect()
}
