//! The result of a command for each hook, and its output.

use std::collections::BTreeMap;

use anyhow::ensure;
use hookrelay_api_types::{HookReport, HookState};
use serde::Serialize;

use crate::cli::{
    api_response::ApiResponse,
    output::{OutputFormat, format_table, format_value, join_non_empty},
};

/// The result for one hook. `Failed` and `Surplus` are created by the CLI, and serialise their
/// variant name as `state`, like a `HookReport`.
#[derive(Serialize)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum Report {
    /// The relay responded with an error for this source.
    Failed { source: String, problem: String },
    /// The relay manages a hook that the fleet file does not specify.
    Surplus {
        source: String,
        #[serde(rename = "place")]
        hook_target: String,
        #[serde(rename = "hook")]
        hook_id: Option<i64>,
        problem: &'static str,
    },
    #[serde(untagged)]
    Relay(ApiResponse<HookReport>),
}

impl Report {
    /// Returns the source, the state and the details.
    fn to_row(&self) -> [String; 3] {
        match self {
            Self::Failed { source, problem } => [source.clone(), "failed".into(), problem.clone()],
            Self::Surplus { source, problem, .. } => {
                [source.clone(), "surplus".into(), problem.to_string()]
            }
            Self::Relay(report) => {
                let details = [format_value(&report.changes), format_value(&report.problem)];
                [report.source.clone(), format_value(&report.state), join_non_empty(details, "; ")]
            }
        }
    }

    fn has_state(&self, state: HookState) -> bool {
        match self {
            Self::Failed { .. } => state == HookState::Failed,
            Self::Surplus { .. } => false,
            Self::Relay(report) => report.state == state,
        }
    }

    fn get_recovered_count(&self) -> usize {
        if let Self::Relay(report) = self { report.recovered } else { 0 }
    }
}

/// Prints the reports. Fails if any has the state `failed`, or `drifted` when `fail_on_drift` is
/// set.
pub fn print_reports(
    format: OutputFormat,
    reports: Vec<Report>,
    fail_on_drift: bool,
) -> anyhow::Result<()> {
    format.print_value(&reports, |reports| format_reports(reports))?;
    let has_state = |state| reports.iter().any(|report| report.has_state(state));
    ensure!(
        !has_state(HookState::Failed),
        "some hooks failed; fix the causes, and run this command again"
    );
    ensure!(
        !fail_on_drift || !has_state(HookState::Drifted),
        "some hooks differ from their expected configuration"
    );
    Ok(())
}

fn format_reports(reports: &[Report]) -> String {
    let mut counts_by_state = BTreeMap::<_, usize>::new();
    for [_, state, _] in reports.iter().map(Report::to_row) {
        *counts_by_state.entry(state).or_default() += 1;
    }
    let mut totals: Vec<_> =
        counts_by_state.iter().map(|(state, count)| format!("{count} {state}")).collect();
    let recovered_count: usize = reports.iter().map(Report::get_recovered_count).sum();
    totals.extend((recovered_count > 0).then(|| format!("{recovered_count} event(s) recovered")));
    let totals = if totals.is_empty() { "no hooks".into() } else { totals.join(", ") };
    let rows = reports.iter().map(Report::to_row).filter(|[_, _, details]| !details.is_empty());
    format!("{}\n{totals}", format_table(&[], rows)).trim_start().into()
}
