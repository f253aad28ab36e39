//! Converts a batch to table rows for both backends.

use hookrelay_model::{
    Attempt, EventId, Reason, SinkId, SourceId, Status, Time, policy::RetryUsage,
};

use crate::{
    DedupeKey, DedupeKind, DeliveryOutcome, DeliveryTransition, NewEvent, RoutingDecision,
    sql::Value,
};

/// The limit is per delivery. The oldest attempts are deleted first.
pub const MAX_STORED_ATTEMPTS: u32 = 50;
/// The size of each source's range of held queue ids. Must match `hold_paused_deliveries_v2`.
pub const HELD_QUEUE_ID_RANGE_SIZE: i64 = 1 << 32;

const NULL_INT: Value<'static> = Value::Int(None);
const NULL_TEXT: Value<'static> = Value::Text(None);
const ZERO: Value<'static> = Value::Int(Some(0));

/// Returns the id of the queue that holds deliveries from the paused `source_id` to `sink_id`.
pub fn get_held_queue_id(source_id: SourceId, sink_id: SinkId) -> i64 {
    sink_id.0 - source_id.0 * HELD_QUEUE_ID_RANGE_SIZE
}

/// A row whose field names are its SQL column names. `migrations` maps them to their Rust names.
pub trait NamedRow<'a> {
    fn list_columns() -> Vec<&'static str>;

    /// In the order of `list_columns`.
    fn into_values(self) -> impl AsRef<[Value<'a>]>;
}

macro_rules! define_rows {
    ($($(#[$doc:meta])* $name:ident { $($column:ident),* $(,)? })*) => {$(
        $(#[$doc])*
        pub struct $name<'a> {
            $(pub $column: Value<'a>,)*
        }

        impl<'a> NamedRow<'a> for $name<'a> {
            fn list_columns() -> Vec<&'static str> {
                vec![$(stringify!($column).trim_start_matches("r#")),*]
            }

            fn into_values(self) -> impl AsRef<[Value<'a>]> {
                [$(self.$column),*]
            }
        }
    )*};
}

define_rows! {
    EventRow {
        id, nonce, source_id, received_at, occurred_at, size, delivery_count, caught_as, provider,
        r#type, title, url, severity, sender_id, sent_by, tag, sealed_address, sealed_secret,
    }
    PayloadRow { event_id, packed }
    QueueRow {
        id, event_id, sink_id, lane, order_key, position, flags, attempts, generation, folded_into,
        due_at, tried_at, spent_attempts, spent_ms, digest_of, died_of, detail,
    }
    SettledRow {
        id, event_id, sink_id, lane, order_key, position, flags, attempts, generation, folded_into,
        status, settled_at, reason, detail, started_at, duration_us, status_code, reply,
    }
    AttemptRow {
        delivery_id, number, started_at, duration_us, status_code, error_kind, error, reply,
    }
    /// PostgreSQL only.
    DedupeKeyRow { event_id, nonce, expires_at, content_hash, hash }
    /// An input of PostgreSQL's commit function. It has no table.
    OutcomeRow {
        id, lane, shard, epoch, generation, order_key, is_digest_leader, attempts, finished_at,
        status, due_at, spent_attempts, spent_ms, reason, detail, started_at, duration_us,
        status_code, reply,
    }
}

