//! Health, metrics, signals and the quarantine.

pub(crate) mod backlogs;
pub(crate) mod health;
pub(crate) mod metrics;
pub(crate) mod rejected_requests;
pub(crate) mod signals;
