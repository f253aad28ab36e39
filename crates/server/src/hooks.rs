//! `/hooks/{name}` and `/hook/{provider}/{slug}`.

use std::{borrow::Cow, net::IpAddr, sync::Arc};

use hookrelay_api_types::ErrorCode;
use hookrelay_engine::{
    AcceptedEvent, Clock, DefinitionSync, Quarantine, RawRequest, RequestHead, Signals,
    WebhookError, WebhookIntake,
    admission::{AdmissionError, RequestOrigin, admit_request},
};
use hookrelay_model::{EventId, Signal, SignalCode};
use hookrelay_providers::{ReceiveError, ReceiveOutcome, Verifier};
use hookrelay_registry::{CompiledSource, Snapshot, SourceSelector, metrics::IntakeResult};
use http::{Request, StatusCode, header};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;
use serde::Serialize;

use crate::{
    basic_challenges::BasicChallenges,
    body::BodyReader,
    client_ip::resolve_client_ip,
    response::{self, ApiError, Response},
    source_propagation::wait_for_source,
};

const BASIC_CHALLENGE: &str = r#"Basic realm="hookrelay", charset="UTF-8""#;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AcceptedResponse {
    ok: bool,
    /// For a batch, the id of the first event.
    event_id: Option<ResponseEventId>,
    #[serde(rename = "queued")]
    queued_delivery_count: usize,
    /// Whether every event of the request is a duplicate.
    #[serde(rename = "duplicate")]
    is_duplicate: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum ResponseEventId {
    Relay(EventId),
    Provider(String),
}

pub fn is_hook_path(path: &str) -> bool {
    path.starts_with("/hooks/") || path.starts_with("/hook/")
}

/// Removes repeated slashes, which a sender produces by appending a path to a base URL that ends in
/// one.
pub fn merge_slashes(path: &str) -> Cow<'_, str> {
    if !path.contains("//") {
        return path.into();
    }
    path.split('/')
        .filter(|segment| !segment.is_empty())
        .flat_map(|segment| ["/", segment])
        .collect()
}

fn parse_source_selector(path: &str) -> Option<SourceSelector<'_>> {
    let path = path.trim_end_matches('/');
    path.strip_prefix("/hooks/").map(SourceSelector::Name).or_else(|| {
        let (provider, slug) = path.strip_prefix("/hook/")?.split_once('/')?;
        Some(SourceSelector::Slug { provider, slug })
    })
}

/// Receives webhooks.
pub struct WebhookHandler {
    pub clock: Clock,
    pub definition_sync: Arc<DefinitionSync>,
    pub intake: Arc<WebhookIntake>,
    pub quarantine: Arc<Quarantine>,
    pub signals: Arc<Signals>,
    pub body_reader: Arc<BodyReader>,
    pub basic_challenges: BasicChallenges,
}

