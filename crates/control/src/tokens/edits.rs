//! The edits that write token records.

use std::collections::BTreeSet;

use hookrelay_api_types::{Action, Credentials, Effect, NewToken, ResourceKind, TokenView};
use hookrelay_config::{Config, validate_name};
use hookrelay_model::{Grant, Interval, Time, ValidationError};
use hookrelay_store::DefinitionKind;
use serde::Deserialize;
use serde_json::json;

use crate::{
    authorization::{
        principal::{BOOTSTRAP_ADMIN_NAME, SYSTEM_PRINCIPAL_NAME},
        token_records::{TOKEN_PREFIX, TOKEN_RECORD_KIND, hash_token, iter_tokens},
    },
    draft::{Draft, to_resource_kind},
    error::Error,
};

pub(crate) fn create_token(draft: &mut Draft<'_>, new_token: &NewToken) -> Result<(), Error> {
    let NewToken { name, grants, sources, sinks, expires_at } = new_token.clone();
    let name = name.trim().to_owned();
    validate_name(&name).map_err(|error| error.prepend_path("name"))?;
    let is_reserved = [BOOTSTRAP_ADMIN_NAME, SYSTEM_PRINCIPAL_NAME]
        .iter()
        .any(|reserved_name| name.eq_ignore_ascii_case(reserved_name));
    let is_in_config_file = draft.snapshot.config.tokens.contains_key(&name);
    if is_reserved || is_in_config_file || !find_tokens_by_name(draft, &name).is_empty() {
        return Err(Error::Conflict(format!(
            "there is already a token `{name}`; choose another name, or rotate that one"
        )));
    }
    let error = if grants.is_empty() {
        ValidationError::new("a token needs at least one grant").prepend_path("grants")
    } else if grants.contains(&Grant::Admin) && (sources.is_some() || sinks.is_some()) {
        let error = ValidationError::new("`admin` covers every source and sink");
        error
            .with_hint("list the specific grants, or omit `sources` and `sinks`")
            .prepend_path("grants")
    } else if expires_at.is_some_and(|expiry| expiry <= draft.now) {
        ValidationError::new("this time is in the past").prepend_path("expiresAt")
    } else {
        let trim_names =
            |names: BTreeSet<String>| names.iter().map(|name| name.trim().into()).collect();
        let token = TokenView {
            name,
            grants,
            sources: sources.map(trim_names),
            sinks: sinks.map(trim_names),
            expires_at: expires_at.or(draft.principal.expires_at),
            created_at: draft.now,
            created_by: draft.principal.name.clone(),
            replaced: false,
        };
        return issue_token(draft, token, Action::Create);
    };
    Err(error.into())
}

/// Replaces the token `name` with a new one. The name stays the same, so its `/ingest` ids are
/// still deduplicated.
pub(crate) fn rotate_token(
    draft: &mut Draft<'_>,
    name: &str,
    overlap: Option<&str>,
) -> Result<(), Error> {
    let overlap = overlap.map(str::parse::<Interval>).transpose();
    let overlap = overlap.map_err(|error| ValidationError::new(error).prepend_path("overlap"))?;
    let (token_hash, old_token) = remove_tokens(draft, name)?;
    if let Some(overlap) = overlap {
        let expiry = (draft.now + overlap.0).min(old_token.expires_at.unwrap_or(Time::NEVER));
        let expiring_token =
            TokenView { replaced: true, expires_at: Some(expiry), ..old_token.clone() };
        draft.set_record(TOKEN_RECORD_KIND, &token_hash, Some(json!(expiring_token)));
    }
    let created_by = draft.principal.name.clone();
    issue_token(draft, TokenView { created_at: draft.now, created_by, ..old_token }, Action::Rotate)
}

pub(crate) fn revoke_token(draft: &mut Draft<'_>, name: &str) -> Result<(), Error> {
    remove_tokens(draft, name)?;
    draft.effects.push(Effect::new(ResourceKind::Token, name, Action::Revoke));
    Ok(())
}

