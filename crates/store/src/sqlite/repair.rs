//! Rebuilds a damaged index from its table, and a damaged `queue` table from its indexes.
//!
//! SQLite cannot drop or clear a damaged B-tree. The schema is edited to point to an empty one
//! instead, and the old pages stay unused until a `VACUUM`.

use std::sync::Arc;

use hookrelay_model::{QueueId, Reason};
use rusqlite::{Connection, ErrorCode, Result, TransactionBehavior::Immediate};

use super::Sqlite;
use crate::{
    DeliveryFlags, StoreError,
    rows::HELD_QUEUE_ID_RANGE_SIZE,
    sql::{Sql, format_int_list},
};

/// Each index of `queue`, with the column of its `WHERE` clause and all its columns. Every pending
/// delivery is in at least one of them.
const QUEUE_INDEXES: [(&str, &str, &str); 4] = [
    ("queue_due", "due_at", "lane, due_at"),
    ("queue_order", "order_key", "lane, order_key, position"),
    ("queue_digests", "digest_of", "lane, digest_of"),
    ("queue_folds", "folded_into", "folded_into"),
];

pub async fn repair_damage(sqlite: &Arc<Sqlite>) -> Result<(), StoreError> {
    let tables_sql = "SELECT DISTINCT tbl_name FROM sqlite_schema WHERE type = 'index'
                      ORDER BY tbl_name != 'queue'";
    let mut result = Ok(());
    for table in sqlite.query(Sql::new(tables_sql)).await?.take_column::<String>("tbl_name")? {
        result = result.and(repair_table(sqlite, &table).await);
    }
    result
}

async fn repair_table(sqlite: &Arc<Sqlite>, table: &str) -> Result<(), StoreError> {
    let report = sqlite.run_quick_check(&format!("'{table}'")).await?;
    let parse_root_page = |line: &str| line.strip_prefix("Tree ")?.split_once(' ')?.0.parse().ok();
    let root_pages = format_int_list(report.lines().filter_map(parse_root_page));
    let names_sql = format!("SELECT name FROM sqlite_schema WHERE rootpage IN {root_pages}");
    let names = sqlite.query(Sql::new(names_sql)).await?.take_column::<String>("name")?;
    let is_table_damaged = names.iter().any(|name| name == table);
    if is_table_damaged && names != ["queue"] {
        return Ok(());
    }
    for name in names {
        let rebuild = sqlite.with_writer(move |writer| {
            // A table or a sort may not fit in memory. Changing this also drops temporary tables.
            let connection = &mut writer.connection;
            connection.execute_batch("PRAGMA temp_store = FILE")?;
            let result = match is_table_damaged {
                true => rebuild_queue(connection),
                false => rebuild_index(connection, &name),
            };
            connection
                .execute_batch("PRAGMA writable_schema = RESET; PRAGMA temp_store = MEMORY")?;
            result.map(|()| name)
        });
        let name = rebuild.await?;
        tracing::warn!(name, "rebuilt a damaged part of the database");
    }
    Ok(())
}

fn rebuild_index(connection: &mut Connection, name: &str) -> Result<()> {
    let transaction = connection.transaction_with_behavior(Immediate)?;
    // Such a table has the page format of an index.
    replace_with_empty_tree(&transaction, name, "(id PRIMARY KEY) WITHOUT ROWID")?;
    transaction.commit()
}

/// Gives the table or index `name` the B-tree of a new table with `definition`, and reindexes it.
fn replace_with_empty_tree(connection: &Connection, name: &str, definition: &str) -> Result<()> {
    connection.execute_batch(&format!(
        "CREATE TABLE empty_tree {definition};
         PRAGMA writable_schema = ON;
         UPDATE sqlite_schema
         SET rootpage = (SELECT rootpage FROM sqlite_schema WHERE name = 'empty_tree')
         WHERE name = '{name}';
         DELETE FROM sqlite_schema WHERE name = 'empty_tree';
         PRAGMA writable_schema = RESET;
         REINDEX {name}"
    ))
}

