//! Benchmarks the hookrelay binary against nginx. Run it with `scripts/bench`.
//!
//! `traffic` generates and receives requests, `system_under_test` starts and monitors the measured
//! processes, and `scenarios` combines the two.

mod report;
mod scenarios;
mod system_under_test;
mod traffic;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum, value_parser};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use scenarios::Scenario;

/// Benchmarks hookrelay against nginx on loopback and prints Markdown tables.
///
/// Fails if an accepted event is lost or corrupted.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Options {
    #[arg(default_value = "plain")]
    scenarios: Vec<Scenario>,
    /// Duration of each run, in seconds
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Number of load generator connections
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..=1000))]
    connections: u16,
    /// The `concurrency` setting of the sink
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..=10_000))]
    concurrency: u16,
    /// Number of events to store before the `history` and `pages` scenarios measure
    #[arg(long, default_value_t = 2_000_000, value_parser = value_parser!(u32).range(10..=20_000_000))]
    history: u32,
    /// Number of deliveries queued for the unreachable sink in `bad-neighbours`
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(10..=20_000_000))]
    backlog: u32,
    /// Number of failing URLs in `many-destinations`
    #[arg(long, default_value_t = 500_000)]
    destinations: usize,
    /// Number of destination origins in `ingest`
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u16).range(1..=50_000))]
    origins: u16,
    /// Number of sources, and of sinks, in `many-definitions`
    #[arg(long, default_value_t = 10_000, value_parser = value_parser!(u16).range(1..=50_000))]
    definitions: u16,
    /// URL of a PostgreSQL server on which the benchmark may create temporary databases
    #[arg(long, value_name = "URL")]
    postgres: Option<url::Url>,
    #[arg(long, default_value = "target/release/hookrelay")]
    binary: PathBuf,
    /// Another build whose runs are interleaved with `--binary` in `plain`, `github`, `fanout` and
    /// `postgres`
    #[arg(long, value_name = "BINARY")]
    against: Vec<PathBuf>,
    #[arg(long, default_value = "nginx")]
    nginx: PathBuf,
    /// Parent of the temporary data directories; its disk is the one measured
    #[arg(long, default_value = "target/bench")]
    scratch: PathBuf,
    /// Path of index.json in the npm package @octokit/webhooks-examples
    #[arg(
        long,
        default_value = "target/tools/node_modules/@octokit/webhooks-examples/api.github.com/index.json"
    )]
    github_examples: PathBuf,
}

// Use one thread, because the load generator and receiver share the cores with the system under
// test.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })?;
    std::fs::create_dir_all(&options.scratch)?;

    let mut is_intact = true;
    for scenario in Scenario::expand_all(&options.scenarios) {
        let possible_value = scenario.to_possible_value().context("a scenario has no name")?;
        eprintln!("Running {}", possible_value.get_name());
        // Dropping the `LocalSet` stops the scenario's receivers.
        let table = tokio::task::LocalSet::new().run_until(scenario.run(&options)).await;
        let table =
            table.with_context(|| format!("scenario {} failed", possible_value.get_name()))?;
        let description = possible_value.get_help().map(ToString::to_string).unwrap_or_default();
        println!("### {}\n\n{description}.\n\n{table}", possible_value.get_name());
        is_intact &= table.is_intact();
    }
    if !is_intact {
        eprintln!("Events were lost or corrupted, or a run delivered no events.");
    }
    Ok(if is_intact { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
