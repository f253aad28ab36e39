//! `hookrelay check`

use std::path::PathBuf;

use anyhow::bail;

use super::output::{format_count, print_line};
use crate::installation::{Installation, PathOptions};

#[derive(clap::Args)]
pub struct Options {
    /// The config file [default: hookrelay.toml]
    #[arg(conflicts_with = "config")]
    file: Option<PathBuf>,
    /// The config file, as for `serve`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(options: Options) -> anyhow::Result<()> {
    let installation =
        Installation::load(&PathOptions { config: options.file.or(options.config), data: None })?;
    let Some(config) = &installation.config else {
        bail!(
            "{} does not exist; specify the config file: hookrelay check FILE",
            installation.config_file.display()
        );
    };
    config.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    for error in config.find_unknown_alert_sinks() {
        eprintln!("warning: alerts.sinks: {error}, unless it was created through the API");
    }
    let source_count_text = format_count(config.sources.len() as u64, ["source", "sources"]);
    let sink_count_text = format_count(config.sinks.len() as u64, ["sink", "sinks"]);
    print_line(format!(
        "{} is valid: {source_count_text}, {sink_count_text}",
        installation.config_file.display()
    ))
}
