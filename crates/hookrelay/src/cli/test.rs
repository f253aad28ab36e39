//! `hookrelay test`: a dry run that shows how an event would be processed.

use anyhow::Context;
use hookrelay_api_types::{
    ExplainRequest, ExplainedDelivery, ExplainedEvent, Explanation, RedactedRequest, SampleRequest,
};
use hookrelay_control::explain_with_config;
use hookrelay_engine::Clock;
use hookrelay_model::Status;

use super::{
    api_response::ApiResponse,
    client::{ConnectionOptions, RelayNotRunning},
    output::{OutputFormat, format_value},
    sample_request,
};
use crate::installation::Installation;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hookrelay test shop order.json\n  \
    hookrelay test repo payload.json --event-name issues\n  hookrelay test --event evt_…")]
pub struct Options {
    /// The source whose rules apply [default with --event: that event's]
    #[arg(required_unless_present = "event")]
    source: Option<String>,
    #[command(flatten)]
    request: sample_request::Options,
    /// Use a stored event instead of a file
    #[arg(long, value_name = "ID", conflicts_with = "sample_request")]
    event: Option<String>,
    #[command(flatten)]
    format: OutputFormat,
    #[command(flatten)]
    connection_options: ConnectionOptions,
}

pub async fn run(options: Options) -> anyhow::Result<()> {
    let Options { source, request, event, format, connection_options } = options;
    let explanation = match (event, source) {
        (None, Some(source)) => {
            explain_request(&connection_options, source, request.read_sample_request()?).await?
        }
        (event_id, source) => {
            let request_body = ExplainRequest { source, event_id, ..ExplainRequest::default() };
            connection_options.connect()?.post_json(&["explain"], &request_body).await?
        }
    };
    format.print_response(&explanation, format_explanation)
}

/// Uses the config file if it defines `source`, and otherwise the running relay.
async fn explain_request(
    connection_options: &ConnectionOptions,
    source: String,
    request: SampleRequest,
) -> anyhow::Result<ApiResponse<Explanation>> {
    let explain_from_config = |installation: &Installation| {
        let config = installation.config.as_ref().with_context(|| {
            let config_path = installation.config_file.display();
            format!(
                "{config_path} does not exist and no relay is running; specify a file with --config"
            )
        })?;
        let body = explain_with_config(config, &source, &request, Clock::default().now())?;
        Ok(ApiResponse { json: serde_json::to_value(&body)?, body })
    };
    let is_remote = connection_options.server.is_some()
        || Installation::locate(&connection_options.paths)?
            .get_variable("HOOKRELAY_SERVER")
            .is_some();
    let installation = (!is_remote).then(|| Installation::load(&connection_options.paths));
    if let Some(Ok(installation)) = &installation
        && installation.config.as_ref().is_some_and(|config| config.sources.contains_key(&source))
    {
        return explain_from_config(installation);
    }
    let client = match (connection_options.connect(), installation) {
        (Err(error), Some(installation)) if error.is::<RelayNotRunning>() => {
            return explain_from_config(&installation?);
        }
        (Ok(client), Some(Err(error))) => {
            eprintln!("warning: using the running relay's rules, because {}", error.to_log_line());
            client
        }
        (client, _) => client?,
    };
    let (source, request) = (Some(source), Some(request));
    client.post_json(&["explain"], &ExplainRequest { source, request, ..Default::default() }).await
}

fn format_explanation(explanation: &Explanation) -> String {
    let mut sections: Vec<_> = explanation.events.iter().map(format_event).collect();
    if explanation.count != 1 {
        let (event_count, shown_count) = (&explanation.count, sections.len());
        sections
            .insert(0, format!("A batch of {event_count} events, of which {shown_count} follow."));
    }
    if !explanation.enabled {
        sections
            .push("The source has `enabled = false`, so for now it ignores every request.".into());
    }
    sections.push("Nothing was sent.".into());
    sections.join("\n\n")
}

fn format_event(event: &ExplainedEvent) -> String {
    let fields = [
        ("type", format_value(&event.event_type)),
        ("title", format_value(&event.title)),
        ("severity", format_value(&event.severity)),
    ];
    let fields = fields.into_iter().chain(event.url.as_ref().map(|url| ("url", format_value(url))));
    let mut lines: Vec<_> = fields.map(|(label, value)| format!("{label:9} {value}")).collect();
    if !event.body.is_empty() {
        lines.push(format!("body\n{}", indent_text(&event.body)));
    }
    for signal in &event.signals {
        let sink_suffix =
            signal.sink.as_ref().map(|sink| format!(" for {sink}")).unwrap_or_default();
        let (code, detail) = (format_value(&signal.code), format_value(&signal.detail));
        lines.push(format!("warning   {code}{sink_suffix}: {detail}"));
    }
    lines.extend(event.deliveries.iter().map(format_delivery));
    if event.deliveries.is_empty() {
        lines.push("\nThe source has no sinks, so the event would only be stored.".into());
    }
    lines.join("\n")
}

fn format_delivery(delivery: &ExplainedDelivery) -> String {
    let ExplainedDelivery { sink, status, reason, rule, digest, request } = delivery;
    let decision = match (status, digest) {
        (Status::Pending, None) => "would be sent".into(),
        (Status::Pending, Some(window)) => format!("would join the digest of every {window}"),
        _ => format!("would be {} ({})", format_value(status), format_value(reason)),
    };
    let mut lines = vec![format!("\n→ {} {decision}: {}", format_value(sink), format_value(rule))];
    if let Some(RedactedRequest { method, url, headers, body }) = request {
        lines.push(format!("    {} {}", format_value(method), format_value(url)));
        for (name, value) in headers {
            lines.push(format!("    {}: {}", format_value(name), format_value(value)));
        }
        lines.push(format!("\n{}", indent_text(body)));
    }
    lines.join("\n")
}

/// Indents event text, so that it cannot be mistaken for the command's own output.
fn indent_text(text: &str) -> String {
    text.lines().map(|line| format!("    {line}")).collect::<Vec<_>>().join("\n")
}
