//! Stores when a source's old secret or slug was last used during a rotation.

use std::collections::HashMap;

use hookrelay_model::Time;
use hookrelay_registry::Registry;
use hookrelay_store::{Store, StoreError};
use parking_lot::Mutex;

use crate::clock::Clock;

const OLD_VALUE_USE_PREFIX: &str = "old-use:";

pub struct RotationUsageLog {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) registry: Registry,
    /// The uses that are not stored yet, keyed by metadata name.
    pub(crate) unsaved_uses: Mutex<HashMap<String, Time>>,
}

impl RotationUsageLog {
    /// Returns when each old secret or slug was last used during a rotation, keyed by
    /// `SOURCE_ID:KEY`.
    pub async fn get_old_value_uses(&self) -> Result<HashMap<String, Time>, StoreError> {
        let entries =
            self.store.metadata().list_metadata_by_prefix(OLD_VALUE_USE_PREFIX).await?.into_iter();
        Ok(entries.filter_map(|(name, time)| Some((name, time.parse().ok()?))).collect())
    }

    pub(crate) async fn save_old_value_uses(&self) -> Result<(), StoreError> {
        let (snapshot, now) = (self.registry.snapshot(), self.clock.now());
        let new_uses = snapshot.sources().flat_map(|source| {
            let build_name =
                |settings_key| format!("{OLD_VALUE_USE_PREFIX}{}:{settings_key}", source.id.0);
            source.take_old_value_uses().map(move |settings_key| (build_name(settings_key), now))
        });
        self.unsaved_uses.lock().extend(new_uses);
        let unsaved_uses = self.unsaved_uses.lock().clone();
        for (name, used_at) in unsaved_uses {
            self.store.metadata().set_metadata(&name, &used_at.to_string()).await?;
            self.unsaved_uses.lock().remove(&name);
        }
        Ok(())
    }
}
