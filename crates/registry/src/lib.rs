//! The sources and sinks that a node runs, compiled into an immutable [`Snapshot`], and the
//! [`Keyring`] that decrypts their stored definitions.

mod definition;
mod destination;
mod error;
mod keyring;
mod managed_records;
pub mod metrics;
mod rotation_usage;
mod sink;
mod snapshot;
mod source;
mod source_selector;

use std::sync::Arc;

use arc_swap::ArcSwap;

pub use crate::{
    definition::Definition,
    destination::Destination,
    error::ConfigureError,
    keyring::Keyring,
    managed_records::{Definitions, ManagedRecords},
    sink::{CompiledSink, RouteTarget},
    snapshot::Snapshot,
    source::CompiledSource,
    source_selector::SourceSelector,
};

/// The source name and sink name of `/ingest` in events, signals and metrics.
pub const INGEST_NAME: &str = "ingest";

/// A handle to this node's current snapshot. Clones share it.
#[derive(Clone)]
pub struct Registry(Arc<ArcSwap<Snapshot>>);

impl Registry {
    pub fn new(snapshot: Snapshot) -> Self {
        Self(ArcSwap::from_pointee(snapshot).into())
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.0.load_full()
    }

    /// Returns whether `snapshot` has not been replaced.
    pub fn is_current(&self, snapshot: &Arc<Snapshot>) -> bool {
        Arc::ptr_eq(snapshot, &self.0.load())
    }

    pub fn replace_snapshot(&self, snapshot: Snapshot) {
        self.0.store(snapshot.into());
    }
}
