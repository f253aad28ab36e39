//! Request authentication. Each [`Authenticator`] can also sign a request that it would accept.

mod hmac;
mod public_key;
mod scheme;
mod token;

use std::time::Duration;

use bytes::Bytes;
pub(crate) use hmac::{HmacAuthenticator, SignedContent};
use hookrelay_model::{
    Interval, JsonKind, Payload, Secret, SettingsReader, Time, ValidationError, declare_settings,
    hmac::HmacScheme,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
pub(crate) use public_key::{PublicKeyScheme, PublicKeys, SignatureAlgorithm};
pub(crate) use scheme::AuthScheme;
use serde::Deserialize;
use serde_json::Value;
pub(crate) use token::TokenLocation;

use crate::{
    Request, VerificationError, parse_body, request::ProviderResponse, settings::ProviderSettings,
};

/// Default maximum difference between a signed timestamp and the current time.
pub(crate) const DEFAULT_TOLERANCE: Option<Duration> = Some(Duration::from_secs(300));

/// Default tolerance for a provider whose retries, over up to 8 hours, may carry the timestamp of
/// the first attempt. It is shorter than the 7 days for which a replayed request is detected.
pub(crate) const RETRY_TOLERANCE: Option<Duration> = Some(Duration::from_hours(24));

pub(crate) trait Authenticator: Send + Sync {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError>;

    /// Adds to `outgoing` the credentials that `verify` requires.
    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError>;

    /// Whether the signature covers the request URL.
    fn signs_url(&self) -> bool {
        false
    }

    /// Whether this is HTTP Basic authentication, for which a client may wait for a challenge.
    fn is_basic(&self) -> bool {
        false
    }
}

/// The result of a successful verification.
pub(crate) enum AuthOutcome {
    Authenticated,
    /// The signature covers only this token, not the body.
    SingleUseToken(String),
    /// The response to a handshake. Computing it requires the signing key.
    Challenge(Box<ProviderResponse>),
}

pub(crate) type AuthenticatorResult = Result<Box<dyn Authenticator>, ValidationError>;

/// How a provider's authenticator is selected.
#[derive(Clone, Copy)]
pub(crate) enum AuthStrategy {
    /// Always uses the authenticator that this function builds.
    BuiltIn(fn(&mut ConfigContext) -> AuthenticatorResult),
    /// Uses the authenticator that this function builds, unless the source sets `scheme`.
    BuiltInOrConfigured(fn(&mut ConfigContext) -> AuthenticatorResult),
    /// The provider has no built-in authenticator. Uses the source's `scheme`, or else the scheme
    /// with this name.
    Configured(Option<&'static str>),
}

impl AuthStrategy {
    pub fn build_authenticator(self, context: &mut ConfigContext) -> AuthenticatorResult {
        let scheme = match self {
            Self::BuiltIn(_) => None,
            Self::BuiltInOrConfigured(_) => AuthScheme::from_settings(context.settings, None)?,
            Self::Configured(default_scheme) => {
                AuthScheme::from_settings(context.settings, default_scheme)?
            }
        };
        match (scheme, self) {
            (Some(scheme), _) => scheme.build_authenticator(context),
            (
                None,
                Self::BuiltIn(build_default_authenticator)
                | Self::BuiltInOrConfigured(build_default_authenticator),
            ) => build_default_authenticator(context),
            (None, _) if context.secrets.is_empty() => Ok(Box::new(RejectAll)),
            (None, _) => Err(ValidationError::new("this provider does not sign its requests")
                .prepend_path("secret")
                .with_hint("give the source a private URL with `slug_hash` instead")),
        }
    }
}

/// The secrets and settings of a source while its verifier is being built.
pub(crate) struct ConfigContext<'a> {
    pub secrets: Vec<Secret>,
    pub settings: &'a mut SettingsReader,
    pub provider_settings: ProviderSettings,
}

impl ConfigContext<'_> {
    /// Consumes the `tolerance` setting: the maximum difference between a signed timestamp and the
    /// current time. `None` means no limit.
    pub fn take_tolerance(
        &mut self,
        default: Option<Duration>,
    ) -> Result<Option<Duration>, ValidationError> {
        declare_settings! {
            #[derive(Deserialize, schemars::JsonSchema)]
            struct ToleranceSettings {
                #[setting(Public)]
                tolerance: Option<Interval>,
            }
        }
        Ok(self
            .settings
            .take_declared::<ToleranceSettings>()?
            .tolerance
            .map(|interval| interval.0)
            .or(default))
    }

    /// Consumes the `header` setting: the name of the header that carries the credential.
    pub fn take_header_name(&mut self) -> Result<Option<HeaderName>, ValidationError> {
        declare_settings! {
            #[derive(Deserialize, schemars::JsonSchema)]
            struct HeaderSettings {
                #[setting(Readable, role = Verification)]
                header: Option<String>,
            }
        }
        let name =
            parse_header_name("header", self.settings.take_declared::<HeaderSettings>()?.header)?;
        self.provider_settings.secret_header.clone_from(&name);
        Ok(name)
    }

    /// Builds an authenticator for one HMAC scheme.
    pub fn build_hmac(&mut self, scheme: HmacScheme) -> AuthenticatorResult {
        self.build_any_hmac([scheme])
    }

    /// Builds an authenticator that accepts a signature in any of `schemes`.
    pub fn build_any_hmac(
        &mut self,
        schemes: impl IntoIterator<Item = HmacScheme>,
    ) -> AuthenticatorResult {
        let authenticators =
            schemes.into_iter().map(|scheme| Ok(self.build_hmac_authenticator(&scheme)?.boxed()));
        Ok(Box::new(AnyOf(authenticators.collect::<Result<_, ValidationError>>()?)))
    }

    pub fn build_hmac_authenticator(
        &mut self,
        scheme: &HmacScheme,
    ) -> Result<HmacAuthenticator, ValidationError> {
        let has_timestamp = scheme.signed_template.contains("{timestamp}");
        let tolerance = if has_timestamp { self.take_tolerance(DEFAULT_TOLERANCE)? } else { None };
        Ok(HmacAuthenticator::new(scheme, &self.secrets, tolerance))
    }
}

