//! Maps source and sink names to stable ids.

use std::collections::{HashMap, HashSet};

use hookrelay_model::{QueueId, SinkId};
use serde::{Deserialize, Serialize};

use super::{fragments::HISTORY_LOCK, transitions::build_unblock_order_key_heads_sql};
use crate::{
    StoreError,
    sql::{Sql, repeat_placeholder},
};

const BATCH_SIZE: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DefinitionKind {
    Source,
    Sink,
}

impl DefinitionKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Source => "source",
            Self::Sink => "sink",
        }
    }
}

impl std::fmt::Display for DefinitionKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DefinitionName<'a> {
    pub name: &'a str,
    pub renamed_from: Option<&'a str>,
}

impl super::NamesQueries<'_> {
    /// Returns the id of each name, allocating one if needed.
    ///
    /// A previous name gets its id back only if `is_same_definition(name, id)`, as on a node with
    /// the config from before a rename. Otherwise it names an unrelated definition.
    pub async fn assign_ids(
        self,
        kind: DefinitionKind,
        names: &[DefinitionName<'_>],
        is_same_definition: impl Fn(&str, i64) -> bool,
    ) -> Result<Vec<i64>, StoreError> {
        let mut retry_count = 0;
        loop {
            match self.try_assign_ids(kind.as_str(), names, &is_same_definition).await {
                // Another node inserted the same name or id concurrently.
                Err(StoreError::Rejected(_)) if retry_count < 8 => retry_count += 1,
                result => return result,
            }
        }
    }

    async fn try_assign_ids(
        self,
        kind: &str,
        names: &[DefinitionName<'_>],
        is_same_definition: impl Fn(&str, i64) -> bool,
    ) -> Result<Vec<i64>, StoreError> {
        let select_all_sql =
            Sql::new("SELECT name, id, latest FROM identities WHERE kind = ?").bind(kind);
        let rows = self.store.query(select_all_sql).await?;
        let entries: HashMap<String, (i64, bool)> = rows
            .decode_rows(|row| Ok((row.take("name")?, (row.take("id")?, row.take("latest")?))))?;
        let get_current_id =
            |name: &str| entries.get(name).filter(|entry| entry.1).map(|entry| entry.0);

        let mut used_ids: HashSet<i64> =
            names.iter().filter_map(|definition| get_current_id(definition.name)).collect();
        // The id of an API-managed definition cannot be inherited through a previous name.
        let managed_ids_query =
            Sql::new("SELECT key FROM records WHERE kind = ? AND sealed IS NOT NULL");
        for key in
            self.store.query(managed_ids_query.bind(kind)).await?.take_column::<String>("key")?
        {
            let build_error =
                |_| StoreError::invalid_column("key", format!("is {key:?}, which is not an id"));
            used_ids.insert(key.parse().map_err(build_error)?);
        }
        let mut last_id = entries.values().map(|entry| entry.0).max().unwrap_or(0);
        let (mut ids, mut statements) = (Vec::new(), Vec::new());
        for DefinitionName { name, renamed_from } in names {
            if let Some(id) = get_current_id(name) {
                ids.push(id);
                continue;
            }
            let own_entry = entries.get(*name).filter(|entry| is_same_definition(name, entry.0));
            let previous_entries =
                renamed_from.and_then(|name| entries.get(name)).into_iter().chain(own_entry);
            let inherited_id =
                previous_entries.map(|entry| entry.0).find(|id| used_ids.insert(*id));
            let id = inherited_id.unwrap_or(last_id + 1);
            last_id = last_id.max(id);
            if inherited_id.is_some() {
                let unset_current_name =
                    "UPDATE identities SET latest = 0 WHERE kind = ? AND id = ?";
                statements.push(Sql::new(unset_current_name).bind(kind).bind(id));
            }
            if entries.contains_key(*name) {
                let delete_old_name =
                    "DELETE FROM identities WHERE kind = ? AND name = ? AND latest = 0";
                statements.push(Sql::new(delete_old_name).bind(kind).bind(*name));
            }
            let insert = "INSERT INTO identities (kind, name, id, latest) VALUES (?, ?, ?, 1)";
            statements.push(Sql::new(insert).bind(kind).bind(*name).bind(id));
            ids.push(id);
        }
        if !statements.is_empty() {
            self.store.execute_transaction(&[], statements).await?;
        }
        Ok(ids)
    }

    /// Moves the pending and dead deliveries of the removed sink `old_sink_id` to `new_sink_id`.
    /// Returns `false` and does nothing if the removed sink was ever managed, because
    /// `renamed_from` in the config file cannot refer to it.
    pub async fn transfer_deliveries(
        self,
        old_sink_id: SinkId,
        new_sink_id: SinkId,
    ) -> Result<bool, StoreError> {
        let (SinkId(old_id), SinkId(new_id)) = (old_sink_id, new_sink_id);
        let record_query = Sql::new("SELECT key FROM records WHERE kind = 'sink' AND key = ?");
        if !self.store.query(record_query.bind(&*old_id.to_string())).await?.is_empty() {
            return Ok(false);
        }
        // The subtraction also maps each held queue to its counterpart.
        let assignments = format!("sink_id = {new_id}, lane = lane - {old_id} + {new_id}");
        let statements = [
            format!("UPDATE queue SET {assignments} WHERE sink_id = {old_id}"),
            format!("UPDATE settled SET {assignments} WHERE sink_id = {old_id} AND status = 2"),
            // Both sinks may have had a due delivery for the same order key.
            format!(
                "UPDATE queue SET due_at = NULL
                 WHERE lane = {new_id} AND order_key IS NOT NULL AND due_at IS NOT NULL"
            ),
            build_unblock_order_key_heads_sql(&format!("FROM queue WHERE lane = {new_id}")),
        ];
        let lock_ids = [QueueId(old_id).shard_id(), QueueId(new_id).shard_id(), HISTORY_LOCK];
        self.store.execute_transaction(&lock_ids, statements.map(Sql::new).into()).await?;
        Ok(true)
    }

    /// Returns the id of the source or sink whose current or previous name is `name`.
    pub async fn find_id_by_name(
        self,
        kind: DefinitionKind,
        name: &str,
    ) -> Result<Option<i64>, StoreError> {
        let sql = Sql::new("SELECT id FROM identities WHERE kind = ? AND name = ?");
        self.store.query(sql.bind(kind.as_str()).bind(name)).await?.take_first("id")
    }

    /// Returns the ids whose current name is in `names`, and the largest id of `kind`.
    pub async fn get_current_ids(
        self,
        kind: DefinitionKind,
        names: &[&str],
    ) -> Result<(HashMap<String, i64>, i64), StoreError> {
        let mut ids = HashMap::new();
        for batch in names.chunks(BATCH_SIZE) {
            let sql = Sql::new(format!(
                "SELECT name, id FROM identities WHERE kind = ? AND latest + 0 = 1
                 AND name IN ({})",
                repeat_placeholder("?", batch.len())
            ));
            let sql = batch.iter().fold(sql.bind(kind.as_str()), |sql, name| sql.bind(*name));
            for mut row in self.store.query(sql).await? {
                ids.insert(row.take("name")?, row.take("id")?);
            }
        }
        let max_id_query = Sql::new(
            "SELECT coalesce(max(id), 0) AS max_id
             FROM identities WHERE kind = ? AND latest = 1",
        );
        Ok((ids, self.store.query(max_id_query.bind(kind.as_str())).await?.take_scalar("max_id")?))
    }
}
