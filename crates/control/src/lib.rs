//! The management operations of a running relay. Each takes a [`Principal`] and checks its grants.
//! [`Control::new`] constructs the components, and passes each one only the dependencies that it
//! uses.

mod authorization;
mod changes;
mod control;
mod definitions;
mod detached;
mod diagnostics;
mod draft;
mod dry_run;
mod error;
mod history;
mod ingest;
mod json;
mod pagination;
mod seed;
mod tokens;

pub use hookrelay_store::DefinitionKind;

pub use crate::{
    authorization::{
        authenticator::Authenticator,
        principal::Principal,
        sessions::{SESSION_TTL, Sessions},
    },
    changes::{
        Change, Changes, deliveries::DeliverySelector, edit::Edit, erase::EventSelector,
        pauses::PauseTarget, plans::Plans, receipts::Receipts, system::SystemChanges,
        write_only::WriteOnly,
    },
    control::Control,
    definitions::{
        credentials::{generate_credentials_for_file, hash_slug},
        lifecycle::{finalise_definition, retire_definition},
        manifest::reconcile_manifest,
        rotation::finish_rotation,
        settings::{SettingsTable, WriteMode},
        views::Definitions,
    },
    detached::run_detached,
    diagnostics::{
        health::Diagnostics, metrics::MetricsExporter, rejected_requests::RejectedRequests,
        signals::SignalReader,
    },
    draft::{
        DefinitionRef, Draft,
        extension::{EditExtension, ExtensionEdit, StageFuture},
        find_id_in_snapshot,
    },
    dry_run::{
        explain::{Explainer, explain_with_config},
        inject_event::EventInjector,
        sink_test::SinkTester,
        verify::SourceVerifier,
    },
    error::Error,
    history::History,
    ingest::IngestApi,
    json::parse_json,
    pagination::ResultPage,
    tokens::Tokens,
};
