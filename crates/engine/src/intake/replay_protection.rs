//! Replay protection: binds each single-use token to one request body. Pending claims share one
//! commit.

use hookrelay_model::Time;
use hookrelay_store::{Store, StoreError};
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Maximum claims per commit. On PostgreSQL each claim costs a round trip.
const BATCH_SIZE: usize = 100;

/// The token hash and the body hash.
type Claim = ([u8; 32], [u8; 32]);
type ClaimResult = Result<bool, StoreError>;

#[derive(Default)]
pub(crate) struct ReplayProtection {
    pending_claims: Mutex<Vec<(Claim, oneshot::Sender<ClaimResult>)>>,
    write_lock: tokio::sync::Mutex<()>,
}

impl ReplayProtection {
    /// Returns whether the token is unused, or was only used with the same body.
    pub async fn claim_token(
        &self,
        store: &Store,
        claim_token: Claim,
        expires_at: Time,
    ) -> ClaimResult {
        let (result_sender, mut result_receiver) = oneshot::channel();
        self.pending_claims.lock().push((claim_token, result_sender));
        let _guard = self.write_lock.lock().await;
        loop {
            match result_receiver.try_recv() {
                Ok(result) => return result,
                Err(oneshot::error::TryRecvError::Empty) => {
                    self.write_batch(store, expires_at).await
                }
                Err(_) => {
                    return Err(StoreError::Unavailable(
                        "the write of a single-use token was interrupted".into(),
                    ));
                }
            }
        }
    }

    async fn write_batch(&self, store: &Store, expires_at: Time) {
        let mut batch: Vec<_> =
            self.pending_claims.lock().extract_if(.., |_| true).take(BATCH_SIZE).collect();
        // All nodes lock rows in the same order, to avoid a deadlock.
        batch.sort_by_key(|((token_hash, _), _)| *token_hash);
        let (claims, result_senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        match store.single_use_tokens().claim_single_use_tokens(&claims, expires_at).await {
            Ok(results) => {
                result_senders.into_iter().zip(results).for_each(|(result_sender, is_claimed)| {
                    result_sender.send(Ok(is_claimed)).ok();
                })
            }
            // Also fail the claims queued during the write, so that each does not wait for its own
            // timeout.
            Err(error) => {
                let queued_claims = std::mem::take(&mut *self.pending_claims.lock());
                for result_sender in result_senders
                    .into_iter()
                    .chain(queued_claims.into_iter().map(|(_, result_sender)| result_sender))
                {
                    result_sender.send(Err(error.clone())).ok();
                }
            }
        }
    }
}
