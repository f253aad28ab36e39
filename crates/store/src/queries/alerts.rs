//! The last alert that was sent for each topic.

use hookrelay_model::policy::AlertState;

use crate::{StoreError, sql::Sql};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AlertRecord {
    pub state: AlertState,
    /// The error, if the last alert reached no sink.
    pub error: Option<String>,
}

impl super::AlertsQueries<'_> {
    /// Returns `(topic, record)` pairs.
    pub async fn list_alerts(self) -> Result<Vec<(String, AlertRecord)>, StoreError> {
        let sql = Sql::new("SELECT topic, told_at, is_open, error FROM alerts");
        self.store.query(sql).await?.decode_rows(|row| {
            let state =
                AlertState { last_alert_at: row.take("told_at")?, is_open: row.take("is_open")? };
            Ok((row.take("topic")?, AlertRecord { state, error: row.take("error")? }))
        })
    }

    /// Compare-and-swaps the state of `topic` from `expected_state` to `new_state`. Returns `true`
    /// if the state was swapped, in which case the caller must send the alert.
    pub async fn claim_alert(
        self,
        topic: &str,
        expected_state: AlertState,
        new_state: AlertState,
    ) -> Result<bool, StoreError> {
        let upsert = Sql::new(
            "INSERT INTO alerts (topic, told_at, is_open) VALUES (?, ?, ?)
             ON CONFLICT (topic) DO UPDATE
             SET told_at = excluded.told_at, is_open = excluded.is_open, error = NULL
             WHERE alerts.told_at = ? AND alerts.is_open = ?",
        );
        let upsert = upsert.bind(topic).bind(new_state.last_alert_at).bind(new_state.is_open);
        let upsert = upsert.bind(expected_state.last_alert_at).bind(expected_state.is_open);
        Ok(self.store.execute_transaction(&[], vec![upsert]).await? == [1])
    }

    pub async fn record_alert_error(
        self,
        topic: &str,
        error: Option<&str>,
    ) -> Result<(), StoreError> {
        let sql = Sql::new("UPDATE alerts SET error = ? WHERE topic = ?").bind(error).bind(topic);
        self.store.execute_transaction(&[], vec![sql]).await.map(drop)
    }
}
