//! The authentication scheme that a source selects with the `scheme` setting.

use hookrelay_model::{
    SettingsReader, ValidationError, declare_settings, hmac::HmacScheme, parse_choice,
};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;
use serde_json::Value;

use super::{AuthenticatorResult, ConfigContext, TokenLocation};

#[derive(Clone)]
pub(crate) enum AuthScheme {
    Timestamped,
    Sha256,
    Bearer,
    Basic,
    /// An HMAC scheme that is defined by a table in the source's settings.
    Custom(Box<HmacScheme>),
}

const NAMED_SCHEMES: [(&str, AuthScheme); 4] = [
    ("timestamped", AuthScheme::Timestamped),
    ("sha256", AuthScheme::Sha256),
    ("bearer", AuthScheme::Bearer),
    ("basic", AuthScheme::Basic),
];

declare_settings! {
    #[derive(Deserialize, JsonSchema)]
    struct SchemeSettings {
        #[setting(Readable, role = Verification)]
        #[schemars(schema_with = "build_scheme_schema")]
        scheme: Option<Value>,
    }
}

fn build_scheme_schema(generator: &mut SchemaGenerator) -> Schema {
    HmacScheme::build_setting_schema(generator, &NAMED_SCHEMES.map(|(name, _)| name))
}

impl AuthScheme {
    pub fn from_settings(
        settings: &mut SettingsReader,
        default_name: Option<&str>,
    ) -> Result<Option<Self>, ValidationError> {
        let scheme = match settings.take_declared::<SchemeSettings>()?.scheme {
            None => default_name.map(Self::from_name).transpose(),
            Some(Value::String(name)) => Self::from_name(&name).map(Some),
            Some(table) => match serde_path_to_error::deserialize(table) {
                Ok(hmac_scheme) => Ok(Some(Self::Custom(hmac_scheme))),
                Err(error) => Err(error.into()),
            },
        };
        scheme.map_err(|error| error.prepend_path("scheme"))
    }

    fn from_name(name: &str) -> Result<Self, ValidationError> {
        parse_choice("scheme", name, &NAMED_SCHEMES)
    }

    pub fn build_authenticator(self, context: &mut ConfigContext) -> AuthenticatorResult {
        match self {
            Self::Timestamped => {
                let hmac_scheme = HmacScheme::timestamped();
                let header =
                    context.take_header_name()?.unwrap_or_else(|| hmac_scheme.header.clone());
                context.build_hmac(HmacScheme { header, ..hmac_scheme })
            }
            Self::Sha256 => {
                let hmac_scheme = HmacScheme { prefix_optional: true, ..HmacScheme::sha256() };
                let custom_header_scheme = context
                    .take_header_name()?
                    .map(|header| HmacScheme { header, ..hmac_scheme.clone() });
                let default_headers =
                    ["x-signature", "x-hub-signature-256", "x-hookrelay-signature-256"];
                context.build_any_hmac(
                    custom_header_scheme
                        .into_iter()
                        .chain(default_headers.map(|name| hmac_scheme.clone().header(name))),
                )
            }
            Self::Bearer => {
                let header_name =
                    context.take_header_name()?.filter(|name| name != "authorization");
                Ok(header_name
                    .map_or(TokenLocation::Bearer, TokenLocation::Header)
                    .into_authenticator(&context.secrets))
            }
            Self::Basic => Ok(TokenLocation::Basic.into_authenticator(&context.secrets)),
            Self::Custom(hmac_scheme) => {
                for secret in &context.secrets {
                    hmac_scheme
                        .validate_secret(secret)
                        .map_err(|error| error.prepend_path("secret"))?;
                }
                context.provider_settings.secret_header = Some(hmac_scheme.header.clone());
                context.provider_settings.id_header.clone_from(&hmac_scheme.id_header);
                context.build_hmac(*hmac_scheme)
            }
        }
    }
}
