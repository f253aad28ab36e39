//! The `webhook` sink. Deliveries from `/ingest` also use it.

mod auth;
mod cloudevents;
mod headers;
mod settings;
mod signature;

use bytes::Bytes;
use hookrelay_model::{ResponseClass, Secret, Time, ValidationError, hmac::HmacSigner};
use http::{HeaderMap, HeaderValue, Method, Request, header::CONTENT_TYPE};
use url::Url;

pub(crate) use settings::TYPE;
pub use signature::Signature;

use crate::{
    Classification, ConnectionSettings, Message, Outbound, Sink, SinkCapabilities, SinkResponse,
    endpoint::Endpoint, validation::AtKey,
};

/// Enough for the delivery, signature, provider and transport headers, so that the map rarely
/// reallocates.
const INITIAL_HEADER_CAPACITY: usize = 24;

pub struct Webhook {
    endpoint: Endpoint,
    method: Method,
    format: Format,
    signer: Option<HmacSigner>,
    /// Statuses that count as delivered, in addition to 2xx.
    success_statuses: Vec<u16>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Raw,
    CloudEvents,
}

impl Webhook {
    /// Creates a sink that POSTs the raw payload to `url`. `user:password@` becomes Basic
    /// authentication.
    pub fn from_url(
        url: &Url,
        signature: &Signature,
        secrets: &[Secret],
    ) -> Result<Self, ValidationError> {
        let mut endpoint = Endpoint::new(url.clone()).at_key("url")?;
        secrets.iter().for_each(|secret| endpoint.redaction_list.add(secret.expose()));
        endpoint.connection.header_names = signature.list_header_names();
        Ok(Self {
            endpoint,
            method: Method::POST,
            format: Format::Raw,
            signer: signature.build_signer(secrets)?,
            success_statuses: Vec::new(),
        })
    }

    /// Returns the body and its content type. The type is `None` if the original payload is sent.
    fn build_body(&self, message: &Message<'_>) -> (Bytes, Option<&'static str>) {
        match (self.format, message.templated_payload) {
            // Many servers and proxies reject a GET request with a body.
            _ if self.method == Method::GET => (Bytes::new(), Some("text/plain")),
            (Format::CloudEvents, _) => {
                (cloudevents::build_envelope(message), Some(cloudevents::CONTENT_TYPE))
            }
            (Format::Raw, Some(json)) => (json.clone(), Some("application/json")),
            (Format::Raw, None) => (message.payload.body.clone(), None),
        }
    }
}

impl Sink for Webhook {
    fn capabilities(&self) -> SinkCapabilities {
        let is_raw = self.format == Format::Raw;
        SinkCapabilities {
            sends_raw_payload: is_raw,
            accepts_payload_template: is_raw,
            reads_description_body: !is_raw,
            ..SinkCapabilities::default()
        }
    }

    fn render(&self, message: &Message<'_>) -> Result<Outbound, ValidationError> {
        let (body, content_type) = self.build_body(message);
        let delivery_id = message.delivery_id.to_string();

        // Each step overwrites the previous ones, so the untrusted forwarded headers come first.
        let mut headers =
            HeaderMap::with_capacity(INITIAL_HEADER_CAPACITY + self.endpoint.headers.len());
        if self.format == Format::Raw {
            headers::forward_payload_headers(message, content_type.is_none(), &mut headers);
        }
        if let Some(content_type) = content_type {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        }
        for (name, value) in &self.endpoint.headers {
            headers.insert(name, value.clone());
        }
        headers::insert_delivery_headers(message, &delivery_id, &mut headers);
        if let Some(signer) = &self.signer {
            signer.sign(&delivery_id, &body, message.now, &mut headers);
        }

        let mut request = Request::new(body);
        *request.method_mut() = self.method.clone();
        *request.uri_mut() = self.endpoint.uri.clone();
        *request.headers_mut() = headers;
        Ok(Outbound::Http(request))
    }

    fn classify(&self, response: &SinkResponse, now: Time) -> Classification {
        if self.success_statuses.contains(&response.status) {
            return ResponseClass::Delivered.into();
        }
        Classification::from_http_response(response, now)
    }

    fn connection(&self) -> &ConnectionSettings {
        &self.endpoint.connection
    }

    fn secrets(&self) -> &[Secret] {
        self.endpoint.redaction_list.as_slice()
    }

    fn signature_header(&self) -> Option<&http::HeaderName> {
        self.signer.as_ref().map(|signer| &signer.scheme().header)
    }

    fn get_hint(&self, response: &SinkResponse) -> Option<&'static str> {
        Some(match response.status {
            300..=399 => "Redirects are not followed. Set `url` to the final address.",
            401 | 403 => "Check `auth`, and that the receiver has this `secret` and `signature`.",
            404 | 410 => "Check the path in `url`.",
            405 => "The receiver requires a different `method`.",
            409 => "If the receiver returns 409 for a duplicate, set `success = [409]`.",
            413 => "Raise the receiver's size limit, or send less with a `payload` template.",
            415 => "The receiver requires a different content type. See `format` and `payload`.",
            _ => return None,
        })
    }
}
