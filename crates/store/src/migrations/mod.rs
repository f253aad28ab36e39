//! The storage formats. The file numbered `n` upgrades format `n - 1` to `n` in one transaction.
//!
//! A released file is never edited. Each file from 2 on adds its row to the table `formats`, with
//! the oldest format whose nodes may still write. It must raise that number if it removes anything
//! that they use, or if it lets a column hold values that they cannot decode.
//!
//! SQL names are part of the storage format, so some differ from their Rust names. A column without
//! a table name has the same meaning in every table that has it.
//!
//! | SQL name | Rust name |
//! |---|---|
//! | `ack_at`, `ack_by`, `ack_reason`, `ack_note` | The fields of `Acknowledgement` |
//! | `caller` | `principal` |
//! | `event_id`, `delivery_id` | `event_row_id`, `delivery_row_id` |
//! | `folded_into` | `digest_leader_row_id` |
//! | `id` of an event, delivery, receipt or rejected request | `row_id` |
//! | `lane` | `queue_id`; negative for a held queue |
//! | `packed` | `CompressedPayload`, or a compressed body chunk |
//! | `reply` | `response_body` |
//! | `sealed` | `ciphertext` |
//! | `size` | `size_bytes` |
//! | `alerts.told_at` | `last_alert_at` |
//! | `attempts.duration_us`, `settled.duration_us` | `Attempt::duration` |
//! | `attempts.number` | `DeliveryOutcome::attempt_count` |
//! | `changed_lanes` | `changed_queue_ids` |
//! | `events.caught_as` | `source_name` if `is_from_wildcard_source`; `wildcard_name` |
//! | `events.occurred_at` | `Description::time` |
//! | `events.sealed_address` | `encrypted_url` |
//! | `events.sealed_secret` | `encrypted_secret` |
//! | `events.sender_id` | `provider_event_id` |
//! | `events.type` | `event_type` |
//! | `identities` | `names`: the source and sink names, with their ids |
//! | `identities.latest` | `is_current` |
//! | `key_log`, `key_runs`, `key_buckets` | The log, runs and buckets of `DedupeIndex` |
//! | `large_bodies` | `chunked_bodies` |
//! | `large_bodies.owner` | `owner_row_id` |
//! | `large_bodies.start` | `offset` |
//! | `large_bodies.total` | `total_length` |
//! | `leases.node` | `node_id` |
//! | `leases.shard`, `nodes.shards` | `shard_id`, `shard_ids` |
//! | `marks` | `watermarks` |
//! | `meta` | `metadata` |
//! | `nodes.addresses` | `source_selectors` |
//! | `nodes.number`, `totals.node` | `node_number` |
//! | `nodes.obeyed` | `applied_version` |
//! | `pauses` | The paused sinks; `source_pauses` has the paused sources |
//! | `picked` | `batch`: row ids that one transaction selects and then clears |
//! | `queue` | `pending`; `HistoryTable::PendingDeliveries` |
//! | `queue.attempts`, `settled.attempts` | `attempt_count` |
//! | `queue.detail`, `settled.detail` | `DeliveryOutcome::error`, or the filter rule |
//! | `queue.died_of` | `previous_dead_reason` |
//! | `queue.digest_of` | `digest_source_id`; `is_awaiting_digest` |
//! | `queue.spent_attempts` | `RetryUsage::attempt_count` |
//! | `queue.spent_ms` | `RetryUsage::elapsed` |
//! | `queue.tried_at` | `last_attempt_at` |
//! | `receipts.affected` | `affected_count` |
//! | `receipts.change`, `receipts.effects` | `change_json`, `effects_json` |
//! | `receipts.plan` | `plan_id` |
//! | `rejected` | `rejected_requests`: the quarantine |
//! | `rejected.address` | `client_ip` |
//! | `settled` | `HistoryTable::SettledDeliveries` |
//! | `settled.settled_at` | `finished_at`; `first_died_at`, `last_died_at` |
//! | `single_use` | `single_use_tokens` |
//! | `traffic` | `time_series` |
//! | `traffic.measure` | `series_index` |
//! | `traffic.minutes` | `bucket_minutes` |
//! | `traffic.slot` | `bucket_index` |

use crate::{FORMAT_VERSION, StoreError};

pub type Migrations<'a> = [&'a str; FORMAT_VERSION as usize];

pub const SQLITE_MIGRATIONS: Migrations =
    [include_str!("sqlite/0001_initial.sql"), include_str!("sqlite/0002_rolling_upgrades.sql")];
pub const POSTGRES_MIGRATIONS: Migrations =
    [include_str!("postgres/0001_initial.sql"), include_str!("postgres/0002_rolling_upgrades.sql")];

/// What to do with a store that has an older format. An empty database is always initialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpgradePolicy {
    Upgrade,
    /// Fail with [`StoreError::UpgradeRequired`].
    Refuse,
}

impl UpgradePolicy {
    pub fn check_version(self, version: i64) -> Result<(), StoreError> {
        match self {
            Self::Refuse if (1..FORMAT_VERSION).contains(&version) => {
                Err(StoreError::UpgradeRequired(version))
            }
            _ => Ok(()),
        }
    }
}

/// Returns a query that has a row if this build may write to a store of format `version`, or `None`
/// if this build knows that format.
pub fn build_compatibility_sql(version: i64) -> Option<String> {
    (!(0..=FORMAT_VERSION).contains(&version)).then(|| {
        format!(
            "SELECT min_writer_version FROM formats
             WHERE version = {version} AND min_writer_version <= {FORMAT_VERSION}"
        )
    })
}

/// Returns the migrations that a store of format `version` lacks, each with the format it creates.
pub fn list_pending_migrations<'a>(
    migrations: &Migrations<'a>,
    version: i64,
) -> impl Iterator<Item = (i64, &'a str)> + use<'a> {
    (1..).zip(*migrations).filter(move |(new_version, _)| *new_version > version)
}

/// Call this after migrating a store that had `previous_version`. A new store is not logged.
pub fn log_upgrade(previous_version: i64) {
    if (1..FORMAT_VERSION).contains(&previous_version) {
        tracing::info!(previous_version, version = FORMAT_VERSION, "upgraded the storage format");
    }
}

#[cfg(test)]
mod tests {
    use hookrelay_model::hash_parts;

    use super::*;

    #[test]
    fn released_migrations_are_unchanged() {
        let compute_sha256 =
            |sql: &str| hash_parts(&[sql.as_bytes()]).map(|byte| format!("{byte:02x}")).concat();
        assert_eq!(
            compute_sha256(SQLITE_MIGRATIONS[0]),
            "17f4981f20c118bff41c8f603098fd769d962d90952ad4ea66b6ef3ffe5b7f7d"
        );
        assert_eq!(
            compute_sha256(POSTGRES_MIGRATIONS[0]),
            "205776e6af18c39b447113a63e4b1fab75334324dd061ff5274bf32a68a29d77"
        );
    }
}
