//! Keyset scans of events and deliveries, in steps of bounded cost.
//!
//! Sinks, sources, tags and statuses are skewed and bursty, so planner statistics cannot identify
//! the most selective index. Before each step, the scan probes the row id span that a fixed number
//! of entries covers in each index, and reads the index with the widest span.

mod selection;

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use hookrelay_model::{EventId, QueueId, Time};

pub(super) use self::selection::IndexRange;
use self::selection::list_candidate_indexes;
use super::fragments::{
    filter::{HistoryFilter, HistoryTable, PageRequest, build_event_subquery_sql},
    held_queues::ORIGINAL_QUEUE_ID_SQL,
};
use crate::{
    Store, StoreError,
    sql::{Sql, build_delivery_join_sql},
};

/// In index entries. The step size starts at the page size and grows.
const STEP_SIZES: RangeInclusive<usize> = 16..=2500;
const MAX_ID_CLOCK_SKEW: Duration = Duration::from_secs(1);

/// The results of a scan, newest first.
#[derive(Debug)]
pub struct ScanPage<T> {
    pub items: Vec<T>,
    /// The `PageRequest::before_row_id` value for the next page. `None` if the scan is complete.
    pub next_cursor: Option<i64>,
}

pub(super) struct IndexScan<'a> {
    filter: &'a HistoryFilter,
    is_event_scan: bool,
    event_condition: Sql,
    /// Each table is scanned separately.
    tables: Vec<HistoryTable>,
    indexes: Vec<IndexRange>,
    /// The inclusive row id range that remains to be scanned.
    first_row_id: i64,
    last_row_id: i64,
    is_newest_first: bool,
}

impl<'a> IndexScan<'a> {
    /// `extra_condition` applies to `events e`.
    pub async fn for_events(
        store: &Store,
        filter: &'a HistoryFilter,
        extra_condition: Sql,
    ) -> Result<Self, StoreError> {
        let tables = if filter.has_delivery_conditions() {
            filter.list_delivery_tables()
        } else {
            vec![HistoryTable::Events]
        };
        let indexes = match &filter.row_ids {
            Some(row_ids) => vec![IndexRange::for_row_ids(HistoryTable::Events, row_ids.clone())],
            None => Self::collect_candidate_indexes(store, filter, &tables).await?,
        };
        let event_condition = filter.build_event_condition_sql().append(extra_condition);
        Ok(Self { is_event_scan: true, event_condition, ..Self::new(filter, tables, indexes) })
    }

    pub async fn for_deliveries(
        store: &Store,
        filter: &'a HistoryFilter,
    ) -> Result<Self, StoreError> {
        let tables = filter.list_delivery_tables();
        let indexes = match &filter.row_ids {
            Some(row_ids) => tables
                .iter()
                .map(|table| IndexRange::for_row_ids(*table, row_ids.clone()))
                .collect(),
            None => Self::collect_candidate_indexes(store, filter, &tables).await?,
        };
        Self::new(filter, tables, indexes).apply_until_bound(store).await
    }

    fn new(filter: &'a HistoryFilter, tables: Vec<HistoryTable>, indexes: Vec<IndexRange>) -> Self {
        let (first_row_id, last_row_id) =
            (filter.since.map_or(0, EventId::min_row_id_at), i64::MAX);
        let event_condition = filter.build_event_condition_sql();
        Self {
            filter,
            is_event_scan: false,
            event_condition,
            tables,
            indexes,
            first_row_id,
            last_row_id,
            is_newest_first: true,
        }
    }

    async fn collect_candidate_indexes(
        store: &Store,
        filter: &HistoryFilter,
        tables: &[HistoryTable],
    ) -> Result<Vec<IndexRange>, StoreError> {
        let mut candidates = list_candidate_indexes(store, filter, HistoryTable::Events).await?;
        if tables != [HistoryTable::Events] {
            candidates.retain(|index| index.column().is_some());
            for table in tables {
                candidates.extend(list_candidate_indexes(store, filter, *table).await?);
            }
        }
        Ok(candidates)
    }

