//! Splits a request with several updates. Each update keeps the envelope of the request, so that
//! rules and receivers see the structure of a request with one update.

use std::iter;

use hookrelay_model::{Json, JsonKind};
use serde_json::Value;

use crate::provider::MAX_BATCH_SIZE;

/// Limits the size of all updates together, because each repeats the envelope. Meta sends at most
/// 1,000 updates and 3 MB in a request.
const MAX_BATCH_BYTES: usize = 8 << 20;

/// For each nesting level, the members that can contain updates.
const NESTING_LEVELS: &[&[&str]] =
    &[&["entry"], &["changes", "messaging", "standby"], &["value"], &["messages", "statuses"]];

/// Returns an array with one body for each update in `body`. Returns `None` if there is only one
/// update, or if the array would exceed `MAX_BATCH_SIZE` or `MAX_BATCH_BYTES`.
pub fn extract_batch(body: &Json) -> Option<Json> {
    if body.raw().len() > MAX_BATCH_BYTES {
        return None;
    }
    let (mut array_text, mut update_count) = (String::new(), 0);
    for update in split_updates(body, NESTING_LEVELS) {
        array_text.extend([if update_count == 0 { "[" } else { "," }, &update]);
        update_count += 1;
        if update_count > MAX_BATCH_SIZE || array_text.len() > MAX_BATCH_BYTES {
            return None;
        }
    }
    (update_count > 1).then(|| Json::parse((array_text + "]").into()))?
}

/// Yields the JSON text of `json` once for each update that it contains, without the other updates.
fn split_updates<'a>(
    json: &'a Json,
    levels: &'static [&'static [&'static str]],
) -> Box<dyn Iterator<Item = String> + 'a> {
    let (keys, inner_levels) =
        levels.split_first().map_or_default(|(keys, inner_levels)| (*keys, inner_levels));
    let has_updates = |key: &&str| match json.get(key) {
        member if member.kind() == JsonKind::Object => *key == "value",
        member => *key != "value" && member.items().len() > 0,
    };
    let update_keys: Vec<_> = keys.iter().copied().filter(has_updates).collect();
    if update_keys.is_empty() {
        return Box::new(iter::once(String::from_utf8_lossy(json.raw()).into_owned()));
    }
    Box::new(update_keys.clone().into_iter().flat_map(move |key| {
        let (member, (prefix, suffix)) = (json.get(key), build_envelope(json, key, &update_keys));
        let is_array = member.kind() == JsonKind::Array;
        let (open_bracket, close_bracket) = if is_array { ("[", "]") } else { ("", "") };
        let children = member.items().chain((!is_array).then_some(member));
        children
            .flat_map(move |child| split_updates(child, inner_levels))
            .map(move |update| format!("{prefix}{open_bracket}{update}{close_bracket}{suffix}"))
    }))
}

/// Returns the JSON text of `object` before and after the value of `key`, without the other
/// `update_keys`.
fn build_envelope(object: &Json, key: &str, update_keys: &[&str]) -> (String, String) {
    let (mut prefix, mut suffix, mut is_after_key) = (String::from("{"), String::new(), false);
    for (name, value) in object.members() {
        is_after_key |= name == key;
        if !update_keys.contains(&&*name) {
            let member = format!("{}:{}", Value::from(name), String::from_utf8_lossy(value.raw()));
            match is_after_key {
                true => suffix.extend([",", &member]),
                false => prefix.extend([&member, ","]),
            }
        }
    }
    (format!("{prefix}\"{key}\":"), suffix + "}")
}
