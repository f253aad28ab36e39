//! The health summary of the whole relay.

use std::{cmp::Reverse, sync::Arc};

use hookrelay_api_types::{
    AlertView, CheckResult, DeadLetterGroupView, HealthView, RetentionView, SignalStatus,
    SinkHealthView, SourceHealthView,
};
use hookrelay_engine::{TimeBucket, TimeSeries, WatermarkTracker, diagnostics::Doctor};
use hookrelay_model::{Grant, Interval, SinkId, SourceId};
use hookrelay_registry::Registry;
use hookrelay_store::{Store, Watermark};

use super::{backlogs::BacklogCounter, signals::SignalReader};
use crate::{authorization::principal::Principal, error::Error, history::views::build_totals_view};

/// Reports the relay's health, dead deliveries, time series and doctor findings.
pub struct Diagnostics {
    pub(crate) store: Store,
    pub(crate) registry: Registry,
    pub(crate) time_series: Arc<TimeSeries>,
    pub(crate) watermarks: Arc<WatermarkTracker>,
    pub(crate) doctor: Arc<Doctor>,
    pub(crate) signal_reader: Arc<SignalReader>,
    pub(crate) backlog_counter: Arc<BacklogCounter>,
}

impl Diagnostics {
    pub async fn get_health(&self, principal: &Principal) -> Result<HealthView, Error> {
        principal.require_grant(Grant::Read).and(principal.require_unscoped())?;
        let signals = self.signal_reader.list_signals(principal, Some(SignalStatus::Open)).await?;
        let (store, snapshot) = (&self.store, self.registry.snapshot());
        let (watermarks, backlogs) =
            (self.watermarks.get_watermarks().await?, self.backlog_counter.get_backlogs().await?);
        let (paused_sink_ids, rejected_counts) = (
            store.pauses().list_paused_sinks().await?,
            store.rejected_requests().count_rejected_requests().await?,
        );
        let paused_source_ids = store.pauses().list_paused_sources().await?;

        let sources = snapshot.iter_source_metrics().map(|(source_id, name, _)| {
            let last_event_at = watermarks.get_time(Watermark::LastEvent(source_id));
            let rejected_count = rejected_counts.get(&source_id).copied().unwrap_or(0);
            (source_id != SourceId::INGEST || last_event_at.is_some()).then(|| SourceHealthView {
                name: name.into(),
                paused: paused_source_ids.contains(&source_id),
                last_event_at,
                rejected: rejected_count,
            })
        });
        let is_ingest_used = watermarks.get_time(Watermark::LastEvent(SourceId::INGEST)).is_some();
        let sinks = snapshot
            .iter_sink_metrics()
            .filter(|(sink_id, ..)| *sink_id != SinkId::INGEST || is_ingest_used);
        let sinks = sinks.map(|(sink_id, name, _)| SinkHealthView {
            name: name.into(),
            paused: paused_sink_ids.contains(&sink_id),
            breaker_open: self.signal_reader.is_circuit_breaker_open(name),
            last_success_at: watermarks.get_time(Watermark::LastSuccess(sink_id)),
            pending: backlogs.get(&sink_id).map_or(0, |backlog| backlog.pending_count),
            oldest_pending_at: backlogs.get(&sink_id).map(|backlog| backlog.oldest_stored_at),
        });
        let alerts =
            store.alerts().list_alerts().await?.into_iter().map(|(topic, record)| AlertView {
                topic,
                alerted_at: record.state.last_alert_at,
                recovered: !record.state.is_open,
                error: record.error,
            });
        let (retention, format_duration) =
            (snapshot.config.retention, |duration| Interval(duration).to_string());
        let mut health = HealthView {
            totals: build_totals_view(store.history().get_totals().await?),
            oldest_pending_at: backlogs.values().map(|backlog| backlog.oldest_stored_at).min(),
            signals,
            alert_sinks: snapshot.config.alerts.sink_names.clone(),
            alerts: alerts.collect(),
            sources: sources.flatten().collect(),
            sinks: sinks.collect(),
            retention: RetentionView {
                payloads: retention
                    .payload_retention
                    .or(retention.event_retention)
                    .map(format_duration),
                events: retention.event_retention.map(format_duration),
                last_run_at: watermarks.get_time(Watermark::LastRetentionRun),
            },
        };
        health.alerts.sort_by_key(|alert| Reverse(alert.alerted_at));
        health.sources.sort_by(|a, b| a.name.cmp(&b.name));
        health.sinks.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(health)
    }

    /// Returns the dead deliveries that need attention, grouped by sink and reason, largest group
    /// first. To list a group's deliveries, set the query parameters `sink`, `cause` (the group's
    /// `reason`) and `attention`.
    pub async fn list_dead_letter_groups(
        &self,
        principal: &Principal,
    ) -> Result<Vec<DeadLetterGroupView>, Error> {
        principal.require_grant(Grant::Read).and(principal.require_unscoped())?;
        let groups =
            self.store.dead_letters().list_dead_letter_groups().await?.into_iter().map(|group| {
                DeadLetterGroupView {
                    sink: group.sink_name,
                    reason: group.reason,
                    count: group.count,
                    first_died_at: group.first_died_at,
                    last_died_at: group.last_died_at,
                }
            });
        Ok(groups.collect())
    }

    /// Returns the latest `bucket_count` buckets of `bucket_minutes` each, oldest first.
    pub async fn get_time_series(
        &self,
        principal: &Principal,
        bucket_minutes: i64,
        bucket_count: i64,
    ) -> Result<Vec<TimeBucket>, Error> {
        principal.require_grant(Grant::Read).and(principal.require_unscoped())?;
        Ok(self.time_series.list_buckets(bucket_minutes, bucket_count).await?)
    }

    /// Runs the checks of `hookrelay doctor`. Connects to every sink, but sends no message.
    pub async fn run_doctor_checks(
        &self,
        principal: &Principal,
    ) -> Result<Vec<CheckResult>, Error> {
        principal.require_grant(Grant::Admin).and(principal.require_unscoped())?;
        Ok(self.doctor.run_checks().await)
    }
}