    /// Skips row ids generated after `filter.until`. Row ids are monotonic, so they match the
    /// receive time only if the clock has not moved backwards.
    pub async fn apply_until_bound(self, store: &Store) -> Result<Self, StoreError> {
        let Some(until) = self.filter.until else { return Ok(self) };
        let row_id = EventId::min_row_id_at(until + MAX_ID_CLOCK_SKEW);
        let build_boundary_sql = |direction| {
            let subquery =
                format!("SELECT received_at FROM events WHERE id >= ? ORDER BY id {direction}");
            Sql::new(format!("SELECT received_at FROM ({subquery} LIMIT 1) boundary")).bind(row_id)
        };
        let mut boundary_rows = store
            .query_with_forced_index(Sql::union(["ASC", "DESC"].map(build_boundary_sql)))
            .await?;
        let do_ids_follow_clock =
            boundary_rows.take_column::<Time>("received_at")?.iter().all(|time| *time >= until);
        Ok(if do_ids_follow_clock { self.within_row_ids(0..=row_id) } else { self })
    }

    pub fn within_row_ids(self, row_ids: RangeInclusive<i64>) -> Self {
        Self {
            first_row_id: self.first_row_id.max(*row_ids.start()),
            last_row_id: self.last_row_id.min(*row_ids.end()),
            ..self
        }
    }

    pub fn oldest_first(self) -> Self {
        Self { is_newest_first: false, ..self }
    }

    /// Returns the row ids of `page_request`, or those that are found before `deadline`.
    pub async fn read_page(
        self,
        store: &Store,
        page_request: PageRequest,
        deadline: Option<Instant>,
    ) -> Result<ScanPage<i64>, StoreError> {
        let mut scan = self.within_row_ids(
            0..=page_request.before_row_id.map_or(i64::MAX, |row_id| row_id.saturating_sub(1)),
        );
        let matches = scan.read_matches(store, page_request.limit, deadline).await?;
        let items: Vec<_> = matches.into_iter().map(|(row_id, _)| row_id).collect();
        let resume_cursor =
            (scan.first_row_id <= scan.last_row_id).then(|| scan.last_row_id.saturating_add(1));
        Ok(ScanPage {
            next_cursor: items.get(page_request.limit.saturating_sub(1)).copied().or(resume_cursor),
            items,
        })
    }

    /// Returns the row id and queue of up to `limit` matches; the queue of an event is 0. Runs at
    /// least one full-size step even after `deadline`, so that a small history is always scanned
    /// completely.
    pub async fn read_matches(
        &mut self,
        store: &Store,
        limit: usize,
        deadline: Option<Instant>,
    ) -> Result<Vec<(i64, QueueId)>, StoreError> {
        let (mut matches, mut step_size) =
            (Vec::new(), limit.clamp(*STEP_SIZES.start(), *STEP_SIZES.end()));
        while self.first_row_id <= self.last_row_id && matches.len() < limit {
            matches.extend(self.scan_step(store, step_size).await?);
            if step_size == *STEP_SIZES.end()
                && deadline.is_some_and(|deadline| Instant::now() >= deadline)
            {
                break;
            }
            step_size = (step_size * 8).min(*STEP_SIZES.end());
        }
        matches.truncate(limit);
        Ok(matches)
    }

    /// Counts all matches, using the indexes that are best at the start of the range.
    pub async fn count_matches(self, store: &Store) -> Result<usize, StoreError> {
        let mut match_count = 0;
        for (table, index, _) in self.select_indexes(store, *STEP_SIZES.end()).await? {
            let sql = Sql::new("SELECT count(*) AS count FROM (SELECT 1");
            let sql = sql.append(self.build_match_clause_sql(
                table,
                index,
                self.first_row_id,
                self.last_row_id,
            ));
            let mut rows = store.query_with_forced_index(sql.push(") found")).await?;
            match_count += rows.take_scalar::<usize>("count")?;
        }
        Ok(match_count)
    }

