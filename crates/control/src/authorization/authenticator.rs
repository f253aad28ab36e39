//! Resolves a bearer token to its principal.

use std::sync::Arc;

use hookrelay_api_types::TokenView;
use hookrelay_engine::{Clock, DefinitionSync};
use hookrelay_model::{Secret, hash_parts};
use hookrelay_registry::Registry;
use serde::Deserialize;

use super::{
    principal::Principal,
    token_records::{TOKEN_PREFIX, TOKEN_RECORD_KIND, hash_token},
};
use crate::error::Error;

pub struct Authenticator {
    pub(crate) clock: Clock,
    pub(crate) registry: Registry,
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) admin_token: Secret,
}

impl Authenticator {
    pub async fn authenticate(&self, token: &[u8]) -> Result<Principal, Error> {
        if self.admin_token.matches(token) {
            return Ok(Principal::bootstrap_admin());
        }
        let token_hash = hash_token(token);
        if !token.starts_with(TOKEN_PREFIX.as_bytes()) {
            return self.find_file_token(&token_hash).ok_or(Error::Unauthenticated);
        }
        self.authenticate_token_hash(token_hash).await
    }

    /// Returns the principal of the config file's token with `token_hash`.
    fn find_file_token(&self, token_hash: &str) -> Option<Principal> {
        let snapshot = self.registry.snapshot();
        let mut tokens = snapshot.config.tokens.iter();
        let (name, token) =
            tokens.find(|(_, token)| hash_token(token.secret.expose().as_bytes()) == token_hash)?;
        Some(Principal {
            token_hash: Some(token_hash.into()),
            ..Principal::new(name, token.grants.clone())
        })
    }

    /// Returns the current principal of the token with `token_hash` (see
    /// [`Principal::token_hash`]).
    pub(crate) async fn authenticate_token_hash(
        &self,
        token_hash: String,
    ) -> Result<Principal, Error> {
        if let Some(principal) = self.find_file_token(&token_hash) {
            return Ok(principal);
        }
        let mut snapshot = self.registry.snapshot();
        if snapshot.managed_records.get_record(TOKEN_RECORD_KIND, &token_hash).is_none() {
            // Another node may have just created the token.
            snapshot = self.definition_sync.load_latest_snapshot().await?;
        }
        let token_record = snapshot
            .managed_records
            .get_record(TOKEN_RECORD_KIND, &token_hash)
            .map(TokenView::deserialize);
        let token_record = token_record.and_then(Result::ok).ok_or(Error::Unauthenticated)?;
        if token_record.expires_at.is_some_and(|expiry| expiry <= self.clock.now()) {
            return Err(Error::Unauthenticated);
        }
        Ok(Principal {
            name: token_record.name,
            grants: token_record.grants.into_iter().collect(),
            allowed_sources: token_record.sources.map(Arc::new),
            allowed_sinks: token_record.sinks.map(Arc::new),
            expires_at: token_record.expires_at,
            token_hash: Some(token_hash),
        })
    }

    /// Returns the hash that identifies the bootstrap admin token in a session.
    pub(crate) fn hash_admin_token(&self) -> [u8; 32] {
        hash_parts(&[self.admin_token.expose().as_bytes()])
    }
}
