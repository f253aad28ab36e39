//! Scenarios with large bodies and malicious requests.

use std::{cell::Cell, io::Write, iter::repeat_n, time::Duration};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};
use hookrelay_model::Payload;

use super::{start_orders_flow, start_receiver};
use crate::{
    Options,
    report::{Table, format_thousands},
    system_under_test::{Database, SystemUnderTest},
    traffic::{
        Corpus, EventFlow, IntakeEndpoint, Load, Receiver, RequestGenerator, ResponseMode, Target,
        build_post_request, open_stalled_connections,
    },
};

const MAX_BODY_BYTES: usize = 25 << 20;
const MAX_MEMORY_BYTES: u64 = 256_000_000;
const CONCURRENCY: u16 = 16;
const LOAD_NAMES: [&str; 6] = [
    "10,000 slow connections",
    "16 gzip bombs of 1 GB",
    "25 MB of deep JSON, of digits and of orders, through a filter",
    "16 bodies of 25 MB that do not compress",
    "16 forged bodies of 25 MB",
    "All loads combined",
];

fn start_flow(source: &'static str, corpus: Corpus) -> Result<EventFlow> {
    start_receiver(
        EventFlow::new(IntakeEndpoint::Hook(source), corpus, 1, Receiver::bind(1)?),
        ResponseMode::Immediate,
    )
}

fn build_forged_request(source: &str, encoding: &str, body: Vec<u8>) -> Vec<u8> {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let signature = format!("t={now},v1={}", "0".repeat(64));
    let headers = [("x-signature", &*signature), ("content-encoding", encoding)];
    let payload =
        Payload { headers: headers.into_iter().collect(), query: String::new(), body: body.into() };
    build_post_request(&format!("/hooks/{source}"), &payload)
}

pub async fn run_bodies(options: &Options) -> Result<Table> {
    let mut text =
        "| Body | Concurrency | MB/s | Accept p50 / p99 (ms) | Delivery p50 / p99 (ms) | \
         CPU/MB (ms) | Peak memory (MB) |\n|---|--:|--:|--:|--:|--:|--:|"
            .to_owned();
    for (megabytes, concurrency) in [(1, 1), (1, CONCURRENCY), (25, 1), (25, CONCURRENCY)] {
        let flow = start_flow(
            "orders",
            Corpus::from_bodies(vec![Corpus::generate_order_list(megabytes * 1_000_000)]),
        )?;
        let event_count = (options.seconds as usize * 64).div_ceil(megabytes) as u32;
        let run_result = options
            .measure_relay(
                &options.build_setup(&flow),
                &flow,
                Load::for_count(event_count, concurrency),
            )
            .await?;
        let stats = &run_result.stats;
        ensure!(
            stats.delivered_count == u64::from(event_count) && stats.corrupted_count == 0,
            "bodies were lost or corrupted"
        );
        text += &format!(
            "\n| {megabytes} MB | {concurrency} | {:.0} | {} | {} | {:.1} | {} |",
            stats.events_per_second() * megabytes as f64,
            crate::report::format_percentiles(stats.accept_latency),
            crate::report::format_percentiles(stats.delivery_latency),
            run_result.cpu_time.as_secs_f64() * 1e3 / (event_count as usize * megabytes) as f64,
            run_result.peak_memory_bytes / 1_000_000,
        );
    }
    Ok(Table::from_text(text))
}

pub async fn run_flood(options: &Options) -> Result<Table> {
    let (mut table, flow) = (options.measure_plain_baseline().await?, start_orders_flow()?);
    let relay = SystemUnderTest::start_sqlite_node(options, &options.build_setup(&flow)).await?;
    let (request, sent_count) = (
        build_forged_request("orders", "identity", Corpus::generate_order_list(1024)),
        Cell::new(0),
    );
    let (target, requests) = (
        Target::expecting_rejection(relay.get_first_intake_address()?),
        std::iter::repeat(&request),
    );
    let run_result = tokio::select! {
        run_result = relay.measure_load(&flow, options.build_default_load()) => run_result?,
        result = target.send_requests(requests.inspect(|_| sent_count.update(|sent_count| sent_count + 1)), options.connections) => {
            return result.map(|_| table);
        }
    };
    let rate = format_thousands(
        (sent_count.get() as f64 / run_result.stats.duration.as_secs_f64()) as u64,
    );
    table.add_row("during a flood", run_result);
    table.add_note(format!(
        "An equal number of clients sent {rate} forged requests per second to the same \
             source, each on a new connection. CPU per event includes the cost of rejecting \
             them."
    ));
    Ok(table)
}

/// The prepared requests of the `memory` scenario.
struct StressLoads {
    random_flow: EventFlow,
    json_flow: EventFlow,
    gzip_bomb_request: Vec<u8>,
    forged_request: Vec<u8>,
}

