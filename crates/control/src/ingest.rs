//! `/ingest`: an application submits a destination URL and a payload for delivery.

use std::sync::Arc;

use bytes::Bytes;
use hookrelay_api_types::{IngestEventInput, IngestResponse, IngestResult};
use hookrelay_engine::{IngestError, IngestIntake, IngestRequest, run_cpu_bound};
use hookrelay_model::{Grant, ValidationError};

use crate::{authorization::principal::Principal, error::Error, json::parse_json};

const MAX_EVENTS_PER_REQUEST: usize = 10_000;
const MAX_URL_BYTES: usize = 8192;
const MAX_TEXT_FIELD_BYTES: usize = 256;

pub struct IngestApi {
    pub(crate) ingest_intake: Arc<IngestIntake>,
}

impl IngestApi {
    /// `body` is one JSON event or an array of events. An array is committed atomically.
    /// `idempotency_key` is the value of the `Idempotency-Key` header. It provides the id of each
    /// event that has no `id`.
    pub async fn ingest_events(
        &self,
        principal: &Principal,
        body: &[u8],
        idempotency_key: Option<&[u8]>,
    ) -> Result<IngestResponse, Error> {
        principal.require_grant(Grant::Send)?;
        let idempotency_key = idempotency_key.map(parse_idempotency_key).transpose()?;
        let body = body.trim_prefix("\u{feff}".as_bytes());
        let is_array = body.trim_ascii_start().starts_with(b"[");
        let add_index_to_path = |error: ValidationError, index: usize| match is_array {
            true => error.prepend_path(index.to_string()),
            false => error,
        };
        let inputs = run_cpu_bound(body.len(), || match is_array {
            true => parse_event_array(body),
            false => Ok(vec![parse_json(body)?]),
        })?;
        let validate_indexed_event =
            |(index, input)| validate_event(input).map_err(|error| add_index_to_path(error, index));
        let mut events = inputs
            .into_iter()
            .enumerate()
            .map(validate_indexed_event)
            .collect::<Result<Vec<_>, _>>()?;
        if let Some(key) = idempotency_key {
            for (index, event) in events.iter_mut().enumerate() {
                event.id.get_or_insert_with(|| {
                    if is_array { format!("{key}:{index}") } else { key.into() }
                });
            }
        }

        let outcomes = self.ingest_intake.ingest_requests(&principal.name, &events).await.map_err(
            |error| match error {
                IngestError::Invalid(index, error) => add_index_to_path(error, index).into(),
                IngestError::Conflict(index) => Error::Conflict(
                    add_index_to_path(
                        ValidationError::new(error.to_string()).prepend_path("id"),
                        index,
                    )
                    .to_string(),
                ),
                IngestError::Store(error) => error.into(),
            },
        )?;
        let mut results = events.into_iter().zip(outcomes).map(|(event, outcome)| IngestResult {
            id: event.id.unwrap_or_else(|| outcome.event_id.to_string()),
            event_id: outcome.event_id,
            status: outcome.existing_status.unwrap_or("queued").into(),
            duplicate: outcome.existing_status.is_some(),
        });
        Ok((!is_array)
            .then(|| results.next())
            .flatten()
            .map_or_else(|| IngestResponse::Many(results.collect()), IngestResponse::One))
    }
}

fn parse_event_array(body: &[u8]) -> Result<Vec<IngestEventInput<'_>>, ValidationError> {
    // Count the elements without allocating, so that an oversized array is rejected cheaply.
    let event_count = parse_json::<Vec<serde::de::IgnoredAny>>(body)?.len();
    if !(1..=MAX_EVENTS_PER_REQUEST).contains(&event_count) {
        return Err(ValidationError::new(format!(
            "an array must contain 1 to {MAX_EVENTS_PER_REQUEST} events, not {event_count}"
        )));
    }
    parse_json(body)
}

fn validate_event(input: IngestEventInput<'_>) -> Result<IngestRequest, ValidationError> {
    let IngestEventInput { url, secret, payload, id, event_type, tag, signature } = input;
    if url.len() > MAX_URL_BYTES {
        return Err(
            ValidationError::new(format!("longer than {MAX_URL_BYTES} bytes")).prepend_path("url")
        );
    }
    let url = url
        .parse()
        .map_err(|error| ValidationError::new(format!("not a URL: {error}")).prepend_path("url"))?;
    for (field_name, text) in [("id", &id), ("type", &event_type), ("tag", &tag)] {
        if let Some(text) = text {
            validate_text_field(field_name, text)?;
        }
    }
    // Copy the payload, so that it does not keep the whole request body in memory.
    let payload = Bytes::copy_from_slice(payload.get().as_bytes());
    Ok(IngestRequest { url, secret, signature, payload, id, event_type, tag })
}

fn parse_idempotency_key(header_value: &[u8]) -> Result<&str, ValidationError> {
    const HEADER_NAME: &str = "Idempotency-Key";
    let key = str::from_utf8(header_value)
        .map_err(|_| ValidationError::new("must be UTF-8").prepend_path(HEADER_NAME))?;
    validate_text_field(HEADER_NAME, key).map(|()| key)
}

fn validate_text_field(field_name: &str, text: &str) -> Result<(), ValidationError> {
    if (1..=MAX_TEXT_FIELD_BYTES).contains(&text.len()) && !text.contains(char::is_control) {
        return Ok(());
    }
    let message = format!("must be 1 to {MAX_TEXT_FIELD_BYTES} bytes, without control characters");
    Err(ValidationError::new(message).prepend_path(field_name))
}
