//! Secrets that are supplied with a change.

use hookrelay_model::Secret;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const WRITE_ONLY_KEY: &str = "$writeOnly";

/// A field of a change that is stored in the encrypted plan but omitted from previews, receipts and
/// logs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WriteOnly<T> {
    #[serde(rename = "$writeOnly")]
    pub value: T,
}

impl<T> From<T> for WriteOnly<T> {
    fn from(value: T) -> Self {
        Self { value }
    }
}

impl WriteOnly<String> {
    pub fn from_secret(secret: Secret) -> Self {
        secret.expose().to_owned().into()
    }
}

impl<T> std::fmt::Debug for WriteOnly<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("[secret]")
    }
}

/// Recursively removes [`WriteOnly`] fields and null fields from `value`.
pub(crate) fn strip_write_only(value: &mut Value) {
    let strip_and_retain = |child: &mut Value| {
        let should_retain = !child.is_null() && child.get(WRITE_ONLY_KEY).is_none();
        strip_write_only(child);
        should_retain
    };
    match value {
        Value::Object(fields) => fields.retain(|_, child| strip_and_retain(child)),
        Value::Array(items) => items.retain_mut(strip_and_retain),
        _ => {}
    }
}
