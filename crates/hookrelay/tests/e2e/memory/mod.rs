//! Tests that peak memory stays under 256 MB with default limits, for any input.

mod amplification;
mod large_bodies;
mod workloads;

use std::time::Duration;

use futures_util::future::{Either, select};

use self::workloads::Fixture;
use crate::harness::{Installation, TestServer};

const MAX_MEMORY_BYTES: u64 = 256_000_000;
const SMALL_EVENT_INTERVAL: Duration = Duration::from_millis(200);

async fn start_server_with_memory_limit(config: &str) -> TestServer {
    Installation::new()
        .await
        .with_memory_limit(MAX_MEMORY_BYTES)
        .with_config(config)
        .start_server()
        .await
}

async fn assert_memory_bounded(run_workload: impl AsyncFnOnce(&Fixture)) {
    assert_memory_bounded_in(Fixture::start().await, run_workload).await;
}

/// Calls `run_workload` while sending small events, each of which must be accepted and delivered.
/// Then asserts that peak memory is below [`MAX_MEMORY_BYTES`].
async fn assert_memory_bounded_in(fixture: Fixture, run_workload: impl AsyncFnOnce(&Fixture)) {
    let send_small_events = async {
        loop {
            fixture.send_small_event().await;
            tokio::time::sleep(SMALL_EVENT_INTERVAL).await;
        }
    };
    let (workload, small_event_sender) =
        (Box::pin(run_workload(&fixture)), Box::pin(send_small_events));
    let Either::Left::<_, (!, _)>(_) = select(workload, small_event_sender).await;
    fixture.send_small_event().await;
    fixture.server.wait_for_stats(serde_json::json!({ "pending": 0 })).await;
    assert_peak_memory_bounded(&fixture.server);
}

fn assert_peak_memory_bounded(server: &TestServer) {
    let peak_bytes = server.read_peak_memory_bytes();
    println!("peak: {} MB", peak_bytes / 1_000_000);
    assert!(
        peak_bytes < MAX_MEMORY_BYTES,
        "peak memory was {peak_bytes} bytes, over the limit of {MAX_MEMORY_BYTES} bytes"
    );
}

#[tokio::test]
async fn memory_is_bounded_with_10_000_slow_connections() {
    assert_memory_bounded(Fixture::open_slow_connections).await;
}

#[tokio::test]
async fn memory_is_bounded_with_gzip_bombs() {
    assert_memory_bounded(Fixture::send_gzip_bombs).await;
}

#[tokio::test]
async fn memory_is_bounded_with_deep_and_wide_json() {
    assert_memory_bounded(Fixture::send_deep_and_wide_json).await;
}

#[tokio::test]
async fn memory_is_bounded_with_max_size_bodies() {
    assert_memory_bounded(async |fixture| fixture.send_max_size_bodies(6).await).await;
}

#[tokio::test]
async fn memory_is_bounded_with_megabyte_bodies() {
    assert_memory_bounded(Fixture::send_megabyte_bodies).await;
}

#[tokio::test]
async fn memory_is_bounded_with_combined_workloads_and_large_email() {
    // `RLIMIT_DATA` also counts address space that is not resident, and this load can reach it.
    assert_memory_bounded_in(Fixture::start_with(TestServer::start).await, async |fixture| {
        tokio::join!(
            fixture.open_slow_connections(),
            fixture.send_gzip_bombs(),
            fixture.send_deep_and_wide_json(),
            fixture.send_max_size_bodies(4),
            fixture.send_large_email()
        );
    })
    .await;
}