pub enum DeliveryRow<'a> {
    Queue(QueueRow<'a>),
    Settled(Status, SettledRow<'a>),
}

/// The values that a `settled` row takes from the delivery's `queue` row.
pub struct QueueColumns {
    pub event_id: i64,
    pub sink_id: i64,
    pub lane: i64,
    pub order_key: Option<i64>,
    pub position: Option<i64>,
    pub flags: i64,
    pub folded_into: Option<i64>,
}

impl NewEvent {
    pub(crate) fn to_event_row(&self) -> EventRow<'_> {
        let event = &*self.record;
        let description = &event.description;
        let destination = event.destination.as_deref();
        EventRow {
            id: event.id.row_id.into(),
            nonce: event.id.nonce.into(),
            source_id: event.source_id.0.into(),
            received_at: event.received_at.into(),
            occurred_at: description.time.map(|time| time.0).into(),
            size: event.size_bytes.into(),
            delivery_count: event.delivery_count.into(),
            caught_as: event.is_from_wildcard_source.then_some(event.source_name.as_str()).into(),
            provider: event.provider.as_str().into(),
            r#type: description.event_type.as_str().into(),
            title: description.title.as_str().into(),
            url: description.url.as_deref().into(),
            severity: <&str>::from(description.severity).into(),
            sender_id: event.provider_event_id.as_deref().into(),
            sent_by: destination.map(|destination| destination.sent_by.as_str()).into(),
            tag: destination.and_then(|destination| destination.tag.as_deref()).into(),
            sealed_address: destination.map(|destination| &destination.encrypted_url[..]).into(),
            sealed_secret: destination.map(|destination| &destination.encrypted_secret[..]).into(),
        }
    }

    pub(crate) fn to_payload_row(&self) -> PayloadRow<'_> {
        PayloadRow {
            event_id: self.record.id.row_id.into(),
            packed: self.payload.0.as_slice().into(),
        }
    }

    /// `is_blocked` is true if an earlier delivery with the same order key is pending.
    pub(crate) fn to_delivery_row(&self, index: usize, is_blocked: bool) -> DeliveryRow<'_> {
        self.build_delivery_row(index, &self.deliveries[index].decision, is_blocked)
    }

    /// Returns the row of a delivery of a stored duplicate. A delivery that a filter excluded keeps
    /// its reason, so that it cannot be replayed. Must match `commit_batch_v2`.
    pub(crate) fn to_duplicate_delivery_row(&self, index: usize) -> DeliveryRow<'_> {
        let decision = match &self.deliveries[index].decision {
            decision @ RoutingDecision::Filtered(..) => decision,
            _ => &RoutingDecision::Filtered(Reason::Duplicate, None),
        };
        self.build_delivery_row(index, decision, false)
    }

    fn build_delivery_row<'a>(
        &'a self,
        index: usize,
        decision: &'a RoutingDecision,
        is_blocked: bool,
    ) -> DeliveryRow<'a> {
        let (event, delivery) = (&self.record, &self.deliveries[index]);
        let row_id = event.id.delivery_id(index).row_id;
        let (id, event_id) = (row_id.into(), event.id.row_id.into());
        let (sink_id, lane) = (delivery.queue_id.sink_id().0.into(), delivery.queue_id.0.into());
        let (order_key, position) =
            (delivery.order_key.into(), delivery.order_key.map(|_| row_id).into());
        let flags = delivery.flags.to_bits().into();
        let (status, reason, detail) = match decision {
            RoutingDecision::Filtered(reason, rule) => (Status::Filtered, *reason, rule.as_deref()),
            RoutingDecision::Dead(reason, error) => (Status::Dead, *reason, Some(error.as_str())),
            pending_decision => {
                let (due_at, digest_source_id) = match pending_decision {
                    RoutingDecision::DigestAt(window_end) => {
                        (window_end.0, Some(event.source_id.0))
                    }
                    _ => (delivery.flags.get_first_due_time().0, None),
                };
                return DeliveryRow::Queue(QueueRow {
                    id,
                    event_id,
                    sink_id,
                    lane,
                    order_key,
                    position,
                    flags,
                    attempts: ZERO,
                    generation: ZERO,
                    folded_into: NULL_INT,
                    due_at: (!is_blocked).then_some(due_at).into(),
                    tried_at: NULL_INT,
                    spent_attempts: ZERO,
                    spent_ms: ZERO,
                    digest_of: digest_source_id.into(),
                    died_of: NULL_TEXT,
                    detail: NULL_TEXT,
                });
            }
        };
        let row = SettledRow {
            id,
            event_id,
            sink_id,
            lane,
            order_key,
            position,
            flags,
            attempts: ZERO,
            generation: ZERO,
            folded_into: NULL_INT,
            status: (status as i64).into(),
            settled_at: event.received_at.into(),
            reason: <&str>::from(reason).into(),
            detail: detail.into(),
            started_at: NULL_INT,
            duration_us: NULL_INT,
            status_code: NULL_INT,
            reply: NULL_TEXT,
        };
        DeliveryRow::Settled(status, row)
    }
}

