//! Dashboard sessions and one-time login links. Each refers to a token that is looked up on every
//! request, so revoking the token also ends the session.

use std::{sync::Arc, time::Duration};

use hookrelay_engine::Clock;
use hookrelay_model::{Grant, Secret, Time, hash_parts};
use hookrelay_registry::Keyring;
use hookrelay_store::{CiphertextLocation, Store};
use serde::{Deserialize, Serialize};

use super::{authenticator::Authenticator, principal::Principal};
use crate::{error::Error, json::encrypt_json, seed::Seed};

pub const SESSION_TTL: Duration = Duration::from_hours(7 * 24);
const LOGIN_LINK_TTL: Duration = Duration::from_mins(10);
const SESSION_PURPOSE: &str = "session";
const LOGIN_LINK_PURPOSE: &str = "link";

#[derive(PartialEq, Serialize, Deserialize)]
enum SessionOwner {
    /// The bootstrap admin token, identified by its hash.
    #[serde(rename = "FirstAdmin")]
    BootstrapAdmin([u8; 32]),
    Token(String),
}

/// Includes `purpose` in the hash, so that a login link's code cannot be used as a session secret.
fn hash_secret(purpose: &str, secret: &str) -> String {
    hex::encode(hash_parts(&[purpose.as_bytes(), secret.trim().as_bytes()]))
}

/// Issues and authenticates dashboard sessions and login links.
pub struct Sessions {
    pub(crate) store: Store,
    pub(crate) clock: Clock,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) authenticator: Arc<Authenticator>,
}

impl Sessions {
    /// Returns the code and expiry time of a one-time login link for `principal`.
    pub async fn create_login_link(&self, principal: &Principal) -> Result<(Secret, Time), Error> {
        self.issue_secret(principal, LOGIN_LINK_PURPOSE, LOGIN_LINK_TTL).await
    }

    /// Returns a login link code for the bootstrap admin, or `None` once the store has any
    /// delivery.
    pub async fn create_initial_login_link(&self) -> Result<Option<Secret>, Error> {
        if self.store.history().get_totals().await? != hookrelay_store::DeliveryTotals::default() {
            return Ok(None);
        }
        Ok(Some(self.create_login_link(&Principal::bootstrap_admin()).await?.0))
    }

    /// Authenticates `code` and invalidates it.
    pub async fn redeem_login_link(&self, code: &str) -> Result<Principal, Error> {
        let principal = self.authenticate_secret(LOGIN_LINK_PURPOSE, code).await?;
        let was_unused =
            self.store.sessions().remove_session(&hash_secret(LOGIN_LINK_PURPOSE, code)).await?;
        was_unused.then_some(principal).ok_or(Error::Unauthenticated)
    }

    pub async fn start_session(&self, principal: &Principal) -> Result<Secret, Error> {
        Ok(self.issue_secret(principal, SESSION_PURPOSE, SESSION_TTL).await?.0)
    }

    pub async fn authenticate_session(&self, secret: &str) -> Result<Principal, Error> {
        self.authenticate_secret(SESSION_PURPOSE, secret).await
    }

    pub async fn end_session(&self, secret: &str) -> Result<(), Error> {
        Ok(self
            .store
            .sessions()
            .remove_session(&hash_secret(SESSION_PURPOSE, secret))
            .await
            .map(drop)?)
    }

    fn get_bootstrap_admin_owner(&self) -> SessionOwner {
        SessionOwner::BootstrapAdmin(self.authenticator.hash_admin_token())
    }

    async fn issue_secret(
        &self,
        principal: &Principal,
        purpose: &str,
        ttl: Duration,
    ) -> Result<(Secret, Time), Error> {
        let owner = match &principal.token_hash {
            Some(hash) => SessionOwner::Token(hash.clone()),
            // A principal without a token hash maps to the bootstrap admin, so it must have
            // `admin`.
            None => {
                principal.require_grant(Grant::Admin).map(|()| self.get_bootstrap_admin_owner())?
            }
        };
        let (secret, now) = (Seed::new()?.derive_base64url(purpose, "", 32), self.clock.now());
        let hash = hash_secret(purpose, &secret);
        let ciphertext =
            encrypt_json(&self.keyring, &CiphertextLocation::for_session(&hash), &owner)?;
        self.store.sessions().add_session(&hash, &ciphertext, now, now + ttl).await?;
        Ok((Secret::new(&secret), now + ttl))
    }

    async fn authenticate_secret(&self, purpose: &str, secret: &str) -> Result<Principal, Error> {
        let (hash, now) = (hash_secret(purpose, secret), self.clock.now());
        let ciphertext = self.store.sessions().get_session(&hash, now).await?;
        let location = CiphertextLocation::for_session(&hash);
        let plaintext =
            ciphertext.and_then(|ciphertext| self.keyring.decrypt(&location, &ciphertext));
        match plaintext.and_then(|plaintext| serde_json::from_str(&plaintext).ok()) {
            Some(SessionOwner::Token(hash)) => {
                self.authenticator.authenticate_token_hash(hash).await
            }
            Some(owner) if owner == self.get_bootstrap_admin_owner() => {
                Ok(Principal::bootstrap_admin())
            }
            _ => Err(Error::Unauthenticated),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn storage_format_1_json_round_trips() {
        for stored_json in [json!({ "FirstAdmin": vec![7; 32] }), json!({ "Token": "9f86d081" })] {
            assert_eq!(json!(SessionOwner::deserialize(&stored_json).unwrap()), stored_json);
        }
    }
}
