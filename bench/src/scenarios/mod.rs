//! The benchmark scenarios. Each produces one table with a baseline and the runs compared with it.

mod control_plane;
mod cpu_per_event;
mod dashboard;
mod definitions;
mod degraded_receivers;
mod email;
mod interleaved_runs;
mod stress;
mod throughput;

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    Options,
    report::{RunResult, Table},
    system_under_test::{RelaySetup, SystemUnderTest},
    traffic::{Corpus, EventFlow, IntakeEndpoint, Load, Receiver, ResponseMode},
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Scenario {
    /// Signed 1 KiB events to one webhook
    Plain,
    /// Latency at 200 events per second
    Paced,
    /// Resource usage of an idle relay
    Idle,
    /// A store with `--history` events compared with an empty one
    History,
    /// Full load while retention prunes as fast as events arrive
    Retention,
    /// Every event to 10 webhooks
    Fanout,
    /// GitHub's example payloads, through a filter and a template
    Github,
    /// A healthy sink alongside 100 hanging sinks and an unreachable sink with a backlog
    BadNeighbours,
    /// A healthy sink and a healthy URL alongside `--destinations` failing URLs, on SQLite
    ManyDestinations,
    /// The same on PostgreSQL
    ManyDestinationsPostgres,
    /// The `/ingest` API, to one origin and to many
    Ingest,
    /// A receiver with 100 ms latency, at concurrency 1,000
    Slow,
    /// Email over SMTP to one webhook: 10 KB messages, then 20 MB ones
    Email,
    /// Delivery and config changes with 10,000 managed sources and 10,000 sinks
    ManyDefinitions,
    /// One node on PostgreSQL
    Postgres,
    /// Three nodes on PostgreSQL, then one node continuously for `--seconds`
    Cluster,
    /// The dashboard's pages and filters over `--history` events, on SQLite
    Pages,
    /// The dashboard's pages and filters over `--history` events, on PostgreSQL
    PagesPostgres,
    /// CPU per event for every provider
    Providers,
    /// CPU per event for every sink type
    Sinks,
    /// Inbound HTTPS, outbound HTTPS and both
    Https,
    /// Bodies of 1 MB and of 25 MB
    Bodies,
    /// Valid events during a flood of forged requests
    Flood,
    /// Latency of every API route
    Api,
    /// Latency of every CLI command
    Cli,
    /// Peak resident memory under malicious loads, with default limits
    Memory,
    /// Every scenario above
    All,
    /// Maximum throughput of the benchmark itself, without hookrelay
    Baseline,
}

impl Scenario {
    /// Replaces `All` with the scenarios that it stands for.
    pub fn expand_all(selected_scenarios: &[Self]) -> Vec<Self> {
        let all_scenarios =
            Self::value_variants().iter().copied().take_while(|scenario| *scenario != Self::All);
        if selected_scenarios.contains(&Self::All) {
            all_scenarios.collect()
        } else {
            selected_scenarios.to_vec()
        }
    }

    pub async fn run(self, options: &Options) -> Result<Table> {
        match self {
            Self::Plain | Self::All => throughput::run_plain(options).await,
            Self::Paced => throughput::run_paced(options).await,
            Self::Idle => throughput::run_idle(options).await,
            Self::History => throughput::run_history(options).await,
            Self::Retention => throughput::run_retention(options).await,
            Self::Fanout => throughput::run_fanout(options).await,
            Self::Github => throughput::run_github(options).await,
            Self::BadNeighbours => degraded_receivers::run_bad_neighbours(options).await,
            Self::ManyDestinations => {
                degraded_receivers::run_many_destinations(options, false).await
            }
            Self::ManyDestinationsPostgres => {
                degraded_receivers::run_many_destinations(options, true).await
            }
            Self::Ingest => throughput::run_ingest(options).await,
            Self::Slow => degraded_receivers::run_slow(options).await,
            Self::Email => email::run_email(options).await,
            Self::ManyDefinitions => definitions::run_many_definitions(options).await,
            Self::Postgres => throughput::run_postgres(options).await,
            Self::Cluster => throughput::run_cluster(options).await,
            Self::Pages => dashboard::run_pages(options, false).await,
            Self::PagesPostgres => dashboard::run_pages(options, true).await,
            Self::Providers => cpu_per_event::run_providers(options).await,
            Self::Sinks => cpu_per_event::run_sinks(options).await,
            Self::Https => cpu_per_event::run_https(options).await,
            Self::Bodies => stress::run_bodies(options).await,
            Self::Flood => stress::run_flood(options).await,
            Self::Api => control_plane::run_api(options).await,
            Self::Cli => control_plane::run_cli(options).await,
            Self::Memory => stress::run_memory(options).await,
            Self::Baseline => throughput::run_baseline(options).await,
        }
    }
}

/// Creates a flow of order events for `source` whose receiver is not listening yet.
fn create_unstarted_flow(source: &'static str, sink_count: u32) -> Result<EventFlow> {
    Ok(EventFlow::new(
        IntakeEndpoint::Hook(source),
        Corpus::generate_orders(),
        sink_count,
        Receiver::bind(1)?,
    ))
}

fn start_receiver(mut flow: EventFlow, mode: ResponseMode) -> Result<EventFlow> {
    flow.start_receiving(mode)?;
    Ok(flow)
}

fn start_orders_flow() -> Result<EventFlow> {
    start_receiver(create_unstarted_flow("orders", 1)?, ResponseMode::Immediate)
}

impl Options {
    fn build_default_load(&self) -> Load {
        Load::for_seconds(self.seconds, self.connections)
    }

    fn format_sink_settings(&self) -> String {
        format!("concurrency = {}", self.concurrency)
    }

    fn build_setup(&self, flow: &EventFlow) -> RelaySetup {
        RelaySetup::new(self).with_source_and_sinks(
            flow,
            flow.sink_count(),
            "",
            &self.format_sink_settings(),
        )
    }

    async fn measure_relay(
        &self,
        setup: &RelaySetup,
        flow: &EventFlow,
        load: Load,
    ) -> Result<RunResult> {
        SystemUnderTest::start_sqlite_node(self, setup).await?.measure_load(flow, load).await
    }

    async fn measure_nginx_baseline(&self, flow: &EventFlow, load: Load) -> Result<Table> {
        Ok(Table::with_baseline(
            "nginx",
            SystemUnderTest::start_nginx(self, flow).await?.measure_load(flow, load).await?,
        ))
    }

    async fn measure_plain_baseline(&self) -> Result<Table> {
        let flow = start_orders_flow()?;
        Ok(Table::with_baseline(
            "plain",
            self.measure_relay(&self.build_setup(&flow), &flow, self.build_default_load()).await?,
        ))
    }
}
