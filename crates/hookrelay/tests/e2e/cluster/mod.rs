//! Multi-node PostgreSQL tests, and database copy and restore. These tests choose their own
//! backend, so `scripts/test` runs them only in its first pass.

mod load;
pub mod nodes;
mod psql;
pub mod servers;

mod copy_and_restore;
mod damaged_pages;
mod database_connection;
mod database_failover;
mod database_url;
mod failures;
mod multi_node;
mod renames;
