//! Validates the routes of the sinks that a draft changes.

use hookrelay_model::{SinkId, SourceId};
use hookrelay_registry::Definition;
use hookrelay_store::DefinitionKind;

use super::{authorization::is_destination_changed, settings::is_enabled};
use crate::{draft::Draft, error::Error};

/// Checks that the changed sinks remain valid for the sources that route to them.
pub(crate) fn validate_routes(draft: &Draft<'_>) -> Result<(), Error> {
    let is_existing_sink = |(kind, id): &(DefinitionKind, i64)| {
        *kind == DefinitionKind::Sink && draft.get_stored_definition(*kind, *id).is_some()
    };
    if !draft.definitions.keys().any(is_existing_sink) {
        return Ok(());
    }
    for (source_id, source) in draft.iter_sources() {
        source
            .sink_ids
            .iter()
            .try_for_each(|sink_id| validate_route(draft, source_id, source, *sink_id))?;
    }
    Ok(())
}

fn validate_route(
    draft: &Draft<'_>,
    source_id: i64,
    source: &Definition,
    sink_id: i64,
) -> Result<(), Error> {
    let Some(new_sink) = draft.definitions.get(&(DefinitionKind::Sink, sink_id)) else {
        return Ok(());
    };
    let Some(old_sink) = draft.get_stored_definition(DefinitionKind::Sink, sink_id) else {
        return Ok(());
    };
    let can_access_source = draft.principal.can_access(DefinitionKind::Source, &source.name);
    let fail_with_conflict = |relation: &str, hint: &str| {
        let source_label =
            if can_access_source { format!("source `{}`", source.name) } else { "a source".into() };
        Err(Error::Conflict(format!("{source_label} {relation} sink `{}`; {hint}", old_sink.name)))
    };
    let Some(new_sink) = new_sink else {
        return fail_with_conflict("still lists", "remove it from `sinks` first");
    };
    if new_sink.is_retired && is_enabled(&source.settings) {
        return fail_with_conflict(
            "is enabled and uses",
            "remove it from `sinks`, or disable the source",
        );
    }
    if !can_access_source && is_destination_changed(&old_sink.settings, &new_sink.settings) {
        let message =
            format!("a source that is not in this token's list uses sink `{}`", old_sink.name);
        return Err(Error::OutOfScope(message));
    }
    // A source in this draft was already validated against the sink's new capabilities.
    let is_source_in_draft = draft.definitions.contains_key(&(DefinitionKind::Source, source_id));
    let active_source =
        draft.snapshot.get_source(SourceId(source_id)).filter(|_| !is_source_in_draft);
    match (
        active_source.and_then(|source| source.find_route(SinkId(sink_id))),
        draft.sink_capabilities.get(&sink_id),
    ) {
        (Some(route), Some(capabilities))
            if route.payload_template.is_some() && !capabilities.accepts_payload_template =>
        {
            fail_with_conflict("has a `payload` template for", "remove that first")
        }
        (Some(route), Some(capabilities))
            if route.digest_window.is_some() && !capabilities.supports_digests =>
        {
            fail_with_conflict("sends digests to", "remove `digest` first")
        }
        _ => Ok(()),
    }
}