pub(crate) async fn apply_file_renames(draft: &mut Draft<'_>) -> Result<(), Error> {
    let snapshot = draft.snapshot.clone();
    let Config { sources, sinks, .. } = &*snapshot.config;
    let sources =
        sources.values().map(|source| (DefinitionKind::Source, &source.name, &source.renamed_from));
    let sinks = sinks.values().map(|sink| (DefinitionKind::Sink, &sink.name, &sink.renamed_from));
    for (kind, name, old_name) in sources.chain(sinks).collect::<Vec<_>>() {
        let Some(old_name) = old_name else { continue };
        // `renamed_from` may be stale: another definition may now have the old name.
        let is_same_id =
            draft.store.names().find_id_by_name(kind, old_name).await? == draft.find_id(kind, name);
        if is_same_id && rename_in_allowlists(draft, kind, old_name, name) {
            let mut effect = Effect::new(to_resource_kind(kind), name, Action::Rename);
            effect.before.insert("name".into(), json!(old_name));
            effect.after.insert("name".into(), json!(name));
            draft.effects.push(effect);
        }
    }
    Ok(())
}

/// Replaces `old_name` in all allowlists, so that no token loses access or gains access to a
/// later definition with that name. Returns whether any allowlist contained `old_name`.
pub(crate) fn rename_in_allowlists(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    old_name: &str,
    new_name: &str,
) -> bool {
    let mut was_listed = false;
    for (token_hash, stored_token) in iter_tokens(&draft.snapshot.clone()) {
        let uncommitted_token = draft
            .get_record(TOKEN_RECORD_KIND, token_hash)
            .and_then(|record| TokenView::deserialize(record).ok());
        let mut token = uncommitted_token.unwrap_or(stored_token);
        let allowlist =
            if kind == DefinitionKind::Source { &mut token.sources } else { &mut token.sinks };
        if let Some(allowlist) = allowlist
            && allowlist.remove(old_name)
        {
            allowlist.insert(new_name.into());
            draft.set_record(TOKEN_RECORD_KIND, token_hash, Some(json!(token)));
            was_listed = true;
        }
    }
    was_listed
}

fn find_tokens_by_name(draft: &Draft<'_>, name: &str) -> Vec<(String, TokenView)> {
    let matching_tokens = iter_tokens(&draft.snapshot).filter(|(_, token)| token.name == name);
    matching_tokens.map(|(token_hash, token)| (token_hash.into(), token)).collect()
}

/// Removes every token named `name`. Returns the hash and record of the one that was current.
fn remove_tokens(draft: &mut Draft<'_>, name: &str) -> Result<(String, TokenView), Error> {
    let matching_tokens = find_tokens_by_name(draft, name);
    matching_tokens
        .iter()
        .for_each(|(token_hash, _)| draft.set_record(TOKEN_RECORD_KIND, token_hash, None));
    matching_tokens.into_iter().find(|(_, token)| !token.replaced).ok_or(Error::NotFound("token"))
}

fn issue_token(draft: &mut Draft<'_>, token: TokenView, action: Action) -> Result<(), Error> {
    if let Some(issuer_expiry) = draft.principal.expires_at
        && token.expires_at.is_none_or(|expiry| expiry > issuer_expiry)
    {
        let error =
            ValidationError::new("a token cannot expire later than the token that creates it");
        return Err(error
            .with_hint(format!("the creating token expires at {issuer_expiry}"))
            .prepend_path("expiresAt")
            .into());
    }
    let plaintext = format!(
        "{TOKEN_PREFIX}{}",
        draft.seed.derive_base64url(TOKEN_RECORD_KIND, &token.name, 32)
    );
    let mut effect = Effect::new(ResourceKind::Token, &token.name, action);
    effect.after.extend([
        ("grants".into(), json!(token.grants)),
        ("sources".into(), json!(token.sources)),
        ("sinks".into(), json!(token.sinks)),
        ("expiresAt".into(), json!(token.expires_at)),
    ]);
    draft.effects.push(effect);
    draft.set_record(TOKEN_RECORD_KIND, &hash_token(plaintext.as_bytes()), Some(json!(token)));
    let base_credentials = Credentials::new(ResourceKind::Token, &token.name);
    draft.credentials.push(Credentials { token: Some(plaintext), ..base_credentials });
    Ok(())
}
