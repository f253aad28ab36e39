//! The desired state of a source's hook, derived from the source's settings.

use hookrelay_api_types::CredentialKind;
use hookrelay_control::{DefinitionKind, Error, hash_slug};
use hookrelay_model::{SourceId, Time, ValidationError, hash_parts};
use hookrelay_providers::GithubProfiles;
use hookrelay_registry::Snapshot;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{GithubError, build_conflict_error};

const PRIVATE_PATH_PREFIX: &str = "/hook/github/";

/// Recognises a source's hook by its URL.
#[derive(Clone, Serialize, Deserialize)]
pub struct HookUrlMatcher {
    /// Hex-encoded, newest first.
    slug_hashes: Vec<String>,
    /// The URL of a source that has no slug.
    url: Option<String>,
}

/// The settings that a source's hook should have on GitHub. Does not implement `Debug`, because it
/// contains secrets.
pub struct DesiredHook {
    pub source_id: SourceId,
    pub source_name: String,
    pub url_matcher: HookUrlMatcher,
    pub secret: String,
    pub profiles: GithubProfiles,
    pub credential_fingerprint: String,
    /// `None` for a source of the config file.
    pub updated_at: Option<Time>,
    pub rotating_credentials: Vec<CredentialKind>,
    base_url: String,
    slug: Option<String>,
}

fn get_newest_value(table: &Map<String, Value>, credential: CredentialKind) -> Option<&str> {
    credential.get_values(table).first()?.as_str()
}

/// Hashes the newest secret and slug. GitHub never returns a secret, so the relay compares
/// fingerprints to tell whether a hook has the current one.
pub fn compute_credential_fingerprint(table: &Map<String, Value>) -> String {
    let parts = CredentialKind::ALL
        .map(|credential| get_newest_value(table, credential).unwrap_or_default().as_bytes());
    hex::encode(hash_parts(&parts))
}

pub fn parse_profiles(table: &Map<String, Value>) -> Result<GithubProfiles, ValidationError> {
    let configured_profiles = table.get("events").map(GithubProfiles::deserialize).transpose();
    Ok(configured_profiles
        .map_err(|error| ValidationError::new(error.to_string()).prepend_path("events"))?
        .unwrap_or_default())
}

pub fn get_public_base_url(snapshot: &Snapshot) -> Result<String, GithubError> {
    snapshot.config.build_public_url("").ok_or_else(|| {
        build_conflict_error(
            "GitHub needs the relay's public address: set `public_url = \"https://…\"` in \
                 the config file"
                .into(),
        )
    })
}

/// Returns the slug in `url` and its hash.
fn extract_slug(url: &str) -> Option<(&str, String)> {
    let (_, slug) = url.trim_end_matches('/').rsplit_once(PRIVATE_PATH_PREFIX)?;
    Some((slug, hash_slug(slug)))
}

impl HookUrlMatcher {
    pub fn from_snapshot(snapshot: &Snapshot, source_id: SourceId) -> Option<Self> {
        let source = &snapshot.get_source(source_id)?.config;
        let base_url = get_public_base_url(snapshot).ok().filter(|_| source.slug_hashes.is_empty());
        Some(Self {
            slug_hashes: source.slug_hashes.iter().map(hex::encode).collect(),
            url: base_url.map(|base_url| format!("{base_url}/hooks/{}", source.name)),
        })
    }

    pub fn matches(&self, url: &str) -> bool {
        self.url.as_deref() == Some(url.trim_end_matches('/'))
            || extract_slug(url).is_some_and(|(_, slug_hash)| self.slug_hashes.contains(&slug_hash))
    }
}

impl DesiredHook {
    pub fn from_snapshot(snapshot: &Snapshot, source_name: &str) -> Result<Self, GithubError> {
        let source = snapshot.get_source_by_name(source_name).ok_or(Error::NotFound("source"))?;
        let (source_id, table) = (source.id, &source.config.table.0);
        if source.config.verifier.provider().name() != "github" {
            return Err(build_conflict_error(format!(
                "the provider of source `{source_name}` is not github"
            )));
        }
        let secret = get_newest_value(table, CredentialKind::Secret).ok_or_else(|| {
            build_conflict_error(format!(
                "source `{source_name}` has no secret for GitHub to sign with; set `secret`"
            ))
        })?;
        let managed_definition = snapshot.get_definition(DefinitionKind::Source, source_id.0);
        Ok(Self {
            source_id,
            source_name: source_name.into(),
            base_url: get_public_base_url(snapshot)?,
            url_matcher: HookUrlMatcher::from_snapshot(snapshot, source_id)
                .ok_or(Error::NotFound("source"))?,
            secret: secret.into(),
            profiles: parse_profiles(table)?,
            credential_fingerprint: compute_credential_fingerprint(table),
            updated_at: managed_definition.map(|definition| definition.updated_at),
            rotating_credentials: CredentialKind::ALL
                .into_iter()
                .filter(|credential| credential.get_values(table).len() > 1)
                .collect(),
            slug: managed_definition.and_then(|definition| definition.slug.clone()),
        })
    }

    /// Returns the URL that the hook should have. If the relay stores only the slug's hash, takes
    /// the slug from the hook's `current_url`.
    pub fn build_url(&self, current_url: Option<&str>) -> Result<String, GithubError> {
        let current_slug =
            current_url.filter(|url| self.url_matcher.matches(url)).and_then(extract_slug);
        let slug = self.slug.as_deref().or(current_slug.map(|(slug, _)| slug));
        let private_url = slug.map(|slug| format!("{}{PRIVATE_PATH_PREFIX}{slug}", self.base_url));
        self.url_matcher.url.clone().or(private_url).ok_or_else(|| {
            build_conflict_error(format!(
                "the relay stores only the hash of the slug of source `{}`, and no hook \
                     has that slug; add the hook manually, or give the source a new slug",
                self.source_name
            ))
        })
    }
}
