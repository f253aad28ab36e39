//! The input and result types of a commit.

use hookrelay_model::{
    Attempt, Description, EventId, QueueId, Reason, SourceId, Time, hash_parts, policy::RetryUsage,
};

use crate::CompressedPayload;

/// The events and outcomes to write in one transaction.
#[derive(Default)]
pub struct CommitBatch {
    pub events: Vec<NewEvent>,
    pub outcomes: Vec<DeliveryOutcome>,
}

/// An event's metadata, without its payload.
#[derive(Clone, Debug, PartialEq)]
pub struct EventRecord {
    pub id: EventId,
    pub source_id: SourceId,
    /// The source name. For the wildcard source `*`, the name in the request path.
    pub source_name: String,
    /// Whether the wildcard source `*` received the event.
    pub is_from_wildcard_source: bool,
    pub provider: String,
    /// `description.body` is not stored.
    pub description: Description,
    /// The id that the provider assigned to the event.
    pub provider_event_id: Option<String>,
    pub received_at: Time,
    /// The uncompressed payload size in bytes.
    pub size_bytes: usize,
    pub delivery_count: usize,
    pub destination: Option<Box<IngestDestination>>,
}

/// The target URL, signing secret and submitter of an `/ingest` event.
#[derive(Clone, Debug, PartialEq)]
pub struct IngestDestination {
    /// The principal that submitted the event.
    pub sent_by: String,
    pub tag: Option<String>,
    pub encrypted_url: Vec<u8>,
    pub encrypted_secret: Vec<u8>,
}

pub struct NewEvent {
    pub record: std::sync::Arc<EventRecord>,
    pub payload: CompressedPayload,
    pub dedupe_key: Option<DedupeKey>,
    /// The delivery at `index` has the id `record.id.delivery_id(index)`.
    pub deliveries: Vec<NewDelivery>,
}

impl NewEvent {
    /// Equal content does not prove that two requests are one event, so such a duplicate is stored
    /// and can be replayed.
    pub fn is_stored_if_duplicate(&self) -> bool {
        self.dedupe_key.is_some_and(|key| key.kind != DedupeKind::EventId)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DedupeKey {
    pub hash: [u8; 16],
    pub expires_at: Time,
    pub kind: DedupeKind,
}

/// What a dedupe key's `hash` is derived from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DedupeKind {
    EventId,
    Content,
    /// `hash` is derived from a resource id. The key matches only if the latest event with that
    /// `hash` has this content hash.
    LatestContent([u8; 16]),
}

impl DedupeKey {
    pub fn compute_hash(parts: &[&[u8]]) -> [u8; 16] {
        let mut hash = [0; 16];
        hash.copy_from_slice(&hash_parts(parts)[..16]);
        hash
    }
}

#[derive(Clone, Debug)]
pub struct NewDelivery {
    pub queue_id: QueueId,
    pub order_key: Option<i64>,
    pub flags: DeliveryFlags,
    pub decision: RoutingDecision,
}

/// Routing results that the delivery engine needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeliveryFlags {
    /// The delivery is never included in a digest.
    pub is_critical: bool,
    /// Without an order key, the delivery is sent before the others in its queue.
    pub is_urgent: bool,
    /// A later delivery with the same order key was sent first.
    pub is_superseded: bool,
    /// The delivery is sent even if it is superseded.
    pub is_forced: bool,
    /// The delivery could not be listed in a digest, and must be sent individually.
    pub is_excluded_from_digests: bool,
    /// The route had a template, so the delivery must not be sent without that route.
    pub has_route_templates: bool,
    /// The source had a template, so no description must be sent without that source.
    pub has_source_templates: bool,
    /// The delivery is sent in a digest, including after a replay.
    pub is_digest: bool,
    /// Identifies the `order_by` that computed the order key. 0 if the route had none.
    pub order_rule_hash: u32,
}

