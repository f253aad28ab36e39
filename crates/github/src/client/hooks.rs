//! GitHub's hook API.

use std::collections::BTreeSet;

use hookrelay_model::Time;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Client, MAX_ATTEMPTS, PageCursor, get_retry_delay, parse_response};
use crate::{
    desired_state::{DesiredHook, HookUrlMatcher},
    error::GithubError,
    records::HookBinding,
};

/// The events of the profiles that Enterprise Server may lack, each with the first version that has
/// it. GitHub rejects a hook that names an unknown event.
const ENTERPRISE_MIN_VERSIONS: [(&str, Option<(u32, u32)>); 4] = [
    ("issue_dependencies", Some((3, 19))),
    ("repository_advisory", None),
    ("repository_import", None),
    ("sub_issues", None),
];

/// Does not implement `Debug`, because the URL is secret.
#[derive(Deserialize)]
pub struct Hook {
    pub id: i64,
    pub active: bool,
    pub events: BTreeSet<String>,
    pub config: Value,
}

/// One delivery attempt by GitHub. All attempts for an event have the same `guid`.
#[derive(Deserialize)]
pub struct HookDelivery {
    pub id: i64,
    pub guid: String,
    pub delivered_at: Time,
    pub event: String,
    pub status: String,
    pub status_code: i64,
}

impl Hook {
    pub fn url(&self) -> &str {
        self.config["url"].as_str().unwrap_or_default()
    }
}

/// Returns the hook whose id is in `binding`, or else one whose URL matches `url_matcher`.
pub fn find_managed_hook<'a>(
    hooks: &'a [Hook],
    binding: &HookBinding,
    url_matcher: Option<&HookUrlMatcher>,
) -> Option<&'a Hook> {
    let has_matching_url =
        |hook: &&Hook| url_matcher.is_some_and(|url_matcher| url_matcher.matches(hook.url()));
    hooks
        .iter()
        .find(|hook| Some(hook.id) == binding.hook_id)
        .or(hooks.iter().find(has_matching_url))
}

impl Client {
    pub fn build_hook_path(&self, hook_id: i64) -> String {
        format!("{}/hooks/{hook_id}", self.target.to_api_path())
    }

    pub async fn list_hooks(&self) -> Result<Vec<Hook>, GithubError> {
        self.list_all_pages(&format!("{}/hooks", self.target.to_api_path())).await
    }

    pub fn build_delivery_cursor(&self, hook_id: i64) -> PageCursor {
        PageCursor::new(&format!("{}/deliveries", self.build_hook_path(hook_id)))
    }

    /// Requests a redelivery of `delivery_id`. A lost response is not an error: the caller checks
    /// whether the event arrives.
    pub async fn request_redelivery(
        &self,
        hook_id: i64,
        delivery_id: i64,
    ) -> Result<(), GithubError> {
        let path = format!("{}/deliveries/{delivery_id}/attempts", self.build_hook_path(hook_id));
        match self.send_write(Method::POST, &path, None).await {
            Ok(_) | Err(GithubError::Indeterminate(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Returns the events of `desired_hook` that the server has. An event that `hook` already
    /// subscribes to is one of them. The server's version is known only after an earlier request.
    pub fn list_supported_events(
        &self,
        hook: Option<&Hook>,
        desired_hook: &DesiredHook,
    ) -> Vec<&'static str> {
        let mut events = desired_hook.profiles.events();
        let Some(&version) = self.enterprise_version.get() else { return events };
        for (name, min_version) in ENTERPRISE_MIN_VERSIONS {
            let is_supported = min_version.is_some_and(|min_version| version >= min_version)
                || hook.is_some_and(|hook| hook.events.contains(name));
            events.retain(|event| is_supported || *event != name);
        }
        events
    }

    /// Updates `hook`, or creates a hook if it is `None`. Always sends every field, because GitHub
    /// clears a secret that an update omits.
    pub async fn upsert_hook(
        &self,
        hook: Option<&Hook>,
        desired_hook: &DesiredHook,
    ) -> Result<Hook, GithubError> {
        let (url, secret) = (desired_hook.build_url(hook.map(Hook::url))?, &desired_hook.secret);
        let mut body = json!({
            "active": true,
            "events": self.list_supported_events(hook, desired_hook),
            "config": { "url": url, "secret": secret, "content_type": "json", "insecure_ssl": "0" },
        });
        let (method, path) = match hook {
            Some(hook) => (Method::PATCH, self.build_hook_path(hook.id)),
            None => {
                body["name"] = json!("web");
                (Method::POST, format!("{}/hooks", self.target.to_api_path()))
            }
        };
        parse_response(&self.send_write(method, &path, Some(&body)).await?)
    }

    /// Deletes the hook and confirms the deletion with a read. Returns whether the hook existed.
    pub async fn delete_managed_hook(
        &self,
        binding: &HookBinding,
        url_matcher: Option<&HookUrlMatcher>,
    ) -> Result<bool, GithubError> {
        for attempt_index in 0..MAX_ATTEMPTS {
            let hooks = self.list_hooks().await?;
            let Some(hook) = find_managed_hook(&hooks, binding, url_matcher) else {
                return Ok(attempt_index > 0);
            };
            match self.send_write(Method::DELETE, &self.build_hook_path(hook.id), None).await {
                Err(GithubError::Indeterminate(_)) => sleep(get_retry_delay(attempt_index)).await,
                Err(error) => return Err(error),
                Ok(_) => {}
            }
        }
        Err(GithubError::Indeterminate("the hook still exists after the delete request".into()))
    }
}
