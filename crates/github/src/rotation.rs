//! Rotation of a hook's secret or slug. The relay accepts both values, updates GitHub, verifies the
//! new value with a ping, and removes the old value once no event that uses it can be in flight.

use std::{sync::Arc, time::Duration};

use hookrelay_api_types::{CredentialKind, HookReport, HookState};
use hookrelay_control::{Changes, Edit, Error, Principal};
use hookrelay_engine::{Clock, DefinitionSync, RotationUsageLog};
use hookrelay_registry::Registry;
use hookrelay_store::Store;

use crate::{
    desired_state::DesiredHook,
    edits::{GithubEdit, build_source_ref},
    error::{GithubError, build_conflict_error},
    hook_sync::{HookContext, HookSync},
    ping::Pinger,
    records::{OVERLAP_RECORD_KIND, RotationOverlap, iter_records},
};

/// GitHub may deliver an event minutes after it happened.
const DEFAULT_OVERLAP: Duration = Duration::from_mins(15);

pub(crate) struct Rotations {
    pub store: Store,
    pub clock: Clock,
    pub registry: Registry,
    pub definition_sync: Arc<DefinitionSync>,
    pub rotation_usage: Arc<RotationUsageLog>,
    pub changes: Arc<Changes>,
    pub pinger: Arc<Pinger>,
    pub hook_sync: Arc<HookSync>,
}

impl Rotations {
    /// Rotates `credentials`. Resumes a rotation that is in progress, so a second run does not
    /// generate a third secret.
    pub(crate) async fn rotate_hook(
        &self,
        context: &mut HookContext<'_>,
        credentials: &[CredentialKind],
        overlap: Option<Duration>,
    ) -> Result<HookReport, GithubError> {
        let (principal, source_name) =
            (context.principal, context.desired_hook.source_name.clone());
        let hooks = context.client.list_hooks().await?;
        let mut changes = Vec::new();
        for credential in
            CredentialKind::ALL.into_iter().filter(|credential| credentials.contains(credential))
        {
            if !context.desired_hook.rotating_credentials.contains(&credential) {
                let edit = Edit::Rotate {
                    target: build_source_ref(&source_name),
                    credential,
                    secret: None,
                };
                self.changes.apply_change(principal, edit.into()).await?;
                changes.push(format!("generate a {credential}"));
            }
        }
        context.desired_hook = DesiredHook::from_snapshot(
            &*self.definition_sync.load_latest_snapshot().await?,
            &source_name,
        )?;
        let mut report = self.hook_sync.sync_hook(context, hooks).await?;
        changes.append(&mut report.changes);
        let hook_id = context
            .binding
            .hook_id
            .ok_or_else(|| build_conflict_error("the hook is not installed".into()))?;
        self.pinger
            .verify_with_ping(&context.client, &context.desired_hook, hook_id)
            .await
            .map_err(|error| match error {
                GithubError::Rejected { .. } => GithubError::rejected(format!(
                    "{error}. The old and new credentials both stay valid"
                )),
                other => other,
            })?;
        let (started_at, idle_period) = (self.clock.now(), overlap.unwrap_or(DEFAULT_OVERLAP));
        let overlap = RotationOverlap {
            started_at,
            idle_period,
            credential_fingerprint: context.desired_hook.credential_fingerprint.clone(),
        }
        .into();
        self.changes
            .apply_change(
                principal,
                GithubEdit::StartOverlap { source: source_name, overlap }.into(),
            )
            .await?;
        changes.push(format!("drop the old one after {}", started_at + idle_period));
        Ok(report.with_changes(HookState::Changed, changes))
    }

    pub(crate) async fn finish_due_rotations(&self, principal: &Principal) -> Result<(), Error> {
        let (snapshot, now) = (self.registry.snapshot(), self.clock.now());
        let overlaps = iter_records::<RotationOverlap>(&snapshot, OVERLAP_RECORD_KIND);
        let due_overlaps: Vec<_> = overlaps
            .filter(|(_, overlap)| overlap.started_at + overlap.idle_period <= now)
            .collect();
        if due_overlaps.is_empty() || !self.store.is_leader().await? {
            return Ok(());
        }
        let old_credential_use_times = self.rotation_usage.get_old_value_uses().await?;
        for (source_id, RotationOverlap { idle_period, .. }) in due_overlaps {
            let last_use_times = CredentialKind::ALL.map(|credential| {
                old_credential_use_times.get(&format!("{source_id}:{}", credential.setting_key()))
            });
            if last_use_times.into_iter().flatten().all(|used_at| *used_at + idle_period <= now) {
                self.changes
                    .apply_change(
                        principal,
                        GithubEdit::EndOverlap { id: source_id.parse().unwrap_or(0) }.into(),
                    )
                    .await?;
            }
        }
        Ok(())
    }
}
