use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass::EndpointRejected, Secret, SettingsGroup, SettingsReader, Severity, Time,
    ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::json;

use crate::{
    SinkResponse,
    endpoint::{Endpoint, ServerSettings},
    markdown::dialects::PLAIN,
    notification::{NAME_LIMIT, NotificationContent},
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate, remove_null_fields},
    sink_type::{BuildSinkResult, SinkType},
    text::{SizeLimit, truncate_to_line},
};

pub static TYPE: SinkType = SinkType {
    name: "pagerduty",
    label: "PagerDuty",
    description: "An alert for whoever is on call",
    settings: &[
        SettingsGroup::of::<PagerDuty>(),
        SettingsGroup::of::<ServerSettings>(),
        SettingsGroup::of::<ServiceSettings>(),
    ],
    build_sink,
};

const SUMMARY_LIMIT: SizeLimit = SizeLimit::bytes(1024);
/// Keeps the event well below PagerDuty's limit of 512 KB, even after JSON escaping.
const DETAILS_LIMIT: SizeLimit = SizeLimit::bytes(32_000);
const INVALID_KEY_HINT: &str = "Set `routing_key` to the key of an Events API v2 integration.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct PagerDuty {
        #[setting(
            Secret,
            label = "Routing key",
            hint = "In PagerDuty: a service > Integrations > Events API v2. Every event \
                triggers an alert.",
            is_required = true,
        )]
        routing_key: Secret,
    }
}

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let PagerDuty { routing_key } = settings.take_declared()?;
    let default_server = "https://events.pagerduty.com";
    let mut endpoint = Endpoint::from_server_setting(settings, default_server, "/v2/enqueue")?;
    PagerDuty { routing_key: endpoint.redaction_list.add_trimmed(&routing_key) }
        .into_sink(endpoint, settings)
}

impl Service for PagerDuty {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[400], "routing key", EndpointRejected, INVALID_KEY_HINT),
        (&[400], "routing_key", EndpointRejected, INVALID_KEY_HINT),
    ];
    /// Each event is its own alert.
    const SUPPORTS_DIGESTS: bool = false;

    fn rate_limit(&self) -> Option<Rate> {
        build_rate(2, 1)
    }

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError> {
        let message = content.message;
        let links = content
            .link
            .iter()
            .map(|link| json!({ "href": link, "text": content.format_link_label() }));
        let class = truncate_to_line(&message.description.event_type, NAME_LIMIT);
        Ok(endpoint.build_json_post(json!({
            "routing_key": self.routing_key.expose(),
            "event_action": "trigger",
            "dedup_key": content.build_idempotency_key(),
            "client": "hookrelay",
            "links": links.collect::<Vec<_>>(),
            "payload": remove_null_fields(json!({
                "summary": content.format_title(SUMMARY_LIMIT),
                "source": truncate_to_line(message.source_name, NAME_LIMIT),
                "severity": content.severity().max(Severity::Info),
                "timestamp": content.event_time(),
                "component": message.provider_name,
                "class": Some(class).filter(|class| !class.is_empty()),
                "custom_details": { "body": content.render_body(&PLAIN, DETAILS_LIMIT)?, "event": message.event_id },
            })),
        })))
    }

    /// PagerDuty sends no `Retry-After`, and its rate limit is per minute.
    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        _: Time,
    ) -> Option<Duration> {
        header_delay.or((response.status == 429).then(|| Duration::from_mins(1)))
    }
}
