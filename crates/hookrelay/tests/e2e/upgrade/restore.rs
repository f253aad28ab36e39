//! Restores a fixture's database, and shifts its expiry times by the fixture's age.
//! The SQL here runs before any migration, so it always uses the schema of format 1.

use std::{fs::File, io::Read, path::Path};

use bytes::{Buf, BufMut};
use flate2::read::GzDecoder;
use rusqlite::Connection;
use tokio_postgres::NoTls;

use super::StoreKind;
use crate::harness::create_test_database;

/// A `key_log` entry ends with its expiry time, a little-endian integer.
const KEY_ENTRY_BYTES: usize = 36;
const KEY_EXPIRY_BYTES: usize = 6;

/// An id is a time in microseconds, followed by 12 bits.
const IDS_PER_MILLISECOND: i64 = 1000 << 12;

fn read_gzip_file(path: &Path) -> Vec<u8> {
    let mut bytes = Vec::new();
    GzDecoder::new(File::open(path).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

/// Returns SQL that moves expiry times and time series buckets forward by `age_ms`. Rejected
/// requests expire by their id. Negating `slot` first avoids primary key conflicts.
fn build_time_shift_sql(age_ms: i64) -> String {
    let id_offset = age_ms * IDS_PER_MILLISECOND;
    format!(
        "UPDATE plans SET expires_at = expires_at + {age_ms};
         UPDATE sessions SET expires_at = expires_at + {age_ms};
         UPDATE single_use SET expires_at = expires_at + {age_ms};
         UPDATE large_bodies SET owner = owner + {id_offset} WHERE owner IN (SELECT id FROM rejected);
         UPDATE rejected SET id = id + {id_offset};
         UPDATE traffic SET slot = -slot;
         UPDATE traffic SET slot = -slot + {age_ms} / 60000 / minutes;"
    )
}

pub fn restore_sqlite(database_path: &Path, age_ms: i64) {
    let database_bytes = read_gzip_file(&StoreKind::Sqlite.get_fixture_path("hookrelay.db.gz"));
    std::fs::write(database_path, database_bytes).unwrap();
    let connection = Connection::open(database_path).unwrap();

    let mut tables: Vec<String> =
        query_column(&connection, "SELECT name FROM sqlite_schema WHERE type = 'table' ORDER BY 1");
    tables.retain(|table_name| {
        query_column::<i64>(&connection, &format!("SELECT 1 FROM {table_name}")).is_empty()
    });
    assert_eq!(
        tables,
        ["key_buckets", "key_runs", "picked"],
        "the fixture has an unexpected set of empty tables"
    );

    connection.execute_batch(&build_time_shift_sql(age_ms)).unwrap();
    for row_id in query_column::<i64>(&connection, "SELECT id FROM key_log") {
        let select_sql = "SELECT entries FROM key_log WHERE id = ?";
        let mut entries: Vec<u8> =
            connection.query_row(select_sql, [row_id], |row| row.get(0)).unwrap();
        for entry in entries.as_chunks_mut::<KEY_ENTRY_BYTES>().0 {
            let mut expiry_bytes = &mut entry[KEY_ENTRY_BYTES - KEY_EXPIRY_BYTES..];
            let expires_at_ms = (&*expiry_bytes).get_int_le(KEY_EXPIRY_BYTES);
            // The maximum value means that the key never expires.
            expiry_bytes.put_int_le((expires_at_ms + age_ms).min((1 << 47) - 1), KEY_EXPIRY_BYTES);
        }
        connection
            .execute("UPDATE key_log SET entries = ? WHERE id = ?", (entries, row_id))
            .unwrap();
    }
}

fn query_column<T: rusqlite::types::FromSql>(connection: &Connection, sql: &str) -> Vec<T> {
    let mut statement = connection.prepare(sql).unwrap();
    statement.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// Returns the URL of the new database.
pub async fn restore_postgres(age_ms: i64) -> String {
    let url = create_test_database().await;
    let (client, connection) = tokio_postgres::connect(&url, NoTls).await.unwrap();
    tokio::spawn(connection);
    let dump = read_gzip_file(&StoreKind::Postgres.get_fixture_path("dump.sql.gz"));
    client.batch_execute(str::from_utf8(&dump).unwrap()).await.unwrap();
    client.batch_execute("RESET search_path").await.unwrap();

    let mut empty_tables = Vec::new();
    let list_tables_sql = "SELECT tablename FROM pg_tables WHERE schemaname = 'public'";
    for row in client.query(list_tables_sql, &[]).await.unwrap() {
        let table_name: String = row.get(0);
        if client.query(&format!("SELECT FROM {table_name}"), &[]).await.unwrap().is_empty() {
            empty_tables.push(table_name);
        }
    }
    assert_eq!(empty_tables, ["picked"], "the fixture has an unexpected set of empty tables");

    client.batch_execute(&build_time_shift_sql(age_ms)).await.unwrap();
    // A key that never expires has the maximum value.
    let shift_keys_sql = format!(
        "UPDATE dedupe_keys SET expires_at = expires_at + {age_ms} WHERE expires_at < {}",
        i64::MAX - age_ms
    );
    client.batch_execute(&shift_keys_sql).await.unwrap();
    url
}
