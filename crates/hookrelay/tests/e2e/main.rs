//! End-to-end tests of the built binary over real sockets. They use SQLite, or PostgreSQL when
//! `HOOKRELAY_TEST_STORE=postgres`; `scripts/test` runs them on both.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod harness;

mod cluster;
mod commands;
mod dashboard;
mod docs;
mod email;
mod engine;
mod faults;
mod first_start;
mod fuzz;
mod github;
mod https;
mod management;
mod memory;
mod operations;
mod providers;
mod sinks;
mod upgrade;
