//! Recovery of missed events. GitHub never retries, so this module finds deliveries that the relay
//! did not accept and requests redelivery.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use hookrelay_api_types::{HookReport, HookState};
use hookrelay_engine::{Clock, WebhookIntake};
use hookrelay_model::Time;
use hookrelay_registry::Registry;
use hookrelay_store::Store;

use crate::{
    client::hooks::HookDelivery,
    error::{GithubError, build_conflict_error},
    hook_sync::HookContext,
    ping::Pinger,
    poll_backoff::PollBackoff,
};

/// Metadata key prefix for the time, by GitHub's clock, up to which a hook's deliveries need no
/// recovery.
const WATERMARK_KEY_PREFIX: &str = "github-settled:";
/// A delivery can appear in GitHub's list after later ones.
const LOOKBACK_MARGIN: Duration = Duration::from_mins(30);
/// GitHub keeps deliveries for 3 days and Enterprise Server for 7, which is also the deduplication
/// window.
const MAX_RECOVERY_AGE: Duration = Duration::from_hours(7 * 24 - 1);
/// Background recovery skips an event after this many attempts, if it keeps failing while pings
/// succeed.
const MAX_AUTOMATIC_ATTEMPTS: usize = 5;
const CLOCK_SKEW_MARGIN: Duration = Duration::from_mins(1);

/// A summary of GitHub's delivery attempts for one event.
struct EventAttempts {
    first_attempt: HookDelivery,
    attempt_count: usize,
    /// GitHub received a success response, though not necessarily from this relay.
    has_success: bool,
    /// The source was disabled and discarded the event intentionally.
    was_discarded: bool,
}

/// `missing_count` events were requested but did not arrive. `rejected_events` has each event whose
/// redelivery GitHub rejected, with the error message.
fn describe_unrecovered_events(
    missing_count: usize,
    rejected_events: &[(EventAttempts, String)],
) -> Option<String> {
    let rejection = rejected_events.first().map(|(event, message)| {
        format!(
            "GitHub rejected the redelivery of {} event(s), starting with {}: {message}",
            rejected_events.len(),
            event.first_attempt.guid
        )
    });
    let timeout = (missing_count > 0).then(|| {
        format!(
            "{missing_count} event(s) have not arrived yet; the hook's Recent Deliveries on GitHub \
             show why, such as a body over `max_body`"
        )
    });
    rejection.into_iter().chain(timeout).reduce(|first, second| format!("{first}. {second}"))
}

pub(crate) struct EventRecovery {
    pub store: Store,
    pub clock: Clock,
    pub registry: Registry,
    pub hook_intake: Arc<WebhookIntake>,
    pub pinger: Arc<Pinger>,
}

