//! State managed at run time: encrypted records under one revision sequence.

use hookrelay_model::SourceId;

use super::fragments::held_queues::build_delete_source_pause_sql;
use crate::{
    DefinitionKind, Receipt, StoreError,
    sql::{Sql, format_int_list, repeat_placeholder},
};

const BATCH_SIZE: usize = 200;

#[derive(Clone, Debug)]
pub struct EncryptedRecord {
    pub kind: String,
    pub key: String,
    pub revision: i64,
    /// `None` is a tombstone, which propagates the deletion to other nodes.
    pub ciphertext: Option<Vec<u8>>,
}

/// All writes of one change.
#[derive(Clone, Debug, Default)]
pub struct Revision {
    /// Must be the latest revision number plus one, or the commit is rejected.
    pub number: i64,
    pub records: Vec<EncryptedRecord>,
    /// `(kind, name, id)` for newly allocated ids.
    pub new_names: Vec<(DefinitionKind, String, i64)>,
    pub renames: Vec<(DefinitionKind, String, i64)>,
    pub removed_sink_ids: Vec<i64>,
    pub removed_source_ids: Vec<i64>,
}

impl Revision {
    fn build_statements(&self) -> Vec<Sql> {
        // The column is `NOT NULL`, so the transaction fails if another revision committed first.
        let advance_revision =
            "UPDATE meta SET value = CASE WHEN value = ? THEN ? END WHERE name = 'revision'";
        let (previous_number, number) = ((self.number - 1).to_string(), self.number.to_string());
        let mut statements =
            vec![Sql::new(advance_revision).bind(&*previous_number).bind(&*number)];
        for (kind, name, id) in &self.renames {
            let unset_current_name =
                "UPDATE identities SET latest = 0 WHERE kind = ? AND id = ? AND latest = 1";
            // A deleted definition with this name keeps its history under `name~id`.
            let rename_conflicting = "UPDATE identities SET name = name || '~' || id
                                      WHERE kind = ? AND name = ? AND latest = 1";
            statements.push(Sql::new(unset_current_name).bind(kind.as_str()).bind(*id));
            statements.push(Sql::new(rename_conflicting).bind(kind.as_str()).bind(&**name));
        }
        for kind in [DefinitionKind::Source, DefinitionKind::Sink] {
            let names = self.renames.iter().chain(&self.new_names).filter(|entry| entry.0 == kind);
            for batch in names.collect::<Vec<_>>().chunks(BATCH_SIZE) {
                let (name_placeholders, row_placeholders) = (
                    repeat_placeholder("?", batch.len()),
                    repeat_placeholder("(?, ?, ?, 1)", batch.len()),
                );
                let mut delete_old_names = Sql::new(format!(
                    "DELETE FROM identities WHERE kind = ? AND latest = 0
                     AND name IN ({name_placeholders})"
                ))
                .bind(kind.as_str());
                let mut insert = Sql::new(format!(
                    "INSERT INTO identities (kind, name, id, latest) VALUES {row_placeholders}"
                ));
                for (_, name, id) in batch {
                    delete_old_names = delete_old_names.bind(&**name);
                    insert = insert.bind(kind.as_str()).bind(&**name).bind(*id);
                }
                statements.extend([delete_old_names, insert]);
            }
        }
        statements.extend(self.records.chunks(BATCH_SIZE).map(|batch| {
            let upsert = Sql::new(format!(
                "INSERT INTO records (kind, key, revision, sealed) VALUES {}
                 ON CONFLICT (kind, key) DO UPDATE
                 SET revision = excluded.revision, sealed = excluded.sealed",
                repeat_placeholder("(?, ?, ?, ?)", batch.len())
            ));
            batch.iter().fold(upsert, |sql, record| {
                let sql = sql.bind(&*record.kind).bind(&*record.key);
                sql.bind(record.revision).bind(record.ciphertext.as_deref())
            })
        }));
        let removed_sink_ids_sql = format_int_list(self.removed_sink_ids.iter().copied());
        statements
            .push(Sql::new(format!("DELETE FROM pauses WHERE sink_id IN {removed_sink_ids_sql}")));
        statements.extend(
            self.removed_source_ids
                .iter()
                .map(|id| Sql::new(build_delete_source_pause_sql(SourceId(*id)))),
        );
        statements
    }
}

impl super::RecordsQueries<'_> {
    /// Returns the records written after `revision`. Revisions commit in order, so no record is
    /// skipped.
    pub async fn list_records_after(
        self,
        revision: i64,
    ) -> Result<Vec<EncryptedRecord>, StoreError> {
        let sql = Sql::new("SELECT kind, key, revision, sealed FROM records WHERE revision > ?");
        self.store.query(sql.bind(revision)).await?.decode_rows(|row| {
            Ok(EncryptedRecord {
                kind: row.take("kind")?,
                key: row.take("key")?,
                revision: row.take("revision")?,
                ciphertext: row.take("sealed")?,
            })
        })
    }

    /// Returns `StoreError::Rejected` and writes nothing if a concurrent change used the revision
    /// number or one of its ids.
    pub async fn commit_revision(
        self,
        revision: &Revision,
        receipt: &Receipt,
        affected_count: u64,
    ) -> Result<(), StoreError> {
        let mut statements = revision.build_statements();
        statements.push(receipt.build_upsert_sql(&affected_count.to_string()));
        self.store.execute_transaction(&[], statements).await.map(drop)
    }
}
