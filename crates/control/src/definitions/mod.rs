//! Sources and sinks that are managed through the API. `views` reads them. `upsert` writes settings
//! to a draft after `authorization` has checked the grants, and `lifecycle`, `credentials`,
//! `rotation` and `manifest` stage the other edits.

pub(crate) mod authorization;
pub(crate) mod credentials;
pub(crate) mod lifecycle;
pub(crate) mod manifest;
pub(crate) mod rotation;
pub(crate) mod routes;
pub(crate) mod settings;
pub(crate) mod upsert;
pub(crate) mod views;
