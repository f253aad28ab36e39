//! Candidate indexes for a [`HistoryFilter`]. Each query is written so that the planner can use
//! only that index.

use hookrelay_model::{SinkId, Status};

use crate::{
    Store, StoreError,
    queries::{
        dead_letters::build_unacknowledged_clause_sql,
        fragments::{
            filter::{HistoryFilter, HistoryTable},
            held_queues::list_held_queues,
        },
    },
    rows::get_held_queue_id,
    sql::{Sql, Value, format_int_list},
};

/// A set with fewer rows than this is read completely, from an index that is not ordered by row id.
const SMALL_SET_LIMIT: usize = 500;
/// With more allowed sources or sinks than this, enough rows of any other index are likely to
/// match.
const MAX_INDEX_VALUES: usize = 16;

/// A range of an index that contains a superset of the matches.
#[derive(Clone)]
pub struct IndexRange {
    pub table: HistoryTable,
    entries: IndexEntries,
}

#[derive(Clone)]
enum IndexEntries {
    All,
    RowIds(Vec<i64>),
    /// The entries whose leading column has one of these values.
    ColumnValues(&'static str, Vec<Value<'static>>),
}

impl IndexRange {
    fn for_column(
        table: HistoryTable,
        column: &'static str,
        values: impl IntoIterator<Item = i64>,
    ) -> Self {
        Self {
            table,
            entries: IndexEntries::ColumnValues(
                column,
                values.into_iter().map(Into::into).collect(),
            ),
        }
    }

    pub fn for_sink(sink_id: SinkId) -> Self {
        Self::for_column(HistoryTable::SettledDeliveries, "sink_id", [sink_id.0])
    }

    pub fn for_row_ids(table: HistoryTable, row_ids: Vec<i64>) -> Self {
        Self { table, entries: IndexEntries::RowIds(row_ids) }
    }

    pub fn is_row_id_list(&self) -> bool {
        matches!(self.entries, IndexEntries::RowIds(_))
    }

    pub fn column(&self) -> Option<&'static str> {
        match self.entries {
            IndexEntries::ColumnValues(column, _) => Some(column),
            _ => None,
        }
    }

    /// Returns the subranges that are each ordered by row id. A row id list needs no probing and
    /// has none.
    pub fn split_into_sorted_runs(&self) -> Vec<Self> {
        match &self.entries {
            IndexEntries::All => vec![self.clone()],
            IndexEntries::RowIds(_) => Vec::new(),
            IndexEntries::ColumnValues(column, values) => {
                let to_entries = |value: &Value<'static>| {
                    IndexEntries::ColumnValues(column, vec![value.clone()])
                };
                values.iter().map(|value| Self { entries: to_entries(value), ..*self }).collect()
            }
        }
    }

    /// Returns `WHERE …` for the entries from `first_row_id` to `last_row_id`.
    pub fn build_where_clause_sql(&self, first_row_id: i64, last_row_id: i64) -> Sql {
        let alias = self.table.alias();
        if let IndexEntries::RowIds(row_ids) = &self.entries {
            let row_ids = row_ids
                .iter()
                .copied()
                .filter(|row_id| (first_row_id..=last_row_id).contains(row_id));
            return Sql::new(format!(" WHERE {alias}.id IN {}", format_int_list(row_ids)));
        }
        let sql = Sql::new(format!(" WHERE {alias}.id BETWEEN ? AND ?"))
            .bind(first_row_id)
            .bind(last_row_id);
        let IndexEntries::ColumnValues(column, values) = &self.entries else { return sql };
        // With `= value`, PostgreSQL scans the primary key, which has the same order, whenever it
        // estimates that the value is common. An `IN` list of at least two values prevents that.
        let partial_index_predicate = if *column == "status" { " AND d.status > 1" } else { "" };
        let condition = format!(
            "{partial_index_predicate} AND {alias}.{column} IN (?{})",
            ", ?".repeat(values.len())
        );
        values.iter().chain(values.first()).cloned().fold(sql.push(&condition), Sql::bind)
    }

    /// Returns an `ORDER BY` that only this index satisfies without a sort.
    pub fn build_order_clause_sql(&self, newest_first: bool) -> String {
        let (alias, direction) = (self.table.alias(), if newest_first { " DESC" } else { "" });
        let leading_column = self.column().map(|column| format!("{alias}.{column}{direction}, "));
        format!(" ORDER BY {}{alias}.id{direction}", leading_column.unwrap_or_default())
    }

    /// Returns `FROM … LIMIT …` for the newest `limit` entries.
    pub fn build_newest_clause_sql(&self, limit: usize) -> Sql {
        let from_clause = Sql::new(format!(" FROM {} {}", self.table.name(), self.table.alias()));
        from_clause
            .append(self.build_where_clause_sql(0, i64::MAX))
            .push(&self.build_order_clause_sql(true))
            .push(" LIMIT ?")
            .bind(limit)
    }
}

