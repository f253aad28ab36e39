//! Copies a SQLite store to PostgreSQL in one transaction.

use std::path::Path;

use hookrelay_model::Secret;
use tokio_postgres::{
    Transaction,
    types::{ToSql, Type},
};

use crate::{
    FORMAT_VERSION, StoreError,
    migrations::UpgradePolicy,
    postgres::Postgres,
    result_set::{FromValue, ResultSet},
    rows::{DedupeKeyRow, NamedRow},
    sql::Sql,
    sqlite::SqliteExport,
};

/// Each table, with the integer column to paginate on. Tables with `None` are small and read in one
/// query.
const TABLES: [(&str, Option<&str>); 24] = [
    ("formats", None),
    ("meta", None),
    ("identities", None),
    ("pauses", None),
    ("source_pauses", None),
    ("records", None),
    ("plans", None),
    ("totals", None),
    ("single_use", None),
    ("receipts", Some("id")),
    ("events", Some("id")),
    ("payloads", Some("event_id")),
    ("queue", Some("id")),
    ("settled", Some("id")),
    ("attempts", Some("delivery_id")),
    ("acknowledgements", Some("delivery_id")),
    ("erasures", Some("event_id")),
    ("rejected", Some("id")),
    ("large_bodies", Some("owner")),
    ("signals", None),
    ("alerts", None),
    ("marks", None),
    ("sessions", None),
    ("traffic", None),
];
const BATCH_SIZE: usize = 5000;
const MAX_BATCH_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct CopyProgress {
    pub table: &'static str,
    pub copied_row_count: u64,
    pub total_row_count: u64,
}

/// Copies the store in `data_directory` to the empty database at `url`, and returns the row count
/// of each target table. The source is locked during the copy and is not modified.
pub async fn copy_to_postgres(
    data_directory: &Path,
    url: &Secret,
    mut report_progress: impl FnMut(CopyProgress),
) -> Result<Vec<(&'static str, u64)>, StoreError> {
    let source = SqliteExport::open(data_directory)?;
    let mut client = Postgres::open(url, UpgradePolicy::Refuse).await?.get_connection().await?;
    let target = CopyTarget { transaction: (**client).transaction().await? };
    target.lock_and_clear().await?;

    let mut row_counts = Vec::new();
    for (table, _) in TABLES {
        let mut rows = source.query(&Sql::new(format!("SELECT count(*) AS count FROM {table}")))?;
        row_counts.push((table, rows.take_scalar::<u64>("count")?));
    }
    let mut progress = CopyProgress {
        table: "",
        copied_row_count: 0,
        total_row_count: row_counts.iter().map(|table| table.1).sum(),
    };
    for (table, id_column) in TABLES {
        progress.table = table;
        let (columns, mut cursor) = (list_columns(&source, table)?, Some(-1));
        while let Some(start) = cursor {
            let (mut rows, last_id) = read_batch(&source, table, &columns, id_column, start)?;
            progress.copied_row_count += rows.len() as u64;
            target.insert_rows(table, &columns, &mut rows, "").await?;
            report_progress(progress);
            cursor = last_id;
        }
    }
    report_progress(CopyProgress { table: "dedupe_keys", ..progress });
    for run_index in 0.. {
        let Some(mut rows) = read_dedupe_run(&source, run_index)? else { break };
        target.insert_dedupe_keys(&mut rows).await?;
    }

    for (table, source_row_count) in &row_counts {
        let copied_count = target.count_rows(table).await?;
        if copied_count != *source_row_count {
            let message = format!(
                "table {table} has {source_row_count} rows, but its copy has {copied_count}; the copy was \
                 rolled back"
            );
            return Err(StoreError::Rejected(message));
        }
    }
    row_counts.push(("dedupe_keys", target.count_rows("dedupe_keys").await?));
    let finalize_sql = format!(
        "ANALYZE events, payloads, queue, settled; SELECT begin_write_v2({FORMAT_VERSION}, '{{}}')"
    );
    target.transaction.batch_execute(&finalize_sql).await?;
    target.transaction.commit().await?;
    Ok(row_counts)
}

struct Column {
    name: String,
    /// The declared type in SQLite.
    sqlite_type: String,
}

fn list_columns(source: &SqliteExport, table: &str) -> Result<Vec<Column>, StoreError> {
    let rows =
        source.query(&Sql::new("SELECT name, type FROM pragma_table_info(?)").bind(table))?;
    rows.decode_rows(|row| Ok(Column { name: row.take("name")?, sqlite_type: row.take("type")? }))
}

fn join_column_names(columns: &[Column]) -> String {
    columns.iter().map(|column| format!("\"{}\"", column.name)).collect::<Vec<_>>().join(", ")
}

type ColumnArray = (Box<dyn ToSql + Send + Sync>, Type);

/// Returns `column` of every row as a PostgreSQL array.
fn take_array(rows: &mut ResultSet, column: &Column) -> Result<ColumnArray, StoreError> {
    fn take_typed<T>(
        rows: &mut ResultSet,
        name: &str,
        array_type: Type,
    ) -> Result<ColumnArray, StoreError>
    where
        T: FromValue + ToSql + Send + Sync + 'static,
    {
        Ok((Box::new(rows.take_column::<Option<T>>(name)?), array_type))
    }
    let name = &column.name;
    match column.sqlite_type.as_str() {
        "INTEGER" => take_typed::<i64>(rows, name, Type::INT8_ARRAY),
        "TEXT" => take_typed::<String>(rows, name, Type::TEXT_ARRAY),
        "BLOB" => take_typed::<Vec<u8>>(rows, name, Type::BYTEA_ARRAY),
        other => Err(StoreError::invalid_column(name, format!("has the unexpected type {other}"))),
    }
}

