//! Compares a hook with its desired state, and makes it match.

use std::{sync::Arc, time::Duration};

use hookrelay_api_types::{GithubAuth, HookReport, HookState};
use hookrelay_control::{Changes, Error, Principal};
use hookrelay_engine::Clock;
use hookrelay_store::Store;
use tokio::time::sleep;

use crate::{
    accounts::get_account_name,
    client::{
        Client, MAX_ATTEMPTS, get_retry_delay,
        hooks::{Hook, find_managed_hook},
    },
    desired_state::DesiredHook,
    edits::{GithubEdit, SourceAction},
    error::GithubError,
    ping::Pinger,
    records::HookBinding,
};

/// The time for a new secret to reach every node of a cluster.
const SECRET_PROPAGATION_DELAY: Duration = Duration::from_secs(2);

/// Describes the changes that would make `hook` match `desired_hook`. The descriptions contain no
/// URL.
fn list_required_changes(
    client: &Client,
    hook: Option<&Hook>,
    desired_hook: &DesiredHook,
    binding: &HookBinding,
) -> Result<Vec<String>, GithubError> {
    let url = desired_hook.build_url(hook.map(Hook::url))?;
    let Some(hook) = hook else { return Ok(vec!["install the hook".into()]) };
    let config = &hook.config;
    let has_secret =
        config["secret"].as_str().is_some_and(|masked_secret| !masked_secret.is_empty());
    let has_current_secret = binding.hook_id == Some(hook.id)
        && binding.installed_fingerprint.as_ref() == Some(&desired_hook.credential_fingerprint);
    let is_insecure = config["insecure_ssl"] == "1" || config["insecure_ssl"] == 1;
    let events = client.list_supported_events(Some(hook), desired_hook);
    let events = events.into_iter().map(String::from).collect();
    let checks = [
        (hook.url() != url, "set the URL"),
        (!has_secret || !has_current_secret, "send the secret"),
        (hook.events != events, "set the events"),
        (!hook.active, "activate the hook"),
        (config["content_type"] != "json", "set the content type"),
        (is_insecure, "turn on TLS verification"),
    ];
    Ok(checks
        .into_iter()
        .filter(|(is_different, _)| *is_different)
        .map(|(_, change)| change.into())
        .collect())
}

/// The inputs of an operation on one source's hook.
pub(crate) struct HookContext<'a> {
    pub principal: &'a Principal,
    pub client: Client,
    pub desired_hook: DesiredHook,
    pub binding: HookBinding,
}

impl HookContext<'_> {
    pub fn build_report(&self) -> HookReport {
        HookReport {
            hook: self.binding.hook_id,
            ..HookReport::new(&self.desired_hook.source_name, &self.binding.target)
        }
    }
}

/// Writes a hook to GitHub, and records the result in its binding.
pub(crate) struct HookSync {
    pub store: Store,
    pub clock: Clock,
    pub changes: Arc<Changes>,
    pub pinger: Arc<Pinger>,
}

impl HookSync {
    pub(crate) async fn sync_hook(
        &self,
        context: &mut HookContext<'_>,
        hooks: Vec<Hook>,
    ) -> Result<HookReport, GithubError> {
        let HookContext { principal, client, desired_hook, binding } = context;
        let changes = self.reconcile_hook(principal, client, desired_hook, binding, hooks).await?;
        Ok(context.build_report().with_changes(HookState::Changed, changes))
    }

    pub(crate) async fn compare_hook(
        &self,
        context: &HookContext<'_>,
        should_ping: bool,
    ) -> Result<HookReport, GithubError> {
        let HookContext { client, desired_hook, binding, .. } = context;
        let hooks = client.list_hooks().await?;
        let hook = find_managed_hook(&hooks, binding, Some(&desired_hook.url_matcher));
        let report = context.build_report().with_changes(
            HookState::Drifted,
            list_required_changes(client, hook, desired_hook, binding)?,
        );
        if let Some(hook) = hook.filter(|_| should_ping && report.state == HookState::Unchanged) {
            self.pinger.verify_with_ping(client, desired_hook, hook.id).await?;
        }
        Ok(report)
    }

