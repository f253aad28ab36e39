//! Constructs the management components and injects their dependencies.

use std::sync::Arc;

use hookrelay_engine::Engine;
use hookrelay_model::Secret;

use crate::{
    authorization::{authenticator::Authenticator, sessions::Sessions},
    changes::{
        Changes, acknowledge::Acknowledgements, deliveries::DeliveryChanges, erase::PayloadEraser,
        pauses::Pauses, plans::Plans, receipts::Receipts, record_editor::RecordEditor,
        system::SystemChanges,
    },
    definitions::views::Definitions,
    diagnostics::{
        backlogs::BacklogCounter, health::Diagnostics, metrics::MetricsExporter,
        rejected_requests::RejectedRequests, signals::SignalReader,
    },
    draft::extension::EditExtension,
    dry_run::{
        explain::Explainer, inject_event::EventInjector, sink_test::SinkTester,
        verify::SourceVerifier,
    },
    history::{History, lookup::HistoryLookup},
    ingest::IngestApi,
    tokens::Tokens,
};

/// The management components. Request handlers call them directly; no component refers back to
/// `Control`.
#[derive(Clone)]
pub struct Control {
    pub authenticator: Arc<Authenticator>,
    pub sessions: Arc<Sessions>,
    pub tokens: Arc<Tokens>,
    pub definitions: Arc<Definitions>,
    pub history: Arc<History>,
    pub signal_reader: Arc<SignalReader>,
    pub rejected_requests: Arc<RejectedRequests>,
    pub diagnostics: Arc<Diagnostics>,
    pub metrics_exporter: Arc<MetricsExporter>,
    pub changes: Arc<Changes>,
    pub plans: Arc<Plans>,
    pub receipts: Arc<Receipts>,
    pub system_changes: Arc<SystemChanges>,
    pub explainer: Arc<Explainer>,
    pub event_injector: Arc<EventInjector>,
    pub source_verifier: Arc<SourceVerifier>,
    pub sink_tester: Arc<SinkTester>,
    pub ingest_api: Arc<IngestApi>,
}

impl Control {
    pub fn new(
        engine: &Engine,
        admin_token: Secret,
        extensions: Vec<Box<dyn EditExtension>>,
    ) -> Self {
        let Engine { store, clock, registry, definition_sync, .. } = engine;
        let authenticator = Arc::new(Authenticator {
            clock: clock.clone(),
            registry: registry.clone(),
            definition_sync: definition_sync.clone(),
            admin_token,
        });
        let sessions = Arc::new(Sessions {
            store: store.clone(),
            clock: clock.clone(),
            keyring: engine.keyring.clone(),
            authenticator: authenticator.clone(),
        });
        let tokens =
            Arc::new(Tokens { clock: clock.clone(), definition_sync: definition_sync.clone() });
        let definitions = Arc::new(Definitions {
            store: store.clone(),
            definition_sync: definition_sync.clone(),
            rotation_usage: engine.rotation_usage.clone(),
        });
        let history_lookup = Arc::new(HistoryLookup {
            store: store.clone(),
            registry: registry.clone(),
            ingest_intake: engine.ingest_intake.clone(),
            payload_budget: Default::default(),
        });
        let history = Arc::new(History {
            store: store.clone(),
            registry: registry.clone(),
            history_lookup: history_lookup.clone(),
        });
        let signal_reader = Arc::new(SignalReader { signals: engine.signals.clone() });
        let rejected_requests = Arc::new(RejectedRequests {
            store: store.clone(),
            registry: registry.clone(),
            quarantine: engine.quarantine.clone(),
            reverifier: engine.reverifier.clone(),
        });
        let backlog_counter =
            Arc::new(BacklogCounter { store: store.clone(), backlog_cache: Default::default() });
        let diagnostics = Arc::new(Diagnostics {
            store: store.clone(),
            registry: registry.clone(),
            time_series: engine.time_series.clone(),
            watermarks: engine.watermarks.clone(),
            doctor: engine.doctor.clone(),
            signal_reader: signal_reader.clone(),
            backlog_counter: backlog_counter.clone(),
        });
        let metrics_exporter = Arc::new(MetricsExporter {
            store: store.clone(),
            clock: clock.clone(),
            registry: registry.clone(),
            signals: engine.signals.clone(),
            metrics: engine.metrics.clone(),
            signal_reader: signal_reader.clone(),
            backlog_counter: backlog_counter.clone(),
        });
        let delivery_changes = Arc::new(DeliveryChanges {
            store: store.clone(),
            clock: clock.clone(),
            keyring: engine.keyring.clone(),
            registry: registry.clone(),
            queue_control: engine.queue_control.clone(),
            history_lookup: history_lookup.clone(),
        });
        let acknowledgements = Arc::new(Acknowledgements {
            store: store.clone(),
            signals: engine.signals.clone(),
            signal_reader: signal_reader.clone(),
            delivery_changes: delivery_changes.clone(),
        });
        let payload_eraser = Arc::new(PayloadEraser {
            store: store.clone(),
            history_lookup: history_lookup.clone(),
        });
        let pauses = Arc::new(Pauses {
            store: store.clone(),
            registry: registry.clone(),
            queue_control: engine.queue_control.clone(),
        });
        let record_editor = Arc::new(RecordEditor {
            store: store.clone(),
            clock: clock.clone(),
            keyring: engine.keyring.clone(),
            definition_sync: definition_sync.clone(),
            extensions,
            edit_lock: Default::default(),
        });
        let changes = Arc::new(Changes {
            clock: clock.clone(),
            id_generator: engine.id_generator.clone(),
            rejected_requests: rejected_requests.clone(),
            delivery_changes: delivery_changes.clone(),
            acknowledgements: acknowledgements.clone(),
            payload_eraser: payload_eraser.clone(),
            pauses: pauses.clone(),
            record_editor: record_editor.clone(),
        });
        let plans = Arc::new(Plans {
            store: store.clone(),
            clock: clock.clone(),
            keyring: engine.keyring.clone(),
            changes: changes.clone(),
        });
        let receipts = Arc::new(Receipts { store: store.clone() });
        let system_changes = Arc::new(SystemChanges {
            store: store.clone(),
            registry: registry.clone(),
            definition_sync: definition_sync.clone(),
            changes: changes.clone(),
        });
        let explainer = Arc::new(Explainer {
            clock: clock.clone(),
            registry: registry.clone(),
            lookup: history_lookup.clone(),
        });
        let event_injector = Arc::new(EventInjector {
            clock: clock.clone(),
            registry: registry.clone(),
            hook_intake: engine.webhook_intake.clone(),
        });
        let source_verifier = Arc::new(SourceVerifier {
            clock: clock.clone(),
            definition_sync: definition_sync.clone(),
        });
        let sink_tester = Arc::new(SinkTester {
            clock: clock.clone(),
            id_generator: engine.id_generator.clone(),
            registry: registry.clone(),
            client: engine.client.clone(),
            queue_control: engine.queue_control.clone(),
        });
        let ingest_api = Arc::new(IngestApi { ingest_intake: engine.ingest_intake.clone() });
        Self {
            authenticator,
            sessions,
            tokens,
            definitions,
            history,
            signal_reader,
            rejected_requests,
            diagnostics,
            metrics_exporter,
            changes,
            plans,
            receipts,
            system_changes,
            explainer,
            event_injector,
            source_verifier,
            sink_tester,
            ingest_api,
        }
    }
}
