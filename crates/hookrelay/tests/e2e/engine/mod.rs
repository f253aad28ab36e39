//! End-to-end tests of intake and delivery, including failures.

mod config_changes;
mod connections;
mod credentials;
mod ingest;
mod intake;
mod lifecycle;
mod limits;
mod outages;
mod replay_order;
mod replays;
mod responses;
mod retries;
pub mod support;
