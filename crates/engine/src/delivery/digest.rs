//! Groups several deliveries into one message, for a route's `digest` window or a sink's
//! `catch_up`.

use hookrelay_model::{
    Description, QueueId, Time,
    policy::{AttemptRole, CATCH_UP_THRESHOLD, MAX_BACKLOG_COUNT, needs_catch_up},
};
use hookrelay_registry::{CompiledSink, Snapshot};
use hookrelay_store::{DeliveryProgress, DigestScope, EventRecord, Store, StoreError};

use super::{
    job::{Job, LoadedEvent},
    render::{find_event_source, is_route_missing, render_description},
};
use crate::clock::Clock;

/// Maximum number of events that a digest lists, if they fit in the message.
const MAX_LISTED_EVENTS: usize = 200;
/// Larger payloads are not reloaded just to render a title.
const MAX_RENDERED_PAYLOAD_BYTES: usize = 256 << 10;

pub fn can_lead_digest(job: &Job, sink: &CompiledSink, role: AttemptRole) -> bool {
    let DeliveryProgress { is_digest_leader, is_awaiting_digest, .. } = job.progress;
    // A probe does not catch up, so that one outage produces one digest.
    sink.capabilities.supports_digests
        && (is_digest_leader
            || is_awaiting_digest
            || role == AttemptRole::Regular && can_catch_up(job, sink))
}

fn can_catch_up(job: &Job, sink: &CompiledSink) -> bool {
    let flags = job.progress.flags;
    sink.config.is_catch_up_enabled
        && !(flags.is_critical || flags.is_excluded_from_digests || job.progress.needs_filtering())
        // `create_digest` leaves out a superseded delivery and a replayed digest, so they are sent
        // individually.
        && !(flags.is_superseded || flags.is_digest)
        // An ordered delivery that came straight from the commit has no backlog behind it.
        && (job.was_loaded_from_store || job.order_key.is_none())
}

pub struct DigestBuilder {
    pub store: Store,
    pub clock: Clock,
}

impl DigestBuilder {
    /// Creates the digest if one is due, and returns its description. Returns `None` if `job` is to be
    /// sent individually.
    pub async fn build_digest(
        &self,
        snapshot: &Snapshot,
        job: &mut Job,
        loaded_event: &LoadedEvent,
        sink: &CompiledSink,
    ) -> Result<Option<Description>, StoreError> {
        match self.try_build_digest(snapshot, job, loaded_event, sink).await {
            Err(error) if error.is_unreadable_data() && job.progress.is_digest_leader => {
                self.exclude_unreadable_members(job, sink.id.into()).await?;
                Err(error)
            }
            Err(error) if error.is_unreadable_data() => Ok(None),
            result => result,
        }
    }

    /// Ungroups the digest that `leader` leads. The unreadable members join no other digest, so
    /// their own attempts mark them as dead.
    pub async fn exclude_unreadable_members(
        &self,
        leader: &Job,
        queue_id: QueueId,
    ) -> Result<(), StoreError> {
        let (pending, leader_row_id) = (self.store.pending(), leader.id.row_id);
        let mut row_ids = pending.list_unreadable_digest_members(leader_row_id).await?;
        row_ids.extend(leader.loaded_event.is_err().then_some(leader_row_id));
        pending.dissolve_damaged_digest(queue_id, leader_row_id, &row_ids).await
    }

    async fn try_build_digest(
        &self,
        snapshot: &Snapshot,
        job: &mut Job,
        loaded_event: &LoadedEvent,
        sink: &CompiledSink,
    ) -> Result<Option<Description>, StoreError> {
        let (store, queue_id) = (&self.store, sink.id.into());
        if !job.progress.is_digest_leader {
            let scope = match job.order_key {
                _ if job.progress.is_awaiting_digest && !sink.config.is_catch_up_enabled => {
                    DigestScope::Window
                }
                _ if job.progress.is_awaiting_digest => {
                    let now = self.clock.now();
                    DigestScope::WindowOrOverdue {
                        stale_before: Time(now.0 - CATCH_UP_THRESHOLD.as_millis() as i64),
                        now,
                    }
                }
                Some(order_key) => {
                    let backlog_count = store
                        .pending()
                        .count_ordered_backlog(queue_id, order_key, MAX_BACKLOG_COUNT)
                        .await?;
                    if !self.should_catch_up(backlog_count, loaded_event, sink).await? {
                        return Ok(None);
                    }
                    DigestScope::CatchUp(MAX_BACKLOG_COUNT)
                }
                None => {
                    let backlog_count = store
                        .pending()
                        .count_unordered_backlog(queue_id, job.id.row_id, MAX_BACKLOG_COUNT)
                        .await?;
                    // A concurrent attempt may have added this delivery to its digest since it was
                    // queued.
                    if !self.should_catch_up(backlog_count, loaded_event, sink).await?
                        && store.pending().is_pending_outside_digest(job.id.row_id).await?
                    {
                        return Ok(None);
                    }
                    DigestScope::Unordered(MAX_BACKLOG_COUNT)
                }
            };
            store.transitions().create_digest(queue_id, job.id.row_id, scope).await?;
            job.progress.is_digest_leader = true;
        }

        let (events, total_count) =
            store.pending().list_digest_members(job.id.row_id, MAX_BACKLOG_COUNT).await?;
        match total_count {
            // The delivery joined another digest after it was read, so the queue must read again.
            0 => {
                return Err(StoreError::Unavailable(
                    "the delivery has joined another digest".into(),
                ));
            }
            1 if !job.progress.is_awaiting_digest => return Ok(None),
            _ => {}
        }
        let (mut descriptions, mut excluded_event_row_ids) = (Vec::new(), Vec::new());
        for event in events {
            if self.is_member_route_missing(snapshot, job, &event, sink).await? {
                // The attempt of this member holds all others from its source.
                excluded_event_row_ids.push(event.id.row_id);
                break;
            }
            let description = match descriptions.len() {
                ..MAX_LISTED_EVENTS => self.describe_member(snapshot, &event, sink).await?,
                _ => Some(event.description),
            };
            match description {
                Some(description) => descriptions.push((event.source_name, description)),
                None => excluded_event_row_ids.push(event.id.row_id),
            }
        }
        if !excluded_event_row_ids.is_empty() {
            self.dissolve_digest(job, sink, &excluded_event_row_ids).await?;
            return Err(StoreError::Unavailable("the digest has been dissolved".into()));
        }
        let listed_events: Vec<_> =
            descriptions.iter().map(|(source, event)| (source.as_str(), event)).collect();
        Ok(Some(hookrelay_sinks::build_digest(&listed_events, total_count)))
    }

