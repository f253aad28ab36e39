//! Measures dashboard page latency with a large event history.

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{create_unstarted_flow, start_orders_flow};
use crate::{
    Options,
    report::{Table, format_thousands},
    system_under_test::{Database, SystemUnderTest},
    traffic::Load,
};

const SAMPLE_COUNT: usize = 9;
/// Paths relative to `/admin/` unless they start with a slash. `EVENT` and `EARLY` are replaced
/// with the id and time of an old event.
const PAGES: &[&str] = &[
    "overview",
    "overview?period=30d",
    "events",
    "events?source=orders",
    "events?source=dead",
    "events?sink=orders-0",
    "events?sink=dead-0",
    "events?sink=waiting-0",
    "events?sink=failing-0",
    "events?source=seldom",
    "events?status=attention",
    "events?status=attention&sink=failing-0",
    "events?status=dead&source=dead",
    "events?status=pending&source=orders",
    "events?status=pending",
    "events?status=delivered",
    "events?status=delivered&source=dead",
    "events?status=attention&sink=dead-0&cause=retries-exhausted",
    "events?type=order.paid",
    "events?type=nothing.*",
    "events?severity=critical",
    "events?tag=nobody",
    "events?within=1h",
    "events?until=2025-06-01",
    "events?until=EARLY",
    "events?q=order",
    "events?q=nothing-has-this",
    "events?payload=nothing-has-this",
    "events?q=EVENT",
    "events/EVENT",
    "attention",
    "changes/replay",
    "changes/replay?status=attention",
    "changes/replay?status=attention&sink=failing-0&cause=retries-exhausted",
    "sources",
    "sources/orders",
    "sources/orders/edit",
    "sinks",
    "sinks/dead-0",
    "sinks/waiting-0",
    "sinks/failing-0",
    "health",
    "tokens",
    "audit",
    "/deliveries",
    "/deliveries?sink=dead-0",
    "/deliveries?source=dead",
    "/deliveries?status=delivered&source=dead",
    "/deliveries?status=dead&sink=dead-0",
    "/deliveries?tag=nobody",
    "/deliveries?until=EARLY",
    "/dead-letter",
];

pub async fn run_pages(options: &Options, is_postgres: bool) -> Result<Table> {
    let (flow, unreachable_flow, pending_flow) = (
        start_orders_flow()?,
        create_unstarted_flow("dead", 1)?,
        create_unstarted_flow("waiting", 1)?,
    );
    let (failing_flow, no_retry_settings) =
        (create_unstarted_flow("failing", 1)?, "retry.attempts = 1\nbreaker = false");
    let setup = options
        .build_setup(&flow)
        .with_source_and_sinks(&unreachable_flow, 1, "", no_retry_settings)
        .with_source_and_sinks(&failing_flow, 1, "", no_retry_settings);
    let setup =
        setup.with_source_and_sinks(&pending_flow, 1, "", "").with_wildcard_source("failing");
    let relay = if is_postgres {
        let url = options
            .postgres
            .as_ref()
            .context("this scenario requires --postgres URL, which scripts/bench passes")?;
        SystemUnderTest::start_postgres_cluster(options, &setup, Database::create(url).await?, 1)
            .await?
    } else {
        SystemUnderTest::start_sqlite_node(options, &setup).await?
    };
    let measurement = async {
        // Send the rare events first, so that filters must scan the whole history to find them.
        let (small_count, build_load) =
            (options.history.div_ceil(500), |count| Load::for_count(count, options.connections));
        relay.send_load(&unreachable_flow, build_load(small_count)).await?;
        relay.send_load(&pending_flow, build_load(small_count)).await?;
        let large_count = options.history.div_ceil(20);
        relay.send_load(&failing_flow, build_load(large_count)).await?;
        let mut table = Table::with_baseline(
            "filling",
            relay.measure_load(&flow, build_load(options.history)).await?,
        );
        table.add_note(format!(
            "Over {} delivered events, {} dead and {} pending:\n\n{}",
            format_thousands(options.history.into()),
            format_thousands((small_count + large_count).into()),
            format_thousands(small_count.into()),
            time_pages(&relay, &setup.admin_token).await?,
        ));
        Ok(table)
    };
    let table = measurement.await;
    relay.stop().await?;
    table
}

async fn time_pages(relay: &SystemUnderTest, token: &str) -> Result<String> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let address = relay.get_first_intake_address()?;
    let get_page = async |path: &str| {
        let request = client.get(format!("http://{address}{path}")).bearer_auth(token);
        let response = request.send().await?.error_for_status()?;
        let has_next_page = response.headers().contains_key("link");
        anyhow::Ok((response.text().await?, has_next_page))
    };
    let events: Value = serde_json::from_str(&get_page("/events?source=dead&limit=1").await?.0)?;
    let event_id = events[0]["id"].as_str().context("no event was stored")?;
    let early_time = events[0]["receivedAt"].as_str().context("the event has no `receivedAt`")?;
    let mut table =
        "| Page | Median (ms) | Slowest (ms) | Complete |\n|---|--:|--:|---|".to_owned();
    for page in PAGES {
        let prefix = if page.starts_with('/') { "" } else { "/admin/" };
        let path =
            format!("{prefix}{page}").replace("EVENT", event_id).replace("EARLY", early_time);
        let (mut latencies, mut is_complete) = (Vec::new(), true);
        for _ in 0..SAMPLE_COUNT {
            let start_time = Instant::now();
            let (text, has_next_page) = get_page(&path).await?;
            latencies.push(start_time.elapsed().as_secs_f64() * 1e3);
            is_complete &=
                !(text.contains("data-partial-results") || has_next_page && text.trim() == "[]");
        }
        latencies.sort_by(f64::total_cmp);
        let (median, slowest) = (latencies[SAMPLE_COUNT / 2], latencies[SAMPLE_COUNT - 1]);
        let completeness_label = if is_complete { "yes" } else { "partial" };
        table += &format!("\n| `{page}` | {median:.1} | {slowest:.1} | {completeness_label} |");
    }
    Ok(table)
}