/// Returns `requested_id`, or else `allowed_ids` if it has at most `MAX_INDEX_VALUES` entries.
fn get_lookup_ids(requested_id: Option<i64>, allowed_ids: &Option<Vec<i64>>) -> Option<Vec<i64>> {
    let is_short_list = |ids: &Vec<i64>| (1..=MAX_INDEX_VALUES).contains(&ids.len());
    requested_id.map(|id| vec![id]).or_else(|| allowed_ids.clone().filter(is_short_list))
}

/// Returns the indexes of `table` that narrow the search, or its primary key if there are none.
pub(super) async fn list_candidate_indexes(
    store: &Store,
    filter: &HistoryFilter,
    table: HistoryTable,
) -> Result<Vec<IndexRange>, StoreError> {
    if let Some(row_ids) = find_small_row_id_set(store, filter, table).await? {
        return Ok(vec![IndexRange::for_row_ids(table, row_ids)]);
    }
    let build_column_index = |column, requested_id, allowed_ids| {
        Some(IndexRange::for_column(table, column, get_lookup_ids(requested_id, allowed_ids)?))
    };
    let candidates = match table {
        HistoryTable::Events => {
            let tag = filter.tag.as_deref().map(|tag| Value::from(tag).into_owned());
            [
                build_column_index(
                    "source_id",
                    filter.source_id.map(|source_id| source_id.0),
                    &filter.allowed_source_ids,
                ),
                tag.map(|tag| IndexRange {
                    table,
                    entries: IndexEntries::ColumnValues("tag", vec![tag]),
                }),
            ]
        }
        HistoryTable::PendingDeliveries => [None, None],
        HistoryTable::SettledDeliveries => {
            let statuses = match filter.status {
                Some(status @ (Status::Dead | Status::Filtered)) => Some(vec![status]),
                None if filter.needs_attention => Some(vec![Status::Dead]),
                None if filter.reason.is_some() => Some(vec![Status::Dead, Status::Filtered]),
                _ => None,
            };
            let build_status_index = |statuses: Vec<Status>| {
                IndexRange::for_column(
                    table,
                    "status",
                    statuses.iter().map(|status| *status as i64),
                )
            };
            [
                build_column_index(
                    "sink_id",
                    filter.sink_id.map(|sink_id| sink_id.0),
                    &filter.allowed_sink_ids,
                ),
                statuses.map(build_status_index),
            ]
        }
    };
    let candidates: Vec<_> = candidates.into_iter().flatten().collect();
    Ok(if candidates.is_empty() {
        vec![IndexRange { table, entries: IndexEntries::All }]
    } else {
        candidates
    })
}

/// Returns the row ids of the dead letters or of a sink's pending deliveries, if there are
/// fewer than `SMALL_SET_LIMIT`. A scan in id order could pass any number of newer rows before
/// reaching them.
async fn find_small_row_id_set(
    store: &Store,
    filter: &HistoryFilter,
    table: HistoryTable,
) -> Result<Option<Vec<i64>>, StoreError> {
    let sink_ids =
        get_lookup_ids(filter.sink_id.map(|sink_id| sink_id.0), &filter.allowed_sink_ids);
    let from_clauses = match (table, sink_ids) {
        (HistoryTable::SettledDeliveries, _) if filter.needs_attention => {
            vec![build_unacknowledged_clause_sql(filter)]
        }
        (HistoryTable::PendingDeliveries, Some(sink_ids))
            if !sink_ids.contains(&SinkId::INGEST.0) =>
        {
            let held_queue_ids = (list_held_queues(store).await?.into_iter())
                .filter(|(_, sink_id)| sink_ids.contains(&sink_id.0))
                .map(|(source_id, sink_id)| get_held_queue_id(source_id, sink_id));
            let queue_ids_sql = format_int_list(held_queue_ids.chain(sink_ids.iter().copied()));
            // A pending delivery has a due time, is blocked by its order key, or is in a
            // digest.
            let build_condition = |column| {
                format!("lane IN {queue_ids_sql} AND {column} IS NOT NULL ORDER BY lane, {column}")
            };
            let digest_condition = "folded_into IS NOT NULL ORDER BY folded_into".into();
            let conditions =
                [build_condition("due_at"), build_condition("order_key"), digest_condition];
            conditions.map(|condition| format!("FROM queue d WHERE {condition}")).into()
        }
        _ => return Ok(None),
    };
    let build_limited_query = |from_clause| {
        Sql::new(format!(
            "SELECT id FROM (SELECT d.id {from_clause} LIMIT {SMALL_SET_LIMIT}) limited"
        ))
    };
    let mut rows = store
        .query_with_forced_index(Sql::union(from_clauses.into_iter().map(build_limited_query)))
        .await?;
    (rows.len() < SMALL_SET_LIMIT).then(|| rows.take_column("id")).transpose()
}
