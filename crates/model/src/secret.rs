use std::{fmt, sync::Arc};

use aws_lc_rs::{constant_time, digest as sha};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

/// A string that must not be displayed. It implements neither `Display` nor `Serialize`, and
/// `Debug` redacts it.
#[derive(Clone, Eq)]
pub struct Secret(Arc<str>);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Compares in constant time.
    pub fn matches(&self, candidate: &[u8]) -> bool {
        constant_time::verify_slices_are_equal(self.0.as_bytes(), candidate).is_ok()
    }

    fn from_value(value: &Value) -> Result<Self, &'static str> {
        match value.as_str() {
            Some(text) if text.trim().is_empty() => Err("a secret cannot be empty"),
            Some(text) => Ok(Self::new(text)),
            None => Err("a secret must be a quoted string"),
        }
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.matches(other.0.as_bytes())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[secret]")
    }
}

// Both impls deserialize through `Value`, because serde's type errors would include the input.
impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_value(&Value::deserialize(deserializer)?).map_err(D::Error::custom)
    }
}

/// One secret, or several during a rotation. Only the default value is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Secrets(pub Vec<Secret>);

impl<'de> Deserialize<'de> for Secrets {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let secrets = match Value::deserialize(deserializer)? {
            Value::Array(items) if items.is_empty() => Err("the list of secrets is empty"),
            Value::Array(items) => items.iter().map(Secret::from_value).collect(),
            single_value => Secret::from_value(&single_value).map(|secret| vec![secret]),
        };
        secrets.map(Self).map_err(D::Error::custom)
    }
}

/// Returns the SHA-256 of `parts`. Every part except the last is prefixed with its length, so part
/// boundaries affect the hash, and a single part gives its plain SHA-256.
pub fn hash_parts(parts: &[&[u8]]) -> [u8; 32] {
    let mut context = sha::Context::new(&sha::SHA256);
    for (index, part) in parts.iter().enumerate() {
        if index + 1 < parts.len() {
            context.update(&(part.len() as u64).to_le_bytes());
        }
        context.update(part);
    }
    let mut hash = [0; 32];
    hash.copy_from_slice(context.finish().as_ref());
    hash
}
