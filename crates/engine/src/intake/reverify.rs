//! Verifies quarantined requests again, with the current settings and their original timestamps.

use std::sync::Arc;

use hookrelay_model::{EventId, Signal, SignalCode};
use hookrelay_providers::{Provider, ReceiveOutcome, ReceivedEvent};
use hookrelay_registry::{CompiledSource, Keyring, Registry};
use hookrelay_store::{Receipt, RejectedRecord, Store, StoreError};

use super::{
    admission::{RequestOrigin, admit_request},
    quarantine::Quarantine,
    raw_request::RawRequest,
    recovery_order::{RecoveryOrder, list_order_keys},
    webhook::{Recovery, WebhookError, WebhookIntake},
};
use crate::{
    cpu_bound::run_cpu_bound,
    routing::{Routing, RoutingInput},
    telemetry::Signals,
};

/// Requests removed per commit. After a crash, those in the batch that have no dedupe key are
/// accepted twice.
const BATCH_SIZE: usize = 100;

#[derive(Clone, Copy, Debug, Default)]
pub struct ReverifyCounts {
    pub passed_count: u64,
    /// The deliveries that are dead instead of being sent after a later event with their order key.
    pub out_of_order_count: u64,
}

struct VerifiedRequest {
    source_name: String,
    provider: &'static Provider,
    events: Vec<ReceivedEvent>,
}

pub struct Reverifier {
    store: Store,
    keyring: Arc<Keyring>,
    registry: Registry,
    signals: Arc<Signals>,
    quarantine: Arc<Quarantine>,
    webhook_intake: Arc<WebhookIntake>,
    /// Keeps concurrent calls from accepting the same request twice.
    reverify_lock: tokio::sync::Mutex<()>,
}

impl Reverifier {
    pub(crate) fn new(
        store: Store,
        keyring: Arc<Keyring>,
        registry: Registry,
        signals: Arc<Signals>,
        quarantine: Arc<Quarantine>,
        webhook_intake: Arc<WebhookIntake>,
    ) -> Self {
        Self {
            store,
            keyring,
            registry,
            signals,
            quarantine,
            webhook_intake,
            reverify_lock: Default::default(),
        }
    }

    /// Counts the requests that now pass verification. With a `receipt`, they are also accepted, in
    /// arrival order. With `is_forced`, they are delivered even after a later event with their order
    /// key.
    pub async fn reverify_source(
        &self,
        source: &CompiledSource,
        is_forced: bool,
        receipt: Option<&Receipt>,
    ) -> Result<ReverifyCounts, StoreError> {
        let _guard = self.reverify_lock.lock().await;
        let records = self.quarantine.list_requests(source.id).await?;
        let is_ordered = source.routes().any(|(route, _)| route.order_by.is_some());
        let oldest_received_at = records.iter().map(|record| record.received_at).min();
        let mut order = (oldest_received_at.filter(|_| is_ordered && !is_forced))
            .map(|received_at| RecoveryOrder::new(self.store.clone(), received_at));
        let mut counts = ReverifyCounts::default();
        for batch in records.chunks(BATCH_SIZE) {
            let (mut passed_row_ids, mut updated_reasons, mut batch_result) =
                (Vec::new(), Vec::new(), Ok(()));
            for record in batch {
                match self.reverify_request(source, record, order.as_mut(), receipt.is_some()).await
                {
                    Ok(Ok(out_of_order_count)) => {
                        passed_row_ids.push(record.row_id);
                        counts.out_of_order_count += out_of_order_count as u64;
                    }
                    Ok(Err(reason)) if reason == record.reason => {}
                    Ok(Err(reason)) => updated_reasons.push((record.row_id, reason)),
                    Err(error) => {
                        batch_result = Err(error);
                        break;
                    }
                }
            }
            if let Some(receipt) =
                receipt.filter(|_| passed_row_ids.len() + updated_reasons.len() > 0)
            {
                self.store
                    .rejected_requests()
                    .apply_reverification(&passed_row_ids, &updated_reasons, receipt)
                    .await?;
            }
            batch_result?;
            counts.passed_count += passed_row_ids.len() as u64;
        }
        if receipt.is_some() && counts.passed_count > 0 {
            let signal =
                Signal::for_source(SignalCode::IngressAuthenticationRejected, &source.config.name);
            self.signals.resolve(&signal);
        }
        Ok(counts)
    }

