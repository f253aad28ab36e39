//! Routes and stores the events of a verified webhook request or email.

use std::{sync::Arc, time::Duration};

use hookrelay_config::{DedupeMode, WILDCARD_SOURCE};
use hookrelay_model::{IdGenerator, Reason, SinkId, SourceId, Time, hash_parts};
use hookrelay_providers::{DedupeRule, Provider, ReceivedEvent};
use hookrelay_registry::{CompiledSource, Registry};
use hookrelay_store::{DedupeKey, DedupeKind, EventRecord, RoutingDecision, Store, StoreError};

use super::{
    event_writer::{AcceptedEvent, EventWriter},
    replay_protection::ReplayProtection,
};
use crate::{
    clock::Clock,
    commit::IncomingEvent,
    cpu_bound::run_cpu_bound,
    routing::{OUT_OF_ORDER_DETAIL, Routing, RoutingInput},
    telemetry::Signals,
};

const DEDUPE_KEY_TTL: Duration = Duration::from_hours(7 * 24);
const LATEST_CONTENT_TTL: Duration = Duration::from_mins(5);

#[derive(Debug, thiserror::Error)]
pub enum WebhookError {
    #[error("the signature was already used with another body")]
    SignatureReused,
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// How a request from the quarantine differs from a new one.
pub(crate) struct Recovery {
    pub received_at: Time,
    /// The event index and the sink of each delivery that would arrive out of order.
    pub late_deliveries: Vec<(usize, SinkId)>,
}

pub struct WebhookIntake {
    store: Store,
    clock: Clock,
    id_generator: Arc<IdGenerator>,
    registry: Registry,
    signals: Arc<Signals>,
    event_writer: Arc<EventWriter>,
    replay_protection: ReplayProtection,
}

impl WebhookIntake {
    pub(crate) fn new(
        store: Store,
        clock: Clock,
        id_generator: Arc<IdGenerator>,
        registry: Registry,
        signals: Arc<Signals>,
        event_writer: Arc<EventWriter>,
    ) -> Self {
        Self {
            store,
            clock,
            id_generator,
            registry,
            signals,
            event_writer,
            replay_protection: Default::default(),
        }
    }

    /// Routes and stores the `events` of one request. For the wildcard source `*`, `source_name` is
    /// the name in the request URL.
    pub async fn accept_webhook(
        &self,
        source: &CompiledSource,
        source_name: &str,
        provider: &'static Provider,
        events: Vec<ReceivedEvent>,
    ) -> Result<Vec<AcceptedEvent>, WebhookError> {
        self.accept_webhook_as_of(source, source_name, provider, events, None).await
    }

    /// Like [`WebhookIntake::accept_webhook`]. `recovery` is set for a request from the quarantine.
    pub(crate) async fn accept_webhook_as_of(
        &self,
        source: &CompiledSource,
        source_name: &str,
        provider: &'static Provider,
        events: Vec<ReceivedEvent>,
        recovery: Option<&Recovery>,
    ) -> Result<Vec<AcceptedEvent>, WebhookError> {
        let original_received_at = recovery.map(|recovery| recovery.received_at);
        for event in &events {
            let Some(token) = &event.single_use_token else { continue };
            let token_hash = hash_parts(&[&source.id.0.to_le_bytes(), token.as_bytes()]);
            let (body_hash, expires_at) =
                (hash_parts(&[&event.payload.body]), self.clock.now() + DEDUPE_KEY_TTL);
            if !Box::pin(self.replay_protection.claim_token(
                &self.store,
                (token_hash, body_hash),
                expires_at,
            ))
            .await?
            {
                return Err(WebhookError::SignatureReused);
            }
        }
        let total_bytes = events.iter().map(|event| event.payload.estimate_size_bytes()).sum();
        let route_event =
            |event| self.route_event(source, source_name, provider, event, original_received_at);
        let mut events: Vec<_> =
            run_cpu_bound(total_bytes, || events.into_iter().map(route_event).collect());
        for (index, sink_id) in recovery.iter().flat_map(|recovery| &recovery.late_deliveries) {
            let deliveries = events
                .get_mut(*index)
                .into_iter()
                .flat_map(|event| &mut event.new_event.deliveries);
            for delivery in deliveries.filter(|delivery| delivery.queue_id.sink_id() == *sink_id) {
                delivery.flags.is_superseded = true;
                delivery.decision =
                    RoutingDecision::Dead(Reason::OutOfOrder, OUT_OF_ORDER_DETAIL.into());
            }
        }
        let received_at =
            events.first().map(|event| event.new_event.record.received_at).unwrap_or_default();
        let accepted_events = self.event_writer.store_events(events).await?;
        accepted_events
            .iter()
            .for_each(|event| source.metrics.record_stored_event(event.is_duplicate, received_at));
        Ok(accepted_events)
    }

