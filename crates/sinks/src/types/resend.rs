use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    Rate,
    ResponseClass::{Busy, EndpointRejected, Throttled},
    Secret, SettingsGroup, SettingsReader, Time, ValidationError, declare_settings, hash_parts,
};
use http::{HeaderValue, Request};
use serde::Deserialize;
use serde_json::json;

use crate::{
    SinkResponse,
    email::{AddressSettings, Addresses, EmailContent},
    endpoint::{Endpoint, ServerSettings},
    notification::NotificationContent,
    service::{KnownErrorResponse, Service, ServiceSettings, build_rate},
    sink_type::{BuildSinkResult, SinkType},
    validation::AtKey,
};

pub static TYPE: SinkType = SinkType {
    name: "resend",
    label: "Email by Resend",
    description: "Through Resend's API",
    settings: &[
        SettingsGroup::of::<ResendSettings>(),
        SettingsGroup::of::<AddressSettings>(),
        SettingsGroup::of::<ServerSettings>(),
        SettingsGroup::of::<ServiceSettings>(),
    ],
    build_sink,
};

const MAX_RECIPIENTS: usize = 50;
const QUOTA_ERROR_NAME: &str = "quota_exceeded";
const INVALID_KEY_HINT: &str = "Set `token` to an API key with sending access.";

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    struct ResendSettings {
        #[setting(
            Secret,
            label = "API key",
            hint = "In Resend: API Keys. The sender's domain must be verified there.",
            is_required = true,
        )]
        token: Secret,
    }
}

struct Resend(Addresses);

fn build_sink(settings: &mut SettingsReader) -> BuildSinkResult {
    let ResendSettings { token } = settings.take_declared()?;
    let addresses = Addresses::from_settings(settings, MAX_RECIPIENTS)?;
    let mut endpoint =
        Endpoint::from_server_setting(settings, "https://api.resend.com", "/emails")?;
    endpoint.set_bearer_auth(&token).at_key("token")?;
    Resend(addresses).into_sink(endpoint, settings)
}

impl Service for Resend {
    const KNOWN_ERRORS: &[KnownErrorResponse] = &[
        (&[400, 401, 403], "api key", EndpointRejected, INVALID_KEY_HINT),
        (&[401], "", EndpointRejected, INVALID_KEY_HINT),
        (&[403], "", EndpointRejected, "Verify the domain of `from` in Resend."),
        (&[400, 422], "`from`", EndpointRejected, "Resend does not accept the address in `from`."),
        (&[400, 422], "`to`", EndpointRejected, "Resend does not accept an address in `to`."),
        (
            &[409],
            "concurrent_idempotent_requests",
            Busy,
            "An earlier attempt is still in progress.",
        ),
        (
            &[429],
            QUOTA_ERROR_NAME,
            Throttled,
            "The plan's email quota is exhausted. Raise it, or use a `digest`.",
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
        let email = EmailContent::new(&content)?;
        let mut request = endpoint.build_json_post(json!({
            "from": self.0.from.to_string(),
            "to": self.0.to.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "subject": email.subject,
            "text": email.text,
            "html": email.html,
            "headers": { "Auto-Submitted": "auto-generated" },
        }));
        // Resend rejects a reused key with a different body, for example after `from` or a template
        // changes.
        let body_hash = hex::encode(&hash_parts(&[request.body()])[..8]);
        let idempotency_key =
            HeaderValue::try_from(format!("{}-{body_hash}", content.build_idempotency_key()));
        let idempotency_key =
            idempotency_key.map_err(|error| ValidationError::new(error.to_string()))?;
        request.headers_mut().insert("idempotency-key", idempotency_key);
        Ok(request)
    }

    fn get_retry_delay(
        &self,
        response: &SinkResponse,
        header_delay: Option<Duration>,
        _: Time,
    ) -> Option<Duration> {
        header_delay.max(response.body_contains(QUOTA_ERROR_NAME).then(|| Duration::from_hours(1)))
    }
}
