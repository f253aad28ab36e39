//! Testing a configuration: explain an event's routing, inject a signed event, verify a source's
//! authentication, and send a test message to a sink.

pub(crate) mod explain;
pub(crate) mod inject_event;
pub(crate) mod redacted_request;
pub(crate) mod sample_request;
pub(crate) mod sink_test;
pub(crate) mod verify;
