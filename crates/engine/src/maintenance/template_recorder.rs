//! Records which sources and routes have templates, so that their deliveries wait if they are
//! removed.

use std::sync::{Arc, Weak};

use hookrelay_registry::Snapshot;
use hookrelay_store::{Store, StoreError, TemplateOwner};
use parking_lot::Mutex;

use crate::clock::Clock;

pub struct TemplateRecorder {
    store: Store,
    clock: Clock,
    recorded_snapshot: Mutex<Weak<Snapshot>>,
}

impl TemplateRecorder {
    pub fn new(store: Store, clock: Clock) -> Self {
        Self { store, clock, recorded_snapshot: Mutex::default() }
    }

    /// Does nothing if `snapshot` was the last one recorded.
    pub async fn record_snapshot(&self, snapshot: &Arc<Snapshot>) -> Result<(), StoreError> {
        if self.recorded_snapshot.lock().ptr_eq(&Arc::downgrade(snapshot)) {
            return Ok(());
        }
        let mut owners = Vec::new();
        for source in snapshot.sources() {
            let build_owner = |sink_id| TemplateOwner { source_id: source.id, sink_id };
            owners.push((build_owner(None), !source.config.templates.is_empty()));
            for (route, target) in source.routes() {
                owners.push((build_owner(Some(target.id)), route.has_templates()));
            }
        }
        self.store.template_history().record_templates(&owners, self.clock.now()).await?;
        *self.recorded_snapshot.lock() = Arc::downgrade(snapshot);
        Ok(())
    }
}
