//! Keeps a backlog in order with the events that are accepted after a route was added again, or
//! after its `order_by` has changed.

use std::collections::{BTreeSet, HashMap};

use hookrelay_config::Route;
use hookrelay_model::{QueueId, SinkId, SourceId, Status};
use hookrelay_registry::{CompiledSource, RouteTarget, Snapshot};
use hookrelay_store::{KeyedDelivery, OrderKeyUpdate, Store, StoreError, ignore_unreadable_data};

use crate::{
    batching::chunk_by_size,
    cpu_bound::run_cpu_bound,
    routing::{Routing, RoutingInput, get_event_provider},
};

/// For each sink, the source id and the expression's hash of each route that has an `order_by`.
pub type OrderRules = HashMap<SinkId, BTreeSet<(i64, u32)>>;

pub fn collect_order_rules(snapshot: &Snapshot) -> OrderRules {
    let mut order_rules = OrderRules::new();
    for source in snapshot.sources() {
        for (route, target) in source.routes() {
            if let Some(order_by) = &route.order_by {
                order_rules
                    .entry(target.id)
                    .or_default()
                    .insert((source.id.0, order_by.source_hash()));
            }
        }
    }
    order_rules
}

/// A route that has an `order_by`.
struct OrderedRoute<'a> {
    source: &'a CompiledSource,
    route: &'a Route,
    target: RouteTarget,
    order_rule_hash: u32,
}

impl<'a> OrderedRoute<'a> {
    fn find(snapshot: &'a Snapshot, source_id: SourceId, sink_id: SinkId) -> Option<Self> {
        let source = snapshot.get_source(source_id)?;
        let (route, target) = source.routes().find(|(_, target)| target.id == sink_id)?;
        Some(Self {
            source,
            route,
            target,
            order_rule_hash: route.order_by.as_ref()?.source_hash(),
        })
    }
}

/// Releases the held deliveries of the configured routes to `sink_id`. Then applies the `order_by`
/// of the routes from `source_ids` to its pending and dead deliveries. The sink must send nothing
/// meanwhile.
pub async fn update_order_keys(
    store: &Store,
    snapshot: &Snapshot,
    source_ids: &[SourceId],
    sink_id: SinkId,
) -> Result<(), StoreError> {
    // The caller retries after an error, so a damaged page would stop the sink.
    ignore_unreadable_data(release_held_routes(store, snapshot, sink_id).await)?;
    let find_route = |source_id: &SourceId| OrderedRoute::find(snapshot, *source_id, sink_id);
    let routes: Vec<_> = source_ids.iter().filter_map(find_route).collect();
    ignore_unreadable_data(update_pending_order_keys(store, snapshot, &routes, sink_id).await)?;
    for route in &routes {
        ignore_unreadable_data(update_dead_order_keys(store, snapshot, route).await)?;
    }
    Ok(())
}

/// Applies the current `order_by` to the settled `deliveries`. Call this before replaying them.
/// Returns the smallest row id whose order key has changed.
pub async fn update_settled_order_keys(
    store: &Store,
    snapshot: &Snapshot,
    deliveries: &[(i64, QueueId)],
) -> Result<Option<i64>, StoreError> {
    let deliveries =
        ignore_unreadable_data(store.order_keys().list_settled_deliveries(deliveries).await)?;
    let updates = compute_updates(store, snapshot, deliveries.unwrap_or_default()).await?;
    if !updates.is_empty() {
        store.order_keys().replace_settled_order_keys(&updates).await?;
    }
    let changed_updates =
        updates.iter().filter(|update| update.old_order_key != update.new_order_key);
    Ok(changed_updates.map(|update| update.row_id).min())
}

async fn release_held_routes(
    store: &Store,
    snapshot: &Snapshot,
    sink_id: SinkId,
) -> Result<(), StoreError> {
    for held_route in store.pauses().list_held_routes().await? {
        if held_route.sink_id == sink_id && snapshot.has_route(&held_route) {
            store.pauses().release_route(held_route.source_id, sink_id).await?;
        }
    }
    Ok(())
}

