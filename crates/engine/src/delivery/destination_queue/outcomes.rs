//! Turns a finished attempt into the delivery's next state, and raises the signals that it calls for.

use hookrelay_model::{
    Reason, ResponseClass, SignalCode,
    policy::{AttemptObservation, FlowControlSettings, Priority, RetryDecision},
};
use hookrelay_store::{DeliveryFlags, DeliveryOutcome, DeliveryTransition, DueDelivery};

use super::DestinationQueue;
use crate::delivery::{
    attempt_result::{AttemptResult, FinishedAttempt, NotSent},
    queue_context::QueueContext,
};

impl DestinationQueue {
    pub fn handle_finished_attempt(
        &mut self,
        finished_attempt: FinishedAttempt,
        context: &mut QueueContext<'_>,
    ) {
        let FinishedAttempt {
            start: attempt_start,
            delivery_row_id,
            order_key,
            progress,
            size_bytes,
            result,
        } = finished_attempt;
        context.limiter.release_socket(
            &mut self.usage,
            attempt_start.origin_hash,
            attempt_start.priority,
        );
        context.limiter.release_bytes(&mut self.usage, size_bytes);
        self.buffer.record_finished_attempt(context.now);
        if progress.is_digest_leader {
            // The digest's members may be buffered, and each would consume a rate limit token
            // without sending anything.
            self.invalidate_buffer(context);
        }
        let (attempt, error, transition) = match result {
            AttemptResult::NotSent(NotSent::Postponed) => {
                self.buffer.release_reservation(delivery_row_id);
                return self.delay_next_read(context.now);
            }
            AttemptResult::NotSent(NotSent::Decided(transition, detail)) => {
                (None, detail, transition)
            }
            AttemptResult::Blocked(attempt) => {
                let error = attempt.error.clone();
                (Some(attempt), error, DeliveryTransition::Dead(Reason::AddressBlocked))
            }
            AttemptResult::Attempted { attempt, classification, flow_settings } => {
                let observation = AttemptObservation {
                    row_id: delivery_row_id,
                    response_class: classification.response_class,
                    retry_after: classification.retry_after,
                    finished_count_at_start: attempt_start.finished_count_at_start,
                    duration: attempt.duration,
                    retry_usage: progress.retry_usage,
                    is_retry: progress.last_attempt_at.is_some(),
                    role: attempt_start.role,
                };
                // The sink may have been removed while the attempt was in flight.
                let flow_settings =
                    context.settings.map_or(flow_settings, |(_, flow_settings)| flow_settings);
                let delivery = DueDelivery { row_id: delivery_row_id, order_key, size_bytes };
                let transition = self.decide_transition(
                    &observation,
                    (delivery, progress.flags),
                    &flow_settings,
                    attempt.error.as_deref(),
                    context,
                );
                let mut error = attempt.error.clone();
                if let (DeliveryTransition::Dead(Reason::Rejected), Some(error)) =
                    (transition, &mut error)
                    && observation.response_class == ResponseClass::EndpointRejected
                {
                    error.push_str(" (refused again after the sink accepted a later delivery)");
                }
                (Some(attempt), error, transition)
            }
        };
        if let (DeliveryTransition::Dead(_), Some((destination, _))) =
            (transition, context.settings)
        {
            destination.metrics.dead.add(1);
            let detail = error.as_deref().unwrap_or_default();
            Self::raise_signal(context, SignalCode::DeliveryDead, &detail);
        }
        if let (DeliveryTransition::Delivered, Some(refused_recipients)) = (transition, &error) {
            Self::raise_signal(context, SignalCode::RecipientRefused, refused_recipients);
        }
        (context.workers.record_outcome)(DeliveryOutcome {
            delivery_row_id,
            queue_id: self.id,
            epoch: attempt_start.lease_epoch,
            generation: progress.generation,
            order_key,
            is_digest_leader: progress.is_digest_leader,
            attempt_count: progress.attempt_count.saturating_add(attempt.is_some().into()),
            attempt,
            error,
            finished_at: context.wall_now,
            transition,
        });
    }

    fn decide_transition(
        &mut self,
        observation: &AttemptObservation,
        (delivery, flags): (DueDelivery, DeliveryFlags),
        flow_settings: &FlowControlSettings,
        error: Option<&str>,
        context: &QueueContext<'_>,
    ) -> DeliveryTransition {
        let was_open = self.flow_control.is_circuit_breaker_open();
        let decision = self.flow_control.finish_attempt(
            observation,
            flow_settings,
            context.now,
            fastrand::f64(),
        );
        let is_open = self.flow_control.is_circuit_breaker_open();
        let is_failure = observation.response_class.is_sink_failure();
        let is_throttled = observation.response_class == ResponseClass::Throttled;
        let destination = context.settings.map(|(destination, _)| destination);
        let is_serial = destination.is_some_and(|destination| destination.limits.concurrency == 1);

        self.usage.priority = if is_failure { Priority::Failing } else { Priority::Healthy };
        if is_throttled {
            self.order_probe.restart();
        } else if !is_failure && is_serial {
            let has_recovered = self.order_probe.record_healthy(delivery.row_id, flags.is_urgent)
                && destination.is_some_and(|destination| destination.is_notification());
            self.needs_expedite |= has_recovered || was_open;
        } else if is_serial && delivery.order_key.is_none() {
            self.order_probe.record_failure(delivery, context.now);
        }
        // From here on, the breaker decides when a failed delivery is attempted.
        self.needs_expedite |= is_open && !was_open;

        if is_failure && (is_open || is_down_with_closed_breaker(observation, context)) {
            Self::raise_signal(context, SignalCode::SinkUnhealthy, &error.unwrap_or_default());
        } else if was_open && !is_open {
            self.resolve_unhealthy_signal(context);
        }
        match decision {
            RetryDecision::Delivered => DeliveryTransition::Delivered,
            RetryDecision::Retry { delay, retry_usage } => {
                let due_at = match is_throttled {
                    true if is_serial => flags.get_first_due_time(),
                    // Stored, so that the wait survives a restart and the eviction of the queue.
                    true => context.wall_now + self.flow_control.get_throttle_delay(context.now),
                    false => context.wall_now + delay,
                };
                DeliveryTransition::Retry { due_at, retry_usage }
            }
            RetryDecision::Dead(reason) => DeliveryTransition::Dead(reason),
        }
    }
}

/// Detects an outage of a sink whose circuit breaker is disabled, or that has too few deliveries to
/// open it.
fn is_down_with_closed_breaker(
    observation: &AttemptObservation,
    context: &QueueContext<'_>,
) -> bool {
    let stale_after = context.snapshot.config.alerts.stale_after;
    let sink = context.settings.and_then(|(destination, _)| destination.sink);
    // A 500 may be caused by the payload.
    observation.response_class != ResponseClass::InternalError
        && observation.retry_usage.elapsed > stale_after
        && sink.is_some_and(|sink| {
            context.wall_now.duration_since(sink.metrics.last_success_at.get()) > stale_after
        })
}
