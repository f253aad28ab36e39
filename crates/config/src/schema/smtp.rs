use std::time::Duration;

use hookrelay_model::{
    BoundedU32, Interval, SettingsReader, ValidationError, ValidationErrorKind, declare_settings,
};
use serde::Deserialize;
use serde_json::Value;

use super::{Certificate, values::ListenAddress};

/// Settings for inbound email.
#[derive(Clone)]
pub struct Smtp {
    /// `host:port`. If unset, email is accepted only over HTTP.
    pub listen: Option<String>,
    /// `base@domain`. A source's address has `+<token>` after the base.
    pub address: String,
    pub tls: Option<Certificate>,
    pub idle_timeout: Duration,
    pub max_connections_per_ip: usize,
}

declare_settings! {
    #[derive(Deserialize, schemars::JsonSchema)]
    pub(super) struct SmtpSettings {
        #[setting(Public)]
        listen: Option<ListenAddress>,
        #[setting(Readable)]
        address: Option<Mailbox>,
        #[setting(Secret)]
        tls: Option<Value>,
        #[setting(Readable)]
        idle_timeout: Option<Interval>,
        #[setting(Readable)]
        connections_per_address: Option<BoundedU32<1, 10_000>>,
    }
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String")]
struct Mailbox(String);

impl TryFrom<String> for Mailbox {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim().to_lowercase();
        let is_valid_part = |part: &str, allowed_symbols: &str| {
            !part.is_empty()
                && part.chars().all(|c| c.is_alphanumeric() || allowed_symbols.contains(c))
        };
        match text.split_once('@') {
            Some((base, domain)) if is_valid_part(base, "._-+") && is_valid_part(domain, ".-") => {
                Ok(Self(text))
            }
            _ => Err(r#"expected an address without a token, such as "relay@mail.example.com""#),
        }
    }
}

impl Smtp {
    pub fn new(table: Value) -> Result<Self, ValidationError> {
        let settings: SmtpSettings = SettingsReader::new(table)?.take_all()?;
        let address = settings.address.ok_or_else(|| {
            ValidationError::new("`address` is missing")
                .with_kind(ValidationErrorKind::Missing)
                .with_hint(r#"add `address = "relay@mail.example.com"`"#)
        })?;
        Ok(Self {
            listen: settings.listen.map(|address| address.0),
            address: address.0,
            tls: settings
                .tls
                .map(Certificate::new)
                .transpose()
                .map_err(|error| error.prepend_path("tls"))?,
            idle_timeout: settings.idle_timeout.map_or(Duration::from_mins(5), |limit| limit.0),
            max_connections_per_ip: settings
                .connections_per_address
                .map_or(50, |count| count.0 as usize),
        })
    }

    pub fn domain(&self) -> &str {
        self.address.rsplit('@').next().unwrap_or_default()
    }
}
