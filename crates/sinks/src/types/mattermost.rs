use bytes::Bytes;
use hookrelay_model::{
    Rate,
    ResponseClass::{EndpointRejected, PayloadRejected, Unavailable},
    Secret, SettingsGroup, SettingsReader, ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::json;

use crate::{
    endpoint::Endpoint,
    markdown::dialects::MATTERMOST,
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
};

pub static TYPE: SinkType = SinkType {
    name: "mattermost",
    label: "Mattermost",
    description: "A message in a channel",
    settings: &[SettingsGroup::of::<MattermostSettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

/// Mattermost splits longer text into several posts, even in the middle of markup.
const POST_LIMIT: SizeLimit = SizeLimit::utf16(16_383);
const PARSE_ERROR_HINT: &str =
    "Mattermost could not parse this message. See its log for the reason.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct MattermostSettings {
        #[setting(
            Secret,
            role = Address,
            label = "URL",
            hint = "In Mattermost: Integrations > Incoming Webhooks > Add.",
            is_required = true,
        )]
        url: Secret,
    }
}

struct Mattermost;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let MattermostSettings { url } = settings.take_declared()?;
    Mattermost.into_sink(Endpoint::from_secret_url(&url)?, settings)
}

impl Service for Mattermost {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[400], "incoming_webhook.text", PayloadRejected, PARSE_ERROR_HINT),
        (&[400], "incoming_webhook.parse", PayloadRejected, PARSE_ERROR_HINT),
        (&[400], "incoming_webhook.decode", PayloadRejected, PARSE_ERROR_HINT),
        // An unknown webhook returns 400, and newer servers do not identify the error.
        (
            &[400, 404],
            "",
            EndpointRejected,
            "The webhook or its channel no longer exists. Check `url`.",
        ),
        (&[501], "", Unavailable, "Enable incoming webhooks in the System Console."),
    ];

    fn rate_limit(&self) -> Option<Rate> {
        build_rate(10, 1)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        Ok(endpoint.build_json_post(
            json!({ "text": content.render_full_message(&MATTERMOST, POST_LIMIT)? }),
        ))
    }
}
