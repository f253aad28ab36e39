//! Scenarios with slow, hanging or unreachable receivers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    create_unstarted_flow, start_orders_flow, start_receiver,
    throughput::create_database_and_start_cluster,
};
use crate::{
    Options,
    report::{Table, format_thousands},
    system_under_test::{RelaySetup, SystemUnderTest},
    traffic::{Corpus, EventFlow, IntakeEndpoint, Load, Receiver, ResponseMode},
};

pub async fn run_slow(options: &Options) -> Result<Table> {
    let mut table = options.measure_plain_baseline().await?;
    let flow = start_receiver(
        create_unstarted_flow("orders", 1)?,
        ResponseMode::Delayed(Duration::from_millis(100)),
    )?;
    let setup = RelaySetup::new(options).with_source_and_sinks(&flow, 1, "", "concurrency = 1000");
    table.add_row(
        "100 ms receiver",
        options.measure_relay(&setup, &flow, options.build_default_load()).await?,
    );
    table.add_note(
        "1,000 concurrent attempts of 100 ms limit throughput to 10,000 events/s.".into(),
    );
    Ok(table)
}

pub async fn run_bad_neighbours(options: &Options) -> Result<Table> {
    let mut table = options.measure_plain_baseline().await?;
    let healthy_flow = start_orders_flow()?;
    let hanging_flow = start_receiver(create_unstarted_flow("hanging", 1)?, ResponseMode::Never)?;
    let mut unreachable_flow = create_unstarted_flow("dead", 1)?;
    // `timeout` keeps the hanging attempts open for the whole run. `retry.max` makes the relay
    // detect the dead sink's recovery quickly.
    let unreachable_sink_settings = format!("{}\nretry.max = '2s'", options.format_sink_settings());
    let setup = options.build_setup(&healthy_flow).with_source_and_sinks(
        &hanging_flow,
        100,
        "",
        "timeout = '2h'",
    );
    let setup = setup.with_source_and_sinks(&unreachable_flow, 1, "", &unreachable_sink_settings);
    let mut relay = SystemUnderTest::start_sqlite_node(options, &setup).await?;

    relay
        .send_load(&unreachable_flow, Load::for_count(options.backlog, options.connections))
        .await?;
    relay.send_load(&hanging_flow, Load::for_count(50, 1)).await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let hung_count = hanging_flow.receiver.open_connection_count();
    ensure!(hung_count >= 100, "expected at least 100 hanging attempts, found {hung_count}");
    table.add_row(
        "healthy sink",
        relay.measure_load(&healthy_flow, options.build_default_load()).await?,
    );

    relay.kill_all_nodes();
    let restarted_at = Instant::now();
    relay.start_node(&setup).await?;
    relay.send_load(&healthy_flow, Load::for_count(1, 1)).await?;
    let first_accept_seconds = restarted_at.elapsed().as_secs_f64();
    let stats_after_restart = healthy_flow.wait_for_deliveries().await;
    ensure!(
        stats_after_restart.delivered_count == 1,
        "the first event after the restart was not delivered"
    );

    unreachable_flow.start_receiving(ResponseMode::Immediate)?;
    table.add_row("backlog draining", relay.measure_drain(&unreachable_flow).await?);
    table.add_note(format!(
        "{} deliveries were queued and {} attempts hung. After SIGKILL and a restart, the \
             relay accepted an event in {first_accept_seconds:.2} s. The backlog's accept \
             latency was measured while it was filled.",
        format_thousands(options.backlog.into()),
        format_thousands(hung_count),
    ));
    Ok(table)
}

pub async fn run_many_destinations(options: &Options, is_postgres: bool) -> Result<Table> {
    let sink_flow = start_orders_flow()?;
    let setup = options.build_setup(&sink_flow);
    let endpoint = IntakeEndpoint::Ingest(setup.admin_token.clone());
    let url_flow = EventFlow::new(endpoint, Corpus::generate_orders(), 1, Receiver::bind(1)?);
    let url_flow = start_receiver(url_flow, ResponseMode::Immediate)?;
    let mut relay = match is_postgres {
        true => create_database_and_start_cluster(options, &setup, 1).await?,
        false => SystemUnderTest::start_sqlite_node(options, &setup).await?,
    };

    // One URL in 1,000 hangs, and the others refuse connections.
    let hanging_flow = start_receiver(create_unstarted_flow("hanging", 1)?, ResponseMode::Never)?;
    let refusing_receiver = Receiver::bind(100)?;
    let build_request = |index: usize| {
        let receiver =
            if index.is_multiple_of(1000) { &hanging_flow.receiver } else { &refusing_receiver };
        let address = receiver.addresses()[index % receiver.addresses().len()];
        json!({ "url": format!("http://{address}/{index}"), "signature": "none", "payload": {} })
    };
    let client = relay.create_api_client(&setup)?;
    for first_index in (0..options.destinations).step_by(5000) {
        let indexes = first_index..options.destinations.min(first_index + 5000);
        let body = Value::from_iter(indexes.map(build_request)).to_string();
        client.send_request("POST", "/ingest", &body).await?;
    }

    let (mut table, load) = (Table::default(), options.build_default_load().with_rate(50));
    for suffix in ["", ", after SIGKILL"] {
        if !suffix.is_empty() {
            relay.kill_all_nodes();
            // Until then the killed node holds its leases.
            tokio::time::sleep(Duration::from_secs(if is_postgres { 11 } else { 0 })).await;
            relay.start_node(&setup).await?;
        }
        for (name, flow) in [("healthy URL", &url_flow), ("healthy sink", &sink_flow)] {
            table.add_row(format!("{name}{suffix}"), relay.measure_load(flow, load).await?);
        }
    }
    table.add_note(format!(
        "{} URLs each had a pending delivery, and were being retried.",
        format_thousands(options.destinations as u64)
    ));
    Ok(table)
}
