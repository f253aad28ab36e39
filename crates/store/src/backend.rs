//! Operations that each database backend implements separately.

use std::sync::Arc;

use hookrelay_model::{EventId, ShardId, Time};

use crate::{
    CommitBatch, CommitResult, DiskSpace, Store, StoreError,
    postgres::{COMMIT_TIMEOUT, Postgres},
    result_set::ResultSet,
    sql::Sql,
    sqlite::{Sqlite, repair_damage},
};

#[derive(Clone)]
pub enum Backend {
    Sqlite(Arc<Sqlite>),
    Postgres(Arc<Postgres>),
}

impl Store {
    /// Writes and syncs `batch` atomically. Committing an outcome is idempotent.
    pub async fn commit(&self, batch: Arc<CommitBatch>) -> Result<CommitResult, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.commit(batch).await,
            Backend::Postgres(postgres) => postgres.commit(&batch).await,
        }
        .inspect_err(|error| self.record_damage(error))
    }

    /// Returns the original event for each dedupe key in `hashes`, or `None` if the key is unknown
    /// or expired.
    pub async fn find_dedupe_keys(
        &self,
        hashes: Vec<[u8; 16]>,
        now: Time,
    ) -> Result<Vec<Option<EventId>>, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => {
                let lookup =
                    sqlite.with_writer(move |writer| writer.find_dedupe_keys(&hashes, now));
                self.run_until_write_stall(lookup).await
            }
            Backend::Postgres(postgres) => postgres.find_dedupe_keys(&hashes, now).await,
        }
    }

    /// Deletes expired dedupe keys and single-use tokens, and reclaims space. Call it every few
    /// seconds.
    pub async fn run_maintenance(&self, now: Time) -> Result<(), StoreError> {
        let delete_expired = Sql::new("DELETE FROM single_use WHERE expires_at < ?").bind(now);
        self.execute_transaction(&[], vec![delete_expired]).await?;
        match &self.backend {
            Backend::Sqlite(sqlite) => {
                sqlite.with_writer(move |writer| writer.expire_dedupe_keys(now)).await
            }
            Backend::Postgres(postgres) => postgres.run_maintenance(now).await,
        }
    }

    /// Returns whether this node runs the maintenance tasks that must run on only one node.
    pub async fn is_leader(&self) -> Result<bool, StoreError> {
        match &self.backend {
            Backend::Sqlite(_) => Ok(true),
            Backend::Postgres(postgres) => postgres.is_leader().await,
        }
    }

    /// Returns whether a task is waiting for the database. A simulation advances its clock only
    /// while none is.
    pub fn has_active_operations(&self) -> bool {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.has_active_operations(),
            Backend::Postgres(postgres) => postgres.has_active_operations(),
        }
    }

    /// Returns `None` if the database is not on a local disk.
    pub fn get_disk_space(&self) -> Option<DiskSpace> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.get_disk_space(),
            Backend::Postgres(_) => None,
        }
    }

    /// Reads every page of a SQLite database, and fails with [`StoreError::Damaged`] if one is
    /// invalid. Returns `false` on PostgreSQL, where nothing is checked.
    pub async fn check_integrity(&self) -> Result<bool, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.check_integrity().await.map(|()| true),
            Backend::Postgres(_) => Ok(false),
        }
        .inspect_err(|error| self.record_damage(error))
    }

    /// Rebuilds damaged indexes, and on SQLite the table of pending deliveries. SQLite searches for
    /// the damage, and PostgreSQL rebuilds the index that `error` names.
    pub async fn repair_damage(&self, error: &StoreError) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => repair_damage(sqlite).await,
            Backend::Postgres(postgres) => postgres.rebuild_named_index(&error.to_string()).await,
        }
    }

    /// Returns the latest [`StoreError::Damaged`] of any operation since the previous call.
    pub fn take_damage_error(&self) -> Option<StoreError> {
        self.damage_error.lock().take()
    }

    /// Removes residual copies of erased data from SQLite's files. Does nothing on PostgreSQL,
    /// whose files are not accessible.
    pub async fn purge_erased_data(&self) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.purge_erased_data().await,
            Backend::Postgres(_) => Ok(()),
        }
    }

    /// Like [`Store::execute_transaction`], but SQLite overwrites every page that it frees.
    pub(crate) async fn execute_with_secure_delete(
        &self,
        lock_ids: &[ShardId],
        statements: Vec<Sql>,
    ) -> Result<Vec<u64>, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => {
                sqlite
                    .with_writer(move |writer| writer.execute_with_secure_delete(&statements))
                    .await
            }
            Backend::Postgres(postgres) => {
                postgres.execute_transaction(lock_ids, &statements).await
            }
        }
    }

    pub(crate) async fn query(&self, sql: Sql) -> Result<ResultSet, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.query(sql).await,
            Backend::Postgres(postgres) => postgres.query(&sql).await,
        }
        .inspect_err(|error| self.record_damage(error))
    }

    /// Runs a query whose `ORDER BY` and conditions match one index. Disables PostgreSQL's other
    /// plan types, which stale statistics could make it choose. SQLite has no statistics.
    pub(crate) async fn query_with_forced_index(&self, sql: Sql) -> Result<ResultSet, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.query(sql).await,
            Backend::Postgres(postgres) => postgres.query_with_forced_index(&sql).await,
        }
        .inspect_err(|error| self.record_damage(error))
    }

    /// Fails if a SQLite write has been running for too long.
    pub fn check_write_stall(&self) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.stall_detector.get_time_until_stall().map(drop),
            Backend::Postgres(_) => Ok(()),
        }
    }

    /// Stops waiting for `operation` when a SQLite write stalls. Its write may still commit later.
    /// PostgreSQL's operations have their own timeouts.
    pub async fn run_until_write_stall<T>(
        &self,
        operation: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.stall_detector.run_until_stall(operation).await,
            Backend::Postgres(_) => operation.await,
        }
    }

    /// Limits the wait for `operation`, so that intake can respond with 503 if the database hangs.
    pub async fn with_intake_timeout<T>(
        &self,
        operation: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => sqlite.stall_detector.run_until_stall(operation).await,
            Backend::Postgres(_) => {
                tokio::time::timeout(COMMIT_TIMEOUT, operation).await.unwrap_or_else(|_| {
                    Err(StoreError::Unavailable(format!(
                        "PostgreSQL did not respond within {:.1?}",
                        COMMIT_TIMEOUT
                    )))
                })
            }
        }
    }

    /// Runs `statements` in one transaction that holds the locks `lock_ids`: shard ids or
    /// `HISTORY_LOCK`. Returns the affected row count of each statement.
    pub(crate) async fn execute_transaction(
        &self,
        lock_ids: &[ShardId],
        statements: Vec<Sql>,
    ) -> Result<Vec<u64>, StoreError> {
        match &self.backend {
            Backend::Sqlite(sqlite) => {
                sqlite.with_writer(move |writer| writer.execute_transaction(&statements)).await
            }
            Backend::Postgres(postgres) => {
                postgres.execute_transaction(lock_ids, &statements).await
            }
        }
        .inspect_err(|error| self.record_damage(error))
    }

    fn record_damage(&self, error: &StoreError) {
        if matches!(error, StoreError::Damaged(_)) {
            *self.damage_error.lock() = Some(error.clone());
        }
    }
}
