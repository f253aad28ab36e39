use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, Time,
    ValidationError, declare_settings, policy::parse_retry_after,
};
use http::{HeaderValue, Request, header::USER_AGENT};
use serde::Deserialize;
use serde_json::json;
use url::{Host, Url};

use crate::{
    SinkResponse,
    endpoint::Endpoint,
    markdown::dialects::{DISCORD, escape_discord_title},
    notification::NotificationContent,
    service::{
        KnownErrorResponse, Service, ServiceSettings, build_rate, parse_seconds, remove_null_fields,
    },
    sink_type::{BuildSinkResult, SinkType},
    text::SizeLimit,
};

pub static TYPE: SinkType = SinkType {
    name: "discord",
    label: "Discord",
    description: "A message in a channel",
    settings: &[SettingsGroup::of::<DiscordSettings>(), SettingsGroup::of::<ServiceSettings>()],
    build_sink,
};

const TITLE_LIMIT: SizeLimit =
    SizeLimit { max: 256, measure_size: |text| escape_discord_title(text).encode_utf16().count() };
const DESCRIPTION_LIMIT: SizeLimit = SizeLimit::utf16(4096);
/// Discord requires the format `DiscordBot (url, version)`, and may block other clients.
const DISCORD_USER_AGENT: &str = concat!("DiscordBot (hookrelay, ", env!("CARGO_PKG_VERSION"), ")");
const INVALID_WEBHOOK_HINT: &str =
    "The webhook was deleted or `url` is incomplete. Copy it again from Discord.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct DiscordSettings {
        #[setting(
            Secret,
            role = Address,
            label = "URL",
            hint = "In Discord: the channel's settings > Integrations > Webhooks > Copy \
                Webhook URL.",
            is_required = true,
        )]
        url: Secret,
    }
}

struct Discord;

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let DiscordSettings { url } = settings.take_declared()?;
    let mut endpoint = Endpoint::from_secret_url(&url)?;
    // A URL without a version selects API v6, whose `retry_after` may be in milliseconds.
    endpoint.uri = endpoint.build_modified_uri(|url| {
        if let Some(id_and_token) = url.path().strip_prefix("/api/webhooks/") {
            url.set_path(&format!("/api/v10/webhooks/{id_and_token}"));
        }
    })?;
    // Without `wait=true`, Discord responds with 204 even for a message that it then drops.
    endpoint.uri = endpoint.build_uri_with_query_param("wait", "true")?;
    endpoint.headers.insert(USER_AGENT, HeaderValue::from_static(DISCORD_USER_AGENT));
    Discord.into_sink(endpoint, settings)
}

impl Service for Discord {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[401, 404], "", EndpointRejected, INVALID_WEBHOOK_HINT),
        (&[400], "webhook_id", EndpointRejected, INVALID_WEBHOOK_HINT),
        (&[400], "forum channel", EndpointRejected, "For a forum, add `?thread_id=…` to `url`."),
        (
            &[400],
            "unknown channel",
            EndpointRejected,
            "The `thread_id` in `url` is not in this channel.",
        ),
        (
            &[400, 403],
            "thread is",
            EndpointRejected,
            "Unlock the thread, or choose another in `url`.",
        ),
    ];

    /// 5 per 12 s. A burst of 5 plus 25 per minute stays within Discord's limit of 30 in any
    /// minute.
    fn rate_limit(&self) -> Option<Rate> {
        build_rate(5, 12)
    }

    fn build_request(
        &self,
        mut content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        content.is_title_link = content.link.as_deref().is_some_and(has_dotted_domain_or_ipv4_host);
        let trailing_link = content.build_link_line().filter(|_| !content.is_title_link);
        let description = content.render_to_fit(DESCRIPTION_LIMIT.max_bytes(), |body| {
            DESCRIPTION_LIMIT
                .filter_within_limit(DISCORD.render(&[body, trailing_link.as_slice()].concat()))
        })?;
        let embed = json!({
            "title": escape_discord_title(&content.format_title(TITLE_LIMIT)),
            "description": Some(description).filter(|text| !text.is_empty()),
            "url": content.link.as_ref().filter(|_| content.is_title_link),
            "color": content.color(),
            "timestamp": content.event_time(),
            "footer": { "text": content.format_provider_source_and_type() },
        });
        Ok(endpoint.build_json_post(json!({
            "username": "hookrelay",
            "embeds": [remove_null_fields(embed)],
            "allowed_mentions": { "parse": [] },
        })))
    }

    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        now: Time,
    ) -> Option<Duration> {
        let get_rate_limit_reset_delay =
            || parse_retry_after(response.get_header("x-ratelimit-reset-after")?, now);
        match response.status {
            // `Retry-After` is rounded up to seconds; `retry_after` in the body is fractional.
            429 => parse_seconds(&response.parse_json()["retry_after"])
                .or(header_delay)
                .or_else(get_rate_limit_reset_delay),
            _ if response.get_header("x-ratelimit-remaining") == Some("0") => {
                get_rate_limit_reset_delay()
            }
            _ => header_delay,
        }
    }
}

/// Whether the host of `link` is an IPv4 address or a valid domain name with a dot. Discord rejects
/// the whole message if the title links to any other host, such as `http://prometheus:9090`.
fn has_dotted_domain_or_ipv4_host(link: &str) -> bool {
    let is_dns_label = |label: &str| {
        (1..64).contains(&label.len())
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    match Url::parse(link).ok().as_ref().and_then(Url::host) {
        Some(Host::Domain(name)) => name.contains('.') && name.split('.').all(is_dns_label),
        host => matches!(host, Some(Host::Ipv4(_))),
    }
}
