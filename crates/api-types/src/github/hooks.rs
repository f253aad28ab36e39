//! Managed GitHub hooks, and the operations on them.

use hookrelay_model::Interval;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::{accounts::GithubAuth, hook_target::HookTarget};
use crate::definitions::CredentialKind;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = GithubHook)]
pub struct HookView {
    pub source: String,
    /// `OWNER/REPO`, or an organisation.
    pub place: String,
    pub server: String,
    /// GitHub's hook id, once the hook is installed.
    pub hook: Option<i64>,
    pub events: Vec<String>,
    pub fleet: Option<String>,
    /// Whether the relay has stored credentials for the hook, and so recovers missed events
    /// automatically.
    pub recovers: bool,
    /// The source has been finalised; the next sync deletes the hook.
    pub leftover: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = GithubState)]
pub enum HookState {
    Unchanged,
    Changed,
    /// The hook differs from the desired state and was not changed.
    Drifted,
    Skipped,
    Failed,
}

/// The result of an operation on one source's hook.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = GithubReport)]
pub struct HookReport {
    pub source: String,
    /// `OWNER/REPO`, or an organisation.
    pub place: String,
    /// GitHub's id for the hook.
    pub hook: Option<i64>,
    pub state: HookState,
    /// The changes that were made, or that are required.
    pub changes: Vec<String>,
    /// The number of missed events that were recovered.
    pub recovered: usize,
    /// The reason for a skip or failure, or a warning.
    pub problem: Option<String>,
}

impl HookReport {
    pub fn new(source: &str, target: &HookTarget) -> Self {
        let (hook, changes, recovered, problem) = Default::default();
        let (source, place) = (source.into(), target.to_string());
        Self { source, place, hook, state: HookState::Unchanged, changes, recovered, problem }
    }

    /// Appends `changes`, and sets `state` if there is at least one.
    pub fn with_changes(
        mut self,
        state: HookState,
        changes: impl IntoIterator<Item = String>,
    ) -> Self {
        for change in changes {
            self.state = state;
            self.changes.push(change);
        }
        self
    }

    pub fn with_problem(self, state: HookState, problem: impl ToString) -> Self {
        Self { state, problem: Some(problem.to_string()), ..self }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubNewHook)]
pub struct CreateHookRequest {
    /// The name of the new source.
    pub name: String,
    /// `OWNER/REPO`. Set either `repo` or `org`.
    pub repo: Option<String>,
    pub org: Option<String>,
    /// The source's settings, such as `{"events": ["activity"], "sinks": ["chat"]}`.
    #[schema(value_type = Object)]
    #[serde(default)]
    pub settings: Map<String, Value>,
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubHandoff)]
pub struct HandoffRequest {
    pub name: String,
    #[schema(value_type = Object)]
    #[serde(default)]
    pub settings: Map<String, Value>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubAdoption)]
pub struct AdoptHookRequest {
    /// `OWNER/REPO`. Set either `repo` or `org`.
    pub repo: Option<String>,
    pub org: Option<String>,
    /// The id of an existing hook to adopt, regardless of its current URL.
    pub hook: Option<i64>,
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubAccess)]
pub struct AuthOnlyRequest {
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = GithubSync)]
pub struct SyncHookRequest {
    /// Send the secret even if GitHub is expected to have it already.
    #[serde(default)]
    pub force: bool,
    /// Report the differences without changing anything.
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubEvents)]
pub struct SetHookEventsRequest {
    /// Event profile names.
    #[schema(value_type = Vec<String>)]
    pub events: Value,
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubRotation)]
pub struct RotateHookRequest {
    /// The credentials to rotate. `secret` by default.
    #[serde(default)]
    pub what: Vec<CredentialKind>,
    /// How long the old credential must be unused before it is removed. `15m` by default.
    #[schema(value_type = Option<String>)]
    #[serde(serialize_with = "crate::serializers::serialize_interval")]
    pub overlap: Option<Interval>,
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubDeletion)]
pub struct DeleteHookRequest {
    /// Leave the hook on GitHub, and only stop managing it.
    #[serde(default)]
    pub forget: bool,
    /// Retire the source too.
    #[serde(default)]
    pub retire: bool,
    #[serde(default)]
    pub auth: GithubAuth,
}
