//! The HTTP client that commands use to call a running relay's API.

use std::{fmt, time::Duration};

use anyhow::{Context, anyhow, bail, ensure};
use hookrelay_api_types::{ErrorBody, ErrorCode, RATE_LIMIT_RESET_HEADER, UNKNOWN_ROUTE_HEADER};
use hookrelay_model::{Secret, Time, policy::is_loopback};
use hookrelay_server::LOCAL_HOST;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url, header};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    api_response::ApiResponse,
    output::{OutputFormat, escape_to_single_line},
};
use crate::{
    data_directory,
    installation::{Installation, PathOptions},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the slowest expected request, such as a bulk replay or a test of a slow mail server.
const READ_TIMEOUT: Duration = Duration::from_secs(15 * 60);

/// Selects the relay that a command connects to. Tokens come from environment variables, because
/// arguments are visible in `ps`.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Finding the relay")]
pub struct ConnectionOptions {
    #[command(flatten)]
    pub paths: PathOptions,
    /// URL of a remote relay, whose token is in HOOKRELAY_TOKEN [default: the relay running on the
    /// data directory] [env: HOOKRELAY_SERVER]
    #[arg(long, value_name = "URL")]
    pub server: Option<String>,
}

/// The flags of a read-only command.
#[derive(clap::Args)]
pub struct ReadOptions {
    #[command(flatten)]
    pub format: OutputFormat,
    #[command(flatten)]
    pub connection_options: ConnectionOptions,
}

/// No server was specified, and no relay is running on the data directory.
#[derive(Debug, thiserror::Error)]
#[error(
    "no relay is running on the data directory {0}\n  Start one with `hookrelay serve`, or \
         select a running one with --data DIR, --config FILE or --server URL."
)]
pub struct RelayNotRunning(std::path::PathBuf);

/// An error response from the API.
#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: ErrorCode,
    /// Set if `code` is `GithubLimited`.
    pub rate_limit_reset_at: Option<Time>,
    message: String,
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        f.write_str(match self.status {
            StatusCode::UNAUTHORIZED => {
                "\n  Set HOOKRELAY_TOKEN to a token of this relay. On its own machine, unset it to \
                 use the admin token."
            }
            StatusCode::FORBIDDEN => {
                "\n  Set HOOKRELAY_TOKEN to a token that has the required grant."
            }
            _ => "",
        })
    }
}

impl std::error::Error for ApiError {}

pub struct ApiClient {
    http_client: reqwest::Client,
    base_url: Url,
    /// The URL that requests are sent to. It differs from `base_url` for a local relay that uses
    /// HTTPS.
    request_base_url: Url,
    token: Secret,
}

