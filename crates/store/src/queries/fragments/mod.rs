//! SQL fragments and row decoders that several query modules share. They depend on no query module.

pub mod acknowledgements;
pub mod events;
pub mod filter;
pub mod held_queues;
pub mod nonempty_queues;

use hookrelay_model::{Reason, ShardId};

/// The lock for deleting or requeueing settled deliveries. No queue belongs to this shard.
pub const HISTORY_LOCK: ShardId = ShardId(0);

pub const ATTEMPT_COLUMNS_SQL: &str =
    "delivery_id, number, started_at, duration_us, status_code, error_kind, error, reply";
/// The columns of `settled` that correspond to [`ATTEMPT_COLUMNS_SQL`]. Requires a non-null
/// `started_at`.
pub const SUCCESSFUL_ATTEMPT_COLUMNS_SQL: &str =
    "id AS delivery_id, attempts AS number, started_at,
    duration_us, status_code, NULL AS error_kind, NULL AS error, reply";

/// Returns an expression for the current name of the source or sink whose id is in `id_column`. It
/// is empty if that id has no name.
pub fn build_current_name_sql(kind: &str, id_column: &str) -> String {
    format!(
        "coalesce((SELECT name FROM identities
                   WHERE kind = '{kind}' AND id = {id_column} AND latest = 1), '')"
    )
}

/// The reasons after which a replayed delivery has not passed its filters yet. `Duplicate`
/// replaces the reason of a filter that failed.
pub const UNFILTERED_REASONS: [Reason; 2] = [Reason::ExpressionFailed, Reason::Duplicate];
