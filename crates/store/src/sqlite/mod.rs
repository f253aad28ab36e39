//! The SQLite backend: one write connection, a pool of read connections, and a lock on the data
//! directory.

mod bloom_filter;
mod checkpoints;
mod dedupe_index;
mod disk;
mod export;
mod integrity;
mod migrate;
mod repair;
mod write_stall;
mod writer;

use std::{
    fs::{File, TryLockError},
    io,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use rusqlite::{
    Connection, ErrorCode, OpenFlags, ToSql,
    config::DbConfig,
    params_from_iter,
    types::{Assign, ValueRef},
};
use tokio::sync::Semaphore;

use self::{
    checkpoints::BackgroundCheckpointer, migrate::read_format_version,
    write_stall::WriteStallDetector, writer::Writer,
};
pub use self::{disk::DiskSpace, export::SqliteExport, repair::repair_damage};
use crate::{
    CommitBatch, CommitResult, StoreError,
    migrations::{self, UpgradePolicy},
    result_set::ResultSet,
    sql::{Sql, Value},
};

const DATABASE_FILE_NAME: &str = "hookrelay.db";
const HEADER_PAGE_BYTES: u64 = 4096;
const MAX_READERS: usize = 4;
/// Each write that waits for the connection occupies a thread, and each thread retains memory.
const MAX_WRITER_THREADS: usize = 3;

pub struct Sqlite {
    path: PathBuf,
    // The writer is the last connection to be dropped, so it checkpoints the WAL.
    checkpointer: BackgroundCheckpointer,
    readers: Mutex<Vec<Connection>>,
    reader_permits: Arc<Semaphore>,
    writer: Mutex<Writer>,
    writer_permits: Arc<Semaphore>,
    pub stall_detector: WriteStallDetector,
    /// Each query and write holds a clone until its caller has the result.
    operation_token: Arc<()>,
    _database_file: Arc<File>,
    _directory_lock: File,
}

impl Sqlite {
    pub fn open(data_directory: &Path, policy: UpgradePolicy) -> Result<Self, StoreError> {
        let directory_lock = lock_directory(data_directory)?;
        let path = data_directory.join(DATABASE_FILE_NAME);
        let (mut connection, version) = open_writer(&path, policy)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL;
             PRAGMA synchronous = FULL;
             PRAGMA fullfsync = ON;
             PRAGMA wal_autocheckpoint = 10000;
             PRAGMA journal_size_limit = 67108864;
             PRAGMA secure_delete = FAST;
             PRAGMA temp_store = MEMORY;
             PRAGMA cache_size = -8192;",
        )?;
        migrate::apply_migrations(&mut connection, &migrations::SQLITE_MIGRATIONS, version)?;
        let database_file = Arc::new(File::open(&path)?);
        Ok(Self {
            checkpointer: BackgroundCheckpointer::start(&path, database_file.clone())?,
            path,
            readers: Mutex::default(),
            reader_permits: Semaphore::new(MAX_READERS).into(),
            writer: Writer::new(connection)?.into(),
            writer_permits: Semaphore::new(MAX_WRITER_THREADS).into(),
            stall_detector: WriteStallDetector::default(),
            operation_token: Arc::default(),
            _database_file: database_file,
            _directory_lock: directory_lock,
        })
    }

    pub fn has_active_operations(&self) -> bool {
        Arc::strong_count(&self.operation_token) > 1
    }

    pub async fn commit(
        self: &Arc<Self>,
        batch: Arc<CommitBatch>,
    ) -> Result<CommitResult, StoreError> {
        self.checkpointer.record_commit(&batch);
        self.with_writer(move |writer| writer.commit(&batch)).await
    }

    pub async fn with_writer<T: Send + 'static>(
        self: &Arc<Self>,
        operation: impl FnOnce(&mut Writer) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (sqlite, _token) = (self.clone(), self.operation_token.clone());
        let permit = self.writer_permits.clone().acquire_owned().await;
        run_blocking(move || {
            let _permit = permit;
            let mut writer = sqlite.writer.lock();
            Ok(sqlite.stall_detector.track_write(|| operation(&mut writer))?)
        })
        .await
    }

    pub async fn query(self: &Arc<Self>, sql: Sql) -> Result<ResultSet, StoreError> {
        let _token = self.operation_token.clone();
        let (sqlite, permit) = (self.clone(), self.reader_permits.clone().acquire_owned().await);
        run_blocking(move || {
            let idle_connection = sqlite.readers.lock().pop();
            let connection = idle_connection.map_or_else(|| open_reader(&sqlite.path), Ok)?;
            let rows = read_rows(&connection, &sql);
            sqlite.readers.lock().push(connection);
            drop(permit);
            rows
        })
        .await
    }
}

