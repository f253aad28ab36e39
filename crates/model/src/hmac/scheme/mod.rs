//! The description of an HMAC signature scheme.

mod settings;

use std::borrow::Cow;

use aws_lc_rs::hmac;
use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use http::HeaderName;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::Deserialize;

use self::settings::SchemeSettings;
use crate::{Secret, Time, ValidationError};

/// An HMAC signature scheme: the signed text, the algorithm and the headers.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "SchemeSettings")]
#[schemars(with = "SchemeSettings")]
pub struct HmacScheme {
    pub header: HeaderName,
    pub hash: HashAlgorithm,
    pub encoding: Encoding,
    pub key_format: KeyFormat,
    /// The prefix of each signature, such as `sha256=`.
    pub prefix: String,
    /// Whether a signature is also accepted without its prefix.
    pub prefix_optional: bool,
    /// Template of the signed text, with the placeholders `{body}`, `{timestamp}`, `{id}`, `{url}`
    /// and `{method}`.
    pub signed_template: String,
    /// If set, the header is a list of signatures, any of which may match.
    pub separator: Option<char>,
    /// The prefix of the timestamp, if the timestamp is an item of the `separator`-delimited list.
    pub timestamp_prefix: Option<String>,
    pub timestamp_header: Option<HeaderName>,
    pub timestamp_format: TimestampFormat,
    pub id_header: Option<HeaderName>,
}

impl HmacScheme {
    /// Hex-encoded HMAC-SHA256 of the body, without a prefix. Header names, here and in the builder
    /// methods, must be lowercase.
    pub fn new(header: &'static str) -> Self {
        Self {
            header: HeaderName::from_static(header),
            hash: HashAlgorithm::Sha256,
            encoding: Encoding::Hex,
            key_format: KeyFormat::Text,
            prefix: String::new(),
            prefix_optional: false,
            signed_template: "{body}".into(),
            separator: None,
            timestamp_prefix: None,
            timestamp_header: None,
            timestamp_format: TimestampFormat::Seconds,
            id_header: None,
        }
    }

    /// The scheme of the Standard Webhooks specification.
    pub fn standard() -> Self {
        Self {
            key_format: KeyFormat::Standard,
            id_header: Some(HeaderName::from_static("webhook-id")),
            ..Self::hex().base64().separator(' ').signed_template("{id}.{timestamp}.{body}")
        }
    }

    /// `webhook-signature: v1,<hex>`, with the timestamp in `webhook-timestamp`.
    pub fn hex() -> Self {
        let scheme = Self::new("webhook-signature")
            .signature_prefix("v1,")
            .signed_template("{timestamp}.{body}");
        scheme.timestamp_header("webhook-timestamp")
    }

    /// `X-Signature: t=<Unix seconds>,v1=<hex>`.
    pub fn timestamped() -> Self {
        let scheme =
            Self::new("x-signature").separator(',').timestamp_prefix("t=").signature_prefix("v1=");
        scheme.signed_template("{timestamp}.{body}")
    }

    /// `X-Hookrelay-Signature-256: sha256=<hex>`.
    pub fn sha256() -> Self {
        Self::new("x-hookrelay-signature-256").signature_prefix("sha256=")
    }

    pub fn header(self, header_name: &'static str) -> Self {
        Self { header: HeaderName::from_static(header_name), ..self }
    }

    pub fn signature_prefix(self, signature_prefix: &str) -> Self {
        Self { prefix: signature_prefix.into(), ..self }
    }

    pub fn base64(self) -> Self {
        Self { encoding: Encoding::Base64, ..self }
    }

    pub fn signed_template(self, template: &str) -> Self {
        Self { signed_template: template.into(), ..self }
    }

    pub fn separator(self, separator: char) -> Self {
        Self { separator: Some(separator), ..self }
    }

    pub fn timestamp_prefix(self, prefix: &str) -> Self {
        Self { timestamp_prefix: Some(prefix.into()), ..self }
    }

    pub fn timestamp_header(self, header_name: &'static str) -> Self {
        Self { timestamp_header: Some(HeaderName::from_static(header_name)), ..self }
    }

