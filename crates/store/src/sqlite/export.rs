//! Reads a whole database in the current format without modifying it.

use std::{collections::HashMap, fs::File, path::Path};

use hookrelay_model::EventId;
use rusqlite::Connection;

use super::{
    dedupe_index::DedupeIndex, find_database_file, lock_directory, migrate, open_writer, read_rows,
};
use crate::{
    DedupeKey, DedupeKind, FORMAT_VERSION, StoreError,
    migrations::{self, UpgradePolicy},
    result_set::ResultSet,
    sql::Sql,
};

pub struct SqliteExport {
    /// Its transaction is never committed, so an older format is upgraded only for this reader.
    connection: Connection,
    dedupe_index: DedupeIndex,
    _directory_lock: File,
}

impl SqliteExport {
    pub fn open(data_directory: &Path) -> Result<Self, StoreError> {
        let path = find_database_file(data_directory)?;
        let directory_lock = lock_directory(data_directory)?;
        let (mut connection, version) = open_writer(&path, UpgradePolicy::Upgrade)?;
        // A newer format may have tables that this build would omit.
        if version > FORMAT_VERSION {
            return Err(StoreError::UnsupportedVersion(version));
        }
        connection.execute_batch("BEGIN")?;
        migrate::apply_migrations(&mut connection, &migrations::SQLITE_MIGRATIONS, version)?;
        let dedupe_index = DedupeIndex::load(&connection)?;
        Ok(Self { connection, dedupe_index, _directory_lock: directory_lock })
    }

    pub fn query(&self, sql: &Sql) -> Result<ResultSet, StoreError> {
        read_rows(&self.connection, sql)
    }

    /// Returns the keys of the run at `index`, or `None` after the last run. Oldest run first.
    pub fn read_dedupe_run(
        &self,
        index: usize,
    ) -> Result<Option<Vec<(DedupeKey, EventId)>>, StoreError> {
        let entries = self.dedupe_index.read_run(&self.connection, index)?;
        Ok(entries.map(|entries| {
            // A `LatestContent` key has two entries with one event; see `compute_content_entry_hash`.
            // The XOR of their hashes is the content hash.
            let mut xor_by_row_id = HashMap::<_, u128>::new();
            for (hash, entry) in &entries {
                *xor_by_row_id.entry(entry.event_id.row_id).or_default() ^=
                    u128::from_le_bytes(*hash);
            }
            let keys = entries.into_iter().map(|(hash, entry)| {
                let kind = match xor_by_row_id[&entry.event_id.row_id].to_le_bytes() {
                    xor if xor == hash => DedupeKind::EventId,
                    content_hash => DedupeKind::LatestContent(content_hash),
                };
                (DedupeKey { hash, expires_at: entry.expires_at, kind }, entry.event_id)
            });
            keys.collect()
        }))
    }
}