/// Copies the readable rows, and restores the others from their index entries. A restored delivery
/// is treated as having templates and as not yet filtered, and its retry limit starts again.
fn rebuild_queue(connection: &mut Connection) -> Result<()> {
    let columns_sql = "SELECT group_concat(name) AS names FROM pragma_table_info('queue')";
    let columns: String = connection.query_row(columns_sql, [], |row| row.get("names"))?;
    // After reading a damaged page, SQLite refuses every write of the same transaction.
    let lost_rows = find_lost_rows(connection, &columns)?;
    let transaction = connection.transaction_with_behavior(Immediate)?;
    transaction.execute_batch(&format!(
        "CREATE TEMP TABLE readable_rows AS SELECT {columns} FROM queue
         WHERE id IN (SELECT id FROM index_entries WHERE id NOT IN {})",
        format_int_list(lost_rows.iter().map(|(row_id, _)| *row_id))
    ))?;
    replace_with_empty_tree(&transaction, "queue", "(id INTEGER PRIMARY KEY)")?;
    transaction.execute_batch(&format!(
        "INSERT INTO queue ({columns}) SELECT {columns} FROM readable_rows"
    ))?;
    // The row ids of an event's deliveries start at its own.
    let restore_sql = format!(
        "INSERT INTO queue (id, event_id, sink_id, lane, order_key, position, flags, attempts,
             generation, folded_into, due_at, spent_attempts, spent_ms, digest_of, died_of)
         SELECT id, coalesce((SELECT max(id) FROM events WHERE id <= ?1), id), ?2, lane, order_key,
             position, iif(digest_of IS NULL, 0, {}),
             (SELECT coalesce(max(number), 0) FROM attempts WHERE delivery_id = ?1),
             0, folded_into, due_at, 0, 0, digest_of, '{}'
         FROM index_entries WHERE id = ?1",
        DeliveryFlags::DIGEST,
        <&str>::from(Reason::ExpressionFailed)
    );
    for (row_id, queue_id) in lost_rows {
        let sink_id = match queue_id {
            ..0 => queue_id.rem_euclid(HELD_QUEUE_ID_RANGE_SIZE),
            _ => QueueId(queue_id).sink_id().0,
        };
        transaction.execute(&restore_sql, [row_id, sink_id])?;
    }
    transaction.commit()
}

/// Merges the indexes of `queue` into the temporary table `index_entries`. Returns the row id and
/// queue id of each entry whose row is unreadable.
fn find_lost_rows(connection: &Connection, table_columns: &str) -> Result<Vec<(i64, i64)>> {
    connection.execute_batch(
        "CREATE TEMP TABLE index_entries
         (id INTEGER PRIMARY KEY, lane, due_at, order_key, position, digest_of, folded_into)",
    )?;
    for (index_name, condition_column, columns) in QUEUE_INDEXES {
        let new_values = columns.replace(", ", ", excluded.");
        connection.execute_batch(&format!(
            "INSERT INTO index_entries (id, {columns})
             SELECT id, {columns} FROM queue INDEXED BY {index_name}
             WHERE {condition_column} IS NOT NULL
             ON CONFLICT DO UPDATE SET ({columns}) = (excluded.{new_values})"
        ))?;
    }
    connection.execute_batch(
        "UPDATE index_entries AS member
         SET lane = (SELECT lane FROM index_entries WHERE id = member.folded_into)
         WHERE lane IS NULL",
    )?;
    let mut entries_query = connection.prepare("SELECT id, lane FROM index_entries")?;
    let mut row_query =
        connection.prepare(&format!("SELECT {table_columns} FROM queue WHERE id = ?"))?;
    let (mut entries, mut lost_rows) = (entries_query.query([])?, Vec::new());
    while let Some(entry) = entries.next()? {
        let row_id = entry.get("id")?;
        let is_readable = match row_query.exists([row_id]) {
            Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseCorrupt) => false,
            result => result?,
        };
        if !is_readable {
            lost_rows.push((row_id, entry.get("lane")?));
        }
    }
    Ok(lost_rows)
}