/// Parses the header `name`. An error refers to the setting `setting_key`.
pub(crate) fn parse_header_name(
    setting_key: &str,
    name: Option<String>,
) -> Result<Option<HeaderName>, ValidationError> {
    let build_error = |_| {
        ValidationError::new("invalid HTTP header name")
            .prepend_path(setting_key)
            .with_hint("use a name such as X-Signature")
    };
    name.map(|name| name.trim().parse().map_err(build_error)).transpose()
}

/// Accepts a request if any of its authenticators does. Signs with the first one.
pub(crate) struct AnyOf(pub Vec<Box<dyn Authenticator>>);

impl Authenticator for AnyOf {
    fn verify(&self, request: &Request, now: Time) -> Result<AuthOutcome, VerificationError> {
        let mut errors = Vec::new();
        for authenticator in &self.0 {
            match authenticator.verify(request, now) {
                Err(error) => errors.push(error),
                result => return result,
            }
        }
        // Prefer the error of an authenticator whose header was present in the request.
        let most_specific_error = errors
            .into_iter()
            .min_by_key(|error| matches!(error, VerificationError::MissingHeader(_)));
        Err(most_specific_error.unwrap_or(VerificationError::SignatureMismatch))
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        self.0.first().map_or(&RejectAll as &dyn Authenticator, Box::as_ref).sign(outgoing, now)
    }

    fn signs_url(&self) -> bool {
        self.0.iter().any(|authenticator| authenticator.signs_url())
    }
}

/// Rejects every request.
pub(crate) struct RejectAll;

impl Authenticator for RejectAll {
    fn verify(&self, _: &Request, _: Time) -> Result<AuthOutcome, VerificationError> {
        Err(VerificationError::SignatureMismatch)
    }

    fn sign(&self, _: &mut OutgoingRequest, _: Time) -> Result<(), ValidationError> {
        Err(ValidationError::new("this source's secret is not a valid key for this provider")
            .with_hint("configure a separate source for this provider"))
    }
}

/// A POST request that is being signed.
pub(crate) struct OutgoingRequest<'a> {
    url: &'a str,
    pub headers: HeaderMap,
    pub query: String,
    pub body: Bytes,
}

impl<'a> OutgoingRequest<'a> {
    pub fn new(payload: Payload, url: &'a str) -> Result<Self, ValidationError> {
        let Payload { headers, query, body } = payload;
        let mut outgoing = Self { url, headers: HeaderMap::new(), query, body };
        headers.iter().try_for_each(|(name, value)| outgoing.set_header(name, value))?;
        Ok(outgoing)
    }

    pub fn set_header(&mut self, name: &str, value: &str) -> Result<(), ValidationError> {
        let header = name.parse::<HeaderName>().ok().zip(HeaderValue::from_str(value).ok());
        let insert_result =
            header.and_then(|(name, value)| self.headers.try_insert(name, value).ok());
        insert_result.map(|_| ()).ok_or_else(|| {
            ValidationError::new(format!("header `{name}` has an invalid name or value"))
        })
    }

    /// Sets the member `name` of the JSON body. Returns `false` if the body is not a JSON object.
    pub fn set_json_member(&mut self, name: &str, value: Value) -> bool {
        let json = parse_body::parse_json(self.body.clone());
        let is_object = json.kind() == JsonKind::Object;
        if is_object {
            self.body =
                parse_body::set_member(&json, name, value.to_string().as_bytes()).raw().clone();
        }
        is_object
    }

    pub fn as_request(&self) -> Request<'_> {
        let Self { url, headers, query, body } = self;
        Request { method: &Method::POST, url, query, headers, body }
    }

    pub fn into_payload(self) -> Payload {
        let headers = self.headers.iter().filter_map(|(name, value)| {
            Some((name.as_str(), str::from_utf8(value.as_bytes()).ok()?))
        });
        Payload { headers: headers.collect(), query: self.query, body: self.body }
    }
}

/// Checks that `sent_at` is within `tolerance` of `now`. Always succeeds if `tolerance` is `None`.
pub(crate) fn check_timestamp_tolerance(
    sent_at: Time,
    now: Time,
    tolerance: Option<Duration>,
) -> Result<(), VerificationError> {
    tolerance.map_or(Ok(()), |tolerance| {
        hookrelay_model::hmac::check_timestamp_age(sent_at, now, tolerance)
    })
}
