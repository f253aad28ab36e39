//! `POST /ingest`: events that an application submits together with a destination URL.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use hookrelay_model::{
    Description, EventId, IdGenerator, Payload, QueueId, Secret, SourceId, Time, ValidationError,
};
use hookrelay_providers::Provider;
use hookrelay_registry::{INGEST_NAME, Keyring, Registry, Snapshot};
use hookrelay_store::{
    CiphertextLocation, DedupeKey, DedupeKind, DeliveryFlags, EventRecord, HistoryFilter,
    IngestDestination, NewDelivery, PageRequest, RoutingDecision, Store, StoreError,
};
use serde_json::Value;
use url::{Host, Url};

use super::event_writer::EventWriter;
use crate::{
    clock::Clock,
    commit::IncomingEvent,
    cpu_bound::run_cpu_bound,
    delivery::{UrlTarget, decrypt_url_and_signature},
};

/// How long a dedupe key outlives `retention.events`.
const DEDUPE_KEY_GRACE_PERIOD: Duration = Duration::from_hours(7 * 24);

/// One event submitted to `/ingest`.
pub struct IngestRequest {
    pub url: Url,
    pub secret: Option<Secret>,
    /// The signature setting from the request. With `None`, each attempt uses the current
    /// `ingest.signature`.
    pub signature: Option<Value>,
    /// The JSON body to deliver.
    pub payload: Bytes,
    pub id: Option<String>,
    pub event_type: Option<String>,
    pub tag: Option<String>,
}

#[derive(Debug)]
pub struct IngestResult {
    pub event_id: EventId,
    /// For a duplicate id, the current status of the existing event, or `pruned` if retention has
    /// deleted it.
    pub existing_status: Option<&'static str>,
}

/// The `usize` in a variant is the index of the failing request.
#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error("{1}")]
    Invalid(usize, ValidationError),
    #[error("this id was already used with another url or payload")]
    Conflict(usize),
    #[error(transparent)]
    Store(#[from] StoreError),
}

fn hash_dedupe_key(token_name: &str, id: &str) -> [u8; 16] {
    DedupeKey::compute_hash(&[INGEST_NAME.as_bytes(), token_name.as_bytes(), id.as_bytes()])
}

pub struct IngestIntake {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) id_generator: Arc<IdGenerator>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) registry: Registry,
    pub(crate) event_writer: Arc<EventWriter>,
}

impl IngestIntake {
    /// Stores all `requests` atomically. `token_name` is the name of the API token that submitted
    /// them.
    pub async fn ingest_requests(
        &self,
        token_name: &str,
        requests: &[IngestRequest],
    ) -> Result<Vec<IngestResult>, IngestError> {
        let snapshot = self.registry.snapshot();
        let mut events = Vec::with_capacity(requests.len());
        for (index, request) in requests.iter().enumerate() {
            let build_event = || self.build_event(token_name, request, &snapshot);
            let event = run_cpu_bound(request.payload.len(), build_event);
            events.push(event.map_err(|error| IngestError::Invalid(index, error))?);
            // Yields during a large batch. `block_in_place` would leave its memory with an idle
            // thread.
            tokio::task::coop::consume_budget().await;
        }
        if requests.len() > 1 {
            self.check_id_conflicts(token_name, requests).await?;
        }
        let mut results = Vec::with_capacity(requests.len());
        for (index, (request, accepted_event)) in
            requests.iter().zip(self.event_writer.store_events(events).await?).enumerate()
        {
            let existing_status = match accepted_event.is_duplicate {
                true => Some(self.get_duplicate_status(accepted_event.id, index, request).await?),
                false => None,
            };
            snapshot.ingest_source_metrics.record_stored_event(
                accepted_event.is_duplicate,
                EventId::time_from_row_id(accepted_event.id.row_id),
            );
            results.push(IngestResult { event_id: accepted_event.id, existing_status });
        }
        Ok(results)
    }

    /// Finds the events that the API tokens `token_names` submitted with the client-assigned `id`.
    pub async fn find_ingested_events(
        &self,
        token_names: impl IntoIterator<Item = &String>,
        id: &str,
    ) -> Result<Vec<EventId>, StoreError> {
        let key_hashes = token_names.into_iter().map(|name| hash_dedupe_key(name, id)).collect();
        let event_ids = self.store.find_dedupe_keys(key_hashes, self.clock.now()).await?;
        Ok(event_ids.into_iter().flatten().collect())
    }

