//! The `auth` setting: a bearer token, Basic credentials, or OAuth2 client credentials.

use hookrelay_model::{Secret, ValidationError, ValidationErrorKind, parse_choice};
use http::header::AUTHORIZATION;
use serde::Deserialize;

use crate::{
    OAuth2,
    endpoint::{Endpoint, require_http, take_credentials},
    validation::{self, AtKey},
};

const AUTH_FORMS_HINT: &str = "use { bearer }, { username, password }, \
    or { token_url, client_id, client_secret } with optional scope, audience and credentials_in";

#[derive(Default, Deserialize, PartialEq, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuthSettings {
    bearer: Option<Secret>,
    username: Option<String>,
    password: Option<Secret>,
    token_url: Option<Secret>,
    client_id: Option<String>,
    client_secret: Option<Secret>,
    scope: Option<String>,
    audience: Option<String>,
    credentials_in: Option<String>,
}

impl AuthSettings {
    pub fn apply_to_endpoint(mut self, endpoint: &mut Endpoint) -> Result<(), ValidationError> {
        if endpoint.headers.contains_key(AUTHORIZATION) {
            return Err(ValidationError::new("the URL or `headers` already contains credentials")
                .with_hint("keep only one of them"));
        }
        if let Some(token) = self.bearer.take() {
            endpoint.set_bearer_auth(&token).at_key("bearer")?;
        } else if let Some(username) = self.username.take() {
            if username.contains(':') {
                return Err(ValidationError::new("must not contain `:` in Basic authentication")
                    .prepend_path("username"));
            }
            let password = self.password.take();
            endpoint.set_basic_auth(&username, password.as_ref().map_or("", Secret::expose))?;
        } else {
            let oauth2 = self.take_oauth2()?;
            endpoint.redaction_list.add_url(&oauth2.token_url);
            endpoint
                .redaction_list
                .add_basic_credentials(&oauth2.client_id, oauth2.client_secret.expose());
            endpoint.connection.oauth2 = Some(oauth2);
        }
        if self == Self::default() {
            Ok(())
        } else {
            Err(ValidationError::new("mixes two kinds of authentication")
                .with_hint(AUTH_FORMS_HINT))
        }
    }

    fn take_oauth2(&mut self) -> Result<OAuth2, ValidationError> {
        let (Some(token_url), Some(client_id), Some(client_secret)) =
            (self.token_url.take(), self.client_id.take(), self.client_secret.take())
        else {
            return Err(ValidationError::new(
                "`bearer`, `username` or a required OAuth2 key is missing",
            )
            .with_kind(ValidationErrorKind::Missing)
            .with_hint(AUTH_FORMS_HINT));
        };
        let mut token_url = validation::parse_url(&token_url).at_key("token_url")?;
        require_http(&token_url).at_key("token_url")?;
        if take_credentials(&mut token_url).is_some() {
            return Err(ValidationError::new("must not contain a user or password")
                .with_hint("put them in `client_id` and `client_secret`")
                .prepend_path("token_url"));
        }
        let location = self.credentials_in.take();
        let locations = [("header", false), ("body", true)];
        let credentials_in_body =
            parse_choice("location", location.as_deref().unwrap_or("header"), &locations)
                .at_key("credentials_in")?;
        let params = [("scope", self.scope.take()), ("audience", self.audience.take())];
        let params = params.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        Ok(OAuth2 {
            token_url,
            client_id,
            client_secret,
            params: params.collect(),
            credentials_in_body,
        })
    }
}
