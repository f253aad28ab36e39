//! A relay with definitions, deliveries and a signal, for the authorization tests.

use hookrelay_api_types::{Filter, Pagination};
use hookrelay_control::{DefinitionKind, Error, Principal};
use hookrelay_model::{Grant, Status};
use serde_json::{Value, json};

use crate::harness::{
    REJECTING_URL, TestRelay, build_open_source_settings, parse_change, wait_until,
};

pub const SOURCE_SECRET: &str = "stored-source-secret";
pub const SINK_SECRET: &str = "stored-sink-secret";
pub const SINK_HEADER: &str = "stored-sink-header";
pub const EVENT_TITLE: &str = "Confidential title";

/// The source `shop` has one event, with a dead delivery to `erp` and a pending one to the paused
/// sink `archive`. The source `unused` and the sink `unused` have no events.
pub struct Fixture {
    pub relay: TestRelay,
    pub event_id: String,
    pub dead_delivery_id: String,
    pub pending_delivery_id: String,
    pub signal_id: String,
}

impl Fixture {
    pub async fn start() -> Self {
        let relay = TestRelay::start_empty().await;
        let erp = json!({
            "type": "webhook", "url": REJECTING_URL, "secret": SINK_SECRET,
            "headers": { "x-api-key": SINK_HEADER },
        });
        relay.create_definition("sink", "erp", erp).await;
        for name in ["archive", "unused"] {
            relay.create_definition("sink", name, json!({ "type": "log" })).await;
        }
        let shop =
            json!({ "secret": SOURCE_SECRET, "title": EVENT_TITLE, "sinks": ["erp", "archive"] });
        relay.create_definition("source", "shop", shop).await;
        relay.create_definition("source", "unused", build_open_source_settings(&[])).await;
        relay.apply_change(json!({ "kind": "pause", "sink": "archive" })).await;
        let event_id = relay.send_event("shop", "{}").await;

        let TestRelay { control, admin, .. } = &relay;
        let find_delivery_id = async |status| {
            let filter = Filter { status: Some(status), ..Filter::default() };
            let listing =
                control.history.list_deliveries(admin, &filter, &Pagination::default()).await;
            listing.unwrap().items.pop().map(|delivery| delivery.id.to_string())
        };
        let find_signal_id = async || {
            let signals = control.signal_reader.list_signals(admin, None).await.unwrap();
            signals
                .into_iter()
                .find(|signal| json!(signal.code) == "delivery-dead")
                .map(|signal| signal.id)
        };
        wait_until("the dead delivery and its signal", async || {
            find_delivery_id(Status::Dead).await.is_some() && find_signal_id().await.is_some()
        })
        .await;
        let dead_delivery_id = find_delivery_id(Status::Dead).await.unwrap();
        let pending_delivery_id = find_delivery_id(Status::Pending).await.unwrap();
        let signal_id = find_signal_id().await.unwrap();
        Self { relay, event_id, dead_delivery_id, pending_delivery_id, signal_id }
    }

    /// Returns the state that a change can modify, as the admin sees it.
    pub async fn dump_state(&self) -> Value {
        let TestRelay { control, admin, .. } = &self.relay;
        let page = &Pagination::default();
        let list_definitions = async |kind| {
            control.definitions.list_definitions(admin, kind, page).await.unwrap().items
        };
        json!({
            "sources": list_definitions(DefinitionKind::Source).await,
            "sinks": list_definitions(DefinitionKind::Sink).await,
            "tokens": control.tokens.list_tokens(admin).await.unwrap(),
            "events": control.history.list_events(admin, &Filter::default(), page).await.unwrap().items,
            "receipts": control.receipts.list_receipts(admin, page).await.unwrap().items,
        })
    }

    /// Asserts that previewing, planning and applying `change` each fail with an error that
    /// satisfies `is_expected`.
    pub async fn assert_rejected(
        &self,
        principal: &Principal,
        change: &Value,
        is_expected: impl Fn(&Error) -> bool,
    ) {
        let control = &self.relay.control;
        let parse = || parse_change(change.clone());
        for error in [
            control.changes.preview_change(principal, parse()).await.err(),
            control.plans.create_plan(principal, parse()).await.err(),
            control.changes.apply_change(principal, parse()).await.err(),
        ] {
            assert!(
                error.as_ref().is_some_and(&is_expected),
                "{change} as {principal:?}: {error:?}"
            );
        }
    }
}

pub fn build_principal(grants: &[Grant]) -> Principal {
    Principal::new("tester", grants.into())
}
