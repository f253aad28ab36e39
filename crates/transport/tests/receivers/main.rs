//! The HTTP client against loopback servers, and compared with curl.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod certificates;
mod early_responses;
mod requests;
mod responses;
mod support;
