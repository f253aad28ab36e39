//! The target of an HTTP sink: its URI, static headers and credentials.

use bytes::Bytes;
use hookrelay_model::{Secret, SettingsReader, ValidationError, declare_settings};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE},
};
use serde::Deserialize;
use url::Url;

use crate::{
    ConnectionSettings,
    redaction::{MIN_TOKEN_LENGTH, RedactionList, percent_decode},
    tls::TlsSettings,
    validation::{self, AtKey},
};

pub struct Endpoint {
    /// Contains no user, password or fragment.
    pub uri: Uri,
    pub headers: HeaderMap,
    pub connection: ConnectionSettings,
    pub redaction_list: RedactionList,
}

declare_settings! {
    /// For a hosted service, whose address is rarely changed.
    #[derive(Deserialize, schemars::JsonSchema)]
    pub struct ServerSettings {
        #[setting(WriteOnly, role = Address)]
        server: Option<Secret>,
    }
}

impl Endpoint {
    /// For a service whose `url` setting contains the credential.
    pub fn from_secret_url(url: &Secret) -> Result<Self, ValidationError> {
        let mut endpoint = validation::parse_url(url).and_then(Self::new).at_key("url")?;
        // The last path segment is the token, and Mattermost includes it in error responses.
        endpoint.redaction_list.add(endpoint.uri.path().rsplit('/').next().unwrap_or(""));
        Ok(endpoint)
    }

    /// Takes [`ServerSettings`], and appends `path` to `server` or else to `default_server`.
    pub fn from_server_setting(
        settings: &mut SettingsReader,
        default_server: &str,
        path: &str,
    ) -> Result<Self, ValidationError> {
        let ServerSettings { server } = settings.take_declared()?;
        Self::from_server(server.or_else(|| Some(Secret::new(default_server))), path)
    }

    /// Appends `path` to the value of the `server` setting. Fails if `server` is `None`.
    pub fn from_server(server: Option<Secret>, path: &str) -> Result<Self, ValidationError> {
        let server = server.ok_or_else(|| ValidationError::missing_field("server"))?;
        let mut endpoint = validation::parse_url(&server).and_then(Self::new).at_key("server")?;
        endpoint.uri = endpoint.build_uri_with_path(path)?;
        Ok(endpoint)
    }

    /// `user:password@` becomes Basic authentication.
    pub fn new(mut url: Url) -> Result<Self, ValidationError> {
        require_http(&url)?;
        let mut redaction_list = RedactionList::default();
        redaction_list.add(url.password().unwrap_or(""));
        let credentials = take_credentials(&mut url);
        url.set_fragment(None);
        redaction_list.add_url(&url);
        let mut endpoint = Self {
            uri: parse_uri(url.into())?,
            headers: HeaderMap::new(),
            connection: ConnectionSettings::default(),
            redaction_list,
        };
        if let Some((user, password)) = credentials {
            endpoint.set_basic_auth(&user, &password)?;
        }
        Ok(endpoint)
    }

    pub fn set_basic_auth(&mut self, user: &str, password: &str) -> Result<(), ValidationError> {
        let encoded_credentials = self.redaction_list.add_basic_credentials(user, password);
        self.add_secret_header(AUTHORIZATION, &format!("Basic {encoded_credentials}"))
    }

    pub fn set_bearer_auth(&mut self, token: &Secret) -> Result<(), ValidationError> {
        self.add_secret_header(AUTHORIZATION, &format!("Bearer {}", token.expose().trim()))
    }

    /// Adds a header and registers its value for redaction.
    pub fn add_secret_header(
        &mut self,
        name: HeaderName,
        text: &str,
    ) -> Result<(), ValidationError> {
        let text = text.trim();
        let mut value = HeaderValue::from_str(text).map_err(|_| {
            ValidationError::new("contains a line break or another control character")
        })?;
        value.set_sensitive(true);
        if self.headers.contains_key(&name) {
            return Err(ValidationError::new(format!("the header `{name}` is set twice"))
                .with_hint("remove one; `user:password@` in the URL also sets `authorization`"));
        }
        // A response may echo the token without its scheme prefix.
        if let Some((_, token)) = text.split_once(' ')
            && (name == AUTHORIZATION || token.len() >= MIN_TOKEN_LENGTH)
        {
            self.redaction_list.add(token);
        }
        self.redaction_list.add(text);
        self.headers.insert(name, value);
        Ok(())
    }

    /// Appends `path`, which must be percent-encoded and start with a slash.
    pub fn build_uri_with_path(&self, path: &str) -> Result<Uri, ValidationError> {
        self.build_modified_uri(|url| {
            url.set_path(&[url.path().trim_end_matches('/'), path].concat())
        })
    }

    /// Sets one query parameter. The others are not re-encoded, because a signature may cover their
    /// exact text.
    pub fn build_uri_with_query_param(
        &self,
        name: &str,
        value: &str,
    ) -> Result<Uri, ValidationError> {
        let new_pair = format!("{name}={value}");
        let pairs = self.uri.query().into_iter().flat_map(|query| query.split('&'));
        let other_pairs = pairs.filter(|pair| pair.split('=').next() != Some(name));
        self.build_modified_uri(|url| {
            url.set_query(Some(&other_pairs.chain([&*new_pair]).collect::<Vec<_>>().join("&")))
        })
    }

    pub fn build_modified_uri(
        &self,
        modify: impl FnOnce(&mut Url),
    ) -> Result<Uri, ValidationError> {
        let mut url = validation::parse_url(&Secret::new(&self.uri.to_string()))?;
        modify(&mut url);
        parse_uri(url.into())
    }

    pub fn build_post(&self, content_type: &'static str, body: String) -> Request<Bytes> {
        let mut request = Request::new(body.into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = self.headers.clone();
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        request
    }

    pub fn build_json_post(&self, json: impl ToString) -> Request<Bytes> {
        self.build_post("application/json", json.to_string())
    }

    pub fn configure_tls(&mut self, settings: Option<TlsSettings>) -> Result<(), ValidationError> {
        self.connection.tls =
            TlsSettings::parse_and_register_secrets(settings, &mut self.redaction_list)?;
        Ok(())
    }
}

pub fn require_http(url: &Url) -> Result<(), ValidationError> {
    match url.scheme() {
        "http" | "https" => Ok(()),
        _ => Err(ValidationError::new("the URL must start with https:// or http://")),
    }
}

fn parse_uri(text: String) -> Result<Uri, ValidationError> {
    Uri::try_from(text).map_err(|error| ValidationError::new(format!("invalid URL: {error}")))
}

/// Removes the user and password from `url` and returns them percent-decoded.
pub fn take_credentials(url: &mut Url) -> Option<(String, String)> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let credentials = (
        percent_decode(url.username()).into(),
        percent_decode(url.password().unwrap_or("")).into(),
    );
    url.set_password(None).and(url.set_username("")).ok().map(|()| credentials)
}
