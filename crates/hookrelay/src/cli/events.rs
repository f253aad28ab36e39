//! `hookrelay events …`

use std::{
    collections::HashMap,
    io::{IsTerminal, Write, stdout},
    time::Duration,
};

use hookrelay_api_types::EventView;
use reqwest::Method;

use super::{
    client::{ApiError, ConnectionOptions},
    deliveries,
    list_options::ListOptions,
    output::{OutputFormat, escape_control_characters, format_details, format_value, print_line},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// An event may commit after another that was received up to this much later.
const POLL_OVERLAP: Duration = Duration::from_secs(5);

#[derive(clap::Subcommand)]
#[command(after_help = "Examples:
  hookrelay events tail
  hookrelay events show evt_… --raw > payload.json")]
pub enum Command {
    /// List events, newest first
    #[command(
        after_help = "Example:\n  hookrelay events list --source shop --since 2h --status dead"
    )]
    List(ListOptions),
    /// Show an event, its deliveries and their attempts
    Show {
        id: String,
        /// Print only the bytes that were received
        #[arg(long, conflicts_with = "json")]
        raw: bool,
        #[command(flatten)]
        format: OutputFormat,
        #[command(flatten)]
        connection_options: ConnectionOptions,
    },
    /// Print the latest events, and each new one as it arrives
    #[command(mut_arg("limit", |limit| limit.default_value("10")),
        after_help = "Example:\n  hookrelay events tail --source shop --json | jq .title")]
    Tail(ListOptions),
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::List(options) => {
            let headings = ["RECEIVED", "ID", "SOURCE", "TYPE", "STATUS", "TITLE"];
            options.format.print_list(
                options.fetch_items("events").await?,
                "No event matches.",
                headings,
                format_row,
            )
        }
        Command::Show { id, raw: true, connection_options, .. } => {
            let client = connection_options.connect()?;
            let response = client
                .send_request(client.build_request(Method::GET, &["events", &id, "raw"]))
                .await?;
            let bytes = response.bytes().await?;
            match stdout().is_terminal() {
                true => print_line(escape_control_characters(&String::from_utf8_lossy(&bytes))),
                false => Ok(stdout().write_all(&bytes).and_then(|()| stdout().flush())?),
            }
        }
        Command::Show { id, format, connection_options, .. } => format.print_response(
            &connection_options.connect()?.get_json(&["events", &id]).await?,
            format_event,
        ),
        Command::Tail(options) => tail_events(options).await,
    }
}

fn format_row(event: &EventView) -> [String; 6] {
    [
        event.received_at.to_string(),
        format_value(&event.id),
        format_value(&event.source),
        format_value(&event.event_type),
        format_value(&event.status),
        format_value(&event.title),
    ]
}

fn format_event(event: &EventView) -> String {
    let mut parts = vec![format_details([
        ("id", event.id.clone()),
        ("source", event.source.clone()),
        ("type", event.event_type.clone()),
        ("severity", format_value(&event.severity)),
        ("title", format_value(&event.title)),
        ("url", format_value(&event.url)),
        ("tag", format_value(&event.tag)),
        ("status", format_value(&event.status)),
        ("received", event.received_at.to_string()),
        ("sender's id", format_value(&event.sender_id)),
    ])];
    parts.extend(event.body.clone().filter(|body| !body.is_empty()));
    parts.extend(event.deliveries.iter().map(deliveries::format_delivery));
    parts.join("\n\n")
}

/// Prints the latest events, and then each new one. Polls by the relay's timestamps, not the local
/// clock. Queries overlap by `POLL_OVERLAP`, so that no event is missed.
async fn tail_events(
    ListOptions { mut filter, limit, format, connection_options }: ListOptions,
) -> anyhow::Result<()> {
    let mut client = connection_options.connect()?;
    let mut events =
        filter.list_matching_items::<EventView>(&client, "events", limit.get()).await?;
    filter.since = filter.since.max(events.last().map(|event| event.received_at));
    let (mut printed_events, mut is_unreachable) = (HashMap::new(), false);
    loop {
        for event in events.iter().rev() {
            if printed_events.insert(event.id.clone(), event.received_at).is_some() {
                continue;
            }
            let line =
                if format.json { event.json.to_string() } else { format_row(event).join("  ") };
            if writeln!(stdout(), "{}", escape_control_characters(&line)).is_err() {
                return Ok(());
            }
        }
        filter.since = filter.since.max(
            printed_events
                .values()
                .max()
                .map(|latest_time| latest_time.saturating_sub(POLL_OVERLAP)),
        );
        printed_events.retain(|_, time| Some(*time) >= filter.since);
        tokio::time::sleep(POLL_INTERVAL).await;
        let is_client_error = |error: &anyhow::Error| {
            error
                .downcast_ref::<ApiError>()
                .is_some_and(|api_error| api_error.status.is_client_error())
        };
        (events, is_unreachable) =
            match filter.list_matching_items(&client, "events", usize::MAX).await {
                Ok(events) => (events, false),
                Err(error) if is_client_error(&error) => return Err(error),
                Err(_) => {
                    if !is_unreachable {
                        eprintln!("The relay is not responding. Retrying.");
                    }
                    client = connection_options.connect().unwrap_or(client);
                    (Vec::new(), true)
                }
            };
    }
}
