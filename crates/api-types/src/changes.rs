//! Previews, plans and receipts: the results of every route that makes a change.

use hookrelay_model::Time;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

/// Query parameters of every route that makes a change.
#[derive(Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct PreviewQuery {
    /// Create a plan without applying the change.
    pub preview: Option<bool>,
}

/// The result of a change. For a preview, the predicted result.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[schema(as = Outcome)]
pub struct ChangeResponse {
    pub ok: bool,
    /// False for a preview.
    pub applied: bool,
    pub count: u64,
    /// The number of deliveries that are not sent, because each would arrive after a later event
    /// with its order key. Set only for a replay or a re-verification.
    #[serde(default, rename = "outOfOrder", skip_serializing_if = "Option::is_none")]
    pub out_of_order_count: Option<u64>,
    #[schema(value_type = Object)]
    pub change: Value,
    pub effects: Vec<Effect>,
    /// Set only for a preview.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<PlanHandle>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt: Option<Receipt>,
    /// New URLs, secrets and tokens. They are returned only once.
    pub credentials: Vec<Credentials>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanHandle {
    pub id: String,
    pub expires_at: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub id: String,
    pub expires_at: Time,
    #[serde(flatten)]
    pub preview: Preview,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Preview {
    /// The requested change, without settings and secrets. `kind` identifies the type of change.
    #[schema(value_type = Object)]
    pub change: Value,
    /// The number of deliveries, sources, sinks or tokens that the change would affect now.
    pub count: u64,
    /// The number of deliveries that are not sent, because each would arrive after a later event
    /// with its order key. Set only for a replay or a re-verification.
    #[serde(default, rename = "outOfOrder", skip_serializing_if = "Option::is_none")]
    pub out_of_order_count: Option<u64>,
    pub effects: Vec<Effect>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Receipt {
    pub id: String,
    /// The requested change, without settings and secrets. `kind` identifies the type of change.
    #[schema(value_type = Object)]
    pub change: Value,
    pub count: u64,
    pub effects: Vec<Effect>,
    /// The id of the plan that was applied, if any.
    pub plan: Option<String>,
    pub applied_by: String,
    pub applied_at: Time,
    /// See [`Preview::out_of_order_count`]. Not stored in the receipt.
    #[serde(skip)]
    pub out_of_order_count: Option<u64>,
    /// Returned only to the principal that applied the change. Not stored in the receipt.
    #[serde(skip)]
    pub credentials: Vec<Credentials>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = Subject)]
pub enum ResourceKind {
    Source,
    Sink,
    Token,
    #[serde(rename = "github-account")]
    GithubAccount,
    #[serde(rename = "github-hook")]
    GithubHook,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Create,
    Update,
    Rename,
    Rotate,
    FinishRotation,
    Retire,
    Restore,
    Finalise,
    Reveal,
    Revoke,
}

/// The effect of a change on one source, sink or token.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Effect {
    pub kind: ResourceKind,
    pub name: String,
    pub action: Action,
    /// The previous values of the changed settings. Secrets appear as `"[secret]"`.
    #[schema(value_type = Object)]
    pub before: Map<String, Value>,
    /// The new values of the changed settings.
    #[schema(value_type = Object)]
    pub after: Map<String, Value>,
    /// Warnings to review before applying the change.
    pub notes: Vec<String>,
}

/// The values needed to configure a provider or receiver.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Credentials {
    pub kind: ResourceKind,
    pub name: String,
    /// The path at which a source receives events, relative to the relay's base URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The full URL, if `public_url` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The address at which an email source receives email, if `smtp.address` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub email: Option<String>,
    /// Present only if the relay generated the secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl Effect {
    pub fn new(kind: ResourceKind, name: &str, action: Action) -> Self {
        let (before, after, notes) = Default::default();
        Self { kind, name: name.into(), action, before, after, notes }
    }
}

impl Credentials {
    pub fn new(kind: ResourceKind, name: &str) -> Self {
        let (path, url, email, secret, token) = Default::default();
        Self { kind, name: name.into(), path, url, email, secret, token }
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").field("name", &self.name).finish_non_exhaustive()
    }
}
