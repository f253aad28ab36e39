use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, Severity,
    ValidationError, declare_settings,
};
use http::{HeaderName, Request};
use serde::Deserialize;
use serde_json::json;

use crate::{
    endpoint::Endpoint,
    markdown::dialects::PLAIN,
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, remove_null_fields},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
    validation::AtKey,
};

pub static TYPE: SinkType = SinkType {
    name: "gotify",
    label: "Gotify",
    description: "A notification on your phone",
    settings: &[SettingsGroup::of::<GotifySettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

/// Gotify sets no limits. These keep a message readable on a phone.
const MESSAGE_LIMIT: SizeLimit = SizeLimit::utf16(10_000);
const TITLE_LIMIT: SizeLimit = SizeLimit::utf16(250);

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct GotifySettings {
        #[setting(
            Secret,
            label = "Token",
            hint = "In Gotify: Apps > Create application.",
            is_required = true,
        )]
        token: Secret,
        #[setting(
            WriteOnly,
            role = Address,
            label = "Server",
            hint = "The URL of your Gotify.",
            is_required = true,
            prompt_order = -1,
        )]
        server: Option<Secret>,
    }
}

struct Gotify;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let GotifySettings { token, server } = settings.take_declared()?;
    let mut endpoint = Endpoint::from_server(server, "/message")?;
    endpoint
        .add_secret_header(HeaderName::from_static("x-gotify-key"), token.expose())
        .at_key("token")?;
    Gotify.into_sink(endpoint, settings)
}

impl Service for Gotify {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[(
        &[401, 403],
        "",
        EndpointRejected,
        "Set `token` to an application's token, not a client's.",
    )];

    fn rate_limit(&self) -> Option<Rate> {
        None
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        // The Android app plays a sound at priority 4 and above, and shows a pop-up at 8 and above.
        let priority = match content.severity() {
            Severity::Debug => 1,
            Severity::Info => 4,
            Severity::Warning => 6,
            Severity::Error => 8,
            Severity::Critical => 10,
        };
        Ok(endpoint.build_json_post(json!({
            "title": content.format_title(TITLE_LIMIT),
            "message": content.replace_blank_text(content.render_body(&PLAIN, MESSAGE_LIMIT)?),
            "priority": priority,
            "extras": remove_null_fields(json!({
                "client::display": { "contentType": "text/plain" },
                "client::notification": content.link.map(|url| json!({ "click": { "url": url } })),
            })),
        })))
    }
}
