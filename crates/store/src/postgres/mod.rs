//! The PostgreSQL backend. It keeps no session state, so it works behind a transaction pooler.

mod binary_encoding;
mod cluster;
mod commit;
mod connect;
mod error;
mod migrate;
mod pool;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use hookrelay_model::{EventId, Secret, ShardId, Time};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_postgres::{Client, types::Type};

pub use self::cluster::{Cluster, ClusterNotification, Heartbeat, LEASE_TTL, Lease, NodeUpdate};
use self::{
    binary_encoding::read_rows,
    commit::InputTypes,
    connect::Connector,
    pool::{Pool, PooledConnection, with_connection},
};
use crate::{
    FORMAT_VERSION, StoreError, migrations::UpgradePolicy, result_set::ResultSet, sql::Sql,
};

/// The timeout for commits and heartbeats. Keeps intake responses under 3 s during a database
/// outage.
pub const COMMIT_TIMEOUT: Duration = Duration::from_millis(2500);
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Autovacuum runs once a minute, by which time a busy queue's index is mostly dead tuples.
const OUTCOMES_PER_VACUUM: usize = 50_000;

pub struct Postgres {
    connector: Arc<Connector>,
    /// Separate from `query_pool`, so that slow queries cannot starve commits and lease renewals.
    commit_pool: Pool,
    query_pool: Pool,
    has_last_heartbeat_failed: AtomicBool,
    input_types: Mutex<Option<Arc<InputTypes>>>,
    node_number: AtomicI64,
    outcomes_since_vacuum: AtomicUsize,
}

impl Postgres {
    pub async fn open(url: &Secret, policy: UpgradePolicy) -> Result<Self, StoreError> {
        let postgres = Self::connect(url).await?;
        let migrate = async |client: &mut Client| migrate::apply_migrations(client, policy).await;
        with_connection(&postgres.query_pool, Duration::from_hours(1), migrate).await?;
        Ok(postgres)
    }

    pub async fn has_tables(url: &Secret) -> Result<bool, StoreError> {
        let check = async |client: &mut Client| migrate::has_format_table(client).await;
        with_connection(&Self::connect(url).await?.commit_pool, QUERY_TIMEOUT, check).await
    }

    async fn connect(url: &Secret) -> Result<Self, StoreError> {
        let connector = Arc::new(Connector::new(url)?);
        let postgres = Self {
            commit_pool: Pool::new(connector.clone(), 4)?,
            query_pool: Pool::new(connector.clone(), 5)?,
            connector,
            has_last_heartbeat_failed: false.into(),
            input_types: Mutex::default(),
            node_number: 0.into(),
            outcomes_since_vacuum: 0.into(),
        };
        // Warm up `commit_pool`, so that joining the cluster does not spend its timeout on logging
        // in.
        postgres.commit_pool.warm_up().await?;
        with_connection(&postgres.commit_pool, QUERY_TIMEOUT, check_settings).await?;
        Ok(postgres)
    }

    pub async fn query(&self, sql: &Sql) -> Result<ResultSet, StoreError> {
        self.with_query_timeout(async |client| query_rows(client, sql).await).await
    }

    pub async fn query_with_forced_index(&self, sql: &Sql) -> Result<ResultSet, StoreError> {
        const BEGIN_SQL: &str =
            "BEGIN READ ONLY; SET LOCAL jit = off; SET LOCAL enable_seqscan = off;
            SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off;
            SET LOCAL enable_incremental_sort = off; SET LOCAL enable_hashjoin = off;
            SET LOCAL enable_mergejoin = off; SET LOCAL enable_material = off;
            SET LOCAL max_parallel_workers_per_gather = 0";
        self.with_query_timeout(async |client| {
            // Each statement is sent when first polled, so all three share one round trip.
            let (begin, commit) = (client.batch_execute(BEGIN_SQL), client.batch_execute("COMMIT"));
            let (begin_result, rows, commit_result) =
                tokio::join!(biased; begin, query_rows(client, sql), commit);
            begin_result.and(commit_result)?;
            rows
        })
        .await
    }

    pub async fn execute_transaction(
        &self,
        lock_ids: &[ShardId],
        statements: &[Sql],
    ) -> Result<Vec<u64>, StoreError> {
        let lock_ids: Vec<i64> = lock_ids.iter().map(|shard| shard.0).collect();
        // The timeout releases the locks if this process is suspended mid-transaction.
        let begin_sql = format!(
            "SET LOCAL idle_in_transaction_session_timeout = '2s'; SET LOCAL jit = off;
             SET LOCAL enable_seqscan = off;
             SELECT begin_write_v2({FORMAT_VERSION}, ARRAY{lock_ids:?}::BIGINT[])"
        );
        self.with_query_timeout(async |client| {
            let transaction = client.transaction().await?;
            transaction.batch_execute(&begin_sql).await?;
            let mut row_counts = Vec::new();
            for sql in statements {
                let (text, params) = sql.to_postgres();
                row_counts.push(transaction.execute_typed(&text, &params).await?);
            }
            transaction.commit().await?;
            Ok(row_counts)
        })
        .await
    }

