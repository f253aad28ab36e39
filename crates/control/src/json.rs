//! Parsing request bodies, and encrypting values for the store.

use hookrelay_model::ValidationError;
use hookrelay_registry::Keyring;
use hookrelay_store::CiphertextLocation;
use serde::Serialize;

use crate::error::Error;

/// Parses a JSON request body. The error's path identifies the invalid field.
pub fn parse_json<'a, T: serde::Deserialize<'a>>(body: &'a [u8]) -> Result<T, ValidationError> {
    // Path tracking is slow, so the body is parsed with it only after the first parse fails.
    serde_json::from_slice(body).or_else(|first_error| {
        if !first_error.is_data() {
            return Err(ValidationError::new(format!("the body is not valid JSON: {first_error}")));
        }
        serde_path_to_error::deserialize::<_, T>(&mut serde_json::Deserializer::from_slice(body))?;
        Err(ValidationError::new(first_error.to_string()))
    })
}

pub(crate) fn encrypt_json(
    keyring: &Keyring,
    location: &CiphertextLocation,
    value: &impl Serialize,
) -> Result<Vec<u8>, Error> {
    let ciphertext = keyring.encrypt(location, &serde_json::json!(value).to_string());
    Ok(ciphertext.map_err(|_| ValidationError::new("cannot be encrypted"))?)
}
