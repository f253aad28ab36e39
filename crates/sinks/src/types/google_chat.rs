use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, ValidationError,
    declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::json;

use crate::{
    endpoint::Endpoint,
    markdown::dialects::GOOGLE_CHAT,
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
};

pub static TYPE: SinkType = SinkType {
    name: "google-chat",
    label: "Google Chat",
    description: "A message in a space",
    settings: &[SettingsGroup::of::<GoogleChatSettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

const TEXT_LIMIT: SizeLimit = SizeLimit::utf16(4096);
const INVALID_WEBHOOK_HINT: &str =
    "Copy `url` again from the space's webhooks, with its `key` and `token`.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct GoogleChatSettings {
        #[setting(
            Secret,
            role = Address,
            label = "URL",
            hint = "In Google Chat: the space > Apps & integrations > Webhooks. Copy the \
                whole link.",
            is_required = true,
        )]
        url: Secret,
    }
}

struct GoogleChat;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let GoogleChatSettings { url } = settings.take_declared()?;
    GoogleChat.into_sink(Endpoint::from_secret_url(&url)?, settings)
}

impl Service for GoogleChat {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[401, 403, 404], "", EndpointRejected, INVALID_WEBHOOK_HINT),
        (&[400], "api key", EndpointRejected, INVALID_WEBHOOK_HINT),
        (&[400], "token", EndpointRejected, INVALID_WEBHOOK_HINT),
        (&[400], "space resource name", EndpointRejected, INVALID_WEBHOOK_HINT),
    ];

    fn rate_limit(&self) -> Option<Rate> {
        build_rate(1, 1)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let mut request = endpoint.build_json_post(
            json!({ "text": content.render_full_message(&GOOGLE_CHAT, TEXT_LIMIT)? }),
        );
        *request.uri_mut() =
            endpoint.build_uri_with_query_param("requestId", &content.build_idempotency_key())?;
        Ok(request)
    }
}
