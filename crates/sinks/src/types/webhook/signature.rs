use hookrelay_model::{
    Secret, ValidationError, ValidationErrorKind,
    hmac::{HmacScheme, HmacSigner},
    parse_choice,
};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// How a webhook is signed: a named scheme, or a table that describes a custom HMAC scheme.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Signature {
    #[default]
    Standard,
    Hex,
    Timestamped,
    Sha256,
    None,
    Custom {
        scheme: Box<HmacScheme>,
        /// The scheme's header names, in their original case.
        header_names: Vec<String>,
    },
}

const NAMED_SCHEMES: [(&str, Signature); 5] = [
    ("standard", Signature::Standard),
    ("hex", Signature::Hex),
    ("timestamped", Signature::Timestamped),
    ("sha256", Signature::Sha256),
    ("none", Signature::None),
];

impl Signature {
    /// Returns the header names that the operator configured, in their original case.
    pub fn list_header_names(&self) -> Vec<String> {
        match self {
            Self::Custom { header_names, .. } => header_names.clone(),
            _ => Vec::new(),
        }
    }

    pub(super) fn build_signer(
        &self,
        secrets: &[Secret],
    ) -> Result<Option<HmacSigner>, ValidationError> {
        Ok(Some(match self {
            Self::None => return Ok(None),
            _ if secrets.is_empty() => {
                return Err(ValidationError::new("a webhook needs a secret to sign with")
                    .with_kind(ValidationErrorKind::Missing)
                    .with_hint("set `secret`, or disable signing with `signature = \"none\"`")
                    .prepend_path("secret"));
            }
            Self::Standard => HmacScheme::standard().to_signer(secrets),
            Self::Hex => HmacScheme::hex().to_signer(secrets),
            Self::Timestamped => HmacScheme::timestamped().to_signer(secrets),
            Self::Sha256 => HmacScheme::sha256().to_signer(secrets),
            Self::Custom { scheme, .. } => scheme.to_signer(secrets),
        }))
    }
}

impl<'de> Deserialize<'de> for Signature {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let build_error =
            || D::Error::custom("expected standard, hex, timestamped, sha256, none, or a table");
        match Value::deserialize(deserializer)? {
            // The error omits the value, because users put the secret here by mistake.
            Value::String(name) => {
                parse_choice("signature", &name, &NAMED_SCHEMES).map_err(|_| build_error())
            }
            table @ Value::Object(_) => {
                let header_names = ["header", "timestamp_header", "id_header"]
                    .into_iter()
                    .filter_map(|key| Some(table.get(key)?.as_str()?.trim().to_owned()))
                    .collect();
                let scheme = serde_json::from_value(table).map_err(D::Error::custom)?;
                Ok(Self::Custom { scheme, header_names })
            }
            _ => Err(build_error()),
        }
    }
}

impl JsonSchema for Signature {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Signature".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        HmacScheme::build_setting_schema(generator, &NAMED_SCHEMES.map(|(name, _)| name))
    }
}
