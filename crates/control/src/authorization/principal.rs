use std::{collections::BTreeSet, sync::Arc};

use hookrelay_api_types::PrincipalView;
use hookrelay_model::{Grant, Time};
use hookrelay_store::DefinitionKind;

use crate::error::Error;

/// The principal name in receipts of changes that the relay applies automatically.
pub(crate) const SYSTEM_PRINCIPAL_NAME: &str = "hookrelay";

/// The principal name of the admin token from the data directory or the environment.
pub(crate) const BOOTSTRAP_ADMIN_NAME: &str = "admin";

/// The source or sink names that a principal may access. `None` allows all names.
pub type Allowlist = Option<Arc<BTreeSet<String>>>;

/// The authenticated identity of a request, with its grants and scope.
#[derive(Clone, Debug)]
pub struct Principal {
    /// The token's name. Receipts record it, and the client-supplied ids of `/ingest` are unique
    /// per name.
    pub name: String,
    pub grants: Vec<Grant>,
    pub allowed_sources: Allowlist,
    pub allowed_sinks: Allowlist,
    pub expires_at: Option<Time>,
    /// Hash of the token, unless it is the bootstrap admin token. Plans are bound to this hash.
    pub token_hash: Option<String>,
}

impl Principal {
    /// Creates a principal with no expiry and access to every source and sink.
    pub fn new(name: &str, grants: Vec<Grant>) -> Self {
        let (allowed_sources, allowed_sinks, expires_at, token_hash) = Default::default();
        Self { name: name.into(), grants, allowed_sources, allowed_sinks, expires_at, token_hash }
    }

    pub(crate) fn bootstrap_admin() -> Self {
        Self::new(BOOTSTRAP_ADMIN_NAME, vec![Grant::Admin])
    }

    /// Returns the principal of the changes that the relay applies automatically.
    pub fn system() -> Self {
        Self::new(SYSTEM_PRINCIPAL_NAME, vec![Grant::Admin])
    }

    pub fn to_view(&self) -> PrincipalView {
        let list_names = |kind| Some(self.get_allowlist(kind)?.iter().cloned().collect());
        PrincipalView {
            name: self.name.clone(),
            grants: self.grants.clone(),
            sources: list_names(DefinitionKind::Source),
            sinks: list_names(DefinitionKind::Sink),
            expires_at: self.expires_at,
        }
    }

    pub fn has_grant(&self, grant: Grant) -> bool {
        self.grants.iter().any(|held_grant| *held_grant == grant || *held_grant == Grant::Admin)
    }

    pub fn require_grant(&self, grant: Grant) -> Result<(), Error> {
        if self.has_grant(grant) { Ok(()) } else { Err(Error::Forbidden(grant)) }
    }

    /// Requires `primary` or one of `alternatives`. The error names `primary`.
    pub fn require_any_grant(&self, primary: Grant, alternatives: &[Grant]) -> Result<(), Error> {
        if alternatives.iter().any(|grant| self.has_grant(*grant)) {
            Ok(())
        } else {
            self.require_grant(primary)
        }
    }

    pub(crate) fn get_allowlist(&self, kind: DefinitionKind) -> Option<&BTreeSet<String>> {
        match kind {
            DefinitionKind::Source => self.allowed_sources.as_deref(),
            DefinitionKind::Sink => self.allowed_sinks.as_deref(),
        }
    }

    pub fn can_access(&self, kind: DefinitionKind, name: &str) -> bool {
        self.get_allowlist(kind).is_none_or(|allowed_names| allowed_names.contains(name))
    }

    /// Checks the allowlist only, so the result does not reveal whether `name` exists.
    pub fn require_access(&self, kind: DefinitionKind, name: &str) -> Result<(), Error> {
        let build_error =
            || Error::OutOfScope(format!("{kind} `{name}` is not in this token's list"));
        self.can_access(kind, name).ok_or_else(build_error)
    }

    /// Whether the token is restricted by a source or sink allowlist.
    pub(crate) fn is_scoped(&self) -> bool {
        self.allowed_sources.is_some() || self.allowed_sinks.is_some()
    }

    /// Fails if the token has an allowlist. For operations that read or change the whole relay.
    pub fn require_unscoped(&self) -> Result<(), Error> {
        let message = "this operation covers the whole relay, but the token is restricted to a list of \
             sources or sinks";
        if self.is_scoped() { Err(Error::OutOfScope(message.into())) } else { Ok(()) }
    }
}
