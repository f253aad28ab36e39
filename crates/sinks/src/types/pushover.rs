use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate,
    ResponseClass::{EndpointRejected, PayloadRejected, Throttled},
    Secret, SettingsGroup, SettingsReader, Severity, Time, ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use url::form_urlencoded::Serializer;

use crate::{
    SinkResponse,
    endpoint::{Endpoint, ServerSettings},
    markdown::dialects::PLAIN,
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
};

pub static TYPE: SinkType = SinkType {
    name: "pushover",
    label: "Pushover",
    description: "A notification on your phone",
    settings: &[
        SettingsGroup::of::<Pushover>(),
        SettingsGroup::of::<ServerSettings>(),
        SettingsGroup::of::<ServiceSettings>(),
    ],
    build_sink,
};

const MESSAGE_LIMIT: SizeLimit = SizeLimit::utf16(1024);
const TITLE_LIMIT: SizeLimit = SizeLimit::utf16(250);
const URL_LIMIT: SizeLimit = SizeLimit::utf16(512);

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct Pushover {
        #[setting(
            Secret,
            label = "Token",
            hint = "Create an application at https://pushover.net/apps/build.",
            is_required = true,
        )]
        token: Secret,
        #[setting(Secret, label = "User", hint = "Your user or group key.", is_required = true)]
        user: Secret,
    }
}

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let Pushover { token, user } = settings.take_declared()?;
    let default_server = "https://api.pushover.net";
    let mut endpoint = Endpoint::from_server_setting(settings, default_server, "/1/messages.json")?;
    let (token, user) =
        (endpoint.redaction_list.add_trimmed(&token), endpoint.redaction_list.add_trimmed(&user));
    Pushover { token, user }.into_sink(endpoint, settings)
}

impl Service for Pushover {
    // An error response has the invalid parameter's name as a JSON key.
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[400], "\"token\"", EndpointRejected, "Set `token` to the application's API token."),
        (
            &[400],
            "\"user\"",
            EndpointRejected,
            "Set `user` to a user or group key with an active device.",
        ),
        (
            &[200],
            "\"status\":0",
            PayloadRejected,
            "See Pushover's response for the parameter that it rejected.",
        ),
        (
            &[429],
            "",
            Throttled,
            "The monthly message quota is exhausted. Raise it, or use a `digest`.",
        ),
    ];

    fn rate_limit(&self) -> Option<Rate> {
        build_rate(2, 1)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        // Priority 1 bypasses quiet hours. Priority 2 would repeat until acknowledged.
        let priority = match content.severity() {
            Severity::Debug => "-1",
            Severity::Info | Severity::Warning | Severity::Error => "0",
            Severity::Critical => "1",
        };
        let mut form = Serializer::new(String::new());
        form.append_pair("token", self.token.expose())
            .append_pair("user", self.user.expose())
            .append_pair("title", &content.format_title(TITLE_LIMIT))
            .append_pair(
                "message",
                &content.replace_blank_text(content.render_body(&PLAIN, MESSAGE_LIMIT)?),
            )
            .append_pair("priority", priority)
            .append_pair("timestamp", &content.event_time().unix_seconds().to_string());
        if let Some(link) = content.link.as_deref().filter(|link| URL_LIMIT.is_within_limit(link)) {
            form.append_pair("url", link).append_pair("url_title", &content.format_link_label());
        }
        Ok(endpoint.build_post("application/x-www-form-urlencoded", form.finish()))
    }

    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        now: Time,
    ) -> Option<Duration> {
        let get_reset_time = || {
            Some(Time::from_unix_seconds(response.get_header("x-limit-app-reset")?.parse().ok()?))
        };
        match response.status {
            429 => header_delay.or(Some(
                get_reset_time()
                    .map_or(Duration::from_hours(1), |reset_time| reset_time.duration_since(now)),
            )),
            500.. => header_delay.max(Some(Duration::from_secs(5))),
            _ => header_delay,
        }
    }
}
