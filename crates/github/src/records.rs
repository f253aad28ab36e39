//! The stored records: accounts, the bindings of sources to hooks, and rotation overlaps. They are
//! stored as JSON, so the serialized names must not change.

use std::time::Duration;

use hookrelay_api_types::{HookTarget, ServerUrl};
use hookrelay_model::{SourceId, Time};
use hookrelay_registry::Snapshot;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::desired_state::HookUrlMatcher;

/// Keyed by source id.
pub(crate) const OVERLAP_RECORD_KIND: &str = "github-overlap";

pub(crate) const ACCOUNT_RECORD_KIND: &str = "github-account";

pub(crate) const DEFAULT_ACCOUNT_NAME: &str = "default";

/// Keyed by source id, so that the record survives a rename.
pub(crate) const BINDING_RECORD_KIND: &str = "github-hook";
/// Records the hooks of finalised sources until they are deleted from GitHub.
pub(crate) const ORPHAN_RECORD_KIND: &str = "github-leftover";

/// Binds a source to its hook. Stored before the hook is created, so that an interrupted run leaves
/// no untracked hook.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct HookBinding {
    pub(crate) server: ServerUrl,
    #[serde(rename = "place")]
    pub(crate) target: HookTarget,
    /// The stored account that installed the hook.
    pub(crate) account: Option<String>,
    #[serde(rename = "hook")]
    pub(crate) hook_id: Option<i64>,
    /// The fingerprint of the secret and slug that GitHub is known to have.
    #[serde(rename = "installed")]
    pub(crate) installed_fingerprint: Option<String>,
    /// Earlier deliveries went to another receiver and are not recovered.
    #[serde(rename = "since")]
    pub(crate) managed_since: Time,
    pub(crate) member: Option<FleetMember>,
}

/// A source's membership in a fleet.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct FleetMember {
    pub fleet: String,
    pub profile: String,
    /// Stable across repository renames and transfers.
    pub repository_id: i64,
}

/// The hook of a finalised source, which has yet to be deleted from GitHub.
#[derive(Serialize, Deserialize)]
pub(crate) struct OrphanedHook {
    pub source: String,
    #[serde(rename = "link")]
    pub binding: HookBinding,
    #[serde(rename = "marks")]
    pub url_matcher: Option<HookUrlMatcher>,
}

/// The final phase of a rotation, which starts after a successful ping.
#[derive(Clone, Serialize, Deserialize)]
pub struct RotationOverlap {
    #[serde(rename = "from")]
    pub started_at: Time,
    /// How long the old values must be unused before they are removed.
    #[serde(rename = "quiet")]
    pub idle_period: Duration,
    /// Identifies the new credentials, so that this record cannot finish a later rotation.
    #[serde(rename = "made_for")]
    pub credential_fingerprint: String,
}

/// Stored GitHub credentials. Does not implement `Debug`, because it contains secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub(crate) server: ServerUrl,
    /// Whether an admin set `server`. Only then may it be a private address.
    pub(crate) trusted: bool,
    /// The user's login, or the App's slug.
    pub(crate) identity: String,
    #[serde(rename = "proof")]
    pub(crate) credentials: AccountCredentials,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum AccountCredentials {
    Token(String),
    App { id: String, key: String },
}

pub(crate) fn find_binding(snapshot: &Snapshot, source_name: &str) -> Option<HookBinding> {
    let source_id = snapshot.get_source_by_name(source_name)?.id;
    HookBinding::deserialize(
        snapshot.managed_records.get_record(BINDING_RECORD_KIND, &source_id.0.to_string())?,
    )
    .ok()
}

pub(crate) fn iter_records<'a, T: DeserializeOwned>(
    snapshot: &'a Snapshot,
    kind: &str,
) -> impl Iterator<Item = (&'a str, T)> {
    let records = snapshot.managed_records.iter_records(kind);
    records.filter_map(|(key, record)| Some((key, T::deserialize(record).ok()?)))
}

/// Iterates over the bindings, each with its source's name.
pub(crate) fn iter_bindings(snapshot: &Snapshot) -> impl Iterator<Item = (&str, HookBinding)> {
    iter_records(snapshot, BINDING_RECORD_KIND).filter_map(|(source_id, binding)| {
        Some((&*snapshot.get_source(SourceId(source_id.parse().ok()?))?.config.name, binding))
    })
}

pub(crate) fn find_account(snapshot: &Snapshot, name: &str) -> Option<Account> {
    Account::deserialize(snapshot.managed_records.get_record(ACCOUNT_RECORD_KIND, name)?).ok()
}

pub(crate) fn iter_accounts(snapshot: &Snapshot) -> impl Iterator<Item = (&str, Account)> {
    iter_records(snapshot, ACCOUNT_RECORD_KIND)
}

/// Whether the relay has stored credentials for the hook of `binding`.
pub(crate) fn has_stored_account(snapshot: &Snapshot, binding: &HookBinding) -> bool {
    let account =
        find_account(snapshot, binding.account.as_deref().unwrap_or(DEFAULT_ACCOUNT_NAME));
    account.is_some_and(|account| account.server == binding.server)
}
