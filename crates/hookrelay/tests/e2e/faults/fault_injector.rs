//! Injects rounds of faults under load. Each fault lasts until its effect is observed, so a fault
//! that has no effect fails the test. The seed determines the messages and the faults, but not
//! their interleaving.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::json;
use tokio::time::sleep;

use super::{
    checker::find_violations,
    deployment::Deployment,
    disk::DiskFullMethod,
    faulty_receiver::FailureMode,
    history::{AttemptOutcome, History},
    senders::SendRate,
};
use crate::harness::{DirectConnection, uses_postgres, wait_until};

/// A random delay up to this limit varies where in a commit the node is killed.
const MAX_KILL_DELAY_MS: u64 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    FullDisk,
    KillOnFullDisk,
    /// PostgreSQL crashes, or another process holds SQLite's write lock.
    DatabaseOutage,
    /// One node's connections to PostgreSQL stop carrying data.
    NetworkPartition,
    Reload,
}

impl Fault {
    pub fn list_for_round() -> Vec<Self> {
        use Fault::*;
        // On PostgreSQL, each kill stalls the node's queues until its lease expires. A single
        // SQLite node recovers immediately, so it can be killed more often.
        let store_specific_faults =
            if uses_postgres() { vec![NetworkPartition] } else { vec![Kill; 12] };
        [
            vec![Kill, FullDisk, KillOnFullDisk, DatabaseOutage, Reload, Reload],
            store_specific_faults,
        ]
        .concat()
    }
}

/// The parameters of one fault injection run.
pub struct Campaign {
    pub seed: u64,
    /// New rounds start until this duration has elapsed. At least one round always runs.
    pub duration: Duration,
    pub faults: Vec<Fault>,
}

impl Campaign {
    /// Runs the campaign in a subprocess that can simulate a full disk. `test_name` must be the
    /// full name of the calling test, which the subprocess runs again.
    pub async fn run_in_subprocess(self, test_name: &str, disk_full_method: DiskFullMethod) {
        if DiskFullMethod::from_env().is_some() {
            return self.run().await;
        }
        let output = disk_full_method.run_test_in_subprocess(test_name).await;
        eprint!("{}", String::from_utf8_lossy(&output.stderr));
        let has_passed = String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed");
        assert!(has_passed, "the campaign failed with HOOKRELAY_FAULT_SEED={}", self.seed);
    }

    async fn run(mut self) {
        let (mut deployment, mut rng) = (Deployment::start().await, Rng::with_seed(self.seed));
        deployment.start_senders(self.seed);
        deployment.wait_until_nodes_accept_events().await;
        let (start_time, mut fault_counts) = (Instant::now(), BTreeMap::<String, u32>::new());
        let mut fault_log = FaultLog(Vec::new());
        while fault_counts.is_empty() || start_time.elapsed() < self.duration {
            let mut failure_modes =
                [FailureMode::Hang, FailureMode::Reset, FailureMode::Flap].map(Some).to_vec();
            failure_modes.resize(self.faults.len(), None);
            rng.shuffle(&mut failure_modes);
            rng.shuffle(&mut self.faults);
            for (&fault, failure_mode) in self.faults.iter().zip(failure_modes) {
                // In a long campaign, some faults last longer than a lease.
                let is_long = !self.duration.is_zero() && rng.u8(..6) == 0;
                let fault_duration =
                    Duration::from_millis(rng.u64(..if is_long { 14_000 } else { 400 }));
                fault_log.0.push(format!(
                    "{:.1?}: {fault:?}, {failure_mode:?}, {fault_duration:?}",
                    start_time.elapsed()
                ));
                let (receiver, receiver_rng) = (deployment.receiver.clone(), rng.fork());
                let receiver_failure = async {
                    receiver.inject_failures(failure_mode?, receiver_rng).await;
                    failure_mode
                };
                let (failure_mode, ()) = tokio::join!(
                    receiver_failure,
                    inject_fault(&mut deployment, fault, fault_duration, rng.fork())
                );
                deployment.wait_until_nodes_accept_events().await;
                for fault_name in [format!("{fault:?}")]
                    .into_iter()
                    .chain(failure_mode.map(|mode| format!("{mode:?}")))
                {
                    *fault_counts.entry(fault_name).or_default() += 1;
                }
            }
        }
        let duration = start_time.elapsed();
        deployment.stop_senders().await;
        let history = deployment.collect_history().await;
        let store_name = if uses_postgres() { "PostgreSQL" } else { "SQLite" };
        let disk_full_method = deployment.disk.full_method.unwrap();
        eprintln!(
            "{store_name}, seed {}, {duration:.0?}, full disk simulated with {disk_full_method:?}",
            self.seed
        );
        eprintln!("  faults: {fault_counts:?}");
        let delivery_count = print_summary(&deployment, &history);

        let violations = find_violations(&history);
        let first_violations = Vec::from_iter(violations.iter().take(10));
        assert!(
            violations.is_empty(),
            "{} guarantee violations; the first are {first_violations:#?}",
            violations.len()
        );
        deployment.nodes[0]
            .wait_for_stats(json!({ "pending": 0, "dead": 0, "delivered": delivery_count }))
            .await;
    }
}

