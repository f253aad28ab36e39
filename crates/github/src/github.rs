//! Constructs the GitHub components and injects their dependencies.

use std::sync::Arc;

use hookrelay_control::Changes;
use hookrelay_engine::Engine;

use crate::{
    accounts::Accounts,
    client::{ClientFactory, RateLimiters},
    fleet::Fleets,
    hook_sync::HookSync,
    operations::HookOperations,
    ping::Pinger,
    reconciler::Reconciler,
    recovery::EventRecovery,
    rotation::Rotations,
    setup::HookSetup,
    source_locks::SourceLocks,
};

/// The components that manage GitHub hooks. Request handlers call them directly; no component
/// refers back to `Github`.
#[derive(Clone)]
pub struct Github {
    pub accounts: Arc<Accounts>,
    pub setup: Arc<HookSetup>,
    pub operations: Arc<HookOperations>,
    pub fleets: Arc<Fleets>,
    pub reconciler: Arc<Reconciler>,
}

impl Github {
    /// `changes` must come from a `Control` that has the [`GithubExtension`](crate::GithubExtension).
    pub fn new(engine: &Engine, changes: &Arc<Changes>) -> Self {
        let Engine { store, clock, registry, definition_sync, .. } = engine;
        let source_locks = Arc::<SourceLocks>::default();
        let client_factory = Arc::new(ClientFactory {
            clock: clock.clone(),
            outbound_client: engine.client.clone(),
            rate_limiters: RateLimiters::default(),
        });
        let accounts = Arc::new(Accounts {
            definition_sync: definition_sync.clone(),
            client_factory: client_factory.clone(),
        });
        let pinger = Arc::new(Pinger { hook_intake: engine.webhook_intake.clone() });
        let hook_sync = Arc::new(HookSync {
            store: store.clone(),
            clock: clock.clone(),
            changes: changes.clone(),
            pinger: pinger.clone(),
        });
        let setup = Arc::new(HookSetup {
            definition_sync: definition_sync.clone(),
            changes: changes.clone(),
            source_locks: source_locks.clone(),
            accounts: accounts.clone(),
            pinger: pinger.clone(),
            hook_sync: hook_sync.clone(),
        });
        let recovery = Arc::new(EventRecovery {
            store: store.clone(),
            clock: clock.clone(),
            registry: registry.clone(),
            hook_intake: engine.webhook_intake.clone(),
            pinger: pinger.clone(),
        });
        let rotations = Arc::new(Rotations {
            store: store.clone(),
            clock: clock.clone(),
            registry: registry.clone(),
            definition_sync: definition_sync.clone(),
            rotation_usage: engine.rotation_usage.clone(),
            changes: changes.clone(),
            pinger: pinger.clone(),
            hook_sync: hook_sync.clone(),
        });
        let operations = Arc::new(HookOperations {
            registry: registry.clone(),
            definition_sync: definition_sync.clone(),
            signals: engine.signals.clone(),
            changes: changes.clone(),
            source_locks: source_locks.clone(),
            accounts: accounts.clone(),
            hook_sync: hook_sync.clone(),
            setup: setup.clone(),
            recovery: recovery.clone(),
            rotations: rotations.clone(),
        });
        let fleets = Arc::new(Fleets {
            registry: registry.clone(),
            definition_sync: definition_sync.clone(),
            changes: changes.clone(),
            source_locks: source_locks.clone(),
            accounts: accounts.clone(),
            hook_sync: hook_sync.clone(),
        });
        let reconciler = Arc::new(Reconciler {
            store: store.clone(),
            clock: clock.clone(),
            registry: registry.clone(),
            definition_sync: definition_sync.clone(),
            signals: engine.signals.clone(),
            source_locks: source_locks.clone(),
            accounts: accounts.clone(),
            recovery: recovery.clone(),
            rotations: rotations.clone(),
            operations: operations.clone(),
        });
        Self { accounts, setup, operations, fleets, reconciler }
    }
}
