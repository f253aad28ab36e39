//! Token authentication: the request carries the secret itself.

use hookrelay_model::{
    Secret, Time, ValidationError,
    hmac::{Encoding, get_required_header},
};
use http::{HeaderName, header::AUTHORIZATION};

use super::{AuthOutcome, Authenticator, OutgoingRequest, RejectAll};
use crate::{Request, VerificationError, parse_body};

pub(crate) enum TokenLocation {
    /// The entire value of this header.
    Header(HeaderName),
    Bearer,
    /// The secret is `user:password`, or only the password.
    Basic,
    /// The `access_token` query parameter, or else a bearer token.
    BearerOrQuery,
}

impl TokenLocation {
    pub fn from_header(name: &'static str) -> Self {
        Self::Header(HeaderName::from_static(name))
    }

    pub fn into_authenticator(self, secrets: &[Secret]) -> Box<dyn Authenticator> {
        Box::new(TokenAuthenticator { location: self, secrets: secrets.to_vec() })
    }
}

struct TokenAuthenticator {
    location: TokenLocation,
    secrets: Vec<Secret>,
}

impl TokenAuthenticator {
    fn matches_any_secret(&self, credential: &[u8]) -> bool {
        self.secrets.iter().any(|secret| secret.matches(credential))
    }
}

impl Authenticator for TokenAuthenticator {
    fn verify(&self, request: &Request, _: Time) -> Result<AuthOutcome, VerificationError> {
        let is_valid = match &self.location {
            TokenLocation::Header(name) => {
                self.matches_any_secret(get_required_header(request.headers, name)?.as_bytes())
            }
            TokenLocation::BearerOrQuery
                if let Some(token) =
                    parse_body::get_form_field(request.query.as_bytes(), "access_token") =>
            {
                self.matches_any_secret(token.as_bytes())
            }
            TokenLocation::Bearer | TokenLocation::BearerOrQuery => self
                .matches_any_secret(get_authorization_credentials(request, "bearer")?.as_bytes()),
            TokenLocation::Basic => {
                let credentials =
                    Encoding::Base64.decode(get_authorization_credentials(request, "basic")?);
                let credentials =
                    credentials.ok_or(VerificationError::MalformedHeader(AUTHORIZATION))?;
                let password = credentials.splitn(2, |byte| *byte == b':').nth(1);
                self.matches_any_secret(&credentials)
                    || password.is_some_and(|password| self.matches_any_secret(password))
            }
        };
        if is_valid {
            Ok(AuthOutcome::Authenticated)
        } else {
            Err(VerificationError::WrongCredentials)
        }
    }

    fn is_basic(&self) -> bool {
        matches!(self.location, TokenLocation::Basic)
    }

    fn sign(&self, outgoing: &mut OutgoingRequest, now: Time) -> Result<(), ValidationError> {
        let Some(secret) = self.secrets.first().map(Secret::expose) else {
            return RejectAll.sign(outgoing, now);
        };
        match &self.location {
            TokenLocation::Header(name) => outgoing.set_header(name.as_str(), secret),
            TokenLocation::Bearer | TokenLocation::BearerOrQuery => {
                outgoing.set_header("authorization", &format!("Bearer {secret}"))
            }
            TokenLocation::Basic => {
                let user_prefix = if secret.contains(':') { "" } else { "hookrelay:" };
                let credentials =
                    Encoding::Base64.encode(format!("{user_prefix}{secret}").as_bytes());
                outgoing.set_header("authorization", &format!("Basic {credentials}"))
            }
        }
    }
}

fn get_authorization_credentials<'a>(
    request: &Request<'a>,
    scheme: &str,
) -> Result<&'a str, VerificationError> {
    match get_required_header(request.headers, &AUTHORIZATION)?.split_once(' ') {
        Some((request_scheme, credentials)) if request_scheme.eq_ignore_ascii_case(scheme) => {
            Ok(credentials.trim())
        }
        _ => Err(VerificationError::MalformedHeader(AUTHORIZATION)),
    }
}
