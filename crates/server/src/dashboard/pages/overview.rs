//! The overview page: charts, items that need attention, and onboarding steps.

use askama::Template;
use hookrelay_api_types::{DeadLetterGroupView, EventView, Filter, SignalStatus, SignalView};
use hookrelay_control::DefinitionKind;
use hookrelay_engine::TimeBucket;
use hookrelay_model::SignalCode;

use crate::dashboard::{
    chart::{self, Chart},
    formatting::*,
    request_context::{
        AuthenticatedRequest, PageResult, build_first_page_pagination, ignore_forbidden,
    },
};

/// The query value, label, minutes per bucket and bucket count of each period.
const PERIODS: [(&str, &str, i64, i64); 4] = [
    ("1h", "Hour", 1, 60),
    ("24h", "Day", 30, 48),
    ("7d", "Week", 180, 56),
    ("30d", "30 days", 720, 60),
];
const MAX_ATTENTION_ITEMS: usize = 3;
const LATEST_EVENT_COUNT: usize = 6;

#[derive(Template)]
#[template(path = "overview.html")]
struct OverviewPage {
    periods: Vec<(&'static str, &'static str, bool)>,
    has_sink: bool,
    has_source: bool,
    has_event: bool,
    stats: [(&'static str, String); 4],
    traffic_chart: Chart,
    failure_chart: Chart,
    latency_chart: Chart,
    dead_letter_groups: Vec<DeadLetterGroupView>,
    signals: Vec<SignalView>,
    events: Vec<EventView>,
}

pub async fn show_overview(request: AuthenticatedRequest) -> PageResult {
    let (control, principal) = (request.control(), &request.principal);
    let selected_period =
        PERIODS.into_iter().find(|period| period.0 == request.params.get_text("period"));
    let (period_name, _, bucket_minutes, bucket_count) = selected_period.unwrap_or(PERIODS[1]);
    let Some(buckets) = ignore_forbidden(
        control.diagnostics.get_time_series(principal, bucket_minutes, bucket_count).await,
    )?
    else {
        return Ok(request.context.redirect("events"));
    };
    let events = control
        .history
        .list_events(
            principal,
            &Filter::default(),
            &build_first_page_pagination(LATEST_EVENT_COUNT),
        )
        .await?
        .items;
    let mut dead_letter_groups = control.diagnostics.list_dead_letter_groups(principal).await?;
    dead_letter_groups.truncate(MAX_ATTENTION_ITEMS);
    let mut signals =
        control.signal_reader.list_signals(principal, Some(SignalStatus::Open)).await?;
    signals.retain(|signal| {
        signal.acknowledgement.is_none() && signal.code != SignalCode::DeliveryDead
    });
    signals.sort_by_key(|signal| std::cmp::Reverse(signal.severity));
    signals.truncate(MAX_ATTENTION_ITEMS - dead_letter_groups.len());

    // The `inbox` source and `log` sink are created on first start, and do not complete an
    // onboarding step.
    let is_in_use = events.iter().any(|event| event.source != "inbox");
    let sinks = control
        .definitions
        .list_definitions(principal, DefinitionKind::Sink, &build_first_page_pagination(2))
        .await?
        .items;
    let sources = control
        .definitions
        .list_definitions(principal, DefinitionKind::Source, &build_first_page_pagination(2))
        .await?
        .items;
    let totals = TimeBucket::sum(&buckets);
    let median_latency_label = totals
        .latency_quantile_ms(0.5)
        .map_or("–".into(), |milliseconds| format!("≈ {}", milliseconds.to_display_text()));
    let page = OverviewPage {
        periods: PERIODS.map(|(name, label, ..)| (name, label, name == period_name)).into(),
        has_sink: is_in_use || sinks.iter().any(|sink| sink.name != "log"),
        has_source: is_in_use || sources.iter().any(|source| source.name != "inbox"),
        has_event: !events.is_empty(),
        stats: [
            ("Events received", totals.received_count().format_count()),
            ("Delivered", totals.delivered_count().format_count()),
            ("Failed attempts", totals.failed_count().format_count()),
            ("Median latency", median_latency_label),
        ],
        traffic_chart: chart::build_traffic_chart(&buckets),
        failure_chart: chart::build_failure_chart(&buckets),
        latency_chart: chart::build_latency_chart(&buckets),
        dead_letter_groups,
        signals,
        events,
    };
    Ok(request.render_page("overview", "Overview", &page))
}
