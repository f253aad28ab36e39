//! Limits the size of one value that a rule builds from a large payload.
//!
//! Fuel grows with the payload, and minijinja charges for most results only after it has built
//! them. So the size of a result is estimated first.

use std::sync::{Mutex, MutexGuard, PoisonError};

use minijinja::{Error, State, Value};

use crate::{build_operation_error, rule_context::JsonValue};

/// minijinja's execution budget for one rule. One unit is one instruction or 64 bytes allocated, so
/// this bounds both time and memory.
pub(crate) const BASE_FUEL: u64 = 200_000;
/// The limit is this, or a quarter of what the rule's fuel pays for if that is more.
const MIN_LIMIT_BYTES: usize = 48 << 20;
const BYTES_PER_FUEL: usize = 64;
/// A value, its spare capacity in a growing list, and its sort key.
const LIST_ITEM_BYTES: usize = 96;
/// An array or object of the payload that a list holds, without its index entries.
const CONTAINER_BYTES: usize = 256;
const INDEX_ENTRY_BYTES: usize = 32;
/// Rules on larger payloads run one at a time, so that their memory use does not add up.
const MAX_CONCURRENT_PAYLOAD_BYTES: usize = 1 << 20;

/// Returns a guard to hold while a rule runs on a payload of `payload_bytes` bytes. May block.
pub(crate) fn lock_if_large(payload_bytes: usize) -> Option<MutexGuard<'static, ()>> {
    static LOCK: Mutex<()> = Mutex::new(());
    (payload_bytes > MAX_CONCURRENT_PAYLOAD_BYTES)
        .then(|| LOCK.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Fails if applying `filter_name` to `args` would build too large a value.
pub(crate) fn check_filter_result(
    state: &State,
    filter_name: &str,
    args: &[Value],
) -> Result<(), Error> {
    // The fuel for a small payload is the stricter limit.
    if get_total_fuel(state) <= BASE_FUEL {
        return Ok(());
    }
    check_size(state, filter_name, estimate_result_bytes(filter_name, args).unwrap_or(0))
}

/// Fails if `left * right` would repeat a string to too large a value.
pub(crate) fn check_repetition(state: &State, left: &Value, right: &Value) -> Result<(), Error> {
    let estimate_bytes =
        |text: &Value, count: &Value| Some(text.as_str()?.len().saturating_mul(count.as_usize()?));
    check_size(state, "*", estimate_bytes(left, right).or(estimate_bytes(right, left)).unwrap_or(0))
}

pub(crate) fn get_limit_bytes(state: &State) -> usize {
    MIN_LIMIT_BYTES.max(get_total_fuel(state) as usize * BYTES_PER_FUEL / 4)
}

fn get_total_fuel(state: &State) -> u64 {
    state.fuel_levels().map_or(0, |(consumed_fuel, remaining_fuel)| consumed_fuel + remaining_fuel)
}

fn check_size(state: &State, operation_name: &str, size_bytes: usize) -> Result<(), Error> {
    let limit_bytes = get_limit_bytes(state);
    if size_bytes <= limit_bytes {
        return Ok(());
    }
    Err(build_operation_error(format!(
        "the result of `{operation_name}` would exceed the memory limit of {limit_bytes} bytes: \
         shorten its input, as in `items[:20]` or `| truncate`"
    )))
}

/// Returns `None` if the result is small, or about as large as the input.
fn estimate_result_bytes(filter_name: &str, args: &[Value]) -> Option<usize> {
    let (input, args) = args.split_first()?;
    let get_text = |index: usize| args.get(index).and_then(Value::as_str);
    let get_count = |index: usize, keyword: &str| {
        let keyword_value = || args.last().filter(|last| last.is_kwargs())?.get_attr(keyword).ok();
        args.get(index).and_then(Value::as_usize).or_else(|| keyword_value()?.as_usize())
    };
    let count_lines = || Some(input.as_str()?.matches('\n').count() + 1);
    Some(match filter_name {
        "split" => {
            let (text, max_splits) = (input.as_str()?, get_count(1, "maxsplits"));
            let max_splits = max_splits.unwrap_or(usize::MAX);
            LIST_ITEM_BYTES
                * match get_text(0) {
                    Some(separator) => text.matches(separator).take(max_splits).count(),
                    None => text.split_whitespace().take(max_splits).count(),
                }
        }
        "lines" => LIST_ITEM_BYTES * count_lines()?,
        "indent" => count_lines()?.saturating_mul(get_count(0, "width").unwrap_or(4)),
        "replace" => {
            let (text, old_text, new_text) = (input.as_str()?, get_text(0)?, get_text(1)?);
            let growth_bytes = new_text.len().checked_sub(old_text.len())?;
            let matches = text.matches(old_text).take(get_count(2, "count").unwrap_or(usize::MAX));
            matches.count().saturating_mul(growth_bytes).saturating_add(text.len())
        }
        "urlencode" => {
            let text = input.as_str()?;
            text.len() + 2 * text.bytes().filter(|byte| !byte.is_ascii_alphanumeric()).count()
        }
        // `map` calls the named filter directly, so this is the only check of its results.
        "map" if get_text(0).is_some() => {
            let (item_filter_name, item_args) = (get_text(0)?, &args[1..]);
            let estimate_item_bytes = |item| {
                estimate_result_bytes(item_filter_name, &[&[item], item_args].concat()).unwrap_or(0)
            };
            let items = input.try_iter().ok()?.take(MIN_LIMIT_BYTES / LIST_ITEM_BYTES);
            items.map(estimate_item_bytes).fold(estimate_list_bytes(input)?, usize::saturating_add)
        }
        "join" => {
            let separator_bytes = get_text(0).map_or(0, str::len);
            input.len()?.saturating_mul(LIST_ITEM_BYTES + separator_bytes)
        }
        "map" => input.len()?.saturating_mul(LIST_ITEM_BYTES),
        "reverse" if input.as_str().is_some() => return None,
        "batch" | "dictsort" | "groupby" | "list" | "reject" | "rejectattr" | "reverse"
        | "select" | "selectattr" | "slice" | "sort" | "unique" => estimate_list_bytes(input)?,
        _ => return None,
    })
}

/// Estimates the size of a list of the items of `input`. Those of a string are its characters.
fn estimate_list_bytes(input: &Value) -> Option<usize> {
    let item_count = input.len()?;
    // A container of the payload keeps its index for as long as the list holds it.
    let index_bytes = input.downcast_object_ref::<JsonValue>().map_or(0, |json_value| {
        let (mut container_count, mut comma_count) = (0, 0_usize);
        for byte in json_value.json.raw() {
            container_count += usize::from(matches!(byte, b'{' | b'['));
            comma_count += usize::from(*byte == b',');
        }
        container_count.min(item_count) * CONTAINER_BYTES
            + comma_count.saturating_sub(item_count) * INDEX_ENTRY_BYTES
    });
    Some(item_count.saturating_mul(LIST_ITEM_BYTES).saturating_add(index_bytes))
}
