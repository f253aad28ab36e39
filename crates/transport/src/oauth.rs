//! The OAuth2 client credentials flow, with one cached token per sink.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use hookrelay_model::{ErrorKind, Json, Secret};
use hookrelay_sinks::{OAuth2, SinkResponse};
use http::{HeaderValue, Request, Uri, header, uri::Authority};
use rustls::ClientConfig;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    ConnectionPolicy, NetworkTransport, ResponseSizeLimit, TransportError,
    redaction::redact_secrets, with_deadline,
};

/// Used when the token response has no `expires_in`. A 401 renews the token earlier.
const DEFAULT_TOKEN_TTL: Duration = Duration::from_hours(1);
/// A failed token request is cached this long, so that concurrent attempts do not each repeat it.
const FAILURE_CACHE_TTL: Duration = Duration::from_secs(1);
const MAX_TOKEN_RESPONSE_BYTES: usize = 1 << 20;

pub struct TokenCache {
    settings: OAuth2,
    /// The sink's TLS config with the system's root certificates added, because a receiver with a
    /// private CA may use a public identity provider.
    identity_provider_tls_config: Option<Arc<ClientConfig>>,
    cached_token: Mutex<Option<CachedToken>>,
}

struct CachedToken {
    token: Result<Secret, TransportError>,
    fetched_at: Instant,
    ttl: Duration,
}

impl TokenCache {
    pub fn new(settings: OAuth2, identity_provider_tls_config: Option<Arc<ClientConfig>>) -> Self {
        Self { settings, identity_provider_tls_config, cached_token: Mutex::default() }
    }

    /// Sends `request` with a bearer token. A 401 may mean that the token was revoked, so it is
    /// retried once with a new token.
    pub async fn send_authorized(
        &self,
        transport: &NetworkTransport,
        request: Request<Bytes>,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<SinkResponse, TransportError> {
        let (mut rejected_token, started_at) = (None, Instant::now());
        loop {
            let token_future =
                self.get_token(transport, policy, request.uri(), rejected_token.as_ref(), deadline);
            let (token, fetched_at) =
                with_deadline(deadline, "an OAuth2 token", token_future).await?;
            let bearer_header = HeaderValue::from_str(&format!("Bearer {}", token.expose()));
            let bearer_header = bearer_header
                .map_err(|_| build_auth_error("the token is not a valid header value"))?;
            let mut request = request.clone();
            request.headers_mut().insert(header::AUTHORIZATION, bearer_header);
            let mut response = transport.send_http(request, policy, deadline).await?;
            if response.status != 401 || rejected_token.is_some() || fetched_at >= started_at {
                response.body = redact_secrets(&response.body, &[token]).into();
                return Ok(response);
            }
            rejected_token = Some(token);
        }
    }

    async fn get_token(
        &self,
        transport: &NetworkTransport,
        policy: &ConnectionPolicy,
        receiver_uri: &Uri,
        rejected_token: Option<&Secret>,
        deadline: Instant,
    ) -> Result<(Secret, Instant), TransportError> {
        let mut cached = self.cached_token.lock().await;
        let usable_token = cached.take().filter(|cached| {
            let is_rejected =
                rejected_token.is_some() && cached.token.as_ref().ok() == rejected_token;
            cached.fetched_at.elapsed() < cached.ttl && !is_rejected
        });
        let current_token = match usable_token {
            Some(usable_token) => usable_token,
            None => {
                let token_policy = self.build_token_policy(policy, receiver_uri);
                let result = self.fetch_token(transport, &token_policy, deadline).await;
                let ttl = result
                    .as_ref()
                    .map_or(FAILURE_CACHE_TTL, |(_, lifetime)| *lifetime - *lifetime / 10);
                CachedToken {
                    token: result.map(|(token, _)| token),
                    fetched_at: Instant::now(),
                    ttl,
                }
            }
        };
        let current_token = cached.insert(current_token);
        Ok((current_token.token.clone()?, current_token.fetched_at))
    }

    /// If the receiver itself issues the tokens, `tls.ca` remains the only trusted CA for it.
    fn build_token_policy(
        &self,
        policy: &ConnectionPolicy,
        receiver_uri: &Uri,
    ) -> ConnectionPolicy {
        let token_authority = self.settings.token_url.authority();
        let tls_config = match receiver_uri.authority().map(Authority::as_str) {
            Some(authority) if authority == token_authority => &policy.tls_config,
            _ => &self.identity_provider_tls_config,
        };
        ConnectionPolicy::with_tls_config(policy.address_filter.clone(), tls_config.clone())
    }

    async fn fetch_token(
        &self,
        transport: &NetworkTransport,
        policy: &ConnectionPolicy,
        deadline: Instant,
    ) -> Result<(Secret, Duration), TransportError> {
        let request = self
            .build_token_request()
            .map_err(|_| build_auth_error("the token URL is not valid"))?;
        let response =
            transport.send_http(request, policy, deadline).await.map_err(build_auth_error)?;
        let json = Json::parse(response.body).unwrap_or_default();
        let token =
            json.get("access_token").as_text().filter(|_| (200..300).contains(&response.status));
        let token = token.ok_or_else(|| {
            let error_code = json.get("error").as_text().unwrap_or("no access_token".into());
            let error_code: String =
                error_code.chars().filter(|c| !c.is_control()).take(64).collect();
            build_auth_error(format_args!(
                "the token URL returned HTTP {} ({error_code})",
                response.status
            ))
        })?;
        let lifetime = json.get("expires_in").as_text().and_then(|seconds| seconds.parse().ok());
        Ok((Secret::new(&token), lifetime.map_or(DEFAULT_TOKEN_TTL, Duration::from_secs)))
    }

    fn build_token_request(&self) -> http::Result<Request<Bytes>> {
        let OAuth2 { token_url, client_id, client_secret, params, .. } = &self.settings;
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "client_credentials").extend_pairs(params);
        let mut request = Request::post(token_url.as_str())
            .extension(ResponseSizeLimit(MAX_TOKEN_RESPONSE_BYTES))
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(header::ACCEPT, "application/json");
        if self.settings.credentials_in_body {
            form.append_pair("client_id", client_id);
            form.append_pair("client_secret", client_secret.expose());
        } else {
            // RFC 6749 requires the id and the secret to be form-encoded in the Basic header.
            let [id, secret] = [client_id, client_secret.expose()]
                .map(|part| form_urlencoded::byte_serialize(part.as_bytes()).collect::<String>());
            let basic_header =
                format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}")));
            request = request.header(header::AUTHORIZATION, basic_header);
        }
        request.body(form.finish().into())
    }
}

fn build_auth_error(cause: impl std::fmt::Display) -> TransportError {
    TransportError::new(ErrorKind::Auth, format_args!("no OAuth2 token: {cause}"))
}
