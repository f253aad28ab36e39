//! Authenticates tokens and sessions, and checks the grants and scope of the resulting principal.

pub(crate) mod authenticator;
pub(crate) mod principal;
pub(crate) mod sessions;
pub(crate) mod token_records;
