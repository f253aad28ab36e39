//! API tokens that the config file defines.

use hookrelay_model::{Grant, Secret, SettingsReader, ValidationError};
use serde::Deserialize;
use serde_json::Value;

use super::values::{parse_grants, validate_name};

pub const MIN_TOKEN_LENGTH: usize = 8;

#[derive(Clone, Debug)]
pub struct FileToken {
    pub secret: Secret,
    pub grants: Vec<Grant>,
}

#[derive(Deserialize, schemars::JsonSchema)]
pub(super) struct TokenSettings {
    secret: Secret,
    grants: Vec<String>,
}

impl FileToken {
    pub(super) fn new(name: &str, table: Value) -> Result<Self, ValidationError> {
        validate_name(name)?;
        let settings: TokenSettings = SettingsReader::new(table)?.take_all()?;
        let secret = Secret::new(settings.secret.expose().trim());
        if secret.expose().len() < MIN_TOKEN_LENGTH {
            let message = format!("a token must have {MIN_TOKEN_LENGTH} characters or more");
            return Err(ValidationError::new(message).prepend_path("secret"));
        }
        if settings.grants.is_empty() {
            let error = ValidationError::new("a token needs at least one grant");
            return Err(error.prepend_path("grants"));
        }
        Ok(Self { secret, grants: parse_grants(&settings.grants)? })
    }
}
