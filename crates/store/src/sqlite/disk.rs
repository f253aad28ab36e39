//! Free disk space, and removal of erased data from the database files.

use std::{path::Path, sync::Arc, time::Duration};

use rusqlite::Result;

use super::{Sqlite, writer::Writer};
use crate::{StoreError, sql::Sql};

/// `VACUUM` on a file of this size blocks intake for well under a second.
const MAX_VACUUM_BYTES: i64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct DiskSpace {
    pub free_bytes: u64,
    pub total_bytes: u64,
}

impl DiskSpace {
    pub fn from_path(path: &Path) -> Option<Self> {
        let stats = rustix::fs::statvfs(path).ok()?;
        Some(Self {
            free_bytes: stats.f_bavail * stats.f_frsize,
            total_bytes: stats.f_blocks * stats.f_frsize,
        })
    }

    pub fn is_low(self) -> bool {
        self.total_bytes > 0 && self.free_bytes < (self.total_bytes / 20).clamp(64 << 20, 2 << 30)
    }
}

impl Sqlite {
    pub fn get_disk_space(&self) -> Option<DiskSpace> {
        DiskSpace::from_path(&self.path)
    }

    pub async fn purge_erased_data(self: &Arc<Self>) -> Result<(), StoreError> {
        self.with_writer(Writer::vacuum_if_small).await?;
        for _ in 0..20 {
            if self.with_writer(Writer::truncate_wal).await? {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        Err(StoreError::Unavailable(
            "a long-running read prevented truncating the SQLite WAL for 5 s".into(),
        ))
    }
}

impl Writer {
    pub fn execute_with_secure_delete(&mut self, statements: &[Sql]) -> Result<Vec<u64>> {
        self.connection.execute_batch("PRAGMA secure_delete = ON")?;
        let row_counts = self.execute_transaction(statements);
        self.connection.execute_batch("PRAGMA secure_delete = FAST").and(row_counts)
    }

    /// A row that moved between pages may have left a stale copy, which only `VACUUM` removes.
    fn vacuum_if_small(&mut self) -> Result<()> {
        let size_query =
            "SELECT page_count * page_size AS size FROM pragma_page_count, pragma_page_size";
        let size_bytes: i64 = self.connection.query_row(size_query, [], |row| row.get("size"))?;
        if size_bytes <= MAX_VACUUM_BYTES {
            self.connection.execute_batch("VACUUM")
        } else {
            Ok(())
        }
    }

    /// Returns `false` if a reader is still using the WAL.
    fn truncate_wal(&mut self) -> Result<bool> {
        self.connection.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| {
            Ok(!row.get::<_, bool>("busy")?)
        })
    }
}
