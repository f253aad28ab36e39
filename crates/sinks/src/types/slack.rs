use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, ValidationError,
    declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    endpoint::Endpoint,
    markdown::dialects::{SLACK, escape_html, neutralize_mentions},
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
};

pub static TYPE: SinkType = SinkType {
    name: "slack",
    label: "Slack",
    description: "A message in a channel",
    settings: &[SettingsGroup::of::<SlackSettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

const HEADER_LIMIT: SizeLimit =
    SizeLimit { max: 150, measure_size: |text| neutralize_mentions(text).encode_utf16().count() };
const SECTION_LIMIT: SizeLimit = SizeLimit::utf16(3000);
const INVALID_WEBHOOK_HINT: &str =
    "The webhook was revoked or `url` is incomplete. Add a new one in Slack.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct SlackSettings {
        #[setting(
            Secret,
            role = Address,
            label = "URL",
            hint = "At https://api.slack.com/apps: your app > Incoming Webhooks > Add New Webhook.",
            is_required = true,
        )]
        url: Secret,
    }
}

struct Slack;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let SlackSettings { url } = settings.take_declared()?;
    Slack.into_sink(Endpoint::from_secret_url(&url)?, settings)
}

impl Service for Slack {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (
            &[410],
            "channel_is_archived",
            EndpointRejected,
            "Unarchive the channel, or use another webhook.",
        ),
        (
            &[404],
            "channel_not_found",
            EndpointRejected,
            "The channel no longer exists. Add a webhook for another.",
        ),
        (
            &[403],
            "action_prohibited",
            EndpointRejected,
            "An admin has restricted posting in this channel.",
        ),
        (&[400], "invalid_token", EndpointRejected, INVALID_WEBHOOK_HINT),
        (&[302, 401, 403, 404, 410], "", EndpointRejected, INVALID_WEBHOOK_HINT),
    ];

    fn rate_limit(&self) -> Option<Rate> {
        build_rate(1, 1)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let title = content.format_title(HEADER_LIMIT);
        let mut blocks = vec![json!({ "type": "header", "text": build_plain_text_object(&title) })];
        let body = content.render_body(&SLACK, SECTION_LIMIT)?;
        if !body.is_empty() {
            blocks.push(json!({ "type": "section", "text": build_mrkdwn_object(body) }));
        }
        let mut context = vec![build_plain_text_object(&content.format_footer())];
        context.extend(
            content.build_link_line().map(|link| build_mrkdwn_object(SLACK.render(&[link]))),
        );
        blocks.push(json!({ "type": "context", "elements": context }));
        Ok(endpoint.build_json_post(json!({
            // The text of the push notification.
            "text": escape_html(&neutralize_mentions(&title)),
            "mrkdwn": false,
            "blocks": blocks,
            "unfurl_links": false,
            "unfurl_media": false,
        })))
    }
}

fn build_plain_text_object(text: &str) -> Value {
    json!({ "type": "plain_text", "text": neutralize_mentions(text), "emoji": false })
}

/// Without `verbatim`, Slack converts bare `@name` text to mentions.
fn build_mrkdwn_object(text: String) -> Value {
    json!({ "type": "mrkdwn", "text": text, "verbatim": true })
}
