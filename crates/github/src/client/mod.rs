//! A client for GitHub's REST API. Connections go through the relay's address filter.

pub(crate) mod app_jwt;
pub(crate) mod hooks;
pub(crate) mod responses;

use std::{
    collections::HashMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bytes::Bytes;
use hookrelay_api_types::{HookTarget, ServerUrl};
use hookrelay_engine::{Clock, OutboundClient};
use hookrelay_model::{ErrorKind, Time, ValidationError, hash_parts, policy::AddressFilter};
use hookrelay_sinks::{ConnectionSettings, SinkResponse};
use hookrelay_transport::ConnectionPolicy;
use http::{Method, header};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::sleep};

use crate::{
    error::GithubError,
    records::{Account, AccountCredentials},
};

const API_VERSION: &str = "2022-11-28";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// If a rate limit requires a longer wait, the request fails with `RateLimited` instead.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(90);
/// The interval that GitHub requires between writes.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(1);
const TOKEN_EXPIRY_MARGIN: Duration = Duration::from_mins(1);
pub const MAX_ATTEMPTS: u32 = 4;
const MAX_RATE_LIMITED_RESPONSES: u32 = 5;
const MAX_RATE_LIMITERS: usize = 1000;
const MAX_PAGES: usize = 2000;

/// The state of one GitHub rate limit. Its mutex serializes requests, as GitHub recommends.
#[derive(Default)]
struct RateLimiter {
    blocked_until: Time,
    next_write_at: Time,
    rate_limited_count: u32,
    /// An App's cached installation token and its expiry time.
    installation_token: Option<(String, Time)>,
}

/// Rate limiters, keyed by a hash of the server and credentials.
#[derive(Default)]
pub(crate) struct RateLimiters(parking_lot::Mutex<HashMap<[u8; 32], Arc<Mutex<RateLimiter>>>>);

pub struct Client {
    clock: Clock,
    outbound_client: OutboundClient,
    account: Account,
    connection_policy: ConnectionPolicy,
    /// The repository or organisation of the requests. An App has one installation per owner.
    pub target: HookTarget,
    rate_limiter: Arc<Mutex<RateLimiter>>,
    /// The major and minor version of an Enterprise Server. Set by the first response.
    enterprise_version: OnceLock<(u32, u32)>,
}

/// The path of the next page, if any, and the number of pages read.
pub struct PageCursor(Option<String>, usize);

impl PageCursor {
    pub fn new(path: &str) -> Self {
        Self(Some(format!("{path}?per_page=100")), 0)
    }
}

pub fn get_retry_delay(attempt_index: u32) -> Duration {
    Duration::from_millis(250) * (1 << attempt_index)
}

/// Builds clients. Those with the same server and credentials share a rate limiter.
pub(crate) struct ClientFactory {
    pub clock: Clock,
    pub outbound_client: OutboundClient,
    pub rate_limiters: RateLimiters,
}

impl ClientFactory {
    pub(crate) fn build_client(
        &self,
        account: Account,
        target: &HookTarget,
    ) -> Result<Client, GithubError> {
        if !account.trusted && !account.server.as_str().starts_with("https://") {
            let error =
                ValidationError::new("only an admin token can set a server URL without TLS");
            return Err(error.prepend_path("server").into());
        }
        let address_filter = match account.trusted {
            true => AddressFilter::Trusted,
            false => AddressFilter::PublicOrAllowlisted([].into()),
        };
        let connection_policy =
            ConnectionPolicy::new(address_filter, &ConnectionSettings::default())
                .map_err(GithubError::rejected)?;
        let key_parts = match &account.credentials {
            AccountCredentials::Token(token) => [token, "", ""],
            AccountCredentials::App { id: app_id, key: private_key } => {
                [app_id, private_key, target.owner()]
            }
        };
        let [first_part, second_part, third_part] = key_parts.map(str::as_bytes);
        let limiter_key =
            hash_parts(&[account.server.as_str().as_bytes(), first_part, second_part, third_part]);
        let mut rate_limiters = self.rate_limiters.0.lock();
        if rate_limiters.len() >= MAX_RATE_LIMITERS {
            rate_limiters.retain(|_, rate_limiter| Arc::strong_count(rate_limiter) > 1);
        }
        let rate_limiter = rate_limiters.entry(limiter_key).or_default().clone();
        Ok(Client {
            clock: self.clock.clone(),
            outbound_client: self.outbound_client.clone(),
            account,
            connection_policy,
            target: target.clone(),
            rate_limiter,
            enterprise_version: OnceLock::new(),
        })
    }
}

impl Client {
    pub fn is_app(&self) -> bool {
        matches!(self.account.credentials, AccountCredentials::App { .. })
    }

