//! Group commit: one writer puts all queued writes into one transaction. There is no batching timer
//! for events, so an idle relay adds no latency. On PostgreSQL, outcomes have a second writer.

mod committer;
mod deferred_outcomes;
mod group;
mod writer;

pub use self::{committer::Committer, group::IncomingEvent, writer::CommitWriter};
