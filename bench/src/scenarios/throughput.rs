//! Throughput and latency scenarios with healthy receivers.

use std::{
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    create_unstarted_flow, interleaved_runs::InterleavedRuns, start_orders_flow, start_receiver,
};
use crate::{
    Options,
    report::{Table, format_percentiles, format_thousands},
    system_under_test::{Database, RelaySetup, SystemUnderTest},
    traffic::{Corpus, EventFlow, IntakeEndpoint, Load, Percentiles, Receiver, ResponseMode},
};

pub async fn run_baseline(options: &Options) -> Result<Table> {
    let flow = start_orders_flow()?;
    let mut table = options.measure_nginx_baseline(&flow, options.build_default_load()).await?;
    flow.send_load(flow.receiver.addresses(), options.build_default_load()).await?;
    let rate = format_thousands(flow.wait_for_deliveries().await.events_per_second() as u64);
    table.add_note(format!(
        "Connected directly, the load generator and the receiver reach {rate} events/s."
    ));
    Ok(table)
}

pub async fn run_plain(options: &Options) -> Result<Table> {
    let flow = start_orders_flow()?;
    let runs = InterleavedRuns::with_nginx_baseline(options, &flow).await?;
    runs.with_builds(options.build_setup(&flow), &flow, SystemUnderTest::start_sqlite_node)
        .await?
        .measure_systems()
        .await
}

pub async fn run_paced(options: &Options) -> Result<Table> {
    let (flow, load) = (start_orders_flow()?, options.build_default_load().with_rate(200));
    let mut table = options.measure_nginx_baseline(&flow, load).await?;
    table.add_row(
        "hookrelay",
        options.measure_relay(&options.build_setup(&flow), &flow, load).await?,
    );
    let fsync_latency = format_percentiles(measure_fsync_latency(options).await?);
    table.add_note(format!(
        "This disk writes and syncs 4 KiB in {fsync_latency} ms (p50 / p99), at the same rate."
    ));
    Ok(table)
}

async fn measure_fsync_latency(options: &Options) -> Result<Option<Percentiles>> {
    let file = tempfile::tempfile_in(&options.scratch)?;
    let mut latency_micros = Vec::new();
    for page_index in 0..400 {
        let start_time = Instant::now();
        file.write_all_at(&[1; 4096], page_index * 4096)?;
        file.sync_data()?;
        latency_micros.push(start_time.elapsed().as_micros().try_into()?);
        tokio::time::sleep_until((start_time + Duration::from_millis(5)).into()).await;
    }
    Ok(Percentiles::from_micros(&mut latency_micros))
}

pub async fn run_idle(options: &Options) -> Result<Table> {
    let (flow, mut table) = (start_orders_flow()?, Table::default());
    let relay = SystemUnderTest::start_sqlite_node(options, &options.build_setup(&flow)).await?;
    let measure_idle = async |label: &str| -> Result<String> {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let cpu_time_before = relay.read_cpu_time()?;
        tokio::time::sleep(Duration::from_secs(options.seconds)).await;
        let (cpu_ms, memory_megabytes) = (
            (relay.read_cpu_time()? - cpu_time_before).as_millis(),
            relay.read_resident_memory_bytes()? as f64 / 1e6,
        );
        Ok(format!(
            "{label}: {memory_megabytes:.1} MB resident, {cpu_ms} ms of CPU in {} s.",
            options.seconds
        ))
    };
    table.add_note(measure_idle("After startup").await?);
    table.add_row("1,000 events", relay.measure_load(&flow, Load::for_count(1000, 4)).await?);
    table.add_note(measure_idle("After 1,000 events").await?);
    Ok(table)
}

pub async fn run_history(options: &Options) -> Result<Table> {
    let (flow, mut rates) = (start_orders_flow()?, Vec::new());
    let setup = options.build_setup(&flow);
    let filled_relay = SystemUnderTest::start_sqlite_node(options, &setup).await?;
    for _ in 0..10 {
        let run_result = filled_relay
            .measure_load(&flow, Load::for_count(options.history / 10, options.connections))
            .await?;
        ensure!(
            run_result.stats.lost_count + run_result.stats.corrupted_count == 0,
            "events were lost or corrupted"
        );
        rates.push(format_thousands(run_result.stats.events_per_second() as u64));
    }
    let mut table = InterleavedRuns::new(options)
        .with_system(
            "an empty store",
            SystemUnderTest::start_sqlite_node(options, &setup).await?,
            &flow,
        )
        .with_system(
            format!("{} events stored", format_thousands(options.history.into())),
            filled_relay,
            &flow,
        )
        .measure_systems()
        .await?;
    table.add_note(format!("Events/s for each tenth of the fill: {}.", rates.join("; ")));
    Ok(table)
}

pub async fn run_retention(options: &Options) -> Result<Table> {
    let mut table = options.measure_plain_baseline().await?;
    let (flow, retention_seconds) = (start_orders_flow()?, options.seconds as f64 / 3.0);
    let relay = SystemUnderTest::start_sqlite_node(
        options,
        &options.build_setup(&flow).with_event_retention(retention_seconds),
    )
    .await?;
    for name in ["filling", "pruning", "still pruning"] {
        table.add_row(name, relay.measure_load(&flow, options.build_default_load()).await?);
    }
    table.add_note(format!(
        "Events are retained for {retention_seconds:.1} s. Once pruning starts, only \
             dedupe keys increase disk usage."
    ));
    Ok(table)
}