    /// Returns the number of deliveries that are out of order, or the rejection reason if the
    /// request still fails.
    async fn reverify_request(
        &self,
        source: &CompiledSource,
        record: &RejectedRecord,
        mut order: Option<&mut RecoveryOrder>,
        should_accept: bool,
    ) -> Result<Result<usize, String>, StoreError> {
        let Some(ciphertext) =
            self.store.rejected_requests().get_encrypted_request(record.row_id).await?
        else {
            return Ok(Err(record.reason.clone()));
        };
        let request = RawRequest::decrypt(record, &ciphertext, &self.store, &self.keyring).await?;
        let verify = || self.verify_quarantined_request(source, record, request);
        let VerifiedRequest { source_name, provider, events } =
            match run_cpu_bound(record.size_bytes, verify) {
                Ok(request) => request,
                Err(reason) => return Ok(Err(reason)),
            };
        let mut recovery =
            Recovery { received_at: record.received_at, late_deliveries: Vec::new() };
        if let Some(order) = &mut order {
            for (index, event) in events.iter().enumerate() {
                let order_keys = run_cpu_bound(record.size_bytes, || {
                    let input = RoutingInput {
                        id: EventId { row_id: record.row_id, nonce: 0 },
                        source_name: &source_name,
                        provider,
                        provider_event_id: event.provider_event_id.as_deref(),
                        payload: &event.payload,
                        json: &event.json,
                        received_at: record.received_at,
                    };
                    let needs_body = source.reads_description_body;
                    list_order_keys(Routing::new(input, Some(&source.config), needs_body), source)
                });
                for (sink_id, order_key) in order_keys {
                    if order.has_later_delivery((sink_id, order_key), record.row_id).await? {
                        recovery.late_deliveries.push((index, sink_id));
                    }
                }
            }
        }
        if should_accept && !events.is_empty() {
            let intake = &self.webhook_intake;
            let result = intake.accept_webhook_as_of(
                source,
                &source_name,
                provider,
                events,
                Some(&recovery),
            );
            match result.await {
                Err(WebhookError::Store(error)) => return Err(error),
                Err(error) => return Ok(Err(error.to_string())),
                Ok(accepted_events) => {
                    recovery.late_deliveries.retain(|(index, _)| {
                        accepted_events.get(*index).is_some_and(|event| !event.is_duplicate)
                    });
                    if let Some(order) = order {
                        let new_events = accepted_events.iter().filter(|event| !event.is_duplicate);
                        order
                            .recovered_event_row_ids
                            .extend(new_events.map(|event| event.id.row_id));
                    }
                }
            }
        }
        Ok(Ok(recovery.late_deliveries.len()))
    }

    fn verify_quarantined_request(
        &self,
        source: &CompiledSource,
        record: &RejectedRecord,
        request: Option<RawRequest>,
    ) -> Result<VerifiedRequest, String> {
        let request = request.ok_or("the request cannot be decrypted")?;
        let verifier = source.config.select_verifier(request.source_name());
        let origin = RequestOrigin::Quarantine(request.client_ip);
        let outcome = admit_request(source, origin, record.received_at, || {
            if request.had_secret() && !verifier.has_secret() {
                return Err("the source no longer has a secret to verify the request with".into());
            }
            let config = &self.registry.snapshot().config;
            request
                .verify(source, verifier, config, record.received_at)
                .map_err(|error| error.to_string())
        });
        let events = match outcome.map_err(|error| error.to_string())? {
            ReceiveOutcome::Events { events, .. } => events,
            ReceiveOutcome::Handshake(_) => Vec::new(),
        };
        Ok(VerifiedRequest {
            source_name: request.source_name().into(),
            provider: verifier.provider(),
            events,
        })
    }
}
