//! Rename, retire, restore and finalise.

use hookrelay_api_types::{Action, Effect};
use hookrelay_model::{SinkId, SourceId, Status};
use hookrelay_registry::Definition;
use hookrelay_store::{DefinitionKind, HistoryFilter};
use serde_json::json;

use super::{
    settings::select_and_redact_settings,
    upsert::{require_unused_name, save_definition, validate_new_name},
};
use crate::{
    draft::{DefinitionRef, Draft, to_resource_kind},
    error::Error,
    tokens::edits::rename_in_allowlists,
};

/// Renames `target` to `new_name`. Queues, history and routes refer to the id, so they need no
/// update.
pub(crate) fn rename_definition(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
    new_name: &str,
) -> Result<(), Error> {
    let (kind, (id, old_definition)) = (target.kind, draft.load_for_edit(target)?);
    validate_new_name(kind, new_name).map_err(|error| error.prepend_path("to"))?;
    require_unused_name(draft, kind, new_name)?;
    require_not_alert_sink(draft, kind, &old_definition.name)?;
    let new_definition =
        Definition { name: new_name.into(), overridable_by_file: false, ..old_definition.clone() };
    rename_in_allowlists(draft, kind, &old_definition.name, new_name);
    draft.revision.renames.push((kind, new_name.into(), id));
    save_definition(draft, kind, id, &old_definition, new_definition, Action::Rename)?;
    if kind == DefinitionKind::Source && !old_definition.settings.contains_key("slug_hash") {
        draft.add_note(format!("providers must use /hooks/{new_name} from now on"));
    }
    Ok(())
}

pub fn retire_definition(draft: &mut Draft<'_>, target: &DefinitionRef) -> Result<(), Error> {
    let (kind, (id, old_definition)) = (target.kind, draft.load_for_edit(target)?);
    if old_definition.is_retired {
        return Ok(());
    }
    require_not_alert_sink(draft, kind, &old_definition.name)?;
    let mut new_definition = Definition { is_retired: true, ..old_definition.clone() };
    if kind == DefinitionKind::Source {
        new_definition.settings.insert("enabled".into(), json!(false));
    }
    // Skip validation, so that a definition that has become invalid can still be retired.
    draft.effects.push(Effect::new(to_resource_kind(kind), &new_definition.name, Action::Retire));
    draft.set_definition(kind, id, Some(new_definition));
    Ok(())
}

pub(crate) fn restore_definition(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
) -> Result<(), Error> {
    let (kind, (id, old_definition)) = (target.kind, draft.load_for_edit(target)?);
    if old_definition.is_retired {
        let new_definition = Definition { is_retired: false, ..old_definition.clone() };
        save_definition(draft, kind, id, &old_definition, new_definition, Action::Restore)?;
        if kind == DefinitionKind::Source {
            draft.add_note("the source stays disabled until `enabled` is set".into());
        }
    }
    Ok(())
}

pub async fn finalise_definition(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
) -> Result<(), Error> {
    let (kind, (id, definition)) = (target.kind, draft.load_for_edit(target)?);
    require_not_alert_sink(draft, kind, &definition.name)?;
    let blocking_reason = match definition.is_retired {
        true => describe_unfinished_deliveries(draft, kind, id).await?,
        false => Some("is not retired; retire it first".into()),
    };
    if let Some(blocking_reason) = blocking_reason {
        return Err(Error::Conflict(format!("{kind} `{}` {blocking_reason}", definition.name)));
    }
    remove_definition(draft, kind, id, &definition);
    Ok(())
}

/// Fails if `name` is in `alerts.sinks`. That config file setting refers to sinks by name, and the
/// API cannot update it.
fn require_not_alert_sink(
    draft: &Draft<'_>,
    kind: DefinitionKind,
    name: &str,
) -> Result<(), Error> {
    if kind == DefinitionKind::Sink
        && draft.snapshot.config.alerts.sink_names.iter().any(|alert_sink| alert_sink == name)
    {
        return Err(Error::Conflict(format!(
            "sink `{name}` receives alerts; remove it from `alerts.sinks` in the \
                 config file first"
        )));
    }
    Ok(())
}

/// Removes the definition. Its redacted settings are archived in the receipt.
pub(crate) fn remove_definition(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    id: i64,
    definition: &Definition,
) {
    let keys = definition.settings.keys().map(String::as_str).collect();
    let effect = Effect::new(to_resource_kind(kind), &definition.name, Action::Finalise);
    draft.effects.push(Effect {
        before: select_and_redact_settings(kind, &definition.settings, &keys),
        ..effect
    });
    if kind == DefinitionKind::Source {
        for extension in draft.extensions {
            if let Some(note) = extension.stage_source_removal(draft, id, &definition.name) {
                draft.add_note(note);
            }
        }
    }
    draft.revision.removed_sink_ids.extend((kind == DefinitionKind::Sink).then_some(id));
    draft.revision.removed_source_ids.extend((kind == DefinitionKind::Source).then_some(id));
    draft.set_definition(kind, id, None);
}

/// Returns a message if the source or sink has pending or unacknowledged dead deliveries.
pub(crate) async fn describe_unfinished_deliveries(
    draft: &Draft<'_>,
    kind: DefinitionKind,
    id: i64,
) -> Result<Option<String>, Error> {
    let base_filter = HistoryFilter {
        source_id: (kind == DefinitionKind::Source).then_some(SourceId(id)),
        sink_id: (kind == DefinitionKind::Sink).then_some(SinkId(id)),
        ..HistoryFilter::default()
    };
    let checks = [
        (Status::Pending, "has pending deliveries; let them drain, or cancel them"),
        (Status::Dead, "has dead deliveries; replay or acknowledge them"),
    ];
    for (status, message) in checks {
        let filter = HistoryFilter {
            status: Some(status),
            needs_attention: status == Status::Dead,
            ..base_filter.clone()
        };
        if !draft.store.history().list_delivery_refs(&filter, 0..=i64::MAX, 1).await?.is_empty() {
            return Ok(Some(message.into()));
        }
    }
    Ok(None)
}
