//! API representations of events and deliveries.

use std::collections::HashMap;

use hookrelay_api_types::{AttemptView, DeliveryTotals, DeliveryView, EventView};
use hookrelay_model::{Attempt, DeliveryId, Status};
use hookrelay_store::{DeliveryRecord, EventRecord};

/// Related data that is needed to build delivery views.
pub struct DeliveryViewContext {
    /// Attempts by delivery row id. `None` omits attempts from the views.
    pub attempts: Option<HashMap<i64, Vec<(u32, Attempt)>>>,
    /// The ids of digest leaders, by row id.
    pub digest_leader_ids: HashMap<i64, DeliveryId>,
    /// Whether to include text derived from payloads and responses. Requires the `payloads` grant.
    pub include_content: bool,
}

pub(crate) fn build_event_view(
    event: EventRecord,
    deliveries: Vec<DeliveryView>,
    include_content: bool,
) -> EventView {
    let has_status = |status: &Status| deliveries.iter().any(|delivery| delivery.status == *status);
    let status = [Status::Pending, Status::Dead, Status::Delivered].into_iter().find(has_status);
    let description = event.description;
    EventView {
        id: event.id.to_string(),
        source: event.source_name,
        provider: event.provider,
        event_type: description.event_type,
        title: include_content.then_some(description.title),
        body: None,
        url: description.url.filter(|_| include_content),
        severity: description.severity,
        sender_id: event.provider_event_id,
        tag: event.destination.and_then(|destination| destination.tag),
        occurred_at: description.time,
        received_at: event.received_at,
        status: status.unwrap_or(Status::Filtered),
        deliveries,
    }
}

pub(crate) fn build_delivery_view(
    delivery: DeliveryRecord,
    context: &DeliveryViewContext,
) -> DeliveryView {
    let DeliveryRecord { id, status, detail, event, .. } = delivery;
    let (rule, last_error) =
        if status == Status::Filtered { (detail, None) } else { (None, detail) };
    let attempts = context.attempts.as_ref().map(|attempts| {
        let recorded_attempts =
            attempts.get(&delivery.digest_leader_row_id.unwrap_or(id.row_id)).into_iter().flatten();
        recorded_attempts
            .map(|(attempt_number, attempt)| {
                build_attempt_view(*attempt_number, attempt, context.include_content)
            })
            .collect()
    });
    DeliveryView {
        id,
        event_id: event.id,
        source: event.source_name,
        sink: delivery.sink_name,
        tag: event.destination.and_then(|destination| destination.tag),
        status,
        reason: delivery.reason,
        rule,
        attempts: delivery.attempt_count,
        replays: delivery.generation,
        next_attempt_at: delivery.due_at.map(|due_at| due_at.max(event.received_at)),
        last_error,
        folded_into: delivery
            .digest_leader_row_id
            .and_then(|row_id| context.digest_leader_ids.get(&row_id).copied()),
        created_at: event.received_at,
        acknowledgement: delivery.acknowledgement,
        recent_attempts: attempts,
    }
}

pub(crate) fn build_attempt_view(
    attempt_number: u32,
    attempt: &Attempt,
    include_content: bool,
) -> AttemptView {
    AttemptView {
        number: attempt_number,
        started_at: attempt.started_at,
        duration_ms: attempt.duration.as_micros() as f64 / 1000.0,
        status_code: attempt.status_code,
        error_kind: attempt.error_kind,
        error: attempt.error.clone(),
        reply: attempt.response_body.clone().filter(|_| include_content),
    }
}

pub(crate) fn build_totals_view(totals: hookrelay_store::DeliveryTotals) -> DeliveryTotals {
    let hookrelay_store::DeliveryTotals { pending, delivered, dead, filtered } = totals;
    DeliveryTotals { pending, delivered, dead, filtered }
}
