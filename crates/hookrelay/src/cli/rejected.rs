//! `hookrelay rejected`

use hookrelay_api_types::{RejectedRequestView, ReverifyRequest, SourceFilter};

use super::{change, client::ConnectionOptions, output::OutputFormat};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
#[group(id = "rejected")]
pub struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    /// Only requests to this source
    #[arg(long)]
    source: Option<String>,
    /// Maximum number of requests to list
    #[arg(short = 'n', long, value_name = "N", default_value_t = 50)]
    limit: usize,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Verify rejected requests again with the current settings, and accept those that pass
    Verify {
        /// Only requests to this source
        #[arg(long)]
        source: Option<String>,
        /// Deliver a request even if it would arrive after a later event with its order key
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        change: change::Options,
    },
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    if let Some(Action::Verify { source, force, change }) = options.action {
        return change
            .submit_post(&["rejected", "verify"], ReverifyRequest { source, force })
            .await;
    }
    let query = SourceFilter { source: options.source };
    let requests = options
        .connection_options
        .connect()?
        .list_items(&["rejected"], &query, options.limit)
        .await?;
    let format_row = |RejectedRequestView {
                          received_at,
                          source,
                          address: client_ip,
                          reason,
                          ..
                      }: &RejectedRequestView| {
        [received_at.to_string(), source.clone(), client_ip.clone(), reason.clone()]
    };
    let headings = ["RECEIVED", "SOURCE", "ADDRESS", "REASON"];
    options.format.print_list(requests, "No rejected requests are stored.", headings, format_row)
}