impl WebhookHandler {
    /// Handles a request to a hook. Runs these checks in order, and responds at the first failure:
    /// unknown source (404), disabled source (204), body too large (413), client IP address not
    /// allowed (403), verification failed (401 or 403), rate limit exceeded (429), store
    /// unavailable (503).
    pub async fn handle_webhook_request(
        &self,
        snapshot: &Snapshot,
        path: &str,
        peer_ip: IpAddr,
        request: Request<Incoming>,
    ) -> Result<Response, ApiError> {
        let decoded_path = percent_decode_str(path).decode_utf8_lossy();
        let build_unknown_source_error = || {
            ApiError::new(
                StatusCode::NOT_FOUND,
                ErrorCode::UnknownSource,
                "no source matches the request path",
            )
        };
        let source_selector =
            parse_source_selector(&decoded_path).ok_or_else(build_unknown_source_error)?;
        let latest_snapshot;
        let (source, requested_source_name, verifier) =
            match snapshot.resolve_source(source_selector) {
                Some(resolved) => resolved,
                None => {
                    latest_snapshot =
                        Box::pin(wait_for_source(&self.definition_sync, source_selector)).await?;
                    latest_snapshot
                        .resolve_source(source_selector)
                        .ok_or_else(build_unknown_source_error)?
                }
            };
        // Admission needs the body, which is not worth reading for a disabled source.
        if !source.config.is_enabled {
            return Ok(build_disabled_response());
        }
        let result = self
            .process_webhook_request(
                snapshot,
                (source, requested_source_name, verifier),
                path,
                peer_ip,
                request,
            )
            .await;
        let result = result.map_err(|error| {
            match error.status == StatusCode::UNAUTHORIZED && verifier.uses_basic_authentication() {
                true => error.with_header(header::WWW_AUTHENTICATE, BASIC_CHALLENGE),
                false => error,
            }
        });
        result.inspect_err(|error| {
            source.metrics.record_result(match error.status {
                StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => IntakeResult::Rejected,
                StatusCode::PAYLOAD_TOO_LARGE => IntakeResult::TooLarge,
                StatusCode::TOO_MANY_REQUESTS => IntakeResult::RateLimited,
                StatusCode::SERVICE_UNAVAILABLE => IntakeResult::Unavailable,
                _ => IntakeResult::Invalid,
            });
        })
    }

