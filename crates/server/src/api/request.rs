//! The request extractor of API handlers: the principal, the query and the body.

use std::sync::Arc;

use axum::{
    body::Body,
    extract::{FromRequest, FromRequestParts, Path, Request},
};
use bytes::Bytes;
use hookrelay_api_types::{Filter, Pagination};
use hookrelay_control::{Control, Error, Principal, parse_json};
use hookrelay_github::Github;
use hookrelay_model::SettingsReader;
use http::{HeaderValue, header, request::Parts};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    ServerState,
    bearer_token::parse_bearer_token,
    body::BodyBuffer,
    response::{ApiError, Response},
};

/// The default limit on a request body.
const MAX_BODY_BYTES: usize = 1 << 20;

/// An authenticated request. Its body has not been read.
pub struct ApiRequest {
    pub state: Arc<ServerState>,
    pub principal: Principal,
    parts: Parts,
    /// The mutex only makes the type `Sync`.
    body: parking_lot::Mutex<Body>,
}

impl FromRequest<Arc<ServerState>> for ApiRequest {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &Arc<ServerState>) -> Result<Self, ApiError> {
        let (parts, body) = request.into_parts();
        let token = parse_bearer_token(&parts.headers).ok_or(Error::Unauthenticated)?;
        let principal = state.control.authenticator.authenticate(token).await?;
        Ok(Self { state: state.clone(), principal, parts, body: body.into() })
    }
}

impl ApiRequest {
    pub fn control(&self) -> &Control {
        &self.state.control
    }

    pub fn github(&self) -> &Github {
        &self.state.github
    }

    pub fn is_on_public_listener(&self) -> bool {
        self.parts.extensions.get() == Some(&crate::ListenerScope::All)
    }

    pub fn get_header(&self, name: &str) -> Option<&[u8]> {
        self.parts.headers.get(name).map(HeaderValue::as_bytes)
    }

    /// Returns the route's only path parameter.
    pub async fn read_path_parameter(&mut self) -> Result<String, ApiError> {
        let path = Path::from_request_parts(&mut self.parts, &()).await;
        path.map(|Path(value)| value).map_err(|_| ApiError::route_not_found())
    }

    /// Returns a reader of the query parameters. A parameter with an empty value is treated as
    /// absent, like an empty form field.
    pub fn parse_query(&self) -> Result<SettingsReader, ApiError> {
        let pairs = self.query_pairs().filter(|(_, value)| !value.is_empty());
        Ok(SettingsReader::new(pairs.collect::<Value>())?)
    }

    /// Deserialises the query as `T`, rejecting unknown parameters.
    pub fn deserialize_query<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        Ok(self.parse_query()?.take_all()?)
    }

    /// Deserialises the JSON body as `T`, rejecting unknown keys.
    pub async fn deserialize_body<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        self.deserialize_body_with_limit(MAX_BODY_BYTES).await
    }

    pub async fn deserialize_body_with_limit<T: DeserializeOwned>(
        &self,
        max_bytes: usize,
    ) -> Result<T, ApiError> {
        Ok(SettingsReader::new(self.read_json_body(max_bytes).await?)?.take_all()?)
    }

    pub fn parse_list_query(&self) -> Result<(Filter, Pagination), ApiError> {
        let mut query = self.parse_query()?;
        let filter_and_pagination = (query.take()?, query.take()?);
        query.finish()?;
        Ok(filter_and_pagination)
    }

    pub async fn read_body(&self, buffer: &mut BodyBuffer<'_>) -> Result<Bytes, ApiError> {
        let body = std::mem::take(&mut *self.body.lock());
        Ok(buffer.read_body(body, &self.parts.headers).await?.bytes)
    }

    /// Returns the fields of the JSON body. An empty body has no fields.
    pub async fn read_body_fields(&self) -> Result<SettingsReader, ApiError> {
        Ok(SettingsReader::new(self.read_json_body(MAX_BODY_BYTES).await?)?)
    }

    /// Deserialises the JSON body as `T`, without checking for unknown keys.
    pub async fn read_json_body<T: DeserializeOwned>(
        &self,
        max_bytes: usize,
    ) -> Result<T, ApiError> {
        let bytes = self.read_body(&mut self.state.body_reader.create_buffer(max_bytes)).await?;
        let bytes = bytes.trim_prefix("\u{feff}".as_bytes());
        let json = if bytes.trim_ascii().is_empty() { &b"{}"[..] } else { bytes };
        Ok(parse_json(json)?)
    }

    /// Adds a `Link: rel="next"` header if `cursor` is set.
    pub fn add_next_page_link(&self, mut response: Response, cursor: Option<String>) -> Response {
        let link = cursor.and_then(|cursor| {
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(self.query_pairs().filter(|(name, _)| name != "cursor"));
            let (query, snapshot) =
                (query.append_pair("cursor", &cursor).finish(), self.state.registry.snapshot());
            let prefix = snapshot.config.path_prefix();
            format!("<{prefix}{}?{query}>; rel=\"next\"", self.parts.uri.path()).parse().ok()
        });
        response.headers_mut().extend(link.map(|link: HeaderValue| (header::LINK, link)));
        response
    }

    pub fn query_pairs(&self) -> form_urlencoded::Parse<'_> {
        form_urlencoded::parse(self.parts.uri.query().unwrap_or_default().as_bytes())
    }
}