impl ConnectionOptions {
    /// Builds a client without sending a request. Fails with [`RelayNotRunning`] if no relay is
    /// found.
    pub fn connect(&self) -> anyhow::Result<ApiClient> {
        let installation = Installation::locate(&self.paths)?;
        let server_url = self.server.as_deref().or(installation.get_variable("HOOKRELAY_SERVER"));
        let local_api = data_directory::read_api_address(&installation)
            .or_else(|error| server_url.map(|_| None).ok_or(error))?;
        // An explicit HTTPS server is used as given, with normal certificate verification.
        let usable_local_api = local_api.filter(|usable_local_api| {
            server_url.is_none() || usable_local_api.certificate.is_none()
        });
        let local_url =
            usable_local_api.as_ref().map(|api| parse_base_url(&api.url)).transpose()?;
        let base_url = match server_url {
            Some(server_url) => parse_base_url(server_url)?,
            None => local_url
                .clone()
                .ok_or_else(|| RelayNotRunning(installation.data_directory.clone()))?,
        };
        let token = match installation.get_variable("HOOKRELAY_TOKEN") {
            Some(token) => Secret::new(token),
            // Send the admin token only to the local relay: even another loopback port may be a
            // tunnel to a remote host.
            None if local_url.as_ref() == Some(&base_url) => {
                data_directory::load_admin_token(&installation)?
            }
            None => bail!("set HOOKRELAY_TOKEN to a token of the relay at {base_url}"),
        };
        let is_printable_ascii = token.expose().bytes().all(|byte| (b' '..=b'~').contains(&byte));
        ensure!(
            is_printable_ascii,
            "the token contains a character that is not printable ASCII; copy it again"
        );

        let mut client_builder = reqwest::Client::builder()
            .user_agent(concat!("hookrelay/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(READ_TIMEOUT);
        if is_loopback(&base_url) || local_url.as_ref() == Some(&base_url) {
            client_builder = client_builder.no_proxy();
        }
        let mut request_base_url = base_url.clone();
        if let Some(data_directory::LocalApi { socket, certificate: Some(pem), .. }) =
            usable_local_api
        {
            request_base_url = parse_base_url(&format!("https://{LOCAL_HOST}:{}", socket.port()))?;
            let local_certificate = reqwest::Certificate::from_pem(pem.as_bytes())?;
            client_builder =
                client_builder.resolve(LOCAL_HOST, socket).tls_certs_only([local_certificate]);
        } else if base_url.scheme() == "http" {
            client_builder = client_builder.tls_certs_only([]);
        }
        Ok(ApiClient { http_client: client_builder.build()?, base_url, request_base_url, token })
    }
}

/// A `path` is a list of segments, so that a user-supplied name cannot span several segments.
impl ApiClient {
    /// The API's base URL, without a trailing slash.
    pub fn base_url_text(&self) -> &str {
        self.base_url.as_str().trim_end_matches('/')
    }

    /// Returns the base URL without a trailing slash, or `None` if it is an `admin_listen` address,
    /// which does not accept webhooks.
    pub async fn get_hooks_base_url(&self) -> Option<&str> {
        let response = self.build_request(Method::GET, &["hook", ""]).send().await.ok()?;
        let accepts_hooks =
            response.json::<ErrorBody>().await.ok()?.error.code == ErrorCode::UnknownSource;
        accepts_hooks.then(|| self.base_url_text())
    }

    pub async fn get_json<T: DeserializeOwned>(
        &self,
        path: &[&str],
    ) -> anyhow::Result<ApiResponse<T>> {
        self.send_and_parse_json(self.build_request(Method::GET, path)).await
    }

    pub async fn post_json<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> anyhow::Result<ApiResponse<T>> {
        self.send_and_parse_json(self.build_request(Method::POST, path).json(body)).await
    }

    /// Returns up to `limit` items, following pagination cursors.
    pub async fn list_items<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &impl Serialize,
        limit: usize,
    ) -> anyhow::Result<Vec<ApiResponse<T>>> {
        let (mut items, mut cursor) = (Vec::new(), None);
        loop {
            let request = self.build_request(Method::GET, path).query(query);
            let response = self.send_request(request.query(&[("cursor", cursor)])).await?;
            cursor = self.get_next_cursor(&response);
            items.extend(
                response
                    .json::<Vec<ApiResponse<T>>>()
                    .await
                    .with_context(|| self.format_unexpected_response())?,
            );
            if cursor.is_none() || items.len() >= limit {
                items.truncate(limit);
                return Ok(items);
            }
        }
    }

    /// Builds an authenticated request, to send with [`Self::send_and_parse_json`] or
    /// [`Self::send_request`].
    pub fn build_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.request_base_url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            // URL normalisation removes `.` and `..`, which would turn `cancel .` into the route
            // that cancels all deliveries.
            let escape_dot_segment =
                |segment| if matches!(segment, "." | "..") { "%2E" } else { segment };
            segments.pop_if_empty().extend(path.iter().copied().map(escape_dot_segment));
        }
        self.http_client.request(method, url).bearer_auth(self.token.expose())
    }

    pub async fn send_and_parse_json<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> anyhow::Result<ApiResponse<T>> {
        self.send_request(request)
            .await?
            .json()
            .await
            .with_context(|| self.format_unexpected_response())
    }

    /// Fails with an [`ApiError`] if the status is not 2xx.
    pub async fn send_request(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(|error| {
            let error = anyhow::Error::new(error);
            anyhow!(
                "no response from the relay at {}: {}\n  Check that it is running at this \
                     address.",
                self.base_url,
                error.root_cause()
            )
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let is_known_route = !response.headers().contains_key(UNKNOWN_ROUTE_HEADER);
        let rate_limit_reset_at = response
            .headers()
            .get(RATE_LIMIT_RESET_HEADER)
            .and_then(|value| value.to_str().ok()?.parse().ok());
        let error = response.json::<ErrorBody>().await.ok().map(|body| body.error);
        let message = match &error {
            _ if status == StatusCode::UNAUTHORIZED => "the relay refused the token".into(),
            _ if status.is_redirection() => {
                format!("{} redirects; set --server to the final URL, with https://", self.base_url)
            }
            Some(error) if is_known_route => {
                error.message.lines().map(escape_to_single_line).collect::<Vec<_>>().join("\n")
            }
            _ => format!("{} ({status})", self.format_unexpected_response()),
        };
        let code = error.map_or(ErrorCode::Unknown, |error| error.code);
        Err(ApiError { status, code, rate_limit_reset_at, message }.into())
    }

    /// Returns the `cursor` parameter of the `Link` header. The rest of that URL is ignored, so
    /// that a response cannot direct the token to another host.
    fn get_next_cursor(&self, response: &Response) -> Option<String> {
        let link = response.headers().get(header::LINK)?.to_str().ok()?;
        let next_url = self.base_url.join(link.strip_prefix('<')?.split_once('>')?.0).ok()?;
        next_url.query_pairs().find(|(name, _)| name == "cursor").map(|(_, cursor)| cursor.into())
    }

    fn format_unexpected_response(&self) -> String {
        format!(
            "{} did not respond like this version's API; check the address, which is \
                 `admin_listen` if that is set",
            self.base_url
        )
    }
}

/// Parses the relay's URL. Errors omit `text`, which may be a token pasted by mistake.
fn parse_base_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("the server must be a URL that starts with https:// or http://")?;
    ensure!(
        url.username().is_empty() && url.password().is_none() && url.query().is_none(),
        "the server URL must not contain credentials or a query; put the token in \
             HOOKRELAY_TOKEN"
    );
    Ok(url)
}
