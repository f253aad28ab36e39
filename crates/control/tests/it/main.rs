//! In-process tests of the control components. Only `model` also runs on PostgreSQL.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod admission;
mod change_grants;
mod escalation;
mod extensions;
mod fixture;
mod harness;
mod model;
mod plans;
mod query_grants;
mod scopes;
mod tokens;
