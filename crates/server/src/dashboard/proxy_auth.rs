//! Verifies the JWT of Cloudflare Access or another proxy against the proxy's JWKS.

use std::time::Duration;

use hookrelay_config::ProxyLogin;
use hookrelay_control::Principal;
use hookrelay_model::Grant;
use jsonwebtoken::{
    Algorithm, DecodingKey, Validation,
    errors::ErrorKind,
    jwk::{Jwk, JwkSet},
};
use reqwest::Url;
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};

/// Bounds how long a revoked key is still accepted.
const KEY_CACHE_TTL: Duration = Duration::from_hours(1);
/// Rate-limits fetches, because any client can trigger one with an unknown key id.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(5);
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct JwksCache {
    cached_jwks: parking_lot::Mutex<Option<(Url, Instant, JwkSet)>>,
    /// When the last fetch ended. Locked during a fetch; requests with a cached key do not wait for
    /// it.
    last_fetch_time: Mutex<Option<Instant>>,
}

#[derive(Deserialize)]
struct Claims {
    email: Option<String>,
    /// Set for a Cloudflare Access service token, whose `sub` is empty.
    common_name: Option<String>,
    sub: Option<String>,
}

impl JwksCache {
    pub async fn verify_jwt(
        &self,
        proxy_login: &ProxyLogin,
        header_value: &str,
    ) -> Result<Principal, &'static str> {
        let jwt = header_value.trim_prefix("Bearer ");
        let header =
            jsonwebtoken::decode_header(jwt).map_err(|_| "the header value is not a JWT")?;
        if !matches!(header.alg, Algorithm::RS256 | Algorithm::ES256) {
            return Err("the JWT's algorithm is neither RS256 nor ES256");
        }
        let key =
            self.get_key(&proxy_login.jwks_url, &header.kid.ok_or("the JWT has no `kid`")?).await?;
        let key = DecodingKey::from_jwk(&key).map_err(|_| "the JWT's signing key is invalid")?;
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&proxy_login.issuer]);
        validation.set_audience(&[&proxy_login.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        let token =
            jsonwebtoken::decode(jwt, &key, &validation).map_err(|error| match error.kind() {
                ErrorKind::ExpiredSignature => "the JWT has expired",
                ErrorKind::ImmatureSignature => "the JWT is not valid yet",
                ErrorKind::InvalidIssuer => "the JWT's issuer does not match `proxy_login.issuer`",
                ErrorKind::InvalidAudience => {
                    "the JWT's audience does not match `proxy_login.audience`"
                }
                ErrorKind::MissingRequiredClaim(_) => "the JWT lacks `exp`, `iss` or `aud`",
                _ => "the JWT failed verification",
            })?;
        let Claims { email, common_name, sub } = token.claims;
        let user_name =
            [email, common_name, sub].into_iter().flatten().find(|user_name| !user_name.is_empty());
        let user_name = user_name.ok_or("the JWT has no `email`, `common_name` or `sub`")?;
        let grants = proxy_login.grants.iter().copied();
        let is_admin =
            proxy_login.admins.iter().any(|admin| admin.eq_ignore_ascii_case(&user_name));
        // Token names cannot contain a space, so a proxy user cannot impersonate a token.
        let principal_name = format!("{user_name} (proxy)");
        Ok(Principal::new(
            &principal_name,
            grants.chain(is_admin.then_some(Grant::Admin)).collect(),
        ))
    }

    async fn get_key(&self, jwks_url: &Url, key_id: &str) -> Result<Jwk, &'static str> {
        let find_cached_key = || {
            let cached = self.cached_jwks.lock();
            let (cached_url, cached_at, keys) = cached.as_ref()?;
            keys.find(key_id)
                .filter(|_| cached_url == jwks_url && cached_at.elapsed() < KEY_CACHE_TTL)
                .cloned()
        };
        if let Some(key) = find_cached_key() {
            return Ok(key);
        }
        let mut last_fetch_time = self.last_fetch_time.lock().await;
        if last_fetch_time.is_none_or(|time| time.elapsed() >= MIN_FETCH_INTERVAL) {
            // Also set before the fetch, in case a client disconnect cancels this future.
            *last_fetch_time = Some(Instant::now());
            let keys = fetch_jwks(jwks_url).await;
            *last_fetch_time = Some(Instant::now());
            let keys = keys.map_err(|error| {
                tracing::warn!(error = ?error.without_url(), "cannot fetch the proxy's keys");
                "the proxy's keys cannot be fetched"
            })?;
            *self.cached_jwks.lock() = Some((jwks_url.clone(), Instant::now(), keys));
        }
        find_cached_key().ok_or("the JWT's `kid` is not among the proxy's keys")
    }
}

async fn fetch_jwks(jwks_url: &Url) -> reqwest::Result<JwkSet> {
    let mut client_builder = reqwest::Client::builder()
        .timeout(FETCH_TIMEOUT)
        .redirect(reqwest::redirect::Policy::none());
    // The config allows plain HTTP only on loopback.
    if jwks_url.scheme() == "http" {
        client_builder = client_builder.no_proxy().tls_certs_only([]);
    }
    client_builder.build()?.get(jwks_url.clone()).send().await?.error_for_status()?.json().await
}
