//! Applies a route's current templates to a stored event before it is sent.

use bytes::Bytes;
use hookrelay_config::Route;
use hookrelay_model::Description;
use hookrelay_registry::{CompiledSink, CompiledSource, Snapshot};
use hookrelay_store::{DeliveryProgress, EventRecord, Store, StoreError, TemplateOwner};

use super::{attempt_result::NotSent, job::LoadedEvent};
use crate::routing::{Routing, RoutingInput, get_event_provider};

/// Returns the source whose rules apply to `event`.
pub fn find_event_source<'a>(
    snapshot: &'a Snapshot,
    event: &EventRecord,
) -> Option<&'a CompiledSource> {
    snapshot.find_source_or_successor(event.source_id, &event.source_name)
}

/// Returns whether the delivery needs rules that are not configured. Without them, `sink` could
/// receive data that they would withhold.
pub async fn is_route_missing(
    store: &Store,
    snapshot: &Snapshot,
    progress: DeliveryProgress,
    event: &EventRecord,
    sink: &CompiledSink,
) -> Result<bool, StoreError> {
    let source = find_event_source(snapshot, event);
    if source.is_some_and(|source| source.find_route(sink.id).is_some()) {
        return Ok(false);
    }
    // A template may have been added after the flags were stored.
    let had_templates = |sink_id| {
        let owner = TemplateOwner { source_id: event.source_id, sink_id };
        Box::pin(store.template_history().had_templates_since(owner, event.received_at))
    };
    let flags = progress.flags;
    if flags.has_route_templates
        || progress.needs_filtering()
        || had_templates(Some(sink.id)).await?
    {
        return Ok(true);
    }
    let sends_description =
        !sink.capabilities.sends_raw_payload || get_event_provider(event).withholds_payload(None);
    Ok(source.is_none()
        && sends_description
        && (flags.has_source_templates || had_templates(None).await?))
}

/// Applies the current templates, and returns the description and the payload override. Each is
/// `None` if the stored value can be used. Check [`is_route_missing`] first.
pub fn render_description(
    snapshot: &Snapshot,
    progress: DeliveryProgress,
    loaded_event: &LoadedEvent,
    sink: &CompiledSink,
) -> Result<(Option<Description>, Option<Bytes>), NotSent> {
    let source = find_event_source(snapshot, &loaded_event.event);
    let route = source.and_then(|source| source.find_route(sink.id));
    let needs_filtering = progress.needs_filtering();
    let provider = get_event_provider(&loaded_event.event);
    let is_payload_withheld =
        provider.withholds_payload(source.map(|source| &source.config.verifier));
    if sink.capabilities.sends_raw_payload
        && !is_payload_withheld
        && !needs_filtering
        && route.is_none_or(|route| route.payload_template.is_none())
    {
        return Ok((None, None));
    }

    let json = provider.parse_payload(&loaded_event.payload);
    let routing_input =
        RoutingInput::from_stored(&loaded_event.event, &loaded_event.payload, &json);
    let needs_body = is_payload_withheld
        || sink.capabilities.reads_description_body
        || source.is_some_and(|source| source.reads_description_body);
    let mut routing = Routing::new(routing_input, source.map(|source| &*source.config), needs_body);
    let default_route = Route::default();
    let route = route.unwrap_or(&default_route);
    if needs_filtering {
        routing.apply_filters(route, sink.to_route_target())?;
    }
    let rendered_content = routing.render_content(route, sink.to_route_target())?;
    Ok((
        Some(rendered_content.description.unwrap_or(routing.description)),
        rendered_content.payload_override,
    ))
}
