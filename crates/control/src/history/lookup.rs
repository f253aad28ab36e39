//! Finds the events and deliveries that a principal may access.

use std::sync::Arc;

use hookrelay_api_types::Filter;
use hookrelay_engine::{IngestIntake, run_cpu_bound};
use hookrelay_model::{DeliveryId, EventId, Grant, Payload, SinkId, SourceId, Status};
use hookrelay_registry::Registry;
use hookrelay_store::{
    DefinitionKind, DeliveryRecord, EventRecord, HistoryFilter, PageRequest, Store,
};

use super::payload_budget::PayloadBudget;
use crate::{
    authorization::{principal::Principal, token_records::list_token_names},
    error::Error,
};

/// No source or sink has this id.
const NONEXISTENT_ID: i64 = -1;

pub(crate) fn is_sent_by(event: &EventRecord, principal: &Principal) -> bool {
    event.destination.as_ref().is_some_and(|destination| destination.sent_by == principal.name)
}

pub(crate) struct HistoryLookup {
    pub store: Store,
    pub registry: Registry,
    pub ingest_intake: Arc<IngestIntake>,
    pub payload_budget: PayloadBudget,
}

impl HistoryLookup {
    /// Returns a store filter that is restricted to the allowlists of `principal`.
    pub(crate) async fn build_scope_filter(
        &self,
        principal: &Principal,
    ) -> Result<HistoryFilter, Error> {
        let resolve_allowlist = async |kind| {
            let Some(names) = principal.get_allowlist(kind) else { return Ok(None) };
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            let (ids, _) = self.store.names().get_current_ids(kind, &names).await?;
            Ok::<_, Error>(Some(ids.into_values().collect()))
        };
        let (allowed_source_ids, allowed_sink_ids) = (
            resolve_allowlist(DefinitionKind::Source).await?,
            resolve_allowlist(DefinitionKind::Sink).await?,
        );
        Ok(HistoryFilter { allowed_source_ids, allowed_sink_ids, ..HistoryFilter::default() })
    }

    /// Converts `filter` to a store filter. An unknown source or sink name matches nothing.
    pub(crate) async fn resolve_filter(
        &self,
        principal: &Principal,
        filter: &Filter,
    ) -> Result<HistoryFilter, Error> {
        let Filter { status, since, until, .. } = *filter;
        let mut store_filter = HistoryFilter {
            status: status.or(filter.attention.then_some(Status::Dead)),
            reason: filter.cause,
            needs_attention: filter.attention,
            since,
            until,
            tag: filter.tag.clone(),
            ..self.build_scope_filter(principal).await?
        };
        let store = &self.store;
        if let Some(name) = &filter.sink {
            store_filter.sink_id = Some(SinkId(
                store
                    .names()
                    .find_id_by_name(DefinitionKind::Sink, name)
                    .await?
                    .unwrap_or(NONEXISTENT_ID),
            ));
        }
        if let Some(name) = &filter.source {
            let mut source_id = store.names().find_id_by_name(DefinitionKind::Source, name).await?;
            if source_id.is_none() {
                (source_id, store_filter.wildcard_name) = (
                    store.names().find_id_by_name(DefinitionKind::Source, "*").await?,
                    Some(name.clone()),
                );
            }
            store_filter.source_id = Some(SourceId(source_id.unwrap_or(NONEXISTENT_ID)));
        }
        Ok(store_filter)
    }

    /// Finds the event with the event id or `/ingest` id `id`. A principal with `send` but without
    /// `grant` can find only the events that it sent.
    pub(crate) async fn find_event(
        &self,
        principal: &Principal,
        id: &str,
        grant: Grant,
    ) -> Result<EventRecord, Error> {
        principal.require_grant(Grant::Send).or_else(|_| principal.require_grant(grant))?;
        // A client-supplied id may have the format of an event id, so fall through if none matches.
        if let Ok(event_id) = id.parse::<EventId>()
            && let Some(event) = self.store.history().get_event(event_id).await?
            && (is_sent_by(&event, principal)
                || principal.has_grant(grant)
                    && self.is_event_in_scope(principal, event_id).await?)
        {
            return Ok(event);
        }
        let ingested_event_id = self.resolve_ingest_id(principal, id).await?;
        self.store.history().get_event(ingested_event_id).await?.ok_or(Error::NotFound("event"))
    }

    /// Returns the event that `principal` sent to `/ingest` with `id`. If there is none, an admin
    /// gets the one that another token sent.
    async fn resolve_ingest_id(&self, principal: &Principal, id: &str) -> Result<EventId, Error> {
        let mut event_ids = self.ingest_intake.find_ingested_events([&principal.name], id).await?;
        if event_ids.is_empty() && principal.has_grant(Grant::Admin) {
            let token_names = list_token_names(&self.registry.snapshot());
            event_ids = self.ingest_intake.find_ingested_events(&token_names, id).await?;
        }
        match event_ids[..] {
            [] => Err(Error::NotFound("event")),
            [event_id] => Ok(event_id),
            _ => Err(Error::Conflict(format!(
                "several tokens sent an event with this id; use one of {}",
                event_ids.iter().map(EventId::to_string).collect::<Vec<_>>().join(", ")
            ))),
        }
    }

    async fn is_event_in_scope(
        &self,
        principal: &Principal,
        event_id: EventId,
    ) -> Result<bool, Error> {
        if !principal.is_scoped() {
            return Ok(true);
        }
        let store_filter = HistoryFilter {
            row_ids: Some(vec![event_id.row_id]),
            ..self.build_scope_filter(principal).await?
        };
        Ok(!self
            .store
            .history()
            .list_events(&store_filter, PageRequest { before_row_id: None, limit: 1 })
            .await?
            .is_empty())
    }

    pub(crate) async fn find_delivery(
        &self,
        principal: &Principal,
        id: &str,
    ) -> Result<DeliveryRecord, Error> {
        let id: DeliveryId = id.parse().map_err(|_| Error::NotFound("delivery"))?;
        let store_filter = HistoryFilter {
            row_ids: Some(vec![id.row_id]),
            ..self.build_scope_filter(principal).await?
        };
        let record = self
            .store
            .history()
            .list_deliveries(&store_filter, PageRequest { before_row_id: None, limit: 1 })
            .await?
            .pop();
        record.filter(|delivery| delivery.id == id).ok_or(Error::NotFound("delivery"))
    }

    /// The caller must hold a permit of `payload_budget`.
    pub(crate) async fn load_payload(&self, event: &EventRecord) -> Result<Payload, Error> {
        let compressed_payload = self
            .store
            .history()
            .get_readable_payloads(&[event.id.row_id])
            .await?
            .remove(&event.id.row_id);
        let payload = compressed_payload.and_then(|compressed_payload| {
            run_cpu_bound(event.size_bytes, || compressed_payload.decompress().ok())
        });
        match payload {
            None if self.store.retention().was_payload_removed(event.id).await? => {
                Err(Error::PayloadRemoved)
            }
            payload => payload.ok_or(Error::PayloadMissing),
        }
    }

    pub(crate) async fn load_deliveries(
        &self,
        row_ids: Vec<i64>,
    ) -> Result<Vec<DeliveryRecord>, Error> {
        if row_ids.is_empty() {
            return Ok(Vec::new());
        }
        let page = PageRequest { before_row_id: None, limit: row_ids.len() };
        let store_filter = HistoryFilter { row_ids: Some(row_ids), ..HistoryFilter::default() };
        Ok(self.store.history().list_deliveries(&store_filter, page).await?)
    }
}
