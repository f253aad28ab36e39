//! The system under test: nginx, or one or more relay nodes with their store.

mod api;
mod nginx;
mod postgres;
mod process;
mod relay;

use std::{net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result};
use rusqlite::{Connection, OpenFlags};
use tempfile::TempDir;

pub use self::{api::ApiClient, postgres::Database, relay::RelaySetup};
use crate::{
    report::RunResult,
    traffic::{EventFlow, Load},
};
use process::Process;

/// Dropping it stops its processes and removes its directory.
pub struct SystemUnderTest {
    processes: Vec<Process>,
    intake_addresses: Vec<SocketAddr>,
    store: Store,
    directory: TempDir,
}

enum Store {
    None,
    Sqlite,
    Postgres(Box<Database>),
}

impl SystemUnderTest {
    /// Sends `load` and waits for the last delivery.
    pub async fn measure_load(&self, flow: &EventFlow, load: Load) -> Result<RunResult> {
        self.measure_workload(async {
            self.send_load(flow, load).await?;
            Ok(flow.wait_for_deliveries().await)
        })
        .await
    }

    /// Waits for previously sent events to be delivered. Sets `duration` to `delivery_duration`,
    /// and clears `delivery_latency` and `database_growth_bytes`.
    pub async fn measure_drain(&self, flow: &EventFlow) -> Result<RunResult> {
        let mut run_result =
            self.measure_workload(async { Ok(flow.wait_for_deliveries().await) }).await?;
        (
            run_result.stats.duration,
            run_result.stats.delivery_latency,
            run_result.database_growth_bytes,
        ) = (run_result.stats.delivery_duration, None, None);
        Ok(run_result)
    }

    pub async fn send_load(&self, flow: &EventFlow, load: Load) -> Result<()> {
        flow.send_load(&self.intake_addresses, load).await.with_context(|| self.read_log_tails())
    }

    pub fn get_first_intake_address(&self) -> Result<SocketAddr> {
        self.intake_addresses.first().copied().context("no node is running")
    }

    /// Stops the processes, and runs `DROP DATABASE` if the store is PostgreSQL.
    pub async fn stop(self) -> Result<()> {
        drop(self.processes);
        match self.store {
            Store::Postgres(database) => database.drop_database().await,
            Store::None | Store::Sqlite => Ok(()),
        }
    }

    async fn measure_workload(
        &self,
        workload: impl Future<Output = Result<crate::traffic::RunStats>>,
    ) -> Result<RunResult> {
        let (database_size_before, cpu_time_before) =
            (self.read_database_size().await?, self.read_cpu_time()?);
        let stats = workload.await?;
        let cpu_time = self.read_cpu_time()?.saturating_sub(cpu_time_before);
        if stats.unaccepted_count + stats.lost_count + stats.corrupted_count > 0 {
            eprintln!("{}", self.read_log_tails());
        }
        Ok(RunResult {
            stats,
            cpu_time,
            peak_memory_bytes: self.read_peak_memory_bytes()?,
            database_growth_bytes: self
                .read_database_size()
                .await?
                .zip(database_size_before)
                .map(|(size_after, size_before)| size_after.saturating_sub(size_before)),
        })
    }

    pub fn read_resident_memory_bytes(&self) -> Result<u64> {
        self.processes
            .iter()
            .map(|process| process::read_memory_usage_bytes(process.pid(), "VmRSS:"))
            .sum()
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn read_peak_memory_bytes(&self) -> Result<u64> {
        self.processes
            .iter()
            .map(|process| process::read_memory_usage_bytes(process.pid(), "VmHWM:"))
            .sum()
    }

    pub fn read_cpu_time(&self) -> Result<Duration> {
        let postgres_pid = match &self.store {
            Store::Postgres(database) => database.server_pid,
            Store::None | Store::Sqlite => None,
        };
        self.processes
            .iter()
            .map(Process::pid)
            .chain(postgres_pid)
            .map(process::read_cpu_time)
            .sum()
    }

    async fn read_database_size(&self) -> Result<Option<u64>> {
        Ok(match &self.store {
            Store::None => None,
            Store::Sqlite => {
                // Query the page count, because the file size excludes pages still in the
                // write-ahead log.
                let path = self
                    .directory
                    .path()
                    .join(relay::format_data_directory_name(0))
                    .join("hookrelay.db");
                let connection =
                    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
                let size_sql =
                    "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
                Some(connection.query_row(size_sql, [], |row| row.get::<_, i64>(0))?.try_into()?)
            }
            Store::Postgres(database) => Some(database.query_size_bytes().await?),
        })
    }

    fn read_log_tails(&self) -> String {
        self.processes.iter().map(Process::read_log_tail).collect::<Vec<_>>().join("\n")
    }
}
