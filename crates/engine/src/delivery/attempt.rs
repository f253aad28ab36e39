//! One delivery attempt: renders the message, sends it, and reports the result to the dispatcher.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::FutureExt;
use hookrelay_model::{ErrorKind, Reason, ResponseClass, SourceId};
use hookrelay_registry::{CompiledSink, Destination, Snapshot};
use hookrelay_sinks::{Message, Outbound, Sink};
use hookrelay_store::{Store, StoreError};
use tokio::sync::Notify;

use super::{
    attempt_result::{AttemptResult, AttemptStart, FinishedAttempt, NotSent},
    command::{Command, DispatcherHandle},
    digest::{DigestBuilder, can_lead_digest},
    job::Job,
    render::{is_route_missing, render_description},
};
use crate::{
    clock::Clock,
    cluster::Membership,
    cpu_bound::run_cpu_bound,
    outbound::{OutboundClient, SendResult},
    routing::{OUT_OF_ORDER_DETAIL, get_event_provider},
    telemetry::LOG_QUEUE,
};

pub struct AttemptRunner {
    pub store: Store,
    pub clock: Clock,
    pub client: OutboundClient,
    pub digest_builder: DigestBuilder,
    pub membership: Option<Arc<Membership>>,
    pub dispatcher: DispatcherHandle,
    /// Notified after the deliveries of a removed route were held.
    pub route_check_trigger: Arc<Notify>,
}

impl AttemptRunner {
    pub fn spawn_attempt(
        self: &Arc<Self>,
        snapshot: Arc<Snapshot>,
        mut job: Job,
        attempt_start: AttemptStart,
    ) {
        let runner = self.clone();
        tokio::spawn(async move {
            let result = {
                // Boxed, because the task would otherwise contain several copies of this large future.
                let attempt_future =
                    Box::pin(runner.run_attempt(&snapshot, &mut job, attempt_start));
                let guarded_future = AssertUnwindSafe(attempt_future).catch_unwind();
                match &runner.membership {
                    // A node that cannot renew its lease cancels the attempt, even mid-request.
                    Some(membership) => membership.run_while_leased(guarded_future).await,
                    None => Some(guarded_future.await),
                }
            };
            let attempt_result = match result {
                Some(Ok(attempt_result)) => attempt_result,
                Some(Err(_panic)) => Err(NotSent::dead(
                    Reason::Unreadable,
                    "an internal error: the attempt panicked",
                )),
                None => Err(NotSent::Postponed),
            };
            let attempt_result = attempt_result.unwrap_or_else(AttemptResult::NotSent);
            let Job { id, order_key, progress, size_bytes: size, .. } = job;
            let finished_attempt = FinishedAttempt {
                start: attempt_start,
                delivery_row_id: id.row_id,
                order_key,
                progress,
                size_bytes: size,
                result: attempt_result,
            };
            runner.dispatcher.send(Command::AttemptFinished(finished_attempt.into()));
        });
    }

    /// Moves the deliveries from `source_id` out of the queue of `sink`, so that they delay no other
    /// source while they wait for their route.
    async fn hold_route(
        &self,
        job: &Job,
        source_id: SourceId,
        sink: &CompiledSink,
    ) -> Result<(), StoreError> {
        if job.progress.is_digest_leader {
            self.digest_builder.dissolve_digest(job, sink, &[]).await?;
        }
        self.store.pauses().hold_route(source_id, sink.id).await?;
        self.dispatcher.send(Command::DeliveriesChanged(vec![sink.id.into()]));
        self.route_check_trigger.notify_one();
        Ok(())
    }

