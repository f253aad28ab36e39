//! Drafts an edit on the latest snapshot, and commits it atomically as the next revision.

use std::sync::Arc;

use hookrelay_api_types::Credentials;
use hookrelay_engine::{Clock, DefinitionSync};
use hookrelay_model::{Grant, ValidationError};
use hookrelay_registry::Keyring;
use hookrelay_store::{Store, StoreError};
use serde_json::json;

use super::{
    apply_options::{ApplyOptions, build_stale_plan_error},
    edit::Edit,
};
use crate::{
    authorization::principal::Principal,
    definitions::{
        credentials::reveal_credentials,
        lifecycle::{
            finalise_definition, rename_definition, restore_definition, retire_definition,
        },
        manifest::{create_default_definitions, reconcile_manifest},
        rotation::{finish_rotation, rotate_credential},
        routes::validate_routes,
        settings::WriteMode,
        upsert::{DefinitionInput, upsert_definition},
    },
    draft::{
        Draft,
        extension::{EditExtension, ExtensionEdit},
    },
    error::Error,
    seed::Seed,
    tokens::edits::{apply_file_renames, create_token, revoke_token, rotate_token},
};

/// Limit on commit attempts when another node commits a revision first.
const MAX_COMMIT_ATTEMPTS: u32 = 20;

pub(crate) struct RecordEditor {
    pub store: Store,
    pub clock: Clock,
    pub keyring: Arc<Keyring>,
    pub definition_sync: Arc<DefinitionSync>,
    pub extensions: Vec<Box<dyn EditExtension>>,
    /// Serializes edits on this node, so that only edits from other nodes cause revision conflicts.
    pub edit_lock: tokio::sync::Mutex<()>,
}

impl RecordEditor {
    /// Checks the minimum grants. Drafting may require more, depending on the settings.
    pub(crate) fn check_grants(&self, principal: &Principal, edit: &Edit) -> Result<(), Error> {
        match edit {
            Edit::Upsert { mode: WriteMode::Replace | WriteMode::Patch, .. }
            | Edit::Manifest { .. } => {
                principal.require_any_grant(Grant::Configure, &[Grant::Provision])
            }
            Edit::Upsert { .. }
            | Edit::Rename { .. }
            | Edit::Rotate { .. }
            | Edit::FinishRotation { .. }
            | Edit::Retire(_)
            | Edit::Restore(_)
            | Edit::Finalise(_) => principal.require_grant(Grant::Provision),
            Edit::Extension(edit) => {
                principal.require_grant(self.find_extension(edit)?.required_grant())
            }
            Edit::Reveal(_) => principal.require_grant(Grant::Custody),
            Edit::FirstStart
            | Edit::FollowRenames
            | Edit::CreateToken { .. }
            | Edit::RotateToken { .. }
            | Edit::RevokeToken { .. } => principal.require_grant(Grant::Admin),
        }
    }

    pub(crate) async fn build_draft<'a>(
        &'a self,
        principal: &'a Principal,
        edit: &Edit,
        seed: &'a Seed,
    ) -> Result<Draft<'a>, Error> {
        let snapshot = self.definition_sync.load_latest_snapshot().await?;
        let mut draft =
            Draft::new(&self.store, &self.extensions, principal, seed, snapshot, self.clock.now());
        match edit {
            Edit::Upsert { target, mode, settings, generate } => {
                let input = DefinitionInput { mode: *mode, settings: &settings.value, generate };
                upsert_definition(&mut draft, target, input).await?;
            }
            Edit::Rename { target, new_name } => {
                rename_definition(&mut draft, target, new_name.trim())?
            }
            Edit::Rotate { target, credential, secret } => {
                rotate_credential(
                    &mut draft,
                    target,
                    *credential,
                    secret.as_ref().map(|secret| &*secret.value),
                )?;
            }
            Edit::FinishRotation { target, credential } => {
                finish_rotation(&mut draft, target, *credential)?
            }
            Edit::Retire(target) => retire_definition(&mut draft, target)?,
            Edit::Restore(target) => restore_definition(&mut draft, target)?,
            Edit::Finalise(target) => finalise_definition(&mut draft, target).await?,
            Edit::Reveal(target) => reveal_credentials(&mut draft, target)?,
            Edit::Manifest { manifest, prune } => {
                reconcile_manifest(&mut draft, &manifest.value, *prune).await?
            }
            Edit::Extension(edit) => {
                self.find_extension(edit)?.stage_edit(&mut draft, edit).await?
            }
            Edit::FirstStart => create_default_definitions(&mut draft).await?,
            Edit::FollowRenames => apply_file_renames(&mut draft).await?,
            Edit::CreateToken { token } => create_token(&mut draft, token)?,
            Edit::RotateToken { name, overlap } => {
                rotate_token(&mut draft, name, overlap.as_deref())?
            }
            Edit::RevokeToken { name } => revoke_token(&mut draft, name)?,
        }
        validate_routes(&draft)?;
        Ok(draft)
    }

    /// Commits `edit` and sets `receipt.effects`. Returns the effect count and the new credentials.
    pub(crate) async fn commit_edit(
        &self,
        principal: &Principal,
        edit: &Edit,
        options: &ApplyOptions,
        receipt: &mut hookrelay_store::Receipt,
    ) -> Result<(u64, Vec<Credentials>), Error> {
        let _edit_guard = self.edit_lock.lock().await;
        for _ in 0..MAX_COMMIT_ATTEMPTS {
            let draft = self.build_draft(principal, edit, &options.seed).await;
            let draft = draft.map_err(|error| options.map_stale_error(error))?;
            if options
                .plan_id_and_fingerprint
                .as_ref()
                .is_some_and(|(_, fingerprint)| *fingerprint != draft.compute_fingerprint())
            {
                return Err(build_stale_plan_error());
            }
            receipt.effects_json = json!(draft.effects).to_string();
            let (store, effect_count) = (&self.store, draft.effects.len() as u64);
            let write_result = match draft.build_revision(&self.keyring)? {
                Some(revision) => {
                    store.records().commit_revision(&revision, receipt, effect_count).await
                }
                None => store.receipts().upsert_receipt(receipt, effect_count).await,
            };
            // Reload in either case, because a write that returned an error may still have
            // committed. If the reload fails, the next poll picks up the revision.
            self.definition_sync.notify_revision_written().await.ok();
            match write_result {
                Err(StoreError::Rejected(_)) => continue,
                write_result => {
                    return Ok(write_result.map(|()| (effect_count, draft.credentials))?);
                }
            }
        }
        Err(Error::Conflict(format!(
            "revision conflict after {MAX_COMMIT_ATTEMPTS} attempts because of concurrent changes; retry the request"
        )))
    }

    fn find_extension(&self, edit: &ExtensionEdit) -> Result<&dyn EditExtension, ValidationError> {
        let mut extensions = self.extensions.iter().map(Box::as_ref);
        extensions
            .find(|extension| extension.kind() == edit.kind)
            .ok_or_else(|| ValidationError::new(format!("unknown kind of change `{}`", edit.kind)))
    }
}
