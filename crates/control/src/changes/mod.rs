//! Changes. Each can be previewed and applied, and applying it records a receipt.
//!
//! To add a change, add a [`Change`] variant with a match arm in `check_grants`, `compute_preview`
//! and `execute_change`. If it writes records, add an [`Edit`] variant instead, or an
//! [`EditExtension`](crate::EditExtension) in another crate. Plans then support it automatically.

pub(crate) mod acknowledge;
pub(crate) mod apply_options;
pub(crate) mod deliveries;
pub(crate) mod edit;
pub(crate) mod erase;
pub(crate) mod pauses;
pub(crate) mod plans;
pub(crate) mod receipts;
pub(crate) mod record_editor;
pub(crate) mod system;
#[cfg(test)]
mod tests;
pub(crate) mod write_only;

use std::sync::Arc;

use hookrelay_api_types::{AcknowledgementInput, Credentials, Preview, Receipt, ReplayOptions};
use hookrelay_engine::Clock;
use hookrelay_model::{Grant, IdGenerator, Secret};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{
    acknowledge::Acknowledgements,
    apply_options::{ApplyOptions, build_stale_plan_error},
    deliveries::{DeliveryChanges, DeliverySelector},
    edit::Edit,
    erase::{EventSelector, PayloadEraser},
    pauses::{PauseTarget, Pauses},
    receipts::build_receipt,
    record_editor::RecordEditor,
    write_only::{WriteOnly, strip_write_only},
};
use crate::{
    authorization::principal::Principal, detached::run_detached,
    diagnostics::rejected_requests::RejectedRequests, error::Error, seed::Seed,
};

/// Stored as JSON in plans. Receipts store the same JSON without the [`WriteOnly`] fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Change {
    /// Sends dead or delivered deliveries again, with the current templates and secrets.
    Replay {
        #[serde(flatten)]
        selector: DeliverySelector,
        /// A corrected secret, for deliveries of `/ingest`.
        secret: Option<WriteOnly<String>>,
        #[serde(flatten)]
        options: ReplayOptions,
    },
    /// Marks pending deliveries as dead, so that they can still be replayed.
    Cancel {
        #[serde(flatten)]
        selector: DeliverySelector,
    },
    /// Holds the deliveries of a source or sink. They are stored but not sent.
    Pause {
        #[serde(flatten)]
        selector: PauseTarget,
    },
    Resume {
        #[serde(flatten)]
        selector: PauseTarget,
    },
    /// Marks dead deliveries as needing no more attention.
    Acknowledge {
        #[serde(flatten)]
        selector: DeliverySelector,
        #[serde(flatten)]
        acknowledgement: AcknowledgementInput,
    },
    AcknowledgeSignal {
        signal: String,
        #[serde(flatten)]
        acknowledgement: AcknowledgementInput,
    },
    /// Verifies the rejected requests of `source` (default: all sources) again, and accepts those
    /// that now pass.
    VerifyAgain {
        source: Option<String>,
        /// Deliver a request even if it would arrive after a later event with its order key.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        force: bool,
    },
    /// Permanently removes payloads.
    Erase {
        #[serde(flatten)]
        selector: EventSelector,
    },
    /// Must be the last variant: it is untagged because [`Edit`] has its own `kind` tag.
    #[serde(untagged)]
    Edit(Edit),
}

impl From<Edit> for Change {
    fn from(edit: Edit) -> Self {
        Self::Edit(edit)
    }
}

/// A preview, plus the data needed to store it as a plan.
struct PreviewResult {
    preview: Preview,
    /// Changes whenever the state that the change depends on changes.
    fingerprint: String,
    credentials: Vec<Credentials>,
}

impl Change {
    fn to_redacted_json(&self) -> Value {
        let mut change_json = json!(self);
        strip_write_only(&mut change_json);
        change_json
    }
}

/// Checks the grants of a change, and passes it to the component that previews or applies it.
pub struct Changes {
    pub(crate) clock: Clock,
    pub(crate) id_generator: Arc<IdGenerator>,
    pub(crate) rejected_requests: Arc<RejectedRequests>,
    pub(crate) delivery_changes: Arc<DeliveryChanges>,
    pub(crate) acknowledgements: Arc<Acknowledgements>,
    pub(crate) payload_eraser: Arc<PayloadEraser>,
    pub(crate) pauses: Arc<Pauses>,
    pub(crate) record_editor: Arc<RecordEditor>,
}

