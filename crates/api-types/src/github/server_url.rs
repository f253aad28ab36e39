use hookrelay_model::{ValidationError, text::parse_http_url};
use serde::{Deserialize, Serialize};
use url::Url;

const PUBLIC_API_HOST: &str = "api.github.com";

/// The base URL of a GitHub API, without a trailing slash.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ServerUrl(String);

impl Default for ServerUrl {
    fn default() -> Self {
        Self(format!("https://{PUBLIC_API_HOST}"))
    }
}

impl TryFrom<String> for ServerUrl {
    type Error = ValidationError;

    /// Accepts the web URL or the API URL.
    fn try_from(text: String) -> Result<Self, ValidationError> {
        let scheme = if text.contains("://") { "" } else { "https://" };
        let url = parse_http_url(&format!("{scheme}{}", text.trim()));
        let url = url.filter(|url| url.query().is_none() && url.fragment().is_none());
        let url = url.ok_or_else(|| {
            ValidationError::new(
                "expected an address without credentials, such as https://ghe.example.com",
            )
        })?;
        let host = url.host_str().unwrap_or_default();
        let web_host = host.trim_start_matches("api.").trim_start_matches("www.");
        Ok(Self(match url.path().trim_end_matches('/') {
            _ if is_cloud_host(web_host) => format!("https://api.{web_host}"),
            "" => format!("{}/api/v3", url.origin().ascii_serialization()),
            path => format!("{}{path}", url.origin().ascii_serialization()),
        }))
    }
}

fn is_cloud_host(web_host: &str) -> bool {
    web_host == "github.com" || web_host.ends_with(".ghe.com")
}

impl ServerUrl {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether GitHub hosts this server. Enterprise Server has no rate limits by default.
    pub fn is_cloud(&self) -> bool {
        self.0.strip_prefix("https://api.").is_some_and(is_cloud_host)
    }

    /// Returns the base URL of the web interface.
    pub fn to_web_url(&self) -> String {
        match self.is_cloud() {
            true => self.0.replacen("api.", "", 1),
            false => self.0.trim_end_matches("/api/v3").into(),
        }
    }

    /// Returns the host name that Git and `gh` use.
    pub fn host(&self) -> String {
        let web_url = Url::parse(&self.to_web_url()).ok();
        web_url.and_then(|url| url.host_str().map(Into::into)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn web_and_api_urls_normalize_to_the_same_server() {
        for (input, expected_api_url, expected_web_url) in [
            ("GitHub.com", "https://api.github.com", "https://github.com"),
            ("http://api.github.com/", "https://api.github.com", "https://github.com"),
            ("https://acme.ghe.com", "https://api.acme.ghe.com", "https://acme.ghe.com"),
            (" git.example ", "https://git.example/api/v3", "https://git.example"),
            ("https://git.example/api/v3/", "https://git.example/api/v3", "https://git.example"),
        ] {
            let server = ServerUrl::try_from(input.to_owned()).unwrap();
            assert_eq!(
                (server.as_str(), &*server.to_web_url()),
                (expected_api_url, expected_web_url)
            );
            assert_eq!(server.is_cloud(), !input.contains("example"));
            assert_eq!(ServerUrl::try_from(expected_api_url.to_owned()).unwrap(), server);
        }
        assert!(ServerUrl::try_from("https://token@git.example".to_owned()).is_err());
    }
}
