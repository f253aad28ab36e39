//! Metrics in the Prometheus text format. Source and sink names contain no characters that need
//! escaping.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use hookrelay_engine::{Clock, Metrics, Signals};
use hookrelay_model::{Grant, SignalCode, Status};
use hookrelay_registry::{Registry, metrics::Histogram};
use hookrelay_store::Store;
use strum::VariantArray;

use super::{backlogs::BacklogCounter, signals::SignalReader};
use crate::{authorization::principal::Principal, error::Error};

/// The oldest sources and sinks, up to this many of each, get their own series. The rest share
/// `OVERFLOW_LABEL_VALUE`.
const MAX_LABEL_VALUES: usize = 200;
const OVERFLOW_LABEL_VALUE: &str = "(other)";
/// Keeps the counters readable while the store is unresponsive.
const STORE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct MetricsWriter(String);

/// Pairs of labels and value. Values with the same labels are summed.
type Samples = Vec<(String, f64)>;

impl MetricsWriter {
    fn write_header(&mut self, name: &str, metric_type: &str, help: &str) {
        self.0 +=
            &format!("# HELP hookrelay_{name} {help}\n# TYPE hookrelay_{name} {metric_type}\n");
    }

    fn write_samples(&mut self, name: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let mut sums = indexmap::IndexMap::<_, f64>::new();
        samples.into_iter().for_each(|(labels, value)| *sums.entry(labels).or_default() += value);
        for (labels, value) in sums {
            self.0 += &match labels.trim_start_matches(',') {
                "" => format!("hookrelay_{name} {value}\n"),
                labels => format!("hookrelay_{name}{{{labels}}} {value}\n"),
            };
        }
    }

    fn write_metric(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, f64)>,
    ) {
        self.write_header(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help);
        self.write_samples(name, samples);
    }

    fn write_histogram(&mut self, name: &str, help: &str, series: &[(&str, &Histogram)]) {
        let (mut buckets, mut sums, mut counts): (Samples, Samples, Samples) = Default::default();
        for (labels, histogram) in series {
            for (upper_bound, count) in histogram.buckets() {
                counts.extend(upper_bound.is_none().then(|| (labels.to_string(), count as f64)));
                let upper_bound =
                    upper_bound.map_or("+Inf".into(), |upper_bound| upper_bound.to_string());
                buckets
                    .push((format!("{labels}{}", format_label("le", &upper_bound)), count as f64));
            }
            sums.push((labels.to_string(), histogram.sum_seconds()));
        }
        self.write_header(name, "histogram", help);
        for (suffix, samples) in [("bucket", buckets), ("sum", sums), ("count", counts)] {
            self.write_samples(&format!("{name}_{suffix}"), samples);
        }
    }
}

fn format_label(name: &str, value: &str) -> String {
    format!(",{name}=\"{value}\"")
}

/// Returns the formatted label, id, name and metrics of each entry, in id order.
fn assign_labels<'a, Id: Ord + Copy, T>(
    label_name: &str,
    entries: impl Iterator<Item = (Id, &'a str, T)>,
) -> Vec<(String, Id, &'a str, T)> {
    let entries_by_id: BTreeMap<_, _> =
        entries.map(|(id, name, metrics)| (id, (name, metrics))).collect();
    let labeled_entries =
        entries_by_id.into_iter().enumerate().map(|(index, (id, (name, metrics)))| {
            (
                format_label(
                    label_name,
                    if index < MAX_LABEL_VALUES { name } else { OVERFLOW_LABEL_VALUE },
                ),
                id,
                name,
                metrics,
            )
        });
    labeled_entries.collect()
}

fn build_samples<const N: usize>(
    labels: &str,
    label_name: &str,
    counts: [(&str, u64); N],
) -> [(String, f64); N] {
    counts.map(|(value, count)| {
        (format!("{labels}{}", format_label(label_name, value)), count as f64)
    })
}

pub struct MetricsExporter {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) registry: Registry,
    pub(crate) signals: Arc<Signals>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) signal_reader: Arc<SignalReader>,
    pub(crate) backlog_counter: Arc<BacklogCounter>,
}

