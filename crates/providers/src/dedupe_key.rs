//! Derives the rule that detects duplicate events. A wrong rule drops events, so an uncertain event
//! is treated as new.

use hookrelay_model::{hash_parts, text::to_single_line};

use crate::{DedupeRule, ReceivedEvent, Request, describe::EventContext};

/// The id that the provider assigned to the event, and the event's dedupe rule.
pub(crate) type EventIdentity = (Option<String>, DedupeRule);

/// Says where a provider puts its event id, and how the dedupe rule is derived from it.
pub(crate) enum IdExtractor {
    /// An id that the provider documents as unique to the event.
    Header(&'static str),
    Field(&'static str),
    /// An id that separate events share only if their query or body differs.
    NonUniqueHeader(&'static str),
    NonUniqueField(&'static str),
    /// The id of a resource, which can return to an earlier state. It is not reported as the
    /// event's id, because a receiver that deduplicates by that id would drop the later states.
    ResourceIdField(&'static str),
    /// There is no id, but this field, such as the event's time, makes the content of separate
    /// events differ.
    ContentWithField(&'static str),
    Computed(fn(EventContext) -> Option<EventIdentity>),
}

const MAX_ID_CHARS: usize = 200;

/// Returns the identity from the first of `id_extractors` that applies to `event`.
pub(crate) fn identify_event(
    id_extractors: &[IdExtractor],
    request: &Request,
    event: EventContext,
) -> EventIdentity {
    // `request.query` is unredacted, because two requests may differ only in a redacted parameter.
    let hash_content =
        |id: &str| hash_parts(&[id.as_bytes(), request.query.as_bytes(), &event.payload.body]);
    let build_non_unique_identity =
        |id: &str| (Some(id.to_owned()), DedupeRule::Content(hash_content(id)));
    let identity = id_extractors.iter().find_map(|id_extractor| match *id_extractor {
        IdExtractor::Header(name) => request.get_header(name).map(build_unique_identity),
        IdExtractor::Field(path) => event.get_field(path).as_deref().map(build_unique_identity),
        IdExtractor::NonUniqueHeader(name) => {
            request.get_header(name).map(build_non_unique_identity)
        }
        IdExtractor::NonUniqueField(path) => {
            event.get_field(path).as_deref().map(build_non_unique_identity)
        }
        IdExtractor::ResourceIdField(path) => event.get_field(path).map(|id| {
            let (resource_id, content_hash) = (id.into_owned(), hash_content(""));
            (None, DedupeRule::LatestContent { resource_id, content_hash })
        }),
        IdExtractor::ContentWithField(path) => {
            event.get_field(path).map(|_| (None, DedupeRule::Content(hash_content(""))))
        }
        IdExtractor::Computed(compute_identity) => compute_identity(event),
    });
    let (id, dedupe_rule) = identity.unwrap_or((None, DedupeRule::Unique));
    (id.map(|id| to_single_line(id, MAX_ID_CHARS)), dedupe_rule)
}

fn build_unique_identity(id: &str) -> EventIdentity {
    (Some(id.to_owned()), DedupeRule::EventId(id.into()))
}

/// Identifies `event` by `id`, the value of a scheme's `id_header`, unless it has an event id.
pub(crate) fn apply_scheme_id(event: &mut ReceivedEvent, id: &str) {
    if !matches!(event.dedupe_rule, DedupeRule::EventId(_)) {
        event.provider_event_id = Some(to_single_line(id.to_owned(), MAX_ID_CHARS));
        event.dedupe_rule = DedupeRule::EventId(id.into());
    }
}

/// Returns the rule for an event id that consists of several `parts`.
pub(crate) fn build_composite_id_rule(parts: &[&[u8]]) -> DedupeRule {
    DedupeRule::EventId(hash_parts(parts).into())
}

pub(crate) fn build_content_rule(parts: &[&[u8]]) -> DedupeRule {
    DedupeRule::Content(hash_parts(parts))
}
