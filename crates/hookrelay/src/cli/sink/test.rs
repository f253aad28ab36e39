//! `hookrelay sink test`: sends one message and prints the service's response.

use anyhow::ensure;
use hookrelay_api_types::SinkTestResult;
use serde_json::json;

use crate::cli::{
    client::ConnectionOptions,
    output::{OutputFormat, format_value},
};

#[derive(clap::Args)]
pub struct Options {
    /// The sink's name
    name: String,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

pub async fn run(Options { name, format, connection_options }: Options) -> anyhow::Result<()> {
    let result =
        connection_options.connect()?.post_json(&["sinks", &name, "test"], &json!({})).await?;
    format.print_response(&result, format_result)?;
    ensure!(result.delivered, "the test message was not delivered");
    ensure!(result.attempt.error.is_none(), "the test message did not reach every recipient");
    Ok(())
}

fn format_result(result: &SinkTestResult) -> String {
    let attempt = &result.attempt;
    let duration = format!("{:.0} ms", attempt.duration_ms);
    let outcome = if result.delivered { "Delivered to" } else { "Not delivered to" };
    let response =
        format!("{} {}", format_value(&attempt.status_code), format_value(&attempt.reply));
    // If there is a response, the error only repeats its status and the hint.
    let error = attempt.error.as_ref().filter(|_| attempt.status_code.is_none());
    let details = [
        ("Answer", response.trim()),
        ("Error", &format_value(&error)),
        ("Fix", &format_value(&result.advice)),
    ];
    let details = details.iter().filter(|(_, detail)| !detail.is_empty());
    let details: String = details.map(|(label, detail)| format!("\n{label:7} {detail}")).collect();
    format!("{outcome} {} ({duration}).{details}", format_value(&result.sink))
}
