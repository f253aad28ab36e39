//! Removes a sink's secrets from responses before they are stored or logged.

use hookrelay_model::Secret;

/// The length of the response prefix stored with an attempt.
const MAX_STORED_RESPONSE_BYTES: usize = 1024;
/// The length of the prefix searched for secrets. It exceeds the stored length, so that truncation
/// cannot leave part of a secret.
const MAX_SCANNED_BYTES: usize = 8192;
/// Shorter values would match unrelated text in a response, and are not redacted.
const MIN_SECRET_LENGTH: usize = 4;

/// Returns a prefix of `bytes` as text with `secrets` redacted, because receivers may echo
/// credentials.
pub fn redact_and_truncate(bytes: &[u8], secrets: &[Secret]) -> String {
    let mut text = redact_secrets(bytes, secrets);
    text.truncate(text.floor_char_boundary(MAX_STORED_RESPONSE_BYTES));
    text
}

pub(crate) fn redact_secrets(bytes: &[u8], secrets: &[Secret]) -> String {
    let mut text =
        String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_SCANNED_BYTES)]).into_owned();
    for secret in secrets.iter().map(Secret::expose) {
        if secret.len() >= MIN_SECRET_LENGTH && text.contains(secret) {
            text = text.replace(secret, "[redacted]");
        }
    }
    text
}