    async fn scan_step(
        &mut self,
        store: &Store,
        entry_count: usize,
    ) -> Result<Vec<(i64, QueueId)>, StoreError> {
        let selected_indexes = self.select_indexes(store, entry_count).await?;
        let id_span =
            selected_indexes.iter().map(|(.., id_span)| *id_span).min().unwrap_or(i64::MAX);
        let (first_row_id, last_row_id) = match self.is_newest_first {
            true => {
                (self.last_row_id.saturating_sub(id_span).max(self.first_row_id), self.last_row_id)
            }
            false => {
                (self.first_row_id, self.first_row_id.saturating_add(id_span).min(self.last_row_id))
            }
        };
        // A single statement, so that a delivery that moves between tables is not missed.
        let subqueries = selected_indexes.into_iter().map(|(table, index, _)| {
            let columns: &str = match (self.is_event_scan, index.table) {
                (false, _) => &format!("d.id, {ORIGINAL_QUEUE_ID_SQL} AS queue_id"),
                (true, HistoryTable::Events) => "e.id, 0 AS queue_id",
                (true, _) => "d.event_id AS id, 0 AS queue_id",
            };
            let sql = Sql::new(format!("SELECT id, queue_id FROM (SELECT {columns}"));
            sql.append(self.build_match_clause_sql(table, index, first_row_id, last_row_id))
                .push(") part")
        });
        let rows = store.query_with_forced_index(Sql::union(subqueries)).await?;
        let mut matches: Vec<_> =
            rows.decode_rows(|row| Ok((row.take("id")?, row.take("queue_id")?)))?;
        matches.sort_unstable();
        matches.dedup();
        if self.is_newest_first {
            matches.reverse();
            self.last_row_id = first_row_id - 1;
        } else {
            (self.first_row_id, self.last_row_id) = last_row_id
                .checked_add(1)
                .map_or((0, -1), |next_row_id| (next_row_id, self.last_row_id));
        }
        Ok(matches)
    }

    /// Returns, for each table, the index in which `entry_count` entries cover the widest row id
    /// span, and that span.
    async fn select_indexes(
        &self,
        store: &Store,
        entry_count: usize,
    ) -> Result<Vec<(HistoryTable, &IndexRange, i64)>, StoreError> {
        let mut probes = Vec::new();
        for (index_position, index) in self.indexes.iter().enumerate() {
            let runs = index.split_into_sorted_runs();
            let build_run_probe =
                |run| self.build_probe_sql(index_position, run, entry_count / runs.len());
            probes.extend(runs.iter().map(build_run_probe));
        }
        let mut id_spans = vec![i64::MAX; self.indexes.len()];
        let start_row_id = if self.is_newest_first { self.last_row_id } else { self.first_row_id };
        if !probes.is_empty() {
            for mut row in store.query_with_forced_index(Sql::union(probes)).await? {
                if let (Some(id_span), Some(row_id)) = (
                    id_spans.get_mut(row.take::<usize>("index_position")?),
                    row.take::<Option<i64>>("id")?,
                ) {
                    *id_span = (start_row_id - row_id).abs().min(*id_span);
                }
            }
        }
        // On a tie, `max_by_key` returns the last candidate, which is the table's own index.
        let select_best_index = |table: &HistoryTable| {
            let candidates = self.indexes.iter().zip(id_spans.iter().copied());
            let usable_candidates = candidates
                .filter(|(index, _)| [*table, HistoryTable::Events].contains(&index.table));
            let (index, id_span) = usable_candidates
                .max_by_key(|(index, id_span)| (*id_span, index.is_row_id_list()))?;
            Some((*table, index, id_span))
        };
        Ok(self.tables.iter().filter_map(select_best_index).collect())
    }

