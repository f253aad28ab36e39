//! Creating and updating source and sink definitions.

use std::collections::{BTreeMap, HashMap};

use hookrelay_api_types::{Action, CredentialKind, Effect};
use hookrelay_config::{
    Source, ValidationContext, iter_sink_names, validate_name, validate_source_name,
};
use hookrelay_model::{Grant, SinkId, ValidationError};
use hookrelay_registry::Definition;
use hookrelay_store::DefinitionKind;
use serde_json::json;

use super::{
    authorization::SettingsChange,
    credentials::{add_credentials, clear_replaced_credentials, generate_credentials},
    settings::{
        SettingsTable, WriteMode, find_changed_keys, is_enabled, merge_settings,
        select_and_redact_settings,
    },
};
use crate::{
    draft::{DefinitionRef, Draft, to_resource_kind},
    error::Error,
};

#[derive(Clone, Copy)]
pub(crate) struct DefinitionInput<'a> {
    pub mode: WriteMode,
    pub settings: &'a SettingsTable,
    /// The credentials to generate if they are not already set.
    pub generate: &'a [CredentialKind],
}

/// Allocates ids for new definitions.
pub(crate) struct IdAllocator {
    /// Ids of removed definitions, by name. A new definition with the same name reuses the id, and
    /// so inherits the queue and history.
    pub previous_ids: HashMap<String, i64>,
    pub last_id: i64,
}

pub(crate) fn validate_new_name(kind: DefinitionKind, name: &str) -> Result<(), ValidationError> {
    if kind == DefinitionKind::Source { validate_source_name(name) } else { validate_name(name) }
}

pub(crate) async fn upsert_definition(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
    input: DefinitionInput<'_>,
) -> Result<(), Error> {
    let (kind, name) = (target.kind, target.name.trim());
    let result = if input.mode == WriteMode::Create {
        validate_new_name(kind, name).map_err(|error| error.prepend_path("name"))?;
        let mut id_allocator = load_id_allocator(draft, kind, &[name]).await?;
        create_definition(draft, kind, name, input, &mut id_allocator)
    } else {
        update_definition(draft, target, input)
    };
    result.map_err(|error| error.with_path_prefix("settings"))
}

pub(crate) async fn load_id_allocator(
    draft: &Draft<'_>,
    kind: DefinitionKind,
    names: &[&str],
) -> Result<IdAllocator, Error> {
    let (previous_ids, last_id) = draft.store.names().get_current_ids(kind, names).await?;
    Ok(IdAllocator { previous_ids, last_id })
}

pub(crate) fn require_unused_name(
    draft: &Draft<'_>,
    kind: DefinitionKind,
    name: &str,
) -> Result<(), Error> {
    draft.principal.require_access(kind, name)?;
    let Some(id) = draft.find_id(kind, name) else { return Ok(()) };
    let location =
        if draft.snapshot.is_file_defined(kind, id) { " in the config file" } else { "" };
    Err(Error::Conflict(format!(
        "there is already a {kind} `{name}`{location}; choose another name"
    )))
}

pub(crate) fn create_definition(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    name: &str,
    input: DefinitionInput<'_>,
    id_allocator: &mut IdAllocator,
) -> Result<(), Error> {
    draft.principal.require_grant(Grant::Provision)?;
    require_unused_name(draft, kind, name)?;
    let previous_id = id_allocator.previous_ids.remove(name);
    let id = match previous_id.filter(|id| draft.get_definition(kind, *id).is_none()) {
        Some(id) if kind == DefinitionKind::Sink => {
            // The previous sink with this name may still have pending deliveries from any
            // source.
            draft.principal.require_grant(Grant::Payloads)?;
            if draft.principal.allowed_sources.is_some() {
                draft.principal.require_unscoped()?;
            }
            id
        }
        Some(id) => id,
        None => {
            id_allocator.last_id += 1;
            draft.revision.new_names.push((kind, name.into(), id_allocator.last_id));
            id_allocator.last_id
        }
    };
    let empty_definition =
        Definition { name: name.into(), created_at: draft.now, ..Definition::default() };
    write_definition(
        draft,
        kind,
        id,
        empty_definition,
        DefinitionInput { mode: WriteMode::Create, ..input },
    )
}

pub(crate) fn update_definition(
    draft: &mut Draft<'_>,
    target: &DefinitionRef,
    input: DefinitionInput<'_>,
) -> Result<(), Error> {
    let (id, old_definition) = draft.load_for_edit(target)?;
    write_definition(draft, target.kind, id, old_definition, input)
}

