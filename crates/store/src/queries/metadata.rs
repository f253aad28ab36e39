//! Facts about the store itself: the table `meta`, and the running nodes.

use std::collections::HashMap;

use hookrelay_model::Time;

use crate::{StoreError, sql::Sql};

impl super::MetadataQueries<'_> {
    /// Returns whether the store is encrypted with the key that has this `fingerprint`. The first
    /// call records its fingerprint.
    pub async fn claim_encryption_key(self, fingerprint: &str) -> Result<bool, StoreError> {
        let insert =
            Sql::new("INSERT INTO meta (name, value) VALUES ('key', ?) ON CONFLICT DO NOTHING");
        self.store.execute_transaction(&[], vec![insert.bind(fingerprint)]).await?;
        let match_query = Sql::new("SELECT value FROM meta WHERE name = 'key' AND value = ?");
        Ok(!self.store.query(match_query.bind(fingerprint)).await?.is_empty())
    }

    /// Returns whether [`Self::claim_encryption_key`] has recorded a fingerprint.
    pub async fn has_encryption_key(self) -> Result<bool, StoreError> {
        Ok(self.get_metadata("key").await?.is_some())
    }

    pub async fn get_metadata(self, name: &str) -> Result<Option<String>, StoreError> {
        let query = Sql::new("SELECT value FROM meta WHERE name = ?").bind(name);
        let mut values: Vec<String> = self.store.query(query).await?.take_column("value")?;
        Ok(values.pop())
    }

    /// Performs a test write.
    pub async fn check_writable(self, now: Time) -> Result<(), StoreError> {
        self.store.run_until_write_stall(self.set_metadata("checked_at", &now.to_string())).await
    }

    /// Stores a small non-secret value outside the revision sequence.
    pub async fn set_metadata(self, name: &str, value: &str) -> Result<(), StoreError> {
        self.store
            .execute_transaction(&[], vec![build_set_metadata_sql(name, value)])
            .await
            .map(drop)
    }

    /// Returns the entries whose name starts with `prefix`, keyed by the name without it.
    pub async fn list_metadata_by_prefix(
        self,
        prefix: &str,
    ) -> Result<HashMap<String, String>, StoreError> {
        let sql = Sql::new("SELECT name, value FROM meta WHERE name LIKE ?");
        let mut entries = HashMap::new();
        for mut row in self.store.query(sql.bind(&*format!("{prefix}%"))).await? {
            if let Some(name) = row.take::<String>("name")?.strip_prefix(prefix) {
                entries.insert(name.to_owned(), row.take("value")?);
            }
        }
        Ok(entries)
    }

    /// Returns the numbers of the live nodes. Empty on SQLite.
    pub async fn list_running_nodes(self) -> Result<Vec<i64>, StoreError> {
        if self.store.cluster().is_none() {
            return Ok(Vec::new());
        }
        let rows =
            self.store.query(Sql::new("SELECT number FROM nodes WHERE expires_at > now()")).await?;
        rows.decode_rows(|row| row.take("number"))
    }
}

pub(super) fn build_set_metadata_sql(name: &str, value: &str) -> Sql {
    let sql = "INSERT INTO meta (name, value) VALUES (?, ?)
               ON CONFLICT (name) DO UPDATE SET value = excluded.value";
    Sql::new(sql).bind(name).bind(value)
}