    /// Syncs the hook. If that fails and no hook can have been created, removes the binding and
    /// applies `action_on_failure` to the source.
    pub(crate) async fn install_hook(
        &self,
        context: &mut HookContext<'_>,
        hooks: Vec<Hook>,
        action_on_failure: SourceAction,
    ) -> Result<HookReport, GithubError> {
        let had_no_hook =
            find_managed_hook(&hooks, &context.binding, Some(&context.desired_hook.url_matcher))
                .is_none();
        let result = self.sync_hook(context, hooks).await;
        if had_no_hook
            && context.binding.hook_id.is_none()
            && matches!(
                result,
                Err(GithubError::Rejected { .. }
                    | GithubError::RateLimited(_)
                    | GithubError::Control(_))
            )
        {
            let edit = GithubEdit::Unbind {
                source: context.desired_hook.source_name.clone(),
                source_action: action_on_failure,
            };
            self.changes.apply_change(context.principal, edit.into()).await?;
        }
        result
    }

    pub(crate) fn build_binding(&self, client: &Client, auth: &GithubAuth) -> HookBinding {
        let (server, target) = (client.server().clone(), client.target.clone());
        let (hook_id, installed_fingerprint, member) = (None, None, None);
        let managed_since = self.clock.now();
        HookBinding {
            server,
            target,
            account: get_account_name(auth),
            hook_id,
            installed_fingerprint,
            managed_since,
            member,
        }
    }

    pub(crate) async fn save_binding(
        &self,
        principal: &Principal,
        source_name: &str,
        binding: &HookBinding,
    ) -> Result<(), Error> {
        let (source, binding) = (source_name.into(), binding.clone().into());
        self.changes
            .apply_change(principal, GithubEdit::Bind { source, settings: None, binding }.into())
            .await
            .map(drop)
    }

    /// Makes the GitHub hook match `desired_hook`, and returns the changes made. `hooks` is a
    /// recent listing from GitHub. After an error other than `Indeterminate`, an unset
    /// `binding.hook_id` means that no hook was created.
    async fn reconcile_hook(
        &self,
        principal: &Principal,
        client: &Client,
        desired_hook: &DesiredHook,
        binding: &mut HookBinding,
        mut hooks: Vec<Hook>,
    ) -> Result<Vec<String>, GithubError> {
        let changes = list_required_changes(
            client,
            find_managed_hook(&hooks, binding, Some(&desired_hook.url_matcher)),
            desired_hook,
            binding,
        )?;
        if changes.is_empty() {
            return Ok(changes);
        }
        let (mut attempt_count, mut was_response_lost) = (0, false);
        let saved_hook = loop {
            let existing_hook = find_managed_hook(&hooks, binding, Some(&desired_hook.url_matcher));
            if let Some(updated_at) =
                existing_hook.and(self.store.cluster()).and(desired_hook.updated_at)
            {
                sleep((updated_at + SECRET_PROPAGATION_DELAY).duration_since(self.clock.now()))
                    .await;
            }
            attempt_count += 1;
            let error = match client.upsert_hook(existing_hook, desired_hook).await {
                Ok(saved_hook) => break saved_hook,
                Err(error) => error,
            };
            was_response_lost |= matches!(error, GithubError::Indeterminate(_));
            let may_have_succeeded = match &error {
                GithubError::Indeterminate(_) => true,
                // GitHub rejects a duplicate hook with 422, but gives that reason no code.
                GithubError::Rejected { status: 422, .. } if existing_hook.is_none() => {
                    was_response_lost
                        || client.list_hooks().await.is_ok_and(|hooks| {
                            find_managed_hook(&hooks, binding, Some(&desired_hook.url_matcher))
                                .is_some()
                        })
                }
                _ => false,
            };
            if !may_have_succeeded || attempt_count == MAX_ATTEMPTS {
                return Err(error);
            }
            sleep(get_retry_delay(attempt_count - 1)).await;
            hooks = client
                .list_hooks()
                .await
                .map_err(|_| GithubError::Indeterminate("GitHub's response was lost".into()))?;
        };
        (binding.hook_id, binding.installed_fingerprint) =
            (Some(saved_hook.id), Some(desired_hook.credential_fingerprint.clone()));
        self.save_binding(principal, &desired_hook.source_name, binding).await?;
        let stored_hook: Hook = client.get_json(&client.build_hook_path(saved_hook.id)).await?;
        match &*list_required_changes(client, Some(&stored_hook), desired_hook, binding)? {
            [] => Ok(changes),
            unapplied_changes => Err(GithubError::Indeterminate(format!(
                "GitHub did not {}",
                unapplied_changes.join(", ")
            ))),
        }
    }
}