    /// Ungroups the digest that `job` leads. See `dissolve_digest` of the store.
    pub async fn dissolve_digest(
        &self,
        job: &Job,
        sink: &CompiledSink,
        excluded_event_row_ids: &[i64],
    ) -> Result<(), StoreError> {
        let transitions = self.store.transitions();
        transitions.dissolve_digest(sink.id.into(), job.id.row_id, excluded_event_row_ids).await
    }

    async fn should_catch_up(
        &self,
        backlog_count: usize,
        loaded_event: &LoadedEvent,
        sink: &CompiledSink,
    ) -> Result<bool, StoreError> {
        let (now, rate) = (self.clock.now(), sink.config.limits.rate);
        if needs_catch_up(backlog_count, now.duration_since(loaded_event.event.received_at), rate) {
            return Ok(true);
        }
        // A burst can continue after its first digest. Keep grouping, or the remainder would be
        // rate-limited for ten minutes.
        Ok(rate.is_some()
            && needs_catch_up(backlog_count, CATCH_UP_THRESHOLD, rate)
            && self
                .store
                .pending()
                .get_last_catch_up_time(sink.id)
                .await?
                .is_some_and(|caught_up_at| now.duration_since(caught_up_at) < CATCH_UP_THRESHOLD))
    }

    async fn is_member_route_missing(
        &self,
        snapshot: &Snapshot,
        leader: &Job,
        event: &EventRecord,
        sink: &CompiledSink,
    ) -> Result<bool, StoreError> {
        if find_event_source(snapshot, event)
            .and_then(|source| source.find_route(sink.id))
            .is_some()
        {
            return Ok(false);
        }
        let flags =
            self.store.pending().get_digest_member_flags(leader.id.row_id, event.id.row_id).await?;
        let Some(flags) = flags else { return Ok(false) };
        let progress = DeliveryProgress { flags, ..DeliveryProgress::default() };
        is_route_missing(&self.store, snapshot, progress, event, sink).await
    }

    /// Applies the current templates to `event`. Returns `None` if they skip it or fail, which only
    /// its own attempt can record.
    async fn describe_member(
        &self,
        snapshot: &Snapshot,
        event: &EventRecord,
        sink: &CompiledSink,
    ) -> Result<Option<Description>, StoreError> {
        let source = find_event_source(snapshot, event);
        let route = source.and_then(|source| source.find_route(sink.id));
        let is_too_large = event.size_bytes > MAX_RENDERED_PAYLOAD_BYTES;
        // The stored description reflects the source's templates at the time of intake.
        if route.is_none_or(|route| route.templates.is_empty())
            && (is_too_large || source.is_none_or(|source| source.config.templates.is_empty()))
        {
            return Ok(Some(event.description.clone()));
        }
        if is_too_large {
            // The route's templates may withhold the stored title and URL, so only the type is listed.
            let description = event.description.clone();
            return Ok(Some(Description { title: String::new(), url: None, ..description }));
        }
        let compressed_payload = self
            .store
            .history()
            .get_readable_payloads(&[event.id.row_id])
            .await?
            .remove(&event.id.row_id);
        Ok(compressed_payload
            .and_then(|compressed_payload| compressed_payload.decompress().ok())
            .and_then(|payload| {
                let loaded_event =
                    LoadedEvent { event: event.clone().into(), payload, url_target: None };
                render_description(snapshot, DeliveryProgress::default(), &loaded_event, sink)
                    .ok()?
                    .0
            }))
    }
}
