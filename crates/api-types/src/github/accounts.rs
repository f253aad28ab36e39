//! Stored GitHub accounts, and the credentials of a request.

use hookrelay_model::Secret;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::server_url::ServerUrl;

/// Either `token`, or an App's `appId` and `privateKey`. `privateKey` alone replaces an App's key.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
#[schema(as = NewGithubAccount)]
pub struct NewAccount {
    /// The GitHub Enterprise URL. Defaults to the account's current server, or to github.com.
    #[schema(value_type = Option<String>)]
    pub server: Option<ServerUrl>,
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub token: Option<Secret>,
    pub app_id: Option<String>,
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub private_key: Option<Secret>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[schema(as = GithubAccount)]
pub struct AccountView {
    pub name: String,
    /// `token` or `app`.
    pub kind: String,
    /// The user's login, or the App's slug.
    pub identity: String,
    pub server: String,
    /// The URL at which to install the App.
    pub install: Option<String>,
}

/// The GitHub credentials for a request. Without `account` or `token`, uses the account that
/// installed the hook, or else the account `default`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = GithubAuth)]
pub struct GithubAuth {
    /// The name of a stored account.
    pub account: Option<String>,
    /// A token that is used only for this request.
    #[serde(serialize_with = "crate::serializers::serialize_secret")]
    pub token: Option<Secret>,
    /// The GitHub Enterprise URL to use with `token`.
    #[schema(value_type = Option<String>)]
    pub server: Option<ServerUrl>,
}
