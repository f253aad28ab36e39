//! A seeded model-based test in simulated time. It applies random histories of events, responses
//! and operations to a relay, and checks the invariants in [`oracle::Invariant`] after each step.
//!
//! `HOOKRELAY_MODEL_SEED` sets the first seed, and `HOOKRELAY_MODEL_HISTORIES` the number of
//! histories on each store.

mod operations;
mod oracle;
mod receiver;
mod regressions;
mod simulated_time;
mod simulation;
mod storage;
mod topology;

use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;

use self::{
    operations::Generator, simulated_time::SimulatedRuntime, simulation::Simulation,
    storage::Backend,
};

const OPERATIONS_PER_HISTORY: usize = 60;
/// Further failures print only their seed and the violated invariant.
const MAX_PRINTED_HISTORIES: usize = 3;

#[test]
fn random_histories_keep_invariants_on_sqlite() {
    run_histories(&Backend::Sqlite, 0, 24);
}

#[test]
fn random_histories_keep_invariants_on_postgres() {
    run_histories(&Backend::create_postgres(), 1000, 3);
}

fn run_histories(backend: &Backend, default_first_seed: u64, default_history_count: u64) {
    let first_seed = read_env_number("HOOKRELAY_MODEL_SEED").unwrap_or(default_first_seed);
    let history_count =
        read_env_number("HOOKRELAY_MODEL_HISTORIES").unwrap_or(default_history_count);
    let (mut failed_seeds, mut request_count) = (Vec::new(), 0);
    for seed in first_seed..first_seed + history_count {
        let mut log = vec![format!("the history with the seed {seed}:")];
        match catch_unwind(AssertUnwindSafe(|| run_history(backend, seed, &mut log))) {
            Ok(history_request_count) => request_count += history_request_count,
            Err(_) => {
                if failed_seeds.len() < MAX_PRINTED_HISTORIES {
                    println!("{}", log.join("\n"));
                }
                println!("failed: HOOKRELAY_MODEL_SEED={seed} HOOKRELAY_MODEL_HISTORIES=1");
                failed_seeds.push(seed);
            }
        }
    }
    println!("{history_count} histories, {request_count} requests");
    assert!(failed_seeds.is_empty(), "the histories with the seeds {failed_seeds:?} failed");
}

/// Returns the number of requests that the receivers got.
fn run_history(backend: &Backend, seed: u64, log: &mut Vec<String>) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut generator = Generator::new(rng.fork());
    let topology = generator.generate_topology();
    SimulatedRuntime::run(async |runtime| {
        let mut simulation = Simulation::start(runtime, backend, topology, rng, log).await;
        for _ in 0..OPERATIONS_PER_HISTORY {
            simulation.run_operation(generator.generate_operation(&simulation.oracle)).await;
        }
        simulation.finish().await;
        simulation.oracle.request_count
    })
}

fn read_env_number(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, but is {text:?}")))
}