pub async fn run_fanout(options: &Options) -> Result<Table> {
    let (one_sink_flow, ten_sink_flow) = (
        start_orders_flow()?,
        start_receiver(create_unstarted_flow("orders", 10)?, ResponseMode::Immediate)?,
    );
    let runs = InterleavedRuns::with_nginx_baseline(options, &one_sink_flow).await?;
    let runs = runs
        .with_builds(
            options.build_setup(&ten_sink_flow),
            &ten_sink_flow,
            SystemUnderTest::start_sqlite_node,
        )
        .await?;
    let mut table = runs.measure_systems().await?;
    let rates: Vec<_> = table.iter_event_rates().map(|(_, rate)| rate).collect();
    if let [nginx_rate, event_rate, ..] = rates[..] {
        let (delivery_rate, percent) =
            (format_thousands((event_rate * 10.0) as u64), 1000.0 * event_rate / nginx_rate);
        table.add_note(format!(
            "An event counts once all 10 sinks have received it: {delivery_rate} \
                 deliveries/s, {percent:.0}% of nginx."
        ));
    }
    Ok(table)
}

pub async fn run_github(options: &Options) -> Result<Table> {
    // The filter reads the payload and matches every example.
    const SOURCE_SETTINGS: &str = r#"provider = "github"
        filter.exclude_types = ["noise.*"]
        filter.when = "not (payload.sender.login == 'spam-bot' or payload.repository.size > 1e9)"
        title = "{{ payload.repository.full_name }}: {{ event.type }} by {{ payload.sender.login }}""#;
    let corpus = Corpus::load_github_examples(&options.github_examples)?;
    let corpus_note = format!(
        "{} payloads of {} bytes on average.",
        corpus.sample_count(),
        format_thousands(corpus.compute_mean_bytes() as u64)
    );
    let flow = start_receiver(
        EventFlow::new(IntakeEndpoint::Hook("github"), corpus, 1, Receiver::bind(1)?),
        ResponseMode::Immediate,
    )?;
    let setup = RelaySetup::new(options).with_source_and_sinks(
        &flow,
        1,
        SOURCE_SETTINGS,
        &options.format_sink_settings(),
    );
    let runs = InterleavedRuns::with_nginx_baseline(options, &flow).await?;
    let mut table = runs
        .with_builds(setup, &flow, SystemUnderTest::start_sqlite_node)
        .await?
        .measure_systems()
        .await?;
    table.add_note(corpus_note);
    Ok(table)
}

pub async fn run_ingest(options: &Options) -> Result<Table> {
    let mut table = options.measure_plain_baseline().await?;
    for origin_count in [1, options.origins] {
        let setup = RelaySetup::new(options);
        let ingress = IntakeEndpoint::Ingest(setup.admin_token.clone());
        let flow = start_receiver(
            EventFlow::new(ingress, Corpus::generate_orders(), 1, Receiver::bind(origin_count)?),
            ResponseMode::Immediate,
        )?;
        let run_result = options.measure_relay(&setup, &flow, options.build_default_load()).await?;
        table.add_row(
            format!("/ingest, origins: {}", format_thousands(origin_count.into())),
            run_result,
        );
        if let closed_count @ 1.. = flow.receiver.closed_over_limit_count() {
            let closed_count = format_thousands(closed_count);
            table.add_note(format!(
                "The receiver reached its open file limit and closed {closed_count} \
                     connections."
            ));
        }
    }
    Ok(table)
}

const POSTGRES_NOTE: &str =
    "CPU includes PostgreSQL if it runs on this machine. Memory covers only the nodes.";

pub(super) async fn create_database_and_start_cluster(
    options: &Options,
    setup: &RelaySetup,
    node_count: usize,
) -> Result<SystemUnderTest> {
    let server_url = options
        .postgres
        .as_ref()
        .context("this scenario requires --postgres URL, which scripts/bench passes")?;
    SystemUnderTest::start_postgres_cluster(
        options,
        setup,
        Database::create(server_url).await?,
        node_count,
    )
    .await
}

pub async fn run_postgres(options: &Options) -> Result<Table> {
    let flow = start_orders_flow()?;
    let start_one_node = async |options: &Options, setup: &RelaySetup| {
        create_database_and_start_cluster(options, setup, 1).await
    };
    let runs = InterleavedRuns::with_nginx_baseline(options, &flow).await?;
    let mut table = runs
        .with_builds(options.build_setup(&flow), &flow, start_one_node)
        .await?
        .measure_systems()
        .await?;
    table.add_note(POSTGRES_NOTE.into());
    Ok(table)
}

pub async fn run_cluster(options: &Options) -> Result<Table> {
    let flow = start_orders_flow()?;
    // Only the single-node run lasts the full `--seconds`. It shows whether dead rows accumulate.
    let short_load = Load::for_seconds(options.seconds.min(10), options.connections);
    let mut table = options.measure_nginx_baseline(&flow, short_load).await?;
    for (name, node_count, load) in
        [("3 nodes", 3, short_load), ("1 node", 1, options.build_default_load())]
    {
        let cluster =
            create_database_and_start_cluster(options, &options.build_setup(&flow), node_count)
                .await?;
        let run_result = cluster.measure_load(&flow, load).await;
        cluster.stop().await?;
        table.add_row(name, run_result?);
    }
    table.add_note(POSTGRES_NOTE.into());
    Ok(table)
}
