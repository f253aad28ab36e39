// Test helpers report failures by panicking.
#![allow(clippy::unwrap_used, clippy::expect_used)]

mod contracts;
mod digests;
mod email;
mod fuzz;
mod markdown;
mod property_tests;
mod requests;
mod responses;
mod secrets;
mod settings;
mod support;
mod webhook;
