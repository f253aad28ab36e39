//! GitHub hook tests. They run against the mock in `mock_server/` and never reach the real GitHub.

mod access;
mod fixture;
mod fleet;
mod hooks;
mod recovery;
mod rotation;

pub use fixture::MockGithub;