impl DedupeKey {
    pub(crate) fn build_row(&self, event: EventId) -> DedupeKeyRow<'_> {
        DedupeKeyRow {
            event_id: event.row_id.into(),
            nonce: event.nonce.into(),
            expires_at: self.expires_at.into(),
            content_hash: match &self.kind {
                DedupeKind::LatestContent(content_hash) => Some(content_hash.as_slice()),
                DedupeKind::EventId | DedupeKind::Content => None,
            }
            .into(),
            hash: self.hash.as_slice().into(),
        }
    }
}

impl DeliveryOutcome {
    /// Returns whether an attempt delivered without an error. Such an attempt is stored in the
    /// delivery's `settled` row instead of in `attempts`.
    pub(crate) fn is_success(&self) -> bool {
        let has_no_error =
            |attempt: &Attempt| attempt.error.is_none() && attempt.error_kind.is_none();
        self.transition == DeliveryTransition::Delivered
            && self.attempt.as_ref().is_some_and(has_no_error)
    }

    pub(crate) fn to_settled_row(&self, queue_columns: QueueColumns) -> SettledRow<'_> {
        let OutcomeRow {
            id,
            attempts,
            generation,
            status,
            finished_at,
            reason,
            detail,
            started_at,
            duration_us,
            status_code,
            reply,
            ..
        } = self.to_outcome_row();
        SettledRow {
            id,
            event_id: queue_columns.event_id.into(),
            sink_id: queue_columns.sink_id.into(),
            lane: queue_columns.lane.into(),
            order_key: queue_columns.order_key.into(),
            position: queue_columns.position.into(),
            flags: queue_columns.flags.into(),
            attempts,
            generation,
            folded_into: queue_columns.folded_into.into(),
            status,
            settled_at: finished_at,
            reason,
            detail,
            started_at,
            duration_us,
            status_code,
            reply,
        }
    }

    pub(crate) fn to_outcome_row(&self) -> OutcomeRow<'_> {
        let (status, reason) = self.transition.to_status_and_reason();
        let (due_at, retry_usage) = match self.transition {
            DeliveryTransition::Retry { due_at, retry_usage } => (due_at, retry_usage),
            _ => (Time(0), RetryUsage::default()),
        };
        let (started_at, duration_us, status_code, reply) =
            match self.to_attempt_row().filter(|_| self.is_success()) {
                Some(row) => (row.started_at, row.duration_us, row.status_code, row.reply),
                None => (NULL_INT, NULL_INT, NULL_INT, NULL_TEXT),
            };
        OutcomeRow {
            id: self.delivery_row_id.into(),
            lane: self.queue_id.0.into(),
            shard: self.queue_id.shard_id().0.into(),
            epoch: self.epoch.into(),
            generation: self.generation.into(),
            order_key: self.order_key.into(),
            is_digest_leader: self.is_digest_leader.into(),
            attempts: self.attempt_count.into(),
            finished_at: self.finished_at.into(),
            status: (status as i64).into(),
            due_at: due_at.into(),
            spent_attempts: retry_usage.attempt_count.into(),
            spent_ms: (retry_usage.elapsed.as_millis() as i64).into(),
            reason: reason.into(),
            detail: self.error.as_deref().into(),
            started_at,
            duration_us,
            status_code,
            reply,
        }
    }

    pub(crate) fn to_attempt_row(&self) -> Option<AttemptRow<'_>> {
        let attempt = self.attempt.as_ref()?;
        Some(AttemptRow {
            delivery_id: self.delivery_row_id.into(),
            number: self.attempt_count.into(),
            started_at: attempt.started_at.into(),
            duration_us: (attempt.duration.as_micros() as i64).into(),
            status_code: attempt.status_code.map(i64::from).into(),
            error_kind: attempt.error_kind.map(<&str>::from).into(),
            error: attempt.error.as_deref().into(),
            reply: attempt.response_body.as_deref().into(),
        })
    }
}

impl DeliveryTransition {
    pub(crate) fn to_status_and_reason(self) -> (Status, Option<&'static str>) {
        let (status, reason): (_, Option<Reason>) = match self {
            Self::Delivered => (Status::Delivered, None),
            Self::Retry { .. } => (Status::Pending, None),
            Self::Dead(reason) => (Status::Dead, Some(reason)),
            Self::Filtered(reason) => (Status::Filtered, Some(reason)),
        };
        (status, reason.map(<&str>::from))
    }
}
