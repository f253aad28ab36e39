//! `hookrelay status`

use hookrelay_api_types::{
    DeliveryTotals, HealthView, SignalView, SinkHealthView, SourceHealthView,
};
use hookrelay_model::Time;

use super::{
    client::ReadOptions,
    output::{format_table, format_value},
};

pub async fn run(ReadOptions { format, connection_options }: ReadOptions) -> anyhow::Result<()> {
    format
        .print_response(&connection_options.connect()?.get_json(&["status"]).await?, format_status)
}

fn format_status(health: &HealthView) -> String {
    let DeliveryTotals { pending, delivered, dead, filtered } = health.totals;
    let format_time = |time: &Option<Time>| time.map_or("never".into(), |time| time.to_string());
    let format_source_row = |source: &SourceHealthView| {
        let state = if source.paused { "paused" } else { "ok" };
        [
            format_value(&source.name),
            state.into(),
            format_time(&source.last_event_at),
            format_value(&source.rejected),
        ]
    };
    let format_sink_row = |sink: &SinkHealthView| {
        let state = match (sink.paused, sink.breaker_open) {
            (true, _) => "paused",
            (_, true) => "failing",
            _ => "ok",
        };
        [
            sink.name.clone(),
            state.into(),
            format_time(&sink.last_success_at),
            sink.pending.to_string(),
            format_value(&sink.oldest_pending_at),
        ]
    };
    let mut sections = vec![
        format!(
            "Deliveries: {pending} pending, {delivered} delivered, {dead} dead, {filtered} filtered"
        ),
        format_table(
            &["SOURCE", "STATE", "LAST EVENT", "REJECTED"],
            health.sources.iter().map(format_source_row),
        ),
        format_table(
            &["SINK", "STATE", "LAST SUCCESS", "PENDING", "OLDEST PENDING"],
            health.sinks.iter().map(format_sink_row),
        ),
    ];
    if !health.signals.is_empty() {
        let format_signal_row = |signal: &SignalView| {
            [
                format_value(&signal.code),
                format_value(&signal.source),
                format_value(&signal.sink),
                signal.summary.clone(),
            ]
        };
        let headings = ["SIGNAL", "SOURCE", "SINK", "SUMMARY"];
        sections.push(format_table(&headings, health.signals.iter().map(format_signal_row)));
    }
    if dead != 0 {
        sections.push("List the dead deliveries: hookrelay deliveries list --status dead".into());
    }
    sections.join("\n\n")
}
