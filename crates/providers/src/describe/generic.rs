//! The description of an event whose format is unknown.

use hookrelay_model::{Json, JsonKind};

use super::{DescribedEvent, DescriptionBuilder, EventContext};
use crate::{
    parse_body::{self, NameLayout},
    request::CONTENT_TYPE_JSON,
};

pub fn get_event_type(event: EventContext) -> Option<String> {
    let fields = get_top_level_fields(event);
    let event_type = fields.get_field("type").or_else(|| fields.get_field("event"));
    Some(event_type.map_or_else(|| "webhook".into(), String::from))
}

/// The root element of an XML document corresponds to the root object of JSON.
fn get_top_level_fields(event: EventContext) -> EventContext {
    let mut members = event.json.members();
    match (members.len() == 1 && parse_body::is_xml(event.payload)).then(|| members.next()) {
        Some(Some((_, json))) => EventContext { json, ..event },
        _ => event,
    }
}

pub fn build_description(event: EventContext) -> DescribedEvent {
    let title = get_top_level_fields(event).get_field("title");
    let title = title.map_or_else(|| ["Webhook: ", event.source_name].concat(), String::from);
    let parse_failed = event.json.kind() == JsonKind::Missing
        && !event.payload.body.is_empty()
        && event.payload.content_type().is_some_and(|content_type| {
            parse_body::starts_with_ignore_case(content_type, CONTENT_TYPE_JSON)
        });
    let displayed_json = event.include_body.then(|| build_displayed_json(event)).flatten();
    let builder = DescriptionBuilder::new(event, title)
        .with_root(displayed_json.as_ref().unwrap_or(event.json));
    DescribedEvent { parse_failed, ..builder.add_payload_code_block().build() }
}

/// Returns the JSON to show if it differs from what rules read. XML is shown as text, which a
/// `Missing` value selects, and each field of a form is shown only once.
fn build_displayed_json(event: EventContext) -> Option<Json> {
    if parse_body::is_xml(event.payload) {
        return Some(Json::default());
    }
    let has_nested_names = event.json.members().any(|(name, _)| name.ends_with(']'));
    has_nested_names.then(|| parse_body::parse_content(event.payload, NameLayout::Flat).ok())?
}
