//! `hookrelay signals` and `hookrelay acknowledge`.

use hookrelay_api_types::{
    AcknowledgementInput, BulkAcknowledgeRequest, Filter, SignalQuery, SignalStatus, SignalView,
};

use super::{
    change,
    client::ConnectionOptions,
    enum_argument::parse_enum_argument,
    output::{OutputFormat, format_value, join_non_empty},
};

#[derive(clap::Args)]
pub struct Options {
    /// Include resolved signals
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

pub async fn run(Options { all, format, connection_options }: Options) -> anyhow::Result<()> {
    let query = SignalQuery { status: (!all).then_some(SignalStatus::Open) };
    let signals =
        connection_options.connect()?.list_items(&["signals"], &query, usize::MAX).await?;
    let format_row = |signal: &SignalView| {
        let reason = signal.acknowledgement.as_ref().map(|acknowledgement| acknowledgement.reason);
        [
            signal.id.clone(),
            format_value(&signal.code),
            join_non_empty([&signal.source, &signal.sink].map(format_value), " > "),
            join_non_empty([format_value(&signal.status), format_value(&reason)], ", "),
            signal.count.to_string(),
            signal.last_seen.to_string(),
            signal.summary.clone(),
        ]
    };
    let headings = ["ID", "CODE", "SUBJECT", "STATE", "COUNT", "LAST SEEN", "SUMMARY"];
    format.print_list(signals, "No signal is open.", headings, format_row)
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("which").required(true).multiple(true)))]
pub struct AcknowledgeOptions {
    /// A signal (sig_…) or a dead delivery (dlv_…)
    #[arg(group = "which", conflicts_with_all = ["sink", "source", "all"])]
    id: Option<String>,
    /// The dead deliveries of this sink
    #[arg(long, group = "which")]
    sink: Option<String>,
    /// The dead deliveries from this source
    #[arg(long, group = "which")]
    source: Option<String>,
    /// Every dead delivery
    #[arg(long, group = "which", conflicts_with_all = ["sink", "source"])]
    all: bool,
    /// Why no further action is needed
    #[arg(long, ignore_case = true, value_parser = ["recovered", "obsolete", "accepted-loss"])]
    reason: String,
    /// A note to store with the acknowledgement
    #[arg(long)]
    note: Option<String>,
    #[command(flatten)]
    change: change::Options,
}

pub async fn run_acknowledge(options: AcknowledgeOptions) -> anyhow::Result<()> {
    let AcknowledgeOptions { id, sink, source, reason, note, change, .. } = options;
    let acknowledgement = AcknowledgementInput { reason: parse_enum_argument(&reason)?, note };
    let Some(id) = id.as_deref().map(str::trim) else {
        let filter = Filter { sink, source, ..Filter::default() };
        let body = BulkAcknowledgeRequest { acknowledgement, filter };
        return change.submit_post(&["deliveries", "acknowledge"], body).await;
    };
    let collection = if id.starts_with("dlv_") { "deliveries" } else { "signals" };
    change.submit_post(&[collection, id, "acknowledge"], acknowledgement).await
}
