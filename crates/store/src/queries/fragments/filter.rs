//! Filters on events and deliveries, as SQL conditions.
//!
//! `+ 0`, `|| ''` and `coalesce` make these conditions unindexable, so that the planner uses only
//! the index that `index_scan` chooses.

use hookrelay_model::{QueueId, Reason, SinkId, SourceId, Status, Time};

use crate::{
    DeliveryFlags,
    sql::{Sql, format_int_list},
};

const SUPERSEDED: i64 = DeliveryFlags::SUPERSEDED;

/// The condition on `settled d` for [`HistoryFilter::needs_attention`], for rows found through
/// another index than `settled_unattended`. 8 is [`crate::DeliveryFlags::ACKNOWLEDGED`].
pub const NEEDS_ATTENTION_SQL: &str =
    "d.status + 0 = 2 AND d.reason <> 'cancelled' AND d.flags & 8 = 0";

/// A filter on events or deliveries. Every field that is set must match.
///
/// `allowed_sink_ids`, `status`, `sink_id`, `queue_id`, `reason` and `needs_attention` apply to
/// deliveries. An event matches them if any of its deliveries does.
#[derive(Clone, Debug, Default)]
pub struct HistoryFilter {
    /// Matches only the events or deliveries with these row ids.
    pub row_ids: Option<Vec<i64>>,
    pub source_id: Option<SourceId>,
    /// The name in the request path that the wildcard source `*` matched.
    pub wildcard_name: Option<String>,
    pub tag: Option<String>,
    /// The sources that the principal may read. `None` allows all.
    pub allowed_source_ids: Option<Vec<i64>>,
    pub since: Option<Time>,
    /// Exclusive.
    pub until: Option<Time>,
    /// The sinks that the principal may read. `None` allows all.
    pub allowed_sink_ids: Option<Vec<i64>>,
    pub status: Option<Status>,
    pub sink_id: Option<SinkId>,
    pub queue_id: Option<QueueId>,
    pub reason: Option<Reason>,
    /// Dead, and neither cancelled nor acknowledged.
    pub needs_attention: bool,
    /// Of settled deliveries, whether a later one with the same order key was delivered.
    pub is_superseded: Option<bool>,
}

/// Selects up to `limit` rows with row ids below `before_row_id`, newest first.
#[derive(Clone, Copy, Debug)]
pub struct PageRequest {
    pub before_row_id: Option<i64>,
    pub limit: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HistoryTable {
    Events,
    PendingDeliveries,
    SettledDeliveries,
}

impl HistoryTable {
    pub fn name(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::PendingDeliveries => "queue",
            Self::SettledDeliveries => "settled",
        }
    }

    /// The columns of a delivery table that a scan may select or filter on.
    pub fn get_scan_columns_sql(self) -> &'static str {
        match self {
            Self::PendingDeliveries => "id, event_id, sink_id, lane, died_of",
            _ => "id, event_id, sink_id, lane, flags, status, reason",
        }
    }

    pub fn alias(self) -> &'static str {
        if self == Self::Events { "e" } else { "d" }
    }
}

impl HistoryFilter {
    pub(crate) fn has_delivery_conditions(&self) -> bool {
        self.allowed_sink_ids.is_some()
            || self.status.is_some()
            || self.sink_id.is_some()
            || self.queue_id.is_some()
            || self.reason.is_some()
            || self.needs_attention
            || self.is_superseded.is_some()
    }

    /// Returns the tables that can contain a match. `reason` without `status` implies a settled
    /// delivery.
    pub(crate) fn list_delivery_tables(&self) -> Vec<HistoryTable> {
        match self.status {
            Some(Status::Pending) => vec![HistoryTable::PendingDeliveries],
            None if self.reason.is_none() && !self.needs_attention => {
                vec![HistoryTable::PendingDeliveries, HistoryTable::SettledDeliveries]
            }
            _ => vec![HistoryTable::SettledDeliveries],
        }
    }

    /// Returns `AND …` for `events e`, or an empty string if every event matches.
    pub(crate) fn build_event_condition_sql(&self) -> Sql {
        build_in_condition_sql("e.source_id", &self.allowed_source_ids)
            .and("e.source_id + 0 = ?", self.source_id.map(|source_id| source_id.0))
            .and("e.caught_as || '' = ?", self.wildcard_name.as_deref())
            .and("coalesce(e.tag = ?, false)", self.tag.as_deref())
            .and("e.received_at + 0 >= ?", self.since)
            .and("e.received_at + 0 < ?", self.until)
    }

    /// Returns `AND …` for `table` with the alias `d`.
    pub(crate) fn build_delivery_condition_sql(&self, table: HistoryTable) -> Sql {
        let sql = build_in_condition_sql("d.sink_id", &self.allowed_sink_ids)
            .and("d.sink_id + 0 = ?", self.sink_id.map(|sink_id| sink_id.0))
            .and("d.lane + 0 = ?", self.queue_id.map(|queue_id| queue_id.0));
        let reason = self.reason.map(<&str>::from);
        if table == HistoryTable::PendingDeliveries {
            let sql = sql.and("d.died_of || '' = ?", reason);
            return if self.needs_attention { sql.push(" AND 1 = 0") } else { sql };
        }
        let sql = sql.and("d.reason || '' = ?", reason);
        let sql = sql.and("d.status + 0 = ?", self.status.map(|status| status as i64));
        let superseded_bit = self.is_superseded.map(|is_set| i64::from(is_set) * SUPERSEDED);
        let sql = sql.and(&format!("d.flags & {SUPERSEDED} = ?"), superseded_bit);
        if self.needs_attention { sql.push(" AND ").push(NEEDS_ATTENTION_SQL) } else { sql }
    }
}

/// Converts `event_condition` to a condition on delivery `d`. Unlike `EXISTS`, a scalar subquery is
/// never rewritten as a join.
pub(crate) fn build_event_subquery_sql(event_condition: Sql) -> Sql {
    if event_condition.text.is_empty() {
        return event_condition;
    }
    Sql::new(" AND 1 = (SELECT 1 FROM events e WHERE e.id = d.event_id")
        .append(event_condition)
        .push(")")
}

fn build_in_condition_sql(column: &str, ids: &Option<Vec<i64>>) -> Sql {
    let format_condition =
        |ids: &Vec<i64>| format!(" AND {column} + 0 IN {}", format_int_list(ids.iter().copied()));
    Sql::new(ids.as_ref().map(format_condition).unwrap_or_default())
}
