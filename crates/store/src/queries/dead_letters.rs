//! Dead deliveries that are neither cancelled nor acknowledged. A partial index covers them, so
//! these queries never scan the history.

use hookrelay_model::{Acknowledgement, QueueId, Reason, SinkId, Time};

use super::fragments::{
    HISTORY_LOCK,
    acknowledgements::{ACKNOWLEDGE_SIGNALS_SQL, bind_acknowledgement},
    build_current_name_sql,
    filter::{HistoryFilter, NEEDS_ATTENTION_SQL},
};
use crate::{
    DeliveryFlags, Receipt, StoreError,
    sql::{Sql, format_int_list},
};

/// [`NEEDS_ATTENTION_SQL`], written to match the predicate of the partial index
/// `settled_unattended`.
const INDEX_PREDICATE_SQL: &str = "d.status = 2 AND d.reason <> 'cancelled' AND d.flags & 8 = 0";

/// The unacknowledged dead deliveries of one sink and reason.
#[derive(Clone, Debug)]
pub struct DeadLetterGroup {
    pub sink_name: String,
    pub reason: Option<Reason>,
    pub count: u64,
    pub first_died_at: Time,
    pub last_died_at: Time,
}

/// Returns `FROM … ORDER BY …` for dead letters that match `reasons_sql` and `sink_condition`. As
/// in `index_scan`, the multi-value `IN` list and the ordering force the partial index.
fn build_index_clause_sql(reasons_sql: &str, sink_condition: &str) -> String {
    format!(
        "FROM settled d WHERE {INDEX_PREDICATE_SQL} AND d.reason IN ({reasons_sql}){sink_condition}
         ORDER BY d.reason"
    )
}

fn format_all_reasons() -> String {
    format!("'{}'", Reason::NAMES.join("', '"))
}

/// Returns `FROM … ORDER BY …` for dead letters that match the reason and sinks of `filter`.
pub(super) fn build_unacknowledged_clause_sql(filter: &HistoryFilter) -> String {
    let format_reason = |reason| format!("'{0}', '{0}'", <&str>::from(reason));
    let sink_id_condition =
        filter.sink_id.map(|sink_id_condition| format!(" AND d.sink_id = {}", sink_id_condition.0));
    let allowed_ids_sql =
        filter.allowed_sink_ids.as_ref().map(|ids| format_int_list(ids.iter().copied()));
    let allowed_ids_condition = allowed_ids_sql.map(|ids| format!(" AND d.sink_id + 0 IN {ids}"));
    let sink_condition: String =
        sink_id_condition.into_iter().chain(allowed_ids_condition).collect();
    build_index_clause_sql(
        &filter.reason.map_or_else(format_all_reasons, format_reason),
        &sink_condition,
    )
}

/// Returns the statements that acknowledge the dead letters that match `condition` on `settled d`,
/// and resolve the `delivery-dead` signal of each sink that has no dead letters left.
pub(super) fn build_acknowledge_statements(
    condition: &str,
    acknowledgement: &Acknowledgement,
) -> [Sql; 3] {
    let where_clause = format!("WHERE {condition} AND {NEEDS_ATTENTION_SQL}");
    let insert_acknowledgements = format!(
        "INSERT INTO acknowledgements (delivery_id, ack_at, ack_by, ack_reason, ack_note)
         SELECT d.id, ?, ?, ?, ? FROM settled d {where_clause}"
    );
    let update_flags = format!(
        "UPDATE settled AS d SET flags = flags + {} {where_clause}",
        DeliveryFlags::ACKNOWLEDGED
    );
    let signal_sink_condition =
        " AND d.sink_id = (SELECT id FROM identities WHERE kind = 'sink' AND name = signals.sink)";
    let resolve_signals = format!(
        "{ACKNOWLEDGE_SIGNALS_SQL}, resolved_at = ?
         WHERE code = 'delivery-dead' AND resolved_at IS NULL AND (SELECT 1 {} LIMIT 1) IS NULL",
        build_index_clause_sql(&format_all_reasons(), signal_sink_condition)
    );
    [
        bind_acknowledgement(Sql::new(insert_acknowledgements), acknowledgement),
        Sql::new(update_flags),
        bind_acknowledgement(Sql::new(resolve_signals), acknowledgement).bind(acknowledgement.at),
    ]
}

