//! Turns requests into stored events.
//!
//! `admission` decides whether a source accepts a request, and `quarantine` stores those that it
//! rejects. `webhook` and `ingest` build events, and both store them with the `event_writer`.

pub mod admission;
mod event_writer;
mod ingest;
mod quarantine;
mod raw_request;
mod recovery_order;
mod replay_protection;
mod reverify;
mod webhook;

pub use self::{
    event_writer::AcceptedEvent,
    ingest::{IngestError, IngestIntake, IngestRequest, IngestResult},
    quarantine::{Quarantine, to_client_network},
    raw_request::{RawRequest, RequestHead},
    reverify::{Reverifier, ReverifyCounts},
    webhook::{WebhookError, WebhookIntake},
};
pub(crate) use self::{event_writer::EventWriter, quarantine::QuarantineFlusher};
