//! The interface between the relay and the sink types.

use std::time::Duration;

use bytes::Bytes;
use hookrelay_model::{
    DeliveryId, Description, EventId, Payload, Rate, ResponseClass, Secret, Time, ValidationError,
    policy::parse_retry_after,
};
use http::HeaderMap;
use url::Url;

pub trait Sink: Send + Sync {
    fn capabilities(&self) -> SinkCapabilities;

    /// An error makes the delivery dead, so event content must never cause one.
    fn render(&self, message: &Message<'_>) -> Result<Outbound, ValidationError>;

    fn classify(&self, response: &SinkResponse, now: Time) -> Classification {
        Classification::from_http_response(response, now)
    }

    fn connection(&self) -> &ConnectionSettings {
        const DEFAULT_CONNECTION: &ConnectionSettings =
            &ConnectionSettings { tls: None, oauth2: None, header_names: Vec::new() };
        DEFAULT_CONNECTION
    }

    /// Returns every credential in the settings, including those inside URLs. The relay redacts
    /// them from everything that it records or displays.
    fn secrets(&self) -> &[Secret];

    /// The name of the signature header, which is masked wherever a request is displayed.
    fn signature_header(&self) -> Option<&http::HeaderName> {
        None
    }

    /// Returns a hint that tells the user how to correct the error in the response.
    fn get_hint(&self, _response: &SinkResponse) -> Option<&'static str> {
        None
    }
}

/// Properties of a sink type that affect routing and scheduling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SinkCapabilities {
    /// Sends the payload unchanged: it receives record-only events, and needs no rendered body.
    pub sends_raw_payload: bool,
    /// Uses [`Description::body`].
    pub reads_description_body: bool,
    /// Accepts a route's `payload` template.
    pub accepts_payload_template: bool,
    /// Sends notifications to people. By default they are sent one at a time, in order.
    pub is_notification: bool,
    /// Several events may be combined into one digest.
    pub supports_digests: bool,
    /// The service's rate limit.
    pub rate: Option<Rate>,
    /// The request timeout, if it differs from the default of 15 seconds.
    pub timeout: Option<Duration>,
}

/// The input for rendering one delivery attempt.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub delivery_id: DeliveryId,
    pub event_id: EventId,
    /// The id that the provider assigned to the event.
    pub provider_event_id: Option<&'a str>,
    pub source_name: &'a str,
    pub provider_name: &'a str,
    pub sink_name: &'a str,
    /// Its `time` is always set.
    pub description: &'a Description,
    pub payload: &'a Payload,
    /// Whether a raw webhook forwards the payload header with this name.
    pub forwards_header: &'a (dyn Fn(&str) -> bool + Sync),
    /// The JSON rendered by the route's `payload` template, sent instead of the payload.
    pub templated_payload: Option<&'a Bytes>,
    /// The attempt number, starting at 1.
    pub attempt_number: u32,
    /// The number of times that the delivery has been replayed.
    pub generation: u32,
    pub now: Time,
}

impl<'a> Message<'a> {
    /// Creates the first attempt of a message that the relay generates, such as an alert or a test.
    pub fn from_relay(
        event_id: EventId,
        sink_name: &'a str,
        description: &'a Description,
        payload: &'a Payload,
        now: Time,
    ) -> Self {
        Self {
            delivery_id: event_id.delivery_id(0),
            event_id,
            provider_event_id: None,
            source_name: "hookrelay",
            provider_name: "hookrelay",
            sink_name,
            description,
            payload,
            forwards_header: &|_| false,
            templated_payload: None,
            attempt_number: 1,
            generation: 0,
            now,
        }
    }

    /// Returns the event's time, clamped to the years 1970 to 9999 that every service and format
    /// supports.
    pub(crate) fn event_time(&self) -> Time {
        const START_OF_YEAR_9999_MS: i64 = 253_370_764_800_000;
        Time(self.description.time.unwrap_or(self.now).0.clamp(0, START_OF_YEAR_9999_MS))
    }
}

pub enum Outbound {
    /// Its URI is absolute and has no user or password. The transport adds `Host`,
    /// `Content-Length`, an OAuth2 token, and a `User-Agent` if there is none.
    Http(http::Request<Bytes>),
    Email(OutboundEmail),
    /// The text of a log line.
    Log(String),
}

pub struct OutboundEmail {
    pub server: MailServer,
    pub from: String,
    pub to: Vec<String>,
    /// Whether a temporary rejection of one recipient, such as greylisting, postpones the email for
    /// all recipients.
    pub requires_all_recipients: bool,
    /// The complete message with CRLF line endings, before dot-stuffing.
    pub data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MailServer {
    pub host: String,
    pub port: u16,
    pub security: MailSecurity,
    /// The user name and the password.
    pub credentials: Option<(String, Secret)>,
    /// The host name to send in EHLO, in ASCII. If it is `None`, the transport chooses one.
    pub ehlo_name: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MailSecurity {
    Tls,
    /// STARTTLS is mandatory, never opportunistic.
    StartTls,
    Plain,
}

/// The settings that the transport applies to every request of a sink.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ConnectionSettings {
    pub tls: Option<SinkTlsConfig>,
    pub oauth2: Option<OAuth2>,
    /// The header names that the operator configured, in their original case. `HeaderName` is
    /// always lowercase.
    pub header_names: Vec<String>,
}

/// All values are PEM-encoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SinkTlsConfig {
    /// CA certificates that replace the system's root certificates.
    pub ca_pem: Option<String>,
    /// A client certificate chain and its private key.
    pub client_identity: Option<(String, Secret)>,
}

/// Settings of the OAuth2 client credentials grant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OAuth2 {
    pub token_url: Url,
    pub client_id: String,
    pub client_secret: Secret,
    /// Additional form fields, such as `scope` and `audience`.
    pub params: Vec<(String, String)>,
    /// Whether the id and secret are sent in the form body instead of a Basic header.
    pub credentials_in_body: bool,
}

/// An HTTP or SMTP response.
#[derive(Clone, Debug, Default)]
pub struct SinkResponse {
    pub status: u16,
    pub headers: HeaderMap,
    /// The first 64 KiB at most.
    pub body: Bytes,
    /// The recipients that a mail server refused while it accepted the message for the others.
    pub partial_failure: Option<String>,
    /// Whether a mail server refused before it got the message, which therefore is not the cause.
    pub is_before_message_data: bool,
}

impl SinkResponse {
    /// Returns `Null` if the body is not JSON.
    pub fn parse_json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    pub(crate) fn body_contains(&self, lowercase_text: &str) -> bool {
        String::from_utf8_lossy(&self.body).to_ascii_lowercase().contains(lowercase_text)
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

/// How a sink interprets a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Classification {
    pub response_class: ResponseClass,
    /// The delay that the service requested. After a success, it applies to the whole destination
    /// queue.
    pub retry_after: Option<Duration>,
}

impl Classification {
    pub fn from_http_response(response: &SinkResponse, now: Time) -> Self {
        let delay =
            response.get_header("retry-after").and_then(|value| parse_retry_after(value, now));
        let response_class = ResponseClass::from_status(response.status);
        // On a 202, `Retry-After` says when to poll for the result, not when to send again.
        Self {
            response_class,
            retry_after: delay.filter(|_| response_class != ResponseClass::Delivered),
        }
    }
}

impl From<ResponseClass> for Classification {
    fn from(response_class: ResponseClass) -> Self {
        Self { response_class, retry_after: None }
    }
}