    pub async fn find_dedupe_keys(
        &self,
        hashes: &[[u8; 16]],
        now: Time,
    ) -> Result<Vec<Option<EventId>>, StoreError> {
        let sql = "
            SELECT d.event_id, d.nonce FROM unnest($1) WITH ORDINALITY requested (hash, ordinal)
            LEFT JOIN dedupe_keys d ON d.hash = requested.hash AND d.expires_at + 0 > $2
            ORDER BY ordinal";
        let hashes: Vec<&[u8]> = hashes.iter().map(|hash| &hash[..]).collect();
        with_connection(&self.query_pool, COMMIT_TIMEOUT, async |client| {
            let params = [(&hashes as _, Type::BYTEA_ARRAY), (&now.0 as _, Type::INT8)];
            read_rows(&client.query_typed(sql, &params).await?)?.decode_rows(|row| {
                let Some(row_id) = row.take("event_id")? else { return Ok(None) };
                Ok(Some(EventId { row_id, nonce: row.take("nonce")? }))
            })
        })
        .await
    }

    pub async fn run_maintenance(&self, now: Time) -> Result<(), StoreError> {
        const BATCH_SIZE: u64 = 10_000;
        // `SKIP LOCKED` prevents a deadlock with a concurrent commit.
        let delete_expired = [Sql::new(format!(
            "DELETE FROM dedupe_keys WHERE hash = ANY (ARRAY(SELECT hash FROM dedupe_keys
                 WHERE expires_at <= ? ORDER BY expires_at LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED))"
        ))
        .bind(now)];
        while self.execute_transaction(&[], &delete_expired).await? == [BATCH_SIZE] {}
        if self.outcomes_since_vacuum.load(Relaxed) >= OUTCOMES_PER_VACUUM {
            self.outcomes_since_vacuum.store(0, Relaxed);
            self.query(&Sql::new("VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON) queue, totals")).await?;
        }
        Ok(())
    }

    /// Rebuilds the index whose name or file path is in `error_message`, if there is one.
    pub async fn rebuild_named_index(&self, error_message: &str) -> Result<(), StoreError> {
        let sql = Sql::new(
            r#"SELECT oid::regclass::text AS name FROM pg_class
               WHERE relkind = 'i' AND pg_table_is_visible(oid)
                   AND (strpos(?, '"' || relname || '"') > 0
                        OR ? ~ (pg_relation_filepath(oid) || '\M'))"#,
        );
        let mut rows = self.query(&sql.bind(error_message).bind(error_message)).await?;
        for name in rows.take_column::<String>("name")? {
            self.query(&Sql::new(format!("REINDEX INDEX {name}"))).await?;
            tracing::warn!(name, "rebuilt a damaged part of the database");
        }
        Ok(())
    }

    pub async fn is_leader(&self) -> Result<bool, StoreError> {
        let lower_nodes_query =
            Sql::new("SELECT 1 FROM nodes WHERE number < ? AND expires_at > now()");
        Ok(self.query(&lower_nodes_query.bind(self.node_number.load(Relaxed))).await?.is_empty())
    }

    /// Runs `operation` within `QUERY_TIMEOUT`. Connections opened before a failover never respond,
    /// so an operation that is still pending `COMMIT_TIMEOUT` after a reconnect fails early.
    async fn with_query_timeout<T>(
        &self,
        operation: impl AsyncFnOnce(&mut Client) -> Result<T, StoreError>,
    ) -> Result<T, StoreError> {
        let stale_connection_timeout = async {
            self.connector.wait_for_reconnect().await;
            sleep(COMMIT_TIMEOUT).await;
        };
        tokio::select! {
            biased;
            result = with_connection(&self.query_pool, QUERY_TIMEOUT, operation) => result,
            () = stale_connection_timeout => Err(StoreError::Unavailable(
                "the PostgreSQL connection did not respond after the database recovered".into(),
            )),
        }
    }

    /// After a successful heartbeat that follows a failed one, discards the connections of
    /// `query_pool` and of the listener.
    fn record_heartbeat(&self, is_success: bool) {
        if self.has_last_heartbeat_failed.swap(!is_success, Relaxed) && is_success {
            self.query_pool.discard_idle_connections();
            self.connector.notify_reconnect();
        }
    }

    pub fn has_active_operations(&self) -> bool {
        self.commit_pool.is_in_use() || self.query_pool.is_in_use()
    }

    /// Returns a pooled connection with no timeout.
    pub async fn get_connection(&self) -> Result<PooledConnection, StoreError> {
        self.query_pool.get_connection().await
    }
}

async fn query_rows(client: &Client, sql: &Sql) -> Result<ResultSet, StoreError> {
    let (text, params) = sql.to_postgres();
    read_rows(&client.query_typed(&text, &params).await?)
}

/// Rejects an encoding or isolation level that would later cause failed inserts or reordered
/// events.
async fn check_settings(client: &mut Client) -> Result<(), StoreError> {
    let sql = "SELECT current_setting('server_encoding') AS encoding,
                   current_setting('transaction_isolation') AS isolation";
    let row = client.query_typed_one(sql, &[]).await?;
    Err(StoreError::Configuration(match (row.try_get("encoding")?, row.try_get("isolation")?) {
        ("UTF8" | "SQL_ASCII", "read committed") => return Ok(()),
        (encoding, "read committed") => format!(
            "the database encoding is {encoding}, which cannot represent all event text; \
             create a database with ENCODING 'UTF8' TEMPLATE template0"
        ),
        (_, isolation) => format!(
            "the transaction isolation level is {isolation}; as hookrelay's database user, \
             run ALTER ROLE CURRENT_USER SET default_transaction_isolation = 'read committed'"
        ),
    }))
}
