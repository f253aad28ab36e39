//! Fault injection tests. Senders and a mock receiver record a `history` while the `fault_injector`
//! disrupts a `deployment`; the `checker` then verifies the history. `scripts/faults` runs a longer
//! campaign.

mod checker;
mod deployment;
mod disk;
mod fault_injector;
mod faulty_receiver;
mod history;
mod messages;
mod senders;

mod checker_tests;
mod clock_steps;
mod damaged_pages;
mod key_rotation;
mod lost_files;
mod maintenance;
mod many_destinations;
mod starvation;
mod store_corruption;

use std::time::Duration;

use self::{
    disk::DiskFullMethod,
    fault_injector::{Campaign, Fault},
};

fn read_env_number(variable_name: &str) -> Option<u64> {
    let text = std::env::var(variable_name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable_name} must be a non-negative integer")))
}

fn read_seed() -> u64 {
    read_env_number("HOOKRELAY_FAULT_SEED").unwrap_or(1)
}

#[tokio::test]
async fn guarantees_hold_through_every_fault() {
    let duration = Duration::from_secs(read_env_number("HOOKRELAY_FAULT_SECONDS").unwrap_or(0));
    let campaign = Campaign { seed: read_seed(), duration, faults: Fault::list_for_round() };
    campaign
        .run_in_subprocess("faults::guarantees_hold_through_every_fault", DiskFullMethod::Tmpfs)
        .await;
}

/// Always exercises the fallback that simulates a full disk where mounting is not permitted.
#[tokio::test]
async fn guarantees_hold_under_file_size_limit() {
    let campaign =
        Campaign { seed: read_seed(), duration: Duration::ZERO, faults: vec![Fault::FullDisk] };
    campaign
        .run_in_subprocess(
            "faults::guarantees_hold_under_file_size_limit",
            DiskFullMethod::FileSizeLimit,
        )
        .await;
}
