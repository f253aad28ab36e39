//! The API tokens that an admin lists, creates, rotates and revokes.

pub(crate) mod edits;

use std::sync::Arc;

use hookrelay_api_types::TokenView;
use hookrelay_engine::{Clock, DefinitionSync};
use hookrelay_model::Grant;

use crate::{
    authorization::{principal::Principal, token_records::iter_tokens},
    error::Error,
};

/// Reads tokens. They are written through `Changes`.
pub struct Tokens {
    pub(crate) clock: Clock,
    pub(crate) definition_sync: Arc<DefinitionSync>,
}

impl Tokens {
    /// Returns tokens newest first. A replaced token is included until it expires.
    pub async fn list_tokens(&self, principal: &Principal) -> Result<Vec<TokenView>, Error> {
        principal.require_grant(Grant::Admin)?;
        let (snapshot, now) =
            (self.definition_sync.load_latest_snapshot().await?, self.clock.now());
        let mut tokens: Vec<_> = iter_tokens(&snapshot).map(|(_, token)| token).collect();
        tokens.retain(|token| !token.replaced || token.expires_at > Some(now));
        tokens.sort_by_key(|token| std::cmp::Reverse(token.created_at));
        Ok(tokens)
    }

    pub async fn get_token(&self, principal: &Principal, name: &str) -> Result<TokenView, Error> {
        let mut tokens = self.list_tokens(principal).await?.into_iter();
        tokens.find(|token| token.name == name && !token.replaced).ok_or(Error::NotFound("token"))
    }
}
