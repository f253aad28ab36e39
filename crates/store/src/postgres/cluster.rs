//! The client side of cluster membership and leases. The logic is in SQL functions.

use std::{
    collections::HashSet,
    fmt,
    future::poll_fn,
    hash::{BuildHasher, RandomState},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use hookrelay_model::{QueueId, ShardId, SinkId};
use tokio::sync::Notify;
use tokio_postgres::{AsyncMessage, types::Type};

use super::{COMMIT_TIMEOUT, Postgres, connect::Session, query_rows, with_connection};
use crate::{FORMAT_VERSION, StoreError, result_set::ResultSet, sql::Sql};

/// The time after a node's last heartbeat at which it is evicted and its shards are released.
pub const LEASE_TTL: Duration = Duration::from_secs(10);
const LEASE_TTL_MS: i64 = LEASE_TTL.as_millis() as i64;

#[derive(Clone)]
pub struct Cluster(Arc<Postgres>);

/// State that a node publishes to the cluster. A `None` field keeps its stored value.
#[derive(Clone, Debug, Default)]
pub struct NodeUpdate {
    /// The shards that the node is eligible to own.
    pub shard_ids: Option<Vec<ShardId>>,
    /// The selectors of the sources that the node serves.
    pub source_selectors: Option<Vec<String>>,
    /// The sinks in the node's config file.
    pub file_sink_ids: Option<Vec<SinkId>>,
    pub released_leases: Vec<Lease>,
    /// Queues in which the node has replayed or cancelled deliveries.
    pub changed_queue_ids: Vec<QueueId>,
    /// Sinks whose queues must end their waits.
    pub retried_sink_ids: Vec<SinkId>,
}

#[derive(Debug)]
pub struct Heartbeat {
    pub version: i64,
    /// The database's clock, in Unix microseconds.
    pub now_micros: i64,
    /// All of the node's leases, or `None` if `version` equals the node's known version.
    pub leases: Option<Vec<Lease>>,
    /// Queues that other nodes changed after the known version. Their in-memory state is stale.
    pub changed_queue_ids: Vec<QueueId>,
    /// Sinks whose waits other nodes ended after the known version.
    pub retried_sink_ids: Vec<SinkId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub shard_id: ShardId,
    pub epoch: i64,
    /// If false, the shard is assigned to another node: finish in-flight attempts, then release the
    /// lease.
    pub should_keep: bool,
}

/// A hint to read the database before the next poll. A notification may be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ClusterNotification {
    /// Membership, leases, queues or pauses have changed.
    ClusterChanged,
    /// A new revision of the definitions was committed.
    DefinitionsChanged,
    DeliveriesDue(QueueId),
}

impl fmt::Display for ClusterNotification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ClusterChanged => write!(f, "cluster"),
            Self::DefinitionsChanged => write!(f, "revised"),
            Self::DeliveriesDue(queue_id) => write!(f, "work {}", queue_id.0),
        }
    }
}

impl ClusterNotification {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.split_once(' ') {
            Some(("work", queue_id)) => Self::DeliveriesDue(QueueId(queue_id.parse().ok()?)),
            None if text == "revised" => Self::DefinitionsChanged,
            _ => Self::ClusterChanged,
        })
    }
}

impl Cluster {
    pub(crate) fn new(postgres: Arc<Postgres>) -> Self {
        Self(postgres)
    }

    /// Registers this node. Returns its id and the node number to embed in generated row ids.
    pub async fn join(&self) -> Result<(i64, u8), StoreError> {
        let sql = Sql::new("SELECT id, number FROM join_cluster_v2(?, ?)");
        let mut rows =
            self.query_with_commit_timeout(sql.bind(FORMAT_VERSION).bind(LEASE_TTL_MS)).await?;
        let (node_id, node_number) = (rows.take_scalar("id")?, rows.take_scalar::<u8>("number")?);
        self.0.node_number.store(node_number.into(), Relaxed);
        Ok((node_id, node_number))
    }

    pub async fn publish_update(
        &self,
        node_id: i64,
        update: &NodeUpdate,
    ) -> Result<(), StoreError> {
        let to_raw_ids =
            |shard_ids: &Vec<ShardId>| shard_ids.iter().map(|shard| shard.0).collect::<Vec<_>>();
        let shard_ids = update.shard_ids.as_ref().map(to_raw_ids);
        let released_epochs: Vec<i64> =
            update.released_leases.iter().map(|lease| lease.epoch).collect();
        let changed_queue_ids: Vec<i64> =
            update.changed_queue_ids.iter().map(|queue_id| queue_id.0).collect();
        let retried_sink_ids: Vec<i64> = update.retried_sink_ids.iter().map(|id| id.0).collect();
        let (file_sink_ids, file_sink_shards): (Option<Vec<i64>>, Option<Vec<i64>>) =
            (update.file_sink_ids.as_ref())
                .map(|ids| ids.iter().map(|id| (id.0, QueueId::from(*id).shard_id().0)).unzip())
                .unzip();
        with_connection(&self.0.commit_pool, COMMIT_TIMEOUT, async |client| {
            let params = [
                (&FORMAT_VERSION as _, Type::INT8),
                (&node_id as _, Type::INT8),
                (&shard_ids as _, Type::INT8_ARRAY),
                (&update.source_selectors as _, Type::TEXT_ARRAY),
                (&file_sink_ids as _, Type::INT8_ARRAY),
                (&file_sink_shards as _, Type::INT8_ARRAY),
                (&released_epochs as _, Type::INT8_ARRAY),
                (&changed_queue_ids as _, Type::INT8_ARRAY),
                (&retried_sink_ids as _, Type::INT8_ARRAY),
            ];
            let sql = "SELECT publish_update_v2($1, $2, $3, $4, $5, $6, $7, $8, $9)";
            client.execute_typed(sql, &params).await?;
            Ok(())
        })
        .await
    }

