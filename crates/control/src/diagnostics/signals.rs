use std::{cmp::Reverse, sync::Arc, time::Duration};

use hookrelay_api_types::{SignalStatus, SignalView};
use hookrelay_engine::Signals;
use hookrelay_model::{Grant, Signal, SignalCode, SignalState};
use hookrelay_store::DefinitionKind;

use crate::{authorization::principal::Principal, error::Error};

const STORE_TIMEOUT: Duration = Duration::from_secs(2);

/// Reads the signals that a principal may see.
pub struct SignalReader {
    pub(crate) signals: Arc<Signals>,
}

impl SignalReader {
    /// Returns signals, most recent first. Uses the in-memory state while the store is unavailable.
    pub async fn list_signals(
        &self,
        principal: &Principal,
        status: Option<SignalStatus>,
    ) -> Result<Vec<SignalView>, Error> {
        principal.require_grant(Grant::Read)?;
        let states = self.load_visible_signals(principal).await.into_iter();
        let mut views: Vec<_> = states.map(SignalView::from).collect();
        views.retain(|view| status.is_none_or(|status| view.status == status));
        views.sort_by_key(|view| Reverse(view.last_seen));
        Ok(views)
    }

    pub(crate) fn is_circuit_breaker_open(&self, sink_name: &str) -> bool {
        self.signals.is_open(&Signal::for_sink(SignalCode::SinkUnhealthy, sink_name))
    }

    pub(crate) async fn load_visible_signals(&self, principal: &Principal) -> Vec<SignalState> {
        if !self.signals.is_store_down() {
            let signals = self.signals.clone();
            let sync_task = async move { signals.sync(|_| false).await };
            tokio::time::timeout(STORE_TIMEOUT, tokio::spawn(sync_task)).await.ok();
        }
        let mut states = self.signals.list_states();
        states.retain(|state| is_visible(&state.signal, principal));
        states
    }
}

/// A scoped principal sees only signals for the sources and sinks in its allowlists.
fn is_visible(Signal { source, sink, .. }: &Signal, principal: &Principal) -> bool {
    let resources = [(DefinitionKind::Source, source), (DefinitionKind::Sink, sink)];
    let access_checks = resources
        .into_iter()
        .filter_map(|(kind, name)| Some(principal.get_allowlist(kind)?.contains(name.as_ref()?)));
    !principal.is_scoped() || access_checks.reduce(|a, b| a && b).unwrap_or(false)
}
