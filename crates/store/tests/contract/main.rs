//! The contract that every backend must satisfy. Each test runs on SQLite and on PostgreSQL, which
//! `scripts/test` starts.

#![allow(clippy::unwrap_used, clippy::expect_used)]

/// Generates a SQLite test and a PostgreSQL test for each function that accepts a
/// [`support::TestStore`].
macro_rules! test_all_backends {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use crate::support::TestStore;

            #[tokio::test]
            async fn sqlite() {
                super::$test(TestStore::create_sqlite()).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$test(TestStore::create_postgres().await).await;
            }
        }
    )*};
}

mod database;
mod support;

mod chunked_bodies;
mod ciphertexts;
mod commits;
mod decoding;
mod deduplication;
mod fuzz;
mod history;
mod leases;
mod migrations;
mod names;
mod pauses;
mod query_plans;
mod queue;
mod records;
mod skewed_history;
mod transitions;
