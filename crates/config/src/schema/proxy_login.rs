//! Settings for dashboard login with the JWT that an authenticating proxy adds to each request.

use hookrelay_model::{
    Grant, SettingsReader, ValidationError, ValidationErrorKind, policy::is_loopback,
};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use super::values::{BaseUrl, parse_grants};

const CLOUDFLARE_ACCESS_DOMAIN: &str = ".cloudflareaccess.com";
const CLOUDFLARE_ACCESS_HEADER: &str = "cf-access-jwt-assertion";

#[derive(Clone, Debug)]
pub struct ProxyLogin {
    pub issuer: String,
    pub audience: String,
    pub jwks_url: Url,
    /// The lowercase name of the header that contains the JWT.
    pub header_name: String,
    /// The grants of every user that the proxy authenticates.
    pub grants: Vec<Grant>,
    /// The users who also get `admin`.
    pub admins: Vec<String>,
}

#[derive(Deserialize, schemars::JsonSchema)]
pub(super) struct ProxyLoginSettings {
    issuer: String,
    audience: String,
    jwks_url: Option<BaseUrl>,
    header: Option<String>,
    grants: Option<Vec<String>>,
    #[serde(default)]
    admins: Vec<String>,
}

impl ProxyLogin {
    pub(super) fn new(table: Value) -> Result<Self, ValidationError> {
        let settings: ProxyLoginSettings = SettingsReader::new(table)?.take_all()?;
        let (issuer, audience) = (settings.issuer.trim(), settings.audience.trim());
        if let Some((key, _)) =
            [("issuer", issuer), ("audience", audience)].iter().find(|(_, text)| text.is_empty())
        {
            return Err(ValidationError::new("the value cannot be empty").prepend_path(*key));
        }
        let cloudflare_issuer = Url::parse(issuer).ok();
        let cloudflare_issuer = cloudflare_issuer.filter(|url| {
            url.host_str().is_some_and(|host| host.ends_with(CLOUDFLARE_ACCESS_DOMAIN))
        });
        let build_missing_key_error = |key: &str, description: &str| {
            ValidationError::new(format!("`{key}` is missing"))
                .with_kind(ValidationErrorKind::Missing)
                .with_hint(format!("set it to {description}"))
        };
        let jwks_url = settings.jwks_url.map(|url| url.0);
        let jwks_url =
            jwks_url.or_else(|| cloudflare_issuer.as_ref()?.join("/cdn-cgi/access/certs").ok());
        let jwks_url = jwks_url
            .ok_or_else(|| build_missing_key_error("jwks_url", "the URL of the proxy's keys"))?;
        if jwks_url.scheme() != "https" && !is_loopback(&jwks_url) {
            let error = ValidationError::new(
                "the signing keys would be fetched unencrypted, so anyone who intercepts them \
                 could sign in",
            );
            return Err(error
                .with_hint("use https://, or a loopback address")
                .prepend_path("jwks_url"));
        }
        let normalize_name = |text: &String| text.trim().to_ascii_lowercase();
        let header = settings
            .header
            .as_ref()
            .map(normalize_name)
            .or(cloudflare_issuer.as_ref().map(|_| CLOUDFLARE_ACCESS_HEADER.into()));
        let grants = settings.grants.as_deref().map_or(Ok(vec![Grant::Read]), parse_grants)?;
        Ok(Self {
            // Cloudflare Access issues tokens without the trailing slash that a browser's address
            // bar adds.
            issuer: cloudflare_issuer.map_or(issuer.into(), |cloudflare_issuer| {
                cloudflare_issuer.origin().ascii_serialization()
            }),
            audience: audience.into(),
            jwks_url,
            header_name: header.ok_or_else(|| {
                build_missing_key_error("header", "the header that contains the JWT")
            })?,
            grants,
            admins: settings.admins.iter().map(|name| name.trim().into()).collect(),
        })
    }
}
