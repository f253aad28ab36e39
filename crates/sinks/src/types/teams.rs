use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate,
    ResponseClass::{EndpointRejected, PayloadRejected, Throttled, Unavailable},
    Secret, SettingsGroup, SettingsReader, Time, ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    SinkResponse,
    endpoint::Endpoint,
    markdown::{Line, LineKind, TextRun, dialects::HTML},
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate, remove_null_fields},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
};

pub static TYPE: SinkType = SinkType {
    name: "teams",
    label: "Microsoft Teams",
    description: "A message in a channel",
    settings: &[SettingsGroup::of::<TeamsSettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

/// Teams accepts 28 KB including its own envelope. It responds to a larger card with 202 and drops
/// it.
const REQUEST_LIMIT: SizeLimit = SizeLimit::bytes(20_000);

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct TeamsSettings {
        #[setting(
            Secret,
            role = Address,
            label = "URL",
            hint = "In Teams: the channel's Workflows > a flow that posts when a webhook \
                request is received, which anyone may trigger.",
            is_required = true,
        )]
        url: Secret,
    }
}

struct Teams;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let TeamsSettings { url } = settings.take_declared()?;
    Teams.into_sink(Endpoint::from_secret_url(&url)?, settings)
}

impl Service for Teams {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[400], "triggerisnotenabled", EndpointRejected, "The workflow is off. Turn it on."),
        (&[400], "apiversion", EndpointRejected, "Copy the workflow's whole `url` again."),
        (
            &[401, 403],
            "",
            EndpointRejected,
            "Let \"Anyone\" trigger the workflow, and copy `url` again.",
        ),
        // Legacy connectors report errors in the body of a 200 response.
        (&[200], "http error 429", Throttled, "Lower `rate`, or use a `digest`."),
        (&[200], "http error 413", PayloadRejected, "The card exceeds the size limit of Teams."),
        (&[200], "delivery failed", Unavailable, "Replace the connector with a workflow."),
    ];

    /// 4 per 60 s. A burst of 4 plus 20 in five minutes stays within the limit of 25 messages in
    /// any five minutes.
    fn rate_limit(&self) -> Option<Rate> {
        build_rate(4, 60)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let json = content.render_to_fit(REQUEST_LIMIT.max, |body| {
            let blocks: Vec<_> =
                content.build_message_lines(body).iter().map(build_rich_text_block).collect();
            let attachment = json!({
                "contentType": "application/vnd.microsoft.card.adaptive",
                "content": {
                    "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
                    "type": "AdaptiveCard",
                    "version": "1.4",
                    "msteams": { "width": "Full" },
                    "body": blocks,
                },
            });
            REQUEST_LIMIT.filter_within_limit(
                json!({ "type": "message", "attachments": [attachment] }).to_string(),
            )
        })?;
        Ok(endpoint.build_json_post(json))
    }

    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        _: Time,
    ) -> Option<Duration> {
        let is_throttled = response.status == 429 || response.body_contains("http error 429");
        header_delay.or(is_throttled.then(|| Duration::from_mins(1)))
    }
}

/// Uses `TextRun`, which is literal. A `TextBlock` parses Markdown and has no escapes.
fn build_rich_text_block(line: &Line) -> Value {
    let prefix = [if line.is_quoted { "▎" } else { "" }, &HTML.render_list_prefix(line)].concat();
    let prefix =
        Some(TextRun { text: prefix, ..TextRun::default() }).filter(|run| !run.text.is_empty());
    let mut inlines: Vec<_> =
        prefix.iter().chain(&line.runs).map(|run| build_text_run(run, line)).collect();
    if inlines.is_empty() {
        inlines.push(json!({ "type": "TextRun", "text": "\u{a0}" }));
    }
    let spacing = if line.has_blank_line_before { "Default" } else { "None" };
    json!({ "type": "RichTextBlock", "spacing": spacing, "inlines": inlines })
}

fn build_text_run(run: &TextRun, line: &Line) -> Value {
    let style = &run.style;
    // Teams collapses repeated spaces, and evaluates `{{DATE(…)}}` as a function.
    let text = run.text.replace("  ", "\u{a0}\u{a0}").replace("{{", "{\u{200b}{");
    let build_open_action = |url: &str| json!({ "type": "Action.OpenUrl", "url": url });
    remove_null_fields(json!({
        "type": "TextRun",
        "text": text,
        "weight": (style.is_bold || line.kind == LineKind::Heading).then_some("Bolder"),
        "italic": style.is_italic.then_some(true),
        "strikethrough": style.is_strikethrough.then_some(true),
        "fontType": (style.is_code || line.is_code()).then_some("Monospace"),
        "color": style.link.as_ref().map(|_| "Accent"),
        "selectAction": style.link.as_deref().map(build_open_action),
    }))
}
