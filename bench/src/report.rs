//! Formats results as a Markdown table.

use std::{fmt, time::Duration};

use crate::traffic::{Percentiles, RunStats};

/// The delivery statistics and resource usage of one run.
pub struct RunResult {
    pub stats: RunStats,
    pub cpu_time: Duration,
    pub peak_memory_bytes: u64,
    /// Growth of the database in bytes, excluding the write-ahead log. `None` if not measured.
    pub database_growth_bytes: Option<u64>,
}

impl RunResult {
    /// Adds another run of the same system to this result.
    pub fn merge(&mut self, other: Self) {
        self.stats.merge(other.stats);
        self.cpu_time += other.cpu_time;
        self.peak_memory_bytes = other.peak_memory_bytes;
        self.database_growth_bytes = self
            .database_growth_bytes
            .zip(other.database_growth_bytes)
            .map(|(total, increment)| total + increment);
    }
}

/// A results table. The first row is the baseline for the other rows.
#[derive(Default)]
pub struct Table {
    rows: Vec<(String, RunResult)>,
    notes: Vec<String>,
}

impl Table {
    pub fn with_baseline(baseline_name: &str, run_result: RunResult) -> Self {
        Self { rows: vec![(baseline_name.into(), run_result)], notes: Vec::new() }
    }

    /// Wraps preformatted `text`, for results with different columns.
    pub fn from_text(text: String) -> Self {
        Self { rows: Vec::new(), notes: vec![text] }
    }

    pub fn add_row(&mut self, name: impl Into<String>, run_result: RunResult) {
        let name = name.into();
        eprintln!("  {name}: {:.0} events/s", run_result.stats.events_per_second());
        let interval_rates = run_result.stats.compute_interval_rates(30);
        if interval_rates.len() > 1 {
            let rates: Vec<_> = interval_rates.into_iter().map(format_thousands).collect();
            self.add_note(format!("{name}, events/s in each 30 s: {}.", rates.join("; ")));
        }
        self.rows.push((name, run_result));
    }

    pub fn iter_event_rates(&self) -> impl Iterator<Item = (&str, f64)> {
        self.rows
            .iter()
            .map(|(name, run_result)| (name.as_str(), run_result.stats.events_per_second()))
    }

    pub fn add_note(&mut self, note: String) {
        self.notes.push(note);
    }

    /// Returns whether every run delivered events and none was lost or corrupted.
    pub fn is_intact(&self) -> bool {
        self.rows.iter().all(|(_, RunResult { stats, .. })| {
            stats.delivered_count > 0 && stats.lost_count == 0 && stats.corrupted_count == 0
        })
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((baseline_name, baseline_result)) = self.rows.first() else {
            return writeln!(f, "{}", self.notes.concat());
        };
        writeln!(
            f,
            "| Run | Events/s | % of {baseline_name} | Accept p50 / p99 (ms) | Delivery p50 / \
                 p99 (ms) | CPU/event (µs) | Peak memory (MB) | Disk/event (B) | Not accepted | \
                 Lost | Duplicates | Corrupted |"
        )?;
        writeln!(f, "|---|{}", "--:|".repeat(11))?;
        for (name, RunResult { stats, cpu_time, peak_memory_bytes, database_growth_bytes }) in
            &self.rows
        {
            let event_count = stats.delivered_count.max(1);
            let cells = [
                format_thousands(stats.events_per_second() as u64),
                format!(
                    "{:.0}%",
                    100.0 * stats.events_per_second() / baseline_result.stats.events_per_second()
                ),
                format_percentiles(stats.accept_latency),
                format_percentiles(stats.delivery_latency),
                format!("{:.1}", cpu_time.as_secs_f64() * 1e6 / event_count as f64),
                format!("{:.0}", *peak_memory_bytes as f64 / 1e6),
                database_growth_bytes
                    .map_or("–".into(), |bytes| format_thousands(bytes / event_count)),
                format_thousands(stats.unaccepted_count),
                format_thousands(stats.lost_count),
                format_thousands(stats.duplicate_count),
                format_thousands(stats.corrupted_count),
            ];
            writeln!(f, "| {name} | {} |", cells.join(" | "))?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "\n{note}"))
    }
}

/// Formats `percentiles` as `p50 / p99` in milliseconds.
pub fn format_percentiles(percentiles: Option<Percentiles>) -> String {
    percentiles.map_or("–".into(), |Percentiles { p50, p99 }| {
        format!("{:.2} / {:.2}", p50.as_secs_f64() * 1e3, p99.as_secs_f64() * 1e3)
    })
}

/// Formats `number` with commas as thousands separators.
pub fn format_thousands(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", format_thousands(number / 1000), number % 1000),
    }
}
