//! Verifies a hook with GitHub's ping event.

use std::sync::Arc;

use hookrelay_engine::WebhookIntake;
use http::Method;
use tokio::time::sleep;

use crate::{
    client::{Client, MAX_ATTEMPTS, get_retry_delay, hooks::HookDelivery},
    desired_state::DesiredHook,
    error::GithubError,
    poll_backoff::PollBackoff,
};

pub(crate) struct Pinger {
    pub hook_intake: Arc<WebhookIntake>,
}

impl Pinger {
    /// Requests a ping from GitHub and waits until this relay has accepted it.
    pub(crate) async fn verify_with_ping(
        &self,
        client: &Client,
        desired_hook: &DesiredHook,
        hook_id: i64,
    ) -> Result<(), GithubError> {
        let first_page = client
            .get_next_page::<Vec<HookDelivery>>(&mut client.build_delivery_cursor(hook_id))
            .await?;
        let last_delivery_id =
            first_page.iter().flatten().map(|delivery| delivery.id).max().unwrap_or(0);
        let path = format!("{}/pings", client.build_hook_path(hook_id));
        for attempt_number in 1.. {
            match client.send_write(Method::POST, &path, None).await {
                Err(GithubError::Indeterminate(_)) if attempt_number < MAX_ATTEMPTS => {
                    sleep(get_retry_delay(attempt_number - 1)).await
                }
                result => {
                    result?;
                    break;
                }
            }
        }
        let mut backoff = PollBackoff::start();
        while backoff.wait_for_next_poll().await {
            let Some(ping) = find_ping(client, hook_id, last_delivery_id).await? else { continue };
            let accepted_flags = self
                .hook_intake
                .check_provider_event_ids_accepted(desired_hook.source_id, &[&ping.guid])
                .await?;
            let reason = match ping.status_code {
                204 => "the source is disabled".into(),
                200..300 if accepted_flags.is_none_or(|flags| flags == [true]) => return Ok(()),
                200..300 => "a server other than this relay responded; check `public_url`".into(),
                401 => {
                    "the hook has a different secret; run `hookrelay github sync --force`".into()
                }
                status_code => format!(
                    "GitHub reports `{}` ({status_code}); check that it can reach `public_url`",
                    ping.status.chars().take(100).collect::<String>()
                ),
            };
            return Err(GithubError::rejected(format!("a ping was not accepted: {reason}")));
        }
        Err(GithubError::rejected("GitHub has not sent the ping yet; try again shortly"))
    }
}

/// Returns the newest ping after `last_delivery_id`. On a busy hook, it may not be on the first
/// page.
async fn find_ping(
    client: &Client,
    hook_id: i64,
    last_delivery_id: i64,
) -> Result<Option<HookDelivery>, GithubError> {
    let mut cursor = client.build_delivery_cursor(hook_id);
    while let Some(page) = client.get_next_page::<Vec<HookDelivery>>(&mut cursor).await? {
        let is_last_page = page.iter().any(|delivery| delivery.id <= last_delivery_id);
        let ping = page
            .into_iter()
            .find(|delivery| delivery.id > last_delivery_id && delivery.event == "ping");
        if ping.is_some() || is_last_page {
            return Ok(ping);
        }
    }
    Ok(None)
}
