//! The edits that write GitHub records, and the extension that stages them on a draft.

use hookrelay_api_types::{Action, CredentialKind, Effect, Manifest, ResourceKind};
use hookrelay_control::{
    Change, DefinitionKind, DefinitionRef, Draft, Edit, EditExtension, Error, ExtensionEdit,
    StageFuture, WriteOnly, finalise_definition, finish_rotation, reconcile_manifest,
    retire_definition,
};
use hookrelay_model::{Grant, SourceId, ValidationError};
use hookrelay_registry::Definition;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    desired_state::{HookUrlMatcher, compute_credential_fingerprint},
    records::{
        ACCOUNT_RECORD_KIND, Account, BINDING_RECORD_KIND, HookBinding, ORPHAN_RECORD_KIND,
        OVERLAP_RECORD_KIND, OrphanedHook, RotationOverlap, find_account, has_stored_account,
    },
};

const EDIT_KIND: &str = "github";
/// The field of an extension edit that holds the [`GithubEdit`].
const EDIT_FIELD: &str = "step";

/// A change to the stored GitHub records.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "to", rename_all = "kebab-case")]
pub enum GithubEdit {
    #[serde(rename = "set-account")]
    Account {
        name: String,
        account: Option<WriteOnly<Account>>,
    },
    /// Stores the binding, and also the source if `settings` is set.
    #[serde(rename = "link")]
    Bind {
        source: String,
        settings: Option<WriteOnly<Map<String, Value>>>,
        #[serde(rename = "link")]
        binding: WriteOnly<HookBinding>,
    },
    #[serde(rename = "unlink")]
    Unbind {
        source: String,
        #[serde(rename = "then")]
        source_action: SourceAction,
    },
    #[serde(rename = "overlap")]
    StartOverlap {
        source: String,
        overlap: WriteOnly<RotationOverlap>,
    },
    EndOverlap {
        id: i64,
    },
    #[serde(rename = "forget-leftover")]
    ForgetOrphan {
        key: String,
    },
}

/// What to do with a source when its binding is removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceAction {
    Keep,
    Retire,
    /// Retire and finalise it. For a source that was just created and that no provider uses.
    Discard,
}

impl From<GithubEdit> for Change {
    fn from(edit: GithubEdit) -> Self {
        let fields = Map::from_iter([(EDIT_FIELD.into(), json!(edit))]);
        Edit::Extension(ExtensionEdit { kind: EDIT_KIND.into(), fields }).into()
    }
}

/// Must be passed to `Control::new`, so that the changes of this crate can be applied.
pub struct GithubExtension;

impl EditExtension for GithubExtension {
    fn kind(&self) -> &'static str {
        EDIT_KIND
    }

    fn required_grant(&self) -> Grant {
        Grant::Provision
    }

    fn stage_edit<'a>(&self, draft: &'a mut Draft<'_>, edit: &'a ExtensionEdit) -> StageFuture<'a> {
        Box::pin(async move {
            // The parser's error is dropped, because it may quote a secret.
            let edit =
                edit.fields.get(EDIT_FIELD).and_then(|edit| GithubEdit::deserialize(edit).ok());
            let edit = edit.ok_or_else(|| {
                ValidationError::new("not a GitHub edit").prepend_path(EDIT_FIELD)
            })?;
            stage_github_edit(draft, &edit).await
        })
    }

    fn check_rotation_can_finish(
        &self,
        draft: &Draft<'_>,
        source_id: i64,
        source: &Definition,
    ) -> Result<(), Error> {
        require_current_hook_credentials(draft, source_id, source)
    }

    fn stage_source_removal(
        &self,
        draft: &mut Draft<'_>,
        source_id: i64,
        source_name: &str,
    ) -> Option<String> {
        mark_hook_orphaned(draft, source_id, source_name)
    }
}

pub(crate) fn build_source_ref(source_name: &str) -> DefinitionRef {
    DefinitionRef { kind: DefinitionKind::Source, name: source_name.into(), revision: None }
}

async fn stage_github_edit(draft: &mut Draft<'_>, edit: &GithubEdit) -> Result<(), Error> {
    match edit {
        GithubEdit::Account { name, account } => {
            set_account(draft, name, account.as_ref().map(|account| &account.value))?;
        }
        GithubEdit::Bind { source, settings, binding } => {
            if let Some(settings) = settings {
                let sources = Map::from_iter([(source.clone(), settings.value.clone().into())]);
                reconcile_manifest(draft, &Manifest { sources, ..Manifest::default() }, false)
                    .await?;
            }
            set_binding(draft, source, Some(&binding.value))?;
        }
        GithubEdit::Unbind { source, source_action } => {
            set_binding(draft, source, None)?;
            if *source_action != SourceAction::Keep {
                retire_definition(draft, &build_source_ref(source))?;
            }
            if *source_action == SourceAction::Discard {
                finalise_definition(draft, &build_source_ref(source)).await?;
            }
        }
        GithubEdit::StartOverlap { source, overlap } => {
            let (source_id, _) = draft.load_for_edit(&build_source_ref(source))?;
            draft.set_record(
                OVERLAP_RECORD_KIND,
                &source_id.to_string(),
                Some(json!(overlap.value)),
            );
        }
        GithubEdit::EndOverlap { id } => end_overlap(draft, *id)?,
        GithubEdit::ForgetOrphan { key } => draft.set_record(ORPHAN_RECORD_KIND, key, None),
    }
    Ok(())
}

