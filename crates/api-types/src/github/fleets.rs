//! Fleets: sets of repositories, each with one source and one hook per profile.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::accounts::GithubAuth;

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubFleet)]
pub struct Fleet {
    /// Identifies the sources that belong to this fleet.
    pub name: String,
    /// Repository names as `OWNER/REPO`. A long list can be split across requests.
    pub repositories: Vec<String>,
    /// Include private and internal repositories.
    #[serde(default)]
    pub private: bool,
    /// The source settings for each profile, such as `{"activity": {"sinks": ["chat"]}}`.
    #[schema(value_type = Object)]
    pub profiles: Map<String, Value>,
    #[serde(default)]
    pub auth: GithubAuth,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = GithubOwner)]
pub struct ListRepositoriesRequest {
    pub owner: String,
    #[serde(default)]
    pub auth: GithubAuth,
}