impl MetricsExporter {
    /// Returns all metrics. Counters cover this node, and gauges cover the whole installation.
    pub async fn render_metrics(&self, principal: &Principal) -> Result<String, Error> {
        principal.require_grant(Grant::Read).and(principal.require_unscoped())?;
        let (snapshot, mut writer) = (self.registry.snapshot(), MetricsWriter::default());
        let sources = assign_labels("source", snapshot.iter_source_metrics());
        let (sinks, node_metrics) =
            (assign_labels("sink", snapshot.iter_sink_metrics()), &self.metrics);

        let intake_samples = sources.iter().flat_map(|(labels, .., metrics)| {
            metrics.result_counts().flat_map(|(result, count)| {
                build_samples(labels, "result", [(result.into(), count)])
            })
        });
        writer.write_metric(
            "intake_total",
            "Events stored or deduplicated, and requests rejected.",
            intake_samples,
        );
        let attempt_samples = sinks.iter().flat_map(|(labels, .., metrics)| {
            let outcomes = [
                ("delivered", &metrics.delivered),
                ("failed", &metrics.failed),
                ("throttled", &metrics.throttled),
            ];
            build_samples(
                labels,
                "outcome",
                outcomes.map(|(outcome, count)| (outcome, count.get())),
            )
        });
        writer.write_metric("attempts_total", "Attempts by outcome.", attempt_samples);
        let dead_letter_samples =
            sinks.iter().map(|(labels, .., metrics)| (labels.clone(), metrics.dead.get() as f64));
        writer.write_metric(
            "deaths_total",
            "Deliveries that an attempt left dead.",
            dead_letter_samples,
        );
        let histograms: Vec<_> = sinks
            .iter()
            .map(|(labels, .., metrics)| (&**labels, &metrics.attempt_duration))
            .collect();
        writer.write_histogram("attempt_duration_seconds", "How long attempts took.", &histograms);
        let histograms: Vec<_> = sinks
            .iter()
            .map(|(labels, .., metrics)| (&**labels, &metrics.delivery_latency))
            .collect();
        writer.write_histogram("delivery_latency_seconds", "From receipt to success.", &histograms);
        writer.write_histogram(
            "commit_duration_seconds",
            "How long commits took.",
            &[("", &node_metrics.commit_duration)],
        );
        let pruned_counts = [
            ("payloads", node_metrics.pruned_payloads.get()),
            ("events", node_metrics.pruned_events.get()),
        ];
        writer.write_metric(
            "pruned_total",
            "Payloads and events removed by retention.",
            build_samples("", "kind", pruned_counts),
        );
        let alert_counts = [
            ("sent", node_metrics.alerts_sent.get()),
            ("failed", node_metrics.alerts_failed.get()),
        ];
        writer.write_metric(
            "alerts_total",
            "Alerts and recoveries, for each sink.",
            build_samples("", "result", alert_counts),
        );

        let circuit_breaker_samples = sinks.iter().map(|(labels, _, name, _)| {
            (labels.clone(), f64::from(self.signal_reader.is_circuit_breaker_open(name)))
        });
        writer.write_metric(
            "breaker_open",
            "Whether the sink's breaker is open.",
            circuit_breaker_samples,
        );
        let signal_states = self.signals.list_states();
        let open_counts = SignalCode::VARIANTS.iter().map(|code| {
            let open_signals = signal_states
                .iter()
                .filter(|state| state.signal.code == *code && state.needs_attention());
            (
                format_label("code", code.into())
                    + &format_label("severity", code.severity().into()),
                open_signals.count() as f64,
            )
        });
        writer.write_metric(
            "signals_open",
            "Open signals that nobody has acknowledged.",
            open_counts,
        );
        let free_bytes =
            self.store.get_disk_space().map(|disk| (String::new(), disk.free_bytes as f64));
        writer.write_metric(
            "disk_free_bytes",
            "Free space on the disk of the SQLite database.",
            free_bytes,
        );

        let store_query = async {
            Ok::<_, Error>((
                self.store.history().get_totals().await?,
                self.backlog_counter.get_backlogs().await?,
            ))
        };
        let store_stats =
            tokio::time::timeout(STORE_TIMEOUT, store_query).await.ok().and_then(Result::ok);
        let is_store_up = store_stats.is_some() && !self.signals.is_store_down();
        writer.write_metric(
            "store_up",
            "Whether this node can use the store.",
            [(String::new(), f64::from(is_store_up))],
        );
        let Some((totals, backlogs)) = store_stats else { return Ok(writer.0) };
        let totals = [
            (Status::Pending, totals.pending),
            (Status::Delivered, totals.delivered),
            (Status::Dead, totals.dead),
            (Status::Filtered, totals.filtered),
        ];
        let totals =
            totals.map(|(status, count)| (format_label("status", status.into()), count as f64));
        writer.write_metric("deliveries", "Deliveries in the store.", totals);
        let backlog_samples = sinks.iter().map(|(labels, id, ..)| {
            (labels.clone(), backlogs.get(id).map_or(0.0, |backlog| backlog.pending_count as f64))
        });
        writer.write_metric("backlog", "Pending deliveries.", backlog_samples);
        let (now, mut max_ages_seconds) = (self.clock.now(), BTreeMap::<_, f64>::new());
        for (labels, id, ..) in &sinks {
            let age_seconds = backlogs
                .get(id)
                .map_or(0.0, |backlog| now.duration_since(backlog.oldest_stored_at).as_secs_f64());
            let max_age_seconds = max_ages_seconds.entry(labels.clone()).or_default();
            *max_age_seconds = max_age_seconds.max(age_seconds);
        }
        writer.write_metric(
            "backlog_age_seconds",
            "The age of the oldest pending delivery.",
            max_ages_seconds,
        );
        Ok(writer.0)
    }
}