    async fn run_attempt(
        &self,
        snapshot: &Snapshot,
        job: &mut Job,
        attempt_start: AttemptStart,
    ) -> Result<AttemptResult, NotSent> {
        if job.loaded_event.is_err() && job.progress.is_digest_leader {
            // The leader's outcome would also settle the readable members.
            Box::pin(self.digest_builder.exclude_unreadable_members(job, attempt_start.queue_id))
                .await
                .ok();
            return Err(NotSent::Postponed);
        }
        let loaded_event =
            job.loaded_event.clone().map_err(|error| NotSent::dead(Reason::Unreadable, error))?;
        let sink_id = attempt_start.queue_id.sink_id();
        let destination = snapshot.resolve_destination(sink_id).ok_or(NotSent::Postponed)?;
        let sink: &dyn Sink = match (destination.sink, &loaded_event.url_target) {
            (Some(compiled_sink), _) => &*compiled_sink.config.sink,
            (None, Some(url_target)) => &url_target.webhook,
            (None, None) => return Err(NotSent::dead(Reason::Unreadable, "the event has no URL")),
        };
        if job.progress.flags.is_superseded && !job.progress.flags.is_forced {
            return Err(NotSent::dead(Reason::OutOfOrder, OUT_OF_ORDER_DETAIL));
        }

        let (mut description, mut payload_override) = (None, None);
        if let Some(compiled_sink) = destination.sink {
            if is_route_missing(
                &self.store,
                snapshot,
                job.progress,
                &loaded_event.event,
                compiled_sink,
            )
            .await
            .map_err(|_| NotSent::Postponed)?
            {
                let source_id = loaded_event.event.source_id;
                Box::pin(self.hold_route(job, source_id, compiled_sink)).await.ok();
                return Err(NotSent::Postponed);
            }
            if can_lead_digest(job, compiled_sink, attempt_start.role) {
                let digest = Box::pin(self.digest_builder.build_digest(
                    snapshot,
                    job,
                    &loaded_event,
                    compiled_sink,
                ))
                .await;
                description = digest.map_err(|_| NotSent::Postponed)?;
            } else if job.progress.is_digest_leader {
                // The sink's type changed after the digest was created. The leader's outcome would
                // also settle the members, which this sink would not receive.
                Box::pin(self.digest_builder.dissolve_digest(job, compiled_sink, &[])).await.ok();
                return Err(NotSent::Postponed);
            }
            if description.is_none() {
                let render =
                    || render_description(snapshot, job.progress, &loaded_event, compiled_sink);
                (description, payload_override) = run_cpu_bound(job.size_bytes, render)?;
            }
        }

        let (event, provider) = (&loaded_event.event, get_event_provider(&loaded_event.event));
        let message = Message {
            delivery_id: job.id,
            event_id: event.id,
            provider_event_id: event.provider_event_id.as_deref(),
            source_name: &event.source_name,
            provider_name: &event.provider,
            sink_name: destination.name,
            description: description.as_ref().unwrap_or(&event.description),
            payload: &loaded_event.payload,
            forwards_header: &|name| provider.forwards_header(name),
            templated_payload: payload_override.as_ref(),
            attempt_number: job.progress.attempt_count.saturating_add(1),
            generation: job.progress.generation,
            now: self.clock.now(),
        };
        let outbound = run_cpu_bound(job.size_bytes, || sink.render(&message));
        let outbound = outbound.map_err(|error| NotSent::dead(Reason::Rejected, error))?;
        if let Outbound::Log(text) = &outbound {
            let Message {
                source_name: source,
                sink_name: sink,
                event_id: event,
                delivery_id: delivery,
                ..
            } = message;
            let log = || tracing::info!(source, sink, %event, %delivery, "delivered: {text}");
            if !LOG_QUEUE.log_and_confirm(log).await {
                return Err(NotSent::Postponed);
            }
        }

        let Destination { connection_policy, limits, metrics, .. } = destination;
        let SendResult { attempt, mut classification, .. } =
            self.client.send_to_sink(sink, outbound, connection_policy, limits.timeout).await;
        if classification.response_class != ResponseClass::Delivered
            && attempt.status_code.is_some_and(|status| limits.final_statuses.contains(&status))
        {
            classification = ResponseClass::PayloadRejected.into();
        }
        metrics.record_attempt(&attempt, classification.response_class, event.received_at);
        Ok(if attempt.error_kind == Some(ErrorKind::Blocked) {
            AttemptResult::Blocked(attempt)
        } else {
            let flow_settings = destination.build_flow_settings(false);
            AttemptResult::Attempted { attempt, classification, flow_settings }
        })
    }
}