/// Writes a consistent copy of the database in `data_directory`, which may be in use, to the empty
/// file at `backup_path`.
pub fn backup_sqlite(data_directory: &Path, backup_path: &Path) -> Result<(), StoreError> {
    let connection = open_reader(&find_database_file(data_directory)?)?;
    read_format_version(&connection)?;
    connection.execute("VACUUM INTO ?", [backup_path.to_string_lossy()])?;
    Ok(File::open(backup_path)?.sync_all()?)
}

/// Checks only file sizes, because opening a zero-length database deletes its WAL.
pub fn database_exists(data_directory: &Path) -> Result<bool, StoreError> {
    let get_size = |suffix: &str| match data_directory
        .join(format!("{DATABASE_FILE_NAME}{suffix}"))
        .metadata()
    {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        result => result.map(|metadata| metadata.len()),
    };
    Ok(match get_size("")? {
        0 => false,
        // Until the first checkpoint, all tables are in the WAL.
        HEADER_PAGE_BYTES => get_size("-wal")? > 0,
        _ => true,
    })
}

fn find_database_file(data_directory: &Path) -> Result<PathBuf, StoreError> {
    if database_exists(data_directory)? {
        return Ok(data_directory.join(DATABASE_FILE_NAME));
    }
    Err(StoreError::Configuration(format!(
        "{DATABASE_FILE_NAME} in {} is missing or empty; set the data directory with --data",
        data_directory.display()
    )))
}

fn lock_directory(data_directory: &Path) -> Result<File, StoreError> {
    let lock = File::create(data_directory.join("lock"))?;
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => StoreError::Locked(data_directory.into()),
        TryLockError::Error(error) => error.into(),
    })?;
    Ok(lock)
}

/// Returns a write connection and the format version of the database.
fn open_writer(path: &Path, policy: UpgradePolicy) -> Result<(Connection, i64), StoreError> {
    let connection = Connection::open(path)?;
    // A short timeout lets intake respond with 503 promptly if another process holds the write
    // lock.
    connection.busy_timeout(Duration::from_secs(1))?;
    connection.set_prepared_statement_cache_capacity(32);
    let version = read_format_version(&connection)
        .and_then(|version| policy.check_version(version).map(|()| version))
        // Closing would checkpoint the WAL and so modify the refused database.
        .inspect_err(|_| {
            connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).ok();
        })?;
    Ok((connection, version))
}

fn open_reader(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    Connection::open_with_flags(path, flags)
}

fn read_rows(connection: &Connection, sql: &Sql) -> Result<ResultSet, StoreError> {
    let mut statement = connection.prepare_cached(&sql.text)?;
    let mut result_set = ResultSet::new(statement.column_names().map(String::from));
    let mut rows = statement.query(params_from_iter(&sql.values))?;
    while let Some(row) = rows.next()? {
        result_set.push_row(|index, column| match row.get_ref(index)? {
            ValueRef::Null => Ok(Value::Int(None)),
            ValueRef::Integer(int) => Ok(int.into()),
            ValueRef::Text(_) => match row.get::<_, String>(index) {
                Ok(text) => Ok(Value::Text(Some(text.into()))),
                Err(_) => Err(StoreError::invalid_column(column, "is not valid UTF-8")),
            },
            ValueRef::Blob(blob) => Ok(Value::Blob(Some(blob.to_vec().into()))),
            ValueRef::Real(_) => {
                Err(StoreError::invalid_column(column, "has the unexpected type Real"))
            }
        })?;
    }
    Ok(result_set)
}

async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    let result = tokio::task::spawn_blocking(operation).await;
    result.map_err(|error| StoreError::Unavailable(error.to_string()))?
}

impl ToSql for Value<'_> {
    fn to_sql(&self, assign: Assign<'_>) -> rusqlite::Result<()> {
        match self {
            Self::Int(int) => int.to_sql(assign),
            Self::Text(text) => text.to_sql(assign),
            Self::Blob(blob) => blob.to_sql(assign),
        }
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match (&error, error.sqlite_error_code()) {
            (rusqlite::Error::InvalidColumnName(column), _) => {
                Self::invalid_column(column, "is missing")
            }
            (rusqlite::Error::InvalidColumnType(_, column, actual_type), _) => {
                Self::invalid_column(column, format!("has the unexpected type {actual_type}"))
            }
            (_, Some(ErrorCode::ConstraintViolation | ErrorCode::TooBig)) => {
                Self::Rejected(error.to_string())
            }
            (_, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) => {
                Self::Damaged(error.to_string())
            }
            _ => Self::Unavailable(error.to_string()),
        }
    }
}
