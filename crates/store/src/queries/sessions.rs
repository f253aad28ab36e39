//! Dashboard sessions and one-time login links, keyed by the hash of their secret.

use hookrelay_model::Time;

use crate::{StoreError, sql::Sql};

impl super::SessionsQueries<'_> {
    /// Stores a session, and deletes the sessions that have expired by `now`.
    pub async fn add_session(
        self,
        hash: &str,
        ciphertext: &[u8],
        now: Time,
        expires_at: Time,
    ) -> Result<(), StoreError> {
        let delete_expired = Sql::new("DELETE FROM sessions WHERE expires_at <= ?").bind(now);
        let insert = Sql::new("INSERT INTO sessions (hash, expires_at, sealed) VALUES (?, ?, ?)");
        let insert = insert.bind(hash).bind(expires_at).bind(ciphertext);
        self.store.execute_transaction(&[], vec![delete_expired, insert]).await.map(drop)
    }

    pub async fn get_session(self, hash: &str, now: Time) -> Result<Option<Vec<u8>>, StoreError> {
        let sql = Sql::new("SELECT sealed FROM sessions WHERE hash = ? AND expires_at > ?");
        self.store.query(sql.bind(hash).bind(now)).await?.take_first("sealed")
    }

    /// Deletes the session `hash`. Returns `true` to exactly one of several concurrent callers.
    pub async fn remove_session(self, hash: &str) -> Result<bool, StoreError> {
        let delete = Sql::new("DELETE FROM sessions WHERE hash = ?").bind(hash);
        Ok(self.store.execute_transaction(&[], vec![delete]).await? == [1])
    }
}