    fn build_event(
        &self,
        token_name: &str,
        request: &IngestRequest,
        snapshot: &Snapshot,
    ) -> Result<IncomingEvent, ValidationError> {
        let IngestRequest { url, secret, signature, .. } = request;
        let url_target = UrlTarget::new(url, signature.as_ref(), secret.clone(), snapshot)?;
        let ip_literal = match url.host() {
            Some(Host::Ipv4(address)) => Some(address.into()),
            Some(Host::Ipv6(address)) => Some(address.into()),
            _ => None,
        };
        let filter_error = ip_literal
            .and_then(|address| snapshot.ingest_policy.address_filter.check_address(address).err());
        if let Some(error) = filter_error {
            return Err(ValidationError::new(error.to_string()).prepend_path("url"));
        }

        let payload = Payload {
            headers: [("content-type", "application/json")].into_iter().collect(),
            query: String::new(),
            body: request.payload.clone(),
        };
        let provider = Provider::generic();
        let event_type = request.event_type.clone().unwrap_or_else(|| {
            let described =
                provider.describe(&payload, &provider.parse_payload(&payload), INGEST_NAME, false);
            described.description.event_type
        });
        let now_micros = self.clock.now_micros();
        let (event_id, now) =
            (self.id_generator.next_event_id(now_micros, 1), Time(now_micros / 1000));
        let encrypt = |location: CiphertextLocation, text: &str| {
            self.keyring
                .encrypt(&location, text)
                .map_err(|_| ValidationError::new("the destination could not be encrypted"))
        };
        let address_location = CiphertextLocation::for_ingest_url(event_id.row_id);
        let destination = IngestDestination {
            sent_by: token_name.into(),
            tag: request.tag.clone(),
            encrypted_url: match signature {
                Some(signature) => encrypt(address_location, &format!("{url} {signature}"))?,
                None => encrypt(address_location, url.as_str())?,
            },
            encrypted_secret: encrypt(
                CiphertextLocation::for_ingest_secret(event_id.row_id),
                secret.as_ref().map_or("", Secret::expose),
            )?,
        };
        // Only the origin is shown, because the rest of the URL may contain a credential.
        let title = format!("To {}", url.origin().ascii_serialization());
        let record = EventRecord {
            id: event_id,
            source_id: SourceId::INGEST,
            source_name: INGEST_NAME.into(),
            is_from_wildcard_source: false,
            provider: provider.name().into(),
            description: Description {
                event_type,
                title,
                time: Some(now),
                ..Description::default()
            },
            provider_event_id: request.id.clone(),
            received_at: now,
            size_bytes: payload.estimate_size_bytes(),
            delivery_count: 1,
            destination: Some(destination.into()),
        };
        let dedupe_key = request.id.as_ref().map(|id| DedupeKey {
            hash: hash_dedupe_key(token_name, id),
            expires_at: (snapshot.config.retention.event_retention)
                .map_or(Time::NEVER, |retention| now + retention + DEDUPE_KEY_GRACE_PERIOD),
            kind: DedupeKind::EventId,
        });
        let delivery = NewDelivery {
            queue_id: QueueId::from_url(url),
            order_key: None,
            flags: DeliveryFlags::default(),
            decision: RoutingDecision::Send,
        };
        Ok(IncomingEvent::new(record, payload, Some(url_target), dedupe_key, vec![delivery]))
    }

    /// Checks ids before the commit. A conflict detected only by the commit would leave the other
    /// `requests` stored.
    async fn check_id_conflicts(
        &self,
        token_name: &str,
        requests: &[IngestRequest],
    ) -> Result<(), IngestError> {
        let (mut content_by_id, mut indexes, mut hashes) = (HashMap::new(), Vec::new(), Vec::new());
        for (index, request) in requests.iter().enumerate() {
            let Some(id) = &request.id else { continue };
            let content = (&request.url, &request.payload);
            if *content_by_id.entry(id).or_insert(content) != content {
                return Err(IngestError::Conflict(index));
            }
            indexes.push(index);
            hashes.push(hash_dedupe_key(token_name, id));
        }
        if hashes.is_empty() {
            return Ok(());
        }
        let event_ids = self.store.find_dedupe_keys(hashes, self.clock.now()).await?;
        for (index, existing_id) in indexes.into_iter().zip(event_ids) {
            if let Some(existing_id) = existing_id {
                self.get_duplicate_status(existing_id, index, &requests[index]).await?;
            }
        }
        Ok(())
    }

    /// Returns the status of the event `existing_id`, or `Conflict` if its URL or payload differs
    /// from `request`.
    async fn get_duplicate_status(
        &self,
        existing_id: EventId,
        index: usize,
        request: &IngestRequest,
    ) -> Result<&'static str, IngestError> {
        let filter = HistoryFilter {
            row_ids: Some(vec![existing_id.delivery_id(0).row_id]),
            ..HistoryFilter::default()
        };
        let delivery = self
            .store
            .history()
            .list_deliveries(&filter, PageRequest { before_row_id: None, limit: 1 })
            .await?
            .pop();
        let Some(delivery) = delivery else { return Ok("pruned") };
        let url_and_signature = delivery.event.destination.and_then(|destination| {
            decrypt_url_and_signature(delivery.event.id.row_id, &destination, &self.keyring)
        });
        let compressed_payload = self
            .store
            .history()
            .get_payloads(&[existing_id.row_id])
            .await?
            .remove(&existing_id.row_id);
        let payload = compressed_payload
            .map(|compressed_payload| compressed_payload.decompress())
            .transpose()?;
        let is_same_request = url_and_signature.is_some_and(|(url, _)| url == request.url)
            && payload.is_none_or(|payload| payload.body == request.payload);
        if is_same_request { Ok(delivery.status.into()) } else { Err(IngestError::Conflict(index)) }
    }
}
