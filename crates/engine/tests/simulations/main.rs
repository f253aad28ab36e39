//! Tests of the engine with a real store, a mock transport and simulated time.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod chaos;
mod fairness;
mod harness;
mod outages;
mod retry_budget;