fn write_definition(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    id: i64,
    old_definition: Definition,
    input: DefinitionInput<'_>,
) -> Result<(), Error> {
    let is_new = input.mode == WriteMode::Create;
    let settings = merge_settings(kind, &old_definition.settings, input.settings, input.mode)?;
    let mut new_definition = Definition { settings, ..old_definition.clone() };
    let generated_kinds =
        generate_credentials(draft.seed, kind, &mut new_definition, input.generate, is_new)?;
    let settings_change = SettingsChange {
        principal: draft.principal,
        old_settings: &old_definition.settings,
        new_settings: &new_definition.settings,
        submitted_settings: input.settings,
    };
    if !is_new {
        settings_change.authorize_keys(kind)?;
    }
    match kind {
        DefinitionKind::Source => settings_change.authorize_source()?,
        DefinitionKind::Sink => {
            new_definition.is_trusted = settings_change.authorize_sink(old_definition.is_trusted)?
        }
    }
    if new_definition == old_definition && !is_new {
        return Ok(());
    }
    if kind == DefinitionKind::Source
        && new_definition.is_retired
        && is_enabled(&new_definition.settings)
    {
        return Err(Error::Conflict(format!(
            "source `{}` is retired; restore it first",
            new_definition.name
        )));
    }
    if is_new || !generated_kinds.is_empty() {
        add_credentials(draft, kind, &new_definition, &generated_kinds);
    }
    save_definition(
        draft,
        kind,
        id,
        &old_definition,
        new_definition,
        if is_new { Action::Create } else { Action::Update },
    )
}

/// Validates `new_definition` with the config file's rules, and replaces `old_definition` with it
/// in `draft`.
pub(crate) fn save_definition(
    draft: &mut Draft<'_>,
    kind: DefinitionKind,
    id: i64,
    old_definition: &Definition,
    mut new_definition: Definition,
    action: Action,
) -> Result<(), Error> {
    let mut effect = Effect::new(to_resource_kind(kind), &new_definition.name, action);
    match kind {
        DefinitionKind::Source => effect.notes.extend(
            validate_source(draft, id, old_definition, &mut new_definition)?.list_warnings(),
        ),
        DefinitionKind::Sink => {
            _ = draft
                .sink_capabilities
                .insert(id, new_definition.compile_sink(SinkId(id))?.capabilities)
        }
    }
    if kind == DefinitionKind::Sink
        && !new_definition.is_trusted
        && (old_definition.is_trusted || action == Action::Create)
    {
        effect.notes.push(
            "the sink can reach only public addresses, because its address was not set \
                 by an `admin` token"
                .into(),
        );
    }
    let keys = find_changed_keys(&old_definition.settings, &new_definition.settings);
    effect.before = select_and_redact_settings(kind, &old_definition.settings, &keys);
    effect.after = select_and_redact_settings(kind, &new_definition.settings, &keys);
    if old_definition.name != new_definition.name {
        effect.before.insert("name".into(), json!(old_definition.name));
        effect.after.insert("name".into(), json!(new_definition.name));
    }
    clear_replaced_credentials(&mut new_definition);
    draft.effects.push(effect);
    draft.set_definition(kind, id, Some(new_definition));
    Ok(())
}

/// Validates the source's settings and sinks, and sets `new_definition.sink_ids`.
fn validate_source(
    draft: &mut Draft<'_>,
    source_id: i64,
    old_definition: &Definition,
    new_definition: &mut Definition,
) -> Result<Source, Error> {
    let (mut capabilities_by_sink_name, mut sink_ids) = (BTreeMap::new(), Vec::new());
    let is_being_enabled =
        is_enabled(&new_definition.settings) && !is_enabled(&old_definition.settings);
    let previous_sink_ids: HashMap<_, _> =
        iter_sink_names(&old_definition.settings).zip(&old_definition.sink_ids).collect();
    for sink_name in iter_sink_names(&new_definition.settings) {
        let fail_at_sinks_key = |error: ValidationError| Err(error.prepend_path("sinks").into());
        // A sink that was removed from the config file may stay listed, so that the other
        // settings remain editable.
        let Some(sink_id) = draft
            .find_id(DefinitionKind::Sink, sink_name)
            .or(previous_sink_ids.get(sink_name).map(|id| **id))
        else {
            return fail_at_sinks_key(
                ValidationError::new(format!("unknown sink `{sink_name}`"))
                    .with_hint("add it first"),
            );
        };
        let is_retired =
            draft.get_definition(DefinitionKind::Sink, sink_id).is_some_and(|sink| sink.is_retired);
        if is_retired && (is_being_enabled || !previous_sink_ids.contains_key(sink_name)) {
            let error = ValidationError::new(format!("sink `{sink_name}` is retired"));
            return fail_at_sinks_key(error.with_hint("restore it, or choose another"));
        }
        let get_active_capabilities =
            || Some(draft.snapshot.get_sink(SinkId(sink_id))?.capabilities);
        capabilities_by_sink_name.insert(
            sink_name,
            draft.sink_capabilities.get(&sink_id).copied().or_else(get_active_capabilities),
        );
        sink_ids.push(sink_id);
    }
    let has_public_url = draft.snapshot.config.public_url.is_some();
    let context =
        ValidationContext { sink_capabilities: capabilities_by_sink_name, has_public_url };
    let source =
        Source::new(&new_definition.name, new_definition.settings.clone().into(), &context)?;
    for slug_hash in &source.slug_hashes {
        let active_source_id =
            draft.snapshot.get_source_by_slug_hash(slug_hash).map(|other_source| other_source.id.0);
        if draft
            .source_ids_by_slug_hash
            .insert(*slug_hash, source_id)
            .or(active_source_id)
            .is_some_and(|other_source_id| other_source_id != source_id)
        {
            let error = ValidationError::new("another source has the same slug");
            return Err(error
                .with_hint("use a different slug for each source")
                .prepend_path("slug_hash")
                .into());
        }
    }
    new_definition.sink_ids = sink_ids;
    Ok(source)
}
