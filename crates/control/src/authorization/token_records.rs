//! API tokens are held in the registry's in-memory `Snapshot`, keyed by their hash, so
//! authentication needs no database query.

use std::collections::BTreeSet;

use hookrelay_api_types::TokenView;
use hookrelay_model::hash_parts;
use hookrelay_registry::Snapshot;
use serde::Deserialize;

use super::principal::BOOTSTRAP_ADMIN_NAME;

pub(crate) const TOKEN_RECORD_KIND: &str = "token";

pub(crate) const TOKEN_PREFIX: &str = "hkr_";

pub(crate) fn hash_token(token: &[u8]) -> String {
    hex::encode(hash_parts(&[token]))
}

pub(crate) fn iter_tokens(snapshot: &Snapshot) -> impl Iterator<Item = (&str, TokenView)> {
    let records = snapshot.managed_records.iter_records(TOKEN_RECORD_KIND);
    records.filter_map(|(hash, record)| Some((hash, TokenView::deserialize(record).ok()?)))
}

/// Returns the names of the managed tokens, the config file's tokens and the bootstrap admin token.
pub(crate) fn list_token_names(snapshot: &Snapshot) -> BTreeSet<String> {
    let managed_names = iter_tokens(snapshot).map(|(_, token)| token.name);
    let file_names = snapshot.config.tokens.keys().cloned();
    managed_names.chain(file_names).chain([BOOTSTRAP_ADMIN_NAME.into()]).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn storage_format_1_json_round_trips() {
        let stored_json = json!({
            "name": "ci", "grants": ["send", "read"], "sources": ["shop"], "sinks": ["erp"],
            "expiresAt": "2027-03-01T00:00:00.000Z", "createdAt": "2027-01-02T15:04:05.678Z",
            "createdBy": "deploy", "replaced": true,
        });
        assert_eq!(json!(TokenView::deserialize(&stored_json).unwrap()), stored_json);
    }
}
