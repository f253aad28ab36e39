//! Tracks whether a source's old secret or slug is still used during a rotation.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use hookrelay_model::Time;
use hookrelay_providers::{Request, Verifier};
use serde_json::Value;

use crate::definition::Definition;

/// The settings keys that hold a list during a rotation, with the new value first.
const ROTATED_KEYS: [&str; 2] = ["secret", "slug_hash"];

pub(crate) struct RotationUsage {
    /// Accepts only the new secret.
    new_secret_verifier: Option<Verifier>,
    /// For each of `ROTATED_KEYS`, whether an old value was used since the last
    /// `take_old_value_uses`.
    old_value_use_flags: [AtomicBool; 2],
}

impl RotationUsage {
    pub(crate) fn from_definition(definition: &Definition) -> Option<Arc<Self>> {
        let [secrets, slugs] = ROTATED_KEYS.map(|key| {
            definition.settings.get(key).and_then(Value::as_array).filter(|list| list.len() > 1)
        });
        secrets.or(slugs)?;
        let new_secret_verifier = secrets.and_then(|secrets| {
            let mut rotated_definition = definition.clone();
            rotated_definition.settings.insert("secret".into(), secrets.first()?.clone());
            Some(rotated_definition.parse_source().ok()?.verifier)
        });
        Some(Self { new_secret_verifier, old_value_use_flags: Default::default() }.into())
    }

    pub(crate) fn record_secret_use(
        &self,
        request: &Request,
        compressed_body: Option<&Bytes>,
        now: Time,
    ) {
        let [was_old_secret_used, _] = &self.old_value_use_flags;
        if let Some(verifier) = &self.new_secret_verifier
            && !was_old_secret_used.load(Relaxed)
            && verifier.receive_decompressed(request, compressed_body, now).is_err()
        {
            was_old_secret_used.store(true, Relaxed);
        }
    }

    pub(crate) fn record_old_slug_use(&self) {
        let [_, was_old_slug_used] = &self.old_value_use_flags;
        was_old_slug_used.store(true, Relaxed);
    }

    pub(crate) fn take_old_value_uses(&self) -> impl Iterator<Item = &'static str> {
        let flags = ROTATED_KEYS.into_iter().zip(&self.old_value_use_flags);
        flags.filter(|(_, was_used)| was_used.swap(false, Relaxed)).map(|(key, _)| key)
    }
}
