//! Stored GitHub credentials, and the selection of an account for a request.

use std::sync::Arc;

use hookrelay_api_types::{AccountView, GithubAuth, HookTarget, NewAccount, ServerUrl};
use hookrelay_config::validate_name;
use hookrelay_control::{Change, Error, Principal};
use hookrelay_engine::DefinitionSync;
use hookrelay_model::{Grant, ValidationError};
use hookrelay_registry::Snapshot;

use crate::{
    client::{Client, ClientFactory},
    edits::GithubEdit,
    error::GithubError,
    records::{
        Account, AccountCredentials, DEFAULT_ACCOUNT_NAME, HookBinding, find_account, iter_accounts,
    },
};

fn can_use_private_address(snapshot: &Snapshot, principal: &Principal, server: &ServerUrl) -> bool {
    principal.has_grant(Grant::Admin)
        || iter_accounts(snapshot).any(|(_, account)| account.trusted && account.server == *server)
}

/// Validates and lists the stored accounts, and connects to GitHub with them.
pub struct Accounts {
    pub(crate) definition_sync: Arc<DefinitionSync>,
    pub(crate) client_factory: Arc<ClientFactory>,
}

impl Accounts {
    pub async fn list_accounts(&self, principal: &Principal) -> Result<Vec<AccountView>, Error> {
        principal.require_any_grant(Grant::Read, &[Grant::Provision])?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let build_view =
            |(name, Account { server, identity, credentials, .. }): (&str, Account)| {
                let is_app = matches!(credentials, AccountCredentials::App { .. });
                AccountView {
                    name: name.into(),
                    kind: if is_app { "app" } else { "token" }.into(),
                    install: is_app.then(|| {
                        format!("{}/apps/{identity}/installations/new", server.to_web_url())
                    }),
                    identity,
                    server: server.as_str().into(),
                }
            };
        let mut views: Vec<_> = iter_accounts(&snapshot).map(build_view).collect();
        views.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(views)
    }

    /// Tests the credentials against GitHub, and returns the change that stores them.
    pub async fn validate_account(
        &self,
        principal: &Principal,
        name: &str,
        new_account: NewAccount,
    ) -> Result<Change, GithubError> {
        principal.require_grant(Grant::Provision).and(principal.require_unscoped())?;
        validate_name(name).map_err(|error| error.prepend_path("name"))?;
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let (server, credentials) = find_account(&snapshot, name)
            .map(|account| (account.server, account.credentials))
            .unzip();
        let credentials =
            match (new_account.token, new_account.app_id, new_account.private_key, credentials) {
                (Some(token), None, None, _) => {
                    AccountCredentials::Token(token.expose().trim().into())
                }
                (None, Some(app_id), Some(private_key), _)
                | (
                    None,
                    None,
                    Some(private_key),
                    Some(AccountCredentials::App { id: app_id, .. }),
                ) => AccountCredentials::App {
                    id: app_id.trim().into(),
                    key: private_key.expose().into(),
                },
                (None, None, Some(_), _) => {
                    let error = ValidationError::new(format!("there is no App named `{name}`"));
                    return Err(error.with_hint("activate it first, with its id").into());
                }
                _ => {
                    return Err(ValidationError::new(
                        "provide either `token`, or `appId` and `privateKey`",
                    )
                    .into());
                }
            };
        let server = new_account.server.or(server).unwrap_or_default();
        let is_trusted = can_use_private_address(&snapshot, principal, &server);
        let mut account =
            Account { server, trusted: is_trusted, identity: String::new(), credentials };
        let client = self
            .client_factory
            .build_client(account.clone(), &HookTarget::parse_organisation("sign-in")?)?;
        let identity = client.get_identity().await?;
        let has_write_permission = |permission| identity["permissions"][permission] == "write";
        if client.is_app()
            && !has_write_permission("repository_hooks")
            && !has_write_permission("organization_hooks")
        {
            return Err(GithubError::rejected(
                "the App cannot write hooks: in its settings, under Permissions, set Webhooks to \
                 Read and write",
            ));
        }
        let login = identity[if client.is_app() { "slug" } else { "login" }].as_str();
        account.identity = login.unwrap_or_default().into();
        let edit = GithubEdit::Account { name: name.into(), account: Some(account.into()) };
        Ok(edit.into())
    }

    /// Returns a client for `target`. Never falls back to other credentials, and fails if they are
    /// for a different server than `binding`.
    pub(crate) async fn create_client(
        &self,
        principal: &Principal,
        auth: &GithubAuth,
        target: &HookTarget,
        binding: Option<&HookBinding>,
    ) -> Result<Client, GithubError> {
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let account = match (&auth.token, &auth.account) {
            (Some(_), Some(_)) => {
                return Err(ValidationError::new("provide `token` or `account`, not both")
                    .prepend_path("auth")
                    .into());
            }
            (Some(token), None) => {
                // Do not default to the hook's server: the token may belong to a different one.
                let server = auth.server.clone().unwrap_or_default();
                let is_trusted = can_use_private_address(&snapshot, principal, &server);
                let credentials = AccountCredentials::Token(token.expose().trim().into());
                Account { server, trusted: is_trusted, identity: String::new(), credentials }
            }
            (None, requested_name) => {
                let bound_name = binding.and_then(|binding| binding.account.as_deref());
                let name =
                    requested_name.as_deref().or(bound_name).unwrap_or(DEFAULT_ACCOUNT_NAME).trim();
                find_account(&snapshot, name).ok_or_else(|| {
                    ValidationError::new(format!("there is no stored GitHub account `{name}`"))
                        .with_hint(
                            "store one with `hookrelay github login` or `hookrelay github app \
                         activate`, or use --gh or --token for this command alone",
                        )
                })?
            }
        };
        let expected_servers = [binding.map(|binding| &binding.server), auth.server.as_ref()];
        if let Some(expected_server) =
            expected_servers.into_iter().flatten().find(|server| **server != account.server)
        {
            let (expected_server, actual_server) =
                (expected_server.as_str(), account.server.as_str());
            let error = ValidationError::new(format!(
                "the credentials are for {actual_server}, not {expected_server}"
            ));
            return Err(error
                .with_hint("select other credentials with --account or --github-url")
                .into());
        }
        self.client_factory.build_client(account, target)
    }
}

/// Returns the name of the stored account for a new hook, or `None` if the request has a token.
pub(crate) fn get_account_name(auth: &GithubAuth) -> Option<String> {
    auth.token
        .is_none()
        .then(|| auth.account.as_deref().unwrap_or(DEFAULT_ACCOUNT_NAME).trim().into())
}

/// Returns the change that removes the account `name`. Its hooks are not deleted.
pub fn build_account_removal(name: &str) -> Change {
    GithubEdit::Account { name: name.into(), account: None }.into()
}
