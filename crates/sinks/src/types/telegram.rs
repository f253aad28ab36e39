use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    BoundedU32, Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, Time,
    ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    SinkResponse,
    endpoint::{Endpoint, ServerSettings},
    markdown::dialects::TELEGRAM,
    notification::NotificationContent,
    service::{
        KnownErrorResponse, Service, ServiceSettings, build_rate, parse_seconds, remove_null_fields,
    },
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
    validation::is_url_safe_name,
};

pub static TYPE: SinkType = SinkType {
    name: "telegram",
    label: "Telegram",
    description: "A message from your bot",
    settings: &[
        SettingsGroup::of::<TelegramSettings>(),
        SettingsGroup::of::<ServerSettings>(),
        SettingsGroup::of::<ServiceSettings>(),
    ],
    build_sink,
};

const TEXT_LIMIT: SizeLimit = SizeLimit::utf16(4096);
/// Telegram ignores entities beyond this count, and rejects a message whose links exceed about
/// 9,500 bytes.
const MAX_ENTITIES: usize = 100;
const MAX_MARKUP_BYTES: usize = 8000;
const NO_PERMISSION_HINT: &str =
    "Add the bot to the chat and let it post, or send it /start yourself.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct TelegramSettings {
        #[setting(
            Secret,
            label = "Token",
            hint = "Send /newbot to @BotFather for a token.",
            is_required = true,
        )]
        token: Secret,
        #[setting(
            Readable,
            label = "Chat",
            hint = "A channel's @name, or a number: write to the bot, then read it at \
                https://api.telegram.org/bot<token>/getUpdates.",
            is_required = true,
        )]
        #[schemars(extend("type" = ["integer", "string"]))]
        chat_id: Value,
        #[setting(Readable)]
        thread_id: Option<BoundedU32<0, { u32::MAX }>>,
    }
}

struct Telegram {
    chat_id: String,
    thread_id: Option<u32>,
}

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let telegram_settings: TelegramSettings = settings.take_declared()?;
    let token = telegram_settings.token.expose().trim();
    let token =
        token.strip_prefix("bot").filter(|unprefixed| unprefixed.contains(':')).unwrap_or(token);
    if !token.split(':').all(is_url_safe_name) {
        return Err(ValidationError::new("not a valid bot token")
            .with_hint("copy it from BotFather")
            .prepend_path("token"));
    }
    let chat_id = telegram_settings
        .chat_id
        .as_str()
        .map_or(telegram_settings.chat_id.to_string(), |id| id.trim().into());
    if chat_id.parse::<i64>().is_err() && !chat_id.strip_prefix('@').is_some_and(is_url_safe_name) {
        return Err(ValidationError::new("expected a number, or a channel's `@name`")
            .prepend_path("chat_id"));
    }
    let path = format!("/bot{token}/sendMessage");
    let mut endpoint = Endpoint::from_server_setting(settings, "https://api.telegram.org", &path)?;
    endpoint.redaction_list.add(token);
    endpoint.redaction_list.add(token.rsplit(':').next().unwrap_or(token));
    Telegram { chat_id, thread_id: telegram_settings.thread_id.map(|id| id.0) }
        .into_sink(endpoint, settings)
}

impl Service for Telegram {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[401, 404], "", EndpointRejected, "Check `token` against the one that BotFather shows."),
        (
            &[400],
            "migrate_to_chat_id",
            EndpointRejected,
            "Set `chat_id` to the new id in this response.",
        ),
        (
            &[400],
            "chat not found",
            EndpointRejected,
            "Check `chat_id`, and that the bot is in that chat.",
        ),
        (&[400], "thread not found", EndpointRejected, "Check `thread_id`."),
        (&[400], "topic_closed", EndpointRejected, "Reopen the topic, or set another `thread_id`."),
        (&[400], "rights", EndpointRejected, NO_PERMISSION_HINT),
        (&[403], "", EndpointRejected, NO_PERMISSION_HINT),
    ];

    /// Groups and channels allow 20 messages per minute; private chats allow one per second.
    fn rate_limit(&self) -> Option<Rate> {
        build_rate(1, if self.chat_id.starts_with(['-', '@']) { 3 } else { 1 })
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let text = content.render_to_fit(TEXT_LIMIT.max_bytes(), |body| {
            Some(TELEGRAM.render(&content.build_message_lines(body)))
                .filter(|html| is_within_limits(html))
        })?;
        Ok(endpoint.build_json_post(remove_null_fields(json!({
            "chat_id": self.chat_id,
            "message_thread_id": self.thread_id,
            "text": text,
            "parse_mode": "HTML",
            "link_preview_options": { "is_disabled": true },
        }))))
    }

    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        _: Time,
    ) -> Option<Duration> {
        parse_seconds(&response.parse_json()["parameters"]["retry_after"]).or(header_delay)
    }
}

/// Tags do not count towards the text limit. `<` and `>` occur only in tags, so splitting on them
/// alternates between text and tags.
fn is_within_limits(html: &str) -> bool {
    let text: String = html.split(['<', '>']).step_by(2).collect();
    TEXT_LIMIT.is_within_limit(&text)
        && html.matches("</").count() <= MAX_ENTITIES
        && html.len() - text.len() <= MAX_MARKUP_BYTES
}