    pub fn server(&self) -> &ServerUrl {
        &self.account.server
    }

    pub async fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T, GithubError> {
        parse_response(&self.send_authenticated(Method::GET, path, None).await?)
    }

    /// Returns the authenticated App or user.
    pub async fn get_identity(&self) -> Result<Value, GithubError> {
        let AccountCredentials::App { id: app_id, key: private_key } = &self.account.credentials
        else {
            return self.get_json("/user").await;
        };
        let (jwt, mut rate_limiter) = (
            app_jwt::create_jwt(app_id, private_key, self.clock.now())?,
            self.rate_limiter.lock().await,
        );
        parse_response(
            &self.send_with_retry(&mut rate_limiter, &jwt, (&Method::GET, "/app", None)).await?,
        )
    }

    pub async fn get_next_page<T: DeserializeOwned>(
        &self,
        cursor: &mut PageCursor,
    ) -> Result<Option<T>, GithubError> {
        let Some(path) = cursor.0.take() else { return Ok(None) };
        let response = self.send_authenticated(Method::GET, &path, None).await?;
        cursor.advance(&path, &response)?;
        parse_response(&response).map(Some)
    }

    pub async fn list_all_pages<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Vec<T>, GithubError> {
        let (mut cursor, mut items) = (PageCursor::new(path), Vec::new());
        while let Some(page) = self.get_next_page::<Vec<T>>(&mut cursor).await? {
            items.extend(page);
        }
        Ok(items)
    }

