//! Shared behaviour of the HTTP-based chat, push and email services.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use bytes::Bytes;
use hookrelay_model::{
    Rate, ResponseClass, Secret, SettingsReader, Time, ValidationError, declare_settings,
};
use http::Request;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    Classification, ConnectionSettings, Message, Outbound, Sink, SinkCapabilities, SinkResponse,
    endpoint::Endpoint, notification::NotificationContent, sink_type::BuildSinkResult,
    tls::TlsSettings,
};

/// `(statuses, body_substring, response_class, hint)`. A response matches if it has one of
/// `statuses` and its lowercased body contains `body_substring`. An empty `body_substring` matches
/// any body.
pub type KnownErrorResponse = (&'static [u16], &'static str, ResponseClass, &'static str);

declare_settings! {
    /// The settings that [`Service::into_sink`] takes.
    #[derive(Deserialize, schemars::JsonSchema)]
    pub struct ServiceSettings {
        #[setting(Secret)]
        tls: Option<TlsSettings>,
    }
}

pub trait Service: Send + Sync + Sized + 'static {
    /// The first match wins. Other responses are classified by their HTTP status.
    const KNOWN_ERRORS: &[KnownErrorResponse];
    const SUPPORTS_DIGESTS: bool = true;

    fn rate_limit(&self) -> Option<Rate>;

    fn build_request(
        &self,
        content: NotificationContent<'_>,
        endpoint: &Endpoint,
    ) -> Result<Request<Bytes>, ValidationError>;

    /// Returns the delay before the next request. `retry_after` is the parsed `Retry-After` header.
    fn get_retry_delay(
        &self,
        _response: &SinkResponse,
        retry_after: Option<Duration>,
        _now: Time,
    ) -> Option<Duration> {
        retry_after
    }

    fn match_known_error(&self, response: &SinkResponse) -> Option<KnownErrorResponse> {
        find_known_error(Self::KNOWN_ERRORS, response)
    }

    /// Builds the sink. Also reads the `tls` setting, since any service may be self-hosted or
    /// behind a proxy.
    fn into_sink(self, mut endpoint: Endpoint, settings: &mut SettingsReader) -> BuildSinkResult {
        endpoint.configure_tls(settings.take_declared::<ServiceSettings>()?.tls)?;
        Ok(Arc::new(ServiceSink { service: self, endpoint }))
    }
}

pub fn find_known_error(
    known_errors: &[KnownErrorResponse],
    response: &SinkResponse,
) -> Option<KnownErrorResponse> {
    let is_match = |(statuses, body_substring, ..): &&KnownErrorResponse| {
        statuses.contains(&response.status) && response.body_contains(body_substring)
    };
    known_errors.iter().find(is_match).copied()
}

/// Returns a rate of `request_count` requests per `period_seconds`, with a burst of
/// `request_count`.
pub fn build_rate(request_count: u32, period_seconds: u64) -> Option<Rate> {
    Some(Rate {
        count: NonZeroU32::new(request_count)?,
        period: Duration::from_secs(period_seconds),
    })
}

pub fn build_notification_capabilities(rate: Option<Rate>) -> SinkCapabilities {
    SinkCapabilities {
        reads_description_body: true,
        is_notification: true,
        supports_digests: true,
        rate,
        ..SinkCapabilities::default()
    }
}

/// Removes the null fields of `object`, which some services reject.
pub fn remove_null_fields(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

pub fn parse_seconds(value: &Value) -> Option<Duration> {
    Duration::try_from_secs_f64(value.as_f64()?).ok()
}

struct ServiceSink<S> {
    service: S,
    endpoint: Endpoint,
}

impl<S: Service> Sink for ServiceSink<S> {
    fn capabilities(&self) -> SinkCapabilities {
        SinkCapabilities {
            supports_digests: S::SUPPORTS_DIGESTS,
            ..build_notification_capabilities(self.service.rate_limit())
        }
    }

    fn render(&self, message: &Message<'_>) -> Result<Outbound, ValidationError> {
        self.service
            .build_request(NotificationContent::new(message), &self.endpoint)
            .map(Outbound::Http)
    }

    fn classify(&self, response: &SinkResponse, now: Time) -> Classification {
        let http_classification = Classification::from_http_response(response, now);
        Classification {
            response_class: self
                .service
                .match_known_error(response)
                .map_or(http_classification.response_class, |(_, _, response_class, _)| {
                    response_class
                }),
            retry_after: self.service.get_retry_delay(
                response,
                http_classification.retry_after,
                now,
            ),
        }
    }

    fn connection(&self) -> &ConnectionSettings {
        &self.endpoint.connection
    }

    fn secrets(&self) -> &[Secret] {
        self.endpoint.redaction_list.as_slice()
    }

    fn get_hint(&self, response: &SinkResponse) -> Option<&'static str> {
        let default_hint = match response.status {
            300..=399 | 404 | 405 => Some("Check the address in `url` or `server`."),
            429 => Some("The service's rate limit was exceeded. Lower `rate`, or use a `digest`."),
            _ => None,
        };
        self.service.match_known_error(response).map(|(.., hint)| hint).or(default_hint)
    }
}
