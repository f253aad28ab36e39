//! The durable queue and the history.
//!
//! `migrations/` defines the schema. `sqlite/` and `postgres/` contain the backend-specific code:
//! batch commits, dedupe keys and leases. `queries/` contains SQL that runs on both databases.

mod backend;
mod batch;
mod ciphertext_location;
mod codec;
mod copy;
mod error;
mod migrations;
mod postgres;
mod queries;
mod result_set;
mod rows;
mod sql;
mod sqlite;

use std::{path::Path, sync::Arc};

use hookrelay_model::Secret;
use parking_lot::Mutex;

use crate::{backend::Backend, migrations::UpgradePolicy, postgres::Postgres, sqlite::Sqlite};
pub use crate::{
    batch::{
        CommitBatch, CommitResult, DedupeKey, DedupeKind, DeliveryFlags, DeliveryOutcome,
        DeliveryTransition, EventRecord, IngestDestination, InsertResult, NewDelivery, NewEvent,
        RoutingDecision,
    },
    ciphertext_location::CiphertextLocation,
    codec::CompressedPayload,
    copy::{CopyProgress, copy_to_postgres},
    error::{StoreError, ignore_unreadable_data},
    postgres::{Cluster, ClusterNotification, Heartbeat, LEASE_TTL, Lease, NodeUpdate},
    queries::{
        alerts::AlertRecord,
        chunked_bodies::{CHUNKED_BODY_THRESHOLD_BYTES, StoredPayload},
        dead_letters::DeadLetterGroup,
        fragments::filter::{HistoryFilter, PageRequest},
        history::{DeliveryRecord, DeliveryTotals, search::SearchCriteria},
        index_scan::ScanPage,
        names::{DefinitionKind, DefinitionName},
        order_keys::{KeyedDelivery, OrderKeyUpdate},
        pauses::HeldRoute,
        pending::{DeliveryProgress, DueDeliveries, DueDelivery, PendingDelivery},
        queue_stats::BacklogStats,
        receipts::{Receipt, ReceiptFilter},
        records::{EncryptedRecord, Revision},
        rejected_requests::RejectedRecord,
        retention::{PruneResult, PruneTarget},
        signals::SignalDelta,
        template_history::TemplateOwner,
        time_series::get_bucket_index,
        transitions::DigestScope,
        watermarks::{Watermark, Watermarks},
    },
    sqlite::{DiskSpace, backup_sqlite},
};

/// The version of the storage format that this build reads and writes.
const FORMAT_VERSION: i64 = 2;

/// A handle to the database. Clones share its connections.
#[derive(Clone)]
pub struct Store {
    backend: Backend,
    /// The latest [`StoreError::Damaged`] since [`Store::take_damage_error`] was called.
    damage_error: Arc<Mutex<Option<StoreError>>>,
}

impl Store {
    fn new(backend: Backend) -> Self {
        Self { backend, damage_error: Arc::default() }
    }

    /// Opens, creates or upgrades the database in `data_directory`, and locks the directory against
    /// other processes.
    pub fn open_sqlite(data_directory: &Path) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Sqlite(Sqlite::open(data_directory, UpgradePolicy::Upgrade)?.into())))
    }

    /// Like [`Self::open_sqlite`], but fails with [`StoreError::UpgradeRequired`] on an older format.
    pub fn open_sqlite_without_upgrade(data_directory: &Path) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Sqlite(Sqlite::open(data_directory, UpgradePolicy::Refuse)?.into())))
    }

    /// Returns `false` if the database file is missing or empty. Does not open the file.
    pub fn sqlite_exists(data_directory: &Path) -> Result<bool, StoreError> {
        sqlite::database_exists(data_directory)
    }

    /// Returns whether the database has hookrelay's tables. Does not create them.
    pub async fn postgres_exists(url: &Secret) -> Result<bool, StoreError> {
        Postgres::has_tables(url).await
    }

    /// Creates or upgrades the tables. Fails with [`StoreError::Unavailable`] while a format-1 node
    /// holds a lease.
    pub async fn open_postgres(url: &Secret) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Postgres(Postgres::open(url, UpgradePolicy::Upgrade).await?.into())))
    }

    /// Like [`Self::open_postgres`], but fails with [`StoreError::UpgradeRequired`] on an older
    /// format.
    pub async fn open_postgres_without_upgrade(url: &Secret) -> Result<Self, StoreError> {
        Ok(Self::new(Backend::Postgres(Postgres::open(url, UpgradePolicy::Refuse).await?.into())))
    }

    /// Returns the membership and lease API, or `None` on SQLite.
    pub fn cluster(&self) -> Option<Cluster> {
        match &self.backend {
            Backend::Sqlite(_) => None,
            Backend::Postgres(postgres) => Some(Cluster::new(postgres.clone())),
        }
    }
}
