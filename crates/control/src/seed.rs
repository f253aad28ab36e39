use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use hookrelay_model::hash_parts;
use hookrelay_store::StoreError;
use serde::{Deserialize, Serialize};

/// The random seed from which a change derives all generated values, so that applying its plan
/// again yields the same values.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Seed([u8; 32]);

impl Seed {
    pub fn new() -> Result<Self, StoreError> {
        let mut random_bytes = [0; 32];
        aws_lc_rs::rand::fill(&mut random_bytes).map_err(|_| {
            StoreError::Unavailable("the system random number generator failed".into())
        })?;
        Ok(Self(random_bytes))
    }

    pub fn derive_bytes(&self, purpose: &str, name: &str, byte_count: usize) -> Vec<u8> {
        hash_parts(&[&self.0, purpose.as_bytes(), name.as_bytes(), b""])
            .into_iter()
            .take(byte_count)
            .collect()
    }

    /// Derives `byte_count` bytes and encodes them as base64url.
    pub fn derive_base64url(&self, purpose: &str, name: &str, byte_count: usize) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(self.derive_bytes(purpose, name, byte_count))
    }
}