    /// Returns the JSON Schema of a setting that accepts either one of `scheme_names` or a scheme
    /// table.
    pub fn build_setting_schema(generator: &mut SchemaGenerator, scheme_names: &[&str]) -> Schema {
        json_schema!({ "anyOf": [{ "enum": scheme_names }, generator.subschema_for::<Self>()] })
    }

    /// Fails if `secret` cannot be decoded as `key_format`.
    pub fn validate_secret(&self, secret: &Secret) -> Result<(), ValidationError> {
        match (self.key_format, self.key_format.decode(secret.expose())) {
            (KeyFormat::Hex | KeyFormat::Base64, None) => {
                Err(ValidationError::new("the secret is not in the encoding that `key` specifies")
                    .with_hint("check the secret, or remove `key` to use it as text"))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn decode_key<'a>(&self, secret: &'a Secret) -> Cow<'a, [u8]> {
        self.key_format
            .decode(secret.expose())
            .map_or(secret.expose().as_bytes().into(), Cow::Owned)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HashAlgorithm {
    Sha1,
    #[default]
    Sha256,
    Sha384,
    Sha512,
}

impl HashAlgorithm {
    pub fn create_key(self, bytes: &[u8]) -> hmac::Key {
        let algorithm = match self {
            Self::Sha1 => hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha384 => hmac::HMAC_SHA384,
            Self::Sha512 => hmac::HMAC_SHA512,
        };
        hmac::Key::new(algorithm, bytes)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Hex,
    Base64,
    Base64Url,
}

const OPTIONAL_PADDING_CONFIG: GeneralPurposeConfig =
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
const BASE64: GeneralPurpose = GeneralPurpose::new(&alphabet::STANDARD, OPTIONAL_PADDING_CONFIG);
const BASE64_URL: GeneralPurpose =
    GeneralPurpose::new(&alphabet::URL_SAFE, OPTIONAL_PADDING_CONFIG.with_encode_padding(false));

impl Encoding {
    pub fn encode(self, bytes: &[u8]) -> String {
        match self {
            Self::Hex => hex::encode(bytes),
            Self::Base64 => BASE64.encode(bytes),
            Self::Base64Url => BASE64_URL.encode(bytes),
        }
    }

    pub fn decode(self, text: &str) -> Option<Vec<u8>> {
        match self {
            Self::Hex => {
                let mut bytes = vec![0; text.len() / 2];
                hex::decode_to_slice(text, &mut bytes).ok().map(|()| bytes)
            }
            Self::Base64 => BASE64.decode(text).ok(),
            Self::Base64Url => BASE64_URL.decode(text).ok(),
        }
    }
}

/// How a secret is decoded into the HMAC key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KeyFormat {
    #[default]
    Text,
    Hex,
    Base64,
    /// `whsec_` followed by base64. Any other secret is used as text.
    Standard,
}

impl KeyFormat {
    fn decode(self, secret: &str) -> Option<Vec<u8>> {
        let secret = secret.trim();
        let key = match self {
            Self::Text => None,
            Self::Hex => Encoding::Hex.decode(secret),
            Self::Base64 => Encoding::Base64.decode(secret),
            Self::Standard => Encoding::Base64.decode(secret.strip_prefix("whsec_")?),
        };
        key.filter(|key| !key.is_empty())
    }
}

/// The format of the signed timestamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TimestampFormat {
    #[default]
    Seconds,
    Milliseconds,
    Rfc3339,
}

impl TimestampFormat {
    pub fn format_time(self, time: Time) -> String {
        match self {
            Self::Seconds => time.unix_seconds().to_string(),
            Self::Milliseconds => time.0.to_string(),
            Self::Rfc3339 => time.to_string(),
        }
    }

    pub fn parse_time(self, text: &str) -> Option<Time> {
        match self {
            Self::Seconds => text.parse().ok().map(Time::from_unix_seconds),
            Self::Milliseconds => text.parse().ok().map(Time),
            Self::Rfc3339 => text.parse().ok(),
        }
    }
}
