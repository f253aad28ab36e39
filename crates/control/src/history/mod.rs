//! Reading events and deliveries.

pub(crate) mod email;
pub(crate) mod lookup;
mod payload_budget;
pub(crate) mod search;
pub(crate) mod views;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use hookrelay_api_types::{
    DeliveryTotals, DeliveryView, EventView, Filter, Pagination, SearchQuery,
};
use hookrelay_engine::{
    routing::{Routing, RoutingInput, get_event_provider},
    run_cpu_bound,
};
use hookrelay_model::{EventId, Grant, Payload, Status, text::truncate};
use hookrelay_registry::Registry;
use hookrelay_store::{DefinitionKind, DeliveryRecord, EventRecord, HistoryFilter, Store};

use self::{
    lookup::{HistoryLookup, is_sent_by},
    payload_budget::attach_permit,
    views::{DeliveryViewContext, build_delivery_view, build_event_view, build_totals_view},
};
use crate::{
    authorization::principal::Principal,
    error::Error,
    pagination::{ResultPage, parse_pagination},
};

/// After this time, a list query returns its partial results with a continuation cursor.
pub(crate) const FIELD_SCAN_TIMEOUT: Duration = Duration::from_millis(50);
/// Payloads are loaded in batches of about this size, to bound memory use.
pub(crate) const PAYLOAD_BATCH_BYTES: usize = 4 << 20;
/// A template can copy a whole payload into a description's body, and a list has many of them.
const MAX_BODY_CHARS: usize = 64 << 10;

/// Lists, searches and reads events and deliveries.
pub struct History {
    pub(crate) store: Store,
    pub(crate) registry: Registry,
    pub(crate) history_lookup: Arc<HistoryLookup>,
}

impl History {
    pub async fn get_totals(&self, principal: &Principal) -> Result<DeliveryTotals, Error> {
        principal.require_grant(Grant::Read)?;
        if !principal.is_scoped() {
            return Ok(build_totals_view(self.store.history().get_totals().await?));
        }
        let (scope_filter, mut counts) =
            (self.history_lookup.build_scope_filter(principal).await?, Vec::new());
        for status in [Status::Pending, Status::Delivered, Status::Dead, Status::Filtered] {
            let store_filter = HistoryFilter { status: Some(status), ..scope_filter.clone() };
            counts.push(self.store.history().count_deliveries(&store_filter).await? as i64);
        }
        let [pending, delivered, dead, filtered] = counts.try_into().unwrap_or_default();
        Ok(DeliveryTotals { pending, delivered, dead, filtered })
    }

    pub async fn list_events(
        &self,
        principal: &Principal,
        filter: &Filter,
        pagination: &Pagination,
    ) -> Result<ResultPage<EventView>, Error> {
        self.search_events(principal, filter, &SearchQuery::default(), pagination).await
    }

    /// `id` is an event id, or an id that the principal supplied to `/ingest`.
    pub async fn get_event(&self, principal: &Principal, id: &str) -> Result<EventView, Error> {
        let event = self.history_lookup.find_event(principal, id, Grant::Read).await?;
        let view = self.build_event_views(principal, vec![event], true).await?.pop();
        Ok(EventView { id: id.into(), ..view.ok_or(Error::NotFound("event"))? })
    }

    pub async fn get_payload(&self, principal: &Principal, id: &str) -> Result<Payload, Error> {
        principal.require_grant(Grant::Payloads)?;
        let lookup = &self.history_lookup;
        let event = lookup.find_event(principal, id, Grant::Payloads).await?;
        let permit = lookup.payload_budget.acquire_for_download(event.size_bytes).await?;
        let payload = lookup.load_payload(&event).await?;
        Ok(Payload { body: attach_permit(payload.body, permit), ..payload })
    }

    /// Returns one page of the deliveries that match `filter`. A short or empty page may still have
    /// a next page.
    pub async fn list_deliveries(
        &self,
        principal: &Principal,
        filter: &Filter,
        pagination: &Pagination,
    ) -> Result<ResultPage<DeliveryView>, Error> {
        principal.require_grant(Grant::Read)?;
        let (deadline, page) = (Instant::now() + FIELD_SCAN_TIMEOUT, parse_pagination(pagination)?);
        let store_filter = self.history_lookup.resolve_filter(principal, filter).await?;
        let scan_page =
            self.store.history().scan_deliveries(&store_filter, page, Some(deadline)).await?;
        let ResultPage { items, next_cursor } =
            ResultPage::from_scan(scan_page, page, |delivery| delivery.id.row_id);
        Ok(ResultPage { items: self.build_delivery_views(items, false, false).await?, next_cursor })
    }

    /// Returns a page of dead deliveries and the total number that match `filter`.
    pub async fn list_dead_letters(
        &self,
        principal: &Principal,
        filter: &Filter,
        pagination: &Pagination,
    ) -> Result<(ResultPage<DeliveryView>, usize), Error> {
        let filter = Filter { status: Some(Status::Dead), ..filter.clone() };
        let listing = self.list_deliveries(principal, &filter, pagination).await?;
        Ok((
            listing,
            self.store
                .history()
                .count_deliveries(&self.history_lookup.resolve_filter(principal, &filter).await?)
                .await?,
        ))
    }