/// Returns the next rows whose `id_column` exceeds `cursor`, and the next cursor if more rows may
/// exist.
fn read_batch(
    source: &SqliteExport,
    table: &str,
    columns: &[Column],
    id_column: Option<&str>,
    cursor: i64,
) -> Result<(ResultSet, Option<i64>), StoreError> {
    let select_sql = Sql::new(format!("SELECT {} FROM {table}", join_column_names(columns)));
    let Some(id_column) = id_column else { return Ok((source.query(&select_sql)?, None)) };
    let size_expression = match table {
        "payloads" | "large_bodies" => "length(packed)",
        "rejected" => "length(sealed)",
        _ => "0",
    };
    // Without `ROWS`, the chunks of one body are window peers, and their sum could exclude all of
    // them.
    let last_id_query = Sql::new(format!(
        "SELECT max(key) AS last_id FROM (
             SELECT key, sum(size) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING) - size AS before
             FROM (
                 SELECT {id_column} AS key, {size_expression} AS size FROM {table}
                 WHERE {id_column} > ? ORDER BY {id_column} LIMIT {BATCH_SIZE})
         ) WHERE before < {MAX_BATCH_BYTES}"
    ));
    let last_id: Option<i64> = source.query(&last_id_query.bind(cursor))?.take_scalar("last_id")?;
    let select_sql = select_sql.push(&format!(" WHERE {id_column} > ? AND {id_column} <= ?"));
    Ok((source.query(&select_sql.bind(cursor).bind(last_id))?, last_id))
}

/// Returns the dedupe index run at `run_index` as rows of PostgreSQL's table `dedupe_keys`.
fn read_dedupe_run(
    source: &SqliteExport,
    run_index: usize,
) -> Result<Option<ResultSet>, StoreError> {
    let Some(keys) = source.read_dedupe_run(run_index)? else { return Ok(None) };
    let mut rows = ResultSet::new(DedupeKeyRow::list_columns().into_iter().map(String::from));
    for (key, event_id) in keys {
        let values = key.build_row(event_id).into_values();
        rows.push_row(|index, _| Ok(values.as_ref()[index].clone().into_owned()))?;
    }
    Ok(Some(rows))
}

struct CopyTarget<'a> {
    transaction: Transaction<'a>,
}

impl CopyTarget<'_> {
    /// Checks that the target database is unused and has no running relay, then empties its tables.
    async fn lock_and_clear(&self) -> Result<(), StoreError> {
        self.transaction.batch_execute("LOCK events, nodes, meta IN EXCLUSIVE MODE").await?;
        let row =
            self.transaction.query_typed_one("SELECT version FROM hookrelay_format", &[]).await?;
        // A newer format may need rows that this build would not copy.
        let version = row.try_get("version")?;
        if version > FORMAT_VERSION {
            return Err(StoreError::UnsupportedVersion(version));
        }
        let message = if self.count_rows("nodes WHERE expires_at > now()").await? > 0 {
            "a relay is running on the PostgreSQL database; stop it first"
        } else if self.count_rows("(SELECT FROM events LIMIT 1) one").await? > 0 {
            "the PostgreSQL database already contains events; copy to an empty one"
        // The inbox that hookrelay creates on first start can be overwritten.
        } else if self.count_rows("receipts WHERE caller != 'hookrelay'").await? > 0 {
            "the PostgreSQL database already contains changes made through the API, such as \
             sinks or tokens; copy to an empty one"
        } else {
            let clear_sql = TABLES.map(|(table, _)| format!("DELETE FROM {table};")).concat();
            return Ok(self.transaction.batch_execute(&clear_sql).await?);
        };
        Err(StoreError::Configuration(message.into()))
    }

    async fn insert_rows(
        &self,
        table: &str,
        columns: &[Column],
        rows: &mut ResultSet,
        conflict_clause: &str,
    ) -> Result<(), StoreError> {
        let arrays: Vec<_> =
            columns.iter().map(|column| take_array(rows, column)).collect::<Result<_, _>>()?;
        let params: Vec<_> =
            arrays.iter().map(|(array, array_type)| (&**array as _, array_type.clone())).collect();
        let placeholders: Vec<_> = (1..=params.len()).map(|number| format!("${number}")).collect();
        let (names, placeholders) = (join_column_names(columns), placeholders.join(", "));
        let sql = format!(
            "INSERT INTO {table} ({names})
             SELECT {names} FROM unnest({placeholders}) copied ({names}) {conflict_clause}"
        );
        Ok(self.transaction.execute_typed(&sql, &params).await.map(drop)?)
    }

    async fn insert_dedupe_keys(&self, rows: &mut ResultSet) -> Result<(), StoreError> {
        let to_column = |name: &str| Column {
            name: name.into(),
            sqlite_type: if name.ends_with("hash") { "BLOB" } else { "INTEGER" }.into(),
        };
        let columns: Vec<_> = DedupeKeyRow::list_columns().into_iter().map(to_column).collect();
        // A later run has the newer entry for a key.
        let conflict_clause = "
            ON CONFLICT (hash) DO UPDATE SET
                event_id = excluded.event_id, nonce = excluded.nonce, expires_at = excluded.expires_at,
                content_hash = excluded.content_hash";
        self.insert_rows("dedupe_keys", &columns, rows, conflict_clause).await
    }

    async fn count_rows(&self, from_clause: &str) -> Result<u64, StoreError> {
        let sql = format!("SELECT count(*) FROM {from_clause}");
        Ok(self.transaction.query_typed_one(&sql, &[]).await?.try_get::<_, i64>("count")? as u64)
    }
}