    /// Renews the node's leases. Returns `None` if the node was evicted and must rejoin.
    /// `known_version` is the cluster version of the node's cached leases; `applied_version` is the
    /// latest version whose changes it has applied.
    pub async fn send_heartbeat(
        &self,
        node_id: i64,
        known_version: i64,
        applied_version: i64,
    ) -> Result<Option<Heartbeat>, StoreError> {
        let sql = Sql::new(
            "SELECT cluster_version, now_micros, lease_shard, lease_epoch, should_keep,
                 changed_queue_id, retried_sink_id
             FROM heartbeat_v2(?, ?, ?, ?, ?)",
        );
        let sql = sql.bind(FORMAT_VERSION).bind(node_id).bind(LEASE_TTL_MS);
        let rows =
            self.query_with_commit_timeout(sql.bind(known_version).bind(applied_version)).await;
        self.0.record_heartbeat(rows.is_ok());
        let mut rows = rows?;
        let Some(version) = rows.take_first("cluster_version")? else { return Ok(None) };
        let now_micros = rows.take_scalar("now_micros")?;
        let (mut leases, mut changed_queue_ids, mut retried_sink_ids) =
            (Vec::new(), Vec::new(), Vec::new());
        for mut row in rows {
            if let Some(shard_id) = row.take("lease_shard")? {
                leases.push(Lease {
                    shard_id,
                    epoch: row.take("lease_epoch")?,
                    should_keep: row.take("should_keep")?,
                });
            }
            changed_queue_ids.extend(row.take::<Option<QueueId>>("changed_queue_id")?);
            retried_sink_ids.extend(row.take::<Option<SinkId>>("retried_sink_id")?);
        }
        let leases = (version != known_version).then_some(leases);
        Ok(Some(Heartbeat { version, now_micros, leases, changed_queue_ids, retried_sink_ids }))
    }

    /// Returns whether every live node has applied all changes up to `version`.
    pub async fn have_all_nodes_applied(&self, version: i64) -> Result<bool, StoreError> {
        let sql = Sql::new("SELECT id FROM nodes WHERE obeyed < ? AND expires_at > now()");
        Ok(self.0.query(&sql.bind(version)).await?.is_empty())
    }

    pub async fn leave(&self, node_id: i64) -> Result<(), StoreError> {
        let sql = Sql::new("SELECT leave_cluster_v2(?, ?)").bind(FORMAT_VERSION).bind(node_id);
        self.query_with_commit_timeout(sql).await.map(drop)
    }

    /// Returns the selectors of the sources that any live node serves.
    pub async fn list_source_selectors(&self) -> Result<HashSet<String>, StoreError> {
        let sql =
            "SELECT DISTINCT unnest(addresses) AS address FROM nodes WHERE expires_at > now()";
        let rows = self.query_with_commit_timeout(Sql::new(sql)).await?;
        rows.decode_rows(|row| row.take("address"))
    }

    /// Returns the sinks in the config file of any live node.
    pub async fn list_file_sinks(&self) -> Result<HashSet<SinkId>, StoreError> {
        let sql = "SELECT DISTINCT unnest(file_sink_ids) AS sink_id FROM nodes
                   WHERE expires_at >= clock_timestamp()";
        let rows = self.0.query(&Sql::new(sql)).await?;
        rows.decode_rows(|row| row.take("sink_id"))
    }

    pub async fn send_notifications(
        &self,
        notifications: impl IntoIterator<Item = ClusterNotification>,
    ) -> Result<(), StoreError> {
        let notifications = notifications
            .into_iter()
            .map(|notification| notification.to_string())
            .collect::<Vec<_>>()
            .join(",");
        let sql = "SELECT count(pg_notify('hookrelay', hint)) FROM string_to_table(?, ',') hint";
        self.query_with_commit_timeout(Sql::new(sql).bind(notifications.as_str())).await.map(drop)
    }

    /// Calls `on_notification` for each notification until the connection fails or the node
    /// reconnects. None arrive behind a transaction pooler.
    pub async fn listen(
        &self,
        mut on_notification: impl FnMut(ClusterNotification),
    ) -> Result<(), StoreError> {
        let mut reconnect = std::pin::pin!(self.0.connector.wait_for_reconnect());
        let Session { client, mut connection, .. } = tokio::select! {
            result = self.0.connector.connect() => result.map_err(|error| error.into_store_error())?,
            () = &mut reconnect => return Ok(()),
        };
        let notification_received = Notify::new();
        let receive_loop = async {
            while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message? {
                    notification_received.notify_one();
                    ClusterNotification::parse(notification.payload())
                        .into_iter()
                        .for_each(&mut on_notification);
                }
            }
            Ok(())
        };
        // A pooler would receive every notification on a server connection with no client, and log
        // each one. Test a single-use channel before subscribing to the real one.
        let subscribe_future = async {
            let probe_channel = format!("hookrelay_{:x}", RandomState::new().hash_one(()));
            client.batch_execute(&format!("LISTEN {probe_channel}")).await?;
            self.query_with_commit_timeout(Sql::new(format!("NOTIFY {probe_channel}"))).await?;
            notification_received.notified().await;
            client.batch_execute("LISTEN hookrelay").await?;
            std::future::pending().await
        };
        tokio::select! {
            result = receive_loop => result,
            result = subscribe_future => result,
            () = reconnect => Ok(()),
        }
    }

    async fn query_with_commit_timeout(&self, sql: Sql) -> Result<ResultSet, StoreError> {
        with_connection(&self.0.commit_pool, COMMIT_TIMEOUT, async |client| {
            query_rows(client, &sql).await
        })
        .await
    }
}
