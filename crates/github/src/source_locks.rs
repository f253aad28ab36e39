use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// One lock for each source whose hook is being changed on this node.
#[derive(Default)]
pub(crate) struct SourceLocks(parking_lot::Mutex<HashMap<String, Weak<Mutex<()>>>>);

impl SourceLocks {
    /// Serializes operations on the hook of the source `source_name`.
    pub(crate) async fn lock_source(&self, source_name: &str) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.0.lock();
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(source_name).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(source_name.into(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }
}