impl EventRecovery {
    /// Requests redelivery of the events that the relay missed. With `is_full_scan`, ignores the
    /// watermark and `MAX_AUTOMATIC_ATTEMPTS`.
    pub(crate) async fn recover_missed_events(
        &self,
        context: &HookContext<'_>,
        is_full_scan: bool,
    ) -> Result<HookReport, GithubError> {
        let HookContext { client, desired_hook, binding, .. } = context;
        let hook_id = binding.hook_id.ok_or_else(|| {
            build_conflict_error(
                "the source's hook is not installed yet; run `hookrelay github sync`".into(),
            )
        })?;
        if self
            .registry
            .snapshot()
            .get_source(desired_hook.source_id)
            .is_none_or(|source| !source.config.is_enabled)
        {
            return Ok(context
                .build_report()
                .with_problem(HookState::Skipped, "the source is disabled"));
        }
        let watermark_key =
            format!("{WATERMARK_KEY_PREFIX}{}:{hook_id}:", desired_hook.source_id.0);
        let watermark = self
            .store
            .metadata()
            .list_metadata_by_prefix(&watermark_key)
            .await?
            .remove("")
            .filter(|_| !is_full_scan);
        let watermark = watermark.and_then(|time| time.parse().ok()).unwrap_or_default();
        let lower_bounds = [
            (binding.managed_since, CLOCK_SKEW_MARGIN),
            (watermark, LOOKBACK_MARGIN),
            (self.clock.now(), MAX_RECOVERY_AGE),
        ];
        let lower_bounds = lower_bounds.map(|(time, margin)| time.saturating_sub(margin));
        let start_time = lower_bounds.into_iter().max().unwrap_or_default();

        let (mut missed_events, newest_delivery_at) =
            self.find_missed_events(context, hook_id, start_time).await?;
        missed_events.retain(|event| is_full_scan || event.attempt_count < MAX_AUTOMATIC_ATTEMPTS);
        let (mut report, mut rejected_events) = (context.build_report(), Vec::new());
        if !missed_events.is_empty() {
            // Ping first: if the relay is unreachable, redelivery requests would only consume the
            // rate limit.
            self.pinger.verify_with_ping(client, desired_hook, hook_id).await?;
            for event in std::mem::take(&mut missed_events) {
                match client.request_redelivery(hook_id, event.first_attempt.id).await {
                    Ok(()) => missed_events.push(event),
                    // These statuses concern one delivery, not the credentials or the hook.
                    Err(GithubError::Rejected { status: 400 | 404 | 422, message }) => {
                        rejected_events.push((event, message))
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        let requested_count = missed_events.len();
        if requested_count > 0 {
            let mut backoff = PollBackoff::start();
            while !missed_events.is_empty() && backoff.wait_for_next_poll().await {
                missed_events = self.retain_missed_events(context, hook_id, missed_events).await?;
            }
            report.recovered = requested_count - missed_events.len();
            report = report.with_changes(
                HookState::Changed,
                [format!("ask for {requested_count} missed event(s) again")],
            );
        }
        let oldest_missed_at = missed_events
            .iter()
            .chain(rejected_events.iter().map(|(event, _)| event))
            .map(|event| event.first_attempt.delivered_at)
            .min();
        if let Some(watermark) = oldest_missed_at.or(newest_delivery_at) {
            self.store.metadata().set_metadata(&watermark_key, &watermark.to_string()).await?;
        }
        Ok(match describe_unrecovered_events(missed_events.len(), &rejected_events) {
            Some(problem) => report.with_problem(HookState::Failed, problem),
            None => report,
        })
    }

    /// Returns the missed events since `start_time`, oldest first, and the time of the newest
    /// delivery.
    async fn find_missed_events(
        &self,
        context: &HookContext<'_>,
        hook_id: i64,
        start_time: Time,
    ) -> Result<(Vec<EventAttempts>, Option<Time>), GithubError> {
        let (mut cursor, mut newest_delivery_at) =
            (context.client.build_delivery_cursor(hook_id), None);
        let mut events = HashMap::<String, EventAttempts>::new();
        while let Some(mut page) =
            context.client.get_next_page::<Vec<HookDelivery>>(&mut cursor).await?
        {
            newest_delivery_at =
                newest_delivery_at.max(page.iter().map(|delivery| delivery.delivered_at).max());
            let is_last_page = page.iter().any(|delivery| delivery.delivered_at < start_time);
            page.retain(|delivery| delivery.delivered_at >= start_time && delivery.event != "ping");
            let accepted_flags =
                self.get_accepted_flags(context, page.iter()).await?.unwrap_or_default();
            for (index, delivery) in page.into_iter().enumerate() {
                if accepted_flags.get(index) == Some(&true) {
                    continue;
                }
                let later_attempts = events.remove(&delivery.guid);
                let has_later_flag =
                    |flag: fn(&EventAttempts) -> bool| later_attempts.as_ref().is_some_and(flag);
                let event = EventAttempts {
                    attempt_count: 1 + later_attempts
                        .as_ref()
                        .map_or(0, |event| event.attempt_count),
                    has_success: has_later_flag(|event| event.has_success)
                        || delivery.status == "OK",
                    was_discarded: has_later_flag(|event| event.was_discarded)
                        || delivery.status_code == 204,
                    first_attempt: delivery,
                };
                events.insert(event.first_attempt.guid.clone(), event);
            }
            if is_last_page {
                break;
            }
        }
        // The relay's record takes precedence over GitHub's: a proxy may have responded, or a
        // backup may have been restored.
        let has_stored_delivery_ids = self.get_accepted_flags(context, [].iter()).await?.is_some();
        // Before this time, an adopted hook delivered to another receiver.
        let managed_since = context.binding.managed_since;
        let is_missed = |event: &EventAttempts| {
            !event.was_discarded
                && (!event.has_success
                    || has_stored_delivery_ids && event.first_attempt.delivered_at > managed_since)
        };
        let mut missed_events: Vec<_> = events.into_values().filter(is_missed).collect();
        missed_events
            .sort_by_key(|event| (event.first_attempt.delivered_at, event.first_attempt.id));
        Ok((missed_events, newest_delivery_at))
    }

    async fn retain_missed_events(
        &self,
        context: &HookContext<'_>,
        hook_id: i64,
        events: Vec<EventAttempts>,
    ) -> Result<Vec<EventAttempts>, GithubError> {
        let Some(accepted_flags) = self
            .get_accepted_flags(context, events.iter().map(|event| &event.first_attempt))
            .await?
        else {
            let start_time =
                events.first().map_or(Time::NEVER, |event| event.first_attempt.delivered_at);
            let (mut missed_events, _) =
                self.find_missed_events(context, hook_id, start_time).await?;
            let requested_guids: HashSet<_> =
                events.iter().map(|event| &event.first_attempt.guid).collect();
            missed_events.retain(|event| requested_guids.contains(&event.first_attempt.guid));
            return Ok(missed_events);
        };
        Ok(events
            .into_iter()
            .zip(accepted_flags)
            .filter(|(_, is_accepted)| !is_accepted)
            .map(|entry| entry.0)
            .collect())
    }

    /// Returns whether the relay accepted each delivery, or `None` if the source does not store
    /// GitHub's delivery ids.
    async fn get_accepted_flags<'a>(
        &self,
        context: &HookContext<'_>,
        deliveries: impl Iterator<Item = &'a HookDelivery>,
    ) -> Result<Option<Vec<bool>>, GithubError> {
        let delivery_guids: Vec<_> = deliveries.map(|delivery| &*delivery.guid).collect();
        Ok(self
            .hook_intake
            .check_provider_event_ids_accepted(context.desired_hook.source_id, &delivery_guids)
            .await?)
    }
}
