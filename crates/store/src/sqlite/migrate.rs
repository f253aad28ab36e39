//! Reads and upgrades the format version, which is `PRAGMA user_version`.

use rusqlite::Connection;

use crate::{
    StoreError,
    migrations::{self, Migrations},
};

/// Fails if this build may not write to the database.
pub fn read_format_version(connection: &Connection) -> Result<i64, StoreError> {
    let version =
        connection.pragma_query_value(None, "user_version", |row| row.get("user_version"))?;
    if let Some(query) = migrations::build_compatibility_sql(version)
        && !(connection.table_exists(None::<&str>, "formats")?
            && connection.prepare(&query)?.exists([])?)
    {
        return Err(StoreError::UnsupportedVersion(version));
    }
    Ok(version)
}

/// Applies the migrations after `version`. Each is a transaction, or a savepoint if `connection`
/// has an open transaction.
pub fn apply_migrations(
    connection: &mut Connection,
    migrations: &Migrations<'_>,
    version: i64,
) -> Result<(), StoreError> {
    for (new_version, sql) in migrations::list_pending_migrations(migrations, version) {
        let savepoint = connection.savepoint()?;
        savepoint.execute_batch(sql)?;
        savepoint.pragma_update(None, "user_version", new_version)?;
        savepoint.commit()?;
    }
    migrations::log_upgrade(version);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FORMAT_VERSION, migrations::SQLITE_MIGRATIONS};

    #[test]
    fn failed_migration_leaves_previous_format_intact() {
        let dump_schema = |connection: &Connection| -> String {
            let sql = "SELECT group_concat(sql) AS dump FROM sqlite_schema";
            connection.query_row(sql, [], |row| row.get("dump")).unwrap()
        };
        let format_1 = Connection::open_in_memory().unwrap();
        format_1.execute_batch(SQLITE_MIGRATIONS[0]).unwrap();

        let failing_sql = format!("{} DROP TABLE events; DROP TABLE absent", SQLITE_MIGRATIONS[1]);
        let mut migrations = SQLITE_MIGRATIONS;
        migrations[1] = &failing_sql;
        let mut connection = Connection::open_in_memory().unwrap();
        assert!(apply_migrations(&mut connection, &migrations, 0).is_err());
        assert!(connection.is_autocommit());
        assert_eq!(read_format_version(&connection).unwrap(), 1);
        assert_eq!(dump_schema(&connection), dump_schema(&format_1));

        apply_migrations(&mut connection, &SQLITE_MIGRATIONS, 1).unwrap();
        assert_eq!(read_format_version(&connection).unwrap(), FORMAT_VERSION);
    }
}
