//! `hookrelay deliveries …`

use anyhow::ensure;
use hookrelay_api_types::{
    AttemptView, BulkReplayRequest, DeliveryView, Filter, ReplayOptions, ReplayRequest,
    SecretOverride,
};
use hookrelay_model::Secret;
use serde_json::json;

use super::{
    change,
    client::ConnectionOptions,
    list_options::{FilterOptions, ListOptions},
    output::{OutputFormat, format_details, format_value, join_non_empty},
    prompt::SecretReader,
};

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  hookrelay deliveries list --status dead
  hookrelay deliveries replay --sink erp")]
pub enum Command {
    /// List deliveries, newest first
    #[command(after_help = "Example:\n  hookrelay deliveries list --status dead --sink erp")]
    List(ListOptions),
    /// Show a delivery and its attempts
    Show {
        id: String,
        #[command(flatten)]
        format: OutputFormat,
        #[command(flatten)]
        connection_options: ConnectionOptions,
    },
    /// Send dead deliveries again, with the current templates and secrets
    #[command(after_help = "Examples:
  hookrelay deliveries replay dlv_…
  hookrelay deliveries replay --sink erp --since 2h
  hookrelay deliveries replay --sink erp --status delivered --since 2027-01-02T15:00:00Z")]
    Replay {
        /// Replay even if a later event with the same order key was delivered. With an id, also if
        /// the delivery succeeded
        #[arg(long)]
        force: bool,
        /// Also replay the deliveries that were acknowledged or cancelled
        #[arg(long, conflicts_with = "id")]
        include_resolved: bool,
        /// Read a corrected secret for deliveries of /ingest, from standard input or a hidden prompt
        #[arg(long)]
        secret_stdin: bool,
        #[command(flatten)]
        selection: DeliverySelection,
    },
    /// Mark pending deliveries as dead. They can still be replayed
    #[command(after_help = "Example:\n  hookrelay deliveries cancel --sink erp --until 1d")]
    Cancel(DeliverySelection),
}

#[derive(clap::Args)]
pub struct DeliverySelection {
    /// The id of one delivery
    #[arg(conflicts_with_all = ["all", "source", "sink", "status", "cause", "tag", "since", "until"])]
    id: Option<String>,
    /// Select the deliveries of every source and sink
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    filter: FilterOptions,
    #[command(flatten)]
    change: change::Options,
}

impl DeliverySelection {
    /// Returns the filter. Fails if nothing is selected, so that a forgotten argument does not
    /// select every delivery.
    fn to_filter(&self, action: &str) -> anyhow::Result<Filter> {
        let filter = self.filter.to_filter()?;
        ensure!(
            self.all || filter != Filter::default(),
            "specify the deliveries to {action}: a delivery id, a filter such as --sink NAME, or \
             --all"
        );
        Ok(filter)
    }
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(options) => {
            let headings = ["CREATED", "ID", "SOURCE", "SINK", "STATUS", "ATTEMPTS", "REASON"];
            let deliveries = options.fetch_items("deliveries").await?;
            options.format.print_list(deliveries, "No delivery matches.", headings, format_row)
        }
        Command::Show { id, format, connection_options } => format.print_response(
            &connection_options.connect()?.get_json(&["deliveries", &id]).await?,
            format_delivery,
        ),
        Command::Replay { force, include_resolved, secret_stdin, selection } => {
            let secret = secret_stdin
                .then(|| SecretReader::read_single_secret(true, "The corrected secret"));
            let secret = secret.transpose()?.as_deref().map(Secret::new);
            if let Some(id) = &selection.id {
                let body = ReplayRequest { force, secret };
                return selection.change.submit_post(&["deliveries", id, "replay"], body).await;
            }
            let body = BulkReplayRequest {
                filter: selection.to_filter("replay")?,
                secret: SecretOverride { secret },
                options: ReplayOptions { force, include_resolved },
            };
            selection.change.submit_post(&["deliveries", "replay"], body).await
        }
        Command::Cancel(DeliverySelection { id: Some(id), change, .. }) => {
            change.submit_post(&["deliveries", &id, "cancel"], json!({})).await
        }
        Command::Cancel(selection) => {
            let filter = selection.to_filter("cancel")?;
            selection.change.submit_post(&["deliveries", "cancel"], filter).await
        }
    }
}

fn format_row(delivery: &DeliveryView) -> [String; 7] {
    [
        delivery.created_at.to_string(),
        delivery.id.to_string(),
        delivery.source.clone(),
        delivery.sink.clone(),
        format_value(&delivery.status),
        delivery.attempts.to_string(),
        format_reason(delivery),
    ]
}

fn format_reason(DeliveryView { reason, rule, last_error, .. }: &DeliveryView) -> String {
    join_non_empty([format_value(reason), format_value(rule), format_value(last_error)], ": ")
}

pub fn format_delivery(delivery: &DeliveryView) -> String {
    let summary_fields = [
        ("delivery", delivery.id.to_string()),
        ("event", delivery.event_id.to_string()),
        ("sink", delivery.sink.clone()),
        ("status", format_value(&delivery.status)),
        ("digest", format_value(&delivery.folded_into)),
        ("next at", format_value(&delivery.next_attempt_at)),
        ("why", format_reason(delivery)),
    ];
    let format_attempt = |attempt: &AttemptView| {
        let fields = [
            attempt.number.to_string(),
            attempt.started_at.to_string(),
            format_value(&attempt.status_code),
            format_value(&attempt.error),
            format_value(&attempt.reply),
        ];
        ("attempt", join_non_empty(fields, "  "))
    };
    let attempts = delivery.recent_attempts.iter().flatten().map(format_attempt);
    format_details(summary_fields.into_iter().chain(attempts))
}
