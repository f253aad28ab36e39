use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, Severity, Time,
    ValidationError, declare_settings,
};
use http::{Method, Request};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use crate::{
    SinkResponse,
    endpoint::Endpoint,
    markdown::dialects::{MATRIX, PLAIN, neutralize_mentions},
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
    validation::AtKey,
};

pub static TYPE: SinkType = SinkType {
    name: "matrix",
    label: "Matrix",
    description: "A message in a room",
    settings: &[SettingsGroup::of::<MatrixSettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

/// Matrix limits an event to 65,536 bytes, including the fields that the server adds.
const CONTENT_LIMIT: SizeLimit = SizeLimit::bytes(60_000);
const NOT_JOINED_HINT: &str = "Check `room`, and that the token's user has joined it and may post.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct MatrixSettings {
        #[setting(
            Secret,
            label = "Token",
            hint = "The access token of a user who has joined the room.",
            is_required = true,
        )]
        token: Secret,
        #[setting(
            Readable,
            label = "Room",
            hint = "The room's id, which starts with !",
            is_required = true,
        )]
        room: String,
        #[setting(
            WriteOnly,
            role = Address,
            label = "Server",
            hint = "The homeserver's URL.",
            is_required = true,
            prompt_order = -1,
        )]
        server: Option<Secret>,
    }
}

struct Matrix;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let MatrixSettings { token, room, server } = settings.take_declared()?;
    if !room.trim().starts_with('!') {
        return Err(ValidationError::new("expected the room's id, which starts with `!`")
            .with_hint("find it in the room's advanced settings; an alias does not work")
            .prepend_path("room"));
    }
    let room = utf8_percent_encode(room.trim(), NON_ALPHANUMERIC);
    let path = format!("/_matrix/client/v3/rooms/{room}/send/m.room.message");
    let mut endpoint = Endpoint::from_server(server, &path)?;
    endpoint.set_bearer_auth(&token).at_key("token")?;
    Matrix.into_sink(endpoint, settings)
}

impl Service for Matrix {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (
            &[401],
            "",
            EndpointRejected,
            "The access `token` has expired or was logged out. Get a new one.",
        ),
        (&[403], "", EndpointRejected, NOT_JOINED_HINT),
        (&[400, 404], "room", EndpointRejected, NOT_JOINED_HINT),
    ];

    /// Synapse's default rate limit.
    fn rate_limit(&self) -> Option<Rate> {
        build_rate(10, 50)
    }

    fn build_request(
        &self,
        notification: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let content = notification.render_to_fit(CONTENT_LIMIT.max / 2, |body| {
            let lines = notification.build_message_lines(body);
            let content = json!({
                // `m.notice` does not trigger a notification.
                "msgtype": if notification.severity() == Severity::Debug { "m.notice" } else { "m.text" },
                // Servers that predate `m.mentions` look for `@room` here.
                "body": neutralize_mentions(&PLAIN.render(&lines)),
                "format": "org.matrix.custom.html",
                "formatted_body": MATRIX.render(&lines),
                "m.mentions": {},
            });
            CONTENT_LIMIT.filter_within_limit(content.to_string())
        })?;
        let mut request = endpoint.build_json_post(content);
        *request.method_mut() = Method::PUT;
        *request.uri_mut() =
            endpoint.build_uri_with_path(&format!("/{}", notification.build_idempotency_key()))?;
        Ok(request)
    }

    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        _: Time,
    ) -> Option<Duration> {
        header_delay
            .or_else(|| response.parse_json()["retry_after_ms"].as_u64().map(Duration::from_millis))
    }
}
