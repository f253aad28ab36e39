//! Manifests: bulk definitions of sources and sinks, in the config file's format.

use std::collections::HashSet;

use hookrelay_api_types::{CredentialKind, Manifest};
use hookrelay_engine::run_cpu_bound;
use hookrelay_model::{Grant, SettingsReader, ValidationError};
use hookrelay_store::DefinitionKind;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    lifecycle::{
        describe_unfinished_deliveries, remove_definition, rename_definition, restore_definition,
        retire_definition,
    },
    settings::WriteMode,
    upsert::{
        DefinitionInput, IdAllocator, create_definition, load_id_allocator, update_definition,
        validate_new_name,
    },
};
use crate::{
    draft::{DefinitionRef, Draft},
    error::Error,
};

pub(crate) const DEFAULT_SOURCE_NAME: &str = "inbox";
const DEFAULT_SINK_NAME: &str = "log";
const ESTIMATED_BYTES_PER_DEFINITION: usize = 4096;

/// The keys of a manifest table that are instructions rather than settings.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ManifestDirectives {
    generate: Vec<CredentialKind>,
    renamed_from: Option<String>,
}

pub async fn reconcile_manifest(
    draft: &mut Draft<'_>,
    manifest: &Manifest,
    should_prune: bool,
) -> Result<(), Error> {
    for kind in [DefinitionKind::Sink, DefinitionKind::Source] {
        let tables = get_settings_tables(manifest, kind);
        let new_names =
            tables.keys().map(String::as_str).filter(|name| draft.find_id(kind, name).is_none());
        let mut id_allocator =
            load_id_allocator(draft, kind, &new_names.collect::<Vec<_>>()).await?;
        run_cpu_bound(tables.len() * ESTIMATED_BYTES_PER_DEFINITION, || {
            tables.iter().try_for_each(|(name, table)| {
                let result = reconcile_definition(draft, kind, name, table, &mut id_allocator);
                result.map_err(|error| {
                    error.with_path_prefix(name).with_path_prefix(&format!("{kind}s"))
                })
            })
        })?;
    }
    if should_prune {
        draft.principal.require_grant(Grant::Provision)?;
        prune_definitions(draft, DefinitionKind::Source, manifest).await?;
        prune_definitions(draft, DefinitionKind::Sink, manifest).await?;
    }
    Ok(())
}

fn reconcile_definition(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    name: &str,
    table: &Value,
    id_allocator: &mut IdAllocator,
) -> Result<(), Error> {
    validate_new_name(kind, name)?;
    let ManifestDirectives { generate, renamed_from } =
        SettingsReader::new(table.clone())?.take()?;
    let mut settings = table.as_object().cloned().unwrap_or_default();
    settings.retain(|key, _| !matches!(key.as_str(), "generate" | "renamed_from"));
    let build_target = |name: &str| DefinitionRef { kind, name: name.into(), revision: None };

    let old_name = renamed_from
        .as_deref()
        .map(str::trim)
        .filter(|old_name| draft.find_id(kind, old_name).is_some());
    match (old_name, draft.find_id(kind, name)) {
        (Some(old_name), None) => {
            draft.principal.require_grant(Grant::Provision)?;
            rename_definition(draft, &build_target(old_name), name)?;
        }
        (Some(old_name), Some(_)) => {
            let error = ValidationError::new(format!("both `{old_name}` and `{name}` exist"));
            return Err(error.with_hint("remove this key").prepend_path("renamed_from").into());
        }
        (None, _) => {}
    }
    let input =
        DefinitionInput { mode: WriteMode::Replace, settings: &settings, generate: &generate };
    let Some(id) = draft.find_id(kind, name) else {
        return create_definition(draft, kind, name, input, id_allocator);
    };
    if draft.get_definition(kind, id).is_some_and(|definition| definition.is_retired) {
        draft.principal.require_grant(Grant::Provision)?;
        restore_definition(draft, &build_target(name))?;
        // Drop the "stays disabled" note, because the manifest table sets `enabled`.
        draft.effects.last_mut().into_iter().for_each(|effect| effect.notes.clear());
    }
    update_definition(draft, &build_target(name), input)
}

/// Removes the definitions that `manifest` omits. One that is still in use or has unfinished
/// deliveries is only retired; a later run removes it.
async fn prune_definitions(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    manifest: &Manifest,
) -> Result<(), Error> {
    let ids = draft.snapshot.managed_records.definitions(kind).iter().map(|(id, _)| id);
    let names = ids.filter_map(|id| Some(draft.get_definition(kind, id)?.name.clone()));
    let mut omitted_names: Vec<_> =
        names.filter(|name| !get_settings_tables(manifest, kind).contains_key(name)).collect();
    omitted_names.retain(|name| draft.principal.can_access(kind, name));
    omitted_names.sort();
    let used_sink_ids: HashSet<_> =
        draft.iter_sources().flat_map(|(_, source)| source.sink_ids.clone()).collect();
    for name in omitted_names {
        let target = DefinitionRef { kind, name, revision: None };
        let (id, definition) = draft.load_for_edit(&target)?;
        retire_definition(draft, &target)?;
        let blocking_reason = match kind == DefinitionKind::Sink && used_sink_ids.contains(&id) {
            true => Some("is still listed by a source".into()),
            false => describe_unfinished_deliveries(draft, kind, id).await?,
        };
        match blocking_reason {
            Some(_) if definition.is_retired => {}
            Some(blocking_reason) => {
                draft.add_note(format!("retired but not removed, because it {blocking_reason}"))
            }
            None => {
                draft.effects.truncate(draft.effects.len() - usize::from(!definition.is_retired));
                remove_definition(draft, kind, id, &definition);
            }
        }
    }
    Ok(())
}

pub(crate) async fn create_default_definitions(draft: &mut Draft<'_>) -> Result<(), Error> {
    if draft.snapshot.managed_records.revision > 0 {
        return Ok(());
    }
    let manifest = Manifest {
        sources: Map::from_iter([(
            DEFAULT_SOURCE_NAME.into(),
            json!({ "sinks": [DEFAULT_SINK_NAME], "generate": ["slug"] }),
        )]),
        sinks: Map::from_iter([(DEFAULT_SINK_NAME.into(), json!({ "type": "log" }))]),
    };
    reconcile_manifest(draft, &manifest, false).await?;
    draft
        .definitions
        .values_mut()
        .flatten()
        .for_each(|definition| definition.overridable_by_file = true);
    Ok(())
}

fn get_settings_tables(manifest: &Manifest, kind: DefinitionKind) -> &Map<String, Value> {
    if kind == DefinitionKind::Source { &manifest.sources } else { &manifest.sinks }
}
