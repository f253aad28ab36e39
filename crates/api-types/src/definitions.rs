//! Sources, sinks and manifests.

use hookrelay_model::{Secret, Time};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

/// A source or a sink.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct DefinitionView {
    pub name: String,
    pub owner: Owner,
    /// A source's provider, or a sink's type.
    #[serde(rename = "type")]
    pub type_name: String,
    /// The settings in the config file's format, without secrets.
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    /// The keys that are set but omitted from `settings` because they are secret.
    pub secrets: Vec<String>,
    /// Null if defined in the config file.
    pub revision: Option<i64>,
    pub retired: bool,
    pub rotations: Vec<Rotation>,
    /// Sources only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    /// The path at which a source receives events. Omitted if the URL is private.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The full URL, if `public_url` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    pub paused: bool,
    /// Sinks only: whether it may reach private addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trusted: Option<bool>,
    pub created_at: Option<Time>,
    pub updated_at: Option<Time>,
    pub updated_by: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    /// Defined in the config file. Read-only through the API, except for pausing.
    File,
    Api,
}

/// A rotation in progress: the old secret or slug is still valid.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    pub what: CredentialKind,
    /// When a request last used the old value. Tracked only for managed sources.
    pub old_last_used_at: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[schema(as = Credential)]
pub enum CredentialKind {
    Secret,
    Slug,
}

impl CredentialKind {
    pub const ALL: [Self; 2] = [Self::Secret, Self::Slug];

    pub fn setting_key(self) -> &'static str {
        match self {
            Self::Secret => "secret",
            Self::Slug => "slug_hash",
        }
    }

    /// Returns the configured values of this credential: two or more during a rotation.
    pub fn get_values(self, table: &Map<String, Value>) -> &[Value] {
        match table.get(self.setting_key()) {
            Some(Value::Array(values)) => values,
            Some(value) => std::slice::from_ref(value),
            None => &[],
        }
    }
}

/// Settings tables by name. A table may also contain `renamed_from`, and `generate`: a list of
/// `secret` and `slug`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Manifest {
    #[schema(value_type = Object)]
    pub sources: Map<String, Value>,
    #[schema(value_type = Object)]
    pub sinks: Map<String, Value>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = NewDefinition)]
pub struct CreateDefinitionRequest {
    pub name: String,
    /// The settings, with the same keys as in the config file.
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    /// Credentials to generate. By default, those that are required and missing from `settings`.
    #[serde(default)]
    pub generate: Vec<CredentialKind>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = NewSettings)]
pub struct UpdateSettingsRequest {
    /// Omitted secrets are kept. `null` removes a key.
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    /// Credentials to generate if they do not exist yet.
    #[serde(default)]
    pub generate: Vec<CredentialKind>,
    pub revision: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Seen)]
pub struct ExpectedRevision {
    /// The request fails with 409 unless this is the current revision.
    pub revision: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = NewName)]
pub struct RenameRequest {
    pub to: String,
    pub revision: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = NewCredential)]
pub struct RotateRequest {
    /// `secret` by default.
    pub what: Option<CredentialKind>,
    /// Generated if omitted.
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub secret: Option<Secret>,
    pub revision: Option<i64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = OldCredential)]
pub struct FinishRotationRequest {
    /// `secret` by default.
    pub what: Option<CredentialKind>,
    pub revision: Option<i64>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = Wanted)]
pub struct ApplyManifestRequest {
    /// Settings by name, as in the config file.
    #[schema(value_type = Object)]
    pub sources: Map<String, Value>,
    #[schema(value_type = Object)]
    pub sinks: Map<String, Value>,
    /// Remove the managed sources and sinks that the manifest does not list.
    pub prune: bool,
}
