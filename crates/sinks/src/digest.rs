//! Builds the digest message that summarises several events.

use std::{cmp::Reverse, collections::BTreeMap};

use hookrelay_model::{Description, text::escape_markdown};

use crate::{
    markdown::sanitize_link,
    notification::{DIGEST_EVENT_TYPE, NAME_LIMIT, format_event_title, get_severity_label},
    text::{SizeLimit, truncate_to_line},
};

const MAX_LISTED_EVENTS: usize = 200;
const MAX_LISTED_TYPES: usize = 6;
const TITLE_LIMIT: SizeLimit = SizeLimit::utf16(120);

/// Describes a digest of `total_count` events. `source_names_and_descriptions` holds the first of
/// these events, and may be shorter than `total_count`.
///
/// The total is in the title and the counts precede the list, so the message stays accurate when a
/// sink truncates it.
pub fn build_digest(
    source_names_and_descriptions: &[(&str, &Description)],
    total_count: usize,
) -> Description {
    let loaded_events = source_names_and_descriptions;
    let total_count = total_count.max(loaded_events.len());
    let count_text =
        if total_count == 1 { "1 event".into() } else { format!("{total_count} events") };
    let source_counts = count_by_name(loaded_events.iter().map(|(source, _)| *source));
    let title = match source_counts.as_slice() {
        // The events that were not loaded may come from other sources.
        _ if loaded_events.len() < total_count || loaded_events.is_empty() => count_text,
        [(source, _)] => format!("{count_text} from {source}"),
        [(first_source_name, _), (second_source_name, _)] => {
            format!("{count_text} from {first_source_name} and {second_source_name}")
        }
        all_sources => format!("{count_text} from {} sources", all_sources.len()),
    };

    let mut body = match loaded_events.len() {
        0 => String::new(),
        loaded_count if loaded_count == total_count => {
            format!("{}\n\n", format_type_counts(loaded_events))
        }
        loaded_count => {
            format!("Of the first {loaded_count}: {}\n\n", format_type_counts(loaded_events))
        }
    };
    for (index, (source, description)) in loaded_events.iter().take(MAX_LISTED_EVENTS).enumerate() {
        let source =
            (source_counts.len() > 1 || loaded_events.len() < total_count).then_some(*source);
        body += &format!("{}. {}\n", index + 1, format_entry(description, source));
    }
    let unlisted_count = total_count - loaded_events.len().min(MAX_LISTED_EVENTS);
    if unlisted_count > 0 && !loaded_events.is_empty() {
        body += &format!("\n… and {unlisted_count} more\n");
    }

    let descriptions = loaded_events.iter().map(|(_, description)| description);
    Description {
        event_type: DIGEST_EVENT_TYPE.into(),
        title,
        body,
        url: None,
        severity: descriptions.clone().map(|event| event.severity).max().unwrap_or_default(),
        time: descriptions.filter_map(|event| event.time).max(),
    }
}

/// Counts each name. Sorted by descending count, then by name.
fn count_by_name<'a>(names: impl Iterator<Item = &'a str>) -> Vec<(String, usize)> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(truncate_to_line(name, NAME_LIMIT)).or_insert(0) += 1);
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts
}

fn format_type_counts(events: &[(&str, &Description)]) -> String {
    let type_counts = count_by_name(events.iter().map(|(_, event)| event.event_type.as_str()));
    let (listed_types, other_types) = type_counts.split_at(type_counts.len().min(MAX_LISTED_TYPES));
    let format_count =
        |(name, count): &(String, usize)| format!("{count}\u{a0}×\u{a0}{}", escape_markdown(name));
    let mut parts: Vec<_> = listed_types.iter().map(format_count).collect();
    if !other_types.is_empty() {
        parts.push(format!(
            "{} of other types",
            other_types.iter().map(|(_, count)| count).sum::<usize>()
        ));
    }
    parts.join(", ")
}

fn format_entry(event: &Description, source: Option<&str>) -> String {
    let title = escape_markdown(&format_event_title(event, TITLE_LIMIT)).into_owned();
    let mut parts = vec![match event.url.as_deref().and_then(sanitize_link) {
        Some(link) => format!("[{title}](<{}>)", link.replace('&', "\\&")),
        None => title,
    }];
    parts.extend(
        source.map(|source| escape_markdown(&truncate_to_line(source, NAME_LIMIT)).into_owned()),
    );
    parts.extend(get_severity_label(event.severity).map(Into::into));
    parts.join(" · ")
}
