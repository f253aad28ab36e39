//! Setting types that are validated during deserialization. No error includes its input.

use std::net::{IpAddr, Ipv6Addr};

use hookrelay_model::{Grant, Secret, ValidationError};
use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;
use url::Url;

/// The name of the source that handles requests for any name that no other source has.
pub const WILDCARD_SOURCE: &str = "*";

fn to_normalized_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_ascii_lowercase())
}

/// `host:port`.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "String")]
pub struct ListenAddress(pub String);

impl TryFrom<Value> for ListenAddress {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let is_host = |host: &str| match host.strip_circumfix('[', ']') {
            Some(ipv6_text) => ipv6_text.parse::<Ipv6Addr>().is_ok(),
            None => url::Host::parse(host).is_ok(),
        };
        let address = to_normalized_text(&value);
        match address.rsplit_once(':') {
            Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(Self(address)),
            _ => Err(r#"expected host:port, such as "127.0.0.1:8080" or "[::]:8080""#),
        }
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(try_from = "Secret")]
pub struct DatabaseUrl(pub Secret);

impl TryFrom<Secret> for DatabaseUrl {
    type Error = &'static str;

    fn try_from(url: Secret) -> Result<Self, Self::Error> {
        let (scheme, after_scheme) = url.expose().trim().split_once("://").unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            scheme @ ("postgres" | "postgresql") => {
                Ok(Self(Secret::new(&format!("{scheme}://{after_scheme}"))))
            }
            _ => Err("expected a postgres:// URL; for SQLite, omit `database` and set `data`"),
        }
    }
}

/// An http or https URL without credentials, query or fragment.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub struct BaseUrl(#[schemars(with = "String")] pub Url);

impl TryFrom<String> for BaseUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(r#"expected an absolute URL, such as "https://hooks.example.com""#)?;
        let disallowed_parts = [url.password(), url.query(), url.fragment()];
        if !url.username().is_empty() || disallowed_parts.iter().any(Option::is_some) {
            return Err("this URL cannot have a user, a password, a query or a fragment");
        }
        Ok(Self(url))
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
pub struct Network(#[schemars(with = "String")] pub IpNet);

impl TryFrom<String> for Network {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        let network =
            network.map_err(|_| r#"expected a network such as "10.1.0.0/16", or one address"#)?;
        Ok(Self(network.trunc()))
    }
}

/// One hash, or a list of hashes during a rotation.
#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "Value")]
#[schemars(with = "hookrelay_model::Secrets")]
pub struct SlugHashes(pub Vec<[u8; 32]>);

impl TryFrom<Value> for SlugHashes {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let hashes = match value {
            Value::Array(list) if !list.is_empty() => list,
            single_hash => vec![single_hash],
        };
        let decoded_hashes =
            hashes.iter().map(|hash| hex::FromHex::from_hex(to_normalized_text(hash)).ok());
        decoded_hashes.collect::<Option<_>>().map(Self).ok_or(
            "expected the slug's SHA-256 as 64 hex digits, as `printf %s SLUG | sha256sum` prints it",
        )
    }
}

/// Checks that `name` is safe to use in URL paths, headers and logs.
pub fn validate_name(name: &str) -> Result<(), ValidationError> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.:/".contains(c);
    let is_empty_or_dot_segment = |part: &str| matches!(part, "" | "." | "..");
    if name.eq_ignore_ascii_case("ingest") {
        Err(ValidationError::new("the name `ingest` is reserved for the send API")
            .with_hint("choose another name"))
    } else if name.len() > 100
        || !name.chars().all(is_allowed)
        || name.split('/').any(is_empty_or_dot_segment)
    {
        Err(ValidationError::new("this is not a valid name")
            .with_hint("use 1 to 100 of A-Z, a-z, 0-9 and `_-.:`, with `/` only between words"))
    } else {
        Ok(())
    }
}

pub fn validate_source_name(name: &str) -> Result<(), ValidationError> {
    if name == WILDCARD_SOURCE { Ok(()) } else { validate_name(name) }
}

pub fn parse_renamed_from(name: Option<String>) -> Result<Option<String>, ValidationError> {
    let name = name.map(|name| name.trim().to_owned());
    let result = name.as_deref().map(validate_source_name);
    result.transpose().map(|_| name).map_err(|error| error.prepend_path("renamed_from"))
}

/// Parses the names in a `grants` setting.
pub(super) fn parse_grants(names: &[String]) -> Result<Vec<Grant>, ValidationError> {
    let parse_grant = |name: &String| {
        let name = name.trim().to_ascii_lowercase();
        name.parse().map_err(|_| {
            ValidationError::unknown_name("grant", &name, Grant::NAMES.iter().copied())
                .prepend_path("grants")
        })
    };
    names.iter().map(parse_grant).collect()
}
