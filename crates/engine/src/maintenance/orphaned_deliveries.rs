//! Raises signals for pending deliveries whose sink, source or route was removed, and releases
//! them once it is configured again.

use std::{collections::HashSet, sync::Arc};

use hookrelay_model::{Signal, SignalCode, SinkId};
use hookrelay_registry::Registry;
use hookrelay_store::{DefinitionKind, HeldRoute, Store, StoreError};
use tokio::sync::Notify;

use super::template_recorder::TemplateRecorder;
use crate::{delivery::QueueControl, telemetry::Signals};

pub struct OrphanDetector {
    pub store: Store,
    pub registry: Registry,
    pub signals: Arc<Signals>,
    pub queue_control: Arc<QueueControl>,
    pub template_recorder: TemplateRecorder,
    /// Notified when [`OrphanDetector::check_held_routes`] should run immediately.
    pub route_check_trigger: Arc<Notify>,
}

impl OrphanDetector {
    /// Releases the held deliveries of each route that is configured, and raises `route-missing`
    /// for the others.
    pub async fn check_held_routes(&self) -> Result<(), StoreError> {
        self.template_recorder.record_snapshot(&self.registry.snapshot()).await?;
        for held_route in self.store.pauses().list_held_routes().await? {
            let is_configured = self.registry.snapshot().has_route(&held_route);
            let HeldRoute { source_id, source_name, sink_id, sink_name } = held_route;
            if is_configured {
                self.store.pauses().release_route(source_id, sink_id).await?;
                self.queue_control.notify_deliveries_changed(vec![sink_id.into()]).await;
            } else {
                let (source, sink) = (Some(source_name), Some(sink_name));
                let hint = "add the route again, or cancel its deliveries";
                self.signals.raise(Signal { code: SignalCode::RouteMissing, source, sink }, &hint);
            }
        }
        Ok(())
    }

    pub async fn report_orphaned_deliveries(&self) -> Result<(), StoreError> {
        let (snapshot, mut missing_sinks) = (
            self.registry.snapshot(),
            self.store.pending().list_sinks_with_pending_deliveries().await?,
        );
        let pending_sink_ids: HashSet<_> =
            missing_sinks.iter().map(|(sink_id, _)| *sink_id).collect();
        for old_name in snapshot.config.sinks.values().filter_map(|sink| sink.renamed_from.as_ref())
        {
            let sink_id =
                self.store.names().find_id_by_name(DefinitionKind::Sink, old_name).await?;
            if let Some(sink_id) = sink_id.map(SinkId)
                && !pending_sink_ids.contains(&sink_id)
                && snapshot.get_sink(sink_id).is_none()
                && self.store.dead_letters().has_unacknowledged_dead_letters(sink_id).await?
            {
                missing_sinks.push((sink_id, old_name.clone()));
            }
        }
        missing_sinks.retain(|(sink_id, _)| snapshot.get_sink(*sink_id).is_none());
        if let Some(cluster) = self.store.cluster().filter(|_| !missing_sinks.is_empty()) {
            let file_sink_ids = cluster.list_file_sinks().await?;
            missing_sinks.retain(|(sink_id, _)| !file_sink_ids.contains(sink_id));
        }
        for (sink_id, sink_name) in missing_sinks {
            // `renamed_from` was set after the replacement got its own id.
            let replacement = (snapshot.config.sinks.values())
                .find(|sink| sink.renamed_from.as_ref() == Some(&sink_name))
                .and_then(|sink| snapshot.get_sink_by_name(&sink.name));
            if let Some(replacement) = replacement
                && self.store.names().transfer_deliveries(sink_id, replacement.id).await?
            {
                self.queue_control.notify_deliveries_changed(vec![replacement.id.into()]).await;
                self.route_check_trigger.notify_one();
                if self.store.dead_letters().has_unacknowledged_dead_letters(replacement.id).await?
                {
                    let signal =
                        Signal::for_sink(SignalCode::DeliveryDead, &replacement.config.name);
                    self.signals.raise(signal, &format_args!("moved from the sink `{sink_name}`"));
                }
            } else if pending_sink_ids.contains(&sink_id) {
                let hint = "add the sink again, set `renamed_from` on its replacement, or cancel its deliveries";
                self.signals.raise(Signal::for_sink(SignalCode::SinkMissing, &sink_name), &hint);
            }
        }
        for (source_id, source_name) in
            self.store.pauses().list_sources_with_held_deliveries().await?
        {
            if snapshot.get_source(source_id).is_none() {
                let signal = Signal::for_source(SignalCode::SourceMissing, &source_name);
                let hint = "resume the source by this name to send its deliveries, or cancel them";
                self.signals.raise(signal, &hint);
            }
        }
        Ok(())
    }
}
