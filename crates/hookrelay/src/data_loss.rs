//! Detects a lost database or encryption key before an empty or wrong replacement is created.
//!
//! A first start creates the tables, writes `KEY_FILE`, records the key's fingerprint in the store
//! and writes `ADDRESS_FILE`, in that order. Each step therefore implies the earlier ones, even if
//! the start was interrupted.

use hookrelay_model::Secret;
use hookrelay_store::{Store, StoreError};

use crate::{
    data_directory::{self, ADDRESS_FILE, KEY_FILE},
    installation::Installation,
};

#[derive(Debug, thiserror::Error)]
pub enum DataLossError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "{database} is missing or empty, but an earlier start left {files} in {data_directory}. \
         Restore the database from a backup, or correct `database` or HOOKRELAY_DATABASE. To move \
         from SQLite to PostgreSQL, run `hookrelay db copy`. To start with an empty store, move \
         {files} out of {data_directory}"
    )]
    DatabaseMissing { database: &'static str, files: String, data_directory: String },
    #[error(
        "the store's encryption key is missing. Restore the file `{KEY_FILE}` to {data_directory}, \
         or set HOOKRELAY_KEY to its contents. Every node needs the same key. If the key is lost, \
         start with a new data directory and an empty database"
    )]
    KeyMissing { data_directory: String },
}

/// Fails if the database has no tables although an earlier start created them. Call it before
/// opening the store, which creates the tables.
pub async fn check_database_not_lost(
    database_url: Option<&Secret>,
    installation: &Installation,
) -> Result<(), DataLossError> {
    let Some(error) = build_database_missing_error(database_url.is_some(), installation) else {
        return Ok(());
    };
    let database_exists = match database_url {
        Some(url) => Store::postgres_exists(url).await?,
        None => Store::sqlite_exists(&installation.data_directory)?,
    };
    if database_exists { Ok(()) } else { Err(error) }
}

/// Fails if the store has a key and the installation has none, or if the store was never used
/// although an earlier start completed. Call it before loading the key, which creates one.
pub async fn check_store_and_key_match(
    store: &Store,
    installation: &Installation,
) -> Result<(), DataLossError> {
    let error = if store.metadata().has_encryption_key().await? {
        (!data_directory::has_encryption_key(installation)).then(|| DataLossError::KeyMissing {
            data_directory: installation.data_directory.display().to_string(),
        })
    } else {
        // A failed `db copy` leaves tables without rows.
        build_database_missing_error(store.cluster().is_some(), installation)
            .filter(|_| installation.data_directory.join(ADDRESS_FILE).exists())
    };
    error.map_or(Ok(()), Err)
}

/// Returns `None` if the data directory has no file from an earlier start.
fn build_database_missing_error(
    is_postgres: bool,
    installation: &Installation,
) -> Option<DataLossError> {
    let files: Vec<_> = [KEY_FILE, ADDRESS_FILE]
        .into_iter()
        .filter(|name| installation.data_directory.join(name).exists())
        .map(|name| format!("`{name}`"))
        .collect();
    (!files.is_empty()).then(|| DataLossError::DatabaseMissing {
        database: if is_postgres { "the PostgreSQL database" } else { "hookrelay.db" },
        files: files.join(" and "),
        data_directory: installation.data_directory.display().to_string(),
    })
}