    /// Selects `index_position` and the row id that is `entry_count` entries ahead in `run`.
    fn build_probe_sql(&self, index_position: usize, run: &IndexRange, entry_count: usize) -> Sql {
        let (table, alias) = (run.table.name(), run.table.alias());
        let entries_clause = Sql::new(format!(" FROM {table} {alias}"));
        let entries_clause =
            entries_clause.append(run.build_where_clause_sql(self.first_row_id, self.last_row_id));
        let entries_clause =
            entries_clause.push(&run.build_order_clause_sql(self.is_newest_first)).push(" LIMIT 1");
        let sql =
            Sql::new(format!("SELECT {index_position} AS index_position, (SELECT {alias}.id"))
                .append(entries_clause.clone());
        if run.table != HistoryTable::Events || self.tables == [HistoryTable::Events] {
            return sql.push(" OFFSET ?) AS id").bind(entry_count);
        }
        // Each event requires reading all of its deliveries.
        let offset_clause =
            Sql::new(" OFFSET coalesce((SELECT ? / (e.delivery_count + 1)").bind(entry_count);
        sql.append(offset_clause).append(entries_clause).push("), 0)) AS id")
    }

    /// Returns `FROM … ORDER BY …` for the matches in `table` from `first_row_id` to `last_row_id`,
    /// using `index`.
    fn build_match_clause_sql(
        &self,
        table: HistoryTable,
        index: &IndexRange,
        first_row_id: i64,
        last_row_id: i64,
    ) -> Sql {
        // The row ids of an event's deliveries exceed the event's by at most this offset.
        let max_delivery_offset = EventId::max_delivery_row_id(0);
        let (event_condition, delivery_condition) =
            (self.event_condition.clone(), self.build_residual_condition_sql(table, index));
        let build_range_condition = |id_column: &str| {
            Sql::new(format!(" AND {id_column} + 0 BETWEEN ? AND ?"))
                .bind(first_row_id)
                .bind(last_row_id)
        };
        let sql = if table == HistoryTable::Events {
            Sql::new(" FROM events e")
                .append(index.build_where_clause_sql(first_row_id, last_row_id))
                .append(event_condition)
        } else if index.table == HistoryTable::Events {
            let (from_clause, join_condition) =
                build_delivery_join_sql(table.name(), table.get_scan_columns_sql());
            let (start_row_id, id_column) = if self.is_event_scan {
                (first_row_id, "e.id")
            } else {
                (first_row_id - max_delivery_offset, "d.id")
            };
            let sql = Sql::new(from_clause)
                .append(index.build_where_clause_sql(start_row_id, last_row_id))
                .push(join_condition);
            sql.append(build_range_condition(id_column))
                .append(event_condition)
                .append(delivery_condition)
        } else {
            let sql = Sql::new(format!(" FROM {} d", table.name()));
            let sql = match self.is_event_scan {
                true => (sql.append(index.build_where_clause_sql(
                    first_row_id,
                    last_row_id.saturating_add(max_delivery_offset),
                )))
                .append(build_range_condition("d.event_id")),
                false => sql.append(index.build_where_clause_sql(first_row_id, last_row_id)),
            };
            sql.append(delivery_condition).append(build_event_subquery_sql(event_condition))
        };
        sql.push(&index.build_order_clause_sql(self.is_newest_first))
    }

    /// Omits conditions that `index` already guarantees, so that counting can be index-only.
    fn build_residual_condition_sql(&self, table: HistoryTable, index: &IndexRange) -> Sql {
        let mut filter = self.filter.clone();
        match index.column() {
            Some("status") => filter.status = None,
            Some("sink_id") if filter.sink_id.is_some() => filter.sink_id = None,
            Some("sink_id") => filter.allowed_sink_ids = None,
            _ => {}
        }
        filter.build_delivery_condition_sql(table)
    }
}
