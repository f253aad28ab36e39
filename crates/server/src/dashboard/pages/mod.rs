//! The read-only pages.

pub mod access;
pub mod attention;
pub mod definitions;
pub mod event;
pub mod events;
pub mod health;
pub mod overview;