pub async fn run_memory(options: &Options) -> Result<Table> {
    let loads = StressLoads::new()?;
    let mut text =
        "| Load | Store | Peak memory (MB) | Slowest small event (ms) |\n|---|---|--:|--:|"
            .to_owned();
    for postgres_url in [None].into_iter().chain(options.postgres.as_ref().map(Some)) {
        for (load_index, name) in LOAD_NAMES.into_iter().enumerate() {
            let generator = RequestGenerator::for_github()?;
            let setup = options
                .build_setup(&loads.random_flow)
                .with_config_prefix(&generator.build_source_config("small", "log"));
            let setup = setup.with_config_prefix("[sinks.log]\ntype = 'log'\n");
            let setup = setup.with_source_and_sinks(
                &loads.json_flow,
                1,
                "filter.when = 'payload.orders != none'",
                "",
            );
            let (store_name, relay) = match postgres_url {
                None => ("SQLite", SystemUnderTest::start_sqlite_node(options, &setup).await?),
                Some(url) => {
                    let database = Database::create(url).await?;
                    (
                        "PostgreSQL",
                        SystemUnderTest::start_postgres_cluster(options, &setup, database, 1)
                            .await?,
                    )
                }
            };
            let max_latency_micros = Cell::new(0);
            let result = tokio::select! {
                result = loads.send_selected_loads(&relay, |index| index == load_index || load_index == LOAD_NAMES.len() - 1) => result,
                failure = send_small_events(&relay, &generator, &max_latency_micros) => failure,
            };
            let peak_bytes = result.and_then(|()| relay.read_peak_memory_bytes());
            relay.stop().await?;
            let (peak_bytes, max_latency_ms) =
                (peak_bytes?, format_thousands(u64::from(max_latency_micros.get()) / 1000));
            let limit_note = if peak_bytes < MAX_MEMORY_BYTES { "" } else { ", over the limit" };
            eprintln!("  {name}: {} MB", peak_bytes / 1_000_000);
            text += &format!(
                "\n| {name} | {store_name} | {}{limit_note} | {max_latency_ms} |",
                peak_bytes / 1_000_000
            );
        }
    }
    Ok(Table::from_text(
        text + "\n\nSmall valid events were sent during each load, each on a new connection.",
    ))
}

/// Sends an event every 100 ms until one fails, and records the highest latency in
/// `max_latency_micros`.
async fn send_small_events(
    relay: &SystemUnderTest,
    generator: &RequestGenerator,
    max_latency_micros: &Cell<u32>,
) -> Result<()> {
    let target = Target::expecting_success(relay.get_first_intake_address()?);
    loop {
        let latencies = target.send_requests(&generator.generate_requests("small", 1)?, 1).await?;
        max_latency_micros.set(latencies.into_iter().fold(max_latency_micros.get(), u32::max));
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

impl StressLoads {
    fn new() -> Result<Self> {
        let mut random_body = vec![0; MAX_BODY_BYTES];
        fastrand::Rng::with_seed(1).fill(&mut random_body);
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&vec![0; 1_000_000])?;
        let half_size = MAX_BODY_BYTES / 2 - 100;
        let json_bodies = [
            format!(r#"{{"orders":{}{}}}"#, "[".repeat(half_size), "]".repeat(half_size)).into(),
            format!(r#"{{"orders":[{}0]}}"#, "0,".repeat(half_size)).into(),
            Corpus::generate_order_list(2 * half_size - 2000),
        ];
        Ok(Self {
            gzip_bomb_request: build_forged_request(
                "noise",
                "gzip",
                encoder.finish()?.repeat(1000),
            ),
            forged_request: build_forged_request("noise", "identity", random_body.clone()),
            random_flow: start_flow("noise", Corpus::from_bodies(vec![random_body]))?,
            json_flow: start_flow("json", Corpus::from_bodies(json_bodies.into()))?,
        })
    }

    /// Concurrently sends each load for which `is_selected` returns true, given its index in
    /// [`LOAD_NAMES`].
    async fn send_selected_loads(
        &self,
        relay: &SystemUnderTest,
        is_selected: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let (address, head) = (
            relay.get_first_intake_address()?,
            "POST /hooks/noise HTTP/1.1\r\nhost: localhost\r\n",
        );
        let count_if_selected = |index, count: u16| if is_selected(index) { count } else { 0 };
        let partial_requests = [
            head.to_owned(),
            format!("{head}x-long: {}", "a".repeat(30_000)),
            format!("{head}content-length: {MAX_BODY_BYTES}\r\n\r\n{{"),
            format!("{head}content-length: 900000\r\n\r\n{}", "a".repeat(20_000)),
        ];
        let send_rejected = async |request, count: u16| {
            Target::expecting_rejection(address)
                .send_requests(repeat_n(request, count.into()), count)
                .await
        };
        let send_accepted = async |flow, count: u16| {
            let stats = relay.measure_load(flow, Load::for_count(count.into(), count)).await?.stats;
            let is_intact = stats.delivered_count == u64::from(count) && stats.corrupted_count == 0;
            ensure!(is_intact, "{} of {count} large bodies arrived", stats.delivered_count);
            Ok(())
        };
        // Start the other loads first: under connection pressure, the relay also closes connections
        // that are open but idle.
        let slow_connections = async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            open_stalled_connections(
                address,
                &partial_requests,
                count_if_selected(0, 10_000).into(),
            )
            .await
        };
        tokio::try_join!(
            slow_connections,
            send_rejected(&self.gzip_bomb_request, count_if_selected(1, CONCURRENCY)),
            send_accepted(&self.json_flow, count_if_selected(2, 3)),
            send_accepted(&self.random_flow, count_if_selected(3, CONCURRENCY)),
            send_rejected(&self.forged_request, count_if_selected(4, CONCURRENCY)),
        )
        .map(drop)
    }
}