impl DeliveryFlags {
    pub(crate) const CRITICAL: i64 = 1;
    pub(crate) const DIGEST: i64 = 4;
    /// Set on an acknowledged dead delivery, to exclude it from the index `settled_unattended`.
    pub(crate) const ACKNOWLEDGED: i64 = 8;
    /// These two are negated, so that a row from storage format 1 counts as having templates. That
    /// format also used the bit with the value 2.
    const NO_ROUTE_TEMPLATES: i64 = 16;
    const NO_SOURCE_TEMPLATES: i64 = 32;
    pub(crate) const URGENT: i64 = 1 << 12;
    /// The migrations and `commit_batch_v2` also use this value.
    pub(crate) const SUPERSEDED: i64 = 1 << 13;
    pub(crate) const FORCED: i64 = 1 << 14;
    pub(crate) const NO_DIGEST: i64 = 1 << 15;
    /// `order_rule_hash` is stored as a multiple of this value.
    pub(crate) const ORDER_RULE_UNIT: i64 = 1 << 16;

    /// Returns the due time that puts an unordered delivery at the front of its queue, by age.
    pub fn get_first_due_time(self) -> Time {
        Time(-i64::from(self.is_urgent))
    }

    pub(crate) fn to_bits(self) -> i64 {
        i64::from(self.is_critical) * Self::CRITICAL
            + i64::from(self.is_urgent) * Self::URGENT
            + i64::from(self.is_superseded) * Self::SUPERSEDED
            + i64::from(self.is_excluded_from_digests) * Self::NO_DIGEST
            + i64::from(self.is_forced) * Self::FORCED
            + i64::from(!self.has_route_templates) * Self::NO_ROUTE_TEMPLATES
            + i64::from(!self.has_source_templates) * Self::NO_SOURCE_TEMPLATES
            + i64::from(self.is_digest) * Self::DIGEST
            + i64::from(self.order_rule_hash) * Self::ORDER_RULE_UNIT
    }

    pub(crate) fn from_bits(bits: i64) -> Self {
        Self {
            is_critical: bits & Self::CRITICAL != 0,
            is_urgent: bits & Self::URGENT != 0,
            is_superseded: bits & Self::SUPERSEDED != 0,
            is_excluded_from_digests: bits & Self::NO_DIGEST != 0,
            is_forced: bits & Self::FORCED != 0,
            has_route_templates: bits & Self::NO_ROUTE_TEMPLATES == 0,
            has_source_templates: bits & Self::NO_SOURCE_TEMPLATES == 0,
            is_digest: bits & Self::DIGEST != 0,
            order_rule_hash: (bits / Self::ORDER_RULE_UNIT) as u32,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum RoutingDecision {
    Send,
    /// Defer the delivery until the digest window ends at this time.
    DigestAt(Time),
    /// The string is the filter rule that excluded the event.
    Filtered(Reason, Option<String>),
    /// The string is the error message.
    Dead(Reason, String),
}

/// The result of processing a pending delivery. For a digest leader, it also applies to the
/// members.
#[derive(Clone, Debug)]
pub struct DeliveryOutcome {
    pub delivery_row_id: i64,
    pub queue_id: QueueId,
    /// The lease epoch of the attempt. The outcome is ignored if another node has since acquired
    /// the lease.
    pub epoch: i64,
    /// The outcome is ignored if a replay has since incremented the delivery's generation.
    pub generation: u32,
    pub order_key: Option<i64>,
    pub is_digest_leader: bool,
    /// Includes `attempt`.
    pub attempt_count: u32,
    /// `None` if nothing was sent.
    pub attempt: Option<Attempt>,
    pub error: Option<String>,
    pub finished_at: Time,
    pub transition: DeliveryTransition,
}

/// The next state of a delivery.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeliveryTransition {
    Delivered,
    Retry { due_at: Time, retry_usage: RetryUsage },
    Dead(Reason),
    Filtered(Reason),
}

#[derive(Debug, Default)]
pub struct CommitResult {
    /// One result per event, in batch order.
    pub events: Vec<InsertResult>,
    /// The ascending row ids of new deliveries that a source pause or an earlier delivery with the
    /// same order key blocks.
    pub blocked_row_ids: Vec<i64>,
    /// Queues in which settling a delivery made the next delivery with the same order key due.
    pub unblocked_queue_ids: Vec<QueueId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InsertResult {
    New,
    /// If `is_stored_if_duplicate`, the event is stored, and none of its deliveries is pending.
    DuplicateOf(EventId),
}
