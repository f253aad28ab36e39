//! The short-lived JWT that authenticates a GitHub App.

use hookrelay_model::{Time, ValidationError};
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;

/// Offsets of `iat` and `exp` from now. GitHub allows ten minutes; one minute at each end covers
/// clock skew.
const VALIDITY_OFFSETS_SECONDS: [i64; 2] = [-60, 540];

pub fn create_jwt(
    app_id: &str,
    private_key_pem: &str,
    now: Time,
) -> Result<String, ValidationError> {
    // `app_id` is either the numeric App id or the string client id.
    let issuer = app_id.parse::<u64>().map_or(json!(app_id), Into::into);
    let [issued_at, expires_at] =
        VALIDITY_OFFSETS_SECONDS.map(|offset| now.unix_seconds() + offset);
    let claims = json!({ "iat": issued_at, "exp": expires_at, "iss": issuer });
    let key = EncodingKey::from_rsa_pem(private_key_pem.as_bytes());
    key.and_then(|key| jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key)).map_err(
        |_| {
            let error = ValidationError::new("this is not an RSA private key");
            error
                .with_hint("use the .pem file that the App's settings page generates")
                .prepend_path("privateKey")
        },
    )
}