impl Changes {
    /// Returns the predicted result of `change`, or the error that [`Self::apply_change`] would
    /// return. Writes nothing.
    pub async fn preview_change(
        &self,
        principal: &Principal,
        change: Change,
    ) -> Result<Preview, Error> {
        Ok(self.compute_preview(principal, &change, &Seed::new()?).await?.preview)
    }

    /// Applies `change` and returns its receipt. Runs to completion even if the client disconnects.
    pub async fn apply_change(
        self: &Arc<Self>,
        principal: &Principal,
        change: Change,
    ) -> Result<Receipt, Error> {
        self.apply_with_options(
            principal,
            change,
            ApplyOptions { seed: Seed::new()?, plan_id_and_fingerprint: None },
        )
        .await
    }

    fn check_grants(&self, principal: &Principal, change: &Change) -> Result<(), Error> {
        match change {
            Change::Replay { secret: Some(_), .. } => {
                principal.require_grant(Grant::Retry).and(principal.require_grant(Grant::Send))
            }
            Change::Replay { .. } | Change::Cancel { .. } => principal.require_grant(Grant::Retry),
            Change::Pause { selector } | Change::Resume { selector } => {
                let (kind, name) = selector.as_parts();
                principal.require_grant(Grant::Configure).and(principal.require_access(kind, name))
            }
            Change::Acknowledge { .. } | Change::AcknowledgeSignal { .. } => {
                principal.require_grant(Grant::Resolve)
            }
            Change::VerifyAgain { .. } => principal.require_grant(Grant::Retry),
            Change::Erase { .. } => principal.require_grant(Grant::Admin),
            Change::Edit(edit) => self.record_editor.check_grants(principal, edit),
        }
    }

    async fn compute_preview(
        &self,
        principal: &Principal,
        change: &Change,
        seed: &Seed,
    ) -> Result<PreviewResult, Error> {
        self.check_grants(principal, change)?;
        let (mut fingerprint, mut effects, mut credentials) = Default::default();
        let mut out_of_order_count = None;
        let count = match change {
            Change::Replay { selector, secret, options } => {
                let selection = (self.delivery_changes)
                    .select_for_replay(principal, selector, *options, secret.is_some())
                    .await?;
                out_of_order_count = Some(selection.out_of_order_count);
                self.delivery_changes.count_selected(selection.filters, &mut fingerprint).await?
            }
            Change::Cancel { selector } => {
                self.delivery_changes
                    .count_selected(
                        self.delivery_changes.build_cancel_filters(principal, selector).await?,
                        &mut fingerprint,
                    )
                    .await?
            }
            Change::Pause { selector } | Change::Resume { selector } => {
                fingerprint = self.pauses.find_target_id(selector).await?.to_string();
                1
            }
            Change::Acknowledge { selector, acknowledgement } => {
                self.delivery_changes
                    .count_selected(
                        self.acknowledgements
                            .build_acknowledgement_filters(principal, selector, acknowledgement)
                            .await?,
                        &mut fingerprint,
                    )
                    .await?
            }
            Change::AcknowledgeSignal { signal, acknowledgement } => {
                fingerprint = self
                    .acknowledgements
                    .find_signal_to_acknowledge(principal, signal, acknowledgement)
                    .await?
                    .last_seen
                    .to_string();
                1
            }
            Change::VerifyAgain { source, force } => {
                let counts = self
                    .rejected_requests
                    .reverify_rejected_requests(principal, source.as_deref(), *force, None)
                    .await?;
                out_of_order_count = Some(counts.out_of_order_count);
                counts.passed_count
            }
            Change::Erase { selector } => {
                self.payload_eraser.count_erasable_events(principal, selector).await?
            }
            Change::Edit(edit) => {
                let draft = self.record_editor.build_draft(principal, edit, seed).await?;
                (fingerprint, effects, credentials) =
                    (draft.compute_fingerprint(), draft.effects, draft.credentials);
                effects.len() as u64
            }
        };
        if fingerprint.is_empty() {
            fingerprint = count.to_string();
        }
        let preview =
            Preview { change: change.to_redacted_json(), count, out_of_order_count, effects };
        Ok(PreviewResult { preview, fingerprint, credentials })
    }