    /// Reads and verifies the request, stores its events and builds the response.
    /// `requested_source_name` differs from the name of `source` if that is the wildcard source.
    async fn process_webhook_request(
        &self,
        snapshot: &Snapshot,
        (source, requested_source_name, verifier): (&CompiledSource, &str, &Verifier),
        path: &str,
        peer_ip: IpAddr,
        request: Request<Incoming>,
    ) -> Result<Response, ApiError> {
        let raise_signal = |signal_code, detail: &dyn std::fmt::Display| {
            self.signals.raise(Signal::for_source(signal_code, &source.config.name), detail);
        };
        let raise_signal_if_too_large = |error: &ApiError| {
            if error.status == StatusCode::PAYLOAD_TOO_LARGE {
                raise_signal(
                    SignalCode::IngressPayloadTooLarge,
                    &"the body exceeds `max_body`; increase it if the request was legitimate",
                );
            }
        };

        let (mut parts, body) = request.into_parts();
        let mut buffer = self.body_reader.create_buffer(source.config.max_body_bytes);
        let body =
            buffer.read_body(body, &parts.headers).await.inspect_err(raise_signal_if_too_large)?;
        if body.compressed_bytes.is_some() {
            parts.headers.remove(header::CONTENT_ENCODING);
        }
        let decoded_and_compressed_body = (&body.bytes, body.compressed_bytes.as_ref());
        let head = RequestHead {
            method: &parts.method,
            path,
            query: parts.uri.query(),
            headers: &parts.headers,
        };
        let client_ip = resolve_client_ip(peer_ip, head.headers, &snapshot.config.trusted_proxies);
        let reject_and_quarantine = |status, error_code, reason: String| {
            raise_signal(SignalCode::IngressAuthenticationRejected, &reason);
            let raw_request = RawRequest::new(
                client_ip,
                requested_source_name,
                verifier.has_secret(),
                head,
                decoded_and_compressed_body,
            );
            Box::pin(async move {
                Err(match self.quarantine.add_request(source, raw_request, reason.clone()).await {
                    Some(retry_after) => ApiError::rate_limited(
                        format!("too many failed requests: {reason}"),
                        retry_after,
                    ),
                    None => ApiError::new(status, error_code, reason),
                })
            })
        };

        let _batch_permit = match verifier.may_split_batch(head.headers) {
            true => {
                let (budget, query) =
                    (&self.body_reader.batch_budget, head.query.unwrap_or_default());
                Some(Box::pin(budget.acquire_memory(&body.bytes, head.headers, query)).await?)
            }
            false => None,
        };
        let now = self.clock.now();
        let outcome = admit_request(source, RequestOrigin::HttpClient(client_ip), now, || {
            head.verify(source, verifier, decoded_and_compressed_body, &snapshot.config, now)
        });
        let (events, provider_response) = match outcome {
            Ok(ReceiveOutcome::Events { events, response }) => (events, response),
            Ok(ReceiveOutcome::Handshake(response)) => return Ok(response.map(Into::into)),
            Err(AdmissionError::Disabled) => return Ok(build_disabled_response()),
            Err(error @ AdmissionError::AddressNotAllowed) => {
                return reject_and_quarantine(
                    StatusCode::FORBIDDEN,
                    ErrorCode::AddressNotAllowed,
                    error.to_string(),
                )
                .await;
            }
            Err(AdmissionError::Verification(error)) => {
                return match error {
                    // The client is expected to repeat the request with its credentials.
                    ReceiveError::Unverified(reason)
                        if verifier.uses_basic_authentication()
                            && !head.headers.contains_key(header::AUTHORIZATION)
                            && self.basic_challenges.record_challenge(source.id, now) =>
                    {
                        Err(ApiError::new(StatusCode::UNAUTHORIZED, ErrorCode::Unverified, reason))
                    }
                    ReceiveError::Unverified(reason) => {
                        reject_and_quarantine(
                            StatusCode::UNAUTHORIZED,
                            ErrorCode::Unverified,
                            reason.to_string(),
                        )
                        .await
                    }
                    ReceiveError::SenderNotAllowed => {
                        reject_and_quarantine(
                            StatusCode::FORBIDDEN,
                            ErrorCode::SenderNotAllowed,
                            error.to_string(),
                        )
                        .await
                    }
                    ReceiveError::Invalid(reason) => Err(ApiError::invalid(reason)),
                    ReceiveError::MethodNotAllowed => Err(ApiError::method_not_allowed()),
                };
            }
            Err(error @ AdmissionError::RateLimited(retry_after)) => {
                raise_signal(
                    SignalCode::IngressRateLimited,
                    &"requests exceed `rate`; increase it unless the provider retries after \
                         a 429",
                );
                return Err(ApiError::rate_limited(error.to_string(), retry_after));
            }
        };

        if verifier.uses_basic_authentication() {
            self.basic_challenges.record_answer(source.id);
        }
        let provider_event_id = verifier.get_response_event_id(&events);
        let accepted_events = match self
            .intake
            .accept_webhook(source, requested_source_name, verifier.provider(), events)
            .await
        {
            Ok(accepted_events) => accepted_events,
            Err(error @ WebhookError::SignatureReused) => {
                return reject_and_quarantine(
                    StatusCode::UNAUTHORIZED,
                    ErrorCode::Unverified,
                    error.to_string(),
                )
                .await;
            }
            Err(WebhookError::Store(_)) => return Err(ApiError::store_unavailable()),
        };
        let status =
            StatusCode::from_u16(source.config.success_status_code).unwrap_or(StatusCode::OK);
        Ok(provider_response.map_or_else(
            || build_accepted_response(status, &accepted_events, provider_event_id),
            |response| response.map(Into::into),
        ))
    }
}

/// Builds the 204 response of a disabled source. It closes the connection, because the request's
/// body may be unread.
fn build_disabled_response() -> Response {
    let response = (StatusCode::NO_CONTENT, [(header::CONNECTION, "close")]);
    axum::response::IntoResponse::into_response(response)
}

fn build_accepted_response(
    status: StatusCode,
    accepted_events: &[AcceptedEvent],
    provider_event_id: Option<String>,
) -> Response {
    let relay_event_id = accepted_events.first().map(|event| ResponseEventId::Relay(event.id));
    let body = AcceptedResponse {
        ok: true,
        event_id: provider_event_id.map(ResponseEventId::Provider).or(relay_event_id),
        queued_delivery_count: accepted_events
            .iter()
            .map(|event| event.queued_delivery_count)
            .sum(),
        is_duplicate: accepted_events.iter().all(|event| event.is_duplicate),
    };
    response::build_json_response(status, &body)
}
