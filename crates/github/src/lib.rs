//! GitHub hooks that the relay installs and maintains.
//!
//! `client` calls GitHub with one of the stored `accounts`, or with a token from the request.
//! `records` binds each source to its hook, `edits` writes those records, and `hook_sync` makes
//! GitHub match the source. `setup`, `operations`, `rotation`, `recovery` and `fleet` implement API
//! requests, and `reconciler` runs in the background. `github.rs` wires them together.

mod accounts;
mod client;
mod desired_state;
mod edits;
mod error;
mod fleet;
mod github;
mod hook_sync;
mod operations;
mod ping;
mod poll_backoff;
mod reconciler;
mod records;
mod recovery;
mod rotation;
mod setup;
mod source_locks;
#[cfg(test)]
mod tests;

pub use crate::{
    accounts::{Accounts, build_account_removal},
    edits::GithubExtension,
    error::GithubError,
    fleet::{FleetMode, Fleets},
    github::Github,
    operations::{HookOperation, HookOperations},
    reconciler::Reconciler,
    setup::{HookSetup, NewHook},
};
