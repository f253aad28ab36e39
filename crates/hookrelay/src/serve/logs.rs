use std::{
    io::{IsTerminal, stderr},
    thread,
    time::Duration,
};

use anyhow::Context;
use hookrelay_engine::LOG_QUEUE;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::installation::Installation;

const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// Logs go to standard error: as text on a terminal, else as JSON lines.
pub fn init_logging(installation: &Installation) -> anyhow::Result<()> {
    let level =
        installation.get_variable("HOOKRELAY_LOG").map_or(Ok(LevelFilter::INFO), str::parse);
    let level = level.context("HOOKRELAY_LOG must be error, warn, info or debug")?;
    // Log only hookrelay's targets: dependencies log URLs and SQL statements, which may contain
    // secrets.
    let subscriber =
        tracing_subscriber::registry().with(Targets::new().with_target("hookrelay", level));
    let format_layer =
        fmt::layer().with_writer(|| &*LOG_QUEUE).with_target(false).log_internal_errors(false);
    if stderr().is_terminal() {
        subscriber.with(format_layer).init();
    } else {
        subscriber.with(format_layer.json().flatten_event(true)).init();
    }
    thread::Builder::new().name("log".into()).spawn(|| LOG_QUEUE.run_writer())?;
    Ok(())
}

pub async fn flush_logs() {
    tokio::time::timeout(FLUSH_TIMEOUT, LOG_QUEUE.wait_until_written()).await.ok();
}