    pub async fn get_delivery(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<DeliveryView, Error> {
        principal.require_grant(Grant::Read)?;
        let records = vec![self.history_lookup.find_delivery(principal, id).await?];
        let view = self
            .build_delivery_views(records, true, principal.has_grant(Grant::Payloads))
            .await?
            .pop();
        view.ok_or(Error::NotFound("delivery"))
    }

    async fn build_delivery_views(
        &self,
        deliveries: Vec<DeliveryRecord>,
        include_attempts: bool,
        include_content: bool,
    ) -> Result<Vec<DeliveryView>, Error> {
        let attempt_row_ids = deliveries
            .iter()
            .map(|delivery| delivery.digest_leader_row_id.unwrap_or(delivery.id.row_id));
        let attempt_row_ids: Vec<_> = attempt_row_ids.collect();
        let attempts = match include_attempts {
            true => Some(self.store.history().list_attempts(attempt_row_ids).await?),
            false => None,
        };
        let leader_row_ids =
            deliveries.iter().filter_map(|delivery| delivery.digest_leader_row_id).collect();
        let leaders = self.history_lookup.load_deliveries(leader_row_ids).await?;
        let leader_ids = leaders.into_iter().map(|leader| (leader.id.row_id, leader.id)).collect();
        let view_context =
            DeliveryViewContext { attempts, digest_leader_ids: leader_ids, include_content };
        Ok(deliveries
            .into_iter()
            .map(|delivery| build_delivery_view(delivery, &view_context))
            .collect())
    }

    async fn build_event_views(
        &self,
        principal: &Principal,
        events: Vec<EventRecord>,
        include_bodies: bool,
    ) -> Result<Vec<EventView>, Error> {
        let include_content = principal.has_grant(Grant::Payloads);
        let iter_delivery_row_ids = |event: &EventRecord| {
            let id = event.id;
            (0..event.delivery_count).map(move |index| id.delivery_id(index).row_id)
        };
        let mut deliveries = self
            .history_lookup
            .load_deliveries(events.iter().flat_map(iter_delivery_row_ids).collect())
            .await?;
        deliveries.retain(|delivery| {
            principal.can_access(DefinitionKind::Sink, &delivery.sink_name)
                || is_sent_by(&delivery.event, principal)
        });
        let mut delivery_views_by_event_id: HashMap<_, Vec<_>> = HashMap::new();
        for view in
            self.build_delivery_views(deliveries, true, include_content).await?.into_iter().rev()
        {
            delivery_views_by_event_id.entry(view.event_id).or_default().push(view);
        }
        let mut bodies = if include_content && include_bodies {
            self.render_bodies(&events).await?
        } else {
            HashMap::new()
        };
        let build_view = |event: EventRecord| {
            let (body, deliveries) =
                (bodies.remove(&event.id), delivery_views_by_event_id.remove(&event.id));
            EventView {
                body,
                ..build_event_view(event, deliveries.unwrap_or_default(), include_content)
            }
        };
        Ok(events.into_iter().map(build_view).collect())
    }

    /// Renders the description bodies of `events`, which are not stored, from their payloads with
    /// the current templates.
    async fn render_bodies(
        &self,
        mut events: &[EventRecord],
    ) -> Result<HashMap<EventId, String>, Error> {
        let (snapshot, mut bodies) = (self.registry.snapshot(), HashMap::new());
        while !events.is_empty() {
            let mut batch_size_bytes = 0;
            let events_within_limit = events.iter().take_while(|event| {
                let is_within_limit = batch_size_bytes < PAYLOAD_BATCH_BYTES;
                batch_size_bytes += event.size_bytes;
                is_within_limit
            });
            let (batch, remaining_events) = events.split_at(events_within_limit.count());
            let row_ids: Vec<_> = batch.iter().map(|event| event.id.row_id).collect();
            let batch_size_bytes = batch.iter().map(|event| event.size_bytes).sum();
            let _permit =
                self.history_lookup.payload_budget.acquire_for_processing(batch_size_bytes).await?;
            let compressed_payloads = self.store.history().get_readable_payloads(&row_ids).await?;
            let render_body = |event: &EventRecord| {
                let payload = compressed_payloads.get(&event.id.row_id)?.decompress().ok()?;
                let json = get_event_provider(event).parse_payload(&payload);
                let source = snapshot.get_source(event.source_id).map(|source| &*source.config);
                let routing =
                    Routing::new(RoutingInput::from_stored(event, &payload, &json), source, true);
                Some((event.id, truncate(&routing.description.body, MAX_BODY_CHARS).into_owned()))
            };
            run_cpu_bound(batch_size_bytes, || bodies.extend(batch.iter().filter_map(render_body)));
            events = remaining_events;
        }
        Ok(bodies)
    }
}
