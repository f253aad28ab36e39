//! Reads and upgrades the format version, which is in the table `hookrelay_format`.

use tokio_postgres::{Client, Transaction};

use super::{LEASE_TTL, error::format_error};
use crate::{
    StoreError,
    migrations::{self, UpgradePolicy},
};

/// Applies each pending migration in its own transaction. Nodes may call this concurrently.
pub async fn apply_migrations(
    client: &mut Client,
    mut policy: UpgradePolicy,
) -> Result<(), StoreError> {
    let mut initial_version = None;
    loop {
        let transaction = client.transaction().await?;
        let version = lock_and_read_version(&transaction).await?;
        policy.check_version(version)?;
        let Some((new_version, sql)) =
            migrations::list_pending_migrations(&migrations::POSTGRES_MIGRATIONS, version).next()
        else {
            migrations::log_upgrade(initial_version.unwrap_or(version));
            return Ok(transaction.commit().await?);
        };
        initial_version.get_or_insert(version);
        match version {
            // A new database passes through every format.
            0 => policy = UpgradePolicy::Upgrade,
            1 => check_no_node_is_running(&transaction).await?,
            _ => {}
        }
        // The lock waits for the writes in progress and blocks new ones; see `begin_write_v2`.
        let sql = format!(
            "LOCK hookrelay_format; {sql}; UPDATE hookrelay_format SET version = {new_version}"
        );
        transaction
            .batch_execute(&sql)
            .await
            .map_err(|error| build_migration_error(error, version))?;
        transaction.commit().await?;
    }
}

pub async fn has_format_table(client: &mut Client) -> Result<bool, StoreError> {
    table_exists(&client.transaction().await?, "hookrelay_format").await
}

/// Acquires the migration lock. Fails if this build may not write to the database.
async fn lock_and_read_version(transaction: &Transaction<'_>) -> Result<i64, StoreError> {
    let lock_sql = "SET LOCAL idle_in_transaction_session_timeout = '30s';
                    SELECT pg_advisory_xact_lock(1752134263, -1)";
    transaction.batch_execute(lock_sql).await?;
    if !table_exists(transaction, "hookrelay_format").await? {
        let create_sql = "CREATE TABLE hookrelay_format AS SELECT 0::BIGINT AS version";
        transaction
            .batch_execute(create_sql)
            .await
            .map_err(|error| build_migration_error(error, 0))?;
    }
    let row = transaction.query_typed_one("SELECT version FROM hookrelay_format", &[]).await?;
    let version = row.try_get("version")?;
    if let Some(query) = migrations::build_compatibility_sql(version)
        && !(table_exists(transaction, "formats").await? && has_rows(transaction, &query).await?)
    {
        return Err(StoreError::UnsupportedVersion(version));
    }
    Ok(version)
}

/// Format-1 nodes cannot use any later format. The error is transient, because a lease outlives a
/// crashed node by up to `LEASE_TTL`.
async fn check_no_node_is_running(transaction: &Transaction<'_>) -> Result<(), StoreError> {
    // The cluster lock prevents a node from joining or renewing its lease until the commit.
    transaction.batch_execute("SELECT pg_advisory_xact_lock(1752134263, -2)").await?;
    if has_rows(transaction, "SELECT id FROM nodes WHERE expires_at > clock_timestamp()").await? {
        return Err(StoreError::Unavailable(format!(
            "cannot upgrade the store from format version 1 while a node of the previous \
             hookrelay release holds a lease, because that node cannot use the new format. Stop \
             all nodes, then start the new release. The lease of a node that crashed expires \
             within {LEASE_TTL:?}. The store was not changed"
        )));
    }
    Ok(())
}

async fn table_exists(transaction: &Transaction<'_>, table: &str) -> Result<bool, StoreError> {
    has_rows(transaction, &format!("SELECT 1 WHERE to_regclass('{table}') IS NOT NULL")).await
}

async fn has_rows(transaction: &Transaction<'_>, query: &str) -> Result<bool, StoreError> {
    Ok(!transaction.query_typed(query, &[]).await?.is_empty())
}

/// `version` is the format that the database had before the failed migration.
fn build_migration_error(error: tokio_postgres::Error, version: i64) -> StoreError {
    if error.is_closed() {
        return error.into();
    }
    let error_text = format_error(&error);
    StoreError::Configuration(match version {
        0 => format!(
            "cannot create hookrelay's tables: {error_text}. It needs a database or schema of its own, \
             on PostgreSQL 15 or later, in which its user may create tables"
        ),
        _ => format!(
            "cannot upgrade the store from format version {version}: {error_text}. The store still has \
             that format. The database user must own hookrelay's tables, types and functions"
        ),
    })
}
