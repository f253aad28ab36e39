//! Encrypted plans that wait to be applied.

use hookrelay_model::Time;

use crate::{StoreError, sql::Sql};

impl super::PlansQueries<'_> {
    /// Stores a plan, and deletes the plans that have expired by `now`.
    pub async fn add_plan(
        self,
        plan_id: &str,
        principal: &str,
        ciphertext: &[u8],
        (now, expires_at): (Time, Time),
    ) -> Result<(), StoreError> {
        let delete_expired = Sql::new("DELETE FROM plans WHERE expires_at <= ?").bind(now);
        let insert =
            Sql::new("INSERT INTO plans (id, caller, expires_at, sealed) VALUES (?, ?, ?, ?)");
        let insert = insert.bind(plan_id).bind(principal).bind(expires_at).bind(ciphertext);
        self.store.execute_transaction(&[], vec![delete_expired, insert]).await.map(drop)
    }

    /// Returns the id and ciphertext of the unexpired plans of `principal`, newest first.
    pub async fn list_plans(
        self,
        principal: &str,
        plan_id: Option<&str>,
        now: Time,
        limit: usize,
    ) -> Result<Vec<(String, Vec<u8>)>, StoreError> {
        let sql = Sql::new("SELECT id, sealed FROM plans WHERE caller = ? AND expires_at > ?");
        let sql = sql.bind(principal).bind(now).and("id = ?", plan_id);
        let rows =
            self.store.query(sql.push(" ORDER BY expires_at DESC LIMIT ?").bind(limit)).await?;
        rows.decode_rows(|row| Ok((row.take("id")?, row.take("sealed")?)))
    }
}
