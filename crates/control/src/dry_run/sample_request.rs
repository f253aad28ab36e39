//! A user-supplied sample request, completed to match what the provider would send.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use hookrelay_api_types::SampleRequest;
use hookrelay_config::{Config, Source, WILDCARD_SOURCE};
use hookrelay_model::{Json, Payload, Time, ValidationError};
use hookrelay_providers::{Provider, ReceiveOutcome, ReceivedEvent, Request, Verifier};
use http::{HeaderMap, HeaderName, HeaderValue, Method};

/// Rejects a payload whose content type or event type would have to be guessed, because a wrong
/// guess would show or send the wrong event.
fn reject_ambiguous_payload(
    payload: &Payload,
    provider: &Provider,
    now: Time,
) -> Result<(), ValidationError> {
    if payload.content_type().is_none()
        && provider
            .build_sample(now)
            .content_type()
            .is_some_and(|content_type| content_type.ends_with("json"))
        && Json::parse(payload.body.clone()).is_none()
        && let Err(error) = serde_json::from_slice::<serde::de::IgnoredAny>(&payload.body)
    {
        return Err(ValidationError::new(format!("the payload is not valid JSON: {error}"))
            .with_hint(
                "fix the JSON syntax, or set a Content-Type header to send the body unchanged",
            ));
    }
    match provider.event_header() {
        Some(header) if provider.needs_event_header(payload) => {
            Err(ValidationError::new("the event type cannot be determined from the payload")
                .with_hint(format!("set the event name, which {provider:?} sends as `{header}`")))
        }
        _ => Ok(()),
    }
}

fn build_header_map<'a>(
    pairs: impl Iterator<Item = (&'a str, &'a str)>,
) -> Result<HeaderMap, ValidationError> {
    let mut headers = HeaderMap::new();
    for (name, value) in pairs {
        let header = name.parse::<HeaderName>().ok().zip(HeaderValue::from_str(value).ok());
        let append_result = header.and_then(|(name, value)| headers.try_append(name, value).ok());
        append_result.ok_or_else(|| {
            ValidationError::new("a header has an invalid HTTP name or value")
                .prepend_path("headers")
        })?;
    }
    Ok(headers)
}

/// Returns the events that `verifier` extracts from a POST of `payload` to `url`.
pub(crate) fn extract_events(
    verifier: &Verifier,
    payload: &Payload,
    url: &str,
    now: Time,
) -> Result<Vec<ReceivedEvent>, ValidationError> {
    let Payload { headers, query, body } = payload;
    let url = if query.is_empty() { url.into() } else { format!("{url}?{query}") };
    let headers = build_header_map(headers.iter())?;
    let request = Request { method: &Method::POST, url: &url, query, headers: &headers, body };
    match verifier.receive(&request, now) {
        Ok(ReceiveOutcome::Events { events, .. }) => Ok(events),
        Ok(ReceiveOutcome::Handshake(_)) => Err(ValidationError::new(
            "this request is a handshake or an empty batch, so it creates no event",
        )),
        Err(error) => {
            Err(ValidationError::new(format!("the source rejects this request: {error}")))
        }
    }
}

/// Returns the source `name`, or else the wildcard source.
pub(crate) fn find_source<'a>(
    config: &'a Config,
    name: &str,
) -> Result<&'a Arc<Source>, ValidationError> {
    let source = config.sources.get(name).or_else(|| config.sources.get(WILDCARD_SOURCE));
    source.ok_or_else(|| {
        ValidationError::unknown_name("source", name, config.sources.keys().map(String::as_str))
    })
}

/// Returns the unsigned payload, with the headers that `provider` always sends.
pub(crate) fn build_payload(
    request: &SampleRequest,
    source: &Source,
    provider: &Provider,
    now: Time,
) -> Result<Payload, ValidationError> {
    let mut headers: BTreeMap<_, _> = (request.headers.iter())
        .map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim()))
        .collect();
    if let Some(event_name) = &request.event_name {
        let header = provider.event_header().ok_or_else(|| {
            ValidationError::new(format!(
                "{provider:?} sends the event type in the body, not in a header"
            ))
            .with_hint("omit the event name")
        })?;
        headers.insert(header.into(), event_name.trim());
    }
    let headers = headers.iter().map(|(name, value)| (name.as_str(), *value));
    build_header_map(headers.clone())?;
    let mut payload = Payload { headers: headers.collect(), ..Payload::default() };

    match decode_body(request)? {
        None if request.event_name.is_some() => {
            return Err(ValidationError::new(
                "an event name requires a payload of that event type",
            ));
        }
        None => {
            let sample = provider.build_sample(now);
            for (name, value) in sample.headers.iter() {
                if payload.headers.get(name).is_none() {
                    payload.headers.push(name, value);
                }
            }
            payload.body = sample.body;
        }
        Some(body) if body.len() > source.max_body_bytes => {
            return Err(ValidationError::new("the payload exceeds the source's `max_body`"));
        }
        Some(body) => {
            payload.body = body.into();
            reject_ambiguous_payload(&payload, provider, now)?;
        }
    }
    let mut payload = provider.add_default_headers(payload, now);
    // Editors add a trailing newline, which would become part of the form's last value.
    if payload
        .content_type()
        .is_some_and(|content_type| content_type.contains("x-www-form-urlencoded"))
    {
        payload.body.truncate(payload.body.trim_ascii_end().len());
    }
    Ok(payload)
}

fn decode_body(request: &SampleRequest) -> Result<Option<Vec<u8>>, ValidationError> {
    match (&request.body, &request.body_base64) {
        (Some(_), Some(_)) => Err(ValidationError::new("provide `body` or `bodyBase64`, not both")),
        (None, Some(body_base64)) => (BASE64_STANDARD.decode(body_base64).map(Some))
            .map_err(|_| ValidationError::new("not base64").prepend_path("bodyBase64")),
        (text, None) => Ok(text.clone().map(String::into_bytes)),
    }
}
