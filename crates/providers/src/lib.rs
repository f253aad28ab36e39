//! Verifies, deduplicates and describes the events of each provider. This crate does no I/O.
//!
//! `vendors/` defines one [`Provider`] per module, from the parts in `auth/` (authentication),
//! `describe/` (human-readable descriptions) and `email/` (message parsing). `registry` lists them.
//! A provider configured for a source is a [`Verifier`], which passes a request through `auth/`,
//! `redact` (credential removal), `parse_body` and `dedupe_key`.

mod auth;
mod dedupe_key;
mod describe;
mod email;
mod parse_body;
mod provider;
mod random_id;
mod redact;
mod registry;
mod request;
mod settings;
mod setup_instructions;
mod vendors;
mod verifier;

pub use describe::DescribedEvent;
pub use email::{Attachment, EmailLink, EmailSettings, ParsedEmail, parse_route_token};
pub use hookrelay_model::hmac::VerificationError;
pub use parse_body::parse_query;
pub use provider::Provider;
pub use request::{DedupeRule, ReceiveError, ReceiveOutcome, ReceivedEvent, Request};
pub use setup_instructions::{AuthMethod, SetupInstructions};
pub use vendors::github::Profiles as GithubProfiles;
pub use verifier::Verifier;