    async fn apply_with_options(
        self: &Arc<Self>,
        principal: &Principal,
        change: Change,
        options: ApplyOptions,
    ) -> Result<Receipt, Error> {
        self.check_grants(principal, &change)?;
        // An edit checks its fingerprint in `commit_edit` instead.
        if let Some((_, fingerprint)) =
            options.plan_id_and_fingerprint.as_ref().filter(|_| !matches!(change, Change::Edit(_)))
        {
            let current_preview = self.compute_preview(principal, &change, &options.seed).await;
            if current_preview.map_err(|error| options.map_stale_error(error))?.fingerprint
                != *fingerprint
            {
                return Err(build_stale_plan_error());
            }
        }
        let (changes, principal) = (self.clone(), principal.clone());
        run_detached(async move { changes.execute_change(&principal, change, options).await }).await
    }

    async fn execute_change(
        &self,
        principal: &Principal,
        change: Change,
        options: ApplyOptions,
    ) -> Result<Receipt, Error> {
        let mut stored_receipt = hookrelay_store::Receipt {
            row_id: self.id_generator.next_event_id(self.clock.now_micros(), 1).row_id,
            applied_at: self.clock.now(),
            principal: principal.name.clone(),
            change_json: change.to_redacted_json().to_string(),
            effects_json: "[]".into(),
            plan_id: options.plan_id_and_fingerprint.as_ref().map(|(plan_id, _)| plan_id.clone()),
        };
        let (mut credentials, mut out_of_order_count) = (Vec::new(), None);
        let count = match &change {
            Change::Replay { selector, secret, options } => {
                let selection = (self.delivery_changes)
                    .select_for_replay(principal, selector, *options, secret.is_some())
                    .await?;
                out_of_order_count = Some(selection.out_of_order_count);
                let secret = secret.as_ref().map(|secret| Secret::new(&secret.value));
                self.delivery_changes
                    .replay_deliveries(selector, selection, secret.as_ref(), &stored_receipt)
                    .await?
            }
            Change::Cancel { selector } => {
                self.delivery_changes
                    .cancel_deliveries(principal, selector, &stored_receipt)
                    .await?
            }
            Change::Pause { selector } | Change::Resume { selector } => {
                let is_paused = matches!(change, Change::Pause { .. });
                self.pauses.set_paused(selector, is_paused, &stored_receipt).await.map(|()| 1)?
            }
            Change::Acknowledge { selector, acknowledgement } => {
                self.acknowledgements
                    .acknowledge_deliveries(principal, selector, acknowledgement, &stored_receipt)
                    .await?
            }
            Change::AcknowledgeSignal { signal, acknowledgement } => {
                self.acknowledgements
                    .acknowledge_signal(principal, signal, acknowledgement, &stored_receipt)
                    .await?
            }
            Change::VerifyAgain { source, force } => {
                let counts = self
                    .rejected_requests
                    .reverify_rejected_requests(
                        principal,
                        source.as_deref(),
                        *force,
                        Some(&stored_receipt),
                    )
                    .await?;
                out_of_order_count = Some(counts.out_of_order_count);
                counts.passed_count
            }
            Change::Erase { selector } => {
                self.payload_eraser.erase_payloads(principal, selector, &stored_receipt).await?
            }
            Change::Edit(edit) => {
                let count;
                (count, credentials) = self
                    .record_editor
                    .commit_edit(principal, edit, &options, &mut stored_receipt)
                    .await?;
                count
            }
        };
        let receipt =
            Receipt { credentials, out_of_order_count, ..build_receipt((stored_receipt, count)) };
        let Receipt { id, change, applied_by: principal, .. } = &receipt;
        tracing::info!(receipt = id, caller = principal, %change, count, "applied a change");
        Ok(receipt)
    }
}
