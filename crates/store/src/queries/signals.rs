//! Signals and their acknowledgements.

use hookrelay_model::{Acknowledgement, Signal, SignalState, Time};

use super::fragments::{
    HISTORY_LOCK,
    acknowledgements::{ACKNOWLEDGE_SIGNALS_SQL, bind_acknowledgement, read_acknowledgement},
};
use crate::{Receipt, StoreError, sql::Sql};

const SIGNAL_KEY_CONDITION_SQL: &str = "code = ? AND source = ? AND sink = ?";

/// The occurrences of a signal on one node since its last save.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SignalDelta {
    pub count: u64,
    pub first_seen: Time,
    pub last_seen: Time,
    pub ended_at: Option<Time>,
}

impl SignalDelta {
    /// Applies the same update to `state` that `save_signals` applies to the row.
    pub fn apply_to(&self, state: &mut SignalState) {
        if self.count > 0 {
            state.occurrence_count += self.count;
            state.last_seen = state.last_seen.max(self.last_seen);
            state.resolved_at.take_if(|time| *time <= self.last_seen);
        }
        state.resolved_at =
            state.resolved_at.or(self.ended_at.filter(|time| state.last_seen <= *time));
    }
}

fn bind_signal(sql: Sql, Signal { code, source, sink }: &Signal) -> Sql {
    let [source, sink] = [source, sink].map(|name| name.as_deref().unwrap_or_default());
    sql.bind(<&str>::from(code)).bind(source).bind(sink)
}

impl super::SignalsQueries<'_> {
    /// Returns all signals, except those with unknown codes, which a newer node may write during a
    /// rolling upgrade.
    pub async fn list_signals(self) -> Result<Vec<SignalState>, StoreError> {
        let sql = "SELECT code, nullif(source, '') AS source, nullif(sink, '') AS sink, first_seen,
                       last_seen, count, resolved_at, ack_at, ack_by, ack_reason, ack_note
                   FROM signals";
        let mut states = Vec::new();
        for mut row in self.store.query(Sql::new(sql)).await? {
            let Ok(code) = row.take::<String>("code")?.parse() else { continue };
            states.push(SignalState {
                signal: Signal { code, source: row.take("source")?, sink: row.take("sink")? },
                first_seen: row.take("first_seen")?,
                last_seen: row.take("last_seen")?,
                occurrence_count: row.take("count")?,
                resolved_at: row.take("resolved_at")?,
                last_acknowledgement: read_acknowledgement(&mut row)?,
            });
        }
        Ok(states)
    }

    pub async fn save_signals(self, deltas: &[(Signal, SignalDelta)]) -> Result<(), StoreError> {
        let mut statements = Vec::new();
        for (signal, delta) in deltas {
            if delta.count > 0 {
                let upsert = Sql::new(
                    "INSERT INTO signals (code, source, sink, first_seen, last_seen, count)
                     VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (code, source, sink) DO UPDATE SET
                         count = signals.count + excluded.count,
                         last_seen = CASE WHEN signals.last_seen > excluded.last_seen
                             THEN signals.last_seen ELSE excluded.last_seen END,
                         resolved_at = CASE WHEN signals.resolved_at > excluded.last_seen
                             THEN signals.resolved_at END",
                );
                let upsert = bind_signal(upsert, signal).bind(delta.first_seen);
                statements.push(upsert.bind(delta.last_seen).bind(delta.count as i64));
            }
            if let Some(time) = delta.ended_at {
                let resolve_sql = format!(
                    "UPDATE signals SET resolved_at = ?
                     WHERE resolved_at IS NULL AND last_seen <= ? AND {SIGNAL_KEY_CONDITION_SQL}"
                );
                statements.push(bind_signal(Sql::new(resolve_sql).bind(time).bind(time), signal));
            }
        }
        // The lock prevents a deadlock between nodes that update the rows in different orders.
        self.store.execute_transaction(&[HISTORY_LOCK], statements).await.map(drop)
    }

    /// Deletes the signals that were resolved before `cutoff`, and the closed alerts that were sent
    /// before it.
    pub async fn delete_resolved_signals(self, cutoff: Time) -> Result<(), StoreError> {
        let statements = [
            "DELETE FROM signals WHERE resolved_at < ?",
            "DELETE FROM alerts WHERE is_open = 0 AND told_at < ?",
        ];
        let statements = statements.map(|sql| Sql::new(sql).bind(cutoff));
        self.store.execute_transaction(&[HISTORY_LOCK], statements.into()).await.map(drop)
    }

    pub async fn acknowledge_signal(
        self,
        signal: &Signal,
        acknowledgement: &Acknowledgement,
        receipt: &Receipt,
    ) -> Result<(), StoreError> {
        let sql = Sql::new(format!("{ACKNOWLEDGE_SIGNALS_SQL} WHERE {SIGNAL_KEY_CONDITION_SQL}"));
        let sql = bind_signal(bind_acknowledgement(sql, acknowledgement), signal);
        self.store
            .execute_transaction(
                &[],
                vec![receipt.build_upsert_sql(Receipt::ONE_AFFECTED_SQL), sql],
            )
            .await
            .map(drop)
    }
}
