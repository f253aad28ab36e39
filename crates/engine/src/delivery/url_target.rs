//! The destination of an `/ingest` event, and its encrypted form in the store.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use hookrelay_model::{Secret, ValidationError};
use hookrelay_registry::{Keyring, Snapshot};
use hookrelay_sinks::{Signature, Webhook};
use hookrelay_store::{CiphertextLocation, IngestDestination};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

#[derive(Debug, thiserror::Error)]
pub enum UrlTargetError {
    #[error("the destination of the event cannot be decrypted")]
    Undecryptable,
    #[error(transparent)]
    Invalid(#[from] ValidationError),
}

/// The destination of one `/ingest` event.
pub struct UrlTarget {
    pub webhook: Webhook,
    /// A hash of the URL's scheme, host and port.
    pub origin_hash: u64,
}

impl UrlTarget {
    pub fn new(
        url: &Url,
        signature: Option<&Value>,
        secret: Option<Secret>,
        snapshot: &Snapshot,
    ) -> Result<Self, ValidationError> {
        let requested_signature = signature.map(Signature::deserialize).transpose();
        let requested_signature = requested_signature
            .map_err(|error| ValidationError::new(error.to_string()).prepend_path("signature"))?;
        let signature = requested_signature.as_ref().unwrap_or(&snapshot.config.ingest.signature);
        let origin = (url.scheme(), url.host_str(), url.port_or_known_default());
        Ok(Self {
            webhook: Webhook::from_url(url, signature, secret.as_slice())?,
            origin_hash: BuildHasherDefault::<DefaultHasher>::default().hash_one(origin),
        })
    }

    pub fn decrypt(
        event_row_id: i64,
        destination: &IngestDestination,
        keyring: &Keyring,
        snapshot: &Snapshot,
    ) -> Result<Self, UrlTargetError> {
        let secret_location = CiphertextLocation::for_ingest_secret(event_row_id);
        let decrypted_parts = decrypt_url_and_signature(event_row_id, destination, keyring)
            .zip(keyring.decrypt(&secret_location, &destination.encrypted_secret));
        let ((url, signature), secret) = decrypted_parts.ok_or(UrlTargetError::Undecryptable)?;
        let secret = (!secret.is_empty()).then(|| Secret::new(&secret));
        Ok(Self::new(&url, signature.as_ref(), secret, snapshot)?)
    }
}

/// The plaintext is the URL, optionally followed by a space and the signature setting as JSON.
pub fn decrypt_url_and_signature(
    event_row_id: i64,
    destination: &IngestDestination,
    keyring: &Keyring,
) -> Option<(Url, Option<Value>)> {
    let location = CiphertextLocation::for_ingest_url(event_row_id);
    let plaintext = keyring.decrypt(&location, &destination.encrypted_url)?;
    let (url, signature) = plaintext.split_once(' ').unwrap_or((&plaintext, "null"));
    Some((url.parse().ok()?, serde_json::from_str(signature).ok()?))
}
