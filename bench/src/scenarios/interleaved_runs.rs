//! Interleaves short runs of several systems, so that drift in machine speed affects them equally.

use anyhow::Result;

use crate::{
    Options,
    report::{RunResult, Table},
    system_under_test::{RelaySetup, SystemUnderTest},
    traffic::{EventFlow, Load},
};

/// The systems to compare. The first is the baseline.
pub struct InterleavedRuns<'a> {
    options: &'a Options,
    systems: Vec<(String, SystemUnderTest, &'a EventFlow)>,
}

impl<'a> InterleavedRuns<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, systems: Vec::new() }
    }

    pub async fn with_nginx_baseline(options: &'a Options, flow: &'a EventFlow) -> Result<Self> {
        Ok(Self::new(options).with_system(
            "nginx",
            SystemUnderTest::start_nginx(options, flow).await?,
            flow,
        ))
    }

    pub fn with_system(
        mut self,
        name: impl Into<String>,
        system: SystemUnderTest,
        flow: &'a EventFlow,
    ) -> Self {
        self.systems.push((name.into(), system, flow));
        self
    }

    /// Adds `--binary` and each `--against` build, started with `start_system`.
    pub async fn with_builds(
        mut self,
        mut setup: RelaySetup,
        flow: &'a EventFlow,
        start_system: impl AsyncFn(&Options, &RelaySetup) -> Result<SystemUnderTest>,
    ) -> Result<Self> {
        let options = self.options;
        self = self.with_system("hookrelay", start_system(options, &setup).await?, flow);
        for binary in &options.against {
            setup.binary.clone_from(binary);
            self = self.with_system(
                binary.display().to_string(),
                start_system(options, &setup).await?,
                flow,
            );
        }
        Ok(self)
    }

    /// Warms up each system for 1 s, then measures each for `--seconds` in alternating 1 s runs.
    pub async fn measure_systems(self) -> Result<Table> {
        let load = Load::for_seconds(1, self.options.connections);
        let mut table = Table::default();
        let mut totals: Vec<Option<RunResult>> = self.systems.iter().map(|_| None).collect();
        for (_, system, flow) in &self.systems {
            let warm_up_stats = system.measure_load(flow, load).await?.stats;
            anyhow::ensure!(
                warm_up_stats.lost_count + warm_up_stats.corrupted_count == 0,
                "events were lost or corrupted during warm-up"
            );
        }
        for _ in 0..self.options.seconds {
            for ((_, system, flow), total) in self.systems.iter().zip(&mut totals) {
                let run_result = system.measure_load(flow, load).await?;
                match total {
                    Some(total) => total.merge(run_result),
                    None => *total = Some(run_result),
                }
            }
        }
        for ((name, system, _), total) in self.systems.into_iter().zip(totals.into_iter().flatten())
        {
            table.add_row(name, total);
            system.stop().await?;
        }
        Ok(table)
    }
}