/// The faults injected so far. Printed on drop if the test is panicking.
struct FaultLog(Vec<String>);

impl Drop for FaultLog {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Injected faults:\n{}", self.0.join("\n"));
        }
    }
}

/// Injects `fault`, waits until it has an effect, keeps it active for `fault_duration`, then
/// recovers.
async fn inject_fault(
    deployment: &mut Deployment,
    fault: Fault,
    fault_duration: Duration,
    mut rng: Rng,
) {
    let node_index = rng.usize(..deployment.nodes.len());
    match (fault, &deployment.postgres) {
        (Fault::Kill, _) => {
            deployment.set_send_rate(SendRate::Unthrottled);
            sleep(Duration::from_millis(rng.u64(..MAX_KILL_DELAY_MS))).await;
            let poll_in_flight_request =
                async || (deployment.traffic.lock().in_flight_count > 0).then_some(());
            wait_until("a request in flight", poll_in_flight_request).await;
            deployment.kill_node(node_index).await;
            deployment.set_send_rate(SendRate::Steady);
        }
        (Fault::FullDisk | Fault::KillOnFullDisk, _) => {
            deployment.disk.fill(|| list_writer_pids(deployment));
            deployment.set_send_rate(SendRate::SteadyWithBulk);
            deployment.wait_for_503_response().await;
            deployment.set_send_rate(SendRate::Steady);
            sleep(fault_duration).await;
            if fault == Fault::KillOnFullDisk {
                deployment.kill_node(node_index).await;
            }
            deployment.disk.release_space(|| list_writer_pids(deployment));
            if let Some((postgres_server, _)) = deployment.postgres.as_ref() {
                postgres_server.wait_for_recovery().await;
            }
        }
        (Fault::DatabaseOutage, None) => {
            let lock_holder = DirectConnection::open(&deployment.nodes[0].installation).await;
            lock_holder.execute("BEGIN IMMEDIATE").await;
            deployment.wait_for_503_response().await;
            sleep(fault_duration).await;
        }
        (Fault::DatabaseOutage, Some((postgres_server, _))) => {
            postgres_server.run_action("stop").await;
            deployment.wait_for_503_response().await;
            sleep(fault_duration).await;
            postgres_server.run_action("start").await;
        }
        (Fault::NetworkPartition, postgres) => {
            let (_, proxy) = postgres.as_ref().unwrap();
            proxy.start_partition();
            deployment.wait_for_503_response().await;
            sleep(fault_duration).await;
            proxy.end_partition();
        }
        (Fault::Reload, _) => deployment.reload_config().await,
    }
    deployment.restart_killed_nodes().await;
}

/// Returns the ids of the running processes that write to the disk.
fn list_writer_pids(deployment: &Deployment) -> Vec<u32> {
    match &deployment.postgres {
        Some((postgres_server, _)) => postgres_server.list_process_ids(),
        None => deployment.traffic.lock().endpoints[0]
            .address
            .iter()
            .map(|_| deployment.nodes[0].pid())
            .collect(),
    }
}

/// Prints sender and receiver statistics and returns the number of distinct deliveries.
fn print_summary(deployment: &Deployment, history: &History) -> usize {
    let endpoints = deployment.traffic.lock().endpoints.clone();
    let (unavailable_count, no_response_count) =
        endpoints.iter().fold((0, 0), |totals, endpoint| {
            (totals.0 + endpoint.unavailable_count, totals.1 + endpoint.no_response_count)
        });
    let event_count = BTreeSet::from_iter(history.iter_event_ids()).len();
    let payload_megabytes =
        history.stored_payloads.values().map(|content| content.length_bytes).sum::<usize>()
            / 1_000_000;
    let duplicate_count = history.iter_event_ids().count() - event_count;
    eprintln!(
        "  senders: {event_count} events ({payload_megabytes} MB), {duplicate_count} deduplicated \
             resends, {unavailable_count} responses with status 503, {no_response_count} \
             requests without a response"
    );
    let delivery_count =
        BTreeSet::from_iter(history.attempts.iter().map(|attempt| &attempt.delivery_id)).len();
    let [accepted_count, rejected_count, hung_count, reset_count] = [
        AttemptOutcome::Accepted,
        AttemptOutcome::Rejected,
        AttemptOutcome::Hung,
        AttemptOutcome::Reset,
    ]
    .map(|outcome| history.count_attempts(outcome));
    eprintln!(
        "  receiver: {delivery_count} deliveries, {} duplicates after a 200, {rejected_count} \
             attempts rejected, {hung_count} hung, {reset_count} reset",
        accepted_count.saturating_sub(delivery_count)
    );
    delivery_count
}
