use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate,
    ResponseClass::{EndpointRejected, Throttled},
    Secret, SettingsGroup, SettingsReader, Severity, Time, ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::json;

use crate::{
    SinkResponse,
    endpoint::Endpoint,
    markdown::dialects::PLAIN,
    notification::{NAME_LIMIT, NotificationContent},
    service::{
        KnownErrorResponse, Service, ServiceSettings, build_rate, find_known_error,
        remove_null_fields,
    },
    sink_type::{BuildSinkResult, SinkType},
    text::{SizeLimit, truncate_to_line},
    validation::{AtKey, is_url_safe_name},
};

pub static TYPE: SinkType = SinkType {
    name: "ntfy",
    label: "ntfy",
    description: "A notification on your phone",
    settings: &[SettingsGroup::of::<NtfySettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

const DEFAULT_SERVER: &str = "https://ntfy.sh";
/// ntfy converts a longer message to an attachment.
const MESSAGE_LIMIT: SizeLimit = SizeLimit::bytes(4095);
const REQUEST_LIMIT: SizeLimit = SizeLimit::bytes(8191);
const TITLE_LIMIT: SizeLimit = SizeLimit::utf16(250);
const DAILY_QUOTA_CODE: &str = "42908";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct NtfySettings {
        #[setting(
            Secret,
            label = "Topic",
            hint = "Subscribe to a topic that nobody can guess.",
            is_required = true,
        )]
        topic: Secret,
        #[setting(Secret, label = "Token", hint = "Only for a protected topic.", prompt_order = 1)]
        token: Option<Secret>,
        #[setting(
            WriteOnly,
            role = Address,
            label = "Server",
            hint = "If empty, https://ntfy.sh",
            default = Some(DEFAULT_SERVER),
        )]
        server: Option<Secret>,
    }
}

struct Ntfy {
    topic: Secret,
}

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let ntfy_settings: NtfySettings = settings.take_declared()?;
    let server = ntfy_settings.server.or_else(|| Some(Secret::new(DEFAULT_SERVER)));
    let mut endpoint = Endpoint::from_server(server, "/")?;
    // The name of an unprotected topic acts as its password.
    let topic = endpoint.redaction_list.add_trimmed(&ntfy_settings.topic);
    if !is_url_safe_name(topic.expose()) || topic.expose().len() > 64 {
        return Err(ValidationError::new("a topic is up to 64 letters, digits, `-` and `_`")
            .with_hint("set `topic` to the name only, and put the URL in `server`")
            .prepend_path("topic"));
    }
    if let Some(token) = &ntfy_settings.token {
        endpoint.set_bearer_auth(token).at_key("token")?;
    }
    Ntfy { topic }.into_sink(endpoint, settings)
}

impl Service for Ntfy {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (
            &[401, 403],
            "",
            EndpointRejected,
            "Set `token` to an access token that may write to the topic.",
        ),
        (
            &[400],
            "topic",
            EndpointRejected,
            "This server does not allow that `topic`. Choose another.",
        ),
        (
            &[429],
            DAILY_QUOTA_CODE,
            Throttled,
            "The daily message quota is exhausted. Use a `digest`.",
        ),
    ];

    fn rate_limit(&self) -> Option<Rate> {
        build_rate(60, 300)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let tags = [content.message.provider_name, &content.message.description.event_type];
        let tags: Vec<_> = tags
            .iter()
            .map(|tag| truncate_to_line(tag, NAME_LIMIT))
            .filter(|tag| !tag.is_empty())
            .collect();
        let priority = match content.severity() {
            Severity::Debug => 1,
            Severity::Info => 2,
            Severity::Warning => 3,
            Severity::Error => 4,
            Severity::Critical => 5,
        };
        let json = content.render_to_fit(MESSAGE_LIMIT.max, |body| {
            let json = json!({
                "topic": self.topic.expose(),
                "title": content.format_title(TITLE_LIMIT),
                "message": MESSAGE_LIMIT.filter_within_limit(content.replace_blank_text(PLAIN.render(body)))?,
                "priority": priority,
                "tags": tags,
                "click": content.link,
            });
            REQUEST_LIMIT.filter_within_limit(remove_null_fields(json).to_string())
        })?;
        Ok(endpoint.build_json_post(json))
    }

    /// ntfy sends no `Retry-After`. Its rate limiter allows one more request every five seconds.
    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        _: Time,
    ) -> Option<Duration> {
        let delay_seconds = if response.body_contains(DAILY_QUOTA_CODE) { 3600 } else { 5 };
        header_delay.or((response.status == 429).then(|| Duration::from_secs(delay_seconds)))
    }

    fn match_known_error(&self, response: &SinkResponse) -> Option<KnownErrorResponse> {
        // If `server` includes a topic, ntfy publishes the JSON body to it as text and returns 200.
        match response.parse_json()["topic"].as_str() {
            Some(topic) if topic != self.topic.expose() => Some((
                &[],
                "",
                EndpointRejected,
                "Remove the topic from `server`; it belongs in `topic`.",
            )),
            _ => find_known_error(Self::KNOWN_ERRORS, response),
        }
    }
}
