//! `hookrelay send`: sends a source an event that the relay signs.

use std::time::Duration;

use hookrelay_api_types::{DeliveryView, EventView, InjectedEvent, InjectionResult};
use hookrelay_model::Status;

use super::{
    client::{ApiClient, ConnectionOptions},
    output::{
        OutputFormat, escape_to_single_line, format_table, format_value, join_non_empty, print_line,
    },
    sample_request,
};

/// The maximum number of polls for the first delivery attempts.
const MAX_POLL_COUNT: usize = 30;
const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hookrelay send repo\n  hookrelay send shop order.json")]
pub struct Options {
    /// The source that receives the event
    source: String,
    #[command(flatten)]
    request: sample_request::Options,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let (request, client) =
        (options.request.read_sample_request()?, options.connection_options.connect()?);
    let response = client
        .post_json::<InjectionResult>(&["sources", &options.source, "send"], &request)
        .await?;
    options.format.print_response(&response, |response| {
        let format_line = |event: &InjectedEvent| match format_value(&event.event_id) {
            event_id if event.duplicate => format!("A repeat of {event_id}, so nothing is sent."),
            event_id => format!("Accepted as {event_id}."),
        };
        response.events.iter().map(format_line).collect::<Vec<_>>().join("\n")
    })?;
    match response.events.as_slice() {
        [event] if !event.duplicate && !options.format.json => {
            print_delivery_results(&client, &format_value(&event.event_id)).await
        }
        _ => Ok(()),
    }
}

/// Prints the event's deliveries once each has been attempted, or after about 3 seconds.
async fn print_delivery_results(client: &ApiClient, event_id: &str) -> anyhow::Result<()> {
    let is_unattempted =
        |delivery: &DeliveryView| delivery.status == Status::Pending && delivery.attempts == 0;
    let mut event = client.get_json::<EventView>(&["events", event_id]).await?;
    for _ in 0..MAX_POLL_COUNT {
        if !event.deliveries.iter().any(is_unattempted) {
            break;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        event = client.get_json(&["events", event_id]).await?;
    }
    let format_row = |delivery: &DeliveryView| {
        let next_attempt = delivery.next_attempt_at.map(|time| format!("next attempt at {time}"));
        let notes = [
            format_value(&delivery.rule),
            format_value(&delivery.last_error),
            next_attempt.unwrap_or_default(),
        ];

        [format_value(&delivery.sink), format_value(&delivery.status), join_non_empty(notes, "; ")]
    };
    print_line(escape_to_single_line(&format!(
        "{}: {}",
        format_value(&event.event_type),
        format_value(&event.title)
    )))?;
    print_line(format_table(&[], event.deliveries.iter().map(format_row)))
}
