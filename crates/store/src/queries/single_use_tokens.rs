//! Signatures that do not cover the body, each bound to the body that it first arrived with.

use hookrelay_model::Time;

use crate::{StoreError, sql::Sql};

impl super::SingleUseTokensQueries<'_> {
    /// Returns, for each `(token, body_hash)` in `claims`, whether the token is new or already
    /// bound to that body.
    pub async fn claim_single_use_tokens(
        self,
        claims: &[([u8; 32], [u8; 32])],
        expires_at: Time,
    ) -> Result<Vec<bool>, StoreError> {
        let build_upsert = |(token, body_hash): &([u8; 32], [u8; 32])| {
            let upsert = Sql::new(
                "INSERT INTO single_use (token, body_hash, expires_at) VALUES (?, ?, ?)
                 ON CONFLICT (token) DO UPDATE SET expires_at = excluded.expires_at
                 WHERE single_use.body_hash = excluded.body_hash",
            );
            upsert.bind(&token[..]).bind(&body_hash[..]).bind(expires_at)
        };
        let row_counts = self
            .store
            .with_intake_timeout(
                self.store.execute_transaction(&[], claims.iter().map(build_upsert).collect()),
            )
            .await?;
        Ok(row_counts.into_iter().map(|row_count| row_count == 1).collect())
    }
}