impl super::DeadLettersQueries<'_> {
    /// Returns one group per sink and reason, sorted by `count`, descending.
    pub async fn list_dead_letter_groups(self) -> Result<Vec<DeadLetterGroup>, StoreError> {
        let build_clause = |sink_condition| {
            build_index_clause_sql("dead_groups.reason, dead_groups.reason", sink_condition)
        };
        let next_sink_clause = build_clause(" AND d.sink_id > dead_groups.sink_id");
        // Without the cast, SQLite does not use the index order and sorts instead.
        let group_clause = build_clause(" AND d.sink_id = CAST(dead_groups.sink_id AS BIGINT)");
        let reasons_sql = format_all_reasons().replace(", ", "), (");
        let sql = format!(
            "WITH RECURSIVE dead_groups (reason, sink_id) AS (
                 SELECT column1, CAST(-1 AS BIGINT) FROM (VALUES ({reasons_sql})) reasons
                 UNION ALL
                 SELECT reason, (SELECT d.sink_id {next_sink_clause}, d.sink_id LIMIT 1)
                 FROM dead_groups WHERE sink_id IS NOT NULL
             )
             SELECT {} AS sink_name, reason,
                 (SELECT count(*) FROM (SELECT 1 {group_clause}) members) AS count,
                 (SELECT d.settled_at {group_clause}, d.settled_at LIMIT 1) AS first_died_at,
                 (SELECT d.settled_at {group_clause} DESC, d.settled_at DESC LIMIT 1) AS last_died_at
             FROM dead_groups WHERE sink_id >= 0",
            build_current_name_sql("sink", "sink_id")
        );
        let rows = self.store.query_with_forced_index(Sql::new(sql)).await?;
        let mut groups: Vec<_> = rows.decode_rows(|row| {
            Ok(DeadLetterGroup {
                sink_name: row.take("sink_name")?,
                reason: row.take("reason")?,
                count: row.take("count")?,
                first_died_at: row.take("first_died_at")?,
                last_died_at: row.take("last_died_at")?,
            })
        })?;
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        Ok(groups)
    }

    pub async fn has_unacknowledged_dead_letters(
        self,
        sink_id: SinkId,
    ) -> Result<bool, StoreError> {
        let from_clause = build_unacknowledged_clause_sql(&HistoryFilter {
            sink_id: Some(sink_id),
            ..HistoryFilter::default()
        });
        Ok(!self
            .store
            .query_with_forced_index(Sql::new(format!("SELECT 1 {from_clause} LIMIT 1")))
            .await?
            .is_empty())
    }

    /// Returns how many of `deliveries` were newly acknowledged.
    pub async fn acknowledge_deliveries(
        self,
        deliveries: &[(i64, QueueId)],
        acknowledgement: &Acknowledgement,
        receipt: &Receipt,
    ) -> Result<u64, StoreError> {
        let condition =
            format!("d.id IN {}", format_int_list(deliveries.iter().map(|(row_id, _)| *row_id)));
        let count_query =
            format!("SELECT count(*) FROM settled d WHERE {condition} AND {NEEDS_ATTENTION_SQL}");
        let statements = [receipt.build_upsert_sql(&count_query)]
            .into_iter()
            .chain(build_acknowledge_statements(&condition, acknowledgement));
        Ok(self
            .store
            .execute_transaction(&[HISTORY_LOCK], statements.collect())
            .await?
            .get(1)
            .copied()
            .unwrap_or(0))
    }
}
