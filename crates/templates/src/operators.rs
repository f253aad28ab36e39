//! Strictly typed comparisons and arithmetic. minijinja orders values of different types by type,
//! which makes both `"5.00" > 100` and `missing < 5` true.

use std::cmp::Ordering;

use minijinja::{Environment, Error, State, Value, value::ValueKind};

use crate::{
    build_operation_error, is_absent, memory_limit::check_repetition, output::value_to_text,
    rule_context::JsonValue, rule_kind::is_expression,
};
use hookrelay_model::{JsonKind, Severity};

pub(crate) const ARITHMETIC_OPERANDS_FILTER: &str = "<arithmetic>";
pub(crate) const CONCAT_OPERANDS_FILTER: &str = "<concatenation>";
pub(crate) const CHAINED_COMPARISON_FILTER: &str = "<chain>";
/// A marker filter inserted before comparisons, so that minijinja does not constant-fold `"5" >
/// 100` with its own semantics. `program::patch_instructions` removes it.
pub(crate) const NO_FOLD_FILTER: &str = "_unfolded";

const CONVERSION_HINT: &str = "convert the text with `| float` or `| int`";

/// Every comparison becomes a test of the same name, so `select(">", 5)` follows the same rules.
pub(crate) fn register_operators(env: &mut Environment<'static>) {
    type OrderingPredicate = fn(Ordering) -> bool;
    let ordering_tests: [(&[&'static str], OrderingPredicate); 4] = [
        (&["<", "lt", "lessthan"], Ordering::is_lt),
        (&["<=", "le"], Ordering::is_le),
        (&[">", "gt", "greaterthan"], Ordering::is_gt),
        (&[">=", "ge"], Ordering::is_ge),
    ];
    for (names, predicate) in ordering_tests {
        for name in names {
            env.add_test(*name, move |left: &Value, right: &Value| -> Result<bool, Error> {
                Ok(compare_values(left, right)?.is_some_and(predicate))
            });
        }
    }
    for (name, expected) in
        [("==", true), ("eq", true), ("equalto", true), ("!=", false), ("ne", false)]
    {
        env.add_test(
            name,
            move |state: &State, left: &Value, right: &Value| -> Result<bool, Error> {
                Ok(test_equality(state, left, right)? == Some(expected))
            },
        );
    }
    for (name, expected) in [("in", true), ("notin", false)] {
        env.add_test(
            name,
            move |state: &State, left: &Value, right: &Value| -> Result<bool, Error> {
                Ok(test_membership(state, left, right)? == Some(expected))
            },
        );
    }
    env.add_filter(ARITHMETIC_OPERANDS_FILTER, prepare_arithmetic_operands);
    env.add_filter(CONCAT_OPERANDS_FILTER, prepare_concat_operands);
    env.add_filter(
        CHAINED_COMPARISON_FILTER,
        |state: &mut State, left: Value, right: Value, test_name: &str| {
            let is_satisfied = state.perform_test(test_name, &[left, right.clone()])?;
            Ok::<_, Error>(Value::from(vec![Value::from(is_satisfied), right]))
        },
    );
}

/// Returns `None` if either operand is undefined or null.
fn compare_values(left: &Value, right: &Value) -> Result<Option<Ordering>, Error> {
    if is_absent(left) || is_absent(right) {
        return Ok(None);
    }
    match (left.as_str(), right.as_str()) {
        (Some(_), Some(_)) if is_numeric_text(left) && is_numeric_text(right) => {
            Err(build_operation_error(format!(
                "both sides are numbers written as text: {CONVERSION_HINT}"
            )))
        }
        (Some(left), Some(right)) => {
            Ok(Some(match (left.parse::<Severity>(), right.parse::<Severity>()) {
                (Ok(left), Ok(right)) => left.cmp(&right),
                _ => left.cmp(right),
            }))
        }
        _ if is_number(left) && is_number(right) => Ok(compare_numbers(left, right)),
        (Some(_), _) | (_, Some(_)) if is_number(left) || is_number(right) => {
            Err(build_text_number_mismatch_error())
        }
        _ => Err(build_operation_error(format!(
            "cannot order a {} and a {}",
            left.kind(),
            right.kind()
        ))),
    }
}

/// Returns `None` if either operand is undefined.
fn test_equality(state: &State, left: &Value, right: &Value) -> Result<Option<bool>, Error> {
    if left.is_undefined() || right.is_undefined() {
        return Ok(None);
    }
    if is_number(left) && is_number(right) {
        return Ok(compare_numbers(left, right).map(Ordering::is_eq));
    }
    if is_number(left) && is_numeric_text(right) || is_numeric_text(left) && is_number(right) {
        return Err(build_text_number_mismatch_error());
    }
    state.consume_fuel(
        (estimate_comparison_cost(left).min(estimate_comparison_cost(right)) / 64) as u64,
    )?;
    // minijinja would treat `true` and `1` as equal.
    Ok(Some((left.kind() == ValueKind::Bool) == (right.kind() == ValueKind::Bool) && left == right))
}

/// Returns `None` if either operand is undefined, or `container` is null.
fn test_membership(state: &State, item: &Value, container: &Value) -> Result<Option<bool>, Error> {
    if item.is_undefined() || is_absent(container) {
        return Ok(None);
    }
    if let Some(text) = container.as_str() {
        state.consume_fuel(text.len() as u64 / 64)?;
        return Ok(Some(!item.is_none() && text.contains(&*value_to_text(state, item)?)));
    }
    if container.kind() == ValueKind::Map {
        return Ok(Some(!container.get_item(item)?.is_undefined()));
    }
    let mut result = Ok(Some(false));
    for candidate in container.try_iter()? {
        state.consume_fuel(1)?;
        match test_equality(state, item, &candidate) {
            Ok(Some(true)) => return Ok(Some(true)),
            Ok(_) => {}
            Err(error) => result = Err(error),
        }
    }
    result
}

fn compare_numbers(left: &Value, right: &Value) -> Option<Ordering> {
    if left.is_number() && right.is_number() {
        let is_nan = |value: &Value| f64::try_from(value.clone()).is_ok_and(f64::is_nan);
        return (!is_nan(left) && !is_nan(right)).then(|| left.cmp(right));
    }
    // One operand exceeds 128 bits. Compare as floats, and break a tie by comparing the digits.
    let (left, right) = (left.to_string(), right.to_string());
    let (left_float, right_float) = (left.parse::<f64>().ok()?, right.parse::<f64>().ok()?);
    let digit_ordering = (left.len(), &left).cmp(&(right.len(), &right));
    Some(left_float.partial_cmp(&right_float)?.then(if left_float < 0.0 {
        digit_ordering.reverse()
    } else {
        digit_ordering
    }))
}

fn is_number(value: &Value) -> bool {
    let json_value = value.downcast_object_ref::<JsonValue>();
    value.is_number()
        || json_value.is_some_and(|json_value| json_value.json.kind() == JsonKind::Number)
}

fn is_numeric_text(value: &Value) -> bool {
    value.as_str().map(str::trim).is_some_and(|text| {
        text.ends_with(|last_character: char| last_character.is_ascii_digit())
            && text.parse::<f64>().is_ok()
    })
}

/// Estimates the number of bytes that comparing `value` may read.
fn estimate_comparison_cost(value: &Value) -> usize {
    match (value.as_str(), value.downcast_object_ref::<JsonValue>()) {
        (Some(text), _) => text.len(),
        (_, Some(json_value)) => json_value.json.raw().len(),
        _ => value.len().unwrap_or(0).saturating_mul(64),
    }
}

fn build_text_number_mismatch_error() -> Error {
    build_operation_error(format!("cannot compare text with a number: {CONVERSION_HINT}"))
}

/// Returns the operands in minijinja's stack order. If either is absent, returns undefined, which
/// becomes the result of the operation.
fn prepare_arithmetic_operands(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    if is_absent(&left) || is_absent(&right) {
        return Ok(Value::UNDEFINED);
    }
    // In minijinja, `"5" * 3` is "555" and `"5" + "3"` is "53".
    let is_numeric = |value: &Value| value.is_number() || is_numeric_text(value);
    if is_numeric(&left) && is_numeric(&right) && !(left.is_number() && right.is_number()) {
        return Err(build_operation_error(format!(
            "cannot calculate with text: {CONVERSION_HINT}, or join with `~`"
        )));
    }
    check_repetition(state, &left, &right)?;
    Ok(Value::from(vec![right, left]))
}

/// Like `prepare_arithmetic_operands`, for `~`. In an expression, an absent operand makes the
/// result undefined; otherwise unrelated events would get the same key.
fn prepare_concat_operands(state: &State, left: Value, right: Value) -> Result<Value, Error> {
    if is_expression(state) && (is_absent(&left) || is_absent(&right)) {
        return Ok(Value::UNDEFINED);
    }
    let to_text_value = |value: Value| match value.as_str() {
        Some(_) => Ok(value),
        None => value_to_text(state, &value).map(|text| Value::from(&*text)),
    };
    Ok(Value::from(vec![to_text_value(right)?, to_text_value(left)?]))
}