fn get_binding(draft: &Draft<'_>, source_id: i64) -> Option<HookBinding> {
    HookBinding::deserialize(draft.get_record(BINDING_RECORD_KIND, &source_id.to_string())?).ok()
}

fn set_binding(
    draft: &mut Draft<'_>,
    source_name: &str,
    binding: Option<&HookBinding>,
) -> Result<(), Error> {
    draft.principal.require_access(DefinitionKind::Source, source_name)?;
    let source_id =
        draft.find_id(DefinitionKind::Source, source_name).ok_or(Error::NotFound("source"))?;
    let previous_binding = get_binding(draft, source_id);
    let action = match (&previous_binding, binding) {
        (previous_binding, binding) if previous_binding.as_ref() == binding => return Ok(()),
        (None, _) => Action::Create,
        (_, None) => Action::Retire,
        _ => Action::Update,
    };
    let to_effect_fields = |binding: Option<&HookBinding>| {
        let fields = binding
            .map(|binding| [("place", json!(binding.target)), ("hook", json!(binding.hook_id))]);
        fields.into_iter().flatten().map(|(key, value)| (key.into(), value)).collect()
    };
    let (before, after) = (to_effect_fields(previous_binding.as_ref()), to_effect_fields(binding));
    let base_effect = Effect::new(ResourceKind::GithubHook, source_name, action);
    draft.effects.push(Effect { before, after, ..base_effect });
    draft.set_record(
        BINDING_RECORD_KIND,
        &source_id.to_string(),
        binding.map(|binding| json!(binding)),
    );
    Ok(())
}

/// Marks the hook of a source that is being finalised as orphaned. Returns a note for the
/// effect if the source has a hook.
fn mark_hook_orphaned(draft: &mut Draft<'_>, source_id: i64, source_name: &str) -> Option<String> {
    let binding = get_binding(draft, source_id)?;
    let note = match has_stored_account(&draft.snapshot, &binding) {
        true => format!("its hook on {} is deleted", binding.target),
        false => {
            format!("run `hookrelay github sync` to delete its hook on {}", binding.target)
        }
    };
    let (key, url_matcher) = (
        format!("{source_id}:{}", binding.managed_since.0),
        HookUrlMatcher::from_snapshot(&draft.snapshot, SourceId(source_id)),
    );
    draft.set_record(BINDING_RECORD_KIND, &source_id.to_string(), None);
    draft.set_record(
        ORPHAN_RECORD_KIND,
        &key,
        Some(json!(OrphanedHook { source: source_name.into(), binding, url_matcher })),
    );
    Some(note)
}

/// Fails if GitHub does not have the newest secret and slug. Removing one that GitHub still uses
/// would cause its events to be rejected.
fn require_current_hook_credentials(
    draft: &Draft<'_>,
    source_id: i64,
    source: &Definition,
) -> Result<(), Error> {
    let is_outdated = |binding: HookBinding| {
        binding.installed_fingerprint != Some(compute_credential_fingerprint(&source.settings))
    };
    if get_binding(draft, source_id).is_some_and(is_outdated) {
        return Err(Error::Conflict(format!(
            "the GitHub hook of source `{0}` still uses the old secret or slug; run \
                 `hookrelay github sync {0}` first",
            source.name
        )));
    }
    Ok(())
}

fn set_account(
    draft: &mut Draft<'_>,
    name: &str,
    new_account: Option<&Account>,
) -> Result<(), Error> {
    draft.principal.require_unscoped()?;
    let old_account = find_account(&draft.snapshot, name);
    let action = match (&old_account, new_account) {
        (None, None) => return Err(Error::NotFound("GitHub account")),
        (None, Some(_)) => Action::Create,
        (Some(_), Some(_)) => Action::Update,
        (Some(_), None) => Action::Revoke,
    };
    // Otherwise a non-admin could redirect hooks that are installed later, with their secrets,
    // to another server.
    if old_account.is_some_and(|old_account| {
        new_account.is_none_or(|new_account| new_account.server != old_account.server)
    }) {
        draft.principal.require_grant(Grant::Admin)?;
    }
    let mut effect = Effect::new(ResourceKind::GithubAccount, name, action);
    if let Some(Account { server, identity, .. }) = new_account {
        effect
            .after
            .extend([("server".into(), json!(server)), ("identity".into(), json!(identity))]);
    }
    draft.effects.push(effect);
    draft.set_record(ACCOUNT_RECORD_KIND, name, new_account.map(|account| json!(account)));
    Ok(())
}

fn end_overlap(draft: &mut Draft<'_>, source_id: i64) -> Result<(), Error> {
    let key = source_id.to_string();
    let overlap = draft
        .get_record(OVERLAP_RECORD_KIND, &key)
        .and_then(|record| RotationOverlap::deserialize(record).ok());
    draft.set_record(OVERLAP_RECORD_KIND, &key, None);
    let source =
        draft.get_definition(DefinitionKind::Source, source_id).cloned().filter(|source| {
            overlap.is_some_and(|overlap| {
                overlap.credential_fingerprint == compute_credential_fingerprint(&source.settings)
            })
        });
    let Some(source) = source else { return Ok(()) };
    for credential in CredentialKind::ALL
        .into_iter()
        .filter(|credential| credential.get_values(&source.settings).len() > 1)
    {
        finish_rotation(draft, &build_source_ref(&source.name), credential)?;
    }
    Ok(())
}
