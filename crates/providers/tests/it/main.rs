//! Integration tests of the providers' public API.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod batches;
mod bodies;
mod cloudevents;
mod contract;
mod deduplication;
mod descriptions;
mod email;
mod fuzz;
mod generic;
mod github;
mod handshakes;
mod property_tests;
mod retries;
mod secret_formats;
mod support;
mod vendor_sdks;
