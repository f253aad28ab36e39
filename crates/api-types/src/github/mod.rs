//! The types of the `/github` routes.

pub mod accounts;
pub mod fleets;
pub mod hook_target;
pub mod hooks;
pub mod server_url;
