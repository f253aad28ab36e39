//! Sends alerts directly to each of `alerts.sinks`, bypassing the delivery queue.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use hookrelay_model::{
    IdGenerator, ResponseClass, SignalState, SinkId,
    policy::{Notice, TokenBucket},
};
use hookrelay_registry::{CompiledSink, Registry};
use hookrelay_sinks::{Message, Outbound};
use hookrelay_store::Store;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};

use super::message::AlertMessage;
use crate::{clock::Clock, outbound::OutboundClient, task::TaskGroup, telemetry::Metrics};

const MAX_QUEUED_ALERTS_PER_SINK: usize = 256;
/// With exponential backoff, these attempts span about eight minutes.
const MAX_ATTEMPTS: u32 = 10;
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);

struct PendingAlert {
    message: AlertMessage,
    /// The number of sinks that have not failed. At zero, the alert is recorded as undelivered.
    remaining_sink_count: AtomicUsize,
}

/// An alert, and the index of the receiving sink, which determines the delivery id.
type QueuedAlert = (usize, Arc<PendingAlert>);

pub struct AlertSender {
    store: Store,
    clock: Clock,
    id_generator: Arc<IdGenerator>,
    registry: Registry,
    client: OutboundClient,
    metrics: Arc<Metrics>,
    tasks: TaskGroup,
    /// One queue and task per sink, so that a recovery notice is never sent before its alert.
    sink_queues: Mutex<HashMap<SinkId, mpsc::Sender<QueuedAlert>>>,
}

impl AlertSender {
    pub fn new(
        store: Store,
        clock: Clock,
        id_generator: Arc<IdGenerator>,
        registry: Registry,
        client: OutboundClient,
        metrics: Arc<Metrics>,
        tasks: TaskGroup,
    ) -> Self {
        Self {
            store,
            clock,
            id_generator,
            registry,
            client,
            metrics,
            tasks,
            sink_queues: Mutex::default(),
        }
    }

    pub fn send_alert(self: &Arc<Self>, topic: &str, notice: Notice, signals: &[SignalState]) {
        if notice == Notice::Closure {
            return;
        }
        let snapshot = self.registry.snapshot();
        let is_alert_subject =
            |sink_name| signals.iter().any(|state| state.signal.sink.as_ref() == Some(sink_name));
        let sink_names = snapshot
            .config
            .alerts
            .sink_names
            .iter()
            .filter(|sink_name| !is_alert_subject(sink_name));
        let sinks: Vec<_> =
            sink_names.filter_map(|sink_name| snapshot.get_sink_by_name(sink_name)).collect();
        let event_id = self.id_generator.next_event_id(self.clock.now_micros(), sinks.len());
        let message =
            AlertMessage::new(event_id, topic, notice, signals, &snapshot.config, self.clock.now());
        let alert = Arc::new(PendingAlert { message, remaining_sink_count: sinks.len().into() });
        if sinks.is_empty() {
            self.record_undelivered_alert(
                &alert,
                "every sink in `alerts.sinks` is missing or is the subject of the alert",
            );
        }
        let mut sink_queues = self.sink_queues.lock();
        for (sink_index, sink) in sinks.into_iter().enumerate() {
            let alert_sender = sink_queues.entry(sink.id).or_insert_with(|| {
                let (alert_sender, alert_receiver) = mpsc::channel(MAX_QUEUED_ALERTS_PER_SINK);
                self.tasks.spawn(self.clone().send_queued_alerts(sink.id, alert_receiver));
                alert_sender
            });
            if alert_sender.try_send((sink_index, alert.clone())).is_err() {
                self.record_sink_failure(&alert, "the sink's alert queue is full");
            }
        }
    }

    async fn send_queued_alerts(
        self: Arc<Self>,
        sink_id: SinkId,
        mut alert_receiver: mpsc::Receiver<QueuedAlert>,
    ) {
        let mut rate_limiter = TokenBucket::default();
        while let Some((sink_index, alert)) = alert_receiver.recv().await {
            for attempt_number in 1..=MAX_ATTEMPTS {
                // Each attempt uses the sink's current settings, which may just have been corrected.
                let Some(compiled_sink) = self.registry.snapshot().get_sink(sink_id).cloned()
                else {
                    self.record_sink_failure(&alert, "the sink was removed");
                    break;
                };
                let rate = compiled_sink.config.limits.rate;
                while let Some(Err(delay)) =
                    rate.map(|rate| rate_limiter.try_acquire(rate, self.clock.now()))
                {
                    sleep(delay).await;
                }
                match self
                    .try_send_alert(&alert.message, &compiled_sink, sink_index, attempt_number)
                    .await
                {
                    Ok(()) => self.metrics.alerts_sent.add(1),
                    Err((_, Some(delay))) if attempt_number < MAX_ATTEMPTS => {
                        sleep(delay).await;
                        continue;
                    }
                    Err((error, _)) => self.record_sink_failure(
                        &alert,
                        &format!("{}: {error}", compiled_sink.config.name),
                    ),
                }
                break;
            }
        }
    }

    /// On failure, returns the error message and, if the error is retryable, the delay before the
    /// next attempt.
    async fn try_send_alert(
        &self,
        alert: &AlertMessage,
        compiled_sink: &CompiledSink,
        sink_index: usize,
        attempt_number: u32,
    ) -> Result<(), (String, Option<Duration>)> {
        let (sink, sink_name) = (&*compiled_sink.config.sink, compiled_sink.config.name.as_str());
        let message = Message::from_relay(
            alert.event_id,
            sink_name,
            &alert.description,
            &alert.payload,
            self.clock.now(),
        );
        let outbound = sink.render(&Message {
            delivery_id: alert.event_id.delivery_id(sink_index),
            attempt_number,
            ..message
        });
        let outbound = outbound.map_err(|error| (error.to_string(), None))?;
        if let Outbound::Log(text) = &outbound {
            tracing::warn!(sink = sink_name, "alert: {text}");
        }
        let result = self
            .client
            .send_to_sink(
                sink,
                outbound,
                &compiled_sink.connection_policy,
                compiled_sink.config.limits.timeout,
            )
            .await;
        let error = result.attempt.error.unwrap_or_default();
        let backoff = Duration::from_secs(1 << (attempt_number - 1));
        match result.classification.response_class {
            ResponseClass::Delivered => Ok(()),
            ResponseClass::EndpointRejected | ResponseClass::PayloadRejected => Err((error, None)),
            _ => {
                let retry_after =
                    result.classification.retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
                Err((error, Some(backoff.max(retry_after))))
            }
        }
    }

    /// Raises no signal, because its alert would fail in the same way.
    fn record_sink_failure(&self, alert: &PendingAlert, error: &str) {
        self.metrics.alerts_failed.add(1);
        tracing::warn!(topic = alert.message.topic, error, "an alert could not be sent");
        if alert.remaining_sink_count.fetch_sub(1, Relaxed) == 1 {
            self.record_undelivered_alert(alert, error);
        }
    }

    fn record_undelivered_alert(&self, alert: &PendingAlert, error: &str) {
        tracing::error!(
            topic = alert.message.topic,
            error,
            "an alert was not delivered to any sink"
        );
        let (store, topic, error) =
            (self.store.clone(), alert.message.topic.clone(), error.to_owned());
        self.tasks.spawn(async move {
            drop(store.alerts().record_alert_error(&topic, Some(&error)).await)
        });
    }
}