async fn update_pending_order_keys(
    store: &Store,
    snapshot: &Snapshot,
    routes: &[OrderedRoute<'_>],
    sink_id: SinkId,
) -> Result<(), StoreError> {
    let stored_hashes = store.order_keys().list_order_rule_hashes(sink_id).await?;
    for &OrderedRoute { source, order_rule_hash, .. } in routes {
        if stored_hashes.iter().all(|stored_hash| *stored_hash == order_rule_hash) {
            continue;
        }
        // The members of a catch-up digest may now have different keys.
        let route_ids = (source.id, sink_id);
        for leader_row_id in
            store.order_keys().list_outdated_digest_leaders(route_ids, order_rule_hash).await?
        {
            store.transitions().dissolve_digest(sink_id.into(), leader_row_id, &[]).await?;
        }
        let mut last_row_id = 0;
        loop {
            let deliveries = store
                .order_keys()
                .list_outdated_deliveries(route_ids, order_rule_hash, last_row_id)
                .await?;
            let Some(last_delivery) = deliveries.last() else { break };
            last_row_id = last_delivery.row_id;
            let updates = compute_updates(store, snapshot, deliveries).await?;
            store.order_keys().replace_order_keys(sink_id, &updates).await?;
        }
    }
    Ok(())
}

/// A dead delivery needs its current key so that later deliveries can be compared with it.
async fn update_dead_order_keys(
    store: &Store,
    snapshot: &Snapshot,
    route: &OrderedRoute<'_>,
) -> Result<(), StoreError> {
    let (order_keys, route_ids) = (store.order_keys(), (route.source.id, route.target.id));
    let list_batch = |status, after_row_id| {
        order_keys.list_outdated_settled_deliveries(
            route_ids,
            status,
            route.order_rule_hash,
            after_row_id,
        )
    };
    let (mut last_row_id, mut first_changed_row_id) = (0, None);
    while let batch @ [.., (row_id, _)] = &list_batch(Status::Dead, last_row_id).await?[..] {
        last_row_id = *row_id;
        let changed_row_id = update_settled_order_keys(store, snapshot, batch).await?;
        first_changed_row_id = first_changed_row_id.or(changed_row_id);
    }
    // A delivery that succeeded under the previous rule may supersede a dead one under this rule.
    let Some(mut last_row_id) = first_changed_row_id else { return Ok(()) };
    while let batch @ [.., (row_id, _)] = &list_batch(Status::Delivered, last_row_id).await?[..] {
        last_row_id = *row_id;
        let deliveries = order_keys.list_settled_deliveries(batch).await?;
        let updates = compute_updates(store, snapshot, deliveries).await?;
        order_keys.mark_superseded_deliveries(route.target.id, &updates).await?;
    }
    Ok(())
}

/// Computes the order keys of those `deliveries` whose route has another `order_by`. A delivery
/// with an unreadable payload keeps its key, and its attempt reports the error.
async fn compute_updates(
    store: &Store,
    snapshot: &Snapshot,
    deliveries: Vec<KeyedDelivery>,
) -> Result<Vec<OrderKeyUpdate>, StoreError> {
    let outdated_deliveries = deliveries.into_iter().filter_map(|delivery| {
        let route = OrderedRoute::find(snapshot, delivery.event.source_id, delivery.sink_id)?;
        let size_bytes = delivery.event.size_bytes;
        (route.order_rule_hash != delivery.order_rule_hash)
            .then_some(((delivery, route), size_bytes))
    });
    let mut updates = Vec::new();
    for (batch, size_bytes) in chunk_by_size(outdated_deliveries) {
        let row_ids: Vec<_> = batch.iter().map(|(delivery, _)| delivery.event.id.row_id).collect();
        let payloads = store.history().get_readable_payloads(&row_ids).await?;
        let compute_update = |(delivery, ordered_route): (KeyedDelivery, OrderedRoute)| {
            let OrderedRoute { source, route, order_rule_hash, .. } = ordered_route;
            let KeyedDelivery { row_id, order_key: old_order_key, event, .. } = delivery;
            let payload = payloads.get(&event.id.row_id)?.decompress().ok()?;
            let json = get_event_provider(&event).parse_payload(&payload);
            let input = RoutingInput::from_stored(&event, &payload, &json);
            let mut routing =
                Routing::new(input, Some(&source.config), source.reads_description_body);
            let new_order_key = routing.compute_order_key(route);
            Some(OrderKeyUpdate { row_id, old_order_key, new_order_key, order_rule_hash })
        };
        run_cpu_bound(size_bytes, || updates.extend(batch.into_iter().filter_map(compute_update)));
    }
    Ok(updates)
}