    /// Routes and stores one email for each source that it is addressed to, in one commit.
    pub async fn accept_email(
        &self,
        source_events: Vec<(&CompiledSource, ReceivedEvent)>,
    ) -> Result<Vec<AcceptedEvent>, StoreError> {
        let total_bytes =
            source_events.iter().map(|(_, event)| event.payload.estimate_size_bytes()).sum();
        let route_event = |(source, event): (&CompiledSource, _)| {
            self.route_event(source, &source.config.name, Provider::email(), event, None)
        };
        let sources: Vec<_> = source_events.iter().map(|(source, _)| *source).collect();
        let accepted_events = self
            .event_writer
            .store_events(run_cpu_bound(total_bytes, || {
                source_events.into_iter().map(route_event).collect()
            }))
            .await?;
        for (source, event) in sources.into_iter().zip(&accepted_events) {
            source.metrics.record_stored_event(event.is_duplicate, self.clock.now());
        }
        Ok(accepted_events)
    }

    /// Returns, for each of `provider_event_ids`, whether its event was accepted. Returns `None` if
    /// the source `source_id` does not deduplicate by these ids.
    pub async fn check_provider_event_ids_accepted(
        &self,
        source_id: SourceId,
        provider_event_ids: &[&str],
    ) -> Result<Option<Vec<bool>>, StoreError> {
        let dedupes_by_provider_event_id =
            |source: &CompiledSource| matches!(source.config.dedupe, DedupeMode::Provider);
        if !self.registry.snapshot().get_source(source_id).is_some_and(dedupes_by_provider_event_id)
        {
            return Ok(None);
        }
        let compute_key_hash = |id: &&str| {
            DedupeKey::compute_hash(&[&source_id.0.to_le_bytes(), b"", b"id", id.as_bytes()])
        };
        let event_ids = self
            .store
            .find_dedupe_keys(
                provider_event_ids.iter().map(compute_key_hash).collect(),
                self.clock.now(),
            )
            .await?;
        Ok(Some(event_ids.iter().map(Option::is_some).collect()))
    }

    fn route_event(
        &self,
        source: &CompiledSource,
        source_name: &str,
        provider: &'static Provider,
        event: ReceivedEvent,
        original_received_at: Option<Time>,
    ) -> IncomingEvent {
        let now_micros = self.clock.now_micros();
        let (event_id, now) = (
            self.id_generator.next_event_id(now_micros, source.config.routes.len()),
            Time(now_micros / 1000),
        );
        let routing_input = RoutingInput {
            id: event_id,
            source_name,
            provider,
            provider_event_id: event.provider_event_id.as_deref(),
            payload: &event.payload,
            json: &event.json,
            received_at: original_received_at.unwrap_or(now),
        };
        let mut routing =
            Routing::new(routing_input, Some(&source.config), source.reads_description_body);
        let deliveries: Vec<_> =
            source.routes().map(|(route, sink)| routing.decide_delivery(route, sink)).collect();

        let via_wildcard_source = source.config.name == WILDCARD_SOURCE;
        let scope = [
            &source.id.0.to_le_bytes()[..],
            if via_wildcard_source { source_name.as_bytes() } else { b"" },
        ];
        let build_dedupe_key = |namespace: &[u8], value: &[u8], kind, ttl| DedupeKey {
            hash: DedupeKey::compute_hash(&[scope[0], scope[1], namespace, value]),
            expires_at: now + ttl,
            kind,
        };
        let dedupe_key = match (&source.config.dedupe, &event.dedupe_rule) {
            (DedupeMode::ByExpression(expression), _) => {
                routing.evaluate_key(expression, None).map(|value| {
                    build_dedupe_key(b"by", value.as_bytes(), DedupeKind::EventId, DEDUPE_KEY_TTL)
                })
            }
            (DedupeMode::Off, _) | (DedupeMode::Provider, DedupeRule::Unique) => None,
            (DedupeMode::Provider, DedupeRule::EventId(id)) => {
                Some(build_dedupe_key(b"id", id, DedupeKind::EventId, DEDUPE_KEY_TTL))
            }
            (DedupeMode::Provider, DedupeRule::Content(hash)) => {
                Some(build_dedupe_key(b"id", hash, DedupeKind::Content, DEDUPE_KEY_TTL))
            }
            (DedupeMode::Provider, DedupeRule::LatestContent { resource_id, content_hash }) => {
                // Quarantined requests are accepted in bulk, so only those originally received in
                // the same window count as duplicates.
                let window_index = original_received_at
                    .filter(|received_at| now.duration_since(*received_at) > LATEST_CONTENT_TTL)
                    .map_or(0, |received_at| received_at.0 / LATEST_CONTENT_TTL.as_millis() as i64);
                let kind = DedupeKind::LatestContent(DedupeKey::compute_hash(&[
                    &window_index.to_le_bytes(),
                    content_hash,
                ]));
                Some(build_dedupe_key(
                    b"resource",
                    resource_id.as_bytes(),
                    kind,
                    LATEST_CONTENT_TTL,
                ))
            }
        };

        let Routing { mut description, warnings, .. } = routing;
        warnings.into_iter().for_each(|(signal, detail)| self.signals.raise(signal, &detail));
        description.body = String::new();
        let record = EventRecord {
            id: event_id,
            source_id: source.id,
            source_name: source_name.into(),
            is_from_wildcard_source: via_wildcard_source,
            provider: provider.name().into(),
            description,
            provider_event_id: event.provider_event_id,
            received_at: now,
            size_bytes: event.payload.estimate_size_bytes(),
            delivery_count: deliveries.len(),
            destination: None,
        };
        IncomingEvent::new(record, event.payload, None, dedupe_key, deliveries)
    }
}