    /// Does not retry after [`GithubError::Indeterminate`]: the caller must read the state to learn
    /// whether the write took effect.
    pub async fn send_write(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<SinkResponse, GithubError> {
        self.send_authenticated(method, path, body).await
    }

    async fn send_authenticated(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<SinkResponse, GithubError> {
        let (mut rate_limiter, request) = (self.rate_limiter.lock().await, (&method, path, body));
        let (app_id, private_key) = match &self.account.credentials {
            AccountCredentials::Token(token) => {
                return self.send_with_retry(&mut rate_limiter, token, request).await;
            }
            AccountCredentials::App { id: app_id, key: private_key } => (app_id, private_key),
        };
        let min_expiry = self.clock.now() + TOKEN_EXPIRY_MARGIN + MAX_RATE_LIMIT_WAIT;
        if let Some((token, _)) =
            rate_limiter.installation_token.clone().filter(|(_, expiry)| *expiry > min_expiry)
        {
            match self.send_with_retry(&mut rate_limiter, &token, request).await {
                Err(GithubError::Rejected { status: 401, .. }) => {}
                result => return result,
            }
        }
        let jwt = app_jwt::create_jwt(app_id, private_key, self.clock.now())?;
        let (token, expiry) = self.create_installation_token(&mut rate_limiter, &jwt).await?;
        rate_limiter.installation_token = Some((token.clone(), expiry));
        self.send_with_retry(&mut rate_limiter, &token, request).await
    }

    async fn create_installation_token(
        &self,
        rate_limiter: &mut RateLimiter,
        jwt: &str,
    ) -> Result<(String, Time), GithubError> {
        #[derive(Deserialize)]
        struct TokenResponse {
            token: String,
            expires_at: Time,
        }
        let (mut cursor, owner) = (PageCursor::new("/app/installations"), self.target.owner());
        let belongs_to_owner = |installation: &&Value| {
            installation["account"]["login"]
                .as_str()
                .is_some_and(|login| login.eq_ignore_ascii_case(owner))
        };
        while let Some(path) = cursor.0.take() {
            let response =
                self.send_with_retry(rate_limiter, jwt, (&Method::GET, &path, None)).await?;
            cursor.advance(&path, &response)?;
            let page: Vec<Value> = parse_response(&response)?;
            if let Some(installation_id) = page
                .iter()
                .find(belongs_to_owner)
                .and_then(|installation| installation["id"].as_i64())
            {
                let path = format!("/app/installations/{installation_id}/access_tokens");
                let response = self
                    .send_with_retry(rate_limiter, jwt, (&Method::POST, &path, Some(&json!({}))))
                    .await?;
                return parse_response(&response)
                    .map(|TokenResponse { token, expires_at }| (token, expires_at));
            }
        }
        let (web_url, app_slug) = (self.server().to_web_url(), &self.account.identity);
        Err(GithubError::rejected(format!(
            "the App is not installed for {owner}: install it at {web_url}/apps/{app_slug}/installations/new"
        )))
    }

    /// Waits for rate limits, and retries idempotent requests after a network or server error.
    async fn send_with_retry(
        &self,
        rate_limiter: &mut RateLimiter,
        token: &str,
        request: (&Method, &str, Option<&Value>),
    ) -> Result<SinkResponse, GithubError> {
        let (is_write, clock, mut retry_count) = (request.0 != Method::GET, &self.clock, 0);
        let is_retryable = !is_write || request.1.ends_with("/access_tokens");
        loop {
            let earliest_start = rate_limiter.blocked_until.max(if is_write {
                rate_limiter.next_write_at
            } else {
                Time(0)
            });
            match earliest_start.duration_since(clock.now()) {
                delay if delay > MAX_RATE_LIMIT_WAIT => {
                    return Err(GithubError::RateLimited(earliest_start));
                }
                Duration::ZERO => {}
                delay => sleep(delay).await,
            }
            let result = self.send_once(token, request).await;
            let now = clock.now();
            if is_write && self.server().is_cloud() {
                rate_limiter.next_write_at = now + MIN_WRITE_INTERVAL;
            }
            let response = match result {
                Err(GithubError::Indeterminate(_))
                    if is_retryable && retry_count + 1 < MAX_ATTEMPTS =>
                {
                    sleep(get_retry_delay(retry_count)).await;
                    retry_count += 1;
                    continue;
                }
                result => result?,
            };
            if let Some(delay) =
                responses::get_rate_limit_delay(&response, rate_limiter.rate_limited_count, now)
            {
                (rate_limiter.blocked_until, rate_limiter.rate_limited_count) =
                    (now + delay, rate_limiter.rate_limited_count.saturating_add(1));
                if rate_limiter.rate_limited_count >= MAX_RATE_LIMITED_RESPONSES {
                    return Err(GithubError::RateLimited(rate_limiter.blocked_until));
                }
                continue;
            }
            rate_limiter.blocked_until =
                now + responses::get_time_until_reset(&response, now).unwrap_or_default();
            rate_limiter.rate_limited_count = 0;
            if (200..300).contains(&response.status) {
                if let Some(version) = responses::get_enterprise_version(&response)
                    && !self.server().is_cloud()
                {
                    _ = self.enterprise_version.set(version);
                }
                return Ok(response);
            }
            let message =
                responses::format_error(&response, &self.target.to_string(), self.is_app(), token);
            return Err(GithubError::Rejected { status: response.status, message });
        }
    }

    async fn send_once(
        &self,
        token: &str,
        (method, path, body): (&Method, &str, Option<&Value>),
    ) -> Result<SinkResponse, GithubError> {
        let mut request = http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.server().as_str()))
            .header(header::AUTHORIZATION, format!("Bearer {token}"))
            .header(header::ACCEPT, "application/vnd.github+json")
            .header("x-github-api-version", API_VERSION);
        if body.is_some() {
            request = request.header(header::CONTENT_TYPE, "application/json");
        }
        let request = request.body(body.map_or(Bytes::new(), |body| body.to_string().into()));
        let request = request.map_err(|_| {
            GithubError::rejected("the token contains an invalid character; copy it again")
        })?;
        match self
            .outbound_client
            .send_api_request(request, &self.connection_policy, REQUEST_TIMEOUT, MAX_RESPONSE_BYTES)
            .await
        {
            Ok(response) if response.status < 500 => Ok(response),
            Ok(response) => {
                Err(GithubError::Indeterminate(format!("GitHub returned {}", response.status)))
            }
            Err(transport_error) => {
                let message =
                    format!("no response from {}: {transport_error}", self.server().as_str());
                Err(match transport_error.kind {
                    ErrorKind::Blocked => GithubError::rejected(format!(
                        "{} is not allowed: only an admin token can choose a private \
                             address, and link-local addresses are always blocked",
                        self.server().as_str()
                    )),
                    _ => GithubError::Indeterminate(message),
                })
            }
        }
    }
}

impl PageCursor {
    fn advance(&mut self, path: &str, response: &SinkResponse) -> Result<(), GithubError> {
        let base_path = path.split('?').next().unwrap_or(path);
        *self = Self(
            responses::get_next_page_query(response).map(|query| format!("{base_path}?{query}")),
            self.1 + 1,
        );
        match self.1 {
            ..MAX_PAGES => Ok(()),
            _ => Err(GithubError::rejected(format!(
                "the list from GitHub exceeds {MAX_PAGES} pages"
            ))),
        }
    }
}

pub fn parse_response<T: DeserializeOwned>(response: &SinkResponse) -> Result<T, GithubError> {
    serde_json::from_slice(&response.body).map_err(|_| {
        GithubError::rejected(
            "the response is not a valid GitHub API response; check the server URL",
        )
    })
}
